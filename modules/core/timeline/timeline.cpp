/// A timeline's waits, and one enqueue: from taking the lock to stamping what the work uses.
module;
#include <algorithm>
#include <cassert>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>
module tenure.core;

import :collector;
import :release;

namespace tenure {

using detail::stamps_of;
using detail::Track;

Timeline::Timeline(Kind kind, Handle&& origin, TimelineOptions options)
    : Owner(kind, std::move(origin)), progress_(std::make_shared<Track>(*this, options)) {
  stamps_of(*this).reserve(progress_);
  detail::collector::enlist(Track::of(*this));
}

Timeline::~Timeline() {
  if (!progress_->closed()) close();  // A derived constructor threw.
}

void Timeline::destroy() noexcept {
  close();  // Before any destructor, since it calls `discard`.
  delete this;
}

void Timeline::close() noexcept {
  Track& track = Track::of(*this);
  detail::collector::delist(track);
  const std::scoped_lock lock(track.mutex_);
  track.fences_.discard_all(*this);
  track.timeline_ = nullptr;
  track.close();
}

void Timeline::discard(Fence /*fence*/) noexcept {}
bool Timeline::capturing() { return false; }
bool Timeline::wait_for(Timeline& /*producer*/, Fence /*fence*/) { return false; }

void Timeline::report_failure(const DeviceError& error) noexcept {
  Track::of(*this).report_failure(error);
}

void Timeline::synchronize() {
  Track& track = Track::of(*this);
  track.require_usable("synchronize");
  track.stamp_held();
  const detail::Tick tick = track.submitted();
  track.lock_and_flush();
  try {
    finish();
  } catch (...) {
    track.try_poll();  // If the work failed it has also ended, and the fences say so.
    detail::collector::collect(&track);
    throw;
  }
  {
    const std::scoped_lock lock(track.mutex_);
    track.advance(tick);
  }
  detail::collector::collect(&track);
}

bool Timeline::idle() {
  Track& track = Track::of(*this);
  track.require_usable("query a stream");
  const std::scoped_lock lock(track.mutex_);
  track.flush();
  track.poll();
  return track.idle();
}

void Timeline::follow(Owner& owner) {
  Track& track = Track::of(*this);
  track.require_usable("order a stream");
  // This is the one wait on a late fence, which may cover later work too. An export's consumer must
  // follow the tensor's last use, and a private queue has no earlier mark of that use.
  detail::gather_stamps(owner);
  for (const detail::Point& use : stamps_of(owner).unfinished_uses()) {
    if (!track.order_after(use)) return;  // A capture cannot wait for work outside it.
  }
}

void Timeline::expose() {
  Track& track = Track::of(*this);
  track.require_usable("get a stream's native handle");
  const std::scoped_lock lock(track.mutex_);
  track.flush();
  track.fence();  // The last chance: from here on the queue may be gone between two calls on it.
  track.exposed_ = true;
}

void detail::produce_at(const std::shared_ptr<Progress>& timeline, Tick tick, Owner& product) {
  if (timeline->passed(tick)) return;
  stamps_of(product).begin_at(timeline, tick);
  // Request a fence, so that a wait for the product covers no later work. In a batch the wait
  // covers the whole run anyway.
  if (Track& track = Track::of(*timeline); !track.has_pending_batch())
    track.request(Track::fence_first);
}

void detail::flush_uses(Owner& owner) {
  if (edges_of(owner).has_dependents()) gather_stamps(owner);
  if (stamps_of(owner).known_unused()) return;
  for (const Point& use : stamps_of(owner).unfinished_uses()) {
    Track::of(*use.timeline).lock_and_flush();
  }
}

Work::Work(Timeline& timeline, std::span<Owner* const> uses)
    : Work(timeline, uses, detail::Flush::first) {}

Work::Work(Timeline& timeline, Owner& product) : Work(timeline, product, detail::Flush::first) {}

Work::Work(Timeline& timeline, detail::OwnerList uses, detail::Flush flush)
    : Work(timeline, nullptr, uses, flush) {}

Work::Work(Timeline& timeline, Owner& product, detail::Flush flush)
    : Work(timeline, &product, std::span<Owner* const>(&product_, 1), flush) {}

Work::Work(Timeline& timeline, Owner* product, detail::OwnerList uses, detail::Flush flush)
    : progress_(detail::progress_of(timeline)),
      track_(Track::of(timeline)),
      thread_(detail::this_thread()),
      product_(product),
      uses_(uses),
      flush_(flush) {
  begin();
}

Work::~Work() { unlock(); }

void Work::begin() try {
  if (!track_.usable(thread_)) track_.require_usable("enqueue");
  lock();
  if (!capturing_ && should_collect()) collect();
  while (!capturing_ && !prepared()) prepare();
  if (capturing_) return unlock();
  if (track_.has_pending_batch()) return;  // A fence now would not cover the batch's ticks.
  // On a private queue a run of allocations shares one fence, since none of them delays it.
  if ((product_ == nullptr || track_.exposed()) && track_.take_request(Track::fence_first)) {
    track_.fence();
  }
} catch (...) {
  unlock();
  throw;
}

/// Other code may begin to capture the queue whenever it is unlocked, so this checks after each
/// lock.
void Work::lock() {
  track_.mutex_.lock();
  locked_ = true;
  thread_.enqueuing = true;
  ++thread_.deferrals;
  if (flush_ == detail::Flush::first && track_.has_pending_batch()) track_.flush();
  capturing_ = track_.capturing();
}

void Work::unlock() noexcept {
  if (!locked_) return;
  locked_ = false;
  thread_.enqueuing = false;
  track_.mutex_.unlock();
  detail::end_deferral(thread_);
}

bool Work::should_collect() const noexcept {
  return track_.requested(Track::poll_now) || track_.fences_.crowded() ||
         (track_.requested(Track::release_in_order) && !track_.has_pending_batch());
}

/// Enqueues do the collector's work for their own timeline, so memory comes back as fast as a loop
/// takes it. They are also the only time at which an exposed queue is known to exist.
void Work::collect() {
  const bool advanced = track_.poll_in_passing();
  if (!track_.has_pending_batch() && track_.take_request(Track::release_in_order)) {
    if (track_.exposed()) track_.fence();  // Or the releases would move a fence that is awaited.
    while (Owner* owner = detail::collector::take_in_order(track_)) {
      detail::Disposal(*owner).release_during_enqueue(track_);
    }
  }
  if (!advanced) return;
  unlock();
  detail::collector::collect_passed(track_);
  lock();
}

bool Work::prepared() const noexcept {
  for (Owner* owner : uses_) {
    if (owner->new_memory_ != Owner::NewMemory::none) return false;
    if (!stamps_of(*owner).prepared_for(track_)) return false;
  }
  return true;
}

/// Prepares for an owner's first use on this timeline. The timeline is unlocked around anything
/// that can block, so the caller must check everything again afterwards.
void Work::prepare() {
  const bool over_budget = detail::over_budget();
  bool waits_for_budget = false;
  for (Owner* owner : uses_) {
    waits_for_budget |= over_budget && owner->brings_memory();
    if (!owner->kind().options().recorded_only) continue;
    throw UsageError("enqueue: a '" + owner->kind().name() +
                     "' exists only inside its graph; copy it out with a node");
  }
  if (waits_for_budget) {
    unlock();
    detail::wait_for_budget(track_.domain, uses_);
    lock();
  }
  for (Owner* owner : uses_) {
    detail::publish(owner->new_memory_, Owner::NewMemory::none);
    detail::Stamps& stamps = stamps_of(*owner);
    if (stamps.prepared_for(track_)) continue;
    const auto [producers, epoch] = stamps.reserve(progress_);
    if (producers.empty() || wait_for(producers)) stamps.mark_prepared(track_, epoch);
  }
}

/// Returns false if a capture of the queue began meanwhile, so that the queue could not wait.
bool Work::wait_for(const detail::Points& producers) {
  unlock();
  const bool ordered = std::ranges::all_of(
      producers, [this](const detail::Point& point) { return track_.order_after(point); });
  lock();
  return ordered;
}

void Work::prepare_for_capture() {
  if (capturing_) return;
  assert(!track_.has_pending_batch());
  track_.fence();
  track_.maybe_capturing_ = true;
}

void Work::add_to(detail::PendingBatch& batch) noexcept {
  assert(locked_ && (!track_.has_pending_batch() || track_.pending_batch_ == &batch));
  if (track_.has_pending_batch()) return;
  track_.before_batch_ = track_.submitted();
  track_.pending_batch_ = &batch;
}

void Work::flush() { track_.flush(); }

void Work::stamp() noexcept {
  if (capturing_ || std::exchange(stamped_, true)) return;
  assert(locked_);
  const detail::Tick tick = track_.begin_tick();
  for (Owner* owner : uses_) stamps_of(*owner).mark_used(track_, tick);
  if (product_ != nullptr) {
    stamps_of(*product_).mark_produced(track_, tick);
    track_.request(Track::fence_first);  // So that waiting for the product covers no later work.
  }
}

void Work::commit() {
  stamp();
  if (!capturing_) track_.end_tick();
}

}  // namespace tenure
