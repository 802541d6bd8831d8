/// One queue's reads or writes, by address and by time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "modules/support/intervals.hpp"

namespace tenure::order {

/// A queue whose commands run in order. Zero stands for the host, which has none.
using QueueId = std::uint64_t;
/// A command's place in its queue. Positions rise from 1.
using Position = std::uint64_t;

struct ClockEntry {
  QueueId queue;
  Position position;
};

/// Commands that are certain to come earlier, at most one for each queue. The latest news is first.
using Clock = std::vector<ClockEntry>;

/// The end of one command. By default, a time before all of them.
struct Moment {
  QueueId queue = 0;
  Position position = 0;
  /// What the command follows on other queues, or null. A queue's commands share one clock until
  /// the queue next waits.
  std::shared_ptr<const Clock> clock{};
};

using Address = std::uintptr_t;

/// The bytes of a strided view, from its lowest: each axis repeats all that the others make.
struct Lattice {
  struct Axis {
    std::int64_t extent;
    /// In bytes, and not negative.
    std::int64_t step;

    bool operator==(const Axis&) const = default;
  };

  std::int64_t element_bytes = 1;
  std::vector<Axis> axes;

  bool operator==(const Lattice&) const = default;
};

/// One command's use of one range of memory.
struct ByteAccess {
  Address begin = 0;
  Address end = 0;
  /// The owner of the memory. The access is forgotten when that owner is released.
  void* allocation = nullptr;
  /// Null if the command uses every byte.
  std::shared_ptr<const Lattice> lattice{};
  bool writes = false;
  /// No other exclusive allocation has these bytes at the same time, so two never conflict.
  bool exclusive = false;

  // Only carried along, for reports.
  int argument = -1;
  std::shared_ptr<const std::string> command{};
};

/// Whether one writes a byte that the other uses. True also if a bounded search cannot rule it out.
[[nodiscard]] bool conflict(const ByteAccess& a, const ByteAccess& b);

struct Entry {
  ByteAccess access;
  Moment moment;
};

/// Which queues have uses at which addresses.
using QueueIndex = support::Intervals<QueueId>;

/// One queue's latest reads, or its latest writes: of each byte only the last. They are listed both
/// by address and by time, so a search costs only as much as the shorter of its two lists.
class Log {
 public:
  /// The log keeps `index` up to date with its entries.
  Log(QueueId queue, QueueIndex& index) noexcept : queue_(queue), index_(index) {}

  [[nodiscard]] bool empty() const noexcept { return by_time_.empty(); }
  [[nodiscard]] std::size_t size() const noexcept { return by_time_.size(); }
  /// The position of the latest entry, or zero.
  [[nodiscard]] Position last() const noexcept {
    return empty() ? 0 : by_time_.back().moment.position;
  }

  /// `moment` is no earlier than any so far. False if only an equal entry was renewed.
  bool add(const ByteAccess& access, const Moment& moment);
  /// Appends the uses after `known` that conflict with `access`. They last until the next change.
  void find(const ByteAccess& access, Position known, std::vector<const Entry*>& found) const;

  /// Gives the moment of the latest use that it erases, if any.
  Moment erase_through(Position position) noexcept;
  /// Takes these bytes from the uses that have no gaps.
  void erase_bytes(Address begin, Address end);
  /// All the allocation's uses lie between `begin` and `end`.
  void erase_allocation(const void* allocation, Address begin, Address end) noexcept;

 private:
  using Entries = std::list<Entry>;

  /// Lists `use` before `next` in time. If that fails, nothing has changed.
  void insert(Entries::iterator next, const Entry& use);
  bool add_sparse(const ByteAccess& access, const Moment& moment);
  void erase(Entries::iterator use) noexcept;
  /// The first entry that may reach `address`.
  [[nodiscard]] auto first_dense(Address address) const noexcept;
  [[nodiscard]] auto first_sparse(Address address) const noexcept;

  QueueId queue_;
  QueueIndex& index_;
  Entries by_time_;
  /// The entries with no gaps, by their first address. They never overlap.
  std::map<Address, Entries::iterator> dense_;
  /// The entries with gaps, which may overlap.
  std::multimap<Address, Entries::iterator> sparse_;
  std::size_t widest_sparse_ = 0;
};

}  // namespace tenure::order
