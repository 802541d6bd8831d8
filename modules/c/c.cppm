/// Converts between the modules' handles and those of `<tenure/tenure.h>` and `<tenure/cu.hpp>`.
module;
#include <concepts>
#include <string_view>
export module tenure.c;

import tenure.compile;
import tenure.dlpack;
import tenure.graph;

extern "C" {
struct tenure_object;  // NOLINT(readability-identifier-naming): C's name.
}

namespace tenure {

/// Returns the version of the library, such as "0.2.0".
export [[nodiscard]] std::string_view version() noexcept;

template <class T, class... Any>
concept OneOf = (std::same_as<T, Any> || ...);

template <class T>
concept Crosses =
    OneOf<T, Handle, Device, Stream, Event, Buffer, Tensor, Code, Kernel, Graph, Executable>;

/// Makes a C handle to the same object, for code that uses `<tenure/tenure.h>` or
/// `<tenure/cu.hpp>`.
///
/// The caller must pass the result to `tenure_drop`, or to the constructor of a `tenure::cu`
/// handle, which takes it over. `T` is `Handle`, `Device`, `Stream`, `Event`, `Buffer`, `Tensor`,
/// `Code`, `Kernel`, `Graph` or `Executable`.
///
/// @throws UsageError if `handle` is empty.
export template <Crosses T>
[[nodiscard]] tenure_object* to_c(T handle);

/// Makes a `T` that refers to the same object as a C handle. The C handle still belongs to the
/// caller.
///
/// For a `tenure::cu` handle, pass its `get()`. `from_c<Handle>` accepts any C handle except a
/// batch or a capture.
///
/// @throws UsageError if `handle` is null, or does not refer to a `T`.
export template <Crosses T>
[[nodiscard]] T from_c(const tenure_object* handle);

}  // namespace tenure
