/// What the parts of the graph plugin share.
///
/// Snapshots take the mutexes here, so no owner is created or released under one. The order is a
/// stream's lock, then a store's, then an executable's.
module;
#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

export module tenure_cuda.graphs;

export import tenure.graph;
export import tenure_cuda.driver;
export import :content;
export import :instance;
export import :patch_limits;

export namespace tenure::cuda {

using backend::NodeId;

/// A set of node types.
using Types = std::uint32_t;
constexpr Types bit(NodeType type) noexcept { return Types{1} << static_cast<unsigned>(type); }
inline constexpr Types memory_nodes = bit(NodeType::allocate) | bit(NodeType::free);

/// A native graph, with its conditionals' bodies, and what its nodes hold.
class Store final : public Owner {
 public:
  struct Record {
    /// Null if the record is free.
    CUgraphNode node = nullptr;
    std::uint32_t serial = 0;
    std::uint32_t scope = 0;
    NodeType type = NodeType::other;
    bool leaf = false;
    /// The driver heeds priorities only in an executable that was made to.
    bool has_priority = false;
    /// Of a child graph.
    Types inside = 0;
    /// Of a conditional: its bodies are that many scopes in a row.
    std::uint32_t first_body = 0;
    std::uint32_t bodies = 0;
    Content content{};
    CUuserObject object = nullptr;
    /// The device's, or that of the partition that captured the node. Null if others added the
    /// node. Of a child graph: the context of all its fills, or null if that is not known.
    CUcontext context = nullptr;
  };

  /// The graph itself, which is the first, or a body.
  struct Scope {
    /// Null once its conditional node is removed.
    CUgraph graph = nullptr;
    /// May also list nodes that are no longer leaves.
    std::vector<NodeId> leaves{};
    /// Nodes or edges have changed in ways that only the driver knows.
    bool stale = false;
  };

  explicit Store(Site where);
  ~Store() override;

  // Without the mutex.

  /// Throws if the graph must not hold `owner`. If it is exposed, waits until `owner` is ready.
  void admit(Owner& owner);
  /// Admits what the command uses, and takes hold of it.
  Content bind(const backend::Command& command);

  /// Makes a new store hold what a clone's original does.
  void take_over(std::vector<Record> cloned, std::vector<Handle> cloned_extras);

  // With the mutex held.

  [[nodiscard]] Record& at(NodeId id, const char* operation);
  [[nodiscard]] Scope& scope(std::uint32_t index, const char* operation);
  [[nodiscard]] inline NodeId id_of(const Record& record) const noexcept {
    return {static_cast<std::uint32_t>(&record - records.data()), record.serial};
  }
  [[nodiscard]] NodeId id_of(CUgraphNode node, std::uint32_t scope);

  /// Adds a node to the native graph, or changes nothing.
  NodeId add(std::uint32_t scope, backend::After after, NodeType type, CUgraphNodeParams& params,
             Content content = {}, Types inside = 0);
  NodeId add(std::uint32_t scope, backend::After after, const backend::Command& command,
             Content content);
  /// Notes a node that the driver already has.
  Record& enter(CUgraphNode node, std::uint32_t scope, NodeType type);
  /// Call it before `forget`, and before replacing the record's content: work that names the graph
  /// may still use what the node holds, and what its bodies do.
  void let_go(const Record& record);
  void forget(Record& record) noexcept;
  /// Catches up with the driver, if the scope is stale.
  void refresh(std::uint32_t scope);
  /// The types of all nodes, in bodies and children too.
  [[nodiscard]] Types types();
  [[nodiscard]] std::vector<Handle> held() const;
  /// The native graph, and then the bodies.
  [[nodiscard]] std::vector<CUgraph> graphs() const;
  /// The fills whose context is known, in bodies and children too.
  [[nodiscard]] std::vector<FillNode> fills() const;
  /// The context that must be current to change a node. Any other would take the node over.
  [[nodiscard]] inline CUcontext context_of(const Record& record) const {
    return record.context != nullptr ? record.context : find_context(record);
  }
  /// Adds to the history from which two graphs are known to have been built alike.
  void note(std::uint64_t event) noexcept;

  /// Lets raw clones and executables hold the content's owners. Null if it has none.
  [[nodiscard]] CUuserObject attach(const Content& content);
  void detach(CUuserObject object) noexcept;

  const Site site;
  const std::uint64_t identity;
  std::uint64_t cloned_from = 0;

  mutable detail::Mutex<detail::Lock::graph> mutex;
  /// By a node's index.
  std::unordered_map<std::uint32_t, std::string> labels;
  std::vector<Record> records;
  std::vector<Scope> scopes{1};
  /// What belongs to no one node: another library's captured work uses it.
  std::vector<Handle> extras;
  std::uint64_t history = 0;
  std::uint32_t last_serial = 0;
  std::atomic<bool> exposed{false};
  /// Whether each condition has its node yet.
  std::unordered_map<std::uint64_t, bool> conditions;
  /// Whether each memory node's allocation has its free yet.
  std::unordered_map<const void*, bool> allocations;
  /// The native graph may have user objects, which each executable made from it holds too.
  bool has_user_objects = false;
  /// Its buffers share memory, which only its edges make safe.
  bool needs_its_order = false;
  /// That of the latest executable.
  std::weak_ptr<Instance> instance;

 private:
  void for_each_owner(const Visitor& visit) const override;
  [[nodiscard]] CUcontext find_context(const Record& record) const;
  void make_room();
  void list_dependencies(std::uint32_t scope, backend::After after);
  /// `create(graph)` makes the native node, after `dependencies_`.
  template <class Create>
  NodeId add_with(std::uint32_t scope, backend::After after, NodeType type, Content&& content,
                  const Create& create);
  [[nodiscard]] const CUgraphNode* dependencies() const noexcept;
  CUgraphNode add_native(CUgraph graph, CUgraphNodeParams& params, const CUgraphEdgeData* edges);
  CUgraphNode add_programmatic(CUgraph graph, const backend::Command& command);

  std::vector<std::uint32_t> free_;
  /// Built at first need, since most graphs never look a native node up, and kept up from then on.
  std::unordered_map<CUgraphNode, std::uint32_t> by_node_;
  bool indexed_ = false;
  std::vector<Record*> earlier_;
  std::vector<CUgraphNode> dependencies_;
};

/// The owner of a memory node's buffer, which names its graph but holds nothing.
class NodeMemory final : public Owner {
 public:
  inline explicit NodeMemory(const Store& store)
      : Owner(store.site.kinds.memory, Handle(store.site.origin)), graph(store.identity) {}
  const std::uint64_t graph;
};

[[noreturn]] void refuse(const char* operation, const char* cause);

void check_node_memory(const Site& site, std::uint64_t identity, Owner& owner);

/// Throws if `owner` is the node memory of another graph than `identity`.
inline void require_own_memory(const Site& site, std::uint64_t identity, Owner& owner) {
  if (owner.kind().options().recorded_only) check_node_memory(site, identity, owner);
}

struct Edges {
  std::vector<CUgraphNode> nodes;
  std::vector<CUgraphEdgeData> data;
};
Edges edges_of(CUgraphNode node, bool dependents);
bool is_leaf(CUgraphNode node);
std::vector<CUgraphNode> nodes_of(CUgraph graph);
CUgraph child_of(CUgraphNode node);

// scope.cpp
Ref<backend::Graph> make_graph(const Ref<Store>& store, std::uint32_t scope = 0);
Store& store_of(const backend::Graph& graph) noexcept;
/// Throws if `graph` is a body.
Store& whole_store_of(const backend::Graph& graph, const char* operation);

// executable.cpp
Ref<backend::Executable> make_executable(Store& store);

// capture.cpp
Ref<backend::Capture> begin_capture(const Site& site, backend::Stream& stream);

}  // namespace tenure::cuda
