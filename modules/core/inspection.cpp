/// The register of live owners, kept only while tracking is on.
module;
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <new>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>
module tenure.core;

import :internal;

namespace tenure {

using detail::Graph;

namespace {

/// A listed owner cannot begin its release while the mutex is held.
struct Register {
  std::mutex mutex;
  std::unordered_map<Owner*, std::uint64_t> ids;
  std::uint64_t last_id = 0;
};

Register& live() {
  static auto* const instance = [] {
    const auto unlock = [] { live().mutex.unlock(); };
    pthread_atfork([] { live().mutex.lock(); }, unlock, unlock);
    return new Register;
  }();
  return *instance;
}

}  // namespace

std::atomic<bool> detail::tracking{false};

void detail::track(Owner& owner) noexcept {
  const std::scoped_lock lock(live().mutex);
  try {
    live().ids.emplace(&owner, ++live().last_id);
    Graph::tracked(owner) = true;
  } catch (const std::bad_alloc&) {
    Graph::tracked(owner) = false;
  }
}

void detail::untrack(Owner& owner) noexcept {
  const std::scoped_lock lock(live().mutex);
  live().ids.erase(&owner);
}

void track_owners(bool on) noexcept { detail::tracking.store(on, std::memory_order_relaxed); }

std::vector<LiveOwner> snapshot() {
  std::vector<LiveOwner> owners;
  std::unordered_map<std::uint64_t, std::size_t> edges_to;
  {
    const std::scoped_lock lock(live().mutex);
    const auto& ids = live().ids;
    for (const auto& [owner, id] : ids) {
      LiveOwner entry{.id = id,
                      .kind = owner->kind().name(),
                      .label = Graph::label(*owner),
                      .bytes = owner->extent().bytes,
                      .handles = Graph::handles(*owner)};
      Graph::for_each_edge(*owner, [&](Owner& edge) {
        const auto found = ids.find(&edge);
        if (found == ids.end()) return;
        entry.owners.push_back(found->second);
        ++edges_to[found->second];
      });
      for (const detail::Point& use : Graph::unfinished(*owner, &detail::Stamp::used)) {
        const auto found = ids.find(use.clock->identity);
        entry.in_use_on.push_back(found == ids.end() ? 0 : found->second);
      }
      owners.push_back(std::move(entry));
    }
  }
  for (LiveOwner& owner : owners) owner.handles -= std::min(owner.handles, edges_to[owner.id]);
  std::ranges::sort(owners, {}, &LiveOwner::id);
  return owners;
}

}  // namespace tenure
