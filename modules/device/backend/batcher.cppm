/// A stream's side of batches: which commands are held back from the driver, and for how long.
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
/// A set of a run's commands, with one bit for each.
using CommandSet = std::uint64_t;

/// The result of an attempt to capture a function that was given to `invoke`.
enum class CallOutcome : std::uint8_t {
  /// The call's work was found in the cache, and has been stored in the invocation.
  cached,
  /// The function has been called, and its captured work has been stored in the invocation.
  captured,
  /// The function has been called, and has put no work on the stream that it was given.
  no_work,
  /// The function must be called on the stream itself.
  refused,
  /// As `refused`, because the function's last capture had no work.
  no_work_expected,
};

/// What raw calls have done to a stream while its run was pending.
enum class Intrusion : std::uint8_t { none, work, wait };

/// Keeps one stream's run: the batched commands that are not on the queue yet. The graph plugin
/// implements it. `add` and `flush` are called with the timeline locked.
class BatchRecorder : public Owner {
 public:
  /// Finds an invoked function's work in the cache, or captures it. The timeline is not locked. A
  /// function may ignore the stream that it is given, and then its work would overtake the run. So
  /// `flush` is called first, unless the function is known to use the given stream.
  virtual CallOutcome capture(Invocation& invocation, Foreign call,
                              const std::function<void()>& flush) = 0;
  /// Appends a copy of a launch, copy, fill or captured call to the run. Returns false if the
  /// command cannot be a graph node. `after` has every command that this one follows, directly or
  /// not. See `IssueOptions` for `barrier`.
  virtual bool add(const Command& command, CommandSet after, bool barrier) = 0;
  /// Replays the run on `queue`, or else gives its commands to `issue` one by one. Then empties the
  /// run. `batch` is the number of the outermost batch that the run belongs to.
  virtual BatchStatistics flush(void* queue, std::uint64_t batch,
                                const std::function<void(const Command&)>& issue) noexcept = 0;

  /// Begins a capture of `queue`, so that the race check sees what other code does to the queue.
  /// Returns false if a capture is not possible, or would disturb code that does not use the queue.
  virtual bool begin_watch(void* queue) noexcept = 0;
  /// Ends the capture that `begin_watch` began, and runs any work that was captured.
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

/// One stream's batch state: which thread has a batch open, and when its run is flushed.
class Batcher final : private detail::PendingBatch {
 public:
  /// While a `Pause` exists, batches hold no commands back, because the user may mix raw work with
  /// Tenure's commands.
  class Pause {
   public:
    inline explicit Pause(Batcher& batcher) noexcept : batcher_(batcher) { ++batcher_.pauses_; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    inline ~Pause() { --batcher_.pauses_; }

   private:
    Batcher& batcher_;
  };

  /// Suspends the race check's capture of the queue: see `BatchRecorder::begin_watch`. Hold an
  /// `Unwatched`, with the timeline locked, around any driver call on the queue that does not flush
  /// the run first.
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

  /// Opens a batch, or nests one. Returns false if another thread has a batch open on the stream.
  [[nodiscard]] bool open(BatchOptions options);
  void close(BatchOptions options);
  [[nodiscard]] inline bool is_open() const noexcept { return thread_ != std::thread::id(); }
  /// Whether this thread's commands now join the run, in place of going to the driver.
  [[nodiscard]] bool keeps_commands() const noexcept;

  /// Finds or captures the work of `command`, which comes from `invocation`. Call this only if
  /// `keeps_commands` is true, and then submit the command.
  [[nodiscard]] CallOutcome capture(Invocation& invocation, const Command& command);

  /// Makes this thread's next commands wait for the work so far on the device's legacy stream. The
  /// wait is queued just before the run, so one wait serves the whole run. Does nothing, and
  /// returns false, unless commands are being held back.
  [[nodiscard]] bool follow_legacy_stream();

  /// Memory whose last use is later than this tick should not be reused yet. Reusing it would add a
  /// dependency to the pending parallel run, and so could cost the run a branch.
  [[nodiscard]] inline detail::Tick reusable_through() const noexcept { return reusable_through_; }

  /// Keeps `handle` until soon after the commands so far have been queued. Never waits. The library
  /// that owns the handle's `bytes` cannot reuse them meanwhile. So this returns true when too much
  /// is held, and the caller should then call `release_held`.
  bool hold(Handle handle, std::size_t bytes);
  /// Ends the run early, and drops what `hold` has kept. This can wait.
  void release_held();
  /// On the batch's own thread, throws the error of a command that the driver has refused.
  void throw_failure();
  [[nodiscard]] BatchStatistics statistics() const;

  /// Keeps the race check from watching exposed streams. Python's frameworks record events on those
  /// at any time, and an event that is recorded during the watch's capture is unusable.
  static void watch_only_private_streams() noexcept;

 private:
  friend class Stream;
  /// Where the runs end, and which of a run's commands depend on each other.
  struct Plan;

  explicit Batcher(Stream& stream) noexcept;

  /// If the command may join the run, returns a number that identifies its kernel, function or
  /// type. Returns zero if the run must be flushed first. Needs no lock.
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
  /// Created when the first command is held back. Guarded by the timeline's lock.
  std::unique_ptr<Plan> plan_;
  std::atomic<detail::Tick> reusable_through_{detail::any_tick};
  std::atomic<bool> owes_legacy_wait_{false};
  /// Changed under the stream's capture lock.
  std::atomic<bool> watching_{false};
  /// The latest intrusion that has not been reported yet.
  std::atomic<Intrusion> intrusion_{Intrusion::none};

  /// Guards the members below. The atomic ones may be read without it.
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
  /// The handles that `hold` keeps. The first `flushed_` of them are no longer needed.
  std::vector<Handle> held_;
  std::size_t flushed_ = 0;
  std::size_t held_bytes_ = 0;
  BatchStatistics statistics_;
};

}  // namespace tenure::backend
