/// Commands as graph nodes: packing a command into a step, adding a step to a graph, patching it
/// into a node, and instantiating the graph. Graphs, captures and batches all use this code.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>
export module tenure_cuda.graphs:step;

import tenure.graph;
import tenure_cuda.driver;

export namespace tenure::cuda {

NodeType type_of(const backend::Command& command) noexcept;
NodeType type_of(CUgraphNode node);

[[nodiscard]] inline CUgraphNodeParams blank_params(CUgraphNodeType type) noexcept {
  CUgraphNodeParams params;
  std::memset(&params, 0, sizeof params);
  params.type = type;
  return params;
}

inline void copy_argument(std::byte* to, const void* from, std::size_t size) noexcept {
  // The common sizes have their own branches, so that they compile to plain moves.
  if (size == 8) {
    std::memcpy(to, from, 8);
  } else if (size == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, size);
  }
}

/// The blocks of a cluster along each axis. All are zero if there is no cluster.
using Cluster = std::array<unsigned, 3>;

[[nodiscard]] inline Cluster narrow(Dim3 size) noexcept {
  return {static_cast<unsigned>(size.x), static_cast<unsigned>(size.y),
          static_cast<unsigned>(size.z)};
}

/// A command's values, with no owners. A launch's arguments follow the step in memory, packed as
/// the kernel takes them. There is no padding, so steps can be compared as bytes.
struct Step {
  /// The launch options that belong to a node or its edges, and so cannot be patched.
  struct Attributes {
    static Attributes of(const backend::Launch& launch) noexcept;
    bool operator==(const Attributes&) const = default;

    Cluster cluster;
    int priority;
    bool has_priority;
    bool cooperative;
    backend::Start start;
    /// The type is not a launch option. It is here to fill the last byte, which would be padding.
    NodeType type;
  };

  /// The part of a step that is expensive or impossible to patch.
  struct Form {
    bool operator==(const Form&) const = default;

    void* function;
    /// The id of the loaded code, which distinguishes the function from an unloaded one that had
    /// the same address.
    std::uint64_t code;
    Attributes attributes;
    /// A fill's width. In a batch, also which sides of a copy are mapped memory, and whether a
    /// kernel has a cluster of its own.
    std::uint32_t operands;
  };

  struct Shape {
    std::array<unsigned, 3> grid;
    std::array<unsigned, 3> block;
    std::size_t shared_bytes;
  };

  /// The values of a copy, a fill, a host call or an event's node.
  struct Operands {
    /// The destination, the `HostCall` or the `CUevent`.
    void* to;
    /// A copy's source address, or a fill's pattern.
    std::uint64_t from;
    /// A copy's bytes, or a fill's elements.
    std::size_t count;
    /// In a batch, the driver's ids of the two allocations. A node is bound to its allocation, so
    /// another allocation at the same address needs a patch.
    std::array<std::uint64_t, 2> allocations;
  };

  /// The size of the command's step, with its arguments. It is a multiple of 8.
  [[nodiscard]] static std::size_t size_for(const backend::Command& command) noexcept;
  /// Packs `command` into `room`, which has `size_for(command)` bytes that are all zero.
  static Step& pack(const backend::Command& command, std::byte* room) noexcept;

  /// The storage that an unpacked command points into.
  struct Unpacked {
    LaunchOptions options;
    std::vector<void*> values;
  };
  /// Rebuilds the launch, copy or fill, with no accesses. A launch's kernel must still exist.
  [[nodiscard]] backend::Command unpack(Unpacked& room);

  [[nodiscard]] inline NodeType type() const noexcept { return form.attributes.type; }
  [[nodiscard]] inline std::byte* arguments() noexcept {
    return reinterpret_cast<std::byte*>(this + 1);
  }
  /// Whether the values and arguments are equal. `other` must have the same form.
  [[nodiscard]] bool has_values_of(const Step& other) const noexcept;

  /// Null unless the step is a launch.
  backend::Kernel* kernel;
  /// The size in bytes, with the arguments: see `size_for`.
  std::size_t size;
  Form form;
  union {
    Shape shape;
    Operands operands;
  };
};

/// The driver's rule for changing a copy node in an executable, for error messages. The driver
/// itself reports only "invalid value".
inline constexpr const char* copy_node_rule =
    "in an executable, each side of a copy must stay on its device, and cannot change between "
    "pool, virtual and shareable memory and any other kind";

// The node's context must be current for `add_node`, `set_attributes` and `patch_node`.

/// Adds a node that depends on `after`. `starts` says how each of those nodes starts. An edge is
/// programmatic where the two kernels may overlap. Call `set_attributes` next.
[[nodiscard]] CUgraphNode add_node(CUgraph graph, Step& step, std::span<const CUgraphNode> after,
                                   std::span<const backend::Start> starts, CUcontext context);
/// Gives a kernel node its cluster, cooperative and priority options.
void set_attributes(CUgraphNode node, const Step& step);
/// Gives a node the step's values: in `executable`, or in the node's graph if that is null.
void patch_node(CUgraphExec executable, CUgraphNode node, Step& step, CUcontext context);

/// The driver builds a fill node of up to this many bytes differently from a larger one. If such a
/// node is later patched into a larger fill of 16-bit values, every replay but the first writes
/// wrong bytes (H100, driver 580).
inline constexpr std::size_t small_fill_bytes = 4096;
static_assert(small_fill_bytes < scratch_bytes);

inline bool is_small(const CUDA_MEMSET_NODE_PARAMS& fill) noexcept {
  return fill.height == 1 && fill.width * fill.elementSize <= small_fill_bytes;
}
CUDA_MEMSET_NODE_PARAMS fill_params(CUgraphNode node);

/// A fill node and its context, which the driver does not report.
struct FillNode {
  CUgraphNode node;
  CUcontext context;
};

/// Destroys `graph`, which may be null. An error goes to the error handler.
void destroy_graph(CUgraph graph, CUcontext context) noexcept;

/// Owns a `CUgraphExec`. Creating or destroying one can wait for the device.
class NativeExecutable {
 public:
  /// Instantiates `graph` so that each of `fills` can later be patched into any other fill.
  NativeExecutable(backend::Gpu& gpu, CUgraph graph, unsigned long long flags,
                   std::span<const FillNode> fills);
  NativeExecutable(const NativeExecutable&) = delete;
  NativeExecutable& operator=(const NativeExecutable&) = delete;
  inline ~NativeExecutable() { destroy(); }

  [[nodiscard]] inline CUgraphExec get() const noexcept { return executable_; }
  /// False if the driver would not resize a fill, so that small fills were instantiated as they
  /// are.
  [[nodiscard]] inline bool fills_can_grow() const noexcept { return fills_can_grow_; }

 private:
  /// Destroys the executable, which the driver allows while it runs. A second call does nothing.
  void destroy() noexcept;

  CUcontext context_;
  CUgraphExec executable_ = nullptr;
  bool fills_can_grow_ = true;
};

/// Calls `visit` with each owner of an argument.
template <class Visit>
void for_each_owner_of(const backend::Argument& argument, const Visit& visit) {
  if (argument.owner != nullptr) visit(*argument.owner);
  for (const backend::Retained& inner : argument.retained) [[unlikely]]
    visit(*inner.handle.owner());
}

/// What one node of a user's graph holds: a step, and a handle and an extent for each access.
///
/// It is one allocation, which a change overwrites in place, since fresh memory is most of what a
/// node costs. An immutable owner for each version of a node would cost more than the driver's
/// call, in allocations and reference counts.
class Content {
 public:
  inline Content() noexcept = default;
  explicit Content(const backend::Command& command);
  /// Copies `launch` with one argument replaced. The argument must have been checked.
  Content(const Content& launch, std::size_t index, const backend::Argument& argument);
  Content(const Content& other);
  inline Content(Content&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  inline Content& operator=(Content other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  inline ~Content() {
    if (block_ != nullptr) destroy();
  }

  [[nodiscard]] bool same_as(const Content& other) const noexcept;

  /// The content must not be empty.
  [[nodiscard]] inline Step& step() const noexcept { return *reinterpret_cast<Step*>(block_ + 1); }
  /// The owners that the node holds, in the order of the command's accesses.
  [[nodiscard]] inline std::span<const Handle> owners() const noexcept {
    return block_ != nullptr ? std::span(handles(), block_->owners) : std::span<Handle>();
  }
  /// The owners of one argument of a launch.
  [[nodiscard]] std::span<const Handle> owners(std::size_t index) const noexcept;
  /// What the node does to each of `owners()`.
  [[nodiscard]] inline std::span<detail::Extent> extents() const noexcept {
    if (block_ == nullptr) return {};
    return {reinterpret_cast<detail::Extent*>(handles() + block_->owners), block_->owners};
  }
  /// Null unless the node is a launch.
  [[nodiscard]] inline backend::Kernel* kernel() const noexcept {
    return block_ != nullptr ? step().kernel : nullptr;
  }
  [[nodiscard]] inline bool has_priority() const noexcept {
    return block_ != nullptr && step().form.attributes.has_priority;
  }

  /// Throws unless the command can take this content's place in a node of that type.
  void check_change(NodeType type, const backend::Command& command) const;
  /// Throws unless this is a launch that can take the argument. See `backend::check_argument`.
  void check_change(std::size_t index, backend::Argument& argument, detail::Number& room) const;

  // These change the content in place, and touch only the handles that differ. Each `change`
  // updates both the content and the executable's node, or neither.

  [[nodiscard]] bool has_room_for(const backend::Command& command) const noexcept;
  void change(CUgraphExec executable, CUgraphNode node, const backend::Command& command,
              CUcontext context);
  /// Whether the argument has at most 8 bytes, and as many owners as `replaced`: none or one.
  [[nodiscard]] static bool has_room_for(std::span<const Handle> replaced,
                                         const backend::Argument& argument) noexcept;
  /// `replaced` is `owners(index)`.
  void change(CUgraphExec executable, CUgraphNode node, std::size_t index,
              std::span<const Handle> replaced, const backend::Argument& argument);

 private:
  /// The step follows the header, and then come the handles and their extents.
  struct Header {
    /// The size of the whole block.
    std::uint32_t bytes;
    std::uint32_t owners;
  };

  /// Allocates a block that has the step's size set, empty handles, and zero elsewhere.
  Content(std::size_t owners, std::size_t step_bytes);
  void destroy() noexcept;
  void hold(std::size_t position, const backend::Access& access) noexcept;

  [[nodiscard]] inline Handle* handles() const noexcept {
    return reinterpret_cast<Handle*>(reinterpret_cast<std::byte*>(&step()) + step().size);
  }

  Header* block_ = nullptr;
};

}  // namespace tenure::cuda
