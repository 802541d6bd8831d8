/// CUDA graphs, executables and captures. Each keeps alive exactly what its nodes use.
module;
#include <concepts>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.graph;

export import tenure.device;
export import :backend;

namespace tenure {

export class Executable;
export class Node;

/// Changes what one node does, in a graph or in an executable.
///
/// Get a `NodeChange` from `Node::change` or `Executable::change`, and call one member on it in the
/// same expression. It holds no handle, so it cannot be stored.
///
/// ```cpp
/// tenure::Graph graph(device);
/// tenure::Node node = graph.launch(kernel, {.grid = 64, .block = 256}, 2.0F, x, y, n);
/// tenure::Executable executable = graph.instantiate();
/// executable.change(node).set_argument(0, 3.0F);
/// executable.change(node).launch(kernel, {.grid = 32, .block = 256}, 2.0F, y, x, n);
/// ```
///
/// A change takes effect in full, or throws and changes nothing. What the node used before is
/// released once the replays that use it have finished. A node that was captured on a stream of a
/// `Partition` stays in that partition.
///
/// Every member throws `UsageError` if the node has been removed, or was not in the graph from
/// which the executable was made. These changes are refused too:
///
/// - A change of the node's type. A fill with a value of more than 4 bytes is a kernel node
///   whatever the value, so that it can later take any other value.
/// - A change of a kernel node's `cluster`, `cooperative`, `programmatic` or `priority` option.
/// - A change between a kernel that was compiled with `early_start` and one that was not. A launch
///   with an empty grid counts as having no early start.
///
/// An executable also refuses the following changes. Change the graph and instantiate it again
/// instead.
///
/// - One side of a copy moves to another device, or between pool, virtual or shareable memory and
///   any other kind.
/// - A kernel node that has a cluster, from an option or from `__cluster_dims__`, is left with
///   none.
/// - A fill of up to 4,096 bytes that another library added becomes a larger fill of 16-bit values.
export class NodeChange : private Vocabulary<NodeChange> {
 public:
  NodeChange(const NodeChange&) = delete;
  NodeChange& operator=(const NodeChange&) = delete;

  /// Replaces one argument of a kernel node, and keeps the others. `index` counts from zero.
  ///
  /// @throws UsageError if `index` or `value` does not suit the kernel, or if Tenure does not know
  /// the other arguments: the node is not a launch made through Tenure, or `Executable::update`
  /// could not match it to a node.
  /// @throws DeviceError if the driver rejects the change.
  template <KernelArgument T>
  void set_argument(std::size_t index, const T& value) const&& {
    target_.change_argument(source_, node_, index, detail::Bound<T>{value}.argument());
  }

  /// Replaces one argument of a kernel node with a value whose type is known only at run time.
  ///
  /// @throws UsageError unless `value` holds exactly one argument, the argument suits the kernel,
  /// and Tenure knows the node's other arguments.
  /// @throws DeviceError if the driver rejects the change.
  void set_argument(std::size_t index, const Arguments& value) const&&;

  /// Replaces a kernel node's kernel, grid, block and arguments. See `Vocabulary::launch`.
  ///
  /// @throws UsageError if the node is not a kernel node, the launch is invalid, or it would change
  /// an option that must stay.
  /// @throws DeviceError if the driver rejects the change.
  template <class... Values>
  void launch(const Kernel& kernel, const LaunchOptions& options, const Values&... values) const&& {
    Vocabulary::launch(kernel, options, values...);
  }
  /// Replaces a fill's destination and value. See `Vocabulary::fill`.
  ///
  /// @throws UsageError if the fill is invalid, needs another type of node, or is one that an
  /// executable refuses.
  /// @throws DeviceError if the driver rejects the change.
  template <class T>
  void fill(backend::Region to, const T& value, const EnqueueOptions& options = {}) const&& {
    Vocabulary::fill(to, value, options);
  }
  /// Replaces a fill's destination and value, with the value given as bytes. See
  /// `Vocabulary::fill_bytes`.
  ///
  /// @throws UsageError if the fill is invalid, needs another type of node, or is one that an
  /// executable refuses.
  /// @throws DeviceError if the driver rejects the change.
  void fill_bytes(backend::Region to, std::span<const std::byte> value, DType dtype = {},
                  const EnqueueOptions& options = {}) const&&;
  /// Replaces a copy's destination and source. See `Vocabulary::copy`.
  ///
  /// @throws UsageError if the copy is invalid, or needs another type of node.
  /// @throws DeviceError if, in an executable, a side moves to another device or kind of memory.
  void copy(backend::Region to, backend::Region from, const EnqueueOptions& options = {}) const&&;
  /// Replaces the function of a host call node. See `Vocabulary::call`.
  ///
  /// @throws UsageError if the node is not a host call, or `function` is empty.
  /// @throws DeviceError if the driver rejects the change.
  void call(std::function<void()> function, const EnqueueOptions& options = {}) const&&;
  /// Replaces the event that an event record node records.
  ///
  /// @throws UsageError if the node is of another type, or the event is empty or of another device.
  /// @throws DeviceError if the driver rejects the change.
  void record(const Event& event) const&&;
  /// Replaces the event that an event wait node waits for.
  ///
  /// @throws UsageError if the node is of another type, or the event is empty or is not a GPU's.
  /// @throws DeviceError if the driver rejects the change.
  void wait(const Event& event) const&&;
  /// Replaces the handle that an empty node keeps alive.
  ///
  /// @throws UsageError if the node is of another type, or `handle` itself keeps the graph or
  /// executable alive.
  void retain(const Handle& handle) const&&;

 private:
  friend Vocabulary;
  friend class Executable;
  friend class Node;

  struct Sink final : backend::Sink {
    inline explicit Sink(const NodeChange& owner) noexcept
        : backend::Sink(owner.source_.device()), change(owner) {}
    void submit(const backend::Command& command) override;
    bool makes_lasting_node() override;
    const NodeChange& change;
  };

  inline NodeChange(backend::Changeable& target, backend::Graph& source,
                    backend::NodeId node) noexcept
      : target_(target), source_(source), node_(node) {}

  template <class Action>
  void with_sink(const Action& action) const {
    Sink sink(*this);
    action(sink);
  }

  backend::Changeable& target_;
  backend::Graph& source_;
  backend::NodeId node_;
};

export class Capture;
export class Graph;

namespace detail {
/// A hash that is equal for nodes that compare equal.
export [[nodiscard]] std::size_t hash_of(const Node& node) noexcept;
}  // namespace detail

/// A handle to one node of a `Graph`. It keeps the graph alive.
///
/// Every call that adds a node returns its `Node`. Use it to order later nodes, or to inspect,
/// change or remove the node.
///
/// ```cpp
/// tenure::Graph graph(device);
/// tenure::Node first = graph.fill(x, 1.0F);
/// tenure::Node second = graph.fill(y, 2.0F);
/// second.remove_dependency(first);  // The two fills may now run at the same time.
/// second.change().fill(y, 3.0F);
/// ```
///
/// A `Node` is invalid if it is default-constructed or moved from, or if its node has been removed
/// from the graph.
export class Node {
 public:
  Node() noexcept = default;

  /// Returns the kind of work that the node does.
  ///
  /// @throws UsageError if the node is invalid.
  [[nodiscard]] NodeType type() const;
  /// Returns the graph, or the conditional's body, that the node is in.
  ///
  /// @throws UsageError if the `Node` is default-constructed or moved from.
  [[nodiscard]] Graph graph() const;
  /// Returns the kernel that the node launches. The handle is empty unless the node is a launch
  /// that was made through Tenure.
  ///
  /// @throws UsageError if the node is invalid.
  [[nodiscard]] Kernel kernel() const;
  /// Returns one body of a conditional node, as a graph to add nodes to.
  ///
  /// A body cannot have host calls, events or memory nodes. It cannot be cloned, embedded or
  /// instantiated by itself. To fill a body by capture, pass the captured graph to its `embed`.
  ///
  /// @throws UsageError if the node is invalid, or `index` is not less than `body_count()`.
  [[nodiscard]] Graph body(std::size_t index = 0) const;
  /// Returns the number of bodies of a conditional node, or zero for any other node.
  ///
  /// @throws UsageError if the node is invalid.
  [[nodiscard]] std::size_t body_count() const;

  /// Returns the nodes that this node directly depends on.
  ///
  /// @throws UsageError if the node is invalid.
  [[nodiscard]] std::vector<Node> dependencies() const;
  /// Returns the nodes that directly depend on this node.
  ///
  /// @throws UsageError if the node is invalid.
  [[nodiscard]] std::vector<Node> dependents() const;
  /// Makes this node run after `earlier`. Does nothing if that edge exists already.
  ///
  /// @throws UsageError if either node is invalid, the two are in different graphs or bodies, or
  /// the edge would close a cycle.
  void add_dependency(const Node& earlier) const;
  /// Removes the edge from `earlier` to this node. Does nothing if there is no such edge.
  ///
  /// @throws UsageError if either node is invalid, the two are in different graphs or bodies, or
  /// the graph has memory nodes or was captured with `reuse_memory`.
  void remove_dependency(const Node& earlier) const;

  /// Begins a change to what the node does in its graph. Existing executables and clones are not
  /// affected: to change an executable, use `Executable::change`.
  ///
  /// @throws UsageError if the `Node` is default-constructed or moved from.
  [[nodiscard]] NodeChange change() const;
  /// Removes the node and its edges from the graph, which stops holding what the node uses. The
  /// node's dependents are not connected to its dependencies.
  ///
  /// @throws UsageError if the node is invalid, or the graph has memory nodes or was captured with
  /// `reuse_memory`.
  void remove() const;

  /// Names the node, for `Graph::to_dot` and for the errors of `Executable::update`.
  ///
  /// @throws UsageError if the node is invalid.
  void set_label(std::string_view label) const;
  /// Returns the name from `set_label`, or an empty string.
  ///
  /// @throws UsageError if the node is invalid.
  [[nodiscard]] std::string label() const;

  /// Returns the `CUgraphNode`. This has all the effects of asking for the graph's native handle:
  /// see `Graph`.
  ///
  /// @throws UsageError if the node is invalid.
  /// @throws DeviceError if the work that produces the graph's memory has failed.
  template <class T = void*>
  [[nodiscard]] T native() const {
    return static_cast<T>(native_node());
  }

  /// Whether both refer to the same node of the same graph, or both are empty. A node and its copy
  /// in a clone are not equal.
  friend inline bool operator==(const Node& a, const Node& b) noexcept {
    return a.id_ == b.id_ &&
           (a.graph_ && b.graph_ ? a.graph_->same_as(*b.graph_) : !a.graph_ && !b.graph_);
  }

 private:
  friend class Executable;
  friend class Graph;
  friend class GraphPosition;
  friend std::size_t detail::hash_of(const Node& node) noexcept;

  inline Node(Ref<backend::Graph> graph, backend::NodeId id) noexcept
      : graph_(std::move(graph)), id_(id) {}

  [[nodiscard]] inline backend::Graph& source(const char* operation) const {
    if (!graph_) refuse_empty(operation);
    return *graph_;
  }
  [[noreturn]] static void refuse_empty(const char* operation);
  [[nodiscard]] backend::NodeId id_in(const backend::Graph& graph, const char* operation) const;
  [[nodiscard]] static std::vector<Node> all(backend::Graph& graph,
                                             const std::vector<backend::NodeId>& ids);
  [[nodiscard]] void* native_node() const;

  Ref<backend::Graph> graph_;
  backend::NodeId id_;
};

/// Memory that a graph allocates and frees within each replay. See `GraphPosition::allocate`.
///
/// ```cpp
/// tenure::Graph graph(device);
/// tenure::GraphMemory scratch = graph.allocate(1 << 20);
/// graph.launch(kernel, {.grid = 64, .block = 256}, scratch.buffer, x);
/// graph.free(scratch);
/// ```
export struct GraphMemory {
  /// The allocation node. Every node that uses the memory must run after it.
  Node node;
  /// The memory. Only this graph's nodes can use it: a stream or another graph throws `UsageError`.
  Buffer buffer;
};

/// A place in a graph where nodes are added: the end of a `Graph`, or the result of `Graph::after`.
///
/// A position takes the same commands as a stream, such as `launch`, `copy` and `fill` (see
/// `Vocabulary`), and each returns the new `Node`. The members here add the nodes that only graphs
/// have.
///
/// ```cpp
/// tenure::Graph graph(device);
/// tenure::Node root = graph.join();
/// tenure::GraphPosition branch = graph.after({root});
/// branch.fill(x, 1.0F);  // Both fills follow only `root`,
/// branch.fill(y, 2.0F);  // so they may run at the same time.
/// graph.call([] { std::puts("both are done"); });
/// ```
///
/// - Every call that adds a node throws `UsageError` if a node that it should follow has been
///   removed, and `DeviceError` if the driver rejects the node.
/// - `invoke` calls its function at once, and adds the captured work as a child graph. If the
///   function allocates memory on the stream, the graph then has memory nodes.
/// - A graph with memory or conditional nodes cannot be cloned or embedded, and can have only one
///   executable at a time.
/// - No node or edge can be removed from a graph with memory nodes.
export class GraphPosition : public Handle, public Vocabulary<GraphPosition> {
 public:
  GraphPosition() noexcept = default;

  /// Returns the device that the graph runs on.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Device device() const;

  /// Adds an empty node, which does no work and only orders other nodes.
  ///
  /// @throws UsageError if the handle is empty.
  Node join() const;
  /// Adds a copy of `child` as a single node. Later changes to `child` do not affect the copy.
  ///
  /// @throws UsageError if `child` is on another device, is a conditional's body, or has memory or
  /// conditional nodes, or if a child with host calls or events is added to a body.
  Node embed(const Graph& child) const;

  /// Adds a node that allocates device memory in each replay.
  ///
  /// The graph must `free` the memory before it can be instantiated. For memory that outlives a
  /// replay, pass any ordinary `Buffer` to the graph's nodes instead.
  ///
  /// @throws UsageError if `bytes` is zero, or this is a conditional's body.
  /// @throws OutOfMemory if the driver cannot reserve the memory.
  [[nodiscard]] GraphMemory allocate(std::size_t bytes) const;
  /// Adds a node that frees memory from `allocate`. It must run after every node that uses the
  /// memory.
  ///
  /// @throws UsageError if the memory has a free node already or belongs to another graph, or this
  /// is a conditional's body.
  Node free(const GraphMemory& memory) const;

  /// Adds a conditional node that runs its body if `condition` is not zero. Add the body's nodes
  /// through `Node::body`.
  ///
  /// @throws UsageError if `condition` belongs to another graph, or already decides a node.
  Node run_if(Condition condition) const;
  /// Adds a conditional node that runs body 0 if `condition` is not zero, and body 1 otherwise. Add
  /// the bodies' nodes through `Node::body`.
  ///
  /// @throws UsageError if `condition` belongs to another graph, or already decides a node.
  /// @throws Unavailable if the driver is older than CUDA 12.8.
  Node run_if_else(Condition condition) const;
  /// Adds a conditional node that repeats its body while `condition` is not zero. Add the body's
  /// nodes through `Node::body`. See `Condition` for an example.
  ///
  /// @throws UsageError if `condition` belongs to another graph, or already decides a node.
  Node run_while(Condition condition) const;
  /// Adds a conditional node that runs the body whose index is the value of `condition`. No body
  /// runs if the value is `bodies` or more. Add the bodies' nodes through `Node::body`.
  ///
  /// @throws UsageError if `bodies` is not from 1 to 65,536, or `condition` belongs to another
  /// graph or already decides a node.
  /// @throws Unavailable if the driver is older than CUDA 12.8.
  Node run_switch(Condition condition, std::size_t bodies) const;

 private:
  friend Vocabulary;
  friend class Executable;
  friend class Graph;

  struct Sink final : backend::Sink {
    explicit Sink(const GraphPosition& owner);
    inline ~Sink() {}  // NOLINT(modernize-use-equals-default): GCC 15 deletes a defaulted one.
    void submit(const backend::Command& command) override;
    inline bool makes_lasting_node() override { return true; }
    backend::Graph& graph;
    backend::After after;
    backend::NodeId added;
  };

  inline explicit GraphPosition(Ref<backend::Graph> graph) noexcept : Handle(std::move(graph)) {}

  [[nodiscard]] backend::Graph& get(const char* operation) const;
  [[nodiscard]] backend::After position() const noexcept;
  [[nodiscard]] Node node(backend::NodeId id) const noexcept;
  [[nodiscard]] Node branch(Condition condition, backend::Branching how, std::size_t bodies) const;

  template <class Action>
  Node with_sink(const Action& action) const {
    Sink sink(*this);
    action(sink);
    return node(sink.added);
  }

  std::optional<std::vector<backend::NodeId>> after_;
};

/// A CUDA graph: GPU work that is described once and replayed many times.
///
/// A graph takes the same commands as a stream, and each adds a node. A new node runs after all the
/// nodes so far, unless it is added through `after`. A graph can also be recorded from a stream
/// with `capture`. To run a graph, `instantiate` it and launch the `Executable`.
///
/// ```cpp
/// tenure::Graph graph(device);
/// graph.fill(y, 0.0F);
/// graph.launch(kernel, {.grid = 64, .block = 256}, 2.0F, x, y, n);
/// tenure::Executable executable = graph.instantiate();
/// stream.launch(executable);
/// ```
///
/// The graph, each clone and each executable keep alive what their own nodes use, and stop holding
/// it when the node is changed or removed. Copying a `Graph` copies the handle: use `clone` for an
/// independent graph. A graph cannot be used inside a host call, where its members throw
/// `UsageError`.
///
/// `native<CUgraph>()` returns the driver's handle, with these effects:
///
/// - From then on, clones and executables that raw CUDA calls make also keep the nodes' memory
///   alive. This uses CUDA user objects, which slow down the replays of every executable that is
///   made afterwards.
/// - Raw launches wait for nothing, so the call waits on the host until the nodes' memory has been
///   allocated or produced. So does each later call that adds or changes a node.
/// - Tenure does not keep alive what a raw call puts in a node.
/// - While the graph lives, a dropped executable of it, or of a clone, releases its nodes'
///   arguments as usual. But the `CUgraphExec`, and what that holds for other libraries' work, is
///   destroyed only at the next `instantiate` or `native` of one of those graphs. Destroying it in
///   the background during a raw call could crash the driver.
export class Graph : public GraphPosition {
 public:
  Graph() noexcept = default;
  /// Creates a graph with no nodes, for a GPU.
  ///
  /// @throws UsageError if `device` is empty or is the host.
  /// @throws Unavailable if the graph plugin is missing.
  /// @throws DeviceError if the driver cannot create the graph.
  explicit Graph(const Device& device);

  /// Takes ownership of a `CUgraph`, and destroys it when the graph is released.
  ///
  /// Tenure does not know what the existing nodes use: keep that alive yourself, or through the
  /// graph's user objects. The result behaves as a graph whose native handle has been asked for.
  /// After one of the errors below, the caller still owns `native`.
  ///
  /// @throws UsageError if `native` is null, or `device` is empty or is the host.
  /// @throws Unavailable if the graph plugin is missing.
  static Graph adopt(const Device& device, void* native);

  /// Returns a position whose new nodes depend on exactly `nodes`. With no nodes, they depend on
  /// nothing.
  ///
  /// The position does not advance, so two nodes that are added through it may run at the same
  /// time.
  ///
  /// @throws UsageError if a node is empty, or is in another graph or body.
  [[nodiscard]] GraphPosition after(std::span<const Node> nodes) const;
  /// Returns a position whose new nodes depend on exactly the listed nodes, as in
  /// `graph.after({left, right})`.
  ///
  /// @throws UsageError if a node is empty, or is in another graph or body.
  [[nodiscard]] inline GraphPosition after(std::initializer_list<Node> nodes) const {
    return after(std::span(nodes));
  }

  /// Creates a condition, which has the value `initial` at the start of each replay. It must decide
  /// exactly one conditional node by the time the graph is instantiated.
  ///
  /// @throws UsageError if the handle is empty, or is the body of a removed node.
  /// @throws DeviceError if the driver cannot create the condition.
  [[nodiscard]] Condition create_condition(unsigned initial = 0) const;

  /// Returns the graph's nodes, including those that other libraries have added. Nodes inside
  /// bodies and child graphs are not listed.
  ///
  /// @throws UsageError if the handle is empty, or is the body of a removed node.
  [[nodiscard]] std::vector<Node> nodes() const;
  /// Returns an independent copy of the graph, whose nodes use the same memory and kernels. `find`
  /// maps a node to its copy.
  ///
  /// @throws UsageError if the graph has memory or conditional nodes, or is a conditional's body.
  /// @throws DeviceError if the driver cannot copy the graph.
  [[nodiscard]] Graph clone() const;
  /// Returns this clone's copy of a node of the graph that it was cloned from.
  ///
  /// @throws UsageError if this graph is not a direct clone of the node's graph, or has no copy of
  /// the node.
  [[nodiscard]] Node find(const Node& original) const;
  /// Returns the graph in Graphviz's DOT language, with node types, kernel names, labels and the
  /// bodies of conditionals.
  ///
  /// @throws UsageError if the handle is empty, or is the body of a removed node.
  [[nodiscard]] std::string to_dot() const;

  /// Builds an executable, which `Stream::launch` replays. Later changes to the graph do not affect
  /// it. The executable takes the graph's label.
  ///
  /// The call can wait for the whole device when the driver has to grow its tables: past about 160
  /// live executables, or about 4,000 kernel nodes.
  ///
  /// @throws UsageError if an allocation node has no free node, a condition decides no node, the
  /// graph is a conditional's body, or it has memory or conditional nodes and its previous
  /// executable has not been dropped.
  /// @throws OutOfMemory if the device has no room for the executable.
  /// @throws DeviceError if the driver rejects the graph.
  [[nodiscard]] Executable instantiate() const;

 private:
  friend class Capture;
  friend class Node;

  inline explicit Graph(Ref<backend::Graph> graph) noexcept : GraphPosition(std::move(graph)) {}

  static backend::Lease<backend::Graphs> service(backend::Device& device, const char* operation);
};

}  // namespace tenure

export namespace tenure {

/// A graph that is ready to replay, with `stream.launch(executable)`. `Graph::instantiate` makes
/// one.
///
/// An executable keeps alive what its nodes use, so the graph may be dropped. A change affects only
/// later replays, and what it replaces is released once the earlier replays have finished.
///
/// ```cpp
/// tenure::Graph graph(device);
/// tenure::Node saxpy = graph.launch(kernel, {.grid = 64, .block = 256}, 2.0F, x, y, n);
/// tenure::Executable executable = graph.instantiate();
/// stream.launch(executable);
///
/// executable.change(saxpy).set_argument(1, buffer);
/// stream.launch(executable);
/// ```
///
/// - An executable cannot be launched on a stream that is being captured. Use
///   `GraphPosition::embed` to put one graph in another.
/// - `native<CUgraphExec>()` returns the driver's handle. Raw launches wait for nothing, so that
///   call and each later change wait on the host until the nodes' memory has been allocated or
///   produced. From then on the executable keeps everything that it uses, even after a change,
///   until it is dropped and its raw launches have finished.
class Executable : public Handle {
 public:
  Executable() noexcept = default;

  /// Queues the set-up of the first replay on `stream`, so that the replay itself starts sooner. No
  /// node runs.
  ///
  /// @throws UsageError if the stream is on another device, or is being captured.
  /// @throws OutOfMemory if the device has no room for the graph's memory.
  /// @throws DeviceError if the driver rejects the upload.
  void upload(const Stream& stream) const;

  /// Takes the parameters of every node from `graph`, which must have the same nodes and edges as
  /// the graph that was instantiated. If this throws `UsageError`, nothing has changed.
  ///
  /// The driver does not report how it pairs the two graphs' nodes. Tenure knows the pairs if both
  /// graphs were built by the same calls and neither native handle has been asked for, or if
  /// `graph` is the original with the same nodes and edges. Otherwise `NodeChange::set_argument` is
  /// refused afterwards, and all that `graph` uses is kept until the next update.
  ///
  /// @throws UsageError with the reason, if the graphs differ in structure, a node changes in a way
  /// that an executable refuses (see `NodeChange`), or `graph` could not be instantiated.
  /// @throws DeviceError if the driver fails for another reason.
  void update(const Graph& graph) const;

  /// Begins a change to what one node does in this executable. The graph is not affected.
  ///
  /// `node` must belong to the graph that was instantiated, even after an `update` from another
  /// graph, and must still be in it.
  ///
  /// @throws UsageError if the executable or `node` is an empty handle.
  [[nodiscard]] inline NodeChange change(const Node& node) const {
    return {get("change a node"), node.source("change a node"), node.id_};
  }
  /// Turns a kernel, copy or fill node off or on for later replays. A disabled node does nothing,
  /// but keeps its arguments alive.
  ///
  /// `node` must belong to the graph that was instantiated, even after an `update` from another
  /// graph.
  ///
  /// @throws UsageError if the node is of another type, has been removed, or was not in the graph
  /// when it was instantiated.
  /// @throws DeviceError if the driver rejects the change.
  void set_enabled(const Node& node, bool enabled) const;

 private:
  friend class Graph;

  inline explicit Executable(Handle handle) noexcept : Handle(std::move(handle)) {}
  [[nodiscard]] inline backend::Executable& get(const char* operation) const {
    return static_cast<backend::Executable&>(checked(operation));
  }
  /// Lets `Stream::launch` take an executable.
  friend inline backend::Launchable& to_launchable(const Executable& executable) {
    return executable.get("replay a graph");
  }
};

/// Options for `capture` and `Capture`.
struct CaptureOptions {
  /// Lets the capture's later allocations reuse memory that it has allocated and dropped, so that
  /// the graph needs less memory.
  ///
  /// This applies to memory from Tenure's pools, wherever the graph orders the two uses: on one
  /// stream, or after a join.
  ///
  /// - A buffer that the capture allocates carries no data into a replay, or from one replay to the
  ///   next. If you keep such a buffer, it holds its result after a replay, and also keeps the
  ///   other buffers' memory alive.
  /// - No node or dependency can be removed from the graph or its clones.
  /// - A buffer is not reused if a `Group` or another graph holds it, or if work outside the
  ///   capture has used it.
  /// - In place of the default pool, the capture uses virtual memory that grows in place and is
  ///   freed after its last use. From a pool that you name it takes separate blocks, so allocations
  ///   of ever larger sizes need more memory there.
  bool reuse_memory = false;
};

/// Records a stream's work into a `Graph`, from construction until `end`. The function `capture`
/// does this around a callable.
///
/// While the capture lasts, commands on the stream become nodes and do not run. The graph keeps
/// alive what they use. Another stream forks from the capture by waiting for the captured stream,
/// and joins when the captured stream waits for it in turn. Every fork must join before the end.
/// Ordered streams fork and join by themselves.
///
/// ```cpp
/// tenure::Capture scope(stream);
/// side.wait(stream);  // Fork.
/// side.fill(y, 0.0F);
/// stream.fill(x, 1.0F);
/// stream.wait(side);  // Join.
/// tenure::Graph graph = scope.end();
/// ```
///
/// - An allocation in a capture is ordinary pool memory, which the graph keeps and which has the
///   same address in every replay. Each has memory of its own, unless
///   `CaptureOptions::reuse_memory` is set.
/// - A stream that is being captured throws `UsageError` if it is synchronized, replays an
///   executable, or waits for an event that was recorded outside the capture.
/// - Other threads may use the stream meanwhile. Each of their commands is either captured or run.
/// - A capture that another library began, as `torch.cuda.graph` does, needs no `Capture`. That
///   library's graph keeps alive what Tenure enqueues on the borrowed stream, and each such command
///   waits on the host until its memory has been allocated or produced.
class Capture {
 public:
  /// Begins to capture `stream`.
  ///
  /// @throws UsageError if the stream is a default stream, belongs to the host, or is already being
  /// captured.
  /// @throws Unavailable if the graph plugin is missing.
  /// @throws DeviceError if the driver cannot begin the capture.
  explicit Capture(const Stream& stream, CaptureOptions options = {});
  Capture(Capture&&) noexcept = default;
  Capture& operator=(Capture&&) = delete;
  /// Discards the captured work, unless `end` has been called. All the capture's streams are usable
  /// again.
  ~Capture();

  /// Ends the capture and returns its graph. If the graph cannot be made, the work is discarded and
  /// the streams are usable again.
  ///
  /// @throws UsageError if a forked stream has not joined, an illegal call has invalidated the
  /// capture, the capture has already ended, or this is called inside an enqueue.
  /// @throws DeviceError if the driver cannot end the capture.
  [[nodiscard]] Graph end();

 private:
  Ref<backend::GraphCapture> capture_;
};

/// Calls `body`, and returns a graph of the work that it enqueues on `stream`. None of that work
/// runs. See `Capture` for the rules.
///
/// ```cpp
/// tenure::Graph graph = tenure::capture(stream, [&] {
///   tenure::Buffer scratch = stream.allocate(1024);
///   stream.zero(scratch);
///   stream.launch(kernel, {.grid = 64, .block = 256}, scratch, x);
/// });
/// stream.launch(graph.instantiate());
/// ```
///
/// Throws what `body` throws, after discarding the work and making every stream usable again.
///
/// @throws UsageError if the stream is a default stream, belongs to the host or is already being
/// captured, a forked stream has not joined, or an illegal call has invalidated the capture.
/// @throws Unavailable if the graph plugin is missing.
/// @throws DeviceError if the driver cannot begin or end the capture.
template <std::invocable Body>
[[nodiscard]] Graph capture(const Stream& stream, Body&& body, CaptureOptions options = {}) {
  Capture scope(stream, options);
  std::forward<Body>(body)();
  return scope.end();
}

}  // namespace tenure
