/// CUDA code as people have written it, through <tenure/cu.hpp>.
#include "tests/libraries/chevrons.hpp"
// Last, because they import.
#include "tests/support/cuda.hpp"
#include "tests/support/shell.hpp"

namespace tenure::test {
namespace {

cu::Device gpu() { return cu::Device::cuda(0); }

using Porting = CudaTest;
using CheckedPorting = CheckedTest;

TEST_F(Porting, LaunchTakesWhatChevronsTake) {
  const Ints expected{128, 24, 300, 3, 13, 5, 7, 7, 32, 9, 10, 'a'};
  EXPECT_EQ(chevrons::launch_all_kinds(gpu().create_stream(), false), expected);
  EXPECT_EQ(chevrons::launch_all_kinds(gpu().create_stream(), true), expected);
}

TEST_F(Porting, VariablesAreNamedByTheirSymbols) {
  const cu::Stream queue = gpu().create_stream();
  EXPECT_EQ(chevrons::use_symbols(queue), (Ints{433, 31}));
  EXPECT_TRUE(refuses<cu::Error>([&] { chevrons::name_a_host_variable(queue); }, {"__constant__"}));
}

TEST_F(Porting, OrderedStreamsFollowAConstant) {
  const cu::Stream writer = gpu().create_stream({.ordered = true});
  const cu::Stream reader = gpu().create_stream({.ordered = true});
  int* const seen = reader.malloc<int>(1);
  chevrons::read_constant(reader, seen);
  chevrons::write_constant(writer, 1);
  Gate gate(from_c<Stream>(writer.get()));
  chevrons::write_constant(writer, 2);
  chevrons::read_constant(reader, seen);
  settle();
  gate.open();
  EXPECT_EQ(reader.download<int>(cu::buffer_of(seen)), Ints{2});
  cu::free(seen);
}

TEST_F(CheckedPorting, TheCheckReportsOnlyAKernelThatReadsTheConstant) {
  const cu::Stream writer = gpu().create_stream();
  const cu::Stream reader = gpu().create_stream();
  int* const seen = reader.malloc<int>(1);
  chevrons::write_constant(writer, 1);
  chevrons::ignore_constant(reader, seen);
  EXPECT_EQ(take_errors(), std::vector<std::string>());
  chevrons::read_constant(reader, seen);
  EXPECT_TRUE(reported({"copy_constant", "reads 8 bytes", "a fill"}));
  cu::check_races(false);
  cu::free(seen);
}

TEST_F(Porting, TheRuntimesMemoryIsRegisteredAndReleasedOnce) {
  static std::atomic<int> releases;
  releases = 0;
  EXPECT_EQ(chevrons::use_runtime_memory(gpu(), gpu().create_stream(), [] { ++releases; }),
            (Ints{2, 3, 4}));
  cu::synchronize();
  EXPECT_EQ(releases, 3);
}

TEST_F(Porting, StreamZeroIsThePerThreadStreamInCodeThatIsCompiledSo) {
  EXPECT_EQ(chevrons::capture_default_stream(gpu()), Ints{3});
}

TEST_F(Porting, TheManualsPortGivesTheSameBitsAndIsCleanUnderTheCheck) {
  const Outcome before = run("$HERE/fixtures/porting_before");
  ASSERT_EQ(before.status, 0) << before.output;
  ASSERT_EQ(std::ranges::count(before.output, '\n'), 100);
  ASSERT_EQ(before.output.find("nan"), std::string::npos);
  for (const char* settings : {"", "TENURE_CHECK=1 TENURE_LEAK_REPORT=1", "TENURE_BATCH=0"}) {
    const Outcome after = run(text("{} $HERE/../examples/porting_after", settings));
    EXPECT_EQ(after.status, 0);
    EXPECT_EQ(after.output, before.output) << settings;
  }
}

TEST_F(Porting, TheManualsPortFailsUnderTheCheckWithoutAWait) {
  const Outcome outcome = run("TENURE_CHECK=1 $HERE/fixtures/porting_without_wait");
  EXPECT_EQ(outcome.status, 66);
  EXPECT_TRUE(mentions(outcome.output, {"argument 1 of 'measure'", "argument 0 of 'activate'",
                                        "make stream 'monitor' wait for stream 'compute'"}));
}

}  // namespace
}  // namespace tenure::test
