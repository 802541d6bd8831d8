/// Commands as nodes: their parameters in the driver's terms, and the copy that a node keeps.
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

/// These point into the command.
CUgraphNodeParams params_of(const backend::Command& command, CUcontext context);
CUDA_KERNEL_NODE_PARAMS params_of(const backend::Launch& launch) noexcept;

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
  /// Null unless it is a launch.
  [[nodiscard]] inline backend::Kernel* kernel() const noexcept {
    const bool launch = block_ != nullptr && block_->attributes.launch;
    return launch ? static_cast<backend::Kernel*>(handles()->owner()) : nullptr;
  }
  [[nodiscard]] inline bool has_priority() const noexcept {
    return block_ != nullptr && block_->attributes.has_priority;
  }

  /// Throws unless the command can take this content's place in a node of that type.
  void check_change(NodeType type, const backend::Command& command) const;
  /// Throws unless this is a launch that can take the argument.
  void check_change(std::size_t index, const backend::Argument& argument) const;

  // Changes in place, which cannot fail and touch only the handles that differ.

  [[nodiscard]] bool has_room_for(const backend::Command& command) const noexcept;
  /// One that `check_change` accepts.
  void assign(const backend::Command& command) noexcept;
  /// Those of one argument of a launch.
  [[nodiscard]] std::span<const Handle> owners(std::size_t index) const noexcept;
  [[nodiscard]] bool has_room_for(std::size_t index,
                                  const backend::Argument& argument) const noexcept;
  void assign(std::size_t index, const backend::Argument& argument) noexcept;

  /// `set_node` with this launch, but with `argument` at `index`.
  void apply(CUgraphExec executable, CUgraphNode node, std::size_t index,
             const backend::Argument& argument) const;

 private:
  struct Attributes {
    std::uint32_t cluster[3]{};
    int priority = 0;
    bool launch = false;
    bool has_priority = false;
    bool cooperative = false;
    bool programmatic = false;

    bool operator==(const Attributes&) const = default;
  };

  /// The handles follow it, then a `Saved` for each argument, then the words of the values.
  struct Header {
    std::uint32_t owners = 0;
    std::uint32_t arguments = 0;
    std::uint64_t words = 0;
    unsigned shape[7]{};  // Grid, block and shared bytes.
    Attributes attributes{};
  };

  struct Saved {
    std::uint32_t first_word = 0;
    /// Where its owners end. They begin where the previous argument's end.
    std::uint32_t owners_end = 0;
  };

  /// With empty handles.
  explicit Content(const Header& header);
  void destroy() noexcept;
  static std::size_t bytes_of(const Header& header) noexcept;
  static Header header_of(const backend::Command& command) noexcept;
  static Attributes attributes_of(const LaunchOptions& options) noexcept;

  [[nodiscard]] inline Handle* handles() const noexcept {
    return reinterpret_cast<Handle*>(block_ + 1);
  }
  [[nodiscard]] inline Saved* saved() const noexcept {
    return reinterpret_cast<Saved*>(handles() + block_->owners);
  }
  [[nodiscard]] inline std::uint64_t* words() const noexcept {
    return reinterpret_cast<std::uint64_t*>(saved() + block_->arguments);
  }

  Header* block_ = nullptr;
};

}  // namespace tenure::cuda
