/// A node of the lifetime graph: its kind, its edges and the `Owner` itself.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
export module tenure.core:owner;

import :stamps;

namespace tenure {

/// When an owner is released, once its last handle has gone. Its destructor never runs in a
/// callback, or under one of Tenure's locks.
export enum class Release : std::uint8_t {
  /// When all the work that used it has finished.
  after_use,
  /// Like `after_use`, but if only the timeline that produced it still uses it, the release is
  /// queued behind that work through `Owner::release_on`.
  in_order,
  /// After use, when its domain is also idle: for calls that stall other threads until then. It
  /// implies `KindOptions::may_wait`.
  when_idle,
  /// At once: work does not need the owner itself. What it holds takes over its stamps. A
  /// `Timeline` still waits for its own work.
  at_drop,
};

export struct KindOptions {
  Release release = Release::after_use;
  /// The kind's code can be unloaded, so each owner must name an origin that keeps the code mapped.
  bool needs_origin = false;
  /// Such owners exist only within a graph, as its own memory does, so a `Work` refuses them.
  bool recorded_only = false;
  /// The destructor can wait, as many of a driver's calls can. So it never runs in a drop, but soon
  /// after: on a background thread, or in a call that collects, such as `synchronize`. That holds
  /// until `stop_background_collection`.
  bool may_wait = false;
};

namespace detail {
struct KindRecord {
  std::string name;
  KindOptions options;
  int registrations = 0;
};
}  // namespace detail

/// A sort of owner: a name for people and a release rule. A copy is one pointer, valid for ever.
///
///     static const Kind kind("texture", {.release = Release::when_idle});
///     auto texture = own(handle, destroy_texture, {.kind = kind});
export class Kind {
 public:
  /// Registers the kind. The same name and options give the same kind again, and other options give
  /// another kind of that name. Throws `UsageError` if the name is empty.
  explicit Kind(std::string_view name, KindOptions options = {});

  /// Throws `UsageError`, with the name, if no such kind is registered.
  static Kind find(std::string_view name);

  /// Undoes one registration. Owners of the kind are unaffected.
  void unregister() const noexcept;

  [[nodiscard]] inline const std::string& name() const noexcept { return record_->name; }
  [[nodiscard]] inline const KindOptions& options() const noexcept { return record_->options; }

 private:
  explicit Kind(detail::KindRecord* record) noexcept : record_(record) {}

  detail::KindRecord* record_;
};

export class Handle;
export class Owner;

/// The memory that an owner keeps from being reused.
export struct MemoryRange {
  const void* address = nullptr;
  std::size_t bytes = 0;
};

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
    if (extras != nullptr) free_extras();
  }

  /// Zero until the owner first gets a dependent. From then on it is below the rank of every
  /// dependent that has one, so an edge that leads to a lower rank cannot close a cycle.
  std::atomic<std::uint64_t> rank{0};

  /// Null until the owner is in the routes, which list each owner's dependents.
  std::atomic<Junction*> junction{nullptr};
  /// One of the listed dependents, usually the latest. Null if there is none.
  std::atomic<const Junction*> last_dependent{nullptr};
  /// Whether the owner has ever cut an edge.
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

  /// The label, and the edges that `keep_alive` adds. Few owners have any, so it is made when
  /// needed.
  struct Extras;
  std::atomic<Extras*> extras{nullptr};

 private:
  void free_extras() const noexcept;
};

/// Visits the origin, the members and what `keep_alive` named.
export void for_each_edge(Owner& owner, const std::function<void(Owner&)>& visit);

// Unlike a handle's functions, the next three also work on an owner that waits for its release.

export [[nodiscard]] std::string label_of(Owner& owner);
/// False if `keep_alive` was never called on the owner. True promises nothing.
export [[nodiscard]] inline bool keeps_others(Owner& owner) noexcept;
/// Visits what `keep_alive` named.
export void for_each_kept(Owner& owner, const std::function<void(Owner&)>& visit);

void store_label(Owner& owner, std::string_view label);

/// Throws `UsageError` if `owner` leads to `dependent`. Otherwise ranks them for such an edge.
void refuse_cycle(Owner& dependent, Owner& owner);
/// Adds a `keep_alive` edge, in one step with the check of `refuse_cycle`.
void add_kept_edge(Owner& dependent, const Handle& owner);

// The routes list each owner's dependents. See routes.cpp.

/// The owner's rank, which it is given now if it has none.
std::uint64_t rank_of(Owner& owner) noexcept;
/// Must be called for every edge, before work can use the edge. A second call does no harm.
void note_edge(Owner& dependent, Owner& owner) noexcept;
/// Gives `owner` the stamps of all unfinished work that reaches `holder` (invariant 9).
void pass_stamps(Owner& holder, Owner& owner);
/// The unfinished or failed work that may reach `owner`, which need have no handle left.
export [[nodiscard]] Points work_reaching(Owner& owner);
/// Gives `owner` the stamps of all unfinished or failed work that reaches it through other owners,
/// as if that work had named it. Every wait for an owner's work begins with this. It may call
/// `for_each_owner`, so hold no lock that any of those takes.
void gather_stamps(Owner& owner);

/// Makes work on `dependent` count as work on `owner` in waits, although there is no edge. The
/// caller keeps the destructor of `owner` from beginning.
export void add_route(Owner& dependent, Owner& owner) noexcept;
/// Takes an owner that is ending out of the routes.
void forget_routes(Owner& owner) noexcept;

}  // namespace detail

export class Timeline;
export class Work;

namespace detail {

class Disposal;

// Each of these parts of an owner guards its own state, so the core may use it directly.
export inline Stamps& stamps_of(Owner& owner) noexcept;
inline Edges& edges_of(Owner& owner) noexcept;
/// Counts the owner's handles and edges. Unless the caller has them all, the count may change.
export inline std::size_t count_of(const Owner& owner) noexcept;
/// Has the observers told when the owner is recycled or released.
export inline void observe(Owner& owner) noexcept;
/// A word in which one observer keeps its own record of the owner, to find it without a lock.
export inline std::atomic<void*>& record_of(Owner& owner) noexcept;

/// Names the owner in its present state, for a cache that must keep nothing alive. No other owner
/// or state ever has the same number. The bits from `version_bits` up stay as the state changes.
export [[nodiscard]] std::uint64_t version_of(Owner& owner) noexcept;
export inline constexpr unsigned version_bits = 24;
/// Says that the owner's state may have changed, so that it needs a new version.
export inline void forget_version(Owner& owner) noexcept;

/// The last step of `make_owner`: notes the owner's edges, and tells the observers.
void introduce(Owner& owner) noexcept;

/// What an owner with no handle left keeps from the rest of the program, for the pending budget.
export struct Holdings {
  /// With the padding, or the rest of the page.
  MemoryRange memory{};
  /// Names a thing that a process can have only some hundreds of, such as a descriptor or a pool.
  const void* scarce = nullptr;
};
inline Holdings holdings_of(const Owner& owner) noexcept;

/// A view of the owners in an array: of `Owner*`, or of records that begin with an `Owner* owner`.
export class OwnerList {
 public:
  struct Iterator {
    inline Owner* operator*() const noexcept { return *reinterpret_cast<Owner* const*>(at); }
    inline void operator++() noexcept { at += stride; }
    inline bool operator==(const Iterator& other) const noexcept { return at == other.at; }

    const std::byte* at;
    std::size_t stride;
  };

  template <class Record>
  OwnerList(std::span<const Record> records) noexcept
      : bytes_(std::as_bytes(records)),
        stride_(sizeof(Record)) {  // NOLINT(bugprone-sizeof-expression)
    if constexpr (std::is_class_v<Record>) static_assert(offsetof(Record, owner) == 0);
  }

  [[nodiscard]] inline Iterator begin() const noexcept { return {bytes_.data(), stride_}; }
  [[nodiscard]] inline Iterator end() const noexcept { return {bytes_.data() + bytes_.size(), 0}; }

 private:
  std::span<const std::byte> bytes_;
  std::size_t stride_;
};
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

  // For `make_owner` alone. They cache blocks, which makes importing a tensor much cheaper.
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
  /// Call it from the constructor to save noting this owner's edges. That is safe if no work or
  /// owner ever names this one, or if nobody waits for what it holds and its members hold nothing.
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
  friend class detail::Disposal;
  friend detail::Stamps& detail::stamps_of(Owner& owner) noexcept;
  friend detail::Edges& detail::edges_of(Owner& owner) noexcept;
  friend std::size_t detail::count_of(const Owner& owner) noexcept;
  friend detail::Holdings detail::holdings_of(const Owner& owner) noexcept;
  friend void detail::observe(Owner& owner) noexcept;
  friend std::atomic<void*>& detail::record_of(Owner& owner) noexcept;
  friend std::uint64_t detail::version_of(Owner& owner) noexcept;
  friend void detail::forget_version(Owner& owner) noexcept;
  friend void detail::introduce(Owner& owner) noexcept;
  friend void detail::for_each_edge(Owner& owner, const Visitor& visit);
  friend void detail::add_kept_edge(Owner& dependent, const Handle& owner);

  /// Whether using the owner would put memory in flight that no work has used yet. Only such work
  /// can make a backlog grow without end, so only it waits on the pending budget.
  enum class NewMemory : std::uint8_t {
    /// The owner has not been used, so any memory that it has is new.
    own,
    /// The owner has gained an edge to an owner that has new memory.
    inherited,
    none,
  };

  /// Called for `Release::in_order` when only `timeline` still uses the owner. Return true to hand
  /// the resource to later work on that timeline, in place of `release_on`. The queue is not
  /// locked, and must not be touched. The core may call this function again after a true result.
  virtual bool recycle(const detail::Progress& timeline, detail::Tick last_use) noexcept;

  /// Returns `memory_range`, unless overridden.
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
    if (held.brings_memory()) detail::publish(new_memory_, NewMemory::inherited);
  }
  void inherit_producers(Owner& held);
  [[nodiscard]] inline bool brings_memory() const noexcept {
    const NewMemory new_memory = new_memory_;
    return new_memory == NewMemory::own ? memory_range().bytes != 0
                                        : new_memory == NewMemory::inherited;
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
  std::atomic<void*> record_{nullptr};
  /// Zero until `version_of` is asked, and odd once the version has been forgotten.
  std::atomic<std::uint64_t> version_{0};

  std::atomic<NewMemory> new_memory_{NewMemory::own};
  std::atomic<bool> observed_{false};
  std::uint8_t generation_;
  bool weak_ = false;
  /// `release_on` has returned, so only the destructor is left to run.
  bool released_in_order_ = false;
  /// The owner's memory is needed, so the owner no longer waits for its domain to be idle.
  bool hurried_ = false;
  /// If the destructor runs without this, a constructor has thrown.
  bool releasing_ = false;
};

inline detail::Stamps& detail::stamps_of(Owner& owner) noexcept { return owner.stamps_; }
inline detail::Edges& detail::edges_of(Owner& owner) noexcept { return owner.edges_; }
inline bool detail::keeps_others(Owner& owner) noexcept {
  return edges_of(owner).extras != nullptr;
}
inline std::size_t detail::count_of(const Owner& owner) noexcept { return owner.count_; }
inline detail::Holdings detail::holdings_of(const Owner& owner) noexcept {
  return owner.holdings();
}
inline void detail::observe(Owner& owner) noexcept { publish(owner.observed_, true); }
inline std::atomic<void*>& detail::record_of(Owner& owner) noexcept { return owner.record_; }
inline void detail::forget_version(Owner& owner) noexcept {
  if (const std::uint64_t version = owner.version_; version != 0 && version % 2 == 0)
    owner.version_ |= 1U;
}

}  // namespace tenure
