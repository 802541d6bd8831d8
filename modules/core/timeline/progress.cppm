module;
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>
export module tenure.core:progress;

import :error;

export namespace tenure::detail {

/// Numbers the enqueues on one timeline, from 1. Zero means "none", and has always passed.
using Tick = std::uint64_t;

/// The core's one store that is weaker than the default. Whoever reads the value also sees all
/// that was written before it, which is all that stamps need. An enqueue makes one for each use.
template <class T>
void publish(std::atomic<T>& variable, std::type_identity_t<T> value) noexcept {
  variable.store(value, std::memory_order_release);
}

/// How far a timeline has come: what anyone may read about it, on any thread and with no lock.
/// Stamps share it, so it outlives the timeline. It is changed only under the timeline's lock.
///
/// Both counts only rise, and `completed() <= submitted()`. `completed` may lag behind the device,
/// but is never ahead of it.
class Progress {
 public:
  [[nodiscard]] inline Tick submitted() const noexcept { return submitted_; }
  [[nodiscard]] inline Tick completed() const noexcept { return completed_; }
  [[nodiscard]] inline bool passed(Tick tick) const noexcept { return completed_ >= tick; }
  [[nodiscard]] inline bool idle() const noexcept { return passed(submitted_); }
  /// Whether the timeline has been released. All its ticks have passed then.
  [[nodiscard]] inline bool closed() const noexcept { return closed_; }
  /// Whether `tick` is ended by a failure of the timeline, instead of finishing.
  [[nodiscard]] inline bool failed(Tick tick) const noexcept {
    return failed_ && tick > last_success_;
  }
  /// Throws the timeline's `DeviceError` if `tick` has `failed`.
  void require_success(Tick tick) const;

  /// Counts one enqueue, and gives its tick.
  Tick submit() noexcept;
  /// Says that the work up to `tick`, which has been submitted, has ended.
  void complete(Tick tick) noexcept;
  /// Blames `error` for all that has not completed yet. False if an earlier failure is known.
  /// Unlike the others, it needs no lock.
  bool fail(const DeviceError& error) noexcept;
  void close() noexcept;

 private:
  std::atomic<Tick> submitted_{0};
  std::atomic<Tick> completed_{0};
  std::atomic<bool> closed_{false};
  /// Taken by the first failure.
  std::atomic<bool> failing_{false};
  /// Publishes the next two, which never change after it is set.
  std::atomic<bool> failed_{false};
  Tick last_success_ = 0;
  std::optional<DeviceError> failure_;
};

/// One enqueue on one timeline.
struct Point {
  std::shared_ptr<Progress> timeline;
  Tick tick = 0;
};

using Points = std::vector<Point>;

}  // namespace tenure::detail
