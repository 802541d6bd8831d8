/// CUDA graphs that own what they use, and nothing more.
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

/// Changes what one node does: through the vocabulary, to another operation of the same type, or
/// one argument at a time. What the node used before is let go. A kernel node keeps its cluster,
/// cooperative, programmatic and priority options. It holds nothing, so it works only as a
/// temporary.
export class NodeChange : private Vocabulary<NodeChange> {
 public:
  NodeChange(const NodeChange&) = delete;
  NodeChange& operator=(const NodeChange&) = delete;

  /// Replaces one argument of a kernel node. The other arguments stay.
  template <KernelArgument T>
  void set_argument(std::size_t index, const T& value) const&& {
    target_.change_argument(source_, node_, index, detail::Bound<T>{value}.argument());
  }

  /// For an argument whose type is known only at run time. `value` must hold exactly one.
  void set_argument(std::size_t index, const Arguments& value) const&&;

  template <class... Values>
  void launch(const Kernel& kernel, const LaunchOptions& options, const Values&... values) const&& {
    Vocabulary::launch(kernel, options, values...);
  }
  template <class T>
  void fill(backend::Region to, const T& value, const EnqueueOptions& options = {}) const&& {
    Vocabulary::fill(to, value, options);
  }
  void fill_bytes(backend::Region to, std::span<const std::byte> value, DType dtype = {},
                  const EnqueueOptions& options = {}) const&&;
  void copy(backend::Region to, backend::Region from, const EnqueueOptions& options = {}) const&&;
  void call(std::function<void()> function, const EnqueueOptions& options = {}) const&&;
  void record(const Event& event) const&&;
  void wait(const Event& event) const&&;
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
/// Equal for equal nodes.
export [[nodiscard]] std::size_t hash_of(const Node& node) noexcept;
}  // namespace detail

/// A node of a graph, which it keeps alive. Once it is removed, its use throws `UsageError`.
export class Node {
 public:
  Node() noexcept = default;

  [[nodiscard]] NodeType type() const;
  /// The graph or body that the node is in.
  [[nodiscard]] Graph graph() const;
  /// Empty unless the node is a launch that went through Tenure.
  [[nodiscard]] Kernel kernel() const;
  /// A body of a conditional node.
  [[nodiscard]] Graph body(std::size_t index = 0) const;
  [[nodiscard]] std::size_t body_count() const;

  [[nodiscard]] std::vector<Node> dependencies() const;
  [[nodiscard]] std::vector<Node> dependents() const;
  /// Throws `UsageError` if that would close a cycle.
  void add_dependency(const Node& earlier) const;
  void remove_dependency(const Node& earlier) const;

  /// Executables and clones that were made before keep what they had.
  [[nodiscard]] NodeChange change() const;
  /// Removes the node and its edges.
  void remove() const;

  /// For `Graph::to_dot`.
  void set_label(std::string_view label) const;
  [[nodiscard]] std::string label() const;

  /// The `CUgraphNode`. It counts as giving out the graph's native handle.
  template <class T = void*>
  [[nodiscard]] T native() const {
    return static_cast<T>(native_node());
  }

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

/// Memory that exists between two nodes of a replay, and that only the graph's nodes can use.
export struct GraphMemory {
  Node node;
  Buffer buffer;
};

/// Where new nodes go: the end of a `Graph`, or what `Graph::after` gives. See also `Vocabulary`.
export class GraphPosition : public Handle, public Vocabulary<GraphPosition> {
 public:
  GraphPosition() noexcept = default;

  [[nodiscard]] Device device() const;

  /// A node that only orders others.
  Node join() const;
  /// A copy of `child` as it is now, as one node.
  Node embed(const Graph& child) const;

  // A graph with memory or conditional nodes cannot be cloned or embedded, and has one executable
  // at a time. With memory nodes, no node or edge can be removed either.

  /// This graph must also free the memory. For ordinary memory, pass the graph any `Buffer`.
  [[nodiscard]] GraphMemory allocate(std::size_t bytes) const;
  Node free(const GraphMemory& memory) const;

  // Fill these in through `Node::body`. A body has no host calls, events or memory nodes.
  /// Runs its body if the condition is not zero.
  Node run_if(Condition condition) const;
  /// Runs body 0 if the condition is not zero, and otherwise body 1.
  Node run_if_else(Condition condition) const;
  /// Runs its body for as long as the condition is not zero.
  Node run_while(Condition condition) const;
  /// Runs the body that the condition numbers, if there is one.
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

/// Work that is described once and replayed. A new node runs after all the nodes so far, as on a
/// stream, unless it is added through `after`.
///
/// The native handle is a `CUgraph`. Asking for it waits until the nodes' memory has been
/// allocated, and from then on raw clones and raw executables keep that memory alive too.
/// Executables made afterwards pay for that at each replay.
export class Graph : public GraphPosition {
 public:
  Graph() noexcept = default;
  explicit Graph(const Device& device);

  /// Takes a `CUgraph` over, also if this throws. What its existing nodes use is up to you, or to
  /// its user objects.
  static Graph adopt(const Device& device, void* native);

  /// Each node that is added through the result follows exactly these nodes.
  [[nodiscard]] GraphPosition after(std::span<const Node> nodes) const;
  [[nodiscard]] inline GraphPosition after(std::initializer_list<Node> nodes) const {
    return after(std::span(nodes));
  }

  /// Each replay starts with `initial`. It must decide exactly one conditional node.
  [[nodiscard]] Condition create_condition(unsigned initial = 0) const;

  [[nodiscard]] std::vector<Node> nodes() const;
  [[nodiscard]] Graph clone() const;
  /// In a clone, the copy of a node of the original.
  [[nodiscard]] Node find(const Node& original) const;
  /// For Graphviz, with kernel names and labels.
  [[nodiscard]] std::string to_dot() const;

  /// Later changes to the graph do not affect the result.
  [[nodiscard]] Executable instantiate() const;

 private:
  friend class Capture;
  friend class Node;

  inline explicit Graph(Ref<backend::Graph> graph) noexcept : GraphPosition(std::move(graph)) {}

  static backend::Lease<backend::Graphs> service(backend::Device& device, const char* operation);
};

}  // namespace tenure

export namespace tenure {

/// A graph that is ready to replay, with `stream.launch(executable)`. Changes affect later replays
/// only, and what they supersede is released once the earlier replays have ended.
///
/// The native handle is a `CUgraphExec`. Once it is out, the executable keeps everything it has
/// ever used until it is dropped and its raw launches have ended too.
class Executable : public Handle {
 public:
  Executable() noexcept = default;

  /// Does the first replay's set-up ahead of time.
  void upload(const Stream& stream) const;

  /// Takes all parameters from `graph`, which must have the same shape. If the driver refuses,
  /// throws `UsageError` with its reason, and nothing changes.
  void update(const Graph& graph) const;

  // `node` is one of the graph that was instantiated, even after an `update`, and is still in it.

  [[nodiscard]] inline NodeChange change(const Node& node) const {
    return {get("change a node"), node.source("change a node"), node.id_};
  }
  /// A disabled kernel, copy or fill node does nothing, but keeps its arguments.
  void set_enabled(const Node& node, bool enabled) const;

 private:
  friend class Graph;

  inline explicit Executable(Handle handle) noexcept : Handle(std::move(handle)) {}
  [[nodiscard]] inline backend::Executable& get(const char* operation) const {
    return static_cast<backend::Executable&>(checked(operation));
  }
  /// For `Stream::launch`.
  friend inline backend::Launchable& to_launchable(const Executable& executable) {
    return executable.get("replay a graph");
  }
};

struct CaptureOptions {
  /// Memory that the capture allocates from a pool and drops serves its later allocations, wherever
  /// the graph orders the uses. So such a buffer carries nothing into a replay, and the graph
  /// refuses to lose a node or a dependency.
  bool reuse_memory = false;
};

/// While a capture lasts, what a stream is given goes into a graph instead of running, and the
/// graph keeps what it uses. Another stream joins by waiting for this one, and this one must wait
/// for it in turn before the end. Allocations take ordinary memory, which is the same at every
/// replay.
class Capture {
 public:
  explicit Capture(const Stream& stream, CaptureOptions options = {});
  Capture(Capture&&) noexcept = default;
  Capture& operator=(Capture&&) = delete;
  /// Without `end`, discards the work. Every stream is usable again.
  ~Capture();

  /// Throws `UsageError` if a forked stream has not joined, or an illegal call spoilt the capture.
  /// Either way the capture is over.
  [[nodiscard]] Graph end();

 private:
  Ref<backend::GraphCapture> capture_;
};

/// Captures what `body` enqueues. To fill a conditional's body, embed the result.
template <std::invocable Body>
[[nodiscard]] Graph capture(const Stream& stream, Body&& body, CaptureOptions options = {}) {
  Capture scope(stream, options);
  std::forward<Body>(body)();
  return scope.end();
}

}  // namespace tenure
