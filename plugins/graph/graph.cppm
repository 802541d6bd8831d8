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

export namespace tenure::cuda {

using backend::NodeId;

struct GraphKinds {
  Kind graph;
  Kind store;
  Kind binding;
  Kind executable;
  Kind capture;
  Kind memory;
};

/// What every graph object of one device needs. It keeps the device and this plugin.
struct Site {
  GraphKinds kinds;
  Handle origin;
  backend::Device* device;
  CUcontext context;
};

/// A set of node types.
using Types = std::uint32_t;
constexpr Types bit(NodeType type) noexcept { return Types{1} << static_cast<unsigned>(type); }
inline constexpr Types memory_nodes = bit(NodeType::allocate) | bit(NodeType::free);

NodeType type_of(const backend::Command& command) noexcept;
NodeType type_of(CUgraphNode node);
const char* name_of(NodeType type) noexcept;

/// A command, in the driver's terms. It points into the command.
CUgraphNodeParams params_of(const backend::Command& command, CUcontext context);

/// What a node uses and, for a launch, a copy from which one argument can be replaced.
class Content {
 public:
  Content() = default;
  Content(const Content&) = delete;
  Content& operator=(const Content&) = delete;

  /// So that `assign` cannot fail.
  void reserve(const backend::Command& command);
  /// Touches only the handles that differ. The command must not point into this content.
  void assign(const backend::Command& command) noexcept;

  /// Throws unless the command can take this content's place in a node.
  void require_same_attributes(const backend::Command& command) const;
  /// Gives `submit` the launch with one argument replaced, after the checks of any launch.
  void relaunch(std::size_t index, const backend::Argument& argument,
                const std::function<void(const backend::Command&)>& submit) const;

  /// Null unless it is a launch.
  [[nodiscard]] inline backend::Kernel* kernel() const noexcept { return kernel_; }

  std::vector<Handle> owners;

 private:
  struct Use {
    Owner* owner;
    std::optional<Place> place;
  };

  // These point at what `owners` holds.
  backend::Kernel* kernel_ = nullptr;
  Owner* retain_ = nullptr;
  LaunchOptions options_;
  /// Their pointers only say whether there is a value, and their spans how many uses.
  std::vector<backend::Argument> arguments_;
  std::vector<Use> uses_;
  std::vector<std::byte> values_;
};

/// Throws unless `content` is that of a launch.
const Content& require_launch(const Content* content);
void require_same_type(NodeType type, const backend::Command& command);

/// One version of a node. It never changes, so graphs, clones and executables share it.
class Binding final : public Owner {
 public:
  Binding(const Site& site, const backend::Command& command);
  /// For a child graph: the bindings of its nodes, which are of the types `inside`.
  Binding(const Site& site, std::vector<Handle> owners, Types inside);

  [[nodiscard]] inline const Content& content() const noexcept { return content_; }
  const Types types_inside = 0;
  /// The driver heeds priorities only in an executable that was made to.
  bool has_priority = false;

 private:
  void for_each_owner(const Visitor& visit) const override;

  Content content_;
};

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
    /// Of a conditional: its bodies are that many scopes in a row.
    std::uint32_t first_body = 0;
    std::uint32_t bodies = 0;
    Ref<Binding> binding{};
    CUuserObject object = nullptr;
    std::string label{};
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

  /// Checks the command, and takes hold of what it uses. Call it without the mutex.
  Ref<Binding> bind(const backend::Command& command);
  using Owner::refuse_cycle;

  // With the mutex held.

  [[nodiscard]] Record& at(NodeId id, const char* operation);
  [[nodiscard]] Scope& scope(std::uint32_t index, const char* operation);
  [[nodiscard]] inline NodeId id_of(const Record& record) const noexcept {
    return {static_cast<std::uint32_t>(&record - records.data()), record.serial};
  }
  [[nodiscard]] NodeId id_of(CUgraphNode node, std::uint32_t scope);

  /// Adds a node to the native graph, or changes nothing.
  NodeId add(std::uint32_t scope, backend::After after, NodeType type, CUgraphNodeParams& params,
             Ref<Binding> binding, const LaunchOptions* options = nullptr);
  /// Notes a node that the driver already has.
  Record& enter(CUgraphNode node, std::uint32_t scope, NodeType type);
  void forget(Record& record) noexcept;
  /// Catches up with the driver, if the scope is stale.
  void refresh(std::uint32_t scope);
  /// The types of all nodes, in bodies and children too.
  [[nodiscard]] Types types();
  [[nodiscard]] std::vector<Handle> held() const;
  /// Adds to the history from which two graphs are known to have been built alike.
  void note(std::uint64_t event) noexcept;

  /// Lets raw clones and executables hold `handle`, if the graph is exposed.
  [[nodiscard]] CUuserObject attach(const Handle& handle);
  void detach(CUuserObject object) noexcept;

  const Site site;
  const std::uint64_t identity;
  std::uint64_t cloned_from = 0;

  mutable std::mutex mutex;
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
  /// Expires with the latest executable.
  std::weak_ptr<void> instance;

 private:
  void for_each_owner(const Visitor& visit) const override;
  void make_room();
  void list_dependencies(std::uint32_t scope, backend::After after);

  std::vector<std::uint32_t> free_;
  /// Built at first need, since building a graph never looks a native node up.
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

/// Throws if the command uses another graph's node memory than that of `identity`.
void require_own_memory(const Site& site, std::uint64_t identity, const backend::Command& command);

struct Edges {
  std::vector<CUgraphNode> nodes;
  std::vector<CUgraphEdgeData> data;
};
Edges edges_of(CUgraphNode node, bool dependents);
bool is_leaf(CUgraphNode node);
std::vector<CUgraphNode> nodes_of(CUgraph graph);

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
