/// Include it last: it imports.
#pragma once

#include "modules/support/local_ranks.hpp"
#include "tests/support/cuda.hpp"

namespace tenure::test {

#define NEEDS_SIMULATOR() \
  if (simulator() == nullptr) GTEST_SKIP() << "needs the simulated NCCL"

/// Skips without NCCL too.
class WithNccl : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    try {
      (void)Communicator::create_id();
    } catch (const Unavailable& error) {
      if (!support::environment("TENURE_REQUIRE_GPU").empty()) FAIL() << error.what();
      GTEST_SKIP() << "needs NCCL: " << error.what();
    }
  }

  [[nodiscard]] Tensor up(const Ints& values) const { return stream.upload(values); }
  [[nodiscard]] Ints down(const Tensor& tensor) const { return stream.download<int>(tensor); }
};

/// The test's body runs in two processes on one GPU.
class TwoRanks : public WithNccl {
 protected:
  void SetUp() override {
    WithNccl::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (support::environment("RANK") != "1") {
      const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
      others.emplace(2, 1,
                     std::vector<std::string>{
                         text("--gtest_filter={}.{}", test.test_suite_name(), test.name()),
                         "--gtest_brief=1"});
    }
    world = connect(std::chrono::seconds(60));
    rank = world.rank();
  }

  void TearDown() override {
    world = {};
    WithNccl::TearDown();
    if (others) {
      EXPECT_TRUE(others->wait()) << "the test has failed on rank 1";
    }
  }

  /// NCCL's first call sets up connections, which can wait for the device. That is over with.
  [[nodiscard]] Communicator connect(std::chrono::duration<double> timeout) const {
    Communicator made = Communicator::from_environment(
        device, {.start_timeout = std::chrono::seconds(60), .timeout = timeout});
    const Tensor one = up({1});
    made.all_reduce(stream, one, one);
    EXPECT_EQ(down(one), Ints{2});
    return made;
  }

  /// `first` on rank 0, and `second` on rank 1.
  [[nodiscard]] Ints by_rank(const Ints& first, const Ints& second) const {
    return rank == 0 ? first : second;
  }

  /// Rank 1 makes no more calls, and is killed.
  void lose_rank_1() {
    std::this_thread::sleep_for(std::chrono::milliseconds(others ? 100 : 60'000));
    if (others) others->kill_others();
  }

  /// Long enough for a GPU that two processes take turns on.
  static std::chrono::milliseconds short_limit() {
    return std::chrono::milliseconds(simulator() != nullptr ? 1500 : 3000);
  }

  std::optional<support::LocalRanks> others;
  Communicator world;
  int rank = 0;
};

}  // namespace tenure::test
