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

/// A lock that costs one atomic operation, since a node update takes two of them.
class Mutex {
 public:
  inline void lock() noexcept {
    if (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      wait();
  }
  inline void unlock() noexcept { taken_.store(false, std::memory_order_release); }

 private:
  void wait() noexcept;
  std::atomic<bool> taken_{false};
};

/// An array that needs no allocation at the sizes of most nodes.
template <class T>
class SmallArray {
 public:
  /// Keeps the values, and is the only call that can fail.
  void reserve(std::size_t size) {
    if (size <= capacity_) return;
    auto larger = std::make_unique<T[]>(size);
    for (std::size_t i = 0; i < size_; ++i) larger[i] = std::move((*this)[i]);
    heap_ = std::move(larger);
    capacity_ = static_cast<std::uint32_t>(size);
  }
  void resize(std::size_t size) noexcept {
    while (size_ > size) (*this)[--size_] = T{};
    size_ = static_cast<std::uint32_t>(size);
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] const T* begin() const noexcept { return heap_ ? heap_.get() : local_; }
  [[nodiscard]] const T* end() const noexcept { return begin() + size_; }
  const T& operator[](std::size_t i) const noexcept { return begin()[i]; }
  T& operator[](std::size_t i) noexcept { return (heap_ ? heap_.get() : local_)[i]; }

 private:
  static constexpr std::uint32_t usual = 6;
  T local_[usual]{};
  std::unique_ptr<T[]> heap_;
  std::uint32_t size_ = 0;
  std::uint32_t capacity_ = usual;
};

/// What a node uses and, for a launch, a copy in which one argument can be replaced.
class Content {
 public:
  Content() = default;
  /// A launch with one argument, which has been checked, replaced.
  Content(const Content& launch, std::size_t index, const backend::Argument& argument);

  /// So that `assign` cannot fail.
  void reserve(const backend::Command& command);
  /// Touches only the handles that differ.
  void assign(const backend::Command& command) noexcept;
  /// Throws unless the command can take this content's place in a node.
  void require_same_attributes(const backend::Command& command) const;

  /// The handle of an argument that has exactly one, or null.
  [[nodiscard]] Handle* sole_owner(std::size_t index) noexcept;
  [[nodiscard]] inline bool has_owners(std::size_t index) const noexcept {
    return arguments_[index].owners != 0;
  }
  void set_value(std::size_t index, const backend::Argument& argument) noexcept;

  /// Gives the launch to a node, of `executable` unless that is null. If `replacement` is not null,
  /// it is the value of argument `index`.
  void apply(CUgraphExec executable, CUgraphNode node, std::size_t index = 0,
             const void* replacement = nullptr) const;

  /// Null unless it is a launch.
  [[nodiscard]] inline backend::Kernel* kernel() const noexcept { return kernel_; }
  [[nodiscard]] inline bool has_priority() const noexcept { return attributes_.has_priority; }

  /// In the order of the command's uses: the kernel, each argument's, and what else is retained.
  SmallArray<Handle> owners;

 private:
  struct Saved {
    std::uint16_t word = 0;  // Parameters are at most 32 KiB in all.
    std::uint32_t owners = 0;
  };
  struct Attributes {
    std::uint32_t cluster[3]{};
    int priority = 0;
    bool has_priority = false;
    bool cooperative = false;
    bool programmatic = false;

    bool operator==(const Attributes&) const = default;
  };

  static Attributes attributes_of(const LaunchOptions& options) noexcept;
  [[nodiscard]] std::size_t first_owner(std::size_t index) const noexcept;

  backend::Kernel* kernel_ = nullptr;
  unsigned shape_[7]{};  // Grid, block and shared bytes.
  Attributes attributes_;
  SmallArray<Saved> arguments_;
  SmallArray<std::uint64_t> words_;
};

/// Calls `visit` with each owner of an argument.
template <class Visit>
void for_each_use(const backend::Argument& argument, const Visit& visit) {
  if (argument.owner != nullptr) visit(*argument.owner);
  for (const backend::Use& use : argument.uses) visit(*use.handle.owner());
}

/// Throws unless `content` is that of a launch.
const Content& require_launch(const Content* content);
void require_same_type(NodeType type, const backend::Command& command);

/// One version of a node. It never changes, so graphs, clones and executables share it.
class Binding final : public Owner {
 public:
  Binding(const Site& site, const backend::Command& command);
  Binding(const Site& site, const Content& launch, std::size_t index,
          const backend::Argument& argument);
  /// For a child graph: the bindings of its nodes, which are of the types `inside`.
  Binding(const Site& site, std::span<const Handle> owners, Types inside);

  [[nodiscard]] inline const Content& content() const noexcept { return content_; }
  const Types types_inside = 0;
  /// The driver heeds priorities only in an executable that was made to.
  bool has_priority = false;

 private:
  void for_each_owner(const Visitor& visit) const override;

  void take_on_owners();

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

  /// Throws if the graph must not hold `owner`.
  void admit(Owner& owner);
  /// Checks the command, and takes hold of what it uses.
  Ref<Binding> bind(const backend::Command& command);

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

  mutable Mutex mutex;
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

void check_node_memory(const Site& site, std::uint64_t identity, Owner& owner);

/// Throws if `owner` is the node memory of another graph than `identity`.
inline void require_own_memory(const Site& site, std::uint64_t identity, Owner& owner) {
  if (owner.kind().options().recorded_only) [[unlikely]]
    check_node_memory(site, identity, owner);
}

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
