/// Building, walking, changing and cloning a graph or a conditional's body.
module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

using backend::After;
using Record = NodeTable::Record;

/// Locks a table's mutex, and defers releases until the mutex is unlocked.
struct Locked {
  explicit Locked(const NodeTable& table)
      : lock((require_outside_callback("use a graph"), table.mutex)) {}
  DeferralScope deferral;
  std::scoped_lock<decltype(NodeTable::mutex)> lock;
};

void require_copyable(Types types, const char* operation) {
  if ((types & (memory_nodes | bit(NodeType::conditional))) == 0) return;
  throw UsageError(text("{}: the driver cannot copy a graph that has {} nodes; build it again",
                        operation, (types & memory_nodes) != 0 ? "memory" : "conditional"));
}

/// Whether `from` must run before `to`, or is the same node.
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
CUcontext context_of_fills(const NodeTable& table) {
  std::optional<CUcontext> common;
  for (const Record& record : table.records) {
    const bool may_fill = record.type == NodeType::fill || record.type == NodeType::child;
    if (!may_fill) continue;
    if (common && *common != record.context) return nullptr;
    common = record.context;
  }
  return common.value_or(table.gpu.context);
}

class Scope final : public backend::Graph {
 public:
  Scope(const Ref<NodeTable>& whole, std::uint32_t scope)
      : Graph(whole->gpu.kinds.graph, Handle(whole), *whole->gpu.device),
        table(*whole),
        index(scope) {}

  [[nodiscard]] bool same_as(const Graph& other) const noexcept override {
    return &table_of(other) == &table && static_cast<const Scope&>(other).index == index;
  }

  [[nodiscard]] bool is_clone_of(const Graph& other) const noexcept override {
    return table.cloned_from == table_of(other).identity;
  }

  void* native() override {
    CUgraph graph = nullptr;
    std::vector<Handle> held;
    if (!detail::inside_enqueue()) destroy_dropped_executables(table);
    {
      const Locked locked(table);
      graph = table.scope(index, "get a native handle").graph;
      table.scopes[index].stale = true;
      if (table.exposed) return graph;
      expose();
      held = table.held();
    }
    for (const Handle& handle : held) wait_until_ready(handle);
    return graph;
  }

  NodeId add(After after, const backend::Command& command) override {
    Content content = table.bind(command);
    if (const auto* call = command.as<backend::Foreign>();
        call != nullptr && call->invocation != nullptr) {
      const CaptureStream stream(table.gpu.context);
      CapturedCall captured(*table.gpu.device, stream, *call);
      const Locked locked(table);
      return table.add(index, after, std::move(content), captured);
    }
    const Locked locked(table);
    return table.add(index, after, std::move(content));
  }

  NodeId embed(After after, Graph& child) override {
    if (child.device().place() != device().place()) {
      throw UsageError(
          "embed a graph: the child is on another device; build both graphs on one device");
    }
    // The child is cloned first, so that the two graphs are never locked at once.
    const Ref<NodeTable> copy = copy_of(whole_table_of(child, "embed a graph"), "embed a graph");
    const Types inside = copy->types();
    const Group owners(copy->held());
    // Any part of what the child holds may be written.
    const backend::Access access{owners.owner(), {.unchecked = true}};
    Content content = table.bind({backend::Foreign{}, {&access, 1}});
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_GRAPH);
    params.graph.graph = copy->scopes[0].graph;
    const Locked locked(table);
    const NodeId id = table.add(index, after, NodeType::child, params, std::move(content), inside);
    table.has_user_objects |= copy->has_user_objects;
    table.records[id.index].has_priority =
        std::ranges::any_of(copy->records, &Record::has_priority);
    table.records[id.index].context = context_of_fills(*copy);
    // Destroy the clone now. The driver lists the new node among the clone's copies, so the two
    // must not be destroyed at the same time.
    const std::scoped_lock lock(copy->copies->mutex);
    destroy_graph(std::exchange(copy->scopes[0].graph, nullptr), table.gpu.context);
    return id;
  }

  NodeId allocate(After after, std::size_t bytes, Buffer& memory) override {
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    params.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    params.alloc.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    params.alloc.poolProps.location.id = device().place().ordinal;
    params.alloc.bytesize = bytes;
    const Handle owner = make_owner<NodeMemory>(table);
    const RelaxedScope api(table.gpu.context);
    const Locked locked(table);
    const NodeId id = table.add(index, after, NodeType::allocate, params);
    memory = Buffer(owner, pointer(params.alloc.dptr), bytes, {.place = device().place()});
    table.allocations[memory.data()] = false;
    return id;
  }

  NodeId free(After after, const Buffer& memory) override {
    CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_MEM_FREE);
    params.free.dptr = address(memory.data());
    const RelaxedScope api(table.gpu.context);
    const Locked locked(table);
    const auto allocation = table.allocations.find(memory.data());
    if (allocation == table.allocations.end() || allocation->second) {
      throw UsageError("add a free node: the memory is already freed, or is not this graph's");
    }
    const NodeId id = table.add(index, after, NodeType::free, params);
    allocation->second = true;
    return id;
  }

  Condition create_condition(unsigned initial) override {
    const Locked locked(table);
    CUgraphConditionalHandle handle = 0;
    check(ContextScope(table.gpu.context)
              ->cuGraphConditionalHandleCreate(
                  &handle, table.scope(index, "create a condition").graph, table.gpu.context,
                  initial, CU_GRAPH_COND_ASSIGN_DEFAULT),
          "create a condition");
    table.conditions[handle] = false;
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
    params.conditional.ctx = table.gpu.context;
    const Locked locked(table);
    const auto known = table.conditions.find(condition.native);
    if (known == table.conditions.end() || known->second) {
      throw UsageError(
          "add a conditional node: its condition is another graph's, or already decides a node; "
          "make a new one with create_condition");
    }
    table.scopes.reserve(table.scopes.size() + bodies);
    const NodeId id = table.add(index, after, NodeType::conditional, params);
    known->second = true;
    Record& record = table.records[id.index];
    record.first_body = static_cast<std::uint32_t>(table.scopes.size());
    record.bodies = params.conditional.size;
    for (CUgraph body : std::span(params.conditional.phGraph_out, bodies)) {
      table.scopes.push_back({.graph = body});
    }
    return id;
  }

  std::vector<NodeId> nodes() override {
    const Locked locked(table);
    table.scope(index, "list a graph's nodes").stale |= table.exposed;
    table.refresh(index);
    std::vector<NodeId> ids;
    for (const Record& record : table.records) {
      if (record.node != nullptr && record.scope == index) ids.push_back(table.id_of(record));
    }
    std::ranges::sort(ids, {}, &NodeId::serial);
    return ids;
  }

  NodeInfo describe(NodeId id) override {
    const Locked locked(table);
    const Record& record = table.at(id, "inspect a node");
    backend::Kernel* kernel = record.content.kernel();
    return {
        .type = record.type,
        .native = record.node,
        .label = table.labels.contains(id.index) ? table.labels[id.index] : std::string(),
        .kernel = kernel != nullptr ? Ref<backend::Kernel>::share(*kernel) : Ref<backend::Kernel>(),
        .bodies = record.bodies};
  }

  Ref<Graph> body(NodeId id, std::size_t which) override {
    std::unique_lock lock(table.mutex);
    const Record& record = table.at(id, "get a body");
    if (which >= record.bodies) {
      throw UsageError(text("get body {}: this {} node has {} bodies", which,
                            to_string(record.type), record.bodies));
    }
    const auto scope = static_cast<std::uint32_t>(record.first_body + which);
    lock.unlock();
    return make_graph(Ref<NodeTable>::share(table), scope);
  }

  std::vector<NodeId> neighbours(NodeId id, bool dependents) override {
    const Locked locked(table);
    std::vector<NodeId> ids;
    for (CUgraphNode node : edges_of(table.at(id, "list a node's edges").node, dependents).nodes) {
      ids.push_back(table.id_of(node, index));
    }
    return ids;
  }

  void set_edge(NodeId from, NodeId to, bool present) override {
    const char* operation = present ? "add a dependency" : "remove a dependency";
    const Locked locked(table);
    CUgraphNode earlier = table.at(from, operation).node;
    CUgraphNode later = table.at(to, operation).node;
    CUgraph graph = table.scopes[index].graph;
    const Edges edges = edges_of(later, false);
    const auto edge = std::ranges::find(edges.nodes, earlier);
    if (present == (edge != edges.nodes.end())) return;
    if (present) {
      if (leads_to(later, earlier)) throw UsageError("add a dependency: it would close a cycle");
      check(cu().cuGraphAddDependencies(graph, &earlier, &later, nullptr, 1), operation);
      table.records[from.index].leaf = false;
    } else {
      require_removable(operation);
      check(cu().cuGraphRemoveDependencies(graph, &earlier, &later,
                                           &edges.data[edge - edges.nodes.begin()], 1),
            operation);
      table.scopes[index].stale = true;
    }
    table.note(std::uint64_t{from.index} << 32U | to.index);
  }

  void set_label(NodeId id, std::string_view label) override {
    const Locked locked(table);
    (void)table.at(id, "label a node");
    table.labels[id.index] = label;
  }

  void remove(NodeId id) override {
    const Locked locked(table);
    Record& record = table.at(id, "remove a node");
    require_removable("remove a node");
    table.let_go(record);
    const std::scoped_lock lock(table.copies->mutex);
    check(RelaxedScope(table.gpu.context)->cuGraphDestroyNode(record.node), "remove a node");
    table.forget(record);
  }

  void change(Graph& /*source*/, NodeId id, const backend::Command& command) override {
    Content content = table.bind(command);
    const Locked locked(table);
    Record& record = table.at(id, "change a node");
    record.content.check_change(record.type, command);
    rebind(record, content, [&](CUcontext context) {
      if (const auto* launch = command.as<backend::Launch>()) prepare_for(record, *launch);
      patch_node(nullptr, record.node, content.step(), context);
    });
  }

  void change_argument(Graph& /*source*/, NodeId id, std::size_t which,
                       backend::Argument&& argument) override {
    for_each_owner_of(argument, [&](Owner& owner) { table.admit(owner); });
    const Locked locked(table);
    Record& record = table.at(id, "change an argument");
    detail::Number room;
    record.content.check_change(which, argument, room);
    Content content(record.content, which, argument);
    rebind(record, content,
           [&](CUcontext context) { patch_node(nullptr, record.node, content.step(), context); });
  }

  Ref<Graph> clone() override {
    return make_graph(copy_of(whole_table_of(*this, "clone a graph"), "clone a graph"));
  }

  Ref<backend::Executable> instantiate() override {
    return make_executable(whole_table_of(*this, "instantiate a graph"));
  }

  NodeTable& table;
  const std::uint32_t index;

 private:
  /// Attaches user objects, so that the native graph holds what the nodes use. This can be called
  /// again after a failure.
  void expose() {
    const RelaxedScope api(table.gpu.context);
    table.has_user_objects = true;
    for (Record& record : table.records) {
      if (record.object == nullptr) record.object = table.attach(record.content);
    }
    if (!table.extras.empty()) attach_to_graph(table.scopes[0].graph, table.extras);
    const std::scoped_lock lock(table.copies->mutex);
    ++table.copies->exposed;
    table.exposed = true;
  }

  void require_removable(const char* operation) const {
    if (table.needs_its_order) {
      refuse(operation,
             "the graph was captured with reuse_memory, so its buffers rely on its order; capture "
             "it without that option, or disable the node in the executable");
    }
    if (table.allocations.empty() && !table.has_allocating_call) return;
    refuse(operation,
           "the driver removes nothing from a graph that has memory nodes; build a new graph");
  }

  void prepare_for(const Record& record, const backend::Launch& launch) const {
    if (record.content.kernel() == launch.kernel) return;
    const bool has_clusters = device().properties().has_clusters;
    const Cluster cluster = has_clusters ? cluster_attribute(record.node) : Cluster{};
    if (record.content.kernel() == nullptr) require_options(record.node, cluster, launch);
    // A capture copies a kernel's `__cluster_dims__` to the node, where it would outlast the
    // kernel.
    if (cluster != Cluster{} && !launch.options->cluster) clear_cluster(record.node);
  }

  template <class TellDriver>
  void rebind(Record& record, Content& content, const TellDriver& tell_driver) {
    CUcontext context = table.context_of(record);
    const ContextScope api(context);
    table.let_go(record);
    CUuserObject object = table.exposed ? table.attach(content) : nullptr;
    const Undo release_object([&] { table.detach(object); });
    tell_driver(context);
    std::swap(record.object, object);
    record.has_priority = content.has_priority();
    record.content = std::move(content);
  }

  static Ref<NodeTable> copy_of(NodeTable& source, const char* operation) {
    Ref<NodeTable> copy = make_owner<NodeTable>(source.gpu);
    std::vector<Record> records;
    std::vector<Handle> extras;
    const RelaxedScope api(source.gpu.context);
    {
      const Locked locked(source);
      require_copyable(source.types(), operation);
      copy->copies = source.copies;
      const std::scoped_lock lock(source.copies->mutex);
      check(api->cuGraphClone(&copy->scopes[0].graph, source.scopes[0].graph), operation);
      records = source.records;
      for (Record& record : records) {
        if (record.node == nullptr) continue;
        check(api->cuGraphNodeFindInClone(&record.node, record.node, copy->scopes[0].graph),
              operation);
        copy->detach(std::exchange(record.object, nullptr));  // No raw call can see the copy yet.
      }
      extras = source.extras;
      copy->labels = source.labels;
      copy->scopes[0].leaves = source.scopes[0].leaves;
      copy->history = source.history;
      copy->needs_its_order = source.needs_its_order;
      copy->has_user_objects = source.has_user_objects;
      // The clone's serials start far from the original's, so that a node added to one graph is
      // never mistaken for a copy of a node added to the other.
      copy->last_serial = source.last_serial + (1U << 24U);
    }
    copy->cloned_from = source.identity;
    copy->take_over(std::move(records), std::move(extras));
    return copy;
  }
};

}  // namespace

Ref<backend::Graph> make_graph(const Ref<NodeTable>& table, std::uint32_t scope) {
  return make_owner<Scope>(table, scope);
}

NodeTable& table_of(const backend::Graph& graph) noexcept {
  return static_cast<const Scope&>(graph).table;
}

NodeTable& whole_table_of(const backend::Graph& graph, const char* operation) {
  if (static_cast<const Scope&>(graph).index != 0) {
    throw UsageError(text("{}: this is a conditional's body; use the whole graph", operation));
  }
  return table_of(graph);
}

}  // namespace tenure::cuda
