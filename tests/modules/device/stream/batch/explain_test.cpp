/// A batch says why its commands went directly, and the check reports what overtakes them.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using Causes = CudaTest;

TEST_F(Causes, AddUpToTheCommandsThatWentDirectly) {
  const Buffer word = ints({0});
  const auto launch = [&](int times) {
    for (int i = 0; i < times; ++i) stream.launch(kernel("nothing"), {});
  };
  batch(stream, [&] {
    launch(1);
    for (int i = 0; i < 2; ++i) stream.enqueue({word}, [](void*) {});
    launch(3);
    for (int i = 0; i < 4; ++i) stream.launch(kernel("nothing"), {.cooperative = true});
    for (int i = 0; i < 5; ++i) stream.invoke([](void*) {});
    (void)stream.record();
    (void)stream.native();
    launch(6);
  });
  launch(1);
  const BatchStatistics all = stream.batch_statistics();
  const DirectCauses& why = all.why_direct;
  EXPECT_EQ((std::array{why.short_run, why.enqueued, why.new_run, why.unsuitable, why.not_captured,
                        why.exposed_stream, why.batching_off, all.direct}),
            (std::array<std::size_t, 8>{1, 2, 3, 4, 5, 6, 0, 21}));
}

TEST_F(Causes, IncludeTheVariableThatTurnsBatchesOff) {
  setenv("TENURE_BATCH", "0", 1);
  const Stream plain = device.create_stream();
  unsetenv("TENURE_BATCH");
  const Buffer word = ints({0});
  const Current current(device);
  void* queue = nullptr;
  plain.enqueue({word}, [&](void* native) { queue = native; });
  for (int turn = 0; turn < 3; ++turn) {
    const Batch scope(plain);
    for (int i = 0; i < 4; ++i) plain.launch(kernel("assign"), {}, word, 1, 1);
    RAW(cuMemsetD32Async, word.native<CUdeviceptr>(), 10, 1, static_cast<CUstream>(queue));
  }
  EXPECT_EQ(plain.download<int>(word), Ints{10});
  EXPECT_EQ(plain.batch_statistics().why_direct.batching_off, 12U);
}

class Intruders : public CheckedTest {
 protected:
  /// The handle, as a library that was bound to the stream inside `enqueue` keeps it.
  [[nodiscard]] CUstream kept_handle() const {
    void* queue = nullptr;
    stream.enqueue({}, [&](void* native) { queue = native; });
    return static_cast<CUstream>(queue);
  }
};

TEST_F(Intruders, WorkOnTheStreamIsReportedAndStillRuns) {
  const Buffer word = ints({1});
  const Buffer other = ints({0});
  const Current current(device);
  for (const bool exposed : {false, true}) {
    stream.set_label(exposed ? "exposed" : "private");
    CUstream queue = exposed ? stream.native<CUstream>() : kept_handle();
    stream.zero(other);
    const auto body = [&] {
      stream.launch(kernel("assign"), {}, word, 10, 1);
      RAW(cuMemsetD32Async, other.native<CUdeviceptr>(), 5, 1, queue);
      stream.launch(kernel("assign"), {}, stream.allocate(exposed ? 4 : 4000), 10, 1);
    };
    batch(stream, body, {.exclusive = true});
    EXPECT_TRUE(reported({"check: ", stream.label(), "overtook", "invoke or enqueue"}));
    EXPECT_EQ(read(other), Ints{5});
    EXPECT_EQ(read(word), Ints{10});
  }
}

TEST_F(Intruders, AWaitThatMissesTheRunIsReported) {
  const Buffer word = ints({1});
  const Current current(device);
  CUstream queue = kept_handle();
  batch(stream, [&] {
    stream.launch(kernel("assign"), {}, word, 10, 1);
    EXPECT_NE(RAW_CALL(cuStreamSynchronize, queue), CUDA_SUCCESS);
  });
  EXPECT_TRUE(reported({"check: ", "cudaDeviceSynchronize"}));
  EXPECT_EQ(read(word), Ints{10});
  if (simulator() != nullptr) EXPECT_EQ(simulator()->take_violations(), 1);
}

TEST_F(Intruders, AreNotFoundInWhatTenureDoesItself) {
  const Stream other = device.create_stream();
  const Buffer sum = ints({0});
  for (int turn = 1; turn <= 4; ++turn) {
    void* native = turn > 2 ? stream.native() : nullptr;
    const Batch scope(stream, {.exclusive = true});
    stream.launch(kernel("nothing"), {});
    EXPECT_FALSE(stream.is_capturing());
    if (native != nullptr) EXPECT_EQ(Stream::borrow(device, native).owner(), stream.owner());
    const Buffer theirs = other.allocate(4);
    other.fill(theirs, turn);
    other.mark_ready(theirs);
    const Buffer ours = stream.allocate(4096 * turn).subbuffer(0, 4);
    stream.copy(ours, theirs);
    collect();
    stream.launch(kernel("add"), {}, sum, ours, 1);
    if (turn % 2 == 0) std::jthread([&] { stream.synchronize(); }).join();
  }
  EXPECT_EQ(read(sum), Ints{10});
  EXPECT_TRUE(take_errors().empty());
}

}  // namespace
}  // namespace tenure::test
