#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <boost/container/small_vector.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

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
    Address begin;
    Address end;
    Value value;
  };

  static constexpr std::size_t widest = std::size_t{1} << 60U;

  /// Null if no range has the address.
  [[nodiscard]] Range* find(Address address) noexcept {
    for (unsigned rest = used_levels_; rest != 0; rest &= rest - 1) {
      const auto cell = cells_.find(key_of(address, std::countr_zero(rest)));
      if (cell == cells_.end()) continue;
      for (Range* range : cell->second) {
        if (range->begin <= address && address < range->end) return range;
      }
    }
    return nullptr;
  }

  /// The first range that overlaps the given one, or null. This takes logarithmic time.
  [[nodiscard]] Range* first_in(Address begin, Address end) noexcept {
    const auto next = by_end_.upper_bound(begin);
    return next != by_end_.end() && next->second.begin < end ? &next->second : nullptr;
  }

  /// If this throws, nothing has changed.
  void insert(Address begin, Address end, Value value) {
    assert(begin < end && end - begin <= widest && first_in(begin, end) == nullptr);
    Range& range = by_end_.emplace(end, Range{begin, end, std::move(value)}).first->second;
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
    by_end_.erase(by_end_.find(range.end));
  }

 private:
  using Cell = boost::container::small_vector<Range*, 4>;

  static constexpr unsigned lowest_bits = 12;
  static constexpr unsigned level_bits = 4;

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

  std::map<Address, Range> by_end_;
  boost::unordered_flat_map<Address, Cell> cells_;
  /// How many ranges each level has, and a bit for each level that has any.
  std::array<std::size_t, 1U << level_bits> counts_{};
  unsigned used_levels_ = 0;
};

}  // namespace tenure::support
