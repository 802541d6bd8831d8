/// Commands as nodes: their parameters, and the copy that a node keeps.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "support/overloaded.hpp"
#include "support/stack_array.hpp"
#include "support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

struct TypeRow {
  const char* name;
  CUgraphNodeType native;
};

/// In the order of `NodeType`.
constexpr std::array<TypeRow, 11> type_rows{{{"kernel", CU_GRAPH_NODE_TYPE_KERNEL},
                                             {"copy", CU_GRAPH_NODE_TYPE_MEMCPY},
                                             {"fill", CU_GRAPH_NODE_TYPE_MEMSET},
                                             {"host call", CU_GRAPH_NODE_TYPE_HOST},
                                             {"event record", CU_GRAPH_NODE_TYPE_EVENT_RECORD},
                                             {"event wait", CU_GRAPH_NODE_TYPE_WAIT_EVENT},
                                             {"empty", CU_GRAPH_NODE_TYPE_EMPTY},
                                             {"child graph", CU_GRAPH_NODE_TYPE_GRAPH},
                                             {"allocation", CU_GRAPH_NODE_TYPE_MEM_ALLOC},
                                             {"free", CU_GRAPH_NODE_TYPE_MEM_FREE},
                                             {"conditional", CU_GRAPH_NODE_TYPE_CONDITIONAL}}};

constexpr std::size_t words_for(std::size_t bytes) { return (bytes + 7) / 8; }

std::uint32_t count_owners(const backend::Argument& argument) {
  return static_cast<std::uint32_t>(argument.uses.size()) + (argument.owner != nullptr ? 1 : 0);
}

}  // namespace

NodeType type_of(const backend::Command& command) noexcept {
  // In the order of the variant.
  constexpr std::array types{NodeType::empty, NodeType::kernel, NodeType::copy, NodeType::fill,
                             NodeType::call,  NodeType::record, NodeType::wait, NodeType::other};
  static_assert(types.size() == std::variant_size_v<decltype(command.operation)>);
  return types[command.operation.index()];
}

NodeType type_of(CUgraphNode node) {
  CUgraphNodeType native{};
  check(cu().cuGraphNodeGetType(node, &native), "get a node's type");
  return static_cast<NodeType>(std::ranges::find(type_rows, native, &TypeRow::native) -
                               type_rows.begin());
}

const char* name_of(NodeType type) noexcept {
  return type == NodeType::other ? "foreign" : type_rows[static_cast<std::size_t>(type)].name;
}

CUgraphNodeParams params_of(const backend::Command& command, CUcontext context) {
  CUgraphNodeParams params;
  std::memset(&params, 0, sizeof params);
  const support::Overloaded visitor{
      [](backend::Nothing) {},
      [](backend::Foreign) { throw UsageError("add a node: foreign work can only be captured"); },
      [&](const backend::Launch& launch) {
        const LaunchOptions& options = *launch.options;
        auto& kernel = params.kernel;
        kernel.func = static_cast<CUfunction>(launch.kernel->description().function);
        kernel.gridDimX = static_cast<unsigned>(options.grid.x);
        kernel.gridDimY = static_cast<unsigned>(options.grid.y);
        kernel.gridDimZ = static_cast<unsigned>(options.grid.z);
        kernel.blockDimX = static_cast<unsigned>(options.block.x);
        kernel.blockDimY = static_cast<unsigned>(options.block.y);
        kernel.blockDimZ = static_cast<unsigned>(options.block.z);
        kernel.sharedMemBytes = static_cast<unsigned>(options.shared_bytes);
        kernel.kernelParams = launch.values;
      },
      [&](backend::Copy copy) {
        CUDA_MEMCPY3D& bytes = params.memcpy.copyParams;
        params.memcpy.copyCtx = context;
        bytes.srcMemoryType = bytes.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
        bytes.srcDevice = address(copy.from);
        bytes.dstDevice = address(copy.to);
        bytes.WidthInBytes = copy.bytes;
        bytes.Height = bytes.Depth = 1;
      },
      [&](backend::Fill fill) {
        params.memset = {.dst = address(fill.to),
                         .pitch = 0,
                         .value = fill.pattern,
                         .elementSize = static_cast<unsigned>(fill.width),
                         .width = fill.count,
                         .height = 1,
                         .ctx = context};
      },
      [&](backend::Call call) { params.host = {backend::HostCall::run, call.call}; },
      [&](backend::Record mark) {
        params.eventRecord.event = static_cast<CUevent>(mark.event->native_for_graph());
      },
      [&](backend::Wait wait) {
        params.eventWait.event = static_cast<CUevent>(wait.event->native_for_graph());
      }};
  std::visit(visitor, command.operation);
  params.type = type_rows[static_cast<std::size_t>(type_of(command))].native;
  return params;
}

void check_node_memory(const Site& site, std::uint64_t identity, Owner& owner) {
  if (owner.kind().name() != site.kinds.memory.name() ||
      static_cast<NodeMemory&>(owner).graph != identity) {
    throw UsageError("add to a graph: the memory is that of another graph's allocation node");
  }
}

Content::Content(const Content& launch, std::size_t index, const backend::Argument& argument)
    : kernel_(launch.kernel_), attributes_(launch.attributes_) {
  const auto copy = [](auto& to, const auto& from) {
    to.reserve(from.size());
    to.resize(from.size());
    for (std::size_t i = 0; i < from.size(); ++i) to[i] = from[i];
  };
  std::ranges::copy(launch.shape_, shape_);
  copy(arguments_, launch.arguments_);
  copy(words_, launch.words_);
  set_value(index, argument);

  const Handle* before = launch.owners.begin() + first_owner(index);
  const Handle* after = before + arguments_[index].owners;
  arguments_[index].owners = count_owners(argument);
  const std::size_t size = launch.owners.size() - (after - before) + arguments_[index].owners;
  owners.reserve(size);
  owners.resize(size);
  Handle* next = std::copy(launch.owners.begin(), before, &owners[0]);
  for_each_use(argument, [&](Owner& owner) { *next++ = Handle::share(owner); });
  std::copy(after, launch.owners.end(), next);
}

void Content::reserve(const backend::Command& command) {
  owners.reserve(command.uses.size());
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr || launch->kernel == kernel_) return;
  std::size_t words = 0;
  for (const backend::Argument& argument : launch->arguments) words += words_for(argument.size);
  arguments_.reserve(launch->arguments.size());
  words_.reserve(words);
}

void Content::assign(const backend::Command& command) noexcept {
  owners.resize(command.uses.size());
  for (Handle* held = &owners[0]; Owner* owner : command.uses) {
    if (held->owner() != owner) *held = Handle::share(*owner);
    ++held;
  }
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr) return;
  const LaunchOptions& options = *launch->options;
  kernel_ = launch->kernel;
  attributes_ = attributes_of(options);
  unsigned* size = shape_;
  for (const std::int64_t value :
       {options.grid.x, options.grid.y, options.grid.z, options.block.x, options.block.y,
        options.block.z, static_cast<std::int64_t>(options.shared_bytes)}) {
    *size++ = static_cast<unsigned>(value);
  }
  arguments_.resize(launch->arguments.size());
  std::size_t word = 0;
  for (std::size_t i = 0; const backend::Argument& argument : launch->arguments) {
    arguments_[i].word = static_cast<std::uint16_t>(word);
    arguments_[i].owners = count_owners(argument);
    set_value(i++, argument);
    word += words_for(argument.size);
  }
  words_.resize(word);
}

void Content::set_value(std::size_t index, const backend::Argument& argument) noexcept {
  // The usual sizes apart, so that they are plain moves.
  std::uint64_t* to = &words_[arguments_[index].word];
  if (argument.size == 8) {
    std::memcpy(to, argument.bytes(), 8);
  } else if (argument.size == 4) {
    std::memcpy(to, argument.bytes(), 4);
  } else {
    std::memcpy(to, argument.bytes(), argument.size);
  }
}

std::size_t Content::first_owner(std::size_t index) const noexcept {
  std::size_t first = 1;
  for (std::size_t i = 0; i < index; ++i) first += arguments_[i].owners;
  return first;
}

Handle* Content::sole_owner(std::size_t index) noexcept {
  return arguments_[index].owners == 1 ? &owners[first_owner(index)] : nullptr;
}

void Content::apply(CUgraphExec executable, CUgraphNode node, std::size_t index,
                    const void* replacement) const {
  support::StackArray<void*, 64> scratch(arguments_.size());
  void** values = scratch.data();
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    values[i] = const_cast<std::uint64_t*>(&words_[arguments_[i].word]);
  }
  if (replacement != nullptr) values[index] = const_cast<void*>(replacement);
  const CUDA_KERNEL_NODE_PARAMS params{static_cast<CUfunction>(kernel_->description().function),
                                       shape_[0],
                                       shape_[1],
                                       shape_[2],
                                       shape_[3],
                                       shape_[4],
                                       shape_[5],
                                       shape_[6],
                                       values,
                                       nullptr,
                                       nullptr,
                                       nullptr};
  check(executable != nullptr ? cu().cuGraphExecKernelNodeSetParams(executable, node, &params)
                              : cu().cuGraphKernelNodeSetParams(node, &params),
        "change a node");
}

Content::Attributes Content::attributes_of(const LaunchOptions& options) noexcept {
  const Dim3 cluster = options.cluster ? *options.cluster : Dim3(0, 0, 0);
  return {.cluster = {static_cast<std::uint32_t>(cluster.x), static_cast<std::uint32_t>(cluster.y),
                      static_cast<std::uint32_t>(cluster.z)},
          .priority = options.priority.value_or(0),
          .has_priority = options.priority.has_value(),
          .cooperative = options.cooperative,
          .programmatic = options.programmatic};
}

void Content::require_same_attributes(const backend::Command& command) const {
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr || kernel_ == nullptr || attributes_of(*launch->options) == attributes_) {
    return;
  }
  throw UsageError(
      "change a node: its cluster, cooperative, programmatic and priority options must stay as "
      "they "
      "are; remove it and add another");
}

const Content& require_launch(const Content* content) {
  if (content != nullptr && content->kernel() != nullptr) return *content;
  throw UsageError(
      "change an argument: the node is not a launch whose other arguments Tenure knows; give the "
      "whole launch");
}

void require_same_type(NodeType type, const backend::Command& command) {
  if (type == type_of(command)) return;
  throw UsageError(
      text("change a node: a {} node cannot become a {} node; remove it and add another",
           name_of(type), name_of(type_of(command))));
}

Binding::Binding(const Site& site, const backend::Command& command)
    : Owner(site.kinds.binding, Handle(site.origin)) {
  content_.reserve(command);
  content_.assign(command);
  take_on_owners();
}

Binding::Binding(const Site& site, const Content& launch, std::size_t index,
                 const backend::Argument& argument)
    : Owner(site.kinds.binding, Handle(site.origin)), content_(launch, index, argument) {
  take_on_owners();
}

Binding::Binding(const Site& site, std::span<const Handle> owners, Types inside)
    : Owner(site.kinds.binding, Handle(site.origin)), types_inside(inside) {
  content_.owners.reserve(owners.size());
  content_.owners.resize(owners.size());
  std::ranges::copy(owners, &content_.owners[0]);
  take_on_owners();
  has_priority = std::ranges::any_of(owners, [](const Handle& inner) {
    return static_cast<const Binding*>(inner.owner())->has_priority;
  });
}

void Binding::take_on_owners() {
  for (const Handle& owner : content_.owners) inherit_readiness(*owner.owner());
  has_priority = content_.has_priority();
}

void Binding::for_each_owner(const Visitor& visit) const {
  for (const Handle& owner : content_.owners) visit(*owner.owner());
}

}  // namespace tenure::cuda
