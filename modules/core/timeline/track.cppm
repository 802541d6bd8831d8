/// The core's side of each timeline: its fences, and when its queue may be touched.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>
export module tenure.core:track;

import tenure.locks;
import :error;
import :handle;
import :owner;
import :stamps;
import :thread;
import :timeline;

export namespace tenure::detail {

/// The fences in one queue, each with the last tick that was queued before it. Each fence is behind
/// its tick, so when a fence has passed, so has the tick. Apart from a wait for the whole queue,
/// this is the only way that a tick is known to have passed.
///
/// The timeline's lock guards the fences.
class Fences {
 public:
  /// Records a fence behind the work up to `latest`, which is all that the queue has been given.
  void add(Timeline& queue, Tick latest);
  /// Like `add`, but if the last fence came from `move_up` and is not pinned, it is recorded again,
  /// at the new place. So a busy queue that nothing waits for needs one fence, and no query.
  void move_up(Timeline& queue, Tick latest);
  /// Keeps the last fence where it is, because something waits for it.
  inline void pin() noexcept { last_moves_ = false; }
  /// Pins the last fence only if it is the first fence behind `tick`.
  void pin_for(Tick tick) noexcept;

  /// The first fence behind `tick`, if there is one.
  [[nodiscard]] std::optional<Fence> behind(Tick tick) const noexcept;

  /// Asks the queue for the last tick whose fence has passed. Zero if there is none.
  [[nodiscard]] Tick poll(Timeline& queue) const;
  /// Whether so many fences have gathered that an enqueue should call `sample`.
  [[nodiscard]] inline bool crowded() const noexcept { return marks_.size() >= sample_at_; }
  /// Like `poll`, but queries only one old fence, since a query of old work is cheap.
  [[nodiscard]] Tick sample(Timeline& queue);

  /// Keeps the fences up to `completed` for reuse.
  void retire(Tick completed) noexcept;
  void discard_all(Timeline& queue) noexcept;

 private:
  struct Mark {
    Tick tick;
    Fence fence;
  };

  /// Asking about recent work costs a third of a launch, so enqueues ask once per this many fences.
  static constexpr std::size_t sample_interval = 32;

  /// Oldest first.
  std::vector<Mark> marks_;
  std::vector<Fence> spares_;
  bool last_moves_ = false;
  std::size_t sample_at_ = sample_interval;
};

/// A timeline's `Progress`, its `Fences` and its lock. It decides when the queue may be touched,
/// and turns fences into progress. It is separate from the `Timeline` because stamps keep the track
/// after the timeline's code has been unloaded.
///
/// The invariant: every tick that is on the queue is followed by a fence, or the queue is private,
/// so that a fence can still be recorded at any time (invariant 5). No fence covers a pending
/// batch.
///
/// A host callback for each launch would cost more than the launch, and querying recent work a good
/// part of one. So fences are recorded and queried as seldom as the timeline's state allows:
///
/// - Private, from construction: any thread may touch the queue at any time. A launch records
///   nothing. When something starts to wait for the latest tick, the next enqueue records a fence
///   before its own work, or the collector does if no enqueue comes.
/// - Exposed, from construction or by `Timeline::expose`, which fences first: only a user's call on
///   the timeline may touch the queue. Each enqueue ends by recording a fence, but moves the same
///   fence along until something waits for it. There is no way back to private.
/// - Capturing: only the capture may touch the queue, and no fence is recorded. All earlier ticks
///   have their fences: before one of Tenure's captures, `Work::prepare_for_capture` records them.
/// - Closed, by the timeline's own release, when every tick has passed: nobody touches the queue,
///   and the fences have been discarded.
///
/// A private or exposed timeline can also have a pending batch. Whatever begins a capture flushes
/// first, so a timeline with a pending batch is never capturing.
///
/// Every change of state or of the counts is made under the timeline's lock. An enqueue on a
/// timeline that is exposed, or may have been captured, asks the queue whether it is capturing once
/// it has the lock. The caller of a public function does not hold that lock.
class Track final : public Progress, public std::enable_shared_from_this<Track> {
 public:
  /// What other threads can ask of the next enqueue, without taking the lock.
  enum Request : std::uint8_t {
    /// Something waits for the latest tick, so fence it before more work is queued behind it.
    fence_first = 1,
    /// Owners are parked whose release can be queued here.
    release_in_order = 2,
    /// Find out how far the work has come.
    poll_now = 4,
  };

  Track(Timeline& timeline, TimelineOptions options);

  /// Every `Progress` that an owner is stamped with is a `Track`.
  [[nodiscard]] static inline Track& of(Progress& progress) noexcept {
    return static_cast<Track&>(progress);
  }
  [[nodiscard]] static inline Track& of(Timeline& timeline) noexcept {
    return of(*progress_of(timeline));
  }

  /// Whether the timeline belongs to `wanted`. Null stands for every domain.
  [[nodiscard]] inline bool is_in(const void* wanted) const noexcept {
    return wanted == nullptr || domain == wanted;
  }
  void request(Request what) noexcept;
  [[nodiscard]] inline bool requested(Request what) const noexcept {
    return (requests_ & what) != 0;
  }
  [[nodiscard]] inline bool exposed() const noexcept { return exposed_; }
  /// Returns whether the queue could be in a capture now, without asking the queue. Throws
  /// `UsageError` where no enqueue is allowed.
  [[nodiscard]] bool may_be_capturing() const;
  /// Whether the latest ticks are not on the queue yet.
  [[nodiscard]] inline bool has_pending_batch() const noexcept { return pending_batch_ != nullptr; }
  /// Puts the pending batch, if there is one, on the queue.
  void lock_and_flush();
  /// Whether an enqueue has polled since the last call of this function.
  [[nodiscard]] inline bool was_busy() noexcept { return busy_.exchange(false); }
  /// Polls, or requests a poll if another thread has the lock. Errors go to the handler.
  void try_poll() noexcept;
  /// Flushes if need be and polls, and returns whether `tick` has passed. If not, `tick` has a
  /// fence that later work will not move.
  [[nodiscard]] bool poll_for(Tick tick);
  /// Blocks this thread until `tick` has passed.
  void await(Tick tick);
  /// Makes later work on this queue wait for `point`. If the queue cannot wait, this thread waits
  /// instead. Returns false, with nothing done, if this queue is being captured. Throws
  /// `DeviceError` if the work at `point` has failed.
  [[nodiscard]] bool order_after(const Point& point);
  /// Implements `Timeline::report_failure`. It may be called on any thread, without the lock.
  void report_failure(const DeviceError& error) noexcept;

  /// Keeps `handle` alive for all that the queue has been given so far, by anyone. Unlike a `Work`,
  /// this is possible while the queue is being captured: the next tick stamps the handle.
  void hold_for_earlier_work(const Handle& handle);
  /// Commits an empty `Work` if `hold_for_earlier_work` is waiting for a tick.
  void stamp_held();

  /// The timeline's address, only to be compared: the timeline may have been released.
  Owner* const identity;
  const void* const domain;

 private:
  friend class tenure::Timeline;
  friend class tenure::Work;
  friend class Disposal;

  /// Throws `UsageError` in a forked child, in a callback and inside an enqueue.
  void require_usable(const char* operation) const;
  [[nodiscard]] inline bool usable(const ThreadState& thread) const noexcept {
    return thread.callbacks == 0 && !thread.enqueuing && generation_ == process_generation();
  }
  /// Whether the queue is certain to exist and to run what it is given, even outside a user's call.
  [[nodiscard]] inline bool always_usable() const noexcept {
    return !exposed_ && !maybe_capturing_;
  }

  // The rest need the lock.

  /// Returns whether `what` was requested, and clears the request.
  [[nodiscard]] bool take_request(Request what) noexcept;
  /// Whether work would now be recorded into a graph instead of run.
  [[nodiscard]] bool capturing();
  /// Puts the pending batch on the queue.
  void flush();
  /// Gives a tick to what has just been queued. The caller stamps owners, then calls `end_tick`.
  [[nodiscard]] Tick begin_tick() noexcept;
  /// Fences an exposed queue. If that throws, it has waited for the work instead.
  void end_tick();
  /// Makes sure that the work on the queue has a fence that later work will not move.
  void fence();
  void fence_latest();
  /// Finds out exactly how far the work has come.
  void poll();
  /// Does the polling that falls to an enqueue. Returns true if more work is now known to have
  /// ended.
  bool poll_in_passing();
  void advance(Tick tick) noexcept;
  [[nodiscard]] inline Tick last_queued() const noexcept {
    return has_pending_batch() ? before_batch_ : submitted();
  }

  /// Makes enqueue, stamp and fence one step (invariant 4). It is held across the driver's calls,
  /// so a drop only ever tries it.
  Mutex<Lock::timeline> mutex_;
  const std::uint8_t generation_;
  std::atomic<std::uint8_t> requests_{0};
  std::atomic<bool> busy_{false};

  // Changed only under the lock.
  std::atomic<bool> exposed_;
  std::atomic<bool> maybe_capturing_{false};
  std::atomic<PendingBatch*> pending_batch_{nullptr};

  // Guarded by the lock.
  Timeline* timeline_;  // Null once closed.
  Fences fences_;
  Tick before_batch_ = 0;
  std::vector<Handle> held_;
};

}  // namespace tenure::detail
