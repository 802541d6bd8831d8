/// The race check: finding races, describing them, and turning the check on.
module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/device/order/tracker.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.device;

import :ordering;

namespace tenure::detail {
namespace {

using order::Moment;

/// The most reports for one command, which can race with a great many others.
constexpr std::size_t most_reports = 16;
/// The most reports for one pair of places in the program. A loop that creates new streams would
/// otherwise report the same race for ever.
constexpr std::size_t most_pairs_of_streams = 32;
/// The most borrowed queues to remember. Tenure is never told when one has been destroyed.
constexpr std::size_t most_borrowed = 4096;

/// The uses of memory that `owner` has exported, by way of other libraries' views.
std::vector<Moment> uses_of_exports(order::Tracker& tracker, Owner& owner) {
  std::vector<Moment> moments;
  const auto [begin, end] = lent_range(owner);
  if (begin >= end) return moments;
  const order::ByteAccess all{.begin = begin, .end = end, .writes = true};
  for (const order::Entry* use : tracker.conflicts(0, all)) {
    if (use->access.allocation != &owner) moments.push_back(use->moment);
  }
  return moments;
}

std::string place_of(const order::ByteAccess& access) {
  return access.argument < 0 ? *access.command
                             : text("argument {} of {}", access.argument, *access.command);
}

}  // namespace

order::QueueId Checker::queue_of(OrderedTimeline& stream) {
  const order::QueueId queue = stream.number();
  const StreamInfo info{.stream = &stream,
                        .device = &stream.device_owner(),
                        .borrowed_id = stream.borrowed_id(),
                        .ordered = stream.is_ordered()};
  if (!queues_.try_emplace(queue, info).second || stream.borrowed_id() == 0) return queue;
  const Moment before = std::exchange(borrowed_[stream.borrowed_id()], {.queue = queue});
  tracker_.follow(queue, tracker_.knows(before.queue) ? tracker_.now(before.queue) : before);
  if (borrowed_.size() > most_borrowed) borrowed_.erase(borrowed_.begin());
  return queue;
}

Checker::History& Checker::history_of(Owner& owner) {
  observe(owner);
  return histories_[&owner];
}

void Checker::keep_latest(std::vector<Moment>& moments, const Moment& moment) {
  if (const auto known = std::ranges::find(moments, moment.queue, &Moment::queue);
      known != moments.end()) {
    if (moment.position >= known->position) *known = moment;
    return;
  }
  std::erase_if(moments, [this](const Moment& each) { return !queues_.contains(each.queue); });
  moments.push_back(moment);
}

void Checker::follow_producers(order::QueueId queue, const Owner& owner) {
  const auto history = histories_.find(&owner);
  if (history == histories_.end()) return;
  for (const Moment& producer : history->second.producers) tracker_.follow(queue, producer);
}

Moment Checker::command(OrderedTimeline& stream, order::Position position,
                        const Footprint& footprint, Reports& reports) {
  const order::QueueId queue = queue_of(stream);
  // The driver orders the replays of one executable.
  const std::span<const backend::Access> named = footprint.command.accesses;
  if (footprint.command.as<backend::Replay>() != nullptr) follow_uses(stream, *named.front().owner);
  const auto follow_unless_recorded = [&](Owner* owner) {
    if (std::ranges::count(footprint.recorded(), owner) == 0) follow_producers(queue, *owner);
  };
  std::ranges::for_each(named, follow_unless_recorded, &backend::Access::owner);
  std::ranges::for_each(footprint.reached(), follow_unless_recorded, &Handle::owner);

  // Ordered streams have been made to wait for each other's conflicts.
  std::span<const order::ByteAccess> accesses = footprint.exact();
  for (const order::ByteAccess& span :
       queues_.at(queue).ordered ? footprint.spans() : accesses.first(0)) {
    for (const order::Entry* use : tracker_.conflicts(queue, span)) {
      if (queues_.at(use->moment.queue).ordered) tracker_.follow(queue, use->moment);
    }
  }
  for (const order::ByteAccess& access : accesses) {
    observe(*static_cast<Owner*>(access.allocation));
    report_conflicts(queue, access, reports);
  }

  // This copy has read its source by the time that the call returns, so the read is not logged.
  const auto* copy = footprint.command.as<backend::Copy>();
  if (copy != nullptr && copy->reads_at_once) {
    std::vector<order::ByteAccess> queued(accesses.begin(), accesses.end());
    std::erase_if(queued, [&](const order::ByteAccess& each) {
      return !each.writes && each.begin == reinterpret_cast<order::Address>(copy->from);
    });
    tracker_.record(queue, position, queued);
  } else {
    tracker_.record(queue, position, accesses);
  }
  const Moment now = tracker_.now(queue);
  for (const backend::Access& access : named) keep_latest(history_of(*access.owner).uses, now);
  for (const Handle& held : footprint.reached()) keep_latest(history_of(*held.owner()).uses, now);
  for (Owner* event : footprint.recorded()) history_of(*event).producers = {now};
  return now;
}

void Checker::host_access(const order::ByteAccess& access, Reports& reports) {
  report_conflicts(0, access, reports);
}

/// Reports the earlier accesses that race with `access`. Queue zero is the host.
void Checker::report_conflicts(order::QueueId queue, const order::ByteAccess& access,
                               Reports& reports) {
  const std::span<const order::Entry* const> conflicts = tracker_.conflicts(queue, access);
  if (conflicts.empty()) return;
  const std::string place = queue != 0 ? place_of(access) : access.writes ? "write" : "read";
  std::set<std::pair<order::QueueId, std::string>> seen;
  for (const order::Entry* use : conflicts) {
    const auto [earlier, is_new] = seen.emplace(use->moment.queue, place_of(use->access));
    if (!is_new) continue;
    reports.push_back({.places = earlier->second + '\n' + place,
                       .message = describe(queue, access, *use),
                       .streams = identity_of(earlier->first) + ' ' + identity_of(queue)});
  }
}

void Checker::produce(OrderedTimeline& stream, Owner& product) {
  keep_latest(history_of(product).producers, tracker_.now(queue_of(stream)));
}

void Checker::follow_uses(OrderedTimeline& stream, Owner& owner) {
  const order::QueueId queue = queue_of(stream);
  for (const Moment& use : history_of(owner).uses) tracker_.follow(queue, use);
  for (const Moment& use : uses_of_exports(tracker_, owner)) tracker_.follow(queue, use);
}

std::vector<Moment> Checker::awaited(Observer::Wait what, Owner* subject) {
  if (what == Observer::Wait::everything) return tracker_.now();
  if (what == Observer::Wait::timeline) {
    return {tracker_.now(queue_of(static_cast<OrderedTimeline&>(*subject)))};
  }
  const History& history = history_of(*subject);
  if (what == Observer::Wait::producers) return history.producers;
  std::vector<Moment> moments = uses_of_exports(tracker_, *subject);
  moments.insert(moments.end(), history.producers.begin(), history.producers.end());
  moments.insert(moments.end(), history.uses.begin(), history.uses.end());
  return moments;
}

std::vector<Moment> Checker::work_on(const Owner& device) const {
  std::vector<Moment> moments;
  for (const auto& [queue, info] : queues_) {
    if (info.device == &device) moments.push_back(tracker_.now(queue));
  }
  return moments;
}

void Checker::settle(const std::vector<Moment>& moments) noexcept {
  for (const Moment& moment : moments) tracker_.settle(moment);
}

void Checker::released(Owner& owner, std::span<Owner* const> heirs) {
  tracker_.forget(&owner);
  const auto history = histories_.extract(&owner);
  if (!history) return;
  for (Owner* heir : heirs) {
    for (const Moment& use : history.mapped().uses) keep_latest(history_of(*heir).uses, use);
  }
}

void Checker::closed(OrderedTimeline& stream) noexcept {
  const auto queue = queues_.find(stream.number());
  if (queue == queues_.end()) return;
  queue->second.label = label_of(stream);
  queue->second.stream = nullptr;
  if (const auto borrowed = borrowed_.find(stream.borrowed_id());
      borrowed != borrowed_.end() && borrowed->second.queue == queue->first) {
    borrowed->second = tracker_.now(queue->first);
  }
  tracker_.close(queue->first);
  if (!tracker_.knows(queue->first)) queues_.erase(queue);
  if (++closings_ % order::Tracker::most_closed != 0) return;
  std::erase_if(queues_, [this](const auto& each) {
    return each.second.stream == nullptr && !tracker_.knows(each.first);
  });
}

std::string Checker::label_of_queue(order::QueueId queue) const {
  const StreamInfo& known = queues_.at(queue);
  return known.stream != nullptr ? label_of(*known.stream) : known.label;
}

/// A name by which reports are deduplicated. All borrowings of one queue count as one stream.
std::string Checker::identity_of(order::QueueId queue) const {
  const std::uint64_t borrowed = queue != 0 ? queues_.at(queue).borrowed_id : 0;
  return borrowed != 0 ? text("borrowed {}", borrowed) : text("own {}", queue);
}

std::string Checker::describe(order::QueueId queue, const order::ByteAccess& later,
                              const order::Entry& earlier) const {
  const auto name = [this](order::QueueId of) {
    const std::string label = label_of_queue(of);
    return label.empty() ? text("stream {}", of) : text("stream '{}'", label);
  };
  const order::ByteAccess& first = earlier.access;
  const std::string other = name(earlier.moment.queue);
  const order::Address begin = std::max(later.begin, first.begin);
  std::string memory = label_of(*static_cast<Owner*>(later.allocation));
  if (memory.empty()) memory = label_of(*static_cast<Owner*>(first.allocation));
  const std::string bytes = text(
      "{}{} bytes at {:#x}{}", later.lattice || first.lattice ? "some of the " : "",
      std::min(later.end, first.end) - begin, begin, memory.empty() ? "" : " of '" + memory + "'");
  const std::string before =
      text("{} on {} {}", place_of(first), other, first.writes ? "writes" : "reads");
  if (queue == 0) {
    return text(
        "the host {} {}, which {}, and has not waited for that work; synchronize {} first{}",
        later.writes ? "may write" : "reads", bytes, before, other,
        later.writes && !first.writes ? ", or ask for const values" : "");
  }
  return text(
      "{} on {} {} {}, which {}, and nothing orders the two; make {} wait for {} between them, or "
      "make both ordered",
      place_of(later), name(queue), later.writes ? "writes" : "reads", bytes, before, name(queue),
      other);
}

}  // namespace tenure::detail

namespace tenure {
namespace detail {
namespace {

struct State {
  Mutex<Lock::order> mutex;
  Checker checker;
  /// For each pair of places, the pairs of streams that have been reported.
  std::unordered_map<std::string, std::set<std::string>> reported;
  /// How many reports were printed, because no error handler took them.
  std::atomic<std::size_t> printed{0};
};

State& state() { return support::per_process<State>(); }

/// glibc lets an exit handler call `exit`, which runs the remaining handlers with the new status.
void fail_exit(int status, void* /*context*/) {
  constexpr int failure = 66;  // ThreadSanitizer uses this status too.
  const std::size_t printed = state().printed;
  if (status != 0 || printed == 0) return;
  std::fprintf(stderr, "tenure: the race check made %zu report%s, so the exit status is %d\n",
               printed, printed == 1 ? "" : "s", failure);
  std::exit(failure);  // NOLINT(concurrency-mt-unsafe): the process is exiting already.
}

void check_host_access(Owner& owner, MemoryRange memory, bool writes) {
  if (memory.bytes == 0 || is_called_back()) return;
  const auto begin = reinterpret_cast<order::Address>(memory.address);
  Reports reports;
  LockedChecker()->host_access(
      {.begin = begin, .end = begin + memory.bytes, .allocation = &owner, .writes = writes},
      reports);
  deliver(reports);
}

[[maybe_unused]] const bool read_environment =
    support::is_on("TENURE_CHECK", false) && check_races(true);

}  // namespace

constinit std::atomic<bool> checking{false};

LockedChecker::LockedChecker() : lock_(state().mutex) {}
Checker* LockedChecker::operator->() const noexcept { return &state().checker; }

void deliver(const Reports& reports) {
  std::size_t delivered = 0;
  for (const Report& report : reports) {
    if (delivered == most_reports) return;
    {
      const std::scoped_lock lock(state().mutex);
      std::set<std::string>& known = state().reported[report.places];
      if (known.size() == most_pairs_of_streams || !known.insert(report.streams).second) continue;
    }
    ++delivered;
    try {
      throw Error("check: " + report.message);  // So that a handler can rethrow it.
    } catch (const Error& error) {
      if (!detail::report(error) && state().printed++ == 0) on_exit(fail_exit, nullptr);
    }
  }
}

void note_foreign_wait(Owner& subject) {
  const LockedChecker checker;
  if (!checking) return;
  checker->settle(checker->work_on(subject));  // Empty unless `subject` is a device.
  const bool is_stream = dynamic_cast<OrderedTimeline*>(&subject) != nullptr;
  checker->settle(
      checker->awaited(is_stream ? Observer::Wait::timeline : Observer::Wait::producers, &subject));
}

void report_empty_handle(const char* operation) {
  if (!checking) return;
  const std::string message =
      text("{}: a handle is empty, so it retains nothing; was it moved from?", operation);
  deliver({{message, message}});
}

}  // namespace detail

bool check_races(bool on) {
  if (on) detail::start_observing();
  detail::State& state = detail::state();
  const std::scoped_lock lock(state.mutex);
  if (detail::checking == on) return on;
  // The check is not told of releases while it is off, so it must begin with no history.
  state.checker = {};
  state.reported.clear();
  detail::host_access_check = on ? detail::check_host_access : nullptr;
  return detail::checking.exchange(on);
}

}  // namespace tenure
