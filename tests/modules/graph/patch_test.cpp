/// A `change` or an `update` takes effect in full, or is refused by name.
#include <set>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Patches : public CudaTest {
 protected:
  /// Replays three times, since the driver's first replay after a patch differs from later ones.
  void expect_fills(const Executable& executable, const Buffer& memory, std::uint16_t value) const {
    for (int replay = 0; replay < 3; ++replay) {
      stream.zero(memory);
      stream.launch(executable);
      const std::vector<std::uint16_t> found = stream.download<std::uint16_t>(memory);
      EXPECT_EQ(std::ranges::count(found, value), std::ssize(found)) << "in replay " << replay;
    }
  }

  [[nodiscard]] Ints after_replay(const Executable& executable, const Buffer& result) const {
    stream.launch(executable);
    return read(result);
  }

  /// A graph of one fill that another library has queued.
  [[nodiscard]] Graph raw_fill(const Buffer& memory) const {
    return capture(stream, [&] {
      stream.enqueue({memory}, [&](void* queue) {
        RAW(cuMemsetD16Async, reinterpret_cast<CUdeviceptr>(memory.data()), one, memory.size() / 2,
            static_cast<CUstream>(queue));
      });
    });
  }

  static constexpr std::uint16_t one = 0x3f80;
};

TEST_F(Patches, GiveAFillThatGrowsItsValueAtEveryReplay) {
  const Buffer large = stream.allocate(4100);
  const Buffer small = large.subbuffer(0, 128);
  const auto embedded = [&](const Buffer& memory) {
    Graph outer(device);
    outer.embed(capture(stream, [&] { stream.fill(memory, one); }));
    return outer;
  };
  for (const std::size_t first_width : {1, 2, 4}) {
    Graph graph(device);
    const std::array first{std::byte{1}, std::byte{2}, std::byte{3}, std::byte{4}};
    const Node node = graph.fill_bytes(small, std::span(first).first(first_width));
    const Executable changed = graph.instantiate();
    const Executable narrowed = graph.instantiate();
    const Executable updated = graph.instantiate();
    changed.change(node).fill(large, one);
    expect_fills(changed, large, one);
    narrowed.change(node).fill(large, std::uint32_t{0x3f803f80});
    expect_fills(narrowed, large, one);
    node.change().fill(large, one);
    updated.update(graph);
    expect_fills(updated, large, one);
  }
  const Executable nested = embedded(small).instantiate();
  expect_fills(nested, small, one);
  nested.update(embedded(large));
  expect_fills(nested, large, one);
}

TEST_F(Patches, RefuseToGrowAnotherLibrarysSmallFillInto16BitsThatWouldGoWrong) {
  const Buffer large = stream.allocate(4100);
  const Graph graph = raw_fill(large.subbuffer(0, 128));
  const Executable executable = graph.instantiate();
  EXPECT_TRUE(refuses([&] { executable.update(raw_fill(large)); }, {"16-bit", "instantiate"}));
  EXPECT_TRUE(refuses([&] { executable.change(graph.nodes()[0]).fill(large, one); }, {"16-bit"}));
  expect_fills(executable, large.subbuffer(0, 128), one);
  executable.update(raw_fill(large.subbuffer(0, 4096)));
  expect_fills(executable, large.subbuffer(0, 4096), one);
}

TEST_F(Patches, StayRightOnADriverWhoseUpdateResizesNoFill) {
  if (simulator() == nullptr) GTEST_SKIP() << "only the simulated driver can be made to refuse";
  setenv("SIMULATED_CUDA_UPDATE_KEEPS_FILL_SIZES", "1", 1);
  const Buffer large = stream.allocate(4100);
  const Buffer small = large.subbuffer(0, 128);
  Graph graph(device);
  const Node node = graph.fill(small, one);
  const Executable executable = graph.instantiate();
  expect_fills(executable, small, one);
  EXPECT_TRUE(refuses([&] { executable.change(node).fill(large, one); }, {"16-bit"}));
  for (const Buffer& part : {small, small, large, large}) {
    const Batch scope(stream);
    for (int i = 0; i < 4; ++i) stream.fill(part, one);
  }
  EXPECT_EQ(stream.download<std::uint16_t>(large), std::vector<std::uint16_t>(2050, one));
  unsetenv("SIMULATED_CUDA_UPDATE_KEEPS_FILL_SIZES");
}

TEST_F(Patches, LetAProgrammaticNodeWithNoWaitTakeAKernelThatWaits) {
  if (device.properties().architecture < 90) GTEST_SKIP() << "needs programmatic launches";
  const Buffer word = ints({0});
  Graph graph(device);
  graph.launch(kernel("nothing"), {});
  const Node node = graph.launch(kernel("locate"), {.programmatic = true}, word);
  const Executable executable = graph.instantiate();
  executable.change(node).launch(kernel("assign"), {.programmatic = true}, word, -7, 1);
  EXPECT_EQ(after_replay(executable, word), Ints{-7});
}

TEST_F(Patches, MoveACopyAmongMappedMemoryOrAmongTheRestButNotBetweenThem) {
  const Buffer source = ints({7});
  const std::array mapped{device.memory(), device.create_virtual_memory(mebibyte),
                          device.shareable_memory()};
  const std::array others{device.plain_memory(), device.managed_memory(), device.pinned_memory()};
  for (const auto& [inside, outside] : {std::pair(mapped, others), std::pair(others, mapped)}) {
    Graph graph(device);
    const Node node = graph.copy(inside[0].allocate(sizeof(int)), source);
    const Executable executable = graph.instantiate();
    for (const MemoryResource& memory : inside) {
      const Buffer target = memory.allocate(sizeof(int));
      executable.change(node).copy(target, source);
      EXPECT_EQ(after_replay(executable, target), Ints{7});
    }
    for (const MemoryResource& memory : outside) {
      EXPECT_TRUE(refuses<DeviceError>(
          [&] { executable.change(node).copy(memory.allocate(sizeof(int)), source); },
          {"pool, virtual and shareable"}));
    }
  }
}

class ClusterPatches : public Patches {
 protected:
  /// A way to launch a kernel that measures its cluster.
  struct Shape {
    const char* kernel;
    std::optional<Dim3> option;
    int blocks;
  };

  void SetUp() override {
    Patches::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!device.properties().has_clusters) GTEST_SKIP() << "needs clusters";
    size = ints({0});
  }

  void TearDown() override {
    size = {};
    Patches::TearDown();
  }

  template <class Target>
  auto launch(Target&& target, const Shape& shape) const {
    return std::forward<Target>(target).launch(kernel(shape.kernel),
                                               {.grid = 8, .cluster = shape.option}, size);
  }

  [[nodiscard]] Graph graph_of(const Shape& shape, bool captured) const {
    if (captured) return capture(stream, [&] { launch(stream, shape); });
    Graph graph(device);
    launch(graph, shape);
    return graph;
  }

  /// The cluster that a patched executable must have.
  static int outcome(const Shape& from, const Shape& to, const std::function<void()>& patch) {
    try {
      patch();
      return to.blocks;
    } catch (const UsageError& error) {
      EXPECT_TRUE(mentions(error.what(), {"cluster"}));
      return from.blocks;
    }
  }

  static constexpr Shape none{"measure_cluster", {}, 1};
  static constexpr Shape two{"measure_cluster", 2, 2};
  static constexpr Shape four{"measure_cluster", 4, 4};
  static constexpr Shape pair{"measure_pair", {}, 2};
  Buffer size;
};

TEST_F(ClusterPatches, TakeEffectOrAreRefusedByName) {
  for (const bool captured : {false, true}) {
    for (const Shape& from : {none, two, four, pair}) {
      for (const Shape& to : {none, two, four, pair}) {
        SCOPED_TRACE(text("{} of {} to {} of {}, captured {}", from.kernel, from.blocks, to.kernel,
                          to.blocks, captured));
        const Graph graph = graph_of(from, captured);
        const Node node = graph.nodes()[0];
        const Executable updated = graph.instantiate();
        int blocks = outcome(from, to, [&] { updated.update(graph_of(to, captured)); });
        EXPECT_EQ(after_replay(updated, size), Ints{blocks});
        if (to.blocks != 1) EXPECT_EQ(blocks, to.blocks);

        const Executable changed = graph.instantiate();
        blocks = outcome(from, to, [&] { launch(changed.change(node), to); });
        EXPECT_EQ(after_replay(changed, size), Ints{blocks});

        blocks = outcome(from, to, [&] { launch(node.change(), to); });
        EXPECT_EQ(after_replay(graph.instantiate(), size), Ints{blocks});
        if (!from.option && !to.option) EXPECT_EQ(blocks, to.blocks);
      }
    }
  }
}

TEST_F(ClusterPatches, RememberAClusterThatAnEarlierPatchBrought) {
  const Graph graph = graph_of(none, false);
  const Executable changed = graph.instantiate();
  launch(changed.change(graph.nodes()[0]), pair);
  EXPECT_TRUE(refuses([&] { changed.update(graph); }, {"cluster"}));
  const Executable updated = graph.instantiate();
  updated.update(graph_of(pair, true));
  EXPECT_TRUE(refuses([&] { launch(updated.change(graph.nodes()[0]), none); }, {"cluster"}));
}

TEST_F(ClusterPatches, AreSeenInEmbeddedGraphsAndInNodesThatWereAddedInAnotherOrder) {
  // Two roots and a join. The driver pairs the roots by the order of the join's edges.
  const auto fork = [&](const Shape& first, const Shape& second, bool reversed) {
    Graph graph(device);
    const auto add = [&](const Shape& shape) {
      return graph.after({}).embed(graph_of(shape, true));
    };
    const Node early = add(reversed ? second : first);
    const Node late = add(reversed ? first : second);
    const Node join = graph.after({reversed ? late : early}).join();
    join.add_dependency(reversed ? early : late);
    return graph;
  };
  const Executable executable = fork(two, none, false).instantiate();
  executable.update(fork(two, none, true));
  EXPECT_TRUE(refuses([&] { executable.update(fork(none, two, false)); }, {"cluster"}));
  EXPECT_TRUE(refuses([&] { executable.update(fork(none, two, true)); }, {"cluster"}));
}

TEST_F(ClusterPatches, OfAnAdoptedNodeKeepItsOptions) {
  CUgraph copy = nullptr;
  RAW(cuGraphClone, &copy, graph_of(two, false).native<CUgraph>());
  const Graph graph = Graph::adopt(device, copy);
  const Node node = graph.nodes()[0];
  const Executable executable = graph.instantiate();
  const LaunchOptions cooperative{.grid = 2, .cluster = 2, .cooperative = true};
  EXPECT_TRUE(refuses([&] { launch(executable.change(node), four); }, {"cluster"}));
  EXPECT_TRUE(refuses([&] { launch(node.change(), four); }, {"cluster"}));
  EXPECT_TRUE(refuses([&] { node.change().launch(kernel(two.kernel), cooperative, size); },
                      {"cooperative"}));
  launch(executable.change(node), two);
  EXPECT_EQ(after_replay(executable, size), Ints{2});
}

TEST_F(Patches, RefuseAnotherCooperativeOrPriorityOption) {
  const auto graph_of = [&](const LaunchOptions& options) {
    Graph graph(device);
    graph.launch(kernel("nothing"), options);
    return graph;
  };
  const auto update = [&](const LaunchOptions& from, const LaunchOptions& to) {
    graph_of(from).instantiate().update(graph_of(to));
  };
  EXPECT_TRUE(refuses([&] { update({}, {.cooperative = true}); }, {"cooperative"}));
  EXPECT_TRUE(refuses([&] { update({.cooperative = true}, {}); }, {"cooperative"}));
  EXPECT_TRUE(refuses([&] { update({}, {.priority = -1}); }, {"priority"}));
  EXPECT_TRUE(refuses([&] { update({.priority = -1}, {.priority = -2}); }, {"priority"}));
}

TEST_F(Patches, LeaveANodeInThePartitionThatCapturedIt) {
  if (device.properties().driver_version < 12050) GTEST_SKIP() << "needs green contexts";
  constexpr int blocks = 2048;
  const Partition part = device.create_partitions({2})[0];
  const Stream confined = part.create_stream();
  const Kernel locate = kernel("locate");
  const Buffer places = ints(Ints(blocks));
  const Buffer large = stream.allocate(4100);
  const auto record = [&] {
    return capture(confined, [&] {
      confined.launch(locate, {.grid = blocks, .block = 1024}, places);
      confined.fill(large.subbuffer(0, 8), one);
      confined.copy(large.subbuffer(8, 8), large.subbuffer(0, 8));
    });
  };
  const auto multiprocessors_of = [&](const Executable& executable) {
    const Ints all = after_replay(executable, places);
    return std::ssize(std::set(all.begin(), all.end()));
  };
  const auto change_all = [&](const Graph& graph, const auto& change) {
    const std::vector<Node> nodes = graph.nodes();
    change(nodes[0]).set_argument(0, places);
    change(nodes[0]).launch(locate, {.grid = blocks, .block = 512}, places);
    change(nodes[1]).fill(large, one);
    change(nodes[2]).copy(large.subbuffer(16, 8), large.subbuffer(0, 8));
  };

  const Graph graph = record();
  const Executable executable = graph.instantiate();
  change_all(graph, [&](const Node& node) { return executable.change(node); });
  EXPECT_LE(multiprocessors_of(executable), part.multiprocessors());
  expect_fills(executable, large, one);

  change_all(graph, [](const Node& node) { return node.change(); });
  EXPECT_LE(multiprocessors_of(graph.instantiate()), part.multiprocessors());
  // The driver takes an update only if every node is still in the partition.
  executable.update(graph);
  executable.update(record());
}

using SimulatedGraphs = CudaTest;

TEST_F(SimulatedGraphs, RunNodesThatNoEdgeOrdersInEitherOrder) {
  if (simulator() == nullptr) GTEST_SKIP() << "a GPU may always choose one order";
  const Buffer word = ints({0});
  Graph graph(device);
  for (const int value : {1, 2}) graph.after({}).fill(word, value);
  const Executable executable = graph.instantiate();
  std::set<Ints> results;
  for (int replay = 0; replay < 32; ++replay) {
    stream.launch(executable);
    results.insert(read(word));
  }
  EXPECT_EQ(results, (std::set<Ints>{{1}, {2}}));
}

}  // namespace
}  // namespace tenure::test
