/// A batch changes when work starts, and nothing else.
#include <stdexcept>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Batches : public CudaTest {
 protected:
  void TearDown() override {
    sum = one = {};
    CudaTest::TearDown();
  }

  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    sum = ints({0});
    one = ints({1});
  }

  void count(const Stream& on, int times) const {
    for (int i = 0; i < times; ++i) on.launch(kernel("add"), {}, sum, one, 1);
  }

  static std::size_t submitted(const Stream& on) {
    const BatchStatistics all = on.batch_statistics();
    return all.replayed + all.patched + all.direct - all.why_direct.enqueued;
  }

  Buffer sum;
  Buffer one;
};

TEST_F(Batches, WithholdCommandsUntilTheOutermostEnds) {
  batch(stream, [&] {
    count(stream, 2);
    batch(stream, [&] { count(stream, 3); });
    EXPECT_EQ(submitted(stream), 0U);
  });
  EXPECT_EQ(submitted(stream), 5U);
  EXPECT_EQ(read(sum), Ints{5});
}

TEST_F(Batches, SendALongOneInRunsBeforeItEnds) {
  Batch scope(stream);
  count(stream, 70);
  EXPECT_EQ(submitted(stream), 8U + 24);
  scope.end();
  EXPECT_EQ(read(sum), Ints{70});
  EXPECT_TRUE(refuses([&] { scope.end(); }, {"already ended"}));
}

TEST_F(Batches, SubmitWhatWasGivenBeforeAnException) {
  const auto body = [&] {
    count(stream, 3);
    throw std::domain_error("the user's own");
  };
  EXPECT_THROW(batch(stream, body), std::domain_error);
  EXPECT_EQ(submitted(stream), 3U);
  EXPECT_EQ(read(sum), Ints{3});
}

TEST_F(Batches, RefuseAWrongArgumentAtItsCall) {
  batch(stream, [&] {
    count(stream, 1);
    EXPECT_TRUE(
        refuses([&] { stream.launch(kernel("add"), {}, sum, one); }, {"add", "3 arguments"}));
    count(stream, 1);
  });
  EXPECT_EQ(read(sum), Ints{2});
}

TEST_F(Batches, NameTheCommandThatTheDriverRefusesAndRunTheRest) {
  const auto body = [&] {
    count(stream, 2);
    stream.launch(kernel("assign"), {.grid = 64, .cluster = 64}, sum, 0, 1);
    count(stream, 2);
  };
  for (int turn = 1; turn <= 3; ++turn) {
    EXPECT_TRUE(refuses<DeviceError>([&] { batch(stream, body); }, {"launch 'assign'"}));
    EXPECT_EQ(read(sum), Ints{4 * turn});
  }
  batch(stream, [&] {
    body();
    EXPECT_TRUE(refuses<DeviceError>([&] { stream.synchronize(); }, {"launch 'assign'"}));
    body();
    std::jthread([&] { stream.synchronize(); }).join();  // It is not that thread's error.
    count(stream, 1);
    EXPECT_TRUE(refuses<DeviceError>([&] { return stream.done(); }, {"launch 'assign'"}));
  });
  {
    const Batch scope(stream);
    body();
  }
  EXPECT_EQ(take_errors().size(), 1U);
  EXPECT_EQ(read(sum), Ints{25});
}

TEST_F(Batches, LoseNoOtherCommandToOneThatTheDriverRefuses) {
  const Stream side = device.create_stream();
  const Buffer pinned = device.pinned_memory().allocate(sizeof(int));
  const Buffer ordinary = Device::host().memory().allocate(sizeof(int));
  const Executable replay = capture(stream, [&] { stream.fill(pinned, 1); }).instantiate();
  int* const result = pinned.values<int>().data();
  ordinary.values<int>()[0] = 1;
  // Each submits the run, and then sets the result to 1.
  const std::vector<std::pair<const char*, std::function<void()>>> commands{
      {"host call", [&] { stream.call([=] { *result = 1; }); }},
      {"priority", [&] { stream.launch(kernel("assign"), {.priority = -1}, pinned, 1, 1); }},
      {"pinned fill", [&] { stream.fill(pinned, 1); }},
      {"copy on the host", [&] { stream.copy(pinned, ordinary); }},
      {"replay", [&] { stream.launch(replay); }},
      {"a full run",
       [&] {
         count(stream, 40);
         stream.copy(pinned, one);
       }},
      {"another stream",
       [&] {
         side.wait(stream);
         side.fill(pinned, 1);
       }},
  };
  for (const auto& [name, command] : commands) {
    *result = 0;
    const auto body = [&] {
      stream.launch(kernel("assign"), {.grid = 64, .cluster = 64}, sum, 0, 1);
      command();
    };
    EXPECT_TRUE(refuses<DeviceError>([&] { batch(stream, body); }, {"launch 'assign'"})) << name;
    synchronize();
    EXPECT_EQ(*result, 1) << name;
  }
}

TEST_F(Batches, ThrowARefusedCommandsErrorFromALaterDownload) {
  batch(stream, [&] {
    stream.launch(kernel("assign"), {.grid = 64, .cluster = 64}, sum, 0, 1);
    stream.call([] {});
    EXPECT_TRUE(
        refuses<DeviceError>([&] { return stream.download<int>(sum); }, {"launch 'assign'"}));
  });
}

TEST_F(Batches, SubmitFirstForWhateverNeedsTheStreamsPosition) {
  const Stream side = device.create_stream();
  const Executable replay =
      capture(stream, [&] { stream.launch(kernel("nothing"), {}); }).instantiate();
  std::array<int, 1> ordinary{};
  const Buffer on_host(own(0), ordinary.data(), sizeof ordinary, {.place = Device::host()});
  Buffer fresh;
  const std::vector<std::pair<const char*, std::function<void()>>> needs{
      {"record", [&] { (void)stream.record(); }},
      {"another's wait", [&] { side.wait(stream); }},
      {"another's first use", [&] { side.fill(fresh, 0); }},
      {"enqueue", [&] { stream.enqueue({}, [](void*) {}); }},
      {"export", [&] { (void)from_dlpack(to_dlpack(sum.view({1}, dtype::int32))); }},
      {"replay", [&] { stream.launch(replay); }},
      {"done", [&] { (void)stream.done(); }},
      {"mark_ready", [&] { stream.mark_ready(fresh); }},
      {"capture", [&] { (void)capture(stream, [] {}); }},
      {"synchronize", [&] { stream.synchronize(); }},
      {"synchronize all", [&] { synchronize(); }},
      {"wait_until_unused", [&] { wait_until_unused(sum); }},
      {"wait_until_ready", [&] { wait_until_ready(fresh); }},
      {"host call", [&] { stream.call([] {}); }},
      {"another thread", [&] { std::jthread([&] { stream.fill(fresh, 0); }).join(); }},
  };
  const MemoryResource pool = device.create_pool({.reuse = false});
  Batch scope(stream);
  std::size_t given = 0;
  for (const auto& [name, need] : needs) {
    count(stream, 2);
    fresh = stream.allocate(sizeof(int), pool);
    EXPECT_EQ(submitted(stream), given) << name;
    need();
    EXPECT_EQ(submitted(stream), given += 2) << name;
  }
  count(stream, 1);
  stream.copy(on_host, sum);
  EXPECT_EQ(submitted(stream), given + 2);
  stream.synchronize();
  EXPECT_EQ(ordinary[0], static_cast<int>(given) + 1);
}

TEST_F(Batches, KeepWhatIsDroppedAndSubmitNothingForThat) {
  for (const bool borrowed : {false, true}) {
    const Stream on = borrowed ? Stream::adopt(device, raw_stream()) : stream;
    const Producer producer;
    const Probe library;
    Kernel add = library.watch(load_kernels()).kernel("add");
    Batch scope(on, {.exclusive = true});
    on.launch(std::exchange(add, {}), {}, sum, from_dlpack(producer.give(ints({10}))), 1);
    EXPECT_TRUE(producer.deleter.held());
    EXPECT_TRUE(library.held());
    EXPECT_EQ(submitted(on), 0U);
    scope.end();
    EXPECT_TRUE(producer.deleter.released());
    EXPECT_TRUE(library.released());
  }
  EXPECT_EQ(read(sum), Ints{20});
}

TEST_F(Batches, QueueAFreeBehindWhatIsWithheld) {
  const MemoryResource pool = device.create_pool({.reuse = false});
  batch(stream, [&] {
    for (int value = 1; value <= 40; ++value) {
      const Buffer temporary = stream.allocate(sizeof(int), pool);
      stream.launch(kernel("assign"), {}, temporary, value, 1);
      stream.launch(kernel("add"), {}, sum, temporary, 1);
    }
    EXPECT_EQ(submitted(stream), 8U + 24);
  });
  EXPECT_EQ(pending_bytes(), 0U);
  EXPECT_EQ(read(sum), Ints{820});
}

TEST_F(Batches, HoardNoLargeTemporaries) {
  for (const bool reuse : {false, true}) {
    const MemoryResource pool = device.create_pool({.reuse = reuse});
    batch(stream, [&] {
      for (std::size_t round = 0; round < 12; ++round) {
        stream.launch(kernel("assign"), {}, stream.allocate((100 + round) * mebibyte, pool), 0, 1);
      }
    });
    EXPECT_LE(pool.statistics().peak_reserved_bytes, 256 * mebibyte);
  }
}

TEST_F(Batches, SubmitForBackPressure) {
  const std::size_t budget = set_pending_budget(mebibyte);
  const Producer producer;
  batch(stream, [&] {
    for (int round = 0; round < 10; ++round) {
      const Buffer storage = device.memory().allocate(mebibyte);
      stream.launch(kernel("assign"), {}, from_dlpack(producer.give(storage)), 0, 1);
      EXPECT_LE(pending_bytes(), 3 * mebibyte);
    }
  });
  set_pending_budget(budget);
  stream.synchronize();
  EXPECT_EQ(producer.deleter.releases(), 10);
}

TEST_F(Batches, RunDirectlyOnAStreamThatOthersCanSeeUnlessExclusive) {
  const Stream adopted = Stream::adopt(device, raw_stream());
  batch(adopted, [&] {
    count(adopted, 2);
    EXPECT_EQ(submitted(adopted), 2U);
    batch(adopted,
          [&] {
            count(adopted, 3);
            EXPECT_EQ(submitted(adopted), 2U);
          },
          {.exclusive = true});
    EXPECT_EQ(submitted(adopted), 5U);
  });
  adopted.synchronize();
  batch(stream, [&] {
    count(stream, 2);
    (void)stream.native();
    EXPECT_EQ(submitted(stream), 2U);
    count(stream, 1);
    EXPECT_EQ(submitted(stream), 3U);
  });
  EXPECT_EQ(read(sum), Ints{8});
}

TEST_F(Batches, WithholdNothingOnThePerThreadStreamWhichNoOtherThreadCouldSubmit) {
  const Stream mine = Stream::borrow(device, CU_STREAM_PER_THREAD);
  Gate gate(mine);
  mine.fill(sum, 5);
  const Batch scope(mine, {.exclusive = true});
  count(mine, 1);
  std::jthread other([&] { wait_until_unused(sum); });
  settle();
  gate.open();
  other.join();
  EXPECT_EQ(read(sum), Ints{6});
}

TEST_F(Batches, LetABorrowedStreamBeDestroyedAtTheirEnd) {
  const Current current(device);
  CUstream native = raw_stream();
  const Probe probe;
  for (int turn = 0; turn < 3; ++turn) {
    const Stream borrowed = Stream::borrow(device, native);
    const Batch scope(borrowed, {.exclusive = true});
    count(borrowed, 8);
    borrowed.retain(probe.make());
  }
  RAW(cuStreamDestroy, native);
  EXPECT_TRUE(eventually([&] { return probe.releases() == 3; }));
  EXPECT_EQ(read(sum), Ints{24});
}

TEST_F(Batches, DoNothingInACaptureOrOnTheHost) {
  const Graph graph = capture(stream, [&] { batch(stream, [&] { count(stream, 5); }); });
  EXPECT_EQ(graph.nodes().size(), 5U);
  batch(stream, [&] {
    count(stream, 1);
    stream.launch(capture(stream, [&] { count(stream, 6); }).instantiate());
    count(stream, 1);
  });
  EXPECT_EQ(read(sum), Ints{8});

  const Stream host = Device::host().create_stream();
  const Buffer word = host.allocate(sizeof(int));
  batch(host, [&] { host.fill(word, 3); });
  host.synchronize();
  EXPECT_EQ(word.values<int>()[0], 3);
  EXPECT_EQ(host.batch_statistics().why_direct.batching_off, 1U);
}

TEST_F(Batches, LeaveAnotherLibrarysGlobalCaptureIntact) {
  const Current current(device);
  CUstream other = raw_stream();
  RAW(cuStreamBeginCapture, other, CU_STREAM_CAPTURE_MODE_GLOBAL);
  for (int turn = 0; turn < 3; ++turn) {
    batch(stream, [&] {
      stream.fill(one, 1);
      count(stream, 7);
    });
  }
  CUgraph graph = nullptr;
  RAW(cuStreamEndCapture, other, &graph);
  RAW(cuGraphDestroy, graph);
  RAW(cuStreamDestroy, other);
  EXPECT_EQ(stream.batch_statistics().replayed, 16U);
  EXPECT_EQ(read(sum), Ints{21});
}

TEST_F(Batches, StartNoKernelEarlyOnMemoryThatWasJustReused) {
  for (int turn = 0; turn < 3; ++turn) {
    const Buffer seen = ints({0});
    const long before = driver_calls("early start");
    const long joins = driver_calls("join");
    Buffer y;
    batch(stream, [&] {
      Buffer x = stream.allocate(sizeof(int));
      const void* address = x.data();
      stream.fill(x, 1);
      stream.launch(kernel("read_late"), {}, seen, std::exchange(x, {}));
      // It may end before the kernel that it overlaps.
      stream.launch(kernel("nothing"), {.programmatic = true});
      y = stream.allocate(sizeof(int));
      EXPECT_EQ(y.data(), address);
      stream.launch(kernel("assign"), {.programmatic = true}, y, 7, 1);
      stream.launch(kernel("nothing"), {.programmatic = true});
    });
    // Directly, then as the edge of a new graph, and then from that graph.
    EXPECT_EQ(driver_calls("early start") - before, simulator() != nullptr && turn < 2 ? 2 : 0);
    EXPECT_EQ(driver_calls("join") - joins, simulator() != nullptr && turn == 1 ? 1 : 0);
    EXPECT_EQ(read(seen), Ints{1});
    EXPECT_EQ(read(y), Ints{7});
  }
}

TEST_F(Batches, LaunchDirectlyIfEachLaunchIsToReportItsOwnFault) {
  setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
  const Stream blocking = device.create_stream();
  unsetenv("CUDA_LAUNCH_BLOCKING");
  const Buffer sum = ints({0});
  const Buffer one = ints({1});
  for (int turn = 0; turn < 3; ++turn) {
    const Batch scope(blocking);
    for (int i = 0; i < 8; ++i) blocking.launch(kernel("add"), {}, sum, one, 1);
  }
  blocking.synchronize();
  EXPECT_EQ(blocking.batch_statistics().replayed, 0U);
  EXPECT_EQ(read(sum), Ints{24});
}

TEST_F(Batches, FollowTheLengthsOfFillsAndCopies) {
  const Buffer from = ints({0, 0, 0, 0});
  const Buffer to = ints({0, 0, 0, 0});
  for (const int count : {4, 4, 3, 2, 1}) {
    const Batch scope(stream);
    const Buffer part = from.subbuffer(0, count * sizeof(int));
    stream.fill(part, count);
    stream.copy(to.subbuffer(0, part.size()), part);
    for (int i = 0; i < 6; ++i) stream.launch(kernel("nothing"), {});
  }
  EXPECT_EQ(read(to), (Ints{1, 2, 3, 4}));
  EXPECT_EQ(stream.batch_statistics().built, 1U);
}

}  // namespace
}  // namespace tenure::test
