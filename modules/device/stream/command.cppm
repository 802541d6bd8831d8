/// Checked work, on its way from the vocabulary to a stream or a graph.
module;
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <variant>
export module tenure.device:command;

import tenure.tensor;
import :arguments;
import :buffer;
import :event;
import :kernel;

export namespace tenure::backend {

class Device;
class Event;
class Kernel;
class Sink;

/// Checks its arguments and submits, like the rest of the vocabulary below.
void call(Sink& sink, std::function<void()> function, const Handle& retain);

/// A host function. A back end calls `run` with its address, on a thread of its own.
class HostCall final : public Owner {
 public:
  explicit HostCall(std::function<void()> function);
  ~HostCall() override;
  static void run(void* call) noexcept;

 private:
  friend void call(Sink& sink, std::function<void()> function, const Handle& retain);

  std::function<void()> function_;
  bool on_device_ = false;
};

struct Launch {
  Kernel* kernel;
  const LaunchOptions* options;
  std::span<const Argument> arguments;
  /// The address of each argument's bytes.
  void** values;
};

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
  /// The source is ordinary host memory, which the driver reads before it returns.
  bool reads_at_once = false;
  /// The driver returns only when the copy, and so the stream's earlier work, has ended.
  bool blocks = false;
  /// The native handles of two GPUs, if it is between them and the stream's cannot reach a side.
  void* to_device = nullptr;
  void* from_device = nullptr;
};

/// `count` repeats of the low `width` bytes of `pattern`. The width is 1, 2 or 4.
struct Fill {
  void* to;
  std::uint32_t pattern;
  std::size_t width;
  std::size_t count;
};

struct Call {
  HostCall* call;
};

struct Record {
  Event* event;
};

struct Wait {
  Event* event;
};

/// Another library's work, which `enqueue` puts on the native stream.
struct Foreign {
  void (*enqueue)(void* context, void* stream);
  void* context;
};

/// Only keeps its uses alive.
struct Nothing {};

struct Command {
  std::variant<Nothing, Launch, Copy, Fill, Call, Record, Wait, Foreign> operation;
  /// Everything that must outlive it.
  std::span<Owner* const> uses;
};

/// What takes commands: a stream, or a place in a graph.
class Sink {
 public:
  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  virtual void submit(const Command& command) = 0;
  /// Whether the command becomes a node whose values may change later, while its type cannot. A
  /// fill then uses a kernel if any value of its type would need one.
  [[nodiscard]] inline virtual bool makes_lasting_node() { return false; }

 protected:
  inline explicit Sink(Device& device) noexcept : device_(device) {}
  ~Sink() = default;

 private:
  Device& device_;
};

/// A buffer or a tensor, for the length of one call.
struct Region {
  inline Region(const Buffer& whole) noexcept : buffer(&whole) {}
  inline Region(const Tensor& whole) noexcept : tensor(&whole) {}

  const Buffer* buffer = nullptr;
  const Tensor* tensor = nullptr;
};

// The vocabulary: each checks its arguments, throwing `UsageError`, and submits.

void launch(Sink& sink, const tenure::Kernel& kernel, const LaunchOptions& options,
            std::span<const Argument> arguments);
/// The checks that `launch` makes of one argument.
void check_argument(const Kernel& kernel, std::size_t index, const Argument& argument);
void copy(Sink& sink, Region to, Region from, const Handle& retain);
void fill(Sink& sink, Region to, std::span<const std::byte> value, DType dtype,
          const Handle& retain);
void zero(Sink& sink, Region to, const Handle& retain);
void record(Sink& sink, const tenure::Event& event);
void wait(Sink& sink, const tenure::Event& event);
void retain(Sink& sink, const Handle& handle);

}  // namespace tenure::backend

namespace tenure::detail {

/// The driver reads ordinary host memory as soon as it is asked to copy from it, not in the
/// stream's order. So this first waits for earlier work that may write `memory` on the host.
void await_host_writes(backend::Sink& sink, const Handle& memory);
/// Whether the driver waits for the stream's earlier work inside the call that makes this copy. It
/// holds up other threads meanwhile, so Tenure waits first.
[[nodiscard]] bool waits_in_driver(const backend::Copy& copy) noexcept;
/// Waits for what the sink has been given, and for the producers of `uses`, if it is a stream that
/// is running its work. Any of `uses` may be null.
void await_earlier_work(backend::Sink& sink, std::span<Owner* const> uses);
/// Before a smaller copy from ordinary host memory: waits until the driver has room to stage it.
void make_room_in_driver(backend::Sink& sink, std::size_t bytes);

/// What is wrong with an argument's type, once it has been converted. Empty if nothing is.
[[nodiscard]] std::string mistake_in(const backend::Kernel& kernel, std::size_t index,
                                     const backend::Argument& argument);

}  // namespace tenure::detail
