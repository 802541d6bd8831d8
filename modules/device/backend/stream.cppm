/// The base classes of streams, events and captures, which plugins derive from.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>
export module tenure.device:backend.stream;

import tenure.tensor;
import :backend.batcher;
import :buffer;
import :command;
import :options;
import :order;

namespace tenure {

export class Allocator;

export namespace backend {
class Capture;
}  // namespace backend

namespace detail {
class OrderedCommand;
struct Conflict;
}  // namespace detail

export namespace backend {

class Event : public Owner {
 public:
  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  virtual bool done() = 0;
  virtual void synchronize() = 0;
  virtual double seconds_since(Event& start) = 0;
  /// The driver's handle, for a command or a node. Unlike `native`, this does not expose the event.
  [[nodiscard]] virtual void* handle() const noexcept = 0;
  /// Whether other libraries can see the event, and so may have recorded it in a capture.
  [[nodiscard]] virtual bool is_exposed() const noexcept = 0;
  /// Whether Tenure's latest record of the event was in a capture.
  [[nodiscard]] inline bool is_captured() const noexcept { return capture_id_ != 0; }

 protected:
  Event(Kind kind, Device& device);

 private:
  friend class Stream;

  Device& device_;
  std::atomic<std::uint64_t> capture_id_{0};
};

/// A capture that Tenure began. It has the lock, the member streams and the access log. The graph
/// plugin derives from it and adds the graph, and `tenure::Capture` is the user's scope around it.
///
/// The driver does not guard a graph against threads, and a record or a wait on any stream of a
/// capture changes the capture's graph. So one lock is held for each whole command, on every member
/// stream, and for the end of the capture. A command is therefore either wholly in the graph, or
/// runs.
class Capture : public Owner {
 public:
  void begin();
  /// Ends the capture, whether this function returns or throws.
  void end();
  void abandon() noexcept;

  /// Allocates for `stream`, which is in the capture. The result is empty unless the capture reuses
  /// memory.
  [[nodiscard]] Buffer allocate(Stream& stream, Allocator& pool, std::size_t bytes);

 protected:
  Capture(Kind kind, Stream& origin);
  ~Capture() override;

  /// Gives the driver a command. Call it from `record`.
  void issue(Stream& stream, const Command& command) const;

 private:
  friend class Stream;
  /// The accesses of the captured commands, for ordered streams and the race check.
  struct Log;

  // None of the virtual functions below overlaps with any other call on the capture.
  virtual void begin_native() = 0;
  /// Must call `issue`, and make the graph retain what the command uses.
  virtual void record(Stream& stream, const Command& command) = 0;
  /// If this throws, `discard_native` is called next.
  virtual void end_native() = 0;
  virtual void discard_native() noexcept = 0;
  /// Implements `allocate`. The lock is held.
  virtual Buffer allocate_temporary(Stream& stream, Allocator& pool, std::size_t bytes) = 0;

  /// Finds the capture with this id of the driver's. The result is empty if the capture is not
  /// Tenure's, or has ended.
  [[nodiscard]] static Ref<Capture> find(std::uint64_t id);
  /// Makes an ordered stream join any open capture whose work conflicts with the stream's command.
  static void join_conflicting(Stream& stream, const detail::OrderedCommand& order);
  /// Captures a command. Does nothing, and returns false, if `stream` is no longer in this capture.
  [[nodiscard]] bool add(Stream& stream, const Command& command, detail::OrderedCommand* order);
  void note_product(Stream& stream, Owner& product);

  [[nodiscard]] inline Timeline* origin_stream() const { return static_cast<Timeline*>(origin()); }

  // The functions below need `mutex_`.
  void add_member(Stream& stream);
  bool wait_for_conflicts(Stream& stream, const detail::OrderedCommand& order);
  void log(Stream& stream, detail::OrderedCommand& order);
  void stop_queries() noexcept;
  void close() noexcept;

  /// Recursive, because a user's `enqueue` function may drop an export, which enqueues.
  detail::Mutex<detail::Lock::capture, std::recursive_mutex> mutex_;
  std::uint64_t id_ = 0;
  /// Set by `stop_queries`.
  std::atomic<bool> ending_{false};
  /// The stream that began the capture, and then each stream that has joined. The capture keeps
  /// them alive.
  std::vector<Stream*> members_;
  /// Whether the log has an ordered stream's access. Read without the lock.
  std::atomic<bool> has_ordered_work_{false};
  /// Null once the capture has ended.
  std::unique_ptr<Log> log_;
};

/// The blocks that a stream has dropped and keeps for its next allocations. See memory/.
class MemoryCache {
 public:
  /// Called when the stream is released. The stream has no work left by then.
  virtual void close() noexcept = 0;

 protected:
  ~MemoryCache() = default;
};

struct IssueOptions {
  /// No kernel of the command may start before all earlier kernels have ended.
  bool barrier = false;
  /// The kernel was compiled with `early_start`, and may start before the previous one has ended.
  bool early = false;
  bool captured = false;
};

/// What never changes about a stream.
struct StreamTraits {
  /// The native handle. Null on the host.
  void* queue = nullptr;
  /// The native context in which the stream's kernels run. Null on the host.
  void* context = nullptr;
  /// Empty unless the stream belongs to one of Tenure's partitions.
  Handle partition{};
  /// See `OrderedTimeline::borrowed_id`.
  std::uint64_t borrowed_id = 0;
  bool exposed = false;
  bool ordered = false;
  bool can_batch = false;
  /// The handle names a different queue on each thread: see `Stream::for_this_thread`.
  bool varies_by_thread = false;
};

class Stream : public detail::OrderedTimeline, public Sink {
 public:
  /// The only way to enqueue a command. It orders the command, hands it to the capture, the batch
  /// or the back end, and stamps the owners of its accesses.
  void submit(const Command& command) final;
  /// Tells ordering and the race check that another library's work on this stream may use `tensor`
  /// from now on or, if `begins` is false, has stopped using it.
  void order_export(const Tensor& tensor, bool begins);
  /// Tells the race check that the first use of `product` elsewhere waits for the work so far.
  void note_product(Owner& product);

  [[nodiscard]] inline const StreamTraits& traits() const noexcept { return traits_; }
  /// The native handle, for use during a `Work`. Unlike `native`, this does not expose the stream.
  [[nodiscard]] inline void* queue() const noexcept { return traits_.queue; }
  [[nodiscard]] inline Batcher& batcher() noexcept { return batcher_; }
  virtual bool done() = 0;
  /// Whether another library will destroy the queue.
  [[nodiscard]] virtual bool is_borrowed() const noexcept = 0;
  /// For the per-thread default stream, returns the calling thread's stream, which is valid until
  /// this thread's next such call. Any other stream returns itself.
  virtual Stream& for_this_thread() = 0;

  [[nodiscard]] inline bool is_capturing() { return capturing(); }
  /// Whether the stream is outside any capture. Unlike `is_capturing`, this seldom asks the driver,
  /// and throws where no enqueue is allowed.
  [[nodiscard]] bool runs_its_work();
  [[nodiscard]] bool makes_lasting_node() final;
  /// The driver's id for the stream's capture, or zero if there is none.
  [[nodiscard]] std::uint64_t capture_id();
  /// The capture that the stream is in. Empty unless Tenure began that capture.
  [[nodiscard]] Ref<Capture> capture();

  /// Gives the next kernel a barrier. Call this when memory is freed or reused, because a
  /// programmatic launch can start while earlier kernels still run, even across a free and an
  /// event. Another library's launches cannot be changed, so their barrier is a fill of one byte.
  inline void require_barrier(bool in_capture) noexcept {
    if (!barrier_flag(in_capture)) barrier_flag(in_capture) = true;
  }
  /// Notes that the stream's next captured kernel also depends on unknown nodes, so that it must
  /// not start early.
  inline void join_in_capture() noexcept {
    require_barrier(true);
    last_start_in_capture_ = Start::programmatic;
  }
  [[nodiscard]] inline std::atomic<bool>& barrier_flag(bool in_capture) noexcept {
    return in_capture ? needs_barrier_in_capture_ : needs_barrier_;
  }

  /// The stream's cache of dropped blocks, which `create` makes at the first call.
  MemoryCache& memory_cache(std::shared_ptr<MemoryCache> (*create)(Timeline&));
  /// Waits until `bytes` more of staged uploads fit under `limit`.
  void make_room_to_stage(std::size_t bytes, std::size_t limit);
  /// Counts `bytes` as staged until the stream's work so far has finished.
  void count_staged(std::size_t bytes);

 protected:
  struct CaptureInfo {
    bool capturing = false;
    /// False after an error has invalidated the capture. The id and the graph are then unknown.
    bool valid = false;
    std::uint64_t id = 0;
    void* graph = nullptr;
  };
  using CaptureLock = std::unique_lock<detail::Mutex<detail::Lock::stream_capture>>;

  Stream(Kind kind, Device& device, StreamTraits traits);
  ~Stream() override;

  /// Calls `Timeline::expose`, and keeps raw kernels from overlapping the stream's last kernel.
  void expose_queue();

  /// For a driver call that is illegal in a capture. Throws `UsageError(refusal)` during a capture,
  /// and otherwise keeps the stream out of Tenure's captures for as long as the result is held.
  [[nodiscard]] CaptureLock lock_outside_capture(const char* refusal);

 private:
  friend class Batcher;
  friend class Capture;

  /// Gives the operation to the queue.
  virtual void issue(const Command& command, IssueOptions options) = 0;
  // `queue_is_capturing` and `capture_info` ask the driver. They are never called while a capture
  // of this stream begins or ends.
  [[nodiscard]] virtual bool queue_is_capturing() = 0;
  [[nodiscard]] virtual CaptureInfo capture_info() = 0;
  /// Makes another library's native graph, and its executables, keep `handles` alive.
  virtual void attach_to_foreign_graph(void* graph, std::vector<Handle> handles) = 0;
  /// Makes later work wait for `point`, which is on the host if this stream is on a GPU, or the
  /// reverse. `relay` is a stream of that other device, and has just been made to wait for `point`.
  ///
  /// If the awaited work fails, this stream must fail too. A host stream then skips all its later
  /// work. A GPU cannot skip work, so its stream goes on and is only marked as failed.
  virtual void wait_across(Stream& relay, const detail::Point& point) = 0;
  /// Makes later work wait for the work so far on the legacy stream. Only a batch calls it.
  virtual void wait_for_legacy_stream() = 0;

  bool capturing() final;
  void for_each_owner(const Visitor& visit) const final;

  [[nodiscard]] bool try_submit(const Command& command, detail::OrderedCommand* order);
  void submit_ordered(const Command& command);
  void submit_unordered(const Command& command);
  void issue_in(std::uint64_t capture, const Command& command);
  void issue_behind_last(const Command& command, bool barrier, bool captured);
  void end_overlap(bool captured);
  [[nodiscard]] bool takes_raw_work() noexcept;
  [[nodiscard]] bool add_to_capture(const Command& command, detail::OrderedCommand* order);
  [[nodiscard]] bool wait_outside_capture(const Command& command);
  void wait_for_conflicts(detail::OrderedCommand& order);
  [[nodiscard]] bool queue_wait(const detail::Conflict& conflict);
  [[nodiscard]] CaptureLock lock_capture();
  [[nodiscard]] Capture* own_capture();
  static void require_capturable(const CaptureInfo& capture, const Command& command);

  const StreamTraits traits_;
  const std::uint8_t generation_ = detail::process_generation();
  Batcher batcher_{*this};
  /// Whether the next kernel needs a barrier. Cleared only under the timeline's lock or, for the
  /// second flag, the capture's.
  std::atomic<bool> needs_barrier_{false};
  std::atomic<bool> needs_barrier_in_capture_{false};
  /// How the queue's latest kernel starts. Changed only under the timeline's lock or, for the
  /// second value, the capture's.
  std::atomic<Start> last_start_{Start::no_kernel};
  std::atomic<Start> last_start_in_capture_{Start::no_kernel};

  /// Guards `capture_`, and is held for each driver call that asks about a capture or enters one.
  detail::Mutex<detail::Lock::stream_capture> capture_mutex_;
  /// Set while the stream is in a capture that Tenure began.
  Capture* capture_ = nullptr;

  /// The relays, which wait in this stream's place: one on the host for a GPU's stream, and one on
  /// each GPU for a host stream.
  std::vector<Ref<Stream>> relays_;
  detail::Mutex<detail::Lock::relays> relays_mutex_;

  struct StagedUpload {
    detail::Tick tick;
    std::size_t bytes;
  };
  /// Guards the members below.
  detail::Mutex<detail::Lock::leaf> memory_mutex_;
  std::atomic<bool> has_memory_cache_{false};
  std::shared_ptr<MemoryCache> memory_cache_;
  /// Oldest first.
  std::list<StagedUpload> staged_;
  std::size_t staged_bytes_ = 0;
};

/// The base class of the host device's streams.
class HostStream : public Stream {
 public:
  /// Inside a `Work`, queues a task that sets `flag` to 1. A GPU cannot skip what it has been
  /// given, so the task runs even if this stream has failed, and then marks `waiter` as failed too.
  virtual void signal(std::uint32_t& flag, std::shared_ptr<detail::Progress> waiter) = 0;

 protected:
  using Stream::Stream;

 private:
  /// The host has no legacy stream.
  inline void wait_for_legacy_stream() final {}
};

/// A host function that has been queued. A back end calls `run` with the call's address, on one of
/// its own threads. The call is listed until it has run, so that an exit can wait for it.
class HostCall final : public Owner {
 public:
  /// Creates and lists a call that will be submitted to `sink`.
  [[nodiscard]] static Ref<HostCall> create(Sink& sink, std::function<void()> function);
  HostCall(std::function<void()> function, bool on_gpu);
  ~HostCall() override;

  static void run(void* call) noexcept;
  /// Whether any GPU's streams or graphs hold a host call.
  [[nodiscard]] static bool any_on_gpu() noexcept;

 private:
  std::function<void()> function_;
  bool on_gpu_;
};

/// Null unless `sink` is a stream that is not being captured.
[[nodiscard]] Stream* running_stream(Sink& sink);

}  // namespace backend

export namespace detail {

/// Waits for the host calls that are queued, and for all the work of host streams. After 10
/// seconds, or `TENURE_EXIT_SECONDS`, the remaining calls are given up, and never run. The error
/// handler gets their names, and the names of calls that were skipped because earlier work failed.
///
/// An exit calls this function. So should an interpreter, before it ends.
void finish_host_work() noexcept;

/// Makes an exit call `finish_host_work`. Call this when host work may be queued on `device`, or
/// behind the device's work.
void finish_host_work_at_exit(const backend::Device& device);

// Work that another library aborts, as NCCL does when a rank has died. An aborted kernel ends as if
// it had succeeded, so its queue reports no error, and the user must be told in another way.

/// Creates a witness: an owner that has the stamps of all unfinished work that reaches `holder`,
/// including work that reaches it through groups and executables.
[[nodiscard]] Handle witness_of(Owner& holder);
/// The unfinished work that reaches `holder`. A background thread polls it from now on.
[[nodiscard]] Points unfinished_work_on(Owner& holder);
/// Whether `point` has passed. It asks the queue, unless another thread is enqueuing there.
[[nodiscard]] bool poll(const Point& point) noexcept;
/// Removes the points that are known to have passed, without waiting.
void remove_finished(Points& points) noexcept;

/// Reports aborted work to the user. While an `Interruption` exists, graphs that hold `cause` are
/// not replayed. If any work that reaches `cause` is unfinished, the user's next wait throws
/// `error`, and so does the next wait for each timeline that has such work.
class Interruption {
 public:
  /// `cause` must outlive the interruption. Set `unseen_work` if `cause` may have work that Tenure
  /// does not know of.
  Interruption(Owner& cause, const DeviceError& error, bool unseen_work);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  [[nodiscard]] inline bool cut_work_short() const noexcept { return cut_work_short_; }

 private:
  Owner& cause_;
  bool cut_work_short_ = false;
};

/// While this flag is false, `throw_interruption` and `refuse_interrupted` have nothing to do.
extern std::atomic<bool> any_interruption;

/// Throws any error of an `Interruption` that a wait for `subject` must report. `subject` is a
/// timeline, an owner that work has named, or null for a wait for everything. A wait inside a
/// release is not the user's, and throws nothing.
void throw_interruption(Owner* subject);
/// Throws if `holder` is the cause of an `Interruption`, or holds one through its edges.
void refuse_interrupted(Owner& holder);

}  // namespace detail

/// Clears a stream's barrier flag if the command can serve as the barrier. The destructor sets the
/// flag again unless `placed` has been called.
class Barrier {
 public:
  inline Barrier(std::atomic<bool>& flag, const backend::Command& command) noexcept
      : flag_(flag),
        needed_(flag &&
                (command.as<backend::Launch>() != nullptr ||
                 command.as<backend::Foreign>() != nullptr) &&
                flag.exchange(false)) {}
  Barrier(const Barrier&) = delete;
  Barrier& operator=(const Barrier&) = delete;
  inline ~Barrier() {
    if (needed_) flag_ = true;
  }

  [[nodiscard]] inline bool needed() const noexcept { return needed_; }
  inline void placed() noexcept { needed_ = false; }

 private:
  std::atomic<bool>& flag_;
  bool needed_;
};

}  // namespace tenure
