module;
#include <atomic>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure.core;

import :census;
import :release;

namespace tenure {
namespace {

[[noreturn]] void refuse_missing_origin(Kind kind) {
  throw UsageError(
      text("create an owner of kind '{}': it needs an origin that keeps its plugin loaded, such as "
           "the service that makes it",
           kind.name()));
}

}  // namespace

Kind detail::user_kind() {
  static const Kind kind("user");
  return kind;
}

Owner::Owner(Kind kind) : Owner(kind, Handle{}) {}

Owner::Owner(Kind kind, Handle&& origin) : kind_(kind), generation_(detail::process_generation()) {
  if (origin) {
    inherit_from(*origin.owner_);
    origin_ = std::exchange(origin.owner_, nullptr);
  } else if (kind.options().needs_origin) {
    refuse_missing_origin(kind);
  }
}

Owner::~Owner() {
  if (edges_.junction != nullptr) detail::forget_routes(*this);
  if (origin_ != nullptr && !releasing_) origin_->drop();
}

void detail::introduce(Owner& owner) noexcept {
  if (owner.origin_ != nullptr) owner.note_edge_to(*owner.origin_);
  owner.for_each_owner([&owner](Owner& member) { owner.note_edge_to(member); });
  if (any_lent) {
    const MemoryRange memory = owner.memory_range();
    if (memory.address != nullptr) link_to_lenders(owner, memory.address, memory.bytes);
  }
  if (Census::taking) Census::enter(owner);
}

void* Owner::native() {
  throw UsageError(text("get a native handle: unknown kind '{}', which registers no getter for one",
                        kind_.name()));
}

MemoryRange Owner::memory_range() const noexcept { return {}; }
detail::Holdings Owner::holdings() const noexcept { return {.memory = memory_range()}; }
void Owner::for_each_owner(const Visitor& /*visit*/) const {}
const void* Owner::domain() const noexcept { return nullptr; }
void Owner::destroy() noexcept { delete this; }

void Owner::release_on(Timeline& /*timeline*/) {
  throw UsageError(
      text("release in order: owners of kind '{}' must override release_on", kind_.name()));
}

bool Owner::leave_for_reuse(const detail::Progress& /*timeline*/,
                            detail::Tick /*last_use*/) noexcept {
  return false;
}

void Owner::inherit_producers(Owner& held) {
  stamps_.add_producers(held.stamps_.unfinished_producers());
}

void Owner::pass_stamps_to(Owner& held) {
  detail::publish(edges_.has_cut, true);
  detail::pass_stamps(*this, held);
}

void Owner::dropped() noexcept { detail::Disposal(*this).begin(); }

}  // namespace tenure
