/// Address ranges for the simulated pools. As on a GPU, pools have ranges of their own, so a freed
/// address never becomes a host address.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "modules/support/free_ranges.hpp"

namespace sim {

class PoolAddresses {
 public:
  /// Null if there is no room.
  [[nodiscard]] void* take(std::size_t bytes) {
    auto range = unused_.take(room_for(bytes));
    if (!range) {
      const std::size_t size = std::max(room_for(bytes), std::size_t{1} << 30U);
      void* more = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (more != MAP_FAILED) unused_.add({reinterpret_cast<std::uintptr_t>(more), size});
      range = unused_.take(room_for(bytes));
    }
    if (!range) return nullptr;
    auto* data = reinterpret_cast<std::byte*>(range->address);  // NOLINT(performance-no-int-to-ptr)
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    ASAN_POISON_MEMORY_REGION(data + bytes, range->size - bytes);
    return data;
  }

  void give_back(void* data, std::size_t bytes) {
    constexpr std::uintptr_t page = 4096;
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    ASAN_POISON_MEMORY_REGION(data, bytes);
    if (bytes > 256 * page)
      madvise(static_cast<std::byte*>(data) + -address % page, bytes - 2 * page, MADV_DONTNEED);
    unused_.add({address, room_for(bytes)});
  }

 private:
  /// The size of an allocation with a gap behind it, in which AddressSanitizer sees an overrun.
  static std::size_t room_for(std::size_t bytes) { return (bytes + 511) / 256 * 256; }

  tenure::support::FreeRanges unused_;
};

}  // namespace sim
