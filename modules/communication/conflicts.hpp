/// Finds two calls of a group that touch the same bytes, where at least one writes them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace tenure::detail {

class GroupAccesses {
 public:
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t call;
  };

  struct Conflict {
    std::size_t writer;
    std::size_t other;
    bool other_writes;
  };

  void read(Range range) { reads_.push_back(range); }
  /// One call's writes must not overlap each other.
  void write(Range range) {
    if (range.begin != range.end) writes_.push_back(range);
  }

  [[nodiscard]] std::optional<Conflict> find_conflict() {
    std::ranges::sort(writes_, {}, &Range::begin);
    const auto overlap = std::ranges::adjacent_find(
        writes_, [](const Range& first, const Range& next) { return next.begin < first.end; });
    if (overlap != writes_.end()) return Conflict{overlap[0].call, overlap[1].call, true};
    // The writes are disjoint, so their ends are sorted too.
    for (const Range& read : reads_) {
      for (auto write = std::ranges::upper_bound(writes_, read.begin, {}, &Range::end);
           write != writes_.end() && write->begin < read.end; ++write) {
        if (write->call != read.call) return Conflict{write->call, read.call, false};
      }
    }
    return {};
  }

 private:
  std::vector<Range> reads_;
  std::vector<Range> writes_;
};

}  // namespace tenure::detail
