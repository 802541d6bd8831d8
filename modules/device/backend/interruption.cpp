module;
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "modules/support/backoff.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

namespace tenure::detail {

std::atomic<bool> any_interruption{false};

namespace {

/// The interruptions that exist, and the errors that the user's waits have yet to throw.
struct Ledger {
  Mutex<Lock::leaf> mutex;
  std::map<const Owner*, DeviceError> causes;
  /// The error for the user's next wait of any kind, since other streams may have read the invalid
  /// results.
  std::optional<DeviceError> owed;
  std::map<std::shared_ptr<Progress>, DeviceError> owed_by_timeline;

  void publish() {
    std::erase_if(owed_by_timeline, [](const auto& entry) { return entry.first->closed(); });
    any_interruption = !causes.empty() || owed || !owed_by_timeline.empty();
  }
};

Ledger& ledger() { return support::per_process<Ledger>(); }

class InterruptionObserver final : public Observer {
  void waited(Owner* subject) override {
    if (any_interruption) throw_interruption(subject);
  }
};

constinit InterruptionObserver interruption_observer;

Handle make_witness() {
  static const Kind kind("witness");
  return own(0, {.kind = kind});
}

}  // namespace

Handle witness_of(Owner& holder) {
  Handle witness = make_witness();
  stamps_of(*witness.owner()).add_uses(work_reaching(holder));
  return witness;
}

Points unfinished_work_on(Owner& holder) {
  Points points = stamps_of(*witness_of(holder).owner()).unfinished_uses();
  remove_finished(points);
  // A dropped owner waits for one timeline at a time. So each timeline gets a witness of its own,
  // which makes the background thread poll them all.
  for (const Point& point : points) stamps_of(*make_witness().owner()).add_uses({point});
  return points;
}

bool poll(const Point& point) noexcept {
  const DeferralScope deferral;
  if (!point.timeline->passed(point.tick)) Track::of(*point.timeline).try_poll();
  return point.timeline->passed(point.tick);
}

void remove_finished(Points& points) noexcept {
  // A poll may record a fence, and the driver can hold that call up until the stuck work has ended.
  // So polling is left to the background thread, which polls for a witness as for any other dropped
  // owner.
  std::erase_if(points, [alone = background_has_stopped()](const Point& point) {
    return alone ? poll(point) : point.timeline->passed(point.tick);
  });
}

Interruption::Interruption(Owner& cause, const DeviceError& error, bool unseen_work)
    : cause_(cause) {
  interruption_observer.install();
  // The cause is listed first. So a concurrent replay is either found below, or is refused once it
  // has been queued.
  {
    const std::scoped_lock lock(ledger().mutex);
    ledger().causes.emplace(&cause, error);
    ledger().publish();
  }
  Points unfinished = unfinished_work_on(cause);
  // It takes a few polls to see even that a queue is idle.
  (void)support::wait_within(std::chrono::milliseconds(100), [&] {
    remove_finished(unfinished);
    return unfinished.empty();
  });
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
  if (defers_releases()) return;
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
  Owner* const start = &holder;
  walk_edges(std::span(&start, 1), [&](Owner& held) {
    const auto cause = causes.find(&held);
    return cause == causes.end() ? true : throw DeviceError(cause->second);
  });
}

}  // namespace tenure::detail
