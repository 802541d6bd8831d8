/// Changing a graph or an executable: under work that reaches it, and to other values.
#include <bit>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using Changes = CudaTest;

TEST_F(Changes, AnExecutablesOldArgumentWaitsForWorkThatNamedItsDependents) {
  for (const bool by_group : {true, false}) {
    const Probe probe;
    const Buffer sum = ints({0});
    Graph graph(device);
    const Node node = graph.launch(kernel("add"), {}, sum, probe.watch(ints({1})), 1);
    const Executable replay = graph.instantiate();
    node.change().set_argument(1, sum);
    const Handle route = by_group ? Handle(Group{replay}) : Handle(ints({0}));
    if (!by_group) route.keep_alive(replay);
    Gate gate(stream);
    stream.launch(kernel("nothing"), {.retain = route});
    replay.change(node).set_argument(1, sum);
    EXPECT_TRUE(probe.held());
    gate.open();
    EXPECT_TRUE(probe.released());
  }
}

TEST_F(Changes, WhatAGraphLetsGoWaitsForWorkThatNamedIt) {
  const Buffer sum = ints({0});
  for (int way = 0; way < 4; ++way) {
    SCOPED_TRACE(way);
    const Probe probe;
    const Graph graph(device);
    const Node outer = graph.run_if(graph.create_condition());
    const Node node = outer.body(0).launch(kernel("add"), {}, sum, probe.watch(ints({1})), 1);
    Gate gate(stream);
    stream.retain(graph);
    if (way == 0) node.change().set_argument(1, sum);
    if (way == 1) node.change().launch(kernel("nothing"), {});
    if (way == 2) node.remove();
    if (way == 3) outer.remove();
    EXPECT_TRUE(probe.held());
    gate.open();
    EXPECT_TRUE(probe.released());
  }
}

TEST_F(Changes, AnOldArgumentWaitsForReplaysOfGraphsThatRetainItsExecutable) {
  const Probe probe;
  const Buffer sum = ints({0});
  const Graph inner(device);
  const Node node = inner.launch(kernel("add"), {}, sum, probe.watch(ints({1})), 1);
  const Executable held = inner.instantiate();
  node.change().set_argument(1, sum);
  const Graph outer(device);
  outer.launch(kernel("nothing"), {.retain = held});
  const Executable replay = outer.clone().instantiate();
  Gate gate(stream);
  stream.launch(replay);
  held.change(node).set_argument(1, sum);
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_TRUE(probe.released());
}

TEST_F(Changes, AFillTakesAnyOtherValueOfItsType) {
  const Buffer memory = ints({-1, -1});
  const Tensor x = memory.view({1}, dtype::float64);
  const auto captured = [&](double value) {
    return capture(stream, [&] { stream.fill(x, value); });
  };
  const auto replayed = [&](const Executable& replay) {
    stream.launch(replay);
    const Ints halves = read(memory);
    return std::bit_cast<double>(std::array{halves[0], halves[1]});
  };
  const Executable replay = captured(0).instantiate();
  for (const double value : {1.0, 0.0}) {
    replay.update(captured(value));
    EXPECT_EQ(replayed(replay), value);
  }
  const Graph graph(device);
  const Node node = graph.fill(x, 0.0);
  const Executable built = graph.instantiate();
  for (const double value : {1.0, 0.0}) {
    built.change(node).fill(x, value);
    EXPECT_EQ(replayed(built), value);
  }
}

TEST_F(Changes, ACopyBetweenPoolAndOtherMemoryIsRefusedWithTheRule) {
  const Buffer to = ints({0});
  const Buffer plain = device.plain_memory().allocate(sizeof(int));
  const Graph graph(device);
  const Node node = graph.copy(to, ints({5}));
  const Executable replay = graph.instantiate();
  EXPECT_TRUE(refuses<DeviceError>([&] { replay.change(node).copy(to, plain); },
                                   {"pool, virtual and shareable", "instantiate"}));
  node.change().copy(to, plain);
  EXPECT_TRUE(
      refuses([&] { replay.update(graph); }, {"pool, virtual and shareable", "instantiate"}));
  stream.launch(replay);
  EXPECT_EQ(read(to), Ints{5});
}

}  // namespace
}  // namespace tenure::test
