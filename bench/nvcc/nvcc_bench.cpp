/// A checked, retained launch against nvcc's own, of the same kernel on the same queue.
#include <algorithm>
#include <memory>
#include <random>
#include <stdexcept>

#include "bench/nvcc/chevrons.hpp"
#include "modules/support/text.hpp"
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

/// Allocations of many sizes, in a random order.
class Allocations {
 public:
  Allocations(const cu::Stream& stream, std::size_t count) {
    std::mt19937 random(1);
    for (std::size_t i = 0; i < count; ++i) {
      const unsigned most_bits = i < 100 ? 24 : 14;
      all_.push_back(stream.malloc<char>(std::size_t{64} << random() % (most_bits - 5)));
    }
    std::ranges::shuffle(all_, random);
  }
  Allocations(const Allocations&) = delete;
  Allocations& operator=(const Allocations&) = delete;
  ~Allocations() {
    for (char* pointer : all_) (void)tenure_free(pointer);
  }

  /// An address inside an allocation. A sample cycles through 99 allocations.
  char* operator()(int launch, int argument) const {
    return all_[3 * (launch % 33) + argument] + 32;
  }

 private:
  std::vector<char*> all_;
};

using Launcher = void (*)(const cu::Stream&, void*, void*, void*, int);

Sides set_up_pointers(Launcher launch, std::size_t live, bool batched) {
  const Stream stream = gpu().create_stream();
  const cu::Stream wrapped(to_c(stream));
  const auto memory = std::make_shared<Allocations>(wrapped, live);
  const auto ours = [=, turn = 0]() mutable {
    const Allocations& at = *memory;
    const auto all = [&] {
      for (int i = 0; i < batch; ++i) launch(wrapped, at(i, 0), at(i, 1), at(i, 2), ++turn);
    };
    batched ? cu::batch(wrapped, all) : all();
  };
  const auto theirs = [memory, queue = queue_of(stream)] {
    const Allocations& at = *memory;
    for (int i = 0; i < batch; ++i) launch_with_chevrons(queue, at(i, 0), at(i, 1), at(i, 2), i);
  };
  const auto drain = [stream] {
    stream.synchronize();
    check_runtime(cudaGetLastError());
  };
  return {timed(1, ours, drain), timed(1, theirs, drain)};
}

}  // namespace

std::vector<Row> rows() {
  std::vector<Row> all{{.name = "launch, 4 arguments, against <<<>>>",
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
  for (const bool batched : {false, true}) {
    const char* where = batched ? ", in a batch" : "";
    for (const std::size_t live : {100, 100000}) {
      all.push_back({.name = text("128 launches on 3 raw pointers, {} live{}", live, where),
                     .baseline = "<<<>>>",
                     .target = batched ? 0.25 : 1.10,
                     .set_up = [=] { return set_up_pointers(launch_with_cu, live, batched); }});
    }
    all.push_back({.name = text("128 launches on a struct of 3 raw pointers{}", where),
                   .baseline = "<<<>>>",
                   .set_up = [=] { return set_up_pointers(launch_struct_with_cu, 100, batched); }});
  }
  return all;
}

}  // namespace bench
