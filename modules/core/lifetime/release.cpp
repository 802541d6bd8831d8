module;
#include <algorithm>
#include <cassert>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>
module tenure.core;

import :collector;
import :release;

namespace tenure::detail {
namespace {

/// Copies the stamps of failed work to all that `holder` holds. Failed work has ended, but a wait
/// for those owners must still throw.
void pass_failures_down(Owner& holder) noexcept try {
  Points failed;
  stamps_of(holder).for_each([&failed](const Stamps::Reading& stamp) {
    if (stamp.timeline->failed(stamp.used)) failed.push_back({stamp.timeline, stamp.used});
  });
  if (failed.empty()) return;
  for_each_edge(holder, [&failed](Owner& edge) { stamps_of(edge).add_uses(failed); });
} catch (const std::bad_alloc&) {
  report_current_exception();
}

}  // namespace

struct Disposal::LastUse {
  /// Null if every use has finished.
  std::shared_ptr<Track> track;
  Tick tick = 0;
  /// Whether this is the only unfinished use.
  bool alone = false;
  /// Whether that use's timeline produced the owner.
  bool on_producer = false;
  /// How many timelines have stamped the owner.
  int timelines = 0;
};

void Disposal::begin() noexcept {
  if (owner_.generation_ != process_generation()) return;  // Only the parent process releases it.
  this_thread().callbacks > 0 ? collector::hand_over(owner_) : resume();
}

void Disposal::resume() noexcept {
  const DeferralScope deferral;  // If it is the outermost, its end settles the owner.
  owner_.next_dropped_ = std::exchange(this_thread().dropped, &owner_);
}

void Disposal::hurry() noexcept {
  try {
    // `waits_anyway` left out stamps because the owner would wait for idleness. These replace them.
    owner_.stamps_.add_uses(unfinished_work(owner_.domain()));
    owner_.hurried_ = true;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it waits as before.
  }
}

void Disposal::settle_deferred(ThreadState& thread) noexcept {
  while (Owner* owner = thread.dropped) {
    thread.dropped = owner->next_dropped_;
    Disposal(*owner).settle();
  }
}

void Disposal::settle() noexcept {
  assert(owner_.count_ == 0 && this_thread().deferrals > 0);
  if (!owner_.stamps_.empty() && !owner_.released_in_order_ && park_if_in_use()) return;
  const KindOptions& kind = owner_.kind().options();
  const bool stalls = kind.release == Release::when_idle;
  if (stalls && !owner_.hurried_ && collector::park_until_idle(owner_, owner_.domain())) return;
  // A `when_idle` release can block even now, behind work that Tenure cannot see. So it must not
  // run in a drop (invariant 6).
  const bool must_leave_drop = (stalls || kind.may_wait) && !this_thread().collecting;
  if (must_leave_drop && collector::hand_over_slow(owner_, owner_.domain())) return;
  release();
}

/// Returns one unfinished use, to park the owner for. It requests a fence behind each of the other
/// uses now, so that later work on those timelines does not delay the release.
Disposal::LastUse Disposal::find_unfinished_use() noexcept {
  LastUse use;
  owner_.stamps_.for_each([&use](const Stamps::Reading& stamp) {
    ++use.timelines;
    if (stamp.finished) return;
    if (use.track) use.track->request(Track::fence_first);
    use.alone = !use.track;
    use.on_producer = stamp.produced != 0;
    use.track = std::static_pointer_cast<Track>(stamp.timeline);
    use.tick = stamp.used;
  });
  return use;
}

/// Returns false if the destructor may run: every use has finished, the stamps were passed down, or
/// the resource was recycled or released in order.
bool Disposal::park_if_in_use() noexcept {
  const Release rule = owner_.kind().options().release;
  if (rule == Release::at_drop) pass_failures_down(owner_);
  for (LastUse use = find_unfinished_use(); use.track; use = find_unfinished_use()) {
    if (rule == Release::at_drop && pass_stamps_down()) return false;
    if (rule == Release::in_order && use.alone) {
      if (owner_.observed_) tell_observers([this](Observer& each) { each.recycling(owner_); });
      if (try_recycle(use)) return false;
    }
    // An owner that other timelines use waits until the host has seen them finish. A private queue
    // could wait for them and then free the memory. But the host could then run ahead while the
    // pool reuses nothing, so the peak would grow with the loop. The pool could also make a user's
    // stream wait on a late fence.
    const bool in_order = rule == Release::in_order && use.alone && use.on_producer;
    if (in_order && try_release_in_order(use)) return false;
    const collector::Parking how{.in_order = in_order, .only = use.timelines == 1};
    if (collector::park(owner_, *use.track, use.tick, how)) return true;
  }
  return false;
}

bool Disposal::pass_stamps_down() noexcept {
  try {
    const Points uses = owner_.stamps_.unfinished_uses();
    // A timeline's own work needs the timeline, whatever its kind says, since it records the
    // fences.
    const auto its_own = [&](const Point& use) {
      return Track::of(*use.timeline).identity == &owner_;
    };
    if (std::ranges::any_of(uses, its_own)) return false;
    for_each_edge(owner_, [&](Owner& edge) { edge.stamps_.add_uses(uses); });
    return true;
  } catch (const std::bad_alloc&) {
    return false;  // The owner is parked instead, which is just as safe.
  }
}

/// The owner is about to be released before its work has ended, so the owners that `keep_alive`
/// named must wait for that work in its place.
void Disposal::pass_stamps_to_kept() {
  for_each_kept(owner_,
                [this](Owner& kept) { kept.stamps_.add_uses(owner_.stamps_.unfinished_uses()); });
}

bool Disposal::try_recycle(const LastUse& use) noexcept {
  if (!owner_.recycle(*use.track, use.tick)) return false;
  try {
    pass_stamps_to_kept();
    if (Owner* origin = owner_.origin_; origin != nullptr && !waits_anyway(*origin, *use.track)) {
      origin->stamps_.add_uses({{use.track, use.tick}});
    }
    return true;
  } catch (const std::bad_alloc&) {
    return false;  // The owner is parked instead.
  }
}

bool Disposal::try_release_in_order(const LastUse& use) noexcept {
  // A drop waits for no other thread (invariant 6), so if the lock is taken the owner is parked.
  const std::unique_lock lock(use.track->mutex_, std::try_to_lock);
  // The timeline exists for as long as any of its work is unfinished.
  return lock && !use.track->passed(use.tick) && use.track->always_usable() &&
         !use.track->has_pending_batch() && release_in_order(*use.track);
}

void Disposal::release_during_enqueue(Track& track) noexcept {
  if (!release_in_order(track)) {
    // Park the owner here, since `settle` would park it for another try at every enqueue.
    const LastUse use = find_unfinished_use();
    if (use.track && collector::park(owner_, *use.track, use.tick, {})) return;
  }
  resume();
}

/// Whether `origin` needs no stamp from `track`, because `origin` will wait until that timeline is
/// idle. That saves each free a fence. An origin that lists its dependents still needs the stamp,
/// since waits and cuts rely on it.
bool Disposal::waits_anyway(const Owner& origin, const Track& track) noexcept {
  return origin.kind().options().release == Release::when_idle && track.is_in(origin.domain()) &&
         origin.edges_.hides_dependents();
}

/// Queues the release behind the owner's last use. If that fails, the owner is as it was.
bool Disposal::release_in_order(Track& track) noexcept {
  assert(holds(Lock::timeline) && !track.has_pending_batch());
  // The origin, such as a pool, must outlast the work and the queued release. So the release gets a
  // tick, with which the origin is stamped.
  Owner* origin = owner_.origin_;
  const bool stamps_origin = origin != nullptr && !waits_anyway(*origin, track);
  try {
    pass_stamps_to_kept();
    if (stamps_origin) origin->stamps_.reserve(track.shared_from_this());
    owner_.release_on(*track.timeline_);
  } catch (...) {
    return false;
  }
  owner_.released_in_order_ = true;
  // A pool can trim only memory whose free the host has waited for, so a fence must be able to
  // follow the free. On an exposed queue, the enqueue that called this function records that fence.
  if (!stamps_origin && track.exposed()) return true;
  const Tick tick = track.begin_tick();
  if (stamps_origin) origin->stamps_.mark_used(track, tick);
  try {
    track.end_tick();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // `end_tick` has waited for the queue, so this is safe. If the error persists, the next enqueue
    // throws it.
  }
  return true;
}

void Disposal::release() noexcept {
  assert(!holds_any_from(Lock::timeline) && this_thread().callbacks == 0);
  if (owner_.observed_) tell_observers([this](Observer& each) { each.released(owner_); });
  // The origin may be all that keeps the destructor's code mapped, so it is dropped from here, in
  // the core, once that code has returned (invariant 7).
  Owner* origin = owner_.origin_;
  owner_.releasing_ = true;
  owner_.destroy();
  if (origin != nullptr) origin->drop();
}

}  // namespace tenure::detail
