/// Kernels, and their arguments, which are checked against the parameters' types at compile time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <tenure/cu/memory.hpp>
#include <tenure/padding.hpp>
#include <type_traits>
#include <utility>

namespace tenure::cu {

/// `256`, `{16, 16}` or a `dim3`.
struct Dim3 {
  constexpr Dim3() noexcept = default;
  template <class X, class Y = int, class Z = int, class = std::enable_if_t<std::is_integral_v<X>>>
  constexpr Dim3(X along_x, Y along_y = 1, Z along_z = 1) noexcept
      : x(static_cast<std::int64_t>(along_x)),
        y(static_cast<std::int64_t>(along_y)),
        z(static_cast<std::int64_t>(along_z)) {}
  template <class Size, class = decltype(Size::z)>
  constexpr Dim3(const Size& size) noexcept : Dim3(size.x, size.y, size.z) {}

  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

/// As between `<<<` and `>>>`: `{blocks, 256}`.
struct LaunchOptions {
  Dim3 grid{};
  Dim3 block{};
  std::size_t shared_bytes = 0;
  /// In blocks. Zero for none.
  Dim3 cluster{0, 0, 0};
  bool cooperative = false;
  bool programmatic = false;
  /// More to keep alive than the arguments show.
  Handle retain{};
};

/// Options whose grid is the smallest that gives each of `threads` a thread.
[[nodiscard]] inline LaunchOptions cover(Dim3 threads, Dim3 block) {
  const auto blocks = [](std::int64_t count, std::int64_t each) {
    if (count < 0 || each < 1)
      throw Error(TENURE_USAGE_ERROR, "cover: a count is negative, or the block is empty");
    return count / each + (count % each != 0 ? 1 : 0);
  };
  return {{blocks(threads.x, block.x), blocks(threads.y, block.y), blocks(threads.z, block.z)},
          block};
}

template <class T>
struct Unmanaged {
  T* pointer;
};

/// Passes a raw pointer to a kernel. Keeping its memory alive is up to you.
template <class T>
constexpr Unmanaged<T> unmanaged(T* pointer) noexcept {
  return {pointer};
}

namespace detail {
struct AddressOf {
  Tensor tensor;
};

template <class T>
struct AsIs {
  T value;
};
}  // namespace detail

/// Passes a tensor as the address of its first element, even if it is not contiguous.
[[nodiscard]] inline detail::AddressOf address_of(Tensor tensor) { return {std::move(tensor)}; }

/// Passes an argument's bits to a parameter of another type, on purpose. The argument is not
/// converted or checked against that type, but must have the parameter's size.
template <class T>
[[nodiscard]] detail::AsIs<T> as_is(T argument) {
  return {std::move(argument)};
}

/// A loaded kernel with these parameters: `Kernel<void(float*, int)>`.
template <class Function>
class Kernel : public Handle {
 public:
  using Handle::Handle;
};

namespace detail {

template <class T, class = void>
inline constexpr bool is_strided = false;
template <class T>
inline constexpr bool is_strided<T, std::void_t<typename T::strided_element>> = true;

template <class T>
inline constexpr bool is_unmanaged = false;
template <class T>
inline constexpr bool is_unmanaged<Unmanaged<T>> = true;

template <class T>
inline constexpr bool is_memory =
    std::is_base_of_v<Handle, T> || std::is_same_v<T, Marked> || std::is_same_v<T, AddressOf> ||
    is_unmanaged<T> || std::is_pointer_v<T>;

/// One for `void`, and for a type that is incomplete.
template <class T, class = void>
inline constexpr std::size_t alignment_of = 1;
template <class T>
inline constexpr std::size_t alignment_of<T, std::void_t<decltype(sizeof(T[1]))>> = alignof(T);

/// `std::to_string` has a static variable. See <tenure/cu.hpp>.
template <class Integer>
std::string decimal(Integer number) {
  std::array<char, 24> digits{};
  number > 0
      ? std::snprintf(digits.data(), digits.size(), "%llu", static_cast<unsigned long long>(number))
      : std::snprintf(digits.data(), digits.size(), "%lld", static_cast<long long>(number));
  return digits.data();
}

/// Empty for a type that has no dtype.
template <class T>
std::string spell_dtype() {
  constexpr Family family = family_of<T>();
  if constexpr (family.name == nullptr) {
    return {};
  } else if constexpr (std::is_same_v<std::remove_cv_t<T>, bool>) {
    return family.name;
  } else {
    return sizeof(T) <= 8 ? family.name + decimal(8 * sizeof(T)) : std::string();
  }
}

template <class T>
std::string spell_element() {
  const std::string dtype = spell_dtype<T>();
  return "alignas(" + decimal(alignment_of<T>) + (std::is_const_v<T> ? ") const " : ") ") +
         (dtype.empty() ? "void" : dtype);
}

template <class T>
std::string spell() {
  if constexpr (std::is_pointer_v<T>) {
    return spell_element<std::remove_pointer_t<T>>() + '*';
  } else if constexpr (is_strided<T>) {
    return "Strided<" + spell_element<typename T::strided_element>() + ", " +
           decimal(sizeof(T) / 16) + '>';
  } else {
    const std::string dtype = spell_dtype<T>();
    return dtype.empty() ? "byte[" + decimal(sizeof(T)) + ']' : dtype;
  }
}

/// With it, a launch checks memory's dtype and alignment, and knows what is only read.
template <class... Parameters>
std::string signature_of(void (* /*kernel*/)(Parameters...)) {
  std::string signature;
  ((signature += (signature.empty() ? "" : ", ") + spell<Parameters>()), ...);
  return signature;
}

template <class Parameter, class Given>
constexpr bool fits(Given given) {
  const auto converted = static_cast<Parameter>(given);
  return static_cast<Given>(converted) == given && (converted > 0) == (given > 0);
}

/// One argument, converted for its parameter.
template <class Parameter, bool ForMemory = std::is_pointer_v<Parameter> || is_strided<Parameter>>
class Bound {
 public:
  template <class Given>
  explicit Bound(const Given& given) : value_(convert(given)) {}

  [[nodiscard]] tenure_argument argument() const {
    return {TENURE_FORM_VALUE, TENURE_MODE_UNSAID, nullptr, value_.data(), sizeof(Parameter)};
  }

 private:
  template <class Given>
  static Parameter convert(const Given& given) {
    constexpr bool converts = !is_memory<Given> && std::is_convertible_v<const Given&, Parameter>;
    static_assert(!is_memory<Given>, "tenure: memory is given for a parameter that is no pointer");
    static_assert(is_memory<Given> || converts,
                  "tenure: an argument does not convert to its parameter's type");
    static_assert(!(std::is_floating_point_v<Given> && std::is_integral_v<Parameter>),
                  "tenure: a floating-point number is given for an integer parameter");
    if constexpr (std::is_integral_v<Given> && std::is_integral_v<Parameter> &&
                  !std::is_same_v<Given, Parameter>) {
      if (!fits<Parameter>(given))
        throw Error(TENURE_USAGE_ERROR,
                    "pass an argument: " + decimal(given) + " does not fit in its parameter");
    }
    if constexpr (converts) {
      return static_cast<Parameter>(given);
    } else {
      return {};
    }
  }

  padding::Zeroed<Parameter> value_;
};

template <class Parameter>
class Bound<Parameter, true> {
 public:
  template <class Given>
  explicit Bound(const Given& given) {
    if constexpr (std::is_base_of_v<Memory, Given>) {
      argument_.memory = given.get();
    } else if constexpr (std::is_same_v<Given, Marked>) {
      argument_.memory = given.memory.get();
      argument_.mode = given.mode;
    } else if constexpr (is_strided<Parameter>) {
      static_assert(!is_strided<Parameter>, "tenure: a Strided parameter takes a Tensor");
    } else if constexpr (std::is_same_v<Given, AddressOf>) {
      argument_ = {TENURE_FORM_ADDRESS_OF, TENURE_MODE_UNSAID, given.tensor.get(), nullptr, 0};
    } else if constexpr (is_unmanaged<Given>) {
      static_assert(std::is_convertible_v<decltype(given.pointer), Parameter>,
                    "tenure: an unmanaged pointer does not convert to its parameter's type");
      argument_ = {TENURE_FORM_UNMANAGED, TENURE_MODE_UNSAID, nullptr,
                   static_cast<Parameter>(given.pointer), 0};
    } else {
      static_assert(!std::is_pointer_v<std::decay_t<Given>>,
                    "tenure: a raw pointer keeps nothing alive; pass its Buffer or Tensor, or "
                    "write unmanaged(pointer)");
      static_assert(
          std::is_pointer_v<std::decay_t<Given>> || std::is_null_pointer_v<Given>,
          "tenure: a pointer parameter takes a Buffer, a Tensor, nullptr or unmanaged(pointer)");
      argument_.form = TENURE_FORM_UNMANAGED;
    }
  }

  [[nodiscard]] tenure_argument argument() const { return argument_; }

 private:
  tenure_argument argument_{is_strided<Parameter> ? TENURE_FORM_STRIDED : TENURE_FORM_MEMORY,
                            TENURE_MODE_UNSAID, nullptr, nullptr, 0};
};

template <class Inner>
struct BoundAsIs {
  Inner inner;

  [[nodiscard]] tenure_argument argument() const {
    tenure_argument bound = inner.argument();
    bound.form |= TENURE_FORM_AS_IS;
    return bound;
  }
};

template <class Parameter, class Given>
Bound<Parameter> bind(const Given& given) {
  return Bound<Parameter>(given);
}

/// It is bound as for a parameter of its own type.
template <class Parameter, class Given>
auto bind(const AsIs<Given>& given) {
  using Address = std::conditional_t<is_strided<Parameter>, Parameter, const void*>;
  using Own = std::conditional_t<is_memory<Given> || std::is_null_pointer_v<Given>, Address, Given>;
  static_assert(sizeof(Own) == sizeof(Parameter) && std::is_trivially_copyable_v<Own>,
                "tenure: as_is needs a plain value of its parameter's size");
  constexpr bool for_memory = !std::is_same_v<Own, Given> || std::is_pointer_v<Given>;
  return BoundAsIs<Bound<Own, for_memory>>{Bound<Own, for_memory>(given.value)};
}

template <class... Bounds>
void launch(tenure_handle stream, tenure_handle kernel, const LaunchOptions& options,
            const Bounds&... bound) {
  // To C, a zero on a later axis means one.
  const auto first = [](Dim3 size, std::int64_t if_empty) {
    return size.x == 0 || size.y == 0 || size.z == 0 ? if_empty : size.x;
  };
  if (first(options.block, 0) == 0) throw Error(TENURE_USAGE_ERROR, "launch: the block is empty");
  const tenure_launch_options chosen{sizeof chosen,
                                     {first(options.grid, 0), options.grid.y, options.grid.z},
                                     {options.block.x, options.block.y, options.block.z},
                                     {options.cluster.x, options.cluster.y, options.cluster.z},
                                     options.shared_bytes,
                                     options.cooperative,
                                     options.programmatic,
                                     options.retain.get()};
  const tenure_argument arguments[]{bound.argument()..., {}};
  Handle::check(tenure_launch(stream, kernel, &chosen, arguments, sizeof...(bound)));
}

}  // namespace detail

/// Code that was compiled at run time.
class Code : public Handle {
 public:
  using Handle::Handle;

  template <class Function>
  [[nodiscard]] Kernel<Function> kernel(const std::string& name) const {
    const std::string signature = detail::signature_of(static_cast<Function*>(nullptr));
    return detail::make<Kernel<Function>>(tenure_kernel, get(), name.c_str(), signature.c_str());
  }
  [[nodiscard]] Buffer global(const std::string& name) const {
    return detail::make<Buffer>(tenure_global, get(), name.c_str());
  }
};

}  // namespace tenure::cu
