/// Commands on their way through the trackers, and the waits of ordered streams.
module;
#include <algorithm>
#include <array>
#include <atomic>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "modules/device/order/tracker.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

import :ordering;

namespace tenure::detail {
namespace {

using order::Moment;

/// A stream with so many uses looks for finished ones now and then, at the cost of about one
/// launch.
constexpr std::size_t many_uses = 256;
constexpr std::size_t commands_between_looks = 256;

/// The running ordered streams. A position is a tick.
struct Ordering {
  struct Lane {
    std::shared_ptr<Progress> timeline;
    /// Empty once the stream has gone.
    Ref<backend::Device> device;
    /// The uses up to this tick have been forgotten.
    Tick forgotten = 0;
    std::size_t commands = 0;
  };

  /// It comes after a timeline's, and is held across no call that can wait.
  std::mutex mutex;
  order::Tracker tracker = order::Tracker::for_waiting_lanes();
  std::unordered_map<order::Lane, Lane> lanes;
};

Ordering& ordering() { return support::per_process<Ordering>(); }

bool is_host(const backend::Device& device) { return device.place().space == Space::host; }

/// With the mutex held. The uses of failed work are kept, so that what conflicts with them fails
/// too.
void forget_finished(order::Lane number, Ordering::Lane& lane) noexcept {
  const Tick ended = lane.timeline->completed();
  if (ended == lane.forgotten || lane.timeline->failed(ended)) return;
  ordering().tracker.settle({.lane = number, .position = ended});
  lane.forgotten = ended;
}

/// With the mutex held, and the stream's timeline locked.
void record(backend::Stream& stream, Tick tick, std::span<const order::Access> accesses) {
  const order::Lane number = state_of(stream).order.lane;
  Ordering::Lane& lane = ordering().lanes[number];
  if (!lane.timeline) {
    lane = {progress_of(stream), Ref<backend::Device>::share(stream.device())};
    any_ordered = true;
  }
  for (const order::Access& access : accesses) watch(*static_cast<Owner*>(access.tenant));
  ordering().tracker.record(number, tick, accesses);
  // For a program that waits by events or raw calls, which say nothing of the ticks.
  if (++lane.commands % commands_between_looks != 0) return;
  if (ordering().tracker.size(number) < many_uses) return;
  forget_finished(number, lane);
  request_poll(stream);
}

/// A command of an ordered stream that must be waited for.
struct Wait {
  Moment moment;
  Point point;
  Ref<backend::Device> device;
};

using Waits = boost::container::small_vector<Wait, 2>;

/// With the mutex held.
void find_waits(order::Lane lane, std::span<const order::Access> accesses, Waits& waits) {
  for (const Moment& moment : ordering().tracker.waits(lane, accesses)) {
    const Ordering::Lane& other = ordering().lanes.at(moment.lane);
    waits.push_back({moment, {other.timeline, moment.position}, other.device});
  }
}

/// For the host, which is no lane and has waited for nothing.
Waits find_all_waits(std::span<const order::Access> accesses) {
  Waits waits;
  const std::scoped_lock lock(ordering().mutex);
  find_waits(0, accesses, waits);
  return waits;
}

/// False if the stream is being captured. Throws if the awaited work is known to have failed.
bool queue_wait(backend::Stream& stream, const Wait& wait) {
  const Point& point = wait.point;
  if (point.timeline->passed(point.tick)) {
    point.timeline->require_success(point.tick);
    return true;
  }
  const OrderState& state = state_of(stream).order;
  const bool across =
      is_host(*wait.device) != is_host(stream.device()) && (state.run || state.await_word);
  if (!across) return order_after(stream, point);
  if (stream.is_capturing()) return false;
  wait_across(stream, point, *wait.device);
  return true;
}

/// Blocks this thread until the work that conflicts with `accesses` has finished.
void await_all(std::span<const order::Access> accesses) {
  for (const Wait& wait : find_all_waits(accesses)) {
    await(wait.point);
    wait.point.timeline->require_success(wait.point.tick);
  }
}

std::shared_ptr<CaptureOrder> capture_of(backend::Stream& stream) {
  if (!state_of(stream).order.has_capture) return nullptr;
  const std::scoped_lock lock(state_of(stream).capture_mutex);
  return state_of(stream).order.capture;
}

/// One enqueue on a stream that is ordered, or checked.
class Enqueue {
 public:
  Enqueue(backend::Stream& stream, const Footprint& footprint)
      : stream_(stream), state_(state_of(stream).order), footprint_(footprint) {}

  void run(const Attempt& attempt, bool may_join_capture = true) {
    const auto* copy = footprint_.command != nullptr
                           ? std::get_if<backend::Copy>(&footprint_.command->operation)
                           : nullptr;
    const Admission admission = [this](bool diverted) { return admitted_ = admit(diverted); };
    for (; !admitted_; queue_waits()) {
      if (const auto capture = capture_of(stream_)) {
        if (capture->submit(stream_, footprint_, attempt)) return;
        capture_has_ended_ = true;
      } else if (state_.ordered && may_join_capture && CaptureOrder::draw_in(stream_, footprint_)) {
        continue;
      }
      if (state_.ordered && copy != nullptr) await_conflicts(*copy);
      attempt(admission);
    }
    if (const auto capture = running_ ? capture_of(stream_) : nullptr)
      capture->joined(stream_, footprint_);
    if (copy != nullptr && copy->blocks && running_ && footprint_.is_exact) {
      LockedChecker()->settle({checked_at_});
    }
    deliver(reports_);
  }

 private:
  /// The waits that a copy needs of the caller, because its stream's would not do.
  void await_conflicts(const backend::Copy& copy) {
    const bool stalls = waits_in_driver(copy);
    if (!(stalls || copy.reads_at_once) || stream_.is_capturing()) return;
    if (stalls) return await_all(footprint_.spans());
    // The driver reads such a source at once, before any wait of the stream's.
    const auto begin = reinterpret_cast<order::Address>(copy.from);
    await_all(std::array{order::Access{.begin = begin, .end = begin + copy.bytes}});
  }

  /// The timeline is locked, unless it is diverted. So the next tick is this command's.
  bool admit(bool diverted) {
    // Another library's capture is not followed. One of Tenure's has only just begun.
    if (diverted) return capture_has_ended_ || !state_.has_capture;
    const Tick tick = progress_of(stream_)->submitted() + 1;
    if (state_.ordered && !footprint_.spans().empty()) {
      const std::scoped_lock lock(ordering().mutex);
      find_waits(state_.lane, footprint_.spans(), waits_);
      if (!waits_.empty()) return false;
      record(stream_, tick, footprint_.spans());
    }
    // What came from another stream usually goes back to one, and a fence that was recorded only
    // then would cover later work too.
    if (has_waited_) expect_waiters(stream_);
    if (footprint_.is_exact) {
      const LockedChecker checker;
      if (checking) checker->command(stream_, tick, footprint_, reports_);
      checked_at_ = checker->awaited(Watcher::Wait::timeline, &stream_).front();
    }
    running_ = true;
    return true;
  }

  void queue_waits() {
    for (const Wait& wait : waits_) {
      if (!queue_wait(stream_, wait)) break;
      const std::scoped_lock lock(ordering().mutex);
      ordering().tracker.follow(state_.lane, wait.moment);
      has_waited_ = true;
    }
    waits_.clear();
  }

  backend::Stream& stream_;
  OrderState& state_;
  const Footprint& footprint_;
  Waits waits_;
  Reports reports_;
  Moment checked_at_;
  bool admitted_ = false;
  bool running_ = false;
  bool has_waited_ = false;
  bool capture_has_ended_ = false;
};

}  // namespace

void submit_in_order(backend::Stream& stream, const backend::Command& command,
                     const Attempt& attempt) {
  (void)may_be_diverted(stream);  // It refuses a callback, before a signature is inferred there.
  const Footprint footprint(command, checking);
  Enqueue(stream, footprint).run(attempt);
}

void replay_in_order(backend::Stream& stream, Owner& executable, std::span<const NodeUse> uses,
                     const Attempt& attempt) {
  (void)may_be_diverted(stream);
  const Footprint footprint(executable, uses, checking);
  Enqueue(stream, footprint).run(attempt);
}

void order_export(backend::Stream& consumer, const Tensor& tensor, bool begins) {
  const bool ordered = state_of(consumer).order.ordered;
  if (begins && checking) LockedChecker()->follow_uses(consumer, *tensor.owner());
  if (!begins && !ordered) return;
  const Footprint footprint(tensor, checking);
  if (ordered) {
    const backend::Command position{.operation = backend::Nothing{}, .uses = footprint.named()};
    const Attempt attempt = [&](const Admission& admission) {
      try_submit(consumer, position, &admission);
    };
    // A deleter runs at any time, and the work that it ends is not the capture's.
    return Enqueue(consumer, footprint).run(attempt, begins);
  }
  // Its own work is not followed, but it sees all that ordered streams have done to these bytes.
  for (const Wait& wait : find_all_waits(footprint.spans())) (void)queue_wait(consumer, wait);
}

void note_product(backend::Stream& stream, Owner& product) {
  if (!checking) return;
  if (const auto capture = capture_of(stream)) return capture->produce(stream, product);
  const LockedChecker checker;
  if (checking) checker->produce(stream, product);
}

void forget_order_of(Owner& owner) noexcept {
  const std::scoped_lock lock(ordering().mutex);
  ordering().tracker.forget(&owner);
}

void forget_finished_uses(backend::Stream* only) noexcept {
  if (only != nullptr && !state_of(*only).order.ordered) return;
  const std::scoped_lock lock(ordering().mutex);
  if (only == nullptr) {
    for (auto& [number, lane] : ordering().lanes) forget_finished(number, lane);
  } else if (const auto lane = ordering().lanes.find(state_of(*only).order.lane);
             lane != ordering().lanes.end()) {
    forget_finished(lane->first, lane->second);
  }
}

void end_order(backend::Stream& stream) noexcept {
  const OrderState& state = state_of(stream).order;
  if (state.checked) LockedChecker()->closed(stream);
  if (!state.ordered) return;
  const std::scoped_lock lock(ordering().mutex);
  const Tick last = ordering().tracker.now(state.lane).position;
  if (progress_of(stream)->failed(last)) {
    ordering().lanes.find(state.lane)->second.device =
        {};  // Its uses stay, to pass the failure on.
  } else {
    ordering().tracker.settle({.lane = state.lane, .position = last});
    ordering().lanes.erase(state.lane);
  }
  ordering().tracker.close(state.lane);
}

}  // namespace tenure::detail
