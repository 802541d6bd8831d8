/// Building, changing and replaying graphs, against raw calls that retain nothing.
#include <chrono>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int batch = 128;

/// A one-node graph of each kind, with three buffers and an int.
struct Graphs {
  Graphs() { stream.synchronize(); }

  Node add(const Graph& to) const {
    return to.launch(kernel, {.grid = 1, .block = 32}, buffers[0], buffers[1], buffers[2], scalar);
  }

  CUgraphNode add(CUgraph to, CUgraphNode after) const {
    CUgraphNode added = nullptr;
    RAW(cuGraphAddKernelNode, &added, to, &after, after != nullptr ? 1 : 0, &params);
    return added;
  }

  static Owned<CUgraph> raw_graph() {
    CUgraph made = nullptr;
    RAW(cuGraphCreate, &made, 0);
    return own(made, [](CUgraph gone) { RAW(cuGraphDestroy, gone); });
  }

  static Owned<CUgraphExec> instantiate(CUgraph from) {
    CUgraphExec made = nullptr;
    RAW(cuGraphInstantiate, &made, from, 0);
    return own(made, [](CUgraphExec gone) { RAW(cuGraphExecDestroy, gone); });
  }

  Device device = gpu();
  Stream stream = device.create_stream();
  CUstream queue = queue_of(stream);
  Kernel kernel = empty_kernel("float*, float*, float*, int");
  std::array<Buffer, 4> buffers{stream.allocate(64), stream.allocate(64), stream.allocate(64),
                                stream.allocate(64)};
  int scalar = 1;
  std::array<void*, 3> addresses{buffers[0].data(), buffers[1].data(), buffers[2].data()};
  std::array<void*, 4> values{&addresses[0], &addresses[1], &addresses[2], &scalar};
  CUDA_KERNEL_NODE_PARAMS params{
      kernel.native<CUfunction>(), 1, 1, 1, 32, 1, 1, 0, values.data(), nullptr, nullptr, nullptr};

  Graph graph{device};
  Node node = add(graph);
  Executable replay = graph.instantiate();
  Owned<CUgraph> raw = raw_graph();
  CUgraphNode raw_node = add(*raw, nullptr);
  Owned<CUgraphExec> raw_replay = instantiate(*raw);
  int turn = 0;
};

Sample replays(const std::shared_ptr<Graphs>& state, const Owned<CUgraphExec>& executable) {
  return timed(
      batch, [state, raw = *executable] { RAW(cuGraphLaunch, raw, state->queue); },
      [state, executable] { state->stream.synchronize(); });
}

Row replay_row(bool user_object) {
  return {.name = user_object ? "graph replay, against user objects" : "graph replay",
          .baseline = user_object ? "cuGraphLaunch with a user object" : "cuGraphLaunch",
          .target = user_object ? 0 : 1.1,
          .set_up = [user_object] {
            const auto state = std::make_shared<Graphs>();
            const Graph exposed = state->graph.clone();
            return Sides{timed(
                             batch, [state] { state->stream.launch(state->replay); },
                             [state] { state->stream.synchronize(); }),
                         replays(state, user_object ? Graphs::instantiate(exposed.native<CUgraph>())
                                                    : state->raw_replay)};
          }};
}

/// Measures the time to build a graph, for each node. Destroying the graph is not timed.
Row build_row(int nodes, int pairs) {
  return {.name = text("graph build, {} kernel nodes", nodes),
          .baseline = "cuGraphAddKernelNode",
          .pairs = pairs,
          .set_up = [nodes] {
            const auto state = std::make_shared<Graphs>();
            return Sides{[=] {
                           const Graph graph(state->device);
                           return timed(nodes, [&] { state->add(graph); })();
                         },
                         [=] {
                           const Owned<CUgraph> graph = Graphs::raw_graph();
                           CUgraphNode last = nullptr;
                           return timed(nodes,
                                        [&, raw = *graph] { last = state->add(raw, last); })();
                         }};
          }};
}

/// Measures a node update that swaps one buffer for another.
Row update_row(bool whole) {
  return {.name = whole ? "graph node update, whole launch" : "graph node update, one argument",
          .baseline = "cuGraphExecKernelNodeSetParams",
          .set_up = [whole] {
            const auto state = std::make_shared<Graphs>();
            const auto ours = [state, whole] {
              Graphs& s = *state;
              const Buffer& next = s.buffers[2 + (s.turn ^= 1)];
              if (whole) {
                s.replay.change(s.node).launch(s.kernel, {.grid = 1, .block = 32}, s.buffers[0],
                                               s.buffers[1], next, s.scalar);
              } else {
                s.replay.change(s.node).set_argument(2, next);
              }
            };
            const auto raw = [state, executable = *state->raw_replay] {
              Graphs& s = *state;
              s.addresses[2] = s.buffers[2 + (s.turn ^= 1)].data();
              RAW(cuGraphExecKernelNodeSetParams, executable, s.raw_node, &s.params);
            };
            const auto replay = [state] {
              state->stream.launch(state->replay);
              RAW(cuGraphLaunch, *state->raw_replay, state->queue);
              state->stream.synchronize();
            };
            return Sides{timed(batch, ours, replay), timed(batch, raw, replay)};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {replay_row(false),     replay_row(true),  build_row(1'000, 101),
          build_row(100'000, 5), update_row(false), update_row(true)};
}

}  // namespace bench
