#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "tests/core/manual_timeline.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

class Timelines : public Test {
 protected:
  void TearDown() override {
    a->synchronize();
    b->synchronize();
    a = b = {};
    set_pending_budget(budget_);
    Test::TearDown();
  }

  /// An owner that holds `bytes` at `offset` of some imaginary memory.
  Handle memory(std::size_t offset, std::size_t bytes) const {
    static const std::array<char, 1000> range{};
    return probe.make({.memory = {.address = &range.at(offset), .bytes = bytes}});
  }

  Ref<ManualTimeline> a = make_owner<ManualTimeline>();
  Ref<ManualTimeline> b = make_owner<ManualTimeline>();
  Probe probe;

 private:
  std::size_t budget_ = set_pending_budget(unlimited);
};

TEST_F(Timelines, AnOwnerWaitsForItsLastUseOnEveryTimeline) {
  Handle handle = probe.make();
  a->use({handle});
  b->use({handle});
  a->use({handle});
  handle = {};
  a->queue->finish_one();
  b->queue->finish_all();
  EXPECT_TRUE(probe.held());
  a->queue->finish_one();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, WorkQueuedAfterTheDropDoesNotDelayTheRelease) {
  for (const bool exposed : {false, true}) {
    const Probe early;
    if (exposed) a->expose();
    const std::uint64_t last_use = a->use({early.make()});
    a->use({});
    a->queue->finish_up_to(last_use);
    EXPECT_TRUE(early.released());
  }
}

TEST_F(Timelines, WorkQueuedAfterTheDropDelaysItOnNoneOfSeveralTimelines) {
  Handle handle = probe.make();
  a->use({handle});
  b->use({handle});
  handle = {};
  a->use({});
  b->use({});
  a->queue->finish_one();
  b->queue->finish_one();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, FinishedWorkMeansReleaseOnTheSpot) {
  Handle handle = probe.make();
  a->use({handle});
  a->synchronize();
  handle = {};
  EXPECT_EQ(probe.releases(), 1);
}

TEST_F(Timelines, SynchronizeReleasesEverythingThatWaited) {
  for (int i = 0; i < 1000; ++i) a->use({probe.make({.keeps_alive = probe.make()})});
  a->synchronize();
  EXPECT_EQ(probe.releases(), 2000);
}

TEST_F(Timelines, OwnersDroppedOutOfOrderAreReleasedInOrderOfUse) {
  const Probe later;
  Handle first = probe.make();
  a->produce(first);
  a->use({later.make()});
  first = {};
  a->queue->finish_one();
  EXPECT_TRUE(probe.released());
  EXPECT_TRUE(later.held());
}

TEST_F(Timelines, APrivateTimelineIsNotFencedOrPolledWhileNothingWaits) {
  const Handle handle = probe.make();
  for (int i = 0; i < 1000; ++i) a->use({handle});
  EXPECT_EQ(a->queue->records, 0);
  EXPECT_EQ(a->queue->queries, 0);
}

TEST_F(Timelines, AnExposedTimelineMovesOneFenceWhileNothingWaits) {
  const Handle handle = probe.make();
  a->expose();
  for (int i = 0; i < 1000; ++i) a->use({handle});
  EXPECT_EQ(a->queue->queries, 0);
}

TEST_F(Timelines, AnExposedTimelineIsFencedOnlyDuringAnEnqueue) {
  Handle handle = probe.make();
  a->use({handle});
  a->expose();
  EXPECT_EQ(a->queue->records, 1);
  a->use({handle});
  handle = {};
  EXPECT_TRUE(probe.held());
  a->queue->finish_all();
  EXPECT_TRUE(probe.released());
  EXPECT_EQ(a->queue->records, 2);
}

TEST_F(Timelines, LaterEnqueuesCollectWithNoBackgroundThread) {
  // In a child, since the thread cannot be started again.
  EXPECT_EXIT(
      {
        stop_background_collection();
        for (int i = 0; i < 1000; ++i) {
          a->use({probe.make()});
          a->queue->finish_all();
        }
        _exit(probe.releases() > 900 && a->queue->queries < 100 ? 0 : 1);
      },
      testing::ExitedWithCode(0), "");
}

TEST_F(Timelines, ATimelineOutlivesItsWork) {
  Ref<ManualTimeline> timeline = probe.watch(make_owner<ManualTimeline>());
  const auto queue = timeline->queue;
  timeline->use({});
  timeline = {};
  EXPECT_TRUE(probe.held());
  queue->finish_all();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, IsIdleOnceItsWorkHasEndedAndGivesItsFencesBack) {
  Ref<ManualTimeline> timeline = make_owner<ManualTimeline>();
  const auto queue = timeline->queue;
  timeline->use({});
  EXPECT_FALSE(timeline->idle());
  timeline->use({});
  EXPECT_FALSE(timeline->idle());
  queue->finish_all();
  EXPECT_TRUE(timeline->idle());
  timeline = {};
  EXPECT_TRUE(eventually([&] { return queue->discards == 2; }));
}

TEST_F(Timelines, FollowingAnOwnerWaitsForItsUnfinishedUsesElsewhere) {
  const Handle handle = probe.make();
  a->use({});
  a->use({handle});
  b->use({handle});
  b->follow(*handle.owner());
  EXPECT_EQ(b->waits, std::vector<Fence>{2});
}

TEST_F(Timelines, ANewTimelineInheritsNothingFromOneThatHasGone) {
  const Handle handle = probe.make();
  for (const bool produces : {true, false}) {
    const Ref<ManualTimeline> gone = make_owner<ManualTimeline>();
    produces ? gone->produce(handle) : (void)gone->use({handle});
    gone->synchronize();
  }
  a->use({});
  a->use({handle});
  b->use({handle});
  EXPECT_TRUE(b->waits.empty());
}

TEST_F(Timelines, OnlyTheFirstUseElsewhereWaitsAndOnlyForTheProducer) {
  const Handle handle = probe.make();
  a->use({});
  a->produce(handle);
  a->use({handle});
  a->use({});
  b->use({handle});
  b->use({handle});
  EXPECT_EQ(b->waits, std::vector<Fence>{2});
  EXPECT_TRUE(a->waits.empty());
}

TEST_F(Timelines, TheCallerWaitsForAProducerIfItsTimelineCannot) {
  const Handle handle = probe.make();
  a->produce(handle);
  b->can_wait = false;
  const auto use = std::async(std::launch::async, [&] { b->use({handle}); });
  EXPECT_EQ(use.wait_for(20ms), std::future_status::timeout);
  a->queue->finish_all();
  use.wait();
  EXPECT_EQ(b->queue->submitted, 1U);
}

TEST_F(Timelines, EveryDependentOfAnUnreadyOwnerWaitsForIt) {
  const Handle handle = probe.make();
  a->produce(handle);
  const Group first{handle};
  b->use({Group{handle}});
  EXPECT_EQ(b->waits, std::vector<Fence>{1});
}

TEST_F(Timelines, AGroupIsReadyWhenItsMembersAreAndPassesItsStampsOn) {
  const Probe other;
  Handle kept = other.make();
  a->produce(kept);
  b->use({Group{probe.make(), kept}});
  EXPECT_EQ(b->waits, std::vector<Fence>{1});
  a->synchronize();
  kept = {};
  EXPECT_TRUE(probe.held() && other.held());
  b->synchronize();
  EXPECT_EQ(probe.releases() + other.releases(), 2);
}

TEST_F(Timelines, WorkWithoutACommitStampsNothing) {
  Handle handle = probe.make();
  const std::array uses{handle.owner()};
  {
    const Work work(*a, uses);
    EXPECT_TRUE(refuses([&] { return b->use({}); }, {"inside another enqueue"}));
    (void)probe.make();
    EXPECT_EQ(probe.releases(), 0) << "released under the timeline's lock";
  }
  handle = {};
  EXPECT_EQ(probe.releases(), 2);
}

struct Ordered : Owner {
  explicit Ordered(std::atomic<Timeline*>& where, Handle origin = {})
      : Owner(Kind("ordered", {.release = Release::in_order}), std::move(origin)),
        freed_on(where) {}
  void release_on(Timeline& timeline) override { freed_on = &timeline; }
  std::atomic<Timeline*>& freed_on;
};

TEST_F(Timelines, AnInOrderReleaseIsQueuedAtTheDropOrIfExposedAtTheNextEnqueue) {
  b->expose();
  std::atomic<Timeline*> freed_on = nullptr;
  a->produce(probe.watch(make_owner<Ordered>(freed_on)));
  EXPECT_EQ(freed_on, a.get());
  b->produce(probe.watch(make_owner<Ordered>(freed_on)));
  EXPECT_EQ(freed_on, a.get());
  b->use({});
  EXPECT_EQ(freed_on, b.get());
  EXPECT_TRUE(probe.held()) << "what they depend on must wait for the work";
  a->synchronize();
  b->synchronize();
  EXPECT_EQ(probe.releases(), 2);
}

TEST_F(Timelines, TheOriginOfAnInOrderReleaseOutlastsThatRelease) {
  struct Queued : Ordered {
    using Ordered::Ordered;
    void release_on(Timeline& timeline) override {
      ++static_cast<ManualTimeline&>(timeline).queue->submitted;
    }
  };
  b->expose();
  std::atomic<Timeline*> unused = nullptr;
  for (const Ref<ManualTimeline>& timeline : {a, b}) {
    const Probe origin;
    timeline->produce(make_owner<Queued>(unused, origin.make()));
    timeline->use({});
    ASSERT_EQ(timeline->queue->submitted, 3U);
    timeline->queue->finish_one();
    EXPECT_TRUE(origin.held());
    timeline->queue->finish_all();
    EXPECT_TRUE(origin.released());
  }
}

TEST_F(Timelines, AnInOrderReleaseIsFencedEvenIfTheEnqueueThatQueuedItFails) {
  a->expose();
  std::atomic<Timeline*> freed_on = nullptr;
  a->produce(make_owner<Ordered>(freed_on, probe.make()));
  (void)Work(*a, std::span<Owner* const>());
  EXPECT_EQ(freed_on, a.get());
  a->queue->finish_all();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, AnInOrderReleaseDoesNotMoveAReadyFence) {
  a->expose();
  std::atomic<Timeline*> unused = nullptr;
  Handle freed = make_owner<Ordered>(unused, probe.make());
  const Handle product = own(0);
  a->produce(freed);
  a->produce(product);
  const Fence ready = a->queue->submitted;
  freed = {};
  ++a->queue->submitted;  // Another library's work.
  a->use({});
  b->use({product});
  EXPECT_EQ(b->waits, std::vector{ready});
}

TEST_F(Timelines, AWaitEndsThoughAnotherThreadKeepsAnExposedQueueBusy) {
  a->expose();
  const Handle handle = own(0);
  a->use({handle});
  auto wait = std::async(std::launch::async, [&] { wait_until_unused(handle); });
  EXPECT_TRUE(eventually([&] {
    a->queue->finish_up_to(a->use({}) - 1);
    return wait.wait_for(0s) == std::future_status::ready;
  }));
  a->queue->finish_all();
}

TEST_F(Timelines, WaitsThrowForWorkThatFailedAndForNoOther) {
  struct Exhausted : Allocator {
    Exhausted() : Allocator({}) {}
    void* allocate(std::size_t /*bytes*/, void* /*stream*/) override { return nullptr; }
    void deallocate(void* /*data*/, std::size_t /*bytes*/, void* /*stream*/) override {}
  };
  const Handle before = own(0);
  const Handle after = own(0);
  a->use({before});
  a->synchronize();
  a->use({after, probe.make()});
  a->queue->failed = true;
  EXPECT_TRUE(probe.released());
  wait_until_unused(before);
  EXPECT_TRUE(refuses<DeviceError>([&] { wait_until_unused(after); }, {"the queue failed"}));
  EXPECT_THROW((void)MemoryResource(make_owner<Exhausted>()).allocate(1), OutOfMemory);
  EXPECT_TRUE(refuses<DeviceError>(synchronize, {"the queue failed"}));
  synchronize();
}

TEST_F(Timelines, AnInOrderReleaseWaitsForOtherTimelines) {
  std::atomic<Timeline*> freed_on = nullptr;
  Handle handle = probe.watch(make_owner<Ordered>(freed_on));
  a->produce(handle);
  b->use({handle});
  handle = {};
  a->synchronize();
  EXPECT_TRUE(probe.held());
  b->synchronize();
  EXPECT_EQ(probe.releases(), 1);
  EXPECT_EQ(freed_on, nullptr);
}

TEST_F(Timelines, AStallingReleaseWaitsUntilAllIsIdle) {
  a->use({});
  (void)probe.make(
      {.kind = Kind("stalls", {.release = Release::when_idle}), .memory = {.bytes = 10}});
  EXPECT_TRUE(probe.held());
  EXPECT_EQ(pending_bytes(), 10U);
  a->queue->finish_all();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, PendingMemoryCountsOnce) {
  a->use({memory(0, 100), memory(0, 100), memory(50, 100), memory(500, 10)});
  EXPECT_EQ(pending_bytes(), 160U);
}

TEST_F(Timelines, AnEnqueueWaitsWhileTheBudgetIsExceeded) {
  a->use({memory(0, 100)});
  a->use({memory(200, 100)});
  set_pending_budget(150);
  auto enqueue = std::async(std::launch::async, [&] { b->use({}); });
  EXPECT_EQ(enqueue.wait_for(30ms), std::future_status::timeout);
  a->queue->finish_one();
  enqueue.get();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, TheBudgetAdmitsOneOversizedItemAndWhatTheWorkUsesAnyway) {
  set_pending_budget(10);
  a->use({memory(0, 100)});
  a->use({memory(200, 100)});
  a->use({memory(0, 100), memory(200, 100)});
  EXPECT_EQ(pending_bytes(), 200U);
}

TEST_F(Timelines, AForkedChildReleasesNothingOfItsParentsAndIsToldWhy) {
  Handle handle = probe.make();
  const Handle unready = own(0);
  a->use({handle});
  a->produce(unready);
  const pid_t child = fork();
  if (child == 0) {
    handle = {};
    const Probe fresh;
    (void)fresh.make();
    synchronize();  // It must not wait for the parent's work.
    const Handle own_handle = own(0);
    const std::array<std::function<void()>, 8> calls{
        [&] { a->use({}); },
        [&] { a->produce(own_handle); },
        [&] { a->synchronize(); },
        [&] { (void)a->idle(); },
        [&] { a->expose(); },
        [&] { a->follow(*own_handle.owner()); },
        [&] { wait_until_unused(unready); },
        [&] { make_owner<ManualTimeline>()->use({unready}); }};
    const bool refused = std::ranges::all_of(
        calls, [](const auto& call) { return static_cast<bool>(refuses(call, {"fork()"})); });
    _exit(refused && probe.releases() == 0 && fresh.releases() == 1 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tenure::test
