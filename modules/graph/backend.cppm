/// The interface that a graph plugin implements. Each call is atomic, and throws `UsageError` for a
/// node that has been removed.
module;
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.graph:backend;

import tenure.device;

export namespace tenure {

/// The kind of work that a graph's node does.
enum class NodeType : std::uint8_t {
  /// A kernel launch. A copy or fill that needs a kernel has this type too.
  kernel,
  /// A copy of contiguous bytes.
  copy,
  /// A fill of contiguous memory with a value of 1, 2 or 4 bytes.
  fill,
  /// A call of a host function.
  call,
  /// The recording of an event.
  record,
  /// A wait for an event.
  wait,
  /// No work, from `join` or `retain`.
  empty,
  /// A child graph, from `embed` or `invoke`.
  child,
  /// The allocation of a `GraphMemory`.
  allocate,
  /// The freeing of a `GraphMemory`.
  free,
  /// A branch or a loop, from `run_if`, `run_if_else`, `run_while` or `run_switch`.
  conditional,
  /// A node that another library has added, of a type that is not listed here.
  other,
};

/// Returns the type's name as messages give it, such as "kernel" or "host call". Throws nothing.
std::string to_string(NodeType type);

/// A value on the GPU that decides whether, or how often, a conditional node runs its body.
///
/// `Graph::create_condition` makes one. Pass it to a kernel of the same graph, which takes it as a
/// `cudaGraphConditionalHandle` and sets it with `cudaGraphSetConditional`.
///
/// ```cpp
/// tenure::Graph graph(device);
/// tenure::Condition again = graph.create_condition(1);
/// tenure::Graph body = graph.run_while(again).body();
/// body.launch(kernel, {}, buffer, again);  // The kernel sets `again` to 0 to end the loop.
/// ```
struct Condition {
  /// The `CUgraphConditionalHandle`.
  std::uint64_t native = 0;
};

/// Makes a `Condition` count as a `uint64` when it is a kernel's argument.
template <>
struct DTypeOf<Condition> {
  /// The dtype of a `cudaGraphConditionalHandle`.
  static constexpr DType value = dtype::uint64;
};

namespace backend {

/// Identifies a node. The node's copies in the graph's clones have the same id.
struct NodeId {
  std::uint32_t index = 0;
  std::uint32_t serial = 0;

  friend constexpr bool operator==(NodeId a, NodeId b) noexcept {
    return a.index == b.index && a.serial == b.serial;
  }
};

/// The dependencies of a new node. Without a value, they are all the nodes that have no dependent
/// yet.
using After = std::optional<std::span<const NodeId>>;

enum class Branching : std::uint8_t { if_else, loop, choice };

class Graph;

/// A graph or an executable, whose nodes can be changed. `source` is the graph that `node` is in.
class Changeable {
 public:
  virtual void change(Graph& source, NodeId node, const Command& command) = 0;
  virtual void change_argument(Graph& source, NodeId node, std::size_t index,
                               Argument&& argument) = 0;

 protected:
  ~Changeable() = default;
};

class Executable : public Launchable, public Changeable {
 public:
  virtual void upload(const tenure::Stream& stream) = 0;
  virtual void update(Graph& graph) = 0;
  virtual void set_enabled(Graph& source, NodeId node, bool enabled) = 0;

 protected:
  using Launchable::Launchable;
};

/// A whole graph, or the body of a conditional node.
class Graph : public Owner, public Changeable {
 public:
  struct NodeInfo {
    NodeType type = NodeType::other;
    void* native = nullptr;
    std::string label{};
    Ref<Kernel> kernel{};
    std::size_t bodies = 0;
  };

  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  /// Whether the two are handles to the same graph or body.
  [[nodiscard]] virtual bool same_as(const Graph& other) const noexcept = 0;

  virtual NodeId add(After after, const Command& command) = 0;
  virtual NodeId embed(After after, Graph& child) = 0;
  virtual NodeId allocate(After after, std::size_t bytes, Buffer& memory) = 0;
  virtual NodeId free(After after, const Buffer& memory) = 0;
  virtual Condition create_condition(unsigned initial) = 0;
  virtual NodeId branch(After after, Condition condition, Branching how, std::size_t bodies) = 0;

  virtual std::vector<NodeId> nodes() = 0;
  virtual NodeInfo describe(NodeId node) = 0;
  virtual Ref<Graph> body(NodeId node, std::size_t index) = 0;
  virtual std::vector<NodeId> neighbours(NodeId node, bool dependents) = 0;
  virtual void set_edge(NodeId from, NodeId to, bool present) = 0;
  virtual void set_label(NodeId node, std::string_view label) = 0;
  virtual void remove(NodeId node) = 0;

  virtual Ref<Graph> clone() = 0;
  /// Whether this graph was cloned from `other`.
  [[nodiscard]] virtual bool is_clone_of(const Graph& other) const noexcept = 0;
  virtual Ref<Executable> instantiate() = 0;

 protected:
  /// `origin` must keep `device` alive.
  inline Graph(Kind kind, Handle&& origin, Device& device)
      : Owner(kind, std::move(origin)), device_(device) {}

 private:
  Device& device_;
};

class GraphCapture : public Capture {
 public:
  /// Returns the captured graph. Call this once, after `end`.
  virtual Ref<Graph> graph() = 0;

 protected:
  using Capture::Capture;
};

/// The service "graph.cuda".
class Graphs : public Service {
 public:
  /// Adopts the graph `native`, or creates an empty graph if `native` is null.
  virtual Ref<Graph> create(Device& device, void* native) = 0;
  /// Returns a capture that has not begun yet. See `CaptureOptions` for `reuse_memory`.
  virtual Ref<GraphCapture> create_capture(Stream& stream, bool reuse_memory) = 0;

 protected:
  using Service::Service;
};

}  // namespace backend
}  // namespace tenure
