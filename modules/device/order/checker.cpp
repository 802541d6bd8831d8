module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "modules/device/order/tracker.hpp"
#include "modules/support/text.hpp"
module tenure.device;

import :checker;

namespace tenure::detail {
namespace {

using order::Moment;

/// One command can race with a great many.
constexpr std::size_t most_reports = 16;
/// Nothing tells when a borrowed queue has been destroyed.
constexpr std::size_t most_borrowed = 4096;

template <class Operation>
const Operation* operation_of(const Footprint& footprint) noexcept {
  return footprint.command != nullptr ? std::get_if<Operation>(&footprint.command->operation)
                                      : nullptr;
}

/// The uses of memory that `owner` has exported, by way of other libraries' views.
std::vector<Moment> uses_of_exports(order::Tracker& tracker, Owner& owner) {
  std::vector<Moment> moments;
  const auto [begin, end] = lent_range(owner);
  if (begin >= end) return moments;
  const order::Access all{.begin = begin, .end = end, .writes = true};
  for (const order::Use* use : tracker.conflicts(0, all)) {
    if (use->access.tenant != &owner) moments.push_back(use->moment);
  }
  return moments;
}

std::string place_of(const order::Access& access) {
  return access.argument < 0 ? *access.command
                             : text("argument {} of {}", access.argument, *access.command);
}

}  // namespace

order::Lane Checker::lane_of(backend::Stream& stream) {
  OrderState& state = state_of(stream).order;
  if (!lanes_.try_emplace(state.lane, Lane{.stream = &stream, .ordered = state.ordered}).second)
    return state.lane;
  state.checked = true;
  if (state.queue_id == 0) return state.lane;
  const Moment before = std::exchange(borrowed_[state.queue_id], {.lane = state.lane});
  tracker_.follow(state.lane, tracker_.knows(before.lane) ? tracker_.now(before.lane) : before);
  if (borrowed_.size() > most_borrowed) borrowed_.erase(borrowed_.begin());
  return state.lane;
}

Checker::History& Checker::history_of(Owner& owner) {
  watch(owner);
  return histories_[&owner];
}

void Checker::keep_latest(std::vector<Moment>& moments, const Moment& moment) {
  if (const auto known = std::ranges::find(moments, moment.lane, &Moment::lane);
      known != moments.end()) {
    if (moment.position >= known->position) *known = moment;
    return;
  }
  std::erase_if(moments, [this](const Moment& each) { return !lanes_.contains(each.lane); });
  moments.push_back(moment);
}

void Checker::follow_producers(order::Lane lane, const Owner& owner) {
  const auto history = histories_.find(&owner);
  if (history == histories_.end()) return;
  for (const Moment& producer : history->second.producers) tracker_.follow(lane, producer);
}

void Checker::command(backend::Stream& stream, order::Position position, const Footprint& footprint,
                      Reports& reports) {
  const order::Lane lane = lane_of(stream);
  // The driver orders the replays of one executable.
  if (footprint.is_replay) follow_uses(stream, *footprint.named().front());
  const auto follow_unless_recorded = [&](Owner* owner) {
    if (std::ranges::count(footprint.recorded(), owner) == 0) follow_producers(lane, *owner);
  };
  std::ranges::for_each(footprint.named(), follow_unless_recorded);
  std::ranges::for_each(footprint.reached(), follow_unless_recorded, &Handle::owner);

  // Ordered streams have been made to wait for each other's conflicts.
  std::span<const order::Access> accesses = footprint.exact();
  for (const order::Access& span :
       lanes_.at(lane).ordered ? footprint.spans() : accesses.first(0)) {
    for (const order::Use* use : tracker_.conflicts(lane, span)) {
      if (lanes_.at(use->moment.lane).ordered) tracker_.follow(lane, use->moment);
    }
  }
  for (const order::Access& access : accesses) {
    watch(*static_cast<Owner*>(access.tenant));
    for (const order::Use* use : tracker_.conflicts(lane, access)) {
      if (reports.size() < most_reports) reports.push_back(describe(lane, access, *use));
    }
  }

  // Such a source has been read when the call returns.
  const auto* copy = operation_of<backend::Copy>(footprint);
  if (copy != nullptr && copy->reads_at_once) {
    std::vector<order::Access> queued(accesses.begin(), accesses.end());
    std::erase_if(queued, [&](const order::Access& each) {
      return !each.writes && each.begin == reinterpret_cast<order::Address>(copy->from);
    });
    tracker_.record(lane, position, queued);
  } else {
    tracker_.record(lane, position, accesses);
  }
  const Moment now = tracker_.now(lane);
  for (Owner* owner : footprint.named()) keep_latest(history_of(*owner).uses, now);
  for (const Handle& held : footprint.reached()) keep_latest(history_of(*held.owner()).uses, now);
  for (Owner* event : footprint.recorded()) history_of(*event).producers = {now};
}

void Checker::host_access(const order::Access& access, Reports& reports) {
  for (const order::Use* use : tracker_.conflicts(0, access)) {
    if (reports.size() < most_reports) reports.push_back(describe(0, access, *use));
  }
}

void Checker::produce(backend::Stream& stream, Owner& product) {
  keep_latest(history_of(product).producers, tracker_.now(lane_of(stream)));
}

void Checker::follow_uses(backend::Stream& stream, Owner& owner) {
  const order::Lane lane = lane_of(stream);
  for (const Moment& use : history_of(owner).uses) tracker_.follow(lane, use);
  for (const Moment& use : uses_of_exports(tracker_, owner)) tracker_.follow(lane, use);
}

std::vector<Moment> Checker::awaited(Watcher::Wait what, Owner* subject) {
  if (what == Watcher::Wait::everything) return tracker_.now();
  if (what == Watcher::Wait::timeline) {
    return {tracker_.now(lane_of(static_cast<backend::Stream&>(*subject)))};
  }
  const History& history = history_of(*subject);
  if (what == Watcher::Wait::producers) return history.producers;
  std::vector<Moment> moments = uses_of_exports(tracker_, *subject);
  moments.insert(moments.end(), history.producers.begin(), history.producers.end());
  moments.insert(moments.end(), history.uses.begin(), history.uses.end());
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

void Checker::closed(backend::Stream& stream) noexcept {
  const auto lane = lanes_.find(state_of(stream).order.lane);
  if (lane == lanes_.end()) return;
  lane->second.label = label_of(stream);
  lane->second.stream = nullptr;
  if (const auto queue = borrowed_.find(state_of(stream).order.queue_id);
      queue != borrowed_.end() && queue->second.lane == lane->first) {
    queue->second = tracker_.now(lane->first);
  }
  tracker_.close(lane->first);
  if (!tracker_.knows(lane->first)) lanes_.erase(lane);
  if (++closings_ % order::Tracker::most_closed != 0) return;
  std::erase_if(lanes_, [this](const auto& each) {
    return each.second.stream == nullptr && !tracker_.knows(each.first);
  });
}

std::string Checker::label_of_lane(order::Lane lane) const {
  const Lane& known = lanes_.at(lane);
  return known.stream != nullptr ? label_of(*known.stream) : known.label;
}

/// Lane zero is the host.
Report Checker::describe(order::Lane lane, const order::Access& later,
                         const order::Use& earlier) const {
  const auto name = [this](order::Lane of) {
    const std::string label = label_of_lane(of);
    return label.empty() ? text("stream {}", of) : text("stream '{}'", label);
  };
  const order::Access& first = earlier.access;
  const std::string other = name(earlier.moment.lane);
  const order::Address begin = std::max(later.begin, first.begin);
  std::string memory = label_of(*static_cast<Owner*>(later.tenant));
  if (memory.empty()) memory = label_of(*static_cast<Owner*>(first.tenant));
  const std::string bytes = text(
      "{}{} bytes at {:#x}{}", later.lattice || first.lattice ? "some of the " : "",
      std::min(later.end, first.end) - begin, begin, memory.empty() ? "" : " of '" + memory + "'");
  const std::string before =
      text("{} on {} {}", place_of(first), other, first.writes ? "writes" : "reads");
  const std::string first_place =
      place_of(first) + '\n' + label_of_lane(earlier.moment.lane) + '\n';
  if (lane == 0) {
    return {first_place + (later.writes ? "host write" : "host read"),
            text("the host {} {}, which {}, and has not waited for that; synchronize {} first{}",
                 later.writes ? "may write" : "reads", bytes, before, other,
                 later.writes && !first.writes ? ", or ask for const values" : "")};
  }
  return {first_place + place_of(later) + '\n' + label_of_lane(lane),
          text("{} on {} {} {}, which {}, and nothing orders the two; make {} wait for {} between "
               "them, or make both ordered",
               place_of(later), name(lane), later.writes ? "writes" : "reads", bytes, before,
               name(lane), other)};
}

}  // namespace tenure::detail
