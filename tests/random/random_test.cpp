/// Random programs give the bytes of a model on the CPU, by every route to the driver.
/// TENURE_TEST_PROGRAMS sets how many run, and TENURE_TEST_SEED the seed of the first.
#include "tests/random/runner.hpp"

namespace tenure::test::programs {
namespace {

unsigned setting(const char* variable, unsigned otherwise) {
  const std::string given = support::environment(variable);
  return given.empty() ? otherwise : static_cast<unsigned>(std::stoul(given));
}

using RandomPrograms = CudaTest;

TEST_F(RandomPrograms, GiveTheModelsBytesOnEveryRoute) {
  const bool simulated = simulator() != nullptr;
  const unsigned count = setting("TENURE_TEST_PROGRAMS", simulated ? 150 : 5000);
  const unsigned first = setting("TENURE_TEST_SEED", 1);
  const std::size_t most_bytes = simulated ? 20000 : 5 * mebibyte;
  const auto adopt_stream = [this] { return Stream::adopt(device, raw_stream()); };

  Coverage coverage;
  const Library kernels = load_kernels();
  const Library early_kernels = load_early_kernels();
  std::vector<Workbench> benches;
  while (benches.size() < (simulated ? 2 : 8)) {
    benches.emplace_back(device, kernels, early_kernels, most_bytes, coverage);
  }

  std::atomic<unsigned> next{first};
  std::mutex mutex;
  std::map<unsigned, std::string> failures;
  const auto work = [&](const Workbench& bench) {
    for (unsigned seed = next++; seed < first + count; seed = next++) {
      const std::string failure = run(bench, generate(seed, most_bytes), adopt_stream);
      const std::scoped_lock lock(mutex);
      if (!failure.empty()) failures[seed] = failure;
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(benches.size());
  for (const Workbench& bench : benches) threads.emplace_back(work, std::cref(bench));
  threads.clear();

  if (!failures.empty()) {
    const auto& [seed, failure] = *failures.begin();
    const auto outcome = [&](const Program& each) { return run(benches[0], each, adopt_stream); };
    const Program shortest = shrink(generate(seed, most_bytes),
                                    [&](const Program& each) { return !outcome(each).empty(); });
    FAIL() << failures.size() << " of " << count << " programs failed. With seed " << seed << ", "
           << failure << ". Shrunk, " << outcome(shortest) << ":\n"
           << to_string(shortest);
  }
  if (count < 150) return;  // Too few to be sure of meeting everything.
  EXPECT_GT(coverage.replayed, count);
  EXPECT_GT(coverage.patched, count / 2);
  EXPECT_GT(coverage.captured, count / 4);
  EXPECT_GT(coverage.built_after_eviction, 0U);
  EXPECT_GT(coverage.changed, count / 10);
  EXPECT_GT(coverage.updated, count / 2);
  EXPECT_GT(coverage.exceptions, count / 10);
}

TEST(Shrinking, LeavesOnlyWhatTheFailureNeeds) {
  const auto fails = [](const Program& program) {
    for (const Loop& loop : program.loops) {
      for (const Iteration& iteration : loop.iterations) {
        if (std::ranges::count(iteration.commands, 2U, &Command::width) != 0) return true;
      }
    }
    return false;
  };
  unsigned seed = 1;
  while (!fails(generate(seed, 20000))) ++seed;
  const Program shortest = shrink(generate(seed, 20000), fails);
  ASSERT_EQ(shortest.loops.size(), 1U);
  ASSERT_EQ(shortest.loops[0].iterations.size(), 1U);
  EXPECT_EQ(shortest.loops[0].iterations[0].commands.size(), 1U);
  EXPECT_TRUE(mentions(to_string(shortest), {"plain streams", ".fill(", "bytes, value"}));
}

}  // namespace
}  // namespace tenure::test::programs
