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

/// A buffer or a tensor, for the length of one call.
struct Region {
  inline Region(const Buffer& whole) noexcept : buffer(&whole) {}
  inline Region(const Tensor& whole) noexcept : tensor(&whole) {}

  /// All the bytes from the lowest to the highest. Throws `UsageError` if the handle is empty.
  [[nodiscard]] Buffer span(const char* operation) const;

  const Buffer* buffer = nullptr;
  const Tensor* tensor = nullptr;
};

// Each of these checks its arguments, throwing `UsageError`, fills a command and submits it.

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

struct EnqueueOptions {
  /// More to keep alive than the arguments show. Use a `Group` for several.
  Handle retain{};
};

/// What streams and graphs both do. Each keeps what it is given alive for as long as the work can
/// run, and throws `UsageError` for a wrong argument before the driver sees it. On a stream they
/// return nothing; on a graph, the node.
template <class Target>
class Vocabulary {
 public:
  /// The number and sizes of the arguments are checked, and that the device can reach their memory.
  template <KernelArgument... Values>
  auto launch(const Kernel& kernel, const LaunchOptions& options, const Values&... values) const {
    return launch_bound(kernel, options,
                        std::array<backend::Argument, sizeof...(Values)>{
                            detail::Bound<Values>{values}.argument()...});
  }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wc++26-extensions"
  template <class... Values>
    requires(std::is_pointer_v<Values> || ...)
  void launch(const Kernel&, const LaunchOptions&, const Values&...) const = delete (
      "a raw pointer keeps nothing alive: pass its Buffer or Tensor, or write "
      "tenure::unmanaged(pointer)");
#pragma GCC diagnostic pop

  auto launch(const Kernel& kernel, const LaunchOptions& options, const Arguments& list) const {
    return launch_bound(kernel, options, list.bound());
  }

  /// Queues another library's work, as if it were a kernel. `function` is a function, or a lambda
  /// that captures nothing. Its first parameter is the native stream. The others take what a
  /// kernel's do, or an `Owned` handle of the library's, which the call counts as writing.
  ///
  ///     stream.invoke([](cudaStream_t queue, cublasHandle_t blas, const float* x, float* y, int n)
  ///     {
  ///       cublasSetStream(blas, queue);
  ///       cublasScopy(blas, n, x, 1, y, 1);
  ///     }, blas, x, y, n);
  ///
  /// The function must only queue work on that stream, and the work must depend only on the
  /// arguments. A batch captures the work, and may then skip a call or repeat one.
  template <class Function, class... Values>
  auto invoke(const Function& function, const Values&... values) const {
    static_assert(
        requires { +function; },
        "tenure: invoke takes a function, or a lambda that captures nothing and has no "
        "auto parameter; pass what the lambda needs as arguments");
    const auto submit_bound = [this](const backend::Callable& callable, const auto& arguments) {
      return invoke_bound(callable, arguments);
    };
    return detail::bind_call(submit_bound, +function, values...);
  }

  /// `invoke`, for a binding to another language.
  auto invoke_bound(const backend::Callable& function,
                    std::span<const backend::Argument> arguments) const {
    return submit([&](backend::Sink& sink) { backend::invoke(sink, function, arguments); });
  }

  /// Each side is a `Buffer` or a `Tensor`. Two tensors must have the same dtype and shape;
  /// otherwise the sizes must be equal.
  auto copy(backend::Region to, backend::Region from, const EnqueueOptions& options = {}) const {
    return submit([&](backend::Sink& sink) { backend::copy(sink, to, from, options.retain); });
  }

  /// Repeats `value` over a `Buffer` or a `Tensor`. A number converts to a tensor's dtype if it
  /// fits.
  template <detail::PlainValue T>
  auto fill(backend::Region to, const T& value, const EnqueueOptions& options = {}) const {
    const DType dtype = detail::dtype_for(dtype_of<T>, detail::sort_of<T>(),
                                          to.tensor != nullptr ? to.tensor->dtype() : DType());
    return fill_bytes(to, std::as_bytes(std::span(&value, 1)), dtype, options);
  }

  /// Sets all the bytes of `to` to zero.
  auto zero(backend::Region to, const EnqueueOptions& options = {}) const {
    return submit([&](backend::Sink& sink) { backend::zero(sink, to, options.retain); });
  }

  /// `fill` for a value given as its bytes. `dtype` is its type, if that is known.
  auto fill_bytes(backend::Region to, std::span<const std::byte> value, DType dtype = {},
                  const EnqueueOptions& options = {}) const {
    return submit(
        [&](backend::Sink& sink) { backend::fill(sink, to, value, dtype, options.retain); });
  }

  /// Runs `function` on the back end's thread. It may drop handles, but not use a device. What it
  /// throws goes to the error handler.
  auto call(std::function<void()> function, const EnqueueOptions& options = {}) const {
    return submit(
        [&](backend::Sink& sink) { backend::call(sink, std::move(function), options.retain); });
  }

  auto record(const Event& event) const {
    return submit([&](backend::Sink& sink) { backend::record(sink, event); });
  }

  /// Later work waits for the event's latest record. The host does not.
  auto wait(const Event& event) const {
    return submit([&](backend::Sink& sink) { backend::wait(sink, event); });
  }

  /// Does no work, but keeps `handle` alive until what came before has finished.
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

  template <class Action>
  auto submit(const Action& action) const {
    return static_cast<const Target&>(*this).with_sink(action);
  }
};

// Copies to and from memory that Tenure does not own. Each has finished with it on return.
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
/// How many whole elements `memory` has. Throws `UsageError` unless they can be downloaded as such.
[[nodiscard]] std::size_t count_as(DType element, backend::Region memory);

}  // namespace detail
}  // namespace tenure
