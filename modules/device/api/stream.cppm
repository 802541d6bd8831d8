/// Streams and batches, as applications hold them.
module;
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>
export module tenure.device:stream;

import tenure.inspection;
import tenure.tensor;
import :arguments;
import :backend.batcher;
import :backend.device;
import :backend.stream;
import :buffer;
import :code;
import :command;
import :device;
import :kernel;
import :memory;
import :options;
import :vocabulary;

export namespace tenure {

/// An in-order queue of work on a device. Its commands, such as `launch`, `copy` and `fill`, are
/// those of `Vocabulary`.
///
/// ```cpp
/// tenure::Stream queue = device.create_stream();
/// tenure::Tensor values = queue.upload(std::vector<float>(n, 1.0F));
/// tenure::Tensor sums = queue.empty<float>({n});
/// queue.zero(sums);
/// queue.launch(kernel, tenure::cover(n, 256), values, sums, n);
/// std::vector<float> result = queue.download<float>(sums);
/// ```
///
/// Threads may share a stream. Tenure keeps memory alive across streams, and makes its first use on
/// any stream wait for its allocation. To order two streams' reads and writes of one buffer, call
/// `wait`, or create both with `StreamOptions::ordered`.
///
/// The native handle is a `CUstream`. A stream is *exposed* if other code can enqueue on it: it is
/// borrowed or adopted, or you have called `native()`. An exposed stream records an event after
/// each command, and batches only with `BatchOptions::exclusive`. `enqueue` and `invoke` lend the
/// native handle without exposing the stream.
class Stream : public Handle, public Vocabulary<Stream> {
 public:
  Stream() noexcept = default;

  /// Wraps a `cudaStream_t` that the caller goes on owning. It may be a default stream, which is
  /// always that of the primary context, or a stream of another library's green context.
  ///
  /// Tenure touches the native stream only during your calls. So its owner may destroy it after
  /// your last call, even while work is in flight.
  ///
  /// @throws UsageError if the device is the host, or the stream belongs neither to the device's
  /// primary context nor to a green context there.
  /// @throws DeviceError if the driver does not accept the stream.
  static Stream borrow(const Device& device, void* native);

  /// Takes ownership of a `cudaStream_t`, and destroys it after its last work. Given a GPU, it
  /// takes ownership even if it throws. The stream counts as exposed, like a borrowed one.
  ///
  /// @throws UsageError if the device is the host, or the stream is a default stream or belongs to
  /// another context.
  /// @throws DeviceError if the driver does not accept the stream.
  static Stream adopt(const Device& device, void* native);

  /// Returns the device that runs the stream's work.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Device device() const;

  /// Allocates uninitialised memory from `Device::memory`, in this stream's order. The buffer's
  /// first use on another stream waits for the allocation.
  ///
  /// `MemoryResource` describes what happens when memory runs out.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver refuses the allocation.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;

  /// Allocates uninitialised memory from the resource `from`, in this stream's order if the
  /// resource is stream-ordered.
  ///
  /// @throws UsageError if either handle is empty, or `bytes` exceeds a virtual-memory resource's
  /// capacity.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver refuses the allocation.
  [[nodiscard]] Buffer allocate(std::size_t bytes, const MemoryResource& from) const;

  /// Allocates an uninitialised row-major tensor from `Device::memory`, in this stream's order.
  ///
  /// @throws UsageError if the shape or the dtype is invalid.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver refuses the allocation.
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;

  /// Allocates an uninitialised row-major tensor whose elements are `T`: a number or a plain
  /// struct.
  ///
  /// @throws UsageError if the shape is invalid.
  /// @throws OutOfMemory if there is still no room after dropped buffers have been freed.
  /// @throws DeviceError if the driver refuses the allocation.
  template <detail::PlainValue T>
  [[nodiscard]] Tensor empty(Dims shape) const {
    return empty(std::move(shape), detail::element_dtype<T>());
  }

  /// Returns `tensor` itself if it is contiguous, and otherwise a row-major copy in the memory of
  /// the stream's device.
  ///
  /// @throws UsageError if the tensor is empty, or this stream cannot copy it.
  /// @throws OutOfMemory if there is no room for the copy.
  /// @throws DeviceError if the driver refuses the copy.
  [[nodiscard]] Tensor contiguous(const Tensor& tensor) const;

  /// Copies a contiguous range of plain values, such as a vector, into a new tensor with one axis.
  /// The range may be changed or freed as soon as the call returns.
  ///
  /// The data goes through pinned memory, and the call waits only while this stream has 32 MiB of
  /// uploads there. A captured upload gives the same values at each replay.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws OutOfMemory if there is no room for the tensor, or for the pinned memory.
  /// @throws DeviceError if the driver refuses the copy.
  template <detail::HostRange Range>
  [[nodiscard]] Tensor upload(Range&& values) const {
    const auto from = detail::host_bytes<const void>(values);
    Tensor to = empty(from.count, from.element);
    detail::upload(*this, to, from);
    return to;
  }

  /// Uploads host data, as `upload` does, into an existing `Buffer` or `Tensor` of any layout.
  /// `from` is a contiguous range of plain values in row-major order, or one plain value.
  ///
  /// @throws UsageError if the sizes differ, `to` is read-only, or the host's elements are neither
  /// of the tensor's dtype nor `std::byte`.
  /// @throws OutOfMemory if there is no room for the memory that the data goes through.
  /// @throws DeviceError if the driver refuses the copy.
  template <detail::HostData Host>
  void copy(backend::Region to, Host&& from) const {
    detail::upload(*this, to, detail::host_bytes<const void>(from));
  }

  /// Waits for the stream's work so far, and returns the elements of a `Buffer` or a `Tensor` of
  /// any layout, in row-major order.
  ///
  /// @throws UsageError if the stream is being captured, `T` is neither the tensor's dtype nor
  /// `std::byte`, or the size is not a multiple of the size of `T`.
  /// @throws OutOfMemory if there is no room for the memory that the data goes through.
  /// @throws DeviceError if the stream's work has failed.
  template <detail::PlainValue T>
  [[nodiscard]] std::vector<T> download(backend::Region from) const {
    static_assert(!std::same_as<T, bool>, "a vector<bool> is packed; download std::byte instead");
    std::vector<T> values(detail::count_as(detail::element_dtype<T>(), from));
    copy(values, from);
    return values;
  }

  /// Downloads a `Buffer` or a `Tensor` of any layout into existing host data, and waits for it as
  /// `download` does. `to` is a contiguous range of plain values, or one plain value.
  ///
  /// @throws UsageError if the stream is being captured, the sizes differ, or the host's elements
  /// are neither of the tensor's dtype nor `std::byte`.
  /// @throws OutOfMemory if there is no room for the memory that the data goes through.
  /// @throws DeviceError if the stream's work has failed.
  template <detail::HostData Host>
    requires std::is_lvalue_reference_v<Host> || std::ranges::borrowed_range<Host>
  void copy(Host&& to, backend::Region from) const {
    detail::download(*this, detail::host_bytes<void>(to), from);
  }

  using Vocabulary::copy;
  using Vocabulary::launch;
  using Vocabulary::record;
  using Vocabulary::wait;

  /// Replays an `Executable` on this stream.
  ///
  /// @throws UsageError if the executable is empty or belongs to another device, or the stream is
  /// being captured.
  /// @throws DeviceError if the driver refuses the replay.
  template <class Replayable>
    requires requires(const Replayable& work) { to_launchable(work); }
  void launch(const Replayable& work) const {
    to_launchable(work).launch_on(*this);
  }

  /// Creates an event, and records it behind the stream's work so far.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver cannot create or record the event.
  [[nodiscard]] Event record(EventOptions options = {}) const;

  /// Makes this stream's later work wait for the work that `other` has been given so far. The
  /// caller does not wait.
  ///
  /// @throws UsageError if one stream is the host's and the other a GPU's, or this stream is being
  /// captured and `other` is not.
  /// @throws DeviceError if the driver refuses the wait.
  void wait(const Stream& other) const;

  /// Lets another library put work on the native stream, and keeps `uses` alive until that work has
  /// finished.
  ///
  /// ```cpp
  /// stream.enqueue({buffer}, [&](void* native) {
  ///   cuMemsetD8Async(buffer.native<CUdeviceptr>(), 0, buffer.size(), CUstream(native));
  /// });
  /// ```
  ///
  /// `work` is called at once, with the device's context current. It may use the native stream only
  /// during that call, and must not enqueue through Tenure. An exception from `work` is passed on.
  ///
  /// - Each handle in `uses` counts as written, unless it is wrapped in `reads`.
  /// - If the stream is being captured, by Tenure or by another library, the graph keeps `uses`
  ///   alive.
  /// - The call ends a batch's run. For work that a batch should replay, use `invoke`.
  ///
  /// @throws UsageError if the stream is the host's, or `work` enqueues through Tenure.
  /// @throws DeviceError if the driver refuses a call.
  template <std::invocable<void*> Function>
  void enqueue(std::initializer_list<Handle> uses, Function work) const {
    enqueue_foreign(uses, backend::Foreign::of(work));
  }

  /// Declares that the stream's work so far, including other libraries' work, produces `handle`.
  /// The handle's first use on any other stream then waits for that work. Call it for foreign
  /// memory that another library is still writing.
  ///
  /// - A use through a group or an executable that held the handle before this call does not wait.
  /// - In a capture the call does nothing. Order the capture's streams with `wait`.
  ///
  /// @throws UsageError if either handle is empty.
  /// @throws DeviceError if the driver refuses a call.
  void mark_ready(const Handle& handle) const;

  /// Returns whether the stream's work now goes into a graph, through Tenure's capture or another
  /// library's.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] bool is_capturing() const;

  /// Returns whether all the stream's work has finished. It submits a batch's pending commands, and
  /// does not wait.
  ///
  /// @throws UsageError if the stream is being captured.
  /// @throws DeviceError if work has failed, or the driver has refused a command of this thread's
  /// batch.
  [[nodiscard]] bool done() const;

  /// Waits for the stream's work so far, and then releases whatever has finished.
  ///
  /// @throws UsageError if the stream is being captured.
  /// @throws DeviceError if work has failed, or the driver has refused a command of this thread's
  /// batch.
  void synchronize() const;

  /// Returns the statistics of all the stream's batches so far. A command counts once its run has
  /// been submitted.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] BatchStatistics batch_statistics() const;

 private:
  friend Vocabulary;
  friend struct backend::Handles;

  inline explicit Stream(Handle handle) noexcept : Handle(std::move(handle)) {}

  [[nodiscard]] backend::Sink& sink() const;
  template <class Action>
  void with_sink(const Action& action) const {
    action(sink());
  }
  void enqueue_foreign(std::span<const Handle> uses, backend::Foreign work) const;
};

/// A scope in which this thread's commands on a stream are replayed as CUDA graphs, with only what
/// has changed patched in. It speeds up code that launches many small kernels.
///
/// ```cpp
/// for (int position = 0; position < n; ++position) {
///   tenure::Batch scope(stream);
///   tenure::Buffer scores = stream.allocate((position + 1) * sizeof(float));
///   stream.zero(scores);
///   stream.launch(kernel, {.grid = position + 1, .block = 256}, scores, x, position);
///   scope.end();
/// }
/// ```
///
/// A batch affects the timing of work, not its results. Arguments, grids, addresses and the
/// sequence of commands may differ each time. Batches nest. Launches, copies, fills and `invoke`
/// calls are checked and retained as they are given, and go to the driver in *runs* of up to 64
/// commands. A run ends where the sequence repeats, such as at a model's next layer. A batch's
/// first run is short, so that the device starts early.
///
/// Each of these submits the run so far, and the batch then goes on:
///
/// - A record, a wait for an event, a host call, a replay, `enqueue`, `mark_ready`, the beginning
///   of a capture, or an allocation from an `Allocator` of your own.
/// - `done`, `synchronize`, and any other wait on the host through Tenure, including a wait for the
///   pending budget.
/// - Another stream's wait for this stream, its first use of memory that was allocated here, or an
///   export.
/// - A command that goes to the driver directly: one from another thread, or one that
///   `DirectCauses::unsuitable` lists.
///
/// Dropping a handle submits nothing. Tenure cannot see a wait by other means, such as polling
/// pinned memory or a raw `cuCtxSynchronize`: end the batch first, or call `Stream::done`. If a
/// batch gives another result than plain launches, compare with `TENURE_BATCH=0`, and turn on
/// `check_races`.
///
/// A run is replayed from the second time that its *shape* is seen. Two runs have the same shape if
/// they have these, in the same order and with the same dependencies:
///
/// - Launches with the same clusters, `programmatic` options and early starts.
/// - Fills of the same width, and copies that a patch can turn into each other.
/// - `invoke` calls that queue the same kernels and take the same library handles.
///
/// A wrong argument is thrown by its own call. If the driver refuses a command as its run is
/// submitted, the other commands still run and the stream stays usable. The first such error names
/// the command. It is thrown on the batch's thread, by the stream's next `synchronize`, `done` or
/// download, or else by `end`. A call that queues work never throws another command's error.
///
/// Limits:
///
/// - A batch does nothing in a capture, while another thread has a batch open on the stream, or in
///   the cases that `DirectCauses::batching_off` lists. On an exposed stream it needs
///   `BatchOptions::exclusive`.
/// - A new argument is cheap to patch. A new grid or another kernel costs about half a launch. A
///   run that recurs at regular intervals, between others of its shape, gets an executable of its
///   own, so a model's layers need no patch for their weights.
/// - Each stream caches up to 128 executables, which keep no buffer alive and no library loaded. A
///   loop that needs more replays 128 of its runs, and launches the rest. A stream whose
///   executables are never used again builds only one for each 64 runs.
/// - Building an executable can wait for the whole device, but only when more executables exist
///   than ever before, or more with branches. Tenure makes room for 160 without branches when it
///   opens the device.
class Batch {
 public:
  /// Begins a batch of this thread's commands on `stream`.
  ///
  /// @throws UsageError if the stream is empty.
  explicit Batch(const Stream& stream, BatchOptions options = {});
  Batch(Batch&&) noexcept = default;
  Batch& operator=(Batch&&) = delete;
  /// Ends the batch if `end` has not been called, and passes any error to the error handler.
  ~Batch();

  /// Ends the batch. Its pending commands are submitted, unless an outer batch goes on.
  ///
  /// @throws UsageError if the batch has already ended.
  /// @throws DeviceError if the driver has refused one of the batch's commands.
  void end();

 private:
  Ref<backend::Stream> stream_;
  BatchOptions options_;
  /// False if the stream is in another thread's batch.
  bool joined_ = false;
  detail::Traced range_{"batch"};
};

/// Runs `body` inside a `Batch` on `stream`. If `body` throws, the commands that it has given are
/// still submitted, and its exception is passed on.
///
/// ```cpp
/// tenure::batch(stream, [&] {
///   stream.zero(y);
///   stream.launch(kernel, tenure::cover(n, 256), x, y, n);
/// });
/// ```
///
/// @throws UsageError if the stream is empty.
/// @throws DeviceError if the driver has refused one of the batch's commands.
template <std::invocable Body>
void batch(const Stream& stream, Body&& body, BatchOptions options = {}) {
  Batch scope(stream, options);
  std::forward<Body>(body)();
  scope.end();
}

/// Converts between the handles that applications hold and the owners behind them. An empty handle
/// throws `UsageError`, naming `operation`.
struct backend::Handles {
  static Device& get(const tenure::Device& device, const char* operation);
  /// Also throws `UsageError` for the host.
  static Gpu& gpu(const tenure::Device& device, const char* operation);
  /// For a per-thread handle, the calling thread's stream.
  static Stream& get(const tenure::Stream& stream, const char* operation);
  static Event& get(const tenure::Event& event, const char* operation);
  static Kernel& get(const tenure::Kernel& kernel, const char* operation);
  static Library& get(const tenure::Library& library, const char* operation);

  static tenure::Device wrap(Device& device) noexcept;
  static tenure::Stream wrap(Ref<Stream> stream) noexcept;
  static tenure::Event wrap(Ref<Event> event) noexcept;
  static tenure::Kernel wrap(Ref<Kernel> kernel) noexcept;
  static tenure::Library wrap(Ref<Library> library) noexcept;
};

}  // namespace tenure
