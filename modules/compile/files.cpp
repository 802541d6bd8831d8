/// Reading, replacing and watching files.
module;
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
// After the standard headers, which it would otherwise include inside extern "C".
#define XXH_INLINE_ALL
#include <xxhash.h>
module tenure.compile;

import :internal;

namespace tenure {
namespace {

constexpr off_t largest_file = off_t{1} << 30U;
/// Some file systems keep times this coarsely, so a write within this period might not change a
/// file's time.
constexpr std::time_t seconds_to_settle = 3;

/// Opens without blocking, in case the path is a pipe.
int open_to_read(const std::string& path) {
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

bool is_missing() { return errno == ENOENT || errno == ENOTDIR; }

std::string stamp_of(const struct stat& file) {
  const std::array<std::int64_t, 6> fields{static_cast<std::int64_t>(file.st_ino),
                                           file.st_size,
                                           file.st_mtim.tv_sec,
                                           file.st_mtim.tv_nsec,
                                           file.st_ctim.tv_sec,
                                           file.st_ctim.tv_nsec};
  return {reinterpret_cast<const char*>(fields.data()), sizeof fields};
}

}  // namespace

std::optional<std::string> Descriptor::read_all() const {
  struct stat file{};
  if (number_ < 0 || fstat(number_, &file) != 0) return {};
  if (!S_ISREG(file.st_mode) || file.st_size > largest_file) {
    errno = S_ISREG(file.st_mode) ? EFBIG : S_ISDIR(file.st_mode) ? EISDIR : ESPIPE;
    return {};
  }
  std::string bytes(file.st_size, '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(number_, &bytes[done], bytes.size() - done);
    if (count < 0 && errno != EINTR) return {};
    if (count == 0) bytes.resize(done);
    if (count > 0) done += count;
  }
  return bytes;
}

bool Descriptor::write_all(std::string_view bytes) const {
  if (number_ < 0) return false;
  while (!bytes.empty()) {
    const ssize_t count = write(number_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

std::string last_error() { return std::generic_category().message(errno); }

void refuse_nul(std::string_view value, std::string_view what) {
  if (const std::size_t at = value.find('\0'); at != std::string_view::npos) {
    throw UsageError(
        text("{} has a NUL character after '{}'; remove it", what, value.substr(0, at)));
  }
}

std::string hash(std::string_view bytes) {
  const XXH128_hash_t value = XXH3_128bits(bytes.data(), bytes.size());
  return text("{:016x}{:016x}", value.high64, value.low64);
}

std::string read_file(const std::string& path) {
  refuse_nul(path, "read a file: its path");
  const Descriptor file(open_to_read(path));
  if (std::optional<std::string> bytes = file.read_all()) return std::move(*bytes);
  const std::string cause = errno == EFBIG    ? "the file is over the limit of 1 GiB"
                            : errno == ESPIPE ? "it is not a regular file"
                                              : last_error();
  throw UsageError(text("read {}: {}; check the path", path, cause));
}

bool replace_file(int folder, const std::string& path, std::string_view bytes, unsigned mode) {
  const std::string draft = text("{}.{:x}-{:x}.tmp", path, getpid(),
                                 std::chrono::steady_clock::now().time_since_epoch().count());
  const Descriptor file(
      openat(folder, draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file) return false;
  if (file.write_all(bytes) && renameat(folder, draft.c_str(), folder, path.c_str()) == 0) {
    return true;
  }
  const int cause = errno;
  unlinkat(folder, draft.c_str(), 0);
  errno = cause;
  return false;
}

bool WatchedFile::unchanged() const {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) return hash.empty() && is_missing();
  // A compiler ignores a folder that has the name of a header, so the header is still missing.
  if (hash.empty()) return S_ISDIR(file.st_mode) && !path.ends_with('/');
  if (stamp == stamp_of(file)) return true;
  const std::optional<std::string> contents = Descriptor(open_to_read(path)).read_all();
  return contents && tenure::hash(*contents) == hash;
}

/// Whether the folder of `path` exists. If not, records only the topmost missing folder. That one
/// record covers every header that was looked for below it.
bool Watch::has_folder_of(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string_view::npos || slash == 0) return true;
  const std::string_view folder = path.substr(0, slash + 1);
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
  bool exists = has_folder_of(path.substr(0, slash));
  if (WatchedFile missing{.path = std::string(folder)}; exists && missing.unchanged()) {
    exists = false;
    files_.push_back(std::move(missing));
  }
  folders_.emplace(folder, exists);
  return exists;
}

std::optional<std::string> Watch::read(const std::string& path) {
  if (!has_folder_of(path)) return {};
  const std::time_t now = std::time(nullptr);
  const Descriptor file(open_to_read(path));
  struct stat status{};
  std::optional<std::string> contents;
  if (file && fstat(file.get(), &status) == 0) contents = file.read_all();
  if (!contents) {
    if (!is_missing() && errno != EISDIR) distrust();
    files_.push_back({.path = path});
  } else if (status.st_ctim.tv_sec + seconds_to_settle < now) {
    files_.push_back({.path = path, .hash = hash(*contents), .stamp = stamp_of(status)});
  } else {
    files_.push_back({.path = path, .hash = hash(*contents)});
    recent_stamps_.emplace_back(path, stamp_of(status));
  }
  return contents;
}

std::string Watch::digest(std::string_view more) const {
  std::string all = hash(more);
  for (const WatchedFile& file : files_) all += file.path + '\0' + file.hash + '\0';
  return trusted_ ? hash(all) : "";
}

std::optional<std::vector<WatchedFile>> Watch::finish() {
  // Equal contents are not enough here: the compiler may have read an edit that was then undone.
  const auto has_stamp = [](const std::string& path, const std::string& stamp) {
    struct stat file{};
    return stat(path.c_str(), &file) == 0 && stamp_of(file) == stamp;
  };
  for (const auto& [path, stamp] : recent_stamps_) trusted_ = trusted_ && has_stamp(path, stamp);
  for (const WatchedFile& file : files_) {
    trusted_ =
        trusted_ && (file.stamp.empty() ? file.unchanged() : has_stamp(file.path, file.stamp));
  }
  if (!trusted_) return {};
  return std::move(files_);
}

}  // namespace tenure
