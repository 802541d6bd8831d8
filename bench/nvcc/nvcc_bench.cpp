/// A checked, retained launch against nvcc's own, of the same kernel on the same queue.
#include <stdexcept>

#include "bench/nvcc/chevrons.hpp"
// Last, because it imports.
#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int batch = 128;

void check_runtime(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

Sides set_up() {
  const Stream stream = gpu().create_stream();
  cudaFunction_t function = nullptr;
  check_runtime(cudaGetFuncBySymbol(&function, empty_symbol()));
  const Kernel kernel = Kernel::borrow(gpu(), function);
  const Buffer a = stream.allocate(1024);
  const Buffer b = stream.allocate(1024);
  const Buffer c = stream.allocate(1024);
  const auto ours = [=] { stream.launch(kernel, {.grid = 1, .block = 32}, a, b, c, 1); };
  const auto theirs = [=, queue = queue_of(stream)] {
    launch_with_chevrons(queue, a.data(), b.data(), c.data(), 1);
  };
  const auto drain = [stream] {
    stream.synchronize();
    check_runtime(cudaGetLastError());
  };
  return {timed(batch, ours, drain), timed(batch, theirs, drain)};
}

Sides set_up_wrapper(bool batched) {
  const Stream stream = gpu().create_stream();
  const cu::Stream wrapped(to_c(stream));
  const cu::Buffer a = wrapped.allocate(1024);
  const cu::Buffer b = wrapped.allocate(1024);
  const cu::Buffer c = wrapped.allocate(1024);
  const auto ours = [=, turn = 0]() mutable {
    const auto all = [&] {
      for (int i = 0; i < batch; ++i) launch_with_cu(wrapped, a, b, c, ++turn);
    };
    batched ? cu::batch(wrapped, all) : all();
  };
  const auto theirs = [queue = queue_of(stream), x = a.data(), y = b.data(), z = c.data()] {
    for (int i = 0; i < batch; ++i) launch_with_chevrons(queue, x, y, z, i);
  };
  const auto drain = [stream] {
    stream.synchronize();
    check_runtime(cudaGetLastError());
  };
  return {timed(1, ours, drain), timed(1, theirs, drain)};
}

}  // namespace

std::vector<Row> rows() {
  return {{.name = "launch, 4 arguments, against <<<>>>",
           .baseline = "<<<>>>",
           .target = 1.05,
           .set_up = set_up},
          {.name = "128 launches by tenure::cu",
           .baseline = "<<<>>>",
           .target = 1.08,
           .set_up = [] { return set_up_wrapper(false); }},
          {.name = "128 launches by tenure::cu, in a batch",
           .baseline = "<<<>>>",
           .target = 0.25,
           .set_up = [] { return set_up_wrapper(true); }}};
}

}  // namespace bench
