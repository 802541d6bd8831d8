/// Kinds, owners, handles and groups.
module;
#include <pthread.h>

#include <atomic>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
#include "modules/support/thread_blocks.hpp"
module tenure.core;

import :release;

namespace tenure {
namespace {

struct KindTable {
  detail::Mutex<detail::Lock::leaf> mutex;
  std::list<detail::KindRecord> records;
};

KindTable& kinds() {
  static auto* const instance = new KindTable;
  return *instance;
}

/// A child of `fork` keeps its parent's kinds, so no other thread may hold their lock at the fork.
[[maybe_unused]] const int fork_handler = pthread_atfork(
    [] { kinds().mutex.lock(); }, [] { kinds().mutex.unlock(); }, [] { kinds().mutex.unlock(); });

detail::KindRecord* intern(std::string_view name, KindOptions options, bool is_kept_by_tenure) {
  if (name.empty()) throw UsageError("register a kind: its name is empty; give it one");
  const std::scoped_lock lock(kinds().mutex);
  for (auto& record : kinds().records) {
    if (record.name == name && record.options.release == options.release &&
        record.options.needs_origin == options.needs_origin &&
        record.options.recorded_only == options.recorded_only &&
        record.options.may_wait == options.may_wait &&
        record.is_kept_by_tenure == is_kept_by_tenure) {
      ++record.registrations;
      return &record;
    }
  }
  kinds().records.push_back({.name = std::string(name),
                             .options = options,
                             .is_kept_by_tenure = is_kept_by_tenure,
                             .registrations = 1});
  return &kinds().records.back();
}

[[noreturn]] void refuse_missing_origin(Kind kind) {
  throw UsageError(
      text("create an owner of kind '{}': it needs an origin that keeps its plugin loaded, such as "
           "the service that makes it",
           kind.name()));
}

}  // namespace

Kind::Kind(std::string_view name, KindOptions options) : record_(intern(name, options, false)) {}

Kind detail::Kinds::kept_by_tenure(std::string_view name) { return Kind(intern(name, {}, true)); }

void detail::Kinds::require(std::string_view name) {
  const std::scoped_lock lock(kinds().mutex);
  for (auto& record : kinds().records) {
    if (record.registrations > 0 && record.name == name) return;
  }
  throw UsageError(text(
      "unknown kind '{}': check the name, and that the plugin which registers it is loaded", name));
}

void detail::Kinds::unregister(Kind kind) noexcept {
  const std::scoped_lock lock(kinds().mutex);
  if (kind.record_->registrations > 0) --kind.record_->registrations;
}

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
  const auto note = [&owner](Owner& held) { owner.note_edge_to(held); };
  if (owner.origin_ != nullptr) note(*owner.origin_);
  if (owner.edges_.is_listed) owner.for_each_owner(note);
  tell_observers([&owner](Observer& each) { each.created(owner); });
}

void* Owner::operator new(std::size_t bytes) { return support::ThreadBlocks::allocate(bytes); }

void Owner::operator delete(void* block, std::size_t bytes) noexcept {
  support::ThreadBlocks::deallocate(block, bytes);
}

void* Owner::operator new(std::size_t bytes, std::align_val_t alignment) {
  return ::operator new(bytes, alignment);
}

void Owner::operator delete(void* block, std::align_val_t alignment) noexcept {
  ::operator delete(block, alignment);
}

void* Owner::native() {
  throw UsageError(
      text("get a native handle: unknown kind '{}'; its owners have no native handle "
           "unless they override Owner::native",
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

bool Owner::recycle(const detail::Progress& /*timeline*/, detail::Tick /*last_use*/) noexcept {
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

Handle Handle::try_share(Owner& owner) noexcept {
  assert(owner.weak_ && "the owner must call allow_weak_access");
  for (std::size_t count = owner.count_; count != 0;) {
    if (owner.count_.compare_exchange_weak(count, count + 1)) return Handle(&owner);
  }
  return {};
}

void Handle::keep_alive(const Handle& other) const {
  (void)other.checked("add a dependency");
  detail::add_kept_edge(checked("add a dependency"), other);
}

void Handle::set_label(std::string_view label) const {
  detail::store_label(checked("set a label"), label);
  detail::tell_observers([&](detail::Observer& each) { each.labelled(*owner_, label); });
}

std::string Handle::label() const { return detail::label_of(checked("get a label")); }

Handle Handle::nearest(std::string_view kind) const {
  Owner& start = checked("get a native handle");
  detail::Kinds::require(kind);
  const auto is_other = [kind](Owner& owner) { return owner.kind().name() != kind; };
  for (const Handle& held : detail::walk_edges(std::span(&owner_, 1), is_other)) {
    if (!is_other(*held.owner())) return held;
  }
  throw UsageError(text("get a native handle: this '{}' depends on no owner of kind '{}'",
                        start.kind().name(), kind));
}

void detail::refuse_empty(const char* operation) {
  throw UsageError(support::empty_handle(operation));
}

namespace {

class Members final : public Owner {
 public:
  explicit Members(std::vector<Handle> members)
      : Owner(group_kind()), members_(std::move(members)) {
    std::erase_if(members_, [](const Handle& member) { return !member; });
    for (const Handle& member : members_) inherit_readiness(*member.owner());
  }

 private:
  static Kind group_kind() {
    static const Kind kind("group", {.release = Release::at_drop});
    return kind;
  }

  void for_each_owner(const Visitor& visit) const override {
    for (const Handle& member : members_) visit(*member.owner());
  }

  std::vector<Handle> members_;
};

}  // namespace

Group::Group(std::vector<Handle> members) : Handle(make_owner<Members>(std::move(members))) {}

std::uint64_t detail::version_of(Owner& owner) noexcept {
  static std::atomic<std::uint64_t> last{0};
  std::uint64_t version = owner.version_;
  while (version == 0 || version % 2 != 0) {
    const bool is_used_up =
        version == 0 || (version + 1) >> version_bits != version >> version_bits;
    const std::uint64_t next = is_used_up ? ++last << version_bits : version + 1;
    if (owner.version_.compare_exchange_strong(version, next)) return next;
  }
  return version;
}

}  // namespace tenure
