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
/// Says that an earlier tick produces `product`, which no other thread knows yet. It does not touch
/// the queue, and does nothing if that tick has passed.
export void produce_at(const std::shared_ptr<Progress>& timeline, Tick tick, Owner& product);

}  // namespace detail

/// A timeline's own mark of a place in its queue, such as a CUDA event. Zero is "none".
export using Fence = std::uintptr_t;

export struct TimelineOptions {
  /// Others can see the queue, so they may destroy or capture it at any time: see `expose`.
  bool exposed = false;
  /// Timelines that share a device name it here, for `Release::when_idle` and the pending budget.
  const void* domain = nullptr;
};

/// The core's view of an in-order queue. Derive from it to put a queue of your own in the graph,
/// and wrap each enqueue in a `Work`. A timeline outlives the work on it.
///
///     class Jobs final : public Timeline {
///      public:
///       Jobs() : Timeline(Kind("jobs"), {}) {}
///       void push(Job job, std::span<Owner* const> uses) {
///         Work work(*this, uses);
///         queue_.push(std::move(job));
///         work.commit();
///       }
///
///      private:
///       Fence record(Fence) override { return queue_.pushed(); }
///       bool passed(Fence fence) override { return queue_.finished() >= fence; }
///       void finish() override { queue_.drain(); }
///       JobQueue queue_;
///     };
///
/// The public functions throw `UsageError` in a callback, inside a `Work` and in a forked child.
export class Timeline : public Owner {
 public:
  /// Waits for the work enqueued so far, then releases whatever has finished anywhere. Throws what
  /// `finish` does.
  void synchronize();

  /// Whether the work enqueued so far has finished. Does not wait for it.
  [[nodiscard]] bool idle();

  /// Makes later work wait for the work enqueued so far, on any timeline, that uses `owner`,
  /// also through a group, a graph or the like. Does nothing during a capture.
  void follow(Owner& owner);

  /// Call before others can see the queue. From now on it is touched only during a user's call on
  /// it, and each `Work` is fenced as it ends. Until then a fence is recorded only when something
  /// waits for one, by any thread.
  void expose();

 protected:
  /// `origin` is as for `Owner`.
  Timeline(Kind kind, Handle&& origin, TimelineOptions options = {});
  ~Timeline() override;

  // The next four are called with the timeline locked, on any thread.

  /// Marks the end of the queue. `spare` is zero, or an earlier fence to use again.
  virtual Fence record(Fence spare) = 0;
  /// Whether the work before `fence` has ended, by finishing or failing. Must not wait.
  virtual bool passed(Fence fence) = 0;
  /// Frees a fence that the core has no more use for.
  virtual void discard(Fence fence) noexcept;
  /// Whether work would now be recorded into a graph instead of run. The core asks only an exposed
  /// timeline, and any timeline after `Work::prepare_for_capture`.
  virtual bool capturing();

  /// Call this from `record` or `passed` on finding that the work has failed. Then
  /// `tenure::synchronize` throws `error`, and so does a wait for an owner that the work named.
  void report_failure(const DeviceError& error) noexcept;

  /// Makes later work wait for a fence of `producer`. Both timelines are locked. If that cannot be
  /// done, returns false, and the enqueuing thread waits instead.
  virtual bool wait_for(Timeline& producer, Fence fence);

  /// Blocks until the work enqueued so far has finished. The timeline may or may not be locked, so
  /// it must not enqueue through a `Work`.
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

/// One enqueue. Construct it, queue the work, then `commit`: no other thread's enqueue comes
/// between. Without a commit nothing is stamped, so work that has been queued must be committed.
/// See `Timeline` for an example.
///
/// The constructor makes the queue wait until `uses` are ready. If they bring memory that no work
/// has used before, it may wait on the pending budget. It and the destructor may release other
/// owners, so hold no lock that a release takes. It throws `UsageError` for a `recorded_only`
/// owner, inside a callback or another `Work`, and in a forked child. It throws `DeviceError` if
/// the work that was to make one of `uses` ready is found to have failed.
export class Work {
 public:
  /// The caller keeps `uses`, the array and a handle to each, until the work is destroyed.
  Work(Timeline& timeline, std::span<Owner* const> uses);
  /// Work that takes no time and makes `product` usable: an allocation, or the import of what the
  /// queue is still writing. The first use on any other timeline will wait for it.
  Work(Timeline& timeline, Owner& product);
  // For Tenure's own streams, which may have a pending batch.
  Work(Timeline& timeline, detail::OwnerList uses, detail::Flush flush);
  Work(Timeline& timeline, Owner& product, detail::Flush flush);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  /// True if the queue is being captured. Then nothing is locked or will be stamped. The capture
  /// must retain `uses`, and must itself keep from ending meanwhile.
  [[nodiscard]] inline bool capturing() const noexcept { return capturing_; }

  /// Call this before anything that may put the queue in a capture. It fences the earlier work,
  /// which cannot be done afterwards. Commit only if the queue still runs its work.
  void prepare_for_capture();

  /// Call this before `commit` if `batch` keeps the work for now. `batch` must outlast its flush.
  void add_to(detail::PendingBatch& batch) noexcept;
  /// Puts the pending batch, if there is one, on the queue.
  void flush();

  /// The part of `commit` that cannot fail, for a caller that must stamp under a lock of its own.
  void stamp() noexcept;
  /// Stamps `uses`. It can throw only after that, on an exposed timeline that cannot be fenced.
  void commit();

 private:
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

}  // namespace tenure
