/// Asks the compiler for types. Templates are appended to the source, which turn each parameter
/// into a number, and the numbers are read from the mangled name of a kernel that is only declared.
/// The compiled code is the same as without them.
module;
#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

/// A number has a byte each for the dtype's code and bits, the form, and flags. Then come 16 bits
/// each for the alignment and the size. It follows the user's macros, so all its names are
/// reserved.
constexpr std::string_view templates = R"(

#line 1 "__tenure_probe"
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
namespace __tenure {
typedef unsigned long long __word;
template <__word __n> struct __is { static const __word __value = __n; };
template <class __T, bool = __is_enum(__T)> struct __dtype : __is<3> {};
template <class __T> struct __dtype<__T, true> : __dtype<__underlying_type(__T)> {};
#define __TENURE_DTYPE(__type, __code, __bytes) \
  template <> struct __dtype<__type, false> : __is<__code | 8 * __bytes << 8> {};
#define __TENURE_INTEGERS(__type)                    \
  __TENURE_DTYPE(signed __type, 0, sizeof(__type))   \
  __TENURE_DTYPE(unsigned __type, 1, sizeof(__type))
__TENURE_INTEGERS(char) __TENURE_INTEGERS(short) __TENURE_INTEGERS(int) __TENURE_INTEGERS(long)
__TENURE_INTEGERS(long long)
__TENURE_DTYPE(char, (char(-1) > 0), 1) __TENURE_DTYPE(bool, 6, 1)
__TENURE_DTYPE(float, 2, 4) __TENURE_DTYPE(double, 2, 8) __TENURE_DTYPE(::__half, 2, 2)
__TENURE_DTYPE(::__nv_bfloat16, 4, 2)
__TENURE_DTYPE(::__nv_fp8_e4m3, 10, 1) __TENURE_DTYPE(::__nv_fp8_e5m2, 12, 1)

template <class __T, class = void> struct __aligned : __is<0> {};
template <class __T> struct __aligned<__T, decltype(void(sizeof(__T)))> : __is<alignof(__T)> {};
template <> struct __aligned<void, void> : __is<0> {};
template <class __T> struct __element : __is<__dtype<__T>::__value | 1 << 24 | __aligned<__T>::__value << 32> {};
template <class __T> struct __element<const __T> : __is<__element<__T>::__value & ~(1ULL << 24)> {};
template <class __T> struct __element<volatile __T> : __element<__T> {};
template <class __T> struct __element<const volatile __T> : __element<const __T> {};

template <class __T, class = void> struct __parameter
    : __is<__dtype<__T>::__value | (__dtype<__T>::__value == 3 && (__is_class(__T) || __is_union(__T))) << 25> {};
template <class __T> struct __parameter<__T*, void> : __is<__element<__T>::__value | 1 << 16> {};
template <class __T> struct __parameter<__T, decltype(void((typename __T::strided_element*)0))>
    : __is<__element<typename __T::strided_element>::__value | 2 << 16> {};

template <__word...> struct __list {};
struct __unknown {};
struct __reader {
  template <class... __T> static __device__
  __list<(__parameter<__T>::__value | __word(sizeof(__T)) << 48)...> __kernel(void (*)(__T...));
  template <class __T> static __device__ __list<__parameter<__T*>::__value> __variable(__T&);
};
template <class> __global__ void __probe();
}
)";

/// Makes "::a::b::name" mean something even if the source does not declare it. A qualified look-up
/// follows a using-directive only if it finds nothing else.
std::string stand_in_for(std::string_view name) {
  const std::size_t end = name.find("::");
  if (end == std::string_view::npos)
    return text("namespace __absent {{ enum {{ {} }}; }} using namespace __absent;", name);
  return text("namespace {} {{ {} }}", name.substr(0, end), stand_in_for(name.substr(end + 2)));
}

Signature read_signature(std::string_view mangled) {
  std::vector<Parameter> parameters;
  for (std::size_t at = mangled.find("Ly"); at != std::string_view::npos;
       at = mangled.find("Ly", at + 1)) {
    std::uint64_t word = 0;
    std::from_chars(mangled.data() + at + 2, mangled.data() + mangled.size(), word);
    const auto byte = [word](unsigned index) {
      return static_cast<std::uint8_t>(word >> 8 * index);
    };
    parameters.push_back({.form = static_cast<Parameter::Form>(byte(2)),
                          .dtype = {.code = static_cast<DType::Code>(byte(0)), .bits = byte(1)},
                          .size = word >> 48U,
                          .writes = (byte(3) & 1U) != 0,
                          .alignment = word >> 32U & 0xffffU,
                          .is_record = (byte(3) & 2U) != 0});
  }
  return Signature(std::move(parameters));
}

}  // namespace

Probe::Probe() : text_(templates) {}

void Probe::ask_of_name(const std::string& name, Subject subject) {
  text_ += stand_in_for(name) + '\n';
  ask("::" + name, name, subject);
}

void Probe::ask(const std::string& expression, const std::string& name, Subject subject) {
  // For an overloaded name, or anything of another sort, the second of these is chosen.
  text_ += text(
      "namespace __tenure {{\n"
      "template <class __R> __device__ auto __ask{0}(int) -> decltype(__R::{1}({2}));\n"
      "template <class> __device__ __unknown __ask{0}(...);\n"
      "}}\n",
      questions_.size(), subject == Subject::kernel ? "__kernel" : "__variable", expression);
  questions_.emplace_back(
      text("__tenure::__probe<decltype(__tenure::__ask{}<__tenure::__reader>(0))>",
           questions_.size()),
      name);
}

std::string Probe::add_to(std::string_view source, CompileOptions& options) const {
  for (const auto& [question, name] : questions_) options.names.push_back(question);
  return std::string(source) + text_;
}

void Probe::take_answers(backend::CompilerOutput& output) const {
  for (const auto& [question, name] : questions_) {
    const std::string answer = output.symbols.at(question);
    output.symbols.erase(question);
    if (answer.find("__unknown") != std::string::npos) continue;
    // One of the option `names` may be spelt in any way, so its symbol gives the name.
    const auto symbol = output.symbols.find(name);
    const bool is_listed = symbol != output.symbols.end();
    output.types += text("\n{}\t{}", is_listed ? name_in_source(symbol->second) : name, answer);
  }
}

bool Probe::appears_in(std::string_view log) {
  return log.find("__tenure_probe") != std::string_view::npos ||
         log.find("__tenure::") != std::string_view::npos;
}

std::optional<Signature> Probe::find(std::string_view types, const std::string& name) {
  const std::string key = text("\n{}\t", name);
  const std::size_t at = types.find(key);
  if (at == std::string_view::npos) return {};
  types.remove_prefix(at + key.size());
  return read_signature(types.substr(0, types.find('\n')));
}

}  // namespace tenure
