#include <exception>
#include <utility>

// Last, because it imports.
#include "plugins/host/worker.hpp"

namespace tenure::host {

void Progress::advance(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  ++done_;
  if (!failure_) failure_ = failure;
  if (!failure_) succeeded_ = done_;
  changed_.notify_all();
}

bool Progress::reached(std::uint64_t count) {
  const std::scoped_lock lock(mutex_);
  return done_ >= count;
}

void Progress::wait(std::uint64_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= count; });
}

Failure Progress::failure_at(std::uint64_t count) {
  const std::scoped_lock lock(mutex_);
  return count > succeeded_ ? failure_ : nullptr;
}

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Position Worker::push(Function task) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
  tasks_.push_back({.after = holds_, .run = std::move(task)});
  holds_.clear();
  changed_.notify_one();
  return at(++pushed_);
}

void Worker::hold_until(Position position) {
  const std::scoped_lock lock(mutex_);
  holds_.push_back(std::move(position));
}

void Worker::drain() {
  std::unique_lock lock(mutex_);
  std::vector<Position> positions = holds_;
  positions.push_back(at(pushed_));
  lock.unlock();
  for (const Position& position : positions) position.wait();
  for (const Position& position : positions) position.require_success();
}

Position Worker::end() {
  const std::scoped_lock lock(mutex_);
  return at(pushed_);
}

Failure Worker::run(const Task& task, Failure failure) noexcept {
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

void Worker::work() {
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

}  // namespace tenure::host
