/// NVIDIA's compilers and their files, wherever they were installed.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "modules/support/symbols.hpp"

namespace tenure::toolkit {

/// A library, and the packages that hold it.
struct Package {
  const char* title;
  /// The file's name, without its version.
  const char* file;
  const char* pip;
  const char* conda;
  /// Zero if the file's version is the toolkit's.
  int version = 0;
};

/// The library is never closed, because these libraries keep threads and thread-local data.
class SharedLibrary {
 public:
  /// Throws `Unavailable`, with where it looked and what to install.
  explicit SharedLibrary(const Package& package);

  /// With links resolved.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Changes when the library, or the plugin that drives it, is replaced.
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

/// The copies of a library that is no part of the toolkit: first in wheels, then in prefixes.
std::vector<std::filesystem::path> copies_of(const char* wheel, const char* file);

/// Which wheels to install when nvJitLink, of this version, has refused code as too new.
std::string advice_for_newer_code(const SharedLibrary& linker, unsigned major, unsigned minor);

/// `folder` below a toolkit's `targets`, for this machine.
std::string for_target(const char* folder);

/// A file's path, size and time.
std::string identity_of(const std::filesystem::path& file);

/// Made at first use. A failure is tried again, so installing what was missing needs no restart.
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

/// For a C interface.
std::vector<const char*> pointers_to(const std::vector<std::string>& strings);

/// What a pair of calls, one for the size and one for the bytes, gives. Empty if either fails.
template <class Program, class GetSize, class Get>
std::string fetch(Program program, GetSize get_size, Get get) {
  std::size_t size = 0;
  if (get_size(program, &size) != 0 || size == 0) return {};
  std::string bytes(size, '\0');
  return get(program, bytes.data()) == 0 ? bytes : std::string();
}

/// Like `fetch`, without the terminator.
template <class Program, class GetSize, class Get>
std::string fetch_text(Program program, GetSize get_size, Get get) {
  std::string bytes = fetch(program, get_size, get);
  std::erase(bytes, '\0');
  return bytes;
}

}  // namespace tenure::toolkit
