#include <algorithm>
#include <array>
#include <utility>

#include "modules/support/text.hpp"
#include "modules/support/tokens.hpp"
#include "plugins/nvrtc/functions.hpp"
#include "plugins/nvrtc/standard_headers.hpp"

namespace tenure::nvrtc {
namespace {

using std::string_view;

bool lists(string_view words, string_view word) {
  return text(" {} ", words).find(text(" {} ", word)) != std::string::npos;
}

/// NVRTC has these functions built in for float and double, and also with the suffix f.
constexpr string_view of_reals =
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 "
    "fabs fdim floor fma fmax fmin fmod hypot ilogb isfinite isinf isnan lgamma llrint llround log "
    "log10 log1p log2 logb lrint lround nearbyint nextafter pow remainder rint round signbit sin "
    "sinh sqrt tan tanh tgamma trunc";
/// These functions are built in too, but not all their arguments are floating-point.
constexpr string_view of_others = "abs frexp ldexp modf nan remquo scalbln scalbn";

/// An overload that converts integers and mixed types to double. Any other overload is more
/// specialised, and so is preferred.
constexpr char promotion[] = R"(
template <class __T, bool = __is_class(__T)> struct __tenure_real_{0} {{}};
template <class __T> struct __tenure_real_{0}<__T, false> {{ typedef double __type; }};
template <class... __T> __device__ auto {0}(__T... __x)
    -> decltype(::{0}(static_cast<typename __tenure_real_{0}<__T>::__type>(__x)...)) {{
  return ::{0}(static_cast<double>(__x)...);
}}
)";

/// Puts a built-in function in `std`. That would hide libcu++'s overloads for complex numbers, so a
/// forwarding template finds those by argument-dependent look-up.
constexpr char in_std[] = R"(
namespace __tenure_{0} {{
__device__ void {0}();
template <class... __T> __device__ auto __call(const __T&... __x) -> decltype({0}(__x...)) {{
  return {0}(__x...);
}}
}}
namespace std {{
using ::{0};
template <class... __T> __device__ auto {0}(const __T&... __x) -> decltype(::__tenure_{0}::__call(__x...)) {{
  return ::__tenure_{0}::__call(__x...);
}}
}}
)";

/// libcu++ has these only in some versions, and only with overloads of `isnan` and others that
/// clash with NVRTC's after `using namespace std`. The values are those of libcu++ and glibc.
constexpr string_view classification = R"(
#define FP_NAN 0
#define FP_INFINITE 1
#define FP_ZERO 2
#define FP_SUBNORMAL 3
#define FP_NORMAL 4
__device__ constexpr double __tenure_least(float) { return 1.17549435082228751e-38; }
template <class __T> __device__ constexpr double __tenure_least(__T) { return 2.225073858507201383e-308; }
template <class... __T> __device__ int fpclassify(__T... __x) {
  const double __size = ::fabs(double(__x)...), __least = __tenure_least(__x...);
  return ::isnan(__size) ? FP_NAN : ::isinf(__size) ? FP_INFINITE : __size == 0 ? FP_ZERO
         : __size < __least ? FP_SUBNORMAL : FP_NORMAL;
}
template <class... __T> __device__ bool isnormal(__T... __x) { return ::fpclassify(__x...) == FP_NORMAL; }
namespace std { using ::fpclassify; using ::isnormal; }
)";

/// NVRTC's own `std::move` and `std::forward` are ambiguous with libcu++'s. These replacements are
/// less specialised, so libcu++'s are preferred.
constexpr string_view casts = R"(
template <class __T> struct __tenure_referred { typedef __T __type; };
template <class __T> struct __tenure_referred<__T&> { typedef __T __type; };
namespace std {
template <class __T, class... __None> __device__ constexpr
typename __tenure_referred<__T>::__type&& move(__T&& __x, __None...) noexcept {
  static_assert(sizeof...(__None) == 0, "std::move of a range is cuda::std::move");
  return static_cast<typename __tenure_referred<__T>::__type&&>(__x);
}
template <class __T, class __U> __device__ constexpr __T&& forward(__U&& __x) noexcept {
  return static_cast<__T&&>(__x);
}
}
)";

struct Group {
  string_view names;
  string_view text;
};

/// nvcc includes the C library's headers in front of every source.
constexpr auto groups = std::to_array<Group>({
    {"FP_NAN FP_INFINITE FP_ZERO FP_SUBNORMAL FP_NORMAL fpclassify isnormal", classification},
    {"uint", "typedef unsigned uint;"},
    {"ushort", "typedef unsigned short ushort;"},
    {"ulong", "typedef unsigned long ulong;"},
    {"ssize_t", "typedef long ssize_t;"},
    {"off_t", "typedef long off_t;"},
    {"time_t", "typedef long time_t;"},
    {"float_t", "typedef float float_t; namespace std { using ::float_t; }"},
    {"double_t", "typedef double double_t; namespace std { using ::double_t; }"},
    {"FILE", "typedef struct _IO_FILE FILE; namespace std { using ::FILE; }"},
    {"RAND_MAX", "#define RAND_MAX 2147483647"},
    {"EXIT_SUCCESS EXIT_FAILURE", "#define EXIT_SUCCESS 0\n#define EXIT_FAILURE 1"},
    {"NULL size_t ptrdiff_t", "#include <cstdlib>"},
    {"int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t intptr_t uintptr_t",
     "#include <cstdint>"},
    {"CHAR_BIT CHAR_MIN CHAR_MAX SCHAR_MIN SCHAR_MAX UCHAR_MAX SHRT_MIN SHRT_MAX USHRT_MAX INT_MIN "
     "INT_MAX UINT_MAX LONG_MIN LONG_MAX ULONG_MAX LLONG_MIN LLONG_MAX ULLONG_MAX",
     "#include <climits>"},
    {"INFINITY NAN HUGE_VAL HUGE_VALF M_E M_LOG2E M_LOG10E M_LN2 M_LN10 M_PI M_PI_2 M_PI_4 M_1_PI "
     "M_2_PI M_2_SQRTPI M_SQRT2 M_SQRT1_2",
     "#include <cmath>"},
    {"min max", "#include <algorithm>"},
});

/// The unqualified name that an error reports as missing, ambiguous or without a matching overload.
string_view name_in(const Diagnostic& error) {
  if (!error.is_error()) return {};
  string_view name = error.quoted();
  if (error.says("instance of")) {
    if (name.starts_with("std::")) name.remove_prefix(name.find("::") + 2);
    return name;
  }
  const bool is_missing = (error.says("identifier \"") && error.says("is undefined")) ||
                          error.says("namespace \"std\" has no member") ||
                          error.says("the global scope has no");
  return is_missing ? name : string_view();
}

std::optional<std::string> mathematics_for(string_view name) {
  std::string shared = text(in_std, name);
  if (lists(of_reals, name)) return text(promotion, name) + shared;
  if (lists(of_others, name)) return shared;
  const string_view stem = name.substr(0, name.size() - 1);
  if (name.ends_with('f') && (lists(of_reals, stem) || lists(of_others, stem)))
    return text("namespace std {{ using ::{}; }}", name);
  return {};
}

/// libcu++ has a header for each algorithm, and for some other functions.
std::optional<std::string> from_libcudacxx(string_view name, const IncludeSearch& search) {
  for (const std::string& folder : search.toolkit_folders) {
    for (const char* part : {"__algorithm", "__cmath", "__cstdlib"}) {
      const std::string header = text("cuda/std/{}/{}.h", part, name);
      if (search.read(text("{}/{}", folder, header)))
        return text("#include <{}>\nnamespace std {{ using ::cuda::std::{}; }}", header, name);
    }
  }
  return {};
}

}  // namespace

std::optional<Supplement> supplement_for(const Diagnostic& error, const IncludeSearch& search) {
  const auto header = [](string_view name, string_view contents, const char* flag = "") {
    return Supplement{text("__tenure_{}.h", name), text("{}\n", contents), flag};
  };
  const string_view name = name_in(error);
  if (name.empty() || support::first_word(name) != name) return {};
  if (lists("move forward", name) && error.says("more than one instance"))
    return header("move", casts, "--builtin-move-forward=false");
  if (const auto contents = mathematics_for(name)) return header(name, *contents);
  for (const Group& group : groups) {
    if (lists(group.names, name)) return header(support::first_word(group.names), group.text);
  }
  // NVRTC's built-in copy of <library_types.h> hides the toolkit's, which can have more enums. Only
  // the libraries' host functions take them.
  if (name.starts_with("cuda") && is_in_toolkit(error.place, search) &&
      (error.place.find("/cublas") != string_view::npos ||
       error.place.find("/cufft") != string_view::npos)) {
    return header(name, text("enum {} : unsigned;", name));
  }
  if (!error.says("\"std")) return {};
  const std::optional<std::string> contents = from_libcudacxx(name, search);
  return contents ? std::optional(header(name, *contents)) : std::nullopt;
}

}  // namespace tenure::nvrtc
