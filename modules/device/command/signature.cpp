/// Parses a signature from text.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {
namespace {

using std::string_view;

constexpr auto spellings = std::to_array<std::pair<string_view, DType>>({
    {"void", {}},
    {"char", dtype_of<char>},
    {"signed char", dtype::int8},
    {"unsigned char", dtype::uint8},
    {"short", dtype::int16},
    {"unsigned short", dtype::uint16},
    {"int", dtype::int32},
    {"unsigned", dtype::uint32},
    {"unsigned int", dtype::uint32},
    {"long", dtype::int64},
    {"unsigned long", dtype::uint64},
    {"long long", dtype::int64},
    {"unsigned long long", dtype::uint64},
    {"size_t", dtype::uint64},
    {"half", dtype::float16},
    {"__half", dtype::float16},
    {"__nv_bfloat16", dtype::bfloat16},
    {"__nv_fp8_e4m3", {.code = DType::Code::float8_e4m3fn, .bits = 8}},
    {"__nv_fp8_e5m2", {.code = DType::Code::float8_e5m2, .bits = 8}},
    {"float", dtype::float32},
    {"double", dtype::float64},
});

string_view trimmed(string_view words) {
  const std::size_t first = words.find_first_not_of(" \t\n");
  if (first == string_view::npos) return {};
  return words.substr(first, words.find_last_not_of(" \t\n") + 1 - first);
}

/// Removes `before` and `after` from the ends, if both are there.
bool strip(string_view& words, string_view before, string_view after = "") {
  if (words.size() < before.size() + after.size() || !words.starts_with(before) ||
      !words.ends_with(after)) {
    return false;
  }
  words = trimmed(words.substr(before.size(), words.size() - before.size() - after.size()));
  return true;
}

std::size_t number(string_view digits, std::size_t largest) {
  std::size_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end() || value > largest) {
    throw UsageError(text("'{}' is not a number up to {}", digits, largest));
  }
  return value;
}

/// Returns the alignment of an element of `dtype`, or zero if the dtype does not imply one.
std::size_t alignment_of(DType dtype) noexcept {
  const std::size_t bytes = dtype.bits / (dtype.code == DType::Code::complex ? 16U : 8U);
  return std::has_single_bit(bytes) ? bytes : 0;
}

/// Removes "alignas(16)" from the front, and gives the number. Zero if it is not there.
std::size_t take_alignment(string_view& words) {
  constexpr std::size_t largest_alignment = 32768;
  if (!strip(words, "alignas(")) return 0;
  const string_view digits = words.substr(0, words.find(')'));
  const std::size_t alignment = number(digits, largest_alignment);
  if (!std::has_single_bit(alignment)) throw UsageError("an alignment must be a power of two");
  strip(words, digits);
  strip(words, ")");
  return alignment;
}

Parameter of_type(string_view name, Parameter::Form form, std::size_t size) {
  const bool is_memory = form != Parameter::Form::value;
  const std::size_t alignment = is_memory ? take_alignment(name) : 0;
  const bool constant = strip(name, "const ") || strip(name, "", " const");
  strip(name, "std::");
  const auto* known = std::ranges::find(spellings, name, &std::pair<string_view, DType>::first);
  if (known == spellings.end()) strip(name, "", "_t");
  const DType dtype = known != spellings.end() ? known->second : DType::parse(name);
  return {.form = form,
          .dtype = dtype,
          .size = size,
          .writes = !constant && is_memory,
          .alignment = is_memory ? std::max(alignment, alignment_of(dtype)) : 0};
}

Parameter parse_parameter(string_view words) {
  constexpr std::size_t largest_parameter = 32764;
  strip(words, "", "__restrict__");
  strip(words, "tenure::");
  if (strip(words, "", "*")) return of_type(words, Parameter::Form::pointer, sizeof(void*));
  if (strip(words, "byte[", "]")) return {.size = number(words, largest_parameter)};
  if (strip(words, "Strided<", ">")) {
    const std::size_t comma = words.find(',');
    if (comma == string_view::npos) throw UsageError("write it as in Strided<const float, 2>");
    const std::size_t rank = number(trimmed(words.substr(comma + 1)), max_rank);
    return of_type(trimmed(words.substr(0, comma)), Parameter::Form::strided,
                   (1 + 2 * rank) * sizeof(std::int64_t));
  }
  Parameter value = of_type(words, Parameter::Form::value, 0);
  value.size = static_cast<std::size_t>(value.dtype.storage_bits() + 7) / 8;
  if (value.size == 0) throw UsageError("a value cannot be void");
  return value;
}

}  // namespace

Signature::Signature(std::vector<Parameter> parameters) noexcept
    : parameters_(std::move(parameters)) {}

Signature Signature::parse(string_view parameters) {
  std::vector<Parameter> signature;
  if (trimmed(parameters).empty()) return Signature(std::move(signature));
  int depth = 0;
  for (std::size_t begin = 0, end = 0; end <= parameters.size(); ++end) {
    if (end < parameters.size()) {
      if (parameters[end] == '<') ++depth;
      if (parameters[end] == '>') --depth;
      if (parameters[end] != ',' || depth != 0) continue;
    }
    const string_view words = trimmed(parameters.substr(begin, end - begin));
    try {
      signature.push_back(parse_parameter(words));
    } catch (const UsageError& error) {
      throw UsageError(text("parse a signature: parameter {}, '{}', is not a type alone: {}",
                            signature.size(), words, error.what()));
    }
    begin = end + 1;
  }
  return Signature(std::move(signature));
}

}  // namespace tenure
