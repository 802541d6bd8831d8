module;
#include <cstddef>
#include <limits>
export module tenure.core:collection;

import :handle;

export namespace tenure {

/// Waits for the work enqueued so far on every timeline, then releases all that waited for it.
/// A failure of that work is reported by the stream's own `synchronize`.
void synchronize();

/// Waits for the work enqueued so far that named `handle` itself, rather than a group or graph.
void wait_until_unused(const Handle& handle);

/// Waits for the work that produces `handle`, or anything it depended on from the start.
void wait_until_ready(const Handle& handle);

/// Releases whatever has finished, without waiting for work. Tenure does this by itself, soon.
void collect();

/// Bytes that have no handle left and wait only for work. Overlapping memory counts once.
[[nodiscard]] std::size_t pending_bytes();

inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// While more than `bytes` are pending, an enqueue first waits for some to be released. A single
/// item may exceed it. The default is 2 GiB; `unlimited` turns it off. Returns the previous budget.
std::size_t set_pending_budget(std::size_t bytes) noexcept;

/// Ends the background thread for good, after the release that it is in. Later calls still collect.
/// It is done at exit; call it earlier if releases need a runtime that ends earlier.
void stop_background_collection() noexcept;

/// Marks this thread as inside a driver's callback, where no driver may be called. A drop is handed
/// to the collector, and an enqueue or a wait is refused.
class CallbackScope {
 public:
  CallbackScope() noexcept;
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope();
};

/// Throws `UsageError`, naming `operation`, inside a `CallbackScope`.
void require_outside_callback(const char* operation);

/// Turns a handle into the `void*` of a C callback, which must be `drop_in_callback`.
[[nodiscard]] void* into_callback_data(Handle handle);
/// Its code is the core's, so a plugin can give it to a driver and still be unloaded.
void drop_in_callback(void* data) noexcept;

/// Holds back this thread's releases until the scope ends. Open one before taking a lock under
/// which a handle may be dropped.
class DeferralScope {
 public:
  DeferralScope() noexcept;
  DeferralScope(const DeferralScope&) = delete;
  DeferralScope& operator=(const DeferralScope&) = delete;
  ~DeferralScope();
};

}  // namespace tenure
