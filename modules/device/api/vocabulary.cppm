/// The commands that streams and graphs both take, as users write them.
module;
#include <array>
#include <concepts>
#include <cstddef>
#include <functional>
#include <optional>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>
export module tenure.device:vocabulary;

import tenure.tensor;
import :arguments;
import :buffer;
import :code;
import :command;
import :device;
import :invoke;
import :kernel;

export namespace tenure {

namespace backend {

/// A parameter that takes either a `Buffer` or a `Tensor`. It is valid for one call.
struct Region {
  inline Region(const Buffer& whole) noexcept : buffer(&whole) {}
  inline Region(const Tensor& whole) noexcept : tensor(&whole) {}

  /// Returns a buffer over all the bytes from the lowest to the highest. Throws `UsageError` if the
  /// handle is empty.
  [[nodiscard]] Buffer span(const char* operation) const;

  const Buffer* buffer = nullptr;
  const Tensor* tensor = nullptr;
};

// Each function below checks its arguments, builds a command and submits it to `sink`. A wrong
// argument throws `UsageError`.

void launch(Sink& sink, const tenure::Kernel& kernel, const LaunchOptions& options,
            std::span<const Argument> arguments);
void copy(Sink& sink, Region to, Region from, const Handle& retain);
void fill(Sink& sink, Region to, std::span<const std::byte> value, DType dtype,
          const Handle& retain);
void zero(Sink& sink, Region to, const Handle& retain);
void call(Sink& sink, std::function<void()> function, const Handle& retain);
void record(Sink& sink, const tenure::Event& event);
void wait(Sink& sink, const tenure::Event& event);
void retain(Sink& sink, const Handle& handle);

/// Checks one argument as `launch` does. If it is a number that must be converted, `argument` then
/// points at the result, in `room`.
void check_argument(const Kernel& kernel, std::size_t index, Argument& argument,
                    detail::Number& room);

}  // namespace backend

/// Options for a copy, a fill or a host call.
struct EnqueueOptions {
  /// A handle to keep alive until the command has finished, besides the arguments. Use a `Group`
  /// for several. Its memory counts as written, unless it is wrapped in `reads`.
  Handle retain{};
};

/// The commands that streams and graphs both take: launches, copies, fills, host calls, events and
/// other libraries' work.
///
/// ```cpp
/// stream.fill(x, 1.0F);
/// stream.launch(kernel, tenure::cover(n, 256), x, y, n);
/// stream.copy(x, y);
/// stream.call([] { std::puts("done"); });
/// ```
///
/// Each command keeps what it is given alive for as long as its work can run, and checks its
/// arguments before the driver sees them. On a stream a command returns nothing, and on a graph it
/// returns the new `Node`.
///
/// - On a stream, a command that brings new memory waits while the pending budget is exceeded. See
///   `set_pending_budget`.
/// - Every command throws `UsageError` if the stream or graph is empty, or if it is given inside a
///   host call or inside the function of an `enqueue`.
template <class Target>
class Vocabulary {
 public:
  /// Launches `kernel` with the given arguments.
  ///
  /// `KernelArgument` lists what can be passed, and `Kernel` says how the arguments are checked and
  /// converted.
  ///
  /// @throws UsageError if the number, size or type of the arguments is wrong, the device cannot
  /// reach an argument's memory, the kernel is loaded on another device, or the grid, block,
  /// cluster or shared memory is out of range.
  /// @throws DeviceError if the driver refuses the launch.
  template <KernelArgument... Values>
  auto launch(const Kernel& kernel, const LaunchOptions& options, const Values&... values) const {
    return launch_bound(kernel, options,
                        std::array<backend::Argument, sizeof...(Values)>{
                            detail::Bound<Values>{values}.argument()...});
  }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wc++26-extensions"
  /// Refuses a raw pointer at compile time, because nothing would keep its memory alive. Pass its
  /// `Buffer` or `Tensor`, or wrap it in `unmanaged`.
  template <class... Values>
    requires(std::is_pointer_v<Values> || ...)
  void launch(const Kernel&, const LaunchOptions&, const Values&...) const = delete (
      "a raw pointer keeps nothing alive: pass its Buffer or Tensor, or write "
      "tenure::unmanaged(pointer)");
#pragma GCC diagnostic pop

  /// Launches `kernel` with an argument list that was built at run time.
  ///
  /// @throws UsageError if the number, size or type of the arguments is wrong, the device cannot
  /// reach an argument's memory, the kernel is loaded on another device, or the grid, block,
  /// cluster or shared memory is out of range.
  /// @throws DeviceError if the driver refuses the launch.
  auto launch(const Kernel& kernel, const LaunchOptions& options, const Arguments& list) const {
    return launch_bound(kernel, options, list.bound());
  }

  /// Queues another library's work as if it were a kernel, so that a batch can replay it.
  ///
  /// ```cpp
  /// const auto clear = [](CUstream queue, float* data, int count) {
  ///   cuMemsetD32Async(CUdeviceptr(data), 0, count, queue);
  /// };
  /// stream.invoke(clear, x, n);
  /// ```
  ///
  /// `function` is a function, or a lambda that captures nothing, and returns `void`. Its first
  /// parameter is the native stream. The other arguments are checked, converted and retained like a
  /// kernel's, and a pointer to `const` counts as a read. An `Owned`, such as one that holds a
  /// cuBLAS handle, arrives as its value and counts as written. An exception from `function` is
  /// passed on.
  ///
  /// Outside a batch, `invoke` calls the function at once, as `Stream::enqueue` does. It also works
  /// in a capture, and on a graph, where it adds a child graph. In a batch the function's work is
  /// captured and joins the run, and **the function is not called again while its arguments stay
  /// the same**. So it must keep to these rules:
  ///
  /// - It only queues work, and the work depends only on the arguments. Tenure may skip a call, or
  ///   repeat a call whose work it has discarded.
  /// - It binds its library handles to the given stream at every call. In a batch that is a private
  ///   stream of Tenure's.
  /// - It does not call Tenure, and takes no temporary from a caching allocator. Pass a workspace
  ///   as an argument.
  /// - Only one thread at a time uses each library handle.
  ///
  /// In a batch:
  ///
  /// - A call is captured again, and patched in, if a value differs, or if memory has another
  ///   address, size or kind. It is captured each time if an argument points at anything but the
  ///   device's own memory.
  /// - Every call that takes an `Owned` is captured again after any other use of that handle:
  ///   `*handle`, an `enqueue`, an `invoke` outside a batch, or an `invoke` that queues nothing.
  /// - Work that allocates, as cuBLAS does with no workspace set, is replayed only with arguments
  ///   that recur, with a driver for CUDA 12.9, and up to 16 MiB a call. Otherwise the function is
  ///   called directly.
  /// - If the function throws, waits, queues a host function, or copies ordinary host memory or
  ///   managed memory, the capture is discarded and the function is called directly. Only the
  ///   direct call's error counts. Captures that keep failing are tried ever less often, down to
  ///   once in 1,024 calls.
  /// - A function that queues nothing on the given stream is called each time, after the run so far
  ///   has been submitted.
  /// - Each stream caches at least its last 2,048 calls, and keeps none of their arguments alive.
  /// - While a call is being captured, CUDA makes another thread's `cudaDeviceSynchronize` fail.
  ///
  /// @throws UsageError if an argument does not suit its parameter, the device cannot reach an
  /// argument's memory, the stream is the host's, or a graph is given a function that cannot be
  /// captured.
  /// @throws DeviceError if the driver refuses a call.
  template <class Function, class... Values>
  auto invoke(const Function& function, const Values&... values) const {
    static_assert(
        requires { +function; },
        "tenure: invoke takes a function, or a lambda that captures nothing and has no "
        "auto parameter; pass what the lambda needs as arguments");
    const auto submit_bound = [this](const backend::Callable& callable, const auto& arguments) {
      return invoke_bound(*this, callable, arguments);
    };
    return detail::bind_call(submit_bound, +function, values...);
  }

  /// Copies `from` to `to`. Each is a `Buffer` or a `Tensor`, in any memory.
  ///
  /// Two tensors must have the same dtype and shape, and may have any layouts. A buffer stands for
  /// the other side's elements in row-major order, and must have their size. Only the elements are
  /// written, even where they share a byte with their neighbours. Interleaved views of one array,
  /// such as its even and odd columns, do not count as overlapping.
  ///
  /// If each side is one run of bytes in the same order, the copy is a `cuMemcpyAsync`. Otherwise
  /// it is a built-in kernel if the GPU can reach both sides, a host call if the host can, and else
  /// goes in stages through device or pinned memory.
  ///
  /// On a GPU's stream, copies between pinned and device memory do not block. These copies make the
  /// calling thread wait, although they hold up no other thread:
  ///
  /// - A copy to ordinary host memory, or between two kinds of host memory, waits until it has
  ///   ended.
  /// - A copy from ordinary host memory waits while the stream has over 1 MiB of such copies
  ///   queued.
  /// - The driver reads ordinary host memory at once. So while any host call of Tenure's is queued
  ///   on a GPU or held by a graph, a copy from that memory first waits for its stream. Tenure does
  ///   not see a host function that raw calls have queued.
  ///
  /// @throws UsageError if the dtypes, shapes or sizes differ, the two sides share an element, or
  /// `to` is read-only or may overlap itself. Also if a host stream is given device memory, a graph
  /// node would need stages, or `to` has gaps and is on a GPU that the stream cannot reach.
  /// @throws Unavailable if the copy needs a kernel and the `copy` plugin is missing.
  /// @throws OutOfMemory if there is no room for a stage.
  /// @throws DeviceError if the driver refuses the copy, or work that the copy waits for has
  /// failed.
  auto copy(backend::Region to, backend::Region from, const EnqueueOptions& options = {}) const {
    return submit([&](backend::Sink& sink) { backend::copy(sink, to, from, options.retain); });
  }

  /// Repeats `value` over a `Buffer`, or over the elements of a `Tensor` of any layout. A number is
  /// converted to the tensor's dtype if it fits.
  ///
  /// The value has at most 64 bytes, unless the memory is contiguous and the value repeats every 1,
  /// 2 or 4 bytes. To fill packed elements of less than a byte, reinterpret them as bytes.
  ///
  /// @throws UsageError if `to` is read-only or out of the device's reach, or the value is too
  /// large, does not fit the dtype, or does not divide the buffer's size.
  /// @throws Unavailable if the fill needs a kernel and the `copy` plugin is missing.
  /// @throws DeviceError if the driver refuses the fill.
  template <detail::PlainValue T>
  auto fill(backend::Region to, const T& value, const EnqueueOptions& options = {}) const {
    const DType dtype = detail::dtype_for(dtype_of<T>, detail::sort_of<T>(),
                                          to.tensor != nullptr ? to.tensor->dtype() : DType());
    return fill_bytes(to, std::as_bytes(std::span(&value, 1)), dtype, options);
  }

  /// Sets a `Buffer`, or the elements of a `Tensor` of any layout, to zero bytes.
  ///
  /// @throws UsageError if `to` is read-only or out of the device's reach.
  /// @throws Unavailable if the fill needs a kernel and the `copy` plugin is missing.
  /// @throws DeviceError if the driver refuses the fill.
  auto zero(backend::Region to, const EnqueueOptions& options = {}) const {
    return submit([&](backend::Sink& sink) { backend::zero(sink, to, options.retain); });
  }

  /// Does what `fill` does, for a value that is given as its bytes. `dtype` is the value's type, if
  /// that is known. Without it, the value must have the size of a tensor's element.
  ///
  /// @throws UsageError if `to` is read-only or out of the device's reach, or the value is empty,
  /// is too large, does not fit the dtype, or does not divide the buffer's size.
  /// @throws Unavailable if the fill needs a kernel and the `copy` plugin is missing.
  /// @throws DeviceError if the driver refuses the fill.
  auto fill_bytes(backend::Region to, std::span<const std::byte> value, DType dtype = {},
                  const EnqueueOptions& options = {}) const {
    return submit(
        [&](backend::Sink& sink) { backend::fill(sink, to, value, dtype, options.retain); });
  }

  /// Queues a host call: `function` runs after the earlier work, and later work waits for it.
  ///
  /// The function runs on a thread of the driver's, or on a host stream's own thread. It may drop
  /// handles. It must not use a GPU or wait for a stream, and Tenure's functions that would do so
  /// throw `UsageError` there. An exception from the function goes to the error handler.
  ///
  /// @throws UsageError if `function` is empty.
  /// @throws DeviceError if the driver refuses the call.
  auto call(std::function<void()> function, const EnqueueOptions& options = {}) const {
    return submit(
        [&](backend::Sink& sink) { backend::call(sink, std::move(function), options.retain); });
  }

  /// Records `event` behind the work so far.
  ///
  /// @throws UsageError if the event is empty or belongs to another device.
  /// @throws DeviceError if the driver refuses the record.
  auto record(const Event& event) const {
    return submit([&](backend::Sink& sink) { backend::record(sink, event); });
  }

  /// Makes later work wait for the latest record of `event`, which may be another GPU's. The caller
  /// does not wait.
  ///
  /// @throws UsageError if the event is empty, a host event is given to a GPU or the reverse, or
  /// the stream is being captured and the event was recorded outside the capture.
  /// @throws DeviceError if the driver refuses the wait.
  auto wait(const Event& event) const {
    return submit([&](backend::Sink& sink) { backend::wait(sink, event); });
  }

  /// Keeps `handle` alive until the work so far has finished. It queues no work, and counts as
  /// neither a read nor a write. An empty handle is ignored.
  ///
  /// @throws UsageError if the stream or graph is empty.
  /// @throws DeviceError if the driver refuses a call.
  auto retain(const Handle& handle) const {
    return submit([&](backend::Sink& sink) { backend::retain(sink, handle); });
  }

 private:
  friend Target;
  Vocabulary() = default;

  [[nodiscard]] static std::span<const backend::Argument> bound(const Arguments& list) noexcept {
    return list.bound();
  }

  auto launch_bound(const Kernel& kernel, const LaunchOptions& options,
                    std::span<const backend::Argument> arguments) const {
    return submit([&](backend::Sink& sink) { backend::launch(sink, kernel, options, arguments); });
  }

  /// `invoke` for a function and arguments whose types are known only at run time, as they are in C
  /// and Python.
  friend auto invoke_bound(const Vocabulary& target, const backend::Callable& function,
                           std::span<const backend::Argument> arguments) {
    return target.submit([&](backend::Sink& sink) { backend::invoke(sink, function, arguments); });
  }

  template <class Action>
  auto submit(const Action& action) const {
    return static_cast<const Target&>(*this).with_sink(action);
  }
};

// Copies to and from host memory that Tenure does not own. Each copy has finished with that memory
// when it returns.
namespace detail {

template <class T>
concept HostRange = std::ranges::contiguous_range<T> && std::ranges::sized_range<T> &&
                    std::is_trivially_copyable_v<std::ranges::range_value_t<T>>;

/// A contiguous range of plain values, or one such value.
template <class T>
concept HostData = HostRange<T> || (PlainValue<std::remove_cvref_t<T>> &&
                                    !std::same_as<std::remove_cvref_t<T>, backend::Region>);

template <class Byte>
struct HostBytes {
  Byte* data;
  std::size_t count;
  DType element;

  [[nodiscard]] std::size_t bytes() const noexcept { return count * element.storage_bits() / 8; }
};

template <class Byte, class T>
HostBytes<Byte> host_bytes(T& host) {
  if constexpr (HostRange<T&>) {
    return {std::ranges::data(host), std::ranges::size(host),
            element_dtype<std::ranges::range_value_t<T>>()};
  } else {
    return {&host, 1, element_dtype<T>()};
  }
}

void upload(const Stream& stream, backend::Region to, HostBytes<const void> from);
void download(const Stream& stream, HostBytes<void> to, backend::Region from);
/// Returns how many values of type `element` fit in `memory`. Throws `UsageError` unless `memory`
/// can be downloaded as such values.
[[nodiscard]] std::size_t count_as(DType element, backend::Region memory);

}  // namespace detail
}  // namespace tenure
