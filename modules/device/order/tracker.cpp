#include "modules/device/order/tracker.hpp"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "modules/support/room.hpp"

namespace tenure::order {
namespace {

/// Asking so many lanes costs less than searching the indexes.
constexpr std::size_t few_lanes = 4;

std::span<const ClockEntry> entries_of(const std::shared_ptr<const Clock>& clock) noexcept {
  return clock ? std::span<const ClockEntry>(*clock) : std::span<const ClockEntry>();
}

}  // namespace

Position Tracker::State::known(Lane other) const noexcept {
  const auto entry = followed.find(other);
  return entry != followed.end() ? entry->second : 0;
}

Tracker::State& Tracker::state_of(Lane lane) {
  if (const auto state = lanes_.find(lane); state != lanes_.end()) return state->second;
  // So that no later step needs memory for these lists, not even in a drop.
  support::make_room(busy_, lanes_.size() + 1 - busy_.size());
  near_.reserve(busy_.capacity());
  closed_.reserve(most_closed + 1);
  return lanes_.try_emplace(lane, lane, *indexes_).first->second;
}

std::span<Tracker::State* const> Tracker::lanes_near(Address begin, Address end,
                                                     bool readers_too) noexcept {
  near_.clear();
  const auto take = [this](Lane lane) {
    if (near_.size() == busy_.size()) return false;
    near_.push_back(&lanes_.find(lane)->second);
    return true;
  };
  if (busy_.size() > few_lanes && indexes_->writes.for_each(begin, end, take) &&
      (!readers_too || indexes_->reads.for_each(begin, end, take))) {
    std::ranges::sort(near_, {}, [](const State* state) { return state->now.lane; });
    near_.erase(std::unique(near_.begin(), near_.end()), near_.end());
  } else {
    near_.assign(busy_.begin(), busy_.end());
  }
  return near_;
}

std::span<const Use* const> Tracker::conflicts(Lane lane, std::span<const Access> accesses) {
  found_.clear();
  const State& own = state_of(lane);
  const auto search = [&](std::span<State* const> lanes, std::span<const Access> wanted) {
    for (const State* other : lanes) {
      if (other == &own) continue;
      const Position known = own.known(other->now.lane);
      if (known >= other->now.position) continue;
      for (const Access& access : wanted) {
        other->writes.find(access, known, found_);
        if (access.writes) other->reads.find(access, known, found_);
      }
    }
  };
  if (busy_.size() <= few_lanes) {
    search(busy_, accesses);
    return found_;
  }
  for (const Access& access : accesses) {
    search(lanes_near(access.begin, access.end, access.writes), {&access, 1});
  }
  return found_;
}

std::span<const Moment> Tracker::waits(Lane lane, std::span<const Access> accesses) {
  waits_.clear();
  if (conflicts(lane, accesses).empty()) return waits_;
  const auto place = [](const Use* use) {
    return std::pair(use->moment.lane, use->moment.position);
  };
  const auto [first, last] = std::ranges::minmax(found_, {}, place);
  if (first->moment.lane == last->moment.lane) return {&waits_.emplace_back(last->moment), 1};
  std::ranges::sort(found_, std::greater(), place);
  for (const Use* use : found_) {
    if (waits_.empty() || waits_.back().lane != use->moment.lane) waits_.push_back(use->moment);
  }
  // A wait that another implies gets position zero.
  for (const Moment& later : waits_) {
    for (const ClockEntry earlier : entries_of(later.clock)) {
      const auto wait =
          std::ranges::lower_bound(waits_, earlier.lane, std::greater(), &Moment::lane);
      if (wait == waits_.end() || wait->lane != earlier.lane) continue;
      if (wait->position <= earlier.position) wait->position = 0;
    }
  }
  std::erase_if(waits_, [](const Moment& wait) { return wait.position == 0; });
  return waits_;
}

void Tracker::record(Lane lane, Position position, std::span<const Access> accesses) {
  State& state = state_of(lane);
  state.now.position = position;
  if (!state.place && !accesses.empty()) {
    state.place = busy_.size();
    busy_.push_back(&state);
  }
  for (const Access& access : accesses) {
    if (!(access.writes ? state.writes : state.reads).add(access, state.now)) continue;
    Extent& extent =
        tenants_.try_emplace(access.tenant, Extent{access.begin, access.end}).first->second;
    extent = {std::min(extent.begin, access.begin), std::max(extent.end, access.end)};
  }
  if (lanes_wait_ && busy_.size() > few_lanes) supersede(state, accesses);
}

void Tracker::supersede(const State& writer, std::span<const Access> accesses) {
  for (const Access& access : accesses) {
    if (!access.writes || access.lattice) continue;
    for (State* other : lanes_near(access.begin, access.end, true)) {
      if (other == &writer) continue;
      other->reads.erase_bytes(access.begin, access.end);
      other->writes.erase_bytes(access.begin, access.end);
      tidy(*other);
    }
  }
}

Moment Tracker::now(Lane lane) const {
  const auto state = lanes_.find(lane);
  return state != lanes_.end() ? state->second.now : Moment{};
}

std::vector<Moment> Tracker::now() const {
  std::vector<Moment> all;
  all.reserve(busy_.size());
  for (const State* state : busy_) all.push_back(state->now);
  return all;
}

void Tracker::follow(Lane lane, const Moment& moment) {
  State& state = state_of(lane);
  merged_.clear();
  const auto learn = [&](ClockEntry entry) {
    if (entry.lane == lane) return;
    auto known = state.followed.find(entry.lane);
    if (known == state.followed.end()) {
      if (!knows(entry.lane)) return;
      known = state.followed.emplace(entry.lane, 0).first;
    }
    if (known->second >= entry.position) return;
    merged_.push_back(entry);
    known->second = entry.position;
  };
  learn({moment.lane, moment.position});
  // Also what the other lane has waited for since its latest command.
  std::ranges::for_each(entries_of(moment.clock), learn);
  if (merged_.empty()) return;

  if (state.followed.size() >= state.prune_at) {
    std::erase_if(state.followed, [this](const auto& entry) { return !knows(entry.first); });
    state.prune_at = 2 * state.followed.size() + 8;
  }
  for (const ClockEntry older : entries_of(state.now.clock)) {
    if (state.known(older.lane) == older.position) merged_.push_back(older);
  }
  if (lanes_wait_ && merged_.size() > longest_clock) merged_.resize(longest_clock);
  state.now.clock = std::make_shared<Clock>(merged_);
}

void Tracker::settle(const Moment& moment) noexcept {
  settle_lane({moment.lane, moment.position});
  for (const ClockEntry earlier : entries_of(moment.clock)) settle_lane(earlier);
}

void Tracker::settle_lane(ClockEntry ended) noexcept {
  const auto state = lanes_.find(ended.lane);
  if (state == lanes_.end()) return;
  const Moment read = state->second.reads.erase_through(ended.position);
  const Moment write = state->second.writes.erase_through(ended.position);
  tidy(state->second);
  // A short clock leaves lanes out, which the clocks of the ended uses lead on to.
  if (!lanes_wait_) return;
  const Moment& latest = read.position > write.position ? read : write;
  for (const ClockEntry earlier : entries_of(latest.clock)) settle_lane(earlier);
}

void Tracker::forget(const void* tenant) noexcept {
  const auto extent = tenants_.extract(tenant);
  if (!extent) return;
  const auto [begin, end] = extent.mapped();
  for (State* state : lanes_near(begin, end, true)) {
    state->reads.erase_tenant(tenant, begin, end);
    state->writes.erase_tenant(tenant, begin, end);
    tidy(*state);
  }
}

void Tracker::close(Lane lane) noexcept {
  const auto state = lanes_.find(lane);
  if (state == lanes_.end() || state->second.closed) return;
  state->second.closed = true;
  closed_.push_back(lane);
  tidy(state->second);
  if (closed_.size() <= most_closed) return;
  State& oldest = lanes_.find(closed_.front())->second;
  oldest.reads.erase_through(oldest.now.position);
  oldest.writes.erase_through(oldest.now.position);
  tidy(oldest);
}

void Tracker::tidy(State& state) noexcept {
  if (state.size() != 0) return;
  if (const std::optional<std::size_t> place = state.place) {
    busy_[*place] = busy_.back();
    busy_[*place]->place = place;
    busy_.pop_back();
    state.place.reset();
  }
  if (!state.closed) return;
  const Lane lane = state.now.lane;
  std::erase(closed_, lane);
  lanes_.erase(lane);
}

std::size_t Tracker::size() const noexcept {
  std::size_t size = 0;
  for (const State* state : busy_) size += state->size();
  return size;
}

std::size_t Tracker::size(Lane lane) const noexcept {
  const auto state = lanes_.find(lane);
  return state != lanes_.end() ? state->second.size() : 0;
}

}  // namespace tenure::order
