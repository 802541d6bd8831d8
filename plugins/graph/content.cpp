/// Commands as nodes: their parameters, and the copy that a node keeps.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "support/overloaded.hpp"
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

bool same(const std::optional<Dim3>& a, const std::optional<Dim3>& b) {
  return a && b ? a->x == b->x && a->y == b->y && a->z == b->z : !a && !b;
}

class CallbackSink final : public backend::Sink {
 public:
  CallbackSink(backend::Device& device, const std::function<void(const backend::Command&)>& callback)
      : Sink(device), callback_(callback) {}
  void submit(const backend::Command& command) override { callback_(command); }

 private:
  const std::function<void(const backend::Command&)>& callback_;
};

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

void require_own_memory(const Site& site, std::uint64_t identity, const backend::Command& command) {
  for (Owner* owner : command.uses) {
    if (owner->kind().options().recorded_only &&
        (owner->kind().name() != site.kinds.memory.name() ||
         static_cast<NodeMemory*>(owner)->graph != identity)) {
      throw UsageError("add to a graph: the memory is that of another graph's allocation node");
    }
  }
}

void Content::reserve(const backend::Command& command) {
  owners.reserve(command.uses.size());
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr) return;
  std::size_t bytes = 0;
  std::size_t uses = 0;
  for (const backend::Argument& argument : launch->arguments) {
    if (argument.value != nullptr) bytes += argument.size;
    uses += argument.uses.size();
  }
  arguments_.reserve(launch->arguments.size());
  values_.reserve(bytes);
  uses_.reserve(uses);
}

void Content::assign(const backend::Command& command) noexcept {
  owners.resize(command.uses.size());
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (owners[i].owner() != command.uses[i]) owners[i] = Handle::share(*command.uses[i]);
  }
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr) return;
  const LaunchOptions& options = *launch->options;
  kernel_ = launch->kernel;
  retain_ = options.retain.owner();
  options_ = {.grid = options.grid,
              .block = options.block,
              .shared_bytes = options.shared_bytes,
              .cluster = options.cluster,
              .cooperative = options.cooperative,
              .programmatic = options.programmatic,
              .priority = options.priority};
  arguments_.assign(launch->arguments.begin(), launch->arguments.end());
  values_.clear();
  uses_.clear();
  for (const backend::Argument& argument : arguments_) {
    if (const auto* value = static_cast<const std::byte*>(argument.value)) {
      values_.insert(values_.end(), value, value + argument.size);
    }
    for (const backend::Use& use : argument.uses) uses_.push_back({use.handle.owner(), use.place});
  }
}

void Content::require_same_attributes(const backend::Command& command) const {
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr || kernel_ == nullptr) return;
  const LaunchOptions& options = *launch->options;
  if (!same(options.cluster, options_.cluster) || options.cooperative != options_.cooperative ||
      options.programmatic != options_.programmatic || options.priority != options_.priority) {
    throw UsageError(
        "change a node: its cluster, cooperative, programmatic and priority options must stay as "
        "they are; remove it and add another");
  }
}

void Content::relaunch(std::size_t index, const backend::Argument& argument,
                       const std::function<void(const backend::Command&)>& submit) const {
  if (index >= arguments_.size()) {
    throw UsageError(text("change argument {} of '{}': it takes {} arguments", index,
                          kernel_->description().name, arguments_.size()));
  }
  // Copies throughout, since `submit` may overwrite this content.
  boost::container::small_vector<backend::Argument, 16> arguments(arguments_.begin(),
                                                                  arguments_.end());
  const boost::container::small_vector<std::byte, 256> values(values_.begin(), values_.end());
  std::vector<backend::Use> uses;
  for (const Use& use : uses_) uses.push_back({Handle::share(*use.owner), use.place});
  const std::byte* value = values.data();
  const backend::Use* use = uses.data();
  for (backend::Argument& saved : arguments) {
    if (saved.value != nullptr) saved.value = std::exchange(value, value + saved.size);
    saved.uses = {std::exchange(use, use + saved.uses.size()), saved.uses.size()};
  }
  arguments[index] = argument;
  LaunchOptions options = options_;
  if (retain_ != nullptr) options.retain = Handle::share(*retain_);
  CallbackSink sink(kernel_->device(), submit);
  backend::launch(sink, backend::Access::handle(Ref<backend::Kernel>::share(*kernel_)), options,
                  {arguments.data(), arguments.size()});
}

const Content& require_launch(const Content* content) {
  if (content != nullptr && content->kernel() != nullptr) return *content;
  throw UsageError(
      "change an argument: the node is not a launch whose other arguments Tenure knows; give the "
      "whole launch");
}

void require_same_type(NodeType type, const backend::Command& command) {
  if (type == type_of(command)) return;
  throw UsageError(text("change a node: a {} node cannot become a {} node; remove it and add another",
                        name_of(type), name_of(type_of(command))));
}

Binding::Binding(const Site& site, const backend::Command& command)
    : Owner(site.kinds.binding, Handle(site.origin)) {
  content_.reserve(command);
  content_.assign(command);
  for (Owner* owner : command.uses) inherit_readiness(*owner);
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  has_priority = launch != nullptr && launch->options->priority;
}

Binding::Binding(const Site& site, std::vector<Handle> owners, Types inside)
    : Owner(site.kinds.binding, Handle(site.origin)), types_inside(inside) {
  content_.owners = std::move(owners);
  for (const Handle& owner : content_.owners) {
    inherit_readiness(*owner.owner());
    has_priority |= static_cast<const Binding*>(owner.owner())->has_priority;
  }
}

void Binding::for_each_owner(const Visitor& visit) const {
  for (const Handle& owner : content_.owners) visit(*owner.owner());
}

}  // namespace tenure::cuda
