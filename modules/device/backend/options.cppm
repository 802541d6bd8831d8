/// The plain values that users and back ends exchange: options, properties and statistics.
module;
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
export module tenure.device:options;

import tenure.tensor;

export namespace tenure {

/// Options for `Device::create_stream` and `Partition::create_stream`.
struct StreamOptions {
  /// The priority of the stream's kernels, where lower is more urgent. It is clamped to the range
  /// from `DeviceProperties::most_urgent_priority` to zero.
  int priority = 0;

  /// Makes each command wait for the earlier commands of other ordered streams that use the same
  /// bytes, unless both only read them.
  ///
  /// ```cpp
  /// tenure::Stream upload = device.create_stream({.ordered = true});
  /// tenure::Stream compute = device.create_stream({.ordered = true});
  /// upload.copy(x, buffer);
  /// compute.launch(kernel, tenure::cover(n, 256), x, y, n);  // Waits for the copy.
  /// upload.copy(x, buffer);  // Waits until the kernel has read x.
  /// ```
  ///
  /// A program on ordered streams gives the result of running its commands one by one, in the order
  /// given. The streams wait, and the calling thread does not. They may belong to different GPUs or
  /// to the host. Other streams are not ordered with them, and pay nothing. `reads` says what
  /// counts as a read or a write.
  ///
  /// - Conflicts go by address, so two imports of one tensor conflict. A strided view counts from
  ///   its lowest byte to its highest.
  /// - A launch's cost grows with its conflicts, and not with the number of streams. Among up to
  ///   nine streams, a wait that earlier waits imply is left out.
  /// - If a kernel fails, host work that waits for it does not run, and waits for that host stream
  ///   throw `DeviceError`.
  /// - A host stream's first wait for a GPU creates a stream on that GPU.
  /// - Host work that a GPU waits for must not itself wait for later GPU work. The driver may have
  ///   put both on one hardware queue, of which there are `CUDA_DEVICE_MAX_CONNECTIONS`, 8 by
  ///   default.
  /// - In a capture the waits become edges. An ordered stream whose command conflicts with captured
  ///   work joins that capture, and is joined back when the capture ends.
  /// - The consumer of a DLPack export waits for the work of ordered streams on the exported bytes.
  ///   If the consumer is ordered itself, the export counts as a use at its start and at its end.
  bool ordered = false;
};

/// Options for `Device::create_event` and `Stream::record`.
struct EventOptions {
  /// Makes the event record the time, which `Event::since` needs. A timed event costs more to
  /// record.
  bool timed = false;
};

/// Options for `Device::create_pool`. The default pool, `Device::memory`, has the default values.
///
/// A pool frees a dropped buffer in stream order if its only unfinished work is on the stream that
/// allocated it. The next allocation on that stream can have the memory, however far ahead the host
/// is. On an exposed stream, your next call on the stream queues the free. A buffer that another
/// stream still uses is freed once the host sees that work finish, and counts against the pending
/// budget meanwhile.
///
/// A pool keeps freed memory for later allocations. A background thread returns memory that has
/// been unused for 5 seconds to the system, normally within 5 more. The pool then keeps its peak
/// use of the last 5 seconds, plus half the difference between that peak and the lowest use. After
/// `stop_background_collection`, memory goes back only in `MemoryResource::trim` or when an
/// allocation finds no room.
struct PoolOptions {
  /// The reserve that the pool keeps however long it is unused. Unused memory above the threshold
  /// goes back to the system at the next synchronization. `unlimited` means that there is no
  /// threshold.
  std::size_t release_threshold_bytes = unlimited;

  /// The most memory that the pool may hold. The driver rounds the limit up.
  ///
  /// A full pool can hand out a block that queued work still uses, with no wait on the host. But
  /// the driver cannot lengthen such a block, so a larger request waits for the work that was
  /// queued on the block's stream before the drop.
  std::size_t max_bytes = unlimited;

  /// Lets each stream cache the blocks that it has allocated and dropped, and serve its next
  /// allocations of those sizes with no call to the driver.
  ///
  /// The cache gives the lowest address first, so a loop gets the same addresses in each iteration.
  /// Sizes up to 1 MiB are rounded up by at most an eighth, or to a multiple of 512 bytes, unless
  /// the pool has `max_bytes`.
  ///
  /// - Each stream caches at most 256 MiB, 4,096 blocks and an eighth of `max_bytes` for each pool.
  ///   Its cached and used blocks together exceed its peak use by at most a sixteenth, or by 32 MiB
  ///   if that is more.
  /// - Cached blocks go back to the pool when they have been unused for 5 seconds, on
  ///   `MemoryResource::trim`, when the stream is released, and before any `OutOfMemory`. They also
  ///   go back when a stream needs a new block of over 1 MiB while the other streams cache over 256
  ///   MiB together.
  /// - A release threshold turns the cache off. So does `TENURE_REUSE=0`, for every pool. Set that
  ///   variable under compute-sanitizer, so that it sees every free.
  bool reuse = true;
};

/// A device's name, size and common limits. A field that does not apply to the host is zero or
/// empty there. `Device::attribute` gives a GPU's other figures.
struct DeviceProperties {
  /// The product name, such as `NVIDIA H200`.
  std::string name{};
  /// The PCI bus address, as `nvidia-smi` prints it.
  std::string pci_address{};
  /// The compute capability times ten: 90 for 9.0.
  int architecture = 0;
  /// The number of streaming multiprocessors.
  int multiprocessors = 0;
  /// The total size of the device's memory.
  std::size_t memory_bytes = 0;
  /// The most shared memory that one block can have, static and dynamic together.
  std::size_t shared_bytes_per_block = 0;
  /// The shared memory of one multiprocessor.
  std::size_t shared_bytes_per_multiprocessor = 0;
  /// The size of the L2 cache.
  std::size_t l2_bytes = 0;
  /// The number of threads in a warp.
  int warp_size = 0;
  /// The most threads that one block can have.
  int max_block_threads = 0;
  /// The most threads that can be resident on one multiprocessor.
  int threads_per_multiprocessor = 0;
  /// The number of 32-bit registers in one multiprocessor.
  int registers_per_multiprocessor = 0;
  /// The most urgent stream priority, which is negative or zero. The least urgent is zero.
  int most_urgent_priority = 0;
  /// Whether the device shares the host's physical memory.
  bool integrated = false;
  /// Whether the device supports `LaunchOptions::cooperative`.
  bool has_cooperative_launch = false;
  /// Whether the device supports `LaunchOptions::cluster`.
  bool has_clusters = false;
  /// The CUDA version that the driver supports: 13000 for 13.0.
  int driver_version = 0;
};

/// How much memory a `MemoryResource` has given out and holds.
struct MemoryStatistics {
  /// The bytes that have been allocated and not yet freed. Blocks that streams cache for reuse do
  /// not count.
  std::size_t used_bytes = 0;
  /// The bytes that the resource holds from the system, whether they are in use, cached or free.
  std::size_t reserved_bytes = 0;
  /// The highest value that `reserved_bytes` has had.
  std::size_t peak_reserved_bytes = 0;
};

/// What a class that derives from `Allocator` tells Tenure about its memory.
struct AllocatorOptions {
  /// Where the allocator's memory is.
  Place place{};
  /// When a dropped buffer is freed. Choose `in_order` if the allocator works in stream order: its
  /// calls then get the native stream, or null if there is none. Choose `when_idle` if freeing
  /// stalls the device, and name that device in `keeps_alive`. `at_drop` is refused.
  Release release = Release::after_use;
  /// A handle that is released only after the allocator, such as its device or the resource that it
  /// takes memory from.
  Handle keeps_alive{};
  /// Whether the allocator's destructor stalls the device. If so, the allocator is destroyed only
  /// when the device is idle.
  bool stalls_when_destroyed = false;
};

/// A hint about the use of managed memory, for `advise`.
enum class Advice : std::uint8_t {
  /// The memory is seldom written. Each device that reads it gets a copy, and a write is expensive.
  read_mostly,
  /// Undoes `read_mostly`.
  not_read_mostly,
  /// The pages should stay at the given place if they can.
  preferred_location,
  /// Undoes `preferred_location`.
  no_preferred_location,
  /// The given place keeps the pages mapped wherever they are, so that its accesses do not fault.
  accessed_by,
  /// Undoes `accessed_by` for the given place.
  not_accessed_by,
};

/// The tile and the access pattern of a `TensorMap`.
struct TensorMapOptions {
  /// The shape of the tile that one copy moves, in the tensor's order of axes. Each axis has 1 to
  /// 256 elements, and the last must be a multiple of 16 bytes.
  Dims box{};
  /// The step between the elements that are copied, along each axis: from 1 to 8, and 1 along the
  /// last. If it is empty, every step is 1.
  Dims steps{};
  /// The span of the shared-memory swizzle: 32, 64 or 128 bytes, or 0 for none. A row of the box
  /// must fit in the span.
  int swizzle_bytes = 0;
  /// How many bytes a miss in the L2 cache fetches: 64, 128 or 256, or 0 for the default.
  int l2_fetch_bytes = 0;
  /// Makes elements outside the tensor read as NaN instead of zero. The dtype must be a
  /// floating-point type of 16, 32 or 64 bits.
  bool fill_with_nan = false;
};

/// When and where the driver dumps a GPU's state.
///
/// ```cpp
/// tenure::set_core_dump_settings({.on_exception = true, .file = "/var/tmp/gpu.%p.core"});
/// std::string file = *tenure::core_dump_settings(device).file;
/// ```
///
/// `core_dump_settings` fills every field that the driver supports, and `set_core_dump_settings`
/// changes only the fields that have a value. A setting that one of the driver's `CUDA_COREDUMP_*`
/// or `CUDA_ENABLE_*` environment variables has fixed cannot be changed.
struct CoreDumpSettings {
  /// Whether to dump when a kernel faults.
  std::optional<bool> on_exception{};
  /// Whether to dump when something is written to `pipe`. It can be set only for the whole process.
  std::optional<bool> on_user_trigger{};
  /// The path of the dump, of up to 1,023 bytes. The driver expands `%p`, `%h` and `%t`, and runs a
  /// value that begins with `|` as a command.
  std::optional<std::string> file{};
  /// The path of the pipe that triggers a dump, of up to 1,023 bytes. The driver expands `%p`, `%h`
  /// and `%t`. It can be set only for the whole process, and not after `on_user_trigger` has been
  /// turned on.
  std::optional<std::string> pipe{};
  /// What to leave out of the dump, as `CUCoredumpGenerationFlags`. It needs a driver for CUDA
  /// 12.5.
  std::optional<unsigned> flags{};
};

/// Options for a `Batch`. Each is a promise about your code that Tenure cannot verify.
struct BatchOptions {
  /// Lets an exposed stream batch: one that is borrowed or adopted, or whose `native()` handle you
  /// have taken.
  ///
  /// Raw work on such a stream would overtake the batch's pending commands, so without this option
  /// its commands go to the driver directly. You promise that during the batch nothing but Tenure
  /// enqueues on the stream or captures it, and that nothing relies on its implicit order with the
  /// legacy default stream.
  bool exclusive = false;

  /// Lets independent commands run together, up to four at a time, with the same result as in
  /// order.
  ///
  /// ```cpp
  /// const auto step = [&] {
  ///   stream.launch(kernel, {.grid = 64, .block = 256}, y, tenure::reads(x));
  ///   stream.launch(kernel, {.grid = 64, .block = 256}, buffer, tenure::reads(x));
  /// };
  /// tenure::batch(stream, step, {.parallel = true});
  /// ```
  ///
  /// Within a run, a command waits only for the earlier commands that write what it uses, or use
  /// what it writes. `reads` says what counts as a read or a write. Tenure cannot see a pointer
  /// that is stored in memory, so you promise to name the target of each such pointer in `retain`.
  ///
  /// These commands may hide a pointer, and so run alone:
  ///
  /// - A command with an `unmanaged` pointer, a plain struct of 8 bytes or more, or a 64-bit
  ///   integer whose value could be an address. A struct with a `to_kernel_argument` says what it
  ///   uses, and does not count.
  /// - A kernel that uses a mutable `__device__` variable, or whose library has returned any
  ///   variable from `Library::global`.
  /// - A kernel whose code Tenure cannot read: a borrowed kernel, or one from a compressed fatbin.
  ///
  /// Limits:
  ///
  /// - A batch inside a parallel batch is parallel too, and a `programmatic` launch becomes an
  ///   ordinary one.
  /// - The memory of a dropped temporary of up to 1 MiB is not reused within its run, because that
  ///   would make independent commands wait for each other.
  /// - `invoke` calls that share a library handle run one after another. Code that consists mostly
  ///   of such calls is faster in a plain batch.
  /// - Leave out compute-sanitizer's `--track-stream-ordered-races`, which takes the branches of
  ///   any CUDA graph for streams that nothing orders.
  bool parallel = false;
};

/// Counts of the batched commands that went to the driver one by one, by cause.
struct DirectCauses {
  /// Commands on an exposed stream in a batch that is not `BatchOptions::exclusive`, or on a stream
  /// that was lent to another library at the time. For Thrust, use `cu::Stream::lend_briefly` in
  /// place of `cu::Stream::lend`.
  std::size_t exposed_stream = 0;
  /// Commands that were alone in their run. `Batch` lists what ends a run.
  std::size_t short_run = 0;
  /// Commands whose run had no executable, because its shape was new or the cache had no room.
  std::size_t new_run = 0;
  /// Work that was queued by `Stream::enqueue`, `cu::Stream::lend` or a collective. Use `invoke`
  /// for work that should be replayed.
  std::size_t enqueued = 0;
  /// `invoke` calls whose function could not be captured, and so was called on the stream itself.
  std::size_t not_captured = 0;
  /// Commands that a batch cannot replay: a launch with `priority` or `cooperative`, a copy with
  /// ordinary host memory or within the host, a fill of host memory, and a copy or fill with
  /// managed memory or another GPU's memory.
  std::size_t unsuitable = 0;
  /// Commands on a stream that cannot batch: a host stream, a partition's stream or the per-thread
  /// default stream. No stream can batch under `TENURE_BATCH=0` or `CUDA_LAUNCH_BLOCKING=1`, or
  /// without the `graph` plugin.
  std::size_t batching_off = 0;
};

/// Counts of how the launches, copies, fills and `invoke` calls of a stream's batches were run.
/// Read them to find out why a batch is slow.
///
/// ```cpp
/// const tenure::BatchStatistics counts = stream.batch_statistics();
/// std::printf("%zu replayed, %zu patched, %zu direct\n", counts.replayed, counts.patched,
///             counts.direct);
/// ```
struct BatchStatistics {
  /// Commands that ran from a cached executable with no change.
  std::size_t replayed = 0;
  /// Commands that ran from a cached executable after their nodes had been changed. If the count
  /// keeps growing, take temporaries from `Stream::allocate`, which repeats its addresses.
  std::size_t patched = 0;
  /// Commands that went to the driver one by one. This is the sum of `why_direct`.
  std::size_t direct = 0;
  /// Executables that have been built. If the count keeps growing, the runs have too many shapes.
  std::size_t built = 0;
  /// `invoke` calls that have been captured. If the count keeps growing, their arguments change, or
  /// their library handle has another use.
  std::size_t captured = 0;
  /// The count `direct`, broken down by cause.
  DirectCauses why_direct{};
};

}  // namespace tenure
