/// The memory that C and `tenure::cu` name by raw pointers.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>

#include "modules/support/range_map.hpp"
module tenure.c:pointer_table;

import tenure.device;

namespace tenure::c {

/// Holds a handle to each allocation from its `malloc` or registration until its `free`. A command
/// takes a handle from here, and from then on a pointer is like any buffer.
class PointerTable {
 public:
  /// Where an allocation has come from.
  enum class Source : std::uint8_t {
    /// Other allocations may begin where this one ends.
    registered,
    /// From `malloc`, with one byte of padding for the address past the end.
    padded,
    /// Padded too, and from a pool of Tenure's. Nobody else gets that pool's addresses, so a freed
    /// address is known to be freed until Tenure gives it out again.
    pool,
  };

  struct Found {
    /// The whole allocation. Null if the pointer is unknown or freed.
    const Buffer* memory = nullptr;
    /// Registered memory that ends where `memory` begins, to which the pointer may belong instead.
    const Buffer* neighbour = nullptr;
    /// The pointer is just past registered `memory`, where memory that is unknown may begin.
    bool is_end = false;
    bool is_freed = false;
  };

  /// Locks the table for any number of look-ups. Take handles meanwhile, but drop none.
  class Reader {
   public:
    [[nodiscard]] Found find(const void* pointer);

   private:
    PointerTable* table_ = nullptr;
    /// Taken at the first look-up.
    std::unique_lock<detail::Mutex<detail::Lock::leaf>> lock_;
  };

  /// The table is never destroyed, since a global's destructor may free.
  static PointerTable& instance();

  /// Throws `UsageError` if the memory overlaps any that has not been freed.
  void add(const Buffer& memory, Source source, const char* operation);
  /// Throws `UsageError` unless `pointer` is the start of an allocation.
  void free(const void* pointer);
  /// Lets go of the freed memory that is kept from reuse. False if there was none.
  bool end_quarantine();

 private:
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

/// Says why a pointer that was not found cannot be used: "0x1000, which has been freed".
[[nodiscard]] std::string explain_missing(const void* pointer, bool is_freed);

}  // namespace tenure::c
