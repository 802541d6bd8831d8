/// What the parts of the graph plugin share: executables, their limits, and the table of nodes.
module;
#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>
export module tenure_cuda.graphs;

export import tenure.graph;
export import tenure_cuda.driver;
export import :calls;
export import :run;
export import :step;

export namespace tenure::cuda {

struct GraphKinds {
  Kind graph;
  Kind table;
  Kind executable;
  Kind capture;
  Kind memory;
  Kind batch;
  /// For destroying a native executable: once the device is idle, and as soon as may be.
  Kind retired;
  Kind cleanup;
};

/// What every graph object of one device needs. `origin` keeps the device and this plugin.
struct GraphDevice {
  GraphKinds kinds;
  Handle origin;
  backend::Gpu* device;
  CUcontext context;
};

class Instance;

/// The driver lists a graph's executables, clones and embedded copies, and does not guard the list.
/// It crashes if two of these calls overlap: making or destroying such a copy, destroying the
/// graph, and removing a node. A graph shares this guard with its clones.
struct GraphCopies {
  /// For a caller that may be in the background. Destroys a native object under the mutex. But
  /// while raw calls, which take no lock, are possible, the object only joins `put_off`.
  void destroy_when_safe(std::shared_ptr<void> object);

  /// Held for each of those calls.
  detail::Mutex<detail::Lock::graph_copies> mutex;
  /// How many of the graphs are exposed. It rises only under the mutex.
  std::atomic<int> exposed{0};
  std::vector<std::shared_ptr<void>> put_off;
};

CUDA_KERNEL_NODE_PARAMS kernel_params(CUgraphNode node);
/// The cluster that is set on a kernel node, which need not include its kernel's own.
Cluster cluster_attribute(CUgraphNode node);
void clear_cluster(CUgraphNode node);

[[noreturn]] void refuse_other_options();
/// For a kernel node whose launch Tenure did not see, and which has `cluster`. A change keeps the
/// node's attributes and edges, so this throws unless they suit `launch`.
void require_options(CUgraphNode node, Cluster cluster, const backend::Launch& launch);

/// Patches that the driver accepts but does not carry out, and that are refused here instead:
/// - A kernel node that has a cluster keeps it when it is patched to have none.
/// - A fill node that was instantiated small goes wrong as a large 16-bit fill. `NativeExecutable`
///   prevents that, except for fills whose context is unknown.
class PatchLimits {
 public:
  PatchLimits() = default;
  /// `graphs` are a whole graph and its bodies.
  PatchLimits(const backend::Device& device, std::span<const CUgraph> graphs);
  /// Lifts the limit from fills that were instantiated large.
  void let_grow(std::span<const FillNode> fills);

  // Each `node` is one of the graph that was instantiated.

  [[nodiscard]] Cluster cluster_of(CUgraphNode node) const;
  void check_change(CUgraphNode node, const backend::Fill& fill) const;
  /// Gives the launch's cluster, for `set_cluster` once the driver has taken the change.
  [[nodiscard]] Cluster check_change(CUgraphNode node, const backend::Launch& launch) const;
  void set_cluster(CUgraphNode node, Cluster cluster);

  struct Update {
    /// Each node's cluster, for `set_clusters` once the driver has taken the update.
    std::vector<Cluster> clusters;
    /// Whether the driver will pair each node with itself. Raw calls may have changed the edges.
    bool pairs_same_nodes = false;
  };
  [[nodiscard]] Update check_update(std::span<const CUgraph> graphs) const;
  inline void set_clusters(Update&& update) noexcept { clusters_ = std::move(update.clusters); }

 private:
  [[nodiscard]] std::vector<Cluster> clusters_of(std::span<const CUgraphNode> nodes) const;

  bool device_has_clusters_ = false;
  /// Each node's position in the order by which an update pairs nodes.
  std::unordered_map<CUgraphNode, std::size_t> positions_;
  // By position.
  std::vector<CUgraphNode> nodes_;
  std::vector<Cluster> clusters_;
  std::vector<bool> small_fills_;
};

using backend::NodeId;

/// A set of node types.
using Types = std::uint32_t;
constexpr Types bit(NodeType type) noexcept { return Types{1} << static_cast<unsigned>(type); }
inline constexpr Types memory_nodes = bit(NodeType::allocate) | bit(NodeType::free);

/// A native graph, with its conditionals' bodies, and what its nodes hold.
class NodeTable final : public Owner {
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
    /// The types of the nodes in a child graph.
    Types inside = 0;
    /// A conditional's bodies, which are scopes in a row.
    std::uint32_t first_body = 0;
    std::uint32_t bodies = 0;
    Content content{};
    CUuserObject object = nullptr;
    /// The device's context, or that of the partition that captured the node. Null if others added
    /// the node. For a child graph: the context of all its fills, or null if that is not known.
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

  explicit NodeTable(GraphDevice where);
  ~NodeTable() override;

  // Without the mutex.

  /// Throws if the graph must not hold `owner`. If it is exposed, waits until `owner` is ready.
  void admit(Owner& owner);
  /// Admits what the command uses, and takes hold of it.
  Content bind(const backend::Command& command);

  /// Makes a new table hold what a clone's original does.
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
  NodeId add(std::uint32_t scope, backend::After after, Content content);
  NodeId add(std::uint32_t scope, backend::After after, Content content, CapturedCall& call);
  /// Notes a node that the driver already has.
  Record& enter(CUgraphNode node, std::uint32_t scope, NodeType type);
  /// Call this before `forget`, and before replacing the record's content: work that names the
  /// graph may still use what the node holds, and what its bodies do.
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
  /// Runs `copy`, which makes or updates an executable, in the device's context and while the graph
  /// lacks its nodes' user objects. The executable would keep those objects, and their owners,
  /// through every change.
  void without_user_objects(const std::function<void()>& copy);

  const GraphDevice gpu;
  const std::uint64_t identity;
  std::uint64_t cloned_from = 0;
  std::shared_ptr<GraphCopies> copies = std::make_shared<GraphCopies>();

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
  /// A child graph from `invoke` has memory nodes.
  bool has_allocating_call = false;
  /// The native graph may have user objects, which each executable made from it holds too.
  bool has_user_objects = false;
  /// The graph's buffers share memory, which only its edges make safe.
  bool needs_its_order = false;
  /// The instance of the latest executable.
  std::weak_ptr<Instance> instance;

 private:
  void for_each_owner(const Visitor& visit) const override;
  [[nodiscard]] CUcontext find_context(const Record& record) const;
  void make_room();
  void list_dependencies(std::uint32_t scope, backend::After after);
  /// `create(graph)` makes the native node, after `dependencies_`.
  template <class Create>
  NodeId add_with(std::uint32_t scope, backend::After after, NodeType type, Types inside,
                  Content&& content, const Create& create);

  std::vector<std::uint32_t> free_;
  /// Built at first need, since most graphs never look a native node up, and kept up from then on.
  std::unordered_map<CUgraphNode, std::uint32_t> by_node_;
  bool indexed_ = false;
  std::vector<Record*> earlier_;
  std::vector<CUgraphNode> dependencies_;
  std::vector<backend::Start> dependency_starts_;
};

/// The owner of a memory node's buffer, which names its graph but holds nothing.
class NodeMemory final : public Owner {
 public:
  inline explicit NodeMemory(const NodeTable& table)
      : Owner(table.gpu.kinds.memory, Handle(table.gpu.origin)), graph(table.identity) {}
  const std::uint64_t graph;
};

[[noreturn]] void refuse(const char* operation, const char* cause);

void check_node_memory(const GraphDevice& gpu, std::uint64_t identity, Owner& owner);

/// Throws if `owner` is the node memory of another graph than `identity`.
inline void require_own_memory(const GraphDevice& gpu, std::uint64_t identity, Owner& owner) {
  if (owner.kind().options().recorded_only) check_node_memory(gpu, identity, owner);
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
Ref<backend::Graph> make_graph(const Ref<NodeTable>& table, std::uint32_t scope = 0);
NodeTable& table_of(const backend::Graph& graph) noexcept;
/// Throws if `graph` is a body.
NodeTable& whole_table_of(const backend::Graph& graph, const char* operation);

// executable.cpp
Ref<backend::Executable> make_executable(NodeTable& table);
/// Destroys the dropped executables that `GraphCopies` has put off, and one that would be in the
/// way of the graph's next. This can wait for the device.
void destroy_dropped_executables(NodeTable& table);

/// The memory of a capture that reuses what it drops. See temporaries.cpp.
class CaptureMemory : public Owner {
 public:
  /// The nodes that a stream's next node would follow.
  using Tail = std::vector<CUgraphNode>;

  virtual Buffer allocate(backend::Stream& stream, Allocator& pool, std::size_t bytes) = 0;
  /// Calls `issue`, which gives `stream` the command. `tail` asks the driver.
  virtual void capture(backend::Stream& stream, const backend::Command& command,
                       const std::function<Tail()>& tail, const std::function<void()>& issue) = 0;

 protected:
  using Owner::Owner;
};

Ref<CaptureMemory> make_temporaries(const GraphDevice& gpu);

// capture.cpp
Ref<backend::GraphCapture> make_capture(const GraphDevice& gpu, backend::Stream& stream,
                                        bool reuse_memory);

// batch.cpp
Ref<backend::BatchRecorder> make_batch_recorder(const GraphDevice& gpu);
/// Grows the driver's table of executables now, so that later instantiations need not. Growing the
/// table waits for the whole device, and the table never shrinks.
void reserve_executables(backend::Gpu& gpu);

}  // namespace tenure::cuda
