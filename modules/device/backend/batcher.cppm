/// Batches, as a stream sees them: which commands are kept back, and for how long.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>
export module tenure.device:backend.batcher;

import tenure.tensor;
import :command;
import :options;

export namespace tenure::backend {

class Stream;

/// No run has more commands than this.
inline constexpr std::size_t longest_run = 64;
/// Some of a run's commands, with one bit for each.
using CommandSet = std::uint64_t;

enum class CallOutcome : std::uint8_t {
  /// The call's work is known from before, and is in the invocation.
  cached,
  /// The function has been called, and its work is in the invocation.
  captured,
  /// The function has been called, and has put no work on the stream that it was given.
  no_work,
  /// The function must be called on the stream itself.
  refused,
  /// As `refused`, because the function's last capture had no work.
  no_work_expected,
};

/// What other code has done while a run was pending.
enum class Intrusion : std::uint8_t { none, work, wait };

/// Keeps one stream's run: the batched commands that are not on the queue yet. The graph plugin
/// implements it. `add` and `flush` are called with the timeline locked.
class BatchRecorder : public Owner {
 public:
  /// Finds or captures the work of an invoked function. The timeline is not locked. The function's
  /// work may go straight to the stream, and unless that is known not to happen, `flush` is called
  /// first.
  virtual CallOutcome capture(Invocation& invocation, Foreign call,
                              const std::function<void()>& flush) = 0;
  /// Copies a launch, copy, fill or captured call to the end of the run. False if the command
  /// cannot be a node. `after` has every command that it follows, directly or not. See
  /// `IssueOptions` for `barrier`.
  virtual bool add(const Command& command, CommandSet after, bool barrier) = 0;
  /// Replays the run on `queue`, or else gives its commands to `issue` one by one. Then empties the
  /// run. `batch` tells one outermost batch from the next.
  virtual BatchStatistics flush(void* queue, std::uint64_t batch,
                                const std::function<void(const Command&)>& issue) noexcept = 0;

  /// For the race check: captures `queue`, to see what other code does to it. False if that is not
  /// possible, or would disturb code that leaves the queue alone.
  virtual bool begin_watch(void* queue) noexcept = 0;
  /// Ends that capture, and runs any work that it has caught.
  virtual Intrusion end_watch(void* queue) noexcept = 0;

  /// Destroys every recorder's executables that launch this code, before the code is unloaded.
  static void forget_everywhere(std::uint64_t code) noexcept;

 protected:
  using Owner::Owner;

  /// Call `list` last in the constructor, and `unlist` in the destructor. Both can wait.
  void list();
  void unlist() noexcept;

 private:
  virtual void forget(std::uint64_t code) noexcept = 0;
};

/// One stream's batches: which thread's commands are kept back, and for how long.
class Batcher final : private detail::PendingBatch {
 public:
  /// While one exists, the user may mix raw work with Tenure's commands, so batches keep nothing
  /// back.
  class Pause {
   public:
    inline explicit Pause(Batcher& batcher) noexcept : batcher_(batcher) { ++batcher_.pauses_; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    inline ~Pause() { --batcher_.pauses_; }

   private:
    Batcher& batcher_;
  };

  /// With the race check on, the queue is watched while a run is pending: see `begin_watch`. Hold
  /// one of these, with the timeline locked, for a driver call on the queue that does not flush.
  class Unwatched {
   public:
    inline explicit Unwatched(Batcher& batcher) noexcept : batcher_(batcher) {
      if (batcher.watching_) interrupt();
    }
    Unwatched(const Unwatched&) = delete;
    Unwatched& operator=(const Unwatched&) = delete;
    inline ~Unwatched() {
      if (interrupted_) batcher_.start_watching();
    }

   private:
    void interrupt() noexcept;

    Batcher& batcher_;
    bool interrupted_ = false;
  };

  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  /// False if another thread has a batch open on the stream.
  [[nodiscard]] bool open(BatchOptions options);
  void close(BatchOptions options);
  [[nodiscard]] inline bool is_open() const noexcept { return thread_ != std::thread::id(); }
  /// Whether this thread's commands are kept back now.
  [[nodiscard]] bool keeps_commands() const noexcept;

  /// Finds or captures the work of `command`, which comes from `invocation`. Call it only if
  /// `keeps_commands`, and then submit the command.
  [[nodiscard]] CallOutcome capture(Invocation& invocation, const Command& command);

  /// Makes this thread's next commands wait for the work so far on the device's legacy stream. One
  /// wait serves a whole run, since it is queued only as the run is. False, with nothing done,
  /// unless commands are kept back now.
  [[nodiscard]] bool follow_legacy_stream();

  /// Reusing memory that was last used after this tick could cost the pending run a branch.
  [[nodiscard]] inline detail::Tick reusable_through() const noexcept { return reusable_through_; }

  /// Keeps `handle` until soon after the commands so far are on the queue, and never waits. Other
  /// libraries cannot reuse its `bytes` meanwhile, so after a true result call `release_held`.
  bool hold(Handle handle, std::size_t bytes);
  /// Ends the run early, and drops what `hold` has kept. This can wait.
  void release_held();
  /// On the batch's own thread, throws the error of a command that the driver has refused.
  void throw_failure();
  [[nodiscard]] BatchStatistics statistics() const;

  /// Keeps the race check from watching streams that others can see. Python's frameworks record
  /// events on those at any time, and a watch would spoil the events.
  static void watch_only_private_streams() noexcept;

 private:
  friend class Stream;
  /// Where the runs end, and which of a run's commands depend on each other.
  struct Plan;

  explicit Batcher(Stream& stream) noexcept;

  /// Stands for the command's kernel, function or type, if the command may join the run. Zero if
  /// the run must be flushed first. Needs no lock.
  [[nodiscard]] std::uintptr_t name_in_run(const Command& command) const noexcept;
  /// Whether the run should end before a command of this name.
  [[nodiscard]] bool ends_run(std::uintptr_t name) noexcept;
  /// Adds the command to the run. If that is not possible, flushes the run and returns false.
  [[nodiscard]] bool add(Work& work, const Command& command, std::uintptr_t name);
  [[nodiscard]] bool record(const Command& command, std::uintptr_t name);
  void flush() noexcept override;
  /// Queues the wait that `follow_legacy_stream` has promised, if any. Needs the timeline's lock.
  void queue_legacy_wait();
  void note_failure() noexcept;
  void throw_any_failure();
  void count(const BatchStatistics& more) noexcept;
  void count_direct(const Command& command) noexcept;

  /// Needs the timeline's lock, and takes the stream's capture lock.
  void start_watching() noexcept;
  /// Needs the stream's capture lock.
  void stop_watching() noexcept;
  void report_intrusion();

  Stream& stream_;
  /// Null until the first batch, and on a stream that cannot batch. `recorder_handle_` keeps it for
  /// as long as the stream lives.
  std::atomic<BatchRecorder*> recorder_{nullptr};
  /// Made with the first command that is kept back. Guarded by the timeline's lock.
  std::unique_ptr<Plan> plan_;
  std::atomic<detail::Tick> reusable_through_{detail::any_tick};
  std::atomic<bool> owes_legacy_wait_{false};
  /// Changed under the stream's capture lock.
  std::atomic<bool> watching_{false};
  /// The latest that has not been reported yet.
  std::atomic<Intrusion> intrusion_{Intrusion::none};

  /// Guards the rest, although the atomics may be read without it.
  mutable detail::Mutex<detail::Lock::leaf> mutex_;
  Handle recorder_handle_;
  std::atomic<std::thread::id> thread_;
  /// Counts the outermost batches.
  std::atomic<std::uint64_t> batches_{0};
  int depth_ = 0;
  std::atomic<int> exclusive_depth_{0};
  std::atomic<int> parallel_depth_{0};
  std::atomic<int> pauses_{0};
  /// The first error that has not been thrown yet.
  std::exception_ptr failure_;
  /// See `hold`. The first `flushed_` handles are no longer needed.
  std::vector<Handle> held_;
  std::size_t flushed_ = 0;
  std::size_t held_bytes_ = 0;
  BatchStatistics statistics_;
};

}  // namespace tenure::backend
