module;
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "modules/core/collector/chore.hpp"
#include "modules/support/backoff.hpp"
module tenure.core;

import :collector;
import :track;

namespace tenure {

namespace collector = detail::collector;
using detail::Stamps;
using Wait = detail::Watcher::Wait;

namespace {

bool await_all(const detail::Points& points) {
  for (const detail::Point& point : points) detail::await(point);
  return true;
}

/// Polls, and gives how many of the ticks up to `points` have not passed.
detail::Tick ticks_left(const detail::Points& points) {
  detail::Tick left = 0;
  for (const auto& [timeline, tick] : points) {
    detail::Track& track = detail::Track::of(*timeline);
    if (track.passed(tick)) continue;
    track.lock_and_flush();
    const std::scoped_lock lock(track.mutex);
    if (track.passed(tick)) continue;
    track.fence();  // Or another thread's enqueues could keep its fence moving for ever.
    track.poll();
    left += tick - std::min(tick, track.completed());
  }
  return left;
}

}  // namespace

void collect() { collector::collect(nullptr); }

void reclaim() {
  detail::require_free_thread("synchronize");
  // Releases can enqueue, as an exported tensor's does, so a second pass sees that out too.
  for (int pass = 0; pass < 2; ++pass) {
    await_all(collector::unfinished_work());
    collect();
  }
}

void detail::await_domain(const void* domain) {
  for (const Point& point : collector::unfinished_work()) {
    if (Track::of(*point.timeline).domain == domain) await(point);
  }
}

void detail::poll_timelines() {
  for (const Point& point : collector::unfinished_work()) Track::of(*point.timeline).try_poll();
}

bool detail::reclaim_until(const std::function<bool()>& enough, Owner* source) {
  require_free_thread("allocate");
  if (source == nullptr) collector::hurry_memory();
  Points work = source != nullptr ? collector::awaited_work() : collector::unfinished_work();
  if (source != nullptr) {
    std::ranges::copy(stamps_of(*source).unfinished_uses(), std::back_inserter(work));
  }
  std::optional<Tick> left;
  for (support::Backoff backoff; left != 0U; backoff.pause()) {
    const Tick now = ticks_left(work);
    if (std::exchange(left, now) == now) continue;
    collect();
    if (enough()) return true;
  }
  return false;
}

bool detail::over_budget() noexcept { return collector::over_budget(); }

void detail::wait_for_budget(const void* domain) { collector::wait_for_budget(domain, {}); }

void detail::wait_for_scarce() { collector::wait_for_scarce(); }

bool detail::call_later(std::chrono::milliseconds delay, void (*function)()) {
  return collector::set_alarm(delay, function);
}

void synchronize() {
  detail::wait_for_user(Wait::everything, nullptr, [] {
    reclaim();
    if (const auto chore = detail::chore_of_synchronize.load()) chore();
    return true;
  });
  if (const std::optional<DeviceError> failure = collector::take_failure()) {
    throw DeviceError(*failure);
  }
}

void wait_until_unused(const Handle& handle) {
  if (!handle) return;
  detail::gather_stamps(*handle.owner());
  Stamps& stamps = detail::stamps_of(*handle.owner());
  detail::wait_for_user(Wait::uses, handle.owner(),
                        [&] { return await_all(stamps.unfinished_uses()); });
  stamps.for_each([](const Stamps::Reading& each) { each.timeline->require_success(each.used); });
}

void wait_until_ready(const Handle& handle) {
  if (!handle) return;
  Stamps& stamps = detail::stamps_of(*handle.owner());
  detail::wait_for_user(Wait::producers, handle.owner(),
                        [&] { return await_all(stamps.unfinished_producers()); });
  stamps.for_each(
      [](const Stamps::Reading& each) { each.timeline->require_success(each.produced); });
}

std::size_t pending_bytes() { return collector::pending_bytes(); }

std::size_t set_pending_budget(std::size_t bytes) noexcept { return collector::set_budget(bytes); }

void stop_background_collection() noexcept { collector::stop(); }

}  // namespace tenure
