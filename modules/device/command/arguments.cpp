/// Binding kernel arguments, and saying which memory they use.
module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "modules/support/room.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

using support::make_room;

namespace {

detail::Mode mode_for(bool writes, bool read_only) {
  if (writes && read_only) {
    throw UsageError("bind an address: the memory is read-only; ask for a pointer to const");
  }
  return writes ? detail::Mode::writes : detail::Mode::reads;
}

Kind mark_kind() {
  static const Kind kind("marked", {.release = Release::at_drop});
  return kind;
}

}  // namespace

detail::Mark::Mark(Handle memory, Extent marked, const Layout* gaps)
    : Owner(mark_kind(), std::move(memory)),
      extent(marked),
      layout(marked.sparse && gaps != nullptr ? std::optional(*gaps) : std::nullopt) {}

Handle detail::mark(Handle memory, Extent extent, const Layout* layout) {
  return memory ? Handle(make_owner<Mark>(std::move(memory), extent, layout)) : Handle();
}

void detail::refuse_empty_argument() {
  throw UsageError(support::empty_handle("bind a kernel argument") +
                   ". For a null pointer, pass nullptr");
}

backend::Argument backend::handle_argument(const Handle& owned, void* value) {
  if (!owned) throw UsageError(support::empty_handle("invoke"));
  return {.address = value, .owner = owned.owner(), .form = Parameter::Form::value};
}

void detail::refuse_strided_argument(const Tensor& tensor) {
  throw UsageError(
      text("bind a kernel argument: a tensor of shape {} with strides {} is not contiguous; pass "
           "strided(t) or address_of(t), or copy it with stream.contiguous(t)",
           to_string(tensor.shape()), to_string(tensor.strides())));
}

// NOLINTNEXTLINE(*-member-init): only the words in use are written.
detail::Bound<detail::StridedOf>::Bound(const StridedOf& of) : tensor(of.tensor) {
  words[0] = reinterpret_cast<std::intptr_t>(tensor.data());
  std::ranges::copy(tensor.strides(), std::ranges::copy(tensor.shape(), &words[1]).out);
}

backend::Argument detail::Bound<detail::StridedOf>::argument() const {
  backend::Argument argument = strided_argument(tensor);
  argument.value = words.data();
  argument.size = (1 + 2 * tensor.rank()) * sizeof(std::int64_t);
  argument.form = Parameter::Form::strided;
  return argument;
}

void Binder::retain(const Handle& handle) { add({.handle = handle, .place = {}}); }

void Binder::add(const Buffer& buffer, bool writes) {
  const detail::Mode mode = mode_for(writes, buffer.is_read_only());
  add({.handle = buffer, .place = buffer.place(), .extent = detail::extent_of(buffer, mode)});
}

void Binder::add(const Tensor& tensor, bool writes) {
  add(detail::retained_tensor(tensor, mode_for(writes, tensor.is_read_only()), tensor.place()));
}

void detail::mark_last(Binder& binder, Mode mode) noexcept {
  (binder.many_.empty() ? binder.few_[binder.count_ - 1] : binder.many_.back()).extent.mode = mode;
}

void detail::mark_last(Arguments& list, Mode mode) noexcept { list.bound_.back().mode = mode; }

void detail::mark_last_as_is(Arguments& list) noexcept { list.bound_.back().as_is = true; }

void Binder::add(backend::Retained use) {
  if (!use.handle) detail::refuse_empty_argument();
  if (count_ < few_.size()) {
    few_[count_++] = std::move(use);
    return;
  }
  if (many_.empty()) many_.assign(few_.begin(), few_.end());
  many_.push_back(std::move(use));
}

std::span<const backend::Retained> Binder::retained() const noexcept {
  return many_.empty() ? std::span(few_.data(), count_) : std::span(many_);
}

Arguments::Arguments(const Arguments& other)
    : bound_(other.bound_),
      bytes_(other.bytes_),
      retained_(other.retained_),
      owners_(other.owners_),
      layouts_(other.layouts_) {
  repoint();
}

Arguments& Arguments::add_bytes(std::span<const std::byte> bytes, DType dtype) {
  if (bytes.empty())
    throw UsageError("add a kernel argument: the value has no bytes; give at least one");
  return append(
      {.value = bytes.data(), .size = bytes.size(), .dtype = dtype, .form = Parameter::Form::value},
      {});
}

Arguments& Arguments::append(const backend::Argument& argument, Handle&& owner) {
  const std::size_t size = argument.value != nullptr ? argument.size : 0;
  if (bound_.size() == bound_.capacity() || owners_.size() == owners_.capacity() ||
      bytes_.capacity() - bytes_.size() < size || !argument.retained.empty()) {
    make_room_for(argument);
  }
  if (argument.layout != nullptr) layouts_.push_back(std::make_shared<Layout>(*argument.layout));
  backend::Argument& added = bound_.emplace_back(argument);
  if (argument.layout != nullptr) added.layout = layouts_.back().get();
  if (owner) owners_.push_back(std::move(owner));
  if (argument.value != nullptr) {
    const auto* first = static_cast<const std::byte*>(argument.value);
    added.value = &*bytes_.insert(bytes_.end(), first, first + size);
  }
  if (!argument.retained.empty()) {
    added.retained = {
        retained_.insert(retained_.end(), argument.retained.begin(), argument.retained.end()),
        argument.retained.size()};
  }
  return *this;
}

void Arguments::make_room_for(const backend::Argument& argument) {
  make_room(bound_);
  make_room(owners_);
  const std::byte* bytes = bytes_.data();
  make_room(bytes_, argument.value != nullptr ? argument.size : 0);
  if (bytes != bytes_.data()) repoint();
  const backend::Retained* retained = retained_.data();
  make_room(retained_, argument.retained.size());
  if (retained != retained_.data()) repoint();
}

void Arguments::repoint() noexcept {
  const std::byte* bytes = bytes_.data();
  const backend::Retained* retained = retained_.data();
  for (backend::Argument& argument : bound_) {
    if (argument.value != nullptr) argument.value = std::exchange(bytes, bytes + argument.size);
    argument.retained = {std::exchange(retained, retained + argument.retained.size()),
                         argument.retained.size()};
  }
}

void Arguments::clear() noexcept {
  bound_.clear();
  bytes_.clear();
  retained_.clear();
  owners_.clear();
  layouts_.clear();
}

}  // namespace tenure

namespace tenure::detail {

Extent extent_of(const Buffer& buffer, Mode mode) noexcept {
  return extent_at(buffer.data(), buffer.size(), mode);
}

Extent extent_of(const Tensor& tensor, Mode mode) noexcept {
  return extent_at(tensor.data(), tensor.layout(), mode);
}

backend::Retained retained_tensor(const Tensor& tensor, Mode mode, std::optional<Place> place) {
  return {.handle = tensor,
          .place = place,
          .extent = extent_of(tensor, mode),
          .layout = tensor.is_contiguous() ? nullptr : std::make_shared<Layout>(tensor.layout())};
}

}  // namespace tenure::detail
