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

/// An in-order queue of work, which threads may share. See `Vocabulary` for what it can be given.
///
/// The native handle is a `CUstream`. Once it is out, each enqueue also records an event, as on a
/// borrowed stream; `enqueue` gives it for one call without that cost.
class Stream : public Handle, public Vocabulary<Stream> {
 public:
  Stream() noexcept = default;

  /// Uses a `cudaStream_t` that stays its owner's; the default streams too. Tenure touches it only
  /// during your calls, so its owner may destroy it after the last, even with work in flight.
  static Stream borrow(const Device& device, void* native);
  /// Takes a stream of a GPU over, also if this throws. It is destroyed after its last work. Others
  /// can still see it, so it costs as much as a borrowed one.
  static Stream adopt(const Device& device, void* native);

  [[nodiscard]] Device device() const;

  /// Uninitialised memory, in this stream's order. Another stream's first use waits for it. If
  /// there is not enough, waits for what has been dropped, tries again, and then throws
  /// `OutOfMemory`.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  [[nodiscard]] Buffer allocate(std::size_t bytes, const MemoryResource& from) const;
  /// A row-major tensor, allocated likewise.
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;
  /// A row-major tensor of numbers or of plain structs.
  template <detail::PlainValue T>
  [[nodiscard]] Tensor empty(Dims shape) const {
    return empty(std::move(shape), detail::element_dtype<T>());
  }
  /// `tensor` itself if it is contiguous. Otherwise a row-major copy in the device's memory.
  [[nodiscard]] Tensor contiguous(const Tensor& tensor) const;

  // Host data is a contiguous range of plain values, such as a vector, or one value. Each call has
  // finished with it on return. Its elements must be the tensor's, in row-major order, or bytes.

  /// A new tensor of one axis. It goes through pinned memory, and waits for the stream only while
  /// that holds 32 MiB.
  template <detail::HostRange Range>
  [[nodiscard]] Tensor upload(Range&& values) const {
    const auto from = detail::host_bytes<const void>(values);
    Tensor to = empty(from.count, from.element);
    detail::upload(*this, to, from);
    return to;
  }
  template <detail::HostData Host>
  void copy(backend::Region to, Host&& from) const {
    detail::upload(*this, to, detail::host_bytes<const void>(from));
  }

  /// Waits for the stream's work so far. `from` may have any layout.
  template <detail::PlainValue T>
  [[nodiscard]] std::vector<T> download(backend::Region from) const {
    static_assert(!std::same_as<T, bool>, "a vector<bool> is packed; download std::byte instead");
    std::vector<T> values(detail::count_as(detail::element_dtype<T>(), from));
    copy(values, from);
    return values;
  }
  template <detail::HostData Host>
    requires std::is_lvalue_reference_v<Host> || std::ranges::borrowed_range<Host>
  void copy(Host&& to, backend::Region from) const {
    detail::download(*this, detail::host_bytes<void>(to), from);
  }

  using Vocabulary::copy;
  using Vocabulary::launch;
  using Vocabulary::record;
  using Vocabulary::wait;

  /// Replays an `Executable`.
  template <class Replayable>
    requires requires(const Replayable& work) { to_launchable(work); }
  void launch(const Replayable& work) const {
    to_launchable(work).launch_on(*this);
  }

  /// A new event, recorded here.
  [[nodiscard]] Event record(EventOptions options = {}) const;
  /// Later work waits for what `other` has been given so far. The host does not.
  void wait(const Stream& other) const;

  /// Lets another library put work on the native stream, and retains `uses` for it, in a capture
  /// too. `work` gets the handle for this call only, with the device's context current. It must not
  /// enqueue through Tenure.
  template <std::invocable<void*> Function>
  void enqueue(std::initializer_list<Handle> uses, Function work) const {
    enqueue_foreign(uses, backend::Foreign::of(work));
  }

  /// Says that what this stream has been given so far, by anyone, produces `handle`. Its first use
  /// on any other stream will wait for that, unless it is through a group or executable that held
  /// it before. In a capture it does nothing: the graph orders the work.
  void mark_ready(const Handle& handle) const;

  /// Whether its work goes into a graph now, through Tenure's capture or another library's.
  [[nodiscard]] bool is_capturing() const;
  /// Whether all the stream's work has finished. Does not wait.
  [[nodiscard]] bool done() const;
  /// Waits for its work, then releases whatever has finished. Throws `DeviceError` if work failed.
  void synchronize() const;

  /// The statistics of all the stream's batches so far. Commands count once they have been
  /// submitted.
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

/// While a batch lasts, this thread's launches, copies, fills and `invoke` calls on a stream go to
/// the driver in runs. A run that has been seen before is replayed as a graph, with only its
/// differences patched in. That changes when work starts, never its results or order. Batches nest.
///
///     Batch scope(stream);
///     for (const Layer& layer : layers) stream.launch(forward, shape, layer.weights, x);
///     scope.end();
///
/// A wrong argument is thrown by its own call. What the driver refuses is thrown, with the
/// command's name, by a later call of this thread on the stream, or at the latest by `end`. The
/// other commands still run. In a capture, and on the host device, a batch does nothing.
class Batch {
 public:
  explicit Batch(const Stream& stream, BatchOptions options = {});
  Batch(Batch&&) noexcept = default;
  Batch& operator=(Batch&&) = delete;
  /// Without `end` the batch is submitted all the same, and an error goes to the error handler.
  ~Batch();

  /// Submits what is pending, unless an outer batch goes on.
  void end();

 private:
  Ref<backend::Stream> stream_;
  BatchOptions options_;
  /// False if the stream is in another thread's batch.
  bool joined_ = false;
  detail::Traced range_{"batch"};
};

/// Runs `body` in a `Batch`. If it throws, what it has given is still submitted.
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
