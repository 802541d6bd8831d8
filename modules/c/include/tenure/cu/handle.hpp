// Errors, handles, and values of the user's that commands keep alive.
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

/// The exception that `tenure::cu` throws. Its message names the operation, the cause and the fix.
///
/// ```cuda
/// try {
///   buffer = stream.allocate(std::size_t{1} << 40);
/// } catch (const cu::Error& error) {
///   if (error.status() != TENURE_OUT_OF_MEMORY) throw;
///   std::puts(error.what());
/// }
/// ```
///
/// Each function lists its own causes. Besides those, any call throws `TENURE_USAGE_ERROR` if a
/// handle that it needs is empty or of the wrong kind, or if it needs the driver and is made inside
/// a host call. It throws `TENURE_OUT_OF_MEMORY` if the driver has no memory for the call. Errors
/// that cannot be thrown go to the handler of `set_error_handler`.
class Error : public std::runtime_error {
 public:
  /// Makes an error from a status, a message and the driver's code.
  ///
  /// Throws nothing.
  Error(tenure_status status, const std::string& message, int code = 0)
      : std::runtime_error(message), status_(status), code_(code) {}

  /// The kind of failure, such as `TENURE_USAGE_ERROR` or `TENURE_OUT_OF_MEMORY`.
  [[nodiscard]] tenure_status status() const noexcept { return status_; }
  /// The code that the driver or the CUDA runtime gave for a `TENURE_DEVICE_ERROR`, or else zero.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  tenure_status status_;
  int code_;
};

/// A counted reference to a device, stream, buffer or any other object of Tenure's.
///
/// What you hand to Tenure lives until its last use has finished, and is then released, once.
/// Handles are cheap to copy. Any thread may copy and drop them, in any order, and dropping never
/// waits for a device.
///
/// ```cuda
/// {
///   cu::Buffer scratch = stream.allocate(n * sizeof(float));
///   side.launch(scale, cu::cover(n, 256), scratch, 2.0F, n);
/// }  // Nothing waits here, and the memory lives until the kernel has ended.
/// ```
class Handle {
 public:
  /// Makes an empty handle.
  Handle() noexcept = default;
  /// Takes over one reference of a C handle, such as the result of `tenure::to_c`.
  explicit Handle(tenure_handle handle) noexcept : handle_(handle) {}
  /// Makes another reference to the same object.
  Handle(const Handle& other) noexcept : handle_(tenure_share(other.handle_)) {}
  /// Takes the reference of `other`, which becomes empty.
  Handle(Handle&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  /// Drops this reference and refers to the object of `other` instead.
  Handle& operator=(Handle other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  /// Drops the reference, without waiting for a device.
  ~Handle() {
    if (handle_ != nullptr) tenure_drop(handle_);
  }

  /// True unless the handle is empty.
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// The C handle, for calls to `<tenure/tenure.h>`. It still belongs to this object, so do not
  /// drop it.
  [[nodiscard]] tenure_handle get() const noexcept { return handle_; }

  /// Keeps the object of `other` alive until this handle's object has been released.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if that would make a cycle, or either handle is empty.
  void keep_alive(const Handle& other) const { check(tenure_keep_alive(get(), other.get())); }

  /// Names the object in race reports, leak reports and profilers.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  void set_label(const std::string& label) const { check(tenure_set_label(get(), label.c_str())); }

  /// The driver's object, as in `stream.native<cudaStream_t>()`, or the address of a buffer or a
  /// tensor, as in `tensor.native<float*>()`.
  ///
  /// The object still belongs to Tenure, and the result keeps nothing alive. Once you have asked
  /// for a stream's native handle, the stream is exposed: it records an event after each command,
  /// and only an `exclusive` batch replays its commands. `Stream::enqueue` gives access to the
  /// native stream without those costs.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the object has no native handle.
  template <class T = void*>
  [[nodiscard]] T native() const {
    void* native = nullptr;
    check(tenure_native(get(), &native));
    return static_cast<T>(native);
  }

  /// Turns the status of a call to `<tenure/tenure.h>` into an exception.
  ///
  /// @throws Error with `status` and the thread's latest message, unless `status` is `TENURE_OK`.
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

/// Makes a handle that deletes `value`. Takes `value` over, also if this function throws.
template <class T>
Handle own_pointer(T* value, tenure_handle when_idle = nullptr) {
  return make<Handle>(
      tenure_own, value, +[](void* owned) { delete static_cast<T*>(owned); }, when_idle);
}

/// What an `Owned` holds.
template <class T>
struct Held {
  T value;

  /// Its deleter calls the user's release function. It is declared last, so `value` is still alive
  /// then.
  std::shared_ptr<void> release{};
};

}  // namespace detail

template <class T>
class Owned;
template <class T>
[[nodiscard]] Owned<T> own(T value);
template <class T, class Release>
[[nodiscard]] Owned<T> own(T value, Release release, const Handle& when_idle = {});

/// A handle to a value of yours, such as a library's handle. `own` makes one.
///
/// Pass it to `Stream::invoke`, whose function receives the value, or name it among the uses of
/// `Stream::enqueue`. The value then lives until that work has finished.
///
/// ```cuda
/// cublasHandle_t handle = nullptr;
/// cublasCreate(&handle);
/// cu::Owned<cublasHandle_t> blas = cu::own(handle, cublasDestroy, device);
/// stream.enqueue({blas, x}, [&](void* native) {
///   const float two = 2;
///   cublasSetStream(handle, cudaStream_t(native));
///   cublasSscal(handle, n, &two, x.native<float*>(), 1);
/// });
/// ```
template <class T>
class Owned : public Handle {
 public:
  Owned() noexcept = default;

  /// The value. Tenure assumes that you may change it, so batches capture each `invoke` that takes
  /// this handle again.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  T& operator*() const {
    return static_cast<detail::Held<T>*>(detail::result_of<void*>(tenure_owned_value, get()))
        ->value;
  }

  /// Accesses a member of the value, with the same effect on batches as `operator*`.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  T* operator->() const { return std::addressof(**this); }

 private:
  template <class U>
  friend Owned<U> own(U value);
  template <class U, class Release>
  friend Owned<U> own(U value, Release release, const Handle& when_idle);

  explicit Owned(Handle owner) noexcept : Handle(std::move(owner)) {}
};

/// Moves `value` into a handle, so that commands can keep it alive. The value is destroyed, on any
/// thread, after the last drop and the last use.
///
/// @throws Error with `TENURE_OUT_OF_MEMORY` if the host's heap is exhausted.
template <class T>
[[nodiscard]] Owned<T> own(T value) {
  return Owned<T>(detail::own_pointer(new detail::Held<T>{std::move(value)}));
}

/// Moves `value` into a handle, and calls `release(value)` after the last drop and the last use.
///
/// `release` runs exactly once, on any thread, also if this function throws. It must not throw. If
/// it waits for a device, as `cublasDestroy` does, pass that device as `when_idle`. It then runs
/// only when Tenure's streams on the device are idle, and never inside a drop.
///
/// @throws Error with `TENURE_USAGE_ERROR` if `when_idle` is neither empty nor a device.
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

/// One handle that keeps several others alive. Retaining a group costs the same as retaining one
/// handle.
///
/// ```cuda
/// cu::LaunchOptions options = cu::cover(n, 256);
/// options.retain = cu::Group{cu::reads(y), buffer};
/// stream.launch(scale, options, x, 2.0F, n);
/// ```
class Group : public Handle {
 public:
  /// Makes a group of `members`, each of which may be marked with `reads` or `writes`.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if a member is empty.
  Group(std::initializer_list<Handle> members) : Handle(gather(members)) {}

 private:
  static Handle gather(std::initializer_list<Handle> members) {
    std::vector<tenure_handle> all;
    for (const Handle& member : members) all.push_back(member.get());
    return detail::make<Handle>(tenure_group, all.data(), all.size());
  }
};

/// Waits for the work queued through Tenure on every stream, in place of `cudaDeviceSynchronize`.
/// It then releases the dropped objects that were waiting for that work.
///
/// @throws Error with `TENURE_USAGE_ERROR` if it is called inside a host call or the work of an
///   `enqueue`.
/// @throws Error with `TENURE_DEVICE_ERROR` if work on any stream has failed.
inline void synchronize() { Handle::check(tenure_synchronize_all()); }

/// Sets the function that receives the errors that cannot be thrown: the race check's reports, and
/// the failures of releases and host calls.
///
/// The handler may run on any thread. With an empty handler, which is the default, errors are
/// printed to standard error. A report of the race check then also changes an exit status of 0 to
/// 66.
///
/// @throws Error with `TENURE_OUT_OF_MEMORY` if the host's heap is exhausted.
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

/// Turns the race check on or off, and returns whether it was on. `TENURE_CHECK=1` in the
/// environment turns it on from the start.
///
/// When two commands use the same bytes, one of them writes, and no wait orders them, the check
/// sends a report to the error handler, whatever the timing. It adds no waits. It also reports raw
/// CUDA work and raw waits that would miss the pending commands of a batch.
///
/// - The check does not see waits made by raw CUDA calls, so it reports the races that those waits
///   prevent.
/// - It misses the races of raw CUDA work, of `unmanaged` pointers, and of pointers that are stored
///   in device memory.
/// - A kernel counts as using all of each argument. Where two streams work on parts of one
///   allocation, pass each a slice, a subbuffer or `buffer_of(pointer, count)`.
///
/// Throws nothing.
inline bool check_races(bool on) { return tenure_check_races(on); }

}  // namespace tenure::cu
