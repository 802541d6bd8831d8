#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace tenure::support {

/// The threads that collect when the program makes no call. One polls, and never releases. Others
/// release, and whenever all of them seem stuck another is started, so a release that blocks holds
/// up no other. They start at first need, and sleep while nothing is parked and no alarm is due.
class Background {
 public:
  enum class Backlog : std::uint8_t { none, waiting, due };

  /// The most releases that can block at once before the rest wait for them.
  static constexpr std::size_t most_releasers = 64;

  /// `poll` looks for what has become due. `release_one` is false if nothing was. Both are called
  /// under no lock, and must not throw. `on_start` is called once there is a thread to stop.
  Background(std::function<Backlog()> poll, std::function<bool()> release_one, void (*on_start)());
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() { stop(); }

  /// Starts polling, until `poll` gives `none`. False if there is no thread to do it.
  bool rouse() noexcept;
  /// Has a releasing thread call `function` once, after `delay`. False if there is no thread to do
  /// it. The function must not throw.
  bool set_alarm(std::chrono::milliseconds delay, void (*function)());
  /// Ends the threads for good, and waits for the releases that they are in, unless it is called
  /// from one of those.
  void stop() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  // With the mutex held.
  bool start(void (Background::*job)(), const char* name) noexcept;
  void find_releaser() noexcept;
  [[nodiscard]] bool alarm_is_due() const noexcept;

  void keep_polling();
  void keep_releasing();

  const std::function<Backlog()> poll_;
  const std::function<bool()> release_one_;
  void (*const on_start_)();

  /// No other lock is taken under it.
  std::mutex mutex_;
  std::condition_variable poller_wakes_;
  std::condition_variable releaser_wakes_;
  /// The first is the poller.
  std::vector<std::thread> threads_;
  std::multimap<Clock::time_point, void (*)()> alarms_;
  bool stopped_ = false;
  bool roused_ = false;
  bool poller_sleeps_ = false;
  bool release_wanted_ = false;
  std::size_t busy_releasers_ = 0;
  Clock::time_point last_release_began_;
};

}  // namespace tenure::support
