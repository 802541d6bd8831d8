module;
#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
module tenure.core;

import :collector;
import :track;

namespace tenure::detail {

std::atomic<bool> any_interruption{false};

namespace {

/// No other lock is taken under its mutex.
struct Ledger {
  std::mutex mutex;
  std::map<const Owner*, DeviceError> causes;
  /// For the next wait of any sort: other streams may have taken the spoilt results.
  std::optional<DeviceError> owed;
  std::map<std::shared_ptr<Progress>, DeviceError> owed_by_timeline;

  void publish() {
    std::erase_if(owed_by_timeline, [](const auto& entry) { return entry.first->closed(); });
    any_interruption = !causes.empty() || owed || !owed_by_timeline.empty();
  }
};

Ledger& ledger() { return support::per_process<Ledger>(); }

Handle make_witness() {
  static const Kind kind("witness");
  return own(0, {.kind = kind});
}

}  // namespace

Handle witness_of(Owner& holder) {
  Handle witness = make_witness();
  pass_stamps(holder, *witness.owner());
  return witness;
}

Points unfinished_work_on(Owner& holder) {
  Points points = stamps_of(*witness_of(holder).owner()).unfinished_uses();
  remove_finished(points);
  // An owner waits for one timeline at a time, and the background must poll them all.
  for (const Point& point : points) stamps_of(*make_witness().owner()).add_uses({point});
  return points;
}

void remove_finished(Points& points) noexcept {
  const DeferralScope deferral;
  // A poll may record a fence, which the driver can hold up until the stuck work has ended. So it
  // is left to the background, which looks after the witness like any other owner.
  std::erase_if(points, [alone = collector::is_stopped()](const Point& point) {
    if (alone && !point.timeline->passed(point.tick)) Track::of(*point.timeline).try_poll();
    return point.timeline->passed(point.tick);
  });
}

Interruption::Interruption(Owner& cause, const DeviceError& error, bool unseen_work)
    : cause_(cause) {
  // The cause comes first, so a replay is either found below or refused once it has been queued.
  {
    const std::scoped_lock lock(ledger().mutex);
    ledger().causes.emplace(&cause, error);
    ledger().publish();
  }
  Points unfinished = unfinished_work_on(cause);
  // It takes a few polls to see even that a queue is idle.
  for (int round = 0; round < 100 && !unfinished.empty(); ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    remove_finished(unfinished);
  }
  cut_work_short_ = unseen_work || !unfinished.empty();
  const std::scoped_lock lock(ledger().mutex);
  for (const Point& point : unfinished) ledger().owed_by_timeline.emplace(point.timeline, error);
  if (cut_work_short_ && !ledger().owed) ledger().owed = error;
}

Interruption::~Interruption() {
  const std::scoped_lock lock(ledger().mutex);
  ledger().causes.erase(&cause_);
  ledger().publish();
}

void throw_interruption(Owner* subject) {
  if (this_thread().deferrals > 0) return;
  std::set<const Progress*> awaited;
  if (auto* timeline = dynamic_cast<Timeline*>(subject)) {
    awaited.insert(progress_of(*timeline).get());
  } else if (subject != nullptr) {
    stamps_of(*subject).for_each(
        [&](const Stamps::Reading& stamp) { awaited.insert(stamp.timeline.get()); });
  }
  const std::scoped_lock lock(ledger().mutex);
  std::optional<DeviceError> error = std::exchange(ledger().owed, std::nullopt);
  std::erase_if(ledger().owed_by_timeline, [&](const auto& entry) {
    if (subject != nullptr && !awaited.contains(entry.first.get())) return false;
    error = entry.second;
    return true;
  });
  ledger().publish();
  if (error) throw DeviceError(*error);
}

void refuse_interrupted(Owner& holder) {
  std::unique_lock lock(ledger().mutex);
  const std::map<const Owner*, DeviceError> causes = ledger().causes;
  lock.unlock();
  if (causes.empty()) return;
  std::set<const Owner*> seen;
  // Handles, since an edge may be cut during the search.
  std::vector<Handle> open{Handle::share(holder)};
  while (!open.empty()) {
    const Handle next = std::move(open.back());
    open.pop_back();
    if (const auto cause = causes.find(next.owner()); cause != causes.end()) {
      throw DeviceError(cause->second);
    }
    for_each_edge(*next.owner(), [&](Owner& held) {
      if (seen.insert(&held).second) open.push_back(Handle::share(held));
    });
  }
}

}  // namespace tenure::detail
