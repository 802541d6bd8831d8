/// What ordered streams wait for, and what they do not.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Ordered : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    first = device.create_stream({.ordered = true});
    second = device.create_stream({.ordered = true});
    code = compile_kernels();
    add = code.kernel("add");
    x = ints({1, 1, 1, 1});
    y = ints({0, 0, 0, 0});
    z = ints({0, 0, 0, 0});
  }

  void TearDown() override {
    first = second = {};
    code = {};
    add = {};
    x = y = z = {};
    CudaTest::TearDown();
  }

  /// Whether `later` waits while `earlier` is held up on the first stream.
  bool waits(const std::function<void()>& earlier, const std::function<void()>& later,
             const Stream& on = {}) const {
    synchronize();
    const Gate gate(first);
    earlier();
    later();
    for (int look = 0; look < 30; ++look) {
      if ((on ? on : second).done()) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }

  bool waits_for_a_read(const std::function<void()>& later) const {
    return waits([&] { first.copy(z, x); }, later);
  }

  Stream first;
  Stream second;
  Code code;
  Kernel add;
  Buffer x;
  Buffer y;
  Buffer z;
};

TEST_F(Ordered, AKernelsTypesSayWhatItReads) {
  EXPECT_FALSE(waits_for_a_read([&] { second.launch(add, {}, y, x, n); }));
  EXPECT_TRUE(waits_for_a_read([&] { second.launch(add, {}, x, y, n); }));
  EXPECT_TRUE(waits([&] { first.fill(x, 2); }, [&] { second.launch(add, {}, y, x, n); }));
  const Kernel unknown = kernel("add");
  EXPECT_TRUE(waits_for_a_read([&] { second.launch(unknown, {}, y, x, n); }));
  const Kernel typed = unknown.typed<void(int*, const int*, int)>();
  EXPECT_FALSE(waits_for_a_read([&] { second.launch(typed, {}, y, x, n); }));
}

TEST_F(Ordered, WhatIsSaidOverridesWhatIsInferred) {
  EXPECT_FALSE(waits_for_a_read([&] { second.launch(kernel("add"), {}, y, reads(x), n); }));
  EXPECT_TRUE(waits_for_a_read([&] { second.launch(add, {}, y, writes(x), n); }));
  Arguments list;
  list.add(y).add(reads(address_of(x.view({n}, dtype::int32).slice(0, 0, n, 2)))).add(1);
  EXPECT_FALSE(waits_for_a_read([&] { second.launch(kernel("add"), {}, Arguments(list)); }));
}

TEST_F(Ordered, RetainedMemoryIsWrittenUnlessItIsMarked) {
  const auto retaining = [&](const Handle& handle) {
    return waits_for_a_read([&] { second.launch(kernel("nothing"), {.retain = handle}); });
  };
  EXPECT_TRUE(retaining(x));
  EXPECT_TRUE(retaining(Group{y, Group{x}}));
  EXPECT_FALSE(retaining(reads(x)));
  EXPECT_FALSE(retaining(reads(Group{y, x})));
  EXPECT_FALSE(retaining(Group{y, reads(x)}));
  EXPECT_TRUE(retaining(reads(Group{y, writes(x)})));
  EXPECT_TRUE(waits_for_a_read([&] { second.enqueue({x}, [](void*) {}); }));
  EXPECT_FALSE(waits_for_a_read([&] { second.enqueue({reads(x)}, [](void*) {}); }));
  EXPECT_TRUE(waits_for_a_read([&] { second.call([] {}, {.retain = x}); }));
  EXPECT_FALSE(waits_for_a_read([&] { second.retain(x); }));
  y.keep_alive(x);
  EXPECT_TRUE(waits_for_a_read([&] { second.fill(y, 0); }));
}

TEST_F(Ordered, ConflictsGoByAddress) {
  const Producer producer;
  const Tensor again = from_dlpack(producer.give(x));
  EXPECT_TRUE(waits_for_a_read([&] { second.fill(again, 3); }));
  const auto write_front = [&] { first.fill(x.subbuffer(0, 8), 1); };
  EXPECT_FALSE(waits(write_front, [&] { second.fill(again.slice(0, 2, 4), 1); }));
  EXPECT_TRUE(waits(write_front, [&] { second.fill(again.slice(0, 1, 4), 1); }));
}

TEST_F(Ordered, OtherStreamsAreLeftAlone) {
  EXPECT_FALSE(waits([&] { first.fill(x, 1); }, [&] { stream.copy(y, x); }, stream));
}

TEST_F(Ordered, ALaunchReadsTheConstantsThatHaveBeenHandedOut) {
  const Code with_global = compile(Source::cuda(R"(
      __constant__ int factor[4];
      extern "C" __global__ void assign(int* to, int value, int n) { *to = value * factor[n]; })"),
                                   {.target = device});
  const Kernel assign = with_global.kernel("assign");
  const Buffer factor = with_global.global("factor");
  const auto launch = [&](const Stream& on, const Buffer& to, const Handle& retain) {
    return [=] { on.launch(assign, {.retain = retain}, to, 1, 1); };
  };
  EXPECT_TRUE(waits([&] { first.fill(factor, 2); }, launch(second, y, {})));
  EXPECT_FALSE(waits(launch(first, z, {}), launch(second, y, {})));
  EXPECT_TRUE(waits(launch(first, z, writes(factor)), launch(second, y, {})));
  const Graph child(device);
  child.launch(assign, {}, y, 1, 1);
  const Graph outer(device);
  outer.embed(child);
  const Executable replay = outer.instantiate();
  EXPECT_TRUE(waits([&] { first.fill(factor, 2); }, [&] { second.launch(replay); }));
}

TEST_F(Ordered, AReplayUsesWhatItsNodesNowDo) {
  const Graph graph(device);
  const Node node = graph.launch(add, {}, y, x, n);
  const Executable replay = graph.instantiate();
  EXPECT_FALSE(waits_for_a_read([&] { second.launch(replay); }));
  EXPECT_TRUE(waits([&] { first.launch(replay); }, [&] { second.fill(x, 1); }));
  replay.change(node).set_argument(0, x);
  EXPECT_TRUE(waits_for_a_read([&] { second.launch(replay); }));
}

TEST_F(Ordered, AConsumerOfAnExportSeesOtherImportsWrites) {
  const Producer producer;
  const Tensor again = from_dlpack(producer.give(x));
  for (const Stream& consumer : {second, stream}) {
    const auto hand_over = [&] { (void)from_dlpack(to_dlpack(again, {.consumer = consumer})); };
    EXPECT_TRUE(waits([&] { first.fill(x, 1); }, hand_over, consumer));
  }
  const auto consume = [&] { (void)from_dlpack(to_dlpack(again, {.consumer = first})); };
  EXPECT_TRUE(waits(consume, [&] { second.copy(y, x); }));
}

TEST_F(Ordered, AWaitThatIsImpliedIsLeftOut) {
  if (simulator() == nullptr) GTEST_SKIP() << "only the simulated driver counts its calls";
  const Stream third = device.create_stream({.ordered = true});
  const Gate gate(first);
  const long before = driver_calls("cuStreamWaitEvent");
  first.fill(x, 1);
  second.copy(y, x);
  third.launch(add, {}, x, y, n);  // The second has already waited for the first.
  third.copy(z, y);
  EXPECT_EQ(driver_calls("cuStreamWaitEvent") - before, 2);
}

TEST_F(Ordered, ABufferThatGoesBackIsNotHeldUpByLaterWork) {
  first.fill(x, 1);
  second.copy(y, x);
  const Gate gate(second);
  first.fill(x, 2);
  first.synchronize();
  EXPECT_EQ(read(y), Ints(n, 1));
}

TEST_F(Ordered, TheHostAndAGpuWaitForEachOtherAndTheCallerForNeither) {
  const Stream host = Device::host().create_stream({.ordered = true});
  const Buffer up = device.pinned_memory().allocate(x.size());
  const Buffer down = device.pinned_memory().allocate(x.size());
  const Buffer result = host.allocate(x.size());
  Gate gate(host);
  host.fill(up, 5);
  first.copy(x, up);
  second.copy(down, x);
  host.copy(result, down);
  EXPECT_FALSE(second.done());
  gate.open();
  host.synchronize();
  EXPECT_EQ(result.values<const int>()[3], 5);

  // Only the caller can wait for ordinary memory, which the driver reads at once.
  host.call([] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
  host.fill(result, 6);
  first.copy(y, result);
  first.synchronize();
  EXPECT_EQ(read(y), Ints(n, 6));
}

TEST_F(Ordered, InACaptureTheWaitsBecomeEdges) {
  const Stream third = device.create_stream({.ordered = true});
  const Graph graph = capture(first, [&] {
    first.fill(x, 2);
    first.fill(z, 3);
    second.copy(y, x);
    first.launch(add, {}, z, x, n);
    third.launch(add, {}, y, z, n);
  });
  EXPECT_FALSE(second.is_capturing());
  const std::vector<Node> nodes = graph.nodes();
  ASSERT_EQ(nodes.size(), 5U);
  EXPECT_EQ(nodes[2].dependencies(), std::vector{nodes[0]});
  EXPECT_EQ(nodes[3].dependencies(), std::vector{nodes[1]});
  EXPECT_EQ(nodes[4].dependencies().size(), 2U);
  EXPECT_EQ(read(y), Ints(n, 0));
  third.launch(graph.instantiate());
  second.copy(x, y);
  second.synchronize();
  EXPECT_EQ(read(x), Ints(n, 7));
}

TEST_F(Ordered, AnAbandonedCaptureLetsItsStreamsGo) {
  {
    const Capture abandoned(first);
    first.fill(x, 2);
    second.copy(y, x);
    EXPECT_TRUE(second.is_capturing());
  }
  second.copy(y, x);
  second.synchronize();
  EXPECT_EQ(read(y), Ints(n, 1));
}

TEST_F(Ordered, ThreadsLoseNoUpdate) {
  const Buffer pair = ints({0, 0});
  {
    std::vector<std::jthread> threads;
    for (int id = 0; id < 4; ++id) {
      threads.emplace_back([&, id] {
        const Stream mine = id < 2 ? device.create_stream({.ordered = true}) : first;
        for (int round = 0; round < 100; ++round) {
          const Batch scope(round % 2 == 0 ? mine : second);
          mine.launch(add, {}, pair, x, 2);
        }
      });
    }
  }
  second.copy(y.subbuffer(0, 8), pair);
  second.synchronize();
  EXPECT_EQ(read(y), (Ints{400, 400, 0, 0}));
}

TEST_F(Ordered, AdoptedMemoryCountsAlsoWhereItIsOnlyRetained) {
  const Buffer adopted(own(x), x.data(), x.size(), {.place = device});
  EXPECT_TRUE(waits_for_a_read([&] { second.enqueue({adopted}, [](void*) {}); }));
  const Tensor half(own(x), x.data(), Layout({2}, dtype::int32), {.place = device});
  const auto call = [&] { second.call([] {}, {.retain = Group{half}}); };
  EXPECT_TRUE(waits([&] { first.fill(x.subbuffer(4, 4), 1); }, call));
  EXPECT_FALSE(waits([&] { first.fill(x.subbuffer(8, 4), 1); }, call));
}

TEST_F(Ordered, AUseOutlastsAGroupThatStoodAsItsOwner) {
  EXPECT_TRUE(
      waits([&] { first.fill(Buffer(Group{z, x}, x.data(), x.size(), {.place = device}), 1); },
            [&] { second.copy(y, x); }));
}

TEST_F(Ordered, DeletingAnExportDrawsNoStreamIntoACapture) {
  DLManagedTensorVersioned* exported = to_dlpack(x.view({n}, dtype::int32), {.consumer = second});
  (void)capture(first, [&] {
    first.fill(x, 2);
    exported->deleter(exported);
    EXPECT_FALSE(second.is_capturing());
  });
}

}  // namespace
}  // namespace tenure::test
