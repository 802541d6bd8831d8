// Strided copies. NVRTC turns them into PTX when Tenure is built, and the tests' simulated driver
// runs them on the host.
#include "plugins/copy/plan.hpp"

namespace tenure::copying {

struct Offsets {
  long long to = 0;
  long long from = 0;
};

/// The offsets of a position among the axes from `first` on. `Position` is a template parameter
/// because dividing in 32 bits is several times faster.
template <class Position>
__device__ Offsets locate(const Plan& plan, int first, Position position) {
  Offsets at;
#pragma unroll 1
  for (int axis = first; axis < plan.rank; ++axis) {
    const Plan::Axis& step = plan.axes[axis];
    const Position rest = axis + 1 < plan.rank ? position / Position(step.extent) : 0;
    const auto index = static_cast<long long>(position - rest * Position(step.extent));
    at.to += index * step.to;
    at.from += index * step.from;
    position = rest;
  }
  return at;
}

__device__ inline Offsets locate_unit(const Plan& plan, long long position) {
  return plan.units >> 32 == 0 ? locate(plan, 0, static_cast<unsigned>(position))
                               : locate(plan, 0, static_cast<unsigned long long>(position));
}

template <class Unit>
__device__ void move_units(const Plan& plan) {
  constexpr long long per_block = block_threads * units_at_once;
  const auto* from = static_cast<const Unit*>(plan.from != nullptr ? plan.from : plan.value);
  for (long long first = blockIdx.x * per_block + threadIdx.x; first < plan.units;
       first += gridDim.x * per_block) {
    Unit held[units_at_once] = {};
    long long to[units_at_once] = {};
#pragma unroll
    for (int i = 0; i < units_at_once; ++i) {
      if (first + i * block_threads >= plan.units) continue;
      const Offsets at = locate_unit(plan, first + i * block_threads);
      held[i] = from[at.from];
      to[i] = at.to;
    }
#pragma unroll
    for (int i = 0; i < units_at_once; ++i) {
      if (first + i * block_threads < plan.units) static_cast<Unit*>(plan.to)[to[i]] = held[i];
    }
  }
}

/// Packed elements share bytes with their neighbours, so each bit is set atomically.
__device__ inline void move_bits(const Plan& plan) {
  const auto* from = static_cast<const unsigned char*>(plan.from);
  const auto skew = static_cast<long long>(reinterpret_cast<unsigned long long>(plan.to) % 4);
  auto* words = reinterpret_cast<unsigned*>(static_cast<char*>(plan.to) - skew);
  constexpr long long per_block = block_threads;
  for (long long i = blockIdx.x * per_block + threadIdx.x; i < plan.units;
       i += gridDim.x * per_block) {
    const Offsets at = locate_unit(plan, i);
    const long long bit = at.to + 8 * skew;
    if ((from[at.from >> 3] >> (at.from & 7) & 1) != 0) {
      atomicOr(words + (bit >> 5), 1U << (bit & 31));
    } else {
      atomicAnd(words + (bit >> 5), ~(1U << (bit & 31)));
    }
  }
}

/// Reads a square along the source's rows and writes it along the destination's, so that both
/// sides are coalesced.
template <class Unit>
__device__ void move_tile(const Plan& plan, void* shared) {
  constexpr int side = tile_side<sizeof(Unit)>;
  constexpr int pitch = side + (sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1);  // No bank conflicts.
  constexpr int rows_at_once = block_threads / side;
  constexpr int rounds = side / rows_at_once;
  auto* tile = static_cast<Unit*>(shared);

  const Plan::Axis a = plan.axes[0];
  const Plan::Axis b = plan.axes[1];
  const auto tiles_a = static_cast<unsigned>((a.extent + side - 1) / side);
  const auto tiles_b = static_cast<unsigned>((b.extent + side - 1) / side);
  const long long first_a = static_cast<long long>(blockIdx.x % tiles_a) * side;
  const long long first_b = static_cast<long long>(blockIdx.x / tiles_a % tiles_b) * side;
  const Offsets batch = locate(plan, 2, blockIdx.x / tiles_a / tiles_b);
  const int size_a = a.extent - first_a < side ? static_cast<int>(a.extent - first_a) : side;
  const int size_b = b.extent - first_b < side ? static_cast<int>(b.extent - first_b) : side;
  const auto lane = static_cast<int>(threadIdx.x % side);
  const auto row = static_cast<int>(threadIdx.x / side);

  const long long from = batch.from + (first_a + row) * a.from + (first_b + lane) * b.from;
  Unit held[rounds] = {};
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    if (lane >= size_b || row + i * rows_at_once >= size_a) continue;
    held[i] = static_cast<const Unit*>(plan.from)[from + i * rows_at_once * a.from];
  }
#pragma unroll
  for (int i = 0; i < rounds; ++i) tile[(row + i * rows_at_once) * pitch + lane] = held[i];
  __syncthreads();

  const long long to = batch.to + (first_a + lane) * a.to + (first_b + row) * b.to;
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    if (lane >= size_a || row + i * rows_at_once >= size_b) continue;
    static_cast<Unit*>(plan.to)[to + i * rows_at_once * b.to] =
        tile[lane * pitch + row + i * rows_at_once];
  }
}

/// Calls `move` with a null pointer to the type of a unit of whole bytes.
template <class Move>
__device__ void with_unit(const Plan& plan, const Move& move) {
  if (plan.unit_bits == 8) move(static_cast<unsigned char*>(nullptr));
  if (plan.unit_bits == 16) move(static_cast<unsigned short*>(nullptr));
  if (plan.unit_bits == 32) move(static_cast<unsigned*>(nullptr));
  if (plan.unit_bits == 64) move(static_cast<unsigned long long*>(nullptr));
  if (plan.unit_bits == 128) move(static_cast<Widest*>(nullptr));
}

extern "C" __global__ void copy_units(const __grid_constant__ Plan plan) {
  if (plan.unit_bits == 1) move_bits(plan);
  with_unit(plan, [&]<class Unit>(Unit*) { move_units<Unit>(plan); });
}

extern "C" __global__ void copy_tiles(const __grid_constant__ Plan plan) {
  __shared__ Widest shared[32 * 33];  // Also holds 64 rows of 65 narrow units.
  void* const tile = shared;
  with_unit(plan, [&]<class Unit>(Unit*) { move_tile<Unit>(plan, tile); });
}

}  // namespace tenure::copying
