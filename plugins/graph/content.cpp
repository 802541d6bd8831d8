/// The copy of a command that a node keeps.
module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "support/stack_array.hpp"
#include "support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

constexpr std::uint32_t words_for(std::size_t bytes) {
  return static_cast<std::uint32_t>((bytes + 7) / 8);
}

std::uint32_t count_owners(const backend::Argument& argument) {
  return static_cast<std::uint32_t>(argument.uses.size()) + (argument.owner != nullptr ? 1 : 0);
}

void hold(Handle& handle, Owner& owner) noexcept {
  if (handle.owner() != &owner) handle = Handle::share(owner);
}

/// Whole words are written, so that equal values are equal bytes.
void save(std::uint64_t* words, const backend::Argument& argument) noexcept {
  // The usual sizes apart, so that they are plain moves.
  if (argument.size == 8) {
    std::memcpy(words, argument.bytes(), 8);
  } else if (argument.size == 4) {
    *words = 0;
    std::memcpy(words, argument.bytes(), 4);
  } else {
    words[words_for(argument.size) - 1] = 0;
    std::memcpy(words, argument.bytes(), argument.size);
  }
}

[[noreturn, gnu::cold, gnu::noinline]] void refuse_type(NodeType from, NodeType to) {
  throw UsageError(text("change a node: its type, {}, cannot become {}; remove it and add another",
                        to_string(from), to_string(to)));
}

}  // namespace

std::size_t Content::bytes_of(const Header& header) noexcept {
  static_assert(sizeof(Header) == 64 && sizeof(Handle) == 8 && sizeof(Saved) == 8);
  return sizeof header + 8 * (header.words + header.owners + header.arguments);
}

Content::Content(const Header& header)
    : block_(new (operator new(bytes_of(header))) Header(header)) {
  std::uninitialized_default_construct_n(handles(), header.owners);
}

void Content::destroy() noexcept {
  std::destroy_n(handles(), block_->owners);
  operator delete(block_);
}

Content::Header Content::header_of(const backend::Command& command) noexcept {
  Header header{.owners = static_cast<std::uint32_t>(command.uses.size())};
  if (const auto* launch = std::get_if<backend::Launch>(&command.operation)) {
    header.attributes = attributes_of(*launch->options);
    header.arguments = static_cast<std::uint32_t>(launch->arguments.size());
    for (const backend::Argument& argument : launch->arguments) {
      header.words += words_for(argument.size);
    }
  }
  return header;
}

Content::Content(const backend::Command& command) : Content(header_of(command)) { assign(command); }

Content::Content(const Content& other) {
  if (other.block_ == nullptr) return;
  *this = Content(*other.block_);
  std::ranges::copy(other.owners(), handles());
  std::copy_n(other.saved(), block_->arguments, saved());
  std::copy_n(other.words(), block_->words, words());
}

Content::Content(const Content& launch, std::size_t index, const backend::Argument& argument) {
  const std::span<const Handle> all = launch.owners();
  const std::span<const Handle> replaced = launch.owners(index);
  // May wrap round, and so may the sums.
  const std::uint32_t growth = count_owners(argument) - static_cast<std::uint32_t>(replaced.size());
  Header header = *launch.block_;
  header.owners += growth;
  *this = Content(header);
  Handle* gap = std::copy(all.data(), replaced.data(), handles());
  std::copy(replaced.data() + replaced.size(), all.data() + all.size(),
            gap + count_owners(argument));
  std::copy_n(launch.saved(), header.arguments, saved());
  std::copy_n(launch.words(), header.words, words());
  for (std::size_t i = index; i < header.arguments; ++i) saved()[i].owners_end += growth;
  assign(index, argument);
}

bool Content::same_as(const Content& other) const noexcept {
  if (block_ == nullptr || other.block_ == nullptr) return block_ == other.block_;
  return bytes_of(*block_) == bytes_of(*other.block_) &&
         std::memcmp(block_, other.block_, bytes_of(*block_)) == 0;
}

bool Content::has_room_for(const backend::Command& command) const noexcept {
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  return block_ != nullptr && block_->owners == command.uses.size() &&
         kernel() == (launch != nullptr ? launch->kernel : nullptr);
}

void Content::assign(const backend::Command& command) noexcept {
  for (Handle* held = handles(); Owner* owner : command.uses) hold(*held++, *owner);
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr) return;
  const LaunchOptions& options = *launch->options;
  unsigned* size = block_->shape;
  for (const std::int64_t value :
       {options.grid.x, options.grid.y, options.grid.z, options.block.x, options.block.y,
        options.block.z, static_cast<std::int64_t>(options.shared_bytes)}) {
    *size++ = static_cast<unsigned>(value);
  }
  Saved* entry = saved();
  std::uint64_t* values = words();
  for (Saved next{.first_word = 0, .owners_end = 1};
       const backend::Argument& argument : launch->arguments) {
    next.owners_end += count_owners(argument);
    *entry++ = next;
    save(values + next.first_word, argument);
    next.first_word += words_for(argument.size);
  }
}

std::span<const Handle> Content::owners(std::size_t index) const noexcept {
  return {handles() + (index == 0 ? 1 : saved()[index - 1].owners_end),
          handles() + saved()[index].owners_end};
}

bool Content::has_room_for(std::size_t index, const backend::Argument& argument) const noexcept {
  return owners(index).size() == count_owners(argument);
}

void Content::assign(std::size_t index, const backend::Argument& argument) noexcept {
  Handle* held = handles() + saved()[index].owners_end - count_owners(argument);
  for_each_use(argument, [&](Owner& owner) { hold(*held++, owner); });
  save(words() + saved()[index].first_word, argument);
}

void Content::apply(CUgraphExec executable, CUgraphNode node, std::size_t index,
                    const backend::Argument& argument) const {
  support::StackArray<void*, 64> scratch(block_->arguments);
  void** values = scratch.data();
  for (std::size_t i = 0; i < block_->arguments; ++i) values[i] = words() + saved()[i].first_word;
  values[index] = const_cast<void*>(argument.bytes());
  const unsigned* shape = block_->shape;
  set_node(executable, node,
           {static_cast<CUfunction>(kernel()->description().function), shape[0], shape[1], shape[2],
            shape[3], shape[4], shape[5], shape[6], values, nullptr, nullptr, nullptr});
}

Content::Attributes Content::attributes_of(const LaunchOptions& options) noexcept {
  const Dim3 cluster = options.cluster ? *options.cluster : Dim3(0, 0, 0);
  return {.cluster = {static_cast<std::uint32_t>(cluster.x), static_cast<std::uint32_t>(cluster.y),
                      static_cast<std::uint32_t>(cluster.z)},
          .priority = options.priority.value_or(0),
          .launch = true,
          .has_priority = options.priority.has_value(),
          .cooperative = options.cooperative,
          .programmatic = options.programmatic};
}

void Content::check_change(NodeType type, const backend::Command& command) const {
  if (type != type_of(command)) refuse_type(type, type_of(command));
  const auto* launch = std::get_if<backend::Launch>(&command.operation);
  if (launch == nullptr || kernel() == nullptr ||
      attributes_of(*launch->options) == block_->attributes) {
    return;
  }
  throw UsageError(
      "change a node: its cluster, cooperative, programmatic and priority options must stay as "
      "they are; remove it and add another");
}

void Content::check_change(std::size_t index, const backend::Argument& argument) const {
  if (kernel() == nullptr) {
    throw UsageError(
        "change an argument: the node is not a launch whose other arguments Tenure knows; give the "
        "whole launch");
  }
  backend::check_argument(*kernel(), index, argument);
}

}  // namespace tenure::cuda
