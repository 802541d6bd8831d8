/// Arguments that are given for a parameter of another type.
module;
#include <array>
#include <cstddef>
#include <optional>
#include <span>
export module tenure.device:conversion;

import tenure.tensor;
import :arguments;
import :backend.code;
import :command;

export namespace tenure::detail {

/// Room for any number. It is in the first bytes.
using Number = std::array<std::byte, 16>;

/// The same value as `to`. An integer must be exact, and any other is rounded. Empty if it does not
/// fit, if a fraction would become an integer, or if either type is no plain number.
[[nodiscard]] std::optional<Number> convert(std::span<const std::byte> value, DType from,
                                            DType to) noexcept;

/// `_Float16` has no dtype, so that it can stand for any 16 bits. But to a floating-point type it
/// is a number.
[[nodiscard]] DType dtype_for(DType dtype, Sort sort, DType wanted) noexcept;

/// `argument`, converted into `room` if its parameter has another type that it fits.
[[nodiscard]] backend::Argument converted(const backend::Kernel& kernel, std::size_t index,
                                          const backend::Argument& argument, Number& room) noexcept;

/// Sets a kernel's `parameters` and `misstated` from its stated and inferred signatures.
void merge_signatures(backend::Kernel::Description& kernel);

}  // namespace tenure::detail
