/// How ordered streams and the race check count a kernel's use of `__device__` variables.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

/// The simulated driver knows kernels by their names, and takes every variable for four ints.
constexpr const char* source = R"(
    __device__ int flag[4];
    __device__ int other[4];
    const __device__ int table[4] = {1, 2, 3, 4};
    __constant__ int setting[4];
    __device__ __noinline__ void raise_flag() { flag[0] = 1; }
    extern "C" __global__ void nothing() {
      for (const long long start = clock64(); clock64() - start < 4000000;) {}
      raise_flag();
    }
    extern "C" __global__ void locate(int* to) { *to = flag[0]; }
    extern "C" __global__ void read_late(int* to, const int* from) { *to = other[0]++ + *from; }
    extern "C" __global__ void assign(int* to, int value, int n) {
      *to = table[n] + setting[n] + int(sinf(value));
    })";

class Variables : public CheckedTest {
 protected:
  void SetUp() override {
    CheckedTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    first = device.create_stream({.ordered = true});
    second = device.create_stream({.ordered = true});
    code = compile(Source::cuda(source), {.target = device});
    writer = code.kernel("nothing");
    reader = code.kernel("locate");
    x = ints({0});
    y = ints({0});
  }

  void TearDown() override {
    first = second = {};
    code = {};
    writer = reader = {};
    x = y = {};
    CheckedTest::TearDown();
  }

  /// Whether `later` waits while `earlier` is held up on the first stream.
  bool waits(const std::function<void()>& earlier, const std::function<void()>& later) const {
    synchronize();
    const Gate gate(first);
    earlier();
    later();
    for (int look = 0; look < 50; ++look) {
      if (second.done()) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }

  bool waits_for_the_writer(const std::function<void()>& later) const {
    return waits([&] { first.launch(writer, {}); }, later);
  }

  Stream first;
  Stream second;
  Code code;
  Kernel writer;
  Kernel reader;
  Buffer x;
  Buffer y;
};

TEST_F(Variables, AKernelOnAnotherOrderedStreamSeesTheWrite) {
  if (simulator() != nullptr) GTEST_SKIP() << "the simulated driver's kernels have no variables";
  first.launch(writer, {});
  second.launch(reader, {}, x);
  second.synchronize();
  EXPECT_EQ(read(x), Ints{1});
}

TEST_F(Variables, OrderTheKernelsThatReferToThemInCodeOfAnyForm) {
  const auto built = [&](CompileOptions options) {
    options.target = device;
    return compile(Source::cuda(source), options);
  };
  for (const Library& library :
       {code.library(), device.load(code.bytes()), built({.format = Format::ptx}).library(),
        link({built({.relocatable = true})}, {.target = device}).library()}) {
    writer = library.kernel<void()>("nothing");
    reader = library.kernel("locate");
    const Kernel unrelated = library.kernel("read_late");
    EXPECT_TRUE(waits_for_the_writer([&] { second.launch(reader, {}, x); }));
    EXPECT_FALSE(waits_for_the_writer([&] { second.launch(unrelated, {}, x, y); }));
  }
}

TEST_F(Variables, OrderACopyEvenIfTheyAreHandedOutAfterTheLaunch) {
  const Kernel unrelated = code.kernel("read_late");
  EXPECT_TRUE(waits_for_the_writer([&] { second.copy(x, code.global("flag").subbuffer(0, 4)); }));
  EXPECT_FALSE(waits_for_the_writer([&] { second.launch(unrelated, {}, x, y); }));
}

TEST_F(Variables, ThatCannotChangeOrderNoKernels) {
  const Kernel looks_up = code.kernel("assign");
  const Buffer setting = code.global("setting");
  const auto later = [&] { second.launch(looks_up, {}, y, 1, 1); };
  EXPECT_FALSE(waits([&] { first.launch(looks_up, {}, x, 1, 1); }, later));
  EXPECT_TRUE(waits([&] { first.fill(setting, 1); }, later));
}

TEST_F(Variables, AreOnlyReadIfReadsSaysSo) {
  const Buffer flag = code.global("flag");
  for (const Handle& said : {Handle(reads(flag)), Handle(reads(reader))}) {
    const auto later = [&] { second.launch(reader, {.retain = said}, y); };
    EXPECT_FALSE(waits([&] { first.launch(reader, {.retain = said}, x); }, later));
    EXPECT_TRUE(waits_for_the_writer(later));
  }
}

TEST_F(Variables, AreStillWrittenIfTheyAreAlsoPassedForAConstPointer) {
  const Kernel counts = code.kernel("read_late");
  const Buffer other = code.global("other");
  EXPECT_TRUE(waits([&] { first.launch(counts, {}, x, other); },
                    [&] { second.launch(counts, {}, y, other); }));
}

TEST_F(Variables, AreWrittenByEachNodeOfAReplayThatDoesNotSayOtherwise) {
  const LaunchOptions only_reads{.retain = reads(code.global("flag"))};
  const auto later = [&] { second.launch(reader, only_reads, y); };
  const Graph graph(device);
  graph.launch(reader, only_reads, x);
  const Executable reading = graph.instantiate();
  graph.launch(reader, {}, x);
  graph.launch(reader, only_reads, x);
  const Executable writing = graph.instantiate();
  const Graph outer(device);
  outer.embed(graph);
  const Executable embedding = outer.instantiate();
  EXPECT_FALSE(waits([&] { first.launch(reading); }, later));
  EXPECT_TRUE(waits([&] { first.launch(writing); }, later));
  EXPECT_TRUE(waits([&] { first.launch(embedding); }, later));
}

TEST_F(Variables, BecomeAnEdgeInACapture) {
  const Graph graph = capture(first, [&] {
    first.launch(writer, {});
    second.launch(reader, {}, x);
  });
  const std::vector<Node> nodes = graph.nodes();
  ASSERT_EQ(nodes.size(), 2U);
  EXPECT_EQ(nodes[1].dependencies(), std::vector{nodes[0]});
}

TEST_F(Variables, GiveNoReportOfAWriteThatIsOnlyAssumed) {
  const Buffer flag = code.global("flag");
  const Stream side = device.create_stream();
  stream.launch(reader, {}, x);
  side.launch(reader, {}, y);
  EXPECT_TRUE(take_errors().empty());
  side.launch(writer, {.retain = writes(flag)});
  EXPECT_TRUE(reported({"'nothing'", "'locate'"}));
}

}  // namespace
}  // namespace tenure::test
