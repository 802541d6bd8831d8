/// What a stream drops serves its next allocation.
#include <cstdlib>
#include <set>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

long allocator_calls() {
  return driver_calls("cuMemAllocFromPoolAsync") + driver_calls("cuMemFreeAsync");
}

class Reuse : public CudaTest {
 protected:
  /// What the driver takes to be in use.
  static std::size_t given_out(const MemoryResource& pool) {
    cuuint64_t bytes = 0;
    const Current current(Device::cuda(0));
    RAW(cuMemPoolGetAttribute, pool.native<CUmemoryPool>(), CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        &bytes);
    return bytes;
  }

  std::array<Stream, 2> both() const { return {stream, Stream::adopt(device, raw_stream())}; }
};

TEST_F(Reuse, NeedsNoCallToTheDriversAllocatorWithTheHostAhead) {
  for (const Stream& on : both()) {
    const Buffer sum = ints({0});
    const void* address = on.allocate(1000).data();
    Gate gate(on);
    const long before = allocator_calls();
    for (int value = 1; value <= 10; ++value) {
      const Buffer temporary = on.allocate(1000 + value);
      EXPECT_EQ(temporary.data(), address);
      on.launch(kernel("assign"), {}, temporary, value, 1);
      on.launch(kernel("add"), {}, sum, temporary, 1);
    }
    EXPECT_EQ(allocator_calls(), before);
    EXPECT_EQ(pending_bytes(), 0U);
    gate.open();
    on.synchronize();
    EXPECT_EQ(read(sum), Ints{55});
  }
}

TEST_F(Reuse, MakesAnotherStreamsFirstUseWaitForTheLastTenant) {
  for (const Stream& on : both()) {
    const Stream side = device.create_stream();
    const Buffer seen = ints({0});
    const Probe probe;
    Gate gate(on);
    Buffer first = probe.watch(on.allocate(sizeof(int)));
    const void* address = first.data();
    on.fill(first, 1);
    on.copy(seen, std::exchange(first, {}));
    (void)on.allocate(sizeof(int));  // A tenant that does nothing passes the wait on.
    const Buffer next = on.allocate(sizeof(int));
    EXPECT_EQ(next.data(), address);
    Gate later(on);
    side.fill(next, 7);
    EXPECT_TRUE(probe.held());
    EXPECT_FALSE(side.done());
    gate.open();
    side.synchronize();  // It has not waited for the second gate.
    later.open();
    EXPECT_EQ(read(seen), Ints{1});
    EXPECT_TRUE(probe.released());
  }
}

TEST_F(Reuse, WaitsUntilAnotherStreamHasFinishedWithIt) {
  const Stream side = device.create_stream();
  Gate gate(side);
  Buffer first = stream.allocate(sizeof(int));
  const void* address = first.data();
  side.fill(std::exchange(first, {}), 1);
  const Buffer second = stream.allocate(sizeof(int));
  EXPECT_NE(second.data(), address);
  gate.open();
  synchronize();
  EXPECT_EQ(stream.allocate(sizeof(int)).data(), address);
}

TEST_F(Reuse, StartsNoKernelEarlyUnderTheLastTenant) {
  const Gate gate(stream);
  stream.launch(kernel("assign"), {}, stream.allocate(sizeof(int)), 1, 1);
  const long before = driver_calls("early start");
  const Buffer next = stream.allocate(sizeof(int));
  stream.launch(kernel("assign"), {.programmatic = true}, next, 2, 1);
  EXPECT_EQ(driver_calls("early start"), before);
  stream.launch(kernel("nothing"), {.programmatic = true});
  EXPECT_EQ(driver_calls("early start"), before + (simulator() != nullptr ? 1 : 0));
}

TEST_F(Reuse, GivesALoopTheSameAddressesInWhateverOrderItDrops) {
  std::mt19937 random(1);
  std::set<std::vector<void*>> turns;
  for (int turn = 0; turn < 10; ++turn) {
    std::vector<Buffer> buffers;
    std::vector<void*> addresses;
    for (std::size_t i = 0; i < 12; ++i) {
      addresses.push_back(buffers.emplace_back(stream.allocate(100 + i % 3 * mebibyte)).data());
    }
    if (turn != 0) turns.insert(addresses);
    std::ranges::shuffle(buffers, random);
  }
  EXPECT_EQ(turns.size(), 1U);
}

TEST_F(Reuse, CountsAsReservedAndGoesBackOnTrimAndWhenTheStreamEnds) {
  for (const bool trims : {false, true}) {
    const MemoryResource pool = device.create_pool();
    Stream on = device.create_stream();
    const Buffer kept = on.allocate(1001, pool);
    Gate gate(on);
    on.fill(on.allocate(64 * mebibyte, pool).subbuffer(0, 4), 0);
    EXPECT_LE(pool.statistics().used_bytes, 1024U);
    EXPECT_GE(pool.statistics().reserved_bytes, 64 * mebibyte);
    EXPECT_GE(given_out(pool), 64 * mebibyte);
    trims ? pool.trim() : void(on = {});
    gate.open();
    synchronize();
    EXPECT_LE(given_out(pool), 1024U);
  }
}

TEST_F(Reuse, GivesBackWhatOtherStreamsKeepBeforeRunningOut) {
  const MemoryResource pool = device.create_pool({.max_bytes = 64 * mebibyte});
  const Stream side = Stream::adopt(device, raw_stream());
  side.fill(side.allocate(7 * mebibyte, pool).subbuffer(0, 4), 0);
  (void)stream.allocate(6 * mebibyte, pool);
  EXPECT_EQ(stream.allocate(60 * mebibyte, pool).size(), 60 * mebibyte);
  EXPECT_EQ(pool.allocate(64 * mebibyte).size(), 64 * mebibyte);
}

TEST_F(Reuse, MakesRoomInAFullPoolWithoutWaitingForUnrelatedWork) {
  const Stream unrelated = device.create_stream();
  const Stream side = device.create_stream();
  const auto [own_stream, adopted] = both();
  for (const auto& [home, user] :
       {std::pair(own_stream, own_stream), {adopted, adopted}, {own_stream, side}}) {
    const MemoryResource pool = device.create_pool({.max_bytes = 64 * mebibyte});
    const Buffer seen = ints({0});
    Buffer first = home.allocate(40 * mebibyte, pool);
    Gate other(device);
    Gate gate(user);
    other.add_stop(unrelated);
    unrelated.retain(own(0));  // So something dropped waits for the unrelated work too.
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      gate.open_next();
    });
    {
      const Batch scope(user, {.exclusive = true});
      user.launch(kernel("assign"), {}, first, 1, 1);
      user.launch(kernel("add"), {}, seen, std::exchange(first, {}), 1);
      home.launch(kernel("assign"), {}, home.allocate(41 * mebibyte, pool), 2, 1);
    }
    user.synchronize();
    EXPECT_EQ(read(seen), Ints{1});
    EXPECT_FALSE(unrelated.done());
  }
}

TEST_F(Reuse, MakesRoomInAFullPoolWithoutWaitingForLaterWorkOnTheSameStream) {
  for (const Stream& on : both()) {
    const MemoryResource pool = device.create_pool({.max_bytes = 64 * mebibyte});
    Buffer first = on.allocate(40 * mebibyte, pool);
    Gate later(device);
    Gate gate(on);
    on.launch(kernel("assign"), {}, std::exchange(first, {}), 1, 1);
    later.add_stop(on);
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      gate.open_next();
    });
    EXPECT_EQ(on.allocate(41 * mebibyte, pool).size(), 41 * mebibyte);
    EXPECT_FALSE(on.done());
  }
}

TEST_F(Reuse, RefusesWhatAFullPoolCannotHoldWithoutWaitingForUnrelatedWork) {
  const MemoryResource pool = device.create_pool({.max_bytes = 64 * mebibyte});
  const Buffer first = pool.allocate(40 * mebibyte);
  const Stream unrelated = device.create_stream();
  synchronize();
  const Gate gate(unrelated);
  EXPECT_TRUE(
      refuses<OutOfMemory>([&] { return stream.allocate(41 * mebibyte, pool); }, {"limit"}));
  EXPECT_FALSE(unrelated.done());
}

TEST_F(Reuse, WaitsForAFullPoolsBufferThatSomethingDroppedKeepsAlive) {
  const Stream side = device.create_stream();
  for (const Release rule : {Release::after_use, Release::when_idle}) {
    const MemoryResource pool = device.create_pool({.max_bytes = 64 * mebibyte});
    Gate gate(side);
    const Kind kind("holder", {.release = rule});
    Handle holder = own(pool.allocate(40 * mebibyte), {.kind = kind});
    if (rule == Release::after_use) side.retain(holder);
    holder = {};
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      gate.open_next();
    });
    EXPECT_EQ(stream.allocate(41 * mebibyte, pool).size(), 41 * mebibyte);
  }
}

TEST_F(Reuse, IsBoundedOnEachStreamAndAcrossQuietOnes) {
  const MemoryResource pool = device.create_pool();
  std::vector<Buffer> buffers(5000);
  for (Buffer& buffer : buffers) buffer = stream.allocate(512, pool);
  buffers.clear();
  stream.synchronize();
  EXPECT_LE(given_out(pool), 4096 * 512U);
  buffers.resize(10);
  for (Buffer& buffer : buffers) buffer = stream.allocate(50 * mebibyte, pool);
  buffers.clear();
  stream.synchronize();
  EXPECT_LE(given_out(pool), 256 * mebibyte);

  std::vector<Stream> quiet(8);
  for (Stream& each : quiet) {
    each = device.create_stream();
    (void)each.allocate(100 * mebibyte, pool);
    (void)each.done();  // The simulated driver works only when asked.
  }
  EXPECT_TRUE(eventually([&] { return given_out(pool) <= (256 + 100) * mebibyte; }));
}

TEST_F(Reuse, HardlyRaisesThePeakOfMixedSizes) {
  const auto peak = [&](bool reuse, unsigned seed) {
    const MemoryResource pool = device.create_pool({.reuse = reuse});
    std::mt19937 random(seed);
    std::array<Buffer, 16> live;
    for (int round = 0; round < 600; ++round) {
      Buffer& slot = live[random() % live.size()] = {};
      const std::size_t least = std::size_t{256} << random() % 20;
      slot = stream.allocate(least + random() % least, pool);
      stream.launch(kernel("assign"), {}, slot, 0, 1);
      if (round % 16 == 0) stream.synchronize();
    }
    return static_cast<double>(pool.statistics().peak_reserved_bytes);
  };
  for (unsigned seed = 1; seed <= 3; ++seed) EXPECT_LE(peak(true, seed), 1.25 * peak(false, seed));
}

TEST_F(Reuse, IsOffForAUsersAllocatorAndWhereItIsTurnedOff) {
  class Forwarder final : public Allocator {
   public:
    explicit Forwarder(const MemoryResource& from)
        : Allocator({.place = from.place(), .release = Release::in_order, .keeps_alive = from}) {}
    void* allocate(std::size_t bytes, void* queue) override {
      return pool().allocate(bytes, queue);
    }
    void deallocate(void* data, std::size_t bytes, void* queue) override {
      pool().deallocate(data, bytes, queue);
    }
    void* native() override { return pool().native(); }

   private:
    Allocator& pool() { return *static_cast<Allocator*>(origin()); }
  };
  setenv("TENURE_REUSE", "0", 1);
  const MemoryResource by_variable = device.create_pool();
  unsetenv("TENURE_REUSE");
  for (const MemoryResource& pool : {by_variable, device.create_pool({.reuse = false}),
                                     device.create_pool({.release_threshold_bytes = mebibyte}),
                                     MemoryResource(make_owner<Forwarder>(device.create_pool()))}) {
    stream.fill(stream.allocate(1000, pool), 0);
    stream.synchronize();
    EXPECT_EQ(given_out(pool), 0U);
  }
}

TEST_F(Reuse, ServesThreadsThatShareAStreamAndTrimBesideIt) {
  const Buffer sums = ints(Ints(4));
  {
    std::vector<std::jthread> threads;
    for (int id = 0; id < 4; ++id) {
      threads.emplace_back([&, id] {
        for (std::size_t round = 0; round < 200; ++round) {
          const Buffer temporary = stream.allocate(4 + round % 3 * mebibyte);
          stream.launch(kernel("assign"), {}, temporary, id + 1, 1);
          stream.launch(kernel("add"), {}, sums.subbuffer(id * sizeof(int), 4), temporary, 1);
          if (round % 50 == 0) device.memory().trim();
        }
      });
    }
  }
  EXPECT_EQ(read(sums), (Ints{200, 400, 600, 800}));
}

}  // namespace
}  // namespace tenure::test
