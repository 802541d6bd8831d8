/// The interfaces that a plugin implements for devices and allocators. Their arguments have already
/// been checked, and they report failure by throwing.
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
  /// The allocator is one of the driver's memory pools, whose allocations queue no work.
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

/// The base class for a memory resource of your own.
///
/// Override `allocate` and `deallocate`, create the allocator with `make_owner`, and wrap it in a
/// `MemoryResource`. The allocator outlives all its buffers.
///
/// ```cpp
/// class HugePages final : public tenure::Allocator {
///  public:
///   HugePages() : Allocator({.place = {.space = tenure::Space::host}}) {}
///
///   void* allocate(std::size_t bytes, void* /*stream*/) override {
///     constexpr std::size_t page = 2 << 20;
///     return std::aligned_alloc(page, (bytes + page - 1) / page * page);
///   }
///   void deallocate(void* data, std::size_t /*bytes*/, void* /*stream*/) override {
///     std::free(data);
///   }
/// };
///
/// const tenure::MemoryResource huge_pages(tenure::make_owner<HugePages>());
/// const tenure::Buffer block = huge_pages.allocate(1 << 20);
/// ```
///
/// - Tenure calls the allocator from any thread, but never in a callback and never for 0 bytes.
/// - With the release rule `Release::in_order`, `allocate` and `deallocate` get a native stream, or
///   null if there is none. That stream is not being captured, and the call must take effect in its
///   order. With any other rule, `stream` is always null.
/// - With `Release::when_idle`, name the device in `AllocatorOptions::keeps_alive`.
/// - An allocator that calls CUDA must make the context current itself, and relax the thread's
///   capture mode.
class Allocator : public Owner {
 public:
  /// Allocates memory that is aligned to 256 bytes.
  ///
  /// @throws OutOfMemory if there is not enough memory. An override may return null instead.
  virtual void* allocate(std::size_t bytes, void* stream) = 0;
  /// Frees memory that `allocate` returned. If `stream` is null, no work uses the memory any more.
  /// Throws what the override throws.
  virtual void deallocate(void* data, std::size_t bytes, void* stream) = 0;
  /// Extends an allocation in place to at least `bytes`. Returns false if there is not enough
  /// memory. `deallocate` later gets the largest size.
  ///
  /// @throws UsageError unless it is overridden.
  virtual bool grow(void* data, std::size_t bytes);
  /// Returns unused memory to the system, keeping up to `keep` bytes in all. The default does
  /// nothing. Throws nothing.
  virtual void trim(std::size_t keep);
  /// Reports how much memory the allocator has handed out and reserved. The default returns zeros.
  /// Throws nothing.
  [[nodiscard]] virtual MemoryStatistics statistics();

  /// Where the allocator's memory is.
  [[nodiscard]] inline Place place() const noexcept { return place_; }
  /// The device that `Release::when_idle` waits for. It is the device that
  /// `AllocatorOptions::keeps_alive` names or allocates from. Null means all devices.
  [[nodiscard]] const void* domain() const noexcept override;

 protected:
  /// Constructs an allocator that `options` describes. Leave `traits` out: it is for Tenure's own
  /// allocators.
  ///
  /// @throws UsageError if the release rule is `Release::at_drop`.
  explicit Allocator(AllocatorOptions options, detail::AllocatorTraits traits = {});
  ~Allocator() override;

  /// The bytes that the system has free, for the message of an `OutOfMemory`. The default returns
  /// `unlimited`, which means unknown. Throws nothing.
  [[nodiscard]] virtual std::size_t free_bytes();

 private:
  friend class detail::Allocation;

  /// How the allocator differs from a user's.
  friend inline const detail::AllocatorTraits& traits_of(const Allocator& allocator) noexcept {
    return allocator.traits_;
  }
  /// The kind of the owners of the allocator's buffers.
  friend inline Kind buffer_kind_of(const Allocator& allocator) noexcept {
    return allocator.buffer_kind_;
  }
  friend inline int open_descriptor_of(Allocator& allocator, void* data) {
    return allocator.open_descriptor(data);
  }

  /// What an allocation occupies, with its padding and whole pages, and any pool or descriptor that
  /// it keeps. The pending budget is charged this much. The default returns `given`.
  [[nodiscard]] virtual detail::Holdings occupied_by(MemoryRange given) const noexcept;
  /// Opens a new file descriptor for a shareable allocation. The default returns -1.
  [[nodiscard]] virtual int open_descriptor(void* data);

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

/// The operations that both the host and a GPU support.
class Device : public Owner {
 public:
  [[nodiscard]] inline Place place() const noexcept { return place_; }
  [[nodiscard]] inline bool is_host() const noexcept { return place_.space == Space::host; }
  /// Throws `UsageError`, naming `operation`, if this is the host.
  [[nodiscard]] Gpu& gpu(const char* operation);

  [[nodiscard]] virtual const DeviceProperties& properties() const = 0;
  /// Whether work on this device can address memory at `place`.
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

/// Any device other than the host. Most functions implement the function of the same name in
/// `tenure::Device`.
class Gpu : public Device {
 public:
  /// The bytes of a `CUtensorMap`.
  using TensorMapBytes = std::array<std::byte, 128>;

  [[nodiscard]] virtual int attribute(int which) const = 0;
  /// Asks the driver where an address is. An address that the driver does not know is in host
  /// memory.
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

  // With a null `device`, these two functions get and set the settings of the whole process.
  virtual CoreDumpSettings core_dump_settings(Device* device) = 0;
  virtual void set_core_dump_settings(const CoreDumpSettings& settings, Device* device) = 0;

 protected:
  using Platform::Platform;
};

/// Throws `Unavailable` if the plugin is missing.
[[nodiscard]] Lease<GpuPlatform> gpu_platform();
/// The number of GPUs, or zero if there is no driver.
[[nodiscard]] int gpu_count();
/// Opens the device that memory at `place` belongs to. Pinned memory belongs to the host.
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

/// A copy or fill between two strided views that the device can reach and that share no byte. The
/// data moves in units of `unit_bits`.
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
  /// Between one and `max_rank` axes, in rising order of the destination's stride.
  std::span<const Axis> axes;
  std::span<const Retained> retained;
};

/// The service "copier.cuda", for the copies and fills that a GPU's copy engines cannot do.
class Copier : public Service {
 public:
  /// Submits the copy as one command.
  virtual void submit(Sink& sink, const StridedCopy& copy) = 0;
  /// Does now whatever would make the first copy on `device` wait, such as loading kernels. The
  /// kernels stay loaded for as long as the result is held.
  [[nodiscard]] virtual Handle prepare(Device& device) = 0;

 protected:
  using Service::Service;
};

}  // namespace tenure::backend
