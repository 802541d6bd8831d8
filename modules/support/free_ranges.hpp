#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace tenure::support {

/// The unused parts of some chunks of memory. Adjacent parts of one chunk are merged.
class FreeRanges {
 public:
  struct Range {
    std::uintptr_t address = 0;
    std::size_t size = 0;
    /// The first address of the range's chunk.
    std::uintptr_t chunk = 0;
  };

  void add(Range range) {
    if (const std::optional<Range> before = take_before(range.address, range.chunk)) {
      range = {before->address, before->size + range.size, range.chunk};
    }
    const auto after = by_address_.find(range.address + range.size);
    if (after != by_address_.end() && after->second.chunk == range.chunk) {
      range.size += remove(after).size;
    }
    by_address_.emplace(range.address, range);
    by_size_.emplace(range.size, range.address);
  }

  /// Takes `size` bytes from the start of the smallest range that is large enough.
  [[nodiscard]] std::optional<Range> take(std::size_t size) {
    const auto best = by_size_.lower_bound({size, 0});
    if (best == by_size_.end()) return std::nullopt;
    const Range whole = remove(by_address_.find(best->second));
    if (whole.size > size) add({whole.address + size, whole.size - size, whole.chunk});
    return Range{whole.address, size, whole.chunk};
  }

  /// Takes the whole range of `chunk` that ends at `end`, if there is one.
  [[nodiscard]] std::optional<Range> take_before(std::uintptr_t end, std::uintptr_t chunk) {
    const auto after = by_address_.lower_bound(end);
    if (after == by_address_.begin()) return std::nullopt;
    const Range& last = std::prev(after)->second;
    if (last.chunk != chunk || last.address + last.size != end) return std::nullopt;
    return remove(std::prev(after));
  }

  /// Whether all of a chunk is unused.
  [[nodiscard]] bool has_chunk(std::uintptr_t chunk, std::size_t size) const {
    const auto first = by_address_.find(chunk);
    return first != by_address_.end() && first->second.size == size;
  }

  /// Takes a chunk, if all of it is unused.
  [[nodiscard]] bool take_chunk(std::uintptr_t chunk, std::size_t size) {
    if (!has_chunk(chunk, size)) return false;
    remove(by_address_.find(chunk));
    return true;
  }

 private:
  using ByAddress = std::map<std::uintptr_t, Range>;

  Range remove(ByAddress::iterator entry) {
    const Range range = entry->second;
    by_size_.erase({range.size, range.address});
    by_address_.erase(entry);
    return range;
  }

  ByAddress by_address_;
  std::set<std::pair<std::size_t, std::uintptr_t>> by_size_;
};

}  // namespace tenure::support
