/// gemm [path of libcublas]: runs another library's work, a cuBLAS matrix product, on a Tenure
/// stream and then in a graph that the CUDA runtime captures. Each time, the program drops its
/// inputs before the work has run, and Tenure keeps them alive.
#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <exception>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "apps/examples/cublas.hpp"

import tenure;

namespace {

using tenure::Stream;
using tenure::Tensor;

constexpr int rows = 96;
constexpr int inner = 64;
constexpr int columns = 80;
constexpr int skipped = 77;

std::atomic<int> live_inputs{0};

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

void check(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

/// Small whole numbers, so that the product is exact.
float element(int index) { return static_cast<float>(index % 7 - 3); }

Tensor input(const Stream& stream, int height, int width) {
  std::vector<float> values(static_cast<std::size_t>(height) * width);
  for (int index = 0; float& value : values) value = element(index++);
  Tensor matrix = stream.upload(values).reshape({height, width});
  matrix.keep_alive(tenure::own(++live_inputs, [](int) { --live_inputs; }));
  return matrix;
}

void verify(const Stream& stream, const Tensor& product) {
  const std::vector<float> values = stream.download<float>(product);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      float sum = 0;
      for (int k = 0; k < inner; ++k)
        sum += element(row * inner + k) * element(k * columns + column);
      require(values[row * columns + column] == sum, "the product is wrong");
    }
  }
}

class Multiplier {
 public:
  Multiplier(const Cublas& cublas, const tenure::Device& device)
      : cublas_(cublas),
        // cublasDestroy waits for the whole device, so `when_idle` defers it until the device is
        // idle.
        handle_(
            tenure::own(cublas.create(), [cublas](void* handle) { cublas.destroy(handle); },
                        {.kind = tenure::Kind("cublas", {.release = tenure::Release::when_idle}),
                         .keeps_alive = device})),
        workspace_(device.memory().allocate(32 << 20)) {}

  /// Queues c = a b. Tenure keeps every handle in the list that `enqueue` is given alive for as
  /// long as the work can run.
  void multiply(const Stream& stream, const Tensor& a, const Tensor& b, const Tensor& c) const {
    stream.enqueue({handle_, workspace_, a, b, c}, [&](void* native) {
      cublas_.use(*handle_, native, workspace_.data(), workspace_.size());
      // Row-major a b is column-major b a.
      cublas_.sgemm(*handle_, columns, rows, inner, b.data(), a.data(), c.data());
    });
  }

 private:
  Cublas cublas_;
  tenure::Owned<void*> handle_;
  tenure::Buffer workspace_;
};

void on_a_stream(const Cublas& cublas, const tenure::Device& device) {
  const Stream stream = device.create_stream();
  const Tensor product = stream.empty({rows, columns}, tenure::dtype::float32);
  Multiplier(cublas, device)
      .multiply(stream, input(stream, rows, inner), input(stream, inner, columns), product);
  verify(stream, product);
  // The download in `verify` only waits. `synchronize` also releases what the finished work used.
  stream.synchronize();
  require(live_inputs == 0, "the inputs outlived the work");
  std::puts("on a stream: the product is right, and the inputs have been released");
}

void in_a_capture(const Cublas& cublas, const tenure::Device& device) {
  cudaStream_t native = nullptr;
  check(cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking));
  const Stream stream = Stream::borrow(device, native);
  const Tensor product = stream.empty({rows, columns}, tenure::dtype::float32);
  cudaGraph_t graph = nullptr;
  {
    const Multiplier multiplier(cublas, device);
    const Tensor a = input(stream, rows, inner);
    const Tensor b = input(stream, inner, columns);
    check(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal));
    multiplier.multiply(stream, a, b, product);
    check(cudaStreamEndCapture(native, &graph));
  }
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0));
  check(cudaGraphDestroy(graph));
  for (int replay = 0; replay < 3; ++replay) {
    stream.fill(product, -1.0F);
    stream.synchronize();
    require(live_inputs == 2, "the executable lost its inputs");
    check(cudaGraphLaunch(executable, native));
    verify(stream, product);
  }
  check(cudaGraphExecDestroy(executable));
  check(cudaStreamDestroy(native));
  // The driver releases what a graph held a little later, on a thread of its own.
  for (int tries = 0; live_inputs != 0 && tries < 1000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  require(live_inputs == 0, "the inputs outlived the executable");
  std::puts("in a capture: three replays are right, and the inputs went with the executable");
}

}  // namespace

int main(int argc, char** argv) try {
  if (tenure::Device::cuda_count() == 0) {
    std::puts("skipped: this example needs a GPU");
    return skipped;
  }
  const Cublas cublas(argc > 1 ? argv[1] : "libcublas.so.13");
  if (!cublas) {
    std::printf("skipped: %s; add its folder to LD_LIBRARY_PATH, or give its path\n", dlerror());
    return skipped;
  }
  const tenure::Device device = tenure::Device::cuda(0);
  on_a_stream(cublas, device);
  in_a_capture(cublas, device);
  tenure::synchronize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "gemm: %s\n", error.what());
  return 1;
}
