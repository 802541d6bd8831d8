/// CUDA streams as timelines. Their fences are events from the context's pool.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/support/paths.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

using StreamId = unsigned long long;

CUevent event_of(Fence fence) noexcept {
  return reinterpret_cast<CUevent>(fence);  // NOLINT(performance-no-int-to-ptr)
}

/// The id of a stream that is borrowed during a capture, which asking for the id would invalidate.
/// Its timeline is then found by the handle and the capture's id. If Tenure has not seen the stream
/// in that capture, the stream gets a second timeline, and at worst waits for its own earlier work.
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

/// Makes a new stream wait for the context's idle stream, which costs no time. compute-sanitizer
/// takes a wait on the host as proof of order only for the streams that exist at the time. This
/// wait passes that proof on to the new stream.
void introduce(Context& context, CUstream stream) {
  const RelaxedScope api(context.get());
  CUevent event = context.take_event();
  const Undo give_back([&] { context.return_event(event); });
  check(api->cuEventRecord(event, context.idle_stream()), "set up a stream");
  check(api->cuStreamWaitEvent(stream, event, 0), "set up a stream");
}

/// The context in which the stream's kernels run: the device's own, or a green context on the
/// device. Throws for a stream of any other context.
CUcontext context_of(const Device& device, CUstream stream) {
  // Asking about the legacy stream would spoil the capture of any blocking stream.
  if (stream == CU_STREAM_LEGACY) return device.context.get();
  const RelaxedScope api(device.context.get());
  CUcontext home = nullptr;
  const CUresult result = api->cuStreamGetCtx(stream, &home);
  // Drivers for CUDA 12 answer "not supported" for a green context's stream.
  if (result != CUDA_ERROR_NOT_SUPPORTED) check(result, "get a stream's context");
  if (home == device.context.get()) return home;
  CUgreenCtx green = nullptr;
  CUdevice where = 0;
  check(api->cuStreamGetGreenCtx(stream, &green), "get a stream's context");
  if (green != nullptr) {
    check(api->cuCtxFromGreenCtx(&home, green), "get a stream's context");
    check(ContextScope(home)->cuCtxGetDevice(&where), "get a stream's device");
  }
  if (green != nullptr && where == device.context.device) return home;
  throw UsageError("use a native stream: it does not belong to the primary context of " +
                   to_string(device.place()) +
                   ", or to a green context there; create the stream in one of those");
}

backend::StreamTraits with_batches_if_possible(const Device& device, backend::StreamTraits traits) {
  // A stream does not batch in these cases:
  // - It is in a green context, which a replay's nodes would leave.
  // - It is the per-thread stream. Any thread may have to flush, and on another thread the handle
  //   names another queue.
  // - CUDA_LAUNCH_BLOCKING is set to find the kernel at fault, which a replay would hide.
  // - TENURE_BATCH turns batches off.
  traits.can_batch =
      traits.context == device.context.get() && traits.queue != CU_STREAM_PER_THREAD &&
      support::environment("CUDA_LAUNCH_BLOCKING") != "1" && support::is_on("TENURE_BATCH", true);
  return traits;
}

class Stream : public backend::Stream {
 public:
  Stream(Device& device, StreamId id, backend::StreamTraits traits)
      : backend::Stream(device.kinds.stream, device,
                        with_batches_if_possible(device, std::move(traits))),
        gpu_(device),
        context_(device.context.get()),
        needed_(context_for(queue(), context_)),
        stream_(static_cast<CUstream>(queue())),
        id_(id) {
    allow_weak_access();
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
    gpu_.clean_up_later(
        [stream = stream_, outlives_it = traits().partition](const ContextScope& api) {
          check(api->cuStreamDestroy(stream), "destroy a stream");
        });
  }

  /// Returns the one timeline of the native stream with this id, and creates it if there is none.
  static Ref<Stream> find_or_borrow(Device& device, CUstream stream, StreamId id,
                                    CUcontext context) {
    if (id == unknown_id) return find_in_capture(device, stream, context);
    const DeferralScope deferral;
    std::unique_lock lock(device.directory.mutex);
    auto& streams = device.directory.streams;
    if (const auto entry = streams.find(id); entry != streams.end()) {
      if (auto known = Ref<Stream>::try_share(static_cast<Stream&>(*entry->second))) return known;
    }
    Ref<Stream> borrowed = make_owner<Stream>(
        device, id,
        backend::StreamTraits{
            .queue = stream, .context = context, .borrowed_id = id, .exposed = true});
    borrowed->listed_ = true;
    streams[id] = borrowed.get();
    lock.unlock();
    introduce(device.context, stream);
    return borrowed;
  }

  /// Returns the timeline that is already in the stream's capture, since the borrower must share
  /// that timeline's locks. If Tenure has seen none there, creates a second timeline.
  static Ref<Stream> find_in_capture(Device& device, CUstream stream, CUcontext context) {
    Ref<Stream> second = make_owner<Stream>(
        device, unknown_id,
        backend::StreamTraits{.queue = stream, .context = context, .exposed = true});
    const std::uint64_t capture = second->capture_id();
    for (Ref<Stream>& twin : second->captured_twins()) {
      if (twin->last_capture_ == capture) return std::move(twin);
    }
    return second;
  }

  /// Gives a tick to each second timeline of this queue that is waiting for one. Such a timeline
  /// may hold an export until its next tick, and have no handle left through which to get one. A
  /// borrowed queue may be touched only while it is known to exist, so call this from a user's call
  /// on the queue.
  void tick_second_timelines() {
    for (const Ref<Stream>& twin : captured_twins()) {
      try {
        if (twin->id_ == unknown_id) detail::Track::of(*twin).stamp_held();
      } catch (const UsageError&) {
        return;  // This thread is inside an enqueue, so a later call gives the tick.
      }
    }
  }

  void take_ownership() noexcept { owned_ = true; }
  [[nodiscard]] bool is_borrowed() const noexcept override { return !owned_; }
  backend::Stream& for_this_thread() override { return *this; }
  [[nodiscard]] StreamId id() const noexcept { return id_; }

  void* native() override {
    expose_queue();
    const std::scoped_lock lock(gpu_.directory.mutex);
    if (id_ != unknown_id) gpu_.directory.streams[id_] = this;
    listed_ = true;
    return stream_;
  }

  bool done() override {
    const CaptureLock lock = lock_outside_capture(
        "query a stream: it is being captured, so its work is not running; end the "
        "capture first");
    const CUresult result = RelaxedScope(context_)->cuStreamQuery(stream_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "query a stream");
    return result == CUDA_SUCCESS;
  }

 protected:
  [[nodiscard]] Device& gpu() const noexcept { return gpu_; }

 private:
  CaptureInfo capture_info() override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    check_unless_dead(ContextScope(needed_)->cuStreamGetCaptureInfo(stream_, &status, &id, &graph,
                                                                    nullptr, nullptr, nullptr),
                      "inspect a capture");
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      return {.capturing = status != CU_STREAM_CAPTURE_STATUS_NONE};
    }
    const CaptureInfo info{.capturing = true, .valid = true, .id = id, .graph = graph};
    if (id == last_capture_) return info;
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
    const backend::Batcher::Unwatched unwatched(batcher());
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
    // The event has passed, so this wait returns at once. But compute-sanitizer takes only a wait
    // as proof of order, and a pool's trim takes only memory whose free the host has waited for. A
    // query serves for neither.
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

  bool queue_is_capturing() override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = ContextScope(needed_)->cuStreamIsCapturing(stream_, &status);
    check_unless_dead(result, "ask whether a stream is being captured");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  bool wait_for(Timeline& producer, Fence fence) override {
    if (dynamic_cast<Stream*>(&producer) == nullptr || fence == 0) return false;
    const backend::Batcher::Unwatched unwatched(batcher());
    check(ContextScope(context_)->cuStreamWaitEvent(stream_, event_of(fence), 0),
          "wait for another stream");
    return true;
  }

  /// Waits for the stream through an event, which is no slower. A wait for the stream itself would
  /// hold up or invalidate a capture that another thread begins meanwhile.
  void finish() override {
    tick_second_timelines();
    CaptureLock lock =
        lock_outside_capture("synchronize: the stream is being captured; end the capture first");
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
      // The core calls `finish` when it cannot record a fence, so `finish` must also work without
      // an event.
      check(api->cuStreamSynchronize(stream_), "synchronize");
      lock.unlock();
      return report_current_exception();
    }
    lock.unlock();
    check(api->cuEventSynchronize(end), "synchronize");
  }

  void issue(const backend::Command& command, backend::IssueOptions options) override {
    issue_on(gpu_, stream_, command, options);
  }

  void attach_to_foreign_graph(void* graph, std::vector<Handle> handles) override {
    const RelaxedScope api(context_);
    attach_to_graph(static_cast<CUgraph>(graph), std::move(handles));
  }

  /// Waits for a word of pinned memory that the relay sets. A host function that blocked instead
  /// would hold up every other host function, perhaps including the work that it waits for.
  void wait_across(backend::Stream& relay, const detail::Point& /*point*/) override {
    const Buffer word = detail::allocate(gpu_.pinned_memory(), nullptr, sizeof(std::uint32_t));
    auto* flag = static_cast<std::uint32_t*>(word.data());
    *flag = 0;
    const std::array uses{word.owner()};
    {
      Work signal(relay, uses);
      static_cast<backend::HostStream&>(relay).signal(*flag, progress_of(*this));
      signal.commit();
    }
    Work work(*this, uses);
    if (work.capturing()) return;
    check(ContextScope(context_)->cuStreamWaitValue32(stream_, address(word.data()), 1,
                                                      CU_STREAM_WAIT_VALUE_GEQ),
          "wait for a host stream");
    work.commit();
  }

  void wait_for_legacy_stream() override {
    constexpr const char* operation = "wait for the default stream";
    const RelaxedScope api(context_);
    // The legacy stream cannot be used while a blocking stream is being captured. Only the
    // per-thread stream can then stand in for it.
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const bool is_barred =
        api->cuStreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    if (is_barred) check(api->cuStreamIsCapturing(CU_STREAM_PER_THREAD, &status), operation);
    if (is_barred && status != CU_STREAM_CAPTURE_STATUS_NONE) {
      throw UsageError(
          "wait for the default stream: the per-thread stream is being captured; end the batch "
          "before that capture begins");
    }
    CUevent event = gpu_.context.take_event();
    const Undo give_back([&] { gpu_.context.return_event(event); });
    check(api->cuEventRecord(event, is_barred ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY),
          operation);
    check(api->cuStreamWaitEvent(stream_, event, 0), operation);
  }

  Device& gpu_;
  CUcontext context_;
  /// The context that must be current for a call on the stream. Null if the stream brings its own.
  CUcontext needed_;
  CUstream stream_;
  StreamId id_;
  std::atomic<bool> owned_{false};
  bool listed_ = false;
  /// The id of the last capture that the stream was seen in. Unless that is zero, the stream is in
  /// `Directory::captured`.
  std::atomic<std::uint64_t> last_capture_{0};
};

/// The per-thread default stream. It is not a queue itself: `for_this_thread` finds the calling
/// thread's.
class PerThreadStream final : public Stream {
 public:
  explicit PerThreadStream(Device& device)
      : Stream(device, unknown_id,
               {.queue = CU_STREAM_PER_THREAD,
                .context = device.context.get(),
                .exposed = true,
                .varies_by_thread = true}) {}

  backend::Stream& for_this_thread() override {
    require_outside_callback("use a stream");
    const StreamId current = id_of(gpu().context, CU_STREAM_PER_THREAD);
    const DeferralScope deferral;
    const std::scoped_lock lock(mutex_);
    // Thread ids are reused, which bounds the map. A new thread's stream has a new id.
    Ref<Stream>& stream = streams_[std::this_thread::get_id()];
    if (!stream || stream->id() != current) {
      stream = find_or_borrow(gpu(), CU_STREAM_PER_THREAD, current, gpu().context.get());
    }
    return *stream;
  }

 private:
  detail::Mutex<detail::Lock::per_thread_streams> mutex_;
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
  CUcontext home = context.get();
  if (partition)
    check(api->cuCtxFromGreenCtx(&home, partition.native<CUgreenCtx>()), "create a stream");
  Ref<Stream> created = make_owner<Stream>(
      *this, id_of(context, stream),
      backend::StreamTraits{
          .queue = stream, .context = home, .partition = partition, .ordered = options.ordered});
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
  CUcontext home = context_of(*this, stream);
  Ref<Stream> wrapped = Stream::find_or_borrow(*this, stream, id_of(context, stream), home);
  if (adopted) wrapped->take_ownership();
  destroy.dismiss();
  if (wrapped->id() != unknown_id) wrapped->tick_second_timelines();
  return wrapped;
}

}  // namespace tenure::cuda
