/// Handles: the counted references to owners, and the two owners that users make most.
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
/// returns false, that owner's edges are not followed. Returns the owners entered, in order. They
/// are handles because another thread may cut an edge meanwhile.
export std::vector<Handle> walk_edges(OwnerList starts, const std::function<bool(Owner&)>& enter);

}  // namespace detail

/// Keeps an owner alive. Devices, streams, memory, kernels and graphs are all handles. Copies of a
/// handle may be made and dropped on any thread; dropping never throws and never waits for a
/// device.
///
///     Handle copy = buffer;      // The same owner, counted twice.
///     copy.keep_alive(lookup);   // An edge: `lookup` now outlives the buffer.
///     buffer = {};               // Nothing is released: `copy` remains.
///
/// An empty handle, default-constructed or moved from, throws `UsageError` when used.
export class Handle {
 public:
  inline Handle() noexcept = default;
  inline Handle(const Handle& other) noexcept : owner_(other.owner_) {
    if (owner_ != nullptr) owner_->share();
  }
  inline Handle(Handle&& other) noexcept : owner_(std::exchange(other.owner_, nullptr)) {}
  inline Handle& operator=(Handle other) noexcept {
    std::swap(owner_, other.owner_);
    return *this;
  }
  inline ~Handle() {
    if (owner_ != nullptr) owner_->drop();
  }

  /// Another handle to an owner that some handle is known to hold.
  static inline Handle share(Owner& owner) noexcept {
    owner.share();
    return Handle(&owner);
  }

  /// `share` for a cache that holds no handle. Empty if the last handle has gone. The owner must
  /// have called `allow_weak_access`, and the caller must keep its destructor from finishing.
  static Handle try_share(Owner& owner) noexcept;

  inline explicit operator bool() const noexcept { return owner_ != nullptr; }

  /// Null if the handle is empty. Views of one resource have the same owner.
  [[nodiscard]] inline Owner* owner() const noexcept { return owner_; }

  /// Keeps `other` alive until this owner has been released. Throws `UsageError` on a cycle,
  /// and if either handle is empty.
  void keep_alive(const Handle& other) const;

  /// Names the owner in snapshots, leak and race reports, and profilers.
  void set_label(std::string_view label) const;
  [[nodiscard]] std::string label() const;

  /// The underlying library's handle: `stream.native<cudaStream_t>()`. It stays Tenure's.
  template <class T = void*>
  [[nodiscard]] T native() const {
    return from_native<T>(checked("get a native handle").native());
  }

  /// The native handle of the nearest owner of that kind which this one depends on, or of itself:
  /// `kernel.native<CUlibrary>("cuda.library")`. Throws `UsageError` if there is none.
  template <class T = void*>
  [[nodiscard]] T native(std::string_view kind) const {
    return from_native<T>(nearest(kind).owner()->native());
  }

 protected:
  /// The owner, or a `UsageError` that names `operation`.
  [[nodiscard]] inline Owner& checked(const char* operation) const {
    if (owner_ == nullptr) detail::refuse_empty(operation);
    return *owner_;
  }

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

/// A handle that knows its owner's type.
export template <class T>
class Ref : public Handle {
 public:
  Ref() noexcept = default;
  template <std::derived_from<T> U>
  Ref(Ref<U> other) noexcept : Handle(std::move(other)) {}

  static Ref share(T& owner) noexcept { return Ref(Handle::share(owner)); }
  static Ref try_share(T& owner) noexcept { return Ref(Handle::try_share(owner)); }

  [[nodiscard]] T* get() const noexcept { return static_cast<T*>(owner()); }
  T* operator->() const noexcept { return get(); }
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

/// Creates an owner and gives its first handle. Throws what the constructor does.
export template <std::derived_from<Owner> T, class... Arguments>
Ref<T> make_owner(Arguments&&... arguments) {
  return Ref<T>::create(std::forward<Arguments>(arguments)...);
}

export struct OwnOptions {
  /// The kind `"user"` if not given.
  std::optional<Kind> kind{};
  /// The new owner's origin, which is released after it.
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

/// A handle to a value of the user's. See `own`.
export template <class T>
class Owned : public Handle {
 public:
  Owned() noexcept = default;
  template <class Action>
  explicit Owned(Ref<detail::Value<T, Action>> owner) noexcept
      : Handle(std::move(owner)),
        value_(&static_cast<detail::Value<T, Action>*>(Handle::owner())->value()) {}

  /// The caller may change the value, so batches capture their calls that take it again.
  T& operator*() const {
    detail::forget_version(checked("read an owned value"));
    return *value_;
  }
  T* operator->() const { return &**this; }

 private:
  /// For a caller that will not change the value. The handle must not be empty.
  friend T* address_of_value(const Owned& owned) noexcept { return owned.value_; }

  T* value_ = nullptr;
};

/// Puts a resource in the lifetime graph: `own(std::fopen(...), [](FILE* f) { std::fclose(f); })`.
/// `release` runs exactly once, also if this call fails. What it throws goes to the error handler.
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

/// Owns a value whose destructor is its release: `own(std::move(vector))`.
export template <class T>
Owned<T> own(T value, OwnOptions options = {}) {
  return own(std::move(value), detail::NoAction{}, std::move(options));
}

/// A fixed set of handles that is retained at the cost of one: the pages behind a pointer table,
/// say. When the group goes, each member waits only for the work that was enqueued with it.
///
///     const Group pages(buffers);
///     stream.launch(gather, {.grid = 1, .block = 32, .retain = pages}, table);
export class Group : public Handle {
 public:
  Group() noexcept = default;
  /// Empty handles are skipped.
  explicit Group(std::vector<Handle> members);
  Group(std::initializer_list<Handle> members) : Group(std::vector<Handle>(members)) {}

  template <std::ranges::forward_range Range>
    requires std::convertible_to<std::ranges::range_reference_t<const Range>, Handle>
  explicit Group(const Range& members)
      : Group(std::vector<Handle>(std::ranges::begin(members), std::ranges::end(members))) {}
};

}  // namespace tenure
