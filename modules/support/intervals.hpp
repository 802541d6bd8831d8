#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <utility>

namespace tenure::support {

/// Address ranges that may overlap, each with a value. Ranges are grouped by the power of two of
/// their size, so one wide range does not make every search pass over all the narrow ones.
template <class Value>
class Intervals {
 public:
  using Address = std::uintptr_t;

  [[nodiscard]] bool empty() const noexcept { return by_size_.empty(); }

  void insert(Address begin, Address end, Value value) {
    by_size_[size_class(end - begin)].emplace(std::pair(begin, value), end);
  }

  /// Removes one range with these bounds and this value, if there is one.
  void erase(Address begin, Address end, Value value) noexcept {
    const auto ranges = by_size_.find(size_class(end - begin));
    if (ranges == by_size_.end()) return;
    const auto [first, last] = ranges->second.equal_range({begin, value});
    const auto found =
        std::find_if(first, last, [end](const auto& range) { return range.second == end; });
    if (found != last) ranges->second.erase(found);
    if (ranges->second.empty()) by_size_.erase(ranges);
  }

  /// Calls `visit(value)` for each range that overlaps the given one. Stops, and returns false, as
  /// soon as `visit` returns false.
  template <class Visit>
  bool for_each(Address begin, Address end, const Visit& visit) const {
    for (const auto& [widest, ranges] : by_size_) {
      auto range = ranges.lower_bound({begin - std::min(begin, widest), Value{}});
      for (; range != ranges.end() && range->first.first < end; ++range) {
        if (range->second > begin && !visit(range->first.second)) return false;
      }
    }
    return true;
  }

 private:
  /// The largest size with the same bit width as `size`.
  static Address size_class(Address size) noexcept { return 2 * std::bit_floor(size) - 1; }

  /// For each size class, the end of each range by its beginning and value.
  std::map<Address, std::multimap<std::pair<Address, Value>, Address>> by_size_;
};

}  // namespace tenure::support
