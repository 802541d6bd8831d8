/// Graphs: capture, building, changes and replay.
#include "docstrings/graph.hpp"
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

/// `tenure.NodeChange`. Unlike the C++ class, it holds what it changes.
struct Change {
  Node node;
  Replayable executable{};
};

/// `tenure.GraphMemory`.
struct Allocation {
  GraphMemory memory;
  Tensor tensor;
};

// Each `apply` runs `action` on a `GraphPosition` or a `NodeChange`. A change adds no node.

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
          "kernel"_a, "grid"_a, "block"_a, "arguments"_a, "options"_a, doc::launch)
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
          "to"_a, "source"_a, nb::kw_only(), "retain"_a = nb::none(), doc::copy)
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
          "to"_a, "value"_a, nb::kw_only(), "retain"_a = nb::none(), doc::fill)
      .def(
          "call",
          [](const Self& self, nb::handle function, nb::handle retain) {
            std::function<void()> call = to_host_function(function);
            const EnqueueOptions options{Operands(any_stream).retained(retain)};
            return Result(submit(self, [&]<class To>(To&& to) {
              return std::forward<To>(to).call(std::move(call), options);
            }));
          },
          "function"_a, nb::kw_only(), "retain"_a = nb::none(), doc::call)
      .def(
          "record",
          [](const Self& self, const Event& event) {
            return Result(submit(
                self, [&]<class To>(To&& to) { return std::forward<To>(to).record(event); }));
          },
          "event"_a, doc::record)
      .def(
          "wait",
          [](const Self& self, const Event& event) {
            return Result(
                submit(self, [&]<class To>(To&& to) { return std::forward<To>(to).wait(event); }));
          },
          "event"_a, doc::wait)
      .def(
          "retain",
          [](const Self& self, nb::handle objects) {
            const Handle handle = Operands(any_stream).retained(objects);
            return Result(submit(
                self, [&]<class To>(To&& to) { return std::forward<To>(to).retain(handle); }));
          },
          "objects"_a, doc::retain);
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
  nb::class_<Change> change(module, "NodeChange", doc::node_change);
  change.def("set_argument", set_argument, "index"_a, "value"_a.none(), doc::set_argument);
  bind_vocabulary(change);

  nb::class_<Node>(module, "Node", doc::node)
      .def_prop_ro(
          "type", type_of, NoGil(),
          "What the node does, such as 'kernel' or 'copy'. Another library's may be 'other'.")
      .def_prop_ro("graph", &Node::graph,
                   "The graph, or the conditional's body, that the node is in.")
      .def_prop_ro(
          "kernel",
          [](const Node& self) {
            const Kernel kernel = self.kernel();
            return kernel ? std::optional(kernel) : std::nullopt;
          },
          NoGil(), "The node's kernel, or `None` unless it is a launch that went through Tenure.")
      .def_prop_rw("label", &Node::label, &Node::set_label, NoGil(), "A name for `Graph.to_dot`.")
      .def_prop_ro("body_count", &Node::body_count, NoGil(),
                   "The number of bodies, which is zero unless the node is a conditional.")
      .def("body", &Node::body, "index"_a = 0, NoGil(), doc::body)
      .def("dependencies", &Node::dependencies, NoGil(), doc::dependencies)
      .def("dependents", &Node::dependents, NoGil(), doc::dependents)
      .def("add_dependency", &Node::add_dependency, "earlier"_a, NoGil(), doc::add_dependency)
      .def("remove_dependency", &Node::remove_dependency, "earlier"_a, NoGil(),
           doc::remove_dependency)
      .def(
          "change", [](const Node& self) { return Change{self}; }, doc::change)
      .def("remove", &Node::remove, NoGil(), doc::remove)
      .def(
          "native",
          [](const Node& self) { return reinterpret_cast<std::uintptr_t>(self.native()); }, NoGil(),
          doc::node_native)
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
      nb::class_<Condition>(module, "Condition", doc::condition)
          .def("native", [](const Condition& self) { return self.native; }, doc::condition_native);
  nb::class_<Allocation>(module, "GraphMemory", doc::graph_memory)
      .def_prop_ro(
          "node", [](const Allocation& self) { return self.memory.node; },
          "The node that allocates the memory.")
      .def_prop_ro(
          "tensor", [](const Allocation& self) { return TensorObject::make(Tensor(self.tensor)); },
          "The memory, for the nodes between `node` and the node that frees it.");

  nb::class_<GraphPosition, Handle> position(module, "GraphPosition", doc::position);
  position.def("join", &GraphPosition::join, NoGil(), doc::join)
      .def("embed", &GraphPosition::embed, "child"_a, NoGil(), doc::embed)
      .def(
          "allocate",
          [](const GraphPosition& self, nb::handle shape, nb::handle dtype) {
            const Layout layout(to_dims(shape), to_dtype(dtype));
            const GraphMemory memory =
                without_gil([&] { return self.allocate(layout.span_bytes()); });
            return Allocation{memory, memory.buffer.view(layout)};
          },
          "shape"_a, "dtype"_a, doc::allocate)
      .def(
          "free",
          [](const GraphPosition& self, const Allocation& given) {
            return self.free(given.memory);
          },
          "memory"_a, NoGil(), doc::free)
      .def("run_if", &GraphPosition::run_if, "condition"_a, NoGil(), doc::run_if)
      .def("run_if_else", &GraphPosition::run_if_else, "condition"_a, NoGil(), doc::run_if_else)
      .def("run_while", &GraphPosition::run_while, "condition"_a, NoGil(), doc::run_while)
      .def("run_switch", &GraphPosition::run_switch, "condition"_a, "bodies"_a, NoGil(),
           doc::run_switch);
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

  nb::class_<Replayable, Handle>(module, "Executable", doc::executable)
      .def("upload", &Executable::upload, "stream"_a, NoGil(), doc::upload)
      .def(
          "update",
          [](const Replayable& self, const Graph& graph) {
            self.update(graph);
            self.written->is_stale = true;
          },
          "graph"_a, NoGil(), doc::update)
      .def(
          "change", [](const Replayable& self, const Node& node) { return Change{node, self}; },
          "node"_a, doc::executable_change)
      .def("set_enabled", &Executable::set_enabled, "node"_a, "enabled"_a, NoGil(),
           doc::set_enabled);

  nb::class_<Graph, GraphPosition>(module, "Graph", doc::graph)
      .def(nb::init<const Device&>(), "device"_a, NoGil(), doc::graph_init)
      .def_static(
          "adopt",
          [](const Device& device, std::uintptr_t native) {
            return Graph::adopt(device, to_pointer(native));
          },
          "device"_a, "native"_a, NoGil(), doc::adopt)
      .def_prop_ro("device", &Graph::device, "The device on which the graph runs.")
      .def("after", after, "nodes"_a, doc::after)
      .def("create_condition", &Graph::create_condition, "initial"_a = 0, NoGil(),
           doc::create_condition)
      .def("nodes", &Graph::nodes, NoGil(), doc::nodes)
      .def("clone", &Graph::clone, NoGil(), doc::clone)
      .def("find", &Graph::find, "original"_a, NoGil(), doc::find)
      .def(
          "instantiate", [](const Graph& self) { return Replayable{self.instantiate()}; }, NoGil(),
          doc::instantiate)
      .def("to_dot", &Graph::to_dot, NoGil(), doc::to_dot)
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
      .def_prop_ro("graph", &CaptureBlock::graph,
                   "The captured graph. Reading it raises `UsageError` until the block has ended "
                   "with no error.");

  bound_class<Stream>().def(
      "capture",
      [](const Stream& self, bool reuse) {
        return new CaptureBlock(self, {.reuse_memory = reuse});
      },
      nb::kw_only(), "reuse_memory"_a = false, nb::rv_policy::take_ownership,
      nb::keep_alive<0, 1>(), doc::capture);
}

}  // namespace tenure::python
