/// Handles, which are counted references to owners, and the owners behind `own` and `Group`.
module;
#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>
export module tenure.core:handle;

import :error;
import :owner;

namespace tenure {

export template <class T>
class Ref;

namespace detail {

[[noreturn]] void refuse_empty(const char* operation);

/// Calls `enter` once for each of `starts` and all that they hold, nearest first. If `enter`
/// returns false, that owner's edges are not followed. Returns the owners entered, in order, as
/// handles, because another thread may cut an edge meanwhile.
export std::vector<Handle> walk_edges(OwnerList starts, const std::function<bool(Owner&)>& enter);

}  // namespace detail

/// A counted reference that keeps a resource alive. Every device, stream, event, buffer, tensor,
/// kernel and graph is a handle.
///
/// The resource belongs to an `Owner`, which is released once: after its last handle has gone and
/// the last work that uses it has finished. A use is an argument of a command, on a stream or in a
/// graph, or a handle in the command's `retain` option. The kernel, its library, the stream and the
/// plugins behind them count too.
///
/// ```cpp
/// {
///   tenure::Buffer scratch = stream.allocate(n * sizeof(float));
///   side.launch(kernel, {.grid = 64, .block = 256}, scratch, n);
/// }  // Nothing waits here, and `scratch` is not freed until the kernel has ended.
/// ```
///
/// Handles are cheap to copy. Copies may be made and dropped on any thread, in any order. Dropping
/// a handle never throws and never waits for a device. An empty handle, which is
/// default-constructed or moved from, throws `UsageError` when it is used.
///
/// When the last handle goes, the release happens:
///
/// - in the drop, if Tenure has seen all the owner's work finish;
/// - in stream order, with no wait, for pool memory that only its own stream still uses;
/// - otherwise in a later call or on a background thread, within milliseconds of the work's end.
///   Work that was queued between the last use and the drop can delay the release;
/// - on another thread, if the drop is in a host call;
/// - outside the drop, if the release can block: see `Release::when_idle` and
///   `KindOptions::may_wait`.
///
/// The guarantee has these limits:
///
/// - It covers lifetimes, not ordering. Two streams' accesses to one buffer are ordered only by
///   your waits, or if the streams are ordered streams.
/// - Raw addresses keep nothing alive: `unmanaged` pointers, `data()`, pointers stored in memory,
///   and pointers in a plain struct. Only the C interface and `tenure::cu` look for pointers in
///   structs.
/// - A release that blocks holds up the thread that runs it. Other releases go on, unless 64
///   background threads are blocked at once.
/// - A normal exit waits up to 10 seconds, or `TENURE_EXIT_SECONDS`, for queued host calls and host
///   streams. Calls that have not run by then never run: the error handler gets their names, and
///   the exit status does not change. Owners that still wait for work at exit are not released.
/// - A child of `fork` cannot use its parent's streams or CUDA, and releases nothing of its
///   parent's.
export class Handle {
 public:
  /// Makes an empty handle.
  inline Handle() noexcept = default;
  /// Makes another handle to the owner of `other`.
  inline Handle(const Handle& other) noexcept : owner_(other.owner_) {
    if (owner_ != nullptr) owner_->share();
  }
  /// Takes over the reference of `other`, which is left empty.
  inline Handle(Handle&& other) noexcept : owner_(std::exchange(other.owner_, nullptr)) {}
  /// Drops this handle's reference, and refers to the owner of `other` instead.
  inline Handle& operator=(Handle other) noexcept {
    std::swap(owner_, other.owner_);
    return *this;
  }
  /// Drops the reference. If it was the last, the owner is released once its work has finished.
  inline ~Handle() {
    if (owner_ != nullptr) owner_->drop();
  }

  /// Returns a new handle to `owner`, which some other handle must be holding during the call.
  static inline Handle share(Owner& owner) noexcept {
    owner.share();
    return Handle(&owner);
  }

  /// Returns a new handle to `owner`, or an empty handle if the owner's last handle has gone.
  ///
  /// This is for a cache that holds no handles. The owner must have called
  /// `Owner::allow_weak_access`. The caller must keep the owner's destructor from finishing during
  /// the call, for example with a lock that the destructor takes.
  static Handle try_share(Owner& owner) noexcept;

  /// Returns true unless the handle is empty.
  inline explicit operator bool() const noexcept { return owner_ != nullptr; }

  /// Returns the owner, or null if the handle is empty. Views of one resource have the same owner.
  [[nodiscard]] inline Owner* owner() const noexcept { return owner_; }

  /// Keeps `other` alive until this handle's owner has been released. This cannot be undone.
  ///
  /// Later work that uses this handle also waits until `other` is ready.
  ///
  /// ```cpp
  /// buffer.keep_alive(tenure::own(std::vector<int>(n)));  // Released after the buffer.
  /// ```
  ///
  /// @throws UsageError if either handle is empty, or if `other` already holds this owner, directly
  /// or not, which would make a cycle.
  void keep_alive(const Handle& other) const;

  /// Names the owner in snapshots, leak reports, race reports and profilers.
  ///
  /// In Nsight Systems a stream's label names the stream's row, and any other label is a mark.
  /// Batches, replays, compiles and waits on the pending budget show there as ranges of the NVTX
  /// domain `Tenure`. This needs the `nvtx` plugin, which is built if NVTX's headers are found, and
  /// is active when a tool has set `NVTX_INJECTION64_PATH`.
  ///
  /// @throws UsageError if the handle is empty.
  void set_label(std::string_view label) const;
  /// Returns the owner's label, or an empty string if it has none.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] std::string label() const;

  /// Returns the underlying library's handle, as in `stream.native<CUstream>()`. Tenure still owns
  /// the resource, so do not destroy it.
  ///
  /// Raw calls on a stream's native handle have two limits:
  ///
  /// - No Tenure call on the stream, including the deleter of a DLPack export, may race with the
  ///   beginning or end of a raw capture of that stream. Tenure's own captures have no such limit.
  /// - A raw programmatic launch can start before memory is freed or reused on the stream. Make
  ///   such a launch inside `Stream::enqueue`.
  ///
  /// @throws UsageError if the handle is empty, or its owner has no native handle.
  template <class T = void*>
  [[nodiscard]] T native() const {
    return from_native<T>(checked("get a native handle").native());
  }

  /// Returns the native handle of the nearest owner of the named kind, among this handle's owner
  /// and all that it holds: `kernel.native<CUlibrary>("cuda.library")`.
  ///
  /// Later releases keep the names of these kinds:
  ///
  /// - `cuda.context`, `cuda.library` and `cuda.partition` give a `CUcontext`, a `CUlibrary` and a
  ///   `CUgreenCtx`.
  /// - `buffer` gives the start of the allocation, and `allocator` a pool's `CUmemoryPool`.
  /// - `dlpack.import` gives the producer's `DLManagedTensorVersioned*` or `DLManagedTensor*`.
  ///
  /// @throws UsageError if the handle is empty, the kind is not registered, no such owner is found,
  /// or that owner has no native handle.
  template <class T = void*>
  [[nodiscard]] T native(std::string_view kind) const {
    return from_native<T>(nearest(kind).owner()->native());
  }

 protected:
  /// Returns the owner, for an operation that needs one.
  ///
  /// @throws UsageError if the handle is empty. The message begins with `operation`.
  [[nodiscard]] inline Owner& checked(const char* operation) const {
    if (owner_ == nullptr) detail::refuse_empty(operation);
    return *owner_;
  }

  /// Converts a native handle to the pointer or integer type `T`. Throws nothing.
  template <class T>
  static T from_native(void* native) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(reinterpret_cast<std::uintptr_t>(native));
    } else {
      return static_cast<T>(native);
    }
  }

 private:
  friend class Owner;
  template <class T>
  friend class Ref;

  inline explicit Handle(Owner* owner) noexcept : owner_(owner) {}

  template <class T, class... Arguments>
  static Handle create(Arguments&&... arguments) {
    Owner* owner = new T(std::forward<Arguments>(arguments)...);
    detail::introduce(*owner);
    return Handle(owner);
  }

  [[nodiscard]] Handle nearest(std::string_view kind) const;

  Owner* owner_ = nullptr;
};

/// A `Handle` that knows its owner's type, and so gives access to the owner's members. `make_owner`
/// returns one. See `Owner` for an example.
export template <class T>
class Ref : public Handle {
 public:
  /// Makes an empty handle.
  Ref() noexcept = default;
  /// Converts a handle to an owner of a derived class.
  template <std::derived_from<T> U>
  Ref(Ref<U> other) noexcept : Handle(std::move(other)) {}

  /// Returns a new handle to `owner`, under the conditions of `Handle::share`.
  static Ref share(T& owner) noexcept { return Ref(Handle::share(owner)); }
  /// Returns a new handle to `owner`, or an empty handle, as `Handle::try_share` does.
  static Ref try_share(T& owner) noexcept { return Ref(Handle::try_share(owner)); }

  /// Returns the owner, or null if the handle is empty.
  [[nodiscard]] T* get() const noexcept { return static_cast<T*>(owner()); }
  /// Accesses a member of the owner. The handle must not be empty.
  T* operator->() const noexcept { return get(); }
  /// Returns the owner. The handle must not be empty.
  T& operator*() const noexcept { return *get(); }

 private:
  template <std::derived_from<Owner> U, class... Arguments>
  friend Ref<U> make_owner(Arguments&&... arguments);

  explicit Ref(Handle handle) noexcept : Handle(std::move(handle)) {}

  template <class... Arguments>
  static Ref create(Arguments&&... arguments) {
    return Ref(Handle::create<T>(std::forward<Arguments>(arguments)...));
  }
};

/// Constructs an owner of type `T` from `arguments`, and returns its first handle. This is the only
/// way to create an `Owner`.
///
/// Throws what the constructor of `T` throws.
export template <std::derived_from<Owner> T, class... Arguments>
Ref<T> make_owner(Arguments&&... arguments) {
  return Ref<T>::create(std::forward<Arguments>(arguments)...);
}

/// Options for `own`.
export struct OwnOptions {
  /// The new owner's kind, which sets when the value is released. The default is the kind `"user"`,
  /// which is released after its last use.
  std::optional<Kind> kind{};
  /// A handle that the value depends on. It becomes the new owner's origin, and is dropped after
  /// the value has been released.
  Handle keeps_alive{};
  /// The memory that the value holds, for the pending budget and for snapshots.
  MemoryRange memory{};
};

namespace detail {

Kind user_kind();

template <class T, class Action>
class Value final : public Owner {
 public:
  Value(T& value, Action& action, OwnOptions& options)
      : Owner(options.kind ? *options.kind : user_kind(), std::move(options.keeps_alive)),
        value_(std::move(value)),
        action_(std::move(action)),
        memory_(options.memory) {}

  ~Value() override {
    try {
      action_(value_);
    } catch (...) {
      report_current_exception();
    }
  }

  T& value() noexcept { return value_; }
  [[nodiscard]] MemoryRange memory_range() const noexcept override { return memory_; }

 private:
  T value_;
  [[no_unique_address]] Action action_;
  MemoryRange memory_;
};

struct NoAction {
  template <class T>
  void operator()(T& /*value*/) const noexcept {}
};

}  // namespace detail

/// A handle to a value of your own, which `own` returns. Use `*` and `->` to reach the value.
export template <class T>
class Owned : public Handle {
 public:
  /// Makes an empty handle.
  Owned() noexcept = default;
  /// Wraps the owner that `own` has made. For Tenure only.
  template <class Action>
  explicit Owned(Ref<detail::Value<T, Action>> owner) noexcept
      : Handle(std::move(owner)),
        value_(&static_cast<detail::Value<T, Action>*>(Handle::owner())->value()) {}

  /// Returns the value.
  ///
  /// The caller may change the value. So after this call a batch does not reuse its cached captures
  /// of the `invoke` calls that take this handle, and captures them again.
  ///
  /// @throws UsageError if the handle is empty.
  T& operator*() const {
    detail::forget_version(checked("read an owned value"));
    return *value_;
  }
  /// Accesses a member of the value. This affects batches as `operator*` does.
  ///
  /// @throws UsageError if the handle is empty.
  T* operator->() const { return &**this; }

 private:
  /// Returns the value's address to a caller that will not change the value. The handle must not be
  /// empty.
  friend T* address_of_value(const Owned& owned) noexcept { return owned.value_; }

  T* value_ = nullptr;
};

/// Gives Tenure a resource of your own, and calls `release(value)` after the last handle has gone
/// and the last work that uses it has finished.
///
/// ```cpp
/// const auto log = tenure::own(std::tmpfile(), [](std::FILE* f) { std::fclose(f); });
/// stream.call([file = *log] { std::fputs("done\n", file); }, {.retain = log});
/// ```
///
/// - `release` runs exactly once, even if this call throws. It may run on any thread, and what it
///   throws goes to the error handler.
/// - `T` must have a move constructor that does not throw. Wrap any other type in a
///   `std::unique_ptr`.
/// - Tenure cannot see handles inside the value, or inside a lambda. So it cannot refuse a cycle
///   through them, nor tell that work reaches a graph among them. For example, a host call that
///   captures its own graph is never released.
///
/// @throws UsageError if `options.kind` needs an origin and `options.keeps_alive` is empty.
export template <class T, std::invocable<T&> Action>
Owned<T> own(T value, Action release, OwnOptions options = {}) {
  static_assert(std::is_nothrow_move_constructible_v<T>, "wrap the value in a std::unique_ptr");
  try {
    return Owned<T>(make_owner<detail::Value<T, Action>>(value, release, options));
  } catch (...) {
    release(value);
    throw;
  }
}

/// Gives Tenure a value whose destructor is its release, as in `own(std::move(vector))`. The rules
/// are those of the overload that takes a release function.
///
/// @throws UsageError if `options.kind` needs an origin and `options.keeps_alive` is empty.
export template <class T>
Owned<T> own(T value, OwnOptions options = {}) {
  return own(std::move(value), detail::NoAction{}, std::move(options));
}

/// A fixed set of handles, which a command retains at the cost of one handle. Use it for memory
/// that a kernel reaches through pointers, such as the pages behind a pointer table.
///
/// ```cpp
/// const std::vector<tenure::Buffer> blocks{stream.allocate(4096), stream.allocate(4096)};
/// const tenure::Group pages(blocks);
/// stream.launch(kernel, {.grid = 1, .block = 32, .retain = pages}, buffer);
/// ```
///
/// After the group is dropped, each member stays alive until the work that used the group has
/// finished.
export class Group : public Handle {
 public:
  /// Makes an empty handle, which is not a group.
  Group() noexcept = default;
  /// Makes a group of `members`, skipping empty handles. Throws nothing.
  explicit Group(std::vector<Handle> members);
  /// Makes a group from a braced list, as in `Group{a, b}`, skipping empty handles. Throws nothing.
  Group(std::initializer_list<Handle> members) : Group(std::vector<Handle>(members)) {}

  /// Makes a group from a range of any type of handle, skipping empty handles. Throws nothing.
  template <std::ranges::forward_range Range>
    requires std::convertible_to<std::ranges::range_reference_t<const Range>, Handle>
  explicit Group(const Range& members)
      : Group(std::vector<Handle>(std::ranges::begin(members), std::ranges::end(members))) {}
};

}  // namespace tenure
