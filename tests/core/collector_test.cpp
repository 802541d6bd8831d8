#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "tests/core/manual_timeline.hpp"

namespace tenure::test {
namespace {

using Collector = Test;

bool is_blocked(int signal) {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return sigismember(&blocked, signal) == 1;
}

TEST_F(Collector, ItsThreadTakesNoSignalsAndLeavesTheCallersAlone) {
  const Probe probe;
  std::atomic<bool> blocked = false;
  const Ref<ManualTimeline> timeline = make_owner<ManualTimeline>();
  timeline->use({own(0, [&](int) {
    blocked = is_blocked(SIGINT);
    probe.count();
  })});
  timeline->queue->finish_all();
  EXPECT_TRUE(probe.released());
  EXPECT_TRUE(blocked);
  EXPECT_FALSE(is_blocked(SIGINT));
}

TEST_F(Collector, OneCallReleasesAllThatHasFinishedWithNoBackgroundThread) {
  // In a child, since the thread cannot be started again.
  const auto scenario = [] {
    stop_background_collection();
    const Probe probe;
    const std::array timelines{make_owner<ManualTimeline>(), make_owner<ManualTimeline>(),
                               make_owner<ManualTimeline>()};
    Handle handle = probe.make();
    for (const auto& timeline : timelines) timeline->use({handle});
    handle = {};
    for (const auto& timeline : timelines) timeline->queue->finish_all();
    const int before = probe.releases();
    collect();
    _exit(before == 0 && probe.releases() == 1 ? 0 : 1);
  };
  EXPECT_EXIT(scenario(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tenure::test
