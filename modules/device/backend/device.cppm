/// Devices, as a plugin implements them. Arguments arrive checked; failures are thrown.
module;
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>
export module tenure.device:backend.device;

import tenure.plugin;
import tenure.tensor;
import :backend.code;
import :backend.stream;
import :command;
import :core_dump;
import :handle;
import :managed;
import :memory;
import :tensor_map;

export namespace tenure::backend {

enum class Ownership : std::uint8_t { borrowed, adopted };

inline constexpr std::size_t longest_core_dump_name = 1023;

class Partition : public Owner {
 public:
  [[nodiscard]] virtual int multiprocessors() const noexcept = 0;
  virtual Ref<Stream> create_stream(const StreamOptions& options) = 0;

 protected:
  using Owner::Owner;
};

/// What a back end leaves out throws `UsageError`.
class Device : public Owner {
 public:
  [[nodiscard]] inline Place place() const noexcept { return place_; }
  [[nodiscard]] virtual const DeviceProperties& properties() const = 0;
  /// Whether work on this device can address memory there.
  [[nodiscard]] virtual bool can_reach(Place place) const = 0;

  virtual Ref<Stream> create_stream(const StreamOptions& options) = 0;
  virtual Ref<Event> create_event(const EventOptions& options) = 0;
  [[nodiscard]] virtual const MemoryResource& memory() const = 0;
  [[nodiscard]] virtual const MemoryResource& pinned_memory() const = 0;
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;
  [[nodiscard]] virtual int attribute(int which) const;
  /// Some memory whose contents do not matter, for building graphs. Null if the device has none.
  [[nodiscard]] virtual void* scratch() const noexcept;
  virtual Ref<Library> load(std::span<const std::byte> image);

  virtual MemoryResource create_pool(const PoolOptions& options);
  virtual MemoryResource create_virtual_memory(std::size_t capacity);
  virtual MemoryResource plain_memory();
  virtual MemoryResource managed_memory();
  virtual MemoryResource shareable_memory();
  /// A resource for one allocation, which maps what `descriptor` names.
  virtual MemoryResource imported_memory(int descriptor);
  virtual std::vector<Ref<Partition>> create_partitions(std::span<const int> multiprocessors);
  /// `queue` is a native stream of this device.
  virtual void prefetch(void* queue, MemoryRange memory, Place to);
  virtual void advise(MemoryRange memory, Advice advice, Place place);
  virtual TensorMap::Descriptor encode(const Tensor& tensor, const TensorMapOptions& options);

  [[nodiscard]] virtual bool can_access_peer(Place peer) const;
  virtual void enable_peer_access(Device& peer);

  virtual Ref<Stream> wrap_stream(void* native, Ownership ownership);
  virtual Ref<Event> wrap_event(void* native, Ownership ownership);
  virtual Ref<Library> wrap_library(void* native, Ownership ownership);
  virtual Ref<Kernel> wrap_kernel(void* native, Handle owner);
  /// The same for one that needs no owner, and whose parameters need not be counted.
  virtual Ref<Kernel> wrap_known_kernel(void* native, std::size_t parameters);

  /// Sends the commands of the capture with this id to `recorder`, or, if empty, stops doing so.
  virtual void set_recorder(std::uint64_t capture, Ref<Recorder> recorder);

 protected:
  Device(Kind kind, Handle&& origin, Place place);
  [[noreturn]] void unsupported(const char* operation) const;

 private:
  Place place_;
};

/// The services "device.host" and "device.cuda".
class Platform : public Service {
 public:
  /// Throws `Unavailable` if there is no driver.
  virtual int count() = 0;
  virtual Ref<Device> device(int ordinal) = 0;

  // Of one of its devices or, if that is null, of the process.
  virtual CoreDumpSettings core_dump_settings(Device* device);
  virtual void set_core_dump_settings(const CoreDumpSettings& settings, Device* device);

 protected:
  using Service::Service;
};

}  // namespace tenure::backend
