/// What changes once a graph's or an executable's native handle is out.
#include <cstring>
#include <future>

#include "tests/modules/graph/raw_replay.hpp"

namespace tenure::test {
namespace {

class NativeGraphs : public CudaTest {
 protected:
  /// Whether `action`, given memory that is still being produced, returns only after that.
  bool waits_for_its_memory(const std::function<void(const Buffer&)>& action) const {
    const Stream producer = device.create_stream();
    const Buffer value = ints({0});
    Gate gate(producer);
    producer.fill(value, 1);
    producer.mark_ready(value);
    std::future<void> done = std::async(std::launch::async, action, value);
    const bool waited = done.wait_for(std::chrono::milliseconds(30)) == std::future_status::timeout;
    gate.open();
    done.get();
    return waited;
  }

  [[nodiscard]] Graph adding(const Buffer& term) const {
    Graph graph(device);
    graph.launch(kernel("add"), {}, term, term, 1);
    return graph;
  }
};

TEST_F(NativeGraphs, GivingOutAHandleWaitsUntilItsMemoryIsReady) {
  EXPECT_TRUE(waits_for_its_memory([&](const Buffer& term) { (void)adding(term).native(); }));
  EXPECT_TRUE(
      waits_for_its_memory([&](const Buffer& term) { (void)adding(term).instantiate().native(); }));
}

TEST_F(NativeGraphs, AChangeToAGraphWaitsUntilItsMemoryIsReady) {
  const Graph graph = adding(ints({0}));
  const Node node = graph.nodes()[0];
  (void)graph.native();
  EXPECT_TRUE(waits_for_its_memory([&](const Buffer& term) { graph.fill(term, 2); }));
  EXPECT_TRUE(
      waits_for_its_memory([&](const Buffer& term) { node.change().set_argument(1, term); }));
}

TEST_F(NativeGraphs, AChangeToAnExecutableWaitsUntilItsMemoryIsReady) {
  const Graph graph = adding(ints({0}));
  const Node node = graph.nodes()[0];
  const Executable replay = graph.instantiate();
  (void)replay.native();
  EXPECT_TRUE(
      waits_for_its_memory([&](const Buffer& term) { replay.change(node).set_argument(1, term); }));
  EXPECT_TRUE(waits_for_its_memory(
      [&](const Buffer& term) { replay.change(node).launch(kernel("add"), {}, term, term, 1); }));
  EXPECT_TRUE(waits_for_its_memory([&](const Buffer& term) { replay.update(adding(term)); }));
}

TEST_F(NativeGraphs, ARawCloneHoldsNodesThatCameAfterTheHandle) {
  const Probe probe;
  const Buffer sum = ints({0});
  Graph graph(device);
  auto* native = graph.native<CUgraph>();
  graph.launch(kernel("add"), {}, sum, probe.watch(ints({5})), 1);
  RawReplay raw(device, native);
  graph = {};
  EXPECT_TRUE(probe.held());
  raw.launch(stream);
  EXPECT_EQ(read(sum), Ints{5});
  raw.destroy();
  EXPECT_TRUE(probe.released());
}

TEST_F(NativeGraphs, AnExecutableOfOneReleasesTheArgumentsThatItReplaces) {
  const Probe first;
  const Buffer sum = ints({0});
  const Graph graph(device);
  const Node node = graph.launch(kernel("add"), {}, sum, first.watch(ints({1})), 1);
  (void)graph.native();
  const Executable replay = graph.instantiate();
  node.change().set_argument(1, ints({2}));
  EXPECT_TRUE(first.held());
  replay.change(node).set_argument(1, ints({3}));
  EXPECT_TRUE(first.released());
  stream.launch(replay);
  EXPECT_EQ(read(sum), Ints{3});
}

TEST_F(NativeGraphs, AnUpdateAfterARawChangeOfEdgesKeepsWhatAnyNodeMayUse) {
  const Probe probe;
  const Buffer sum = ints({0});
  const Graph graph(device);
  const Node earlier = graph.launch(kernel("add"), {}, sum, ints({1}), 1);
  const Node later = graph.launch(kernel("add"), {}, sum, probe.watch(ints({10})), 1);
  auto* native = graph.native<CUgraph>();
  auto* from = earlier.native<CUgraphNode>();
  auto* to = later.native<CUgraphNode>();
  const Executable replay = graph.instantiate();
  const Current current(device);
  RAW(cuGraphRemoveDependencies, native, &from, &to, nullptr, 1);
  RAW(cuGraphAddDependencies, native, &to, &from, nullptr, 1);
  replay.update(graph);  // The driver pairs nodes by their edges, so the two swap their arguments.
  EXPECT_TRUE(refuses([&] { replay.change(later).set_argument(1, ints({0})); }, {"whole launch"}));
  replay.change(later).launch(kernel("add"), {}, sum, ints({100}), 1);
  later.change().set_argument(1, ints({0}));
  EXPECT_TRUE(probe.held());
  stream.launch(replay);
  EXPECT_EQ(read(sum), Ints{110});
}

TEST_F(NativeGraphs, ARawCloneHoldsItsNodesAfterAnInstantiationAndAFailedUpdate) {
  const Probe probe;
  const Buffer sum = ints({0});
  Graph graph(device);
  graph.launch(kernel("add"), {}, sum, probe.watch(ints({5})), 1);
  auto* native = graph.native<CUgraph>();
  (void)graph.instantiate();
  (void)graph.clone();
  EXPECT_TRUE(refuses([&] { Graph(device).instantiate().update(graph); }, {"topology"}));
  RawReplay raw(device, native);
  graph = {};
  EXPECT_TRUE(probe.held());
  raw.launch(stream);
  EXPECT_EQ(read(sum), Ints{5});
  raw.destroy();
  EXPECT_TRUE(probe.released());
}

TEST_F(NativeGraphs, RawChangesAreSeenHoweverLongAfterTheHandle) {
  const Probe probe;
  const Graph graph(device);
  auto* removed = graph.fill(probe.watch(ints({0})), 1).native<CUgraphNode>();
  auto* native = graph.native<CUgraph>();
  EXPECT_EQ(graph.nodes().size(), 1U);
  const Current current(device);
  RAW(cuGraphDestroyNode, removed);
  EXPECT_TRUE(graph.nodes().empty());
  EXPECT_TRUE(probe.released());

  CUgraphNodeParams params;
  std::memset(&params, 0, sizeof params);
  params.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC;
  params.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  params.alloc.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  params.alloc.bytesize = 4;
  CUgraphNode added = nullptr;
  RAW(cuGraphAddNode, &added, native, nullptr, nullptr, 0, &params);
  EXPECT_TRUE(refuses([&] { return graph.clone(); }, {"memory nodes"}));
}

TEST_F(NativeGraphs, AnExecutableOfOneTakesNoOtherGraphForItsTwin) {
  const Buffer term = ints({0});
  const Graph graph = adding(term);
  const Node node = graph.nodes()[0];
  (void)graph.native();
  const Executable replay = graph.instantiate();
  replay.update(adding(term));
  EXPECT_TRUE(refuses([&] { replay.change(node).set_argument(1, term); }, {"the whole launch"}));
}

}  // namespace
}  // namespace tenure::test
