/// Where runs end, and what that does for sequences that vary.
#include "modules/device/backend/run_cutter.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using Runs = std::vector<std::string>;

/// Each letter is a kernel.
Runs cut(const std::string& commands) {
  detail::RunCutter cutter;
  Runs runs(1);
  for (const char name : commands) {
    if (cutter.cuts_before(name)) {
      cutter.end_run();
      runs.emplace_back();
    }
    cutter.add(name);
    runs.back() += name;
  }
  return runs;
}

std::string times(int count, const std::string& part) {
  std::string all;
  while (count-- != 0) all += part;
  return all;
}

std::vector<std::size_t> lengths(const Runs& runs) {
  std::vector<std::size_t> all;
  for (const std::string& run : runs) all.push_back(run.size());
  return all;
}

const std::string layer = "nmmmrtmanmmsma";

TEST(Cuts, StartShortAndGrowByWholePeriods) {
  EXPECT_EQ(lengths(cut("e" + times(12, layer) + "nmpp")),
            (std::vector<std::size_t>{9, 14, 42, 56, 52}));
  EXPECT_EQ(lengths(cut(times(200, "k"))), (std::vector<std::size_t>{8, 24, 64, 64, 40}));
}

TEST(Cuts, StayAtTheSamePlaceInEachLayerAfterAnExtraKernel) {
  for (std::size_t at = 20; at < 100; ++at) {
    const Runs runs = cut(("e" + times(20, layer)).insert(at, "x"));
    for (std::size_t i = 1; i < runs.size(); ++i)
      EXPECT_EQ(runs[i][0], 'n') << at << ": " << runs[i];
  }
}

TEST(Cuts, FallBetweenLayersThatVary) {
  std::minstd_rand random(1);  // NOLINT(*-msc51-cpp, *-random-generator-seed): it must repeat.
  std::string commands;
  for (int i = 0; i < 500; ++i) {
    commands += "abcdefg";
    for (auto left = 1 + random() % 4; left != 0; --left)
      commands += static_cast<char>('1' + random() % 8);
  }
  const Runs runs = cut(commands);
  EXPECT_EQ(std::ranges::count(runs, 'a', [](const std::string& run) { return run[0]; }),
            runs.size());
  EXPECT_GT(runs.size(), 450U);
}

TEST(Cuts, BoundEveryRun) {
  std::minstd_rand random(1);  // NOLINT(*-msc51-cpp, *-random-generator-seed): it must repeat.
  for (const unsigned names : {1, 2, 5, 40, 120}) {
    std::string commands;
    while (commands.size() < 3000) commands += static_cast<char>(1 + random() % names);
    const std::vector<std::size_t> all = lengths(cut(commands));
    EXPECT_LE(all.front(), 32U);
    EXPECT_LE(std::ranges::max(all), 64U);
    EXPECT_GE(*std::min_element(all.begin(), all.end() - 1), 8U);
  }
}

using Sequences = CudaTest;

TEST_F(Sequences, ReplayFromARunsSecondSightingInOneLongBatch) {
  const Batch scope(stream);
  for (int turn = 0; turn < 3; ++turn) {
    for (int i = 0; i < 5; ++i) stream.launch(kernel("nothing"), {});
    (void)stream.done();
    EXPECT_EQ(stream.batch_statistics().replayed, 5U * turn);
  }
}

TEST_F(Sequences, ThatVaryAtRandomNeedFewExecutables) {
  const Buffer state = ints({0});
  const Buffer one = ints({1});
  std::minstd_rand random(1);  // NOLINT(*-msc51-cpp, *-random-generator-seed): it must repeat.
  unsigned expected = 0;
  for (int step = 0; step < 20; ++step) {
    const Batch scope(stream);
    for (int each = 0; each < 24; ++each) {
      stream.launch(kernel("assign"), {}, one, 1, 1);
      for (int i = 0; i < 6; ++i) stream.launch(kernel("nothing"), {});
      // The two kernels have other parameters, and take each other's place by a patch.
      for (auto left = 1 + random() % 4; left != 0; --left) {
        const bool mixes = random() % 2 == 0;
        mixes ? stream.launch(kernel("mix"), {}, state, one, 3, 1)
              : stream.launch(kernel("add"), {}, state, one, 1);
        expected = mixes ? 31 * expected + 4 : expected + 1;
      }
    }
  }
  EXPECT_EQ(read(state), Ints{static_cast<int>(expected)});
  const BatchStatistics all = stream.batch_statistics();
  EXPECT_LT(all.built, 30U);
  EXPECT_LT(all.direct, all.replayed / 10);
}

TEST_F(Sequences, NeverPatchAKernelIntoOneThatBringsItsOwnCluster) {
  if (!device.properties().has_clusters) GTEST_SKIP() << "needs clusters";
  const Buffer blocks = ints({0});
  for (const bool pair : {true, true, false, false, true, false}) {
    batch(stream, [&] {
      stream.launch(kernel("nothing"), {});
      stream.launch(kernel(pair ? "measure_pair" : "measure_cluster"), {.grid = 2}, blocks);
    });
    EXPECT_EQ(read(blocks), Ints{pair ? 2 : 1});
  }
}

}  // namespace
}  // namespace tenure::test
