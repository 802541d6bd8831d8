#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "modules/device/order/log.hpp"

namespace tenure::order {

/// Knows which queue last used which bytes, and what each queue has waited for. So it finds the
/// earlier uses that a command conflicts with and does not follow. Ordered streams wait for those,
/// and the race check reports them. It knows no device, and has no lock of its own.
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

  /// A tracker for queues that always follow their `waits` before they `record`. Its costs do not
  /// grow with the number of queues: a moment names only the `longest_clock` queues that were last
  /// waited for, and a write replaces other queues' uses of its bytes. So with more queues than
  /// that, it may give a wait that is already implied.
  [[nodiscard]] static Tracker for_waiting_queues() {
    Tracker tracker;
    tracker.queues_wait_ = true;
    return tracker;
  }

  /// The result lasts until the next call.
  [[nodiscard]] std::span<const Entry* const> conflicts(QueueId queue,
                                                        std::span<const ByteAccess> accesses);
  [[nodiscard]] std::span<const Entry* const> conflicts(QueueId queue, const ByteAccess& access) {
    return conflicts(queue, {&access, 1});
  }
  /// The fewest moments that the queue must follow, to come after all its conflicts. The result
  /// lasts until the next call.
  [[nodiscard]] std::span<const Moment> waits(QueueId queue, std::span<const ByteAccess> accesses);
  /// `position` is no lower than the queue's earlier ones.
  void record(QueueId queue, Position position, std::span<const ByteAccess> accesses);

  /// The end of the queue's latest command.
  [[nodiscard]] Moment now(QueueId queue) const;
  /// The end of every queue's latest command.
  [[nodiscard]] std::vector<Moment> now() const;
  /// The queue's later commands come after `moment`.
  void follow(QueueId queue, const Moment& moment);
  /// All later commands come after `moment`, so what came before it is forgotten.
  void settle(const Moment& moment) noexcept;

  void forget(const void* allocation) noexcept;
  /// The queue gets no more commands. Its uses stay until they are settled or forgotten.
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
    /// Unlike the clock of `now`, it leaves no queue out.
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
  /// All the queues that have written these bytes, or with `readers_too` used them, and perhaps
  /// more. It costs the lesser of the uses there and the queues. The result lasts until the next
  /// call.
  [[nodiscard]] std::span<State* const> queues_near(Address begin, Address end,
                                                    bool readers_too) noexcept;
  /// Erases the other queues' uses of what `writer` has written. Whatever conflicts with one of
  /// those will wait for that write, which follows them.
  void supersede(const State& writer, std::span<const ByteAccess> accesses);
  void settle_queue(ClockEntry ended) noexcept;
  /// If the queue has no use left, takes it off `busy_`, and ends it if it has closed.
  void tidy(State& state) noexcept;

  bool queues_wait_ = false;
  /// The logs refer to it, so it stays in place when the tracker is moved.
  std::unique_ptr<Indexes> indexes_ = std::make_unique<Indexes>();
  std::unordered_map<QueueId, State> queues_;
  /// The queues that have uses.
  std::vector<State*> busy_;
  /// The busy queues that have closed, oldest first.
  std::vector<QueueId> closed_;
  /// Where each allocation's uses lie.
  std::unordered_map<const void*, Bounds> allocations_;

  // Scratch space.
  std::vector<State*> near_;
  Clock merged_;
  std::vector<const Entry*> found_;
  std::vector<Moment> waits_;
};

}  // namespace tenure::order
