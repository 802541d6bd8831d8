/// The routes: the edges listed backwards, from each owner to its dependents. Work stamps only the
/// owners that it names, so a wait or a cut edge first copies the dependents' stamps (invariant 9).
///
/// Allocators, devices and services list no dependents, since that would cost each allocation and
/// import a lock. A wait for one of those owners, or a cut beneath one, covers all queued work. An
/// owner that is made over exported memory counts as a dependent of the exporter: see
/// modules/tensor/foreign_memory.cpp.
module;
#include <algorithm>
#include <atomic>
#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <set>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
module tenure.core;

namespace tenure::detail {

/// One owner's list of dependents. Every dependent that work can use is listed, unless the owner
/// has called `expect_many_dependents`.
///
/// A junction outlives its owner, so that destroying an owner need not visit all that the owner
/// holds. The table's mutex guards it.
struct Junction {
  /// Null once the owner has gone.
  Owner* owner = nullptr;
  /// Keeps the junction for as long as the owner lives.
  std::shared_ptr<Junction> self;
  /// May also list repeats, dependents that have gone, and edges that have been cut.
  boost::container::small_vector<std::shared_ptr<Junction>, 2> dependents;
};

namespace {

/// An owner that has a junction cannot finish its destructor while the mutex is held.
struct Table {
  Mutex<Lock::routes> mutex;
  /// False once a link has been lost for want of memory.
  bool complete = true;
};

Table& table() { return support::per_process<Table>(); }

/// Guarded by the table's mutex. It starts high, since ranks are also lowered.
std::uint64_t last_rank = std::uint64_t{1} << 63U;

// `junction_of`, `prune` and `link` need the table's mutex.

Junction& junction_of(Owner& owner) {
  if (Junction* known = edges_of(owner).junction) return *known;
  const auto made = std::make_shared<Junction>();
  made->owner = &owner;
  made->self = made;
  edges_of(owner).junction = made.get();
  return *made;
}

/// Removes the repeats, and the dependents that have gone.
void prune(Junction& junction) noexcept {
  auto& dependents = junction.dependents;
  std::ranges::sort(dependents);
  dependents.erase(std::unique(dependents.begin(), dependents.end()), dependents.end());
  const auto gone = std::partition(dependents.begin(), dependents.end(),
                                   [](const auto& each) { return each->owner != nullptr; });
  // Update this before any junction is freed, since a new junction may then get the freed address.
  edges_of(*junction.owner).last_dependent =
      gone != dependents.begin() ? (gone - 1)->get() : nullptr;
  dependents.erase(gone, dependents.end());
}

void link(Owner& dependent, Owner& owner) noexcept try {
  Junction& above = junction_of(dependent);
  Junction& below = junction_of(owner);
  if (below.dependents.size() == below.dependents.capacity()) {
    prune(below);
    below.dependents.reserve(2 * below.dependents.size());
  }
  below.dependents.push_back(above.self);
  edges_of(owner).last_dependent = &above;
} catch (const std::bad_alloc&) {
  table().complete = false;
}

/// Whether to go on from an owner to one of its dependents. The table's mutex is held.
using Follows = std::function<bool(Owner& dependent, const Owner& held)>;

bool always(Owner& /*dependent*/, const Owner& /*held*/) { return true; }

/// Adds the unfinished or failed work that names `owner`.
void add_work_on(Owner& owner, Points& points) {
  stamps_of(owner).for_each([&points](const Stamps::Reading& stamp) {
    if (!stamp.finished || stamp.timeline->failed(stamp.used)) {
      points.push_back({stamp.timeline, stamp.used});
    }
  });
}

/// The unfinished or failed work that names an owner which leads to `start`. A dependent that has
/// gone has left its stamps with what it held, so read those of `start` afterwards.
Points work_above(Owner& start, const Follows& follows) {
  Points points;
  std::unordered_set<const Owner*> seen{&start};
  const std::scoped_lock lock(table().mutex);
  for (std::vector<Owner*> open{&start}; !open.empty();) {
    Owner& held = *open.back();
    open.pop_back();
    // If some dependents are unknown, any work at all may have come by way of them.
    if (!table().complete || edges_of(held).hides_dependents()) return unfinished_work();
    if (edges_of(held).last_dependent == nullptr) continue;
    Junction& junction = *edges_of(held).junction;
    prune(junction);
    for (const std::shared_ptr<Junction>& above : junction.dependents) {
      Owner& dependent = *above->owner;
      if (!follows(dependent, held) || !seen.insert(&dependent).second) continue;
      open.push_back(&dependent);
      add_work_on(dependent, points);
    }
  }
  return points;
}

}  // namespace

std::uint64_t rank_of(Owner& owner) noexcept {
  std::atomic<std::uint64_t>& rank = edges_of(owner).rank;
  if (rank == 0) {
    // All that the owner holds has been ranked before, and so is lower.
    const std::scoped_lock lock(table().mutex);
    if (rank == 0) rank = ++last_rank;
  }
  return rank;
}

void note_edge(Owner& dependent, Owner& owner) noexcept {
  rank_of(owner);
  if (edges_of(owner).needs_note(edges_of(dependent))) add_route(dependent, owner);
}

void add_route(Owner& dependent, Owner& owner) noexcept {
  const std::scoped_lock lock(table().mutex);
  link(dependent, owner);
}

void pass_stamps(Owner& holder, Owner& owner) {
  if (edges_of(holder).has_dependents()) stamps_of(owner).add_uses(work_above(holder, always));
  if (stamps_of(holder).known_unused()) return;
  stamps_of(owner).add_uses(stamps_of(holder).unfinished_uses());
}

Points work_reaching(Owner& owner) {
  Points points = edges_of(owner).has_dependents() ? work_above(owner, always) : Points();
  add_work_on(owner, points);
  return points;
}

void gather_stamps(Owner& owner) {
  if (!edges_of(owner).has_dependents()) return;
  // A link outlasts a cut edge. So each dependent that has ever cut an edge is asked whether this
  // edge is still there, which is possible only without the mutex.
  std::vector<std::pair<Handle, const Owner*>> doubtful;
  Points points = work_above(owner, [&doubtful](Owner& dependent, const Owner& held) {
    if (edges_of(dependent).has_cut) {
      doubtful.emplace_back(Handle(), &held).first = Handle::try_share(dependent);
    }
    return true;
  });
  std::set<std::pair<const Owner*, const Owner*>> cut;
  for (const auto& [dependent, held] : doubtful) {
    if (points.empty() || !dependent) continue;
    bool holds = false;
    for_each_edge(*dependent.owner(), [&holds, held](Owner& edge) { holds |= &edge == held; });
    if (!holds) cut.emplace(dependent.owner(), held);
  }
  // Each cut has passed on the stamps of the work that came before it.
  if (!cut.empty()) {
    points = work_above(owner, [&cut](Owner& dependent, const Owner& held) {
      return !cut.contains({&dependent, &held});
    });
  }
  stamps_of(owner).add_uses(points);
}

void forget_routes(Owner& owner) noexcept {
  const std::scoped_lock lock(table().mutex);
  Junction& junction = *edges_of(owner).junction;
  junction.owner = nullptr;
  junction.dependents.clear();
  const std::shared_ptr<Junction> last = std::move(junction.self);
}

}  // namespace tenure::detail
