/// Importing, viewing and exporting a tensor, against the wrapper that people write by hand.
#include <benchmark/benchmark.h>
#include <dlpack/dlpack.h>

#include <cstdint>
#include <thread>

#include "bench/raw.hpp"

namespace bench {
namespace {

constexpr int batch = 2000;

/// A producer whose own work costs nothing, so that only the consumer's is timed.
DLManagedTensorVersioned* produce() {
  static std::array<float, 2UL * 3 * 4 * 5> data;
  static std::array<std::int64_t, 4> shape{2, 3, 4, 5};
  static std::array<std::int64_t, 4> strides{60, 20, 5, 1};
  static DLManagedTensorVersioned managed{
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = nullptr,
      .deleter = [](DLManagedTensorVersioned* self) { benchmark::DoNotOptimize(self); },
      .flags = 0,
      .dl_tensor = {
          data.data(), {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape.data(), strides.data(), 0}};
  DLManagedTensorVersioned* result = &managed;
  benchmark::DoNotOptimize(result);
  return result;
}

/// The baseline: a typical hand-written wrapper, which validates nothing.
struct Wrapper {
  explicit Wrapper(DLManagedTensorVersioned* managed)
      : owner(managed, managed->deleter),
        data(static_cast<char*>(managed->dl_tensor.data) + managed->dl_tensor.byte_offset),
        shape(managed->dl_tensor.shape, managed->dl_tensor.shape + managed->dl_tensor.ndim),
        strides(managed->dl_tensor.strides, managed->dl_tensor.strides + managed->dl_tensor.ndim) {}

  [[nodiscard]] Wrapper slice(int axis, std::int64_t begin, std::int64_t end) const {
    Wrapper view = *this;
    view.data += begin * strides[axis] * owner->dl_tensor.dtype.bits / 8;
    view.shape[axis] = end - begin;
    return view;
  }

  [[nodiscard]] DLManagedTensorVersioned* to_dlpack() const {
    auto* held = new std::pair(*this, *owner);
    held->second.dl_tensor.data = data;
    held->second.dl_tensor.shape = held->first.shape.data();
    held->second.dl_tensor.strides = held->first.strides.data();
    held->second.manager_ctx = held;
    held->second.deleter = [](DLManagedTensorVersioned* self) {
      delete static_cast<decltype(held)>(self->manager_ctx);
    };
    return &held->second;
  }

  std::shared_ptr<DLManagedTensorVersioned> owner;
  char* data;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

template <class Make>
Sample making(const Make& make) {
  return timed(batch, [make] {
    auto made = make();
    benchmark::DoNotOptimize(made);
  });
}

template <class Make>
Sample exporting(const Make& make) {
  return timed(batch, [make] {
    DLManagedTensorVersioned* managed = make();
    benchmark::DoNotOptimize(managed);
    managed->deleter(managed);
  });
}

Row row(const char* name, double target, Sides (*set_up)()) {
  return {.name = name,
          .baseline = "shared_ptr and two vectors",
          .target = target,
          .needs_gpu = false,
          .set_up = [set_up] {
            // Any program that uses a GPU has threads, and libc skips its atomics until a thread
            // has been started.
            std::thread([] {}).join();
            return set_up();
          }};
}

}  // namespace

std::vector<Row> rows() {
  using tenure::from_dlpack;
  return {row("import and drop, rank 4", 1.2,
              [] {
                return Sides{making([] { return from_dlpack(produce()); }),
                             making([] { return Wrapper(produce()); })};
              }),
          row("slice, rank 4", 0,
              [] {
                return Sides{making([x = from_dlpack(produce())] { return x.slice(1, 1, 3); }),
                             making([x = Wrapper(produce())] { return x.slice(1, 1, 3); })};
              }),
          row("export and delete, rank 4", 0, [] {
            return Sides{exporting([x = from_dlpack(produce())] { return tenure::to_dlpack(x); }),
                         exporting([x = Wrapper(produce())] { return x.to_dlpack(); })};
          })};
}

}  // namespace bench
