/// Streams and events, as a device plugin implements them.
module;
#include <chrono>
#include <functional>
export module tenure.device:backend.stream;

import tenure.tensor;
import :command;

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
  /// Whether it is another library's to destroy.
  [[nodiscard]] virtual bool is_borrowed() const noexcept;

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
  void submit_with_care(const Command& command, Work& work);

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
