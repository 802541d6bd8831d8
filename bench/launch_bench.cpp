/// What a checked, retained launch costs the host, against the driver's own.
#include <utility>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int batch = 128;

/// Buffers and an int, as the driver takes them.
template <std::size_t Count>
struct Launches {
  explicit Launches(bool borrowed) {
    if (borrowed) foreign = raw_stream();
    stream = borrowed ? Stream::borrow(gpu(), *foreign) : gpu().create_stream();
    queue = queue_of(stream);
    std::string parameters;
    for (std::size_t i = 0; i + 1 < Count; ++i) {
      buffers[i] = stream.allocate(1024);
      addresses[i] = buffers[i].data();
      values[i] = &addresses[i];
      parameters += "float*, ";
    }
    if constexpr (Count > 0) {
      values[Count - 1] = &scalar;
      parameters += "int";
    }
    kernel = empty_kernel(parameters);
    function = kernel.template native<CUfunction>();
  }

  void ours() {
    if constexpr (Count == 0) {
      stream.launch(kernel, {.grid = 1, .block = 32});
    } else {
      [&]<std::size_t... I>(std::index_sequence<I...>) {
        stream.launch(kernel, {.grid = 1, .block = 32}, buffers[I]..., scalar);
      }(std::make_index_sequence<Count - 1>());
    }
  }

  void raw() { RAW(cuLaunchKernel, function, 1, 1, 1, 32, 1, 1, 0, queue, values.data(), nullptr); }

  Owned<CUstream> foreign;
  Stream stream;
  CUstream queue = nullptr;
  Kernel kernel;
  CUfunction function = nullptr;
  std::array<Buffer, Count> buffers{};
  std::array<void*, Count> addresses{};
  std::array<void*, Count> values{};
  int scalar = 1;
};

template <std::size_t Count>
Row launch_row(bool borrowed, double target) {
  return {.name = text("launch, {} arguments, {} stream", Count, borrowed ? "borrowed" : "own"),
          .baseline = "cuLaunchKernel",
          .target = target,
          .set_up = [borrowed] {
            const auto state = std::make_shared<Launches<Count>>(borrowed);
            const auto drain = [state] { state->stream.synchronize(); };
            return Sides{timed(
                             batch, [state] { state->ours(); }, drain),
                         timed(batch, [state] { state->raw(); }, drain)};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {launch_row<4>(false, 1.03), launch_row<4>(true, 1.08), launch_row<0>(false, 0),
          launch_row<16>(false, 0), launch_row<64>(false, 0)};
}

}  // namespace bench
