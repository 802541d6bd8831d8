/// Streams as timelines: pooled events are the fences.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/overloaded.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

using StreamId = unsigned long long;

CUevent event_of(Fence fence) noexcept {
  return reinterpret_cast<CUevent>(fence);  // NOLINT(performance-no-int-to-ptr)
}

/// Asking for a stream's id would spoil its capture. Unless Tenure has seen it in that capture, it
/// then gets a second timeline, which at worst makes the stream wait for itself.
constexpr StreamId unknown_id = ~StreamId{0};

StreamId id_of(const Context& context, CUstream stream) {
  const RelaxedScope api(context.get());
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(api->cuStreamIsCapturing(stream, &status), "ask whether a stream is being captured");
  StreamId id = unknown_id;
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) {
    check(api->cuStreamGetId(stream, &id), "get a stream's id");
  }
  return id;
}

/// compute-sanitizer credits a wait on the host only to the streams that exist at the time. This
/// wait, for a stream with no real work, passes all that on to a newer one.
void introduce(Context& context, CUstream stream) {
  const RelaxedScope api(context.get());
  CUevent event = context.take_event();
  const Undo give_back([&] { context.return_event(event); });
  check(api->cuEventRecord(event, context.idle_stream()), "set up a stream");
  check(api->cuStreamWaitEvent(stream, event, 0), "set up a stream");
}

/// Whether `stream` is of a green context on the device. Throws if it is of another context still.
bool is_green(const Device& device, CUstream stream) {
  // Asking about the legacy stream would spoil the capture of any blocking stream.
  if (stream == CU_STREAM_LEGACY) return false;
  const RelaxedScope api(device.context.get());
  CUcontext home = nullptr;
  const CUresult result = api->cuStreamGetCtx(stream, &home);
  // That is how drivers for CUDA 12 answer for a green context's stream.
  if (result != CUDA_ERROR_NOT_SUPPORTED) check(result, "get a stream's context");
  if (home == device.context.get()) return false;
  CUgreenCtx green = nullptr;
  CUdevice where = 0;
  check(api->cuStreamGetGreenCtx(stream, &green), "get a stream's context");
  if (green != nullptr) {
    check(api->cuCtxFromGreenCtx(&home, green), "get a stream's context");
    check(ContextScope(home)->cuCtxGetDevice(&where), "get a stream's device");
  }
  if (green != nullptr && where == device.context.device) return true;
  throw UsageError("use a native stream: it is not of the primary context of " +
                   to_string(device.place()) + ", nor of a green context there");
}

/// Where a stream's kernels run.
struct Confinement {
  /// In a green context.
  bool green = false;
  /// Empty unless that is Tenure's.
  Handle partition{};
};

class Stream : public backend::Stream {
 public:
  Stream(Device& device, CUstream stream, StreamId id, bool exposed, Confinement where = {},
         bool varies_by_thread = false)
      : backend::Stream(device.kinds.stream, device, stream, exposed, varies_by_thread),
        gpu_(device),
        context_(device.context.get()),
        needed_(context_for(stream, context_)),
        stream_(stream),
        id_(id),
        partition_(std::move(where.partition)),
        batcher_(*this, device) {
    allow_weak_access();
    // The nodes of a batch's replay would run on the whole device.
    if (where.green) state_of(*this).batcher = nullptr;
    state_of(*this).order.await_word = [this](const void* word) {
      check(ContextScope(context_)->cuStreamWaitValue32(stream_, address(word), 1,
                                                        CU_STREAM_WAIT_VALUE_GEQ),
            "wait for a host stream");
    };
  }

  ~Stream() override {
    if (listed_) {
      const std::scoped_lock lock(gpu_.directory.mutex);
      const auto entry = gpu_.directory.streams.find(id_);
      if (entry != gpu_.directory.streams.end() && entry->second == this) {
        gpu_.directory.streams.erase(entry);
      }
    }
    if (last_capture_ != 0) {
      const std::scoped_lock lock(gpu_.directory.mutex);
      const auto [first, last] = gpu_.directory.captured.equal_range(stream_);
      gpu_.directory.captured.erase(
          std::find_if(first, last, [this](const auto& entry) { return entry.second == this; }));
    }
    if (!owned_) return;
    // The driver cannot destroy a stream whose green context has gone.
    gpu_.clean_up_later([stream = stream_, outlives_it = partition_](const ContextScope& api) {
      check(api->cuStreamDestroy(stream), "destroy a stream");
    });
  }

  /// The one timeline of the stream with this id.
  static Ref<Stream> find_or_borrow(Device& device, CUstream stream, StreamId id,
                                    bool green = false) {
    if (id == unknown_id) return find_in_capture(device, stream, green);
    const DeferralScope deferral;
    std::unique_lock lock(device.directory.mutex);
    auto& streams = device.directory.streams;
    if (const auto entry = streams.find(id); entry != streams.end()) {
      if (auto known = Ref<Stream>::try_share(static_cast<Stream&>(*entry->second))) return known;
    }
    Ref<Stream> borrowed = make_owner<Stream>(device, stream, id, true, Confinement{green});
    borrowed->listed_ = true;
    state_of(*borrowed).order.queue_id = id;
    streams[id] = borrowed.get();
    lock.unlock();
    introduce(device.context, stream);
    return borrowed;
  }

  /// The timeline that is already in the stream's capture, whose locks the borrower must share.
  static Ref<Stream> find_in_capture(Device& device, CUstream stream, bool green) {
    Ref<Stream> second = make_owner<Stream>(device, stream, unknown_id, true, Confinement{green});
    const std::uint64_t capture = second->capture_id();
    for (Ref<Stream>& twin : second->captured_twins()) {
      if (twin->last_capture_ == capture) return std::move(twin);
    }
    return second;
  }

  /// A second timeline may have no handle left but its own, while it holds an export for its next
  /// tick. So a call that shows that the stream exists gives it that tick.
  void tick_second_timelines() {
    for (const Ref<Stream>& twin : captured_twins()) {
      try {
        if (twin->id_ == unknown_id) detail::stamp_held(*twin);
      } catch (const UsageError&) {
        return;  // This is inside an enqueue, so it is left to a later call.
      }
    }
  }

  void take_ownership() noexcept { owned_ = true; }
  [[nodiscard]] bool is_borrowed() const noexcept override { return !owned_; }
  [[nodiscard]] StreamId id() const noexcept { return id_; }

  void* native() override {
    expose();
    const std::scoped_lock lock(gpu_.directory.mutex);
    if (id_ != unknown_id) gpu_.directory.streams[id_] = this;
    listed_ = true;
    return stream_;
  }

  std::uint64_t capture_id() override {
    const auto lock = lock_capture();
    return capture_info().id;
  }

  bool done() override {
    const auto lock = lock_capture();
    refuse_in_capture("query a stream: it is being captured, so its work is not running");
    const CUresult result = RelaxedScope(context_)->cuStreamQuery(stream_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "query a stream");
    return result == CUDA_SUCCESS;
  }

 protected:
  [[nodiscard]] Device& gpu() const noexcept { return gpu_; }

 private:
  struct CaptureInfo {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
  };

  void for_each_owner(const Visitor& visit) const override {
    if (partition_) visit(*partition_.owner());
  }

  /// While it is held, no capture of Tenure's begins or ends on this stream.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock_capture() {
    // These refuse a forked child and a host call, for which the lock may never come free.
    (void)cu();
    require_outside_callback("use a stream");
    return std::unique_lock(state_of(*this).capture_mutex);
  }

  CaptureInfo capture_info() {
    CaptureInfo info;
    check_unless_dead(ContextScope(needed_)->cuStreamGetCaptureInfo(
                          stream_, &info.status, &info.id, &info.graph, nullptr, nullptr, nullptr),
                      "inspect a capture");
    if (info.status != CU_STREAM_CAPTURE_STATUS_ACTIVE || info.id == last_capture_) return info;
    const std::scoped_lock lock(gpu_.directory.mutex);
    if (last_capture_ == 0) gpu_.directory.captured.emplace(stream_, this);
    last_capture_ = info.id;
    return info;
  }

  /// The other timelines with this handle that have been seen in a capture.
  std::vector<Ref<Stream>> captured_twins() {
    std::vector<Ref<Stream>> twins;
    if (stream_ == CU_STREAM_PER_THREAD) return twins;  // Those are other threads' streams.
    const DeferralScope deferral;
    const std::scoped_lock lock(gpu_.directory.mutex);
    for (auto [each, end] = gpu_.directory.captured.equal_range(stream_); each != end; ++each) {
      auto twin = Ref<Stream>::try_share(static_cast<Stream&>(*each->second));
      if (twin && twin.get() != this) twins.push_back(std::move(twin));
    }
    return twins;
  }

  Fence record(Fence spare) override try {
    CUevent event = spare != 0 ? event_of(spare) : gpu_.context.take_event();
    Undo give_back([&] {
      if (spare == 0) gpu_.context.return_event(event);
    });
    check(ContextScope(needed_)->cuEventRecord(event, stream_), "record a fence");
    give_back.dismiss();
    return reinterpret_cast<Fence>(event);
  } catch (const DeviceError& error) {
    if (!ends_all_work(static_cast<CUresult>(error.code()))) throw;
    report_failure(error);
    return spare;  // No work is left to wait for.
  }

  bool passed(Fence fence) override {
    if (fence == 0) return true;
    const RelaxedScope api(context_);
    CUresult result = api->cuEventQuery(event_of(fence));
    if (result == CUDA_ERROR_NOT_READY) return false;
    // It returns at once. compute-sanitizer takes a wait as proof of order, but no query.
    if (result == CUDA_SUCCESS) result = api->cuEventSynchronize(event_of(fence));
    try {
      check(result, "wait for work");
    } catch (const DeviceError& error) {
      if (!ends_all_work(result)) throw;
      report_failure(error);
    }
    return true;
  }

  void discard(Fence fence) noexcept override {
    if (fence != 0) gpu_.context.return_event(event_of(fence));
  }

  bool diverted() override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const ContextScope api(needed_);
    const std::scoped_lock lock(state_of(*this).ending_mutex);
    const CUresult result = api->cuStreamIsCapturing(stream_, &status);
    check_unless_dead(result, "ask whether a stream is being captured");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  bool wait_for(Timeline& producer, Fence fence) override {
    if (dynamic_cast<Stream*>(&producer) == nullptr || fence == 0) return false;
    check(ContextScope(context_)->cuStreamWaitEvent(stream_, event_of(fence), 0),
          "wait for another stream");
    return true;
  }

  /// By an event: the stream itself could not be waited for without holding up a capture that
  /// another thread begins meanwhile, or spoiling it. It takes no longer.
  void finish() override {
    tick_second_timelines();
    auto lock = lock_capture();
    refuse_in_capture("synchronize: the stream is being captured; end the capture first");
    const RelaxedScope api(context_);
    CUevent end = nullptr;
    Context::Wait wait = Context::Wait::spins;
    const Undo give_back([&] {
      if (end != nullptr) gpu_.context.return_event(end, wait);
    });
    try {
      wait = gpu_.context.chosen_wait();
      end = gpu_.context.take_event(wait);
      check(api->cuEventRecord(end, stream_), "synchronize");
    } catch (const DeviceError&) {
      // The core calls this when it cannot record a fence, so it must do without one too.
      check(api->cuStreamSynchronize(stream_), "synchronize");
      lock.unlock();
      return report_current_exception();
    }
    lock.unlock();
    check(api->cuEventSynchronize(end), "synchronize");
  }

  /// The driver would refuse too, but would also spoil the capture.
  void refuse_in_capture(const char* message) {
    if (diverted()) throw UsageError(message);
  }

  void issue(const backend::Command& command) override {
    if (const auto* launch = std::get_if<backend::Launch>(&command.operation)) {
      return put(ContextScope(needed_), *launch, false);
    }
    const auto* wait = std::get_if<backend::Wait>(&command.operation);
    const bool joins = wait != nullptr && static_cast<Event*>(wait->event)->captured();
    joins ? join_capture(command) : put(command, false);
  }

  /// The wait draws the stream into its event's capture, which must learn of that before it ends.
  void join_capture(const backend::Command& command) {
    const std::scoped_lock membership(detail::capture_membership_mutex());
    const auto lock = lock_capture();
    put(command, false);
    if (const Ref<backend::Recorder> recorder = recorder_of(capture_info().id)) {
      recorder->capture(*this, {.operation = backend::Nothing{}, .uses = {}}, [] {});
    }
  }

  void issue_diverted(const backend::Command& command) override {
    std::optional<DeferralScope> deferral(std::in_place);
    auto lock = lock_capture();
    const CaptureInfo capture = capture_info();
    if (capture.status == CU_STREAM_CAPTURE_STATUS_NONE) {  // Another thread has just ended it.
      lock.unlock();
      deferral.reset();
      return submit(command);
    }
    if (capture.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      throw UsageError(
          "enqueue: an earlier error has spoilt the stream's capture; end the capture");
    }
    if (const auto* wait = std::get_if<backend::Wait>(&command.operation);
        wait != nullptr && !wait->event->may_divert()) {
      throw UsageError(
          "wait in a capture: the event was recorded outside it; wait before the capture begins");
    }
    if (const Ref<backend::Recorder> recorder = recorder_of(capture.id)) {
      // A captured node stays in its stream's green context.
      if (Owner* partition = partition_.owner()) {
        recorder->capture(*this, {.operation = backend::Nothing{}, .uses = {&partition, 1}}, [] {});
      }
      return recorder->capture(*this, command, [&] { put(command, true); });
    }
    // Another library's capture, whose end no lock of ours can hold off. Its raw replays will wait
    // for nothing, so the host waits here.
    lock.unlock();
    std::vector<Handle> uses;
    for (Owner* owner : command.uses) wait_until_ready(uses.emplace_back(Handle::share(*owner)));
    if (partition_) uses.push_back(partition_);
    const RelaxedScope api(context_);
    if (!uses.empty()) attach_to_graph(capture.graph, std::move(uses));
    put(command, true);
  }

  Ref<backend::Recorder> recorder_of(std::uint64_t capture) {
    const std::scoped_lock lock(gpu_.directory.mutex);
    const auto found = gpu_.directory.recorders.find(capture);
    return found != gpu_.directory.recorders.end() ? found->second : Ref<backend::Recorder>();
  }

  [[nodiscard]] std::atomic<bool>& barrier_flag(bool captured) noexcept {
    return captured ? state_of(*this).reused_in_capture : state_of(*this).freed_since_barrier;
  }

  void put(const ContextScope& api, const backend::Launch& launch, bool captured) {
    Barrier barrier(barrier_flag(captured));
    enqueue(api, stream_, launch, barrier.needed());
    barrier.placed();
  }

  void put(const ContextScope& api, backend::Foreign work, bool captured) {
    constexpr int first_with_early_start = 90;
    if (Barrier barrier(barrier_flag(captured));
        barrier.needed() && gpu_.properties().architecture >= first_with_early_start) {
      // Its launches cannot be changed, but none starts early across a fill.
      check(api->cuMemsetD8Async(gpu_.context.scratch(), 0, 1, stream_), "enqueue");
      barrier.placed();
    }
    work.enqueue(work.context, stream_);
  }

  void put(const backend::Command& command, bool captured) {
    const ContextScope api(context_);
    const support::Overloaded visitor{
        [](backend::Nothing) {},
        [&](const backend::Launch& launch) { put(api, launch, captured); },
        [&](backend::Copy copy) { enqueue(api, stream_, copy); },
        [&](backend::Fill fill) { enqueue(api, stream_, fill); },
        [&](backend::Call call) {
          check(api->cuLaunchHostFunc(stream_, backend::HostCall::run, call.call), "host call");
        },
        [&](backend::Record mark) {
          auto& event = static_cast<Event&>(*mark.event);
          check(api->cuEventRecord(event.get(), stream_), "record an event");
          event.note_record(captured);
        },
        [&](backend::Wait wait) {
          auto& event = static_cast<Event&>(*wait.event);
          check(api->cuStreamWaitEvent(stream_, event.get(), 0), "wait for an event");
          // A programmatic launch would make this edge programmatic too, and so overtake the wait.
          if (captured || event.captured()) barrier_flag(true) = true;
        },
        [&](backend::Foreign work) { put(api, work, captured); }};
    std::visit(visitor, command.operation);
  }

  Device& gpu_;
  CUcontext context_;
  /// Null if the stream brings its own.
  CUcontext needed_;
  CUstream stream_;
  StreamId id_;
  Handle partition_;
  Batcher batcher_;
  std::atomic<bool> owned_{false};
  bool listed_ = false;
  /// The id of the last capture that it was seen in. Unless zero, it is in `Directory::captured`.
  std::atomic<std::uint64_t> last_capture_{0};
};

/// The per-thread default handle, which is no queue itself.
class PerThreadStream final : public Stream {
 public:
  explicit PerThreadStream(Device& device)
      : Stream(device, CU_STREAM_PER_THREAD, unknown_id, true, {}, true) {}

  backend::Stream& for_this_thread() override {
    require_outside_callback("use a stream");
    const StreamId current = id_of(gpu().context, CU_STREAM_PER_THREAD);
    const DeferralScope deferral;
    const std::scoped_lock lock(mutex_);
    // Thread ids are reused, which bounds the map. A new thread's stream has a new id.
    Ref<Stream>& stream = streams_[std::this_thread::get_id()];
    if (!stream || stream->id() != current) {
      stream = find_or_borrow(gpu(), CU_STREAM_PER_THREAD, current);
    }
    return *stream;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::thread::id, Ref<Stream>> streams_;
};

}  // namespace

Ref<backend::Stream> Device::create_stream(const StreamOptions& options) {
  return create_stream_in({}, options);
}

Ref<backend::Stream> Device::create_stream_in(const Handle& partition,
                                              const StreamOptions& options) {
  require_outside_callback("create a stream");
  const RelaxedScope api(context.get());
  CUstream stream = nullptr;
  check(partition
            ? api->cuGreenCtxStreamCreate(&stream, partition.native<CUgreenCtx>(),
                                          CU_STREAM_NON_BLOCKING, options.priority)
            : api->cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, options.priority),
        "create a stream");
  Undo destroy([&] { api->cuStreamDestroy(stream); });
  introduce(context, stream);
  Ref<Stream> created = make_owner<Stream>(*this, stream, id_of(context, stream), false,
                                           Confinement{static_cast<bool>(partition), partition});
  created->take_ownership();
  destroy.dismiss();
  return created;
}

Ref<backend::Stream> Device::wrap_stream(void* native, backend::Ownership ownership) {
  require_outside_callback("borrow a stream");
  auto* stream = native != nullptr ? static_cast<CUstream>(native) : CU_STREAM_LEGACY;
  const bool adopted = ownership == backend::Ownership::adopted;
  if (adopted && (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)) {
    throw UsageError("adopt a stream: a default stream cannot be destroyed; borrow it instead");
  }
  if (stream == CU_STREAM_PER_THREAD) return make_owner<PerThreadStream>(*this);

  const RelaxedScope api(context.get());
  Undo destroy([&] {
    if (adopted) api->cuStreamDestroy(stream);
  });
  const bool green = is_green(*this, stream);
  Ref<Stream> wrapped = Stream::find_or_borrow(*this, stream, id_of(context, stream), green);
  if (adopted) wrapped->take_ownership();
  destroy.dismiss();
  if (wrapped->id() != unknown_id) wrapped->tick_second_timelines();
  return wrapped;
}

void Device::set_recorder(std::uint64_t capture, Ref<backend::Recorder> recorder) {
  const DeferralScope deferral;
  const std::scoped_lock lock(directory.mutex);
  if (recorder) {
    directory.recorders[capture] = std::move(recorder);
  } else {
    directory.recorders.erase(capture);
  }
}

}  // namespace tenure::cuda
