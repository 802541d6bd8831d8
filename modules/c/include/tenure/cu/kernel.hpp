/// Kernels, their signatures, and the sizes of their launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <tenure/cu/arguments.hpp>
#include <type_traits>

namespace tenure::cu {

namespace detail {

template <class T>
inline constexpr bool is_size = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Drops a fraction, as `<<<>>>` does. What no launch could have becomes -1, which is refused.
template <class T>
constexpr std::int64_t size_from(T number) noexcept {
  if constexpr (std::is_floating_point_v<T>) {
    if (!(number >= 0 && number < static_cast<T>(INT64_MAX))) return -1;
  }
  return static_cast<std::int64_t>(number);
}

}  // namespace detail

/// `256`, `{16, 16}` or a `dim3`. As between `<<<` and `>>>`, any number or enum will do.
struct Dim3 {
  constexpr Dim3() noexcept = default;
  template <class X, class Y = int, class Z = int, class = std::enable_if_t<detail::is_size<X>>>
  constexpr Dim3(X along_x, Y along_y = 1, Z along_z = 1) noexcept
      : x(detail::size_from(along_x)),
        y(detail::size_from(along_y)),
        z(detail::size_from(along_z)) {}
  template <class Size, class = decltype(Size::z), class = std::enable_if_t<!detail::is_size<Size>>>
  constexpr Dim3(const Size& size) noexcept : Dim3(size.x, size.y, size.z) {}

  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

/// As between `<<<` and `>>>`, without the stream: `{blocks, 256}`.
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

/// A loaded kernel with these parameters: `Kernel<void(float*, int)>`.
template <class Function>
class Kernel : public Handle {
 public:
  using Handle::Handle;
};

namespace detail {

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
  if constexpr (is_data_pointer<T>) {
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

/// One item of `{blocks, 256, bytes}`.
struct ListedSize : Dim3 {
  using Dim3::Dim3;
  constexpr ListedSize() noexcept : is_given(false) {}
  constexpr ListedSize(const Dim3& size) noexcept : Dim3(size) {}

  bool is_given = true;
};

/// As the braces of a `LaunchOptions`, the list could not have its shared bytes in an `int`.
inline LaunchOptions options_from(std::initializer_list<ListedSize> list) {
  const auto item = [list](std::size_t index, Dim3 otherwise) -> Dim3 {
    return index < list.size() && list.begin()[index].is_given
               ? static_cast<const Dim3&>(list.begin()[index])
               : otherwise;
  };
  return {item(0, {}),        item(1, {}),       static_cast<std::size_t>(item(2, 0).x),
          item(3, {0, 0, 0}), item(4, 0).x != 0, item(5, 0).x != 0};
}

template <class... Bounds>
void launch(tenure_handle stream, tenure_handle kernel, const LaunchOptions& options,
            const Bounds&... bound) {
  // To C, a zero on a later axis means one.
  const auto first = [](Dim3 size, std::int64_t if_empty) {
    return size.x == 0 || size.y == 0 || size.z == 0 ? if_empty : size.x;
  };
  if (first(options.block, 0) == 0) throw Error(TENURE_USAGE_ERROR, "launch: the block is empty");
  // A stream of 0 that was left after the shared bytes would otherwise be a cluster.
  const Dim3 cluster = options.cluster.x != 0 ? options.cluster : Dim3(0, 0, 0);
  const tenure_launch_options chosen{sizeof chosen,
                                     {first(options.grid, 0), options.grid.y, options.grid.z},
                                     {options.block.x, options.block.y, options.block.z},
                                     {cluster.x, cluster.y, cluster.z},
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
