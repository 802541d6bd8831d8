module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "modules/support/binary_float.hpp"
module tenure.device;

namespace tenure::detail {
namespace {

using Code = DType::Code;

/// It holds every 64-bit integer and every double exactly.
using Wide = long double;
static_assert(std::numeric_limits<Wide>::digits >= 64 &&
              std::endian::native == std::endian::little);

/// Of one part, if it is complex.
int width_of(DType dtype) noexcept {
  return dtype.code == Code::complex ? dtype.bits / 2 : dtype.bits;
}

bool is_plain(DType dtype, int narrowest) noexcept {
  const int width = width_of(dtype);
  return dtype.lanes == 1 && std::has_single_bit(dtype.bits) && width >= narrowest && width <= 64;
}

bool is_integer(DType dtype) noexcept {
  return is_plain(dtype, 8) &&
         (dtype.code <= Code::unsigned_integer || dtype.code == Code::boolean);
}

bool is_floating(DType dtype) noexcept {
  return is_plain(dtype, 16) && (dtype.code == Code::floating || dtype.code == Code::bfloat ||
                                 dtype.code == Code::complex);
}

support::BinaryFloat format_of(DType dtype) noexcept {
  return support::BinaryFloat(width_of(dtype), dtype.code == Code::bfloat);
}

Wide read(const std::byte* bytes, DType dtype) noexcept {
  const int width = width_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, bytes, width / 8);
  if (is_floating(dtype)) return format_of(dtype).decode(bits);
  if (dtype.code != Code::signed_integer) return static_cast<Wide>(bits);
  return static_cast<Wide>(static_cast<std::int64_t>(bits << (64 - width)) >> (64 - width));
}

std::optional<std::uint64_t> encode(Wide value, DType dtype) noexcept {
  if (is_floating(dtype)) return format_of(dtype).encode(static_cast<double>(value));
  const bool is_signed = dtype.code == Code::signed_integer;
  const int digits = dtype.code == Code::boolean ? 1 : dtype.bits - (is_signed ? 1 : 0);
  const Wide limit = 2 * static_cast<Wide>(std::uint64_t{1} << (digits - 1));
  if (value >= limit || value < (is_signed ? -limit : 0)) return std::nullopt;
  return value < 0 ? static_cast<std::uint64_t>(static_cast<std::int64_t>(value))
                   : static_cast<std::uint64_t>(value);
}

}  // namespace

std::optional<Number> convert(std::span<const std::byte> value, DType from, DType to) noexcept {
  const bool may_convert =
      is_integer(from) ? is_integer(to) || is_floating(to) : is_floating(from) && is_floating(to);
  const bool has_two_parts = from.code == Code::complex;
  if (!may_convert || 8 * value.size() != from.bits ||
      (has_two_parts && to.code != Code::complex)) {
    return std::nullopt;
  }
  Number number{};
  for (int part = 0; part < (has_two_parts ? 2 : 1); ++part) {
    const auto bits = encode(read(&value[part * width_of(from) / 8], from), to);
    if (!bits) return std::nullopt;
    std::memcpy(&number[part * width_of(to) / 8], &*bits, width_of(to) / 8);
  }
  return number;
}

DType dtype_for(DType dtype, Sort sort, DType wanted) noexcept {
  return sort == Sort::half && is_floating(wanted) ? dtype::float16 : dtype;
}

backend::Argument converted(const backend::Kernel& kernel, std::size_t index,
                            const backend::Argument& argument, Number& room) noexcept {
  const std::vector<Parameter>& parameters = kernel.description().parameters;
  if (index >= parameters.size() || argument.form != Parameter::Form::value || argument.as_is) {
    return argument;
  }
  const Parameter& parameter = parameters[index];
  const DType given = dtype_for(argument.dtype, argument.sort, parameter.dtype);
  if (parameter.form != Parameter::Form::value || given == parameter.dtype) return argument;
  // Host code with no half type keeps one's bits in such an integer, so the meaning is unclear.
  if (is_integer(given) && given.bits == 16 && is_floating(parameter.dtype) &&
      parameter.size == 2) {
    return argument;
  }
  const std::span bytes(static_cast<const std::byte*>(argument.value), argument.size);
  const std::optional<Number> number = convert(bytes, given, parameter.dtype);
  if (!number) return argument;
  room = *number;
  return {.value = room.data(),
          .size = parameter.size,
          .dtype = parameter.dtype,
          .form = Parameter::Form::value,
          .uses = argument.uses};
}

}  // namespace tenure::detail
