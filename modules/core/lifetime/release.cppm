module tenure.core:release;

import :owner;
import :thread;
import :track;

namespace tenure::detail {

/// Decides what becomes of an owner that has no handle left. It is the only way to a destructor,
/// and releases each owner once, when no unfinished work needs the owner.
///
/// Each step either releases the owner, or gives it to the collector, which calls `resume` when the
/// owner is worth checking again. An owner goes through these states:
///
/// - Live: any thread with a handle has it, until the count reaches zero. That takes no lock.
/// - Dropped: the dropping thread has it, until that thread ends its outermost enqueue or
///   `DeferralScope`. That takes no lock.
/// - Settling: one thread has it, in `settle`, until it is parked, handed over or released. Reading
///   the stamps takes the owner's lock.
/// - Parked: the waiting room has it, under the collector's lock. It leaves when its tick passes,
///   when its domain is idle, or when an enqueue takes it, to free it in order or to make room.
/// - Due: the waiting room has it, under the collector's lock, until some thread takes it. It is
///   then settling again.
/// - Released: nobody has it.
///
/// An owner that is dropped in a callback is made due, for another thread to settle. An owner whose
/// destructor may block is also handed to another thread, once its work has ended.
///
/// Only a live owner gains stamps or edges, since nobody can name any other. The one exception is a
/// timeline, which stamps itself when a release is queued behind its unfinished work (see
/// `Stamps::read`).
class Disposal {
 public:
  inline explicit Disposal(Owner& owner) noexcept : owner_(owner) {}

  /// Begins the disposal of an owner whose last handle has just gone.
  void begin() noexcept;
  /// Releases the owner if nothing needs it, and otherwise parks it. If the thread is deferring
  /// releases, that happens when the deferral ends.
  void resume() noexcept;
  /// Makes an owner that was parked until its domain is idle wait only for the work already queued
  /// there, since the domain may never become idle. Call `resume` next.
  void hurry() noexcept;
  /// Queues the release of an owner that was parked until an enqueue on `track` could do so. The
  /// destructor waits for the end of the enqueue.
  void release_during_enqueue(Track& track) noexcept;

  /// Settles the owners that the thread dropped while it was deferring, and those that their
  /// releases drop in turn. It is a loop, so that a long chain of owners needs no deep stack
  /// (invariant 3).
  static void settle_deferred(ThreadState& thread) noexcept;

 private:
  struct LastUse;

  void settle() noexcept;
  [[nodiscard]] LastUse find_unfinished_use() noexcept;
  [[nodiscard]] bool park_if_in_use() noexcept;
  [[nodiscard]] bool pass_stamps_down() noexcept;
  [[nodiscard]] bool try_recycle(const LastUse& use) noexcept;
  void pass_stamps_to_kept();
  [[nodiscard]] bool try_release_in_order(const LastUse& use) noexcept;
  [[nodiscard]] static bool waits_anyway(const Owner& origin, const Track& track) noexcept;
  [[nodiscard]] bool release_in_order(Track& track) noexcept;
  void release() noexcept;

  Owner& owner_;
};

}  // namespace tenure::detail
