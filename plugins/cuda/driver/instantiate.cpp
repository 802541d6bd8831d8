/// Making executables, around two habits of the driver's. docs/design.md has the measurements.
module;
#include <cuda.h>

#include <cstddef>
#include <span>
#include <utility>
#include <vector>
module tenure_cuda.driver;

namespace tenure::cuda {
namespace {

constexpr const char* operation = "instantiate a graph";

void set_fill(FillNode fill, const CUDA_MEMSET_NODE_PARAMS& params) {
  // The node moves to whichever context is current.
  check(ContextScope(fill.context)->cuGraphMemsetNodeSetParams(fill.node, &params), operation);
}

CUgraphExec instantiate_as_it_is(CUgraph graph, unsigned long long flags) {
  CUgraphExec executable = nullptr;
  check(cu().cuGraphInstantiate(&executable, graph, flags), operation);
  return executable;
}

}  // namespace

CUDA_MEMSET_NODE_PARAMS fill_params(CUgraphNode node) {
  CUDA_MEMSET_NODE_PARAMS params{};
  check(cu().cuGraphMemsetNodeGetParams(node, &params), "inspect a fill node");
  return params;
}

/// Each small fill is instantiated as a large one, and then patched to its real size.
Instantiated instantiate(CUgraph graph, unsigned long long flags, std::span<const FillNode> fills,
                         CUdeviceptr scratch) {
  std::vector<std::pair<FillNode, CUDA_MEMSET_NODE_PARAMS>> small;
  for (const FillNode fill : fills) {
    if (const auto params = fill_params(fill.node); is_small(params)) {
      small.emplace_back(fill, params);
    }
  }
  if (small.empty()) return {instantiate_as_it_is(graph, flags), true};

  const auto restore = [&] {
    for (const auto& [fill, params] : small) set_fill(fill, params);
  };
  Undo restore_after_failure(restore);
  const CUDA_MEMSET_NODE_PARAMS large{.dst = scratch,
                                      .pitch = 0,
                                      .value = 0,
                                      .elementSize = 1,
                                      .width = scratch_bytes,
                                      .height = 1};
  for (const auto& each : small) set_fill(each.first, large);
  CUgraphExec executable = instantiate_as_it_is(graph, flags);
  Undo destroy([&] { cu().cuGraphExecDestroy(executable); });
  restore();
  restore_after_failure.dismiss();

  CUgraphExecUpdateResultInfo info{};
  const CUresult result = cu().cuGraphExecUpdate(executable, graph, &info);
  if (result != CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) check(result, operation);
  destroy.dismiss();
  if (result == CUDA_SUCCESS) return {executable, true};
  check(cu().cuGraphExecDestroy(executable), operation);
  return {instantiate_as_it_is(graph, flags), false};
}

void reserve_executables(CUcontext context, CUdeviceptr scratch, std::size_t count) {
  std::vector<CUgraphExec> executables(count);
  const RelaxedScope api(context);
  CUgraph graph = nullptr;
  if (api->cuGraphCreate(&graph, 0) != CUDA_SUCCESS) return;
  CUgraphNodeParams params = params_of({backend::Fill{pointer(scratch), 0, 1, 1}, {}}, context);
  CUgraphNode node = nullptr;
  std::size_t made = 0;
  if (api->cuGraphAddNode(&node, graph, nullptr, nullptr, 0, &params) == CUDA_SUCCESS) {
    while (made < count && api->cuGraphInstantiate(&executables[made], graph, 0) == CUDA_SUCCESS) {
      ++made;
    }
  }
  for (CUgraphExec each : std::span(executables).first(made)) api->cuGraphExecDestroy(each);
  api->cuGraphDestroy(graph);
}

}  // namespace tenure::cuda
