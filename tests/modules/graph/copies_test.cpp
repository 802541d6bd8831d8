/// The driver keeps a list of each graph's executables and clones, and crashes if two threads
/// change one list at once. Tenure destroys executables in the background, beside whatever the user
/// does.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class GraphCopies : public CudaTest {
 protected:
  void TearDown() override {
    if (simulator() != nullptr) simulator()->slow_graph_copies(0);
    CudaTest::TearDown();
  }

  /// Calls `action` with a graph of two nodes that each add 1, while the executable that `start`
  /// has made of the graph is being destroyed. `action` returns how much its
  /// own work adds. A real driver gets many tries, with varied delays.
  template <class Start, class Action>
  void beside_a_destruction(const Start& start, const Action& action) {
    const Kernel add = kernel("add");
    const Buffer one = ints({1});
    const Buffer sum = ints({0});
    int expected = 0;
    for (int round = 0; round < (simulator() != nullptr ? 1 : 1000); ++round) {
      Graph graph(device);
      graph.launch(add, {}, sum, one, 1);
      graph.launch(add, {}, sum, one, 1);
      Executable executable = start(graph);
      stream.launch(executable);
      synchronize();
      if (simulator() != nullptr) simulator()->slow_graph_copies(60);
      executable = {};
      const std::chrono::microseconds delay(simulator() != nullptr ? 20'000 : round);
      const auto end = std::chrono::steady_clock::now() + delay;
      while (std::chrono::steady_clock::now() < end) std::this_thread::yield();
      expected += 2 + action(graph);
    }
    synchronize();
    EXPECT_EQ(read(sum), Ints{expected});
  }

  template <class Action>
  void beside_a_destruction(const Action& action) {
    beside_a_destruction([](const Graph& graph) { return graph.instantiate(); }, action);
  }
};

TEST_F(GraphCopies, AGraphMayBeDropped) {
  beside_a_destruction([](Graph& graph) {
    graph = {};
    return 0;
  });
}

TEST_F(GraphCopies, AGraphMayBeInstantiated) {
  beside_a_destruction([this](const Graph& graph) {
    stream.launch(graph.instantiate());
    return 2;
  });
}

TEST_F(GraphCopies, AGraphMayBeCloned) {
  beside_a_destruction([this](const Graph& graph) {
    stream.launch(graph.clone().instantiate());
    return 2;
  });
}

TEST_F(GraphCopies, AGraphMayBeEmbedded) {
  beside_a_destruction([this](const Graph& graph) {
    const Graph outer(device);
    outer.embed(graph);
    stream.launch(outer.instantiate());
    return 2;
  });
}

TEST_F(GraphCopies, ANodeMayBeRemoved) {
  beside_a_destruction([this](const Graph& graph) {
    graph.nodes().back().remove();
    stream.launch(graph.instantiate());
    return 1;
  });
}

TEST_F(GraphCopies, ACloneMayBeDropped) {
  Graph clone;
  const auto start = [&](const Graph& graph) {
    clone = graph.clone();
    return graph.instantiate();
  };
  beside_a_destruction(start, [&](const Graph& /*graph*/) {
    clone = {};
    return 0;
  });
}

TEST_F(GraphCopies, RawCallsMayCopyAnExposedGraph) {
  const Current current(device);
  CUgraph native = nullptr;
  const auto start = [&](const Graph& graph) {
    native = graph.native<CUgraph>();
    return graph.instantiate();
  };
  beside_a_destruction(start, [&](const Graph& /*graph*/) {
    CUgraph clone = nullptr;
    RAW(cuGraphClone, &clone, native);
    RAW(cuGraphDestroy, clone);
    return 0;
  });
}

TEST_F(GraphCopies, AnExposedGraphsDroppedExecutableReleasesItsArguments) {
  const Buffer sum = ints({0});
  enum class Made : std::uint8_t { directly, from_a_clone, and_updated };
  for (const Made made : {Made::directly, Made::from_a_clone, Made::and_updated}) {
    const Probe first;
    const Graph graph(device);
    const Node node = graph.launch(kernel("add"), {}, sum, first.watch(ints({1})), 1);
    (void)graph.native();
    Executable executable = (made == Made::from_a_clone ? graph.clone() : graph).instantiate();
    if (made == Made::and_updated) executable.update(graph);
    node.change().set_argument(1, ints({2}));
    stream.launch(executable);
    EXPECT_TRUE(first.held());
    executable = {};
    EXPECT_TRUE(first.released());
  }
  EXPECT_EQ(read(sum), Ints{3});
}

TEST_F(GraphCopies, AnExposedGraphsDroppedExecutableIsDestroyedAtItsNextInstantiationOrItsDrop) {
  const Current current(device);
  for (const bool instantiates : {true, false}) {
    // Another library's user object, which lives while the graph or a native executable has it.
    static std::atomic<bool> ended;
    ended = false;
    Graph graph(device);
    graph.launch(kernel("add"), {}, ints({0}), ints({1}), 1);
    auto* native = graph.native<CUgraph>();
    CUuserObject object = nullptr;
    const CUhostFn end = [](void* /*data*/) { ended = true; };
    RAW(cuUserObjectCreate, &object, nullptr, end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    RAW(cuGraphRetainUserObject, native, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    Executable executable = graph.instantiate();
    RAW(cuGraphReleaseUserObject, native, object, 1);
    executable = {};
    synchronize();
    EXPECT_FALSE(ended);
    if (instantiates) {
      executable = graph.instantiate();
    } else {
      graph = {};
    }
    EXPECT_TRUE(eventually([] { return ended.load(); }));
  }
}

}  // namespace
}  // namespace tenure::test
