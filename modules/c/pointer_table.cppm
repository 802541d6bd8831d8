/// The memory that C and `tenure::cu` name by raw pointers.
module;
#include <cstdint>
#include <mutex>
#include <string>
module tenure.c:pointer_table;

import tenure.device;

namespace tenure::c {

/// Holds a handle to each allocation from its `malloc` or registration until its `free`. A command
/// takes a handle from here, and from then on a pointer is like any buffer.
class PointerTable {
  /// Not defined here, since GCC 15 refuses Boost's hash tables in a module's partition.
  class State;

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
    State* table_ = nullptr;
    /// Taken at the first look-up.
    std::unique_lock<detail::Mutex<detail::Lock::leaf>> lock_;
  };

  /// Throws `UsageError` if the memory overlaps any that has not been freed.
  static void add(const Buffer& memory, Source source, const char* operation);
  /// Throws `UsageError` unless `pointer` is the start of an allocation.
  static void free(const void* pointer);
  /// Lets go of the freed memory that is kept from reuse. False if there was none.
  static bool end_quarantine();
};

/// Says why a pointer that was not found cannot be used: "0x1000, which has been freed".
[[nodiscard]] std::string explain_missing(const void* pointer, bool is_freed);

}  // namespace tenure::c
