module;
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>
module tenure.core;

import :collector;
import :track;

namespace tenure {

Timeline::Timeline(Kind kind, Handle&& origin, TimelineOptions options)
    : Owner(kind, std::move(origin)), progress_(std::make_shared<detail::Track>(*this, options)) {
  detail::stamps_of(*this).reserve(progress_);
  detail::collector::enlist(track());
}

Timeline::~Timeline() {
  if (!track().closed()) close();  // A derived constructor threw.
}

detail::Track& Timeline::track() const noexcept { return detail::Track::of(*progress_); }

void Timeline::destroy() noexcept {
  close();  // Before any destructor, since it calls `discard`.
  delete this;
}

void Timeline::close() noexcept {
  detail::collector::delist(track());
  track().shut();
}

void Timeline::discard(Fence /*fence*/) noexcept {}
bool Timeline::diverted() { return false; }
bool Timeline::wait_for(Timeline& /*producer*/, Fence /*fence*/) { return false; }

void Timeline::report_failure(const DeviceError& error) noexcept {
  detail::report_failure(track(), error);
}

void detail::report_failure(Progress& timeline, const DeviceError& error) noexcept {
  if (timeline.fail(error)) collector::note_failure(error);
}

void Timeline::synchronize() {
  track().require_usable("synchronize");
  detail::stamp_held(*this);
  const detail::Tick tick = track().submitted();
  track().lock_and_flush();
  try {
    finish();
  } catch (...) {
    track().try_poll();  // If the work failed it has also ended, and the fences say so.
    detail::collector::collect(&track());
    throw;
  }
  {
    const std::scoped_lock lock(track().mutex);
    track().advance(tick);
  }
  detail::collector::collect(&track());
}

bool Timeline::idle() {
  track().require_usable("query a stream");
  const std::scoped_lock lock(track().mutex);
  track().flush();
  track().poll();
  return track().idle();
}

void Timeline::follow(Owner& owner) {
  track().require_usable("order a stream");
  detail::gather_stamps(owner);
  for (const detail::Point& use : detail::stamps_of(owner).unfinished_uses()) {
    if (!track().order_after(use)) return;  // A recording cannot wait for work outside it.
  }
}

void Timeline::expose() {
  track().require_usable("get a stream's native handle");
  const std::scoped_lock lock(track().mutex);
  track().expose();
}

void detail::hold_for_earlier_work(Timeline& timeline, const Handle& handle) {
  timeline.track().require_usable("enqueue");
  const std::scoped_lock lock(timeline.track().mutex);
  timeline.track().hold_for_next_tick(handle);
}

void detail::stamp_held(Timeline& timeline) {
  timeline.track().require_usable("enqueue");
  {
    const std::scoped_lock lock(timeline.track().mutex);
    if (!timeline.track().holds_handles()) return;
  }
  Work(timeline, std::span<Owner* const>()).commit();
}

void detail::await(const Point& point) { Track::of(*point.timeline).await(point.tick); }

bool detail::poll(const Point& point) noexcept {
  const DeferralScope deferral;
  if (!point.timeline->passed(point.tick)) Track::of(*point.timeline).try_poll();
  return point.timeline->passed(point.tick);
}

void detail::request_poll(Timeline& timeline) noexcept {
  Track::of(timeline).request(Track::poll_now);
}

detail::Points detail::unfinished_work_in(const void* domain) {
  return collector::unfinished_work(domain);
}

bool detail::order_after(Timeline& timeline, const Point& point) {
  return Track::of(timeline).order_after(point);
}

void detail::expect_waiters(Timeline& timeline) noexcept {
  Track::of(timeline).request(Track::fence_first);
}

const std::shared_ptr<detail::Progress>& detail::progress_of(Timeline& timeline) noexcept {
  return timeline.progress_;
}

bool detail::may_be_diverted(Timeline& timeline) {
  const Track& track = Track::of(timeline);
  if (!track.usable(this_thread())) track.require_usable("enqueue");
  return !track.always_usable() && !track.withholds();
}

void detail::produce_at(const std::shared_ptr<Progress>& timeline, Tick tick, Owner& product) {
  if (timeline->passed(tick)) return;
  stamps_of(product).begin_at(timeline, tick);
  // So that waiting for the product covers no later work. In a batch it covers the run anyway.
  if (Track& track = Track::of(*timeline); !track.withholds()) track.request(Track::fence_first);
}

}  // namespace tenure
