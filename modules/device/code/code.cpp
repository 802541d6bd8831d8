/// Kernels and their parameters: converting numbers, and the one rule for which arguments suit a
/// parameter of a known type.
module;
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

backend::CodeInfo::CodeInfo(Owner* library, std::vector<KernelSurvey> surveys)
    : library_(library), surveys_(std::move(surveys)) {}

void backend::CodeInfo::set_source(std::shared_ptr<SourceInfo> source) noexcept {
  source_ = std::move(source);
}

std::span<const backend::KernelSurvey> backend::CodeInfo::surveys_of(
    const std::string& kernel) const {
  return std::ranges::equal_range(surveys_, kernel, {}, &KernelSurvey::name);
}

bool backend::CodeInfo::tracks(const std::string& variable) const {
  const auto refers = [&](const KernelSurvey& kernel) {
    return std::ranges::binary_search(kernel.variables, variable);
  };
  return std::ranges::any_of(surveys_, refers) && !(source_ && source_->is_const(variable));
}

void backend::CodeInfo::add_global(const std::string& variable, MemoryRange memory) {
  const bool tracked = tracks(variable);
  const auto is_listed = [&](const Global& each) { return each.memory.address == memory.address; };
  const std::scoped_lock lock(mutex_);
  if (std::ranges::none_of(globals_, is_listed)) globals_.push_back({memory, tracked});
  has_globals_ = true;
}

std::vector<backend::CodeInfo::Global> backend::CodeInfo::globals() const {
  const std::scoped_lock lock(mutex_);
  return globals_;
}

backend::Kernel::Kernel(Kind kind, Handle&& origin, Device& device, Description description)
    : Owner(kind, std::move(origin)), device_(device), description_(std::move(description)) {
  constexpr int first_with_wait = 90;
  description_.never_waits |= description_.ptx_architecture < first_with_wait;
  if (description_.title) return;
  description_.title =
      std::make_shared<std::string>("'" + support::source_name(description_.name) + "'");
}

void* backend::Kernel::native() { return description_.function; }

void backend::Kernel::learn(std::shared_ptr<CodeInfo> library) {
  // In a fatbin the member that runs may be compressed, so take the variables of all the members.
  std::set<std::string> variables;
  for (const KernelSurvey& code : library->surveys_of(description_.name)) {
    const int running =
        code.format == Format::ptx ? description_.ptx_architecture : description_.architecture;
    description_.never_waits |= code.architecture == running && !code.waits;
    description_.starts_early |= code.architecture == running && code.starts_early;
    description_.surveyed = true;
    description_.reads_constants |= code.reads_constants;
    variables.insert(code.variables.begin(), code.variables.end());
  }
  description_.starts_early &= !description_.never_waits;
  for (const std::string& symbol : variables) {
    const MemoryRange memory = library->tracks(symbol) ? find_variable(symbol) : MemoryRange();
    if (memory.bytes != 0) description_.variables.push_back(memory);
    description_.reads_constants |= memory.bytes == 0;
  }
  if (SourceInfo* source = library->source()) {
    if (auto inferred = source->signature_of(description_.name)) assume(std::move(*inferred));
  }
  description_.library = std::move(library);
}

void backend::Kernel::assume(Signature inferred) {
  const std::vector<std::size_t>& sizes = description_.parameter_sizes;
  if (inferred.size() != sizes.size()) return;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (inferred[index].size != sizes[index]) return;
  }
  description_.inferred = std::move(inferred);
  detail::merge_signatures(description_);
}

backend::Library::Library(Kind kind, Handle&& origin, std::vector<KernelSurvey> surveys)
    : Owner(kind, std::move(origin)), info_(std::make_shared<CodeInfo>(this, std::move(surveys))) {}

}  // namespace tenure

namespace tenure::detail {
namespace {

using Code = DType::Code;

/// Encodes and decodes the bits of a float16, bfloat16, float32 or float64.
class BinaryFloat {
 public:
  BinaryFloat(int width, bool is_bfloat) noexcept
      : exponent_bits_(width == 64                ? 11
                       : width == 32 || is_bfloat ? 8
                                                  : 5),
        fraction_bits_(width - 1 - exponent_bits_) {}

  /// The nearest value. Empty if that would be infinite, and `number` is not.
  [[nodiscard]] std::optional<std::uint64_t> encode(double number) const noexcept {
    if (is_double()) return std::bit_cast<std::uint64_t>(number);
    const std::uint64_t sign = std::signbit(number) ? sign_bit() : 0;
    if (std::isnan(number)) return sign | infinity() | one() / 2;
    if (std::isinf(number)) return sign | infinity();
    if (number == 0) return sign;
    const int exponent = std::max(std::ilogb(number), lowest());
    // The leading bit, and any carry out of the rounding, add themselves to the exponent field.
    const std::uint64_t magnitude = static_cast<std::uint64_t>(exponent - lowest()) * one() +
                                    static_cast<std::uint64_t>(std::rint(
                                        std::ldexp(std::abs(number), fraction_bits_ - exponent)));
    if (magnitude >= infinity()) return std::nullopt;
    return sign | magnitude;
  }

  [[nodiscard]] double decode(std::uint64_t bits) const noexcept {
    if (is_double()) return std::bit_cast<double>(bits);
    const std::uint64_t magnitude = bits & (sign_bit() - 1);
    const std::uint64_t steps = std::max<std::uint64_t>(magnitude / one(), 1) - 1;
    double number = std::ldexp(static_cast<double>(magnitude - steps * one()),
                               static_cast<int>(steps) + lowest() - fraction_bits_);
    if (magnitude == infinity()) number = std::numeric_limits<double>::infinity();
    if (magnitude > infinity()) number = std::numeric_limits<double>::quiet_NaN();
    return (bits & sign_bit()) != 0 ? -number : number;
  }

 private:
  [[nodiscard]] bool is_double() const noexcept { return exponent_bits_ == 11; }
  /// The lowest bit of the exponent field.
  [[nodiscard]] std::uint64_t one() const noexcept { return std::uint64_t{1} << fraction_bits_; }
  [[nodiscard]] std::uint64_t sign_bit() const noexcept { return one() << exponent_bits_; }
  [[nodiscard]] std::uint64_t infinity() const noexcept { return sign_bit() - one(); }
  /// The exponent of the smallest normal number.
  [[nodiscard]] int lowest() const noexcept { return 2 - (1 << (exponent_bits_ - 1)); }

  int exponent_bits_;
  int fraction_bits_;
};

/// Holds every 64-bit integer, signed or not.
__extension__ using Whole = __int128;
static_assert(std::endian::native == std::endian::little);

/// Returns the width of a dtype in bits, or the width of one part if it is complex.
int width_of(DType dtype) noexcept {
  return dtype.code == Code::complex ? dtype.bits / 2 : dtype.bits;
}

bool is_plain(DType dtype, int narrowest) noexcept {
  const int width = width_of(dtype);
  return dtype.lanes == 1 && std::has_single_bit(dtype.bits) && width >= narrowest && width <= 64;
}

bool is_whole_number(DType dtype) noexcept {
  return is_plain(dtype, 8) &&
         (dtype.code <= Code::unsigned_integer || dtype.code == Code::boolean);
}

bool is_floating(DType dtype) noexcept {
  return is_plain(dtype, 16) && (dtype.code == Code::floating || dtype.code == Code::bfloat ||
                                 dtype.code == Code::complex);
}

BinaryFloat format_of(DType dtype) noexcept {
  return BinaryFloat(width_of(dtype), dtype.code == Code::bfloat);
}

/// Converts one part of a number, given as its bits. Empty if the value does not fit.
std::optional<std::uint64_t> convert_part(std::uint64_t bits, DType from, DType to) noexcept {
  if (is_floating(from)) return format_of(to).encode(format_of(from).decode(bits));
  const bool is_negative = from.code == Code::signed_integer && bits >> (from.bits - 1) != 0;
  const Whole value = is_negative ? bits - (Whole{1} << from.bits) : bits;
  if (is_floating(to)) return format_of(to).encode(static_cast<double>(value));
  const bool is_signed = to.code == Code::signed_integer;
  const Whole limit = Whole{1} << (to.code == Code::boolean ? 1 : to.bits - (is_signed ? 1 : 0));
  if (value >= limit || value < (is_signed ? -limit : 0)) return std::nullopt;
  return static_cast<std::uint64_t>(value);
}

}  // namespace

std::optional<Number> convert(std::span<const std::byte> value, DType from, DType to) noexcept {
  const bool may_convert = is_whole_number(from) ? is_whole_number(to) || is_floating(to)
                                                 : is_floating(from) && is_floating(to);
  const bool has_two_parts = from.code == Code::complex;
  if (!may_convert || 8 * value.size() != from.bits ||
      (has_two_parts && to.code != Code::complex)) {
    return std::nullopt;
  }
  Number number{};
  for (int part = 0; part < (has_two_parts ? 2 : 1); ++part) {
    std::uint64_t given = 0;
    std::memcpy(&given, &value[part * width_of(from) / 8], width_of(from) / 8);
    const auto bits = convert_part(given, from, to);
    if (!bits) return std::nullopt;
    std::memcpy(&number[part * width_of(to) / 8], &*bits, width_of(to) / 8);
  }
  return number;
}

DType dtype_for(DType dtype, Sort sort, DType wanted) noexcept {
  return sort == Sort::half && is_floating(wanted) ? dtype::float16 : dtype;
}

void convert_argument(const Parameter& parameter, backend::Argument& argument,
                      Number& room) noexcept {
  if (argument.form != Parameter::Form::value || argument.as_is) return;
  const DType given = dtype_for(argument.dtype, argument.sort, parameter.dtype);
  if (parameter.form != Parameter::Form::value || given == parameter.dtype) return;
  // Host code with no half type keeps a half's bits in a 16-bit integer, so such an argument could
  // mean either a number or those bits.
  if (is_whole_number(given) && given.bits == 16 && is_floating(parameter.dtype) &&
      parameter.size == 2) {
    return;
  }
  const std::span bytes(static_cast<const std::byte*>(argument.value), argument.size);
  const std::optional<Number> number = convert(bytes, given, parameter.dtype);
  if (!number) return;
  room = *number;
  argument.value = room.data();
  argument.size = parameter.size;
  argument.dtype = parameter.dtype;
  argument.sort = Sort::unknown;
}

namespace {

using Form = Parameter::Form;

bool is_known(DType dtype) noexcept { return dtype.bits != 0; }
bool is_float_or_double(DType dtype) noexcept {
  return dtype == dtype::float32 || dtype == dtype::float64;
}

bool is_integer(DType dtype) noexcept {
  return is_known(dtype) && dtype.code <= Code::unsigned_integer;
}

/// Whether two known dtypes differ. Integers of one width count as the same, since programs mix
/// them on purpose.
bool differ(DType a, DType b) noexcept {
  return is_known(a) && is_known(b) && a != b &&
         !(is_integer(a) && is_integer(b) && a.bits == b.bits);
}

bool is_byte(DType dtype) noexcept { return is_integer(dtype) && dtype.bits == 8; }

/// A pointer to bytes may point at anything. Elements with no dtype of their own, such as enums,
/// need only the right size.
bool elements_differ(DType given, DType wanted) noexcept {
  return differ(given, wanted) && !is_byte(wanted) &&
         !(given.code == Code::opaque && given.storage_bits() == wanted.storage_bits());
}

std::string show(const Parameter& parameter) {
  std::string type = is_known(parameter.dtype) ? to_string(parameter.dtype) : "a struct";
  if (parameter.form == Form::value) return type;
  return text("{} to {}{}", parameter.form == Form::pointer ? "a pointer" : "a strided view",
              parameter.writes ? "" : "const ", is_known(parameter.dtype) ? type : "elements");
}

// Each `fault_of` function describes an argument that does not suit its parameter, for the error
// message. An empty result means that the argument suits.

std::string fault_of_form(const backend::Argument& argument) {
  if (argument.form != Form::value)
    return argument.form == Form::pointer ? "a pointer" : "a strided tensor";
  return argument.sort == Sort::record ? "a value (a struct, such as an iterator)" : "a value";
}

/// A number that fits has been converted already, so any number of another dtype is a fault.
std::string fault_of_value(const backend::Argument& argument, const Parameter& parameter) {
  const DType given = dtype_for(argument.dtype, argument.sort, parameter.dtype);
  if (is_known(given)) {
    // CUDA's complex types are structs.
    const bool wrong = parameter.is_record ? given.code != Code::complex
                                           : is_known(parameter.dtype) && given != parameter.dtype;
    return wrong ? to_string(given) : "";
  }
  if (!is_float_or_double(parameter.dtype)) return {};
  if (argument.sort == Sort::enumeration) return "an enum";
  return argument.sort == Sort::record ? "a struct" : "";
}

std::string fault_of_memory(const backend::Argument& argument, const Parameter& parameter) {
  if (elements_differ(argument.dtype, parameter.dtype))
    return "memory of " + to_string(argument.dtype);
  if (parameter.writes && argument.memory.read_only && argument.mode != Mode::reads)
    return "read-only";
  const auto address = reinterpret_cast<std::uintptr_t>(argument.address);
  if (parameter.alignment != 0 && address % parameter.alignment != 0) {
    return text("not aligned to {} bytes", parameter.alignment);
  }
  return {};
}

bool misstates(const Parameter& stated, const Parameter& real) noexcept {
  if (stated.form != real.form)
    return is_float_or_double(stated.form == Form::value ? stated.dtype : real.dtype);
  if (stated.form == Form::value) return differ(stated.dtype, real.dtype);
  return (!is_byte(stated.dtype) && elements_differ(stated.dtype, real.dtype)) ||
         (real.writes && !stated.writes);
}

/// The stated parameter, with whatever it leaves open taken from the source.
Parameter merged(Parameter stated, const Parameter& real) noexcept {
  if (stated.form != real.form) return stated;
  if (!is_known(stated.dtype)) {
    stated.dtype = real.dtype;
    stated.is_record = real.is_record;
  }
  stated.alignment = std::max(stated.alignment, real.alignment);
  return stated;
}

}  // namespace

void merge_signatures(backend::Kernel::Description& kernel) {
  const std::optional<Signature>& stated = kernel.signature ? kernel.signature : kernel.inferred;
  const std::optional<Signature>& real = kernel.inferred ? kernel.inferred : kernel.signature;
  kernel.parameters.clear();
  kernel.misstated = false;
  for (std::size_t index = 0; stated && real && index < stated->size(); ++index) {
    kernel.parameters.push_back(merged((*stated)[index], (*real)[index]));
    kernel.misstated |= misstates((*stated)[index], (*real)[index]);
  }
}

std::string mistake_in(const backend::Kernel& kernel, std::size_t index,
                       const backend::Argument& argument) {
  const backend::Kernel::Description& description = kernel.description();
  if (argument.as_is || index >= description.parameters.size()) return {};
  const std::optional<Signature>& stated = description.signature;
  const std::optional<Signature>& real = description.inferred;
  if (stated && real && misstates((*stated)[index], (*real)[index])) {
    return text("its signature has {} for parameter {}, but its source has {}; make them agree",
                show((*stated)[index]), index, show((*real)[index]));
  }
  return mistake_in(description.parameters[index], index, argument);
}

std::string mistake_in(const Parameter& parameter, std::size_t index,
                       const backend::Argument& argument) {
  if (argument.as_is) return {};
  const bool is_value = argument.form == Form::value;
  const std::string fault = argument.form != parameter.form ? fault_of_form(argument)
                            : is_value                      ? fault_of_value(argument, parameter)
                                                            : fault_of_memory(argument, parameter);
  if (fault.empty()) return {};
  const bool are_numbers =
      is_value && parameter.form == Form::value && is_known(argument.dtype) && !parameter.is_record;
  return text("argument {} is {}, but the parameter is {}{}; if that is meant, pass it with as_is",
              index, fault, show(parameter), are_numbers ? ", which it does not fit" : "");
}

}  // namespace tenure::detail
