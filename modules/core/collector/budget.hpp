#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <map>
#include <optional>
#include <span>

#include "modules/support/coverage.hpp"

namespace tenure::detail {

/// The memory of parked owners, by the device that it waits for, and the limit on each device's.
/// It also counts the scarce things that they hold, such as descriptors, for the whole process.
///
/// What is taken off is always the very `Charge` that was put on, whatever the owner says by then.
/// Overlaps are looked for only when the plain sum of the sizes is over the limit, or when the
/// exact figure is asked for. It has no lock of its own: the collector's guards it.
class Budget {
 public:
  using Coverage = support::Coverage;
  using Range = Coverage::Range;

  struct Claim {
    /// Null stands for all devices.
    const void* domain = nullptr;
    Range range{};
    /// Names a scarce thing, if there is one. Several claims may name one thing.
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

  /// Gives what to pass to `remove`. That is empty if there was no memory to count it with: the
  /// budget is a brake, and no release depends on it.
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
  /// Whether making one more scarce thing must wait.
  [[nodiscard]] bool holds_up_scarce() const noexcept;

 private:
  /// One domain's.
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
  /// How many claims name each scarce thing.
  std::map<const void*, std::size_t> scarce_;
  /// List nodes that are kept for reuse.
  std::list<Claim> spares_;
  std::atomic<bool> exceeded_{false};
};

}  // namespace tenure::detail
