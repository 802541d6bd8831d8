module;
#include <algorithm>
#include <cassert>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "modules/support/backoff.hpp"
#include "modules/support/room.hpp"
#include "modules/support/text.hpp"
module tenure.core;

import :collector;

namespace tenure::detail {

void Fences::add(Timeline& queue, Tick latest) {
  assert(marks_.empty() || marks_.back().tick <= latest);
  // Reserve room first, so that no failed allocation can lose a fence that was recorded or retired.
  support::make_room(marks_);
  spares_.reserve(marks_.capacity());
  const Fence fence = queue.record(spares_.empty() ? 0 : spares_.back());
  if (!spares_.empty()) spares_.pop_back();
  marks_.push_back({.tick = latest, .fence = fence});
  last_moves_ = false;
}

void Fences::move_up(Timeline& queue, Tick latest) {
  if (last_moves_ && !marks_.empty()) {
    marks_.back() = {.tick = latest, .fence = queue.record(marks_.back().fence)};
  } else {
    add(queue, latest);
    last_moves_ = true;
  }
}

void Fences::pin_for(Tick tick) noexcept {
  if (marks_.size() < 2 || marks_[marks_.size() - 2].tick < tick) pin();
}

std::optional<Fence> Fences::behind(Tick tick) const noexcept {
  const auto mark = std::ranges::lower_bound(marks_, tick, {}, &Mark::tick);
  return mark != marks_.end() ? std::optional(mark->fence) : std::nullopt;
}

Tick Fences::poll(Timeline& queue) const {
  if (marks_.empty()) return 0;
  const auto passed = [&](const Mark& mark) { return queue.passed(mark.fence); };
  if (passed(marks_.back())) return marks_.back().tick;
  const auto open = std::partition_point(marks_.begin(), marks_.end() - 1, passed);
  return open != marks_.begin() ? (open - 1)->tick : 0;
}

Tick Fences::sample(Timeline& queue) {
  assert(crowded());
  sample_at_ = marks_.size() + sample_interval;
  const Mark middle = marks_[marks_.size() / 2];
  return queue.passed(middle.fence) ? middle.tick : 0;
}

void Fences::retire(Tick completed) noexcept {
  auto open = marks_.begin();
  for (; open != marks_.end() && open->tick <= completed; ++open) spares_.push_back(open->fence);
  marks_.erase(marks_.begin(), open);
  sample_at_ = marks_.size() + sample_interval;
}

void Fences::discard_all(Timeline& queue) noexcept {
  for (const Mark& mark : marks_) queue.discard(mark.fence);
  for (const Fence fence : spares_) queue.discard(fence);
  *this = {};
}

Track::Track(Timeline& timeline, TimelineOptions options)
    : identity(&timeline),
      domain(options.domain),
      generation_(process_generation()),
      exposed_(options.exposed),
      timeline_(&timeline) {}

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

bool Track::may_be_capturing() const {
  if (!usable(this_thread())) require_usable("enqueue");
  return !always_usable() && !has_pending_batch();
}

bool Track::capturing() {
  assert(holds(Lock::timeline));
  // Whatever begins a capture flushes first.
  if (!always_usable() && !has_pending_batch()) publish(maybe_capturing_, timeline_->capturing());
  return maybe_capturing_;
}

void Track::flush() {
  assert(holds(Lock::timeline));
  PendingBatch* batch = pending_batch_;
  if (batch == nullptr) return;
  batch->flush();
  pending_batch_ = nullptr;
  if (exposed_) fence_latest();
}

void Track::lock_and_flush() {
  if (!has_pending_batch()) return;
  require_usable("submit a batch");
  const std::scoped_lock lock(mutex_);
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
  for (const Handle& handle : held_) stamps_of(*handle.owner()).mark_used(*this, submitted());
  held_.clear();
  if (exposed_ && !has_pending_batch()) fence_latest();
}

void Track::fence_latest() {
  try {
    fences_.move_up(*timeline_, submitted());
  } catch (...) {
    // Wait for the work now, since there may be no later chance to touch this exposed queue.
    timeline_->finish();
    advance(submitted());
    throw;
  }
}

void Track::fence() {
  assert(holds(Lock::timeline));
  // The work on an exposed queue was fenced as it was queued.
  const Tick last = last_queued();
  if (!exposed_ && !passed(last) && !fences_.behind(last)) fences_.add(*timeline_, last);
  fences_.pin();
}

void Track::hold_for_earlier_work(const Handle& handle) {
  require_usable("enqueue");
  const std::scoped_lock lock(mutex_);
  stamps_of(*handle.owner()).reserve(shared_from_this());
  // The timeline must stay too, or there would be no next tick.
  if (held_.empty()) held_.push_back(Handle::share(*timeline_));
  held_.push_back(handle);
}

void Track::stamp_held() {
  require_usable("enqueue");
  if (const std::scoped_lock lock(mutex_); held_.empty()) return;
  Work(*timeline_, std::span<Owner* const>()).commit();
}

void Track::report_failure(const DeviceError& error) noexcept {
  if (fail(error)) collector::note_failure(error);
}

void Track::poll() {
  assert(holds(Lock::timeline));
  if (idle()) return;
  if (!exposed_) fence();
  advance(fences_.poll(*timeline_));
}

bool Track::poll_in_passing() {
  const Tick before = completed();
  busy_ = true;
  if (take_request(poll_now)) {
    poll();
  } else if (fences_.crowded()) {
    advance(fences_.sample(*timeline_));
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
    const std::unique_lock lock(mutex_, std::try_to_lock);
    lock ? poll() : request(poll_now);
  } catch (...) {
    report_current_exception();
  }
}

bool Track::poll_for(Tick tick) {
  if (passed(tick)) return true;
  const std::scoped_lock lock(mutex_);
  if (tick > last_queued()) flush();
  poll();
  if (passed(tick)) return true;
  if (!fences_.behind(tick)) {
    throw Error("wait for work: it could not be fenced; synchronize its stream instead");
  }
  fences_.pin_for(tick);  // Or another thread's enqueues could keep the fence moving for ever.
  return false;
}

void Track::await(Tick tick) {
  require_usable("wait for work");
  support::wait_until([&] { return poll_for(tick); });
}

bool Track::order_after(const Point& point) {
  Track& producer = of(*point.timeline);
  if (&producer == this) return true;
  producer.require_usable("wait for work");
  {
    // Take this queue's lock too, so that no capture of it begins between the check and the wait.
    const std::scoped_lock both(mutex_, producer.mutex_);
    if (capturing()) return false;
    producer.require_success(point.tick);
    if (producer.passed(point.tick)) return true;
    // This queue's pending batch will now wait too, which only delays it: the producer cannot be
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

}  // namespace tenure::detail
