/// A wait for an owner covers all the work that reaches the owner, and no other work.
#include "tests/support/heap.hpp"
// Last, because they import.
#include "tests/modules/core/routes.hpp"
#include "tests/modules/core/timelines.hpp"

namespace tenure::test {
namespace {

class Routes : public Timelines {
 protected:
  /// The fences that a new timeline waits for, to follow the work on `handle`.
  static std::vector<Fence> awaited_for(const Handle& handle) {
    const Ref<ManualTimeline> follower = make_owner<ManualTimeline>();
    follower->follow(*handle.owner());
    return follower->waits;
  }
};

TEST_F(Routes, AFollowerWaitsForWorkByAnyRouteAndForNoOther) {
  b->use({Group{own(0)}});
  for (const Route& outer : routes()) {
    for (const Route& inner : routes()) {
      const Handle used = own(0);
      const Handle named = outer(inner(used));
      EXPECT_TRUE(awaited_for(used).empty());
      const Fence fence = a->use({named});
      EXPECT_EQ(awaited_for(used), std::vector{fence});
      a->synchronize();
    }
  }
}

TEST_F(Routes, WaitUntilUnusedWaitsForWorkThatNamesAGroup) {
  const Handle used = own(0);
  const Group group{used};
  a->use({group});
  b->use({});
  auto wait = std::async(std::launch::async, [&] { wait_until_unused(used); });
  EXPECT_EQ(wait.wait_for(20ms), std::future_status::timeout);
  a->queue->finish_all();
  wait.get();
}

TEST_F(Routes, WaitUntilUnusedThrowsIfWorkOnAGroupHasFailed) {
  const Handle used = own(0);
  const Group group{used};
  a->use({group});
  a->queue->failed = true;
  EXPECT_THROW(synchronize(), DeviceError);
  EXPECT_TRUE(refuses<DeviceError>([&] { wait_until_unused(used); }, {"the queue failed"}));
}

TEST_F(Routes, ACutEdgeLeadsOnlyTheWorkThatCameBeforeTheCut) {
  for (const Route& inner : routes()) {
    const Handle used = own(0);
    const Handle between = inner(used);
    const Ref<Holder> holder = make_owner<Holder>();
    const Group named{holder};
    holder->hold(between);
    const Fence before = a->use({named});
    holder->hold({});
    b->use({named});
    EXPECT_EQ(awaited_for(used), std::vector{before});
    a->synchronize();
    holder->hold(between);
    const Fence again = b->use({named});
    EXPECT_EQ(awaited_for(used), std::vector{again});
    b->synchronize();
  }
}

TEST_F(Routes, AnOwnerForgetsTheDependentsThatHaveGone) {
  const Handle used = own(0);
  const Group lasting{used};
  const std::size_t before = heap_bytes();
  for (int i = 0; i < 20'000; ++i) (void)Group{used};
  EXPECT_LT(heap_bytes(), before + 100'000);
  const Fence fence = a->use({lasting});
  EXPECT_EQ(awaited_for(used), std::vector{fence});
}

TEST_F(Routes, ThreadsMayMakeAndDropGroupsDuringAWait) {
  const Handle used = own(0);
  const std::jthread churn([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) (void)Group{Group{used}};
  });
  for (int round = 0; round < 200; ++round) {
    Group group{Group{used}};
    const Fence fence = a->use({group});
    const std::jthread drop([&] { group = {}; });
    ASSERT_EQ(awaited_for(used), std::vector{fence});
    a->synchronize();
  }
}

}  // namespace
}  // namespace tenure::test
