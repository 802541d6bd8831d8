/// Memory that is kept for later allocations goes back once it has been unused for a while.
#include "tests/support/cuda.hpp"

import tenure.device;

namespace tenure::test {
namespace {

using Expiry = CudaTest;

std::size_t reserved(const MemoryResource& resource) {
  return resource.statistics().reserved_bytes;
}

TEST_F(Expiry, UnusedMemoryGoesBackWithNoCallFromTheProgram) {
  const MemoryResource pool = device.create_pool();
  const Stream borrowed = Stream::adopt(device, raw_stream());
  for (const MemoryResource& from : {device.memory(), pool, device.pinned_memory()}) {
    for (const Stream& on : {stream, borrowed}) {
      // A stream keeps the first size, and gives the second to the pool.
      for (const std::size_t bytes : {64 * mebibyte, 300 * mebibyte}) {
        on.fill(on.allocate(bytes, from).subbuffer(0, 4), 0);
      }
    }
    EXPECT_GE(reserved(from), 300 * mebibyte);
  }
  EXPECT_TRUE(eventually([&] {
    return reserved(device.memory()) + reserved(pool) + reserved(device.pinned_memory()) <
           64 * mebibyte;
  }));
}

/// As if so many intervals of 5 seconds passed, with `step` running in each.
void pass_intervals(int count, const std::function<void()>& step = [] {}) {
  for (int i = 0; i < count; ++i) {
    step();
    synchronize();
    detail::expire_unused_memory();
    synchronize();
  }
}

TEST_F(Expiry, ALoopKeepsWhatItUsesAndLosesWhatItHasStoppedUsing) {
  for (const MemoryResource& from : {device.create_pool(), device.pinned_memory()}) {
    from.trim();
    const auto use = [&](std::size_t bytes) {
      const Buffer buffer = stream.allocate(bytes, from);
      stream.fill(buffer.subbuffer(0, 4), 0);
      return buffer.data();
    };
    Buffer recurring = stream.allocate(128 * mebibyte, from);
    (void)use(600 * mebibyte);
    const void* address = std::exchange(recurring, {}).data();
    pass_intervals(3, [&] { EXPECT_EQ(use(128 * mebibyte), address); });
    EXPECT_GE(reserved(from), 128 * mebibyte);
    EXPECT_LE(reserved(from), 256 * mebibyte);
  }
}

TEST_F(Expiry, ASteadyLoopOfBlocksTooLargeToCacheIsNotTrimmed) {
  const MemoryResource pool = device.create_pool();
  pass_intervals(3, [&] { (void)stream.allocate(300 * mebibyte, pool); });
  EXPECT_GE(reserved(pool), 300 * mebibyte);
}

TEST_F(Expiry, LiveBuffersAndThoseThatWorkStillUsesStay) {
  const MemoryResource pool = device.create_pool();
  const Buffer live = stream.allocate(sizeof(int), pool);
  Buffer dropped = stream.allocate(64 * mebibyte, pool).subbuffer(0, sizeof(int));
  stream.fill(dropped, 5);
  Gate gate(stream);
  stream.copy(live, std::exchange(dropped, {}));
  for (int i = 0; i < 3; ++i) detail::expire_unused_memory();
  EXPECT_GE(reserved(pool), 64 * mebibyte);
  gate.open();
  pass_intervals(1);
  EXPECT_LT(reserved(pool), 64 * mebibyte);
  EXPECT_EQ(read(live), Ints{5});
}

TEST_F(Expiry, APoolKeepsTheThresholdThatItWasGiven) {
  const MemoryResource pool = device.create_pool({.release_threshold_bytes = 512 * mebibyte});
  (void)stream.allocate(256 * mebibyte, pool);
  pass_intervals(3);
  EXPECT_GE(reserved(pool), 256 * mebibyte);
}

TEST_F(Expiry, PinnedMemoryWaitsForAnIdleDeviceAndALittleIsKept) {
  const MemoryResource pinned = device.pinned_memory();
  pinned.trim();
  (void)pinned.allocate(32 * mebibyte);
  pass_intervals(3);
  EXPECT_GE(reserved(pinned), 32 * mebibyte);

  (void)pinned.allocate(128 * mebibyte);
  Gate gate(stream);
  for (int i = 0; i < 3; ++i) detail::expire_unused_memory();
  settle();
  EXPECT_GE(reserved(pinned), 128 * mebibyte);
  gate.open();
  EXPECT_TRUE(eventually([&] { return reserved(pinned) < 32 * mebibyte; }));
}

TEST_F(Expiry, LeavesAnotherLibrarysCaptureIntact) {
  const Current current(device);
  CUstream capturing = raw_stream();
  CUgraph graph = nullptr;
  (void)Stream::borrow(device, capturing).allocate(64 * mebibyte);
  (void)stream.allocate(64 * mebibyte);
  (void)device.pinned_memory().allocate(128 * mebibyte);
  synchronize();
  RAW(cuStreamBeginCapture, capturing, CU_STREAM_CAPTURE_MODE_GLOBAL);
  std::jthread([] { pass_intervals(3); }).join();
  RAW(cuStreamEndCapture, capturing, &graph);
  EXPECT_LT(reserved(device.memory()) + reserved(device.pinned_memory()), 64 * mebibyte);
  RAW(cuGraphDestroy, graph);
  RAW(cuStreamDestroy, capturing);
}

TEST_F(Expiry, MemoryThatWasFreedBehindTheLastFenceCanGoBack) {
  Buffer large = stream.allocate(300 * mebibyte);
  Gate gate(stream);
  stream.retain(Group{large, own(0)});
  settle();  // Something dropped waits for that work, so it has a fence.
  large = {};
  gate.open();
  synchronize();
  device.memory().trim();
  EXPECT_LT(reserved(device.memory()), 300 * mebibyte);
}

}  // namespace
}  // namespace tenure::test
