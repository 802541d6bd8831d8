/// Which launches that ask to be programmatic may really start early.
#include <bit>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

/// The simulated driver knows kernels by their names. Only `add` has a wait, and `saxpy` one that
/// comes after its read.
constexpr const char* followers = R"(
    __device__ __noinline__ void wait() {
    #if __CUDA_ARCH__ >= 900
      asm volatile("griddepcontrol.wait;" ::: "memory");
    #endif
    }
    extern "C" __global__ void add(int* to, const volatile int* from, int) { wait(); *to = *from; }
    extern "C" __global__ void mix(int* to, const volatile int* from, int, int) { *to = *from; }
    extern "C" __global__ void saxpy(float, const volatile float* from, float* to, int) {
      *to = *from;
      wait();
    })";

class Programmatic : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (device.properties().architecture < 90) GTEST_SKIP() << "needs compute capability 9.0";
  }

  [[nodiscard]] Library built(CompileOptions options) const {
    if (options.target.architecture.empty()) options.target = device;
    return device.load(compile(Source::cuda(followers), options).bytes());
  }

  /// Runs `read_late` and then `follower` as programmatic, by every route, and expects the follower
  /// to see the late write. Returns the early starts, which only the simulated driver counts.
  template <class... Numbers>
  long early_starts(const Kernel& follower, Numbers... numbers) const {
    const Buffer one = ints({1});
    const Buffer late = ints({0});
    const Buffer seen = ints({0});
    const auto both = [&](const auto& on) {
      on.fill(late, 0);
      on.fill(seen, 0);
      on.launch(kernel("read_late"), {}, late, one);
      on.launch(follower, {.programmatic = true}, seen, late, numbers...);
    };
    const long before = driver_calls("early start");
    both(stream);
    EXPECT_EQ(read(seen), Ints{1}) << "on a stream";
    for (int turn = 0; turn < 3; ++turn) {
      batch(stream, [&] {
        for (int filler = 0; filler < 4; ++filler) stream.launch(kernel("nothing"), {});
        both(stream);
      });
      EXPECT_EQ(read(seen), Ints{1}) << "in a batch";
    }
    stream.launch(capture(stream, [&] { both(stream); }).instantiate());
    EXPECT_EQ(read(seen), Ints{1}) << "in a capture";
    const Graph graph(device);
    both(graph);
    stream.launch(graph.instantiate());
    EXPECT_EQ(read(seen), Ints{1}) << "in a graph";
    return driver_calls("early start") - before;
  }
};

TEST_F(Programmatic, IsOrdinaryIfTheWaitWasCompiledOut) {
  const Library old = built({.target = "sm_80", .format = Format::ptx});
  EXPECT_EQ(early_starts(old.kernel("add"), 1), 0);
  const Kernel borrowed = Kernel::borrow(device, old.kernel("add").native(), old);
  EXPECT_EQ(early_starts(borrowed, 1), 0);
}

TEST_F(Programmatic, IsOrdinaryIfOnlyAnotherKernelHasAWait) {
  EXPECT_EQ(early_starts(built({}).kernel("mix"), 0, 1), 0);
  EXPECT_EQ(early_starts(built({.format = Format::ptx}).kernel("mix"), 0, 1), 0);
}

TEST_F(Programmatic, StartsEarlyIfTheKernelOrAFunctionThatItCallsWaits) {
  for (const CompileOptions& options :
       {CompileOptions{}, {.format = Format::ptx}, {.relocatable = true}}) {
    const Kernel typed = built(options).kernel<void(int*, const int*, int)>("add");
    EXPECT_GE(early_starts(typed, 1), simulator() != nullptr ? 4 : 0);
  }
}

TEST_F(Programmatic, OvertakesNoWaitForAnotherStreamInACapture) {
  const Kernel reads_first = built({}).kernel("saxpy");
  for (const bool ordered : {true, false}) {
    const Stream first = device.create_stream({.ordered = ordered});
    const Stream second = device.create_stream({.ordered = ordered});
    const Buffer one = ints({std::bit_cast<int>(1.0F)});
    const Buffer late = ints({0});
    const Buffer seen = ints({0});
    const long before = driver_calls("early start");
    const Graph graph = capture(first, [&] {
      first.launch(kernel("read_late"), {}, late, one);
      if (!ordered) second.wait(first);
      second.launch(reads_first, {.programmatic = true}, 1.0F, late, seen, 1);
      if (!ordered) first.wait(second);
    });
    EXPECT_EQ(driver_calls("early start"), before);
    stream.launch(graph.instantiate());
    EXPECT_EQ(read(seen), read(one));
  }
}

}  // namespace
}  // namespace tenure::test
