#pragma once

#include <malloc.h>

#include <cstddef>

namespace tenure::test {

/// The heap bytes in use, as glibc counts them. A sanitizer has its own heap, so under one this
/// does not change.
inline std::size_t heap_bytes() {
#if __GLIBC_PREREQ(2, 33)
  return mallinfo2().uordblks;
#else
  return static_cast<unsigned>(mallinfo().uordblks);
#endif
}

}  // namespace tenure::test
