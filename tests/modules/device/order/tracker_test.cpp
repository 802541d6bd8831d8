/// The tracker alone, against a model that remembers every byte of every command.
#include <bitset>
#include <map>
#include <set>

#include "modules/device/order/tracker.hpp"
// Last, because it imports.
#include "tests/support/test.hpp"

namespace tenure::order {
namespace {

constexpr Address base = 1000;
constexpr std::size_t bytes = 96;
constexpr QueueId most_queues = 24;

ByteAccess range(Address begin, Address end, bool writes, void* allocation = nullptr) {
  return {.begin = begin, .end = end, .allocation = allocation, .writes = writes};
}

class Model {
 public:
  Model(unsigned seed, QueueId queues) : random_(seed), queues_(queues) {}

  /// Gives how many accesses met a conflict.
  int run() {
    for (int step = 0; step < 300 && !testing::Test::HasFailure(); ++step) {
      const QueueId queue = 1 + random_() % queues_;
      const auto action = random_() % 20;
      if (action < 12) {
        command(queue);
      } else if (action < 18 && !commands_.empty()) {
        const Command& other = commands_[random_() % commands_.size()];
        tracker_.follow(queue, other.moment);
        before_[queue] |= other.ended;
      } else if (action == 18 && !commands_.empty()) {
        const Command& other = commands_[random_() % commands_.size()];
        tracker_.settle(other.moment);
        settled_ |= other.ended;
      }
    }
    return conflicts_;
  }

 private:
  using Commands = std::bitset<300>;

  struct Command {
    Moment moment;
    std::bitset<bytes> used;
    bool writes;
    /// Itself, and all that come before it.
    Commands ended;
  };

  std::pair<ByteAccess, std::bitset<bytes>> draw() {
    Lattice lattice{.element_bytes = 1 + static_cast<std::int64_t>(random_() % 3), .axes = {}};
    const bool sparse = random_() % 3 == 0;
    if (!sparse) lattice.element_bytes += static_cast<std::int64_t>(random_() % 20);
    for (auto axes = sparse ? 1 + random_() % 2 : 0; axes > 0; --axes) {
      lattice.axes.push_back({2 + static_cast<std::int64_t>(random_() % 3),
                              static_cast<std::int64_t>(random_() % 10)});
    }
    const std::size_t first = random_() % 36;
    std::bitset<bytes> used;
    std::size_t span = lattice.element_bytes;
    for (std::size_t i = 0; i < span; ++i) used.set(first + i);
    for (const auto [extent, step] : lattice.axes) {
      for (std::int64_t i = 1; i < extent; ++i) used |= used << step;
      span += (extent - 1) * step;
    }
    ByteAccess access = range(base + first, base + first + span, random_() % 3 == 0);
    if (sparse) access.lattice = std::make_shared<Lattice>(lattice);
    return {access, used};
  }

  void command(QueueId queue) {
    const auto [access, used] = draw();
    // What a queue does again to a byte stands for its earlier use, so only the last must be found.
    std::map<QueueId, Position> expected;
    std::set<std::pair<QueueId, Position>> allowed;
    for (std::size_t i = 0; i < commands_.size(); ++i) {
      const Command& other = commands_[i];
      if (before_[queue][i] || settled_[i] || (other.used & used).none() ||
          !(other.writes || access.writes))
        continue;
      expected[other.moment.queue] = other.moment.position;
      allowed.emplace(other.moment.queue, other.moment.position);
    }
    std::map<QueueId, Position> found;
    for (const Entry* use : tracker_.conflicts(queue, access)) {
      EXPECT_TRUE(allowed.contains({use->moment.queue, use->moment.position}));
      found[use->moment.queue] = std::max(found[use->moment.queue], use->moment.position);
    }
    EXPECT_EQ(found, expected);
    conflicts_ += expected.empty() ? 0 : 1;
    tracker_.record(queue, commands_.size() + 1, {&access, 1});
    before_[queue].set(commands_.size());
    commands_.push_back({tracker_.now(queue), used, access.writes, before_[queue]});
  }

  std::mt19937 random_;
  QueueId queues_;
  Tracker tracker_;
  std::vector<Command> commands_;
  std::array<Commands, most_queues + 1> before_{};
  Commands settled_;
  int conflicts_ = 0;
};

TEST(Tracker, FindsWhatTheModelDoes) {
  int conflicts = 0;
  for (unsigned seed = 1; seed <= 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    conflicts += Model(seed, seed % 2 == 0 ? 4 : most_queues).run();
  }
  EXPECT_GT(conflicts, 1000);
}

/// Follows all that `access` must wait for, and records it. Gives the waits.
std::vector<Moment> admit(Tracker& tracker, QueueId queue, Position position,
                          const ByteAccess& access) {
  std::vector<Moment> all;
  for (;;) {
    const std::span<const Moment> waits = tracker.waits(queue, {&access, 1});
    if (waits.empty()) break;
    const std::size_t earlier = all.size();
    all.insert(all.end(), waits.begin(), waits.end());
    for (const Moment& wait : std::span(all).subspan(earlier)) tracker.follow(queue, wait);
  }
  tracker.record(queue, position, {&access, 1});
  return all;
}

TEST(Tracker, WaitingQueuesFollowEveryConflictAndWaitForNothingElse) {
  constexpr std::size_t count = 400;
  using Commands = std::bitset<count + 1>;
  for (unsigned seed = 1; seed <= 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Tracker tracker = Tracker::for_waiting_queues();
    // By position, which is unique: each command's queue and access, and all that end with it.
    std::vector<std::pair<QueueId, ByteAccess>> given(count + 1);
    std::vector<Commands> ended(count + 1);
    std::array<Commands, most_queues + 1> before{};
    Commands settled;
    for (Position position = 1; position <= count; ++position) {
      const QueueId queue = 1 + random() % most_queues;
      const Address begin = base + random() % 200;
      const ByteAccess access = range(begin, begin + 1 + random() % (2 * seed), random() % 3 == 0);
      for (const Moment& wait : admit(tracker, queue, position, access)) {
        EXPECT_TRUE(conflict(given[wait.position].second, access));
        EXPECT_LE(wait.clock ? wait.clock->size() : 0, Tracker::longest_clock);
        before[queue] |= ended[wait.position];
      }
      for (Position earlier = 1; earlier < position; ++earlier) {
        if (before[queue][earlier] || settled[earlier]) continue;
        EXPECT_FALSE(conflict(given[earlier].second, access)) << earlier << " and " << position;
      }
      given[position] = {queue, access};
      ended[position] = before[queue].set(position);
      if (random() % 50 != 0) continue;
      const Position finished = 1 + random() % position;
      tracker.settle({.queue = given[finished].first, .position = finished});
      settled |= ended[finished];
    }
  }
}

TEST(Tracker, MemoryThatPassesThroughManyQueuesKeepsFewUses) {
  Tracker tracker = Tracker::for_waiting_queues();
  for (Position position = 1; position <= 1000; ++position) {
    const auto waits = admit(tracker, 1 + position % 400, position, range(base, base + 8, true));
    EXPECT_EQ(waits.size(), position > 1 ? 1U : 0U);
    ASSERT_LE(tracker.size(), 4U);
  }
}

TEST(Tracker, TheEndOfALongChainSettlesAllOfIt) {
  Tracker tracker = Tracker::for_waiting_queues();
  for (QueueId queue = 1; queue <= 100; ++queue) {
    admit(tracker, queue, 1, range(base + queue - 1, base + queue, false));
    admit(tracker, queue, 2, range(base + queue, base + queue + 1, true));
  }
  tracker.settle({.queue = 100, .position = 2});
  EXPECT_EQ(tracker.size(), 0U);
}

TEST(Tracker, RemembersNoMoreThanTheLiveMemoryNeeds) {
  Tracker tracker;
  std::array<int, 2> allocations{};
  for (Position position = 1; position <= 10'000; ++position) {
    const Address begin = base + position % 7;
    const std::array accesses{range(begin, begin + 8, true, allocations.data()),
                              range(5000, 6000, false, &allocations[1])};
    tracker.record(1 + position % 2, position, accesses);
  }
  EXPECT_LE(tracker.size(), 2 * (14 + 1U));
  tracker.forget(allocations.data());
  EXPECT_EQ(tracker.size(), 2U);
  EXPECT_TRUE(tracker.conflicts(3, range(base, base + 20, true)).empty());
  tracker.settle(tracker.now(1));
  EXPECT_EQ(tracker.conflicts(3, range(5000, 5001, true)).size(), 1U);
}

TEST(Tracker, KeepsTheUsesOfOnlySoManyClosedQueues) {
  Tracker tracker;
  const ByteAccess read = range(base, base + 1, false);
  for (QueueId queue = 1; queue <= 1000; ++queue) {
    tracker.record(queue, 1, {&read, 1});
    tracker.close(queue);
  }
  EXPECT_EQ(tracker.conflicts(0, range(base, base + 1, true)).size(), Tracker::most_closed);
  EXPECT_FALSE(tracker.knows(1));
}

TEST(Tracker, TellsTheSoleAllocationsOfOneAddressApart) {
  Tracker tracker;
  std::array<int, 2> allocations{};
  ByteAccess access = range(base, base + 1, true, allocations.data());
  access.exclusive = true;
  tracker.record(1, 1, {&access, 1});
  EXPECT_EQ(tracker.conflicts(2, access).size(), 1U);
  access.allocation = &allocations[1];
  EXPECT_TRUE(tracker.conflicts(2, access).empty());
  access.exclusive = false;
  EXPECT_EQ(tracker.conflicts(2, access).size(), 1U);
}

}  // namespace
}  // namespace tenure::order
