// A decoder's kernels, for one token at a time. Numbers are stored as float16, and summed as
// float32. In a block, threadIdx.x is the lane and threadIdx.y is the warp. Every width is a
// multiple of 8.
#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

/// Eight numbers, which a thread loads with one 16-byte access.
struct alignas(16) Eight {
  half at[8];
};

namespace {

constexpr int lanes = 32;
constexpr unsigned all_lanes = 0xffffffffU;

__device__ int lane() { return int(threadIdx.x); }
__device__ int warp() { return int(blockIdx.x * blockDim.y + threadIdx.y); }
__device__ int thread() { return warp() * lanes + lane(); }

__device__ float warp_sum(float value) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(all_lanes, value, step);
  return value;
}

__device__ float warp_max(float value) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, step));
  }
  return value;
}

__device__ float dot(Eight a, Eight b) {
  float sum = 0;
  for (int i = 0; i < 8; ++i) sum += float(a.at[i]) * float(b.at[i]);
  return sum;
}

/// The whole warp works on one dot product.
__device__ float warp_dot(const Eight* a, const Eight* b, int size) {
  float sum = 0;
#pragma unroll 4
  for (int i = lane(); i < size / 8; i += lanes) sum += dot(a[i], b[i]);
  return warp_sum(sum);
}

}  // namespace

// One thread for each element. Writes a number within `spread` of `mean`, from a hash of the
// element's index.
extern "C" __global__ void randomise(half* out, int size, unsigned seed, float mean, float spread) {
  const int i = thread();
  unsigned bits = unsigned(i) + seed * 0x9e3779b9U;
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 15U) * 0x2c1b3c6dU;
  if (i < size) out[i] = half(mean + spread * (float(bits >> 8U) / float(1U << 23U) - 1));
}

// Looks up the embedding of the token at `position`, with one thread for each element.
extern "C" __global__ void embed(half* x, const half* words, const int* tokens, int position,
                                 int width) {
  const int i = thread();
  if (i < width) x[i] = words[tokens[position] * width + i];
}

// RMS normalisation, with one thread for each element. Each warp computes the root mean square for
// itself.
extern "C" __global__ void normalise(half* out, const Eight* x, const half* gain, int width) {
  const float scale = 1 / sqrtf(warp_dot(x, x, width) / float(width) + 1e-5F);
  const int i = thread();
  if (i < width) out[i] = half(float(x[i / 8].at[i % 8]) * scale * float(gain[i]));
}

// Multiplies a matrix by a vector, with one warp for each row.
extern "C" __global__ void project(half* __restrict__ out, const Eight* __restrict__ matrix,
                                   const Eight* __restrict__ x, int rows, int columns) {
  const int row = warp();
  if (row >= rows) return;
  const float sum = warp_dot(matrix + static_cast<long long>(row) * (columns / 8), x, columns);
  if (lane() == 0) out[row] = half(sum);
}

// One thread for each pair of elements. Applies the rotary position embedding to the query and the
// key, and appends the key and the value to the cache.
extern "C" __global__ void rotate(half* query, half* keys, half* values, const half* key,
                                  const half* value, int position, int width, int head_size) {
  const int i = 2 * thread();
  if (i >= width) return;
  const float angle =
      float(position) * exp2f(-13.287712F * float(i % head_size) / float(head_size));
  const float cosine = cosf(angle);
  const float sine = sinf(angle);
  const auto turn = [&](half* to, float a, float b) {
    to[0] = half(a * cosine - b * sine);
    to[1] = half(a * sine + b * cosine);
  };
  const int cached = position * width + i;
  turn(&query[i], float(query[i]), float(query[i + 1]));
  turn(&keys[cached], float(key[i]), float(key[i + 1]));
  values[cached] = value[i];
  values[cached + 1] = value[i + 1];
}

// Attention, with one warp for each 8 elements. Computes the mean of the values, weighted by the
// softmax of the head's scores. The lanes divide the positions among them.
extern "C" __global__ void attend(Eight* out, const Eight* query, const Eight* keys,
                                  const Eight* values, int length, int width, int head_size) {
  const int mine = warp();
  const int row = width / 8;
  if (mine >= row) return;
  const int head = mine - mine % (head_size / 8);
  float top = -1e30F;
  float total = 0;
  float sums[8] = {};
  for (int at = lane(); at < length; at += lanes) {
    const Eight value = values[at * row + mine];
    float score = 0;
#pragma unroll 8
    for (int i = head; i < head + head_size / 8; ++i) score += dot(query[i], keys[at * row + i]);
    score /= sqrtf(float(head_size));
    const float fading = expf(top - fmaxf(top, score));
    top = fmaxf(top, score);
    const float weight = expf(score - top);
    total = total * fading + weight;
    for (int i = 0; i < 8; ++i) sums[i] = sums[i] * fading + weight * float(value.at[i]);
  }
  const float fading = expf(top - warp_max(top));
  total = warp_sum(total * fading);
  Eight mean{};
  for (int i = 0; i < 8; ++i) mean.at[i] = half(warp_sum(sums[i] * fading) / total);
  if (lane() == 0) out[mine] = mean;
}

// x += more, with one thread for each element.
extern "C" __global__ void accumulate(half* x, const half* more, int size) {
  const int i = thread();
  if (i < size) x[i] = half(float(x[i]) + float(more[i]));
}

// gate = silu(gate) * up, with one thread for each element.
extern "C" __global__ void swiglu(half* gate, const half* up, int size) {
  const int i = thread();
  if (i < size) gate[i] = half(float(gate[i]) / (1 + expf(-float(gate[i]))) * float(up[i]));
}

// Argmax. Each warp finds the largest of `share` candidates, and takes the earliest in a tie.
// `names` gives each candidate's token; if it is null, the token is the candidate's index. Indices
// are below 2^24, so a float holds them exactly.
extern "C" __global__ void pick(half* best, int* best_names, const half* values, const int* names,
                                int count, int share, int offset) {
  const int first = warp() * share;
  if (first >= count) return;
  const int end = first + share < count ? first + share : count;
  int mine = first;
  auto highest = float(values[first]);
#pragma unroll 8
  for (int i = first + lane(); i < end; i += lanes) {
    if (float(values[i]) > highest) mine = i;
    highest = fmaxf(highest, float(values[i]));
  }
  const float top = warp_max(highest);
  const int winner = int(-warp_max(highest == top ? -float(mine) : -float(count)));
  if (lane() != 0) return;
  if (best != nullptr) best[warp()] = half(top);
  best_names[offset + warp()] = names != nullptr ? names[winner] : winner;
}
