#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <boost/container/small_vector.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "modules/support/room.hpp"

namespace tenure::support {

/// Address ranges that do not overlap, each with a value. The time to find the range that has an
/// address does not grow with their number.
///
/// Each level cuts the address space into cells, 16 times as wide as those of the level below. A
/// range is hashed under the one or two cells that it touches, on the lowest level whose cells are
/// as wide as the range. A search looks into one cell on each level that is in use.
template <class Value>
class RangeMap {
 public:
  using Address = std::uintptr_t;
  struct Range {
    [[nodiscard]] bool has(Address address) const noexcept {
      return begin <= address && address < end;
    }

    Address begin;
    Address end;
    Value value;
  };

  static constexpr std::size_t widest = std::size_t{1} << 60U;

  /// Null if no range has the address.
  [[nodiscard]] Range* find(Address address) noexcept {
    constexpr Address golden_ratio = 0x9e3779b97f4a7c15;
    Range*& recent = recent_[(address >> 8U) * golden_ratio >> (64 - recent_bits)];
    if (recent == nullptr || !recent->has(address)) recent = search(address);
    return recent;
  }

  /// The first range that overlaps the given one, or null. This takes logarithmic time.
  [[nodiscard]] Range* first_in(Address begin, Address end) noexcept {
    const auto next = by_end_.upper_bound(begin);
    return next != by_end_.end() && next->second->begin < end ? next->second : nullptr;
  }

  /// If this throws, nothing has changed.
  void insert(Address begin, Address end, Value value) {
    assert(begin < end && end - begin <= widest && first_in(begin, end) == nullptr);
    if (unused_.empty()) {
      make_room(unused_, all_.size() + 1);
      unused_.push_back(&all_.emplace_back());
    }
    Range& range = *by_end_.emplace(end, unused_.back()).first->second;
    unused_.pop_back();
    range = {begin, end, std::move(value)};
    const unsigned level = level_of(range);
    ++counts_[level];
    used_levels_ |= 1U << level;
    try {
      for_each_key(range, [&](Address key) { cells_[key].push_back(&range); });
    } catch (...) {
      erase(range);
      throw;
    }
  }

  void erase(Range& range) noexcept {
    for_each_key(range, [&](Address key) {
      const auto cell = cells_.find(key);
      if (cell == cells_.end()) return;
      Cell& ranges = cell->second;
      ranges.erase(std::remove(ranges.begin(), ranges.end(), &range), ranges.end());
      if (ranges.empty()) cells_.erase(cell);
    });
    if (const unsigned level = level_of(range); --counts_[level] == 0)
      used_levels_ &= ~(1U << level);
    by_end_.erase(range.end);
    range = {};
    unused_.push_back(&range);
  }

 private:
  using Cell = boost::container::small_vector<Range*, 4>;

  static constexpr unsigned lowest_bits = 12;
  static constexpr unsigned level_bits = 4;
  static constexpr unsigned recent_bits = 12;

  [[nodiscard]] Range* search(Address address) const noexcept {
    for (unsigned rest = used_levels_; rest != 0; rest &= rest - 1) {
      const auto cell = cells_.find(key_of(address, std::countr_zero(rest)));
      if (cell == cells_.end()) continue;
      for (Range* range : cell->second) {
        if (range->has(address)) return range;
      }
    }
    return nullptr;
  }

  static unsigned level_of(const Range& range) noexcept {
    const auto bits =
        static_cast<unsigned>(std::bit_width((range.end - range.begin - 1) >> lowest_bits));
    return (bits + level_bits - 1) / level_bits;
  }

  static Address key_of(Address address, unsigned level) noexcept {
    return address >> (lowest_bits + level * level_bits) << level_bits | level;
  }

  template <class Visit>
  static void for_each_key(const Range& range, const Visit& visit) {
    const Address first = key_of(range.begin, level_of(range));
    const Address last = key_of(range.end - 1, level_of(range));
    visit(first);
    if (last != first) visit(last);
  }

  /// An erased range stays here, empty, since `recent_` may still point at it.
  std::deque<Range> all_;
  /// Has room for all the ranges, so that `erase` cannot fail.
  std::vector<Range*> unused_;
  /// A cache of `search`, by a hash of the address.
  std::array<Range*, 1U << recent_bits> recent_{};
  std::map<Address, Range*> by_end_;
  boost::unordered_flat_map<Address, Cell> cells_;
  /// How many ranges each level has, and a bit for each level that has any.
  std::array<std::size_t, 1U << level_bits> counts_{};
  unsigned used_levels_ = 0;
};

}  // namespace tenure::support
