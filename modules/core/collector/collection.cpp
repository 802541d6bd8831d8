module;
#include <memory>
#include <optional>
#include <vector>
module tenure.core;

import :collector;

namespace tenure {

namespace collector = detail::collector;
using detail::await;
using detail::Stamps;
using Wait = detail::Observer::Wait;

void detail::await(const Points& points) {
  for (const Point& point : points) Track::of(*point.timeline).await(point.tick);
}

void collect() { collector::collect(nullptr); }

void detail::reclaim() {
  detail::require_free_thread("synchronize");
  // A release can enqueue work, as an exported tensor's does. The second pass waits for that work.
  for (int pass = 0; pass < 2; ++pass) {
    await(detail::unfinished_work());
    collect();
  }
}

void synchronize() {
  detail::wait_for_user(Wait::everything, nullptr, [] {
    detail::reclaim();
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
  detail::wait_for_user(Wait::uses, handle.owner(), [&] {
    await(stamps.unfinished_uses());
    return true;
  });
  stamps.for_each([](const Stamps::Reading& each) { each.timeline->require_success(each.used); });
}

void wait_until_ready(const Handle& handle) {
  if (!handle) return;
  Stamps& stamps = detail::stamps_of(*handle.owner());
  detail::wait_for_user(Wait::producers, handle.owner(), [&] {
    await(stamps.unfinished_producers());
    return true;
  });
  stamps.for_each(
      [](const Stamps::Reading& each) { each.timeline->require_success(each.produced); });
}

}  // namespace tenure
