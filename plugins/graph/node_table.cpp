/// The table of a graph's nodes.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/support/room.hpp"
#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

std::atomic<std::uint64_t> last_identity{0};

void list_fills(CUgraphNode node, NodeType type, CUcontext context, std::vector<FillNode>& fills) {
  if (type == NodeType::fill) fills.push_back({node, context});
  if (type != NodeType::child) return;
  for (CUgraphNode inner : nodes_of(child_of(node)))
    list_fills(inner, type_of(inner), context, fills);
}

}  // namespace

void refuse(const char* operation, const char* cause) {
  throw UsageError(text("{}: {}", operation, cause));
}

void check_node_memory(const GraphDevice& gpu, std::uint64_t identity, Owner& owner) {
  if (owner.kind() != gpu.kinds.memory || static_cast<NodeMemory&>(owner).graph != identity) {
    throw UsageError(
        "add to a graph: the memory belongs to another graph's allocation node; use it only in "
        "that graph");
  }
}

Edges edges_of(CUgraphNode node, bool dependents) {
  const auto query =
      dependents ? cu().cuGraphNodeGetDependentNodes : cu().cuGraphNodeGetDependencies;
  std::size_t count = 0;
  check(query(node, nullptr, nullptr, &count), "list a node's edges");
  Edges edges{std::vector<CUgraphNode>(count), std::vector<CUgraphEdgeData>(count)};
  if (count != 0) {
    check(query(node, edges.nodes.data(), edges.data.data(), &count), "list a node's edges");
  }
  return edges;
}

bool is_leaf(CUgraphNode node) {
  std::size_t count = 0;
  check(cu().cuGraphNodeGetDependentNodes(node, nullptr, nullptr, &count), "list a node's edges");
  return count == 0;
}

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  check(cu().cuGraphGetNodes(graph, nullptr, &count), "list a graph's nodes");
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) check(cu().cuGraphGetNodes(graph, nodes.data(), &count), "list a graph's nodes");
  return nodes;
}

CUgraph child_of(CUgraphNode node) {
  CUgraph child = nullptr;
  check(cu().cuGraphChildGraphNodeGetGraph(node, &child), "get an embedded graph");
  return child;
}

void GraphCopies::destroy_when_safe(std::shared_ptr<void> object) {
  const std::scoped_lock lock(mutex);
  put_off.push_back(std::move(object));
  if (exposed == 0) put_off.clear();
}

NodeTable::NodeTable(GraphDevice where)
    : Owner(where.kinds.table, Handle(where.origin)),
      gpu(std::move(where)),
      identity(++last_identity) {
  allow_edge_changes();
}

NodeTable::~NodeTable() {
  if (scopes[0].graph == nullptr) return;
  {
    // A drop waits neither for the lock nor for the destruction of an executable.
    const std::unique_lock lock(copies->mutex, std::try_to_lock);
    if (lock) destroy_graph(std::exchange(scopes[0].graph, nullptr), gpu.context);
    if (exposed) --copies->exposed;
    if (lock && copies->put_off.empty()) return;
  }
  release_quietly([this] {
    const auto finish = [guard = copies, graph = scopes[0].graph, context = gpu.context] {
      guard->destroy_when_safe({graph, [context](CUgraph late) { destroy_graph(late, context); }});
    };
    (void)run_at_release(gpu.kinds.cleanup, gpu.origin, finish, gpu.device);
  });
}

void NodeTable::for_each_owner(const Visitor& visit) const {
  visit(*gpu.origin.owner());
  const std::scoped_lock lock(mutex);
  for (const Record& record : records) {
    for (const Handle& owner : record.content.owners()) visit(*owner.owner());
  }
  for (const Handle& extra : extras) visit(*extra.owner());
}

void NodeTable::admit(Owner& owner) {
  require_own_memory(gpu, identity, owner);
  refuse_cycle(owner);
  if (exposed) wait_until_ready(Handle::share(owner));  // Raw launches will wait for nothing.
}

Content NodeTable::bind(const backend::Command& command) {
  require_outside_callback("add to a graph");
  for (const backend::Access& access : command.accesses) admit(*access.owner);
  return Content(command);
}

void NodeTable::take_over(std::vector<Record> cloned, std::vector<Handle> cloned_extras) {
  // No cycle is possible in a new table, but `refuse_cycle` also registers each edge with the core.
  for (const Record& record : cloned) {
    for (const Handle& owner : record.content.owners()) refuse_cycle(*owner.owner());
  }
  for (const Handle& extra : cloned_extras) refuse_cycle(*extra.owner());
  const std::scoped_lock lock(mutex);
  records = std::move(cloned);
  extras = std::move(cloned_extras);
}

NodeTable::Record& NodeTable::at(NodeId id, const char* operation) {
  if (id.index >= records.size() || records[id.index].node == nullptr ||
      records[id.index].serial != id.serial) {
    refuse(operation, "the node has been removed from its graph");
  }
  return records[id.index];
}

NodeTable::Scope& NodeTable::scope(std::uint32_t index, const char* operation) {
  if (scopes[index].graph == nullptr) {
    refuse(operation, "the body's conditional node has been removed");
  }
  return scopes[index];
}

NodeId NodeTable::id_of(CUgraphNode node, std::uint32_t scope) {
  if (!indexed_) {
    by_node_.clear();
    for (const Record& record : records) {
      if (record.node != nullptr) by_node_[record.node] = id_of(record).index;
    }
    indexed_ = true;
  }
  if (const auto known = by_node_.find(node); known != by_node_.end()) {
    return id_of(records[known->second]);
  }
  note(identity);  // The node's origin is unknown, so no other graph's history may match.
  return id_of(enter(node, scope, type_of(node)));
}

void NodeTable::make_room() {
  if (!free_.empty() || records.size() < records.capacity()) return;
  support::make_room(records);
  free_.reserve(records.capacity());
}

NodeTable::Record& NodeTable::enter(CUgraphNode node, std::uint32_t scope, NodeType type) {
  make_room();
  Record& record = free_.empty() ? records.emplace_back() : records[free_.back()];
  if (!free_.empty()) free_.pop_back();
  record.node = node;
  record.serial = ++last_serial;
  record.scope = scope;
  record.type = type;
  if (indexed_) {
    try {
      by_node_[node] = id_of(record).index;
    } catch (const std::bad_alloc&) {
      indexed_ = false;  // The driver has the node already, so this must not fail.
    }
  }
  note(std::uint64_t{scope} << 8U | static_cast<unsigned>(type));
  return record;
}

void NodeTable::let_go(const Record& record) {
  for (const Handle& owner : record.content.owners()) pass_stamps_to(*owner.owner());
  if (record.bodies == 0) return;
  for (const Record& inner : records) {
    if (inner.node != nullptr && inner.scope - record.first_body < record.bodies) let_go(inner);
  }
}

void NodeTable::forget(Record& record) noexcept {
  for (std::uint32_t body = record.first_body; body < record.first_body + record.bodies; ++body) {
    scopes[body].graph = nullptr;
    for (Record& inner : records) {
      if (inner.node != nullptr && inner.scope == body) forget(inner);
    }
  }
  detach(record.object);
  by_node_.erase(record.node);
  labels.erase(id_of(record).index);
  scopes[record.scope].stale = true;
  note(~std::uint64_t{id_of(record).index});
  record = {};
  // A clone's records are copied without reserving `free_`, which may then be full. The record is
  // not reused in that case.
  if (free_.size() < free_.capacity()) free_.push_back(id_of(record).index);
}

void NodeTable::refresh(std::uint32_t index) {
  if (!scopes[index].stale) return;
  const std::vector<CUgraphNode> nodes = nodes_of(scopes[index].graph);
  const std::unordered_set<CUgraphNode> present(nodes.begin(), nodes.end());
  for (Record& record : records) {
    if (record.node != nullptr && record.scope == index && !present.contains(record.node)) {
      let_go(record);
      forget(record);
    }
  }
  std::vector<NodeId> leaves;
  for (CUgraphNode node : nodes) {
    const NodeId id = id_of(node, index);
    records[id.index].leaf = is_leaf(node);
    if (records[id.index].leaf) leaves.push_back(id);
  }
  scopes[index].leaves = std::move(leaves);
  scopes[index].stale = false;
}

void NodeTable::list_dependencies(std::uint32_t index, backend::After after) {
  if (!after && scopes[index].stale) refresh(index);
  make_room();  // Before pointers to records are taken.
  earlier_.clear();
  if (after) {
    for (const NodeId id : *after) earlier_.push_back(&at(id, "add a node"));
  } else {
    for (const NodeId id : scopes[index].leaves) {
      if (records[id.index].leaf) earlier_.push_back(&records[id.index]);
    }
  }
  if (earlier_.size() > 1) {
    std::ranges::sort(earlier_);
    earlier_.erase(std::ranges::unique(earlier_).begin(), earlier_.end());
  }
  dependencies_.clear();
  dependency_starts_.clear();
  for (const Record* record : earlier_) {
    dependencies_.push_back(record->node);
    // A kernel node that another library has added may be a programmatic one.
    dependency_starts_.push_back(record->content.kernel() != nullptr
                                     ? record->content.step().form.attributes.start
                                 : record->type == NodeType::kernel ? backend::Start::programmatic
                                                                    : backend::Start::no_kernel);
  }
}

template <class Create>
NodeId NodeTable::add_with(std::uint32_t index, backend::After after, NodeType type, Types inside,
                           Content&& content, const Create& create) {
  constexpr Types not_in_a_body =
      bit(NodeType::call) | bit(NodeType::record) | bit(NodeType::wait) | memory_nodes;
  if (index != 0 && ((bit(type) | inside) & not_in_a_body) != 0) {
    throw UsageError(text(
        "add a node ({}): a conditional's body cannot have host calls, events or memory nodes; put "
        "them before or after the conditional",
        to_string(type)));
  }
  CUgraph graph = scope(index, "add a node").graph;
  list_dependencies(index, after);
  std::vector<NodeId>& leaves = scopes[index].leaves;
  support::make_room(leaves);

  const ContextScope current(gpu.context);
  CUuserObject object = exposed ? attach(content) : nullptr;
  Undo release_object([&] { detach(object); });
  CUgraphNode node = create(graph);
  release_object.dismiss();

  for (Record* record : earlier_) {
    record->leaf = false;
    note(std::uint64_t{id_of(*record).index} << 32U);
  }
  Record& record = enter(node, index, type);
  record.has_priority = content.has_priority();
  record.content = std::move(content);
  record.object = object;
  record.context = gpu.context;
  record.inside = inside;
  record.leaf = true;
  if (!after) leaves.clear();
  return leaves.emplace_back(id_of(record));
}

NodeId NodeTable::add(std::uint32_t index, backend::After after, Content content,
                      CapturedCall& call) {
  const NodeId id = add_with(index, after, NodeType::child, call.allocates() ? memory_nodes : 0,
                             std::move(content),
                             [&](CUgraph graph) { return call.add_to(graph, dependencies_); });
  has_allocating_call |= call.allocates();
  // A fill may write the call's own allocation. Without a context, instantiation does not resize
  // the fill.
  if (call.allocates()) records[id.index].context = nullptr;
  return id;
}

NodeId NodeTable::add(std::uint32_t index, backend::After after, NodeType type,
                      CUgraphNodeParams& params, Content content, Types inside) {
  return add_with(index, after, type, inside, std::move(content), [&](CUgraph graph) {
    const CUgraphNode* earlier = dependencies_.empty() ? nullptr : dependencies_.data();
    CUgraphNode node = nullptr;
    check(cu().cuGraphAddNode(&node, graph, earlier, nullptr, dependencies_.size(), &params),
          "add a node");
    return node;
  });
}

NodeId NodeTable::add(std::uint32_t index, backend::After after, Content content) {
  Step& step = content.step();
  const NodeId id = add_with(index, after, step.type(), 0, std::move(content), [&](CUgraph graph) {
    return add_node(graph, step, dependencies_, dependency_starts_, gpu.context);
  });
  const Step::Attributes& attributes = step.form.attributes;
  if (attributes.cluster[0] == 0 && !attributes.cooperative && !attributes.has_priority) return id;
  Record& record = records[id.index];
  const ContextScope api(gpu.context);
  Undo remove_node([&] {
    const std::scoped_lock lock(copies->mutex);
    // In a graph with memory nodes the node cannot be removed, so its record goes on holding what
    // it uses.
    if (api->cuGraphDestroyNode(record.node) == CUDA_SUCCESS) forget(record);
  });
  set_attributes(record.node, step);
  remove_node.dismiss();
  return id;
}

Types NodeTable::types() {
  scopes[0].stale |= exposed;
  refresh(0);
  Types all = 0;
  for (const Record& record : records) {
    if (record.node != nullptr) all |= bit(record.type);
    all |= record.inside;
  }
  return all;
}

std::vector<Handle> NodeTable::held() const {
  std::vector<Handle> all = extras;
  for (const Record& record : records) {
    all.insert(all.end(), record.content.owners().begin(), record.content.owners().end());
  }
  return all;
}

std::vector<CUgraph> NodeTable::graphs() const {
  std::vector<CUgraph> all;
  for (const Scope& each : scopes) {
    if (each.graph != nullptr) all.push_back(each.graph);
  }
  return all;
}

std::vector<FillNode> NodeTable::fills() const {
  std::vector<FillNode> all;
  for (const Record& record : records) {
    if (record.context != nullptr) list_fills(record.node, record.type, record.context, all);
  }
  return all;
}

CUcontext NodeTable::find_context(const Record& record) const {
  CUcontext own = record.type == NodeType::kernel ? kernel_params(record.node).ctx : nullptr;
  return own != nullptr ? own : gpu.context;
}

void NodeTable::note(std::uint64_t event) noexcept {
  // Multiplying by an odd constant and folding are both one-to-one, so no event is ever lost.
  history = (history + event + 1) * 0x9e3779b97f4a7c15;
  history ^= history >> 29U;
}

CUuserObject NodeTable::attach(const Content& content) {
  const std::span<const Handle> owners = content.owners();
  if (owners.empty()) return nullptr;
  return attach_to_graph(scopes[0].graph, {owners.begin(), owners.end()});
}

void NodeTable::detach(CUuserObject object) noexcept {
  if (object == nullptr) return;
  release_quietly([&] {
    check(cu().cuGraphReleaseUserObject(scopes[0].graph, object, 1), "release a user object");
  });
}

void NodeTable::without_user_objects(const std::function<void()>& copy) {
  const RelaxedScope api(gpu.context);
  std::vector<CUuserObject> taken;
  const auto put_back = [&, graph = scopes[0].graph] {
    for (; !taken.empty(); taken.pop_back()) {
      check(api->cuGraphRetainUserObject(graph, taken.back(), 1, CU_GRAPH_USER_OBJECT_MOVE),
            "attach a user object to a graph");
    }
  };
  const Undo after_failure(put_back);  // An object that cannot be put back is safely leaked.
  for (const Record& record : records) {
    if (record.object == nullptr) continue;
    support::make_room(taken);
    check(api->cuUserObjectRetain(record.object, 1), "retain a user object");
    detach(taken.emplace_back(record.object));
  }
  copy();
  release_quietly(put_back);
}

}  // namespace tenure::cuda
