module tenure.core:release;

import :owner;
import :thread;
import :track;

namespace tenure::detail {

/// Decides what becomes of an owner that has no handle left. It is the only way to a destructor.
///
/// Nobody can name such an owner any more, so no new stamp comes to it, unless it is a timeline and
/// a release is queued on it (see `Stamps::read`). Each step either releases the owner, or gives it
/// to the collector, which calls `resume` when it is worth another look.
class Disposal {
 public:
  inline explicit Disposal(Owner& owner) noexcept : owner_(owner) {}

  /// The last handle has just gone.
  void begin() noexcept;
  /// Releases the owner if nothing needs it, and otherwise parks it. If the thread is deferring,
  /// that happens when it stops.
  void resume() noexcept;
  /// For an owner that was parked until its domain is idle, which that may never be: it now waits
  /// only for the work that is queued there already. Call `resume` next.
  void hurry() noexcept;
  /// For an owner that was parked until `track` could take its release, which it now can. What is
  /// left to do waits for the end of the enqueue.
  void release_during_enqueue(Track& track) noexcept;

  /// Settles what the thread has dropped while it was deferring, and what those releases drop in
  /// turn: a loop, so that a long chain of owners needs no deep stack (invariant 3).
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
