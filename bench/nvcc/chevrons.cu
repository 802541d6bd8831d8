#include "bench/nvcc/chevrons.hpp"

namespace bench {

__global__ void empty(void*, void*, void*, int) {}

const void* empty_symbol() { return reinterpret_cast<const void*>(&empty); }

void launch_with_chevrons(cudaStream_t stream, void* a, void* b, void* c, int n) {
  empty<<<1, 32, 0, stream>>>(a, b, c, n);
}

void launch_with_cu(const tenure::cu::Stream& stream, const tenure::cu::Buffer& a,
                    const tenure::cu::Buffer& b, const tenure::cu::Buffer& c, int n) {
  stream.launch(empty, {1, 32}, a, b, c, n);
}

void launch_with_cu(const tenure::cu::Stream& stream, void* a, void* b, void* c, int n) {
  stream.launch(empty, {1, 32}, a, b, c, n);
}

struct Arguments {
  void* pointers[3];
  int n;
};

__global__ void empty_with_struct(Arguments) {}

void launch_struct_with_cu(const tenure::cu::Stream& stream, void* a, void* b, void* c, int n) {
  stream.launch(empty_with_struct, {1, 32}, Arguments{{a, b, c}, n});
}

}  // namespace bench
