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
///
/// A command locks the table once and copies the handles that it needs. So a free that races with a
/// launch either comes first, and the launch is refused, or finds the memory already retained.
/// Ranges are hashed by address, so a look-up takes no longer with more allocations.
class PointerTable {
  /// Not defined here, since GCC 15 refuses Boost's hash tables in a module's partition.
  class State;

 public:
  /// Where an allocation has come from.
  enum class Source : std::uint8_t {
    /// Registered by the user. It has no padding, so another allocation may begin where it ends.
    registered,
    /// From `malloc`, with one byte of padding for the address past the end.
    padded,
    /// Padded too, and from a pool of Tenure's. Nobody else gets that pool's addresses, so a freed
    /// range stays in the table until Tenure allocates it again. Otherwise a copy would take a
    /// freed pointer for host memory, and one in a struct would pass as unmanaged. Addresses from
    /// the other sources can be reused without Tenure's knowledge, so they are forgotten at once.
    pool,
  };

  struct Found {
    /// The whole allocation. Null if the pointer is unknown or freed.
    const Buffer* memory = nullptr;
    /// Registered memory that ends where `memory` begins, to which the pointer may belong instead.
    const Buffer* neighbour = nullptr;
    /// The pointer is just past registered `memory`, where memory that is unknown may begin.
    bool is_end = false;
    /// The pointer is in pool memory that has been freed and not allocated again.
    bool is_freed = false;
  };

  /// Locks the table for any number of look-ups. Handles may be copied meanwhile, but not dropped.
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
  /// Releases the freed memory that the race check holds back from reuse. False if there was none.
  static bool end_quarantine();
};

/// Says why a pointer that was not found cannot be used: "0x1000, which has been freed".
[[nodiscard]] std::string explain_missing(const void* pointer, bool is_freed);

}  // namespace tenure::c
