#include "modules/device/order/tracker.hpp"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "modules/support/room.hpp"

namespace tenure::order {
namespace {

/// With up to this many queues, searching each queue's log costs less than searching the indexes by
/// address.
constexpr std::size_t few_queues = 4;

std::span<const ClockEntry> entries_of(const std::shared_ptr<const Clock>& clock) noexcept {
  return clock ? std::span<const ClockEntry>(*clock) : std::span<const ClockEntry>();
}

}  // namespace

Position Tracker::State::known(QueueId other) const noexcept {
  const auto entry = followed.find(other);
  return entry != followed.end() ? entry->second : 0;
}

Tracker::State& Tracker::state_of(QueueId queue) {
  if (const auto state = queues_.find(queue); state != queues_.end()) return state->second;
  // Reserves now, so that no later step allocates for these lists. Some of those steps run in a
  // drop, which must not fail.
  support::make_room(busy_, queues_.size() + 1 - busy_.size());
  near_.reserve(busy_.capacity());
  closed_.reserve(most_closed + 1);
  return queues_.try_emplace(queue, queue, *indexes_).first->second;
}

std::span<Tracker::State* const> Tracker::queues_near(Address begin, Address end,
                                                      bool readers_too) noexcept {
  near_.clear();
  const auto take = [this](QueueId queue) {
    if (near_.size() == busy_.size()) return false;
    near_.push_back(&queues_.find(queue)->second);
    return true;
  };
  if (busy_.size() > few_queues && indexes_->writes.for_each(begin, end, take) &&
      (!readers_too || indexes_->reads.for_each(begin, end, take))) {
    std::ranges::sort(near_, {}, [](const State* state) { return state->now.queue; });
    near_.erase(std::unique(near_.begin(), near_.end()), near_.end());
  } else {
    near_.assign(busy_.begin(), busy_.end());
  }
  return near_;
}

std::span<const Entry* const> Tracker::conflicts(QueueId queue,
                                                 std::span<const ByteAccess> accesses) {
  found_.clear();
  const State& own = state_of(queue);
  const auto search = [&](std::span<State* const> queues, std::span<const ByteAccess> wanted) {
    for (const State* other : queues) {
      if (other == &own) continue;
      const Position known = own.known(other->now.queue);
      if (known >= other->now.position) continue;
      for (const ByteAccess& access : wanted) {
        other->writes.find(access, known, found_);
        if (access.writes) other->reads.find(access, known, found_);
      }
    }
  };
  if (busy_.size() <= few_queues) {
    search(busy_, accesses);
    return found_;
  }
  for (const ByteAccess& access : accesses) {
    search(queues_near(access.begin, access.end, access.writes), {&access, 1});
  }
  return found_;
}

std::span<const Moment> Tracker::waits(QueueId queue, std::span<const ByteAccess> accesses) {
  waits_.clear();
  if (conflicts(queue, accesses).empty()) return waits_;
  const auto place = [](const Entry* use) {
    return std::pair(use->moment.queue, use->moment.position);
  };
  const auto [first, last] = std::ranges::minmax(found_, {}, place);
  if (first->moment.queue == last->moment.queue) return {&waits_.emplace_back(last->moment), 1};
  std::ranges::sort(found_, std::greater(), place);
  for (const Entry* use : found_) {
    if (waits_.empty() || waits_.back().queue != use->moment.queue) waits_.push_back(use->moment);
  }
  // A wait that another wait implies is marked with position zero, and then removed.
  for (const Moment& later : waits_) {
    for (const ClockEntry earlier : entries_of(later.clock)) {
      const auto wait =
          std::ranges::lower_bound(waits_, earlier.queue, std::greater(), &Moment::queue);
      if (wait == waits_.end() || wait->queue != earlier.queue) continue;
      if (wait->position <= earlier.position) wait->position = 0;
    }
  }
  std::erase_if(waits_, [](const Moment& wait) { return wait.position == 0; });
  return waits_;
}

void Tracker::record(QueueId queue, Position position, std::span<const ByteAccess> accesses) {
  State& state = state_of(queue);
  state.now.position = position;
  if (!state.place && !accesses.empty()) {
    state.place = busy_.size();
    busy_.push_back(&state);
  }
  for (const ByteAccess& access : accesses) {
    if (!(access.writes ? state.writes : state.reads).add(access, state.now)) continue;
    Bounds& extent =
        allocations_.try_emplace(access.allocation, Bounds{access.begin, access.end}).first->second;
    extent = {std::min(extent.begin, access.begin), std::max(extent.end, access.end)};
  }
  if (queues_wait_ && busy_.size() > few_queues) supersede(state, accesses);
}

void Tracker::supersede(const State& writer, std::span<const ByteAccess> accesses) {
  for (const ByteAccess& access : accesses) {
    if (!access.writes || access.lattice) continue;
    for (State* other : queues_near(access.begin, access.end, true)) {
      if (other == &writer) continue;
      other->reads.erase_bytes(access.begin, access.end);
      other->writes.erase_bytes(access.begin, access.end);
      tidy(*other);
    }
  }
}

Moment Tracker::now(QueueId queue) const {
  const auto state = queues_.find(queue);
  return state != queues_.end() ? state->second.now : Moment{};
}

std::vector<Moment> Tracker::now() const {
  std::vector<Moment> all;
  all.reserve(busy_.size());
  for (const State* state : busy_) all.push_back(state->now);
  return all;
}

void Tracker::follow(QueueId queue, const Moment& moment) {
  State& state = state_of(queue);
  merged_.clear();
  const auto learn = [&](ClockEntry entry) {
    if (entry.queue == queue) return;
    auto known = state.followed.find(entry.queue);
    if (known == state.followed.end()) {
      if (!knows(entry.queue)) return;
      known = state.followed.emplace(entry.queue, 0).first;
    }
    if (known->second >= entry.position) return;
    merged_.push_back(entry);
    known->second = entry.position;
  };
  learn({moment.queue, moment.position});
  // The queue also comes after all that the other queue had waited for at that moment.
  std::ranges::for_each(entries_of(moment.clock), learn);
  if (merged_.empty()) return;

  if (state.followed.size() >= state.prune_at) {
    std::erase_if(state.followed, [this](const auto& entry) { return !knows(entry.first); });
    state.prune_at = 2 * state.followed.size() + 8;
  }
  for (const ClockEntry older : entries_of(state.now.clock)) {
    if (state.known(older.queue) == older.position) merged_.push_back(older);
  }
  if (queues_wait_ && merged_.size() > longest_clock) merged_.resize(longest_clock);
  state.now.clock = std::make_shared<Clock>(merged_);
}

void Tracker::settle(const Moment& moment) noexcept {
  settle_queue({moment.queue, moment.position});
  for (const ClockEntry earlier : entries_of(moment.clock)) settle_queue(earlier);
}

void Tracker::settle_queue(ClockEntry ended) noexcept {
  const auto state = queues_.find(ended.queue);
  if (state == queues_.end()) return;
  const Moment read = state->second.reads.erase_through(ended.position);
  const Moment write = state->second.writes.erase_through(ended.position);
  tidy(state->second);
  // A shortened clock leaves some queues out. They are reached through the clocks of the entries
  // that have just ended.
  if (!queues_wait_) return;
  const Moment& latest = read.position > write.position ? read : write;
  for (const ClockEntry earlier : entries_of(latest.clock)) settle_queue(earlier);
}

void Tracker::forget(const void* allocation) noexcept {
  const auto extent = allocations_.extract(allocation);
  if (!extent) return;
  const auto [begin, end] = extent.mapped();
  for (State* state : queues_near(begin, end, true)) {
    state->reads.erase_allocation(allocation, begin, end);
    state->writes.erase_allocation(allocation, begin, end);
    tidy(*state);
  }
}

void Tracker::close(QueueId queue) noexcept {
  const auto state = queues_.find(queue);
  if (state == queues_.end() || state->second.closed) return;
  state->second.closed = true;
  closed_.push_back(queue);
  tidy(state->second);
  if (closed_.size() <= most_closed) return;
  State& oldest = queues_.find(closed_.front())->second;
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
  const QueueId queue = state.now.queue;
  std::erase(closed_, queue);
  queues_.erase(queue);
}

std::size_t Tracker::size() const noexcept {
  std::size_t size = 0;
  for (const State* state : busy_) size += state->size();
  return size;
}

std::size_t Tracker::size(QueueId queue) const noexcept {
  const auto state = queues_.find(queue);
  return state != queues_.end() ? state->second.size() : 0;
}

}  // namespace tenure::order
