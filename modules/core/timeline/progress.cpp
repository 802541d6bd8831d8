module;
#include <atomic>
#include <cassert>
#include <optional>
#include <thread>
module tenure.core;

namespace tenure::detail {

void Progress::require_success(Tick tick) const {
  if (failed(tick) && failure_) throw DeviceError(*failure_);
}

Tick Progress::submit() noexcept {
  assert(!closed());
  const Tick tick = submitted_ + 1;
  publish(submitted_, tick);
  return tick;
}

void Progress::complete(Tick tick) noexcept {
  assert(tick <= submitted());
  if (!passed(tick)) completed_ = tick;
}

bool Progress::fail(const DeviceError& error) noexcept {
  if (failing_.exchange(true)) {
    // The caller goes on to complete the failed ticks, which the first must not count as successes.
    while (!failed_) std::this_thread::yield();
    return false;
  }
  failure_ = error;
  last_success_ = completed_;
  failed_ = true;
  return true;
}

void Progress::close() noexcept {
  assert(idle());
  closed_ = true;
}

}  // namespace tenure::detail
