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

inline constexpr std::size_t max_rank = 64;

/// One number for each axis: a shape, strides, or a list of axes. Write `{rows, columns}` with any
/// integer types, or pass a range. Up to six are held without allocating; more than `max_rank`
/// throws `UsageError`.
class Dims {
 public:
  using value_type = std::int64_t;
  using const_iterator = const std::int64_t*;

  inline Dims() noexcept = default;

  template <std::integral... Integers>
    requires(sizeof...(Integers) > 0)
  Dims(Integers... values) {
    std::int64_t* next = make_room(sizeof...(values));
    ((*next++ = static_cast<std::int64_t>(values)), ...);
  }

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

  static inline Dims zeros(std::size_t size) {
    Dims dims;
    dims.make_room(size);
    return dims;
  }

  inline Dims(const Dims& other) : size_(other.size_), storage_(other.storage_) {
    if (size_ > inline_rank) std::ranges::copy(other, make_room(size_));
  }
  inline Dims(Dims&& other) noexcept
      : size_(std::exchange(other.size_, 0)), storage_(other.storage_) {}
  inline Dims& operator=(Dims other) noexcept {
    std::swap(size_, other.size_);
    std::swap(storage_, other.storage_);
    return *this;
  }
  inline ~Dims() {
    if (size_ > inline_rank) delete[] storage_.heap;
  }

  [[nodiscard]] inline std::size_t size() const noexcept { return size_; }
  [[nodiscard]] inline bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] inline const std::int64_t* data() const noexcept {
    return size_ > inline_rank ? storage_.heap : storage_.local;
  }
  [[nodiscard]] inline std::int64_t* data() noexcept {
    return size_ > inline_rank ? storage_.heap : storage_.local;
  }
  [[nodiscard]] inline const std::int64_t* begin() const noexcept { return data(); }
  [[nodiscard]] inline const std::int64_t* end() const noexcept { return data() + size_; }
  inline std::int64_t operator[](std::size_t axis) const noexcept { return data()[axis]; }
  inline std::int64_t& operator[](std::size_t axis) noexcept { return data()[axis]; }

  friend inline bool operator==(const Dims& a, const Dims& b) noexcept {
    // With a predicate it is a loop, which for a few words beats a call of memcmp.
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

/// "[2, 3]".
std::string to_string(const Dims& dims);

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

/// Where memory is. A `Device` converts to the place of its own memory.
struct Place {
  Space space = Space::host;
  /// The CUDA device, for `cuda` and `managed`. Otherwise zero.
  int ordinal = 0;

  /// The reverse of `to_string`. Throws `UsageError`.
  static Place parse(std::string_view name);

  [[nodiscard]] constexpr bool host_can_reach() const noexcept { return space != Space::cuda; }
  friend constexpr bool operator==(Place a, Place b) noexcept {
    return a.space == b.space && a.ordinal == b.ordinal;
  }
};

/// "host", "pinned", "cuda:0" or "managed:0".
std::string to_string(Place place);

}  // namespace tenure
