module;
#include <cstddef>
#include <cstdint>
#include <utility>
export module tenure.tensor:layout;

import :dims;
import :dtype;

export namespace tenure {

class Tensor;

/// A dtype, a shape and strides, in elements, that have been checked: no extent is negative and no
/// offset overflows. The constructors throw `UsageError`, naming the field.
class Layout {
 public:
  /// One axis with no elements.
  Layout() noexcept;
  /// Row-major.
  Layout(Dims shape, DType dtype);
  /// Strides may be negative or zero. Each of `shape` and `strides` is anything that makes a
  /// `Dims`.
  template <class Shape = Dims, class Strides = Dims>
  [[gnu::always_inline]] inline Layout(Shape&& shape, Strides&& strides, DType dtype)
      : shape_(std::forward<Shape>(shape)),
        strides_(std::forward<Strides>(strides)),
        dtype_(dtype) {
    measure();
  }

  [[nodiscard]] inline DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] inline const Dims& shape() const noexcept { return shape_; }
  [[nodiscard]] inline const Dims& strides() const noexcept { return strides_; }
  /// The number of elements.
  [[nodiscard]] inline std::int64_t size() const noexcept { return size_; }
  /// Row-major with no gaps. Axes of one element, and layouts with none, have no say.
  [[nodiscard]] inline bool is_contiguous() const noexcept { return contiguous_; }
  [[nodiscard]] bool is_column_major() const noexcept;

  /// The offset of the lowest byte from the first element. Negative strides make it negative.
  [[nodiscard]] inline std::int64_t lowest_byte() const noexcept { return lowest_byte_; }
  /// From the lowest byte to the highest, gaps included.
  [[nodiscard]] inline std::size_t span_bytes() const noexcept { return span_bytes_; }

 private:
  friend class Tensor;

  /// In place, since copying numbers that were just written would stall.
  void set_axis(std::size_t axis, std::int64_t extent, std::int64_t stride);

  /// The usual layout, of a common type, with elements and in row-major order, takes no call.
  [[gnu::always_inline]] inline void measure() {
    if (shape_.size() != strides_.size() || dtype_.code > DType::Code::boolean)
      return measure_any();
    const std::int64_t* shape = shape_.data();
    const std::int64_t* strides = strides_.data();
    std::int64_t size = 1;
    for (std::size_t axis = shape_.size(); axis-- > 0;) {
      if (shape[axis] <= 0 || strides[axis] != size ||
          __builtin_mul_overflow(size, shape[axis], &size)) {
        return measure_any();
      }
    }
    std::int64_t bits = 0;
    if (__builtin_mul_overflow(size, dtype_.storage_bits(), &bits) || bits == 0)
      return measure_any();
    size_ = size;
    span_bytes_ = (static_cast<std::size_t>(bits) + 7) / 8;
  }
  void measure_any();

  Dims shape_;
  Dims strides_;
  DType dtype_;
  bool contiguous_ = true;
  std::int64_t size_ = 0;
  std::int64_t lowest_byte_ = 0;
  std::size_t span_bytes_ = 0;
};

}  // namespace tenure
