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

/// Identifies a queue whose commands run in order. Zero is the host, which has no queue.
using QueueId = std::uint64_t;
/// A command's place in its queue. Positions rise from 1.
using Position = std::uint64_t;

struct ClockEntry {
  QueueId queue;
  Position position;
};

/// A vector clock: commands that are certain to come earlier, at most one for each queue. The
/// entries that were learnt last come first.
using Clock = std::vector<ClockEntry>;

/// The end of one command. The default value comes before every command.
struct Moment {
  QueueId queue = 0;
  Position position = 0;
  /// What the command follows on other queues, or null. A queue's commands share one clock until
  /// the queue next waits.
  std::shared_ptr<const Clock> clock{};
};

using Address = std::uintptr_t;

/// The bytes of a strided view, counted from its lowest byte. Each axis repeats the pattern that
/// the other axes make.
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
  /// Whether the allocation never shares bytes with another exclusive one at the same time.
  /// Accesses to two different exclusive allocations never conflict.
  bool exclusive = false;

  // These two fields are used only in reports.
  int argument = -1;
  std::shared_ptr<const std::string> command{};
};

/// Whether either access writes a byte that the other uses. Also true if a bounded search cannot
/// rule that out.
[[nodiscard]] bool conflict(const ByteAccess& a, const ByteAccess& b);

struct Entry {
  ByteAccess access;
  Moment moment;
};

/// Which queues have uses at which addresses.
using QueueIndex = support::Intervals<QueueId>;

/// One queue's latest reads, or its latest writes. Only the last access to each byte is kept. The
/// entries are listed both by address and by time. So a search costs only as much as the shorter of
/// two lists: the entries near the bytes, and the entries that have not been waited for.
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

  /// Logs an access. `moment` must be no earlier than any so far. Returns false if this only
  /// renewed an entry of the same range and allocation.
  bool add(const ByteAccess& access, const Moment& moment);
  /// Appends to `found` the entries after position `known` that conflict with `access`. The
  /// pointers are valid until the log next changes.
  void find(const ByteAccess& access, Position known, std::vector<const Entry*>& found) const;

  /// Erases the entries up to `position`. Returns the moment of the latest erased entry, if there
  /// is one.
  Moment erase_through(Position position) noexcept;
  /// Removes this range of bytes from the entries that have no gaps.
  void erase_bytes(Address begin, Address end);
  /// Erases an allocation's entries, which must all lie between `begin` and `end`.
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
