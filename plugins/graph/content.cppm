/// Commands as nodes: changing one, and the copy that a node keeps.
module;
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <variant>
export module tenure_cuda.graphs:content;

import tenure.graph;
import tenure_cuda.driver;

export namespace tenure::cuda {

NodeType type_of(const backend::Command& command) noexcept;
NodeType type_of(CUgraphNode node);

/// What the driver asks of a copy node that changes in an executable. It says only "invalid value".
inline constexpr const char* copy_node_rule =
    "in an executable, each side of a copy must stay on its device, and cannot change between "
    "pool, virtual and shareable memory and any other kind";

/// Changes a node: in `executable`, or in its graph if that is null. The context must be current.
void set_node(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& params);
void set_node(CUgraphExec executable, CUgraphNode node, const backend::Command& command,
              CUcontext context);

/// Calls `visit` with each owner of an argument.
template <class Visit>
void for_each_use(const backend::Argument& argument, const Visit& visit) {
  if (argument.owner != nullptr) visit(*argument.owner);
  for (const backend::Use& use : argument.uses) visit(*use.handle.owner());
}

/// What one node holds: its owners and, for a launch, a copy in which one argument can be replaced.
/// It is one allocation, since fresh memory is most of what a node costs.
class Content {
 public:
  inline Content() noexcept = default;
  explicit Content(const backend::Command& command);
  /// A launch with one argument, which has been checked, replaced.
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

  /// In the order of the command's uses: the kernel, each argument's, and what else is retained.
  [[nodiscard]] inline std::span<const Handle> owners() const noexcept {
    return block_ != nullptr ? std::span(handles(), block_->owners) : std::span<Handle>();
  }
  /// What it does to each of those.
  [[nodiscard]] inline std::span<detail::Extent> extents() const noexcept {
    if (block_ == nullptr) return {};
    return {reinterpret_cast<detail::Extent*>(handles() + block_->owners), block_->owners};
  }
  /// Null unless it is a launch.
  [[nodiscard]] inline backend::Kernel* kernel() const noexcept {
    const bool launch = block_ != nullptr && block_->bounds_at != 0;
    return launch ? static_cast<backend::Kernel*>(handles()->owner()) : nullptr;
  }
  [[nodiscard]] inline bool has_priority() const noexcept {
    return block_ != nullptr && block_->attributes.has_priority;
  }

  /// Throws unless the command can take this content's place in a node of that type.
  void check_change(NodeType type, const backend::Command& command) const;
  /// See `detail::converted`.
  [[nodiscard]] inline backend::Argument converted(std::size_t index,
                                                   const backend::Argument& argument,
                                                   detail::Number& room) const noexcept {
    return kernel() != nullptr ? detail::converted(*kernel(), index, argument, room) : argument;
  }
  /// Throws unless this is a launch that can take the argument.
  void check_change(std::size_t index, const backend::Argument& argument) const;

  /// `set_node` with this launch.
  void apply(CUgraphExec executable, CUgraphNode node) const;

  // Changes in place, which touch only the handles that differ.

  [[nodiscard]] bool has_room_for(const backend::Command& command) const noexcept;
  /// One that `check_change` accepts.
  void assign(const backend::Command& command) noexcept;

  /// Those of one argument of a launch.
  [[nodiscard]] inline std::span<const Handle> owners(std::size_t index) const noexcept {
    return {handles() + bounds()[index], handles() + bounds()[index + 1]};
  }
  /// Whether it is a word at most, with as many owners as the one it replaces: none or one.
  [[nodiscard]] bool has_room_for(std::size_t index,
                                  const backend::Argument& argument) const noexcept;
  /// Replaces an argument that there is room for, here and in the executable or in neither.
  void change(CUgraphExec executable, CUgraphNode node, std::size_t index,
              const backend::Argument& argument);

 private:
  struct Attributes {
    std::uint32_t cluster[3]{};
    int priority = 0;
    bool has_priority = false;
    bool cooperative = false;
    bool programmatic = false;
    /// Some other field is set.
    bool any = false;

    bool operator==(const Attributes&) const = default;
  };

  /// The handles follow it, and their extents. For a launch, so do the packed values, a word to
  /// spare, and the bounds: where each argument's handles begin, and where the last one's end.
  struct Header {
    std::uint32_t bytes = 0;  // Of the whole block.
    std::uint32_t owners = 0;
    std::uint32_t values_at = 0;
    std::uint32_t bounds_at = 0;  // Zero unless it is a launch.
    unsigned shape[7]{};          // Grid, block and shared bytes.
    Attributes attributes{};
  };

  /// With empty handles, and zero for the rest. `kernel` is null unless it is a launch.
  Content(std::size_t owners, const backend::Kernel* kernel);
  void destroy() noexcept;
  void describe(std::size_t index, const backend::Argument& argument) noexcept;
  static Attributes attributes_of(const LaunchOptions& options) noexcept;
  void apply_unpacked(CUgraphExec executable, CUgraphNode node) const;
  [[nodiscard]] CUDA_KERNEL_NODE_PARAMS params(void** values, void** packed) const noexcept;

  [[nodiscard]] inline Handle* handles() const noexcept {
    return reinterpret_cast<Handle*>(block_ + 1);
  }
  [[nodiscard]] inline std::byte* values() const noexcept {
    return reinterpret_cast<std::byte*>(block_) + block_->values_at;
  }
  [[nodiscard]] inline std::uint32_t* bounds() const noexcept {
    return reinterpret_cast<std::uint32_t*>(reinterpret_cast<std::byte*>(block_) +
                                            block_->bounds_at);
  }
  [[nodiscard]] inline const backend::Kernel::Description& description() const noexcept {
    return static_cast<backend::Kernel*>(handles()->owner())->description();
  }

  Header* block_ = nullptr;
};

}  // namespace tenure::cuda
