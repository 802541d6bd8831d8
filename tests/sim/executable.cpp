/// Executables. Each launch runs the ready nodes in another seeded random order, so that a missing
/// edge changes a result. A patch is refused, or goes wrong, where it does on driver 580.
#include <algorithm>
#include <random>
#include <utility>

#include "tests/sim/graph.hpp"

namespace sim {
namespace {

/// A node of an executable.
struct Step {
  /// In the graph that was instantiated.
  CUgraphNode handle = nullptr;
  Node node{};
  /// Indices of steps.
  std::vector<std::size_t> after{};
  /// The steps of a child graph, or of each body.
  std::vector<std::vector<Step>> inner{};
  bool enabled = true;
  /// Of a kernel. A patch that has no cluster leaves it as it is.
  unsigned cluster = 0;
  /// Of a fill, when it was instantiated.
  bool built_small = false;
  bool just_patched = false;
};

using Steps = std::vector<Step>;

}  // namespace

struct Executable {
  Steps steps;
  std::weak_ptr<CopyList> original{};
  std::vector<std::shared_ptr<UserObject>> objects;
  std::map<cuuint64_t, unsigned> condition_defaults;
  bool heeds_priorities = false;
  /// Launches and uploads of one executable run one after another.
  std::shared_ptr<double> last_launch{};
};

namespace {

bool is_small(const CUDA_MEMSET_NODE_PARAMS& fill) { return fill.elementSize * fill.width <= 4096; }

unsigned cluster_of(const Facts& kernel) {
  return kernel.cluster != 0 ? kernel.cluster : kernel.required_cluster;
}

/// In the order by which an update pairs nodes: from each leaf in turn, back along its edges.
Steps freeze(CUgraph handle, Executable& whole) {
  const Graph& graph = *all().graphs[handle];
  for (const auto& [name, object] : graph.objects) whole.objects.push_back(object);
  whole.condition_defaults.insert(graph.condition_defaults.begin(), graph.condition_defaults.end());

  std::set<CUgraphNode> followed;
  for (CUgraphNode node : graph.nodes) {
    followed.insert(all().nodes[node]->after.begin(), all().nodes[node]->after.end());
  }
  std::vector<CUgraphNode> order;
  std::map<CUgraphNode, std::size_t> indices;
  const auto index_of = [&](CUgraphNode node) {
    if (indices.emplace(node, order.size()).second) order.push_back(node);
    return indices[node];
  };
  for (CUgraphNode node : graph.nodes) {
    if (!followed.contains(node)) index_of(node);
  }
  Steps steps;
  while (steps.size() < order.size()) {
    Step step{.handle = order[steps.size()], .node = *all().nodes[order[steps.size()]]};
    step.cluster = cluster_of(step.node.facts);
    step.built_small = is_small(step.node.facts.fill);
    for (CUgraphNode before : step.node.after) step.after.push_back(index_of(before));
    for (CUgraph inner : step.node.inner) step.inner.push_back(freeze(inner, whole));
    steps.push_back(std::move(step));
  }
  if (steps.size() != graph.nodes.size()) throw Failure{CUDA_ERROR_INVALID_VALUE};  // A cycle.
  return steps;
}

void emit_steps(Steps& steps, std::deque<Op>& ops);

Op choose(CUDA_CONDITIONAL_NODE_PARAMS conditional,
          const std::shared_ptr<std::vector<Steps>>& bodies) {
  return {.run = [=](Stream& stream) {
    const unsigned value = state().conditions[conditional.handle];
    const std::size_t body = conditional.type == CU_GRAPH_COND_TYPE_SWITCH ? value : value == 0;
    if (body >= bodies->size()) return;
    std::deque<Op> ops;
    emit_steps((*bodies)[body], ops);
    if (conditional.type == CU_GRAPH_COND_TYPE_WHILE) ops.push_back(choose(conditional, bodies));
    stream.ops.insert(stream.ops.begin(), ops.begin(), ops.end());
  }};
}

void emit_step(Step& step, std::deque<Op>& ops) {
  const Node& node = step.node;
  const CUDA_MEMSET_NODE_PARAMS& params = node.facts.fill;
  if (!step.enabled) return;
  if (node.type == CU_GRAPH_NODE_TYPE_GRAPH) return emit_steps(step.inner.front(), ops);
  if (node.type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    return ops.push_back(
        choose(node.conditional, std::make_shared<std::vector<Steps>>(step.inner)));
  }
  if (!std::exchange(step.just_patched, false) && step.built_small && params.elementSize == 2 &&
      !is_small(params)) {
    violation("a 16-bit fill that has grown past 4096 bytes is replayed, and writes wrong bytes");
    return fill(params.dst, params.value | params.value << 8U, 2, params.width)(ops);
  }
  if (step.cluster != cluster_of(node.facts)) violation("a kernel runs with an earlier cluster");
  if (node.work) in_cluster(step.cluster, node.work)(ops);
}

void emit_steps(Steps& steps, std::deque<Op>& ops) {
  static std::minstd_rand engine([] {
    const char* seed = std::getenv("SIMULATED_CUDA_SEED");
    return seed != nullptr ? std::stoul(seed) : 1;
  }());
  std::vector<std::vector<std::size_t>> dependents(steps.size());
  std::vector<std::size_t> awaited(steps.size());
  std::vector<std::size_t> ready;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    for (const std::size_t before : steps[index].after) dependents[before].push_back(index);
    awaited[index] = steps[index].after.size();
    if (awaited[index] == 0) ready.push_back(index);
  }
  while (!ready.empty()) {
    std::swap(ready[engine() % ready.size()], ready.back());
    const std::size_t index = ready.back();
    ready.pop_back();
    emit_step(steps[index], ops);
    for (const std::size_t later : dependents[index]) {
      if (--awaited[later] == 0) ready.push_back(later);
    }
  }
}

/// Why the driver would refuse to give `step` this node's parameters.
CUgraphExecUpdateResult objection(const Step& step, const Node& node, bool heeds_priorities) {
  const Facts& before = step.node.facts;
  const Facts& after = node.facts;
  if (node.type != step.node.type) return CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
  const bool has_context = node.type <= CU_GRAPH_NODE_TYPE_MEMSET;
  if (after.mapped != before.mapped || (has_context && after.context != before.context)) {
    return CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED;
  }
  if (after.cooperative != before.cooperative ||
      (heeds_priorities && after.priority != before.priority)) {
    return CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED;
  }
  return CU_GRAPH_EXEC_UPDATE_SUCCESS;
}

void patch(Step& step, const Node& node) {
  step.node = node;
  step.just_patched = true;
  if (cluster_of(node.facts) != 0) step.cluster = cluster_of(node.facts);
}

void update(Steps& steps, const Steps& next, bool heeds_priorities,
            CUgraphExecUpdateResultInfo& info) {
  const auto refuse = [&](CUgraphExecUpdateResult reason, CUgraphNode node) {
    info = {reason, node, nullptr};
    throw Failure{CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE};
  };
  const auto shape = [](const Step& step) {
    return std::pair(step.after, step.node.facts.programmatic && !step.after.empty());
  };
  if (!std::ranges::equal(steps, next, {}, shape, shape)) {
    refuse(CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, nullptr);
  }
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const CUgraphExecUpdateResult reason = objection(steps[i], next[i].node, heeds_priorities);
    if (std::getenv("SIMULATED_CUDA_UPDATE_KEEPS_FILL_SIZES") != nullptr &&
        next[i].node.facts.fill.width != steps[i].node.facts.fill.width) {
      refuse(CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED, next[i].handle);
    }
    if (reason != CU_GRAPH_EXEC_UPDATE_SUCCESS) refuse(reason, next[i].handle);
    patch(steps[i], next[i].node);
    for (std::size_t body = 0; body < steps[i].inner.size(); ++body) {
      update(steps[i].inner[body], next[i].inner.at(body), heeds_priorities, info);
    }
  }
}

Step* find(Steps& steps, CUgraphNode node) {
  for (Step& step : steps) {
    if (step.handle == node) return &step;
    for (Steps& inner : step.inner) {
      if (Step* found = find(inner, node)) return found;
    }
  }
  return nullptr;
}

Step& step_of(CUgraphExec executable, CUgraphNode node) {
  (void)all().nodes[node];
  Step* step = find(all().executables[executable]->steps, node);
  if (step == nullptr) forbid("a node that is not in the executable");
  return *step;
}

template <class Params>
void set_params(CUgraphExec executable, CUgraphNode handle, Params& params) {
  Step& step = step_of(executable, handle);
  Node node = step.node;
  node.inner.clear();
  configure(node, params);
  if (node.type != step.node.type) forbid("a change of a node's type");
  if (objection(step, node, false) != CU_GRAPH_EXEC_UPDATE_SUCCESS) {
    throw Failure{CUDA_ERROR_INVALID_VALUE};
  }
  patch(step, node);
}

/// The driver's table of executables never shrinks. To grow, it waits for the whole device.
void grow_table() {
  static std::size_t room = 33;
  if (all().executables.objects.size() <= room) return;
  room += 43;
  pump();
  if (!state().busy.empty()) count("instantiation that waits");
}

}  // namespace
}  // namespace sim

using namespace sim;

CUresult cuGraphInstantiate(CUgraphExec* handle, CUgraph graph, unsigned long long flags) {
  SIM_CALL(context | unsafe, {
    std::weak_ptr<void>& instance = all().graphs[graph]->instance;
    if (!instance.expired() && has_conditional_or_memory_node(graph)) {
      forbid("a second executable of a graph that can have only one");
    }
    change_copies(all().graphs[graph]->copies);
    const auto executable = std::make_shared<Executable>();
    executable->original = all().graphs[graph]->copies;
    executable->steps = freeze(graph, *executable);
    executable->heeds_priorities = (flags & CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY) != 0;
    *handle = all().executables.add(executable);
    instance = executable;
    grow_table();
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  SIM_CALL(destroys | unsafe,
           { change_copies(all().executables.remove(executable)->original.lock()); });
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  SIM_CALL(on_stream, {
    if (stream_of(stream)->capture) forbid("an upload in a capture");
    enqueue(stream, CU_GRAPH_NODE_TYPE_EMPTY,
            emit(await(all().executables[executable]->last_launch)));
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  SIM_CALL(on_stream, {
    if (stream_of(stream)->capture) forbid("a replay in a capture");
    Executable& executable = *all().executables[handle];
    enqueue(stream, CU_GRAPH_NODE_TYPE_GRAPH, [&](std::deque<Op>& ops) {
      ops.push_back(await(executable.last_launch));
      ops.push_back({.run = [defaults = executable.condition_defaults](Stream&) {
        for (const auto& [condition, value] : defaults) state().conditions[condition] = value;
      }});
      emit_steps(executable.steps, ops);
      ops.push_back({.run = [held = executable.objects](Stream&) {}});
      executable.last_launch = mark_end(ops);
    });
  });
}

CUresult cuGraphExecUpdate(CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  SIM_CALL(context, {
    Executable& old = *all().executables[handle];
    Executable next{.steps = old.steps,
                    .objects = {},
                    .condition_defaults = {},
                    .heeds_priorities = old.heeds_priorities,
                    .last_launch = old.last_launch};
    *info = {};
    update(next.steps, freeze(graph, next), next.heeds_priorities, *info);
    old = std::move(next);
  });
}

CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                  CUgraphNodeParams* params) {
  SIM_CALL(context, { set_params(executable, node, *params); });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* params) {
  SIM_CALL(context, { set_params(executable, node, *params); });
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                            CUgraph child) {
  SIM_CALL(context, {
    if (has_conditional_or_memory_node(child)) forbid("a patch of a child graph with memory nodes");
    Executable unused;
    CUgraphExecUpdateResultInfo info{};
    update(step_of(executable, node).inner.at(0), freeze(child, unused), false, info);
  });
}

CUresult cuGraphNodeSetEnabled(CUgraphExec executable, CUgraphNode node, unsigned enabled) {
  SIM_CALL(none, { step_of(executable, node).enabled = enabled != 0; });
}
