/// Devices, their partitions and events, as applications hold them.
module;
#include <chrono>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>
export module tenure.device:device;

import tenure.tensor;
import :memory;
import :options;

export namespace tenure {

namespace backend {
struct Handles;
}

class Event;
class Library;
class Partition;
class Stream;

/// A GPU or the host, which creates streams, events and memory resources and loads code.
///
/// ```cpp
/// tenure::Device gpu = tenure::Device::cuda(0);
/// std::printf("%s\n", gpu.properties().name.c_str());
/// tenure::Stream queue = gpu.create_stream();
/// tenure::Buffer scratch = queue.allocate(1 << 20);
/// ```
///
/// There is no current device: each call leaves the thread's CUDA context as it found it. Tenure
/// uses a GPU's primary context, as the CUDA runtime does, so memory, streams and kernels pass
/// between the two. The native handle of a GPU is that `CUcontext`. Any handle that depends on the
/// GPU gives it too, as `handle.native<CUcontext>("cuda.context")`.
class Device : public Handle {
 public:
  Device() noexcept = default;

  /// Opens the GPU with the given CUDA ordinal.
  ///
  /// The first call for a GPU loads Tenure's kernels for strided copies, and so waits for all the
  /// work on that GPU. It also makes room in the driver for the executables of batches, which takes
  /// about 3 ms and 16 MiB.
  ///
  /// @throws Unavailable if the driver, the `cuda` plugin or the GPU is missing, or if the process
  /// was forked after CUDA was initialised. The message says what to do.
  /// @throws OutOfMemory if the GPU has no room for a context.
  /// @throws DeviceError if the driver cannot open the GPU.
  static Device cuda(int ordinal = 0);

  /// Returns the host as a device. Its memory is the heap, and its streams run copies, fills and
  /// host calls on threads. It has no kernels.
  ///
  /// @throws Unavailable if the `host` plugin is missing.
  static Device host();

  /// Opens the device that memory at `place` belongs to. Pinned memory belongs to the host.
  ///
  /// @throws Unavailable if that device, its driver or its plugin is missing.
  /// @throws OutOfMemory if the GPU has no room for a context.
  /// @throws DeviceError if the driver cannot open the GPU.
  static Device of(Place place);
  /// Returns the number of GPUs, which is zero if the driver or the `cuda` plugin is missing.
  ///
  /// @throws DeviceError if the driver fails to count them.
  static int cuda_count();

  /// Returns the place of the device's own memory.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Place place() const;
  /// Converts to `place()`, so that a device can be passed wherever a `Place` is expected.
  ///
  /// @throws UsageError if the handle is empty.
  inline operator Place() const { return place(); }
  /// Returns the device's name, size and common limits. `attribute` gives the others.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] const DeviceProperties& properties() const;
  /// Returns any `CUdevice_attribute` of a GPU.
  ///
  /// @throws UsageError if the device is the host, or the driver does not know the attribute.
  [[nodiscard]] int attribute(int which) const;

  /// Returns how many bytes of the device's memory are free now. Memory that a pool keeps in
  /// reserve does not count as free.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] std::size_t free_bytes() const;

  /// Creates a stream on the device.
  ///
  /// The stream is non-blocking: it does not wait for the legacy default stream, and that stream
  /// does not wait for it. For about every 43rd stream the driver waits for all the work on the
  /// GPU, and holds up other threads' launches meanwhile. So create streams at the start.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver cannot create the stream.
  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const;

  /// Creates an event that has not been recorded yet.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver cannot create the event.
  [[nodiscard]] Event create_event(EventOptions options = {}) const;

  /// Divides a GPU's multiprocessors into partitions that share none, one for each count. A last
  /// count of zero takes all that are left.
  ///
  /// The driver rounds each count up, from compute capability 9.0 on to a multiple of 8. The call
  /// waits for all the work on the GPU, and holds up other threads' launches meanwhile.
  ///
  /// @throws UsageError if the device is the host, the list is empty, a count is not positive
  /// (apart from a last zero), or too few multiprocessors are left for a count.
  /// @throws Unavailable if the driver is for a CUDA version before 12.5.
  /// @throws DeviceError if the driver cannot create a partition.
  [[nodiscard]] std::vector<Partition> create_partitions(
      const std::vector<int>& multiprocessors) const;

  /// Returns the default memory resource, which `Stream::allocate` uses.
  ///
  /// On a GPU it is a stream-ordered pool of Tenure's own, with the default `PoolOptions`. On a GPU
  /// that has no pools, such as some virtual ones, it is plain memory. On the host it is the heap,
  /// and a buffer is freed after its last use.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] MemoryResource memory() const;

  /// Returns a pool of page-locked host memory. The device's kernels can address this memory, and
  /// copies between it and the GPU do not block the caller.
  ///
  /// A buffer returns to the pool after its last use, and its memory can then serve other sizes.
  /// Giving pinned memory back to the system stalls the GPU, so the pool does that only while the
  /// device is idle, or in `MemoryResource::trim`:
  ///
  /// - Memory that has been unused for 5 seconds goes back. The pool keeps each of the driver's
  ///   allocations that has been partly used, and up to 64 MiB of others.
  /// - If the pool holds more than twice its peak use, the excess goes back.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] MemoryResource pinned_memory() const;

  /// Creates a stream-ordered pool with its own limits and statistics. `PoolOptions` describes how
  /// a pool frees and reuses memory. A dropped pool is destroyed after its last use.
  ///
  /// A process has room for only some hundreds of pools. So the call waits while 64 pools and
  /// imports are held by dropped objects that wait for work, unless the pending budget is
  /// `unlimited`.
  ///
  /// @throws UsageError if the device is the host, or `max_bytes` is zero.
  /// @throws Unavailable if the GPU has no memory pools, as some virtual GPUs have none.
  /// @throws OutOfMemory if the process has no room for another pool.
  /// @throws DeviceError if the driver cannot create the pool.
  [[nodiscard]] MemoryResource create_pool(PoolOptions options = {}) const;

  /// Returns a resource that makes one `cuMemAlloc` for each buffer, for code that cannot take pool
  /// memory.
  ///
  /// `cuMemFree` waits for the whole GPU and holds up other threads' launches. So a dropped buffer
  /// is freed only when the device is idle, which means that no work that was enqueued there
  /// through Tenure is unfinished. On a device that is never idle, the memory stays until it fills
  /// the pending budget or an allocation fails. Use a pool for memory that comes and goes.
  ///
  /// @throws UsageError if the device is the host.
  [[nodiscard]] MemoryResource plain_memory() const;

  /// Returns a resource of managed memory, which migrates between the host and the GPUs. `prefetch`
  /// and `advise` guide the migration.
  ///
  /// Each buffer is one `cuMemAllocManaged`, and is freed only when the device is idle, as
  /// described at `plain_memory`. On a GPU without concurrent managed access, as under WSL, the
  /// host may touch managed memory only while the GPU is idle. There `values` and `at` first wait
  /// for Tenure's work on the GPU. Call them again after you have queued more.
  ///
  /// @throws UsageError if the device is the host.
  [[nodiscard]] MemoryResource managed_memory() const;

  /// Creates a resource whose buffers can grow in place, with `MemoryResource::grow`, up to
  /// `capacity` bytes each.
  ///
  /// ```cpp
  /// tenure::MemoryResource memory = device.create_virtual_memory(std::size_t{64} << 30);
  /// tenure::Buffer cache = memory.allocate(1 << 20);
  /// cache = memory.grow(cache, 32 << 20);
  /// ```
  ///
  /// Each buffer reserves `capacity` bytes of addresses, and takes memory in the driver's pages,
  /// usually of 2 MiB. The memory is freed only with the whole buffer, after its last use.
  ///
  /// @throws UsageError if the device is the host, or `capacity` is zero or above 16 TiB.
  /// @throws DeviceError if the GPU does not support virtual memory.
  [[nodiscard]] MemoryResource create_virtual_memory(std::size_t capacity) const;

  /// Returns a resource of device memory that other processes can map, through `export_memory`.
  /// Each buffer takes whole pages of its own, usually of 2 MiB, and is freed after its last use.
  ///
  /// @throws UsageError if the device is the host.
  [[nodiscard]] MemoryResource shareable_memory() const;

  /// Returns whether work on this device can address memory at `place`. A GPU reaches its own
  /// memory, pinned and managed memory, and the memory of the peers that have been enabled.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] bool can_reach(Place place) const;

  /// Returns whether `enable_peer_access` is possible for `peer`.
  ///
  /// @throws UsageError if either handle is empty.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] bool can_access_peer(const Device& peer) const;

  /// Lets this device's kernels address the memory of `peer`. The access is one-way, and cannot be
  /// turned off.
  ///
  /// It covers the old and new buffers of Tenure's resources, and memory from `cudaMalloc`. Another
  /// library's pool needs its own `cudaMemPoolSetAccess`. Copies need no peer access, except in a
  /// graph.
  ///
  /// @throws UsageError if either handle is empty.
  /// @throws Unavailable if the two devices are not connected.
  /// @throws DeviceError if the driver refuses the access.
  void enable_peer_access(const Device& peer) const;

  /// Loads a cubin, a fatbin or PTX text. The image is copied, so it need not outlive the call.
  ///
  /// @throws UsageError if the device is the host, or the image is damaged, of another format, or
  /// built for an architecture that the GPU cannot run.
  /// @throws Unavailable if the PTX is newer than the driver.
  /// @throws DeviceError if the driver refuses the image.
  [[nodiscard]] Library load(std::span<const std::byte> image) const;

  /// Returns whether both handles name the same device, or both are empty. Throws nothing.
  friend inline bool operator==(const Device& a, const Device& b) {
    return a && b ? a.place() == b.place() : !a && !b;
  }

 private:
  friend struct backend::Handles;
  inline explicit Device(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Some of a GPU's multiprocessors, to which the kernels of the partition's streams are confined.
///
/// ```cpp
/// std::vector<tenure::Partition> parts = device.create_partitions({16, 0});
/// tenure::Stream urgent = parts[0].create_stream();  // 16 multiprocessors.
/// tenure::Stream bulk = parts[1].create_stream();    // All the others.
/// ```
///
/// A partition shares the device's memory, kernels and events, and outlives its streams. It is one
/// of the driver's green contexts, and its native handle is a `CUgreenCtx`. One of its streams
/// gives that too, as `stream.native<CUgreenCtx>("cuda.partition")`.
///
/// - A kernel runs in the partition of the stream that launched or captured it. So a graph that was
///   built node by node uses the whole device.
/// - A batch on a partition's stream launches its commands one by one.
/// - The driver lets partitions overlap a little under MPS, and once code with dynamic parallelism
///   has been loaded.
class Partition : public Handle {
 public:
  Partition() noexcept = default;

  /// Returns the number of multiprocessors in the partition, after the driver's rounding.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] int multiprocessors() const;

  /// Creates a stream whose kernels run only in this partition.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver cannot create the stream.
  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const;

 private:
  friend class Device;
  inline explicit Partition(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// A point in a stream's work, which other streams and the host can wait for.
///
/// ```cpp
/// tenure::Event start = stream.record({.timed = true});
/// stream.launch(kernel, {.grid = 4, .block = 256}, x, y, n);
/// tenure::Event end = stream.record({.timed = true});
/// side.wait(end);
/// end.synchronize();
/// std::printf("%f s\n", end.since(start).count());
/// ```
///
/// An event that was never recorded counts as done. The native handle is a `CUevent`. Do not wait
/// for an event while another thread records it in a capture.
class Event : public Handle {
 public:
  Event() noexcept = default;

  /// Wraps a `CUevent` that the caller goes on owning. The native event must outlive the graphs
  /// that use it.
  ///
  /// @throws UsageError if `native` is null, or the device is the host.
  static Event borrow(const Device& device, void* native);

  /// Takes ownership of a `CUevent`, and destroys it after its last use. Given a GPU, it takes
  /// ownership even if it throws.
  ///
  /// @throws UsageError if `native` is null, or the device is the host.
  static Event adopt(const Device& device, void* native);

  /// Returns whether the work before the event's latest record has finished. Does not wait.
  ///
  /// @throws UsageError if the handle is empty, or the latest record was in a capture.
  /// @throws DeviceError if that work has failed.
  [[nodiscard]] bool done() const;

  /// Waits for the work before the event's latest record, and then releases whatever has finished.
  ///
  /// @throws UsageError if the handle is empty, or the latest record was in a capture.
  /// @throws DeviceError if that work has failed.
  void synchronize() const;

  /// Returns the time on the device from `start` to this event.
  ///
  /// @throws UsageError unless both events belong to one device, are `timed`, have been recorded
  /// and are done.
  /// @throws DeviceError if the work before either event has failed.
  [[nodiscard]] std::chrono::duration<double> since(const Event& start) const;

 private:
  friend struct backend::Handles;
  inline explicit Event(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Returns the core-dump settings of a GPU or, with no device, those of the process. A GPU takes
/// the process's settings when it is first opened.
///
/// @throws UsageError if the device is the host.
/// @throws Unavailable if there is no driver.
/// @throws DeviceError if the driver refuses the query.
[[nodiscard]] CoreDumpSettings core_dump_settings(const Device& device = {});

/// Changes the core-dump settings of a GPU or, with no device, those of the process. The fields
/// that `settings` leaves empty keep their values.
///
/// @throws UsageError if the device is the host, `pipe` or `on_user_trigger` is given with a
/// device, a name is too long, or an environment variable of the driver has fixed the setting.
/// @throws Unavailable if there is no driver, or `flags` is given and the driver is for a CUDA
/// version before 12.5.
/// @throws DeviceError if the driver refuses a setting.
void set_core_dump_settings(const CoreDumpSettings& settings, const Device& device = {});

}  // namespace tenure
