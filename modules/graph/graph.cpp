/// Building, changing, capturing, replaying and inspecting graphs.
module;
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/dot.hpp"
#include "modules/support/text.hpp"
module tenure.graph;

namespace tenure {

using backend::Handles;

namespace {

constinit backend::ServiceLookup cuda_graphs("graph.cuda");

}  // namespace

backend::Lease<backend::Graphs> Graph::service(backend::Device& device, const char* operation) {
  require_outside_callback(operation);
  if (device.place().space != Space::cuda) {
    throw UsageError(text("{}: the host device has no graphs; it needs a GPU", operation));
  }
  return cuda_graphs.get<backend::Graphs>();
}

Graph::Graph(const Device& device) {
  backend::Device& gpu = Handles::get(device, "create a graph");
  Handle::operator=(service(gpu, "create a graph")->create(gpu, nullptr));
}

Graph Graph::adopt(const Device& device, void* native) {
  if (native == nullptr) throw UsageError("adopt a graph: the CUgraph is null");
  backend::Device& gpu = Handles::get(device, "adopt a graph");
  return Graph(service(gpu, "adopt a graph")->create(gpu, native));
}

backend::Graph& GraphPosition::get(const char* operation) const {
  return static_cast<backend::Graph&>(checked(operation));
}

backend::After GraphPosition::position() const noexcept {
  return after_ ? backend::After(*after_) : std::nullopt;
}

Node GraphPosition::node(backend::NodeId id) const noexcept {
  return {Ref<backend::Graph>::share(*static_cast<backend::Graph*>(owner())), id};
}

GraphPosition::Sink::Sink(const GraphPosition& owner)
    : backend::Sink(owner.get("add a node").device()),
      graph(owner.get("add a node")),
      after(owner.position()) {}

void GraphPosition::Sink::submit(const backend::Command& command) {
  added = graph.add(after, command);
  after.emplace(&added, 1);  // An operation of several commands becomes a chain.
}

Device GraphPosition::device() const { return Handles::wrap(get("get a graph's device").device()); }

GraphPosition Graph::after(std::span<const Node> nodes) const {
  backend::Graph& graph = get("add a node");
  GraphPosition positioned(Ref<backend::Graph>::share(graph));
  std::vector<backend::NodeId>& ids = positioned.after_.emplace();
  ids.reserve(nodes.size());
  for (const Node& earlier : nodes) ids.push_back(earlier.id_in(graph, "add a node"));
  return positioned;
}

Node GraphPosition::join() const {
  return with_sink([](backend::Sink& sink) { sink.submit({backend::Nothing{}, {}}); });
}

Node GraphPosition::embed(const Graph& child) const {
  return node(get("embed a graph").embed(position(), child.get("embed a graph")));
}

GraphMemory GraphPosition::allocate(std::size_t bytes) const {
  if (bytes == 0) throw UsageError("add an allocation node: the size is zero");
  GraphMemory memory;
  memory.node = node(get("add an allocation node").allocate(position(), bytes, memory.buffer));
  return memory;
}

Node GraphPosition::free(const GraphMemory& memory) const {
  return node(get("add a free node").free(position(), memory.buffer));
}

Condition Graph::create_condition(unsigned initial) const {
  return get("create a condition").create_condition(initial);
}

Node GraphPosition::branch(Condition condition, backend::Branching how, std::size_t bodies) const {
  return node(get("add a conditional node").branch(position(), condition, how, bodies));
}

Node GraphPosition::run_if(Condition condition) const {
  return branch(condition, backend::Branching::if_else, 1);
}

Node GraphPosition::run_if_else(Condition condition) const {
  return branch(condition, backend::Branching::if_else, 2);
}

Node GraphPosition::run_while(Condition condition) const {
  return branch(condition, backend::Branching::loop, 1);
}

Node GraphPosition::run_switch(Condition condition, std::size_t bodies) const {
  constexpr std::size_t most = 65536;
  if (bodies == 0 || bodies > most) {
    throw UsageError(text("add a switch node: it has {} bodies, but needs 1 to {}", bodies, most));
  }
  return branch(condition, backend::Branching::choice, bodies);
}

std::vector<Node> Graph::nodes() const {
  backend::Graph& graph = get("list a graph's nodes");
  return Node::all(graph, graph.nodes());
}

Graph Graph::clone() const { return Graph(get("clone a graph").clone()); }

Node Graph::find(const Node& original) const {
  backend::Graph& graph = get("find a node");
  if (!graph.is_clone_of(original.source("find a node"))) {
    throw UsageError("find a node: this graph is not a clone of the node's");
  }
  (void)graph.describe(original.id_);
  return node(original.id_);
}

Executable Graph::instantiate() const {
  Executable executable(get("instantiate a graph").instantiate());
  if (const std::string name = label(); !name.empty()) executable.set_label(name);
  return executable;
}

void NodeChange::Sink::submit(const backend::Command& command) {
  change.target_.change(change.source_, change.node_, command);
}

bool NodeChange::Sink::makes_lasting_node() {
  // The node exists already, so the command must be of the node's type.
  return change.source_.describe(change.node_).type == NodeType::kernel;
}

void NodeChange::set_argument(std::size_t index, const Arguments& value) const&& {
  if (value.size() != 1)
    throw UsageError("change an argument: the list must have exactly one argument");
  target_.change_argument(source_, node_, index, backend::Argument(bound(value).front()));
}

void NodeChange::fill_bytes(backend::Region to, std::span<const std::byte> value, DType dtype,
                            const EnqueueOptions& options) const&& {
  Vocabulary::fill_bytes(to, value, dtype, options);
}

void NodeChange::copy(backend::Region to, backend::Region from,
                      const EnqueueOptions& options) const&& {
  Vocabulary::copy(to, from, options);
}

void NodeChange::call(std::function<void()> function, const EnqueueOptions& options) const&& {
  Vocabulary::call(std::move(function), options);
}

void NodeChange::record(const Event& event) const&& { Vocabulary::record(event); }
void NodeChange::wait(const Event& event) const&& { Vocabulary::wait(event); }
void NodeChange::retain(const Handle& handle) const&& { Vocabulary::retain(handle); }

void Executable::upload(const Stream& stream) const { get("upload a graph").upload(stream); }

void Executable::update(const Graph& graph) const {
  get("update an executable").update(graph.get("update an executable"));
}

void Executable::set_enabled(const Node& node, bool enabled) const {
  get("enable a node").set_enabled(node.source("enable a node"), node.id_, enabled);
}

Capture::Capture(const Stream& stream, CaptureOptions options) {
  backend::Stream& queue = backend::Handles::get(stream, "begin a capture");
  capture_ = Graph::service(queue.device(), "begin a capture")
                 ->create_capture(queue, options.reuse_memory);
  capture_->begin();
}

Capture::~Capture() {
  // A capture's lock must be taken before a timeline's, and an enqueue holds a timeline's. So
  // inside an enqueue the capture is abandoned by a release, which is deferred until the enqueue
  // ends.
  if (capture_ && detail::inside_enqueue()) {
    (void)own(std::move(capture_), [](const auto& capture) { capture->abandon(); });
  } else if (capture_) {
    capture_->abandon();
  }
}

Graph Capture::end() {
  if (!capture_) throw UsageError("end a capture: it has already ended");
  if (detail::inside_enqueue())
    throw UsageError("end a capture: not allowed inside another enqueue; do it before or after");
  const Ref<backend::GraphCapture> capture = std::exchange(capture_, {});
  capture->end();
  return Graph(capture->graph());
}

std::string to_string(NodeType type) {
  constexpr std::array names{"kernel",       "copy",       "fill",        "host call",
                             "event record", "event wait", "empty",       "child graph",
                             "allocation",   "free",       "conditional", "foreign"};
  static_assert(names.size() == static_cast<std::size_t>(NodeType::other) + 1);
  return names.at(static_cast<std::size_t>(type));
}

void Node::refuse_empty(const char* operation) {
  throw UsageError(
      text("{}: the node is empty; it was default-constructed or moved from", operation));
}

backend::NodeId Node::id_in(const backend::Graph& graph, const char* operation) const {
  if (!source(operation).same_as(graph)) {
    throw UsageError(text("{}: the dependency is a node of another graph or body", operation));
  }
  return id_;
}

std::vector<Node> Node::all(backend::Graph& graph, const std::vector<backend::NodeId>& ids) {
  std::vector<Node> nodes;
  nodes.reserve(ids.size());
  for (const backend::NodeId id : ids) nodes.push_back({Ref<backend::Graph>::share(graph), id});
  return nodes;
}

std::size_t detail::hash_of(const Node& node) noexcept { return node.id_.serial; }

NodeType Node::type() const { return source("get a node's type").describe(id_).type; }

Graph Node::graph() const {
  return Graph(Ref<backend::Graph>::share(source("get a node's graph")));
}

Kernel Node::kernel() const {
  return backend::Handles::wrap(source("get a node's kernel").describe(id_).kernel);
}

Graph Node::body(std::size_t index) const { return Graph(source("get a body").body(id_, index)); }

std::size_t Node::body_count() const { return source("count bodies").describe(id_).bodies; }

std::vector<Node> Node::dependencies() const {
  backend::Graph& graph = source("list dependencies");
  return all(graph, graph.neighbours(id_, false));
}

std::vector<Node> Node::dependents() const {
  backend::Graph& graph = source("list dependents");
  return all(graph, graph.neighbours(id_, true));
}

void Node::add_dependency(const Node& earlier) const {
  backend::Graph& graph = source("add a dependency");
  graph.set_edge(earlier.id_in(graph, "add a dependency"), id_, true);
}

void Node::remove_dependency(const Node& earlier) const {
  backend::Graph& graph = source("remove a dependency");
  graph.set_edge(earlier.id_in(graph, "remove a dependency"), id_, false);
}

NodeChange Node::change() const {
  backend::Graph& graph = source("change a node");
  return {graph, graph, id_};
}

void Node::remove() const { source("remove a node").remove(id_); }

void Node::set_label(std::string_view label) const { source("label a node").set_label(id_, label); }

std::string Node::label() const { return source("get a node's label").describe(id_).label; }

void* Node::native_node() const {
  backend::Graph& graph = source("get a native handle");
  graph.native();
  return graph.describe(id_).native;
}

namespace {

void write(backend::Graph& graph, const std::string& indent, std::string& out) {
  for (const backend::NodeId id : graph.nodes()) {
    const backend::Graph::NodeInfo node = graph.describe(id);
    std::string caption = to_string(node.type);
    if (node.kernel) caption += " " + node.kernel->description().name;
    if (!node.label.empty()) caption += "\n" + node.label;
    out += text("{}n{} [label={}];\n", indent, id.index, support::dot_string(caption));
    for (const backend::NodeId earlier : graph.neighbours(id, false)) {
      out += text("{}n{} -> n{};\n", indent, earlier.index, id.index);
    }
    for (std::size_t i = 0; i < node.bodies; ++i) {
      out +=
          text("{0}subgraph cluster_{1}_{2} {{\n{0}  b{1}_{2} [label=\"body {2}\", shape=plain];\n",
               indent, id.index, i);
      write(*graph.body(id, i), indent + "  ", out);
      out += text("{0}}}\n{0}n{1} -> b{1}_{2} [style=dashed];\n", indent, id.index, i);
    }
  }
}

}  // namespace

std::string Graph::to_dot() const {
  backend::Graph& graph = get("write a graph as DOT");
  std::string out = "digraph {\n  node [shape=box];\n";
  if (const std::string name = label(); !name.empty()) {
    out += text("  label={};\n", support::dot_string(name));
  }
  write(graph, "  ", out);
  return out + "}\n";
}

}  // namespace tenure
