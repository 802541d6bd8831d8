/// An ordinary CUDA program that uses its own kernels, a CUB sort, a Thrust reduction and cuBLAS,
/// on two ordered streams. It needs no calls to free memory and no events. Build it with
///
///     nvcc median.cu -o median $(pkg-config --cflags --libs tenure) -lcublas
#include <cublas_v2.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <random>
#include <stdexcept>
#include <tenure/cu.hpp>
#include <vector>

namespace cu = tenure::cu;

template <class T>
__global__ void square(T* to, const T* from, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) to[i] = from[i] * from[i];
}

__global__ void pick_middle(float* to, const float* sorted, int n) { *to = sorted[n / 2]; }

namespace {

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::runtime_error(what);
}

/// Sorts with CUB. The scratch space is an ordinary buffer, which is freed once the sort has run.
cu::Tensor sorted(const cu::Stream& stream, const cu::Tensor& keys) {
  const cu::Tensor result = stream.empty<float>(keys.shape());
  std::size_t bytes = 0;
  const auto sort = [&, from = keys.native<float*>(), to = result.native<float*>(),
                     n = keys.size()](void* scratch, void* native) {
    require(cub::DeviceRadixSort::SortKeys(scratch, bytes, from, to, n, 0, 32,
                                           cudaStream_t(native)) == cudaSuccess,
            "CUB failed");
  };
  sort(nullptr, nullptr);
  const cu::Buffer scratch = stream.allocate(bytes);
  stream.enqueue({cu::reads(keys), result, scratch},
                 [&, data = scratch.data()](void* native) { sort(data, native); });
  return result;
}

/// Sums with Thrust, which takes its temporary memory from the stream through `ThrustAllocator`.
double sum(const cu::Stream& stream, const cu::Tensor& values) {
  cu::ThrustAllocator allocator(stream);
  const float* first = values.native<float*>();
  double total = 0;
  stream.lend_briefly({cu::reads(values)}, [&](void* native) {
    total = thrust::reduce(thrust::cuda::par(allocator).on(cudaStream_t(native)), first,
                           first + values.size(), 0.0);
  });
  return total;
}

cu::Tensor norm(const cu::Device& device, const cu::Stream& stream, const cu::Tensor& values) {
  cublasHandle_t blas = nullptr;
  require(cublasCreate(&blas) == CUBLAS_STATUS_SUCCESS, "cuBLAS did not start");
  const cu::Handle library = cu::own(blas, cublasDestroy, device);
  const cu::Tensor result = stream.empty<float>({1});
  const float* from = values.native<float*>();
  float* to = result.native<float*>();
  stream.enqueue({cu::reads(values), result, library}, [&, n = int(values.size())](void* native) {
    cublasSetStream(blas, cudaStream_t(native));
    cublasSetPointerMode(blas, CUBLAS_POINTER_MODE_DEVICE);
    require(cublasSnrm2(blas, n, from, 1, to) == CUBLAS_STATUS_SUCCESS, "cuBLAS failed");
  });
  return result;
}

}  // namespace

int main() try {
  if (cu::Device::cuda_count() == 0) {
    std::puts("skipped: this example needs a GPU");
    return 77;
  }
  std::vector<float> input(1 << 20);
  std::generate(input.begin(), input.end(),
                [random = std::mt19937(1), normal = std::normal_distribution<float>()]() mutable {
                  return normal(random);
                });

  const cu::Device device = cu::Device::cuda(0);
  const cu::Stream first = device.create_stream({.ordered = true});
  const cu::Stream second = device.create_stream({.ordered = true});
  const cu::Tensor x = first.upload(input);
  const cu::Tensor squares = first.empty<float>(x.shape());
  first.launch(square<float>, cu::cover(x.size(), 256), squares, x, x.size());

  const cu::Tensor middle = second.empty<float>({1});
  second.launch(pick_middle, {1, 1}, middle, sorted(second, squares), x.size());
  const cu::Tensor length = norm(device, first, x);
  const double total = sum(first, squares);
  const float median = second.download<float>(middle)[0];
  const double by_blas = std::pow(first.download<float>(length)[0], 2);

  for (float& value : input) value *= value;
  const double expected = std::accumulate(input.begin(), input.end(), 0.0);
  std::sort(input.begin(), input.end());
  std::printf("the median square is %g; their sum is %g by Thrust, and %g by cuBLAS\n", median,
              total, by_blas);
  require(median == input[input.size() / 2], "the median is wrong");
  require(std::abs(total / expected - 1) < 1e-9 && std::abs(by_blas / expected - 1) < 1e-4,
          "a sum is wrong");
} catch (const std::exception& error) {
  std::fprintf(stderr, "median: %s\n", error.what());
  return 1;
}
