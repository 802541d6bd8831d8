/// Streams and events, as a device plugin implements them.
module;
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
export module tenure.device:backend.stream;

import tenure.tensor;
import :backend.batcher;
import :buffer;
import :command;
import :memory;
import :order;
import :reuse;

export namespace tenure::detail {

/// The memory of a capture that reuses what it drops.
class CaptureMemory : public Owner {
 public:
  /// For `stream`, which is in the capture, from one of Tenure's pools.
  virtual Buffer allocate(Timeline& stream, const MemoryResource& pool, std::size_t bytes) = 0;

 protected:
  using Owner::Owner;
};

/// A stream's uploads that are still in pinned memory, oldest first.
struct Staging {
  struct Chunk {
    Tick tick;
    std::size_t bytes;
  };

  std::mutex mutex;
  std::list<Chunk> chunks;
  std::size_t bytes = 0;
};

/// What the built-in plugins and this module keep between them about one stream.
struct StreamState {
  /// Held to begin or end a capture of the stream, and for every call to the driver that must not
  /// race with that. A user's code runs under it in a capture, and may take the timeline's lock. So
  /// a thread that holds that lock waits for this one only if the stream is not being captured.
  std::recursive_mutex capture_mutex;
  /// Also held to end a capture. It is all that asking whether there is one needs.
  std::mutex ending_mutex;
  /// Memory has been freed or reused in the stream's order since the last command that waits for
  /// all earlier kernels to end. It is cleared only under the timeline's lock.
  std::atomic<bool> freed_since_barrier{false};
  /// The same within a capture.
  std::atomic<bool> reused_in_capture{false};
  /// Guarded by `capture_mutex`.
  CaptureMemory* capture_memory = nullptr;

  /// Null if the stream has no batches. The back end sets it as it makes the stream.
  Batcher* batcher = nullptr;
  std::shared_ptr<Shelves> shelves;
  OrderState order;
  Staging staging;
};

/// One try at `Stream::submit`. Without an admission it is neither ordered nor checked.
void try_submit(backend::Stream& stream, const backend::Command& command,
                const Admission* admission);

/// Ends a user's wait for the stream. See `Batcher::throw_failure`.
void throw_batch_failure(backend::Stream& stream);

/// Held, before any `capture_mutex`, while a stream joins a capture and while a capture ends. So
/// the one that ends it knows every stream that it must lock.
std::recursive_mutex& capture_membership_mutex();

}  // namespace tenure::detail

export namespace tenure::backend {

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

class Stream : public Timeline, public Sink {
 public:
  /// Enqueues the command and stamps its uses, or hands it to the capture in progress.
  void submit(const Command& command) final;

  /// The native handle, for use during a `Work`. Unlike `native` it exposes nothing.
  [[nodiscard]] inline void* queue() const noexcept { return queue_; }
  virtual bool done() = 0;
  [[nodiscard]] inline bool is_capturing() { return diverted(); }
  [[nodiscard]] inline bool makes_lasting_node() final {
    require_outside_callback("enqueue");
    return is_capturing();
  }
  /// Tells one capture from another. Zero if there is none, or the back end cannot say.
  [[nodiscard]] virtual std::uint64_t capture_id();
  /// Whether it is another library's to destroy.
  [[nodiscard]] virtual bool is_borrowed() const noexcept;

  /// Set if the handle names a different queue on each thread: see `for_this_thread`.
  [[nodiscard]] inline bool varies_by_thread() const noexcept { return varies_by_thread_; }
  /// The stream that it names now, which is valid until this thread's next such call.
  virtual Stream& for_this_thread();

 protected:
  Stream(Kind kind, Device& device, void* queue, bool exposed, bool varies_by_thread = false);
  ~Stream() override;

  /// Puts the operation on the queue.
  virtual void issue(const Command& command) = 0;
  /// The same while the stream is diverted: what records the operation must retain its uses.
  /// The timeline is not locked, so if the recording has ended meanwhile, `submit` it again.
  virtual void issue_diverted(const Command& command);

 private:
  friend inline detail::StreamState& state_of(Stream& stream) noexcept { return stream.state_; }
  friend void detail::try_submit(backend::Stream& stream, const backend::Command& command,
                                 const detail::Admission* admission);

  detail::StreamState state_;
  void* queue_;
  bool varies_by_thread_;
};

/// Keeps what the commands of one capture use. A graph plugin registers it with the device.
class Recorder : public Owner {
 public:
  /// Calls `issue`, which puts `command` on `stream`, and retains what it uses.
  virtual void capture(Stream& stream, const Command& command,
                       const std::function<void()>& issue) = 0;

 protected:
  using Owner::Owner;
};

}  // namespace tenure::backend
