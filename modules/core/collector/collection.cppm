module;
#include <cstddef>
#include <limits>
export module tenure.core:collection;

import :handle;
import :owner;
import :stamps;

export namespace tenure {

/// Waits for the work enqueued so far on every timeline, then releases all that waited for it,
/// dropped communicators included.
/// Then throws `DeviceError` if some timeline's work has been found to fail since the last call.
/// This and the other waits throw `UsageError` in a host call, and inside an enqueue. Inside a
/// release or a `DeferralScope` they wait, but release nothing.
void synchronize();

/// Like `synchronize`, but work that has failed is left for the next `synchronize` to report: for
/// an allocator that has run out, and must not throw for another device's failure.
void reclaim();

// The next two throw `DeviceError` if the work failed. They return at once for an empty handle.

/// Waits for the work enqueued so far that uses `handle`: directly, through a group, a graph or
/// anything else that holds it, or through an import of memory that it has exported.
void wait_until_unused(const Handle& handle);

/// Waits for the work that produces `handle`, or anything it depended on from the start.
void wait_until_ready(const Handle& handle);

/// Releases whatever has finished, without waiting for work. Tenure does this by itself, soon.
void collect();

/// Bytes that have no handle left and wait only for work, with their padding and whole pages.
/// Overlapping memory counts once.
[[nodiscard]] std::size_t pending_bytes();

inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// While more than `bytes` are pending on a device, work there that brings memory which no work has
/// used before first waits for some to be released. A single item may exceed it. The default is
/// 2 GiB; `unlimited` turns it off. Returns the previous budget.
std::size_t set_pending_budget(std::size_t bytes) noexcept;

/// Ends the background threads for good, after the releases that they are in. Later calls still
/// collect, and a release that may wait then runs in its drop. It is done at exit; call it earlier
/// if releases need a runtime that ends earlier.
void stop_background_collection() noexcept;

namespace detail {

/// The latest tick of each timeline of a `TimelineOptions::domain` that is not idle. Null stands
/// for every domain.
[[nodiscard]] Points unfinished_work(const void* domain = nullptr);
/// The work that dropped owners wait for.
[[nodiscard]] Points awaited_work();
/// Blocks this thread until all of `points` have passed.
void await(const Points& points);

/// Whether more than the pending budget waits for any device. It takes no lock.
[[nodiscard]] bool over_budget() noexcept;

// The next three do nothing inside a release, a callback or an enqueue.

/// Makes memory that waits for an idle domain wait only for the work queued so far.
void hurry_memory();
/// Collects until work on `domain` that uses `uses` fits the pending budget.
void wait_for_budget(const void* domain, OwnerList uses);
/// Before making a `Holdings::scarce` thing: waits while 64 of them are pending, unless the pending
/// budget is turned off.
void wait_for_scarce();

/// Has a background thread call `function` once, after a delay. False if there is no such thread.
/// The function must not throw, and must not be a plugin's.
bool call_later(int seconds, void (*function)());
/// Whether `stop_background_collection` has been called.
[[nodiscard]] bool background_has_stopped() noexcept;
}  // namespace detail

}  // namespace tenure
