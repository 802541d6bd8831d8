/// The values that describe a tensor: shapes, dtypes, places and layouts.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "modules/support/text.hpp"
module tenure.tensor;

namespace tenure {

std::int64_t* Dims::allocate(std::size_t size) {
  if (size > max_rank) throw UsageError(text("rank {} is past the limit of {}", size, max_rank));
  return new std::int64_t[size]{};
}

std::string to_string(const Dims& dims) {
  std::string list;
  for (const std::int64_t value : dims) list += text("{}{}", list.empty() ? "" : ", ", value);
  return "[" + list + "]";
}

namespace {

struct Family {
  std::string_view name;
  /// The width that the name implies, or zero if the width is written after the name.
  std::uint8_t bits;
};

/// In the order of `DType::Code`.
constexpr std::array<Family, 18> families{{{"int", 0},
                                           {"uint", 0},
                                           {"float", 0},
                                           {"opaque", 0},
                                           {"bfloat", 0},
                                           {"complex", 0},
                                           {"bool", 8},
                                           {"float8_e3m4", 8},
                                           {"float8_e4m3", 8},
                                           {"float8_e4m3b11fnuz", 8},
                                           {"float8_e4m3fn", 8},
                                           {"float8_e4m3fnuz", 8},
                                           {"float8_e5m2", 8},
                                           {"float8_e5m2fnuz", 8},
                                           {"float8_e8m0fnu", 8},
                                           {"float6_e2m3fn", 6},
                                           {"float6_e3m2fn", 6},
                                           {"float4_e2m1fn", 4}}};

bool take(std::string_view& rest, std::string_view prefix) {
  if (!rest.starts_with(prefix)) return false;
  rest.remove_prefix(prefix.size());
  return true;
}

template <class Number>
void take_number(std::string_view& rest, Number& number) {
  rest.remove_prefix(std::from_chars(rest.begin(), rest.end(), number).ptr - rest.begin());
}

}  // namespace

std::string to_string(DType dtype) {
  if (dtype.bits == 0) return "unknown";
  const auto index = static_cast<std::size_t>(dtype.code);
  if (index >= families.size()) return text("code{}_{}", index, dtype.bits);
  std::string name(families[index].name);
  if (families[index].bits != dtype.bits) name += std::to_string(dtype.bits);
  if (dtype.lanes != 1) name += text("x{}", dtype.lanes);
  if (dtype.storage_bits() != dtype.bits * dtype.lanes) name += "_padded";
  return name;
}

DType DType::parse(std::string_view name) {
  for (std::size_t index = 0; index < families.size(); ++index) {
    std::string_view rest = name;
    if (!take(rest, families[index].name)) continue;
    DType dtype{.code = static_cast<Code>(index), .bits = families[index].bits};
    take_number(rest, dtype.bits);
    if (take(rest, "x")) take_number(rest, dtype.lanes);
    dtype.padded = take(rest, "_padded");
    if (dtype.bits != 0 && dtype.lanes != 0 && to_string(dtype) == name) return dtype;
  }
  throw UsageError(
      text("unknown dtype '{}': write it as in float32, bfloat16, int8x4 or float8_e4m3fn", name));
}

}  // namespace tenure

std::string tenure::to_string(Place place) {
  switch (place.space) {
    case Space::pinned:
      return "pinned";
    case Space::cuda:
      return text("cuda:{}", place.ordinal);
    case Space::managed:
      return text("managed:{}", place.ordinal);
    case Space::host:
      break;
  }
  return "host";
}

tenure::Place tenure::Place::parse(std::string_view name) {
  const std::string_view digits = name.substr(name.find(':') + 1);
  for (const Space each : {Space::host, Space::pinned, Space::cuda, Space::managed}) {
    Place place{.space = each};
    if (each == Space::cuda || each == Space::managed) {
      std::from_chars(digits.begin(), digits.end(), place.ordinal);
    }
    if (place.ordinal >= 0 && to_string(place) == name) return place;
  }
  throw UsageError(text("'{}' is not a place; write host, pinned, cuda:0 or managed:0", name));
}

namespace tenure {
namespace {

constexpr auto last_code = DType::Code::float4_e2m1fn;

bool has_right_width(DType dtype) noexcept {
  if (dtype.code <= DType::Code::boolean) return dtype.bits != 0;
  if (dtype.code <= DType::Code::float8_e8m0fnu) return dtype.bits == 8;
  return dtype.bits == (dtype.code == last_code ? 4 : 6);
}

bool is_valid(DType dtype) noexcept {
  return dtype.code <= last_code && dtype.lanes != 0 && has_right_width(dtype);
}

/// Throws the reason why a layout is not valid. It is out of line, to keep the fast path small.
[[noreturn]] void refuse(DType dtype, const Dims& shape, const Dims& strides) {
  if (!is_valid(dtype)) {
    throw UsageError(text("dtype with code {}, {} bits and {} lanes is not a valid type",
                          static_cast<int>(dtype.code), dtype.bits, dtype.lanes));
  }
  if (shape.size() != strides.size()) {
    throw UsageError(
        text("shape {} and strides {} differ in rank", to_string(shape), to_string(strides)));
  }
  if (std::ranges::any_of(shape, [](std::int64_t extent) { return extent < 0; })) {
    throw UsageError(text("shape {} has a negative extent", to_string(shape)));
  }
  throw UsageError(text("shape {} with strides {} is too large: its size overflows 63 bits",
                        to_string(shape), to_string(strides)));
}

}  // namespace

Layout::Layout() noexcept : shape_(0), strides_(1) {}

Layout::Layout(Dims shape, DType dtype)
    : shape_(std::move(shape)), strides_(Dims::zeros(shape_.size())), dtype_(dtype) {
  std::int64_t stride = 1;
  for (std::size_t axis = shape_.size(); axis-- > 0;) {
    strides_[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(shape_[axis], 1), &stride)) {
      refuse(dtype_, shape_, strides_);
    }
  }
  measure();
}

void Layout::set_axis(std::size_t axis, std::int64_t extent, std::int64_t stride) {
  shape_[axis] = extent;
  strides_[axis] = stride;
  contiguous_ = true;
  size_ = lowest_byte_ = 0;
  span_bytes_ = 0;
  measure_any();
}

void Layout::measure_any() {
  if (shape_.size() != strides_.size() || !is_valid(dtype_)) refuse(dtype_, shape_, strides_);
  const std::int64_t* shape = shape_.data();
  const std::int64_t* strides = strides_.data();
  std::int64_t size = 1;
  bool overflow = false;
  bool contiguous = true;
  for (std::size_t axis = shape_.size(); axis-- > 0;) {
    if (shape[axis] <= 0) {
      if (std::ranges::min(shape_) < 0) refuse(dtype_, shape_, strides_);
      return;
    }
    if (strides[axis] != size && shape[axis] != 1) contiguous = false;
    if (__builtin_mul_overflow(size, shape[axis], &size)) overflow = true;
  }

  // Offsets are in elements, then in bits, since an element need not be whole bytes.
  std::int64_t low = 0;
  std::int64_t high = size;
  if (!contiguous) {
    high = 1;
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      std::int64_t reach = 0;
      overflow |= __builtin_mul_overflow(shape[axis] - 1, strides[axis], &reach);
      std::int64_t& side = reach < 0 ? low : high;
      overflow |= __builtin_add_overflow(side, reach, &side);
    }
  }
  std::int64_t span = 0;
  overflow |= __builtin_mul_overflow(low, dtype_.storage_bits(), &low);
  overflow |= __builtin_mul_overflow(high, dtype_.storage_bits(), &high);
  overflow |= __builtin_sub_overflow(high, low, &span);
  if (overflow) refuse(dtype_, shape_, strides_);

  size_ = size;
  contiguous_ = contiguous;
  lowest_byte_ = low >> 3;
  span_bytes_ = static_cast<std::size_t>(((high - 1) >> 3) + 1 - lowest_byte_);
}

bool Layout::is_column_major() const noexcept {
  if (size_ == 0) return true;
  std::int64_t stride = 1;
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    if (shape_[axis] != 1 && strides_[axis] != stride) return false;
    stride *= shape_[axis];
  }
  return true;
}

}  // namespace tenure
