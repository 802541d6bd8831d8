/// The order of all of Tenure's locks, and a mutex that checks it.
module;
#include <cstdint>
#include <mutex>
#include <type_traits>
export module tenure.locks;

export namespace tenure::detail {

/// The levels of Tenure's locks, outermost first. Every mutex that can nest has a level. A thread
/// may wait for a lock only if its level comes after the levels of all the locks that the thread
/// holds. Builds with assertions check that order, and that no release runs under `timeline` or a
/// later level.
///
/// The plugin registry's lock has no level. It is recursive, and is held while a plugin's `install`
/// runs, which may call anything.
enum class Lock : std::uint8_t {
  /// Guards announcing that a communicator has failed. It is held across polls and releases.
  interruption,

  // The levels from `capture` to `collective` are held while work is queued, so a user's `enqueue`
  // function may run under them.

  /// Guards one capture: its streams, its log, and every driver call on its graph. It is held
  /// across a user's `enqueue` function, so it is recursive.
  capture,
  /// Guards destroying one executable. It is held across an enqueue.
  retired_executable,
  /// Guards one `Track`, and is held across the driver's calls. A drop only tries this lock. A wait
  /// between two timelines takes both their locks at once.
  timeline,
  /// Guards one communicator, and is held across a call into NCCL. It is recursive, so that a group
  /// of collectives can hold several.
  collective,

  // The levels from `device_opening` to `stream_directory` are held while owners are created.

  /// Guards opening a device at its first use.
  device_opening,
  /// Guards loading built-in or linked kernels at their first use.
  kernel_loading,
  /// Guards working out compiled kernels' parameter types at their first use.
  kernel_types,
  /// Guards creating a stream's relay streams, which wait in its place on another device.
  relays,
  /// Guards creating each thread's timeline for the per-thread default stream.
  per_thread_streams,
  /// Guards the list of batch recorders.
  batch_recorders,
  /// Guards one stream's cached executables and calls. It is held across building and replaying.
  batch_replays,
  /// Guards whether one stream is in a capture. It is held across asking the driver, and across
  /// entering a capture.
  stream_capture,
  /// Guards a device's table of streams by the driver's id. It is held across creating a borrowed
  /// stream.
  stream_directory,

  // `cycles` and `census` are held while `for_each_owner` is called.

  /// Guards lowering ranks, and adding a `keep_alive` edge.
  cycles,
  /// Guards the list of tracked owners that snapshots read.
  census,

  // The levels from `graph` to `graph_copies` are held across the driver's calls. `for_each_owner`
  // takes the first three, so no owner may be created or released under them.

  /// Guards one graph's nodes.
  graph,
  /// Guards one executable's nodes.
  executable,
  /// Guards the member edges of any other owner.
  members,
  /// Guards the driver's list of a graph's executables and clones, and is held across the driver's
  /// calls that change that list. A drop only tries this lock.
  graph_copies,

  // The remaining levels are held across no call that can block, so a drop may take them.

  /// Guards the list of NCCL's connections.
  communicators,
  /// Guards a set of communicators that share resources.
  communicator_family,
  /// Guards one stream's cache of dropped blocks.
  block_cache,
  /// Guards the access log of ordered streams. The race check has a second lock of this level.
  order,
  /// Guards the list of queued host calls.
  host_calls,
  /// Guards the table of mapped allocations that were exported or imported.
  shared_memory,
  /// Guards the list of memory resources whose unused reserves expire.
  expiry,
  /// Guards the table of memory that was exported to, or adopted from, other libraries.
  foreign_memory,
  /// Guards the junctions, which list each owner's dependents, and giving out ranks.
  routes,
  /// Guards the waiting room and the pending budget.
  collector,
  /// Guards one owner's stamps, or its label and `keep_alive` edges.
  owner,
  /// Guards anything else. No other lock is taken under a lock of this level.
  leaf,
};

// These functions track the locks that this thread holds. Only builds with assertions keep count.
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
