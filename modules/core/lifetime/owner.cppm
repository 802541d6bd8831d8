module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <new>
export module tenure.core:owner;

import :edges;
import :kind;
import :progress;
import :stamps;

namespace tenure {

export class Timeline;
export class Work;

namespace detail {

class Census;
class Disposal;

// Each of these parts of an owner guards its own state, so the core may use it directly.
export inline Stamps& stamps_of(Owner& owner) noexcept;
inline Edges& edges_of(Owner& owner) noexcept;
/// Its handles and edges. Unless the caller has them all, that may change at any time.
export inline std::size_t count_of(const Owner& owner) noexcept;
/// Has the `Watcher` told of its release.
export inline void watch(Owner& owner) noexcept;

/// The last step of `make_owner`: notes the owner's edges, and lists it for snapshots.
void introduce(Owner& owner) noexcept;

}  // namespace detail

/// The memory that an owner keeps from being reused.
export struct MemoryRange {
  const void* address = nullptr;
  std::size_t bytes = 0;
};

namespace detail {
/// What an owner with no handle left keeps from the rest of the program, for the pending budget.
export struct Holdings {
  /// With the padding, or the rest of the page.
  MemoryRange memory{};
  /// Names a thing that a process can have only some hundreds of, such as a descriptor or a pool.
  const void* scarce = nullptr;
};
inline Holdings holdings_of(const Owner& owner) noexcept;
}  // namespace detail

/// A node of the lifetime graph. Derive from it, release the resource in the destructor, and create
/// it with `make_owner`. The destructor runs once, after the last handle and the last use.
///
///     const Kind plan_kind("fft plan");
///     class Plan final : public Owner {
///      public:
///       explicit Plan(Handle device) : Owner(plan_kind, std::move(device)) {}
///       ~Plan() override { destroy_plan(plan_); }
///       void* native() override { return plan_; }
///
///      private:
///       void* plan_ = create_plan();
///     };
///     Ref<Plan> plan = make_owner<Plan>(device);
///
/// A handle held as a member is an edge: list it in `for_each_owner`, and call `inherit_readiness`.
export class Owner {
 public:
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  [[nodiscard]] inline Kind kind() const noexcept { return kind_; }

  /// The underlying library's handle. Unless overridden it throws an "unknown kind" `UsageError`.
  virtual void* native();

  /// Counted against the pending budget while the owner waits for work. It is called on any thread.
  [[nodiscard]] virtual MemoryRange memory_range() const noexcept;

 protected:
  using Visitor = std::function<void(Owner&)>;

  // For `make_owner` alone: see blocks.cpp.
  static void* operator new(std::size_t bytes);
  static void operator delete(void* block, std::size_t bytes) noexcept;
  static void* operator new(std::size_t bytes, std::align_val_t alignment);
  static void operator delete(void* block, std::align_val_t alignment) noexcept;

  explicit Owner(Kind kind);
  /// `origin` is the first edge, and outlives even the destructor's code. In a plugin it must lead
  /// to the plugin: a buffer names its pool, the pool its context, the context the plugin. Throws
  /// `UsageError` if it is empty and the kind needs one.
  Owner(Kind kind, Handle&& origin);
  virtual ~Owner();

  [[nodiscard]] inline Owner* origin() const noexcept { return origin_; }

  /// Visits the handles held as members. May be called on any thread, at any time from the end of
  /// the constructor to the start of the destructor.
  virtual void for_each_owner(const Visitor& visit) const;

  /// `Release::in_order`: queues the release on `timeline`, which is locked. The destructor follows
  /// at once if this returns, and after the last use if it throws. The origin, and what
  /// `keep_alive` named, wait for the work. Member edges do not, so work must not need them.
  virtual void release_on(Timeline& timeline);

  /// `Release::when_idle`: the `TimelineOptions::domain` that must be idle. Null means all.
  [[nodiscard]] virtual const void* domain() const noexcept;

  /// Ends the owner. Override it only to end without `delete`.
  virtual void destroy() noexcept;

  /// Lets `Handle::try_share` be called on this owner. Call it from the constructor.
  inline void allow_weak_access() noexcept { weak_ = true; }

  /// Call it from the constructor if member edges will be added or cut later. Then call
  /// `refuse_cycle` and `inherit_readiness` to add one, and `pass_stamps_to` to cut one. A change
  /// must not overlap with another, or with an enqueue that reaches this owner.
  inline void allow_edge_changes() noexcept { allow_weak_access(); }

  /// Call it from the constructor of an owner, such as a pool, whose dependents come and go so fast
  /// that listing them would cost too much. A wait for its work then waits for all work.
  inline void expect_many_dependents() noexcept { edges_.lists_dependents = false; }
  /// Call it from the constructor if no work ever uses this owner, or if nothing but this owner can
  /// name what it holds. That saves listing it as a dependent.
  inline void stay_out_of_routes() noexcept { edges_.is_listed = false; }

  /// Before adding an edge, and under no lock that any `for_each_owner` takes: throws `UsageError`
  /// if `held` leads back here.
  inline void refuse_cycle(Owner& held) {
    if (!edges_.may_hold(held.edges_)) detail::refuse_cycle(*this, held);
    note_edge_to(held);
  }
  /// On adding an edge: work that uses this owner will first wait until `held` is ready.
  inline void inherit_readiness(Owner& held) {
    inherit_from(held);
    note_edge_to(held);
  }
  /// Before cutting an edge: `held` stays until the work enqueued so far that reaches this owner,
  /// directly or through any of its dependents, has finished.
  void pass_stamps_to(Owner& held);

 private:
  friend class Handle;
  friend class Work;
  friend class detail::Census;
  friend class detail::Disposal;
  friend detail::Stamps& detail::stamps_of(Owner& owner) noexcept;
  friend detail::Edges& detail::edges_of(Owner& owner) noexcept;
  friend std::size_t detail::count_of(const Owner& owner) noexcept;
  friend detail::Holdings detail::holdings_of(const Owner& owner) noexcept;
  friend void detail::watch(Owner& owner) noexcept;
  friend void detail::introduce(Owner& owner) noexcept;
  friend void detail::for_each_edge(Owner& owner, const Visitor& visit);
  friend void detail::add_kept_edge(Owner& dependent, const Handle& owner);

  /// Whether using the owner would put memory in flight that no work has used yet. Only such work
  /// can make a backlog grow without end, so only it waits on the pending budget.
  enum class Novelty : std::uint8_t {
    /// It has not been used, so it would if it has any memory.
    own,
    /// It would, because it has gained an edge to an owner that would.
    inherited,
    none,
  };

  /// `Release::in_order`, when only `timeline` still uses it: instead of a release, leaves the
  /// resource to later work there. It must not touch the queue, which is not locked. If it returns
  /// true the owner is treated as after `release_on`, and may be asked again.
  virtual bool leave_for_reuse(const detail::Progress& timeline, detail::Tick last_use) noexcept;

  /// Unless overridden, the `memory_range`.
  [[nodiscard]] virtual detail::Holdings holdings() const noexcept;

  inline void share() noexcept { ++count_; }
  inline void drop() noexcept {
    // With the only handle nobody else can change the count, so a plain store will do.
    if (count_ == 1 && !weak_) {
      detail::publish(count_, 0);
    } else if (--count_ != 0) {
      return;
    }
    dropped();
  }
  void dropped() noexcept;
  inline void note_edge_to(Owner& held) noexcept {
    if (held.edges_.needs_note(edges_)) detail::note_edge(*this, held);
  }
  inline void inherit_from(Owner& held) {
    if (!held.stamps_.known_ready()) inherit_producers(held);
    if (held.brings_memory()) detail::publish(novelty_, Novelty::inherited);
  }
  void inherit_producers(Owner& held);
  [[nodiscard]] inline bool brings_memory() const noexcept {
    const Novelty novelty = novelty_;
    return novelty == Novelty::own ? memory_range().bytes != 0 : novelty == Novelty::inherited;
  }

  /// Handles and edges. Once it is zero it stays so, and one thread at a time has the owner.
  std::atomic<std::size_t> count_{1};
  Kind kind_;
  /// A counted edge.
  Owner* origin_ = nullptr;
  detail::Edges edges_;
  detail::Stamps stamps_;
  /// The next in the dropping thread's list of deferred drops.
  Owner* next_dropped_ = nullptr;

  std::atomic<Novelty> novelty_{Novelty::own};
  std::atomic<bool> watched_{false};
  std::uint8_t generation_;
  bool weak_ = false;
  bool tracked_ = false;
  /// `release_on` has returned, so only the destructor is left to run.
  bool released_in_order_ = false;
  /// Its memory is needed, so it no longer waits for its domain to be idle.
  bool hurried_ = false;
  /// If the destructor runs without this, a constructor has thrown.
  bool releasing_ = false;
};

inline detail::Stamps& detail::stamps_of(Owner& owner) noexcept { return owner.stamps_; }
inline detail::Edges& detail::edges_of(Owner& owner) noexcept { return owner.edges_; }
inline std::size_t detail::count_of(const Owner& owner) noexcept { return owner.count_; }
inline detail::Holdings detail::holdings_of(const Owner& owner) noexcept {
  return owner.holdings();
}
inline void detail::watch(Owner& owner) noexcept { publish(owner.watched_, true); }

}  // namespace tenure
