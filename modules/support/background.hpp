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

/// The background threads that release dropped owners while the program makes no call. One thread
/// polls, every 0.5 to 8 ms, and never releases. The others release. Whenever all of those seem
/// stuck another is started, so a release that blocks holds up no other. The threads start at first
/// need, and sleep while nothing is parked and no alarm is due.
class Background {
 public:
  enum class Backlog : std::uint8_t { none, waiting, due };

  /// The most releases that can block at once before the rest wait for them.
  static constexpr std::size_t most_releasers = 64;

  /// `poll` looks for releases that have become due. `release_one` runs one, and returns false if
  /// none was due. Both are called under no lock, and must not throw. `on_start` is called when the
  /// first thread has started.
  Background(std::function<Backlog()> poll, std::function<bool()> release_one, void (*on_start)());
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() { stop(); }

  /// Starts polling, until `poll` gives `none`. False if there is no thread to do it.
  bool rouse() noexcept;
  /// Has a releasing thread call `function` once, after `delay`. False if there is no thread to do
  /// it. The function must not throw.
  bool set_alarm(std::chrono::milliseconds delay, void (*function)());
  /// Ends the threads for good. Waits for the releases under way, unless it is called from one of
  /// these threads.
  void stop() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  // These three functions need `mutex_`.
  bool start(void (Background::*job)(), const char* name) noexcept;
  void find_releaser() noexcept;
  [[nodiscard]] bool alarm_is_due() const noexcept;

  void keep_polling();
  void keep_releasing();

  const std::function<Backlog()> poll_;
  const std::function<bool()> release_one_;
  void (*const on_start_)();

  /// No other lock is taken under this mutex.
  std::mutex mutex_;
  std::condition_variable poller_wakes_;
  std::condition_variable releaser_wakes_;
  /// The first thread polls, and the others release.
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
