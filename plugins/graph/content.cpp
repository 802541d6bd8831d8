/// The copy of a command that a node keeps.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

constexpr std::size_t word = 8;

constexpr std::size_t whole_words(std::size_t bytes) { return (bytes + word - 1) / word * word; }

std::uint32_t count_owners(const backend::Argument& argument) {
  return static_cast<std::uint32_t>(argument.uses.size()) + (argument.owner != nullptr ? 1 : 0);
}

void hold(Handle& handle, Owner& owner) noexcept {
  if (handle.owner() != &owner) handle = Handle::share(owner);
}

void save(std::byte* to, const backend::Argument& argument) noexcept {
  // The usual sizes apart, so that they are plain moves.
  if (argument.size == 8) {
    std::memcpy(to, argument.bytes(), 8);
  } else if (argument.size == 4) {
    std::memcpy(to, argument.bytes(), 4);
  } else {
    std::memcpy(to, argument.bytes(), argument.size);
  }
}

const backend::Launch* launch_of(const backend::Command& command) noexcept {
  return std::get_if<backend::Launch>(&command.operation);
}

backend::Kernel* kernel_of(const backend::Command& command) noexcept {
  return launch_of(command) != nullptr ? launch_of(command)->kernel : nullptr;
}

[[noreturn]] void refuse_type(NodeType from, NodeType to) {
  throw UsageError(text("change a node: its type, {}, cannot become {}; remove it and add another",
                        to_string(from), to_string(to)));
}

}  // namespace

Content::Content(std::size_t owners, const backend::Kernel* kernel) {
  static_assert(sizeof(Header) == 64 && sizeof(Handle) == word);
  const std::size_t values_at = sizeof(Header) + owners * (word + sizeof(detail::Extent));
  std::size_t bounds_at = 0;
  std::size_t bytes = values_at;
  if (kernel != nullptr) {
    const backend::Kernel::Description& code = kernel->description();
    bounds_at = values_at + whole_words(code.parameter_bytes) + word;
    bytes = bounds_at + (code.parameter_sizes.size() + 1) * sizeof(std::uint32_t);
  }
  // Padding too, so that equal contents are equal bytes. An empty handle is all zero.
  block_ = static_cast<Header*>(std::memset(operator new(bytes), 0, bytes));
  block_->bytes = static_cast<std::uint32_t>(bytes);
  block_->owners = static_cast<std::uint32_t>(owners);
  block_->values_at = static_cast<std::uint32_t>(values_at);
  block_->bounds_at = static_cast<std::uint32_t>(bounds_at);
}

void Content::destroy() noexcept {
  std::destroy_n(handles(), block_->owners);
  operator delete(block_);
}

Content::Content(const backend::Command& command)
    : Content(command.uses.size(), kernel_of(command)) {
  const backend::Launch* launch = launch_of(command);
  if (launch != nullptr && has_attributes(*launch->options))
    block_->attributes = attributes_of(*launch->options);
  assign(command);
}

Content::Content(const Content& other) {
  if (other.block_ == nullptr) return;
  *this = Content(other.block_->owners, other.kernel());
  *block_ = *other.block_;
  std::ranges::copy(other.owners(), handles());
  std::ranges::copy(other.extents(), extents().begin());
  std::memcpy(values(), other.values(), block_->bytes - block_->values_at);
}

Content::Content(const Content& launch, std::size_t index, const backend::Argument& argument)
    : Content(launch.owners().size() - launch.owners(index).size() + count_owners(argument),
              launch.kernel()) {
  const std::span<const Handle> all = launch.owners();
  const std::span<const Handle> replaced = launch.owners(index);
  Handle* next = std::copy(all.data(), replaced.data(), handles());
  for_each_use(argument, [&](Owner& owner) { *next++ = Handle::share(owner); });
  std::copy(replaced.data() + replaced.size(), all.data() + all.size(), next);

  std::ranges::copy(launch.block_->shape, block_->shape);
  block_->attributes = launch.block_->attributes;
  std::memcpy(values(), launch.values(), block_->bytes - block_->values_at);
  save(values() + description().parameter_offsets[index], argument);
  const std::uint32_t growth = block_->owners - launch.block_->owners;  // May wrap round.
  for (std::size_t i = description().parameter_sizes.size(); i > index; --i) bounds()[i] += growth;
  std::ranges::copy(launch.extents().first(bounds()[index]), extents().begin());
  std::ranges::copy(launch.extents().subspan(launch.bounds()[index + 1]),
                    extents().subspan(bounds()[index + 1]).begin());
  describe(index, argument);
}

void Content::describe(std::size_t index, const backend::Argument& argument) noexcept {
  detail::for_each_extent(
      argument, index,
      [first = extents().subspan(bounds()[index]).data()](
          std::size_t at, const detail::Extent& extent, const Layout*) { first[at] = extent; });
}

bool Content::same_as(const Content& other) const noexcept {
  if (block_ == nullptr || other.block_ == nullptr) return block_ == other.block_;
  return block_->bytes == other.block_->bytes &&
         std::memcmp(block_, other.block_, block_->bytes) == 0;
}

bool Content::has_room_for(const backend::Command& command) const noexcept {
  return block_ != nullptr && block_->owners == command.uses.size() &&
         kernel() == kernel_of(command);
}

void Content::assign(const backend::Command& command) noexcept {
  for (Handle* held = handles(); Owner* owner : command.uses) hold(*held++, *owner);
  detail::for_each_extent(command, [this](std::size_t at, const detail::Extent& extent,
                                          const Layout*) { extents()[at] = extent; });
  const backend::Launch* launch = launch_of(command);
  if (launch == nullptr) return;
  const CUDA_KERNEL_NODE_PARAMS node = params_of(*launch);
  std::ranges::copy(std::array{node.gridDimX, node.gridDimY, node.gridDimZ, node.blockDimX,
                               node.blockDimY, node.blockDimZ, node.sharedMemBytes},
                    block_->shape);
  std::byte* packed = values();
  const std::size_t* offset = launch->kernel->description().parameter_offsets.data();
  std::uint32_t* bound = bounds();
  std::uint32_t held = *bound++ = 1;  // The kernel is first.
  for (const backend::Argument& argument : launch->arguments) {
    *bound++ = held += count_owners(argument);
    save(packed + *offset++, argument);
  }
}

bool Content::has_room_for(std::size_t index, const backend::Argument& argument) const noexcept {
  return argument.size <= word && argument.uses.empty() &&
         owners(index).size() == count_owners(argument);
}

void Content::change(CUgraphExec executable, CUgraphNode node, std::size_t index,
                     const backend::Argument& argument) {
  std::byte* value = values() + description().parameter_offsets[index];
  std::uint64_t before = 0;
  std::memcpy(&before, value, word);
  Undo restore([&] { std::memcpy(value, &before, word); });
  save(value, argument);
  apply(executable, node);
  restore.dismiss();
  if (argument.owner != nullptr) hold(handles()[bounds()[index]], *argument.owner);
  describe(index, argument);
}

CUDA_KERNEL_NODE_PARAMS Content::params(void** values, void** packed) const noexcept {
  const unsigned* shape = block_->shape;
  return {static_cast<CUfunction>(description().function),
          shape[0],
          shape[1],
          shape[2],
          shape[3],
          shape[4],
          shape[5],
          shape[6],
          values,
          packed,
          nullptr,
          nullptr};
}

void Content::apply(CUgraphExec executable, CUgraphNode node) const {
  // The driver takes packed values sooner. But a graph's can be read back by other code, which
  // expects an array, and a cooperative launch has no packed form.
  if (executable == nullptr || block_->attributes.cooperative)
    return apply_unpacked(executable, node);
  std::size_t bytes = description().parameter_bytes;
  std::array<void*, 5> packed{CU_LAUNCH_PARAM_BUFFER_POINTER, values(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                              &bytes, CU_LAUNCH_PARAM_END};
  set_node(executable, node, params(nullptr, packed.data()));
}

void Content::apply_unpacked(CUgraphExec executable, CUgraphNode node) const {
  std::vector<void*> pointers;
  for (const std::size_t at : description().parameter_offsets) pointers.push_back(values() + at);
  set_node(executable, node, params(pointers.data(), nullptr));
}

Content::Attributes Content::attributes_of(const LaunchOptions& options) noexcept {
  const Dim3 cluster = options.cluster ? *options.cluster : Dim3(0, 0, 0);
  return {.cluster = {static_cast<std::uint32_t>(cluster.x), static_cast<std::uint32_t>(cluster.y),
                      static_cast<std::uint32_t>(cluster.z)},
          .priority = options.priority.value_or(0),
          .has_priority = options.priority.has_value(),
          .cooperative = options.cooperative,
          .programmatic = options.programmatic,
          .any = has_attributes(options)};
}

void Content::check_change(NodeType type, const backend::Command& command) const {
  if (type != type_of(command)) refuse_type(type, type_of(command));
  const backend::Launch* launch = launch_of(command);
  if (launch == nullptr || kernel() == nullptr) return;
  if (!block_->attributes.any && !has_attributes(*launch->options)) return;
  LaunchOptions options = *launch->options;
  // The node may have been asked for as programmatic too. Its ordinary edges suit any kernel.
  if (description().facts->never_waits) options.programmatic = false;
  if (attributes_of(options) != block_->attributes) refuse_other_options();
}

void Content::check_change(std::size_t index, const backend::Argument& argument) const {
  if (kernel() == nullptr) {
    refuse("change an argument",
           "the node is not a launch whose other arguments Tenure knows; give the whole launch");
  }
  backend::check_argument(*kernel(), index, argument);
}

}  // namespace tenure::cuda
