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

}  // namespace

std::vector<Row> rows() {
  return {{.name = "launch, 4 arguments, against <<<>>>",
           .baseline = "<<<>>>",
           .target = 1,
           .set_up = set_up}};
}

}  // namespace bench
