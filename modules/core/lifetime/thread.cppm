/// What a thread may do at the moment: release, enqueue, or neither.
module;
#include <cassert>
#include <cstdint>
#include <vector>
export module tenure.core:thread;

import :handle;
import :owner;

namespace tenure {

namespace detail {

struct ThreadState {
  /// How many `CallbackScope`s are open.
  int callbacks = 0;
  /// While this count is positive, owners that lose their last handle are only put on `dropped`.
  int deferrals = 0;
  Owner* dropped = nullptr;
  /// Whether the thread holds a timeline's lock for a `Work`, or is in an `EnqueueScope`.
  bool enqueuing = false;
  /// Whether the thread is settling owners, which it does at the end of its outermost deferral.
  bool settling = false;
  /// Whether the thread was asked to collect, and so may run a release that
  /// `KindOptions::may_wait`.
  bool collecting = false;
};

ThreadState& this_thread() noexcept;

void settle_dropped(ThreadState& thread) noexcept;

/// Ends one deferral. Ending the outermost deferral settles the owners that were dropped in it.
inline void end_deferral(ThreadState& thread) noexcept {
  assert(thread.deferrals > 0);
  if (thread.deferrals == 1 && thread.dropped != nullptr) settle_dropped(thread);
  --thread.deferrals;
}

/// Throws `UsageError`, naming `operation`, inside a callback or an enqueue.
void require_free_thread(const char* operation);

/// Returns a number that goes up in a forked child. An owner from an earlier generation is never
/// used or released in the child.
export std::uint8_t process_generation() noexcept;

/// Whether this thread is releasing on behalf of a drop, which must not wait (invariant 6).
export [[nodiscard]] bool inside_drop() noexcept;
/// Whether this thread is in a release or a callback, where Tenure chose when the code runs.
export [[nodiscard]] bool is_called_back() noexcept;
/// Whether this thread is in a `DeferralScope`, a release or an enqueue.
export [[nodiscard]] bool defers_releases() noexcept;
/// Whether this thread holds a timeline's lock for a `Work`, and so may not wait for work.
export [[nodiscard]] bool inside_enqueue() noexcept;

}  // namespace detail

/// Postpones this thread's releases until the scope ends. Open one before taking a lock under which
/// a handle may be dropped, so that no destructor runs under the lock.
///
/// ```cpp
/// const auto clear = [](auto& mutex, std::vector<tenure::Handle>& cache) {
///   const tenure::DeferralScope deferral;
///   mutex.lock();
///   cache.clear();
///   mutex.unlock();
/// };  // The releases run here, after the unlock.
/// ```
///
/// Scopes may nest. This class needs `import tenure.core` or `import tenure.plugin`.
export class DeferralScope {
 public:
  /// Begins postponing releases.
  inline DeferralScope() noexcept : thread_(detail::this_thread()) { ++thread_.deferrals; }
  DeferralScope(const DeferralScope&) = delete;
  DeferralScope& operator=(const DeferralScope&) = delete;
  /// Runs the postponed releases, if this is the outermost scope.
  inline ~DeferralScope() { detail::end_deferral(thread_); }

 private:
  detail::ThreadState& thread_;
};

namespace detail {
/// Gives user code that runs outside a `Work` the limits that it would have inside one: it can
/// neither enqueue nor wait, and what it drops is released afterwards.
export class EnqueueScope {
 public:
  EnqueueScope();
  EnqueueScope(const EnqueueScope&) = delete;
  EnqueueScope& operator=(const EnqueueScope&) = delete;
  ~EnqueueScope();

 private:
  DeferralScope deferral_;
};
}  // namespace detail

/// Marks this thread as inside a driver's callback, where no driver may be called. A drop is handed
/// to the collector, and an enqueue or a wait is refused.
export class CallbackScope {
 public:
  CallbackScope() noexcept;
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope();
};

/// Throws `UsageError`, naming `operation`, inside a `CallbackScope`.
export void require_outside_callback(const char* operation);

/// Turns handles into the `void*` of a C callback, which must be `drop_in_callback`.
export [[nodiscard]] void* into_callback_data(std::vector<Handle> handles);
/// Drops the handles of `into_callback_data`. This function is in the core library, so a plugin can
/// give it to a driver and still be unloaded.
export void drop_in_callback(void* data) noexcept;

}  // namespace tenure
