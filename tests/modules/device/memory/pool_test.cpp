/// Pools, and running out of memory.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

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

TEST_F(Pools, ThatAreDroppedGiveTheirMemoryBackOnADeviceThatIsNeverIdle) {
  if (simulator() == nullptr) {
    const Stream busy = device.create_stream();
    const Gate gate(busy);
    const std::size_t before = device.free_bytes();
    for (int i = 0; i < 12; ++i) {
      stream.fill(stream.allocate(256 * mebibyte, device.create_pool()).subbuffer(0, 4), 0);
    }
    EXPECT_TRUE(eventually([&] { return device.free_bytes() + 256 * mebibyte > before; }));
    return;
  }
  const Stream busy = device.create_stream();
  const Gate gate(busy);
  const long before = driver_calls("cuMemPoolDestroy");
  Gate last_use(stream);
  for (const bool reuse : {false, true}) {
    stream.fill(
        stream.allocate(256 * mebibyte, device.create_pool({.reuse = reuse})).subbuffer(0, 4), 0);
  }
  settle();
  EXPECT_EQ(driver_calls("cuMemPoolDestroy"), before);
  last_use.open();
  EXPECT_TRUE(eventually([&] { return driver_calls("cuMemPoolDestroy") == before + 2; }));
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

TEST_F(RunningOut, TheDefaultPoolIsEmptiedFirst) {
  const MemoryResource pool = device.create_pool({.max_bytes = limit});
  const Buffer first = stream.allocate(most, pool);
  (void)stream.allocate(64 * mebibyte);
  stream.synchronize();
  EXPECT_GE(device.memory().statistics().reserved_bytes, 64 * mebibyte);
  EXPECT_TRUE(refuses<OutOfMemory>([&] { return pool.allocate(most); }, {"out of memory"}));
  EXPECT_LT(device.memory().statistics().reserved_bytes, 64 * mebibyte);
  EXPECT_EQ(read(ints({4})), Ints{4});
}

TEST_F(RunningOut, MoreThanCouldEverFitIsRefusedAtOnce) {
  constexpr std::size_t huge = std::size_t{1} << 47U;
  const MemoryResource pool = device.create_pool({.max_bytes = limit});
  (void)stream.allocate(64 * mebibyte);
  const Gate gate(stream);
  for (const auto& [from, bytes] : {std::pair(device.memory(), huge),
                                    {device.plain_memory(), huge},
                                    {device.pinned_memory(), huge},
                                    {pool, 2 * limit}}) {
    EXPECT_TRUE(
        refuses<OutOfMemory>([&] { return stream.allocate(bytes, from); }, {"out of memory"}));
    EXPECT_TRUE(refuses<OutOfMemory>([&] { return from.allocate(bytes); }, {"out of memory"}));
  }
  EXPECT_GE(device.memory().statistics().reserved_bytes, 64 * mebibyte);
}

TEST_F(RunningOut, NoThreadFailsWhileThePoolsMemoryIsOnlyPending) {
  const MemoryResource pool = device.create_pool({.max_bytes = 512 * mebibyte});
  std::atomic<int> failures{0};
  {
    std::vector<std::jthread> threads;
    for (unsigned seed = 0; seed < 8; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        const Stream home = device.create_stream();
        const Stream user = device.create_stream();
        for (int round = 0; round < 150; ++round) {
          try {
            const std::size_t bytes = (round < 75 ? 32 : 8 + random() % 25) * mebibyte;
            user.launch(kernel("assign"), {}, home.allocate(bytes, pool), 0, 1);
          } catch (const OutOfMemory&) {
            ++failures;
          }
        }
      });
    }
  }
  EXPECT_EQ(failures, 0);
}

TEST_F(RunningOut, AnAllocatorThatDrawsOnAFullPoolWaitsAndThenSaysSo) {
  class Drawing final : public Allocator {
   public:
    explicit Drawing(MemoryResource from)
        : Allocator({.place = from.place(), .release = Release::in_order, .keeps_alive = from}),
          from_(std::move(from)) {}
    void* allocate(std::size_t bytes, void* /*queue*/) override {
      return (given_ = from_.allocate(bytes)).data();
    }
    void deallocate(void* /*data*/, std::size_t /*bytes*/, void* /*queue*/) override {}

   private:
    MemoryResource from_;
    Buffer given_;
  };
  const MemoryResource pool = device.create_pool({.max_bytes = limit});
  const MemoryResource drawing(make_owner<Drawing>(pool));
  const Stream slow = device.create_stream();
  slow.launch(kernel("assign"), {}, pool.allocate(most), 0, 1);
  EXPECT_EQ(stream.allocate(most, drawing).size(), most);
  EXPECT_TRUE(
      refuses<OutOfMemory>([&] { return stream.allocate(most, drawing); }, {"out of memory"}));
}

}  // namespace
}  // namespace tenure::test
