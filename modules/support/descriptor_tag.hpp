/// A number that travels with a file descriptor, through `dup`, `fork` and Unix sockets.
///
/// The driver cannot say whether two descriptors are of one allocation: each export opens the same
/// device file afresh, and each import gives a new handle. So the exporter tags them. A tag is a
/// shared lock on one byte, whose offset is the number. Such a lock belongs to the open file
/// description, holds nobody up, and ends with the last descriptor.
#pragma once

#include <fcntl.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <random>
#include <string>

namespace tenure::support {

/// Far beyond the end of any file that a lock could mean something for.
inline constexpr std::uint64_t least_tag = std::uint64_t{1} << 62U;

[[nodiscard]] inline std::uint64_t random_tag() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(least_tag, 2 * least_tag - 2)(entropy);
}

/// Does nothing on a kernel that lacks such locks.
inline void set_tag(int descriptor, std::uint64_t tag) noexcept {
  struct flock byte{};
  byte.l_type = F_RDLCK;
  byte.l_whence = SEEK_SET;
  byte.l_start = static_cast<off_t>(tag);
  byte.l_len = 1;
  fcntl(descriptor, F_OFD_SETLK, &byte);
}

[[nodiscard]] inline std::optional<std::uint64_t> tag_of(int descriptor) {
  // A line is like "lock: 1: OFDLCK ADVISORY READ -1 00:05:108 FIRST LAST".
  std::ifstream info("/proc/self/fdinfo/" + std::to_string(descriptor));
  for (std::string line; std::getline(info, line);) {
    if (line.find(" OFDLCK ") == std::string::npos) continue;
    const std::uint64_t last = std::strtoull(line.c_str() + line.rfind(' '), nullptr, 10);
    if (last >= least_tag) return last;
  }
  return std::nullopt;
}

}  // namespace tenure::support
