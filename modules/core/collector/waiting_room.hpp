#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace tenure::detail {

/// Holds items that wait for a tick of some queue, or for a domain to be idle. An item whose wait
/// has ended is *due*.
///
/// Each item is in one place, and comes out once. An item that waits for a tick comes out only when
/// the caller says that the tick has passed, or through `take_in_order`. Moving or taking an item
/// allocates nothing. The collector's lock guards the room.
template <class Queue, class Item>
class WaitingRoom {
 public:
  using Tick = std::uint64_t;
  using Domain = const void*;

  /// With `in_order`, the item may also leave early, to be queued behind its own tick.
  void park(Queue queue, Tick tick, Item item, bool in_order) {
    Lines& lines = by_queue_[queue];
    append(in_order ? lines.in_order : lines.plain, tick, std::move(item));
  }
  void park_until_idle(Domain domain, Item item) { append(by_domain_[domain], 0, std::move(item)); }
  void add_due(Item item) { append(due_, 0, std::move(item)); }

  [[nodiscard]] std::vector<Queue> awaited_queues() {
    std::erase_if(by_queue_, [](const auto& entry) { return entry.second.empty(); });
    return keys(by_queue_);
  }
  /// The latest tick that any item waits for on `queue`, or zero.
  [[nodiscard]] Tick last_awaited(Queue queue) const noexcept {
    const auto last = [](const Line& line) { return line.empty() ? 0 : line.rbegin()->first; };
    const auto lines = by_queue_.find(queue);
    if (lines == by_queue_.end()) return 0;
    return std::max(last(lines->second.plain), last(lines->second.in_order));
  }
  [[nodiscard]] std::vector<Domain> awaited_domains() const { return keys(by_domain_); }
  template <class Visit>
  void for_each_idle(Domain domain, const Visit& visit) const {
    const auto line = by_domain_.find(domain);
    if (line == by_domain_.end()) return;
    for (const auto& entry : line->second) visit(entry.second);
  }
  [[nodiscard]] bool has_due() const noexcept { return !due_.empty(); }
  [[nodiscard]] bool empty() const noexcept {
    return due_.empty() && by_domain_.empty() &&
           std::ranges::all_of(by_queue_, [](const auto& entry) { return entry.second.empty(); });
  }

  /// Makes due all that waits for no later tick than `completed`.
  void pass(Queue queue, Tick completed) noexcept {
    while (Entry entry = extract_passed(queue, completed)) make_due(std::move(entry));
  }
  /// Makes due all that waits for `queue`, and forgets it.
  void close(Queue queue) noexcept {
    pass(queue, any_tick);
    by_queue_.erase(queue);
  }
  /// Makes due all that waits for `domain` to be idle.
  void pass_idle(Domain domain) noexcept {
    const auto line = by_domain_.extract(domain);
    if (!line) return;
    while (Entry entry = extract_first(line.mapped(), any_tick)) make_due(std::move(entry));
  }

  /// Takes the oldest due item for which `accept` returns true.
  template <class Accept>
  std::optional<Item> take_due(const Accept& accept) noexcept {
    const auto found = std::ranges::find_if(due_, accept, &Line::value_type::second);
    return found != due_.end() ? item_of(due_.extract(found)) : std::nullopt;
  }
  /// Takes one item that `pass` would make due.
  std::optional<Item> take_passed(Queue queue, Tick completed) noexcept {
    return item_of(extract_passed(queue, completed));
  }
  /// Takes one item that was parked with `in_order`, whatever its tick.
  std::optional<Item> take_in_order(Queue queue) noexcept {
    const auto lines = by_queue_.find(queue);
    if (lines == by_queue_.end()) return std::nullopt;
    return item_of(extract_first(lines->second.in_order, any_tick));
  }
  /// Takes the oldest item that waits for `domain` to be idle, even if the domain is busy.
  std::optional<Item> take_idle(Domain domain) noexcept {
    const auto line = by_domain_.find(domain);
    if (line == by_domain_.end()) return std::nullopt;
    Entry entry = extract_first(line->second, any_tick);
    if (line->second.empty()) by_domain_.erase(line);
    return item_of(std::move(entry));
  }

 private:
  /// Items sorted by tick, and then in order of arrival.
  using Line = std::multimap<Tick, Item>;
  using Entry = typename Line::node_type;

  struct Lines {
    [[nodiscard]] bool empty() const noexcept { return plain.empty() && in_order.empty(); }
    Line plain;
    Line in_order;
  };

  static constexpr Tick any_tick = std::numeric_limits<Tick>::max();

  void append(Line& line, Tick tick, Item item) {
    if (spare_count_ == 0) return (void)line.emplace_hint(line.end(), tick, std::move(item));
    Entry entry = std::move(spares_[--spare_count_]);
    entry.key() = tick;
    entry.mapped() = std::move(item);
    line.insert(line.end(), std::move(entry));
  }

  static Entry extract_first(Line& line, Tick completed) noexcept {
    return !line.empty() && line.begin()->first <= completed ? line.extract(line.begin()) : Entry();
  }

  Entry extract_passed(Queue queue, Tick completed) noexcept {
    const auto lines = by_queue_.find(queue);
    if (lines == by_queue_.end()) return {};
    Entry entry = extract_first(lines->second.plain, completed);
    return entry ? std::move(entry) : extract_first(lines->second.in_order, completed);
  }

  void make_due(Entry entry) noexcept {
    entry.key() = 0;
    due_.insert(due_.end(), std::move(entry));
  }

  std::optional<Item> item_of(Entry entry) noexcept {
    if (!entry) return std::nullopt;
    std::optional<Item> item(std::move(entry.mapped()));
    if (spare_count_ < spares_.size()) spares_[spare_count_++] = std::move(entry);
    return item;
  }

  template <class Map>
  static std::vector<typename Map::key_type> keys(const Map& map) {
    std::vector<typename Map::key_type> all;
    all.reserve(map.size());
    for (const auto& entry : map) all.push_back(entry.first);
    return all;
  }

  std::map<Queue, Lines> by_queue_;
  std::map<Domain, Line> by_domain_;
  Line due_;
  /// Entries to use again, so that a loop of launches on imported tensors allocates none.
  std::array<Entry, 512> spares_{};
  std::size_t spare_count_ = 0;
};

}  // namespace tenure::detail
