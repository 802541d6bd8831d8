/// What the race check reports, and what it takes for order.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Check : public CheckedTest {
 protected:
  void SetUp() override {
    CheckedTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    side = device.create_stream();
    x = ints({1, 1, 1, 1});
    y = ints({0, 0, 0, 0});
  }

  void TearDown() override {
    side = {};
    x = y = {};
    CheckedTest::TearDown();
  }

  /// Whether a read of `x` on the side is reported, after a write of it and then `between`.
  bool races(const std::function<void()>& between) {
    synchronize();
    check_races(false);
    check_races(true);
    stream.fill(x, 2);
    between();
    side.copy(y, x);
    return !take_errors().empty();
  }

  Stream side;
  Buffer x;
  Buffer y;
};

TEST_F(Check, KnowsNothingOfATenantOnceItsMemoryCanGoToAnother) {
  /// Hands the memory on from within the free, as a pool may to another thread.
  struct Hasty final : Allocator {
    Hasty(const Buffer& all, std::function<void()> next)
        : Allocator({.place = all.place(), .release = Release::in_order, .keeps_alive = all}),
          memory(all.data()),
          next_tenant(std::move(next)) {}
    void* allocate(std::size_t /*bytes*/, void* /*stream*/) override { return memory; }
    void deallocate(void* /*data*/, std::size_t /*bytes*/, void* /*stream*/) override {
      std::thread(next_tenant).join();
    }

    void* memory;
    std::function<void()> next_tenant;
  };
  const Stream third = device.create_stream();
  const MemoryResource pool(make_owner<Hasty>(x, [&] { third.fill(x, 3); }));
  const Probe probe;
  Buffer first = stream.allocate(x.size(), pool);
  side.fill(first, 2, {.retain = probe.make()});
  // The core sees the fill end. The check does not, since nobody waits.
  ASSERT_TRUE(eventually([&] { return probe.releases() == 1; }));
  const Gate gate(stream);
  stream.retain(first);
  first = {};
  third.synchronize();
  EXPECT_EQ(take_errors().size(), 0U);
}

TEST_F(Check, NamesBothCommandsAndStreamsTheBytesAndTheCureOnce) {
  const Kernel add = compile_kernels().kernel("add");
  stream.set_label("upload");
  side.set_label("compute");
  x.set_label("input");
  for (int turn = 0; turn < 5; ++turn) {
    stream.fill(x.subbuffer(4, 8), 2);
    side.launch(add, {}, y, x, n);
    stream.wait(side);
  }
  const std::string bytes =
      text("reads 8 bytes at {:#x} of 'input'", x.native<std::uintptr_t>() + 4);
  EXPECT_TRUE(reported({"argument 1 of 'add' on stream 'compute'", bytes,
                        "a fill on stream 'upload' writes",
                        "make stream 'compute' wait for stream 'upload'"}));
}

TEST_F(Check, OneReportHidesNoneAboutOtherStreamsAndSixteenHideNoSeventeenth) {
  std::vector<Stream> readers(20);
  for (Stream& reader : readers) {
    reader = device.create_stream();
    reader.call([] {}, {.retain = reads(x)});
  }
  stream.fill(x, 2);
  EXPECT_EQ(take_errors().size(), 16U);
  stream.fill(x, 2);
  EXPECT_EQ(take_errors().size(), 4U);
  stream.fill(x, 2);
  EXPECT_EQ(take_errors().size(), 0U);
  synchronize();
}

TEST_F(Check, ALoopThatMakesStreamsRepeatsItsReportOnlySoOften) {
  for (int turn = 0; turn < 40; ++turn) {
    stream.fill(x, 2);
    const Stream reader = device.create_stream();
    reader.copy(y, x);
    synchronize();
  }
  EXPECT_EQ(take_errors().size(), 32U);
}

TEST_F(Check, FollowsEventsAndTheUsersWaitsButNoPoll) {
  EXPECT_TRUE(races([] {}));
  EXPECT_TRUE(races([&] {
    const Probe probe;
    stream.retain(probe.make());
    EXPECT_TRUE(probe.released());
  }));
  EXPECT_TRUE(races([&] { side.synchronize(); }));
  EXPECT_FALSE(races([&] { side.wait(stream); }));
  EXPECT_FALSE(races([&] { stream.synchronize(); }));
  EXPECT_FALSE(races([&] { stream.record().synchronize(); }));
  EXPECT_FALSE(races([&] { EXPECT_TRUE(eventually([&] { return stream.done(); })); }));
  EXPECT_FALSE(races([&] { wait_until_unused(x); }));
  EXPECT_FALSE(races([] { synchronize(); }));
  EXPECT_FALSE(races([&] {
    const Stream middle = device.create_stream();
    middle.wait(stream);
    side.wait(middle);
  }));
  const Event event = device.create_event();
  EXPECT_TRUE(races([&] {
    stream.record(event);
    side.record(event);
    side.wait(event);
  }));
}

TEST_F(Check, FollowsWhatAnImportAnExportOrAnAllocationOrders) {
  EXPECT_FALSE(races([&] { stream.mark_ready(x); }));
  EXPECT_FALSE(
      races([&] { (void)from_dlpack(to_dlpack(x.view({n}, dtype::int32), {.consumer = side})); }));
  EXPECT_FALSE(races([&] { side.fill(stream.allocate(4), 0); }));
  const Producer producer;
  stream.fill(y, 3);
  side.fill(from_dlpack(producer.give(y), {.ready_on = stream}), 4);
  EXPECT_EQ(take_errors().size(), 1U);  // The last copy into `y` raced with the first of these.
}

TEST_F(Check, LooksAtLayoutsAndAtAddressesNotOwners) {
  const Producer producer;
  const Tensor all = x.view({n}, dtype::int32);
  const Tensor again = from_dlpack(producer.give(x));
  stream.fill(all.slice(0, 0, n, 2), 1);
  side.fill(again.slice(0, 1, n, 2), 2);
  EXPECT_TRUE(take_errors().empty());
  side.fill(again.slice(0, 2, 3), 2);
  EXPECT_TRUE(reported({"some of the 4 bytes"}));
}

TEST_F(Check, ForgetsMemoryThatIsReleased) {
  const Producer producer;
  stream.fill(from_dlpack(producer.give(x)), 1);
  EXPECT_TRUE(producer.deleter.released());
  side.fill(from_dlpack(producer.give(x)), 2);
  for (int round = 0; round < 10; ++round) side.fill(stream.allocate(64), round);
  EXPECT_TRUE(take_errors().empty());
}

TEST_F(Check, SeesIntoBatchesReplaysAndCaptures) {
  batch(stream, [&] {
    stream.fill(x, 1);
    side.copy(y, x);
  });
  EXPECT_TRUE(reported({"a copy", "a fill"}));
  synchronize();

  const Graph graph = capture(stream, [&] {
    side.wait(stream);
    stream.launch(kernel("assign"), {}, x, 1, n);
    side.copy(y, x);
    stream.wait(side);
    stream.launch(kernel("assign"), {}, y, 1, n);
  });
  EXPECT_TRUE(reported({"a copy", "argument 0 of 'assign'"}));
  graph.set_label("step");
  stream.launch(graph.instantiate());
  side.fill(y.subbuffer(0, 4), 0);
  EXPECT_TRUE(reported({"a fill", "'assign' in the replay of 'step'"}));
}

TEST_F(Check, ReportsTheHostReadingWhatAQueuedCopyWillWrite) {
  const Tensor staging = device.pinned_memory().empty({n}, dtype::int32);
  stream.copy(staging.slice(0, 0, 2), x.subbuffer(0, 8));
  (void)staging.at<const int>({3});
  EXPECT_TRUE(take_errors().empty());
  (void)staging.values<const int>();
  EXPECT_TRUE(reported({"the host reads 8 bytes", "a copy", "synchronize stream"}));
  stream.call([&] { (void)staging.values<const int>(); });
  stream.synchronize();
  EXPECT_EQ(staging.at<int>({1}), 1);
}

TEST_F(Check, ReportsTheHostWritingUnderAQueuedUpload) {
  const Buffer staging = device.pinned_memory().allocate(x.size());
  stream.copy(x, staging);
  (void)staging.values<const int>();
  EXPECT_TRUE(take_errors().empty());
  (void)staging.values<int>();
  EXPECT_TRUE(reported({"the host may write 16 bytes", "a copy", "const"}));

  // The driver has finished with ordinary memory when it returns.
  const Buffer ordinary = Device::host().memory().allocate(x.size());
  stream.copy(x, ordinary);
  (void)ordinary.values<int>();
  stream.copy(ordinary, x);
  (void)ordinary.values<int>();
  stream.synchronize();
}

TEST_F(Check, ReportsAnEmptyHandleThatIsRetained) {
  stream.retain(Buffer());
  EXPECT_TRUE(reported({"retain", "empty", "moved"}));
  stream.enqueue({x, Buffer()}, [](void*) {});
  EXPECT_TRUE(reported({"enqueue", "empty"}));
}

TEST_F(Check, TakesAnEmptyNodeForNoEmptyHandle) {
  const Graph graph(device);
  EXPECT_EQ(graph.join().type(), NodeType::empty);
  EXPECT_TRUE(take_errors().empty());
}

/// Fills and copies on four streams, with all the waits that they need but for a few.
class RandomRaces : public CheckedTest {
 protected:
  struct Command {
    std::size_t lane;
    /// A bit for each word.
    std::uint32_t reads;
    std::uint32_t writes;
    /// A bit for itself, and for each command that comes before it.
    std::uint64_t ended;
    Event end;
  };

  /// Whether it has a race. The check must report exactly at the first.
  bool run(unsigned seed) {
    std::mt19937 random(seed);
    const Tensor memory = device.memory().empty({32}, dtype::int32);
    std::array<Stream, 4> streams;
    for (Stream& each : streams) each = device.create_stream();
    std::array<std::uint64_t, 4> before{};
    std::uint64_t settled = 0;
    std::vector<Command> commands;
    while (commands.size() < 40) {
      const auto length = 1 + random() % 4;
      const auto view = [&](std::uint32_t& used) {
        const auto stride = 1 + random() % 3;
        const auto first = random() % (32 - length * stride);
        for (unsigned i = 0; i < length; ++i) used |= 1U << (first + i * stride);
        return memory.slice(0, first, first + length * stride, static_cast<std::int64_t>(stride));
      };
      Command next{.lane = random() % 4, .reads = 0, .writes = 0, .ended = 0, .end = {}};
      const Tensor to = view(next.writes);
      const Tensor from = random() % 3 != 0 ? view(next.reads) : Tensor();
      if ((next.reads & next.writes) != 0) continue;
      const Stream& on = streams[next.lane];

      bool racy = false;
      for (const bool may_wait : {true, false}) {
        for (std::size_t i = 0; i < commands.size(); ++i) {
          const Command& other = commands[i];
          const bool conflicts =
              ((other.writes & (next.reads | next.writes)) | (other.reads & next.writes)) != 0;
          if (!conflicts || ((before[next.lane] | settled) >> i & 1U) != 0) continue;
          racy |= !may_wait;
          const auto how = may_wait ? random() % 24 : 0;
          if (how == 0) continue;
          how == 1 ? other.end.synchronize() : on.wait(other.end);
          (how == 1 ? settled : before[next.lane]) |= other.ended;
        }
      }
      from ? on.copy(to, from) : on.fill(to, 1);
      EXPECT_EQ(!take_errors().empty(), racy) << "command " << commands.size();
      if (racy) return true;
      next.ended = before[next.lane] |= std::uint64_t{1} << commands.size();
      next.end = on.record();
      commands.push_back(next);
    }
    return false;
  }
};

TEST_F(RandomRaces, AreReportedExactlyWhenAModelOfHappensBeforeHasOne) {
  int racy = 0;
  constexpr int programs = 80;
  for (unsigned seed = 1; seed <= programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    racy += run(seed) ? 1 : 0;
    synchronize();
    check_races(false);
    check_races(true);
  }
  EXPECT_GT(racy, programs / 8);
  EXPECT_LT(racy, programs - programs / 8);
}

TEST_F(Check, AWaitForMemoryCoversWorkThatReachedItThroughAGroupThatHasGone) {
  stream.enqueue({writes(x)}, [](void*) {});
  wait_until_unused(x);
  side.copy(y, x);
  EXPECT_TRUE(take_errors().empty());
}

TEST_F(Check, AStreamThatIsBorrowedAgainIsTheSameStream) {
  void* const native = raw_stream();
  stream.fill(x, 1);
  Stream::borrow(device, native).wait(stream);
  for (int turn = 0; turn < 3; ++turn) Stream::borrow(device, native).fill(x, turn);
  Stream::borrow(device, native).synchronize();
  side.fill(x, 2);
  EXPECT_TRUE(take_errors().empty());
  (void)Stream::adopt(device, native);
}

TEST_F(Check, FollowsTheOrderOfOneExecutablesReplaysAndItsEvents) {
  const Event written = device.create_event();
  const Graph graph(device);
  graph.after({graph.fill(x, 2)}).record(written);
  const Executable replay = graph.instantiate();
  side.launch(replay);
  stream.launch(replay);
  side.wait(written);
  side.copy(y, x);
  EXPECT_TRUE(take_errors().empty());
}

TEST_F(Check, DoesNotTakeWhatAGraphOnlyHoldsForAWrite) {
  const Graph child(device);
  child.copy(ints({0, 0, 0, 0}), x);
  const Graph outer(device);
  outer.embed(child);
  stream.launch(outer.instantiate());
  stream.launch(capture(stream, [&] { stream.retain(x); }).instantiate());
  side.copy(y, x);
  EXPECT_TRUE(take_errors().empty());
}

TEST_F(Check, TellsACapturesTemporariesApartAndTakesNoFreshOneForAWait) {
  const auto body = [&] {
    side.wait(stream);
    stream.fill(x, 1);
    const Buffer one = stream.allocate(x.size());
    const Buffer other = stream.allocate(x.size());
    stream.enqueue({one}, [](void*) {});
    side.enqueue({other}, [](void*) {});
    EXPECT_TRUE(take_errors().empty());
    side.copy(other, x);
    EXPECT_TRUE(reported({"a copy", "a fill"}));
    stream.wait(side);
  };
  (void)capture(stream, body, {.reuse_memory = true});
}

}  // namespace
}  // namespace tenure::test
