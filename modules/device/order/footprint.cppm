module;
#include <array>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/device/order/access.hpp"
module tenure.device:footprint;

import tenure.tensor;
import :arguments;
import :backend.code;
import :command;
import :order;

namespace tenure::detail {

/// All the memory that one enqueue uses.
class Footprint {
 public:
  /// With `exact`, it also gives what only the race check needs.
  Footprint(const backend::Command& command, bool exact);
  Footprint(Owner& executable, std::span<const NodeUse> uses, bool exact);
  /// For an export. Nothing says what its consumer does, so the check leaves it out.
  Footprint(const Tensor& tensor, bool exact);

  /// Each is the whole span of a use.
  [[nodiscard]] inline std::span<const order::Access> spans() const noexcept { return spans_; }
  /// With layouts and names, and without what is not known well enough.
  [[nodiscard]] inline std::span<const order::Access> exact() const noexcept { return exact_; }
  /// The owners that it names, and those that it reaches through groups and the like.
  [[nodiscard]] inline std::span<Owner* const> named() const noexcept { return named_; }
  [[nodiscard]] inline std::span<const Handle> reached() const noexcept { return reached_; }
  /// The events that it records.
  [[nodiscard]] inline std::span<Owner* const> recorded() const noexcept { return recorded_; }

  /// Null for a replay or an export.
  const backend::Command* const command = nullptr;
  const bool is_exact;
  const bool is_replay = false;

 private:
  void add(Owner& owner, Extent extent, const Layout* layout, const backend::Kernel* kernel);
  void add_range(Owner& owner, const Extent& extent, const Layout* layout);
  Owner& lasting_holder(Owner& owner, const void* address);
  void add_held(Owner& owner, Extent extent, bool only_kept);
  void begin_launch(const backend::Kernel& kernel) noexcept;
  void end_launch();
  void add_held_kernel(const backend::Kernel& kernel, Mode mode);
  void add_variables(const backend::Kernel& kernel, bool may_write,
                     std::span<const MemoryRange> only_read);

  std::shared_ptr<const std::string> title_;
  Owner* only_named_ = nullptr;
  std::span<Owner* const> named_;
  std::vector<Handle> reached_;
  std::vector<Owner*> recorded_;
  std::set<std::pair<const Owner*, Mode>> seen_;
  /// So that a usual command allocates nothing. GCC refuses Boost's small vector in a partition.
  static constexpr std::size_t usual_uses = 16;
  alignas(order::Access) std::array<std::byte, usual_uses * sizeof(order::Access)> room_;
  std::pmr::monotonic_buffer_resource arena_{room_.data(), room_.size()};
  std::pmr::vector<order::Access> spans_{&arena_};
  std::vector<order::Access> exact_;

  // Of the launch that is being added, if its kernel uses variables.

  const backend::Kernel* launched_ = nullptr;
  /// `reads` has named the kernel itself.
  bool writes_no_variable_ = false;
  /// The memory that `reads` has named.
  std::vector<MemoryRange> said_reads_;
};

}  // namespace tenure::detail
