/// Memory that crosses between Tenure and other libraries. One piece of such memory can have
/// several owners that share no edge, so they are matched by address.
module;
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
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

/// What one owner has lent and adopted. It is the owner's `record_of`, and changes only under the
/// table's mutex.
struct Entry {
  /// All that the owner has lent. The range only grows.
  std::atomic<Address> lent_begin = UINTPTR_MAX;
  std::atomic<Address> lent_end = 0;
  /// The end of each adopted range, by its beginning. The ranges do not touch.
  std::map<Address, Address> adopted;
  /// A forked child has a table of its own, which lacks the parent's entries.
  std::uint8_t generation = process_generation();
};

Entry* find_entry(Owner& owner) noexcept {
  auto* entry = static_cast<Entry*>(record_of(owner).load());
  return entry != nullptr && entry->generation == process_generation() ? entry : nullptr;
}

/// An owner leaves the table before its destructor begins.
struct Table {
  [[gnu::noinline]] void link_to_lenders(Owner& owner, MemoryRange memory) const noexcept {
    const auto [begin, end] = bounds_of(memory);
    lenders.for_each(begin, end, [&owner](Owner* lender) {
      if (lender != &owner) add_route(owner, *lender);
      return true;
    });
  }

  Mutex<Lock::foreign_memory> mutex;
  support::Intervals<Owner*> lenders;
  /// Lets new owners skip the lock.
  std::atomic<bool> any_lent{false};
};

Table& table() { return support::per_process<Table>(); }

class TableObserver final : public Observer {
  void created(Owner& owner) noexcept override {
    const MemoryRange memory = owner.memory_range();
    if (memory.address == nullptr || memory.bytes == 0 || !table().any_lent) return;
    const std::scoped_lock lock(table().mutex);
    table().link_to_lenders(owner, memory);
  }

  void released(Owner& owner) noexcept override {
    if (find_entry(owner) == nullptr) return;
    const std::scoped_lock lock(table().mutex);
    const std::unique_ptr<Entry> entry(static_cast<Entry*>(record_of(owner).exchange(nullptr)));
    if (entry->lent_end != 0) table().lenders.erase(entry->lent_begin, entry->lent_end, &owner);
    table().any_lent = !table().lenders.empty();
  }
};

/// Needs the table's mutex.
Entry& entry_of(Owner& owner) {
  static TableObserver observer;
  if (find_entry(owner) == nullptr) {
    record_of(owner) = new Entry;
    observer.install();
    observe(owner);
  }
  return *find_entry(owner);
}

[[gnu::noinline]] void widen_lent_range(Owner& owner, Address begin, Address end) {
  // Lend all of the owner's memory at once, so that a later export of another part has nothing to
  // do.
  if (const MemoryRange whole = owner.memory_range(); whole.address != nullptr) {
    begin = std::min(begin, bounds_of(whole).first);
    end = std::max(end, bounds_of(whole).second);
  }
  const std::scoped_lock lock(table().mutex);
  Entry& entry = entry_of(owner);
  begin = std::min(begin, entry.lent_begin.load());
  end = std::max(end, entry.lent_end.load());
  table().lenders.insert(begin, end, &owner);
  if (entry.lent_end != 0) table().lenders.erase(entry.lent_begin, entry.lent_end, &owner);
  table().any_lent = true;
  entry.lent_begin = begin;
  entry.lent_end = end;
}

}  // namespace

void note_lent_memory(Owner& owner, MemoryRange memory) {
  const auto [begin, end] = bounds_of(memory);
  const Entry* known = find_entry(owner);
  const bool is_lent = known != nullptr && known->lent_begin <= begin && end <= known->lent_end;
  if (begin != end && !is_lent) widen_lent_range(owner, begin, end);
}

std::pair<Address, Address> lent_range(Owner& owner) noexcept {
  const std::scoped_lock lock(table().mutex);
  const Entry* entry = find_entry(owner);
  if (entry == nullptr) return {};
  return {entry->lent_begin, entry->lent_end};
}

void note_adopted(Owner& owner, MemoryRange memory) {
  if (memory.bytes == 0) return;
  const auto [begin, end] = bounds_of(memory);
  const std::scoped_lock lock(table().mutex);
  std::map<Address, Address>& ranges = entry_of(owner).adopted;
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
  const Entry* entry = find_entry(owner);
  if (entry == nullptr) return ranges;
  for (const auto [begin, end] : entry->adopted) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    ranges.push_back({reinterpret_cast<const void*>(begin), end - begin});
  }
  return ranges;
}

}  // namespace tenure::detail
