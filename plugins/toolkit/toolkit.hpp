/// Finds and opens NVIDIA's compilers and their files. The comment of `tenure::compilers` gives the
/// order of the search.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "modules/support/symbols.hpp"

namespace tenure::toolkit {

/// A shared library, and the pip and conda packages that provide it.
struct Package {
  const char* title;
  /// The file's name, without its version.
  const char* file;
  const char* pip;
  const char* conda;
  /// The version in the file's name. Zero if that is the toolkit's major version.
  int version = 0;
};

/// An open compiler library. It is never closed, because these libraries keep threads and
/// thread-local data.
class SharedLibrary {
 public:
  /// Finds and opens the library. Throws `Unavailable`, with the places searched and what to
  /// install.
  explicit SharedLibrary(const Package& package);

  /// The library's path, with symbolic links resolved.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// A string for cache keys, which changes when the library or the plugin that uses it is
  /// replaced.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  template <class Function>
  void resolve(const char* name, Function*& function) const {
    if (!support::find_symbol(mapping_, name, function)) refuse_missing(name);
  }

  /// The first of `folders` in a toolkit that holds `file`, trying this library's own toolkit
  /// first. Empty if there is none.
  [[nodiscard]] std::filesystem::path find_folder(const std::vector<std::string>& folders,
                                                  const char* file) const;

 private:
  [[noreturn]] void refuse_missing(const char* name) const;

  void* mapping_ = nullptr;
  std::filesystem::path path_;
  std::string identity_;
};

/// Finds every copy of a library that is not part of the toolkit: first those in wheels, then those
/// in prefixes.
std::vector<std::filesystem::path> copies_of(const char* wheel, const char* file);

/// Says which wheels to install when nvJitLink `major`.`minor` has refused code as too new.
std::string advice_for_newer_code(const SharedLibrary& linker, unsigned major, unsigned minor);

/// The relative path of `folder` in a toolkit's `targets` folder for this CPU architecture.
std::string for_target(const char* folder);

/// A file's path, size and modification time, as a string for cache keys.
std::string identity_of(const std::filesystem::path& file);

/// A value that is constructed at first use. After a failure the next use tries again, so a process
/// need not restart once a missing library has been installed.
template <class T>
class Lazy {
 public:
  const T& get() {
    const std::scoped_lock lock(mutex_);
    return value_ ? *value_ : value_.emplace();
  }

 private:
  std::mutex mutex_;
  std::optional<T> value_;
};

/// The strings as C strings, for a C interface.
std::vector<const char*> pointers_to(const std::vector<std::string>& strings);

/// Gets a result through a pair of calls, one for its size and one for its bytes. Empty if either
/// call fails.
template <class Program, class GetSize, class Get>
std::string fetch(Program program, GetSize get_size, Get get) {
  std::size_t size = 0;
  if (get_size(program, &size) != 0 || size == 0) return {};
  std::string bytes(size, '\0');
  return get(program, bytes.data()) == 0 ? bytes : std::string();
}

/// Like `fetch`, but drops the terminating NUL.
template <class Program, class GetSize, class Get>
std::string fetch_text(Program program, GetSize get_size, Get get) {
  std::string bytes = fetch(program, get_size, get);
  std::erase(bytes, '\0');
  return bytes;
}

}  // namespace tenure::toolkit
