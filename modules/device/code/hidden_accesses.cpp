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

/// Whether the argument may hold a pointer to memory that no access names. `parameter` may be null.
bool may_hide_pointer(const Argument& argument, const Parameter* parameter) noexcept {
  if (argument.has_unknown_pointers) return *argument.has_unknown_pointers;
  std::uint64_t bits = 0;
  if (argument.owner != nullptr || !argument.retained.empty() || argument.size < sizeof bits)
    return false;
  if (argument.form != Parameter::Form::value) return argument.address != nullptr;
  // A value for a pointer parameter has come through `as_is`.
  if (parameter != nullptr && parameter->form != Parameter::Form::value) return true;
  const DType dtype = parameter != nullptr ? parameter->dtype : argument.dtype;
  if (dtype.bits == 0 || dtype.code == DType::Code::opaque) return true;  // Such as a struct.
  if (dtype.code > DType::Code::unsigned_integer || dtype.bits != 64) return false;
  // An integer is usually a size. The driver puts no memory below 4 GiB, and no address has more
  // than 57 bits.
  std::memcpy(&bits, argument.bytes(), sizeof bits);
  return dtype.lanes != 1 || (bits >> 32U != 0 && bits >> 57U == 0);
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
    return work->invocation->has_hidden_accesses ||
           any_hides_pointer(work->invocation->arguments, nullptr);
  const auto* launch = command.as<Launch>();
  if (launch == nullptr) return false;
  // A variable may hold a pointer.
  const Kernel::Description& code = launch->kernel->description();
  return !code.surveyed || !code.variables.empty() || code.library->has_globals() ||
         any_hides_pointer(launch->arguments, code.parameter(0));
}

}  // namespace tenure::backend
