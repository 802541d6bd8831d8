/// The collector keeps the owners that have no handle left and cannot be released yet. Mostly it
/// decides only when to check an owner again: each owner that it takes out goes back through
/// `Disposal::resume`, which reads every stamp afresh. A release could be early only if one of two
/// answers were wrong: that a domain is idle, or that an owner was parked `in_order` for the
/// timeline that asks.
module;
#include <optional>
module tenure.core:collector;

import :error;
import :owner;
import :stamps;
import :track;

namespace tenure::detail::collector {

// Timelines.

void enlist(Track& track);
void delist(Track& track) noexcept;
/// Stores an error for the next `tenure::synchronize` to throw.
void note_failure(const DeviceError& error) noexcept;
[[nodiscard]] std::optional<DeviceError> take_failure();

// Giving the collector an owner. A function that declines returns false, and the caller still has
// the owner. If the collector runs out of memory, it leaks the owner, which is safe, and reports
// that.

struct Parking {
  /// See `take_in_order`.
  bool in_order = false;
  /// No other timeline has used the owner.
  bool only = false;
};

/// Declines if `tick` has passed meanwhile.
[[nodiscard]] bool park(Owner& owner, Track& track, Tick tick, Parking how) noexcept;
/// Declines if the domain is idle now.
[[nodiscard]] bool park_until_idle(Owner& owner, const void* domain) noexcept;
/// Makes due an owner that was dropped in a callback, where nothing may be released.
void hand_over(Owner& owner) noexcept;
/// Makes due an owner whose release may block. Declines if the background threads have been
/// stopped.
[[nodiscard]] bool hand_over_slow(Owner& owner, const void* domain) noexcept;

// Taking owners out again. `collect_passed` and `collect` do nothing inside a release, a callback
// or an enqueue.

/// Gives back an owner whose release an enqueue on `track` can queue, or null.
[[nodiscard]] Owner* take_in_order(Track& track) noexcept;
/// Settles what waited for the ticks that `track` is known to have passed.
void collect_passed(Track& track) noexcept;
/// Polls, and settles all that is due. Then waits briefly for the releases that other threads have
/// begun. Given `only_for`, it waits only for releases of owners that this timeline has used.
void collect(const Track* only_for);

}  // namespace tenure::detail::collector
