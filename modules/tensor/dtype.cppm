module;
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
export module tenure.tensor:dtype;

// NOLINTBEGIN(*-reserved-identifier, readability-identifier-naming): CUDA's own names.
extern "C++" {
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
}
// NOLINTEND(*-reserved-identifier, readability-identifier-naming)

export namespace tenure {

/// The type of an element. The default, with no bits, is "unknown".
struct alignas(8) DType {  // One word: a copy of six bytes stalls on the stores that made them.
  /// The values are DLPack's.
  enum class Code : std::uint8_t {
    signed_integer,
    unsigned_integer,
    floating,
    opaque,
    bfloat,
    complex,
    boolean,
    float8_e3m4,
    float8_e4m3,
    float8_e4m3b11fnuz,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float6_e2m3fn,
    float6_e3m2fn,
    float4_e2m1fn,
  };

  Code code = Code::opaque;
  /// Of one lane.
  std::uint8_t bits = 0;
  std::uint16_t lanes = 1;
  /// An element that is no whole number of bytes is padded to one, instead of packed.
  bool padded = false;

  /// The distance between neighbouring elements of a contiguous tensor.
  [[nodiscard]] constexpr int storage_bits() const noexcept {
    return padded ? (bits * lanes + 7) / 8 * 8 : bits * lanes;
  }

  /// The reverse of `to_string`. Throws `UsageError`.
  static DType parse(std::string_view name);

  friend constexpr bool operator==(DType a, DType b) noexcept {
    return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes &&
           (a.padded == b.padded || a.bits * a.lanes % 8 == 0);
  }
};

/// As NumPy spells it, with lanes and padding after: "float32", "int8x4", "float6_e2m3fn_padded".
std::string to_string(DType dtype);

namespace dtype {
inline constexpr DType boolean{.code = DType::Code::boolean, .bits = 8};
inline constexpr DType int8{.code = DType::Code::signed_integer, .bits = 8};
inline constexpr DType int16{.code = DType::Code::signed_integer, .bits = 16};
inline constexpr DType int32{.code = DType::Code::signed_integer, .bits = 32};
inline constexpr DType int64{.code = DType::Code::signed_integer, .bits = 64};
inline constexpr DType uint8{.code = DType::Code::unsigned_integer, .bits = 8};
inline constexpr DType uint16{.code = DType::Code::unsigned_integer, .bits = 16};
inline constexpr DType uint32{.code = DType::Code::unsigned_integer, .bits = 32};
inline constexpr DType uint64{.code = DType::Code::unsigned_integer, .bits = 64};
inline constexpr DType float16{.code = DType::Code::floating, .bits = 16};
inline constexpr DType bfloat16{.code = DType::Code::bfloat, .bits = 16};
inline constexpr DType float32{.code = DType::Code::floating, .bits = 32};
inline constexpr DType float64{.code = DType::Code::floating, .bits = 64};
inline constexpr DType complex64{.code = DType::Code::complex, .bits = 64};
inline constexpr DType complex128{.code = DType::Code::complex, .bits = 128};
}  // namespace dtype

/// The dtype of a C++ type: arithmetic, complex, or one of CUDA's 16-bit and 8-bit floats.
/// Specialise it for types of your own.
template <class T>
struct DTypeOf {
  static constexpr DType value = [] {
    using Code = DType::Code;
    const auto of = [](Code code) {
      return DType{.code = code, .bits = static_cast<std::uint8_t>(8 * sizeof(T))};
    };
    if constexpr (std::same_as<T, bool>) {
      return dtype::boolean;
    } else if constexpr (std::integral<T>) {
      return of(std::is_signed_v<T> ? Code::signed_integer : Code::unsigned_integer);
    } else if constexpr (std::same_as<T, float> || std::same_as<T, double>) {
      return of(Code::floating);
    } else if constexpr (std::same_as<T, __half>) {
      return dtype::float16;
    } else if constexpr (std::same_as<T, __nv_bfloat16>) {
      return dtype::bfloat16;
    } else if constexpr (std::same_as<T, __nv_fp8_e4m3>) {
      return DType{.code = Code::float8_e4m3fn, .bits = 8};
    } else if constexpr (std::same_as<T, __nv_fp8_e5m2>) {
      return DType{.code = Code::float8_e5m2, .bits = 8};
    } else if constexpr (requires(const T& z) {
                           requires std::floating_point<decltype(z.imag())>;
                           requires sizeof(T) == 2 * sizeof(z.real()) && sizeof(T) <= 16;
                         }) {
      return of(Code::complex);
    } else {
      return DType{};
    }
  }();
};

template <>
struct DTypeOf<void> {
  static constexpr DType value{};
};

/// Unknown for a type that has none.
template <class T>
inline constexpr DType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

namespace detail {

/// That of a tensor of `T`s. A plain struct is so many opaque bytes.
template <class T>
constexpr DType element_dtype() noexcept {
#ifdef __FLT16_MAX__
  if (std::same_as<std::remove_cv_t<T>, _Float16>) return dtype::float16;
#endif
  static_assert(sizeof(T) <= UINT16_MAX, "an element has at most 65535 bytes");
  return dtype_of<T>.bits != 0 ? dtype_of<T> : DType{.bits = 8, .lanes = sizeof(T)};
}

/// Whether elements of `stored` may be taken as those of `element`, which `element_dtype` gave.
constexpr bool can_stand_for(DType element, DType stored) noexcept {
  return element.code == DType::Code::opaque ? element.storage_bits() == stored.storage_bits()
                                             : element == stored;
}

}  // namespace detail

}  // namespace tenure
