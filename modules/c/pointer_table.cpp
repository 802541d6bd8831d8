module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <utility>

#include "modules/support/per_process.hpp"
#include "modules/support/range_map.hpp"
#include "modules/support/text.hpp"
module tenure.c;

import :pointer_table;

namespace tenure::c {
namespace {

/// The quarantine keeps this many allocations, in at most a sixteenth of a device's memory.
constexpr std::size_t most_quarantined = 1024;
constexpr std::size_t quarantine_share = 16;

std::uintptr_t address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

}  // namespace

std::string explain_missing(const void* pointer, bool is_freed) {
  if (is_freed) return text("{}, which has been freed", pointer);
  return text(
      "{}, which is neither in memory from stream.malloc nor in registered memory; if it has not "
      "been freed, register its memory, or pass it as unmanaged",
      pointer);
}

class PointerTable::State {
 public:
  /// The table is never destroyed, since a global's destructor may free a pointer.
  static State& instance() { return support::per_process<State>(); }

  void add(const Buffer& memory, Source source, const char* operation);
  void free(const void* pointer);
  bool end_quarantine();

 private:
  friend Reader;

  struct Entry {
    /// Empty once the memory has been freed.
    Buffer memory;
    Source source;
  };
  using Entries = support::RangeMap<Entry>;

  [[nodiscard]] Found find(Entries::Address address);
  /// Forgets that these addresses were freed. Returns the first live allocation among them, or
  /// null.
  const Entries::Range* reuse(Entries::Address begin, Entries::Address end);
  /// Null unless live registered memory ends at `address`.
  [[nodiscard]] const Buffer* registered_before(Entries::Address address);
  void erase_registered(Entries::Range& range);
  void quarantine(Buffer freed);

  detail::Mutex<detail::Lock::leaf> mutex_;
  Entries entries_;
  std::size_t registered_ = 0;
  /// Under the race check, the latest allocations that have been freed.
  std::deque<Buffer> quarantine_;
  std::size_t quarantined_bytes_ = 0;
  /// Zero until the first allocation from a pool.
  std::atomic<std::size_t> most_quarantined_bytes_{0};
  std::atomic<bool> is_exiting_{false};
};

void PointerTable::add(const Buffer& memory, Source source, const char* operation) {
  State::instance().add(memory, source, operation);
}

void PointerTable::free(const void* pointer) { State::instance().free(pointer); }

bool PointerTable::end_quarantine() { return State::instance().end_quarantine(); }

PointerTable::Found PointerTable::Reader::find(const void* pointer) {
  if (table_ == nullptr) {
    table_ = &State::instance();
    lock_ = std::unique_lock(table_->mutex_);
  }
  return table_->find(address_of(pointer));
}

const Buffer* PointerTable::State::registered_before(Entries::Address address) {
  const Entries::Range* range = registered_ != 0 ? entries_.find(address - 1) : nullptr;
  const bool ends_there = range != nullptr && range->end == address &&
                          range->value.source == Source::registered && range->value.memory;
  return ends_there ? &range->value.memory : nullptr;
}

PointerTable::Found PointerTable::State::find(Entries::Address address) {
  const Entries::Range* range = entries_.find(address);
  if (range == nullptr) {
    const Buffer* ended = registered_before(address);
    return {.memory = ended, .is_end = ended != nullptr};
  }
  if (!range->value.memory) return {.is_freed = range->value.source == Source::pool};
  return {.memory = &range->value.memory,
          .neighbour = range->begin == address ? registered_before(address) : nullptr};
}

const PointerTable::State::Entries::Range* PointerTable::State::reuse(Entries::Address begin,
                                                                      Entries::Address end) {
  while (Entries::Range* range = entries_.first_in(begin, end)) {
    if (range->value.memory) return range;
    const Entries::Range freed = *range;
    entries_.erase(*range);
    if (freed.begin < begin) entries_.insert(freed.begin, begin, freed.value);
    if (end < freed.end) entries_.insert(end, freed.end, freed.value);
  }
  return nullptr;
}

void PointerTable::State::add(const Buffer& memory, Source source, const char* operation) {
  if (memory.size() >= Entries::widest)
    throw UsageError(
        text("{}: no machine has {} bytes; is the size negative?", operation, memory.size()));
  if (source == Source::pool && most_quarantined_bytes_ == 0) {
    // When a buffer gets these addresses, they stop counting as freed.
    detail::allocation_listener = [](MemoryRange given) {
      State& table = instance();
      const std::scoped_lock lock(table.mutex_);
      (void)table.reuse(address_of(given.address), address_of(given.address) + given.bytes + 1);
    };
    most_quarantined_bytes_ =
        Device::of(memory.place()).properties().memory_bytes / quarantine_share;
  }
  const std::uintptr_t begin = address_of(memory.data());
  const std::uintptr_t end = begin + memory.size() + (source == Source::registered ? 0 : 1);
  const std::scoped_lock lock(mutex_);
  if (const Entries::Range* live = reuse(begin, end)) {
    throw UsageError(
        text("{}: the {} bytes at {:#x} overlap the {} bytes at {:#x}, which Tenure knows already; "
             "free those through Tenure first",
             operation, memory.size(), begin, live->value.memory.size(), live->begin));
  }
  entries_.insert(begin, end, {memory, source});
  if (source == Source::registered) ++registered_;
}

void PointerTable::State::free(const void* pointer) {
  Buffer freed;
  std::unique_lock lock(mutex_);
  Entries::Range* range = entries_.find(address_of(pointer));
  if (range == nullptr) {
    throw UsageError(
        text("free {}: it has been freed already, or is neither from stream.malloc nor registered",
             pointer));
  }
  if (!range->value.memory) throw UsageError(text("free {}: it has been freed already", pointer));
  if (range->begin != address_of(pointer)) {
    throw UsageError(text("free {}: it is {} bytes into the allocation at {:#x}; free the start",
                          pointer, address_of(pointer) - range->begin, range->begin));
  }
  freed = std::exchange(range->value.memory, {});
  const Source source = range->value.source;
  if (source == Source::registered) erase_registered(*range);
  if (source == Source::padded) entries_.erase(*range);
  const bool is_kept = source == Source::pool && detail::checking && !is_exiting_;
  const bool has_leftovers = !detail::checking && !quarantine_.empty();
  lock.unlock();
  if (is_kept) quarantine(std::move(freed));
  if (has_leftovers) end_quarantine();
}

/// If other registered memory ends where `range` begins, a one-byte marker stays in the table. A
/// stale pointer to `range` would otherwise pass for the address one past that memory's end.
void PointerTable::State::erase_registered(Entries::Range& range) {
  const auto [begin, end] = std::pair(range.begin, range.end);
  entries_.erase(range);
  --registered_;
  Entries::Range* next = entries_.find(end);
  if (next != nullptr && next->value.source == Source::registered && !next->value.memory)
    entries_.erase(*next);
  if (registered_before(begin) != nullptr)
    entries_.insert(begin, begin + 1, {{}, Source::registered});
}

/// Delays the reuse of the addresses, so that a stale pointer is refused for longer.
void PointerTable::State::quarantine(Buffer freed) {
  // Empties the quarantine at exit, so that the leak report does not list freed memory.
  static const struct AtExit {
    ~AtExit() {
      instance().is_exiting_ = true;
      instance().end_quarantine();
    }
  } at_exit;
  const std::size_t most_bytes = most_quarantined_bytes_;
  if (freed.size() > most_bytes) return;
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  quarantined_bytes_ += quarantine_.emplace_back(std::move(freed)).size();
  for (; quarantine_.size() > most_quarantined || quarantined_bytes_ > most_bytes;
       quarantine_.pop_front()) {
    quarantined_bytes_ -= quarantine_.front().size();
  }
}

bool PointerTable::State::end_quarantine() {
  std::deque<Buffer> released;
  const std::scoped_lock lock(mutex_);
  released.swap(quarantine_);
  quarantined_bytes_ = 0;
  return !released.empty();
}

}  // namespace tenure::c
