/// Sources of buffers, and the memory that they keep in reserve.
module;
#include <atomic>
#include <concepts>
#include <cstddef>
#include <utility>
export module tenure.device:memory;

import tenure.tensor;
import :backend.device;
import :backend.stream;
import :buffer;
import :options;

export namespace tenure {

/// A source of buffers. See also `Stream::allocate`.
class MemoryResource : public Handle {
 public:
  MemoryResource() noexcept = default;
  template <std::derived_from<Allocator> T>
  explicit MemoryResource(Ref<T> allocator) noexcept : Handle(std::move(allocator)) {}

  /// Uninitialised memory that any stream can use at once. If there is not enough, it waits for
  /// what has been dropped, tries again, and only then throws `OutOfMemory`. For more than the
  /// resource could ever hold, it throws at once.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;

  /// The first `bytes` of the allocation that `buffer` begins, which is extended in place if it is
  /// shorter. Addresses, contents, views and work in flight are unaffected. Throws `UsageError`
  /// unless the buffer is from this resource, and that is one of virtual memory or the like.
  [[nodiscard]] Buffer grow(const Buffer& buffer, std::size_t bytes) const;

  [[nodiscard]] Place place() const;
  /// Zeros if the resource keeps none.
  [[nodiscard]] MemoryStatistics statistics() const;
  /// Returns unused memory to the system, keeping up to `keep` bytes in all. For pinned memory that
  /// waits for the device, and holds up other threads' launches meanwhile.
  void trim(std::size_t keep = 0) const;

 private:
  friend class Stream;

  [[nodiscard]] Allocator& allocator(const char* operation) const;
};

}  // namespace tenure

export namespace tenure::detail {

/// Allocates in the order of `stream`, if that is not null and the allocator can.
[[nodiscard]] Buffer allocate(Allocator& source, backend::Stream* stream, std::size_t bytes);

/// Null, or a function that is told of the memory that `allocate` is about to return.
extern std::atomic<void (*)(MemoryRange memory)> allocation_listener;

// A stream caches what it drops for its next allocations. The stream's own order makes that safe,
// as it does a free in stream order, and the driver need not hear of it. A pool whose traits say
// `reuses` calls these four, which concern all streams.

/// Frees the cached blocks, in each stream's order.
void free_cached(Allocator& pool);
/// Frees the cached blocks at once. Call it first in the pool's destructor.
void forget_cached(Allocator& pool) noexcept;
/// Frees the blocks that no work uses and that have been cached since the last call. Returns their
/// size.
std::size_t free_expired(Allocator& pool);
/// The bytes that the pool has given out, and that no buffer has.
[[nodiscard]] std::size_t idle_bytes(const Allocator& pool);

/// Gives back reserved memory that the program has stopped using. Time is cut into intervals of 5
/// seconds, and memory that was unused for a whole interval goes. A background thread calls this
/// function at the end of each interval.
void expire_unused_memory() noexcept;

/// A second base class for an `Allocator` that keeps memory in reserve.
class Expiring {
 public:
  Expiring(const Expiring&) = delete;
  Expiring& operator=(const Expiring&) = delete;

 protected:
  /// `self` is the allocator, which must call `allow_weak_access`.
  explicit Expiring(Owner& self) noexcept;
  virtual ~Expiring();

  /// Call it when the reserve may have grown.
  void schedule_expiry() noexcept;

 private:
  friend void expire_unused_memory() noexcept;

  /// Ends an interval, and gives back what was unused throughout. If it returns false or throws, it
  /// is not called again until after `schedule_expiry`.
  virtual bool expire() = 0;

  Owner& self_;
};

}  // namespace tenure::detail
