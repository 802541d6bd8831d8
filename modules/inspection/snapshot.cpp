/// Snapshots: the live owners, each with the path that holds it.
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
module tenure.inspection;

namespace tenure {
namespace {

/// Whether new owners are added to the census.
constinit std::atomic<bool> tracking{false};

/// The list of tracked owners. An owner leaves the list before its destructor begins, and cannot
/// leave while the list is being read.
class Census final : public detail::Observer {
 public:
  /// Returns the owners in no order and with no paths. Edges count among `handles`, and may repeat.
  /// `hold` says only who would hold the handles: Tenure itself, or the program.
  [[nodiscard]] std::vector<LiveOwner> read() {
    std::vector<LiveOwner> owners;
    const std::scoped_lock lock(mutex);
    for (const auto& [owner, id] : ids_) {
      LiveOwner entry{.id = id,
                      .kind = owner->kind().name(),
                      .label = detail::label_of(*owner),
                      .bytes = owner->memory_range().bytes,
                      .handles = detail::count_of(*owner)};
      entry.hold = detail::Kinds::is_kept_by_tenure(owner->kind()) ? Hold::plugin : Hold::handle;
      detail::for_each_edge(*owner, [&](Owner& edge) {
        if (const std::uint64_t held = id_of(&edge)) entry.keeps_alive.push_back(held);
      });
      for (const detail::Point& use : detail::stamps_of(*owner).unfinished_uses()) {
        entry.in_use_on.push_back(id_of(detail::Track::of(*use.timeline).identity));
      }
      owners.push_back(std::move(entry));
    }
    return owners;
  }

  detail::Mutex<detail::Lock::census> mutex;

 private:
  void created(Owner& owner) noexcept override try {
    if (!tracking) return;
    const std::scoped_lock lock(mutex);
    ids_.emplace(&owner, ++last_id_);
    detail::observe(owner);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the owner is not tracked.
  }

  void released(Owner& owner) noexcept override {
    const std::scoped_lock lock(mutex);
    ids_.erase(&owner);
  }

  /// Zero for an owner that is not tracked.
  [[nodiscard]] std::uint64_t id_of(Owner* owner) const {
    const auto found = ids_.find(owner);
    return found != ids_.end() ? found->second : 0;
  }

  std::unordered_map<Owner*, std::uint64_t> ids_;
  std::uint64_t last_id_ = 0;
};

Census& census() {
  static auto* const instance = [] {
    const auto unlock = [] { census().mutex.unlock(); };
    pthread_atfork([] { census().mutex.lock(); }, unlock, unlock);
    return new Census;
  }();
  return *instance;
}

LiveOwner& by_id(std::vector<LiveOwner>& owners, std::uint64_t id) {
  return *std::ranges::lower_bound(owners, id, {}, &LiveOwner::id);
}

/// Gives each owner its shortest holding path, from a root of the earliest `Hold` that leads to it.
void find_paths(std::vector<LiveOwner>& owners, const std::vector<bool>& has_dependents) {
  const auto spread = [&](Hold hold, const auto& is_root) {
    std::vector<const LiveOwner*> queue;
    for (std::size_t index = 0; index < owners.size(); ++index) {
      LiveOwner& owner = owners[index];
      if (owner.root != 0 || !is_root(owner, has_dependents[index])) continue;
      owner.hold = hold;
      owner.root = owner.id;
      queue.push_back(&owner);
    }
    for (std::size_t next = 0; next < queue.size(); ++next) {
      const LiveOwner& dependent = *queue[next];
      for (const std::uint64_t id : dependent.keeps_alive) {
        LiveOwner& owner = by_id(owners, id);
        if (owner.root != 0) continue;
        owner.hold = hold;
        owner.root = dependent.root;
        owner.held_by = dependent.id;
        queue.push_back(&owner);
      }
    }
  };
  // The registry holds each loaded plugin, and an offer of each of its services. The C interface
  // holds the kernels and variables that nvcc has linked.
  spread(Hold::plugin, [](const LiveOwner& owner, bool /*depended_on*/) {
    return owner.handles > 0 && owner.hold == Hold::plugin;
  });
  spread(Hold::handle,
         [](const LiveOwner& owner, bool /*depended_on*/) { return owner.handles > 0; });
  spread(Hold::work, [](const LiveOwner& owner, bool depended_on) {
    return !depended_on && !owner.in_use_on.empty();
  });
  spread(Hold::release, [](const LiveOwner& /*owner*/, bool depended_on) { return !depended_on; });
}

}  // namespace

void track_owners(bool on) noexcept {
  if (on) census().install();
  tracking = on;
}

std::vector<LiveOwner> snapshot() {
  std::vector<LiveOwner> owners = census().read();
  std::unordered_map<std::uint64_t, std::size_t> edges_to;
  for (LiveOwner& owner : owners) {
    std::vector<std::uint64_t>& held = owner.keeps_alive;
    for (const std::uint64_t id : held) ++edges_to[id];
    std::ranges::sort(held);
    held.erase(std::ranges::unique(held).begin(), held.end());
  }
  std::ranges::sort(owners, {}, &LiveOwner::id);
  std::vector<bool> has_dependents;
  for (LiveOwner& owner : owners) {
    const std::size_t edges = edges_to[owner.id];
    owner.handles -= std::min(owner.handles, edges);
    has_dependents.push_back(edges != 0);
  }
  find_paths(owners, has_dependents);
  return owners;
}

std::vector<LiveOwner> leaks() {
  std::vector<LiveOwner> owners = snapshot();
  std::erase_if(owners, [](const LiveOwner& owner) { return owner.hold != Hold::handle; });
  return owners;
}

}  // namespace tenure
