module;
#include <cstdint>
#include <memory>
#include <span>
export module tenure.core:timeline;

import :error;
import :handle;
import :owner;
import :stamps;
import :thread;

namespace tenure {

namespace detail {

export class Fences;
export class Track;
export struct WorkSteps;

/// A batch's commands that have their ticks and stamps, but are not on the queue yet. No fence
/// covers them, so all that they use stays alive. Whatever needs the queue's real position flushes
/// them first. A drop or a poll never does.
export class PendingBatch {
 public:
  /// Puts the commands on the queue, in order, and leaves out any that fail. The timeline is
  /// locked.
  virtual void flush() noexcept = 0;

 protected:
  ~PendingBatch() = default;
};

/// Whether a `Work` begins by flushing the timeline's pending batch.
export enum class Flush : std::uint8_t { first, later };

export inline const std::shared_ptr<Progress>& progress_of(Timeline& timeline) noexcept;

/// Flushes each timeline whose pending batch uses `owner`, by any route.
export void flush_uses(Owner& owner);
/// Records that an earlier tick produces `product`, which no other thread may know yet. It does not
/// touch the queue, and does nothing if that tick has passed.
export void produce_at(const std::shared_ptr<Progress>& timeline, Tick tick, Owner& product);

}  // namespace detail

/// A marker of a position in a timeline's queue, such as a CUDA event or a job count. The derived
/// `Timeline` chooses the values, and zero means "none".
export using Fence = std::uintptr_t;

/// Options for the constructor of a `Timeline`.
export struct TimelineOptions {
  /// Whether other code can reach the queue from the start, and so may destroy or capture it at any
  /// time. See `Timeline::expose`.
  bool exposed = false;
  /// Any address that identifies the timeline's device. Timelines with the same domain share a
  /// pending budget, and must all be idle for a `Release::when_idle` owner of that domain.
  const void* domain = nullptr;
};

/// The base class of a queue whose work ends in order, such as a stream. Derive from it so that
/// Tenure keeps resources alive for a queue of your own.
///
/// Override `record`, `passed` and `finish`, and wrap each enqueue in a `Work`. A timeline is an
/// `Owner`, and outlives the work on it. It needs no GPU: `import tenure.core` is enough. The
/// `host` plugin is a complete example.
///
/// ```cpp
/// struct Queue {  // Your own queue, which runs jobs in order on another thread.
///   virtual void push(std::function<void()> job) = 0;
///   virtual std::size_t pushed() = 0;
///   virtual std::size_t finished() = 0;
///   virtual void drain() = 0;
/// };
///
/// class Jobs final : public tenure::Timeline {
///  public:
///   explicit Jobs(Queue& queue) : Timeline(tenure::Kind("jobs"), {}), queue_(queue) {}
///   void push(std::function<void()> job, std::span<tenure::Owner* const> uses) {
///     tenure::Work work(*this, uses);
///     queue_.push(std::move(job));
///     work.commit();
///   }
///
///  private:
///   tenure::Fence record(tenure::Fence) override { return queue_.pushed(); }
///   bool passed(tenure::Fence fence) override { return queue_.finished() >= fence; }
///   void finish() override { queue_.drain(); }
///   Queue& queue_;
/// };
/// ```
///
/// The public functions pass on any exception from the functions that you override.
export class Timeline : public Owner {
 public:
  /// Waits for the work enqueued so far, then releases whatever has finished on any timeline.
  ///
  /// @throws UsageError if called in a host call, inside a `Work` or in a forked child.
  void synchronize();

  /// Returns whether the work enqueued so far has finished, without waiting for it.
  ///
  /// @throws UsageError if called in a host call, inside a `Work` or in a forked child.
  [[nodiscard]] bool idle();

  /// Makes later work on this timeline wait for the work enqueued so far, on any timeline, that
  /// uses `owner`.
  ///
  /// That includes work that reaches `owner` through a group, a graph or another dependent. The
  /// call does nothing while this timeline is being captured.
  ///
  /// @throws DeviceError if that work is found to have failed.
  /// @throws UsageError if called in a host call, inside a `Work` or in a forked child.
  void follow(Owner& owner);

  /// Declares that other code can reach the queue from now on. Call it before giving out the
  /// queue's native handle. It cannot be undone.
  ///
  /// Until then the timeline is private: Tenure records a fence only when something waits for one,
  /// from any thread. An exposed queue may be destroyed or captured at any time. So Tenure touches
  /// it only during a call on this timeline, and records a fence at the end of each `Work`.
  ///
  /// @throws UsageError if called in a host call, inside a `Work` or in a forked child.
  void expose();

 protected:
  /// Makes a timeline that depends on `origin`, as the constructor of `Owner` does.
  ///
  /// @throws UsageError if `origin` is empty and the kind needs an origin.
  Timeline(Kind kind, Handle&& origin, TimelineOptions options = {});
  ~Timeline() override;

  /// Marks the current end of the queue, and returns the fence. `spare` is zero, or an earlier
  /// fence to reuse.
  ///
  /// It is called on any thread, with the timeline locked. Throws what the override throws.
  virtual Fence record(Fence spare) = 0;
  /// Returns whether the work before `fence` has ended, by finishing or failing. It must not wait.
  ///
  /// It is called on any thread, with the timeline locked. Throws what the override throws.
  virtual bool passed(Fence fence) = 0;
  /// Frees a fence that Tenure no longer needs. The default does nothing.
  ///
  /// It is called on any thread, with the timeline locked.
  virtual void discard(Fence fence) noexcept;
  /// Returns whether work would now be recorded into a graph instead of run. The default returns
  /// false.
  ///
  /// Tenure asks only an exposed timeline, or one on which `Work::prepare_for_capture` was called.
  /// It is called on any thread, with the timeline locked. Throws what the override throws.
  virtual bool capturing();

  /// Reports that the timeline's unfinished work has failed. Call it from `record` or `passed`.
  ///
  /// The next `tenure::synchronize` then throws `error`, and so does a wait for an owner that the
  /// work used.
  void report_failure(const DeviceError& error) noexcept;

  /// Makes later work on this queue wait for a fence of `producer`, and returns true. If the queue
  /// cannot do that, return false, as the default does: the enqueuing thread then waits instead.
  ///
  /// Both timelines are locked. Throws what the override throws.
  virtual bool wait_for(Timeline& producer, Fence fence);

  /// Blocks until the work enqueued so far has finished.
  ///
  /// The timeline may or may not be locked, so this must not create a `Work`. Throws what the
  /// override throws.
  virtual void finish() = 0;

 private:
  friend class detail::Track;
  friend class detail::Fences;
  friend const std::shared_ptr<detail::Progress>& detail::progress_of(Timeline& timeline) noexcept;

  void destroy() noexcept final;
  void close() noexcept;

  /// The timeline's `Track`, which stamps share.
  const std::shared_ptr<detail::Progress> progress_;
};

inline const std::shared_ptr<detail::Progress>& detail::progress_of(Timeline& timeline) noexcept {
  return timeline.progress_;
}

/// One enqueue on a `Timeline`, which keeps the owners that it uses alive until the work has
/// finished.
///
/// Construct a `Work`, put the work on the queue, then call `commit`. The timeline is locked
/// meanwhile, so no other thread's enqueue comes between: queueing the work, recording its uses and
/// fencing it are one step. See `Timeline` for an example.
///
/// - Work that has been queued must be committed. Without a commit, its owners are not kept alive.
/// - Name every owner that the work uses directly. What those owners hold is covered too.
/// - The constructor and the destructor may release other owners, so hold no lock that a release
///   takes.
export class Work {
 public:
  /// Locks `timeline` for work that uses `uses`, and makes the queue wait until those owners are
  /// ready.
  ///
  /// Keep the array, and a handle to each owner, until the `Work` is destroyed. If the owners bring
  /// memory that no work has used before, the call may wait on the pending budget.
  ///
  /// @throws UsageError for a `KindOptions::recorded_only` owner, or if called in a host call,
  /// inside another `Work` or in a forked child.
  /// @throws DeviceError if the work that was to make an owner ready is found to have failed.
  Work(Timeline& timeline, std::span<Owner* const> uses);
  /// Locks `timeline` for a step that takes no time and makes `product` usable, such as an
  /// allocation or the import of memory that the queue is still writing.
  ///
  /// The first use of `product` on any other timeline will wait for this position in the queue.
  ///
  /// @throws UsageError for a `KindOptions::recorded_only` owner, or if called in a host call,
  /// inside another `Work` or in a forked child.
  /// @throws DeviceError if earlier work that produces `product` is found to have failed.
  Work(Timeline& timeline, Owner& product);
  /// Begins work that uses `uses`, and may leave a pending batch unsubmitted. For Tenure only.
  Work(Timeline& timeline, detail::OwnerList uses, detail::Flush flush);
  /// Begins work that produces `product`, and may leave a pending batch unsubmitted. For Tenure
  /// only.
  Work(Timeline& timeline, Owner& product, detail::Flush flush);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  /// Unlocks the timeline, and runs the releases that were postponed while it was locked.
  ~Work();

  /// Returns true if the queue is being captured into a graph.
  ///
  /// In that case the timeline is not locked, and `commit` keeps nothing alive. The capture must
  /// retain the owners, and must not end while the work is being added.
  [[nodiscard]] inline bool capturing() const noexcept { return capturing_; }

  /// Fences the timeline's earlier work, which cannot be done during a capture. Call it before
  /// anything that may begin a capture of the queue.
  ///
  /// Afterwards, call `commit` only if the queue is still running its work and not capturing it.
  /// Throws what `Timeline::record` throws.
  void prepare_for_capture();

  /// Records that the work uses its owners, so that they stay alive until it has finished. On an
  /// exposed timeline this also records a fence.
  ///
  /// Throws what `Timeline::record` throws. By then the uses are recorded, and the call has waited
  /// for the work instead of fencing it.
  void commit();

 private:
  friend struct detail::WorkSteps;

  void add_to(detail::PendingBatch& batch) noexcept;
  void flush();
  void stamp() noexcept;

  Work(Timeline& timeline, Owner* product, detail::OwnerList uses, detail::Flush flush);
  void begin();
  void lock();
  void unlock() noexcept;
  [[nodiscard]] bool should_collect() const noexcept;
  void collect();
  [[nodiscard]] bool prepared() const noexcept;
  void prepare();
  [[nodiscard]] bool wait_for(const detail::Points& producers);

  const std::shared_ptr<detail::Progress>& progress_;
  detail::Track& track_;
  detail::ThreadState& thread_;
  Owner* product_;
  detail::OwnerList uses_;
  detail::Flush flush_;
  bool locked_ = false;
  bool capturing_ = false;
  bool stamped_ = false;
};

/// The steps of a `Work` that only Tenure's own streams take.
struct detail::WorkSteps {
  /// Declares that `batch` holds the work, which is not on the queue yet. Call it before `commit`,
  /// and keep `batch` alive until it has been flushed.
  static inline void add_to(Work& work, PendingBatch& batch) noexcept { work.add_to(batch); }
  /// Puts the timeline's pending batch, if there is one, on the queue.
  static inline void flush(Work& work) { work.flush(); }
  /// Records that the work uses its owners, which is the part of `commit` that cannot fail. Use it
  /// when that must happen under another lock, and call `commit` afterwards.
  static inline void stamp(Work& work) noexcept { work.stamp(); }
};

}  // namespace tenure
