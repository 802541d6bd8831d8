/// One stream's batch recorder, which holds the pending run and the caches, and sends each run to
/// the driver.
module;
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

using backend::CallOutcome;
using backend::Intrusion;

/// The fewest commands that are worth a replay. A launch takes the driver 4 to 5 us, and a replay
/// about 2 us (H200, driver 580), so two commands already gain.
constexpr std::size_t shortest_run = 2;

class Recorder final : public backend::BatchRecorder {
 public:
  explicit Recorder(const GraphDevice& gpu)
      : BatchRecorder(gpu.kinds.batch, Handle(gpu.origin)), gpu_(gpu) {
    list();
  }
  ~Recorder() override {
    // The recorder stays listed until its executables are destroyed, so that no library is unloaded
    // before them.
    std::unique_lock lock(mutex_);
    replays_.clear();
    calls_.clear();
    lock.unlock();
    unlist();
  }

  /// A call is captured when it is enqueued, on the caller's thread, and never at the flush. Any
  /// thread may flush, a library handle's settings may have changed by then, and a Python function
  /// needs the GIL.
  CallOutcome capture(backend::Invocation& invocation, backend::Foreign call,
                      const std::function<void()>& flush_run) override {
    const std::optional<CallKey> key = CallCache::key_of(invocation, *gpu_.device);
    std::unique_lock lock(mutex_);
    CallCache::Advice advice = calls_.look_up(invocation.function, key);
    if (advice.cached) {
      invocation.captured = std::move(advice.cached);
      return CallOutcome::cached;
    }
    if (!advice.capture)
      return advice.expects_no_work ? CallOutcome::no_work_expected : CallOutcome::refused;
    std::unique_ptr<CaptureStream> stream = std::move(capture_stream_);
    lock.unlock();

    if (advice.flush_first) flush_run();
    CallCache::Call captured = try_to_capture(stream, call);

    lock.lock();
    capture_stream_ = std::move(stream);
    if (!calls_.note(invocation, key, captured))
      return captured && captured->is_empty() ? CallOutcome::no_work : CallOutcome::refused;
    invocation.captured = std::move(captured);
    return CallOutcome::captured;
  }

  bool add(const backend::Command& command, backend::CommandSet after, bool barrier) override {
    // `flush` cannot fail, so the room that it may need is made now.
    if (const auto* launch = command.as<backend::Launch>())
      unpacked_.values.reserve(launch->arguments.size());
    return run_.add(command, after, barrier, *gpu_.device);
  }

  BatchStatistics flush(
      void* queue, std::uint64_t batch,
      const std::function<void(const backend::Command&)>& issue) noexcept override {
    BatchStatistics statistics;
    const std::size_t size = run_.steps.size();
    // A run with a captured call is never too short: without a cached executable, the call's graph
    // must be instantiated for each launch.
    const bool is_short = size < shortest_run && run_.calls.empty();
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!is_short) lock.lock();
    if (is_short ||
        !replays_.replay(run_, *gpu_.device, static_cast<CUstream>(queue), batch, statistics)) {
      issue_one_by_one(issue);
      statistics.direct = size;
      (is_short ? statistics.why_direct.short_run : statistics.why_direct.new_run) = size;
    }
    run_.clear();
    return statistics;
  }

  bool begin_watch(void* queue) noexcept override try {
    auto* stream = static_cast<CUstream>(queue);
    if (stream == CU_STREAM_LEGACY) return false;
    // While a blocking stream is captured, all work on the legacy stream fails.
    const ContextScope api(gpu_.context);
    unsigned flags = 0;
    return api->cuStreamGetFlags(stream, &flags) == CUDA_SUCCESS &&
           (flags & CU_STREAM_NON_BLOCKING) != 0 &&
           api->cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED) == CUDA_SUCCESS;
  } catch (const std::exception&) {
    return false;
  }

  Intrusion end_watch(void* queue) noexcept override {
    Intrusion seen = Intrusion::none;
    try {
      const ContextScope api(gpu_.context);
      CUgraph caught = nullptr;
      const CUresult result = api->cuStreamEndCapture(static_cast<CUstream>(queue), &caught);
      if (result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) return Intrusion::wait;
      check(result, "watch a batch's stream");
      const Undo destroy([&] { destroy_graph(caught, gpu_.context); });
      if (nodes_of(caught).empty()) return seen;
      seen = Intrusion::work;
      launch_once(*gpu_.device, caught, static_cast<CUstream>(queue));
      return seen;
    } catch (const std::exception&) {
      return seen;  // The flush will fail too, and report the error.
    }
  }

 private:
  void for_each_owner(const Visitor& visit) const override { visit(*gpu_.origin.owner()); }

  void forget(std::uint64_t code) noexcept override {
    const std::scoped_lock lock(mutex_);
    replays_.forget(code);
  }

  /// Returns null if the capture fails. The function is then called directly, and only that call's
  /// error is reported.
  CallCache::Call try_to_capture(std::unique_ptr<CaptureStream>& stream,
                                 backend::Foreign call) try {
    if (!stream) stream = std::make_unique<CaptureStream>(gpu_.context);
    return std::make_shared<CapturedCall>(*gpu_.device, *stream, call);
  } catch (...) {
    return nullptr;
  }

  /// Sends the run's commands to the driver separately. Each captured call is launched as a graph
  /// of its own, which costs more than calling the function, but happens only while the run is new.
  void issue_one_by_one(const std::function<void(const backend::Command&)>& issue) {
    auto call = run_.calls.begin();
    run_.steps.for_each([&](Step& step) {
      if (step.type() != NodeType::child) return issue(step.unpack(unpacked_));
      const auto launch = [&captured = **call++](void* queue) {
        captured.launch(static_cast<CUstream>(queue));
      };
      issue({backend::Replay{nullptr, nullptr, backend::Foreign::of(launch)}});
    });
  }

  const GraphDevice gpu_;
  // Guarded by the timeline's lock.
  Run run_;
  Step::Unpacked unpacked_;

  /// Guards the members below, and the captured calls' graphs.
  detail::Mutex<detail::Lock::batch_replays> mutex_;
  ReplayCache replays_;
  CallCache calls_;
  /// Null before the first capture, and while a capture is using the stream.
  std::unique_ptr<CaptureStream> capture_stream_;
};

}  // namespace

Ref<backend::BatchRecorder> make_batch_recorder(const GraphDevice& gpu) {
  return make_owner<Recorder>(gpu);
}

void reserve_executables(backend::Gpu& gpu) {
  constexpr std::size_t other_executables = 32;
  auto* context = static_cast<CUcontext>(gpu.native());
  const RelaxedScope api(context);
  CUgraph graph = nullptr;
  check(api->cuGraphCreate(&graph, 0), "make room for executables");
  const Undo destroy([&] { destroy_graph(graph, context); });
  StepList steps;
  (void)add_node(graph, steps.add({backend::Fill{gpu.scratch(), 0, 1, 1}}), {}, {}, context);
  std::list<NativeExecutable> all;
  while (all.size() < ReplayCache::capacity + other_executables) {
    all.emplace_back(gpu, graph, 0, std::span<const FillNode>());
  }
}

}  // namespace tenure::cuda
