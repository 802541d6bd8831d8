/// Streams, and what a command meets on its way through one: a batch, a capture and the back end.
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

/// A capture that Tenure began. Its one lock is held for each whole command and for the end. So a
/// command is either wholly in the graph or runs, and no two threads are ever inside the driver
/// with the capture's graph, which the driver does not guard. The graph plugin derives from it.
class Capture : public Owner {
 public:
  void begin();
  /// Ends the capture, whether this function returns or throws.
  void end();
  void abandon() noexcept;

  /// Allocates for `stream`, which is in the capture. Empty unless the capture reuses memory.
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

  // No other call that concerns the capture overlaps with the next five.
  virtual void begin_native() = 0;
  /// Must call `issue`, and make the graph retain what the command uses.
  virtual void record(Stream& stream, const Command& command) = 0;
  /// If this throws, `discard_native` is called next.
  virtual void end_native() = 0;
  virtual void discard_native() noexcept = 0;
  /// `allocate`, with the lock held.
  virtual Buffer allocate_temporary(Stream& stream, Allocator& pool, std::size_t bytes) = 0;

  /// Empty unless the driver's capture with this id is one of Tenure's, and has not ended.
  [[nodiscard]] static Ref<Capture> find(std::uint64_t id);
  /// Makes an ordered stream join any capture that has work in conflict with its command.
  static void join_conflicting(Stream& stream, const detail::OrderedCommand& order);
  /// False, with nothing done, if `stream` is no longer in this capture.
  [[nodiscard]] bool add(Stream& stream, const Command& command, detail::OrderedCommand* order);
  void note_product(Stream& stream, Owner& product);

  [[nodiscard]] inline Timeline* origin_stream() const { return static_cast<Timeline*>(origin()); }

  // The rest need the lock.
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
  /// The origin, and then each stream that has joined. The capture keeps them alive.
  std::vector<Stream*> members_;
  /// Whether the log has an ordered stream's access. Read without the lock.
  std::atomic<bool> has_ordered_work_{false};
  /// Null once the capture has ended.
  std::unique_ptr<Log> log_;
};

/// The blocks that a stream has dropped and keeps for its next allocations. See memory/.
class MemoryCache {
 public:
  /// The stream is being released, and so has no work left.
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
  /// Another library's work on this stream may use `tensor` from now on, or has stopped using it.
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
  /// The stream that a per-thread handle names now. Valid until this thread's next such call.
  virtual Stream& for_this_thread() = 0;

  [[nodiscard]] inline bool is_capturing() { return capturing(); }
  /// `!is_capturing()`, but throws where no enqueue is allowed, and seldom asks the driver.
  [[nodiscard]] bool runs_its_work();
  [[nodiscard]] bool makes_lasting_node() final;
  /// The driver's id for the stream's capture, or zero if there is none.
  [[nodiscard]] std::uint64_t capture_id();
  /// Empty unless the stream is in a capture that Tenure began.
  [[nodiscard]] Ref<Capture> capture();

  /// A programmatic launch can start while earlier kernels still run, even across a free and an
  /// event. So call this when memory is freed or reused: the next kernel then gets a barrier.
  inline void require_barrier(bool in_capture) noexcept {
    if (!barrier_flag(in_capture)) barrier_flag(in_capture) = true;
  }
  /// Says that the capture's next kernel also follows nodes of which nothing is known.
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
  /// Counts staged bytes until the stream's work so far has finished.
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

  /// `Timeline::expose`, which also keeps raw kernels from overlapping the stream's last kernel.
  void expose_queue();

  /// For a driver call that is illegal in a capture. Throws `UsageError(refusal)` during a capture,
  /// and otherwise keeps the stream out of Tenure's captures for as long as the result is held.
  [[nodiscard]] CaptureLock lock_outside_capture(const char* refusal);

 private:
  friend class Batcher;
  friend class Capture;

  /// Gives the operation to the queue.
  virtual void issue(const Command& command, IssueOptions options) = 0;
  // The next two ask the driver. They are never called while a capture of this stream begins or
  // ends.
  [[nodiscard]] virtual bool queue_is_capturing() = 0;
  [[nodiscard]] virtual CaptureInfo capture_info() = 0;
  /// Makes another library's native graph, and its executables, keep `handles` alive.
  virtual void attach_to_foreign_graph(void* graph, std::vector<Handle> handles) = 0;
  /// Makes later work wait for `point`, which is on the host if this stream is on a GPU, or the
  /// reverse. `relay` is a stream of that other device, and has just been made to wait for `point`.
  /// If the awaited work fails, this stream must fail too.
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
  /// Cleared only under the timeline's lock, or the capture's.
  std::atomic<bool> needs_barrier_{false};
  std::atomic<bool> needs_barrier_in_capture_{false};
  /// How the last kernel that the queue was given starts. Changed under the same locks.
  std::atomic<Start> last_start_{Start::no_kernel};
  std::atomic<Start> last_start_in_capture_{Start::no_kernel};

  /// Guards `capture_`, and is held for each driver call that asks about a capture or enters one.
  detail::Mutex<detail::Lock::stream_capture> capture_mutex_;
  /// Set while the stream is in a capture that Tenure began.
  Capture* capture_ = nullptr;

  /// For each device of the other sort, the stream there that waits in this stream's place.
  std::vector<Ref<Stream>> relays_;
  detail::Mutex<detail::Lock::relays> relays_mutex_;

  struct StagedUpload {
    detail::Tick tick;
    std::size_t bytes;
  };
  /// Guards the rest.
  detail::Mutex<detail::Lock::leaf> memory_mutex_;
  std::atomic<bool> has_memory_cache_{false};
  std::shared_ptr<MemoryCache> memory_cache_;
  /// Oldest first.
  std::list<StagedUpload> staged_;
  std::size_t staged_bytes_ = 0;
};

/// Every stream of the host device.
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

/// A host function. A back end calls `run` with its address, on a thread of its own. The call is
/// listed until it has run, so that an exit can wait for it.
class HostCall final : public Owner {
 public:
  /// `sink` is what the call will be given to.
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

/// Says that host work may be queued on `device`, or behind its work.
void finish_host_work_at_exit(const backend::Device& device);

// Work that another library ends early, as NCCL does when a rank has died. The work's queue sees
// nothing wrong, so the user must be told in another way.

/// A new owner that has the stamps of all unfinished work that reaches `holder`, through groups and
/// executables too.
[[nodiscard]] Handle witness_of(Owner& holder);
/// The unfinished work that reaches `holder`. A background thread polls it from now on.
[[nodiscard]] Points unfinished_work_on(Owner& holder);
/// Whether `point` has passed. It asks the queue, unless another thread is enqueuing there.
[[nodiscard]] bool poll(const Point& point) noexcept;
/// Removes the points that are known to have passed, without waiting.
void remove_finished(Points& points) noexcept;

/// While one exists, graphs that hold `cause` are not replayed. If any work that reaches `cause` is
/// unfinished, the user's next wait throws `error`, and so does the next for each such timeline.
class Interruption {
 public:
  /// `cause` must outlive the interruption. With `unseen_work` it may have work that Tenure knows
  /// nothing of.
  Interruption(Owner& cause, const DeviceError& error, bool unseen_work);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  [[nodiscard]] inline bool cut_work_short() const noexcept { return cut_work_short_; }

 private:
  Owner& cause_;
  bool cut_work_short_ = false;
};

/// While this flag is false, the next two have nothing to do.
extern std::atomic<bool> any_interruption;

/// Throws an error that is owed, after a wait for `subject`: a timeline, an owner that work has
/// named, or with null everything. A release is not the user's wait, and is passed over.
void throw_interruption(Owner* subject);
/// Throws if `holder` leads to the cause of an `Interruption`.
void refuse_interrupted(Owner& holder);

}  // namespace detail

/// Takes a stream's need for a barrier if the command can meet it, and puts the need back unless
/// `placed` is called.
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
