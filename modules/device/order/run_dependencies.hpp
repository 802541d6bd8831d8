#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "modules/device/order/log.hpp"

namespace tenure::order {

/// Finds which earlier commands of a batch's run each command must follow. Two commands conflict if
/// they use the same addresses and one of them writes. So a reused temporary is a conflict too.
///
/// A command is named by its position in the run, and a set of commands has one bit for each. Each
/// result includes the commands that are followed only indirectly.
class RunDependencies {
 public:
  using Set = std::uint64_t;

  /// At most this many commands run at once. Each independent branch adds about 1.6 us to the
  /// host's cost for a replay.
  static constexpr int most_branches = 4;
  /// A command with more accesses than this runs alone, which is quicker than comparing them all.
  static constexpr std::size_t most_accesses = 64;

  [[nodiscard]] Set add(std::size_t position, std::span<const ByteAccess> accesses);
  /// Adds a command that conflicts with every other.
  [[nodiscard]] Set add_serial(std::size_t position) noexcept;
  void clear() noexcept;

 private:
  struct Range {
    Address begin;
    Address end;
    Set readers;
    Set writers;
  };

  /// Notes the access, and returns the commands that it conflicts with.
  [[nodiscard]] Set note(Set command, const ByteAccess& access);
  [[nodiscard]] Set with_ancestors(Set commands) const noexcept;

  /// The ranges that have been accessed since the last serial command.
  std::vector<Range> ranges_;
  std::array<Set, 64> ancestors_{};
  /// The last serial command.
  Set serial_ = 0;
  /// The last command of each branch.
  Set tips_ = 0;
};

}  // namespace tenure::order
