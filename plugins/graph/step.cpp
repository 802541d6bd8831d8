/// Packing a command into a step, storing the step for a node, and passing it to the driver.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/overloaded.hpp"
#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

using ArgumentPointers = boost::container::small_vector<void*, 32>;

/// In the order of `NodeType`.
constexpr std::array native_types{
    CU_GRAPH_NODE_TYPE_KERNEL,   CU_GRAPH_NODE_TYPE_MEMCPY,       CU_GRAPH_NODE_TYPE_MEMSET,
    CU_GRAPH_NODE_TYPE_HOST,     CU_GRAPH_NODE_TYPE_EVENT_RECORD, CU_GRAPH_NODE_TYPE_WAIT_EVENT,
    CU_GRAPH_NODE_TYPE_EMPTY,    CU_GRAPH_NODE_TYPE_GRAPH,        CU_GRAPH_NODE_TYPE_MEM_ALLOC,
    CU_GRAPH_NODE_TYPE_MEM_FREE, CU_GRAPH_NODE_TYPE_CONDITIONAL};

Dim3 widen(std::array<unsigned, 3> size) noexcept { return {size[0], size[1], size[2]}; }

template <class Pointers>
void point_at_arguments(Step& step, Pointers& pointers) {
  pointers.clear();
  for (const std::size_t offset : step.kernel->description().parameter_offsets) {
    pointers.push_back(step.arguments() + offset);
  }
}

/// Give either the arguments' `pointers`, or `packed` launch parameters.
CUDA_KERNEL_NODE_PARAMS launch_params(const Step& step, void** pointers, void** packed) noexcept {
  const auto& [grid, block, shared_bytes] = step.shape;
  return {static_cast<CUfunction>(step.form.function),
          grid[0],
          grid[1],
          grid[2],
          block[0],
          block[1],
          block[2],
          static_cast<unsigned>(shared_bytes),
          pointers,
          packed,
          nullptr,
          nullptr};
}

/// Returns the driver's parameters for any step but a launch.
CUgraphNodeParams node_params(const Step& step, CUcontext context) {
  if (step.type() == NodeType::other)
    throw UsageError(
        "add a node: another library's work can only be captured; use invoke, or enqueue it in a "
        "capture");
  CUgraphNodeParams params = blank_params(native_types.at(static_cast<std::size_t>(step.type())));
  const Step::Operands& operands = step.operands;
  if (step.type() == NodeType::copy) {
    CUDA_MEMCPY3D& bytes = params.memcpy.copyParams;
    params.memcpy.copyCtx = context;
    bytes.srcMemoryType = bytes.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    bytes.srcDevice = operands.from;
    bytes.dstDevice = address(operands.to);
    bytes.WidthInBytes = operands.count;
    bytes.Height = bytes.Depth = 1;
  } else if (step.type() == NodeType::fill) {
    params.memset = {.dst = address(operands.to),
                     .pitch = 0,
                     .value = static_cast<unsigned>(operands.from),
                     .elementSize = step.form.operands,
                     .width = operands.count,
                     .height = 1,
                     .ctx = context};
  } else if (step.type() == NodeType::call) {
    params.host = {backend::HostCall::run, operands.to};
  } else if (step.type() == NodeType::record) {
    params.eventRecord.event = static_cast<CUevent>(operands.to);
  } else if (step.type() == NodeType::wait) {
    params.eventWait.event = static_cast<CUevent>(operands.to);
  }
  return params;
}

CUresult patch_launch(CUgraphExec executable, CUgraphNode node, Step& step) {
  // Packed arguments are faster for the driver. But other code can read a graph's arguments back,
  // and expects an array of pointers. A cooperative launch has no packed form.
  std::size_t bytes = step.kernel->description().parameter_bytes;
  if (executable != nullptr && bytes != 0 && !step.form.attributes.cooperative) {
    std::array<void*, 5> packed{CU_LAUNCH_PARAM_BUFFER_POINTER, step.arguments(),
                                CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
    const CUDA_KERNEL_NODE_PARAMS params = launch_params(step, nullptr, packed.data());
    return cu().cuGraphExecKernelNodeSetParams(executable, node, &params);
  }
  ArgumentPointers pointers;
  point_at_arguments(step, pointers);
  const CUDA_KERNEL_NODE_PARAMS params = launch_params(step, pointers.data(), nullptr);
  return executable != nullptr ? cu().cuGraphExecKernelNodeSetParams(executable, node, &params)
                               : cu().cuGraphKernelNodeSetParams(node, &params);
}

void set_fill(FillNode fill, const CUDA_MEMSET_NODE_PARAMS& params) {
  // The node moves to whichever context is current.
  check(ContextScope(fill.context)->cuGraphMemsetNodeSetParams(fill.node, &params),
        "instantiate a graph");
}

}  // namespace

NodeType type_of(const backend::Command& command) noexcept {
  // In the order of the variant.
  constexpr std::array types{NodeType::empty, NodeType::kernel, NodeType::copy,
                             NodeType::fill,  NodeType::call,   NodeType::record,
                             NodeType::wait,  NodeType::other,  NodeType::other};
  static_assert(types.size() == std::variant_size_v<decltype(command.operation)>);
  return types[command.operation.index()];
}

NodeType type_of(CUgraphNode node) {
  CUgraphNodeType native{};
  check(cu().cuGraphNodeGetType(node, &native), "get a node's type");
  return static_cast<NodeType>(std::ranges::find(native_types, native) - native_types.begin());
}

Step::Attributes Step::Attributes::of(const backend::Launch& launch) noexcept {
  const LaunchOptions& options = *launch.options;
  return {.cluster = options.cluster ? narrow(*options.cluster) : Cluster{},
          .priority = options.priority.value_or(0),
          .has_priority = options.priority.has_value(),
          .cooperative = options.cooperative,
          .start = start_of(launch),
          .type = NodeType::kernel};
}

std::size_t Step::size_for(const backend::Command& command) noexcept {
  const auto* launch = command.as<backend::Launch>();
  if (launch == nullptr) return sizeof(Step);
  return sizeof(Step) + (launch->kernel->description().parameter_bytes + 7) / 8 * 8;
}

Step& Step::pack(const backend::Command& command, std::byte* room) noexcept {
  static_assert(sizeof(Form) == 40 && sizeof(Step) == 96, "a step must have no padding");
  Step& step = *std::launder(reinterpret_cast<Step*>(room));
  step.size = size_for(command);
  if (const auto* launch = command.as<backend::Launch>()) {
    const LaunchOptions& options = *launch->options;
    const backend::Kernel::Description& code = launch->kernel->description();
    step.kernel = launch->kernel;
    step.form = {code.function, code.code, Attributes::of(*launch), 0};
    step.shape = {narrow(options.grid), narrow(options.block), options.shared_bytes};
    const std::size_t* offset = code.parameter_offsets.data();
    for (void* const* value = launch->values; const std::size_t size : code.parameter_sizes) {
      copy_argument(step.arguments() + *offset++, *value++, size);
    }
    return step;
  }
  step.form.attributes.type = type_of(command);
  const support::Overloaded visitor{
      [](backend::Copy copy) { return Operands{copy.to, address(copy.from), copy.bytes, {}}; },
      [&](backend::Fill fill) {
        step.form.operands = static_cast<std::uint32_t>(fill.width);
        return Operands{fill.to, fill.pattern, fill.count, {}};
      },
      [](backend::Call call) { return Operands{call.call, 0, 0, {}}; },
      [](backend::Record mark) { return Operands{mark.event->handle(), 0, 0, {}}; },
      [](backend::Wait wait) { return Operands{wait.event->handle(), 0, 0, {}}; },
      [](const auto& /*has no values*/) { return Operands{}; }};
  step.operands = std::visit(visitor, command.operation);
  return step;
}

backend::Command Step::unpack(Unpacked& room) {
  if (type() == NodeType::copy)
    return {backend::Copy{operands.to, pointer(operands.from), operands.count}};
  if (type() == NodeType::fill) {
    return {backend::Fill{operands.to, static_cast<std::uint32_t>(operands.from), form.operands,
                          operands.count}};
  }
  assert(type() == NodeType::kernel);
  const Attributes& attributes = form.attributes;
  room.options = {
      .grid = widen(shape.grid),
      .block = widen(shape.block),
      .shared_bytes = shape.shared_bytes,
      .cluster =
          attributes.cluster[0] != 0 ? std::optional(widen(attributes.cluster)) : std::nullopt,
      .cooperative = attributes.cooperative,
      .programmatic = attributes.start == backend::Start::programmatic,
      .priority = attributes.has_priority ? std::optional(attributes.priority) : std::nullopt};
  point_at_arguments(*this, room.values);
  return {backend::Launch{kernel, &room.options, room.values.data()}};
}

bool Step::has_values_of(const Step& other) const noexcept {
  assert(form == other.form);
  constexpr std::size_t begin = offsetof(Step, operands);
  return std::memcmp(reinterpret_cast<const std::byte*>(this) + begin,
                     reinterpret_cast<const std::byte*>(&other) + begin, size - begin) == 0;
}

CUgraphNode add_node(CUgraph graph, Step& step, std::span<const CUgraphNode> after,
                     std::span<const backend::Start> starts, CUcontext context) {
  assert(after.size() == starts.size());
  const CUgraphNode* earlier = after.empty() ? nullptr : after.data();
  CUgraphNode node = nullptr;
  if (step.type() != NodeType::kernel) {
    CUgraphNodeParams params = node_params(step, context);
    check(cu().cuGraphAddNode(&node, graph, earlier, nullptr, after.size(), &params), "add a node");
    return node;
  }
  ArgumentPointers pointers;
  point_at_arguments(step, pointers);
  const CUDA_KERNEL_NODE_PARAMS kernel = launch_params(step, pointers.data(), nullptr);
  const auto overlaps = [&later = step.form.attributes](backend::Start before) {
    return may_overlap(before, later.start) &&
           !(later.cooperative && later.start == backend::Start::early);
  };
  if (std::ranges::none_of(starts, overlaps)) {
    check(cu().cuGraphAddKernelNode(&node, graph, earlier, after.size(), &kernel), "add a node");
    return node;
  }
  std::vector<CUgraphEdgeData> edges(after.size());
  for (std::size_t i = 0; i < after.size(); ++i) {
    if (!overlaps(starts[i])) continue;
    edges[i].from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edges[i].type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  // The generic parameters have a later version of the same struct.
  CUgraphNodeParams params = blank_params(CU_GRAPH_NODE_TYPE_KERNEL);
  static_assert(sizeof kernel == sizeof params.kernel);
  std::memcpy(&params.kernel, &kernel, sizeof kernel);
  check(cu().cuGraphAddNode(&node, graph, earlier, edges.data(), after.size(), &params),
        "add a node");
  return node;
}

void set_attributes(CUgraphNode node, const Step& step) {
  const auto set = [node](CUkernelNodeAttrID which, const auto& assign) {
    CUkernelNodeAttrValue value{};
    assign(value);
    check(cu().cuGraphKernelNodeSetAttribute(node, which, &value), "set a kernel node's attribute");
  };
  const Step::Attributes& wanted = step.form.attributes;
  if (const Cluster& size = wanted.cluster; size[0] != 0) {
    set(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        [&](auto& value) { value.clusterDim = {size[0], size[1], size[2]}; });
  }
  if (wanted.cooperative)
    set(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, [](auto& value) { value.cooperative = 1; });
  if (wanted.has_priority) {
    set(CU_LAUNCH_ATTRIBUTE_PRIORITY, [&](auto& value) { value.priority = wanted.priority; });
  }
}

void patch_node(CUgraphExec executable, CUgraphNode node, Step& step, CUcontext context) {
  if (step.type() == NodeType::kernel)
    return check(patch_launch(executable, node, step), "change a node");
  if (step.type() == NodeType::empty) return;
  CUgraphNodeParams params = node_params(step, context);
  const CUresult result = executable != nullptr
                              ? cu().cuGraphExecNodeSetParams(executable, node, &params)
                              : cu().cuGraphNodeSetParams(node, &params);
  if (result == CUDA_ERROR_INVALID_VALUE && executable != nullptr &&
      step.type() == NodeType::copy) {
    throw DeviceError(
        text("change a node: {}; change the graph and instantiate it again", copy_node_rule),
        result);
  }
  check(result, "change a node");
}

CUDA_MEMSET_NODE_PARAMS fill_params(CUgraphNode node) {
  CUDA_MEMSET_NODE_PARAMS params{};
  check(cu().cuGraphMemsetNodeGetParams(node, &params), "inspect a fill node");
  return params;
}

void destroy_graph(CUgraph graph, CUcontext context) noexcept {
  if (graph == nullptr) return;
  release_quietly([&] { check(RelaxedScope(context)->cuGraphDestroy(graph), "destroy a graph"); });
}

/// A fill node that is instantiated large accepts any patch: see `small_fill_bytes`. So each small
/// fill is instantiated as a large one over scratch memory, and then patched to its real size. Such
/// a graph also replays faster, on both the host and the device.
NativeExecutable::NativeExecutable(backend::Gpu& gpu, CUgraph graph, unsigned long long flags,
                                   std::span<const FillNode> fills)
    : context_(static_cast<CUcontext>(gpu.native())) {
  constexpr const char* operation = "instantiate a graph";
  const RelaxedScope api(context_);
  const auto instantiate = [&] {
    CUgraphExec made = nullptr;
    check(api->cuGraphInstantiate(&made, graph, flags), operation);
    executable_ = made;
  };
  std::vector<std::pair<FillNode, CUDA_MEMSET_NODE_PARAMS>> small;
  for (const FillNode fill : fills) {
    if (const auto params = fill_params(fill.node); is_small(params))
      small.emplace_back(fill, params);
  }
  const auto restore = [&] {
    for (const auto& [fill, params] : small) set_fill(fill, params);
  };
  Undo restore_after_failure(restore);
  const CUDA_MEMSET_NODE_PARAMS large{.dst = address(gpu.scratch()),
                                      .pitch = 0,
                                      .value = 0,
                                      .elementSize = 1,
                                      .width = scratch_bytes,
                                      .height = 1};
  for (const auto& each : small) set_fill(each.first, large);
  instantiate();
  if (small.empty()) return;

  Undo destroy_after_failure([this] { destroy(); });
  restore();
  restore_after_failure.dismiss();
  CUgraphExecUpdateResultInfo info{};
  const CUresult result = api->cuGraphExecUpdate(executable_, graph, &info);
  if (result == CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) {
    fills_can_grow_ = false;
    destroy();
    instantiate();
  } else {
    check(result, operation);
  }
  destroy_after_failure.dismiss();
}

void NativeExecutable::destroy() noexcept {
  if (executable_ == nullptr) return;
  release_quietly([destroyed = std::exchange(executable_, nullptr), this] {
    check(RelaxedScope(context_)->cuGraphExecDestroy(destroyed), "destroy an executable");
  });
}

namespace {

constexpr std::size_t word = 8;

std::size_t count_owners(const backend::Argument& argument) noexcept {
  return argument.retained.size() + (argument.owner != nullptr ? 1 : 0);
}

}  // namespace

Content::Content(std::size_t owners, std::size_t step_bytes) {
  static_assert(sizeof(Header) == word && sizeof(Handle) == word);
  const std::size_t bytes = sizeof(Header) + owners * (word + sizeof(detail::Extent)) + step_bytes;
  // Padding is zeroed too, so that equal contents are equal bytes. An empty handle is all zero.
  block_ = static_cast<Header*>(std::memset(operator new(bytes), 0, bytes));
  *block_ = {static_cast<std::uint32_t>(bytes), static_cast<std::uint32_t>(owners)};
  step().size = step_bytes;
}

void Content::destroy() noexcept {
  std::destroy_n(handles(), block_->owners);
  operator delete(block_);
}

void Content::hold(std::size_t position, const backend::Access& access) noexcept {
  Handle& handle = handles()[position];
  if (handle.owner() != access.owner) handle = Handle::share(*access.owner);
  extents()[position] = access.extent;
}

Content::Content(const backend::Command& command)
    : Content(command.accesses.size(), Step::size_for(command)) {
  for (std::size_t i = 0; i < command.accesses.size(); ++i) hold(i, command.accesses[i]);
  Step::pack(command, reinterpret_cast<std::byte*>(&step()));
}

Content::Content(const Content& other) {
  if (other.block_ == nullptr) return;
  *this = Content(other.block_->owners, other.step().size);
  std::ranges::copy(other.owners(), handles());
  std::ranges::copy(other.extents(), extents().begin());
  std::memcpy(&step(), &other.step(), other.step().size);
}

Content::Content(const Content& launch, std::size_t index, const backend::Argument& argument)
    : Content(launch.owners().size() - launch.owners(index).size() + count_owners(argument),
              launch.step().size) {
  std::size_t next = 0;
  const auto append = [&](const backend::Access& access) { hold(next++, access); };
  const auto keep = [&](std::size_t begin, std::size_t end) {
    for (; begin < end; ++begin) append({launch.owners()[begin].owner(), launch.extents()[begin]});
  };
  const std::span<const Handle> replaced = launch.owners(index);
  const auto first = static_cast<std::size_t>(replaced.data() - launch.handles());
  keep(0, first);
  for_each_access(launch.kernel()->description().parameter(index), index, argument, append);
  keep(first + replaced.size(), launch.owners().size());

  std::memcpy(&step(), &launch.step(), launch.step().size);
  copy_argument(step().arguments() + kernel()->description().parameter_offsets[index],
                argument.bytes(), argument.size);
}

std::span<const Handle> Content::owners(std::size_t index) const noexcept {
  assert(kernel() != nullptr);
  // After the kernel come the arguments in order, and then `retain`, whose -1 sorts last here.
  const std::span<const detail::Extent> all = extents();
  std::size_t first = 1;
  while (first != all.size() && static_cast<std::uint16_t>(all[first].argument) < index) ++first;
  std::size_t end = first;
  while (end != all.size() && static_cast<std::uint16_t>(all[end].argument) == index) ++end;
  return {handles() + first, end - first};
}

bool Content::same_as(const Content& other) const noexcept {
  if (block_ == nullptr || other.block_ == nullptr) return block_ == other.block_;
  return block_->bytes == other.block_->bytes &&
         std::memcmp(block_, other.block_, block_->bytes) == 0;
}

bool Content::has_room_for(const backend::Command& command) const noexcept {
  const auto* launch = command.as<backend::Launch>();
  return block_ != nullptr && block_->owners == command.accesses.size() &&
         kernel() == (launch != nullptr ? launch->kernel : nullptr);
}

void Content::change(CUgraphExec executable, CUgraphNode node, const backend::Command& command,
                     CUcontext context) {
  assert(has_room_for(command));
  const std::size_t size = step().size;
  boost::container::small_vector<std::uint64_t, 96> room(size / word);
  Step& next = Step::pack(command, reinterpret_cast<std::byte*>(room.data()));
  patch_node(executable, node, next, context);
  std::memcpy(&step(), &next, size);
  for (std::size_t i = 0; i < command.accesses.size(); ++i) hold(i, command.accesses[i]);
}

bool Content::has_room_for(std::span<const Handle> replaced,
                           const backend::Argument& argument) noexcept {
  return argument.size <= word && argument.retained.empty() &&
         replaced.size() == count_owners(argument);
}

void Content::change(CUgraphExec executable, CUgraphNode node, std::size_t index,
                     std::span<const Handle> replaced, const backend::Argument& argument) {
  assert(has_room_for(replaced, argument));
  Step& launch = step();
  std::byte* value = launch.arguments() + launch.kernel->description().parameter_offsets[index];
  std::uint64_t before = 0;
  copy_argument(reinterpret_cast<std::byte*>(&before), value, argument.size);
  Undo restore([&] { copy_argument(value, &before, argument.size); });
  copy_argument(value, argument.bytes(), argument.size);
  patch_node(executable, node, launch, nullptr);
  restore.dismiss();
  if (replaced.empty()) return;
  hold(replaced.data() - handles(),
       access_of(argument, index, launch.kernel->description().parameter(index)));
}

void Content::check_change(NodeType type, const backend::Command& command) const {
  if (type != type_of(command)) {
    throw UsageError(
        text("change a node: its type, {}, cannot become {}; remove it and add another",
             to_string(type), to_string(type_of(command))));
  }
  const auto* launch = command.as<backend::Launch>();
  if (launch == nullptr || kernel() == nullptr) return;
  Step::Attributes wanted = Step::Attributes::of(*launch);
  // A kernel that never waits gets ordinary edges even if its launch asked to be programmatic.
  // Ordinary edges suit any new kernel.
  if (kernel()->description().never_waits && wanted.start == backend::Start::programmatic)
    wanted.start = backend::Start::ordinary;
  if (wanted != step().form.attributes) refuse_other_options();
}

void Content::check_change(std::size_t index, backend::Argument& argument,
                           detail::Number& room) const {
  if (kernel() == nullptr) {
    refuse("change an argument",
           "the node is not a launch whose other arguments Tenure knows; give the whole launch");
  }
  backend::check_argument(*kernel(), index, argument, room);
}

}  // namespace tenure::cuda
