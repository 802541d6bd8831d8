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

/// The type of a tensor's elements. It can describe every type of DLPack 1.3.
///
/// ```cpp
/// tenure::DType half = tenure::dtype::float16;
/// tenure::DType single = tenure::dtype_of<float>;
/// tenure::DType fp8 = tenure::DType::parse("float8_e4m3fn");
/// ```
///
/// A default-constructed `DType` has no bits, and means "unknown".
struct alignas(8) DType {  // One word, since copying six freshly stored bytes would stall.
  /// The family of a type. The values are those of DLPack's `DLDataTypeCode`.
  ///
  /// In the names of the small floats, `e` and `m` give the bits of the exponent and the mantissa.
  /// The suffix `fn` means no infinities, `uz` no negative zero, and `u` no sign.
  enum class Code : std::uint8_t {
    signed_integer,      ///< A signed integer.
    unsigned_integer,    ///< An unsigned integer.
    floating,            ///< An IEEE 754 floating-point number.
    opaque,              ///< Bits that Tenure does not interpret, such as a struct's.
    bfloat,              ///< A bfloat16 floating-point number.
    complex,             ///< A complex number. `bits` covers both parts.
    boolean,             ///< A boolean.
    float8_e3m4,         ///< An 8-bit E3M4 float.
    float8_e4m3,         ///< An 8-bit E4M3 float that has infinities.
    float8_e4m3b11fnuz,  ///< An 8-bit E4M3 float with an exponent bias of 11.
    float8_e4m3fn,       ///< An 8-bit E4M3 float, as CUDA's `__nv_fp8_e4m3`.
    float8_e4m3fnuz,     ///< An 8-bit E4M3 float with no infinities or negative zero.
    float8_e5m2,         ///< An 8-bit E5M2 float, as CUDA's `__nv_fp8_e5m2`.
    float8_e5m2fnuz,     ///< An 8-bit E5M2 float with no infinities or negative zero.
    float8_e8m0fnu,      ///< An 8-bit power of two, used as a scale factor.
    float6_e2m3fn,       ///< A 6-bit E2M3 float.
    float6_e3m2fn,       ///< A 6-bit E3M2 float.
    float4_e2m1fn,       ///< A 4-bit E2M1 float.
  };

  /// The family of the type.
  Code code = Code::opaque;
  /// The width of one lane, in bits.
  std::uint8_t bits = 0;
  /// The number of values in one element, which is more than 1 for a vector type such as `int8x4`.
  std::uint16_t lanes = 1;
  /// Whether an element that is not a whole number of bytes is padded to whole bytes. If false,
  /// such elements are packed.
  bool padded = false;

  /// Returns the distance in bits between neighbouring elements of a contiguous tensor.
  [[nodiscard]] constexpr int storage_bits() const noexcept {
    return padded ? (bits * lanes + 7) / 8 * 8 : bits * lanes;
  }

  /// Parses a name that `to_string` writes, such as `bfloat16`, `int8x4` or `float8_e4m3fn`.
  ///
  /// @throws UsageError if the name is not that of a dtype.
  static DType parse(std::string_view name);

  /// Returns whether two dtypes are equal. `padded` is ignored if an element is a whole number of
  /// bytes.
  friend constexpr bool operator==(DType a, DType b) noexcept {
    return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes &&
           (a.padded == b.padded || a.bits * a.lanes % 8 == 0);
  }
};

/// Returns a dtype's name as NumPy spells it, followed by any lanes and padding: `float32`,
/// `int8x4`, `float6_e2m3fn_padded`. Throws nothing.
std::string to_string(DType dtype);

/// Constants for the common dtypes. Get the others from `DType::parse`.
namespace dtype {
/// A boolean that is stored in one byte.
inline constexpr DType boolean{.code = DType::Code::boolean, .bits = 8};
/// An 8-bit signed integer.
inline constexpr DType int8{.code = DType::Code::signed_integer, .bits = 8};
/// A 16-bit signed integer.
inline constexpr DType int16{.code = DType::Code::signed_integer, .bits = 16};
/// A 32-bit signed integer.
inline constexpr DType int32{.code = DType::Code::signed_integer, .bits = 32};
/// A 64-bit signed integer.
inline constexpr DType int64{.code = DType::Code::signed_integer, .bits = 64};
/// An 8-bit unsigned integer.
inline constexpr DType uint8{.code = DType::Code::unsigned_integer, .bits = 8};
/// A 16-bit unsigned integer.
inline constexpr DType uint16{.code = DType::Code::unsigned_integer, .bits = 16};
/// A 32-bit unsigned integer.
inline constexpr DType uint32{.code = DType::Code::unsigned_integer, .bits = 32};
/// A 64-bit unsigned integer.
inline constexpr DType uint64{.code = DType::Code::unsigned_integer, .bits = 64};
/// An IEEE half-precision float, as CUDA's `__half`.
inline constexpr DType float16{.code = DType::Code::floating, .bits = 16};
/// A 16-bit float with the range of `float`, as CUDA's `__nv_bfloat16`.
inline constexpr DType bfloat16{.code = DType::Code::bfloat, .bits = 16};
/// An IEEE single-precision float, as `float`.
inline constexpr DType float32{.code = DType::Code::floating, .bits = 32};
/// An IEEE double-precision float, as `double`.
inline constexpr DType float64{.code = DType::Code::floating, .bits = 64};
/// A complex number made of two `float` values.
inline constexpr DType complex64{.code = DType::Code::complex, .bits = 64};
/// A complex number made of two `double` values.
inline constexpr DType complex128{.code = DType::Code::complex, .bits = 128};
}  // namespace dtype

/// Maps a C++ type to its `DType`. Specialise it for a type of your own, and read it through
/// `dtype_of`.
///
/// Tenure knows `bool`, the integer types, `float`, `double`, `std::complex` of those two,
/// `__half`, `__nv_bfloat16`, `__nv_fp8_e4m3` and `__nv_fp8_e5m2`. For any other type, only the
/// size is checked against a tensor's dtype.
///
/// A specialisation has one member, a `static constexpr DType` called `value`.
template <class T>
struct DTypeOf {
  /// The dtype of `T`, or the unknown dtype if `T` has none.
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

/// Maps `void` to the unknown dtype.
template <>
struct DTypeOf<void> {
  /// The unknown dtype.
  static constexpr DType value{};
};

/// The dtype of the C++ type `T`, ignoring `const` and `volatile`. It is the unknown dtype if
/// `DTypeOf` does not know the type.
template <class T>
inline constexpr DType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

namespace detail {

/// Returns the dtype of a tensor of `T`. A plain struct becomes `sizeof(T)` lanes of opaque bytes.
template <class T>
constexpr DType element_dtype() noexcept {
#ifdef __FLT16_MAX__
  if (std::same_as<std::remove_cv_t<T>, _Float16>) return dtype::float16;
#endif
  static_assert(sizeof(T) <= UINT16_MAX, "an element has at most 65535 bytes");
  return dtype_of<T>.bits != 0 ? dtype_of<T> : DType{.bits = 8, .lanes = sizeof(T)};
}

/// Whether elements of dtype `stored` may be accessed as `element`, a result of `element_dtype`.
constexpr bool can_stand_for(DType element, DType stored) noexcept {
  return element.code == DType::Code::opaque ? element.storage_bits() == stored.storage_bits()
                                             : element == stored;
}

}  // namespace detail

}  // namespace tenure
