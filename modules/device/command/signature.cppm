module;
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>
export module tenure.device:signature;

import tenure.tensor;

namespace tenure {

/// The type of one kernel parameter, against which a launch checks its argument. The driver itself
/// knows only the size.
export struct Parameter {
  /// How a parameter takes its argument.
  enum class Form : std::uint8_t {
    /// A number or a struct, passed by value.
    value,
    /// A pointer to elements.
    pointer,
    /// A `tenure::Strided<T, Rank>` of `<tenure/strided.hpp>`.
    strided,
  };

  /// Whether the parameter is a value, a pointer or a strided view.
  Form form = Form::value;
  /// The type of the value or of the elements. If it is left unknown, any type is accepted.
  DType dtype{};
  /// The size of the parameter itself, in bytes.
  std::size_t size = 0;
  /// Whether the elements are not `const`. If so, read-only memory is refused, and the argument
  /// counts as written.
  bool writes = false;
  /// The alignment of the elements: a power of two, or zero if it is unknown.
  std::size_t alignment = 0;
  /// Whether the value is known to be a struct, so that a real number is refused. Tenure sets it
  /// only in the signatures that it infers.
  bool is_record = false;
};

namespace detail {

template <class T>
constexpr Parameter parameter_of() {
  const auto memory = []<class Element>(Parameter::Form form, std::type_identity<Element>) {
    Parameter parameter{.form = form,
                        .dtype = dtype_of<Element>,
                        .size = sizeof(T),
                        .writes = !std::is_const_v<Element>};
    if constexpr (std::is_object_v<Element> && requires { sizeof(Element); }) {
      parameter.alignment = alignof(Element);
    }
    return parameter;
  };
  if constexpr (std::is_pointer_v<T>) {
    return memory(Parameter::Form::pointer, std::type_identity<std::remove_pointer_t<T>>{});
  } else if constexpr (requires { typename T::strided_element; }) {
    return memory(Parameter::Form::strided, std::type_identity<typename T::strided_element>{});
  } else {
    return {.dtype = dtype_of<T>, .size = sizeof(T)};
  }
}

template <class... T>
std::vector<Parameter> parameters_of(void (* /*kernel*/)(T...)) {
  return {parameter_of<T>()...};
}

}  // namespace detail

/// The types of a kernel's parameters. State a signature with `Kernel::typed`, so that launches
/// check and convert their arguments even though Tenure has not seen the source.
///
/// ```cpp
/// tenure::Kernel from_type = kernel.typed(tenure::Signature::of<void(const float*, int)>());
/// tenure::Kernel from_text = kernel.typed(tenure::Signature::parse("const float*, int"));
/// ```
export class Signature {
 public:
  /// Makes a signature from its parameters, in order.
  explicit Signature(std::vector<Parameter> parameters) noexcept;

  /// Returns the signature of a function type, as in
  /// `Signature::of<void(float, const float*, int)>()`. Throws nothing.
  template <class Function>
    requires std::is_function_v<Function>
  [[nodiscard]] static Signature of() {
    return Signature(detail::parameters_of(static_cast<Function*>(nullptr)));
  }

  /// Reads a signature from a list of types without names, such as
  /// `float, const float*, Strided<bfloat16, 2>, int64`.
  ///
  /// A type is the name of a dtype, or an arithmetic type of CUDA C++. `byte[24]` stands for any
  /// struct of that size, and `alignas(16) void*` for a pointer to any struct of that alignment.
  ///
  /// @throws UsageError if an item of the list is not such a type.
  [[nodiscard]] static Signature parse(std::string_view parameters);

  /// Returns the number of parameters.
  [[nodiscard]] inline std::size_t size() const noexcept { return parameters_.size(); }
  /// Returns the parameter at `index`, which must be below `size()`.
  inline const Parameter& operator[](std::size_t index) const noexcept {
    return parameters_[index];
  }

 private:
  std::vector<Parameter> parameters_;
};

}  // namespace tenure
