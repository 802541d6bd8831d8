module;
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>
export module tenure.device:signature;

import tenure.tensor;

namespace tenure {

/// What one parameter of a kernel takes. The driver knows only its size.
export struct Parameter {
  enum class Form : std::uint8_t {
    value,
    pointer,
    /// A `tenure::Strided<T, Rank>` of <tenure/strided.hpp>.
    strided,
  };

  Form form = Form::value;
  /// The type of the value or of the elements. If it is unknown, any type is accepted.
  DType dtype{};
  std::size_t size = 0;
  /// The elements are not const, so read-only memory is refused.
  bool writes = false;
  /// The alignment of the elements: a power of two, or zero if it is unknown.
  std::size_t alignment = 0;
  /// The value is a struct or the like. Only an inferred signature knows that.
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

/// The parameters of a kernel, for `Kernel::typed`.
export class Signature {
 public:
  explicit Signature(std::vector<Parameter> parameters) noexcept;

  /// `Signature::of<void(float, const float*, float*, int)>()`.
  template <class Function>
    requires std::is_function_v<Function>
  [[nodiscard]] static Signature of() {
    return Signature(detail::parameters_of(static_cast<Function*>(nullptr)));
  }

  /// Reads a signature from text: "float, const float*, Strided<bfloat16, 2>, int64". A type is a
  /// dtype or an arithmetic type of CUDA C++; `byte[24]` is any struct of that size, and
  /// `alignas(16) void*` points at any struct of that alignment. Throws `UsageError`.
  [[nodiscard]] static Signature parse(std::string_view parameters);

  [[nodiscard]] inline std::size_t size() const noexcept { return parameters_.size(); }
  inline const Parameter& operator[](std::size_t index) const noexcept {
    return parameters_[index];
  }

 private:
  std::vector<Parameter> parameters_;
};

}  // namespace tenure
