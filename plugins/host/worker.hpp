#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace tenure::host {

/// How many of a worker's tasks have run. It outlives the worker for those who still wait on it.
class Progress {
 public:
  void advance();
  [[nodiscard]] bool reached(std::uint64_t count);
  void wait(std::uint64_t count);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t done_ = 0;
};

/// A point in some worker's queue. An empty one has been reached.
struct Position {
  std::shared_ptr<Progress> progress;
  std::uint64_t count = 0;

  [[nodiscard]] bool reached() const { return !progress || progress->reached(count); }
  void wait() const {
    if (progress) progress->wait(count);
  }
};

/// Runs tasks in order, on a thread that starts with the first.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Every task has run by now.
  ~Worker();

  /// Returns the position after the task, which must not throw.
  Position push(std::function<void()> task);
  /// The next task will first wait for `position`.
  void hold_until(Position position);
  /// Waits for the tasks so far, and for what the next one would wait for.
  void drain();

  [[nodiscard]] Position end();
  [[nodiscard]] Position at(std::uint64_t count) const { return {progress_, count}; }

 private:
  struct Task {
    std::vector<Position> after;
    std::function<void()> run;
  };

  void work();

  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::vector<Position> holds_;
  std::uint64_t pushed_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tenure::host
