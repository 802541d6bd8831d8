/// What the parts of the cuda plugin share. Each family of resources has a file of its own.
module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>
export module tenure_cuda.backend;

export import tenure_cuda.driver;

export namespace tenure::cuda {

struct Kinds {
  explicit Kinds(backend::Registrar& registrar);

  Kind context;
  Kind device;
  Kind stream;
  Kind event;
  Kind library;
  Kind kernel;
  Kind partition;
  /// Kinds for actions that are put off. `cleanup` runs soon but never in a drop, and `retired`
  /// runs once the device is idle.
  Kind cleanup;
  Kind retired;
};

class Resource;
/// See mapped_memory.cpp.
struct Mapping;

/// A device's primary context, and the state that the device's resources share. Every resource
/// depends on the context.
class Context final : public Owner {
 public:
  Context(Kind kind, Handle plugin, int index);
  ~Context() override;

  [[nodiscard]] inline CUcontext get() const noexcept { return context_; }
  void* native() override { return context_; }
  [[nodiscard]] int attribute(CUdevice_attribute which) const;
  [[nodiscard]] std::size_t free_bytes() const;

  /// A stream that is given no work, and so is always idle.
  [[nodiscard]] inline CUstream idle_stream() const noexcept { return idle_stream_; }
  /// `scratch_bytes` of device memory that anyone may write.
  [[nodiscard]] inline CUdeviceptr scratch() const noexcept { return scratch_; }

  /// What a thread does while it waits for an event. An event that lets the thread sleep costs more
  /// to record.
  enum class Wait : std::uint8_t { spins, sleeps };
  /// The kind of wait that the program has chosen, through the context's flags.
  [[nodiscard]] Wait chosen_wait() const;

  /// Takes an event for a fence from the pool that all the streams share.
  CUevent take_event(Wait wait = Wait::spins);
  void return_event(CUevent event, Wait wait = Wait::spins) noexcept;

  /// Puts off destroying an event until 1024 more have been retired. The driver crashes if an event
  /// is destroyed on one thread while its capture goes on in another, and Tenure cannot tell
  /// whether raw calls have captured an exposed event. Returns false if there is no memory to list
  /// the event.
  [[nodiscard]] bool retire_event(CUevent event) noexcept;
  /// Destroys all but the latest 1024 retired events. Destroying an event can wait, so this is
  /// called by a thread that creates or adopts an event, and not in a drop.
  void destroy_retired_events();

  const int ordinal;
  CUdevice device = 0;

  /// The peer devices that may access this device's memory, and the resources that must each grant
  /// them access.
  struct Sharing {
    detail::Mutex<detail::Lock::leaf> mutex;
    std::vector<int> peers;
    std::unordered_set<Resource*> resources;
    /// The allocations that have been exported or imported, by the tag on their descriptors.
    std::map<std::uint64_t, std::weak_ptr<Mapping>> mappings;
  } sharing;

 private:
  void release() noexcept;

  CUcontext context_ = nullptr;
  CUstream idle_stream_ = nullptr;
  CUdeviceptr scratch_ = 0;
  detail::Mutex<detail::Lock::leaf> mutex_;
  /// The spare events, indexed by `Wait`.
  std::array<std::vector<CUevent>, 2> events_;
  std::deque<CUevent> retired_events_;
};

class Device final : public backend::Gpu {
 public:
  Device(const Kinds& all_kinds, const Ref<Context>& primary);

  void* native() override { return context.get(); }
  [[nodiscard]] const DeviceProperties& properties() const override { return properties_; }
  [[nodiscard]] bool can_reach(Place place) const override;
  [[nodiscard]] Allocator& memory() const override { return *memory_; }
  [[nodiscard]] Allocator& pinned_memory() const override { return *pinned_; }
  [[nodiscard]] std::size_t free_bytes() const override { return context.free_bytes(); }
  [[nodiscard]] int attribute(int which) const override;
  [[nodiscard]] Place place_of(const void* data) const override;
  [[nodiscard]] void* scratch() const noexcept override { return pointer(context.scratch()); }
  [[nodiscard]] bool can_access_peer(Place peer) const override;
  void enable_peer_access(backend::Gpu& peer) override;

  // pool.cpp, resource.cpp, mapped_memory.cpp and tensor_map.cpp
  Ref<Allocator> create_pool(const PoolOptions& options) override;
  Ref<Allocator> create_virtual_memory(std::size_t capacity) override;
  Ref<Allocator> plain_memory() override { return plain_; }
  Ref<Allocator> managed_memory() override { return managed_; }
  Ref<Allocator> shareable_memory() override { return shareable_; }
  Ref<Allocator> imported_memory(int descriptor) override;
  void prefetch(void* queue, MemoryRange memory, Place to) override;
  void advise(MemoryRange memory, Advice advice, Place place) override;
  TensorMapBytes encode(const Tensor& tensor, const TensorMapOptions& options) override;

  // stream.cpp
  Ref<backend::Stream> create_stream(const StreamOptions& options) override;
  /// `partition` is empty for the whole device.
  Ref<backend::Stream> create_stream_in(const Handle& partition, const StreamOptions& options);
  Ref<backend::Stream> wrap_stream(void* native, backend::Ownership ownership) override;

  // device.cpp
  std::vector<Ref<backend::Partition>> create_partitions(
      std::span<const int> multiprocessors) override;

  // event.cpp
  Ref<backend::Event> create_event(const EventOptions& options) override;
  Ref<backend::Event> wrap_event(void* native, backend::Ownership ownership) override;

  // library.cpp
  Ref<backend::Library> load(std::span<const std::byte> image) override;
  Ref<backend::Library> wrap_library(void* native, backend::Ownership ownership) override;
  Ref<backend::Kernel> wrap_kernel(void* native, Handle owner,
                                   std::optional<std::size_t> parameters) override;

  /// Runs `call`, with the context current, soon but not in a drop. Use it to destroy a stream or
  /// an event, since those calls wait while another thread loads a kernel.
  void clean_up_later(const std::function<void(const ContextScope&)>& call) noexcept;

  const Kinds kinds;
  Context& context;

  /// Finds the stream that already stands for a native queue, so that two borrowings of the queue
  /// share one timeline. No handle is dropped under the mutex.
  struct Directory {
    detail::Mutex<detail::Lock::stream_directory> mutex;
    /// The exposed streams, by the driver's id. Unlike a handle, an id is never reused.
    std::unordered_map<unsigned long long, backend::Stream*> streams;
    /// The streams that have been seen in a capture, where the driver gives no id.
    std::unordered_multimap<CUstream, backend::Stream*> captured;
  } directory;

 private:
  void for_each_owner(const Visitor& visit) const override;

  DeviceProperties properties_;
  Ref<Allocator> memory_;
  Ref<Allocator> pinned_;
  Ref<Allocator> plain_;
  Ref<Allocator> managed_;
  Ref<Allocator> shareable_;
  /// Whether this device can reach each GPU's memory, by that GPU's ordinal.
  std::vector<std::atomic<bool>> reachable_;
};

/// The base class of the allocators that get memory from the driver. A resource depends on the
/// context and not on the device, because the device holds some resources and that would be a
/// cycle.
class Resource : public Allocator {
 public:
  [[nodiscard]] const void* domain() const noexcept override { return domain_; }
  /// Lets a peer device access this memory. It is called only between `list` and `unlist`, with
  /// `Context::sharing` locked.
  virtual void open_to(int ordinal);

 protected:
  Resource(Device& device, Space space, Release release, bool stalls_when_destroyed,
           detail::AllocatorTraits traits = {});

  std::size_t free_bytes() override { return context.free_bytes(); }
  /// Opens the resource to present and future peers. The destructor must then call `unlist` before
  /// it tears anything down.
  void list();
  void unlist() noexcept;
  /// Creates an owner that runs `action` once it has been dropped and the device is idle.
  [[nodiscard]] Handle when_idle(Handle origin, std::function<void()> action) const;
  /// Runs `action` soon, but not in a drop. Until then `held` counts against the pending budget.
  void clean_up_later(detail::Holdings held, std::function<void()> action) const;

  const Kinds kinds;
  Context& context;
  /// The device's total memory. A larger request is refused at once, because the driver would take
  /// all the memory before it failed.
  const std::size_t device_bytes;

 private:
  const void* domain_;
};

[[nodiscard]] inline std::size_t round_up(std::size_t bytes, std::size_t step) noexcept {
  return (bytes + step - 1) / step * step;
}

/// Describes read and write access for one device.
CUmemAccessDesc access_for(int ordinal) noexcept;
/// Gives one device full access to a mapped range.
void allow(const ContextScope& api, CUdeviceptr first, std::size_t size, int ordinal);

Ref<Allocator> make_default_pool(Device& device);
Ref<Allocator> make_pinned_pool(Device& device);
Ref<Allocator> make_shareable(Device& device);
/// Creates an allocator that makes one driver allocation for each buffer. `space` is `cuda` or
/// `managed`.
Ref<Allocator> make_direct(Device& device, Space space);

/// Gives the driver a command for `stream`.
void issue_on(Device& gpu, CUstream stream, const backend::Command& command,
              backend::IssueOptions options);

}  // namespace tenure::cuda
