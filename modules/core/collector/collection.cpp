module;
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "modules/core/collector/chore.hpp"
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
