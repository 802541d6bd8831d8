#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "modules/device/order/log.hpp"

namespace tenure::order {

/// Records which queue last used which bytes, and what each queue has waited for. From that it
/// finds the earlier accesses that a command conflicts with and does not follow. Ordered streams
/// wait for those, and the race check reports them. Each capture has trackers of its own. A tracker
/// knows no device, and has no lock.
///
///     tracker.record(upload, 1, writes_x);
///     for (const Moment& wait : tracker.waits(compute, reads_x)) tracker.follow(compute, wait);
///     tracker.record(compute, 1, reads_x);
class Tracker {
 public:
  /// How many closed queues keep their entries. Beyond that the oldest are forgotten.
  static constexpr std::size_t most_closed = 64;
  /// See `for_waiting_queues`.
  static constexpr std::size_t longest_clock = 8;

  /// A tracker for queues that always follow their `waits` before they `record`, as ordered streams
  /// do. Its costs do not grow with the number of queues: a moment names only the `longest_clock`
  /// queues that were last waited for, and a write replaces other queues' accesses to its bytes. So
  /// with more queues than that, it may ask for a wait that is already implied. That does an
  /// ordered stream no harm, but the race check and a capture need whole vector clocks.
  [[nodiscard]] static Tracker for_waiting_queues() {
    Tracker tracker;
    tracker.queues_wait_ = true;
    return tracker;
  }

  /// The other queues' entries that conflict with `accesses`, and that `queue` does not follow. The
  /// result is valid until the next call.
  [[nodiscard]] std::span<const Entry* const> conflicts(QueueId queue,
                                                        std::span<const ByteAccess> accesses);
  [[nodiscard]] std::span<const Entry* const> conflicts(QueueId queue, const ByteAccess& access) {
    return conflicts(queue, {&access, 1});
  }
  /// The fewest moments that the queue must follow, to come after all its conflicts. The result
  /// lasts until the next call.
  [[nodiscard]] std::span<const Moment> waits(QueueId queue, std::span<const ByteAccess> accesses);
  /// Logs a command's accesses. `position` must be no lower than the queue's earlier positions.
  void record(QueueId queue, Position position, std::span<const ByteAccess> accesses);

  /// The end of the queue's latest command.
  [[nodiscard]] Moment now(QueueId queue) const;
  /// The end of every queue's latest command.
  [[nodiscard]] std::vector<Moment> now() const;
  /// Notes that the queue's later commands come after `moment`.
  void follow(QueueId queue, const Moment& moment);
  /// Notes that all later commands, on every queue, come after `moment`. The entries up to it are
  /// forgotten.
  void settle(const Moment& moment) noexcept;

  void forget(const void* allocation) noexcept;
  /// Notes that the queue gets no more commands. Its entries stay until they are settled or
  /// forgotten.
  void close(QueueId queue) noexcept;
  [[nodiscard]] bool knows(QueueId queue) const noexcept { return queues_.contains(queue); }
  /// How many entries the tracker remembers.
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] std::size_t size(QueueId queue) const noexcept;

 private:
  struct Indexes {
    QueueIndex reads;
    QueueIndex writes;
  };
  struct State {
    State(QueueId queue, Indexes& indexes)
        : now{.queue = queue}, reads(queue, indexes.reads), writes(queue, indexes.writes) {}

    /// The last command of `other` that this queue's next one follows.
    [[nodiscard]] Position known(QueueId other) const noexcept;
    [[nodiscard]] std::size_t size() const noexcept { return reads.size() + writes.size(); }

    Moment now;
    Log reads;
    Log writes;
    /// For each other queue, the last position that this queue follows. Unlike the clock of `now`,
    /// this map leaves no queue out.
    std::unordered_map<QueueId, Position> followed;
    /// The size of `followed` at which the queues that have ended are taken out.
    std::size_t prune_at = 8;
    /// The queue's index in `busy_`.
    std::optional<std::size_t> place;
    bool closed = false;
  };
  struct Bounds {
    Address begin;
    Address end;
  };

  State& state_of(QueueId queue);
  /// Returns at least the queues that have written these bytes or, with `readers_too`, read them.
  /// The cost is bounded both by the number of entries there and by the number of queues. The
  /// result is valid until the next call.
  [[nodiscard]] std::span<State* const> queues_near(Address begin, Address end,
                                                    bool readers_too) noexcept;
  /// Erases the other queues' entries for the bytes that `writer` has written. A later command that
  /// conflicts with such an entry waits for the write, which already follows the entry.
  void supersede(const State& writer, std::span<const ByteAccess> accesses);
  void settle_queue(ClockEntry ended) noexcept;
  /// If the queue has no entries left, takes it off `busy_`, and erases its state if it has closed.
  void tidy(State& state) noexcept;

  bool queues_wait_ = false;
  /// On the heap, because the logs refer to the indexes, and the tracker may be moved.
  std::unique_ptr<Indexes> indexes_ = std::make_unique<Indexes>();
  std::unordered_map<QueueId, State> queues_;
  /// The queues that have entries.
  std::vector<State*> busy_;
  /// The busy queues that have closed, oldest first.
  std::vector<QueueId> closed_;
  /// For each allocation, the range of addresses that its entries lie in.
  std::unordered_map<const void*, Bounds> allocations_;

  // Scratch space.
  std::vector<State*> near_;
  Clock merged_;
  std::vector<const Entry*> found_;
  std::vector<Moment> waits_;
};

}  // namespace tenure::order
