/// Commands: work whose arguments have been checked, on its way to a stream or a graph.
module;
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>
export module tenure.device:command;

import tenure.tensor;
import :arguments;
import :buffer;

export namespace tenure {

class Stream;

/// The size of a grid, a block or a cluster. Write it as `256` or `{16, 16}`, in any integer types.
struct Dim3 {
  constexpr Dim3() noexcept = default;
  /// Makes a size from one, two or three integers. An axis that is left out has size 1.
  template <std::integral X, std::integral Y = int, std::integral Z = int>
  constexpr Dim3(X along_x, Y along_y = 1, Z along_z = 1) noexcept
      : x(static_cast<std::int64_t>(along_x)),
        y(static_cast<std::int64_t>(along_y)),
        z(static_cast<std::int64_t>(along_z)) {}

  /// The size along the x axis.
  std::int64_t x = 1;
  /// The size along the y axis.
  std::int64_t y = 1;
  /// The size along the z axis.
  std::int64_t z = 1;
};

/// The grid, the block and the other settings of a kernel launch. `cover` computes the grid for a
/// number of threads.
///
/// ```cpp
/// stream.launch(kernel, {.grid = {8, 8}, .block = 256, .shared_bytes = 64 << 10}, x, y, n);
/// ```
struct LaunchOptions {
  /// The size of the grid, in blocks. A grid with a zero size runs nothing. In a graph it still
  /// makes a kernel node, which a real launch can later replace.
  Dim3 grid{};
  /// The size of each block, in threads.
  Dim3 block{};
  /// The dynamic shared memory of each block. More than 48 KiB needs no opt-in.
  std::size_t shared_bytes = 0;
  /// The size of each cluster, in blocks. It must divide the grid along each axis.
  std::optional<Dim3> cluster{};
  /// Makes the launch cooperative, so that the whole grid can synchronize.
  bool cooperative = false;

  /// Lets the kernel start before the previous kernel has ended, by programmatic dependent launch.
  ///
  /// Where that would be unsafe, the launch is an ordinary one:
  ///
  /// - If the kernel's code has no `griddepcontrol.wait`. Of a borrowed or compressed kernel,
  ///   Tenure sees only whether it was built for compute capability 9.0 or later.
  /// - If memory has been freed or reused on the stream since the previous kernel.
  /// - After a wait in a capture, behind a kernel that was compiled with `early_start`, and in a
  ///   parallel batch.
  bool programmatic = false;
  /// A priority for this kernel, in place of the stream's. Lower is more urgent.
  std::optional<int> priority{};

  /// A handle to keep alive until the kernel has finished, besides the arguments. Use a `Group` for
  /// several, such as the pages behind a table of pointers. Its memory counts as written, unless it
  /// is wrapped in `reads`.
  ///
  /// Textures and surfaces have no API of their own. Create the object with the driver, `own` it
  /// with a `Release::when_idle` kind and with its memory in `OwnOptions::keeps_alive`, and retain
  /// that handle here.
  Handle retain{};
};

namespace backend {

class Device;
class Event;
class HostCall;
class Kernel;

/// One owner that a command uses. The owner outlives the command's work, and the extent tells
/// ordered streams and the race check which bytes the work reads or writes.
struct Access {
  Owner* owner;
  detail::Extent extent{};
  /// Null unless the extent is sparse and its layout is known.
  const Layout* layout = nullptr;
};

/// An access that only keeps `owner` alive.
[[nodiscard]] inline Access untouched(Owner& owner) noexcept {
  return {&owner, {.mode = detail::Mode::none}};
}

/// The accesses of all the nodes of a graph.
struct GraphAccesses {
  struct Node {
    /// Null unless the node is a launch.
    const Kernel* kernel = nullptr;
    /// How many of `accesses` are this node's.
    std::size_t count = 0;
  };

  std::vector<Node> nodes;
  std::vector<Access> accesses;
  /// Keeps the owners alive, since another thread may change the graph.
  std::vector<Handle> owners;
};

/// Work that is launched as a whole, such as a graph's executable.
class Launchable : public Owner {
 public:
  virtual void launch_on(const tenure::Stream& stream) = 0;
  /// Returns the accesses of all the nodes. That takes time in proportion to their number, so a
  /// plain replay does not call it.
  [[nodiscard]] virtual GraphAccesses accesses() const = 0;

 protected:
  using Owner::Owner;
};

/// Queues no work, and only keeps its accesses' owners alive.
struct Nothing {
  /// Whether an ordered stream may join a capture whose work conflicts with the accesses.
  bool joins_captures = true;
};

/// A kernel launch. The command's first access is the kernel, then come the arguments' accesses in
/// order, and last that of `retain`.
struct Launch {
  Kernel* kernel;
  const LaunchOptions* options;
  /// The address of each argument's bytes.
  void** values;
  /// The arguments as they were given. Empty for a launch that a batch has kept and now issues.
  std::span<const Argument> arguments{};
};

/// How a command's kernels relate to the kernels beside them in a stream or a graph.
enum class Start : std::uint8_t {
  /// The command starts no kernel, so nothing overlaps it. A programmatic launch starts early
  /// across a recorded event and a wait for it, but not across a fill or the end of a replay.
  no_kernel,
  ordinary,
  /// The kernel may start before the previous one has ended, and may even end first. Another
  /// library's kernels count as such.
  programmatic,
  /// The kernel was compiled with `early_start`. It touches no memory until the previous kernel has
  /// ended, and lets the next one start at once.
  early,
};

/// Whether a kernel may start while an earlier one that it depends on is still running.
///
/// A user's programmatic kernel may end without having waited for its own predecessor. An early
/// start behind it would wait for that kernel alone, and so gets a full dependency instead.
[[nodiscard]] constexpr bool may_overlap(Start earlier, Start later) noexcept {
  if (later != Start::programmatic && later != Start::early) return false;
  return earlier == Start::ordinary || earlier == later;
}

struct Copy {
  /// The driver stages up to this much ordinary host memory behind a stream's work. For more, it
  /// waits for room.
  static constexpr std::size_t most_staged_by_driver = std::size_t{1} << 20U;

  /// Whether the driver waits for the stream's earlier work inside the call that makes this copy.
  /// That wait holds up other threads, so Tenure waits first.
  [[nodiscard]] inline bool waits_in_driver() const noexcept {
    return blocks || (reads_at_once && bytes > most_staged_by_driver);
  }

  void* to;
  const void* from;
  std::size_t bytes;
  /// The source is ordinary host memory, which the driver reads before it returns.
  bool reads_at_once = false;
  /// The driver returns only when the copy, and so the stream's earlier work, has ended.
  bool blocks = false;
  /// The native handles of two GPUs, if the copy is between them and the stream's GPU cannot reach
  /// one side.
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

/// A call that was given to `invoke`. The call's work depends only on the function and the
/// arguments.
struct Invocation {
  /// Identifies the function.
  std::uintptr_t function;
  /// The arguments, after they have been checked and converted.
  std::span<const Argument> arguments;
  /// The work may also use memory that no argument leads to.
  bool has_hidden_accesses = false;
  /// The call's work, if a batch has captured it. Only the batch's recorder knows the type.
  std::shared_ptr<void> captured{};
};

/// Another library's work, such as a collective, which `enqueue` puts on the native stream.
struct Foreign {
  /// Wraps `function`, which takes the native stream and must outlive the result.
  template <class Function>
  [[nodiscard]] static Foreign of(Function& function) noexcept {
    return {[](void* context, void* stream) { (*static_cast<Function*>(context))(stream); },
            const_cast<void*>(static_cast<const void*>(std::addressof(function)))};
  }

  /// Queues nothing, but stands for work that others have queued, or are about to queue.
  [[nodiscard]] static inline Foreign mark() noexcept {
    return {[](void* /*context*/, void* /*stream*/) {}, nullptr};
  }
  [[nodiscard]] inline bool is_mark() const noexcept { return context == nullptr; }

  void (*enqueue)(void* context, void* stream);
  void* context;
  /// Null unless the work comes from `invoke`.
  const Invocation* invocation = nullptr;
};

/// A replay of `graph`, which is the command's only access.
struct Replay {
  using Mutex = detail::Mutex<detail::Lock::executable>;

  const Launchable* graph;
  /// Locked from `launch` until the graph is stamped, because an update of the graph passes its
  /// stamps to the owners that it replaces.
  Mutex* unchanged;
  Foreign launch;
};

/// One operation and the owners that it uses. It is built where the arguments are checked, and is
/// valid for one call of `submit`.
struct Command {
  template <class Operation>
  [[nodiscard]] const Operation* as() const noexcept {
    return std::get_if<Operation>(&operation);
  }

  std::variant<Nothing, Launch, Copy, Fill, Call, Record, Wait, Foreign, Replay> operation;
  std::span<const Access> accesses{};
};

/// A receiver of commands: a stream, or a position in a graph.
class Sink {
 public:
  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  virtual void submit(const Command& command) = 0;
  /// Whether the command becomes a node whose values may change later, while its type cannot. A
  /// fill then uses a kernel if any value of its type would need one.
  [[nodiscard]] virtual bool makes_lasting_node() = 0;

 protected:
  inline explicit Sink(Device& device) noexcept : device_(device) {}
  ~Sink() = default;

 private:
  Device& device_;
};

}  // namespace backend
}  // namespace tenure
