#include "modules/support/background.hpp"

#include <csignal>
// Last, because it imports.
#include "tests/support/test.hpp"

namespace tenure::test {
namespace {

using support::Background;

TEST(Background, PollsUntilNothingIsLeftAndAgainWhenRoused) {
  std::atomic<int> due = 0;
  std::atomic<int> polls = 0;
  const auto poll = [&] {
    ++polls;
    return due > 0 ? Background::Backlog::due : Background::Backlog::none;
  };
  Background background(poll, [&] { return due.exchange(0) > 0; }, [] {});
  for (int round = 0; round < 3; ++round) {
    due = 1;
    EXPECT_TRUE(background.rouse());
    EXPECT_TRUE(eventually([&] { return due == 0; }));
  }
  const int before = polls;
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_LE(polls, before + 2) << "it sleeps";
  background.stop();
  EXPECT_FALSE(background.rouse());
}

TEST(Background, BlocksTheProgramsSignalsButNotFaults) {
  static sigset_t blocked;
  static std::atomic<bool> has_rung;
  has_rung = false;
  Background background([] { return Background::Backlog::none; }, [] { return false; }, [] {});
  EXPECT_TRUE(background.set_alarm({}, [] {
    pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
    has_rung = true;
  }));
  ASSERT_TRUE(eventually([] { return has_rung.load(); }));
  EXPECT_EQ(sigismember(&blocked, SIGINT), 1);
  EXPECT_EQ(sigismember(&blocked, SIGSEGV), 0);
  background.stop();
}

TEST(Background, RingsEachAlarmOnceWhenItIsDue) {
  static std::atomic<int> rings;
  rings = 0;
  Background background([] { return Background::Backlog::none; }, [] { return false; }, [] {});
  EXPECT_TRUE(background.set_alarm(std::chrono::hours(1), [] { rings += 100; }));
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(background.set_alarm(std::chrono::milliseconds(20), [] { ++rings; }));
  EXPECT_TRUE(eventually([] { return rings != 0; }));
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(20));
  background.stop();
  EXPECT_EQ(rings, 1);
  EXPECT_FALSE(background.set_alarm({}, [] {}));
}

}  // namespace
}  // namespace tenure::test
