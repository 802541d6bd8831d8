module;
#include <atomic>
#include <cassert>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "modules/core/timeline/fences.hpp"
#include "modules/support/backoff.hpp"
#include "modules/support/text.hpp"
module tenure.core;

import :track;

namespace tenure::detail {

Track::Track(Timeline& timeline, TimelineOptions options)
    : identity(&timeline),
      domain(options.domain),
      generation_(process_generation()),
      exposed_(options.exposed),
      timeline_(&timeline) {}

Fence Track::Queue::record(Fence spare) { return track.timeline_->record(spare); }
bool Track::Queue::passed(Fence fence) { return track.timeline_->passed(fence); }
void Track::Queue::discard(Fence fence) noexcept { track.timeline_->discard(fence); }

void Track::require_usable(const char* operation) const {
  if (generation_ != process_generation()) {
    throw UsageError(text(
        "{}: the stream was created before fork(), so a child cannot use it; use exec or spawn",
        operation));
  }
  require_free_thread(operation);
}

void Track::request(Request what) noexcept {
  if (!requested(what)) requests_ |= what;
}

bool Track::take_request(Request what) noexcept {
  assert(holds(Lock::timeline));
  if (!requested(what)) return false;
  requests_ &= static_cast<std::uint8_t>(~what);
  return true;
}

void Track::expose() {
  flush();
  fence();  // The last chance: from here on the queue may be gone whenever no call is made on it.
  exposed_ = true;
}

bool Track::diverted() {
  assert(holds(Lock::timeline));
  // Whatever begins a diversion flushes first.
  if (!always_usable() && !withholds()) publish(maybe_diverted_, timeline_->diverted());
  return maybe_diverted_;
}

void Track::prepare_to_divert() {
  assert(!withholds());
  fence();
  maybe_diverted_ = true;
}

void Track::withhold(Withheld& keeper) noexcept {
  assert(holds(Lock::timeline) && !maybe_diverted_ && (!withholds() || withheld_ == &keeper));
  if (withholds()) return;
  before_withheld_ = submitted();
  withheld_ = &keeper;
}

void Track::flush() {
  assert(holds(Lock::timeline));
  Withheld* keeper = withheld_;
  if (keeper == nullptr) return;
  keeper->flush();
  withheld_ = nullptr;
  if (exposed_) fence_latest();
}

void Track::lock_and_flush() {
  if (!withholds()) return;
  require_usable("submit a batch");
  const std::scoped_lock lock(mutex);
  flush();
}

Tick Track::begin_tick() noexcept {
  assert(holds(Lock::timeline));
  const Tick tick = submit();
  stamps_of(*timeline_).mark_used(*this, tick);  // A timeline outlives its own work.
  return tick;
}

void Track::end_tick() {
  assert(holds(Lock::timeline) && this_thread().deferrals > 0);
  if (holds_handles()) stamp_held();
  if (exposed_ && !withholds()) fence_latest();
}

void Track::stamp_held() noexcept {
  for (const Handle& handle : held_) stamps_of(*handle.owner()).mark_used(*this, submitted());
  held_.clear();
}

void Track::fence_latest() {
  try {
    fences_.move_up(queue_, submitted());
  } catch (...) {
    // There may be no later chance to touch this queue.
    timeline_->finish();
    advance(submitted());
    throw;
  }
}

void Track::fence() {
  assert(holds(Lock::timeline));
  // The work on an exposed queue was fenced as it was queued.
  const Tick last = last_queued();
  if (!exposed_ && !passed(last) && !fences_.behind(last)) fences_.add(queue_, last);
  fences_.pin();
}

void Track::hold_for_next_tick(const Handle& handle) {
  assert(holds(Lock::timeline));
  stamps_of(*handle.owner()).reserve(shared_from_this());
  // The timeline must stay too, or there would be no next tick.
  if (held_.empty()) held_.push_back(Handle::share(*timeline_));
  held_.push_back(handle);
}

void Track::poll() {
  assert(holds(Lock::timeline));
  if (idle()) return;
  if (!exposed_) fence();
  advance(fences_.poll(queue_));
}

bool Track::poll_in_passing() {
  const Tick before = completed();
  busy_ = true;
  if (take_request(poll_now)) {
    poll();
  } else if (fences_.crowded()) {
    advance(fences_.sample(queue_));
  }
  return completed() != before;
}

void Track::advance(Tick tick) noexcept {
  assert(holds(Lock::timeline));
  if (passed(tick)) return;
  complete(tick);
  fences_.retire(tick);
}

void Track::try_poll() noexcept {
  try {
    const std::unique_lock lock(mutex, std::try_to_lock);
    lock ? poll() : request(poll_now);
  } catch (...) {
    report_current_exception();
  }
}

void Track::await(Tick tick) {
  require_usable("wait for work");
  for (support::Backoff backoff; !passed(tick); backoff.pause()) {
    const std::scoped_lock lock(mutex);
    if (tick > last_queued()) flush();
    poll();
    if (passed(tick)) return;
    if (!fences_.behind(tick)) {
      throw Error("wait for work: it could not be fenced; synchronize its stream instead");
    }
    fences_.pin_for(tick);  // Or another thread's enqueues could keep it moving for ever.
  }
}

bool Track::order_after(const Point& point) {
  Track& producer = of(*point.timeline);
  if (&producer == this) return true;
  producer.require_usable("wait for work");
  {
    // This queue's lock too, so that no capture of it begins between the check and the wait.
    const std::scoped_lock both(mutex, producer.mutex);
    if (diverted()) return false;
    producer.require_success(point.tick);
    if (producer.passed(point.tick)) return true;
    // What this queue withholds will now wait too. That only delays it: the producer cannot be
    // waiting for work that has not been flushed.
    if (point.tick > producer.last_queued()) producer.flush();
    if (!producer.fences_.behind(point.tick)) producer.fence();
    const std::optional<Fence> fence = producer.fences_.behind(point.tick);
    if (fence && timeline_->wait_for(*producer.timeline_, *fence)) return true;
  }
  producer.await(point.tick);
  producer.require_success(point.tick);
  return true;
}

void Track::shut() noexcept {
  const std::scoped_lock lock(mutex);
  fences_.discard_all(queue_);
  timeline_ = nullptr;
  close();
}

}  // namespace tenure::detail
