#pragma once

#include <cstddef>
#include <vector>

namespace tenure::support {

/// Reserves capacity, so that adding `more` values cannot fail. Unlike `reserve`, it grows the
/// vector geometrically.
template <class T>
void make_room(std::vector<T>& vector, std::size_t more = 1) {
  if (vector.capacity() - vector.size() < more) vector.reserve(2 * vector.size() + more + 8);
}

}  // namespace tenure::support
