/// How far each timeline has come, and each owner's record of the work that uses it.
module;
#include <atomic>
#include <cassert>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>
export module tenure.core:stamps;

import tenure.locks;
import :error;

export namespace tenure::detail {

/// Numbers the enqueues on one timeline, from 1. Zero means "none", and has always passed.
using Tick = std::uint64_t;
/// Later than every tick.
inline constexpr Tick any_tick = ~Tick{0};

/// Stores with release order, the only ordering in the core that is weaker than the default.
/// Whoever reads the value also sees all that was written before it, which is all that stamps need.
/// An enqueue makes one such store for each use.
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
  /// Whether the work of `tick` is lost to a failure of the timeline, instead of finishing.
  [[nodiscard]] inline bool failed(Tick tick) const noexcept {
    return failed_ && tick > last_success_;
  }
  /// Throws the timeline's `DeviceError` if `tick` has `failed`.
  void require_success(Tick tick) const;

  /// Counts one enqueue, and gives its tick.
  Tick submit() noexcept;
  /// Says that the work up to `tick`, which has been submitted, has ended.
  void complete(Tick tick) noexcept;
  /// Marks all the ticks that have not completed as failed with `error`. Returns false if an
  /// earlier failure is known. Unlike `submit`, `complete` and `close`, it needs no lock.
  bool fail(const DeviceError& error) noexcept;
  void close() noexcept;

 private:
  std::atomic<Tick> submitted_{0};
  std::atomic<Tick> completed_{0};
  std::atomic<bool> closed_{false};
  /// Set by the first call of `fail`, which alone records its error.
  std::atomic<bool> failing_{false};
  /// Publishes `last_success_` and `failure_`, which never change after this is set.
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

/// What one owner knows of the work on each timeline: the last tick that *uses* it, which its
/// release must wait for, and the tick that *produces* it, which other timelines must wait for.
///
/// A stamp only rises, and is forgotten only once its timeline has closed. All calls are safe on
/// any thread.
class Stamps {
 public:
  /// Goes up whenever the owner gains a producer, so that each timeline waits for it only once.
  using Epoch = std::uint64_t;

  /// One timeline's stamp, as it was read.
  struct Reading {
    const std::shared_ptr<Progress>& timeline;
    Tick used;
    Tick produced;
    /// Whether `used` has passed.
    bool finished;
  };

  /// The unfinished producers, and the epoch that they belong to. It is a pair because GCC 15
  /// cannot destroy a struct here.
  using Producers = std::pair<Points, Epoch>;

  inline Stamps() noexcept = default;
  Stamps(const Stamps&) = delete;
  Stamps& operator=(const Stamps&) = delete;
  inline ~Stamps() {
    if (more_ != nullptr) free_more();
  }

  // An enqueue calls the functions from `prepared_for` to `mark_produced` in turn. Only `reserve`
  // can fail, so it comes before the work is queued.

  /// Whether `timeline` has a slot here, and has waited for all the owner's producers.
  [[nodiscard]] inline bool prepared_for(const Progress& timeline) noexcept {
    const Slot* slot = find(timeline);
    return slot != nullptr && slot->prepared == epoch_;
  }
  /// Makes sure that `timeline` has a slot, and gives what it must wait for.
  Producers reserve(const std::shared_ptr<Progress>& timeline);
  /// Says that `timeline` has waited for the producers that `reserve` gave with `epoch`.
  void mark_prepared(const Progress& timeline, Epoch epoch) noexcept;
  /// The caller holds the timeline's lock, and `tick` is its latest.
  inline void mark_used(const Progress& timeline, Tick tick) noexcept {
    Slot* slot = find(timeline);
    assert(slot != nullptr && "reserve comes first");
    assert(tick == timeline.submitted() && "or the stamp could fall");
    publish(slot->used, tick);
  }
  void mark_produced(const Progress& timeline, Tick tick) noexcept;
  /// Reserves a slot and marks the owner as used and produced at `tick`, which need not be the
  /// latest. No work may have used the owner yet.
  void begin_at(const std::shared_ptr<Progress>& timeline, Tick tick);

  /// Whether no timeline has ever had a slot.
  [[nodiscard]] inline bool empty() const noexcept { return first_.key == nullptr; }
  /// True once all the owner's producers have been seen to pass. False promises nothing.
  [[nodiscard]] inline bool known_ready() const noexcept { return ready_at_ == epoch_; }
  /// True once all the owner's uses have been seen to pass. False promises nothing.
  [[nodiscard]] inline bool known_unused() const noexcept {
    return more_ == nullptr && first_.used == first_.finished;
  }
  /// `visit` runs under the owner's lock.
  void for_each(const std::function<void(const Reading&)>& visit);
  [[nodiscard]] Points unfinished_uses();
  /// Returns the producers that have not finished, including those that have failed.
  [[nodiscard]] Points unfinished_producers();

  // `add_uses` and `add_producers` copy another owner's points, as if that work had named this
  // owner too.
  void add_uses(const Points& uses);
  void add_producers(const Points& producers);

 private:
  struct Slot {
    /// A copy of `timeline.get()`, for lookups without the lock.
    std::atomic<const Progress*> key{nullptr};
    std::shared_ptr<Progress> timeline;
    std::atomic<Tick> used{0};
    /// A value of `used` that has been seen to pass.
    std::atomic<Tick> finished{0};
    Tick produced = 0;
    std::atomic<Epoch> prepared{0};

    /// A stamp of failed work is kept, so that what waits for the owner learns of the failure.
    [[nodiscard]] inline bool is_free() const noexcept {
      return !timeline || (timeline->closed() && !timeline->failed(used));
    }
  };
  struct More;

  void free_more() noexcept;
  [[nodiscard]] inline Slot* find(const Progress& timeline) noexcept {
    return first_.key == &timeline ? &first_ : find_more(timeline);
  }
  [[nodiscard]] Slot* find_more(const Progress& timeline) noexcept;
  [[nodiscard]] Slot* find_near(const Progress& timeline) noexcept;
  // The remaining functions need the lock.
  [[nodiscard]] Slot* find_far(const Progress& timeline) noexcept;
  Slot& claim(const std::shared_ptr<Progress>& timeline);
  [[nodiscard]] static Reading read(const Slot& slot) noexcept;
  template <class Visit>
  void for_each_slot(const Visit& visit);
  [[nodiscard]] Points list_producers();

  /// Guards giving out slots, `Slot::timeline`, `Slot::produced` and changes of the epochs.
  Mutex<Lock::owner> mutex_;
  Slot first_;
  std::atomic<More*> more_{nullptr};
  std::atomic<Epoch> epoch_{1};
  /// The last epoch in which every producer had passed.
  std::atomic<Epoch> ready_at_{1};
};

}  // namespace tenure::detail
