module;
#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <memory>
#include <memory_resource>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/device/order/log.hpp"
module tenure.device;

import :ordering;

namespace tenure::detail {
namespace {

using Title = std::shared_ptr<const std::string>;

bool ends_at_drop(const Owner& owner) noexcept {
  return owner.kind().options().release == Release::at_drop;
}

const Title& title_of(const backend::Command& command) {
  if (const auto* launch = command.as<backend::Launch>()) {
    return launch->kernel->description().title;
  }
  // One title for each alternative of `Command::operation`, in order.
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

constinit thread_local const std::string* call_site = nullptr;

Title with_call_site(Title title) {
  if (call_site == nullptr) return title;
  return std::make_shared<std::string>(*title + " (" + *call_site + ")");
}

bool uses_variables(const backend::Kernel& kernel) noexcept {
  const backend::Kernel::Description& code = kernel.description();
  return !code.variables.empty() || (code.library && code.library->has_globals());
}

bool covers(MemoryRange whole, MemoryRange part) noexcept {
  const auto begin = reinterpret_cast<order::Address>(whole.address);
  const auto first = reinterpret_cast<order::Address>(part.address);
  return begin <= first && first + part.bytes <= begin + whole.bytes;
}

/// The bytes that a strided view touches. Null if its elements are not whole bytes, and then the
/// view counts as touching its whole span.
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

Anchored::~Anchored() = default;

CallSite::CallSite(std::string where) noexcept
    : where_(std::move(where)), outer_(std::exchange(call_site, &where_)) {}

CallSite::~CallSite() { call_site = outer_; }

Footprint::Footprint(const backend::Command& given, bool exact) : command(given), is_exact(exact) {
  spans_.reserve(usual_uses);
  if (const auto* replay = command.as<backend::Replay>()) {
    add_nodes(*replay->graph);
    return;
  }
  if (exact) title_ = with_call_site(title_of(command));
  const auto* launch = command.as<backend::Launch>();
  add_all(launch != nullptr ? launch->kernel : nullptr, command.accesses);
}

void Footprint::add_nodes(const backend::Launchable& graph) {
  const std::string label = is_exact ? label_of(*command.accesses.front().owner) : "";
  const std::string replay = label.empty() ? "a replay" : "the replay of '" + label + "'";
  backend::GraphAccesses all = graph.accesses();
  reached_ = std::move(all.owners);
  std::span<const backend::Access> rest = all.accesses;
  for (const auto [kernel, count] : all.nodes) {
    if (is_exact) {
      title_ = with_call_site(std::make_shared<std::string>(
          kernel != nullptr ? *kernel->description().title + " in " + replay : replay));
    }
    add_all(kernel, rest.first(count));
    rest = rest.subspan(count);
  }
}

void Footprint::add_all(const backend::Kernel* kernel, std::span<const backend::Access> accesses) {
  if (kernel != nullptr && uses_variables(*kernel)) launched_ = kernel;
  for (const backend::Access& access : accesses) add(access);
  if (launched_ == nullptr) return;
  add_variables(*launched_, !writes_no_variable_, said_reads_);
  launched_ = nullptr;
  writes_no_variable_ = false;
  said_reads_.clear();
}

void Footprint::add(const backend::Access& access) {
  const Extent& extent = access.extent;
  if (extent.mode == Mode::none) return;
  if (extent.mode == Mode::records_event) {
    if (is_exact) recorded_.push_back(access.owner);
    return;
  }
  if (extent.whole) return add_held(*access.owner, extent, false);
  // An argument of any type may contain pointers to what it keeps alive, so that memory counts too.
  if (keeps_others(*access.owner)) add_held(*access.owner, extent, true);
  if (extent.mode == Mode::reads && !extent.inferred && launched_ != nullptr) {
    said_reads_.push_back({extent.begin, extent.bytes});
  }
  add_range(*access.owner, extent, access.layout);
}

void Footprint::add_range(Owner& owner, const Extent& extent, const Layout* layout) {
  if (extent.bytes == 0) return;
  Owner& allocation = ends_at_drop(owner) ? lasting_holder(owner, extent.begin) : owner;
  const auto begin = reinterpret_cast<order::Address>(extent.begin);
  order::ByteAccess& span = spans_.emplace_back();
  span.begin = begin;
  span.end = begin + extent.bytes;
  span.allocation = &allocation;
  span.writes = extent.mode != Mode::reads;
  // A graph keeps no layouts, so the race check cannot see a node's access that has gaps.
  if (!is_exact || extent.unchecked || (extent.sparse && layout == nullptr)) return;
  order::ByteAccess& access = exact_.emplace_back(span);
  if (extent.sparse) access.lattice = lattice_of(*layout);
  access.argument = extent.argument;
  access.command = title_;
  if (const auto* import = dynamic_cast<const Anchored*>(&owner);
      import != nullptr && import->anchor) {
    access.allocation = import->anchor.owner();
    access.exclusive = true;
  }
}

/// Finds the owner under which to log an access through a group. An access is forgotten when its
/// owner is released, and a group may be released while the work still runs. So this returns the
/// owner of `address` among those that `owner` holds. If none claims the address, it returns any
/// held owner that outlasts the work.
Owner& Footprint::lasting_holder(Owner& owner, const void* address) {
  Owner* found = &owner;
  for (Handle& held : walk_edges(std::span<Owner* const>(&found, 1), ends_at_drop)) {
    Owner& each = *reached_.emplace_back(std::move(held)).owner();
    if (ends_at_drop(each)) continue;
    if (covers(each.memory_range(), {address, 1})) return each;
    if (found == &owner) found = &each;
  }
  return *found;
}

/// Adds the memory of `owner` and of what it keeps alive. An owner with no memory, such as a group,
/// contributes all that it holds. With `only_kept`, the owner's own memory is left out.
void Footprint::add_held(Owner& owner, Extent extent, bool only_kept) {
  std::vector<std::pair<Owner*, Mode>> open;
  Mode mode = extent.inferred ? Mode::unknown : extent.mode;
  const std::function<void(Owner&)> reach = [&](Owner& next) {
    if (!seen_.emplace(&next, mode).second) return;
    reached_.push_back(Handle::share(next));
    open.emplace_back(&next, mode);
  };
  only_kept ? for_each_kept(owner, reach) : reach(owner);
  const auto add_memory = [&](Owner& holder, MemoryRange memory) {
    Extent all = extent_at(memory.address, memory.bytes, mode);
    all.unchecked = extent.unchecked;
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
      inner.mode = mode = inner.mode == Mode::unknown ? mode : inner.mode;
      if (mode == Mode::none) continue;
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
      for (const MemoryRange adopted : adopted_memory(next)) add_memory(next, adopted);
      for_each_edge(next, reach);
    }
  }
}

void Footprint::add_held_kernel(const backend::Kernel& kernel, Mode mode) {
  // Functions are compared, not owners, because a typed kernel and its untyped original share one
  // function.
  if (launched_ != nullptr && launched_->description().function == kernel.description().function) {
    writes_no_variable_ |= mode == Mode::reads;
  } else if (uses_variables(kernel)) {
    add_variables(kernel, mode != Mode::reads, {});
  }
}

void Footprint::add_variables(const backend::Kernel& kernel, bool may_write,
                              std::span<const MemoryRange> only_read) {
  const backend::Kernel::Description& code = kernel.description();
  Owner* library = code.library->library();
  Owner& allocation = library != nullptr ? *library : const_cast<backend::Kernel&>(kernel);
  const auto add_variable = [&](MemoryRange variable, bool written, bool checked) {
    if (variable.bytes == 0) return;
    // The write is only assumed, so the race check is told of a read.
    Extent extent = extent_at(variable.address, variable.bytes, Mode::reads);
    extent.unchecked = !checked;
    add_range(allocation, extent, nullptr);
    spans_.back().writes = written && std::ranges::none_of(only_read, [&](MemoryRange said) {
                             return covers(said, variable);
                           });
  };
  for (const MemoryRange variable : code.variables) add_variable(variable, may_write, true);
  for (const auto& [variable, tracked] : code.library->globals()) {
    // Any kernel may read a constant, and one whose code is unknown may write anything.
    if (tracked && code.surveyed) continue;
    add_variable(variable, may_write && !code.surveyed, code.reads_constants || !code.surveyed);
  }
}

}  // namespace tenure::detail
