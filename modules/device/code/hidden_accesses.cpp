/// Finds the commands that may use more memory than Tenure was told of. A parallel batch runs
/// nothing beside them.
module;
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
module tenure.device;

namespace tenure::backend {
namespace {

constexpr std::size_t word = sizeof(void*);

bool holds_address(const Argument& argument, std::uint64_t lowest) noexcept {
  constexpr std::uint64_t highest = std::uint64_t{1} << 57U;
  // In a packed struct a pointer could be anywhere.
  if (argument.size % word != 0) return true;
  for (std::size_t offset = 0; offset < argument.size; offset += word) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(argument.bytes()) + offset, word);
    if (bits >= lowest && bits < highest) return true;
  }
  return false;
}

/// `parameter` may be null.
bool may_hide_pointer(const Argument& argument, const Parameter* parameter) noexcept {
  if (argument.owner != nullptr || !argument.retained.empty() || argument.size < word) return false;
  if (argument.form != Parameter::Form::value) return argument.address != nullptr;
  // A value for a pointer parameter has come through `as_is`.
  if (parameter != nullptr && parameter->form != Parameter::Form::value) return true;
  const DType dtype = parameter != nullptr ? parameter->dtype : argument.dtype;
  // No page is mapped below 64 KiB. A plain integer is usually a size, and the driver puts no
  // device memory below 4 GiB.
  if (dtype.bits == 0 || dtype.code == DType::Code::opaque) return holds_address(argument, 1U << 16U);
  return dtype.code <= DType::Code::unsigned_integer && dtype.bits == 64 &&
         holds_address(argument, std::uint64_t{1} << 32U);
}

bool any_hides_pointer(std::span<const Argument> arguments, const Parameter* parameters) noexcept {
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (may_hide_pointer(arguments[index], parameters != nullptr ? &parameters[index] : nullptr))
      return true;
  }
  return false;
}

}  // namespace

bool has_hidden_accesses(const Command& command) noexcept {
  if (const auto* work = command.as<Foreign>())
    return any_hides_pointer(work->invocation->arguments, nullptr);
  const auto* launch = command.as<Launch>();
  if (launch == nullptr) return false;
  // A variable may hold a pointer.
  const Kernel::Description& code = launch->kernel->description();
  return !code.surveyed || !code.variables.empty() || code.library->has_globals() ||
         any_hides_pointer(launch->arguments, code.parameter(0));
}

}  // namespace tenure::backend
