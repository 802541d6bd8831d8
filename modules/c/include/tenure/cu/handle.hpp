/// Errors, and handles.
#pragma once

#include <tenure/tenure.h>

#include <functional>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tenure::cu {

/// What every call here throws.
class Error : public std::runtime_error {
 public:
  Error(tenure_status status, const std::string& message, int code = 0)
      : std::runtime_error(message), status_(status), code_(code) {}

  [[nodiscard]] tenure_status status() const noexcept { return status_; }
  /// The driver's, or zero.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  tenure_status status_;
  int code_;
};

/// Keeps an owner alive. Any thread may copy and drop it, and dropping never waits for a device.
class Handle {
 public:
  Handle() noexcept = default;
  /// Takes a C handle over, such as `tenure::to_c` gives.
  explicit Handle(tenure_handle handle) noexcept : handle_(handle) {}
  Handle(const Handle& other) noexcept : handle_(tenure_share(other.handle_)) {}
  Handle(Handle&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Handle& operator=(Handle other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Handle() {
    if (handle_ != nullptr) tenure_drop(handle_);
  }

  explicit operator bool() const noexcept { return handle_ != nullptr; }
  /// The C handle, which stays this one's.
  [[nodiscard]] tenure_handle get() const noexcept { return handle_; }

  void keep_alive(const Handle& other) const { check(tenure_keep_alive(get(), other.get())); }
  void set_label(const std::string& label) const { check(tenure_set_label(get(), label.c_str())); }
  /// `stream.native<cudaStream_t>()`, or `tensor.native<float*>()`. It keeps nothing alive.
  template <class T = void*>
  [[nodiscard]] T native() const {
    void* native = nullptr;
    check(tenure_native(get(), &native));
    return static_cast<T>(native);
  }

  /// Throws `Error` unless a C call has succeeded.
  static void check(tenure_status status) {
    if (status != TENURE_OK) throw Error(status, tenure_error_message(), tenure_error_code());
  }

 private:
  tenure_handle handle_ = nullptr;
};

namespace detail {

/// Calls a C function whose last parameter is its result.
template <class Result, class Function, class... Arguments>
Result result_of(Function function, Arguments... arguments) {
  Result result{};
  Handle::check(function(arguments..., &result));
  return result;
}

template <class Made, class Function, class... Arguments>
Made make(Function function, Arguments... arguments) {
  return Made(result_of<tenure_handle>(function, arguments...));
}

/// Takes `value` over, also if it throws.
template <class T>
Handle own_pointer(T* value, tenure_handle when_idle = nullptr) {
  return make<Handle>(
      tenure_own, value, +[](void* owned) { delete static_cast<T*>(owned); }, when_idle);
}

/// What an `Owned` holds.
template <class T>
struct Held {
  T value;
  /// Calls the release function as it goes, which is before the value does.
  std::shared_ptr<void> release{};
};

}  // namespace detail

template <class T>
class Owned;
template <class T>
[[nodiscard]] Owned<T> own(T value);
template <class T, class Release>
[[nodiscard]] Owned<T> own(T value, Release release, const Handle& when_idle = {});

/// A handle to a value of yours, such as a library's handle for `Stream::invoke`. See `own`.
template <class T>
class Owned : public Handle {
 public:
  Owned() noexcept = default;

  /// You may change the value: batches then capture their calls that take it again.
  T& operator*() const {
    return static_cast<detail::Held<T>*>(detail::result_of<void*>(tenure_owned_value, get()))
        ->value;
  }
  T* operator->() const { return std::addressof(**this); }

 private:
  template <class U>
  friend Owned<U> own(U value);
  template <class U, class Release>
  friend Owned<U> own(U value, Release release, const Handle& when_idle);

  explicit Owned(Handle owner) noexcept : Handle(std::move(owner)) {}
};

/// Puts a value in the lifetime graph. Its destructor is its release.
template <class T>
[[nodiscard]] Owned<T> own(T value) {
  return Owned<T>(detail::own_pointer(new detail::Held<T>{std::move(value)}));
}

/// `release` runs once, also if this throws. It must not throw itself. If it waits for a device, as
/// `cublasDestroy` does, name that: it then runs only once the device is idle, and never in a drop.
template <class T, class Release>
[[nodiscard]] Owned<T> own(T value, Release release, const Handle& when_idle) {
  std::unique_ptr<detail::Held<T>> held;
  try {
    held.reset(new detail::Held<T>{std::move(value)});  // NOLINT(modernize-make-unique): C++17.
  } catch (...) {
    release(value);  // NOLINT(bugprone-use-after-move): nothing is moved if `new` throws.
    throw;
  }
  held->release.reset(&held->value, [release](T* owned) mutable { release(*owned); });
  return Owned<T>(detail::own_pointer(held.release(), when_idle.get()));
}

/// Several handles that are retained as one.
class Group : public Handle {
 public:
  Group(std::initializer_list<Handle> members) : Handle(gather(members)) {}

 private:
  static Handle gather(std::initializer_list<Handle> members) {
    std::vector<tenure_handle> all;
    for (const Handle& member : members) all.push_back(member.get());
    return detail::make<Handle>(tenure_group, all.data(), all.size());
  }
};

/// Waits for every stream's work, then releases all that waited for it.
inline void synchronize() { Handle::check(tenure_synchronize_all()); }

/// Replaces what gets the errors that cannot be thrown: the race check's reports, and the failures
/// of releases and host calls. It may run on any thread. With an empty handler they are printed,
/// and after a report an exit status of 0 becomes 66.
inline void set_error_handler(std::function<void(const Error&)> handler) {
  using Function = decltype(handler);
  if (!handler) return Handle::check(tenure_set_error_handler(nullptr, nullptr, nullptr));
  Handle::check(tenure_set_error_handler(
      [](void* context, tenure_status status, const char* message, int code) {
        (*static_cast<Function*>(context))(Error(status, message, code));
      },
      new Function(std::move(handler)),
      [](void* context) { delete static_cast<Function*>(context); }));
}

/// Returns whether it was on.
inline bool check_races(bool on) { return tenure_check_races(on); }

}  // namespace tenure::cu
