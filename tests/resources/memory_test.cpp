/// What only some memory resources do.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

using Pools = CudaTest;

TEST_F(Pools, KeepFreedMemoryUpToTheirThreshold) {
  const auto kept = [&](std::size_t threshold) {
    const MemoryResource pool = device.create_pool({.release_threshold_bytes = threshold});
    (void)stream.allocate(64 * mebibyte, pool);
    stream.synchronize();
    EXPECT_GE(pool.statistics().peak_reserved_bytes, 64 * mebibyte);
    return pool.statistics().reserved_bytes;
  };
  EXPECT_GE(kept(unlimited), 64 * mebibyte);
  EXPECT_EQ(kept(0), 0U);
}

TEST_F(Pools, ReuseMemoryInStreamOrderWithTheHostAhead) {
  const MemoryResource pool = device.create_pool();
  (void)stream.allocate(64 * mebibyte, pool);
  Gate gate(stream);
  for (int round = 0; round < 20; ++round) {
    stream.launch(kernel("assign"), {}, stream.allocate(64 * mebibyte, pool), round, n);
    EXPECT_EQ(pending_bytes(), 0U);
  }
  EXPECT_LT(pool.statistics().peak_reserved_bytes, 64 * mebibyte * 3);
}

TEST_F(Pools, RefuseWhatCannotWork) {
  EXPECT_TRUE(refuses([&] { return device.create_pool({.max_bytes = 0}); }, {"max_bytes"}));
  EXPECT_TRUE(refuses([&] { return Device::host().create_pool(); }, {"create a pool", "GPU"}));
  EXPECT_TRUE(refuses([&] { return MemoryResource().allocate(1); }, {"allocate", "empty"}));
}

class RunningOut : public CudaTest {
 protected:
  static constexpr std::size_t limit = 256 * mebibyte;
  static constexpr std::size_t most = 160 * mebibyte;

  void TearDown() override {
    if (simulator() != nullptr) simulator()->set_memory_limit(std::size_t{16} << 30U);
    CudaTest::TearDown();
  }

  /// Room for a second buffer comes only when work that holds the first has finished.
  void expect_reclaim(const MemoryResource& resource) {
    const Probe probe;
    const Buffer result = ints({0});
    const Stream slow = device.create_stream();
    Buffer first = probe.watch(resource.allocate(most));
    Gate gate(slow);
    slow.launch(kernel("assign"), {}, first, 5, 1);
    slow.launch(kernel("add"), {}, result, first, 1);
    first = {};
    EXPECT_TRUE(probe.held());
    const std::jthread opener([&] {
      std::this_thread::sleep_for(30ms);
      gate.open_next();
    });
    const Buffer second = stream.allocate(most, resource);
    EXPECT_EQ(probe.releases(), 1);
    stream.launch(kernel("assign"), {}, second, 6, 1);
    EXPECT_EQ(read(result), Ints{5});
  }
};

TEST_F(RunningOut, APoolWaitsForDroppedMemoryAndTriesAgain) {
  expect_reclaim(device.create_pool({.max_bytes = limit}));
}

TEST_F(RunningOut, PlainAndVirtualMemoryDoTheSame) {
  if (simulator() == nullptr) GTEST_SKIP() << "it would have to fill the whole GPU";
  simulator()->set_memory_limit(limit);
  expect_reclaim(device.plain_memory());
  expect_reclaim(device.create_virtual_memory(most));
}

TEST_F(RunningOut, TheErrorGivesTheSizeAskedFreeAndHeld) {
  const MemoryResource pool = device.create_pool({.max_bytes = limit});
  Buffer first = stream.allocate(most, pool);
  const std::string asked = text("allocate {} bytes on cuda:0", most + 1);
  const std::string used = text("({} in use)", most);
  EXPECT_TRUE(refuses<OutOfMemory>([&] { return stream.allocate(most + 1, pool); },
                                   {asked, "bytes free", "held by this resource", used}));
  first = {};
  EXPECT_EQ(stream.allocate(most + 1, pool).size(), most + 1);
}

TEST_F(RunningOut, MoreThanTheDeviceHasFailsAndEmptiesTheDefaultPoolFirst) {
  (void)stream.allocate(64 * mebibyte);
  stream.synchronize();
  EXPECT_GE(device.memory().statistics().reserved_bytes, 64 * mebibyte);
  const std::size_t bytes = 2 * device.properties().memory_bytes;
  EXPECT_TRUE(refuses<OutOfMemory>([&] { return device.plain_memory().allocate(bytes); },
                                   {"out of memory"}));
  EXPECT_LT(device.memory().statistics().reserved_bytes, 64 * mebibyte);
  EXPECT_EQ(read(ints({4})), Ints{4});
}

using Managed = CudaTest;

TEST_F(Managed, IsSharedByHostAndKernelAndHeldByAPrefetch) {
  const Probe probe;
  Tensor sum = probe.watch(device.managed_memory().empty({n}, dtype::int32));
  std::ranges::fill(sum.values<int>(), 2);
  prefetch(stream, sum, device);
  stream.launch(kernel("add"), {}, sum, ints({1, 2, 3, 4}), n);
  prefetch(stream, sum.slice(0, {}, {}, -1), Device::host());
  stream.synchronize();
  EXPECT_TRUE(std::ranges::equal(sum.values<int>(), Ints{3, 4, 5, 6}));

  Gate gate(stream);
  prefetch(stream, sum, device);
  sum = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_TRUE(probe.released());
}

TEST_F(Managed, TakesAdviceAndWithdrawsIt) {
  const Buffer pages = device.managed_memory().allocate(mebibyte);
  const auto expect = [&](Advice advice, Place place, CUmem_range_attribute which, int wanted) {
    advise(pages, advice, place);
    if (simulator() != nullptr) return;
    const Current current(device);
    int value = 99;
    RAW(cuMemRangeGetAttribute, &value, sizeof value, which,
        reinterpret_cast<CUdeviceptr>(pages.data()), pages.size());
    EXPECT_EQ(value, wanted) << static_cast<int>(advice);
  };
  const long before = simulator() != nullptr ? simulator()->calls(TENURE_SYMBOL(cuMemAdvise)) : 0;
  constexpr auto preferred = CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION;
  expect(Advice::read_mostly, {}, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 1);
  expect(Advice::not_read_mostly, {}, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 0);
  expect(Advice::preferred_location, device, preferred, 0);
  expect(Advice::preferred_location, Device::host(), preferred, CU_DEVICE_CPU);
  expect(Advice::no_preferred_location, {}, preferred, CU_DEVICE_INVALID);
  expect(Advice::accessed_by, device, CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, 0);
  expect(Advice::not_accessed_by, device, CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, CU_DEVICE_INVALID);
  if (simulator() == nullptr) return;
  EXPECT_EQ(simulator()->calls(TENURE_SYMBOL(cuMemAdvise)), before + 7);
}

TEST_F(Managed, HintsRefuseOtherMemoryOtherPlacesAndCaptures) {
  const Buffer pages = device.managed_memory().allocate(4096);
  const Buffer ordinary = ints({1});
  const Place nowhere{.space = Space::cuda, .ordinal = 99};
  EXPECT_TRUE(refuses([&] { prefetch(stream, ordinary, device); }, {"prefetch", "managed_memory"}));
  EXPECT_TRUE(refuses([&] { advise(ordinary, Advice::read_mostly); }, {"advise", "cuda:0"}));
  EXPECT_TRUE(refuses([&] { advise(Tensor(), Advice::read_mostly); }, {"empty"}));
  EXPECT_TRUE(refuses([&] { prefetch(stream, pages, nowhere); }, {"no cuda:99"}));
  EXPECT_TRUE(refuses([&] { prefetch(Device::host().create_stream(), pages, device); }, {"host"}));
  prefetch(stream, pages.subbuffer(0, 0), device);

  const Current current(device);
  CUstream capturing = raw_stream();
  const Stream borrowed = Stream::borrow(device, capturing);
  CUgraph graph = nullptr;
  RAW(cuStreamBeginCapture, capturing, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_TRUE(refuses([&] { prefetch(borrowed, pages, device); }, {"captured"}));
  RAW(cuStreamEndCapture, capturing, &graph);
  RAW(cuGraphDestroy, graph);
  RAW(cuStreamDestroy, capturing);
}

using Growing = CudaTest;

TEST_F(Growing, KeepsTheAddressTheContentsAndOneOwner) {
  const Probe probe;
  const MemoryResource memory = device.create_virtual_memory(1024 * mebibyte);
  Buffer small = probe.watch(memory.allocate(sizeof(int)));
  stream.fill(small, 11);
  const std::size_t first = memory.statistics().reserved_bytes;
  EXPECT_LE(first, 4 * mebibyte);

  Buffer large = memory.grow(memory.grow(small, 5 * mebibyte), 9 * mebibyte);
  EXPECT_EQ(large.data(), small.data());
  EXPECT_EQ(large.size(), 9 * mebibyte);
  EXPECT_GE(memory.statistics().reserved_bytes, 9 * mebibyte);
  EXPECT_EQ(memory.grow(large, 8).size(), 8U);
  EXPECT_EQ(std::ranges::max(live(), {}, &LiveOwner::bytes).bytes, 9 * mebibyte);

  Buffer last = large.subbuffer(large.size() - sizeof(int), sizeof(int));
  const Buffer result = ints({0});
  stream.fill(last, 20);
  Gate gate(stream);
  stream.launch(kernel("add"), {}, last, small, 1);
  stream.copy(result, last);
  small = large = last = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(read(result), Ints{31});
  EXPECT_TRUE(probe.released());
  EXPECT_EQ(memory.statistics().reserved_bytes, 0U);
}

TEST_F(Growing, ARefusalLeavesTheBufferAsItWas) {
  const std::size_t capacity = 2 * device.properties().memory_bytes;
  const MemoryResource memory = device.create_virtual_memory(capacity);
  const Buffer buffer = memory.allocate(8);
  stream.fill(buffer, 3);
  EXPECT_TRUE(refuses([&] { return memory.grow(buffer, capacity + 1); }, {"capacity"}));
  EXPECT_TRUE(refuses([&] { return memory.allocate(capacity + 1); }, {"capacity"}));
  EXPECT_TRUE(refuses<OutOfMemory>([&] { return memory.grow(buffer, capacity); }, {"free"}));
  EXPECT_TRUE(refuses<OutOfMemory>([&] { return memory.allocate(capacity); }, {"free"}));
  EXPECT_TRUE(refuses([&] { return memory.grow(buffer.subbuffer(4, 4), 16); }, {"the start"}));
  EXPECT_TRUE(refuses([&] { return memory.grow(ints({1}), 16); }, {"this resource"}));
  EXPECT_TRUE(refuses([&] { return memory.grow(memory.allocate(0), 16); }, {"one byte"}));
  EXPECT_TRUE(refuses([&] { return device.memory().grow(ints({1}), 16); }, {"virtual_memory"}));
  EXPECT_TRUE(refuses([&] { return device.create_virtual_memory(0); }, {"capacity"}));
  EXPECT_EQ(read(buffer), (Ints{3, 3}));
}

using Peers = CudaTest;

// Access is for good, so the one test that enables it also checks the state before.
TEST_F(Peers, ReachEveryResourceOldAndNewOnceEnabled) {
  if (simulator() == nullptr) GTEST_SKIP() << "two GPUs are simulated";
  const Device peer = Device::cuda(1);
  const auto resources = [&] {
    return std::array{peer.memory(), peer.plain_memory(), peer.create_pool(),
                      peer.create_virtual_memory(8 * mebibyte)};
  };
  std::vector<Buffer> remote;
  const auto old = resources();
  remote.reserve(2 * old.size() + 1);
  for (const MemoryResource& resource : old) remote.push_back(resource.allocate(sizeof(int)));
  EXPECT_FALSE(device.can_reach(peer));
  EXPECT_TRUE(refuses([&] { stream.launch(kernel("assign"), {}, remote[0], 1, 1); },
                      {"cuda:1", "cuda:0", "cannot reach"}));

  ASSERT_TRUE(device.can_access_peer(peer));
  device.enable_peer_access(peer);
  device.enable_peer_access(peer);
  EXPECT_TRUE(device.can_reach(peer));
  EXPECT_FALSE(peer.can_reach(device));
  for (const MemoryResource& resource : resources()) {
    remote.push_back(peer.create_stream().allocate(sizeof(int), resource));
  }
  remote.push_back(old.back().grow(remote[3], 4 * mebibyte).subbuffer(3 * mebibyte, sizeof(int)));

  const Probe probe;
  const Buffer sum = ints({0});
  Gate gate(stream);
  for (const Buffer& buffer : remote) {
    stream.launch(kernel("assign"), {}, probe.watch(buffer), 1, 1);
    stream.launch(kernel("add"), {}, sum, buffer, 1);
  }
  const int count = static_cast<int>(std::exchange(remote, {}).size());
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(read(sum), Ints{count});
  EXPECT_TRUE(eventually([&] { return probe.releases() == count; }));
}

TEST_F(Peers, TheHostIsNone) {
  EXPECT_TRUE(device.can_access_peer(device));
  device.enable_peer_access(device);
  EXPECT_TRUE(refuses<Unavailable>([&] { device.enable_peer_access(Device::host()); }, {"host"}));
  EXPECT_TRUE(refuses<Unavailable>([&] { Device::host().enable_peer_access(device); }, {"copy"}));
}

TEST_F(Peers, WorkOnOneDoesNotPutOffTheOthersReleases) {
  if (simulator() == nullptr) GTEST_SKIP() << "two GPUs are simulated";
  const Probe probe;
  const Gate gate(stream);
  (void)probe.watch(Device::cuda(1).plain_memory().allocate(8));
  EXPECT_EQ(probe.releases(), 1);
}

using Adopting = CudaTest;

TEST_F(Adopting, ForeignMemoryIsFreedByItsOwnerAfterItsLastUse) {
  const Probe probe;
  const Buffer result = ints({0});
  CUdeviceptr memory = 0;
  {
    const Current current(device);
    RAW(cuMemAlloc, &memory, 64);
  }
  const auto free = [probe, gpu = device](CUdeviceptr address) {
    const Current current(gpu);
    RAW(cuMemFree, address);
    probe.count();
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Buffer buffer(own(memory, free), reinterpret_cast<void*>(memory), 64, {.place = device});
  Gate gate(stream);
  stream.fill(buffer, 8);
  stream.copy(result, buffer.subbuffer(60, 4));
  EXPECT_TRUE(refuses([&] { return buffer.subbuffer(60, 5); }, {"do not fit"}));
  EXPECT_TRUE(refuses([&] { return buffer.subbuffer(SIZE_MAX, 2); }, {"do not fit"}));
  buffer = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(read(result), Ints{8});
  EXPECT_TRUE(probe.released());
}

}  // namespace
}  // namespace tenure::test
