/// Graphs, captures and user objects.
#include "tests/sim/graph.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <tuple>
#include <utility>

namespace sim {

Graphs& all() {
  static auto* const instance = new Graphs;
  return *instance;
}

bool has_conditional_or_memory_node(CUgraph graph) {
  return std::ranges::any_of(all().graphs[graph]->nodes, [](CUgraphNode node) {
    const CUgraphNodeType type = all().nodes[node]->type;
    if (type == CU_GRAPH_NODE_TYPE_GRAPH)
      return has_conditional_or_memory_node(all().nodes[node]->inner.at(0));
    return type == CU_GRAPH_NODE_TYPE_CONDITIONAL || type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ||
           type == CU_GRAPH_NODE_TYPE_MEM_FREE;
  });
}

void change_copies(const std::shared_ptr<CopyList>& list) {
  const std::chrono::milliseconds time(state().graph_copy_milliseconds);
  if (!list || time.count() == 0) return;
  if (std::exchange(list->in_use, true)) violation("two threads change one graph's list of copies");
  state().mutex.unlock();
  std::this_thread::sleep_for(time);
  state().mutex.lock();
  list->in_use = false;
}

namespace {

CUgraphNode add_node(Node node) {
  Graph& graph = *all().graphs[node.graph];
  const bool fits_a_body =
      node.type <= CU_GRAPH_NODE_TYPE_MEMSET || node.type == CU_GRAPH_NODE_TYPE_GRAPH ||
      node.type == CU_GRAPH_NODE_TYPE_EMPTY || node.type == CU_GRAPH_NODE_TYPE_CONDITIONAL;
  if (graph.is_body && !fits_a_body) forbid("a node that a conditional body cannot have");
  for (CUgraphNode before : node.after) {
    if (all().nodes[before]->graph != node.graph) forbid("a dependency in another graph");
    if (std::ranges::count(node.after, before) > 1) forbid("a dependency named twice");
  }
  return graph.nodes.emplace_back(all().nodes.add(std::make_shared<Node>(std::move(node))));
}

CUgraph clone(CUgraph source) {
  if (has_conditional_or_memory_node(source)) forbid("a clone of a graph that cannot be cloned");
  change_copies(all().graphs[source]->copies);
  CUgraph copy = all().graphs.add(std::make_shared<Graph>());
  all().graphs[copy]->original = all().graphs[source]->copies;
  all().graphs[copy]->objects = all().graphs[source]->objects;
  std::map<CUgraphNode, CUgraphNode> twins;
  for (CUgraphNode original : all().graphs[source]->nodes) {
    Node node = *all().nodes[original];
    node.graph = copy;
    node.cloned_from = original;
    node.after.clear();
    for (CUgraph& inner : node.inner) inner = clone(inner);
    twins[original] = add_node(node);
  }
  for (const auto& [original, twin] : twins) {
    for (CUgraphNode before : all().nodes[original]->after) {
      all().nodes[twin]->after.push_back(twins[before]);
    }
  }
  return copy;
}

void destroy(CUgraph graph);

void destroy(CUgraphNode handle) {
  const auto node = all().nodes.remove(handle);
  for (CUgraph inner : node->inner) destroy(inner);
}

void destroy(CUgraph graph) {
  const auto removed = all().graphs.remove(graph);
  change_copies(removed->original.lock());
  change_copies(removed->copies);
  for (CUgraphNode node : removed->nodes) destroy(node);
}

Emit set_usable(CUdeviceptr address, bool usable) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto allocation = state().allocations.at(reinterpret_cast<std::byte*>(address));
  return emit({.run = [=](Stream&) { allocation->usable = usable; }});
}

void give(const std::vector<CUgraphNode>& nodes, CUgraphNode* out, std::size_t* count) {
  if (out != nullptr) std::copy_n(nodes.begin(), std::min(*count, nodes.size()), out);
  *count = nodes.size();
}

}  // namespace

void configure(Node& node, const CUDA_KERNEL_NODE_PARAMS& k) {
  const unsigned required = required_cluster(k.func);
  if (required != 0 && node.facts.cluster != 0 && required != node.facts.cluster) {
    throw Failure{CUDA_ERROR_INVALID_CLUSTER_SIZE};
  }
  node.work = launch(k.func,
                     {k.gridDimX, k.gridDimY, k.gridDimZ, k.blockDimX, k.blockDimY, k.blockDimZ,
                      k.sharedMemBytes, nullptr, nullptr, 0},
                     k.extra != nullptr ? unpack(k.func, k.extra).data() : k.kernelParams);
  node.facts.function = k.func;
  node.facts.required_cluster = required;
  // Whatever context the node had, it now has the current one.
  node.facts.context = context_stack().back();
}

void configure(Node& node, CUgraphNodeParams& params) {
  node.type = params.type;
  if (params.type == CU_GRAPH_NODE_TYPE_KERNEL) {
    CUDA_KERNEL_NODE_PARAMS kernel;
    std::memcpy(&kernel, &params.kernel, sizeof kernel);
    configure(node, kernel);
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    const CUDA_MEMCPY3D& c = params.memcpy.copyParams;
    node.work = copy(c.dstDevice, c.srcDevice, c.WidthInBytes);
    node.facts = {.context = params.memcpy.copyCtx,
                  .operands = {c.dstDevice, c.srcDevice},
                  .mapped = {is_mapped(c.dstDevice), is_mapped(c.srcDevice)}};
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const auto& m = params.memset;
    node.work = fill(m.dst, m.value, m.elementSize, m.width);
    node.facts = {.context = m.ctx,
                  .fill = {m.dst, m.pitch, m.value, m.elementSize, m.width, m.height}};
  } else if (params.type == CU_GRAPH_NODE_TYPE_HOST) {
    node.work = host_call(params.host.fn, params.host.userData);
  } else if (params.type == CU_GRAPH_NODE_TYPE_EVENT_RECORD) {
    node.work = record_event(params.eventRecord.event);
  } else if (params.type == CU_GRAPH_NODE_TYPE_WAIT_EVENT) {
    node.work = await_event(params.eventWait.event);
  } else if (params.type == CU_GRAPH_NODE_TYPE_GRAPH) {
    const bool moves = params.graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;
    if (moves && driver_version() < 12090) forbid("a child graph that is moved");
    CUgraph child = moves ? params.graph.graph : clone(params.graph.graph);
    for (CUgraph old : std::exchange(node.inner, {child})) destroy(old);
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
    params.alloc.dptr =
        allocate({.size = params.alloc.bytesize, .usable = false, .of_graph = true});
    node.work = set_usable(params.alloc.dptr, true);
    node.facts.operands = {params.alloc.dptr, params.alloc.bytesize};
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
    node.work = set_usable(params.free.dptr, false);
  } else if (params.type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    node.conditional = params.conditional;
    for (unsigned i = 0; i < params.conditional.size; ++i) {
      node.inner.push_back(all().graphs.add(std::make_shared<Graph>()));
      all().graphs[node.inner.back()]->is_body = true;
    }
  }
}

CUgraphNode add_captured_node(Stream& stream, CUgraphNodeType type, const Emit& work, Facts facts) {
  facts.context = context_of(stream);
  if (stream.capture->spoilt) throw Failure{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  return add_node({.graph = stream.capture->graph,
                   .type = type,
                   .after = stream.capture_tail,
                   .work = work,
                   .facts = facts});
}

void capture_memory_node(CUstream stream, CUdeviceptr& address, std::size_t bytes) {
  if (bytes != 0) address = allocate({.size = bytes, .usable = false, .of_graph = true});
  enqueue(stream, bytes != 0 ? CU_GRAPH_NODE_TYPE_MEM_ALLOC : CU_GRAPH_NODE_TYPE_MEM_FREE,
          set_usable(address, bytes != 0), {.operands = {address, bytes}});
}

std::size_t live_graph_objects() {
  return all().graphs.objects.size() + all().executables.objects.size() +
         all().objects.objects.size();
}

}  // namespace sim

using namespace sim;

CUresult cuGraphCreate(CUgraph* graph, unsigned /*flags*/) {
  SIM_CALL(none, { *graph = all().graphs.add(std::make_shared<Graph>()); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  SIM_CALL(destroys, { destroy(graph); });
}

CUresult cuGraphClone(CUgraph* copy, CUgraph source) {
  SIM_CALL(none, { *copy = clone(source); });
}

CUresult cuGraphNodeFindInClone(CUgraphNode* twin, CUgraphNode original, CUgraph copy) {
  SIM_CALL(none, {
    for (CUgraphNode node : all().graphs[copy]->nodes) {
      *twin = node;
      if (all().nodes[node]->cloned_from == original) return;
    }
    forbid("a node that is not in the clone");
  });
}

CUresult cuGraphAddNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after,
                        const CUgraphEdgeData* edges, std::size_t count,
                        CUgraphNodeParams* params) {
  SIM_CALL(context, {
    bool early = false;
    for (std::size_t i = 0; edges != nullptr && i < count; ++i) {
      if (edges[i].type != CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) continue;
      if (all().nodes[after[i]]->type != CU_GRAPH_NODE_TYPE_KERNEL)
        forbid("a programmatic edge from a node that is no kernel");
      early = true;
    }
    if (early) sim::count("early start");
    if (count > 1) sim::count("join");
    Node node{.graph = graph, .after = {after, after + count}, .facts = {.programmatic = early}};
    configure(node, *params);
    *added = add_node(std::move(node));
    if (params->type != CU_GRAPH_NODE_TYPE_CONDITIONAL) return;
    params->conditional.phGraph_out = all().nodes[*added]->inner.data();
  });
}

CUresult cuGraphAddKernelNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after,
                              std::size_t count, const CUDA_KERNEL_NODE_PARAMS* params) {
  SIM_CALL(context, {
    if (count > 1) sim::count("join");
    Node node{.graph = graph, .type = CU_GRAPH_NODE_TYPE_KERNEL, .after = {after, after + count}};
    configure(node, *params);
    *added = add_node(std::move(node));
  });
}

CUresult cuGraphNodeSetParams(CUgraphNode node, CUgraphNodeParams* params) {
  SIM_CALL(context, {
    if (all().nodes[node]->type != params->type) forbid("a change of a node's type");
    configure(*all().nodes[node], *params);
  });
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID which,
                                       const CUkernelNodeAttrValue* value) {
  SIM_CALL(none, { set_attribute(all().nodes[node]->facts, which, *value); });
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID which,
                                       CUkernelNodeAttrValue* value) {
  SIM_CALL(none, {
    const Facts& facts = all().nodes[node]->facts;
    const unsigned other = facts.cluster != 0 ? 1 : 0;
    if (which == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) value->cooperative = facts.cooperative;
    if (which == CU_LAUNCH_ATTRIBUTE_PRIORITY) value->priority = facts.priority;
    if (which == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      value->clusterDim = {facts.cluster, other, other};
  });
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* params) {
  SIM_CALL(context, { configure(*all().nodes[node], *params); });
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* params) {
  SIM_CALL(none, {
    *params = {};
    params->func = all().nodes[node]->facts.function;
    params->ctx = all().nodes[node]->facts.context;
  });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* params) {
  SIM_CALL(none, {
    *params = {};
    params->dstMemoryType = params->srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    std::tie(params->dstDevice, params->srcDevice) = all().nodes[node]->facts.operands;
  });
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* params) {
  SIM_CALL(none, { std::tie(params->dptr, params->bytesize) = all().nodes[node]->facts.operands; });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* params) {
  SIM_CALL(none, { *params = all().nodes[node]->facts.fill; });
}

CUresult cuGraphMemsetNodeSetParams(CUgraphNode handle, const CUDA_MEMSET_NODE_PARAMS* params) {
  SIM_CALL(context, {
    Node& node = *all().nodes[handle];
    node.work = fill(params->dst, params->value, params->elementSize, params->width);
    node.facts = {.context = context_stack().back(), .fill = *params};
  });
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* graph) {
  SIM_CALL(none, { *graph = all().nodes[node]->inner.at(0); });
}

CUresult cuGraphDestroyNode(CUgraphNode node) {
  SIM_CALL(none, {
    Graph& graph = *all().graphs[all().nodes[node]->graph];
    change_copies(graph.copies);
    std::erase(graph.nodes, node);
    for (CUgraphNode other : graph.nodes) std::erase(all().nodes[other]->after, node);
    destroy(node);
  });
}

CUresult cuGraphAddDependencies(CUgraph /*graph*/, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* /*edges*/, std::size_t /*count*/) {
  SIM_CALL(none, {
    if (std::ranges::count(all().nodes[*to]->after, *from) != 0) forbid("an edge added twice");
    all().nodes[*to]->after.push_back(*from);
  });
}

CUresult cuGraphRemoveDependencies(CUgraph /*graph*/, const CUgraphNode* from,
                                   const CUgraphNode* to, const CUgraphEdgeData* /*edges*/,
                                   std::size_t /*count*/) {
  SIM_CALL(none, {
    if (std::erase(all().nodes[*to]->after, *from) == 0) forbid("the removal of no edge");
  });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, std::size_t* count) {
  SIM_CALL(none, { give(all().graphs[graph]->nodes, nodes, count); });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  SIM_CALL(none, { *type = all().nodes[node]->type; });
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode* nodes, CUgraphEdgeData* edges,
                                    std::size_t* count) {
  SIM_CALL(none, {
    const std::vector<CUgraphNode>& after = all().nodes[node]->after;
    for (std::size_t i = 0; edges != nullptr && i < std::min(*count, after.size()); ++i) {
      const bool early = all().nodes[node]->facts.programmatic &&
                         all().nodes[after[i]]->type == CU_GRAPH_NODE_TYPE_KERNEL;
      edges[i].type =
          early ? CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC : CU_GRAPH_DEPENDENCY_TYPE_DEFAULT;
    }
    give(after, nodes, count);
  });
}

CUresult cuGraphNodeGetDependentNodes(CUgraphNode node, CUgraphNode* nodes,
                                      CUgraphEdgeData* /*edges*/, std::size_t* count) {
  SIM_CALL(none, {
    std::vector<CUgraphNode> later = all().graphs[all().nodes[node]->graph]->nodes;
    std::erase_if(later, [&](CUgraphNode other) {
      return std::ranges::count(all().nodes[other]->after, node) == 0;
    });
    give(later, nodes, count);
  });
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph graph,
                                        CUcontext /*context*/, unsigned initial,
                                        unsigned /*flags*/) {
  SIM_CALL(none, {
    *handle = state().conditions.size() + 1;
    all().graphs[graph]->condition_defaults[*handle] = state().conditions[*handle] = initial;
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn function, unsigned /*count*/,
                            unsigned /*flags*/) {
  SIM_CALL(none, { *object = all().objects.add(std::make_shared<UserObject>(function, data)); });
}

/// Only for an object that a graph has, and that the caller has no reference to.
CUresult cuUserObjectRetain(CUuserObject object, unsigned /*count*/) {
  SIM_CALL(reliable, {
    for (const auto& [handle, graph] : all().graphs.objects) {
      for (const auto& entry : graph->objects) {
        if (entry.first == object) all().objects.objects.insert(entry);
      }
    }
    (void)all().objects[object];
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned /*count*/) {
  SIM_CALL(reliable, { all().objects.remove(object); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned /*count*/,
                                 unsigned /*flags*/) {
  SIM_CALL(none,
           { all().graphs[graph]->objects.emplace_back(object, all().objects.remove(object)); });
}

CUresult cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned /*count*/) {
  SIM_CALL(destroys, {
    const auto named = [&](const auto& entry) { return entry.first == object; };
    if (std::erase_if(all().graphs[graph]->objects, named) == 0) forbid("a dead user object");
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  SIM_CALL(context, {
    static cuuint64_t last_id = 0;
    const auto stream = stream_of(handle);
    if (stream->capture || handle == CU_STREAM_LEGACY) forbid("a stream that cannot be captured");
    stream->capture =
        std::make_shared<Capture>(Capture{.id = ++last_id,
                                          .graph = all().graphs.add(std::make_shared<Graph>()),
                                          .mode = mode,
                                          .thread = std::this_thread::get_id(),
                                          .origin = stream.get()});
    stream->capture_tail.clear();
    state().captures.insert(stream->capture);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  SIM_CALL(context | reliable, {
    const auto origin = stream_of(handle);
    const auto capture = origin->capture;
    if (!capture || capture->origin != origin.get()) forbid("the end of no capture");
    std::set<CUgraphNode> joined;
    for (std::vector<CUgraphNode> open = origin->capture_tail; !open.empty();) {
      CUgraphNode node = open.back();
      open.pop_back();
      const auto& after = all().nodes[node]->after;
      if (joined.insert(node).second) open.insert(open.end(), after.begin(), after.end());
    }
    bool unjoined = false;
    for (const auto& [name, stream] : state().streams.objects) {
      if (stream->capture != capture) continue;
      for (CUgraphNode node : stream->capture_tail) unjoined |= !joined.contains(node);
      stream->capture = nullptr;
      stream->capture_tail.clear();
    }
    origin->capture = nullptr;
    capture->ended = true;
    state().captures.erase(capture);
    *graph = capture->graph;
    if (!capture->spoilt && !unjoined) return;
    destroy(std::exchange(*graph, nullptr));
    throw Failure{capture->spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                  : CUDA_ERROR_STREAM_CAPTURE_UNJOINED};
  });
}
