/// Capturing one call of a library, and deciding whether the result is safe to replay.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

constexpr const char* operation = "capture an invoked function";

CUcontext context_of(backend::Gpu& gpu) { return static_cast<CUcontext>(gpu.native()); }

/// The stream's context must be current.
CUgraph capture(CUstream stream, backend::Foreign call) {
  // The mode is relaxed, so that a library may allocate or load code at its first call.
  check(cu().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), operation);
  CUgraph graph = nullptr;
  Undo discard([&] {
    if (cu().cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) cu().cuGraphDestroy(graph);
  });
  call.enqueue(call.context, stream);
  discard.dismiss();
  if (cu().cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) return graph;
  refuse(operation, "it makes a call that is illegal in a capture, such as a wait for the stream");
}

}  // namespace

std::optional<Operand> Operand::at(const void* data, backend::Gpu& gpu) {
  std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                   CU_POINTER_ATTRIBUTE_CONTEXT};
  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  unsigned long long allocation = 0;
  CUcontext home = nullptr;
  std::array<void*, asked.size()> answers{&type, &managed, &ordinal, &allocation,
                                          static_cast<void*>(&home)};
  const CUresult result =
      ContextScope(context_of(gpu))
          ->cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address(data));
  if (result != CUDA_SUCCESS || managed != 0) return std::nullopt;
  const bool on_host = type == CU_MEMORYTYPE_HOST;
  if (!on_host && (type != CU_MEMORYTYPE_DEVICE || ordinal != gpu.place().ordinal))
    return std::nullopt;
  return Operand{.on_host = on_host, .mapped = home == nullptr, .allocation = allocation};
}

CaptureStream::CaptureStream(CUcontext context) : context_(context) {
  check(RelaxedScope(context)->cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, 0),
        operation);
}

CaptureStream::~CaptureStream() {
  release_quietly(
      [this] { check(RelaxedScope(context_)->cuStreamDestroy(stream_), "destroy a stream"); });
}

void launch_once(backend::Gpu& gpu, CUgraph graph, CUstream queue) {
  const NativeExecutable executable(gpu, graph, 0, {});
  check(cu().cuGraphLaunch(executable.get(), queue), "launch an invoked function's work");
}

CapturedCall::CapturedCall(backend::Gpu& gpu, const CaptureStream& stream, backend::Foreign call)
    : gpu_(gpu) {
  const detail::EnqueueScope no_use_of_tenure;
  const ContextScope api(context_of(gpu));
  graph_ = capture(stream.get(), call);
  Undo destroy([this] { destroy_graph(graph_, context_of(gpu_)); });
  inspect();
  if (allocates()) spare_ = capture(stream.get(), call);
  destroy.dismiss();
}

CapturedCall::~CapturedCall() {
  for (CUgraph graph : {graph_, spare_}) destroy_graph(graph, context_of(gpu_));
}

void CapturedCall::inspect() {
  std::unordered_map<CUgraphNode, std::uint64_t> positions;
  const std::vector<CUgraphNode> nodes = nodes_of(graph_);
  for (CUgraphNode node : nodes) positions.emplace(node, positions.size());
  for (CUgraphNode node : nodes) {
    inspect(node);
    const Edges edges = edges_of(node, false);
    for (std::size_t i = 0; i < edges.nodes.size(); ++i) {
      add_to_shape(positions.at(edges.nodes[i]));
      add_to_shape(std::bit_cast<std::uint64_t>(edges.data[i]));
    }
  }
  is_empty_ = nodes.empty();
  if (own_memory_.size() != frees_)
    refuse(operation, "it must free all the memory that it allocates, and no other memory");
  if (allocates()) require_driver(12090, "a captured call that allocates memory");
}

/// Checks one node, and adds to the shape whatever the driver would refuse to patch, or would patch
/// wrongly: see `PatchLimits`.
void CapturedCall::inspect(CUgraphNode node) {
  const NodeType type = type_of(node);
  add_to_shape(static_cast<std::uint64_t>(type));
  if (type == NodeType::kernel) {
    add_to_shape(address(kernel_params(node).func));
    if (!gpu_.properties().has_clusters) return;
    for (const unsigned blocks : cluster_attribute(node)) add_to_shape(blocks);
  } else if (type == NodeType::fill) {
    const CUDA_MEMSET_NODE_PARAMS fill = fill_params(node);
    bind(pointer(fill.dst));
    add_to_shape(fill.elementSize);
    add_to_shape(fill.height);
    if (fill.elementSize == 2 || fill.height != 1) add_to_shape(fill.width);
  } else if (type == NodeType::copy) {
    CUDA_MEMCPY3D copy{};
    check(cu().cuGraphMemcpyNodeGetParams(node, &copy), operation);
    bind(copy.dstMemoryType == CU_MEMORYTYPE_HOST ? copy.dstHost : pointer(copy.dstDevice));
    bind(copy.srcMemoryType == CU_MEMORYTYPE_HOST ? copy.srcHost : pointer(copy.srcDevice));
  } else if (type == NodeType::allocate) {
    CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
    check(cu().cuGraphMemAllocNodeGetParams(node, &allocation), operation);
    own_memory_.push_back({pointer(allocation.dptr), allocation.bytesize});
  } else if (type == NodeType::free) {
    ++frees_;
  } else if (type != NodeType::empty) {
    // A host call, for example, may free its own argument, and so can run only once.
    throw UsageError(text("{}: its work has a node of type '{}', which may not be safe to replay",
                          operation, to_string(type)));
  }
}

void CapturedCall::bind(const void* data) {
  const auto holds = [data](MemoryRange own) {
    return address(data) - address(own.address) < own.bytes;
  };
  if (std::ranges::any_of(own_memory_, holds)) return;
  const std::optional<Operand> operand = Operand::at(data, gpu_);
  // A direct call reads ordinary host memory at once, so that memory may be gone by the replay.
  if (!operand)
    refuse(operation, "it copies or fills memory that is neither the device's nor pinned");
  copies_host_memory_ |= operand->on_host;
  add_to_shape((operand->mapped ? 1 : 0) + (operand->on_host ? 2 : 0));
  bindings_.push_back({data, operand->allocation});
}

std::size_t CapturedCall::allocated_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const MemoryRange own : own_memory_) bytes += own.bytes;
  return bytes;
}

void CapturedCall::add_to_shape(std::uint64_t word) noexcept { shape_ = mix(shape_, word); }

bool CapturedCall::is_usable() const {
  if (allocates() && (graph_ == nullptr || spare_ == nullptr)) return false;
  return std::ranges::all_of(bindings_, [this](Binding binding) {
    const std::optional<Operand> now = Operand::at(binding.address, gpu_);
    return now && now->allocation == binding.allocation;
  });
}

void CapturedCall::identify(CallKey key, const backend::Invocation& invocation) noexcept {
  // A library may unload its kernels when a handle is destroyed, and other kernels may then get
  // their addresses. So the call's handles are part of its shape.
  for (const backend::Argument& argument : invocation.arguments) {
    if (argument.is_handle())
      add_to_shape(detail::version_of(*argument.owner) >> detail::version_bits);
  }
  identity_ = {mix(key[0], shape_), key[1]};
  for (const Binding binding : bindings_) identity_[0] = mix(identity_[0], binding.allocation);
  if (allocates()) shape_ = mix(identity_[0], identity_[1]);
}

CUgraphNode CapturedCall::add_to(CUgraph graph, std::span<const CUgraphNode> after) {
  CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_GRAPH);
  params.graph.graph = graph_;
  if (allocates()) params.graph.ownership = CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;
  CUgraphNode node = nullptr;
  check(cu().cuGraphAddNode(&node, graph, after.empty() ? nullptr : after.data(), nullptr,
                            after.size(), &params),
        "add an invoked function's work");
  if (allocates()) graph_ = nullptr;
  return node;
}

void CapturedCall::patch(CUgraphExec executable, CUgraphNode node) const {
  check(cu().cuGraphExecChildGraphNodeSetParams(executable, node, graph_), "change a node");
}

void CapturedCall::launch(CUstream queue) {
  const Undo use_up([this] { destroy_graph(std::exchange(spare_, nullptr), context_of(gpu_)); });
  launch_once(gpu_, allocates() ? spare_ : graph_, queue);
}

}  // namespace tenure::cuda
