#include <stdexcept>

#include "tests/modules/graph/raw_replay.hpp"

namespace tenure::test {
namespace {

class Captures : public CudaTest {
 protected:
  void expect_usable(const Stream& target) {
    const Buffer buffer = target.allocate(sizeof(int));
    target.fill(buffer, 77);
    target.synchronize();
    EXPECT_EQ(read(buffer), Ints{77});
  }

  /// Captures `body` with raw calls, in global mode, as another library would.
  CUgraph raw_capture(CUstream native, const std::function<void()>& body) {
    const Current current(device);
    RAW(cuStreamBeginCapture, native, CU_STREAM_CAPTURE_MODE_GLOBAL);
    body();
    CUgraph graph = nullptr;
    RAW(cuStreamEndCapture, native, &graph);
    return graph;
  }
};

TEST_F(Captures, OrdinaryStreamCodeWithForksAndAllocationsCapturesUnchanged) {
  const Probe probe;
  const Buffer sum = ints({0});
  const Stream side = device.create_stream();
  const auto work = [&] {
    const Buffer left = probe.watch(stream.allocate(sizeof(int)));
    stream.fill(left, 1);
    side.wait(stream);
    const Buffer right = probe.watch(side.allocate(sizeof(int)));
    side.fill(right, 10);
    stream.launch(kernel("add"), {}, sum, left, 1);
    stream.wait(side);
    stream.launch(kernel("add"), {}, sum, right, 1);
  };
  Graph graph = capture(stream, work);
  EXPECT_EQ(read(sum), Ints{0});
  EXPECT_TRUE(probe.held());
  EXPECT_EQ(graph.clone().nodes().size(), 4U);
  stream.launch(graph.instantiate());
  stream.launch(std::exchange(graph, {}).instantiate());
  work();
  EXPECT_EQ(read(sum), Ints{33});
  synchronize();
  EXPECT_EQ(probe.releases(), 4);
}

TEST_F(Captures, ACapturedNodeCanBeChangedAndLetsGo) {
  const Probe probe;
  const Buffer sum = ints({0});
  Buffer term = probe.watch(ints({1}));
  const Graph graph =
      capture(stream, [&] { stream.launch(kernel("add"), {}, sum, std::exchange(term, {}), 1); });
  EXPECT_TRUE(probe.held());
  graph.nodes().at(0).change().set_argument(1, ints({2}));
  EXPECT_EQ(probe.releases(), 1);
  graph.launch(kernel("add"), {}, sum, sum, 1);
  stream.launch(graph.instantiate());
  EXPECT_EQ(read(sum), Ints{4});
}

TEST_F(Captures, WhatForeignWorkUsedIsAnEdgeOfTheGraphAndOfItsClones) {
  const Probe probe;
  Buffer value = probe.watch(ints({0}));
  Graph graph = capture(stream, [&] {
    stream.enqueue({value}, [&](void* queue) {
      RAW(cuMemsetD32Async, value.native<CUdeviceptr>(), 1, 1, static_cast<CUstream>(queue));
    });
  });
  EXPECT_TRUE(refuses([&] { value.keep_alive(graph); }, {"cycle"}));
  value = {};
  graph = graph.clone();
  EXPECT_TRUE(probe.held());
  graph = {};
  EXPECT_TRUE(probe.released());
}

TEST_F(Captures, AnotherLibrarysCaptureRetainsWhatTenureEnqueues) {
  const Probe probe;
  const Buffer sum = ints({0});
  Buffer five = probe.watch(ints({5}));
  const Owned<CUstream> native = own(raw_stream(), [](CUstream raw) { RAW(cuStreamDestroy, raw); },
                                     {.kind = Kind("raw stream", {.may_wait = true})});
  CUgraph graph = raw_capture(*native, [&] {
    const Stream borrowed = Stream::borrow(device, *native);
    const Buffer scratch = probe.watch(borrowed.allocate(sizeof(int)));
    borrowed.copy(scratch, std::exchange(five, {}));
    borrowed.launch(kernel("add"), {}, sum, scratch, 1);
  });
  RawReplay raw(device, graph);
  RAW(cuGraphDestroy, graph);
  EXPECT_TRUE(probe.held());
  raw.launch(stream);
  raw.destroy();
  EXPECT_EQ(read(sum), Ints{5});
  EXPECT_TRUE(eventually([&] { return probe.releases() == 2; }));
}

TEST_F(Captures, AnotherLibrarysCaptureRetainsWhatAWarmUpUsedOnTheSameStream) {
  const Probe probe;
  const Stream theirs = Stream::adopt(device, raw_stream());
  const Kernel assign = load_kernels().kernel("assign");
  Buffer value = probe.watch(theirs.allocate(sizeof(int)));
  theirs.launch(assign, {}, value, 1, 1);
  theirs.launch(assign, {}, value, 1, 1);
  theirs.synchronize();
  CUgraph graph = raw_capture(theirs.native<CUstream>(),
                              [&] { theirs.launch(assign, {}, std::exchange(value, {}), 2, 1); });
  theirs.synchronize();
  EXPECT_TRUE(probe.held());
  RAW(cuGraphDestroy, graph);
  EXPECT_TRUE(probe.released());
}

TEST_F(Captures, AReplayWaitsForMemoryThatWasNotReadyWhenCaptured) {
  const Stream producer = device.create_stream();
  const Buffer out = ints({0});
  (void)producer.allocate(sizeof(int));
  Gate gate(producer);
  const Buffer late = producer.allocate(sizeof(int));
  const Graph graph = capture(stream, [&] {
    stream.fill(late, 6);
    stream.copy(out, late);
  });
  stream.launch(graph.instantiate());
  settle();
  EXPECT_FALSE(stream.done());
  gate.open();
  EXPECT_EQ(read(out), Ints{6});
}

TEST_F(Captures, AGlobalCaptureSurvivesDropsAndUseOnAnyThread) {
  const Probe probe;
  const auto handles = [&] {
    const Graph graph(device);
    graph.fill(ints({1}), 1);
    const Buffer in_flight = probe.watch(ints({1}));
    stream.fill(in_flight, 2);
    return std::vector<Handle>{
        in_flight,          probe.watch(stream.allocate(4)),  probe.watch(load_kernels()),
        probe.watch(graph), probe.watch(graph.instantiate()), probe.watch(device.create_stream())};
  };
  std::array sets{handles(), handles()};
  const Stream captured = Stream::adopt(device, raw_stream());
  const Buffer out = ints({0});
  CUgraph graph = raw_capture(captured.native<CUstream>(), [&] {
    captured.fill(out, 1);
    const auto disturb = [&](std::vector<Handle>& set) {
      const auto intact_after = [&](const char* step) {
        CUstreamCaptureStatus status{};
        RAW(cuStreamIsCapturing, captured.native<CUstream>(), &status);
        EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE) << "after " << step;
      };
      set.clear();
      intact_after("the drops");
      const Stream fresh = Device::cuda(0).create_stream();
      const Kernel assign = load_kernels().kernel("assign");
      intact_after("loading");
      fresh.launch(assign, {}, fresh.allocate(1 << 24), 1, 1);
      (void)device.pinned_memory().allocate(123'456);
      intact_after("allocating and launching");
      fresh.synchronize();
    };
    disturb(sets[0]);
    std::thread([&] { disturb(sets[1]); }).join();
    synchronize();
    EXPECT_EQ(probe.releases(), 12);
    captured.launch(kernel("add"), {}, out, out, 1);
  });
  ASSERT_NE(graph, nullptr);
  stream.launch(Graph::adopt(device, graph).instantiate());
  EXPECT_EQ(read(out), Ints{2});
}

TEST(FirstUse, DuringAGlobalCaptureDoesNotBreakIt) {
  if (driver_symbol("cuInit") == nullptr) GTEST_SKIP() << "needs a GPU";
  const auto scenario = [] {
    CUcontext context = nullptr;
    CUstream native = nullptr;
    CUgraph graph = nullptr;
    RAW(cuInit, 0);
    RAW(cuDevicePrimaryCtxRetain, &context, 0);
    RAW(cuCtxPushCurrent, context);
    RAW(cuStreamCreateWithPriority, &native, CU_STREAM_NON_BLOCKING, 0);
    RAW(cuStreamBeginCapture, native, CU_STREAM_CAPTURE_MODE_GLOBAL);
    const Stream stream = Stream::borrow(Device::cuda(0), native);
    stream.fill(stream.allocate(4), 1);
    RAW(cuStreamEndCapture, native, &graph);
    _exit(HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(scenario(), testing::ExitedWithCode(0), "");
}

TEST_F(Captures, OneThatARawCallHasEndedNoLongerHoldsItsStreams) {
  const Stream side = device.create_stream();
  auto* native = stream.native<CUstream>();
  Capture scope(stream);
  side.wait(stream);
  stream.wait(side);
  const Current current(device);
  CUgraph graph = nullptr;
  RAW(cuStreamEndCapture, native, &graph);
  RAW(cuGraphDestroy, graph);
  for (const Stream& each : {side, stream}) {
    EXPECT_FALSE(each.is_capturing());
    each.synchronize();
  }
}

TEST_F(Captures, InsideAnotherStreamsEnqueueOneCanBeDroppedButNotEnded) {
  // The capture is discarded when the enqueue ends, where the simulator takes a call for a drop's.
  if (simulator() != nullptr) simulator()->watch_drops(nullptr);
  std::optional<Capture> scope(std::in_place, stream);
  device.create_stream().enqueue({}, [&](void* /*native*/) {
    EXPECT_TRUE(refuses([&] { return scope->end(); }, {"inside another enqueue"}));
    scope.reset();
  });
  EXPECT_FALSE(stream.is_capturing());
  expect_usable(stream);
}

TEST_F(Captures, AnExceptionEndsTheCaptureOnEveryStream) {
  const Probe probe;
  const Stream side = device.create_stream();
  const auto failing = [&] {
    side.wait(stream);
    side.fill(probe.watch(side.allocate(4)), 1);
    throw std::logic_error("half way");
  };
  EXPECT_THROW((void)capture(stream, failing), std::logic_error);
  EXPECT_EQ(probe.releases(), 1);
  expect_usable(stream);
  expect_usable(side);
}

TEST_F(Captures, AForkedStreamStaysUntilTheEnd) {
  const Probe probe;
  const Probe idle;
  const Buffer value = ints({0});
  const Graph graph = capture(stream, [&] {
    {
      const Stream side = probe.watch(device.create_stream());
      EXPECT_FALSE(side.is_capturing());
      side.wait(stream);
      EXPECT_TRUE(side.is_capturing());
      side.fill(value, 3);
      stream.wait(side);
      idle.watch(device.create_stream()).wait(stream);
    }
    EXPECT_TRUE(probe.held() && idle.held());
  });
  EXPECT_TRUE(probe.released() && idle.released());
  EXPECT_FALSE(stream.is_capturing());
  stream.launch(graph.instantiate());
  EXPECT_EQ(read(value), Ints{3});
}

TEST_F(Captures, AnEventOfTheCaptureStaysUntilTheEnd) {
  const Probe probe;
  Capture scope(stream);
  stream.record(probe.watch(device.create_event()));
  EXPECT_TRUE(probe.held());
  const Graph graph = scope.end();
  EXPECT_TRUE(probe.released());
}

TEST_F(Captures, AnEventThatRawCallsCapturedMayBeDroppedBeforeTheEnd) {
  const Stream exposed = Stream::adopt(device, raw_stream());
  auto* native = exposed.native<CUstream>();
  for (const bool in_use : {false, true}) {
    Event event = in_use ? stream.record() : device.create_event();
    CUgraph graph = raw_capture(native, [&] {
      RAW(cuEventRecord, std::exchange(event, {}).native<CUevent>(), native);
      settle();
    });
    RAW(cuGraphDestroy, graph);
  }
}

TEST_F(Captures, AnUnjoinedForkIsRefused) {
  const Probe probe;
  const Stream side = device.create_stream();
  Capture scope(stream);
  stream.launch(kernel("nothing"), {});
  side.wait(stream);
  side.fill(probe.watch(side.allocate(4)), 1);
  EXPECT_TRUE(refuses([&] { return scope.end(); }, {"has not joined"}));
  EXPECT_TRUE(refuses([&] { return scope.end(); }, {"already ended"}));
  EXPECT_EQ(probe.releases(), 1);
  expect_usable(stream);
  expect_usable(side);
}

TEST_F(Captures, IllegalCallsAreRefusedAndTheCaptureGoesOn) {
  const Buffer out = ints({0});
  const Event outside = stream.record();
  const Executable replay = Graph(device).instantiate();
  const Graph graph = capture(stream, [&] {
    EXPECT_TRUE(refuses([&] { stream.synchronize(); }, {"being captured"}));
    EXPECT_TRUE(refuses([&] { return stream.done(); }, {"being captured"}));
    EXPECT_TRUE(refuses([&] { stream.record().synchronize(); }, {"in a capture"}));
    EXPECT_TRUE(refuses([&] { stream.wait(outside); }, {"outside"}));
    EXPECT_TRUE(refuses([&] { stream.launch(replay); }, {"embed"}));
    EXPECT_TRUE(refuses([&] { return Capture(stream); }, {"already"}));
    stream.fill(out, 3);
  });
  EXPECT_TRUE(refuses([&] { return Capture(Stream::borrow(device, nullptr)); }, {"legacy"}));
  EXPECT_TRUE(refuses([&] { return Capture(Stream::borrow(device, CU_STREAM_PER_THREAD)); },
                      {"per-thread"}));
  stream.launch(graph.instantiate());
  EXPECT_EQ(read(out), Ints{3});
}

TEST_F(Captures, ARawIllegalCallSpoilsOnlyTheCaptureEvenForAConditionalsBody) {
  const Probe probe;
  const Buffer out = ints({0});
  const Graph graph(device);
  const Graph body = graph.run_if(graph.create_condition(1)).body();
  const auto spoilt = [&] {
    stream.fill(probe.watch(stream.allocate(4)), 1);
    stream.enqueue({}, [](void* queue) {
      EXPECT_NE(RAW_CALL(cuStreamSynchronize, static_cast<CUstream>(queue)), CUDA_SUCCESS);
    });
    EXPECT_TRUE(refuses([&] { stream.fill(out, 1); }, {"spoilt"}));
  };
  EXPECT_TRUE(refuses([&] { return body.embed(capture(stream, spoilt)); }, {"illegal"}));
  if (simulator() != nullptr) {
    EXPECT_EQ(simulator()->take_violations(), 1);
  }
  EXPECT_EQ(probe.releases(), 1);
  body.embed(capture(stream, [&] { stream.fill(out, 8); }));
  stream.launch(graph.instantiate());
  EXPECT_EQ(read(out), Ints{8});
}

TEST_F(Captures, NoFenceIsCaptured) {
  for (const Stream& target : {stream, Stream::adopt(device, raw_stream())}) {
    const Probe probe;
    Buffer buffer = probe.watch(target.allocate(4));
    Buffer dropped_inside = probe.watch(target.allocate(4));
    target.fill(buffer, 1);
    target.fill(dropped_inside, 1);
    const auto work = [&] {
      target.fill(buffer, 2);
      dropped_inside = {};
      settle();
      target.fill(buffer, 3);
    };
    EXPECT_EQ(capture(target, work).nodes().size(), 2U);
    buffer = {};
    expect_usable(target);
    EXPECT_EQ(probe.releases(), 2);
  }
}

}  // namespace
}  // namespace tenure::test
