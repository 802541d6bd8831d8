/// How elements lie in memory, and where that memory is.
module;
#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
export module tenure.tensor:layout;

import :dtype;

export namespace tenure {

/// The largest number of axes that a tensor can have.
inline constexpr std::size_t max_rank = 64;

/// A list with one integer for each axis: a shape, strides, an index or a list of axes.
///
/// Write `{rows, columns}` with any mix of integer types, or pass a range. Up to six values are
/// stored without allocating.
///
/// ```cpp
/// tenure::Dims shape{n, 3};
/// tenure::Dims same = std::vector<int>{n, 3};
/// std::int64_t rows = shape[0];
/// ```
class Dims {
 public:
  /// The type of each value.
  using value_type = std::int64_t;
  /// The type that `begin` and `end` return.
  using const_iterator = const std::int64_t*;

  /// Makes an empty list, which is the shape of a scalar.
  inline Dims() noexcept = default;

  /// Makes a list of the given integers. A single integer makes a list of one value.
  ///
  /// @throws UsageError if there are more than `max_rank` values.
  template <std::integral... Integers>
    requires(sizeof...(Integers) > 0)
  Dims(Integers... values) {
    std::int64_t* next = make_room(sizeof...(values));
    ((*next++ = static_cast<std::int64_t>(values)), ...);
  }

  /// Copies a range of integers.
  ///
  /// @throws UsageError if there are more than `max_rank` values.
  template <std::ranges::sized_range Range>
    requires(!std::same_as<Range, Dims> && std::integral<std::ranges::range_value_t<Range>>)
  Dims(const Range& values) {
    std::int64_t* next = make_room(std::ranges::size(values));
    auto value = std::ranges::begin(values);
    if (size_ > inline_rank) {
      for (std::size_t i = 0; i < size_; ++i, ++value) next[i] = static_cast<std::int64_t>(*value);
      return;
    }
    // A fixed count unrolls, where the compiler would otherwise call memmove for a few words.
    [&]<std::size_t... I>(std::size_t size, std::index_sequence<I...>) {
      (void)((I < size && (storage_.local[I] = static_cast<std::int64_t>(*value++), true)) && ...);
    }(size_, std::make_index_sequence<inline_rank>());
  }

  /// Returns a list of `size` zeros.
  ///
  /// @throws UsageError if `size` is more than `max_rank`.
  static inline Dims zeros(std::size_t size) {
    Dims dims;
    dims.make_room(size);
    return dims;
  }

  /// Copies `other`. Throws nothing.
  inline Dims(const Dims& other) : size_(other.size_), storage_(other.storage_) {
    if (size_ > inline_rank) std::ranges::copy(other, make_room(size_));
  }
  /// Takes the values of `other`, which is left empty.
  inline Dims(Dims&& other) noexcept
      : size_(std::exchange(other.size_, 0)), storage_(other.storage_) {}
  /// Replaces the values with those of `other`.
  inline Dims& operator=(Dims other) noexcept {
    std::swap(size_, other.size_);
    std::swap(storage_, other.storage_);
    return *this;
  }
  /// Frees the storage of a list that has more than six values.
  inline ~Dims() {
    if (size_ > inline_rank) delete[] storage_.heap;
  }

  /// Returns the number of values.
  [[nodiscard]] inline std::size_t size() const noexcept { return size_; }
  /// Returns whether the list has no values.
  [[nodiscard]] inline bool empty() const noexcept { return size_ == 0; }
  /// Returns the address of the values, which are contiguous.
  [[nodiscard]] inline const std::int64_t* data() const noexcept {
    return size_ > inline_rank ? storage_.heap : storage_.local;
  }
  /// Returns the address of the values, for writing.
  [[nodiscard]] inline std::int64_t* data() noexcept {
    return size_ > inline_rank ? storage_.heap : storage_.local;
  }
  /// Returns an iterator to the first value.
  [[nodiscard]] inline const std::int64_t* begin() const noexcept { return data(); }
  /// Returns an iterator past the last value.
  [[nodiscard]] inline const std::int64_t* end() const noexcept { return data() + size_; }
  /// Returns the value for `axis`, which must be less than `size()`. The index is not checked.
  inline std::int64_t operator[](std::size_t axis) const noexcept { return data()[axis]; }
  /// Returns a reference to the value for `axis`. The index is not checked.
  inline std::int64_t& operator[](std::size_t axis) noexcept { return data()[axis]; }

  /// Returns whether two lists have the same length and values.
  friend inline bool operator==(const Dims& a, const Dims& b) noexcept {
    // The predicate makes this a loop, which for a few words is faster than a call of memcmp.
    return std::ranges::equal(a, b, [](std::int64_t x, std::int64_t y) { return x == y; });
  }

 private:
  static constexpr std::size_t inline_rank = 6;

  inline std::int64_t* make_room(std::size_t size) {
    if (size > inline_rank) storage_.heap = allocate(size);
    size_ = size;
    return data();
  }
  static std::int64_t* allocate(std::size_t size);

  std::size_t size_ = 0;
  union Storage {
    std::int64_t local[inline_rank];
    std::int64_t* heap;
  } storage_{};
};

/// Formats a list as in `[2, 3]`. Throws nothing.
std::string to_string(const Dims& dims);

class Tensor;

/// How a tensor's elements lie in memory: a dtype, a shape, and strides in elements.
///
/// A layout is checked when it is made, so no extent is negative and no offset overflows.
///
/// ```cpp
/// tenure::Layout row_major({2, 3}, tenure::dtype::float32);
/// tenure::Layout column_major({2, 3}, {1, 2}, tenure::dtype::float32);
/// tenure::Tensor matrix = buffer.view(column_major);
/// ```
class Layout {
 public:
  /// Makes a layout with the shape `[0]` and the unknown dtype.
  Layout() noexcept;
  /// Makes a row-major layout with no gaps.
  ///
  /// @throws UsageError if the dtype is not valid, an extent is negative, or the size in bits
  /// overflows 63 bits.
  Layout(Dims shape, DType dtype);
  /// Makes a layout with the given strides, which are in elements and may be negative or zero.
  /// `shape` and `strides` are each anything that converts to `Dims`.
  ///
  /// @throws UsageError if the dtype is not valid, the ranks differ or exceed `max_rank`, an extent
  /// is negative, or an offset in bits overflows 63 bits.
  template <class Shape = Dims, class Strides = Dims>
  [[gnu::always_inline]] inline Layout(Shape&& shape, Strides&& strides, DType dtype)
      : shape_(std::forward<Shape>(shape)),
        strides_(std::forward<Strides>(strides)),
        dtype_(dtype) {
    measure();
  }

  /// Returns the type of the elements.
  [[nodiscard]] inline DType dtype() const noexcept { return dtype_; }
  /// Returns the number of elements along each axis.
  [[nodiscard]] inline const Dims& shape() const noexcept { return shape_; }
  /// Returns the distance between neighbours along each axis, in elements.
  [[nodiscard]] inline const Dims& strides() const noexcept { return strides_; }
  /// Returns the number of elements.
  [[nodiscard]] inline std::int64_t size() const noexcept { return size_; }
  /// Returns whether the elements are in row-major order with no gaps. The stride of an axis with
  /// one element is ignored, and a layout with no elements is contiguous.
  [[nodiscard]] inline bool is_contiguous() const noexcept { return contiguous_; }
  /// Returns whether the elements are in column-major order with no gaps. The stride of an axis
  /// with one element is ignored, and a layout with no elements counts as column-major.
  [[nodiscard]] bool is_column_major() const noexcept;

  /// Returns the offset of the lowest byte from the first element. It is zero unless a stride is
  /// negative.
  [[nodiscard]] inline std::int64_t lowest_byte() const noexcept { return lowest_byte_; }
  /// Returns the number of bytes from the lowest to the highest, gaps included.
  [[nodiscard]] inline std::size_t span_bytes() const noexcept { return span_bytes_; }

 private:
  friend class Tensor;

  /// Changes one axis in place, since copying numbers that were just written would stall the CPU.
  void set_axis(std::size_t axis, std::int64_t extent, std::int64_t stride);

  /// Checks the layout and computes its size. The usual case needs no function call: a common
  /// dtype, at least one element, and row-major order.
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

/// A kind of memory, which decides whether the host and kernels can reach it.
enum class Space : std::uint8_t {
  /// Ordinary host memory, which kernels cannot reach.
  host,
  /// Page-locked host memory, which the host and every device can reach.
  pinned,
  /// Memory of one CUDA device.
  cuda,
  /// CUDA managed memory, which migrates between the host and devices.
  managed,
};

/// Where memory is: its kind and, for GPU memory, its device. A `Device` converts to the place of
/// its own memory.
struct Place {
  /// The kind of memory.
  Space space = Space::host;
  /// The number of the CUDA device, for `Space::cuda` and `Space::managed`. Otherwise zero.
  int ordinal = 0;

  /// Parses a name that `to_string` writes, such as `host` or `cuda:0`. It does not check that the
  /// device exists.
  ///
  /// @throws UsageError if the name is not that of a place.
  static Place parse(std::string_view name);

  /// Returns whether host code can read and write the memory, which is true of all but
  /// `Space::cuda`.
  [[nodiscard]] constexpr bool host_can_reach() const noexcept { return space != Space::cuda; }
  /// Returns whether two places have the same kind of memory and the same device.
  friend constexpr bool operator==(Place a, Place b) noexcept {
    return a.space == b.space && a.ordinal == b.ordinal;
  }
};

/// Returns a place's name: `host`, `pinned`, `cuda:0` or `managed:0`. Throws nothing.
std::string to_string(Place place);

}  // namespace tenure
