/// The declarations that the graph plugin's files share: the table of nodes, executables, and the
/// limits on patching them.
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
  /// The kinds that destroy a native object later: `retired` once the device is idle, and `cleanup`
  /// as soon as possible, in the background.
  Kind retired;
  Kind cleanup;
};

/// What every graph object of one device needs. `origin` keeps the device and this plugin alive.
struct GraphDevice {
  GraphKinds kinds;
  Handle origin;
  backend::Gpu* device;
  CUcontext context;
};

class Instance;

/// Serializes the driver calls that make or destroy copies of a graph. A graph shares this guard
/// with its clones.
///
/// The driver keeps an unguarded list of a graph's executables, clones and embedded copies. It
/// crashes if two of these calls overlap: making or destroying such a copy, destroying the graph,
/// and removing a node (H100, driver 580). Tenure destroys executables in the background, so users
/// could not prevent that. Adding or changing a node or an edge, and patching or updating another
/// executable, need no lock: each did no harm in 25,000 tries on an H200.
///
/// A drop only tries the lock, and otherwise leaves the graph to the background. The other calls
/// can wait behind the destruction of a conditional graph's executable.
///
/// One race remains. If the last exposed graph is dropped while another thread holds the lock, its
/// destruction can overlap with a raw call that destroys a raw copy of it.
struct GraphCopies {
  /// Destroys a native object under the mutex, from any thread. Raw calls take no lock, so while a
  /// graph is exposed the object is only added to `put_off`, for the user's next `instantiate` or
  /// `native` to destroy.
  void destroy_when_safe(std::shared_ptr<void> object);

  /// Held during each driver call that uses the list of copies.
  detail::Mutex<detail::Lock::graph_copies> mutex;
  /// How many of the graphs have given out their native handle. It rises only under the mutex.
  std::atomic<int> exposed{0};
  std::vector<std::shared_ptr<void>> put_off;
};

CUDA_KERNEL_NODE_PARAMS kernel_params(CUgraphNode node);
/// Returns a kernel node's cluster attribute, which need not reflect its kernel's
/// `__cluster_dims__`.
Cluster cluster_attribute(CUgraphNode node);
void clear_cluster(CUgraphNode node);

[[noreturn]] void refuse_other_options();
/// Throws unless the node's attributes and edges, which a change keeps, suit `launch`. This is for
/// a kernel node whose launch Tenure did not see. `cluster` is the node's cluster.
void require_options(CUgraphNode node, Cluster cluster, const backend::Launch& launch);

/// Refuses the patches that the driver accepts but does not carry out (H100, driver 580):
///
/// - A patch can give a kernel node a cluster or resize it, but a patch with no cluster leaves the
///   old one in place.
/// - A fill node that was instantiated small writes wrong bytes once it is a large 16-bit fill.
///   `NativeExecutable` prevents that, but needs the fill's context. The driver does not report a
///   fill's context, so the limit remains for other libraries' fills.
class PatchLimits {
 public:
  PatchLimits() = default;
  /// `graphs` are a whole graph and its bodies.
  PatchLimits(const backend::Device& device, std::span<const CUgraph> graphs);
  /// Lifts the limit from fills that were instantiated large.
  void let_grow(std::span<const FillNode> fills);

  // Each `node` below belongs to the graph that was instantiated.

  [[nodiscard]] Cluster cluster_of(CUgraphNode node) const;
  void check_change(CUgraphNode node, const backend::Fill& fill) const;
  /// Returns the launch's cluster. Pass it to `set_cluster` once the driver has accepted the
  /// change.
  [[nodiscard]] Cluster check_change(CUgraphNode node, const backend::Launch& launch) const;
  void set_cluster(CUgraphNode node, Cluster cluster);

  struct Update {
    /// Each node's cluster, for `set_clusters` once the driver has accepted the update.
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
  // These three are indexed by a node's position.
  std::vector<CUgraphNode> nodes_;
  std::vector<Cluster> clusters_;
  std::vector<bool> small_fills_;
};

using backend::NodeId;

/// A set of node types.
using Types = std::uint32_t;
constexpr Types bit(NodeType type) noexcept { return Types{1} << static_cast<unsigned>(type); }
inline constexpr Types memory_nodes = bit(NodeType::allocate) | bit(NodeType::free);

/// A native graph, with its conditionals' bodies, and the owners that its nodes hold.
class NodeTable final : public Owner {
 public:
  struct Record {
    /// Null if the record is free.
    CUgraphNode node = nullptr;
    std::uint32_t serial = 0;
    std::uint32_t scope = 0;
    NodeType type = NodeType::other;
    bool leaf = false;
    /// The driver applies a node's priority only in an executable that was instantiated with the
    /// flag for that.
    bool has_priority = false;
    /// The types of the nodes in a child graph.
    Types inside = 0;
    /// A conditional's bodies are consecutive entries of `scopes`.
    std::uint32_t first_body = 0;
    std::uint32_t bodies = 0;
    Content content{};
    CUuserObject object = nullptr;
    /// The device's context, or the context of the partition that captured the node. Null if
    /// another library added the node. For a child graph, the context of all its fills, or null if
    /// that is not known.
    CUcontext context = nullptr;
  };

  /// The whole graph, which is scope 0, or a conditional's body.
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

  // Call these without holding the mutex.

  /// Throws if the graph must not hold `owner`. If it is exposed, waits until `owner` is ready.
  void admit(Owner& owner);
  /// Calls `admit` for each owner that the command uses, and returns a content that holds them.
  Content bind(const backend::Command& command);

  /// Gives a clone's new table the records and extras that were copied from the original.
  void take_over(std::vector<Record> cloned, std::vector<Handle> cloned_extras);

  // Call these with the mutex held.

  [[nodiscard]] Record& at(NodeId id, const char* operation);
  [[nodiscard]] Scope& scope(std::uint32_t index, const char* operation);
  [[nodiscard]] inline NodeId id_of(const Record& record) const noexcept {
    return {static_cast<std::uint32_t>(&record - records.data()), record.serial};
  }
  [[nodiscard]] NodeId id_of(CUgraphNode node, std::uint32_t scope);

  /// Adds a node to the native graph. If this throws, nothing has changed.
  NodeId add(std::uint32_t scope, backend::After after, NodeType type, CUgraphNodeParams& params,
             Content content = {}, Types inside = 0);
  NodeId add(std::uint32_t scope, backend::After after, Content content);
  NodeId add(std::uint32_t scope, backend::After after, Content content, CapturedCall& call);
  /// Makes a record for a node that the native graph already has.
  Record& enter(CUgraphNode node, std::uint32_t scope, NodeType type);
  /// Passes the graph's stamps to what the node and its bodies hold, since work that names the
  /// graph may still use those owners. Call this before `forget`, and before replacing the record's
  /// content.
  void let_go(const Record& record);
  void forget(Record& record) noexcept;
  /// Rereads the scope's nodes and edges from the driver, if the scope is stale.
  void refresh(std::uint32_t scope);
  /// The types of all nodes, in bodies and children too.
  [[nodiscard]] Types types();
  [[nodiscard]] std::vector<Handle> held() const;
  /// The native graph, and then the bodies.
  [[nodiscard]] std::vector<CUgraph> graphs() const;
  /// The fills whose context is known, in bodies and children too.
  [[nodiscard]] std::vector<FillNode> fills() const;
  /// The context that must be current to change a node. The driver moves a changed node to the
  /// current context, which would take a partition's node out of its partition.
  [[nodiscard]] inline CUcontext context_of(const Record& record) const {
    return record.context != nullptr ? record.context : find_context(record);
  }
  /// Adds an edit to `history`, the hash that tells whether two graphs were built by the same
  /// calls.
  void note(std::uint64_t event) noexcept;

  /// Attaches a user object, through which raw clones and executables hold the content's owners.
  /// Returns null if the content has no owners.
  ///
  /// User objects make every replay slower. So only an exposed graph has them, and Tenure's own
  /// executables and clones hold their owners directly.
  [[nodiscard]] CUuserObject attach(const Content& content);
  void detach(CUuserObject object) noexcept;
  /// Calls `copy`, which makes or updates an executable, in the device's context and with the
  /// nodes' user objects taken off the graph. Otherwise the executable would keep those objects,
  /// and their owners, through every change. This costs about 200 ns for each node.
  void without_user_objects(const std::function<void()>& copy);

  const GraphDevice gpu;
  const std::uint64_t identity;
  std::uint64_t cloned_from = 0;
  std::shared_ptr<GraphCopies> copies = std::make_shared<GraphCopies>();

  mutable detail::Mutex<detail::Lock::graph> mutex;
  /// The nodes' labels, by node index.
  std::unordered_map<std::uint32_t, std::string> labels;
  std::vector<Record> records;
  std::vector<Scope> scopes{1};
  /// Owners that belong to no single node, such as those of another library's captured work.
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
  /// True if the graph's buffers share memory, which is safe only while its edges stay.
  bool needs_its_order = false;
  /// The instance of the latest executable.
  std::weak_ptr<Instance> instance;

 private:
  void for_each_owner(const Visitor& visit) const override;
  [[nodiscard]] CUcontext find_context(const Record& record) const;
  void make_room();
  void list_dependencies(std::uint32_t scope, backend::After after);
  /// `create(graph)` must add the native node, with `dependencies_` as its dependencies.
  template <class Create>
  NodeId add_with(std::uint32_t scope, backend::After after, NodeType type, Types inside,
                  Content&& content, const Create& create);

  std::vector<std::uint32_t> free_;
  /// Maps a native node to its record's index. Most graphs never need that, so the map is built at
  /// first use, and kept current from then on.
  std::unordered_map<CUgraphNode, std::uint32_t> by_node_;
  bool indexed_ = false;
  std::vector<Record*> earlier_;
  std::vector<CUgraphNode> dependencies_;
  std::vector<backend::Start> dependency_starts_;
};

/// The owner of an allocation node's buffer. It records the graph's identity, but does not keep the
/// graph alive.
class NodeMemory final : public Owner {
 public:
  inline explicit NodeMemory(const NodeTable& table)
      : Owner(table.gpu.kinds.memory, Handle(table.gpu.origin)), graph(table.identity) {}
  const std::uint64_t graph;
};

[[noreturn]] void refuse(const char* operation, const char* cause);

void check_node_memory(const GraphDevice& gpu, std::uint64_t identity, Owner& owner);

/// Throws if `owner` is the memory of an allocation node in a graph other than `identity`.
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
/// Destroys the dropped executables that `GraphCopies` has put off. If the graph can have only one
/// executable, also destroys its dropped one. This can wait for the device.
void destroy_dropped_executables(NodeTable& table);

/// The memory of a capture that reuses what it drops. See temporaries.cpp.
class CaptureMemory : public Owner {
 public:
  /// The nodes that a stream's next node would follow.
  using Tail = std::vector<CUgraphNode>;

  virtual Buffer allocate(backend::Stream& stream, Allocator& pool, std::size_t bytes) = 0;
  /// Calls `issue`, which gives `stream` the command, and tracks the memory that the command uses.
  /// `tail` asks the driver for the stream's current tail.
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
/// Grows the driver's table of executables now, so that later instantiations need not. This is
/// called when a device is opened, before Tenure has any work there to wait for.
///
/// The table starts with room for 33 executables and grows by 43. The table of kernel nodes grows
/// by about 4,000. Growing either waits for the whole device, and neither shrinks (H100, driver
/// 580).
void reserve_executables(backend::Gpu& gpu);

}  // namespace tenure::cuda
