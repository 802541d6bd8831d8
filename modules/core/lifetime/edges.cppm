module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
export module tenure.core:edges;

import :progress;

namespace tenure {

export class Handle;
export class Owner;

namespace detail {

struct Junction;

/// One owner's place in the lifetime graph. It answers two questions without a walk over all that
/// the owner holds: could a new edge close a cycle, and which work reaches the owner?
class Edges {
 public:
  inline Edges() noexcept = default;
  Edges(const Edges&) = delete;
  Edges& operator=(const Edges&) = delete;
  inline ~Edges() {
    if (annex_ != nullptr) free_annex();
  }

  /// Zero until the owner first gets a dependent. From then on it is below the rank of every
  /// dependent that has one, so an edge that leads to a lower rank cannot close a cycle.
  std::atomic<std::uint64_t> rank{0};

  /// Null until the owner is in the routes, which list each owner's dependents.
  std::atomic<Junction*> junction{nullptr};
  /// One of the listed dependents, usually the latest. Null if there is none.
  std::atomic<const Junction*> last_dependent{nullptr};
  /// Whether it has ever cut an edge.
  std::atomic<bool> has_cut{false};
  // See `Owner::expect_many_dependents` and `Owner::stay_out_of_routes`.
  bool lists_dependents = true;
  bool is_listed = true;

  [[nodiscard]] inline bool hides_dependents() const noexcept {
    return !lists_dependents && rank != 0;
  }
  /// False if no work can have reached the owner through another.
  [[nodiscard]] inline bool has_dependents() const noexcept {
    return last_dependent != nullptr || hides_dependents();
  }
  /// Whether `note_edge` has anything to do for an edge from `dependent` to here.
  [[nodiscard]] inline bool needs_note(const Edges& dependent) const noexcept {
    if (rank == 0) return true;
    if (!lists_dependents || !dependent.is_listed) return false;
    const Junction* theirs = dependent.junction;
    return theirs == nullptr || theirs != last_dependent;
  }
  /// Whether the ranks show that an edge from here to `owner` closes no cycle.
  [[nodiscard]] inline bool may_hold(const Edges& owner) const noexcept {
    // In this order: if this one gets its rank after the check, that will be the higher one.
    const std::uint64_t below = owner.rank;
    const std::uint64_t above = rank;
    return below != 0 && (above == 0 || above > below);
  }

  // The edges that `keep_alive` adds, which are never cut, and the label.
  void keep(const Handle& owner);
  [[nodiscard]] inline bool may_keep() const noexcept { return annex_ != nullptr; }
  void for_each_kept(const std::function<void(Owner&)>& visit) const;
  void set_label(std::string_view label);
  [[nodiscard]] std::string label() const;
  /// The memory that buffers and tensors have been made over, if the owner states none itself.
  void adopt(std::uintptr_t begin, std::uintptr_t end);
  /// Each is a beginning and an end. They do not touch.
  [[nodiscard]] std::map<std::uintptr_t, std::uintptr_t> adopted() const;

 private:
  /// Few owners need it, so it is made at first need.
  struct Annex;
  Annex& annex();
  void free_annex() noexcept;

  std::atomic<Annex*> annex_{nullptr};
};

/// Visits the origin, the members and what `keep_alive` named.
export void for_each_edge(Owner& owner, const std::function<void(Owner&)>& visit);

// cycles.cpp

/// Throws `UsageError` if `owner` leads to `dependent`. Otherwise ranks them for such an edge.
void refuse_cycle(Owner& dependent, Owner& owner);
/// The same, and adds the edge in one step with the check.
void add_kept_edge(Owner& dependent, const Handle& owner);

// routes.cpp

/// The owner's rank, which it is given now if it has none.
std::uint64_t rank_of(Owner& owner) noexcept;
/// Must be called for every edge, before work can come by way of it. Twice does no harm.
void note_edge(Owner& dependent, Owner& owner) noexcept;
/// Gives `owner` the stamps of all unfinished work that reaches `holder` (invariant 9).
void pass_stamps(Owner& holder, Owner& owner);
/// The unfinished or failed work that may reach `owner`, which need have no handle left.
export [[nodiscard]] Points work_reaching(Owner& owner);
/// Gives `owner` the stamps of all unfinished or failed work that reaches it through other owners,
/// as if that work had named it. Every wait for an owner's work begins with this. It may call
/// `for_each_owner`, so hold no lock that any of those takes.
void gather_stamps(Owner& owner);

/// Says that another library has been given this memory of `owner`. From now on, an owner that is
/// made over that memory, such as the import of the library's view, is a route to `owner`. False
/// if it had been said before.
export bool note_lent_memory(Owner& owner, const void* address, std::size_t bytes);
/// The beginning and the end of all that `owner` has lent. If that is nothing, the end is zero.
export [[nodiscard]] std::pair<std::uintptr_t, std::uintptr_t> lent_range(Owner& owner) noexcept;
/// Unless it is set, `link_to_lenders` has nothing to do.
extern std::atomic<bool> any_lent;
/// Makes `owner`, which has this memory, a route to each owner that has lent any of it.
void link_to_lenders(Owner& owner, const void* address, std::size_t bytes) noexcept;

/// Takes an owner that is ending out of the routes.
void forget_routes(Owner& owner) noexcept;

}  // namespace detail
}  // namespace tenure
