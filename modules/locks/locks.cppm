/// The order of all of Tenure's locks, and a mutex that checks it.
module;
#include <cstdint>
#include <mutex>
#include <type_traits>
export module tenure.locks;

export namespace tenure::detail {

/// The levels of Tenure's locks, outermost first. A thread may wait for a lock only if its level
/// comes after the levels of all the locks that the thread holds. docs/design.md says what each
/// lock guards.
enum class Lock : std::uint8_t {
  // Releases may run under this level and the next.
  interruption,

  // Held while work is queued, so a user's `enqueue` function may run under them.
  capture,
  retired_executable,
  timeline,
  collective,

  // Held while owners are created.
  device_opening,
  kernel_loading,
  kernel_types,
  relays,
  per_thread_streams,
  batch_recorders,
  batch_replays,
  stream_capture,
  stream_directory,

  // Held while `for_each_owner` is called.
  cycles,
  census,

  // Taken by `for_each_owner`, so no owner may be created or released under them.
  graph,
  executable,
  members,
  /// A drop only tries this one.
  graph_copies,

  // Held across no call that can wait, so a drop may take them.
  communicators,
  communicator_family,
  block_cache,
  order,
  host_calls,
  shared_memory,
  expiry,
  foreign_memory,
  routes,
  collector,
  owner,
  /// No other lock is taken under a lock of this level.
  leaf,
};

// What this thread holds. Only builds with assertions keep count.
[[nodiscard]] bool holds(Lock lock) noexcept;
[[nodiscard]] bool holds_any_from(Lock outermost) noexcept;
void assert_may_wait_for(Lock lock, bool recursive) noexcept;
void count_held(Lock lock, int change) noexcept;

/// A mutex that asserts the order of the levels. Recursive mutexes of one level may nest.
template <Lock Level, class Base = std::mutex>
class Mutex {
 public:
  void lock() {
    if constexpr (checked) assert_may_wait_for(Level, !std::is_same_v<Base, std::mutex>);
    mutex_.lock();
    if constexpr (checked) count_held(Level, 1);
  }

  /// Trying cannot deadlock, so any level may be tried.
  [[nodiscard]] bool try_lock() {
    const bool taken = mutex_.try_lock();
    if (checked && taken) count_held(Level, 1);
    return taken;
  }

  void unlock() {
    if constexpr (checked) count_held(Level, -1);
    mutex_.unlock();
  }

 private:
#ifdef NDEBUG
  static constexpr bool checked = false;
#else
  static constexpr bool checked = true;
#endif

  Base mutex_;
};

}  // namespace tenure::detail
