/// A graph as its handles see it: building, walking, changing and cloning.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

using backend::After;
using Record = Store::Record;

/// Holds a store's mutex, and holds releases back until after it.
struct Locked {
  explicit Locked(const Store& store)
      : lock((require_outside_callback("use a graph"), store.mutex)) {}
  DeferralScope deferral;
  std::scoped_lock<decltype(Store::mutex)> lock;
};

CUgraphNodeParams blank_params(CUgraphNodeType type) {
  CUgraphNodeParams params;
  std::memset(&params, 0, sizeof params);
  params.type = type;
  return params;
}

void require_copyable(Types types, const char* operation) {
  if ((types & (memory_nodes | bit(NodeType::conditional))) == 0) return;
  throw UsageError(text("{}: the driver cannot copy a graph that has {} nodes; build it again",
                        operation, (types & memory_nodes) != 0 ? "memory" : "conditional"));
}

/// Whether `from` must run before `to`, or is it.
bool leads_to(CUgraphNode from, CUgraphNode to) {
  std::unordered_set<CUgraphNode> seen{from};
  for (std::vector<CUgraphNode> open{from}; !open.empty() && !seen.contains(to);) {
    const Edges edges = edges_of(open.back(), true);
    open.pop_back();
    for (CUgraphNode next : edges.nodes) {
      if (seen.insert(next).second) open.push_back(next);
    }
  }
  return seen.contains(to);
}

/// The context of all the graph's fills, or null if they differ or one is unknown.
CUcontext context_of_fills(const Store& store) {
  std::optional<CUcontext> common;
  for (const Record& record : store.records) {
    const bool may_fill = record.type == NodeType::fill || record.type == NodeType::child;
    if (!may_fill) continue;
    if (common && *common != record.context) return nullptr;
    common = record.context;
  }
  return common.value_or(store.site.context);
}

class Scope final : public backend::Graph {
 public:
  Scope(const Ref<Store>& whole, std::uint32_t scope)
      : Graph(whole->site.kinds.graph, Handle(whole), *whole->site.device),
        store(*whole),
        index(scope) {}

  [[nodiscard]] bool same_as(const Graph& other) const noexcept override {
    return &store_of(other) == &store && static_cast<const Scope&>(other).index == index;
  }

  [[nodiscard]] bool is_clone_of(const Graph& other) const noexcept override {
    return store.cloned_from == store_of(other).identity;
  }

  void* native() override {
    CUgraph graph = nullptr;
    std::vector<Handle> held;
    {
      const Locked locked(store);
      graph = store.scope(index, "get a native handle").graph;
      store.scopes[index].stale = true;
      if (store.exposed) return graph;
      expose();
      held = store.held();
    }
    for (const Handle& handle : held) wait_until_ready(handle);
    return graph;
  }

  NodeId add(After after, const backend::Command& command) override {
    Content content = store.bind(command);
    const Locked locked(store);
    return store.add(index, after, command, std::move(content));
  }

  NodeId embed(After after, Graph& child) override {
    if (child.device().place() != device().place()) {
      throw UsageError("embed a graph: it is of another device");
    }
    // Through a private copy, so that the two graphs are never locked at once.
    const Ref<Store> copy = copy_of(whole_store_of(child, "embed a graph"), "embed a graph");
    const Types inside = copy->types();
    const Group owners(copy->held());
    const std::array uses{owners.owner()};
    // Any part of what it holds may be written.
    Content content = store.bind({.operation = backend::Foreign{}, .uses = uses});
    content.extents().front().sparse = true;
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_GRAPH);
    params.graph.graph = copy->scopes[0].graph;
    const Locked locked(store);
    const NodeId id = store.add(index, after, NodeType::child, params, std::move(content), inside);
    store.has_user_objects |= copy->has_user_objects;
    store.records[id.index].has_priority =
        std::ranges::any_of(copy->records, &Record::has_priority);
    store.records[id.index].context = context_of_fills(*copy);
    return id;
  }

  NodeId allocate(After after, std::size_t bytes, Buffer& memory) override {
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    params.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    params.alloc.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    params.alloc.poolProps.location.id = device().place().ordinal;
    params.alloc.bytesize = bytes;
    const Handle owner = make_owner<NodeMemory>(store);
    const RelaxedScope api(store.site.context);
    const Locked locked(store);
    const NodeId id = store.add(index, after, NodeType::allocate, params);
    memory = Buffer(owner, pointer(params.alloc.dptr), bytes, {.place = device().place()});
    store.allocations[memory.data()] = false;
    return id;
  }

  NodeId free(After after, const Buffer& memory) override {
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_MEM_FREE);
    params.free.dptr = address(memory.data());
    const RelaxedScope api(store.site.context);
    const Locked locked(store);
    const auto allocation = store.allocations.find(memory.data());
    if (allocation == store.allocations.end() || allocation->second) {
      throw UsageError("add a free node: the memory is already freed, or is not this graph's");
    }
    const NodeId id = store.add(index, after, NodeType::free, params);
    allocation->second = true;
    return id;
  }

  Condition create_condition(unsigned initial) override {
    const Locked locked(store);
    CUgraphConditionalHandle handle = 0;
    check(ContextScope(store.site.context)
              ->cuGraphConditionalHandleCreate(
                  &handle, store.scope(index, "create a condition").graph, store.site.context,
                  initial, CU_GRAPH_COND_ASSIGN_DEFAULT),
          "create a condition");
    store.conditions[handle] = false;
    return {handle};
  }

  NodeId branch(After after, Condition condition, backend::Branching how,
                std::size_t bodies) override {
    if (how != backend::Branching::loop && (how != backend::Branching::if_else || bodies > 1)) {
      require_driver(12080, "an if-else or switch node");
    }
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_CONDITIONAL);
    params.conditional.handle = condition.native;
    params.conditional.type = how == backend::Branching::if_else ? CU_GRAPH_COND_TYPE_IF
                              : how == backend::Branching::loop  ? CU_GRAPH_COND_TYPE_WHILE
                                                                 : CU_GRAPH_COND_TYPE_SWITCH;
    params.conditional.size = static_cast<unsigned>(bodies);
    params.conditional.ctx = store.site.context;
    const Locked locked(store);
    const auto known = store.conditions.find(condition.native);
    if (known == store.conditions.end() || known->second) {
      throw UsageError(
          "add a conditional node: its condition is another graph's, or already decides a node");
    }
    store.scopes.reserve(store.scopes.size() + bodies);
    const NodeId id = store.add(index, after, NodeType::conditional, params);
    known->second = true;
    Record& record = store.records[id.index];
    record.first_body = static_cast<std::uint32_t>(store.scopes.size());
    record.bodies = params.conditional.size;
    for (CUgraph body : std::span(params.conditional.phGraph_out, bodies)) {
      store.scopes.push_back({.graph = body});
    }
    return id;
  }

  std::vector<NodeId> nodes() override {
    const Locked locked(store);
    store.scope(index, "list a graph's nodes").stale |= store.exposed;
    store.refresh(index);
    std::vector<NodeId> ids;
    for (const Record& record : store.records) {
      if (record.node != nullptr && record.scope == index) ids.push_back(store.id_of(record));
    }
    std::ranges::sort(ids, {}, &NodeId::serial);
    return ids;
  }

  NodeInfo describe(NodeId id) override {
    const Locked locked(store);
    const Record& record = store.at(id, "inspect a node");
    backend::Kernel* kernel = record.content.kernel();
    return {
        .type = record.type,
        .native = record.node,
        .label = store.labels.contains(id.index) ? store.labels[id.index] : std::string(),
        .kernel = kernel != nullptr ? Ref<backend::Kernel>::share(*kernel) : Ref<backend::Kernel>(),
        .bodies = record.bodies};
  }

  Ref<Graph> body(NodeId id, std::size_t which) override {
    std::unique_lock lock(store.mutex);
    const Record& record = store.at(id, "get a body");
    if (which >= record.bodies) {
      throw UsageError(
          text("get body {}: this {} node has {}", which, to_string(record.type), record.bodies));
    }
    const auto scope = static_cast<std::uint32_t>(record.first_body + which);
    lock.unlock();
    return make_graph(Ref<Store>::share(store), scope);
  }

  std::vector<NodeId> neighbours(NodeId id, bool dependents) override {
    const Locked locked(store);
    std::vector<NodeId> ids;
    for (CUgraphNode node : edges_of(store.at(id, "list a node's edges").node, dependents).nodes) {
      ids.push_back(store.id_of(node, index));
    }
    return ids;
  }

  void set_edge(NodeId from, NodeId to, bool present) override {
    const char* operation = present ? "add a dependency" : "remove a dependency";
    const Locked locked(store);
    CUgraphNode earlier = store.at(from, operation).node;
    CUgraphNode later = store.at(to, operation).node;
    CUgraph graph = store.scopes[index].graph;
    const Edges edges = edges_of(later, false);
    const auto edge = std::ranges::find(edges.nodes, earlier);
    if (present == (edge != edges.nodes.end())) return;
    if (present) {
      if (leads_to(later, earlier)) throw UsageError("add a dependency: it would close a cycle");
      check(cu().cuGraphAddDependencies(graph, &earlier, &later, nullptr, 1), operation);
      store.records[from.index].leaf = false;
    } else {
      require_removable(operation);
      check(cu().cuGraphRemoveDependencies(graph, &earlier, &later,
                                           &edges.data[edge - edges.nodes.begin()], 1),
            operation);
      store.scopes[index].stale = true;
    }
    store.note(std::uint64_t{from.index} << 32U | to.index);
  }

  void set_label(NodeId id, std::string_view label) override {
    const Locked locked(store);
    (void)store.at(id, "label a node");
    store.labels[id.index] = label;
  }

  void remove(NodeId id) override {
    const Locked locked(store);
    Record& record = store.at(id, "remove a node");
    require_removable("remove a node");
    store.let_go(record);
    check(RelaxedScope(store.site.context)->cuGraphDestroyNode(record.node), "remove a node");
    store.forget(record);
  }

  void change(Graph& /*source*/, NodeId id, const backend::Command& command) override {
    Content content = store.bind(command);
    const Locked locked(store);
    Record& record = store.at(id, "change a node");
    record.content.check_change(record.type, command);
    rebind(record, content, [&](CUcontext context) {
      if (const auto* launch = std::get_if<backend::Launch>(&command.operation)) {
        prepare_for(record, *launch);
      }
      set_node(nullptr, record.node, command, context);
    });
  }

  void change_argument(Graph& /*source*/, NodeId id, std::size_t which,
                       const backend::Argument& given) override {
    for_each_use(given, [&](Owner& owner) { store.admit(owner); });
    const Locked locked(store);
    Record& record = store.at(id, "change an argument");
    detail::Number room;
    const backend::Argument argument = record.content.converted(which, given, room);
    record.content.check_change(which, argument);
    Content content(record.content, which, argument);
    rebind(record, content, [&](CUcontext) { content.apply(nullptr, record.node); });
  }

  Ref<Graph> clone() override {
    return make_graph(copy_of(whole_store_of(*this, "clone a graph"), "clone a graph"));
  }

  Ref<backend::Executable> instantiate() override {
    return make_executable(whole_store_of(*this, "instantiate a graph"));
  }

  Store& store;
  const std::uint32_t index;

 private:
  /// From here on the driver holds what the nodes do. After a failure it can be done again.
  void expose() {
    const RelaxedScope api(store.site.context);
    store.has_user_objects = true;
    for (Record& record : store.records) {
      if (record.object == nullptr) record.object = store.attach(record.content);
    }
    if (!store.extras.empty()) attach_to_graph(store.scopes[0].graph, store.extras);
    store.exposed = true;
  }

  void require_removable(const char* operation) const {
    if (store.needs_its_order) {
      refuse(operation,
             "the graph was captured with reuse_memory, so its buffers rely on its order; capture "
             "it without that, or disable the node in the executable");
    }
    if (store.allocations.empty()) return;
    throw UsageError(
        text("{}: the driver removes nothing from a graph that has memory nodes", operation));
  }

  void prepare_for(const Record& record, const backend::Launch& launch) const {
    if (record.content.kernel() == launch.kernel) return;
    const bool has_clusters = device().properties().has_clusters;
    const Cluster cluster = has_clusters ? cluster_attribute(record.node) : Cluster{};
    if (record.content.kernel() == nullptr) require_options(record.node, cluster, *launch.options);
    // A capture copies a kernel's `__cluster_dims__` to the node, where it would outlast the
    // kernel.
    if (cluster != Cluster{} && !launch.options->cluster) clear_cluster(record.node);
  }

  template <class TellDriver>
  void rebind(Record& record, Content& content, const TellDriver& tell_driver) {
    CUcontext context = store.context_of(record);
    const ContextScope api(context);
    store.let_go(record);
    CUuserObject object = store.exposed ? store.attach(content) : nullptr;
    const Undo release_object([&] { store.detach(object); });
    tell_driver(context);
    std::swap(record.object, object);
    record.has_priority = content.has_priority();
    record.content = std::move(content);
  }

  static Ref<Store> copy_of(Store& source, const char* operation) {
    Ref<Store> copy = make_owner<Store>(source.site);
    std::vector<Record> records;
    std::vector<Handle> extras;
    const RelaxedScope api(source.site.context);
    {
      const Locked locked(source);
      require_copyable(source.types(), operation);
      check(api->cuGraphClone(&copy->scopes[0].graph, source.scopes[0].graph), operation);
      records = source.records;
      for (Record& record : records) {
        if (record.node == nullptr) continue;
        check(api->cuGraphNodeFindInClone(&record.node, record.node, copy->scopes[0].graph),
              operation);
      }
      extras = source.extras;
      copy->labels = source.labels;
      copy->scopes[0].leaves = source.scopes[0].leaves;
      copy->history = source.history;
      copy->needs_its_order = source.needs_its_order;
      copy->has_user_objects = source.has_user_objects;
      // Far from the original's serials, so that nodes added to each are never taken for copies.
      copy->last_serial = source.last_serial + (1U << 24U);
    }
    copy->cloned_from = source.identity;
    copy->take_over(std::move(records), std::move(extras));
    return copy;
  }
};

}  // namespace

Ref<backend::Graph> make_graph(const Ref<Store>& store, std::uint32_t scope) {
  return make_owner<Scope>(store, scope);
}

Store& store_of(const backend::Graph& graph) noexcept {
  return static_cast<const Scope&>(graph).store;
}

Store& whole_store_of(const backend::Graph& graph, const char* operation) {
  if (static_cast<const Scope&>(graph).index != 0) {
    throw UsageError(text("{}: this is a conditional's body; use the whole graph", operation));
  }
  return store_of(graph);
}

}  // namespace tenure::cuda
