/// Which runs are replayed, what is patched, and the bounds of the cache.
#include <cstring>

#include "tests/support/heap.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Replays : public CudaTest {
 protected:
  /// What one batch adds to the statistics: replayed, patched, direct and built.
  using Counts = std::array<std::size_t, 4>;

  Counts counts_of(const std::function<void()>& body) const {
    const BatchStatistics before = stream.batch_statistics();
    batch(stream, body);
    const BatchStatistics after = stream.batch_statistics();
    return {after.replayed - before.replayed, after.patched - before.patched,
            after.direct - before.direct, after.built - before.built};
  }

  /// One of 4096 runs of 6 commands, each of a shape of its own.
  Counts run_number(unsigned number, const Buffer& word) const {
    return counts_of([&] {
      for (unsigned digit = 0; digit < 6; ++digit, number /= 4) {
        if (number % 4 == 0) stream.launch(kernel("nothing"), {});
        if (number % 4 == 1) stream.fill(word, std::uint8_t{1});
        if (number % 4 == 2) stream.fill(word, 0x01020304);
        if (number % 4 == 3) stream.copy(word.subbuffer(0, 2), word.subbuffer(2, 2));
      }
    });
  }
};

TEST_F(Replays, PatchOnlyWhatDiffers) {
  const Buffer words = ints(Ints(8));
  const Buffer copy = ints(Ints(8));
  const auto turn = [&](int value, int blocks, std::size_t first) {
    return counts_of([&] {
      stream.fill(words, value);
      stream.launch(kernel("nothing"), {});
      stream.launch(kernel("assign"), {.grid = blocks, .block = 2}, words, 9, 2 * blocks);
      stream.launch(kernel("add"), {}, words, words, 1);
      stream.copy(copy.subbuffer(0, 16), words.subbuffer(first * sizeof(int), 16));
    });
  };
  EXPECT_EQ(turn(1, 1, 0), (Counts{0, 0, 5, 0}));
  EXPECT_EQ(turn(1, 1, 0), (Counts{5, 0, 0, 1}));
  EXPECT_EQ(read(copy), (Ints{18, 9, 1, 1, 0, 0, 0, 0}));
  EXPECT_EQ(turn(2, 1, 0), (Counts{4, 1, 0, 0}));
  EXPECT_EQ(read(copy), (Ints{18, 9, 2, 2, 0, 0, 0, 0}));
  EXPECT_EQ(turn(2, 3, 3), (Counts{3, 2, 0, 0}));
  EXPECT_EQ(read(copy), (Ints{9, 9, 9, 2, 0, 0, 0, 0}));
}

TEST_F(Replays, GiveEachOfAModelsRunsItsOwnExecutableSoThatWeightsNeedNoPatch) {
  const Buffer word = ints({0});
  const auto step = [&] {
    for (int layer = 0; layer < 5; ++layer) {
      for (int i = 0; i < 3; ++i) stream.launch(kernel("assign"), {}, word, layer, 1);
      stream.enqueue({}, [](void*) {});
    }
  };
  EXPECT_EQ(counts_of(step), (Counts{3, 9, 3 + 5, 1}));
  for (int turn = 0; turn < 3; ++turn) (void)counts_of(step);
  EXPECT_EQ(counts_of(step), (Counts{15, 0, 5, 0}));
}

TEST_F(Replays, NeedNoPatchForAnArgumentsPadding) {
  struct Padded {
    char factor;
    int* to;
  };
  const Buffer word = ints({1});
  for (int turn = 0; turn < 5; ++turn) {
    Padded job{};
    std::memset(&job, turn, sizeof job);
    job.factor = 2;
    job.to = static_cast<int*>(word.data());
    batch(stream, [&] {
      for (int i = 0; i < 2; ++i) stream.launch(kernel("multiply_padded"), {}, job);
    });
  }
  EXPECT_EQ(read(word), Ints{1024});
  EXPECT_EQ(stream.batch_statistics().replayed, 8U);
}

TEST_F(Replays, KeepTheirOrderWhenManyAreQueuedBehindSlowWork) {
  const Buffer state = ints({0});
  const Buffer zero = ints({0});
  unsigned expected = 0;
  Gate gate(stream);
  for (unsigned turn = 0; turn < 100; ++turn) {
    batch(stream, [&] {
      for (unsigned i = 0; i < 6; ++i) {
        stream.launch(kernel("mix"), {}, state, zero, turn * i, 1);
        expected = 31 * expected + turn * i;
      }
    });
  }
  gate.open();
  EXPECT_EQ(read(state), Ints{static_cast<int>(expected)});
  EXPECT_EQ(stream.batch_statistics().built, 1U);
}

TEST_F(Replays, OfALoopWithTemporariesNeedNoPatch) {
  const Buffer sum = ints({0});
  const auto step = [&] {
    // The layers launch the same kernels, and the temporaries go in another order than they came.
    for (int layer = 0; layer < 24; ++layer) {
      std::array temporaries{stream.allocate(100), stream.allocate(100), stream.allocate(9000)};
      for (const Buffer& each : temporaries) stream.launch(kernel("assign"), {}, each, layer, 1);
      stream.launch(kernel("add"), {}, sum, temporaries[1], 1);
      temporaries[0] = {};
    }
  };
  for (int turn = 0; turn < 4; ++turn) (void)counts_of(step);
  EXPECT_EQ(counts_of(step), (Counts{96, 0, 0, 0}));
  EXPECT_EQ(read(sum), Ints{5 * 276});
}

TEST_F(Replays, TellSortsOfMemoryAndNewAllocationsApart) {
  const Buffer source = ints({5});
  const auto copy_to = [&](const Buffer& target) {
    const Counts counts = counts_of([&] {
      for (int i = 0; i < 4; ++i) stream.copy(target, source);
    });
    EXPECT_EQ(read(target), Ints{5});
    return counts;
  };
  // The driver patches a copy within each of these groups, but not from one group to the other.
  const std::vector<std::vector<MemoryResource>> groups{
      {device.memory(), device.create_virtual_memory(mebibyte), device.shareable_memory()},
      {device.plain_memory(), device.pinned_memory()}};
  for (const std::vector<MemoryResource>& group : groups) {
    EXPECT_EQ(copy_to(group[0].allocate(sizeof(int))), (Counts{0, 0, 4, 0}));
    EXPECT_EQ(copy_to(group[0].allocate(sizeof(int))), (Counts{4, 0, 0, 1}));
    for (const MemoryResource& memory : group) {
      synchronize();
      memory.trim();
      // The address may well be the same.
      EXPECT_EQ(copy_to(memory.allocate(sizeof(int))), (Counts{0, 4, 0, 0}));
    }
  }
}

TEST_F(Replays, GiveAFillThatGrowsItsValueAtEveryTurn) {
  const Buffer memory = stream.allocate(4100);
  for (const std::size_t bytes : {128, 128, 4100, 4100, 4100}) {
    const Buffer part = memory.subbuffer(0, bytes);
    batch(stream, [&] {
      stream.fill(part, std::uint16_t{0x3f80});
      for (int i = 0; i < 3; ++i) stream.launch(kernel("nothing"), {});
    });
    EXPECT_EQ(stream.download<std::uint16_t>(part), std::vector<std::uint16_t>(bytes / 2, 0x3f80));
  }
  EXPECT_EQ(stream.batch_statistics().built, 1U);
}

TEST_F(Replays, AreBuiltWithoutWaitingForAnotherStream) {
  const Buffer word = ints({0});
  const long waits = driver_calls("instantiation that waits");
  const Gate gate(device.create_stream());
  for (unsigned number = 0; number < 256; ++number) {
    (void)run_number(number / 2, word);
    (void)stream.done();  // The simulated driver works only when asked.
  }
  EXPECT_EQ(stream.batch_statistics().built, 128U);
  EXPECT_EQ(driver_calls("instantiation that waits"), waits);
}

TEST_F(Replays, LeaveOutLaunchesWithAPriorityAndCooperativeOnes) {
  const auto body = [&] {
    for (int i = 0; i < 4; ++i) stream.launch(kernel("nothing"), {});
    stream.launch(kernel("nothing"), {.priority = -1});
    stream.launch(kernel("nothing"), {.cooperative = true});
    for (int i = 0; i < 4; ++i) stream.launch(kernel("nothing"), {.grid = 2, .cluster = 2});
  };
  if (!device.properties().has_clusters) GTEST_SKIP() << "needs clusters";
  (void)counts_of(body);
  EXPECT_EQ(counts_of(body), (Counts{8, 0, 2, 2}));
}

TEST_F(Replays, AreNotBuiltForRunsThatNeverRecurAndSeldomForPairs) {
  const Buffer word = ints({0});
  for (unsigned number = 0; number < 300; ++number) (void)run_number(number, word);
  EXPECT_EQ(stream.batch_statistics().built, 0U);
  for (unsigned number = 600; number < 1800; ++number) (void)run_number(number / 2, word);
  EXPECT_LE(stream.batch_statistics().built, 128U + 1200 / 64);
}

TEST_F(Replays, DoNotThrashInALoopTooLongForThemAndMakeWayForTheNext) {
  const Buffer word = ints({0});
  const auto loop = [&](unsigned first, unsigned count) {
    std::array<std::size_t, 2> replayed_and_built{};
    for (unsigned number = first; number < first + count; ++number) {
      const Counts counts = run_number(number, word);
      replayed_and_built = {replayed_and_built[0] + counts[0] / 6,
                            replayed_and_built[1] + counts[3]};
    }
    return replayed_and_built;
  };
  (void)loop(0, 160);
  EXPECT_EQ(loop(0, 160), (std::array<std::size_t, 2>{128, 128}));
  EXPECT_EQ(loop(0, 160), (std::array<std::size_t, 2>{128, 0}));
  for (int turn = 0; turn < 3; ++turn) (void)loop(1000, 10);
  EXPECT_EQ(loop(1000, 10), (std::array<std::size_t, 2>{10, 0}));
}

TEST_F(Replays, KeepNoBufferAliveAndNoKernelLoaded) {
  const auto objects = [] {
    synchronize();
    return simulator() != nullptr ? simulator()->live_objects() : 0;
  };
  const std::size_t before = objects();
  const Probe probe;
  const Signature signature = Signature::parse("int*, int, int");
  for (int load = 0; load < 2; ++load) {
    EXPECT_TRUE(eventually([&] { return probe.releases() == 2 * load; }));
    const Library library = probe.watch(load_kernels());
    const Buffer word = probe.watch(device.memory().allocate(sizeof(int)));
    const auto body = [&] {
      for (int i = 0; i < 4; ++i)
        stream.launch(library.kernel("assign").typed(signature), {}, word, i, 1);
    };
    // The second library's kernels may have the first's addresses.
    EXPECT_EQ(counts_of(body), (Counts{0, 0, 4, 0}));
    EXPECT_EQ(counts_of(body), (Counts{4, 0, 0, 1}));
  }
  EXPECT_TRUE(eventually([&] { return probe.releases() == 4; }));
  EXPECT_EQ(objects(), before);
}

TEST_F(Replays, GoWithTheirStream) {
  if (simulator() == nullptr) GTEST_SKIP() << "only the simulated driver counts its objects";
  const std::size_t before = simulator()->live_objects();
  Stream other = device.create_stream();
  for (int turn = 0; turn < 2; ++turn) {
    const Batch scope(other);
    for (int i = 0; i < 4; ++i) other.launch(kernel("nothing"), {});
  }
  EXPECT_EQ(other.batch_statistics().built, 1U);
  other.synchronize();
  other = {};
  EXPECT_TRUE(eventually([&] { return simulator()->live_objects() == before; }));
}

TEST_F(Replays, GiveWayToDirectLaunchesWhenTheDriverRefusesThem) {
  if (simulator() == nullptr) GTEST_SKIP() << "only the simulated driver can be made to fail";
  const Buffer word = ints({0});
  int value = 0;
  const auto body = [&] {
    for (int i = 0; i < 4; ++i) stream.launch(kernel("assign"), {}, word, ++value, 1);
  };
  const auto expect_direct_despite = [&](const char* call) {
    simulator()->fail_every(call);
    EXPECT_EQ(counts_of(body)[2], 4U) << call;
    simulator()->fail_every(nullptr);
    EXPECT_EQ(read(word), Ints{value}) << call;
  };
  for (const char* call :
       {TENURE_SYMBOL(cuGraphAddKernelNode), TENURE_SYMBOL(cuGraphInstantiate)}) {
    EXPECT_EQ(counts_of(body), (Counts{0, 0, 4, 0}));
    expect_direct_despite(call);
  }
  for (const char* call : {TENURE_SYMBOL(cuGraphExecKernelNodeSetParams), "cuGraphLaunch"}) {
    (void)counts_of(body);
    EXPECT_EQ(counts_of(body), (Counts{4, 0, 0, 1}));
    expect_direct_despite(call);
  }
}

TEST_F(Replays, OfAMillionCommandsTakeFlatMemory) {
  const Kernel assign = kernel("assign");
  const Kernel early = load_early_kernels().kernel("mix");
  const auto call = [](CUstream queue, int* to) {
    RAW(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(to), 0, 1, queue);
  };
  const Buffer last = ints({0});
  track_owners(false);
  Batch scope(stream);
  const auto run = [&](int commands) {
    for (int i = 0; i < commands; i += 2) {
      // Now and then the loop has a stretch with every option.
      std::optional<Batch> parallel;
      if (i % 50'000 < 5000) parallel.emplace(stream, BatchOptions{.parallel = true});
      if (parallel && i % 16 == 0) stream.invoke(call, last);
      if (parallel && i % 16 == 2) stream.launch(early, {}, last, last, i, 1);
      stream.launch(assign, {}, stream.allocate(1 + i % 5000), i, 0);
      stream.launch(assign, {}, last, i, 1);
      // The simulated driver works only when asked. Asking ends a run, so the interval divides the
      // loop's period, and the warm-up sees every run.
      if (i % 1000 == 0) (void)stream.done();
    }
    stream.synchronize();
  };
  {
    // The heap keeps the size that the longest queue needed, so the warm-up fills the queue.
    Gate gate(stream);
    const std::jthread opener([&gate] {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      gate.open();
    });
    run(100'000);
  }
  run(200'000);  // By now each of the loop's runs has its executable.
  const std::size_t warm = heap_bytes();
  const std::size_t reserved = device.memory().statistics().reserved_bytes;
  run(700'000);
  EXPECT_LE(heap_bytes(), warm + mebibyte);
  EXPECT_EQ(device.memory().statistics().reserved_bytes, reserved);
  EXPECT_EQ(read(last), Ints{699'998});
  EXPECT_GT(stream.batch_statistics().patched, 900'000U);
  track_owners(true);
}

}  // namespace
}  // namespace tenure::test
