#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <map>
#include <optional>
#include <span>

#include "modules/support/coverage.hpp"

namespace tenure::detail {

/// Counts the memory of parked owners, by the device that each waits for, against a limit for each
/// device. It also counts, for the whole process, the scarce resources that they hold: pools and
/// descriptors.
///
/// A backlog grows without end only through memory that no work has used before. So only an enqueue
/// that brings such memory waits, and only on its own device's budget.
///
/// `remove` takes off exactly the `Charge` that `add` returned, whatever the owner reports by then.
/// Overlaps are looked for only when the plain sum of the sizes is over the limit, or when the
/// exact figure is asked for. The collector's lock guards the budget.
class Budget {
 public:
  using Coverage = support::Coverage;
  using Range = Coverage::Range;

  struct Claim {
    /// Null stands for all devices.
    const void* domain = nullptr;
    Range range{};
    /// Identifies a scarce resource, if there is one. Several claims may name the same resource.
    const void* scarce = nullptr;
    /// Whether the claim is in its account's `Coverage` yet.
    bool covered = false;
  };

  struct Charge {
    Range range{};
    /// Empty if nothing was charged.
    std::optional<std::list<Claim>::iterator> claim{};
  };

  /// Well below the usual limit of 1024 descriptors, and the few hundred pools that fit in a
  /// process's addresses.
  static constexpr std::size_t most_scarce = 64;

  /// Returns the charge to pass to `remove`. The charge is empty if an allocation failed, which is
  /// safe: the budget only slows enqueues, and no release depends on it.
  [[nodiscard]] Charge add(Claim claim) noexcept;
  void remove(const Charge& charge) noexcept;

  [[nodiscard]] std::size_t limit() const noexcept { return limit_; }
  /// Gives the previous limit.
  std::size_t set_limit(std::size_t bytes) noexcept;
  /// On all devices, with overlaps counted once.
  [[nodiscard]] std::size_t pending_bytes();

  /// Whether any domain is over the limit. If not, `holds_up` is false. It needs no lock.
  [[nodiscard]] bool exceeded() const noexcept { return exceeded_; }
  /// Whether work on `domain` that uses the memory `uses` must wait. That memory is left out of the
  /// count, since waiting would not free it, and a single piece may be of any size.
  [[nodiscard]] bool holds_up(const void* domain, std::span<const Range> uses);
  /// Whether creating another pool or descriptor must wait.
  [[nodiscard]] bool holds_up_scarce() const noexcept;

 private:
  /// The claims of one domain.
  struct Account {
    /// Brings `coverage` up to date.
    Coverage& exact();

    /// Claims that are not covered yet come last.
    std::list<Claim> claims;
    std::size_t sum = 0;
    Coverage coverage;
  };

  void review() noexcept;
  [[nodiscard]] bool holds_up(Coverage& pending, std::span<const Range> uses) const;

  std::size_t limit_ = std::size_t{2} << 30U;
  std::map<const void*, Account> accounts_;
  /// How many claims name each scarce resource.
  std::map<const void*, std::size_t> scarce_;
  /// List nodes that are kept for reuse.
  std::list<Claim> spares_;
  std::atomic<bool> exceeded_{false};
};

}  // namespace tenure::detail
