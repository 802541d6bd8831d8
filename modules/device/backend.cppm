/// What a device plugin implements. Arguments arrive checked; failures are thrown.
module;
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>
export module tenure.device:backend;

import tenure.plugin;
import tenure.tensor;
import :command;
import :event;
import :handle;
import :kernel;
import :memory;
import :signature;
import :stream;

export namespace tenure::backend {

enum class Ownership : std::uint8_t { borrowed, adopted };

class Event : public Owner {
 public:
  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  virtual bool done() = 0;
  virtual void synchronize() = 0;
  virtual std::chrono::duration<double> since(Event& start) = 0;
  /// The native handle for a graph node. Unlike `native` it exposes nothing.
  virtual void* native_for_graph() noexcept;
  /// Whether waiting for it could draw a stream into a capture.
  [[nodiscard]] virtual bool may_divert() const noexcept;

 protected:
  Event(Kind kind, Device& device);

 private:
  Device& device_;
};

class Kernel : public Owner {
 public:
  struct Description {
    std::string name{};
    void* function = nullptr;
    std::vector<std::size_t> parameter_sizes{};
    std::int64_t max_block_threads = 0;
    std::optional<Signature> signature{};
  };

  Kernel(Kind kind, Handle&& origin, Device& device, Description description);

  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  [[nodiscard]] inline const Description& description() const noexcept { return description_; }
  void* native() override;
  /// Called before a launch that asks for dynamic shared memory or a cluster.
  virtual void permit(const LaunchOptions& options) = 0;

 private:
  Device& device_;
  Description description_;
};

class Library : public Owner {
 public:
  virtual Ref<Kernel> kernel(const std::string& name) = 0;

 protected:
  using Owner::Owner;
};

class Stream : public Timeline, public Sink {
 public:
  /// Enqueues the command and stamps its uses, or hands it to the capture in progress.
  void submit(const Command& command) final;

  /// The native handle, for use during a `Work`. Unlike `native` it exposes nothing.
  [[nodiscard]] inline void* queue() const noexcept { return queue_; }
  virtual bool done() = 0;

  /// Set if the handle names a different queue on each thread: see `for_this_thread`.
  [[nodiscard]] inline bool varies_by_thread() const noexcept { return varies_by_thread_; }
  /// The stream that it names now, which is valid until this thread's next such call.
  virtual Stream& for_this_thread();

 protected:
  Stream(Kind kind, Device& device, void* queue, bool exposed, bool varies_by_thread = false);

  /// Puts the operation on the queue.
  virtual void issue(const Command& command) = 0;
  /// The same while the stream is diverted: what records the operation must retain its uses.
  virtual void issue_diverted(const Command& command);

 private:
  void* queue_;
  bool varies_by_thread_;
};

/// Keeps what the commands of one capture use. A graph plugin registers it with the device.
class Recorder : public Owner {
 public:
  /// Calls `issue`, which puts `command` on `queue`, and retains what it uses.
  virtual void capture(void* queue, const Command& command, const std::function<void()>& issue) = 0;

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
  virtual Ref<Library> load(std::span<const std::byte> image);

  virtual Ref<Stream> wrap_stream(void* native, Ownership ownership);
  virtual Ref<Event> wrap_event(void* native, Ownership ownership);
  virtual Ref<Library> wrap_library(void* native, Ownership ownership);
  virtual Ref<Kernel> wrap_kernel(void* native, Handle owner);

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

 protected:
  using Service::Service;
};

/// Converts between the handles that applications hold and the owners behind them. An empty handle
/// throws `UsageError`, naming `operation`.
struct Access {
  static Device& get(const tenure::Device& device, const char* operation);
  /// For a per-thread handle, the calling thread's stream.
  static Stream& get(const tenure::Stream& stream, const char* operation);
  static Event& get(const tenure::Event& event, const char* operation);
  static Kernel& get(const tenure::Kernel& kernel, const char* operation);
  static Library& get(const tenure::Library& library, const char* operation);

  static tenure::Device handle(Device& device) noexcept;
  static tenure::Stream handle(Ref<Stream> stream) noexcept;
  static tenure::Event handle(Ref<Event> event) noexcept;
  static tenure::Kernel handle(Ref<Kernel> kernel) noexcept;
  static tenure::Library handle(Ref<Library> library) noexcept;
};

}  // namespace tenure::backend
