#include <cuda.h>

#include <string>

import tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

GraphKinds register_kinds(backend::Registrar& registrar) {
  // The driver lets a running executable be destroyed, so the first three kinds need not wait for
  // work.
  return {.graph = registrar.kind("graph", {.release = Release::at_drop}),
          .table = registrar.kind("graph.nodes", {.release = Release::at_drop}),
          .executable = registrar.kind("graph.executable", {.release = Release::at_drop}),
          .capture = registrar.kind("graph.capture"),
          .memory = registrar.kind("graph.memory", {.recorded_only = true}),
          .batch = registrar.kind("graph.batch", {.may_wait = true}),
          .retired = registrar.kind("graph.retired", {.release = Release::when_idle}),
          .cleanup = registrar.kind("graph.cleanup", {.may_wait = true})};
}

GraphDevice graph_device(const GraphKinds& kinds, Owner& service, backend::Device& device) {
  return {.kinds = kinds,
          .origin = Group{Handle::share(service), Handle::share(device)},
          .device = &device.gpu("use a graph"),
          .context = static_cast<CUcontext>(device.native())};
}

class Batches final : public backend::Batches {
 public:
  Batches(backend::Registrar& registrar, const GraphKinds& kinds)
      : backend::Batches(registrar), kinds_(kinds) {}

  void prepare(backend::Gpu& gpu) override { reserve_executables(gpu); }

  Ref<backend::BatchRecorder> create_recorder(backend::Gpu& gpu) override {
    return make_batch_recorder(graph_device(kinds_, *this, gpu));
  }

 private:
  GraphKinds kinds_;
};

class Graphs final : public backend::Graphs {
 public:
  Graphs(backend::Registrar& registrar, const GraphKinds& kinds)
      : backend::Graphs(registrar), kinds_(kinds) {}

  std::string problem() override { return driver_problem(); }

  Ref<backend::Graph> create(backend::Device& device, void* native) override {
    auto* graph = static_cast<CUgraph>(native);
    auto* context = static_cast<CUcontext>(device.native());
    if (graph == nullptr) check(RelaxedScope(context)->cuGraphCreate(&graph, 0), "create a graph");
    Undo destroy([&] { destroy_graph(graph, context); });
    const Ref<NodeTable> table = make_owner<NodeTable>(graph_device(kinds_, *this, device));
    table->scopes[0] = {.graph = graph, .stale = native != nullptr};
    table->exposed = table->has_user_objects = native != nullptr;
    if (table->exposed) ++table->copies->exposed;
    destroy.dismiss();
    return make_graph(table);
  }

  Ref<backend::GraphCapture> create_capture(backend::Stream& stream, bool reuse_memory) override {
    return make_capture(graph_device(kinds_, *this, stream.device()), stream, reuse_memory);
  }

 private:
  GraphKinds kinds_;
};

}  // namespace
}  // namespace tenure::cuda

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "graph", .install = [](tenure::backend::Registrar& registrar) {
        const tenure::cuda::GraphKinds kinds = tenure::cuda::register_kinds(registrar);
        registrar.provide<tenure::cuda::Graphs>("graph.cuda", kinds);
        registrar.provide<tenure::cuda::Batches>("batch.cuda", kinds);
      }};
  return &manifest;
}
