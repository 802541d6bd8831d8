/// The plain values that users and back ends exchange: options, properties and statistics.
module;
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
export module tenure.device:options;

import tenure.tensor;

export namespace tenure {

struct StreamOptions {
  /// Lower is more urgent. It is clamped to what the device has.
  int priority = 0;
  /// Each of the stream's commands waits for the earlier ones of other ordered streams that use the
  /// same memory, unless both only read it.
  bool ordered = false;
};

struct EventOptions {
  /// Needed for `Event::since`, and dearer to record.
  bool timed = false;
};

struct PoolOptions {
  /// Unused memory is given back, at the next synchronization, while the pool holds more than this.
  /// With no threshold, memory is given back once it has been unused for 5 seconds.
  std::size_t release_threshold_bytes = unlimited;
  /// Allocations fail past this limit, which the driver rounds up.
  std::size_t max_bytes = unlimited;
  /// Whether a stream keeps what it drops for its next allocations, where the driver does not see
  /// it. A release threshold turns that off too, and so does `TENURE_REUSE=0`, for every pool.
  bool reuse = true;
};

/// What the host lacks is zero or empty there. See also `Device::attribute`.
struct DeviceProperties {
  std::string name{};
  /// As nvidia-smi prints it.
  std::string pci_address{};
  /// 90 for compute capability 9.0. Zero for the host.
  int architecture = 0;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  /// The most that one block can have.
  std::size_t shared_bytes_per_block = 0;
  std::size_t shared_bytes_per_multiprocessor = 0;
  std::size_t l2_bytes = 0;
  int warp_size = 0;
  int max_block_threads = 0;
  int threads_per_multiprocessor = 0;
  int registers_per_multiprocessor = 0;
  /// Priorities run from this value, which is negative or zero, to zero.
  int most_urgent_priority = 0;
  /// The device shares the host's physical memory.
  bool integrated = false;
  bool has_cooperative_launch = false;
  bool has_clusters = false;
  /// The CUDA version that the driver supports: 13000 for 13.0.
  int driver_version = 0;
};

struct MemoryStatistics {
  /// Given out and not yet returned.
  std::size_t used_bytes = 0;
  /// Held from the system, in use or not.
  std::size_t reserved_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
};

struct AllocatorOptions {
  Place place{};
  /// `in_order` if it allocates and frees in stream order, `when_idle` if freeing stalls the
  /// device.
  Release release = Release::after_use;
  /// Released after the allocator: its device, or the resource that it draws on.
  Handle keeps_alive{};
  /// The allocator's destructor stalls the device, so its release waits until the device is idle.
  bool stalls_when_destroyed = false;
};

enum class Advice : std::uint8_t {
  /// Each reader gets a copy, and writing is dear.
  read_mostly,
  not_read_mostly,
  /// The pages stay at the place if they can.
  preferred_location,
  no_preferred_location,
  /// The place keeps the pages mapped, wherever they are.
  accessed_by,
  not_accessed_by,
};

struct TensorMapOptions {
  /// The tile that one copy moves, with the tensor's axes: from 1 to 256 elements along each, and a
  /// multiple of 16 bytes along the last.
  Dims box{};
  /// From 1 to 8 along each axis, but 1 along the last. All ones if left out.
  Dims steps{};
  /// The span of the shared-memory swizzle: 32, 64 or 128, which a row of the box must fit, or 0.
  int swizzle_bytes = 0;
  /// How much a miss in L2 fetches: 64, 128 or 256, or 0 for the default.
  int l2_fetch_bytes = 0;
  /// Elements outside a floating-point tensor read as NaN instead of zero.
  bool fill_with_nan = false;
};

/// When and where the driver dumps a GPU's state. Getting fills every field; setting changes those
/// that are given. The driver's CUDA_COREDUMP_* variables, if set, cannot be overridden.
struct CoreDumpSettings {
  /// Dump when a kernel faults.
  std::optional<bool> on_exception{};
  /// Dump when something is written to `pipe`.
  std::optional<bool> on_user_trigger{};
  /// Up to 1,023 bytes each. They go to the driver as they are: it expands `%p`, `%h` and `%t`, and
  /// takes a `file` that begins with `|` for a command to run.
  std::optional<std::string> file{};
  std::optional<std::string> pipe{};
  /// What to leave out, as `CUCoredumpGenerationFlags`.
  std::optional<unsigned> flags{};
};

struct BatchOptions {
  /// A promise that nothing but Tenure enqueues on the stream, or captures it, during the batch,
  /// and that nothing relies on its implicit order with the legacy default stream.
  /// Without it, a stream that others can see runs its commands directly.
  bool exclusive = false;
  /// Commands that do not write each other's memory may run together. It is a promise that no
  /// kernel follows a pointer that is stored in memory, unless `retain` names the target.
  bool parallel = false;
};

/// Why batched commands went to the driver one by one.
struct DirectCauses {
  /// Others can see the stream and the batch is not `exclusive`, or the stream was lent just then.
  std::size_t exposed_stream = 0;
  /// The command was alone in its run.
  std::size_t short_run = 0;
  /// The run had no executable: none like it had been seen, or the cache had no room.
  std::size_t new_run = 0;
  /// The work of `enqueue`, `lend` or a collective.
  std::size_t enqueued = 0;
  /// A function of `invoke` could not be captured, and so was called on the stream itself.
  std::size_t not_captured = 0;
  /// No node can do the command, such as a cooperative launch or a copy of ordinary host memory.
  std::size_t unsuitable = 0;
  /// The stream cannot batch, or an environment variable has turned batches off.
  std::size_t batching_off = 0;
};

/// What became of the launches, copies, fills and library calls that a stream was given in batches.
struct BatchStatistics {
  /// Ran from a cached executable, as it was.
  std::size_t replayed = 0;
  /// Ran from a cached executable, once their nodes had been changed.
  std::size_t patched = 0;
  /// Went to the driver one by one. This is the sum of `why_direct`.
  std::size_t direct = 0;
  /// How many executables have been built.
  std::size_t built = 0;
  /// How many calls of `invoke` have been captured.
  std::size_t captured = 0;
  DirectCauses why_direct{};
};

}  // namespace tenure
