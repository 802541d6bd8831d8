#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace tenure::support {

/// For a loop that polls: yields at first, then sleeps a little longer at each call.
class Backoff {
 public:
  void pause() noexcept {
    constexpr int yields = 64;
    constexpr int longest_microseconds = 200;
    rounds_ = std::min(rounds_ + 1, yields + longest_microseconds);
    if (rounds_ <= yields) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(rounds_ - yields));
  }

 private:
  int rounds_ = 0;
};

/// Calls `done` until it returns true, with a `Backoff` between the calls.
template <class Done>
void wait_until(const Done& done) {
  for (Backoff backoff; !done();) backoff.pause();
}

/// Like `wait_until`, but gives up after `limit`, and then returns false.
template <class Done>
bool wait_within(std::chrono::duration<double> limit, const Done& done) {
  const auto start = std::chrono::steady_clock::now();
  for (Backoff backoff; !done(); backoff.pause()) {
    if (std::chrono::steady_clock::now() - start >= limit) return false;
  }
  return true;
}

}  // namespace tenure::support
