/// What the parts of the cuda plugin share. Each family of resources has a file of its own.
module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>
export module tenure_cuda.backend;

export import tenure_cuda.driver;
export import :run;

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
  /// For what is put off: until it is out of a drop, and until the device is idle.
  Kind cleanup;
  Kind retired;
  /// For buffers of mapped pages. Unmapping them is slow, but waits for no work.
  Kind mapped;
};

class Resource;
/// shareable.cpp
struct Mapping;

/// A device's primary context, and what all its resources share. They all depend on it.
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

  /// Lets a stream fill its cache of replays without waiting for the device. The first call may
  /// wait instead, so it is made when a kernel is loaded, which waits anyway.
  void make_room_for_replays();

  /// What a thread does while it waits for an event. One that lets it sleep is dearer to record.
  enum class Wait : std::uint8_t { spins, sleeps };
  /// What the program has asked of waits for this context's streams.
  [[nodiscard]] Wait chosen_wait() const;

  /// Events for fences, shared by the streams.
  CUevent take_event(Wait wait = Wait::spins);
  void return_event(CUevent event, Wait wait = Wait::spins) noexcept;

  /// Keeps an event from being destroyed for a long while. False if there is no memory for that.
  [[nodiscard]] bool retire_event(CUevent event) noexcept;
  /// Destroys all but the latest 1024 of those.
  void destroy_retired_events();

  const int ordinal;
  CUdevice device = 0;

  /// The devices that may reach this one's memory, and the resources that must each let them in.
  struct Sharing {
    std::mutex mutex;
    std::vector<int> peers;
    std::unordered_set<Resource*> resources;
    /// What has been exported or imported, by the tag on its descriptors.
    std::map<std::uint64_t, std::weak_ptr<Mapping>> mappings;
  } sharing;

 private:
  void release() noexcept;

  CUcontext context_ = nullptr;
  CUstream idle_stream_ = nullptr;
  CUdeviceptr scratch_ = 0;
  std::atomic<bool> has_room_for_replays_{false};
  std::mutex mutex_;
  /// By `Wait`.
  std::array<std::vector<CUevent>, 2> events_;
  std::deque<CUevent> retired_events_;
};

class Device final : public backend::Device {
 public:
  Device(const Kinds& all_kinds, const Ref<Context>& primary);

  void* native() override { return context.get(); }
  [[nodiscard]] const DeviceProperties& properties() const override { return properties_; }
  [[nodiscard]] bool can_reach(Place place) const override;
  [[nodiscard]] const MemoryResource& memory() const override { return memory_; }
  [[nodiscard]] const MemoryResource& pinned_memory() const override { return pinned_; }
  [[nodiscard]] std::size_t free_bytes() const override { return context.free_bytes(); }
  [[nodiscard]] int attribute(int which) const override;
  [[nodiscard]] void* scratch() const noexcept override { return pointer(context.scratch()); }
  [[nodiscard]] bool can_access_peer(Place peer) const override;
  void enable_peer_access(backend::Device& peer) override;

  // pool.cpp, virtual_memory.cpp, shareable.cpp, direct.cpp and tensor_map.cpp
  MemoryResource create_pool(const PoolOptions& options) override;
  MemoryResource create_virtual_memory(std::size_t capacity) override;
  MemoryResource plain_memory() override { return plain_; }
  MemoryResource managed_memory() override { return managed_; }
  MemoryResource shareable_memory() override { return shareable_; }
  MemoryResource imported_memory(int descriptor) override;
  void prefetch(void* queue, MemoryRange memory, Place to) override;
  void advise(MemoryRange memory, Advice advice, Place place) override;
  TensorMap::Descriptor encode(const Tensor& tensor, const TensorMapOptions& options) override;

  // stream.cpp
  Ref<backend::Stream> create_stream(const StreamOptions& options) override;
  /// `partition` is empty for the whole device.
  Ref<backend::Stream> create_stream_in(const Handle& partition, const StreamOptions& options);
  Ref<backend::Stream> wrap_stream(void* native, backend::Ownership ownership) override;
  void set_recorder(std::uint64_t capture, Ref<backend::Recorder> recorder) override;

  // partition.cpp
  std::vector<Ref<backend::Partition>> create_partitions(
      std::span<const int> multiprocessors) override;

  // event.cpp
  Ref<backend::Event> create_event(const EventOptions& options) override;
  Ref<backend::Event> wrap_event(void* native, backend::Ownership ownership) override;

  // library.cpp
  Ref<backend::Library> load(std::span<const std::byte> image) override;
  Ref<backend::Library> wrap_library(void* native, backend::Ownership ownership) override;
  Ref<backend::Kernel> wrap_kernel(void* native, Handle owner) override;
  Ref<backend::Kernel> wrap_known_kernel(void* native, std::size_t parameters) override;

  // batcher.cpp
  /// Destroys every stream's replays of this code, before it is unloaded.
  void forget_replays(std::uint64_t code);

  /// Runs `call`, with the context current, soon but not in a drop. It is for destroying a stream
  /// or an event, which waits while another thread loads a kernel.
  void clean_up_later(std::function<void(const ContextScope&)> call) noexcept;

  const Kinds kinds;
  Context& context;

  /// No handle is dropped under the mutex.
  struct Directory {
    std::mutex mutex;
    /// Those that others can name, by the driver's id, which unlike a handle is never reused.
    std::unordered_map<unsigned long long, backend::Stream*> streams;
    /// Those that have been seen in a capture, where the driver gives no id.
    std::unordered_multimap<CUstream, backend::Stream*> captured;
    /// The captures that Tenure began.
    std::unordered_map<std::uint64_t, Ref<backend::Recorder>> recorders;
    /// Those of each stream that has had any.
    std::vector<std::weak_ptr<Replays>> replays;
  } directory;

 private:
  void for_each_owner(const Visitor& visit) const override;

  DeviceProperties properties_;
  MemoryResource memory_;
  MemoryResource pinned_;
  MemoryResource plain_;
  MemoryResource managed_;
  MemoryResource shareable_;
  /// By ordinal.
  std::vector<std::atomic<bool>> reachable_;
};

/// Memory from the driver. It depends on the context only, since the device holds some resources.
class Resource : public Allocator {
 public:
  [[nodiscard]] const void* domain() const noexcept override { return domain_; }
  /// Lets a device reach this memory. Called with `Context::sharing` locked, if listed there.
  virtual void open_to(int ordinal);

 protected:
  Resource(Device& device, Space space, Release release, bool stalls_when_destroyed);

  std::size_t free_bytes() override { return context.free_bytes(); }
  /// Opens the resource to present and future peers. The destructor must `unlist` it first of all.
  void list();
  void unlist() noexcept;
  /// An owner whose release, once the device is idle, is `action`.
  [[nodiscard]] Handle when_idle(Handle origin, std::function<void()> action) const;
  /// Runs `action` soon, but not in a drop. Until then `held` counts against the pending budget.
  void clean_up_later(detail::Holdings held, std::function<void()> action) const;

  const Kinds kinds;
  Context& context;
  /// More than this is refused at once: the driver would take all there is before it failed.
  const std::size_t device_bytes;

 private:
  const void* domain_;
};

/// The statistics of a resource that keeps nothing in reserve.
class Tally {
 public:
  void add(std::size_t bytes) noexcept;
  inline void remove(std::size_t bytes) noexcept { used_ -= bytes; }
  [[nodiscard]] MemoryStatistics statistics() const noexcept;

 private:
  std::atomic<std::size_t> used_{0};
  std::atomic<std::size_t> peak_{0};
};

[[nodiscard]] inline std::size_t round_up(std::size_t bytes, std::size_t step) noexcept {
  return (bytes + step - 1) / step * step;
}

/// Full access for one device.
CUmemAccessDesc access_for(int ordinal) noexcept;
/// Gives that to a mapped range.
void allow(const ContextScope& api, CUdeviceptr first, std::size_t size, int ordinal);

class Event final : public backend::Event {
 public:
  /// Creates the event if `event` is null.
  Event(Device& device, CUevent event, bool owned, bool timed);
  ~Event() override;

  [[nodiscard]] inline CUevent get() const noexcept { return event_; }
  inline void note_record(bool captured) noexcept { captured_.store(captured); }
  /// Whether its latest record was in a capture.
  [[nodiscard]] inline bool captured() const noexcept { return captured_; }

  void* native() override;
  void* native_for_graph() noexcept override { return event_; }
  bool done() override;
  void synchronize() override;
  std::chrono::duration<double> since(backend::Event& start) override;
  [[nodiscard]] bool may_divert() const noexcept override { return captured_ || exposed_; }

  /// Throws if its latest record was in a capture, which `operation` would break.
  void require_uncaptured(const char* operation) const;

 private:
  Context& context_;
  CUevent event_;
  bool owned_;
  bool timed_;
  std::atomic<bool> exposed_;
  std::atomic<bool> captured_{false};
};

/// A kernel that is launched as programmatic can start while earlier ones still run, even across a
/// free and an event. So after memory is freed or reused, the next kernel must be an ordinary one:
/// it may be given the very memory that they still use. This takes that need from its flag, and
/// puts it back unless it is met.
class Barrier {
 public:
  inline explicit Barrier(std::atomic<bool>& flag) noexcept
      : flag_(flag), needed_(flag && flag.exchange(false)) {}
  Barrier(const Barrier&) = delete;
  Barrier& operator=(const Barrier&) = delete;
  inline ~Barrier() {
    if (needed_) flag_ = true;
  }

  [[nodiscard]] inline bool needed() const noexcept { return needed_; }
  inline void placed() noexcept { needed_ = false; }

 private:
  std::atomic<bool>& flag_;
  bool needed_;
};

// commands.cpp
void enqueue(const ContextScope& api, CUstream stream, const backend::Launch& launch,
             bool as_barrier);
void enqueue(const ContextScope& api, CUstream stream, backend::Copy copy);
void enqueue(const ContextScope& api, CUstream stream, backend::Fill fill);

/// A member of each stream.
class Batcher final : public detail::Batcher {
 public:
  Batcher(backend::Stream& stream, Device& device) noexcept;
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

 private:
  bool add(const backend::Command& command) override;
  BatchStatistics issue_run() noexcept override;
  [[nodiscard]] bool has_replays() noexcept;
  void issue_directly() noexcept;

  Device& device_;
  CUstream queue_;
  std::atomic<bool>& barrier_needed_;
  Run run_;
  Run::Scratch scratch_;
  /// Made at first need.
  std::shared_ptr<Replays> replays_;
};

MemoryResource make_default_pool(Device& device);
MemoryResource make_pinned_pool(Device& device);
MemoryResource make_shareable(Device& device);
/// One driver allocation for each buffer. `space` is `cuda` or `managed`.
MemoryResource make_direct(Device& device, Space space);

// Of a context or, if that is null, of the process.
CoreDumpSettings read_core_dump_settings(const Context* context);
void write_core_dump_settings(const CoreDumpSettings& settings, const Context* context);

}  // namespace tenure::cuda
