#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace tenure::order {

/// A queue whose commands run in order. Zero stands for the host, which has none.
using Lane = std::uint64_t;
/// Of a command in its lane. They rise from 1.
using Position = std::uint64_t;

struct ClockEntry {
  Lane lane;
  Position position;
};

/// Commands that are certain to come earlier, at most one for each lane. The latest news is first.
using Clock = std::vector<ClockEntry>;

/// The end of one command. By default, a time before all of them.
struct Moment {
  Lane lane = 0;
  Position position = 0;
  /// Of the other lanes. A lane's commands share it until it next waits. It may be null.
  std::shared_ptr<const Clock> clock{};
};

}  // namespace tenure::order
