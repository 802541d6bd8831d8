/// What copies cost. The transposing copy against PyTorch's is in apps/python/bench.
#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

struct Copies {
  explicit Copies(std::int64_t side)
      : to(stream.empty({side, side}, dtype::float32)),
        from(stream.empty({side, side}, dtype::float32)) {}

  void raw() const {
    RAW(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to.data()),
        reinterpret_cast<CUdeviceptr>(from.data()), to.layout().span_bytes(), queue);
  }

  Stream stream = gpu().create_stream();
  CUstream queue = queue_of(stream);
  Tensor to;
  Tensor from;
};

/// A large copy is timed to completion. For a small copy only the host's time counts.
Row copy_row(const char* name, std::int64_t side, bool transposed, double target) {
  return {.name = name, .baseline = "cuMemcpyAsync", .target = target, .set_up = [=] {
            const auto state = std::make_shared<Copies>(side);
            if (transposed) state->from = state->from.permute({1, 0});
            const bool large = side > 1024;
            const auto sample = [&](const auto& copy) {
              return timed(
                  large ? 1 : 128,
                  [=] {
                    copy();
                    if (large) RAW(cuStreamSynchronize, state->queue);
                  },
                  [state] { state->stream.synchronize(); });
            };
            return Sides{sample([state] { state->stream.copy(state->to, state->from); }),
                         sample([state] { state->raw(); })};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {copy_row("copy 256 MiB, contiguous", 8192, false, 1.02),
          copy_row("copy 4 KiB, contiguous, host time", 32, false, 0),
          copy_row("copy 256 MiB, transposed", 8192, true, 0),
          copy_row("copy 4 KiB, transposed, host time", 32, true, 0)};
}

}  // namespace bench
