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

/// A GPU, or the host. There is no current device: each call sets up what it needs, and leaves the
/// thread's CUDA context as it was. The native handle of a GPU is its primary `CUcontext`.
class Device : public Handle {
 public:
  Device() noexcept = default;

  /// Throws `Unavailable`, with what to install, if there is no driver or no such device.
  static Device cuda(int ordinal = 0);
  /// Host memory, and streams that run copies, fills and host calls on threads. It has no kernels.
  static Device host();
  /// The device that memory belongs to. Pinned memory belongs to the host.
  static Device of(Place place);
  /// Zero without a driver.
  static int cuda_count();

  /// Where the device's own memory is.
  [[nodiscard]] Place place() const;
  inline operator Place() const { return place(); }
  [[nodiscard]] const DeviceProperties& properties() const;
  /// Any `CUdevice_attribute` of a GPU.
  [[nodiscard]] int attribute(int which) const;
  /// Memory that nobody holds now. What a pool keeps in reserve is held.
  [[nodiscard]] std::size_t free_bytes() const;

  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const;
  [[nodiscard]] Event create_event(EventOptions options = {}) const;
  /// Divides a GPU's multiprocessors into parts that share none, one for each count. The driver
  /// rounds a count up, on recent GPUs to a multiple of 8. A last count of zero takes the rest.
  [[nodiscard]] std::vector<Partition> create_partitions(
      const std::vector<int>& multiprocessors) const;

  /// What `Stream::allocate` uses. On a GPU it is a stream-ordered pool of Tenure's own.
  [[nodiscard]] MemoryResource memory() const;
  /// Host memory that this device can reach, and copy to and from without blocking. It is pooled.
  [[nodiscard]] MemoryResource pinned_memory() const;

  /// Another stream-ordered pool, with statistics and limits of its own.
  [[nodiscard]] MemoryResource create_pool(PoolOptions options = {}) const;

  // Freeing the next two stalls a GPU, so it is put off until the device's streams are idle.

  /// One `cuMemAlloc` for each buffer, for code that cannot take pool memory.
  [[nodiscard]] MemoryResource plain_memory() const;
  /// Memory that migrates between the host and devices. See `prefetch` and `advise`.
  [[nodiscard]] MemoryResource managed_memory() const;

  // The next two are freed after their last use.

  /// Each buffer reserves `capacity` bytes of addresses, and `MemoryResource::grow` fills them.
  [[nodiscard]] MemoryResource create_virtual_memory(std::size_t capacity) const;
  /// Memory for `export_memory`. Each buffer takes whole pages of its own, usually of 2 MiB.
  [[nodiscard]] MemoryResource shareable_memory() const;

  /// Whether work on this device can address memory there.
  [[nodiscard]] bool can_reach(Place place) const;
  /// Whether `enable_peer_access` is possible.
  [[nodiscard]] bool can_access_peer(const Device& peer) const;
  /// Lets this device's kernels reach the memory of `peer`, old and new, for good. It is one-way.
  /// Throws `Unavailable` if the two are not connected.
  void enable_peer_access(const Device& peer) const;

  /// Loads a cubin, a fatbin or PTX text. The image is copied.
  [[nodiscard]] Library load(std::span<const std::byte> image) const;

  friend inline bool operator==(const Device& a, const Device& b) {
    return a && b ? a.place() == b.place() : !a && !b;
  }

 private:
  friend struct backend::Handles;
  inline explicit Device(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Some of a GPU's multiprocessors. It shares the device's memory, kernels and events, and outlives
/// its streams. The native handle is a `CUgreenCtx`.
///
///     const std::vector<Partition> parts = device.create_partitions({16, 0});
///     const Stream urgent = parts[0].create_stream(), bulk = parts[1].create_stream();
class Partition : public Handle {
 public:
  Partition() noexcept = default;

  [[nodiscard]] int multiprocessors() const;
  /// A stream of the device whose kernels run only here.
  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const;

 private:
  friend class Device;
  inline explicit Partition(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// A point in a stream, which other streams and the host can wait for. One that was never recorded
/// counts as done. The native handle is a `CUevent`.
class Event : public Handle {
 public:
  Event() noexcept = default;

  /// Uses an event that stays its owner's. It must outlive the graphs that name it.
  static Event borrow(const Device& device, void* native);
  /// Takes an event over, also if this throws.
  static Event adopt(const Device& device, void* native);

  [[nodiscard]] bool done() const;
  /// Waits for the event, then releases whatever has finished.
  void synchronize() const;
  /// The device time from `start` to this event. Both must be timed and done.
  [[nodiscard]] std::chrono::duration<double> since(const Event& start) const;

 private:
  friend struct backend::Handles;
  inline explicit Event(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// The settings of one GPU or, without one, of the process. A device takes the process's settings
/// when it is first opened.
[[nodiscard]] CoreDumpSettings core_dump_settings(const Device& device = {});
/// `pipe` and `on_user_trigger` can be set only for the process.
void set_core_dump_settings(const CoreDumpSettings& settings, const Device& device = {});

}  // namespace tenure
