/// What dropped memory really holds is counted, and goes back: pages, descriptors and pools.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t page = 2 * mebibyte;

long open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

/// Keeps a stream busy at every moment, although each piece of its work ends.
class NeverIdle {
 public:
  explicit NeverIdle(const Stream& stream)
      : gate_(stream), thread_([this, stream](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            gate_.add_stop(stream);
            gate_.open_next();
            std::this_thread::sleep_for(1ms);
          }
        }) {}

 private:
  Gate gate_;
  std::jthread thread_;
};

class Held : public CudaTest {
 protected:
  void TearDown() override {
    set_pending_budget(std::size_t{2} << 30U);
    if (simulator() != nullptr) simulator()->set_memory_limit(std::size_t{16} << 30U);
    CudaTest::TearDown();
  }

  /// A graph with one temporary of 4 KiB.
  [[nodiscard]] Graph small_capture() const {
    const auto body = [&] { stream.fill(stream.allocate(4096), 0); };
    return capture(stream, body, {.reuse_memory = true});
  }

  /// That a loop of `step`, whose work is held up, stops short of 70 steps until that work goes on.
  void expect_held_up(const std::function<void()>& step) const {
    Gate gate(stream);
    auto loop = std::async(std::launch::async, [&] {
      for (int i = 0; i < 70; ++i) step();
    });
    EXPECT_EQ(loop.wait_for(500ms), std::future_status::timeout);
    gate.open();
    loop.get();
  }

  /// Leaves the descriptor and the importer as all that holds the memory.
  [[nodiscard]] Buffer receive() const {
    const ExportedMemory sent = export_memory(device.shareable_memory().allocate(4096));
    collect();
    return import_memory(device, *sent.descriptor, sent.bytes);
  }
};

TEST_F(Held, APendingBufferCountsAllThatItOccupies) {
  const Stream side = device.create_stream();
  const auto pending_for = [&](Buffer buffer) {
    synchronize();
    const Gate gate(side);
    side.retain(std::exchange(buffer, {}));
    return pending_bytes();
  };
  EXPECT_EQ(pending_for(device.shareable_memory().allocate(4096)), page);
  EXPECT_EQ(pending_for(device.create_virtual_memory(8 * page).allocate(page + 1)), 2 * page);
  EXPECT_EQ(pending_for(device.plain_memory().allocate(page + 1)), 2 * page);
  EXPECT_EQ(pending_for(device.plain_memory().allocate(4)), 512U);
  EXPECT_EQ(pending_for(device.pinned_memory().allocate(4)), 512U);
  EXPECT_EQ(pending_for(stream.allocate(4)), 512U);
}

TEST_F(Held, APendingCaptureCountsItsPages) {
  Executable replay = small_capture().instantiate();
  const Gate gate(stream);
  stream.launch(std::exchange(replay, {}));
  EXPECT_EQ(pending_bytes(), page);
}

TEST_F(Held, APendingPoolCountsItsReserve) {
  MemoryResource pool = device.create_pool();
  Buffer buffer = stream.allocate(64 * mebibyte, pool);
  const Gate gate(stream);
  stream.retain(std::exchange(buffer, {}));
  pool = {};
  EXPECT_GE(pending_bytes(), 64 * mebibyte);
}

TEST_F(Held, PagesGoBackOnADeviceThatIsNeverIdle) {
  const Stream busy = device.create_stream();
  const MemoryResource growing = device.create_virtual_memory(page);
  const Gate gate(busy);
  for (int i = 0; i < 10; ++i) {
    stream.fill(device.shareable_memory().allocate(4096), 0);
    stream.fill(growing.allocate(4096), 0);
    (void)small_capture();
  }
  stream.synchronize();
  EXPECT_TRUE(eventually([&] { return pending_bytes() == 0; }));
  EXPECT_TRUE(eventually([&] { return growing.statistics().reserved_bytes == 0; }));
  EXPECT_TRUE(eventually([&] { return device.shareable_memory().statistics().used_bytes == 0; }));
  EXPECT_FALSE(busy.done());
}

TEST_F(Held, DescriptorsGoBackOnADeviceThatIsNeverIdle) {
  (void)receive();  // The driver opens some files of its own at first.
  synchronize();
  const Stream busy = device.create_stream();
  const long before = open_descriptors();
  const Gate gate(busy);
  for (int i = 0; i < 10; ++i) stream.fill(receive(), 0);
  EXPECT_TRUE(eventually([&] { return open_descriptors() <= before; }));
  EXPECT_FALSE(busy.done());
}

TEST_F(Held, AReceiverThatIsFarAheadOfItsWorkWaitsInsteadOfTakingEveryDescriptor) {
  expect_held_up([&] { stream.fill(receive(), 0); });
}

TEST_F(Held, PoolsAreMadeAndDroppedForEverOnADeviceThatIsNeverIdle) {
  const NeverIdle never_idle(stream);
  // A process has addresses for fewer pools than this.
  for (int i = 0; i < 1000; ++i) ASSERT_TRUE(device.create_pool().allocate(4096));
}

TEST_F(Held, ALoopThatIsFarAheadOfItsWorkWaitsInsteadOfPilingUpPools) {
  {
    // Creating a stream can wait for the device, unless as many have existed before.
    std::vector<Stream> streams(70);
    for (Stream& each : streams) each = device.create_stream();
  }
  synchronize();
  set_pending_budget(std::size_t{64} << 30U);
  expect_held_up([&] { stream.fill(stream.allocate(4096, device.create_pool()), 0); });
  expect_held_up([&] { stream.fill(device.create_pool().allocate(4096), 0); });
}

TEST_F(Held, PoolsThatHaveTakenEveryAddressAreWaitedForWithTheBudgetOff) {
  if (simulator() == nullptr) GTEST_SKIP() << "on a GPU so many new streams would wait at the gate";
  set_pending_budget(unlimited);
  Gate gate(stream);
  auto loop = std::async(std::launch::async, [&] {
    for (int i = 0; i < 1000; ++i) stream.retain(device.create_pool());
  });
  EXPECT_EQ(loop.wait_for(500ms), std::future_status::timeout);
  gate.open();
  loop.get();
}

TEST_F(Held, ALoopThatEnqueuesNothingKeepsToTheBudget) {
  if (simulator() == nullptr) GTEST_SKIP() << "on a GPU the frees would wait at the gate";
  const NeverIdle never_idle(stream);
  set_pending_budget(8 * page);
  for (int i = 0; i < 40; ++i) (void)device.plain_memory().allocate(page);
  EXPECT_LE(device.plain_memory().statistics().reserved_bytes, 20 * page);
}

TEST_F(Held, RunningOutFreesWhatWaitsForAnIdleDevice) {
  if (simulator() == nullptr) GTEST_SKIP() << "it would have to fill the whole GPU";
  simulator()->set_memory_limit(100 * mebibyte);
  const NeverIdle never_idle(stream);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(device.plain_memory().allocate(60 * mebibyte));
}

}  // namespace
}  // namespace tenure::test
