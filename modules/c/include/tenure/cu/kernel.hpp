// Kernels, their signatures, and the sizes of their launches.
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

/// Converts a size as `<<<>>>` does, dropping any fraction. A floating-point number that is out of
/// range becomes -1, which the launch refuses.
template <class T>
constexpr std::int64_t size_from(T number) noexcept {
  if constexpr (std::is_floating_point_v<T>) {
    if (!(number >= 0 && number < static_cast<T>(INT64_MAX))) return -1;
  }
  return static_cast<std::int64_t>(number);
}

}  // namespace detail

/// The size of a grid, block or cluster: `256`, `{16, 16}` or a `dim3`.
struct Dim3 {
  constexpr Dim3() noexcept = default;
  /// Makes a size from up to three numbers or enumerators. As in `<<<>>>`, a fraction is dropped.
  template <class X, class Y = int, class Z = int, class = std::enable_if_t<detail::is_size<X>>>
  constexpr Dim3(X along_x, Y along_y = 1, Z along_z = 1) noexcept
      : x(detail::size_from(along_x)),
        y(detail::size_from(along_y)),
        z(detail::size_from(along_z)) {}
  /// Makes a size from a `dim3`, or any other struct with members `x`, `y` and `z`.
  template <class Size, class = decltype(Size::z), class = std::enable_if_t<!detail::is_size<Size>>>
  constexpr Dim3(const Size& size) noexcept : Dim3(size.x, size.y, size.z) {}

  /// The size along x.
  std::int64_t x = 1;
  /// The size along y.
  std::int64_t y = 1;
  /// The size along z.
  std::int64_t z = 1;
};

/// The sizes and options of a launch. It begins with what `<<<>>>` takes, without the stream.
///
/// ```cuda
/// cu::LaunchOptions options = cu::cover(n, 256);
/// options.shared_bytes = 64 << 10;
/// options.retain = buffer;
/// stream.launch(scale, options, x, 2.0F, n);
/// ```
struct LaunchOptions {
  /// The number of blocks. If any axis is zero, nothing runs.
  Dim3 grid{};
  /// The number of threads in each block.
  Dim3 block{};
  /// The dynamic shared memory of each block. More than 48 KiB needs no `cudaFuncSetAttribute`.
  std::size_t shared_bytes = 0;
  /// The number of blocks in each cluster. If `x` is zero, the launch has no clusters.
  Dim3 cluster{0, 0, 0};
  /// Makes the launch cooperative, so that the whole grid may synchronize.
  bool cooperative = false;

  /// Lets the kernel start before the previous kernel has ended, by programmatic dependent launch.
  /// Tenure makes an ordinary launch where that would be unsafe, such as after memory has been
  /// reused on the stream.
  bool programmatic = false;

  /// One more handle to keep alive until the kernel has ended, such as a `Group` of the buffers
  /// behind a pointer table. Its memory counts as written, unless it is marked with `reads`.
  Handle retain{};
};

/// Launch options with blocks of size `block`, and the smallest grid that has at least `threads`
/// threads along each axis.
///
/// @throws Error with `TENURE_USAGE_ERROR` if an axis of `threads` is negative, or an axis of
///   `block` is less than 1.
[[nodiscard]] inline LaunchOptions cover(Dim3 threads, Dim3 block) {
  const auto blocks = [](std::int64_t count, std::int64_t each) {
    if (count < 0 || each < 1) {
      throw Error(TENURE_USAGE_ERROR,
                  "cover: a thread count is negative, or an axis of the block is less than 1");
    }
    return count / each + (count % each != 0 ? 1 : 0);
  };
  return {{blocks(threads.x, block.x), blocks(threads.y, block.y), blocks(threads.z, block.z)},
          block};
}

/// A loaded kernel whose parameters are those of `Function`, as in `Kernel<void(float*, int)>`.
///
/// `Code::kernel` gives one, and `Stream::launch` takes it. It keeps its code loaded. A
/// `__global__` function that nvcc compiles needs no `Kernel`: pass the function itself to
/// `launch`.
template <class Function>
class Kernel : public Handle {
 public:
  using Handle::Handle;
};

namespace detail {

/// The name of the dtype of `T` in a signature, or an empty string if `T` has no dtype.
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

/// A kernel's signature as text. From it a launch checks each argument's dtype and alignment, and
/// learns which memory is only read.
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

/// Makes options from a braced list. Initialising a `LaunchOptions` directly would refuse an `int`
/// for the shared bytes, as a narrowing conversion, whereas `<<<>>>` accepts one.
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
  // The C interface reads a zero y or z as one, so an empty size is passed as a zero x.
  const auto first = [](Dim3 size, std::int64_t if_empty) {
    return size.x == 0 || size.y == 0 || size.z == 0 ? if_empty : size.x;
  };
  if (first(options.block, 0) == 0)
    throw Error(TENURE_USAGE_ERROR,
                "launch: the block is empty; each axis needs at least 1 thread");
  // A ported `<<<grid, block, shared, 0>>>` has its stream where the cluster is. Ignore that 0.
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

/// Device code that was compiled at run time, by `compile`.
///
/// ```cuda
/// cu::Code code = cu::compile("__global__ void set(float* x) { x[threadIdx.x] = 1; }", device);
/// cu::Kernel<void(float*)> set = code.kernel<void(float*)>("set");
/// stream.launch(set, {1, 256}, x);
/// ```
class Code : public Handle {
 public:
  using Handle::Handle;

  /// Loads a kernel by name. `Function` gives its parameters, as in `void(float*, int)`.
  ///
  /// Loading a kernel waits for all the work on the device, so load kernels at the start. If
  /// `Function` contradicts the source, the kernel's launches are refused.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `name` does not match exactly one kernel, or the
  ///   number or sizes of the parameters are wrong.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver cannot load the code.
  template <class Function>
  [[nodiscard]] Kernel<Function> kernel(const std::string& name) const {
    const std::string signature = detail::signature_of(static_cast<Function*>(nullptr));
    return detail::make<Kernel<Function>>(tenure_kernel, get(), name.c_str(), signature.c_str());
  }

  /// A `__device__`, `__constant__` or `__managed__` variable, by its qualified name, as a buffer
  /// that keeps the code loaded.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if there is no such variable.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver cannot load the code.
  [[nodiscard]] Buffer global(const std::string& name) const {
    return detail::make<Buffer>(tenure_global, get(), name.c_str());
  }
};

}  // namespace tenure::cu
