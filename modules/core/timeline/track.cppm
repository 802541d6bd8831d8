module;
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "modules/core/timeline/fences.hpp"
module tenure.core:track;

import :error;
import :handle;
import :locks;
import :owner;
import :progress;
import :thread;
import :timeline;
import :withholding;

namespace tenure::detail {

/// The core's side of a `Timeline`: it decides when the queue may be touched, and turns fences into
/// progress. It is a separate object because stamps keep it after the timeline's code has gone.
///
/// Its invariant: every tick that is on the queue is followed by a fence, or the queue is private,
/// so that one can still be recorded at any time (invariant 5). No fence covers a withheld tick.
class Track final : public Progress, public std::enable_shared_from_this<Track> {
 public:
  /// What other threads can ask of the next enqueue, without taking the lock.
  enum Request : std::uint8_t {
    /// Something waits for the latest tick, so fence it before more work is queued behind it.
    fence_first = 1,
    /// Owners are parked whose release can be queued here.
    release_in_order = 2,
    /// The collector could not get the lock, so poll for it.
    poll_now = 4,
  };

  Track(Timeline& timeline, TimelineOptions options);

  /// Every `Progress` that an owner is stamped with is a `Track`.
  [[nodiscard]] static inline Track& of(Progress& progress) noexcept {
    return static_cast<Track&>(progress);
  }
  [[nodiscard]] static inline Track& of(Timeline& timeline) noexcept { return timeline.track(); }

  // Without the lock.

  /// Throws `UsageError` in a forked child, in a callback and inside an enqueue.
  void require_usable(const char* operation) const;
  [[nodiscard]] inline bool usable(const ThreadState& thread) const noexcept {
    return thread.callbacks == 0 && !thread.enqueuing && generation_ == process_generation();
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
  /// Whether the queue is certain to exist and to run what it is given, even outside a user's call.
  [[nodiscard]] inline bool always_usable() const noexcept { return !exposed_ && !maybe_diverted_; }
  /// Whether the latest ticks are not on the queue yet.
  [[nodiscard]] inline bool withholds() const noexcept { return withheld_ != nullptr; }
  /// Does nothing unless it `withholds`.
  void lock_and_flush();
  /// Whether an enqueue has polled since this was last asked.
  [[nodiscard]] inline bool was_busy() noexcept { return busy_.exchange(false); }
  /// `poll`, or `poll_now` if another thread has the lock. Errors go to the handler.
  void try_poll() noexcept;
  /// Blocks this thread until `tick` has passed.
  void await(Tick tick);
  /// Makes later work here wait for `point`. False, with nothing done, if this queue is diverted.
  /// Throws if that work is found to have failed.
  [[nodiscard]] bool order_after(const Point& point);
  /// Gives the fences back, as the timeline is released.
  void shut() noexcept;

  // With the lock held.

  /// Whether `what` was requested. It no longer is.
  [[nodiscard]] bool take_request(Request what) noexcept;
  [[nodiscard]] inline Timeline& timeline() const noexcept { return *timeline_; }
  void expose();
  /// Whether work would now be recorded for later instead of run.
  [[nodiscard]] bool diverted();
  /// Call it before the queue may become diverted, when it can no longer be fenced.
  void prepare_to_divert();

  /// The ticks from now on are withheld, until `flush`.
  void withhold(Withheld& keeper) noexcept;
  /// Puts what is withheld on the queue, and then throws what its keeper does.
  void flush();

  /// Gives a tick to what has just been queued. The caller stamps owners, then calls `end_tick`.
  [[nodiscard]] Tick begin_tick() noexcept;
  /// Fences an exposed queue. If that throws, it has waited for the work instead.
  void end_tick();
  /// Makes sure that the work on the queue has a fence that later work will not move.
  void fence();
  /// Keeps `handle` until the next tick, and stamps it with that.
  void hold_for_next_tick(const Handle& handle);
  [[nodiscard]] inline bool holds_handles() const noexcept { return !held_.empty(); }

  /// Finds out exactly how far the work has come.
  void poll();
  [[nodiscard]] inline bool should_poll_in_passing() const noexcept {
    return requested(poll_now) || fences_.crowded();
  }
  /// An enqueue's share of the polling. True if more work is now known to have ended.
  bool poll_in_passing();
  void advance(Tick tick) noexcept;

  /// Makes enqueue, stamp and fence one step (invariant 4). It is held across the driver's calls,
  /// so a drop only ever tries it.
  Mutex<Lock::timeline> mutex;
  /// The timeline, only to be compared: it may have gone.
  Owner* const identity;
  const void* const domain;

 private:
  /// Lets `Fences` call the timeline's protected functions.
  struct Queue final : Fences::Queue {
    inline explicit Queue(Track& of) noexcept : track(of) {}
    Fence record(Fence spare) override;
    bool passed(Fence fence) override;
    void discard(Fence fence) noexcept override;
    Track& track;
  };

  void stamp_held() noexcept;
  void fence_latest();
  [[nodiscard]] inline Tick last_queued() const noexcept {
    return withholds() ? before_withheld_ : submitted();
  }

  const std::uint8_t generation_;
  std::atomic<std::uint8_t> requests_{0};
  std::atomic<bool> busy_{false};

  // Changed only under the lock.
  std::atomic<bool> exposed_;
  std::atomic<bool> maybe_diverted_{false};
  std::atomic<Withheld*> withheld_{nullptr};

  // Guarded by the lock.
  Timeline* timeline_;  // Null once closed.
  Queue queue_{*this};
  Fences fences_;
  Tick before_withheld_ = 0;
  std::vector<Handle> held_;
};

}  // namespace tenure::detail
