/// The one rule for which arguments suit a parameter whose type is known.
module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::detail {
namespace {

using Code = DType::Code;
using Form = Parameter::Form;

bool is_known(DType dtype) noexcept { return dtype.bits != 0; }
bool is_integer(DType dtype) noexcept {
  return is_known(dtype) && dtype.code <= Code::unsigned_integer;
}
bool is_floating(DType dtype) noexcept {
  return dtype == dtype::float32 || dtype == dtype::float64;
}

/// Integers of one width are the same bits, and are mixed on purpose.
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

// Each of the next three says what the argument is, if that is wrong for the parameter.

std::string fault_of_form(const backend::Argument& argument) {
  if (argument.form != Form::value)
    return argument.form == Form::pointer ? "a pointer" : "a strided tensor";
  return argument.sort == Sort::record ? "a value (a struct, such as an iterator)" : "a value";
}

/// A number that fits has been converted already.
std::string fault_of_value(const backend::Argument& argument, const Parameter& parameter) {
  const DType given = dtype_for(argument.dtype, argument.sort, parameter.dtype);
  if (is_known(given)) {
    // CUDA's complex types are structs.
    const bool wrong = parameter.is_record ? given.code != Code::complex
                                           : is_known(parameter.dtype) && given != parameter.dtype;
    return wrong ? to_string(given) : "";
  }
  if (!is_floating(parameter.dtype)) return {};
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
    return is_floating(stated.form == Form::value ? stated.dtype : real.dtype);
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
  const Parameter& parameter = description.parameters[index];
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
