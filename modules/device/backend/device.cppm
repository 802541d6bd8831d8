/// Devices and allocators, as a plugin implements them. Arguments arrive checked, and failures are
/// thrown.
module;
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>
export module tenure.device:backend.device;

import tenure.plugin;
import tenure.tensor;
import :arguments;
import :backend.stream;
import :code;
import :command;
import :options;

namespace tenure::detail {

class Allocation;

/// How one of Tenure's own allocators differs from a user's.
export struct AllocatorTraits {
  /// A pool of the driver's, whose allocations queue no work.
  bool is_pool = false;
  /// Streams may cache the buffers that they drop.
  bool reuses = false;
  /// Freeing is slow but waits for no work, so it runs on a background thread.
  bool frees_slowly = false;
  /// Other processes can map the memory.
  bool shareable = false;
  std::size_t max_bytes = unlimited;
};

}  // namespace tenure::detail

export namespace tenure {

/// Derive from this to supply memory, and use it through `MemoryResource(make_owner<Mine>(...))`.
/// An allocator outlives its buffers. Any thread calls it, but never in a callback or for 0 bytes.
///
/// `stream` is null unless the release rule is `in_order`. If not null, it is a native stream that
/// is not being captured, and the call takes effect in its order.
class Allocator : public Owner {
 public:
  /// Memory aligned to 256 bytes. If there is not enough it gives null, or throws `OutOfMemory`.
  virtual void* allocate(std::size_t bytes, void* stream) = 0;
  /// With no stream, no work uses the memory any more.
  virtual void deallocate(void* data, std::size_t bytes, void* stream) = 0;
  /// Makes an allocation at least `bytes` long where it is; false if there is not enough memory.
  /// `deallocate` then gets the largest size. Unless overridden it throws `UsageError`.
  virtual bool grow(void* data, std::size_t bytes);
  /// Returns unused memory to the system, keeping up to `keep` bytes in all.
  virtual void trim(std::size_t keep);
  [[nodiscard]] virtual MemoryStatistics statistics();

  [[nodiscard]] inline Place place() const noexcept { return place_; }
  /// What `when_idle` waits for: the device that `keeps_alive` is or draws on, or else all devices.
  [[nodiscard]] const void* domain() const noexcept override;

  // The rest is for Tenure's own allocators.

  [[nodiscard]] inline const detail::AllocatorTraits& traits() const noexcept { return traits_; }
  [[nodiscard]] inline Kind buffer_kind() const noexcept { return buffer_kind_; }
  /// What an allocation really takes, for the pending budget. Returns `given`, unless overridden.
  [[nodiscard]] virtual detail::Holdings occupied_by(MemoryRange given) const noexcept;
  /// Opens a new descriptor for an allocation. Called only if the traits say `shareable`.
  [[nodiscard]] virtual int open_descriptor(void* data);

 protected:
  explicit Allocator(AllocatorOptions options, detail::AllocatorTraits traits = {});
  ~Allocator() override;

  /// For the message when memory runs out: the bytes that the system has free, if known.
  [[nodiscard]] virtual std::size_t free_bytes();

 private:
  friend class detail::Allocation;

  Place place_;
  detail::AllocatorTraits traits_;
  Kind buffer_kind_;
};

}  // namespace tenure

export namespace tenure::backend {

class Gpu;

/// The statistics of an allocator that keeps nothing in reserve.
class Tally {
 public:
  void add(std::size_t bytes) noexcept;
  inline void remove(std::size_t bytes) noexcept { used_ -= bytes; }
  [[nodiscard]] MemoryStatistics statistics() const noexcept;

 private:
  std::atomic<std::size_t> used_{0};
  std::atomic<std::size_t> peak_{0};
};

enum class Ownership : std::uint8_t { borrowed, adopted };

inline constexpr std::size_t longest_core_dump_name = 1023;

/// What the host and a GPU can both do.
class Device : public Owner {
 public:
  [[nodiscard]] inline Place place() const noexcept { return place_; }
  [[nodiscard]] inline bool is_host() const noexcept { return place_.space == Space::host; }
  /// Throws `UsageError`, naming `operation`, if this is the host.
  [[nodiscard]] Gpu& gpu(const char* operation);

  [[nodiscard]] virtual const DeviceProperties& properties() const = 0;
  /// Whether work on this device can address memory there.
  [[nodiscard]] virtual bool can_reach(Place place) const = 0;
  virtual Ref<Stream> create_stream(const StreamOptions& options) = 0;
  virtual Ref<Event> create_event(const EventOptions& options) = 0;
  [[nodiscard]] virtual Allocator& memory() const = 0;
  [[nodiscard]] virtual Allocator& pinned_memory() const = 0;
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;

 protected:
  Device(Kind kind, Handle&& origin, Place place);

 private:
  Place place_;
};

class Partition : public Owner {
 public:
  [[nodiscard]] virtual int multiprocessors() const noexcept = 0;
  virtual Ref<Stream> create_stream(const StreamOptions& options) = 0;

 protected:
  using Owner::Owner;
};

/// Every device but the host. Most functions are those of the same name in `tenure::Device`.
class Gpu : public Device {
 public:
  /// The bytes of a `CUtensorMap`.
  using TensorMapBytes = std::array<std::byte, 128>;

  [[nodiscard]] virtual int attribute(int which) const = 0;
  /// Where the driver says that an address is: in host memory, if the driver does not know it.
  [[nodiscard]] virtual Place place_of(const void* address) const = 0;
  /// Some device memory whose contents do not matter.
  [[nodiscard]] virtual void* scratch() const noexcept = 0;
  virtual Ref<Library> load(std::span<const std::byte> image) = 0;
  virtual std::vector<Ref<Partition>> create_partitions(std::span<const int> multiprocessors) = 0;
  [[nodiscard]] virtual bool can_access_peer(Place peer) const = 0;
  virtual void enable_peer_access(Gpu& peer) = 0;

  virtual Ref<Allocator> create_pool(const PoolOptions& options) = 0;
  virtual Ref<Allocator> create_virtual_memory(std::size_t capacity) = 0;
  virtual Ref<Allocator> plain_memory() = 0;
  virtual Ref<Allocator> managed_memory() = 0;
  virtual Ref<Allocator> shareable_memory() = 0;
  /// An allocator for one allocation, which maps what `descriptor` names.
  virtual Ref<Allocator> imported_memory(int descriptor) = 0;
  /// `queue` is a native stream of this device.
  virtual void prefetch(void* queue, MemoryRange memory, Place to) = 0;
  virtual void advise(MemoryRange memory, Advice advice, Place place) = 0;
  virtual TensorMapBytes encode(const Tensor& tensor, const TensorMapOptions& options) = 0;

  virtual Ref<Stream> wrap_stream(void* native, Ownership ownership) = 0;
  virtual Ref<Event> wrap_event(void* native, Ownership ownership) = 0;
  virtual Ref<Library> wrap_library(void* native, Ownership ownership) = 0;
  /// `owner` keeps the code loaded, and may be empty. Give the number of `parameters` if it is
  /// known.
  virtual Ref<Kernel> wrap_kernel(void* native, Handle owner,
                                  std::optional<std::size_t> parameters) = 0;

 protected:
  using Device::Device;
};

/// The service "device.host".
class Platform : public Service {
 public:
  virtual Ref<Device> device(int ordinal) = 0;

 protected:
  using Service::Service;
};

/// The service "device.cuda".
class GpuPlatform : public Platform {
 public:
  /// Throws `Unavailable` if there is no driver.
  virtual int count() = 0;

  // With a null `device`, these concern the settings of the process.
  virtual CoreDumpSettings core_dump_settings(Device* device) = 0;
  virtual void set_core_dump_settings(const CoreDumpSettings& settings, Device* device) = 0;

 protected:
  using Platform::Platform;
};

/// Throws `Unavailable` if the plugin is missing.
[[nodiscard]] Lease<GpuPlatform> gpu_platform();
/// Zero without a driver.
[[nodiscard]] int gpu_count();
/// Opens the device that memory belongs to. Pinned memory belongs to the host.
[[nodiscard]] Ref<Device> device_at(Place place);

/// The service "batch.cuda".
class Batches : public Service {
 public:
  /// Does now whatever would make later batches on `gpu` wait for the whole device.
  virtual void prepare(Gpu& gpu) = 0;
  virtual Ref<BatchRecorder> create_recorder(Gpu& gpu) = 0;

 protected:
  using Service::Service;
};

/// Units moved between two lattices that the device can reach and that share no byte.
struct StridedCopy {
  /// Strides are in units.
  struct Axis {
    std::int64_t extent;
    std::int64_t to;
    std::int64_t from;
  };

  static constexpr std::size_t largest_value = 64;

  void* to;
  /// Null for a fill, whose source is `value`.
  const void* from;
  std::span<const std::byte> value;
  /// 1, or a power of two from 8 to 128, to which both addresses are aligned.
  int unit_bits;
  /// From one to `max_rank`, those with the destination's shortest steps first.
  std::span<const Axis> axes;
  std::span<const Retained> retained;
};

/// The service "copier.cuda", for the copies and fills that a GPU's copy engines cannot do.
class Copier : public Service {
 public:
  /// Submits the copy as one command.
  virtual void submit(Sink& sink, const StridedCopy& copy) = 0;
  /// Does now whatever would make the first copy on `device` wait, such as loading kernels. That
  /// lasts for as long as the result is held.
  [[nodiscard]] virtual Handle prepare(Device& device) = 0;

 protected:
  using Service::Service;
};

}  // namespace tenure::backend
