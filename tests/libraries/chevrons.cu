#include <cuda_fp16.h>

#include <cmath>
#include <stdexcept>

#include "tests/libraries/chevrons.hpp"

namespace chevrons {
namespace cu = tenure::cu;

void require(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

enum { block_size = 32 };

struct Pair {
  int* to;
  union {
    int value;
    float unused;
  };
  __half2 halves{};
};

class Counter {
 public:
  Counter(int* to) : to_(to) {}
  __host__ __device__ ~Counter() {}
  __device__ void add(int more) const { *to_ += more; }

 private:
  int* to_;
};

__global__ void count_threads(int* to) { atomicAdd(to, 1); }
__global__ void note_shared(int* to) { asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(*to)); }
__global__ void note_null(int* to, const float* a, const void* b) { *to = 1 + !a + !b; }
__global__ void set_volatile(volatile int* to, int value) { *to = value; }
__global__ void set_restricted(int* __restrict__ to, bool flag) { *to = flag ? 5 : 6; }
__global__ void set_pair(const __grid_constant__ Pair pair) { *pair.to = pair.value; }
__global__ void add_to_counter(Counter counter, int more) { counter.add(more); }
__global__ void nothing() {}
template <class Function>
__global__ void apply(Function function) {
  function();
}

Ints launch_all_kinds(const cu::Stream& stream, bool by_tenure) {
  Ints results(12);
  int* const out = stream.malloc<int>(results.size());
  stream.zero(out, results.size());
  const auto queue = stream.native<cudaStream_t>();
  const int n = 100;
  int shared = 3 * n;
  int* __restrict__ restricted = out + 5;
  struct {
    unsigned value : 4;
  } bits{7};
  const auto on_device = [out] __device__() { out[9] = 9; };
  const auto on_both = [out] __host__ __device__() { out[10] = 10; };
#define LAUNCH(kernel, grid, block, bytes, ...)                        \
  by_tenure ? stream.launch(kernel, {grid, block, bytes}, __VA_ARGS__) \
            : kernel<<<grid, block, bytes, queue>>>(__VA_ARGS__)
  LAUNCH(count_threads, ceil(n / 32.0), block_size, 0, out);
  LAUNCH(count_threads, dim3(2, 3), make_uint3(1, 2, 2), 0, out + 1);
  LAUNCH(note_shared, 1, 1, shared, out + 2);
  LAUNCH(note_null, 1, 1, 0, out + 3, NULL, 0);
  LAUNCH(set_volatile, 1, 1, 0, out + 4, ceil(n / 8.0));
  LAUNCH(set_restricted, 1, 1, 0, restricted, n & 4);
  LAUNCH(set_volatile, 1, 1, 0, out + 6, bits.value);
  LAUNCH(set_pair, 1, 1, 0, Pair{out + 7, {7}});
  LAUNCH(add_to_counter, 1, 1, 0, out + 8, block_size);
  LAUNCH(apply<decltype(on_device)>, 1, 1, 0, on_device);
  LAUNCH(apply<decltype(on_both)>, 1, 1, 0, on_both);
  LAUNCH(set_volatile, 1, 1, 0, out + 11, 'a');
#undef LAUNCH
  if (by_tenure) stream.launch(nothing, {1, 1, 0, 0});
  require(cudaGetLastError());
  stream.copy(results.data(), out, results.size());
  cu::free(out);
  return results;
}

__constant__ int constants[2];
__device__ int variable;
__managed__ int managed;

__global__ void add_variables(int* to) { *to = constants[0] + constants[1] + variable++ + managed; }
__global__ void copy_constant(int* to) { *to = constants[0]; }

Ints use_symbols(const cu::Stream& stream) {
  const int values[] = {1, 2, 30};
  int* const sum = stream.malloc<int>(1);
  stream.copy(stream.global(constants), values, 2);
  stream.copy(stream.global(variable), &values[2], 1);
  stream.fill(stream.global(managed), 400);
  stream.launch(add_variables, {1, 1}, sum);
  Ints results(2);
  stream.copy(&results[0], sum, 1);
  stream.copy(&results[1], stream.global(variable), 1);
  cu::free(sum);
  return results;
}

void name_a_host_variable(const cu::Stream& stream) {
  static int on_host;
  (void)stream.global(on_host);
}

void write_constant(const cu::Stream& stream, int value) {
  stream.fill(stream.global(constants), value);
}
void read_constant(const cu::Stream& stream, int* to) { stream.launch(copy_constant, {1, 1}, to); }
void ignore_constant(const cu::Stream& stream, int* to) {
  stream.launch(count_threads, {1, 1}, to);
}

Ints use_runtime_memory(const cu::Device& device, const cu::Stream& stream, void (*count)()) {
  int* memory[3]{};
  require(cudaMalloc(&memory[0], 2 * sizeof(int)));
  require(cudaMallocManaged(&memory[1], 2 * sizeof(int)));
  require(cudaMallocHost(&memory[2], 2 * sizeof(int)));
  Ints results(3);
  for (int i = 0; i < 3; ++i) {
    cu::register_memory(device, memory[i], 2, [i, count](int* pointer) {
      if ((i == 2 ? cudaFreeHost(pointer) : cudaFree(pointer)) == cudaSuccess) count();
    });
    stream.fill(memory[i], i + 1, 2);
    stream.launch(count_threads, {1, 1}, memory[i] + 1);
    stream.copy(&results[i], memory[i] + 1, 1);
    cu::free(memory[i]);
  }
  return results;
}

Ints capture_default_stream(const cu::Device& device) {
  const cu::Stream stream = cu::Stream::borrow(device, 0);
  int* const count = stream.malloc<int>(1);
  stream.zero(count, 1);
  stream.synchronize();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  require(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
  stream.launch(count_threads, {1, 1}, count);
  require(cudaStreamEndCapture(0, &graph));
  require(cudaGraphInstantiate(&executable, graph));
  for (int i = 0; i < 3; ++i) require(cudaGraphLaunch(executable, 0));
  Ints results(1);
  stream.copy(results.data(), count, 1);
  cu::free(count);
  require(cudaGraphExecDestroy(executable));
  require(cudaGraphDestroy(graph));
  return results;
}

}  // namespace chevrons
