#include "tests/support/test.hpp"

import tenure.core;

namespace tenure::test {
namespace {

using detail::Fences;

/// Each fence is a numbered event, which knows how much was queued before its latest record.
struct Events final : Timeline {
  Events() : Timeline(Kind("events"), {}) {}
  void finish() override {}
  Fence record(Fence spare) override {
    if (spare == 0) marks.push_back(0);
    const Fence fence = spare != 0 ? spare : marks.size();
    marks.at(fence - 1) = queued;
    return fence;
  }
  bool passed(Fence fence) override { return marks.at(fence - 1) <= finished; }
  void discard(Fence /*fence*/) noexcept override { ++discards; }

  std::vector<detail::Tick> marks;
  detail::Tick queued = 0;
  detail::Tick finished = 0;
  std::size_t discards = 0;
};

TEST(Fences, TellTheLastFencedTickThatHasFinishedAndAreReused) {
  const Ref<Events> events = make_owner<Events>();
  Events& queue = *events;
  Fences fences;
  for (queue.queued = 10; queue.queued <= 50; queue.queued += 10) fences.add(queue, queue.queued);
  for (queue.finished = 0; queue.finished < 60; ++queue.finished) {
    EXPECT_EQ(fences.poll(queue), queue.finished / 10 * 10);
  }
  EXPECT_EQ(fences.behind(21), 3U);
  EXPECT_EQ(fences.behind(51), std::nullopt);
  fences.retire(20);
  fences.add(queue, queue.queued);
  EXPECT_EQ(queue.marks.size(), 5U);
  fences.discard_all(queue);
  EXPECT_EQ(queue.discards, 5U);
}

TEST(Fences, OneMovesUpUntilItIsPinned) {
  const Ref<Events> events = make_owner<Events>();
  Events& queue = *events;
  Fences fences;
  for (int i = 0; i < 100; ++i) fences.move_up(queue, ++queue.queued);
  fences.pin_for(7);
  fences.move_up(queue, ++queue.queued);
  fences.pin_for(7);
  fences.move_up(queue, ++queue.queued);
  EXPECT_EQ(queue.marks, (std::vector<detail::Tick>{100, 102}));
}

}  // namespace
}  // namespace tenure::test
