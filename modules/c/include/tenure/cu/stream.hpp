// Streams, events, batches and captures.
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

/// A point in a stream's work, which other streams and the host can wait for. `Stream::record`
/// makes one.
///
/// ```cuda
/// cu::EventOptions timed;
/// timed.timed = true;
/// cu::Event start = stream.record(timed);
/// stream.launch(scale, cu::cover(n, 256), x, 2.0F, n);
/// cu::Event end = stream.record(timed);
/// end.synchronize();
/// std::printf("%f s\n", end.since(start).count());
/// ```
class Event : public Handle {
 public:
  using Handle::Handle;

  /// Tells, without waiting, whether the work before the event has finished.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the event was recorded in a capture.
  /// @throws Error with `TENURE_DEVICE_ERROR` if that work has failed.
  [[nodiscard]] bool done() const { return detail::result_of<bool>(tenure_done, get()); }

  /// Waits until the work before the event has finished.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the event was recorded in a capture.
  /// @throws Error with `TENURE_DEVICE_ERROR` if that work has failed.
  void synchronize() const { check(tenure_synchronize(get())); }

  /// The time from `start` to this event.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` unless both events are timed and done.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] std::chrono::duration<double> since(const Event& start) const {
    return std::chrono::duration<double>(
        detail::result_of<double>(tenure_event_since, get(), start.get()));
  }
};

/// A graph that is ready to be replayed with `Stream::launch`. It keeps alive all that its commands
/// use.
class Executable : public Handle {
 public:
  using Handle::Handle;
};

/// A fixed sequence of commands that `capture` has recorded. It keeps alive all that they use.
///
/// ```cuda
/// cu::Graph graph = cu::capture(stream, [&] {
///   stream.launch(scale, cu::cover(n, 256), x, 2.0F, n);
///   stream.copy(y, x);
/// });
/// cu::Executable replay = graph.instantiate();
/// for (int step = 0; step < 100; ++step) stream.launch(replay);
/// ```
///
/// If the arguments change from one replay to the next, use `batch` instead.
class Graph : public Handle {
 public:
  using Handle::Handle;

  /// Makes an executable from the graph.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the graph has conditional or memory nodes and
  ///   already has an executable.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if the driver has no room for the executable.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] Executable instantiate() const {
    return detail::make<Executable>(tenure_instantiate, get());
  }
};

/// Options for `Device::create_stream`.
struct StreamOptions {
  /// The stream's CUDA priority. A lower number is more urgent.
  int priority = 0;

  /// Makes the stream's commands wait for conflicting commands of other ordered streams.
  ///
  /// A program on ordered streams gives the result of running its commands one by one, in the order
  /// given, and needs no events. Two commands conflict if they use the same bytes and one of them
  /// writes: see `reads`. Only the streams wait, not the calling thread. Streams without this
  /// option are not ordered with them.
  bool ordered = false;
};

/// Options for `Stream::record`.
struct EventOptions {
  /// Makes the event record its time, for `Event::since`.
  bool timed = false;
};

/// Options for `batch`.
struct BatchOptions {
  /// Lets an exposed stream batch: one that is borrowed, or whose native handle has been given out.
  ///
  /// You promise that nothing else queues work on the stream or captures it during the batch, and
  /// that nothing relies on its implicit order with the legacy default stream.
  bool exclusive = false;

  /// Lets up to four commands that do not conflict run together, with the serial result.
  ///
  /// You promise that each command names all the memory that it uses. Tenure cannot see a pointer
  /// that is stored in memory, so name its target in `LaunchOptions::retain`. These commands may
  /// hide a pointer, and so run alone:
  ///
  /// - A command with an `unmanaged` pointer, a struct that holds a pointer that Tenure does not
  ///   know, or a 64-bit integer whose value could be an address.
  /// - A kernel that uses a mutable `__device__` variable, or whose device code is all compressed.
  ///
  /// Library calls that share a handle also run one after another.
  bool parallel = false;
};

/// Counts of how the commands of a stream's batches were run: `replayed`, `patched` or `direct`,
/// with the causes in `why_direct`.
using BatchStatistics = tenure_batch_statistics;

/// Options for `capture`.
struct CaptureOptions {
  /// Lets memory that is allocated and dropped during the capture serve the capture's later
  /// allocations. Such memory keeps no contents from one replay to the next. By default the graph
  /// keeps each allocation separately.
  bool reuse_memory = false;
};

namespace detail {

template <class Range>
using ElementOf = std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>;

template <class Range>
using IfHost = std::enable_if_t<!std::is_base_of_v<Handle, std::decay_t<Range>>, ElementOf<Range>>;

/// A parameter that accepts anything, even the name of a template, and ranks last among overloads.
struct AnyName {
  AnyName(...) {}  // NOLINT(*-avoid-variadic-functions)
};

template <class T>
inline constexpr bool never = false;

}  // namespace detail

/// A queue of commands that run in order on one device. Each command keeps what it is given alive
/// until it has finished.
///
/// ```cuda
/// cu::Stream queue = cu::Device::cuda(0).create_stream();
/// cu::Tensor values = queue.upload(std::vector<float>(n, 1.0F));
/// queue.launch(scale, cu::cover(n, 256), values, 2.0F, n);  // A __global__ function.
/// std::vector<float> result = queue.download<float>(values);
/// ```
///
/// Any thread may use a stream. Tenure keeps memory alive across streams, and makes its first use
/// wait for its allocation. To order two streams' reads and writes of the same memory, call `wait`,
/// or make both streams `ordered`.
class Stream : public Handle {
 public:
  /// Makes an empty handle.
  Stream() noexcept = default;

  /// Takes over one reference of a stream's C handle, such as the result of `tenure::to_c`.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `handle` is null.
  explicit Stream(tenure_handle handle)
      : Handle(handle), place_(detail::result_of<Place>(tenure_place_of, handle)) {}

  /// Makes a handle for a `cudaStream_t` that its owner keeps alive and destroys.
  ///
  /// A borrowed stream is exposed: it records an event after each command, and only an `exclusive`
  /// batch replays its commands.
  ///
  /// A null `native` means the default stream of the calling code, so leave `default_stream` out.
  /// Under nvcc's `--default-stream per-thread` that is the per-thread stream, which the CUDA
  /// runtime can capture but `capture` cannot.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `device` is the host, or the stream belongs neither
  ///   to the device's primary context nor to a green context of the device.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] static Stream borrow(const Handle& device, void* native,
                                     void* default_stream = TENURE_DEFAULT_STREAM) {
    return detail::make<Stream>(tenure_stream_borrow, device.get(),
                                native != nullptr ? native : default_stream);
  }

  /// Allocates `count` uninitialised elements as a raw pointer, in place of `cudaMalloc`. Release
  /// them with `cu::free`.
  ///
  /// Any stream or thread may use the memory. A command that is given a pointer into it keeps the
  /// allocation alive, and is ordered, checked, batched and captured as with a `Buffer`.
  ///
  /// ```cuda
  /// float* weights = stream.malloc<float>(4 * n);
  /// stream.zero(weights, 4 * n);
  /// stream.launch(scale, cu::cover(n, 256), weights + 2 * n, 0.5F, n);
  /// cu::free(weights);  // Never waits. The memory outlives the kernel.
  /// ```
  ///
  /// - For `void`, `count` is in bytes.
  /// - A launch or `invoke` counts as using the whole allocation, and a copy or fill only its own
  ///   bytes. `buffer_of(pointer, count)` narrows a launch's use.
  /// - The address one past the end belongs to the allocation.
  /// - Tenure cannot see a pointer that is stored in device memory or in a `__constant__`, or that
  ///   raw CUDA calls use. Tie a table of pointers to each of its targets with
  ///   `buffer_of(table).keep_alive(buffer_of(target))`.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class T>
  [[nodiscard]] T* malloc(std::size_t count) const {
    return static_cast<T*>(
        detail::result_of<void*>(tenure_malloc, get(), detail::bytes_of<T>(count)));
  }

  /// Allocates a buffer from the device's default pool, in stream order. The memory is
  /// uninitialised and aligned to 256 bytes, and any stream may use it.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const {
    return detail::make<Buffer>(tenure_allocate, get(), bytes);
  }

  /// Allocates an uninitialised row-major tensor of `T`, in stream order.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an extent is negative or too large, or there are
  ///   over 64 axes.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class T>
  [[nodiscard]] Tensor empty(const Dims& shape) const {
    return detail::make<Tensor>(tenure_empty, get(), detail::element_dtype<T>(), shape.size(),
                                shape.data());
  }

  /// Allocates an uninitialised row-major tensor of `T`, whose shape is a braced list of any one
  /// integer type.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an extent is negative or too large, or there are
  ///   over 64 axes.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class T, class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  [[nodiscard]] Tensor empty(std::initializer_list<Count> shape) const {
    return empty<T>(Dims(shape.begin(), shape.end()));
  }

  /// Makes a tensor with one axis from a contiguous host range, such as a `std::vector`. You may
  /// change or destroy the range as soon as the call returns.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room for the tensor, or to stage the
  ///   data.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class Range, class T = detail::IfHost<const Range>>
  [[nodiscard]] Tensor upload(const Range& values) const {
    Tensor to = empty<T>({std::size(values)});
    copy(to, values);
    return to;
  }

  /// Copies a buffer or a tensor of any layout to a vector, in row-major order, and waits for the
  /// copy.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `T` is neither the tensor's element type nor
  ///   `std::byte`, a buffer's size is not a multiple of `sizeof(T)`, or the stream is being
  ///   captured.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no memory to stage the data in.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call, or the stream's work
  ///   has failed.
  template <class T>
  [[nodiscard]] std::vector<T> download(const Memory& from) const {
    const DType dtype = from.describe().dtype;
    const std::size_t bits = std::size_t{dtype.bits} * dtype.lanes;
    std::vector<T> values(
        (dtype.padded != 0 ? from.size() * ((bits + 7) / 8) : from.size() * bits / 8) / sizeof(T));
    copy(values, from);
    return values;
  }

  /// Copies a contiguous host range to all of a buffer or a tensor.
  ///
  /// The data is staged in pinned memory, so you may change or destroy the range as soon as the
  /// call returns. The call waits only while the stream already has 32 MiB staged. In a capture,
  /// every replay uploads the same values.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the sizes differ, the range's elements are neither
  ///   the tensor's nor `std::byte`, or `to` is read-only.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no memory to stage the data in.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class Range, class T = detail::IfHost<const Range>>
  void copy(const Memory& to, const Range& from) const {
    check(tenure_copy_from_host(get(), to.get(), std::data(from), std::size(from),
                                detail::element_dtype<T>()));
  }

  /// Copies all of a buffer or a tensor to a contiguous host range, and waits for the copy.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the sizes differ, the range's elements are neither
  ///   the tensor's nor `std::byte`, or the stream is being captured.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no memory to stage the data in.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call, or the stream's work
  ///   has failed.
  template <class Range, class T = detail::IfHost<Range>>
  void copy(Range&& to, const Memory& from) const {
    check(tenure_copy_to_host(get(), std::data(to), std::size(to), detail::element_dtype<T>(),
                              from.get()));
  }

  /// Queues a copy between two buffers or tensors, which may be on any devices.
  ///
  /// Two tensors must have the same dtype and shape, and may have any strides. A buffer stands for
  /// the row-major elements of the other side. On a GPU's stream, a copy with ordinary host memory
  /// can make the calling thread wait, so prefer pinned memory.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the sides differ in size, shape or dtype, they
  ///   overlap, `to` is read-only, or the stream cannot reach the memory.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if a strided copy needs temporary memory and there
  ///   is no room.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  void copy(const Memory& to, const Memory& from) const {
    check(tenure_copy(get(), to.get(), from.get()));
  }

  /// Queues a fill of a buffer or a tensor with copies of `value`, which may have up to 64 bytes. A
  /// number is converted to a tensor's dtype.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the value does not fit the tensor's dtype or divide
  ///   the buffer's size, `to` is read-only, or the stream cannot reach it.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class T>
  void fill(const Memory& to, const T& value) const {
    check(tenure_fill(get(), to.get(), &value, sizeof value, detail::dtype_of<T>()));
  }

  /// Queues a fill of a buffer or a tensor with zero bytes.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `to` is read-only, or the stream cannot reach it.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  void zero(const Memory& to) const { check(tenure_fill(get(), to.get(), nullptr, 0, {})); }

  /// Queues a copy of `count` elements, in place of `cudaMemcpy` and `cudaMemcpyAsync`.
  ///
  /// Each side is a raw pointer or an `unmanaged` one, and two pointers must have the same element
  /// type. For `void*`, `count` is in bytes.
  ///
  /// - One side may be host memory that is not registered. The call has then finished with that
  ///   memory when it returns, so a copy to it waits for the stream.
  /// - A copy with registered host memory is only queued. Wait for the stream before the host
  ///   touches that memory.
  /// - One side may be a buffer, such as a `global`, whose first `count` elements are used, or a
  ///   tensor of exactly `count` elements.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if a pointer is freed or is unknown device memory,
  ///   both sides are unregistered host memory, the sides overlap, a side is too short, a tensor's
  ///   dtype or size differs, or a copy to unregistered host memory is being captured.
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no pinned memory to stage host data in.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call, or the work that it
  ///   waits for has failed.
  template <class To, class From>
  void copy(To&& to, From&& from, std::size_t count) const {
    detail::copy(get(), to, from, count);
  }

  /// Queues a fill of `count` elements at a raw or `unmanaged` pointer with `value`, which may have
  /// up to 64 bytes.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the pointer is unknown or freed, or the fill runs
  ///   past the allocation's end.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class To>
  void fill(const To& to, const std::remove_cv_t<typename detail::SideOf<To>::Element>& value,
            std::size_t count) const {
    detail::fill(get(), to, &value, count);
  }

  /// Queues a fill of `count` elements at a raw or `unmanaged` pointer with zero bytes, in place of
  /// `cudaMemset`. For a `void*`, `count` is in bytes.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the pointer is unknown or freed, or the fill runs
  ///   past the allocation's end.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class To>
  void zero(const To& to, std::size_t count) const {
    detail::fill(get(), to, nullptr, count);
  }

  /// Queues a kernel, and keeps the memory of its arguments alive until it has ended.
  ///
  /// The arguments are those that `<<<>>>` takes, and more. A wrong number or type of arguments
  /// does not compile.
  ///
  /// - A pointer parameter takes a raw pointer from `malloc` or `register_memory`, null, a
  ///   `Buffer`, a contiguous `Tensor`, `address_of(tensor)` or `unmanaged(pointer)`. A pointer to
  ///   `const` counts as a read, and any other as a write.
  /// - A tensor must have the dtype that its parameter points to. Integers of one width may be
  ///   mixed, and a pointer to bytes, to `void` or to a struct takes any dtype. `as_is` skips this
  ///   check.
  /// - A `tenure::Strided<T, N>` parameter takes a `Tensor` with any strides.
  /// - Any other parameter takes what converts to it. A number that an integer parameter cannot
  ///   hold, such as `1.5`, or `-1` for an `unsigned`, needs a cast.
  /// - A struct needs its type before its braces, as in `Job{p, n}`. It may hold raw pointers, but
  ///   no `Tensor` or other handle.
  ///
  /// Tenure finds the raw pointers in a struct by itself, also in nested structs and arrays:
  ///
  /// - A member that points to `const` counts as a read, and any other pointer as a write.
  ///   `reads(job)` and `writes(job)` set the mode of them all.
  /// - Some members are only searched for known addresses, which count as writes: unions, 64-bit
  ///   integers, byte arrays, classes with constructors, and members after the first 256. So is all
  ///   of a struct that has a constructor or a `const` member, and so may be the members after one
  ///   such as `cuda::std::optional`.
  /// - A pointer that Tenure does not know, such as the host's, is passed as `unmanaged`. A pointer
  ///   member whose memory from `malloc` has been freed is refused, so set it to null.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if a raw pointer is unknown or freed, memory has the
  ///   wrong dtype, layout or alignment or is read-only, a number does not fit, the sizes are past
  ///   the device's limits, or the kernel or memory is on a device that the stream cannot use.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class... Parameters>
  void launch(const Kernel<void(Parameters...)>& kernel, const LaunchOptions& options,
              detail::ArgumentFor<Parameters>... arguments) const {
    detail::launch(get(), kernel.get(), options, arguments...);
  }

  /// Queues a kernel whose sizes are a braced list, as in `{grid, block}` or
  /// `{grid, block, shared_bytes}`. As in `<<<>>>`, the sizes may be numbers of any type.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an argument or a size is wrong, as for the overload
  ///   that takes `LaunchOptions`.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class... Parameters>
  void launch(const Kernel<void(Parameters...)>& kernel,
              std::initializer_list<detail::ListedSize> sizes,
              detail::ArgumentFor<Parameters>... arguments) const {
    detail::launch(get(), kernel.get(), detail::options_from(sizes), arguments...);
  }
#ifdef __CUDACC__
  /// Queues a `__global__` function, in place of `<<<>>>`. This overload exists only under nvcc,
  /// and takes the same arguments as the overload for a `Kernel`.
  ///
  /// A kernel is loaded at its first launch, which waits for all the work on the device.
  ///
  /// - Write out a template's arguments, as in `scale<float>`.
  /// - Cast an overloaded kernel, as in `static_cast<void (*)(float*)>(scale)`.
  /// - Pass every argument, including those that have defaults.
  /// - A shared object that launches in this way can be closed with `dlclose`. First end its
  ///   batches, and drop the graphs that have its kernels. If it has given Tenure a function,
  ///   through `call` or `own`, also drop those handles and call `cu::synchronize()`.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an argument or a size is wrong, or this is a host
  ///   stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if `kernel` is not a `__global__` function that was
  ///   compiled for this GPU, or the driver refuses the call.
  template <class... Parameters>
  [[gnu::visibility("hidden")]] void launch(void (*kernel)(Parameters...),
                                            const LaunchOptions& options,
                                            detail::ArgumentFor<Parameters>... arguments) const {
    detail::launch(get(), detail::linked_kernel(kernel, get(), place_).get(), options,
                   arguments...);
  }

  /// Queues a `__global__` function whose sizes are a braced list. This overload exists only under
  /// nvcc.
  ///
  /// `kernel<<<grid, block, shared, stream>>>(a, b)` becomes
  /// `stream.launch(kernel, {grid, block, shared}, a, b)`.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an argument or a size is wrong, or this is a host
  ///   stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if `kernel` is not a `__global__` function that was
  ///   compiled for this GPU, or the driver refuses the call.
  template <class... Parameters>
  [[gnu::visibility("hidden")]] void launch(void (*kernel)(Parameters...),
                                            std::initializer_list<detail::ListedSize> sizes,
                                            detail::ArgumentFor<Parameters>... arguments) const {
    launch(kernel, detail::options_from(sizes), arguments...);
  }

  /// A `__constant__`, `__device__` or `__managed__` variable on this stream's device, as a buffer.
  /// This function exists only under nvcc.
  ///
  /// Copies take the buffer in place of `cudaMemcpyToSymbol` and `cudaMemcpyFromSymbol`, and a
  /// launch takes it for a pointer.
  ///
  /// ```cuda
  /// // At namespace scope.
  /// __constant__ float curve[2];
  ///
  /// void set_curve(const float* values) { stream.copy(stream.global(curve), values, 2); }
  /// ```
  ///
  /// Ordered streams and the race check follow kernels' uses of variables too:
  ///
  /// - Each kernel of a .cu file counts as reading the `__constant__` variables of that file that
  ///   `global` has returned.
  /// - A kernel that refers to a `__device__` or `__managed__` variable is ordered as a writer of
  ///   it. If the kernel only reads, retain `reads(stream.global(variable))`. The race check takes
  ///   the use for a read, unless `writes` names the variable.
  /// - If a kernel's device code is all compressed, the kernel counts as writing every variable
  ///   that `global` has returned. By default nvcc compresses only PTX.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if this is a host stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if `variable` is not a device variable that was
  ///   compiled for this GPU.
  template <class T>
  [[nodiscard, gnu::visibility("hidden")]] Buffer global(const T& variable) const {
    return detail::linked_variable(detail::plain(std::addressof(variable)), get(), place_);
  }
#endif
  /// Turns a launch that no other overload accepts into a compile error that says how to fix it.
  /// For Tenure only.
  template <class Unused = void>
  auto launch(detail::AnyName /*kernel*/, const LaunchOptions& /*options*/,
              ...) const {  // NOLINT(*-avoid-variadic-functions)
    // The `auto` result makes the compiler give this message even where it has an error of its own.
    static_assert(
        detail::never<Unused>,
        "tenure: launch needs one kernel and all of its arguments, default ones too. Write "
        "a template's arguments, as in kernel<float>, and cast an overloaded kernel, as in "
        "static_cast<void (*)(int*)>(kernel)");
  }

  /// Queues one replay of an executable graph.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if this stream is being captured, or is a host stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  void launch(const Executable& executable) const {
    check(tenure_launch_executable(get(), executable.get()));
  }

  /// Queues another library's call as if it were a kernel, so that a batch can replay it.
  ///
  /// `function` is a function, or a lambda that captures nothing, and returns `void`. Its first
  /// parameter is the native stream. The other arguments are checked, converted and kept alive as
  /// for `launch`. An `Owned` handle arrives as its value, and counts as written. A function of
  /// yours that takes a stream first and uses `<<<>>>` can be invoked unchanged.
  ///
  /// ```cuda
  /// const auto halve = [](cudaStream_t native, cublasHandle_t blas, float* values, int count) {
  ///   const float half = 0.5F;
  ///   cublasSetStream(blas, native);
  ///   cublasSscal(blas, count, &half, values, 1);
  /// };
  /// cublasHandle_t handle = nullptr;
  /// cublasCreate(&handle);
  /// cu::Owned<cublasHandle_t> blas = cu::own(handle, cublasDestroy, device);
  /// stream.invoke(halve, blas, x, n);
  /// ```
  ///
  /// Outside a batch, the function is called once, now. In a batch its work is captured, and **it
  /// is not called again while its arguments stay the same**. Tenure may also repeat a call whose
  /// work it has discarded. So the function must follow these rules:
  ///
  /// - It only queues work on the given stream, and that work depends only on the arguments.
  /// - It binds the library's handles to that stream at every call, because in a batch the stream
  ///   is a private one of Tenure's.
  /// - It does not call Tenure, and takes no temporary memory from a caching allocator. Pass a
  ///   workspace as an argument.
  /// - Each library handle is used by one thread at a time.
  ///
  /// A batch handles these cases more slowly:
  ///
  /// - The call is captured again if an argument changes, or if an `Owned` has had another use,
  ///   such as `*blas` or an `enqueue`. It is captured every time if an argument points at anything
  ///   but the device's own memory.
  /// - Work that allocates, as cuBLAS does with no workspace set, is replayed only when its
  ///   arguments recur, with a driver for CUDA 12.9 and up to 16 MiB a call.
  /// - If the function throws, waits, queues a host function, or copies ordinary host memory or
  ///   managed memory, the capture is discarded and the function is called directly. Only an
  ///   exception from that direct call reaches you.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an argument does not suit its parameter, a raw
  ///   pointer is unknown or freed, the device cannot reach the memory, or this is a host stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class Function, class... Values>
  void invoke(const Function& function, const Values&... values) const {
    static_assert(detail::is_plain_function<Function>,
                  "tenure: invoke takes a function, or a lambda that captures nothing and has no "
                  "auto parameter; pass what the lambda needs as arguments");
    if constexpr (detail::is_plain_function<Function>) detail::invoke(get(), +function, values...);
  }

  /// Queues a host call, in place of `cudaLaunchHostFunc`: `function` runs on another thread, in
  /// the stream's order.
  ///
  /// `retain` is kept alive until the function has run. The function must not use a GPU, through
  /// any library, nor wait for a stream. What it throws goes to the error handler.
  ///
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  void call(std::function<void()> function, const Handle& retain = {}) const {
    auto* const kept = new std::function<void()>(std::move(function));
    const Handle owner = detail::own_pointer(kept);
    const Handle both = retain ? Group{owner, retain} : owner;
    const auto run = [](void* context) { (*static_cast<std::function<void()>*>(context))(); };
    check(tenure_call(get(), *kept ? +run : nullptr, kept, both.get()));
  }

  /// Calls `work` now, so that it can queue another library's work on the native stream. `uses` are
  /// kept alive until that work has finished.
  ///
  /// ```cuda
  /// stream.enqueue({cu::reads(x), y}, [&](void* native) {
  ///   cudaMemcpyAsync(y.data(), x.data(), n * sizeof(float), cudaMemcpyDefault,
  ///                   cudaStream_t(native));
  /// });
  /// ```
  ///
  /// `work` gets the stream as a `void*`, and runs with the device's context current. It must not
  /// give Tenure commands or allocate from it, nor keep the native stream after it returns. What it
  /// throws is passed on. Each use counts as written, unless it is marked with `reads`. A batch
  /// cannot replay such work: use `invoke` for that.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if one of `uses` is empty, or this is a host stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class Function>
  void enqueue(std::initializer_list<Handle> uses, Function work) const {
    give_native(tenure_enqueue, uses, work);
  }

  /// Calls `work` now with the native stream, which it may keep. Unlike the work of `enqueue`, it
  /// may call Tenure.
  ///
  /// From then on the stream is exposed: it records an event after each command, and only an
  /// `exclusive` batch replays its commands. If `work` does not keep the native stream, use
  /// `lend_briefly`, which describes the rules that both share.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if one of `uses` is empty, or this is a host stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class Function>
  void lend(std::initializer_list<Handle> uses, Function work) const {
    give_native(tenure_lend, uses, work);
  }

  /// Calls `work` now with the native stream, for work that also calls Tenure, as Thrust does with
  /// a `ThrustAllocator`.
  ///
  /// `work` gets the stream as a `void*`, and must not keep it. It may mix raw CUDA calls with
  /// Tenure's, because a batch holds no commands back meanwhile. What it throws is passed on.
  /// `uses` are kept alive until the work queued during the call has finished.
  ///
  /// The current device is left as it is, so with several GPUs call `cudaSetDevice` first.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if one of `uses` is empty, or this is a host stream.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  template <class Function>
  void lend_briefly(std::initializer_list<Handle> uses, Function work) const {
    give_native(tenure_lend_briefly, uses, work);
  }

  /// Keeps `handle` alive until the work queued so far has finished. This counts as neither a read
  /// nor a write.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `handle` is empty.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  void retain(const Handle& handle) const { check(tenure_retain(get(), handle.get())); }

  /// Creates an event that is done once the work queued so far has finished.
  ///
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] Event record(EventOptions options = {}) const {
    const tenure_event_options chosen{sizeof chosen, options.timed};
    return detail::make<Event>(tenure_record, get(), &chosen);
  }

  /// Makes this stream's later work wait for an `Event`, or for the work queued on another `Stream`
  /// so far. The calling thread does not wait.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `subject` is neither an event nor a stream, or this
  ///   stream is being captured and the event was recorded outside the capture.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  void wait(const Handle& subject) const { check(tenure_wait(get(), subject.get())); }

  /// Tells, without waiting, whether all the work queued so far has finished.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the stream is being captured.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the work has failed.
  [[nodiscard]] bool done() const { return detail::result_of<bool>(tenure_done, get()); }

  /// Waits until all the work queued so far has finished.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the stream is being captured.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the work has failed.
  void synchronize() const { check(tenure_synchronize(get())); }

  /// Counts how the commands of all this stream's batches so far were run. Use it to find out why a
  /// batch is slow.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] BatchStatistics batch_statistics() const {
    BatchStatistics statistics{};
    statistics.struct_size = sizeof statistics;
    check(tenure_stream_batch_statistics(get(), &statistics));
    return statistics;
  }

 private:
  Place place_{};

  /// Calls `work` through the C function `give`. No exception may cross C, so it is rethrown
  /// afterwards.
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

/// Runs `body` in a batch, which replays its commands on `stream` as CUDA graphs, to save the cost
/// of launching them one by one.
///
/// A batch affects the timing of work, not its results. Commands are checked as they are given, and
/// go to the driver in runs of up to 64. A run is replayed from the second time that its shape is
/// seen, with any changed arguments, grids and addresses patched in.
///
/// ```cuda
/// for (int step = 1; step <= n; ++step) {
///   cu::batch(stream, [&] {
///     stream.launch(scale, cu::cover(step, 256), x, 0.5F, step);
///     stream.launch(scale, cu::cover(step, 256), y, 2.0F, step);
///   });
/// }
/// ```
///
/// - During the batch, all work on the stream must go through Tenure: call libraries with
///   `Stream::invoke`. `TENURE_CHECK=1` reports mistakes, and `TENURE_BATCH=0` turns batches off
///   for comparison.
/// - Waits through Tenure, events, host calls and `enqueue` submit the pending run. Tenure cannot
///   see other waits, such as `cudaDeviceSynchronize`, so end the batch before them.
/// - Batches may nest. A batch does nothing in a capture, on the per-thread default stream, on a
///   host stream, or on an exposed stream without `exclusive`.
/// - Other threads' commands on the stream go to the driver directly.
/// - If `body` throws, the commands that it has given are still submitted, and the exception is
///   passed on.
///
/// @throws Error with `TENURE_DEVICE_ERROR` if the driver refused one of the batch's commands, and
///   no wait for the stream has reported that yet. The other commands still run.
template <class Body>
void batch(const Stream& stream, Body&& body, BatchOptions options = {}) {
  const tenure_batch_options chosen{sizeof chosen, options.exclusive, options.parallel};
  const auto scope = detail::make<Handle>(tenure_batch_begin, stream.get(), &chosen);
  std::forward<Body>(body)();
  Handle::check(tenure_batch_end(scope.get()));
}

/// Records the commands that `body` gives to `stream` into a graph, instead of running them.
///
/// Another stream joins the capture when it waits for `stream`, which must wait for it in turn
/// before `body` returns. If `body` throws, the commands are discarded, the streams stay usable,
/// and the exception is passed on.
///
/// @throws Error with `TENURE_USAGE_ERROR` if the stream is a default stream or a host stream or is
///   already being captured, a stream that joined the capture was not waited for, or a call that
///   CUDA forbids in a capture has invalidated it.
/// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
template <class Body>
[[nodiscard]] Graph capture(const Stream& stream, Body&& body, CaptureOptions options = {}) {
  const tenure_capture_options chosen{sizeof chosen, options.reuse_memory};
  const auto scope = detail::make<Handle>(tenure_capture_begin, stream.get(), &chosen);
  std::forward<Body>(body)();
  return detail::make<Graph>(tenure_capture_end, scope.get());
}

}  // namespace tenure::cu
