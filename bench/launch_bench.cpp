/// What a checked, retained launch costs the host, against the driver's own.
#include <barrier>
#include <deque>
#include <thread>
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

/// The baseline makes the three driver calls that any safe launch on a borrowed stream needs, so
/// the ratio shows only Tenure's bookkeeping.
Row floor_row() {
  return {.name = "launch, borrowed stream, against its driver calls",
          .baseline = "cuStreamIsCapturing + cuLaunchKernelEx + cuEventRecord",
          .set_up = [] {
            const auto state = std::make_shared<Launches<4>>(true);
            const auto drain = [state] { state->stream.synchronize(); };
            const Event event = gpu().create_event();
            const auto calls = [state, event, fence = event.native<CUevent>()] {
              CUstreamCaptureStatus status{};
              const CUlaunchConfig config{1, 1, 1, 32, 1, 1, 0, state->queue, nullptr, 0};
              RAW(cuStreamIsCapturing, state->queue, &status);
              RAW(cuLaunchKernelEx, &config, state->function, state->values.data(), nullptr);
              RAW(cuEventRecord, fence, state->queue);
            };
            return Sides{
                timed(batch, [state] { state->ours(); }, drain), timed(batch, calls, drain)};
          }};
}

/// The baseline for safety without Tenure: shared_ptrs to the buffers, which are kept until the
/// launch is known to have ended.
using Kept = std::array<std::shared_ptr<int>, 3>;

Row by_hand_row(bool with_callback) {
  return {
      .name = with_callback ? "launch, against a host callback" : "launch, against an event",
      .baseline = with_callback ? "shared_ptr + cuLaunchHostFunc" : "shared_ptr + a polled event",
      .pairs = 101,
      .set_up = [with_callback] {
        const auto state = std::make_shared<Launches<4>>(false);
        const auto drain = [state] { state->stream.synchronize(); };
        const Kept kept{std::make_shared<int>(), std::make_shared<int>(), std::make_shared<int>()};
        const auto callback = [state, kept] {
          state->raw();
          RAW(
              cuLaunchHostFunc, state->queue, [](void* held) { delete static_cast<Kept*>(held); },
              new Kept(kept));
        };
        std::vector<Event> events(batch);
        for (Event& event : events) event = gpu().create_event();
        // Each launch asks whether the oldest unfinished launch has ended.
        const auto polling = [state, kept, events, held = std::vector<Kept>(batch), next = 0U,
                              oldest = 0U]() mutable {
          static const auto query =
              reinterpret_cast<decltype(&cuEventQuery)>(driver_symbol("cuEventQuery"));
          if (oldest != next && query(events[oldest % batch].native<CUevent>()) == CUDA_SUCCESS) {
            held[oldest++ % batch] = {};
          }
          state->raw();
          RAW(cuEventRecord, events[next % batch].native<CUevent>(), state->queue);
          held[next++ % batch] = kept;
          if (next % batch == 0) oldest = next;
        };
        return Sides{timed(
                         batch, [state] { state->ours(); }, drain),
                     with_callback ? timed(batch, callback, drain) : timed(batch, polling, drain)};
      }};
}

/// Threads on streams of their own, sharing one kernel and one input. The time is for each launch.
Row threads_row() {
  constexpr int threads = 8;
  return {.name = "launch, 8 threads sharing an input",
          .baseline = "cuLaunchKernel",
          .target = 1.052,  // 0.95 of the throughput.
          .pairs = 61,
          .set_up = [] {
            auto all = std::make_shared<std::deque<Launches<4>>>();
            for (int i = 0; i < threads; ++i) {
              Launches<4>& mine = all->emplace_back(false);
              mine.kernel = all->front().kernel;
              mine.function = all->front().function;
              mine.buffers[0] = all->front().buffers[0];
              mine.addresses[0] = all->front().addresses[0];
            }
            const auto together = [all](void (Launches<4>::*launch)()) {
              return [all, launch] {
                std::barrier line(threads + 1);
                std::vector<std::jthread> workers;
                for (Launches<4>& mine : *all) {
                  workers.emplace_back([&] {
                    gpu();
                    line.arrive_and_wait();
                    for (int i = 0; i < 2 * batch; ++i) (mine.*launch)();
                    line.arrive_and_wait();
                    mine.stream.synchronize();
                  });
                }
                line.arrive_and_wait();
                return timed(1, [&] { line.arrive_and_wait(); })() / (2 * batch * threads);
              };
            };
            return Sides{together(&Launches<4>::ours), together(&Launches<4>::raw)};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {launch_row<4>(false, 1.08), launch_row<4>(true, 1.15), floor_row(),
          launch_row<0>(false, 0),    launch_row<16>(false, 0),  launch_row<64>(false, 0),
          by_hand_row(true),          by_hand_row(false),        threads_row()};
}

}  // namespace bench
