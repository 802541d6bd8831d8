/// Adding and walking edges, and keeping the lifetime graph free of cycles (invariant 2).
///
/// Ranks fall along every edge. A new edge that agrees with the ranks needs no search. For any
/// other edge the ranks below it are lowered until it agrees, and it is a cycle exactly if that
/// lowering reaches the edge's own dependent.
module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <queue>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.core;

namespace tenure::detail {

struct Edges::Extras {
  Mutex<Lock::owner> mutex;
  std::vector<Handle> kept;
  std::string label;
};

void Edges::free_extras() const noexcept { delete extras; }

namespace {

Edges::Extras& extras_of(Owner& owner) {
  std::atomic<Edges::Extras*>& extras = edges_of(owner).extras;
  if (extras == nullptr) {
    auto* fresh = new Edges::Extras;
    if (Edges::Extras* none = nullptr; !extras.compare_exchange_strong(none, fresh)) delete fresh;
  }
  return *extras;
}

}  // namespace

void for_each_kept(Owner& owner, const std::function<void(Owner&)>& visit) {
  Edges::Extras* extras = edges_of(owner).extras;
  if (extras == nullptr) return;
  // `visit` takes other owners' locks, so it runs without this one. The list only grows.
  const auto at = [extras](std::size_t index) {
    const std::scoped_lock lock(extras->mutex);
    return index < extras->kept.size() ? extras->kept[index].owner() : nullptr;
  };
  for (std::size_t index = 0; Owner* next = at(index); ++index) visit(*next);
}

void store_label(Owner& owner, std::string_view label) {
  const std::scoped_lock lock(extras_of(owner).mutex);
  extras_of(owner).label = label;
}

std::string label_of(Owner& owner) {
  Edges::Extras* extras = edges_of(owner).extras;
  if (extras == nullptr) return {};
  const std::scoped_lock lock(extras->mutex);
  return extras->label;
}

std::vector<Handle> walk_edges(OwnerList starts, const std::function<bool(Owner&)>& enter) {
  std::vector<Handle> reached;
  std::unordered_set<const Owner*> seen;
  const auto reach = [&](Owner& owner) {
    if (seen.insert(&owner).second) reached.push_back(Handle::share(owner));
  };
  for (Owner* start : starts) reach(*start);
  for (std::size_t next = 0; next < reached.size();) {
    if (Owner& owner = *reached[next++].owner(); enter(owner)) for_each_edge(owner, reach);
  }
  return reached;
}

void for_each_edge(Owner& owner, const std::function<void(Owner&)>& visit) {
  if (owner.origin_ != nullptr) visit(*owner.origin_);
  owner.for_each_owner(visit);
  for_each_kept(owner, visit);
}

namespace {

/// The gap in rank that is left below a lowered owner, so that an owner with many dependents is
/// seldom lowered again.
constexpr std::uint64_t gap = 1U << 16U;

struct Cycles {
  Mutex<Lock::cycles> mutex;
};

bool ranks_allow(Owner& dependent, Owner& owner) noexcept {
  rank_of(owner);
  return edges_of(dependent).may_hold(edges_of(owner));
}

/// Lowers the ranks of `owner` and all that it holds to below that of `dependent`. Throws
/// `UsageError` on a cycle, and then changes nothing.
void lower_below(Owner& dependent, Owner& owner) {
  struct Lowered {
    Handle handle;  // Another thread may cut the edge that led here.
    std::uint64_t rank;
  };
  std::unordered_map<Owner*, Lowered> lowered;
  // Highest first, so that each owner comes up once, after all its dependents.
  std::priority_queue<std::pair<std::uint64_t, Owner*>> open;
  const auto lower = [&](Owner& next, std::uint64_t rank) {
    const auto [entry, added] = lowered.try_emplace(&next, Handle::share(next), rank);
    entry->second.rank = std::min(entry->second.rank, rank);
    if (added) open.emplace(rank_of(next), &next);
  };

  for (lower(owner, rank_of(dependent) - 1); !open.empty();) {
    Owner& next = *open.top().second;
    open.pop();
    if (&next == &dependent) {
      throw UsageError(text(
          "make a '{}' depend on a '{}': that would close a cycle, and neither could be released",
          dependent.kind().name(), owner.kind().name()));
    }
    const std::uint64_t ceiling = lowered.at(&next).rank;
    for_each_edge(next, [&](Owner& edge) {
      if (rank_of(edge) >= ceiling) lower(edge, ceiling - gap);
    });
  }
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): any order will do.
  for (const auto& [each, entry] : lowered) edges_of(*each).rank = entry.rank;
}

}  // namespace

void refuse_cycle(Owner& dependent, Owner& owner) {
  if (ranks_allow(dependent, owner)) return;
  const DeferralScope deferral;
  const std::scoped_lock lock(support::per_process<Cycles>().mutex);
  if (!ranks_allow(dependent, owner)) lower_below(dependent, owner);
}

void add_kept_edge(Owner& dependent, const Handle& owner) {
  const DeferralScope deferral;
  // Without the lock two threads could each pass the check, and close a cycle between them.
  const std::scoped_lock lock(support::per_process<Cycles>().mutex);
  if (!ranks_allow(dependent, *owner.owner())) lower_below(dependent, *owner.owner());
  dependent.inherit_readiness(*owner.owner());
  const std::scoped_lock kept_lock(extras_of(dependent).mutex);
  extras_of(dependent).kept.push_back(owner);
}

}  // namespace tenure::detail
