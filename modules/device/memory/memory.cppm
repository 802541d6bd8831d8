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

/// A source of buffers, such as a pool, pinned memory or an `Allocator` of your own. `Device`
/// provides the built-in resources.
///
/// ```cpp
/// tenure::MemoryResource pool = device.create_pool({.max_bytes = 1 << 30});
/// tenure::Buffer in_order = stream.allocate(4096, pool);  // In the stream's order.
/// tenure::Buffer at_once = pool.allocate(4096);           // For any stream.
/// std::printf("%zu bytes in use\n", pool.statistics().used_bytes);
/// ```
///
/// New memory is uninitialised, and aligned to 256 bytes. The native handle of a pool is its
/// `CUmemoryPool`.
///
/// An allocation that finds no room releases what has finished, trims the resource and tries again.
/// It then tries each time that more work has finished, and returns as soon as there is room:
///
/// - If the device or the host is full, it waits at most for all the work enqueued so far. It also
///   empties the default pool, and frees the memory that waits for an idle device.
/// - If a pool has reached its `max_bytes`, it waits at most for the work that uses the pool's
///   dropped buffers, and for the work that any other dropped object waits for, since such an
///   object may hold a buffer.
/// - It repeats the wait up to 64 times if other threads keep dropping enough memory. Only then
///   does it throw `OutOfMemory`, whose message gives the bytes that were asked for, are free and
///   are held.
/// - A request for more than the device, the host or `max_bytes` could ever hold is refused at
///   once.
class MemoryResource : public Handle {
 public:
  MemoryResource() noexcept = default;
  /// Makes a resource from an `Allocator` of your own, as in `MemoryResource(make_owner<Mine>())`.
  template <std::derived_from<Allocator> T>
  explicit MemoryResource(Ref<T> allocator) noexcept : Handle(std::move(allocator)) {}

  /// Allocates uninitialised memory that any stream can use at once. `Stream::allocate` allocates
  /// in a stream's order instead.
  ///
  /// @throws UsageError if the handle is empty, or `bytes` exceeds a virtual-memory resource's
  /// capacity.
  /// @throws Unavailable if the resource is shareable memory, and the GPU cannot share memory.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver refuses the allocation.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;

  /// Allocates an uninitialised row-major tensor that any stream can use at once.
  ///
  /// @throws UsageError if the shape or the dtype is invalid, or the size exceeds a virtual-memory
  /// resource's capacity.
  /// @throws Unavailable if the resource is shareable memory, and the GPU cannot share memory.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver refuses the allocation.
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;

  /// Extends an allocation in place to at least `bytes`, and returns a buffer of its first `bytes`.
  /// `buffer` must begin at the start of the allocation.
  ///
  /// The address and the contents stay the same, so older views, graphs and work in flight stay
  /// valid. The resource must come from `Device::create_virtual_memory`, or be an `Allocator` that
  /// overrides `grow`.
  ///
  /// @throws UsageError if the resource cannot grow buffers, `buffer` is not the start of one of
  /// its allocations or has no bytes, or `bytes` exceeds the capacity.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver cannot map the memory.
  [[nodiscard]] Buffer grow(const Buffer& buffer, std::size_t bytes) const;

  /// Returns the place of the resource's memory.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Place place() const;

  /// Returns how much memory the resource has given out and holds. All counts are zero for an
  /// `Allocator` that keeps no statistics.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] MemoryStatistics statistics() const;

  /// Returns unused memory to the system at once, until the resource holds at most `keep` bytes or
  /// has no unused memory left.
  ///
  /// Trimming pinned memory waits for the whole GPU, and holds up other threads' launches
  /// meanwhile.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver cannot free the memory.
  void trim(std::size_t keep = 0) const;

 private:
  friend class Stream;

  [[nodiscard]] Allocator& allocator(const char* operation) const;
};

}  // namespace tenure

export namespace tenure::detail {

/// Allocates from `source`, in the order of `stream` if that is not null and `source` is
/// stream-ordered.
[[nodiscard]] Buffer allocate(Allocator& source, backend::Stream* stream, std::size_t bytes);

/// Null, or a function that is told of the memory that `allocate` is about to return.
extern std::atomic<void (*)(MemoryRange memory)> allocation_listener;

// A stream caches its dropped blocks for its next allocations: see `StreamCache`. A pool whose
// traits say `reuses` calls the four functions below, each of which visits every stream's cache.

/// Frees the cached blocks, in each stream's order.
void free_cached(Allocator& pool);
/// Frees the cached blocks at once. Call it first in the pool's destructor.
void forget_cached(Allocator& pool) noexcept;
/// Frees the blocks that no work uses and that have been cached since the last call. Returns their
/// size.
std::size_t free_expired(Allocator& pool);
/// Returns the bytes that the driver's pool counts as used, but that no buffer has: cached blocks
/// and padding.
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

  /// Schedules a call of `expire`. Call it whenever the reserve may have grown.
  void schedule_expiry() noexcept;

 private:
  friend void expire_unused_memory() noexcept;

  /// Ends an interval, and gives back what was unused throughout. If it returns false or throws, it
  /// is not called again until after `schedule_expiry`.
  virtual bool expire() = 0;

  Owner& self_;
};

}  // namespace tenure::detail
