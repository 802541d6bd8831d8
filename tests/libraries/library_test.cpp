/// NVIDIA's libraries in batches and captures. The CUDA runtime opens the real driver, so nothing
/// here runs on the simulated one.
#include "tests/libraries/steps.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

struct Case {
  const char* library;
  /// How many of a step's four commands come from an executable, once the batches have settled.
  std::size_t replayed = 4;
  std::size_t captured = 0;
  bool can_be_captured = true;
};

/// Loads the kernels before the fixture starts to look for owners that a test leaves behind.
template <class Fixture>
class WithKernels : public Fixture {
 public:
  static void SetUpTestSuite() {
    if (Device::cuda_count() != 0) steps::load_kernels();
  }
};

class Libraries : public WithKernels<CudaTest>, public testing::WithParamInterface<Case> {};

TEST_P(Libraries, GiveTheBitsOfPlainCallsInBatchesAndCaptures) {
  constexpr int turns = 8;
  const cu::Stream queue(to_c(stream));
  const steps::Step step = steps::make(GetParam().library, cu::Device(to_c(device)), queue);
  const auto result_of = [&](const steps::Step& each) {
    const cu::Tensor state = queue.empty<float>({steps::size});
    queue.zero(state);
    for (int turn = 0; turn < turns; ++turn) each(state, turn);
    return queue.download<float>(state);
  };
  const std::vector<float> plain = result_of(step);
  EXPECT_TRUE(std::ranges::all_of(plain, [](float each) { return std::isfinite(each); }));

  for (const bool parallel : {false, true}) {
    BatchStatistics before;
    const auto in_a_batch = [&](const cu::Tensor& state, int turn) {
      before = stream.batch_statistics();
      cu::batch(queue, [&] { step(state, turn); }, {.parallel = parallel});
    };
    EXPECT_TRUE(result_of(in_a_batch) == plain) << parallel;
    const BatchStatistics after = stream.batch_statistics();
    EXPECT_EQ(after.replayed + after.patched - before.replayed - before.patched,
              GetParam().replayed);
    EXPECT_LE(after.captured - before.captured, GetParam().captured);
  }
  if (!GetParam().can_be_captured) return;
  const auto captured = [&](const cu::Tensor& state, int turn) {
    queue.launch(cu::capture(queue, [&] { step(state, turn); }).instantiate());
  };
  EXPECT_TRUE(result_of(captured) == plain);
}

INSTANTIATE_TEST_SUITE_P(Nvidia, Libraries,
                         testing::Values(Case{"Cublas"}, Case{"CublasNoWorkspace"},
                                         Case{.library = "CublasChanging", .captured = 1},
                                         Case{"CublasLt"}, Case{"CublasLtNoWorkspace"},
                                         Case{"Cusparse"}, Case{"Cufft"},
                                         Case{"CufftWithNewPlans", 4, 0, false}, Case{"Cub"},
                                         Case{"Chevrons"}, Case{"Thrust", 2},
                                         Case{"CublasResultOnHost", 2, 0, false},
                                         Case{"ChevronsThatWait", 2, 0, false}),
                         [](const auto& each) { return each.param.library; });

using RawCallsInABatch = WithKernels<CheckedTest>;

TEST_F(RawCallsInABatch, AreReportedByTheCheck) {
  steps::intrude("cublas", cu::Device(to_c(device)), cu::Stream(to_c(stream)));
  EXPECT_TRUE(reported({"overtook"}));
  steps::intrude("synchronize", cu::Device(to_c(device)), cu::Stream(to_c(stream)));
  EXPECT_TRUE(reported({"cudaDeviceSynchronize"}));
}

}  // namespace
}  // namespace tenure::test
