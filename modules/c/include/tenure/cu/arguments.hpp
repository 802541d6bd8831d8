// The arguments of kernels and invoked functions, which are checked against the parameters' types
// at compile time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <limits>
#include <string>
#include <tenure/cu/members.hpp>
#include <tenure/cu/pointers.hpp>
#include <tenure/padding.hpp>
#include <type_traits>
#include <utility>

namespace tenure::cu {

namespace detail {
struct AddressOf {
  Tensor tensor;
};

template <class T>
struct AsIs {
  T value;
};
}  // namespace detail

/// Passes a tensor for a pointer parameter as the address of its first element, even if the tensor
/// is not contiguous.
///
/// Throws nothing.
[[nodiscard]] inline detail::AddressOf address_of(Tensor tensor) { return {std::move(tensor)}; }

/// Passes an argument's bits to a parameter of another type, such as a tensor of another dtype.
///
/// The argument is neither converted nor checked against the parameter's type, but must have the
/// parameter's size. Its memory is still kept alive.
///
/// Throws nothing.
template <class T>
[[nodiscard]] detail::AsIs<T> as_is(T argument) {
  return {std::move(argument)};
}

namespace detail {

template <class T, class = void>
inline constexpr bool is_strided = false;
template <class T>
inline constexpr bool is_strided<T, std::void_t<typename T::strided_element>> = true;

/// True for a pointer to data. A pointer to a `__device__` function is passed as a plain value.
template <class T>
inline constexpr bool is_data_pointer =
    std::is_pointer_v<T> && !std::is_function_v<std::remove_pointer_t<T>>;

template <class T>
inline constexpr bool is_memory = std::is_base_of_v<Handle, T> || std::is_same_v<T, Marked> ||
                                  std::is_same_v<T, AddressOf> || is_unmanaged<T>;

/// The alignment of `T`, or 1 for `void` and for an incomplete type.
template <class T, class = void>
inline constexpr std::size_t alignment_of = 1;
template <class T>
inline constexpr std::size_t alignment_of<T, std::void_t<decltype(sizeof(T[1]))>> = alignof(T);

/// Replaces `std::to_string`, whose static variable would keep a shared object from unloading. See
/// <tenure/cu.hpp>.
template <class Integer>
std::string decimal(Integer number) {
  std::array<char, 24> digits{};
  number > 0
      ? std::snprintf(digits.data(), digits.size(), "%llu", static_cast<unsigned long long>(number))
      : std::snprintf(digits.data(), digits.size(), "%lld", static_cast<long long>(number));
  return digits.data();
}

template <class Integer, class Given>
constexpr bool fits(Given given) {
  if constexpr (std::is_floating_point_v<Given>) {
    using Limits = std::numeric_limits<Integer>;
    constexpr Integer half = Limits::max() / 2 + 1;  // Unlike the maximum, this converts exactly.
    if (!(given >= static_cast<Given>(Limits::min()) && given / 2 < static_cast<Given>(half)))
      return false;
  }
  const auto converted = static_cast<Integer>(given);
  return static_cast<Given>(converted) == given && (converted > 0) == (given > 0);
}

template <class Integer, class Given>
void require_fit(Given given) {
  if (fits<Integer>(given)) return;
  const std::string number = std::is_integral_v<Given> ? decimal(given) : "a floating-point number";
  throw Error(TENURE_USAGE_ERROR,
              "pass an argument: " + number +
                  " does not fit in its integer parameter; if that is meant, cast it");
}

/// One argument, converted for its parameter. It refers to the caller's argument, which must
/// outlive it.
///
/// `launch` declares its parameters with this type, instead of deducing them, so that `NULL` and
/// `0` convert to null pointers as they do in an ordinary call.
template <class Parameter>
class Bound {
  static constexpr bool takes_memory = is_data_pointer<Parameter> || is_strided<Parameter>;
  static constexpr bool may_hold_pointers =
      !takes_memory && sizeof(Parameter) >= sizeof(void*) &&
      (std::is_class_v<Parameter> || std::is_union_v<Parameter>);

 public:
  template <class Given,
            class = std::enable_if_t<!std::is_pointer_v<Parameter> || !std::is_integral_v<Given>>>
  Bound(const Given& given) {
    take(given);
  }
  template <class Element, std::size_t Size>
  Bound(Element (&array)[Size]) {
    take(static_cast<Element*>(array));
  }
  Bound(std::nullptr_t null) { take(null); }
  Bound() { take(Parameter{}); }

  /// Gives a compile error for an integer other than a literal zero, and for a braced list.
  Bound(...) {  // NOLINT(*-avoid-variadic-functions)
    static_assert(
        !std::is_pointer_v<Parameter>,
        "tenure: a pointer parameter takes a pointer, a Buffer or a Tensor, but no number");
    static_assert(std::is_pointer_v<Parameter>,
                  "tenure: write a struct argument's type before its braces, as in Job{x, n}");
  }
  Bound(const Bound&) = delete;
  Bound& operator=(const Bound&) = delete;
  ~Bound() = default;

  [[nodiscard]] const tenure_argument& argument() const noexcept { return argument_; }

 private:
  template <class Given>
  void take(const Given& given) {
    if constexpr (takes_memory) {
      take_memory(given);
    } else if constexpr (is_memory<Given>) {
      static_assert(!is_memory<Given>,
                    "tenure: memory is given for a parameter that is no pointer");
    } else if constexpr (std::is_same_v<Given, Parameter>) {
      take_value(given);
    } else if constexpr (std::is_convertible_v<const Given&, Parameter>) {
      if constexpr (std::is_arithmetic_v<Given> && std::is_integral_v<Parameter> &&
                    !std::is_same_v<Parameter, bool>) {
        require_fit<Parameter>(given);
      }
      take_value(static_cast<Parameter>(given));
    } else {
      static_assert(std::is_convertible_v<const Given&, Parameter>,
                    "tenure: an argument does not convert to its parameter's type");
    }
  }

  template <class Given>
  void take(const MarkedValue<Given>& marked) {
    take(marked.value);
    argument_.mode = marked.mode;
  }

  template <class Given>
  void take(const AsIs<Given>& bits) {
    if constexpr (is_memory<Given> || is_data_pointer<Given> || std::is_null_pointer_v<Given>) {
      static_assert(is_strided<Parameter> || sizeof(Parameter) == sizeof(void*),
                    "tenure: as_is needs a plain value of its parameter's size");
      using Address = std::conditional_t<is_strided<Parameter>, Parameter, const volatile void*>;
      argument_ = Bound<Address>(bits.value).argument();
    } else {
      static_assert(sizeof(Given) == sizeof(Parameter) && std::is_trivially_copyable_v<Given>,
                    "tenure: as_is needs a plain value of its parameter's size");
      take_bytes(bits.value);
    }
    argument_.form |= TENURE_FORM_AS_IS;
  }

  template <class T>
  void take_bytes(const T& value) {
    std::memcpy(bytes_, padding::Zeroed<T>(value).data(), sizeof bytes_);
    argument_ = {TENURE_FORM_VALUE, TENURE_MODE_UNSAID, nullptr, bytes_, sizeof bytes_};
  }

  void take_value(const Parameter& value) {
    static_assert(
        !has_handle<Parameter>(),
        "tenure: a struct argument holds a Tensor, a Buffer or another handle, which means "
        "nothing to a kernel; give it a pointer from register_memory or stream.malloc");
    if (copies_handle(value)) {
      throw Error(
          TENURE_USAGE_ERROR,
          "pass an argument: a struct holds a Tensor, a Buffer or another handle, which means "
          "nothing to a kernel; give it a pointer from register_memory or stream.malloc");
    }
    take_bytes(value);
    if constexpr (may_hold_pointers) {
      struct_.description = {bytes_, struct_.members.data(), alignof(Parameter)};
      argument_.form = TENURE_FORM_STRUCT;
      argument_.value = &struct_.description;
    } else if constexpr (std::is_floating_point_v<Parameter> && sizeof(Parameter) == 8) {
      argument_.form = TENURE_FORM_FLOATING;  // Not searched: a double may look like an address.
    }
  }

  template <class Given>
  void take_memory(const Given& given) {
    argument_.form = is_strided<Parameter> ? TENURE_FORM_STRIDED : TENURE_FORM_MEMORY;
    if constexpr (std::is_base_of_v<Memory, Given>) {
      argument_.memory = given.get();
    } else if constexpr (std::is_same_v<Given, Marked>) {
      argument_.memory = given.memory.get();
      argument_.mode = given.mode;
    } else if constexpr (is_strided<Parameter>) {
      static_assert(!is_strided<Parameter>, "tenure: a Strided parameter takes a Tensor");
    } else if constexpr (std::is_same_v<Given, AddressOf>) {
      argument_.form = TENURE_FORM_ADDRESS_OF;
      argument_.memory = given.tensor.get();
    } else if constexpr (is_unmanaged<Given>) {
      take_pointer(given.pointer, TENURE_FORM_UNMANAGED);
    } else {
      take_pointer(given, TENURE_FORM_POINTER);
    }
  }

  template <class Given>
  void take_pointer(const Given& given, tenure_form form) {
    static_assert(std::is_convertible_v<const Given&, Parameter>,
                  "tenure: a pointer parameter takes a pointer that converts to its type, a Buffer "
                  "or a Tensor");
    argument_.form = form;
    if constexpr (std::is_convertible_v<const Given&, Parameter>)
      argument_.value = plain(static_cast<Parameter>(given));
  }

  struct Struct {
    Members<Parameter> members;
    tenure_struct description{};
  };
  struct NoStruct {};

  tenure_argument argument_{};
  alignas(Parameter) unsigned char bytes_[sizeof(Parameter)]{};
  std::conditional_t<may_hold_pointers, Struct, NoStruct> struct_;
};

template <class T>
struct Identity {
  using Type = T;
};

/// Keeps the argument out of the deduction of `Parameter`.
template <class Parameter>
using ArgumentFor = const typename Identity<Bound<Parameter>>::Type&;

}  // namespace detail
}  // namespace tenure::cu
