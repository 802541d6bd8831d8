/// Devices, streams and what they can be given.
#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <string>
#include <tenure/cu/invoke.hpp>
#include <tenure/cu/kernel.hpp>
#include <tenure/cu/linked.hpp>
#include <type_traits>
#include <utility>
#include <vector>

namespace tenure::cu {

class Event : public Handle {
 public:
  using Handle::Handle;

  [[nodiscard]] bool done() const { return detail::result_of<bool>(tenure_done, get()); }
  void synchronize() const { check(tenure_synchronize(get())); }
  /// Both must be timed and done.
  [[nodiscard]] std::chrono::duration<double> since(const Event& start) const {
    return std::chrono::duration<double>(
        detail::result_of<double>(tenure_event_since, get(), start.get()));
  }
};

class Executable : public Handle {
 public:
  using Handle::Handle;
};

class Graph : public Handle {
 public:
  using Handle::Handle;

  [[nodiscard]] Executable instantiate() const {
    return detail::make<Executable>(tenure_instantiate, get());
  }
};

struct StreamOptions {
  int priority = 0;
  bool ordered = false;
};

struct EventOptions {
  bool timed = false;
};

struct BatchOptions {
  bool exclusive = false;
  bool parallel = false;
};

using BatchStatistics = tenure_batch_statistics;

struct CaptureOptions {
  bool reuse_memory = false;
};

namespace detail {

template <class Range>
using ElementOf = std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>;

template <class Range>
using IfHost = std::enable_if_t<!std::is_base_of_v<Handle, std::decay_t<Range>>, ElementOf<Range>>;

/// Is the worst match for anything, even for the name of a template.
struct AnyName {
  AnyName(...) {}  // NOLINT(*-avoid-variadic-functions)
};

template <class T>
inline constexpr bool never = false;

}  // namespace detail

/// An in-order queue. Each command keeps what it is given alive until it has finished.
class Stream : public Handle {
 public:
  Stream() noexcept = default;
  explicit Stream(tenure_handle handle)
      : Handle(handle), place_(detail::result_of<Place>(tenure_place_of, handle)) {}
  /// Uses a `cudaStream_t` that stays its owner's. Null is the default stream of the calling code,
  /// which `--default-stream per-thread` changes.
  [[nodiscard]] static Stream borrow(const Handle& device, void* native,
                                     void* default_stream = TENURE_DEFAULT_STREAM) {
    return detail::make<Stream>(tenure_stream_borrow, device.get(),
                                native != nullptr ? native : default_stream);
  }

  /// In place of `cudaMalloc`: `count` uninitialised elements, or bytes for `void`, until
  /// `cu::free`. Any stream may use them.
  template <class T>
  [[nodiscard]] T* malloc(std::size_t count) const {
    return static_cast<T*>(
        detail::result_of<void*>(tenure_malloc, get(), detail::bytes_of<T>(count)));
  }

  [[nodiscard]] Buffer allocate(std::size_t bytes) const {
    return detail::make<Buffer>(tenure_allocate, get(), bytes);
  }
  template <class T>
  [[nodiscard]] Tensor empty(const Dims& shape) const {
    return detail::make<Tensor>(tenure_empty, get(), detail::element_dtype<T>(), shape.size(),
                                shape.data());
  }
  template <class T, class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  [[nodiscard]] Tensor empty(std::initializer_list<Count> shape) const {
    return empty<T>(Dims(shape.begin(), shape.end()));
  }

  // Host data is a contiguous range. Each call has finished with it on return.

  template <class Range, class T = detail::IfHost<const Range>>
  [[nodiscard]] Tensor upload(const Range& values) const {
    Tensor to = empty<T>({std::size(values)});
    copy(to, values);
    return to;
  }
  template <class T>
  [[nodiscard]] std::vector<T> download(const Memory& from) const {
    const DType dtype = from.describe().dtype;
    const std::size_t bits = std::size_t{dtype.bits} * dtype.lanes;
    std::vector<T> values(
        (dtype.padded != 0 ? from.size() * ((bits + 7) / 8) : from.size() * bits / 8) / sizeof(T));
    copy(values, from);
    return values;
  }
  template <class Range, class T = detail::IfHost<const Range>>
  void copy(const Memory& to, const Range& from) const {
    check(tenure_copy_from_host(get(), to.get(), std::data(from), std::size(from),
                                detail::element_dtype<T>()));
  }
  template <class Range, class T = detail::IfHost<Range>>
  void copy(Range&& to, const Memory& from) const {
    check(tenure_copy_to_host(get(), std::data(to), std::size(to), detail::element_dtype<T>(),
                              from.get()));
  }

  void copy(const Memory& to, const Memory& from) const {
    check(tenure_copy(get(), to.get(), from.get()));
  }
  template <class T>
  void fill(const Memory& to, const T& value) const {
    check(tenure_fill(get(), to.get(), &value, sizeof value, detail::dtype_of<T>()));
  }
  void zero(const Memory& to) const { check(tenure_fill(get(), to.get(), nullptr, 0, {})); }

  /// In place of `cudaMemcpy`, for `count` elements. Each side is a pointer, or one is a buffer or
  /// a tensor. One may be the host's own data, with which the call has finished on return.
  template <class To, class From>
  void copy(To&& to, From&& from, std::size_t count) const {
    detail::copy(get(), to, from, count);
  }
  /// In place of `cudaMemset`, for `count` elements at a pointer.
  template <class To>
  void fill(const To& to, const std::remove_cv_t<typename detail::SideOf<To>::Element>& value,
            std::size_t count) const {
    detail::fill(get(), to, &value, count);
  }
  template <class To>
  void zero(const To& to, std::size_t count) const {
    detail::fill(get(), to, nullptr, count);
  }

  /// Takes what `<<<>>>` does, and for a pointer also a `Buffer` or a `Tensor`. A raw pointer must
  /// be from `malloc`, registered or `unmanaged`. Memory is only read through a pointer to const.
  template <class... Parameters>
  void launch(const Kernel<void(Parameters...)>& kernel, const LaunchOptions& options,
              detail::ArgumentFor<Parameters>... arguments) const {
    detail::launch(get(), kernel.get(), options, arguments...);
  }
  template <class... Parameters>
  void launch(const Kernel<void(Parameters...)>& kernel,
              std::initializer_list<detail::ListedSize> sizes,
              detail::ArgumentFor<Parameters>... arguments) const {
    detail::launch(get(), kernel.get(), detail::options_from(sizes), arguments...);
  }
#ifdef __CUDACC__
  /// For a `__global__` function. Write a template's arguments out: `scale<float>`.
  template <class... Parameters>
  [[gnu::visibility("hidden")]] void launch(void (*kernel)(Parameters...),
                                            const LaunchOptions& options,
                                            detail::ArgumentFor<Parameters>... arguments) const {
    detail::launch(get(), detail::linked_kernel(kernel, get(), place_).get(), options,
                   arguments...);
  }
  template <class... Parameters>
  [[gnu::visibility("hidden")]] void launch(void (*kernel)(Parameters...),
                                            std::initializer_list<detail::ListedSize> sizes,
                                            detail::ArgumentFor<Parameters>... arguments) const {
    launch(kernel, detail::options_from(sizes), arguments...);
  }

  /// A `__constant__` or `__device__` variable on this stream's device, for copies and launches.
  template <class T>
  [[nodiscard, gnu::visibility("hidden")]] Buffer symbol(const T& variable) const {
    return detail::linked_variable(detail::plain(std::addressof(variable)), get(), place_);
  }
#endif
  /// Says what is wrong with a launch that the others do not take. With a result of `auto`, the
  /// compiler gives the message even where it has an error of its own.
  template <class Unused = void>
  auto launch(detail::AnyName /*kernel*/, const LaunchOptions& /*options*/,
              ...) const {  // NOLINT(*-avoid-variadic-functions)
    static_assert(
        detail::never<Unused>,
        "tenure: launch needs one kernel and all of its arguments, default ones too. Write "
        "a template's arguments, as in kernel<float>, and cast an overloaded kernel, as in "
        "static_cast<void (*)(int*)>(kernel)");
  }
  void launch(const Executable& executable) const {
    check(tenure_launch_executable(get(), executable.get()));
  }

  /// Queues another library's work as if it were a kernel. `function` is a function, or a lambda
  /// that captures nothing. Its first parameter is the native stream, and the others take what a
  /// kernel's do, or an `Owned` handle. It must only queue work on that stream, and the work must
  /// depend only on the arguments, because a batch may skip a call or repeat one.
  template <class Function, class... Values>
  void invoke(const Function& function, const Values&... values) const {
    static_assert(detail::is_plain_function<Function>,
                  "tenure: invoke takes a function, or a lambda that captures nothing and has no "
                  "auto parameter; pass what the lambda needs as arguments");
    if constexpr (detail::is_plain_function<Function>) detail::invoke(get(), +function, values...);
  }

  /// Runs `function` on another thread, in the stream's order.
  void call(std::function<void()> function, const Handle& retain = {}) const {
    auto* const kept = new std::function<void()>(std::move(function));
    const Handle owner = detail::own_pointer(kept);
    const Handle both = retain ? Group{owner, retain} : owner;
    check(tenure_call(
        get(), [](void* context) { (*static_cast<std::function<void()>*>(context))(); }, kept,
        both.get()));
  }

  /// Lets another library, such as cuBLAS, put work on the native stream, and retains `uses` for
  /// it. `work` gets the stream as a `void*`, for this call only. It must not call Tenure.
  template <class Function>
  void enqueue(std::initializer_list<Handle> uses, Function work) const {
    give_native(tenure_enqueue, uses, work);
  }

  /// `enqueue` for work that allocates from this stream, as Thrust does with a `ThrustAllocator`.
  /// From then on each of the stream's commands also records an event. Unlike `enqueue`, it leaves
  /// the current device as it is.
  template <class Function>
  void lend(std::initializer_list<Handle> uses, Function work) const {
    give_native(tenure_lend, uses, work);
  }

  /// `lend` for work that does not keep the native handle. The stream's later commands cost no more
  /// than before, and batches go on replaying them.
  template <class Function>
  void lend_briefly(std::initializer_list<Handle> uses, Function work) const {
    give_native(tenure_lend_briefly, uses, work);
  }

  /// Keeps `handle` alive until the work so far has finished.
  void retain(const Handle& handle) const { check(tenure_retain(get(), handle.get())); }
  [[nodiscard]] Event record(EventOptions options = {}) const {
    const tenure_event_options chosen{sizeof chosen, options.timed};
    return detail::make<Event>(tenure_record, get(), &chosen);
  }
  /// Later work waits for an event, or for another stream's work so far. The host does not.
  void wait(const Handle& subject) const { check(tenure_wait(get(), subject.get())); }
  [[nodiscard]] bool done() const { return detail::result_of<bool>(tenure_done, get()); }
  void synchronize() const { check(tenure_synchronize(get())); }

  /// What became of the commands of all the stream's batches so far.
  [[nodiscard]] BatchStatistics batch_statistics() const {
    BatchStatistics statistics{};
    statistics.struct_size = sizeof statistics;
    check(tenure_get_batch_statistics(get(), &statistics));
    return statistics;
  }

 private:
  Place place_{};

  /// Calls `work` through `give`, a C function that no exception may cross.
  template <class Function>
  void give_native(decltype(tenure_enqueue)* give, std::initializer_list<Handle> uses,
                   Function& work) const {
    struct Call {
      Function& work;
      std::exception_ptr thrown;
    } call{work, nullptr};
    const auto run = [](void* context, void* native) {
      auto* each = static_cast<Call*>(context);
      try {
        each->work(native);
      } catch (...) {
        each->thrown = std::current_exception();
      }
    };
    check(give(get(), run, &call, Group(uses).get()));
    if (call.thrown) std::rethrow_exception(call.thrown);
  }
};

/// A GPU, or the host.
class Device : public Handle {
 public:
  using Handle::Handle;

  [[nodiscard]] static Device cuda(int ordinal = 0) {
    return detail::make<Device>(tenure_device_cuda, ordinal);
  }
  [[nodiscard]] static Device host() { return detail::make<Device>(tenure_device_host); }
  /// Zero without a driver.
  [[nodiscard]] static int cuda_count() { return detail::result_of<int>(tenure_cuda_count); }

  [[nodiscard]] Place place() const { return detail::result_of<Place>(tenure_place_of, get()); }
  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const {
    const tenure_stream_options chosen{sizeof chosen, options.priority, options.ordered};
    return detail::make<Stream>(tenure_stream_create, get(), &chosen);
  }
  [[nodiscard]] Buffer allocate_pinned(std::size_t bytes) const {
    return detail::make<Buffer>(tenure_allocate_pinned, get(), bytes);
  }
};

struct CompileOptions {
  bool early_start = false;
};

/// Compiles CUDA C++ now, with NVRTC. `tenure_compile` has more options.
[[nodiscard]] inline Code compile(const std::string& source, const Device& device,
                                  CompileOptions options = {}) {
  tenure_compile_options chosen{};
  chosen.struct_size = sizeof chosen;
  chosen.early_start = options.early_start ? 1 : 0;
  return detail::make<Code>(tenure_compile, device.get(), source.c_str(), &chosen);
}

/// Runs `body` in a batch. If it throws, what it has given is still submitted.
template <class Body>
void batch(const Stream& stream, Body&& body, BatchOptions options = {}) {
  const tenure_batch_options chosen{sizeof chosen, options.exclusive, options.parallel};
  const auto scope = detail::make<Handle>(tenure_batch_begin, stream.get(), &chosen);
  std::forward<Body>(body)();
  Handle::check(tenure_batch_end(scope.get()));
}

/// Captures what `body` enqueues.
template <class Body>
[[nodiscard]] Graph capture(const Stream& stream, Body&& body, CaptureOptions options = {}) {
  const tenure_capture_options chosen{sizeof chosen, options.reuse_memory};
  const auto scope = detail::make<Handle>(tenure_capture_begin, stream.get(), &chosen);
  std::forward<Body>(body)();
  return detail::make<Graph>(tenure_capture_end, scope.get());
}

}  // namespace tenure::cu
