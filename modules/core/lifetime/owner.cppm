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

/// The rule for when an owner is released, once its last handle has gone. Set it in
/// `KindOptions::release`.
export enum class Release : std::uint8_t {
  /// The owner is released when all the work that used it has finished. This suits most resources.
  after_use,
  /// The release is queued behind the owner's work, through `Owner::release_on`, as for
  /// stream-ordered memory. That happens only if the timeline that produced the owner is the only
  /// one still using it. Otherwise the rule is `after_use`.
  in_order,
  /// The owner is released when its work has finished and its `Owner::domain` has no unfinished
  /// work at all. Use this for a release that would stall the device, such as unloading a library.
  /// It implies `KindOptions::may_wait`.
  ///
  /// Tenure cannot see other libraries' streams. The release still stalls launches if those streams
  /// are busy, or if another thread enqueues just after the device was found idle. A drop never
  /// waits for that, but a `synchronize` that runs the release can.
  when_idle,
  /// The owner is released at once, and what it holds waits for its work instead. Use this for a
  /// container that the work itself does not need. A `Timeline` still waits for its own work.
  at_drop,
};

/// The rules that apply to every owner of a `Kind`.
export struct KindOptions {
  /// When the owners are released.
  Release release = Release::after_use;
  /// Whether each owner must be given an origin. Set this if the kind's code can be unloaded, so
  /// that the origin keeps the code mapped. A plugin's kinds always have it.
  bool needs_origin = false;
  /// Whether the owners exist only inside a graph, as a graph's own memory does. A `Work` refuses
  /// to use such an owner.
  bool recorded_only = false;
  /// Whether the destructor can block, as many driver calls can. Shareable and virtual memory are
  /// examples.
  ///
  /// Such a release does not run in a drop. It runs within milliseconds on a background thread, or
  /// in a call that collects, such as `synchronize`. After `stop_background_collection` it does run
  /// in the drop.
  bool may_wait = false;
};

namespace detail {
struct KindRecord {
  std::string name;
  KindOptions options;
  bool is_kept_by_tenure = false;
  int registrations = 0;
};
export struct Kinds;
}  // namespace detail

/// A category of owner, with a name for reports and a rule for its release.
///
/// ```cpp
/// static const tenure::Kind kind("log file", {.may_wait = true});
/// auto log = tenure::own(std::tmpfile(), [](std::FILE* f) { std::fclose(f); }, {.kind = kind});
/// ```
///
/// A `Kind` is one pointer, and stays valid until the process ends. A plugin gets its kinds from
/// `backend::Registrar::kind`.
export class Kind {
 public:
  /// Registers a kind. The same name and options give the same kind again. Other options give a
  /// different kind with that name.
  ///
  /// @throws UsageError if the name is empty.
  explicit Kind(std::string_view name, KindOptions options = {});

  /// Returns the kind's name, which snapshots and error messages show.
  [[nodiscard]] inline const std::string& name() const noexcept { return record_->name; }
  /// Returns the options that the kind was registered with.
  [[nodiscard]] inline const KindOptions& options() const noexcept { return record_->options; }

  friend bool operator==(Kind, Kind) = default;

 private:
  friend struct detail::Kinds;
  explicit Kind(detail::KindRecord* record) noexcept : record_(record) {}

  detail::KindRecord* record_;
};

/// What only Tenure does with kinds.
struct detail::Kinds {
  /// Registers a kind whose handles Tenure itself holds, so that its owners are no leaks.
  static Kind kept_by_tenure(std::string_view name);
  static inline bool is_kept_by_tenure(Kind kind) noexcept {
    return kind.record_->is_kept_by_tenure;
  }
  /// Throws `UsageError` unless a kind with this name is registered.
  static void require(std::string_view name);
  /// Undoes one registration. Existing owners of the kind are unaffected.
  static void unregister(Kind kind) noexcept;
};

export class Handle;
export class Owner;

/// The memory that an owner keeps from being reused. See `Owner::memory_range`.
export struct MemoryRange {
  /// The lowest address. If it is null, the bytes are counted without looking for overlaps.
  const void* address = nullptr;
  /// The size in bytes.
  std::size_t bytes = 0;
};

namespace detail {

struct Junction;

/// One owner's place in the lifetime graph: its rank, its junction, and the edges that `keep_alive`
/// added. It answers two questions without a walk over all that the owner holds: could a new edge
/// close a cycle, and which work reaches the owner?
///
/// Ranks fall along every edge, so the graph has no cycle.
class Edges {
 public:
  inline Edges() noexcept = default;
  Edges(const Edges&) = delete;
  Edges& operator=(const Edges&) = delete;
  inline ~Edges() {
    if (extras != nullptr) free_extras();
  }

  /// Zero until the owner first gets a dependent, and then above all earlier ranks. From then on it
  /// is below the rank of every ranked dependent. So a new edge cannot close a cycle if it leads to
  /// a lower rank, or comes from an owner with no rank.
  std::atomic<std::uint64_t> rank{0};

  /// Null until the owner is in the routes, which list each owner's dependents.
  std::atomic<Junction*> junction{nullptr};
  /// One of the listed dependents, usually the latest. Null if there is none.
  std::atomic<const Junction*> last_dependent{nullptr};
  /// Whether the owner has ever cut an edge.
  std::atomic<bool> has_cut{false};
  // See `expect_many_dependents` and `stay_out_of_routes`.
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
    // The order of the reads matters: if this owner gets its rank after the check, its rank will be
    // the higher of the two.
    const std::uint64_t below = owner.rank;
    const std::uint64_t above = rank;
    return below != 0 && (above == 0 || above > below);
  }

  /// The label, and the edges that `keep_alive` adds. Few owners have either, so the struct is
  /// allocated at first need.
  struct Extras;
  std::atomic<Extras*> extras{nullptr};

 private:
  void free_extras() const noexcept;
};

/// Visits the origin, the members and what `keep_alive` named.
export void for_each_edge(Owner& owner, const std::function<void(Owner&)>& visit);

// Unlike a handle's functions, `label_of`, `keeps_others` and `for_each_kept` also work on an owner
// that waits for its release.

export [[nodiscard]] std::string label_of(Owner& owner);
/// Returns false only if `keep_alive` was never called on the owner. A label also makes it true.
export [[nodiscard]] inline bool keeps_others(Owner& owner) noexcept;
/// Visits what `keep_alive` named.
export void for_each_kept(Owner& owner, const std::function<void(Owner&)>& visit);

void store_label(Owner& owner, std::string_view label);

/// Throws `UsageError` if `owner` leads to `dependent`. Otherwise adjusts the ranks to allow an
/// edge from `dependent` to `owner`.
void refuse_cycle(Owner& dependent, Owner& owner);
/// Adds a `keep_alive` edge, in one step with the check of `refuse_cycle`.
void add_kept_edge(Owner& dependent, const Handle& owner);

// The routes list each owner's dependents. See routes.cpp.

/// The owner's rank, which it is given now if it has none.
std::uint64_t rank_of(Owner& owner) noexcept;
/// Ranks `owner`, and lists `dependent` in its routes. It must be called for every edge, before
/// work can use the edge. A second call does no harm.
void note_edge(Owner& dependent, Owner& owner) noexcept;
/// Gives `owner` the stamps of all unfinished work that reaches `holder` (invariant 9).
void pass_stamps(Owner& holder, Owner& owner);
/// The unfinished or failed work that may reach `owner`, which need have no handle left.
export [[nodiscard]] Points work_reaching(Owner& owner);
/// Gives `owner` the stamps of all unfinished or failed work that reaches it through other owners,
/// as if that work had named it. Every wait for an owner's work begins with this. It may call
/// `for_each_owner`, so hold no lock that any of those takes.
void gather_stamps(Owner& owner);

/// Makes waits count work on `dependent` as work on `owner`, although there is no edge between
/// them. The caller must keep the destructor of `owner` from beginning.
export void add_route(Owner& dependent, Owner& owner) noexcept;
/// Removes an owner that is being destroyed from the routes.
void forget_routes(Owner& owner) noexcept;

}  // namespace detail

export class Timeline;
export class Work;

namespace detail {

class Disposal;

// Each of these parts of an owner guards its own state, so the core may use it directly.
export inline Stamps& stamps_of(Owner& owner) noexcept;
inline Edges& edges_of(Owner& owner) noexcept;

/// Stops Tenure from listing the owner's dependents, which costs a lock for each. Call it from the
/// constructor of an owner, such as a pool, whose dependents come and go quickly.
///
/// In exchange, a wait for the owner's work waits for all queued work, and so does a handle that
/// the owner, or anything that it holds, drops after `pass_stamps_to`.
export inline void expect_many_dependents(Owner& owner) noexcept {
  edges_of(owner).lists_dependents = false;
}
/// Stops Tenure from listing the owner as a dependent of what it holds, which saves a lock. Call it
/// from the constructor.
///
/// This is safe in two cases: no work or other owner ever names the owner; or nobody waits for what
/// the owner holds, and its members hold nothing themselves.
export inline void stay_out_of_routes(Owner& owner) noexcept { edges_of(owner).is_listed = false; }
/// Counts the owner's handles and edges. Unless the caller has them all, the count may change.
export inline std::size_t count_of(const Owner& owner) noexcept;
/// Asks for the observers to be told when the owner is recycled or released.
export inline void observe(Owner& owner) noexcept;
/// A word in which one observer keeps its own record of the owner, to find it without a lock.
export inline std::atomic<void*>& record_of(Owner& owner) noexcept;

/// Returns a number that identifies the owner in its present state, for a cache that must keep
/// nothing alive. No other owner or state ever has that number. A change of state normally changes
/// only the bits below `version_bits`.
export [[nodiscard]] std::uint64_t version_of(Owner& owner) noexcept;
export inline constexpr unsigned version_bits = 24;
/// Says that the owner's state may have changed, so that it needs a new version.
export inline void forget_version(Owner& owner) noexcept;

/// The last step of `make_owner`: notes the owner's edges, and tells the observers.
void introduce(Owner& owner) noexcept;

/// The resources that a dropped owner still ties up, which the pending budget counts.
export struct Holdings {
  /// The owner's memory, including its padding or the rest of its last page.
  MemoryRange memory{};
  /// Identifies a resource that a process can have only some hundreds of, such as a file descriptor
  /// or a pool.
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

/// The base class of an object that owns one resource. Derive from it when `own` gives too little
/// control.
///
/// Release the resource in the destructor, and create the object with `make_owner`. Tenure runs the
/// destructor once, after the last handle has gone and the last use has finished. The destructor
/// may run on any thread, but never in a driver's callback or under one of Tenure's locks.
///
/// ```cpp
/// static const tenure::Kind block_kind("block");
/// class Block final : public tenure::Owner {
///  public:
///   Block(tenure::Handle origin, std::size_t size)
///       : Owner(block_kind, std::move(origin)), data_(std::malloc(size)), size_(size) {}
///   ~Block() override { std::free(data_); }
///   void* native() override { return data_; }
///   tenure::MemoryRange memory_range() const noexcept override { return {data_, size_}; }
///
///  private:
///   void* data_;
///   std::size_t size_;
/// };
/// tenure::Ref<Block> block = tenure::make_owner<Block>(device, 4096);
/// ```
///
/// Owners form a graph. An *edge* is a reference from one owner, the *dependent*, to another, and a
/// dependent is always released before what it holds. An owner's edges are its origin, the handles
/// given to `Handle::keep_alive`, and the handles that it holds as data members. For each such
/// member, call `inherit_readiness` in the constructor, and visit the member in `for_each_owner`.
///
/// Owners need no GPU: `import tenure.core` is enough to use them.
export class Owner {
 public:
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  /// Returns the owner's kind.
  [[nodiscard]] inline Kind kind() const noexcept { return kind_; }

  /// Returns the underlying library's handle. Override it to support `Handle::native`.
  ///
  /// @throws UsageError unless it is overridden.
  virtual void* native();

  /// Returns the memory that the owner holds, which by default is none. Override it so that
  /// snapshots show the size and the pending budget counts it. It may be called on any thread.
  [[nodiscard]] virtual MemoryRange memory_range() const noexcept;

 protected:
  /// The function that `for_each_owner` calls for each owner that is held.
  using Visitor = std::function<void(Owner&)>;

  /// Allocates an owner for `make_owner`, from a per-thread cache that makes importing a tensor
  /// much cheaper. Throws nothing.
  static void* operator new(std::size_t bytes);
  /// Returns an owner's memory to the per-thread cache.
  static void operator delete(void* block, std::size_t bytes) noexcept;
  /// Allocates an over-aligned owner for `make_owner`. Throws nothing.
  static void* operator new(std::size_t bytes, std::align_val_t alignment);
  /// Frees an over-aligned owner's memory.
  static void operator delete(void* block, std::align_val_t alignment) noexcept;

  /// Makes an owner that has no origin.
  ///
  /// @throws UsageError if the kind needs an origin.
  explicit Owner(Kind kind);
  /// Makes an owner that depends on `origin`, which may be empty. The origin is dropped only after
  /// this owner's destructor has returned.
  ///
  /// In a plugin the origin must lead to the plugin, to keep the destructor's code mapped. For
  /// example, a buffer's origin is its pool, the pool's is its context, and the context's is the
  /// plugin.
  ///
  /// @throws UsageError if `origin` is empty and the kind needs an origin.
  Owner(Kind kind, Handle&& origin);
  /// Releases the resource, in a derived class. It must not throw: pass errors to
  /// `report_current_exception`.
  virtual ~Owner();

  /// Returns the origin's owner, or null if there is no origin.
  [[nodiscard]] inline Owner* origin() const noexcept { return origin_; }

  /// Calls `visit` for each handle that the owner holds as a data member. Override it if there are
  /// any, so that waits, cycle checks and snapshots see them.
  ///
  /// It may be called on any thread, at any time from the end of the constructor to the start of
  /// the destructor. `make_owner` calls it, and a snapshot calls it with a lock held. So never
  /// create or release an owner under a lock that this function takes. A `DeferralScope` postpones
  /// releases until such a lock has been unlocked.
  ///
  /// Throws what `visit` throws.
  virtual void for_each_owner(const Visitor& visit) const;

  /// Queues the resource's release on `timeline`, which is locked. Override it for a kind with
  /// `Release::in_order`.
  ///
  /// If this returns, the destructor runs without waiting for the work. If it throws, the exception
  /// is discarded and the destructor runs after the last use. The origin and the handles given to
  /// `Handle::keep_alive` wait for the work. Handles held as data members do not, so queued work
  /// must not need them.
  ///
  /// @throws UsageError unless it is overridden.
  virtual void release_on(Timeline& timeline);

  /// Returns the `TimelineOptions::domain` that must be idle before a `Release::when_idle` owner is
  /// released. The default is null, which means every domain.
  [[nodiscard]] virtual const void* domain() const noexcept;

  /// Destroys the owner with `delete this`. Override it only for an owner that must not be deleted.
  virtual void destroy() noexcept;

  /// Allows `Handle::try_share` to be called on this owner. Call it from the constructor.
  inline void allow_weak_access() noexcept { weak_ = true; }

  /// Allows the handles held as data members to change after construction. Call it from the
  /// constructor.
  ///
  /// To add such a handle later, call `refuse_cycle` and `inherit_readiness`. Before dropping one,
  /// call `pass_stamps_to`. A change must not overlap with another change, or with an enqueue that
  /// reaches this owner.
  inline void allow_edge_changes() noexcept { allow_weak_access(); }

  /// Checks that this owner may hold `held`. Call it before storing the handle, and under no lock
  /// that any `for_each_owner` takes.
  ///
  /// @throws UsageError if `held` holds this owner, directly or not.
  inline void refuse_cycle(Owner& held) {
    if (!edges_.may_hold(held.edges_)) detail::refuse_cycle(*this, held);
    note_edge_to(held);
  }
  /// Makes work that uses this owner first wait until `held` is ready. Call it for each handle that
  /// is stored as a data member. Throws nothing.
  inline void inherit_readiness(Owner& held) {
    inherit_from(held);
    note_edge_to(held);
  }
  /// Keeps `held` alive for the work enqueued so far that reaches this owner, directly or through
  /// its dependents. Call it before dropping a handle that is held as a data member. Throws
  /// nothing.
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

  /// Counts handles and edges. Zero is final: from then on one thread at a time has the owner.
  /// `Disposal` lists the states that follow.
  std::atomic<std::size_t> count_{1};
  Kind kind_;
  /// The first edge, which holds one count on the origin.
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
  /// Set by `Disposal`. If the destructor runs while this is false, a constructor has thrown.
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
