/// Graphs: capture, building, changes and replay.
#include "api.hpp"

import tenure.graph;

namespace tenure::python {
namespace {

/// What `with stream.capture()` gives.
class CaptureBlock {
 public:
  CaptureBlock(Stream stream, CaptureOptions options) noexcept
      : stream_(std::move(stream)), options_(options) {}
  CaptureBlock(const CaptureBlock&) = delete;
  CaptureBlock& operator=(const CaptureBlock&) = delete;

  void enter() {
    if (capture_) throw UsageError("begin a capture: this one has already begun");
    graph_ = {};
    capture_.emplace(without_gil([&] { return Capture(stream_, options_); }));
  }

  void exit(bool failed) {
    std::optional<Capture> capture = std::exchange(capture_, std::nullopt);
    if (!capture) throw UsageError("end a capture: it has not begun");
    graph_ = without_gil([&] {
      Capture ending = std::move(*capture);
      return failed ? Graph() : ending.end();
    });
  }

  [[nodiscard]] Graph graph() const {
    if (!graph_) {
      throw UsageError("get a capture's graph: its `with` block must first end without an error");
    }
    return graph_;
  }

 private:
  Stream stream_;
  CaptureOptions options_;
  std::optional<Capture> capture_;
  Graph graph_;
};

/// The tensors of PyTorch's that an executable is known to write.
struct WrittenTensors {
  /// A list of weak references.
  Held list;
  /// Set after each change of the executable, with or without the GIL.
  std::atomic<bool> is_stale{true};
};

/// `tenure.Executable`.
struct Replayable : Executable {
  std::shared_ptr<WrittenTensors> written = std::make_shared<WrittenTensors>();
};

nb::list find_written_tensors(const Executable& executable) {
  const backend::GraphAccesses all =
      without_gil([&] { return to_launchable(executable).accesses(); });
  nb::list found;
  std::span<const backend::Access> rest = all.accesses;
  for (const auto [kernel, count] : all.nodes) {
    for (const backend::Access& access : rest.first(count)) {
      PyObject* tensor = detail::torch::Storage::tensor_of(access.owner);
      const int index = access.extent.argument;
      const Parameter* parameter =
          kernel != nullptr && index >= 0 ? kernel->description().parameter(index) : nullptr;
      if (tensor != nullptr && is_known_write(access.extent.mode, parameter))
        found.append(nb::weakref(nb::handle(tensor)));
    }
    rest = rest.subspan(count);
  }
  return found;
}

/// `tenure.NodeChange`. Unlike C++'s it holds what it changes.
struct Change {
  Node node;
  Replayable executable{};
};

/// `tenure.GraphMemory`.
struct Allocation {
  GraphMemory memory;
  Tensor tensor;
};

// Each runs `action` on what takes the vocabulary. A change adds no node.

template <class Action>
Node apply(const GraphPosition& position, const Action& action) {
  return action(position);
}

template <class Action>
Node apply(const Change& change, const Action& action) {
  change.executable ? action(change.executable.change(change.node)) : action(change.node.change());
  change.executable.written->is_stale = true;
  return {};
}

template <class Self, class Action>
auto submit(const Self& self, const Action& action) {
  return without_gil([&] { return python::apply(self, action); });
}

/// A graph may be replayed on any stream, so its tensors are made ready for all.
template <class Self, class... Base>
void bind_vocabulary(nb::class_<Self, Base...>& type) {
  using Result = std::conditional_t<std::same_as<Self, Change>, void, Node>;
  type.def(
          "launch",
          [](const Self& self, const Kernel& kernel, nb::handle grid, nb::handle block,
             const nb::args& arguments, const nb::kwargs& keywords) {
            Operands operands(any_stream);
            LaunchOptions options{.grid = to_dim3(grid), .block = to_dim3(block)};
            for (const auto [key, value] : keywords)
              set_launch_option(options, key, value, operands);
            std::vector<PyObject*> values;
            for (const nb::handle value : arguments) values.push_back(value.ptr());
            Arguments list;
            add_arguments(list, kernel, values, operands);
            return Result(submit(self, [&]<class To>(To&& to) {
              return std::forward<To>(to).launch(kernel, options, list);
            }));
          },
          "kernel"_a, "grid"_a, "block"_a, "arguments"_a, "options"_a,
          "A kernel, with the arguments and options of `Stream.launch`.")
      .def(
          "copy",
          [](const Self& self, nb::handle object, nb::handle from, nb::handle retain) {
            Operands operands(any_stream);
            const Tensor target = operands.tensor(object);
            const Tensor source = operands.tensor(from);
            const EnqueueOptions options{operands.retained(retain)};
            return Result(submit(self, [&]<class To>(To&& to) {
              return std::forward<To>(to).copy(target, source, options);
            }));
          },
          "to"_a, "source"_a, nb::kw_only(), "retain"_a = nb::none(), "A copy, as `Stream.copy`.")
      .def(
          "fill",
          [](const Self& self, nb::handle object, nb::handle value, nb::handle retain) {
            Operands operands(any_stream);
            const Tensor target = operands.tensor(object);
            const EnqueueOptions options{operands.retained(retain)};
            Node node;
            with_element(target, value, [&](std::span<const std::byte> bytes, DType dtype) {
              node = python::apply(self, [&]<class To>(To&& to) {
                return std::forward<To>(to).fill_bytes(target, bytes, dtype, options);
              });
            });
            return Result(node);
          },
          "to"_a, "value"_a, nb::kw_only(), "retain"_a = nb::none(), "A fill, as `Stream.fill`.")
      .def(
          "call",
          [](const Self& self, nb::handle function, nb::handle retain) {
            std::function<void()> call = to_host_function(function);
            const EnqueueOptions options{Operands(any_stream).retained(retain)};
            return Result(submit(self, [&]<class To>(To&& to) {
              return std::forward<To>(to).call(std::move(call), options);
            }));
          },
          "function"_a, nb::kw_only(), "retain"_a = nb::none(), "A host call, as `Stream.call`.")
      .def(
          "record",
          [](const Self& self, const Event& event) {
            return Result(submit(
                self, [&]<class To>(To&& to) { return std::forward<To>(to).record(event); }));
          },
          "event"_a, "A record of an event, which work outside the graph can wait for.")
      .def(
          "wait",
          [](const Self& self, const Event& event) {
            return Result(
                submit(self, [&]<class To>(To&& to) { return std::forward<To>(to).wait(event); }));
          },
          "event"_a, "A wait for an event's latest record.")
      .def(
          "retain",
          [](const Self& self, nb::handle objects) {
            const Handle handle = Operands(any_stream).retained(objects);
            return Result(submit(
                self, [&]<class To>(To&& to) { return std::forward<To>(to).retain(handle); }));
          },
          "objects"_a, "An empty node that keeps tensors or handles alive.");
}

void set_argument(const Change& self, std::size_t index, nb::handle value) {
  const Kernel kernel = without_gil([&] { return self.node.kernel(); });
  if (!kernel) {
    throw UsageError("change an argument: the node is not a launch that went through Tenure");
  }
  const Signature* signature = kernel.signature();
  if (signature != nullptr && index >= signature->size()) {
    throw UsageError(text("change an argument of '{}': there is no argument {}; it takes {}",
                          kernel.name(), index, signature->size()));
  }
  Operands operands(any_stream);
  Arguments list;
  add_argument(list, value, parameter_for(kernel, index), operands);
  submit(self, [&](const NodeChange&& to) { std::move(to).set_argument(index, list); });
}

const char* type_of(const Node& node) {
  constexpr std::array names{"kernel", "copy",  "fill",     "call", "record",      "wait",
                             "empty",  "child", "allocate", "free", "conditional", "other"};
  static_assert(names.size() == static_cast<std::size_t>(NodeType::other) + 1);
  return names.at(static_cast<std::size_t>(node.type()));
}

void bind_node(nb::module_& module) {
  nb::class_<Change> change(
      module, "NodeChange",
      "Gives a node another operation of the same type. What it used before is let go.");
  change.def("set_argument", set_argument, "index"_a, "value"_a.none(),
             "Replaces one argument of a kernel. A bare number follows `node.kernel`'s signature.");
  bind_vocabulary(change);

  nb::class_<Node>(module, "Node", "A node of a graph, which it keeps alive.")
      .def_prop_ro("type", type_of, NoGil(),
                   "'kernel', 'copy', 'fill', 'call', 'record', 'wait', 'empty', 'child',\n"
                   "'allocate', 'free', 'conditional' or, if another library added it, 'other'.")
      .def_prop_ro("graph", &Node::graph, "The graph or body that it is in.")
      .def_prop_ro(
          "kernel",
          [](const Node& self) {
            const Kernel kernel = self.kernel();
            return kernel ? std::optional(kernel) : std::nullopt;
          },
          NoGil(), "None unless it is a launch that went through Tenure.")
      .def_prop_rw("label", &Node::label, &Node::set_label, NoGil(), "A name for `Graph.to_dot`.")
      .def_prop_ro("body_count", &Node::body_count, NoGil(), "Zero unless it is a conditional.")
      .def("body", &Node::body, "index"_a = 0, NoGil(), "A conditional's body, to add nodes to.")
      .def("dependencies", &Node::dependencies, NoGil(), "The nodes that it directly follows.")
      .def("dependents", &Node::dependents, NoGil(), "The nodes that directly follow it.")
      .def("add_dependency", &Node::add_dependency, "earlier"_a, NoGil(),
           "Makes it follow `earlier`. Raises UsageError if that would close a cycle.")
      .def("remove_dependency", &Node::remove_dependency, "earlier"_a, NoGil(), "Removes an edge.")
      .def(
          "change", [](const Node& self) { return Change{self}; },
          "Changes what it does. Executables and clones that were made before keep what they had.")
      .def("remove", &Node::remove, NoGil(), "Removes it and its edges, and lets go of its uses.")
      .def(
          "native",
          [](const Node& self) { return reinterpret_cast<std::uintptr_t>(self.native()); }, NoGil(),
          "The CUgraphNode. It counts as giving out the graph's native handle.")
      .def(
          "__eq__", [](const Node& self, const Node& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const Node& self) { return tenure::detail::hash_of(self); })
      .def("__repr__", [](nb::pointer_and_handle<Node> self) {
        std::string details;
        try {
          without_gil([&] {
            details = type_of(*self.p);
            if (const Kernel kernel = self.p->kernel()) details += " " + kernel.name();
          });
        } catch (const UsageError&) {
          return nb::str("<tenure.Node, removed>");
        }
        return describe(self.h, details);
      });
}

void bind_position(nb::module_& module) {
  condition_type =
      nb::class_<Condition>(
          module, "Condition",
          "Decides a conditional node. Pass it to a kernel of the same graph, which takes a\n"
          "cudaGraphConditionalHandle (uint64 in a signature) and calls cudaGraphSetConditional.")
          .def(
              "native", [](const Condition& self) { return self.native; },
              "The CUgraphConditionalHandle, for a struct.");
  nb::class_<Allocation>(
      module, "GraphMemory",
      "Memory that exists between two nodes of a replay, for the graph's nodes alone.")
      .def_prop_ro(
          "node", [](const Allocation& self) { return self.memory.node; }, "What allocates it.")
      .def_prop_ro(
          "tensor", [](const Allocation& self) { return TensorObject::make(Tensor(self.tensor)); },
          "For the nodes between `node` and the one that frees it.");

  nb::class_<GraphPosition, Handle> position(
      module, "GraphPosition",
      "Where new nodes go: the end of a Graph, or what `Graph.after` gives.");
  position.def("join", &GraphPosition::join, NoGil(), "A node that only orders others.")
      .def("embed", &GraphPosition::embed, "child"_a, NoGil(),
           "A copy of `child` as it is now, as one node.")
      .def(
          "allocate",
          [](const GraphPosition& self, nb::handle shape, nb::handle dtype) {
            const Layout layout(to_dims(shape), to_dtype(dtype));
            const GraphMemory memory =
                without_gil([&] { return self.allocate(layout.span_bytes()); });
            return Allocation{memory, memory.buffer.view(layout)};
          },
          "shape"_a, "dtype"_a, "A node that allocates memory, which this graph must also free.")
      .def(
          "free",
          [](const GraphPosition& self, const Allocation& given) {
            return self.free(given.memory);
          },
          "memory"_a, NoGil(), "A node that frees what `allocate` gave.")
      .def("run_if", &GraphPosition::run_if, "condition"_a, NoGil(),
           "A node that runs its `body()` if the condition is not zero.")
      .def("run_if_else", &GraphPosition::run_if_else, "condition"_a, NoGil(),
           "A node that runs `body(0)` if the condition is not zero, and otherwise `body(1)`.")
      .def("run_while", &GraphPosition::run_while, "condition"_a, NoGil(),
           "A node that runs its `body()` for as long as the condition is not zero.")
      .def("run_switch", &GraphPosition::run_switch, "condition"_a, "bodies"_a, NoGil(),
           "A node that runs the body that the condition numbers, if there is one.");
  bind_vocabulary(position);
}

GraphPosition after(const Graph& self, const nb::args& earlier) {
  std::vector<Node> nodes;
  for (const nb::handle node : earlier) {
    if (!nb::isinstance<Node>(node)) {
      detail::refuse_type("after: give nodes, as in after(a, b) or after(*nodes), not %R",
                          node.ptr());
    }
    nodes.push_back(nb::cast<const Node&>(node));
  }
  return self.after(nodes);
}

}  // namespace

bool try_replay(const Stream& stream, nb::handle object) {
  const Replayable* executable = nullptr;
  if (!nb::try_cast(object, executable, false) || executable == nullptr) return false;
  without_gil([&] { stream.launch(static_cast<const Executable&>(*executable)); });
  if (detail::loaded_module("torch") == nullptr) return true;
  WrittenTensors& written = *executable->written;
  if (written.is_stale.exchange(false) || !written.list)
    written.list = hold(find_written_tensors(*executable));
  for (const nb::handle reference : nb::borrow<nb::list>(written.list.get())) {
    if (const nb::object tensor = reference(); !tensor.is_none())
      detail::torch::note_write(tensor.ptr());
  }
  return true;
}

void bind_graph(nb::module_& module) {
  bind_node(module);
  bind_position(module);

  nb::class_<Replayable, Handle>(
      module, "Executable",
      "A graph that is ready for `stream.launch(executable)`. Changes affect later replays only.")
      .def("upload", &Executable::upload, "stream"_a, NoGil(),
           "Does the first replay's set-up ahead of time.")
      .def(
          "update",
          [](const Replayable& self, const Graph& graph) {
            self.update(graph);
            self.written->is_stale = true;
          },
          "graph"_a, NoGil(),
          "Takes all arguments from a graph of the same shape, and lets go of the old ones.")
      .def(
          "change", [](const Replayable& self, const Node& node) { return Change{node, self}; },
          "node"_a, "Changes what a node of the graph that was instantiated does here.")
      .def("set_enabled", &Executable::set_enabled, "node"_a, "enabled"_a, NoGil(),
           "A disabled kernel, copy or fill does nothing, but keeps its arguments.");

  nb::class_<Graph, GraphPosition>(
      module, "Graph",
      "Work that is described once and replayed. It keeps what its nodes use.\n\n"
      "A new node runs after all the nodes so far, unless it is added through `after`.")
      .def(nb::init<const Device&>(), "device"_a, NoGil(), "An empty graph for a GPU.")
      .def_static(
          "adopt",
          [](const Device& device, std::uintptr_t native) {
            return Graph::adopt(device, to_pointer(native));
          },
          "device"_a, "native"_a, NoGil(), "Takes a CUgraph over, also if this raises.")
      .def_prop_ro("device", &Graph::device, "Where it runs.")
      .def("after", after, "nodes"_a,
           "Each node that is added through the result follows exactly these nodes.")
      .def("create_condition", &Graph::create_condition, "initial"_a = 0, NoGil(),
           "A value for exactly one conditional node. Each replay starts with `initial`.")
      .def("nodes", &Graph::nodes, NoGil(), "Its nodes, without those of bodies and children.")
      .def("clone", &Graph::clone, NoGil(), "A copy that can be changed on its own.")
      .def("find", &Graph::find, "original"_a, NoGil(),
           "In a clone, the copy of a node of the original.")
      .def(
          "instantiate", [](const Graph& self) { return Replayable{self.instantiate()}; }, NoGil(),
          "Makes it ready to replay. Later changes to the graph do not affect the result.")
      .def("to_dot", &Graph::to_dot, NoGil(), "For Graphviz, with kernel names and labels.")
      .def("__repr__", [](nb::pointer_and_handle<Graph> self) {
        const std::size_t count = without_gil([&] { return self.p->nodes().size(); });
        return describe(self.h, text("of {} node{} on {}", count, count == 1 ? "" : "s",
                                     to_string(self.p->device().place())));
      });

  nb::class_<CaptureBlock>(
      module, "Capture",
      "The context manager of `Stream.capture`. An exception in its block discards the work.")
      .def("__enter__",
           [](nb::pointer_and_handle<CaptureBlock> self) {
             self.p->enter();
             return nb::borrow(self.h);
           })
      .def(
          "__exit__",
          [](CaptureBlock& self, nb::handle type, nb::handle /*value*/, nb::handle /*trace*/) {
            self.exit(!type.is_none());
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def_prop_ro("graph", &CaptureBlock::graph, "What was captured, once the block has ended.");

  bound_class<Stream>().def(
      "capture",
      [](const Stream& self, bool reuse) {
        return new CaptureBlock(self, {.reuse_memory = reuse});
      },
      nb::kw_only(), "reuse_memory"_a = false, nb::rv_policy::take_ownership,
      nb::keep_alive<0, 1>(),
      "In the `with` block, the stream's work goes into a graph instead of running.\n\n"
      "With `reuse_memory`, what the block allocates and drops serves its later allocations.");
}

}  // namespace tenure::python
