/// Kernels that run together: the branches of a parallel batch, and early starts.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

struct Job {
  const int* from;
  int* to;
  int factor;
};

class Overlap : public CudaTest {
 protected:
  /// How often the simulated driver sees `event` during `body`.
  static long count(const char* event, const std::function<void()>& body) {
    const long before = driver_calls(event);
    body();
    return driver_calls(event) - before;
  }
  /// A real driver counts nothing.
  static long if_simulated(long expected) { return simulator() != nullptr ? expected : 0; }

  void in_parallel(int turns, const std::function<void()>& body) const {
    for (int turn = 0; turn < turns; ++turn) batch(stream, body, {.parallel = true});
  }
};

using ParallelBatch = Overlap;

TEST_F(ParallelBatch, BranchesWhereCommandsOnlyReadOrUseOtherBytes) {
  const Kernel add = compile_kernels().kernel("add");
  const Buffer words = ints({1, 0, 0, 0, 0});
  const auto word = [&](std::size_t index) { return words.subbuffer(4 * index, 4); };
  const auto step = [&] {
    stream.launch(add, {}, word(0), word(0), 1);
    stream.launch(add, {}, word(1), word(0), 1);
    stream.launch(add, {}, word(2), word(0), 1);
    stream.copy(word(3), word(0));
    stream.launch(add, {}, words.subbuffer(12, 8), words.subbuffer(4, 8), 2);
  };
  EXPECT_EQ(count("join", [&] { in_parallel(10, step); }), if_simulated(1));
  EXPECT_EQ(read(words), (Ints{1024, 2046, 2046, 3070, 4072}));
  EXPECT_EQ(stream.batch_statistics().replayed, 45U);
  EXPECT_EQ(count("join",
                  [&] {
                    for (int i = 0; i < 3; ++i) batch(stream, step);
                  }),
            0);
}

TEST_F(ParallelBatch, HasAnotherExecutableForOtherEdges) {
  const Buffer one = ints({1});
  const Buffer a = ints({0});
  const Buffer b = ints({0});
  for (int turn = 0; turn < 40; ++turn) {
    in_parallel(1, [&] {
      stream.launch(kernel("assign"), {}, a, turn, 1);
      stream.launch(kernel("add"), {}, b, reads(turn < 4 ? one : a), 1);
    });
  }
  EXPECT_EQ(read(b), Ints{4 + (4 + 39) * 18});
  EXPECT_EQ(stream.batch_statistics().built, 2U);
}

TEST_F(ParallelBatch, PutsOffTheReuseOfATemporaryThatWouldCostABranch) {
  const std::array sums{ints({0}), ints({0})};
  std::vector<void*> addresses;
  const auto step = [&] {
    addresses.clear();
    for (const Buffer& sum : sums) {
      const Buffer temporary = stream.allocate(4);
      addresses.push_back(temporary.data());
      stream.launch(kernel("assign"), {}, temporary, 1, 1);
      stream.launch(kernel("add"), {}, sum, reads(temporary), 1);
    }
    stream.launch(kernel("add"), {}, sums[0], reads(sums[1]), 1);
  };
  EXPECT_EQ(count("join", [&] { in_parallel(3, step); }), if_simulated(1));
  EXPECT_NE(addresses[0], addresses[1]);
  const std::size_t patched = stream.batch_statistics().patched;
  in_parallel(3, step);
  EXPECT_EQ(stream.batch_statistics().patched, patched);
  EXPECT_EQ(read(sums[0]), Ints{27});
  batch(stream, step);
  EXPECT_EQ(addresses[0], addresses[1]);
}

TEST_F(ParallelBatch, OrdersTheUsesOfALargeTemporaryThatItReuses) {
  const std::array sums{ints({0}), ints({0})};
  in_parallel(30, [&] {
    for (int i = 0; i < 2; ++i) {
      const Buffer temporary = stream.allocate(2 * mebibyte);
      stream.launch(kernel("assign"), {}, temporary, i + 1, 1);
      stream.launch(kernel("add"), {}, sums[i], reads(temporary), 1);
    }
  });
  EXPECT_EQ(read(sums[0]), Ints{30});
  EXPECT_EQ(read(sums[1]), Ints{60});
}

TEST_F(ParallelBatch, RunsNothingBesideACommandThatMayUseOtherMemory) {
  const Buffer source = ints({0});
  const Buffer sum = ints({0});
  const Buffer copy = ints({0});
  auto* const from = static_cast<int*>(source.data());
  auto* const to = static_cast<int*>(copy.data());
  const Buffer table = stream.allocate(sizeof from);
  stream.copy(table, std::bit_cast<std::uint64_t>(from));
  const Kernel borrowed = Kernel::borrow(device, kernel("gather").native());
  const auto gather = [&](const Kernel& code, const Handle& retain) {
    stream.zero(copy);
    stream.launch(code, {.retain = retain}, copy, reads(table), 1);
  };
  const std::vector<std::function<void()>> copies{
      [&] { stream.launch(kernel("read_slowly"), {}, unmanaged(to), unmanaged(from)); },
      [&] { stream.launch(kernel("read_slowly"), {}, copy, std::bit_cast<std::uint64_t>(from)); },
      [&] { stream.launch(kernel("scale"), {}, Job{from, to, 1}); }, [&] { gather(borrowed, {}); },
      [&] { gather(kernel("gather"), reads(source)); }};
  for (std::size_t which = 0; which < copies.size(); ++which) {
    stream.zero(sum);
    int value = 0;
    in_parallel(12, [&] {
      stream.launch(kernel("assign"), {}, source, ++value, 1);
      copies[which]();
      stream.launch(kernel("assign"), {}, source, -1, 1);
      stream.launch(kernel("add"), {}, sum, reads(copy), 1);
    });
    EXPECT_EQ(read(sum), Ints{78}) << which;
  }
}

TEST_F(ParallelBatch, LaunchesProgrammaticKernelsAsOrdinaryOnes) {
  const Buffer word = ints({0});
  const auto step = [&] {
    for (int i = 0; i < 4; ++i) stream.launch(kernel("assign"), {.programmatic = true}, word, i, 1);
  };
  EXPECT_EQ(count("early start", [&] { in_parallel(3, step); }), 0);
  EXPECT_EQ(read(word), Ints{3});
}

TEST_F(ParallelBatch, MakesNoDropWaitWhileItsBranchesAreQueued) {
  const Probe probe;
  Stream busy = device.create_stream();
  Library library = probe.watch(load_kernels());
  std::vector words{ints({0}), ints({0}), ints({0})};
  const auto step = [&] {
    const Batch scope(busy, {.parallel = true});
    for (const Buffer& word : words) busy.launch(library.kernel("assign"), {}, word, 1, 1);
  };
  step();
  step();
  Gate gate(busy);
  step();
  EXPECT_EQ(busy.batch_statistics().replayed, 6U);
  words.clear();
  library = {};
  busy = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_TRUE(probe.released());
}

class EarlyStart : public Overlap {
 protected:
  void SetUp() override {
    Overlap::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (device.properties().architecture < 90) GTEST_SKIP() << "needs compute capability 9.0";
    const Library library = load_early_kernels();
    mix = library.kernel("mix");
    read_slowly = library.kernel("read_slowly");
  }
  void TearDown() override {
    mix = read_slowly = {};
    Overlap::TearDown();
  }

  /// Runs `body` on the stream, in batches, in a capture and with reuse in a capture.
  void every_way(const std::function<void()>& body,
                 const std::function<void(const char*)>& check) const {
    body();
    check("directly");
    for (int turn = 0; turn < 3; ++turn) {
      batch(stream, body, {.exclusive = true});
      check("in a batch");
    }
    for (const bool reuse_memory : {false, true}) {
      stream.launch(capture(stream, body, {.reuse_memory = reuse_memory}).instantiate());
      check("in a capture");
    }
  }

  Kernel mix;
  Kernel read_slowly;
};

TEST_F(EarlyStart, OverlapsKernelsWithNoLaunchOptionAndNoBarrierForReusedMemory) {
  const Buffer word = ints({0});
  const auto body = [&] {
    stream.zero(word);
    for (int i = 0; i < 4; ++i) stream.launch(mix, {}, word, stream.allocate(4), 1, 0);
  };
  long before = driver_calls("early start");
  int turn = 0;
  every_way(body, [&](const char* way) {
    // A replay adds no edge.
    const long expected = ++turn == 4 ? 0 : 3;
    EXPECT_EQ(driver_calls("early start") - before, if_simulated(expected)) << way << turn;
    before = driver_calls("early start");
  });
  const Graph graph(device);
  const auto build = [&] {
    for (int i = 0; i < 4; ++i) graph.launch(mix, {}, word, word, 1, 1);
  };
  EXPECT_EQ(count("early start", build), if_simulated(3));
}

TEST_F(EarlyStart, KeepsTheBitsOfALongChainOfDependentKernels) {
  const int size = simulator() != nullptr ? 8 : 1 << 16;
  const Buffer first = stream.allocate(8 * size);
  const Buffer second = stream.allocate(8 * size);
  // Each kernel reads what other blocks of the last two have written.
  const auto chain = [&](const Kernel& code) {
    stream.fill(first, 1);
    stream.fill(second, 2);
    for (int i = 0; i < (simulator() != nullptr ? 20 : 2000); ++i) {
      const std::size_t shift = 4 * (i * 977 % size);
      stream.launch(code, cover(size, 128), i % 2 == 0 ? first : second,
                    (i % 2 == 0 ? second : first).subbuffer(shift, 4 * size), i, size);
    }
  };
  chain(kernel("mix"));
  const Ints expected = read(first);
  every_way([&] { chain(mix); },
            [&](const char* way) { EXPECT_TRUE(read(first) == expected) << way; });
}

TEST_F(EarlyStart, LetsNoOtherKernelStartEarlyBehindIt) {
  const Buffer word = ints({0});
  const Buffer seen = ints({0});
  const auto assign = kernel("assign").native<CUfunction>();
  const auto raw_launch = [&](void* queue) {
    CUlaunchAttribute early{
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .pad = {}, .value = {}};
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, static_cast<CUstream>(queue), &early, 1};
    void* to = word.data();
    int one = 1;
    std::array<void*, 3> values{static_cast<void*>(&to), &one, &one};
    RAW(cuLaunchKernelEx, &config, assign, values.data(), nullptr);
  };
  const auto read_seven = [&] {
    stream.fill(word, 7);
    stream.launch(read_slowly, {}, seen, word);
  };
  const auto check = [&](const char* way) { EXPECT_EQ(read(seen), Ints{7}) << way; };

  const auto then_programmatic = [&] {
    read_seven();
    stream.launch(kernel("assign"), {.programmatic = true}, word, 1, 1);
  };
  EXPECT_EQ(count("early start", [&] { every_way(then_programmatic, check); }), 0);

  // A raw launch cannot be changed, so a fill of one byte goes before it.
  const auto barriers = [&](const std::function<void()>& body) {
    const long fills = count(TENURE_SYMBOL(cuMemsetD8Async), body);
    check("before a raw launch");
    return fills;
  };
  const Current current(device);
  EXPECT_EQ(barriers([&] { read_seven(), stream.enqueue({word}, raw_launch); }), if_simulated(1));
  for (const char* when : {"as the stream is exposed", "once it is exposed"}) {
    EXPECT_EQ(barriers([&] { read_seven(), raw_launch(stream.native()); }), if_simulated(1))
        << when;
  }
  // This run is new, so its kernel goes to the stream directly.
  void* const queue = stream.native();
  const auto after_a_batch = [&] {
    batch(stream, read_seven, {.exclusive = true});
    raw_launch(queue);
  };
  EXPECT_EQ(barriers(after_a_batch), if_simulated(1));
}

TEST_F(EarlyStart, WaitsInFullForAProgrammaticLaunchThatMayEndFirst) {
  const Buffer word = ints({0});
  const Buffer seen = ints({0});
  const auto body = [&] {
    stream.fill(word, 7);
    stream.launch(kernel("read_late"), {}, seen, word);
    stream.launch(kernel("nothing"), {.programmatic = true});
    stream.launch(mix, {}, word, word, 1, 1);
  };
  EXPECT_EQ(count("early start", body), if_simulated(1));
  for (int turn = 0; turn < 3; ++turn) {
    EXPECT_EQ(read(seen), Ints{7});
    batch(stream, body);
  }
  EXPECT_EQ(read(seen), Ints{7});
}

TEST_F(EarlyStart, IsLeftOutOfACooperativeLaunchAndCannotChangeInANode) {
  const Buffer word = ints({0});
  const auto body = [&] {
    for (int i = 0; i < 2; ++i) stream.launch(mix, {.cooperative = true}, word, word, 1, 1);
  };
  EXPECT_EQ(count("early start", body), 0);
  EXPECT_EQ(read(word), Ints{33});

  const Graph graph(device);
  const Node ordinary = graph.launch(kernel("mix"), {}, word, word, 1, 1);
  const Node early = graph.launch(mix, {}, word, word, 1, 1);
  early.change().launch(read_slowly, {}, word, word);
  EXPECT_TRUE(refuses([&] { early.change().launch(kernel("mix"), {}, word, word, 1, 1); },
                      {"early_start"}));
  EXPECT_TRUE(
      refuses([&] { ordinary.change().launch(mix, {}, word, word, 1, 1); }, {"early_start"}));
}

}  // namespace
}  // namespace tenure::test
