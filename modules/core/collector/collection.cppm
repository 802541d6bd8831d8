module;
#include <cstddef>
#include <limits>
export module tenure.core:collection;

import :handle;
import :owner;
import :stamps;

export namespace tenure {

/// Waits for the work enqueued so far on all of Tenure's streams, then releases the dropped
/// resources that were waiting for that work.
///
/// Pending batches are submitted first, and dropped communicators are destroyed too. Inside a
/// release or a `DeferralScope` the call waits but releases nothing. If another thread has begun a
/// release, the call waits for it only until the release is 250 ms old.
///
/// @throws DeviceError if work on any stream was found to have failed since the last call.
/// @throws UsageError if called in a host call or inside an enqueue.
void synchronize();

/// Waits for the work enqueued so far that uses the owner of `handle`. Returns at once if the
/// handle is empty.
///
/// The wait covers work that uses:
///
/// - the owner itself, which includes any view of the same allocation;
/// - anything that holds the owner, such as a `Group`, a replayed graph, a tensor map,
///   `writes(tensor)` or a handle that called `keep_alive` on it;
/// - an import of memory that the owner has exported by DLPack.
///
/// Tenure does not see another library's own work on an exported tensor until that library calls
/// the deleter. For a pool or a device, which do not list what depends on them, the wait covers all
/// queued work.
///
/// @throws DeviceError if the work failed.
/// @throws UsageError if it would have to wait in a host call, inside an enqueue or in a forked
/// child.
void wait_until_unused(const Handle& handle);

/// Waits for the work that makes `handle` usable, such as its allocation or the producer of an
/// imported tensor. Returns at once if the handle is empty.
///
/// The wait also covers the producers of what the owner holds, such as a group's members. It does
/// not cover later work that writes to the memory: for that, use `wait_until_unused`.
///
/// @throws DeviceError if the work failed.
/// @throws UsageError if it would have to wait in a host call, inside an enqueue or in a forked
/// child.
void wait_until_ready(const Handle& handle);

/// Releases the dropped resources whose work has finished, without waiting for unfinished work.
///
/// Tenure does this by itself within milliseconds, so call it only when the moment matters, as
/// before a `snapshot`. It does nothing in a host call, an enqueue or a release.
///
/// Throws nothing.
void collect();

/// Returns the bytes of memory that have no handle left but are not released yet, on all devices.
///
/// Overlapping memory counts once. A dropped resource counts as follows:
///
/// - A buffer counts as its size with its padding.
/// - Shareable memory, virtual memory, the result of `import_memory` and the memory of a capture
///   with `reuse_memory` count as whole pages, usually of 2 MiB.
/// - A pool counts as all the memory that it has reserved.
/// - Any other owner, such as a DLPack import, counts as its `Owner::memory_range`.
///
/// Throws nothing.
[[nodiscard]] std::size_t pending_bytes();

/// The size that means "no limit", as in `set_pending_budget(unlimited)`.
inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// Limits how much dropped memory may wait for each device's work, and returns the previous limit.
/// The default is 2 GiB, and `unlimited` turns the budget off.
///
/// A host that runs far ahead of the GPU could otherwise keep any amount of dropped memory waiting.
/// While a device is over the budget, an enqueue there that brings new memory first waits until
/// some memory has been released. New memory is an allocation, an import, or other memory that no
/// work has used before. `pending_bytes` says how memory is counted.
///
/// ```cpp
/// tenure::set_pending_budget(std::size_t{8} << 30);
/// ```
///
/// - Turn the budget off if queued work waits for something that the enqueuing thread does later.
///   Otherwise the two can deadlock.
/// - Work that brings no new memory, work on other devices and captured work never wait.
/// - A single allocation may exceed the budget.
/// - Memory that is freed only when the device is idle counts too, and allocating such memory waits
///   as an enqueue does. If such memory alone fills the budget, it is freed once the work queued so
///   far has ended, even though that stalls the device.
/// - A process can have only some hundreds of pools and file descriptors. So `create_pool` and
///   `import_memory` also wait while dropped objects, such as a pool's buffers, hold 64 pools and
///   imports. `unlimited` turns that wait off too.
std::size_t set_pending_budget(std::size_t bytes) noexcept;

/// Stops Tenure's background threads permanently, after the releases that they are running.
///
/// Tenure calls this at exit. Call it earlier if releases need a runtime that shuts down earlier,
/// such as an interpreter. Afterwards, enqueues and waits still release what has finished, and a
/// release with `KindOptions::may_wait` runs in the drop itself.
void stop_background_collection() noexcept;

namespace detail {

/// Like `synchronize`, but leaves failed work for the next `synchronize` to report. An allocator
/// that has run out of memory calls this, since it must not throw for another device's failure.
void reclaim();

/// Returns the latest tick of each busy timeline in a `TimelineOptions::domain`. Null stands for
/// every domain.
[[nodiscard]] Points unfinished_work(const void* domain = nullptr);
/// The work that dropped owners wait for.
[[nodiscard]] Points awaited_work();
/// Blocks this thread until all of `points` have passed.
void await(const Points& points);

/// Whether more than the pending budget waits for any device. It takes no lock.
[[nodiscard]] bool over_budget() noexcept;

// `hurry_memory`, `wait_for_budget` and `wait_for_scarce` do nothing inside a release, a callback
// or an enqueue.

/// Makes memory that waits for an idle domain wait only for the work queued so far.
void hurry_memory();
/// Collects until work on `domain` that uses `uses` fits the pending budget.
void wait_for_budget(const void* domain, OwnerList uses);
/// Waits while 64 pools and descriptors (see `Holdings::scarce`) are pending, unless the pending
/// budget is turned off. Call it before creating another.
void wait_for_scarce();

/// Makes a background thread call `function` once, after a delay. Returns false if there is no such
/// thread. The function must not throw, and must not be a plugin's code.
bool call_later(int seconds, void (*function)());
/// Whether `stop_background_collection` has been called.
[[nodiscard]] bool background_has_stopped() noexcept;
}  // namespace detail

}  // namespace tenure
