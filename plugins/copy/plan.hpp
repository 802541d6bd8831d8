/// What the copy kernels take. NVRTC reads it too, so it includes nothing.
#pragma once

namespace tenure::copying {

inline constexpr int block_threads = 256;
/// By each thread of `copy_units`, whose loads are in flight together.
inline constexpr int units_at_once = 4;
inline constexpr int most_axes = 64;

/// The side of the square that one block of `copy_tiles` transposes.
template <int UnitBytes>
inline constexpr int tile_side = UnitBytes <= 4 ? 64 : 32;

struct alignas(16) Widest {
  unsigned long long words[2];
};

struct Plan {
  struct Axis {
    long long extent;
    long long to;
    long long from;
  };

  void* to;
  /// Null to read `value`.
  const void* from;
  long long units;
  int unit_bits;
  int rank;
  Widest value[4];
  /// For `copy_tiles` the first is short in the destination, and the second in the source.
  Axis axes[most_axes];
};

}  // namespace tenure::copying
