/// The parameters of the copy kernels. NVRTC compiles this file too, so it includes nothing.
#pragma once

namespace tenure::copying {

inline constexpr int block_threads = 256;
/// How many units each thread of `copy_units` moves in one round. Their loads are in flight
/// together.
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
  /// Null for a fill, whose source is `value`.
  const void* from;
  long long units;
  int unit_bits;
  int rank;
  Widest value[4];
  /// For `copy_tiles`, the first axis has the destination's shortest stride, and the second has the
  /// source's.
  Axis axes[most_axes];
};

}  // namespace tenure::copying
