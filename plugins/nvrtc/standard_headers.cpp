#include "plugins/nvrtc/standard_headers.hpp"

#include <algorithm>
#include <array>

#include "modules/support/text.hpp"

namespace tenure::nvrtc {
namespace {

struct Header {
  std::string_view name;
  /// The libcu++ header that provides this header's contents, if any.
  std::string_view in_libcudacxx;
  std::string_view more{};
  /// Text that goes before the libcu++ header.
  std::string_view first{};
};

// NVRTC has these functions built in. Taking libcu++'s instead would make every call ambiguous
// after `using namespace std`.
constexpr std::string_view mathematics = R"(
namespace std {
#define __TENURE_REAL(name)                                                        \
  using ::name;                                                                    \
  template <class T, class = decltype(T() % 1)> __device__ auto name(T x) { return ::name(double(x)); }
__TENURE_REAL(acos) __TENURE_REAL(acosh) __TENURE_REAL(asin) __TENURE_REAL(asinh) __TENURE_REAL(atan)
__TENURE_REAL(atanh) __TENURE_REAL(cbrt) __TENURE_REAL(ceil) __TENURE_REAL(cos) __TENURE_REAL(cosh)
__TENURE_REAL(erf) __TENURE_REAL(erfc) __TENURE_REAL(exp) __TENURE_REAL(exp2) __TENURE_REAL(expm1)
__TENURE_REAL(fabs) __TENURE_REAL(floor) __TENURE_REAL(ilogb) __TENURE_REAL(lgamma) __TENURE_REAL(llrint)
__TENURE_REAL(llround) __TENURE_REAL(log) __TENURE_REAL(log10) __TENURE_REAL(log1p) __TENURE_REAL(log2)
__TENURE_REAL(logb) __TENURE_REAL(lrint) __TENURE_REAL(lround) __TENURE_REAL(nearbyint) __TENURE_REAL(rint)
__TENURE_REAL(round) __TENURE_REAL(sin) __TENURE_REAL(sinh) __TENURE_REAL(sqrt) __TENURE_REAL(tan)
__TENURE_REAL(tanh) __TENURE_REAL(tgamma) __TENURE_REAL(trunc)
#undef __TENURE_REAL
using ::abs, ::atan2, ::copysign, ::fdim, ::fma, ::fmax, ::fmin, ::fmod, ::frexp, ::hypot, ::isfinite,
    ::isinf, ::isnan, ::ldexp, ::modf, ::nan, ::nextafter, ::pow, ::remainder, ::remquo, ::scalbn, ::signbit,
    ::ceilf, ::cosf, ::expf, ::fabsf, ::floorf, ::fmaf, ::fmaxf, ::fminf, ::logf, ::powf, ::sinf, ::sqrtf, ::tanhf;
}
#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#ifndef HUGE_VAL
#define HUGE_VAL __builtin_bit_cast(double, 0x7ff0000000000000)
#endif
#ifndef HUGE_VALF
#define HUGE_VALF __builtin_bit_cast(float, 0x7f800000)
#endif
#ifndef M_PI
#define M_E 2.718281828459045235
#define M_LOG2E 1.442695040888963407
#define M_LOG10E 0.434294481903251828
#define M_LN2 0.693147180559945309
#define M_LN10 2.302585092994045684
#define M_PI 3.141592653589793238
#define M_PI_2 1.570796326794896619
#define M_PI_4 0.785398163397448310
#define M_1_PI 0.318309886183790672
#define M_2_PI 0.636619772367581343
#define M_2_SQRTPI 1.128379167095512574
#define M_SQRT2 1.414213562373095049
#define M_SQRT1_2 0.707106781186547524
#endif
)";

// In CUDA 12.4, libcu++'s <complex> includes "cmath", and would get Tenure's substitute. Later
// versions redefine two of the substitute's macros, so that warning is suppressed.
constexpr std::string_view before_complex = R"(
#pragma nv_diag_suppress 47
#include <cuda/std/cmath>
#pragma nv_diag_default 47
)";

// libcu++ expects the host's headers to define these macros.
constexpr std::string_view floating_limits = R"(
#ifndef FLT_MAX
#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_EPSILON 1.1920928955078125e-7F
#define FLT_MIN 1.17549435082228751e-38F
#define FLT_MAX 3.40282346638528860e38F
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_EPSILON 2.220446049250313081e-16
#define DBL_MIN 2.225073858507201383e-308
#define DBL_MAX 1.797693134862315708e308
#endif
)";

// CUDA 12.4's libcu++ does not have these.
constexpr std::string_view extremes = R"(
#if __has_include(<cuda/std/__algorithm/clamp.h>)
#include <cuda/std/__algorithm/clamp.h>
#include <cuda/std/__algorithm/max.h>
#include <cuda/std/__algorithm/min.h>
#else
#include <cuda/std/initializer_list>
namespace std {
template <class T> constexpr __device__ const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr __device__ const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr __device__ const T& clamp(const T& x, const T& low, const T& high) {
  return x < low ? low : high < x ? high : x;
}
template <class T> constexpr __device__ T min(initializer_list<T> all) {
  const T* best = all.begin();
  for (const T& each : all) best = &::std::min(*best, each);
  return *best;
}
template <class T> constexpr __device__ T max(initializer_list<T> all) {
  const T* best = all.begin();
  for (const T& each : all) best = &::std::max(*best, each);
  return *best;
}
}
#endif
)";

/// Defines PRId64 and the other format macros, for the types of libcu++'s <cstdint>.
std::string format_macros() {
  std::string macros;
  const auto define = [&](std::string_view type, std::string_view length) {
    for (const char conversion : std::string_view("diouxX")) {
      macros += text("#ifndef PRI{0}{1}\n#define PRI{0}{1} \"{2}{0}\"\n#endif\n", conversion, type,
                     length);
    }
  };
  for (const int bits : {8, 16, 32, 64}) {
    for (const char* kind : {"", "LEAST", "FAST"})
      define(text("{}{}", kind, bits), bits == 64 ? "ll" : "");
  }
  define("MAX", "ll");
  define("PTR", "ll");
  return macros;
}

// Substitutes for the headers of cuBLAS and cuFFT, for when those libraries are not installed. They
// have only the types that device code and declarations need.
constexpr std::string_view cublas = R"(#pragma once
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
typedef struct cublasContext* cublasHandle_t;
typedef struct cublasLtContext* cublasLtHandle_t;
enum cublasStatus_t : unsigned;
enum cublasOperation_t : unsigned;
enum cublasComputeType_t : unsigned;
)";

constexpr std::string_view cufft = R"(#pragma once
#include <cuComplex.h>
typedef float cufftReal;
typedef double cufftDoubleReal;
typedef cuComplex cufftComplex;
typedef cuDoubleComplex cufftDoubleComplex;
typedef int cufftHandle;
typedef enum cufftResult_t : unsigned {} cufftResult;
typedef enum cufftType_t : unsigned {} cufftType;
#define CUFFT_FORWARD -1
#define CUFFT_INVERSE 1
)";

constexpr auto headers = std::to_array<Header>({
    {"algorithm", "utility", extremes},
    {"array", "array"},
    {"atomic", "atomic"},
    {"bit", "bit"},
    {"cassert", ""},
    {"cfloat", "", floating_limits},
    {"cinttypes", "cstdint"},
    {"climits", "climits"},
    {"cmath", "", mathematics},
    {"complex", "complex", "", before_complex},
    {"concepts", "concepts"},
    {"cstdbool", ""},
    {"cstddef", "cstddef"},
    {"cstdint", "cstdint"},
    {"cstdio", "", "namespace std { using ::printf; }"},
    {"cstdlib", "", "namespace std { using ::abs, ::labs, ::llabs, ::malloc, ::free; }"},
    {"cstring", "", "namespace std { using ::memcpy, ::memset; }"},
    {"ctime", "ctime"},
    {"functional", "functional"},
    {"initializer_list", "initializer_list"},
    {"iterator", "iterator"},
    {"limits", "limits"},
    {"new", ""},
    {"numbers", "numbers"},
    {"numeric", "numeric"},
    {"optional", "optional"},
    {"ratio", "ratio"},
    {"span", "span"},
    {"tuple", "tuple"},
    {"type_traits", "type_traits"},
    {"utility", "utility"},
    {"variant", "variant"},
});

}  // namespace

std::optional<std::string> standard_header(std::string_view name) {
  if (name == "cublas_v2.h") return std::string(cublas);
  if (name == "cublasLt.h") return "#include <cublas_v2.h>\n";
  if (name == "cufft.h") return std::string(cufft);
  if (name == "cuda_profiler_api.h") return "\n";
  const std::string wanted =
      name.ends_with(".h") ? text("c{}", name.substr(0, name.size() - 2)) : std::string(name);
  const auto* header = std::ranges::find(headers, wanted, &Header::name);
  if (header == headers.end()) return {};
  const std::string library =
      header->in_libcudacxx.empty()
          ? ""
          : text(
                "#include <cuda/std/{}>\nnamespace cuda {{ namespace std {{}} }}\nnamespace std {{ "
                "using namespace ::cuda::std; }}\n",
                header->in_libcudacxx);
  return text(
      "#ifndef __TENURE_{0}\n#define __TENURE_{0}\n{1}{2}\nnamespace std {{ using ::size_t, "
      "::ptrdiff_t; }}\n"
      "#ifndef NULL\n#define NULL 0\n#endif\n#endif\n",
      wanted, std::string(header->first) + library,
      wanted == "cinttypes" ? format_macros() : std::string(header->more));
}

}  // namespace tenure::nvrtc
