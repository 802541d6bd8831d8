/// Capture and replay.
#include "binding.hpp"

namespace tenure::python {
namespace {

/// What `with stream.capture()` gives.
class CaptureBlock {
 public:
  explicit CaptureBlock(Stream stream) noexcept : stream_(std::move(stream)) {}
  CaptureBlock(const CaptureBlock&) = delete;
  CaptureBlock& operator=(const CaptureBlock&) = delete;

  void enter() {
    if (capture_) throw UsageError("begin a capture: this one has already begun");
    graph_ = {};
    capture_.emplace(without_gil([&] { return Capture(stream_); }));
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
  std::optional<Capture> capture_;
  Graph graph_;
};

}  // namespace

void bind_graph(nb::module_& module) {
  nb::class_<Executable, Handle>(module, "Executable")
      .def(
          "upload",
          [](const Executable& self, const Stream& stream) {
            without_gil([&] { self.upload(stream); });
          },
          "stream"_a)
      .def(
          "update",
          [](const Executable& self, const Graph& graph) {
            without_gil([&] { self.update(graph); });
          },
          "graph"_a);

  nb::class_<Graph, Handle>(module, "Graph")
      .def("instantiate",
           [](const Graph& self) { return without_gil([&] { return self.instantiate(); }); })
      .def("to_dot", [](const Graph& self) { return without_gil([&] { return self.to_dot(); }); });

  nb::class_<CaptureBlock>(module, "Capture")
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
      .def_prop_ro("graph", &CaptureBlock::graph);

  nb::borrow<nb::class_<Stream>>(nb::type<Stream>())
      .def(
          "capture", [](const Stream& self) { return new CaptureBlock(self); },
          nb::rv_policy::take_ownership, nb::keep_alive<0, 1>());
}

}  // namespace tenure::python
