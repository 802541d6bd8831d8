/// The arithmetic of strided copies. It knows nothing of devices or owners.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tenure::support {

/// The plan of a copy between two strided views of equal shape. It merges axes, and widens the unit
/// that is moved, as far as both views allow.
class Walk {
 public:
  struct Axis {
    std::int64_t extent;
    std::int64_t to;
    std::int64_t from;
  };

  /// Strides are in elements, and no extent is zero. For a fill, `from` is null and its strides are
  /// zero.
  Walk(void* to, const void* from, std::vector<Axis> axes, std::int64_t element_bits);

  [[nodiscard]] std::byte* to() const noexcept { return to_; }
  [[nodiscard]] const std::byte* from() const noexcept { return from_; }
  /// The size of the unit that is moved: 1, or a power of two from 8 to 128.
  [[nodiscard]] int unit_bits() const noexcept { return unit_bits_; }
  /// The axes, with strides in units, in rising order of the destination's stride. Never empty.
  [[nodiscard]] const std::vector<Axis>& axes() const noexcept { return axes_; }

  /// Whether both views are contiguous whole bytes, in the same order.
  [[nodiscard]] bool is_one_run() const noexcept;
  /// Whether the destination may have an element twice. False if each of its strides is longer than
  /// the span of all the shorter ones, as in any view of an array.
  [[nodiscard]] bool may_write_twice() const noexcept;
  /// Whether the source and the destination share a bit. Also true if a bounded search cannot rule
  /// that out.
  [[nodiscard]] bool may_overlap() const;

  /// Does the copy or fill on the host. `value` is the source of a fill.
  void run(std::span<const std::byte> value) const noexcept;

 private:
  void merge_axes();
  void widen_unit();

  std::byte* to_;
  const std::byte* from_;
  std::vector<Axis> axes_;
  int unit_bits_ = 1;
};

}  // namespace tenure::support
