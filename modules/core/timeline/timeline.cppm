module;
#include <cstdint>
#include <memory>
#include <span>
export module tenure.core:timeline;

import :error;
import :handle;
import :kind;
import :owner;
import :progress;
import :thread;

namespace tenure {

namespace detail {

class Track;
export class PatientWork;

/// Keeps `handle` alive for all that the queue has been given so far, by anyone. Unlike a `Work` it
/// does so even while the queue is diverted: the next `Work` that is committed takes it over.
export void hold_for_earlier_work(Timeline& timeline, const Handle& handle);
/// Commits an empty `Work` if `hold_for_earlier_work` is waiting for one.
export void stamp_held(Timeline& timeline);

/// Blocks this thread until `point` has passed.
export void await(const Point& point);
/// Whether `point` has passed. It asks the queue, unless another thread is enqueuing there.
export [[nodiscard]] bool poll(const Point& point) noexcept;
/// Has the next enqueue find out how far the work has come.
export void request_poll(Timeline& timeline) noexcept;
/// The latest tick of each timeline of a `TimelineOptions::domain` that is not idle.
export [[nodiscard]] Points unfinished_work_in(const void* domain);
/// `Timeline::report_failure`, for any thread and with no lock.
export void report_failure(Progress& timeline, const DeviceError& error) noexcept;

/// Makes later work on `timeline` wait for `point`, or else this thread. False, with nothing done,
/// if the queue is diverted. Throws `DeviceError` if that work is found to have failed.
export [[nodiscard]] bool order_after(Timeline& timeline, const Point& point);
/// Has the work so far fenced before any more is queued, because others are likely to wait for it.
export void expect_waiters(Timeline& timeline) noexcept;

export [[nodiscard]] const std::shared_ptr<Progress>& progress_of(Timeline& timeline) noexcept;
/// Throws as an enqueue would where none is allowed. Then says, without asking the queue, whether
/// it could be diverted now.
export [[nodiscard]] bool may_be_diverted(Timeline& timeline);
/// Says that an earlier tick produces `product`, which no other thread knows yet. It does not touch
/// the queue, and does nothing if that tick has passed.
export void produce_at(const std::shared_ptr<Progress>& timeline, Tick tick, Owner& product);

}  // namespace detail

/// A timeline's own mark of a place in its queue, such as a CUDA event. Zero is "none".
export using Fence = std::uintptr_t;

export struct TimelineOptions {
  /// Others can see the queue, so they may destroy or divert it at any time: see `expose`.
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
  /// also through a group, a graph or the like. While the queue is diverted it does nothing.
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
  /// Whether work would now be recorded for later, as in a capture, instead of run. Asked only of
  /// an exposed timeline and after `Work::divert`.
  virtual bool diverted();

  /// Call it from `record` or `passed` on finding that the work has failed. Then
  /// `tenure::synchronize` throws `error`, and so does a wait for an owner that the work named.
  void report_failure(const DeviceError& error) noexcept;

  /// Makes later work wait for a fence of `producer`. Both timelines are locked. If that cannot be
  /// done, returns false, and the enqueuing thread waits instead.
  virtual bool wait_for(Timeline& producer, Fence fence);

  /// Blocks until the work enqueued so far has finished. The timeline may or may not be locked, so
  /// it must not enqueue through a `Work`.
  virtual void finish() = 0;

 private:
  friend class Work;
  friend class detail::Track;
  friend void detail::hold_for_earlier_work(Timeline& timeline, const Handle& handle);
  friend void detail::stamp_held(Timeline& timeline);
  friend const std::shared_ptr<detail::Progress>& detail::progress_of(Timeline& timeline) noexcept;

  void destroy() noexcept final;
  void close() noexcept;

  [[nodiscard]] detail::Track& track() const noexcept;

  /// The `Track`, as stamps share it.
  const std::shared_ptr<detail::Progress> progress_;
};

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
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  /// If so, nothing is locked or will be stamped. What records the work must retain `uses`, and
  /// must itself keep the recording from ending meanwhile.
  [[nodiscard]] inline bool diverted() const noexcept { return diverted_; }

  /// Announces that what is about to be queued may divert the queue; it diverts nothing itself. It
  /// fences the earlier work, which cannot be done afterwards. Commit only if the queue still runs.
  void divert();

  /// Stamps `uses`. It can throw only after that, on an exposed timeline that cannot be fenced.
  void commit();

 private:
  friend class detail::PatientWork;

  enum class Flushing : std::uint8_t { first, never };

  Work(Timeline& timeline, Owner* product, std::span<Owner* const> uses, Flushing flushing);
  void begin();
  void lock();
  void unlock() noexcept;
  [[nodiscard]] bool has_chores() const noexcept;
  void do_chores();
  [[nodiscard]] bool prepared() const noexcept;
  void prepare();
  [[nodiscard]] bool wait_for(const detail::Points& producers);

  const std::shared_ptr<detail::Progress>& progress_;
  detail::Track& track_;
  detail::ThreadState& thread_;
  Owner* product_;
  std::span<Owner* const> uses_;
  Flushing flushing_;
  bool locked_ = false;
  bool diverted_ = false;
};

}  // namespace tenure
