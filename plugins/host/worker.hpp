/// The thread behind a host stream. Include this header last, because it imports a module.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

import tenure.core;

namespace tenure::host {

/// The error that made a worker fail, or null.
using Failure = std::shared_ptr<const DeviceError>;

/// Counts how many of a worker's tasks have run. It outlives the worker while others still wait on
/// it.
class Progress {
 public:
  /// Counts one task. Once a task has failed, every later task counts as having the same failure.
  void advance(const Failure& failure) {
    const std::scoped_lock lock(mutex_);
    ++done_;
    if (!failure_) failure_ = failure;
    if (!failure_) succeeded_ = done_;
    changed_.notify_all();
  }

  [[nodiscard]] bool reached(std::uint64_t count) {
    const std::scoped_lock lock(mutex_);
    return done_ >= count;
  }

  void wait(std::uint64_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= count; });
  }

  [[nodiscard]] Failure failure_at(std::uint64_t count) {
    const std::scoped_lock lock(mutex_);
    return count > succeeded_ ? failure_ : nullptr;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t done_ = 0;
  std::uint64_t succeeded_ = 0;
  Failure failure_;
};

/// A point in some worker's queue. An empty position counts as reached.
struct Position {
  std::shared_ptr<Progress> progress;
  std::uint64_t count = 0;

  [[nodiscard]] bool reached() const { return !progress || progress->reached(count); }
  void wait() const {
    if (progress) progress->wait(count);
  }
  /// The first failure among the tasks up to this position that have run, or null.
  [[nodiscard]] Failure failure() const { return progress ? progress->failure_at(count) : nullptr; }
  void require_success() const {
    if (const Failure error = failure()) throw DeviceError(*error);
  }
};

/// Runs tasks in order, on a thread that starts with the first task. A worker fails, for good, when
/// a task throws or a position that the worker has waited for has failed.
class Worker {
 public:
  /// A task gets the worker's failure, or null.
  using Function = std::function<void(const DeviceError*)>;

  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Every task has run by now.
  ~Worker() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  /// Returns the position after the task.
  Position push(Function task) {
    const std::scoped_lock lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
    tasks_.push_back({.after = holds_, .run = std::move(task)});
    holds_.clear();
    changed_.notify_one();
    return at(++pushed_);
  }

  /// The next task will first wait for `position`.
  void hold_until(Position position) {
    const std::scoped_lock lock(mutex_);
    holds_.push_back(std::move(position));
  }

  /// Waits for the tasks so far, and for what the next one would wait for. Throws their failure.
  void drain() {
    std::unique_lock lock(mutex_);
    std::vector<Position> positions = holds_;
    positions.push_back(at(pushed_));
    lock.unlock();
    for (const Position& position : positions) position.wait();
    for (const Position& position : positions) position.require_success();
  }

  [[nodiscard]] Position end() {
    const std::scoped_lock lock(mutex_);
    return at(pushed_);
  }

  [[nodiscard]] Position at(std::uint64_t count) const { return {progress_, count}; }

 private:
  struct Task {
    std::vector<Position> after;
    Function run;
  };

  void work() {
    for (Failure failure;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      failure = run(task, std::move(failure));
      progress_->advance(failure);
    }
  }

  [[nodiscard]] static Failure run(const Task& task, Failure failure) noexcept {
    for (const Position& position : task.after) {
      position.wait();
      if (!failure) failure = position.failure();
    }
    try {
      task.run(failure.get());
    } catch (const DeviceError& error) {
      if (!failure) failure = std::make_shared<DeviceError>(error);
    } catch (const std::exception& error) {
      if (!failure) failure = std::make_shared<DeviceError>(error.what(), 0);
    }
    return failure;
  }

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
