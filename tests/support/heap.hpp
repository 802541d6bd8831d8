#pragma once

#include <malloc.h>

#include <cstddef>

namespace tenure::test {

/// In use, by glibc's count. A sanitizer's heap is its own, so there this does not change.
inline std::size_t heap_bytes() {
#if __GLIBC_PREREQ(2, 33)
  return mallinfo2().uordblks;
#else
  return static_cast<unsigned>(mallinfo().uordblks);
#endif
}

}  // namespace tenure::test
