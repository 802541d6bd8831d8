/// Memory that crosses between Tenure and other libraries. One piece of such memory can have
/// several owners that share no edge, so they are matched by address.
module;
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/support/intervals.hpp"
#include "modules/support/per_process.hpp"
module tenure.tensor;

namespace tenure::detail {
namespace {

using Address = std::uintptr_t;

std::pair<Address, Address> bounds_of(MemoryRange memory) noexcept {
  const auto begin = reinterpret_cast<Address>(memory.address);
  return {begin, begin + memory.bytes};
}

/// An owner leaves the table before its destructor begins.
struct Table {
  struct Entry {
    /// All that the owner has lent. The range only grows.
    Address lent_begin = UINTPTR_MAX;
    Address lent_end = 0;
    /// The end of each adopted range, by its beginning. The ranges do not touch.
    std::map<Address, Address> adopted;
  };

  Entry& entry_of(Owner& owner);

  void link_to_lenders(Owner& owner, MemoryRange memory) const noexcept {
    const auto [begin, end] = bounds_of(memory);
    lenders.for_each(begin, end, [&owner](Owner* lender) {
      if (lender != &owner) add_route(owner, *lender);
      return true;
    });
  }

  Mutex<Lock::foreign_memory> mutex;
  std::unordered_map<Owner*, Entry> entries;
  support::Intervals<Owner*> lenders;
  /// Lets new owners skip the lock.
  std::atomic<bool> any_lent{false};
};

Table& table() { return support::per_process<Table>(); }

class TableObserver final : public Observer {
  void created(Owner& owner) noexcept override {
    if (!table().any_lent) return;
    const MemoryRange memory = owner.memory_range();
    if (memory.address == nullptr || memory.bytes == 0) return;
    const std::scoped_lock lock(table().mutex);
    table().link_to_lenders(owner, memory);
  }

  void released(Owner& owner) noexcept override {
    const std::scoped_lock lock(table().mutex);
    const auto node = table().entries.extract(&owner);
    if (!node || node.mapped().lent_end == 0) return;
    table().lenders.erase(node.mapped().lent_begin, node.mapped().lent_end, &owner);
    table().any_lent = !table().lenders.empty();
  }
};

Table::Entry& Table::entry_of(Owner& owner) {
  static TableObserver observer;
  const auto [entry, added] = entries.try_emplace(&owner);
  if (added) {
    observer.install();
    observe(owner);
  }
  return entry->second;
}

}  // namespace

void note_lent_memory(Owner& owner, MemoryRange memory) {
  if (memory.bytes == 0) return;
  auto [begin, end] = bounds_of(memory);
  // All of the owner's memory at once, so that an export of another part has nothing to do.
  if (const MemoryRange whole = owner.memory_range(); whole.address != nullptr) {
    begin = std::min(begin, bounds_of(whole).first);
    end = std::max(end, bounds_of(whole).second);
  }
  const std::scoped_lock lock(table().mutex);
  Table::Entry& entry = table().entry_of(owner);
  if (entry.lent_begin <= begin && end <= entry.lent_end) return;
  begin = std::min(begin, entry.lent_begin);
  end = std::max(end, entry.lent_end);
  table().lenders.insert(begin, end, &owner);
  if (entry.lent_end != 0) table().lenders.erase(entry.lent_begin, entry.lent_end, &owner);
  table().any_lent = true;
  entry.lent_begin = begin;
  entry.lent_end = end;
}

std::pair<Address, Address> lent_range(Owner& owner) noexcept {
  const std::scoped_lock lock(table().mutex);
  const auto entry = table().entries.find(&owner);
  if (entry == table().entries.end()) return {};
  return {entry->second.lent_begin, entry->second.lent_end};
}

void note_adopted(Owner& owner, MemoryRange memory) {
  if (memory.bytes == 0) return;
  const auto [begin, end] = bounds_of(memory);
  const std::scoped_lock lock(table().mutex);
  std::map<Address, Address>& ranges = table().entry_of(owner).adopted;
  auto range = ranges.upper_bound(begin);
  range = range != ranges.begin() && std::prev(range)->second >= begin
              ? std::prev(range)
              : ranges.emplace_hint(range, begin, end);
  range->second = std::max(range->second, end);
  for (auto next = std::next(range); next != ranges.end() && next->first <= range->second;) {
    range->second = std::max(range->second, next->second);
    next = ranges.erase(next);
  }
  table().link_to_lenders(owner, memory);
}

std::vector<MemoryRange> adopted_memory(Owner& owner) {
  std::vector<MemoryRange> ranges;
  const std::scoped_lock lock(table().mutex);
  const auto entry = table().entries.find(&owner);
  if (entry == table().entries.end()) return ranges;
  for (const auto [begin, end] : entry->second.adopted) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    ranges.push_back({reinterpret_cast<const void*>(begin), end - begin});
  }
  return ranges;
}

}  // namespace tenure::detail
