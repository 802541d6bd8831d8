/// What a graph plugin implements. Each call is atomic, and refuses a node that has been removed.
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

enum class NodeType : std::uint8_t {
  kernel,
  copy,
  fill,
  call,
  record,
  wait,
  empty,
  child,
  allocate,
  free,
  conditional,
  /// Added by another library.
  other,
};

/// "kernel", "host call" and so on.
std::string to_string(NodeType type);

/// A value that decides a conditional node. Pass it to a kernel of the same graph, which takes a
/// `cudaGraphConditionalHandle` and calls `cudaGraphSetConditional`.
struct Condition {
  std::uint64_t native = 0;
};

template <>
struct DTypeOf<Condition> {
  static constexpr DType value = dtype::uint64;
};

namespace backend {

/// Names a node, and its copies in the graph's clones.
struct NodeId {
  std::uint32_t index = 0;
  std::uint32_t serial = 0;

  friend constexpr bool operator==(NodeId a, NodeId b) noexcept {
    return a.index == b.index && a.serial == b.serial;
  }
};

/// What a new node follows. If nothing is given, every node that has no dependent yet.
using After = std::optional<std::span<const NodeId>>;

enum class Branching : std::uint8_t { if_else, loop, choice };

class Graph;

/// A graph or an executable, in which what a node does can change.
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
  /// The captured graph. Call this once, after `end`.
  virtual Ref<Graph> graph() = 0;

 protected:
  using Capture::Capture;
};

/// The service "graph.cuda".
class Graphs : public Service {
 public:
  /// Adopts `native`, unless it is null.
  virtual Ref<Graph> create(Device& device, void* native) = 0;
  /// The capture has not begun yet. See `CaptureOptions` for `reuse_memory`.
  virtual Ref<GraphCapture> create_capture(Stream& stream, bool reuse_memory) = 0;

 protected:
  using Service::Service;
};

}  // namespace backend
}  // namespace tenure
