module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "modules/device/order/access.hpp"
module tenure.device;

import :footprint;

namespace tenure::detail {
namespace {

using Title = std::shared_ptr<const std::string>;

Kind mark_kind() {
  static const Kind kind("marked", {.release = Release::at_drop});
  return kind;
}

/// What `reads` and `writes` make of a handle.
class Mark final : public Owner {
 public:
  Mark(Handle memory, Extent marked, const Layout* gaps)
      : Owner(mark_kind(), std::move(memory)),
        extent(marked),
        layout(marked.sparse ? std::optional(*gaps) : std::nullopt) {}

  [[nodiscard]] Owner& memory() const noexcept { return *origin(); }

  const Extent extent;
  const std::optional<Layout> layout;
};

bool ends_at_drop(const Owner& owner) noexcept {
  return owner.kind().options().release == Release::at_drop;
}

const Title& title_of(const backend::Command& command) {
  if (const auto* launch = std::get_if<backend::Launch>(&command.operation)) {
    return launch->kernel->description().facts->title;
  }
  // In the order of the variant.
  static const auto* const titles = [] {
    auto* all = new std::vector<Title>;
    for (const char* title :
         {"", "", "a copy", "a fill", "a host call", "", "", "another library's work"}) {
      all->push_back(std::make_shared<std::string>(title));
    }
    return all;
  }();
  return (*titles)[command.operation.index()];
}

Mode mode_of(const backend::Kernel& kernel, std::size_t index) {
  const std::vector<Parameter>& parameters = kernel.description().parameters;
  const bool is_const = !parameters.empty() && parameters[index].form != Parameter::Form::value &&
                        !parameters[index].writes;
  return is_const ? Mode::reads : Mode::writes;
}

bool uses_variables(const backend::Kernel& kernel) noexcept {
  const KernelFacts& facts = *kernel.description().facts;
  return !facts.variables.empty() || (facts.library && facts.library->has_globals);
}

bool covers(MemoryRange whole, MemoryRange part) noexcept {
  const auto begin = reinterpret_cast<order::Address>(whole.address);
  const auto first = reinterpret_cast<order::Address>(part.address);
  return begin <= first && first + part.bytes <= begin + whole.bytes;
}

/// Null if elements share bytes, which then stand for the whole span.
std::shared_ptr<const order::Lattice> lattice_of(const Layout& layout) {
  const int bits = layout.dtype().storage_bits();
  if (bits % 8 != 0) return nullptr;
  auto lattice = std::make_shared<order::Lattice>();
  lattice->element_bytes = bits / 8;
  for (std::size_t axis = 0; axis < layout.shape().size(); ++axis) {
    if (layout.shape()[axis] == 1) continue;
    lattice->axes.push_back({layout.shape()[axis], std::abs(layout.strides()[axis]) * (bits / 8)});
  }
  return lattice;
}

}  // namespace

Handle mark(Handle memory, Extent extent, const Layout* layout) {
  return memory ? Handle(make_owner<Mark>(std::move(memory), extent, layout)) : Handle();
}

Anchored::~Anchored() = default;

Footprint::Footprint(const backend::Command& given, bool exact)
    : command(&given), is_exact(exact), named_(given.uses) {
  spans_.reserve(usual_uses);
  if (exact) title_ = title_of(given);
  const auto* launch = std::get_if<backend::Launch>(&given.operation);
  const backend::Kernel* kernel = launch != nullptr ? launch->kernel : nullptr;
  if (kernel != nullptr) begin_launch(*kernel);
  for_each_extent(given,
                  [this, kernel](std::size_t index, const Extent& extent, const Layout* layout) {
                    add(*named_[index], extent, layout, kernel);
                  });
  end_launch();
}

Footprint::Footprint(Owner& executable, std::span<const NodeUse> uses, bool exact)
    : is_exact(exact), is_replay(true), only_named_(&executable), named_(&only_named_, 1) {
  const std::string label = exact ? label_of(executable) : "";
  const std::string replay = label.empty() ? "a replay" : "the replay of '" + label + "'";
  const backend::Kernel* last = nullptr;
  for (const NodeUse& use : uses) {
    const auto* kernel = static_cast<const backend::Kernel*>(use.kernel.owner());
    // A launch's first use is its kernel.
    const bool begins_launch = use.owner.owner() == kernel && use.extent.mode == Mode::nothing;
    if (begins_launch || kernel != last) end_launch();
    if (exact && (kernel != last || !title_)) {
      title_ = std::make_shared<std::string>(
          kernel != nullptr ? *kernel->description().facts->title + " in " + replay : replay);
    }
    if (begins_launch) begin_launch(*kernel);
    last = kernel;
    if (exact) reached_.push_back(use.owner);
    add(*use.owner.owner(), use.extent, nullptr, kernel);
  }
  end_launch();
}

Footprint::Footprint(const Tensor& tensor, bool exact)
    : is_exact(exact), only_named_(tensor.owner()), named_(&only_named_, 1) {
  add_range(*tensor.owner(), extent_of(tensor, tensor.is_read_only() ? Mode::reads : Mode::writes),
            nullptr);
  exact_.clear();
}

void Footprint::add(Owner& owner, Extent extent, const Layout* layout,
                    const backend::Kernel* kernel) {
  if (extent.mode == Mode::nothing) return;
  if (extent.mode == Mode::records_event) {
    if (is_exact) recorded_.push_back(&owner);
    return;
  }
  if (extent.whole) return add_held(owner, extent, false);
  // What an argument keeps alive may be what its pointers lead to, whatever its own type is.
  if (keeps_others(owner)) add_held(owner, extent, true);
  if (extent.mode == Mode::reads && launched_ != nullptr)
    said_reads_.push_back({extent.begin, extent.bytes});
  if (extent.mode == Mode::unsaid && extent.typed) extent.mode = mode_of(*kernel, extent.argument);
  add_range(owner, extent, layout);
}

void Footprint::add_range(Owner& owner, const Extent& extent, const Layout* layout) {
  if (extent.bytes == 0) return;
  Owner& tenant = ends_at_drop(owner) ? lasting_holder(owner, extent.begin) : owner;
  const auto begin = reinterpret_cast<order::Address>(extent.begin);
  const order::Access& span =
      spans_.emplace_back(order::Access{.begin = begin,
                                        .end = begin + extent.bytes,
                                        .tenant = &tenant,
                                        .writes = extent.mode != Mode::reads});
  // A graph keeps no layouts.
  if (!is_exact || (extent.sparse && layout == nullptr)) return;
  order::Access& access = exact_.emplace_back(span);
  if (extent.sparse) access.lattice = lattice_of(*layout);
  access.argument = extent.argument;
  access.command = title_;
  if (const auto* import = dynamic_cast<const Anchored*>(&owner);
      import != nullptr && import->anchor) {
    access.tenant = import->anchor.owner();
    access.sole_tenant = true;
  }
}

/// A use is forgotten with its tenant, so a group cannot be that: it may go while the work runs. Of
/// what it holds, this gives the owner of `address` or, if none says so, any that lasts.
Owner& Footprint::lasting_holder(Owner& owner, const void* address) {
  Owner* found = &owner;
  std::set<const Owner*> seen;
  std::size_t next = reached_.size();
  for (reached_.push_back(Handle::share(owner)); next < reached_.size(); ++next) {
    Owner& each = *reached_[next].owner();
    if (ends_at_drop(each)) {
      for_each_edge(each, [&](Owner& held) {
        if (seen.insert(&held).second) reached_.push_back(Handle::share(held));
      });
      continue;
    }
    const MemoryRange memory = each.memory_range();
    if (reinterpret_cast<order::Address>(address) -
            reinterpret_cast<order::Address>(memory.address) <
        memory.bytes)
      return each;
    if (found == &owner) found = &each;
  }
  return *found;
}

/// An owner that has memory stands for that. Any other, such as a group, stands for what it holds.
void Footprint::add_held(Owner& owner, Extent extent, bool only_kept) {
  std::vector<std::pair<Owner*, Mode>> open;
  Mode mode = extent.mode;
  const std::function<void(Owner&)> reach = [&](Owner& next) {
    if (!seen_.emplace(&next, mode).second) return;
    reached_.push_back(Handle::share(next));
    open.emplace_back(&next, mode);
  };
  only_kept ? for_each_kept(owner, reach) : reach(owner);
  const auto add_memory = [&](Owner& holder, MemoryRange memory) {
    Extent all = extent_at(memory.address, memory.bytes, mode);
    all.sparse = extent.whole && extent.sparse;
    all.argument = extent.argument;
    add_range(holder, all, nullptr);
  };
  while (!open.empty()) {
    Owner& next = *open.back().first;
    mode = open.back().second;
    open.pop_back();
    if (const auto* marked = dynamic_cast<const Mark*>(&next)) {
      Extent inner = marked->extent;
      inner.argument = extent.argument;
      inner.mode = mode = inner.mode == Mode::unsaid ? mode : inner.mode;
      if (mode == Mode::nothing) continue;
      if (inner.whole) {
        reach(marked->memory());
        continue;
      }
      if (mode == Mode::reads && launched_ != nullptr)
        said_reads_.push_back({inner.begin, inner.bytes});
      reached_.push_back(Handle::share(marked->memory()));
      add_range(marked->memory(), inner, marked->layout ? &*marked->layout : nullptr);
      for_each_kept(marked->memory(), reach);
    } else if (const MemoryRange memory = next.memory_range(); memory.address != nullptr) {
      if (mode == Mode::reads && launched_ != nullptr) said_reads_.push_back(memory);
      add_memory(next, memory);
      for_each_kept(next, reach);
    } else {
      if (const auto* kernel = dynamic_cast<const backend::Kernel*>(&next))
        add_held_kernel(*kernel, mode);
      for_each_adopted(next, [&](MemoryRange adopted) { add_memory(next, adopted); });
      for_each_edge(next, reach);
    }
  }
}

void Footprint::begin_launch(const backend::Kernel& kernel) noexcept {
  if (uses_variables(kernel)) launched_ = &kernel;
}

void Footprint::end_launch() {
  if (launched_ == nullptr) return;
  add_variables(*launched_, !writes_no_variable_, said_reads_);
  launched_ = nullptr;
  writes_no_variable_ = false;
  said_reads_.clear();
}

void Footprint::add_held_kernel(const backend::Kernel& kernel, Mode mode) {
  // A typed kernel and the plain one share their facts.
  if (launched_ != nullptr && launched_->description().facts == kernel.description().facts) {
    writes_no_variable_ |= mode == Mode::reads;
  } else if (uses_variables(kernel)) {
    add_variables(kernel, mode != Mode::reads, {});
  }
}

void Footprint::add_variables(const backend::Kernel& kernel, bool may_write,
                              std::span<const MemoryRange> only_read) {
  const KernelFacts& facts = *kernel.description().facts;
  LibraryFacts& library = *facts.library;
  Owner& tenant =
      library.library != nullptr ? *library.library : const_cast<backend::Kernel&>(kernel);
  const auto add_variable = [&](MemoryRange variable, bool written) {
    if (variable.bytes == 0) return;
    // The write is only assumed, so the race check is told of a read.
    add_range(tenant, extent_at(variable.address, variable.bytes, Mode::reads), nullptr);
    spans_.back().writes = written && std::ranges::none_of(only_read, [&](MemoryRange said) {
                             return covers(said, variable);
                           });
  };
  for (const MemoryRange variable : facts.variables) add_variable(variable, may_write);
  const std::scoped_lock lock(library.mutex);
  for (const auto& [variable, tracked] : library.globals) {
    // Any kernel may read a constant, and one whose code is unknown may write anything.
    if (!tracked || !facts.surveyed) add_variable(variable, may_write && !facts.surveyed);
  }
}

}  // namespace tenure::detail
