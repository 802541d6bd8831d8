#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "modules/device/order/log.hpp"

namespace tenure::order {

/// Knows which lane last used which bytes, and what each lane has waited for. So it finds the
/// earlier uses that a command conflicts with and does not follow. Ordered streams wait for those,
/// and the race check reports them. It knows no device, and has no lock of its own.
///
///     tracker.record(upload, 1, writes_x);
///     for (const Moment& wait : tracker.waits(compute, reads_x)) tracker.follow(compute, wait);
///     tracker.record(compute, 1, reads_x);
class Tracker {
 public:
  /// So many lanes that have closed keep their uses. Beyond that the oldest are forgotten.
  static constexpr std::size_t most_closed = 64;
  /// See `for_waiting_lanes`.
  static constexpr std::size_t longest_clock = 8;

  /// A tracker for lanes that always follow their `waits` before they `record`. Its costs do not
  /// grow with the number of lanes: a moment names only the `longest_clock` lanes that were last
  /// waited for, and a write replaces other lanes' uses of its bytes. So with more lanes than that,
  /// it may give a wait that is already implied.
  [[nodiscard]] static Tracker for_waiting_lanes() {
    Tracker tracker;
    tracker.lanes_wait_ = true;
    return tracker;
  }

  /// The result lasts until the next call.
  [[nodiscard]] std::span<const Use* const> conflicts(Lane lane, std::span<const Access> accesses);
  [[nodiscard]] std::span<const Use* const> conflicts(Lane lane, const Access& access) {
    return conflicts(lane, {&access, 1});
  }
  /// The fewest moments that the lane must follow, to come after all of those. It lasts likewise.
  [[nodiscard]] std::span<const Moment> waits(Lane lane, std::span<const Access> accesses);
  /// `position` is no lower than the lane's earlier ones.
  void record(Lane lane, Position position, std::span<const Access> accesses);

  /// The end of the lane's latest command.
  [[nodiscard]] Moment now(Lane lane) const;
  /// That of every lane.
  [[nodiscard]] std::vector<Moment> now() const;
  /// The lane's later commands come after `moment`.
  void follow(Lane lane, const Moment& moment);
  /// All later commands come after `moment`, so what came before it is forgotten.
  void settle(const Moment& moment) noexcept;

  void forget(const void* tenant) noexcept;
  /// The lane gets no more commands. Its uses stay until they are settled or forgotten.
  void close(Lane lane) noexcept;
  [[nodiscard]] bool knows(Lane lane) const noexcept { return lanes_.contains(lane); }
  /// How many uses it remembers.
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] std::size_t size(Lane lane) const noexcept;

 private:
  struct Indexes {
    LaneIndex reads;
    LaneIndex writes;
  };
  struct State {
    State(Lane lane, Indexes& indexes)
        : now{.lane = lane}, reads(lane, indexes.reads), writes(lane, indexes.writes) {}

    /// The last command of `other` that this lane's next one follows.
    [[nodiscard]] Position known(Lane other) const noexcept;
    [[nodiscard]] std::size_t size() const noexcept { return reads.size() + writes.size(); }

    Moment now;
    Log reads;
    Log writes;
    /// Unlike the clock of `now`, it leaves no lane out.
    std::unordered_map<Lane, Position> followed;
    /// The size of `followed` at which the lanes that have ended are taken out.
    std::size_t prune_at = 8;
    /// Its index in `busy_`.
    std::optional<std::size_t> place;
    bool closed = false;
  };
  struct Extent {
    Address begin;
    Address end;
  };

  State& state_of(Lane lane);
  /// All the lanes that have written these bytes, or with `readers_too` used them, and perhaps
  /// more. It costs the lesser of the uses there and the lanes. The result lasts until the next
  /// call.
  [[nodiscard]] std::span<State* const> lanes_near(Address begin, Address end,
                                                   bool readers_too) noexcept;
  /// Erases the other lanes' uses of what `writer` has written. Whatever conflicts with one of
  /// those will wait for that write, which follows them.
  void supersede(const State& writer, std::span<const Access> accesses);
  void settle_lane(ClockEntry ended) noexcept;
  /// If the lane has no use left, takes it off `busy_`, and ends it if it has closed.
  void tidy(State& state) noexcept;

  bool lanes_wait_ = false;
  /// The logs refer to it, so it stays in place when the tracker is moved.
  std::unique_ptr<Indexes> indexes_ = std::make_unique<Indexes>();
  std::unordered_map<Lane, State> lanes_;
  /// The lanes that have uses.
  std::vector<State*> busy_;
  /// Those of them that have closed, oldest first.
  std::vector<Lane> closed_;
  /// Where each tenant's uses lie.
  std::unordered_map<const void*, Extent> tenants_;

  // Scratch space.
  std::vector<State*> near_;
  Clock merged_;
  std::vector<const Use*> found_;
  std::vector<Moment> waits_;
};

}  // namespace tenure::order
