/// Finds the parameter types of kernels.
///
/// A second pass of the compiler's front end costs nearly as much as a compile. So the kernels'
/// names are guessed from the source's text and from the option `names`, and the compile that makes
/// the code also reports their types, which are stored in the code's cache entry. Only a kernel
/// that the guess missed takes a second pass, when it is first looked up.
module;
#include <algorithm>
#include <array>
#include <boost/core/demangle.hpp>
#include <cctype>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
#include "modules/support/tokens.hpp"
module tenure.compile;

import :internal;

namespace tenure {

/// Questions about types, which are added to a compile of CUDA C++.
///
/// Templates that encode each parameter's type as a number are appended to the source. The numbers
/// are read back from the mangled name of a kernel that is only declared, so the compiled code is
/// the same, byte for byte, as without the probe.
class Probe {
 public:
  /// What a question is about. A variable is reported as if it were a kernel whose one parameter is
  /// the variable's address.
  enum class Subject : std::uint8_t { kernel, variable };

  Probe();

  /// Asks about an expression, which must compile in `scope`, such as "a::b::". The answer is
  /// stored under `key`.
  void ask(const std::string& expression, const std::string& key, Subject subject,
           std::string_view scope = {});
  /// Asks about a qualified name. The source need not declare the name, unless it names a template.
  /// A kernel's `parameters`, such as "(float*, int)", distinguish it from other functions of that
  /// name.
  void ask_of_name(const std::string& name, const std::string& key, Subject subject,
                   std::string_view parameters = {});

  /// Returns the source with the questions, and adds their names to `options`.
  [[nodiscard]] std::string add_to(std::string_view source, CompileOptions& options) const;
  /// Moves the answers from the output's symbols to its types.
  void take_answers(backend::CompilerOutput& output) const;

  [[nodiscard]] static bool appears_in(std::string_view log);
  /// Looks up an answer in `types`, which may be the concatenated types of several outputs.
  [[nodiscard]] static std::optional<Signature> find(std::string_view types,
                                                     const std::string& name);

 private:
  void add_stand_in(std::string_view scope, std::string_view word);

  std::string text_;
  std::set<std::string> stand_ins_;
  /// Each name expression, and the name that it asks about.
  std::vector<std::pair<std::string, std::string>> questions_;
};

namespace {

/// The templates that encode a parameter as a number. The number has one byte each for the dtype's
/// code, the dtype's bits, the form and the flags, and then 16 bits each for the alignment and the
/// size. This text comes after the user's macros, so it uses only reserved names.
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

/// How a demangled name shows an unnamed namespace.
constexpr std::string_view unnamed = "(anonymous namespace)::";

/// Removes unnamed namespaces from a demangled name, which gives its spelling in the source.
std::string without_unnamed(std::string_view name) {
  std::string spelt(name);
  for (std::size_t at = 0; (at = spelt.find(unnamed, at)) != std::string::npos;)
    spelt.erase(at, unnamed.size());
  return spelt;
}

/// "a::b::" for "a::b::name<c::d>".
std::string_view scope_in(std::string_view name) {
  const std::size_t end = name.substr(0, name.find('<')).rfind("::");
  return name.substr(0, end == std::string_view::npos ? 0 : end + 2);
}

std::string in_scope(std::string_view scope, const std::string& declarations) {
  if (scope.empty()) return declarations;
  const std::size_t end = scope.find("::");
  return text("namespace {} {{ {} }}", scope.starts_with(unnamed) ? "" : scope.substr(0, end),
              in_scope(scope.substr(end + 2), declarations));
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

/// Declares a fallback for `word` in the scope, so that a wrongly guessed name still compiles. A
/// qualified look-up follows a using-directive only if it finds nothing else, so the fallback never
/// hides the source's own declaration.
void Probe::add_stand_in(std::string_view scope, std::string_view word) {
  if (!stand_ins_.insert(text("{}{}", scope, word)).second) return;
  text_ += in_scope(scope,
                    text("namespace __absent{0} {{ enum {{ {1} }}; }} using namespace __absent{0};",
                         stand_ins_.size(), word)) +
           '\n';
}

void Probe::ask_of_name(const std::string& name, const std::string& key, Subject subject,
                        std::string_view parameters) {
  const std::string_view scope = scope_in(name);
  const std::string_view last = std::string_view(name).substr(scope.size());
  const std::string_view word = last.substr(0, last.find('<'));
  // An unnamed namespace cannot qualify a name, so the question is asked from inside it. A fallback
  // in the enclosing scope keeps the look-up from finding another name further out.
  const bool from_inside = scope.find(unnamed) != std::string_view::npos;
  if (from_inside) {
    add_stand_in(scope_in(scope.substr(0, scope.size() - 2)), word);
  } else if (word == last) {
    add_stand_in(scope, word);
  }
  std::string expression = from_inside ? std::string(last) : "::" + name;
  if (!parameters.empty()) expression = text("static_cast<void (*){}>({})", parameters, expression);
  ask(without_unnamed(expression), key, subject, from_inside ? scope : "");
}

void Probe::ask(const std::string& expression, const std::string& key, Subject subject,
                std::string_view scope) {
  // The second overload is chosen if the name is overloaded, or is not the expected kind of thing.
  text_ += in_scope(
      scope,
      text("template <class __R> __device__ auto __tenure_ask{0}(int) -> decltype(__R::{1}({2}));\n"
           "template <class> __device__ ::__tenure::__unknown __tenure_ask{0}(...);\n",
           questions_.size(), subject == Subject::kernel ? "__kernel" : "__variable", expression));
  questions_.emplace_back(
      text("__tenure::__probe<decltype(::{}__tenure_ask{}<__tenure::__reader>(0))>",
           without_unnamed(scope), questions_.size()),
      key);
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
    // An item of the option `names` may be spelt in many ways, so take the name from its symbol.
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

namespace {

/// Qualified names, such as "ns::scale".
struct Declarations {
  std::set<std::string> kernels;
  /// The kernels that are `extern "C"`.
  std::set<std::string> unmangled;
  /// Variables that are both `__device__` and const.
  std::set<std::string> constants;
};

using std::string_view;
using Tokens = std::vector<string_view>;

/// Whether a kernel or variable could have this name.
bool is_name(string_view word) {
  constexpr auto keywords =
      std::to_array<string_view>({"alignas", "asm", "auto", "const", "decltype", "noexcept",
                                  "operator", "requires", "sizeof", "throw", "void"});
  return support::in_word(word[0]) && (word[0] < '0' || word[0] > '9') && !word.starts_with("__") &&
         std::ranges::count(keywords, word) == 0;
}

bool has(const Tokens& statement, string_view word) {
  return std::ranges::count(statement, word) != 0;
}

/// The name of the kernel that a statement declares: the last name before parentheses. An earlier
/// such name is a macro for an attribute.
string_view kernel_in(const Tokens& statement) {
  string_view name;
  for (auto at = std::ranges::find(statement, "__global__"); at != statement.end(); ++at) {
    if (*at == "(" && is_name(at[-1])) name = at[-1];
  }
  return name;
}

string_view constant_in(const Tokens& statement) {
  if (!has(statement, "const") && !has(statement, "constexpr")) return {};
  for (auto at = std::ranges::find(statement, "__device__"); at != statement.end(); ++at) {
    if (*at == "(" && !at[-1].starts_with("__") && at[-1] != "alignas") return {};  // A function.
    if (*at == "[" || *at == "=") return is_name(at[-1]) ? at[-1] : string_view();
  }
  return {};
}

/// What a brace after this statement adds to qualified names, such as "a::b::".
std::string scope_of(const Tokens& statement) {
  const auto keyword = std::ranges::find(statement, "namespace");
  if (keyword == statement.end()) return {};
  std::string scope;
  for (auto at = keyword + 1; at != statement.end(); ++at) scope += *at;
  return scope.empty() ? std::string(unnamed) : scope + "::";
}

Tokens tokens_of(string_view source) {
  Tokens tokens;
  while (!source.empty()) {
    const string_view token = support::take_token(source);
    // The only literal that matters is the language of a linkage.
    const bool is_literal = token.ends_with('"') || token.ends_with('\'');
    const bool follows_extern = !tokens.empty() && tokens.back() == "extern";
    if (support::is_code(token) && (!is_literal || follows_extern)) tokens.push_back(token);
  }
  return tokens;
}

/// Adds the kernels and constants that the source seems to declare. The text is not preprocessed,
/// so some names may be wrong and some missing.
void guess_declarations(string_view source, Declarations& found) {
  struct Scope {
    std::string name;
    bool is_c;
  };
  std::vector<Scope> scopes;
  const auto add = [&](std::set<std::string>& names, string_view name) {
    if (name.empty()) return;
    std::string qualified;
    for (const Scope& scope : scopes) qualified += scope.name;
    names.insert(qualified.append(name));
  };
  // The statement's tokens, without those in parentheses.
  Tokens statement;
  int depth = 0;
  for (const string_view token : tokens_of(source)) {
    if (depth == 0) statement.push_back(token);
    depth = std::max(depth + (token == "(" ? 1 : token == ")" ? -1 : 0), 0);
    if (depth != 0 || (token != "{" && token != "}" && token != ";")) continue;
    statement.pop_back();
    add(found.kernels, kernel_in(statement));
    add(found.constants, constant_in(statement));
    const bool is_c = has(statement, R"("C")") ||
                      (!has(statement, R"("C++")") && !scopes.empty() && scopes.back().is_c);
    if (is_c && !has(statement, "static")) add(found.unmangled, kernel_in(statement));
    if (token == "{") scopes.push_back({scope_of(statement), is_c});
    if (token == "}" && !scopes.empty()) scopes.pop_back();
    statement.clear();
  }
}

Probe probe_for(std::string_view source, const CompileOptions& options) {
  Declarations guessed;
  guess_declarations(source, guessed);
  for (const Header& header : options.headers) guess_declarations(header.text, guessed);
  Probe probe;
  std::set<std::string_view> listed;
  for (const std::string& expression : options.names) {
    probe.ask(expression, expression, Probe::Subject::kernel);
    for (const std::string_view word : tokens_of(expression)) listed.insert(word);
  }
  const auto ask = [&](const std::string& name, Probe::Subject subject) {
    const std::string word = name.substr(name.rfind(':') + 1);
    // A fallback for this name would make a listed expression that has the same word ambiguous.
    if (!listed.contains(word))
      probe.ask_of_name(name, guessed.unmangled.contains(name) ? word : name, subject);
  };
  for (const std::string& name : guessed.kernels) ask(name, Probe::Subject::kernel);
  for (const std::string& name : guessed.constants) {
    if (!guessed.kernels.contains(name) && name.find(unnamed) == std::string::npos)
      ask(name, Probe::Subject::variable);
  }
  return probe;
}

CompileOptions for_second_pass(const CudaSource& source) {
  CompileOptions options = source.options;
  options.names.clear();
  options.flags.emplace_back(backend::syntax_only);
  return options;
}

Probe probe_for(const std::set<std::string>& kernels) {
  Probe probe;
  for (const std::string& name : kernels) probe.ask_of_name(name, name, Probe::Subject::kernel);
  return probe;
}

/// Runs a second pass of the compiler, and returns the types that it finds, or nothing if it fails.
std::optional<std::string> ask_again(const CudaSource& source, const Probe& probe) {
  CompileOptions options = for_second_pass(source);
  const std::string probed = probe.add_to(source.text, options);
  try {
    backend::CompilerOutput output = run_cuda_compiler(source.name, probed, options);
    // If a header has changed since the compile, the answer may not describe the compiled code.
    if (!source.files.empty() && !output.files.empty() && output.files != source.files) return "";
    probe.take_answers(output);
    return std::move(output.types);
  } catch (const Error&) {
    return {};
  }
}

/// Returns the qualified name of an `extern "C"` kernel, which its symbol does not show. This adds
/// a conflicting declaration of the symbol, and reads the name from the compiler's error. Empty if
/// there is no such error.
std::string qualified_name_of(const std::string& symbol, const CudaSource& source) try {
  (void)run_cuda_compiler(
      source.name,
      text("{}\nnamespace __tenure {{ extern \"C\" __device__ int {}; }}\n", source.text, symbol),
      for_second_pass(source));
  return {};
} catch (const Error& error) {
  const std::string_view log = error.what();
  const std::size_t end = log.find(text("::{}\"", symbol));
  const std::size_t open = log.rfind('"', end);
  if (end == std::string_view::npos || open == std::string_view::npos) return {};
  std::string name = text("{}::{}", log.substr(open + 1, end - open - 1), symbol);
  constexpr std::string_view in_log = "<unnamed>::";
  for (std::size_t at = 0; (at = name.find(in_log)) != std::string::npos;)
    name.replace(at, in_log.size(), unnamed);
  return name;
}

/// "(float*, int)" for "_Z5scalePfi".
std::string parameters_of(const std::string& symbol) {
  const std::string whole = boost::core::demangle(symbol.c_str());
  const std::string name = support::source_name(symbol);
  return whole.substr(whole.find(name) + name.size());
}

/// Asks about a kernel that its name alone does not find, because another function has the same
/// name, or because the kernel is `extern "C"` inside a namespace.
std::string ask_of_symbol(const std::string& symbol, const CudaSource& source) {
  const std::string name = name_in_source(symbol);
  Probe probe;
  if (name != symbol) {
    probe.ask_of_name(name, name, Probe::Subject::kernel, parameters_of(symbol));
  } else if (const std::string qualified = qualified_name_of(symbol, source); !qualified.empty()) {
    probe.ask_of_name(qualified, name, Probe::Subject::kernel);
  } else {
    return {};
  }
  return ask_again(source, probe).value_or("");
}

}  // namespace

std::string name_in_source(const std::string& symbol) {
  std::string name = support::source_name(symbol);
  // The compiler wraps what has internal linkage in a namespace of its own.
  if (name.starts_with("_INTERNAL_") && name.find("::") != std::string::npos)
    name.erase(0, name.find("::") + 2);
  return name;
}

backend::CompilerOutput compile_with_types(backend::Compiler& compiler,
                                           std::span<const backend::CompilerInput> inputs,
                                           const CompileOptions& options, Watch& watch) {
  const Probe probe = probe_for(inputs[0].bytes, options);
  CompileOptions asking = options;
  const std::string probed = probe.add_to(inputs[0].bytes, asking);
  std::string types;
  try {
    backend::CompilerOutput output =
        compiler.run(std::array{backend::CompilerInput{inputs[0].name, probed}}, asking, watch);
    probe.take_answers(output);
    if (!Probe::appears_in(output.log)) return output;
    types = std::move(output.types);
  } catch (const CompileError& error) {
    if (!Probe::appears_in(error.what())) throw;
  }
  // The probe caused an error or a warning. It must change neither the outcome nor the log, so
  // compile again without it.
  watch = Watch();
  backend::CompilerOutput output = compiler.run(inputs, options, watch);
  output.types = std::move(types);
  return output;
}

Types::Types(std::string known, CudaSources sources, const std::vector<std::string>& kernels)
    : sources_(std::move(sources)), known_(std::move(known)) {
  std::set<std::string> ambiguous;
  for (const std::string& symbol : kernels) {
    const std::string name = name_in_source(symbol);
    // Overloads share a name.
    if (!nameable_.try_emplace(name, symbol).second) ambiguous.insert(name);
  }
  for (const std::string& name : ambiguous) nameable_.erase(name);
}

std::optional<Signature> Types::signature_of(const std::string& symbol) {
  const std::string name = name_in_source(symbol);
  if (!nameable_.contains(name)) return {};
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  if (!Probe::find(known_, name)) complete(name);
  return Probe::find(known_, name);
}

bool Types::is_const(const std::string& variable) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Signature> address = Probe::find(known_, name_in_source(variable));
  return address && address->size() == 1 && !(*address)[0].writes;
}

std::string Types::all() {
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, symbol] : nameable_) {
    if (!Probe::find(known_, name)) complete(name);
  }
  return known_;
}

void Types::complete(const std::string& name) {
  if (!asked_.insert(name).second) return;
  // One pass can answer for all the missing kernels, but fails if any of them cannot be spelt.
  if (!std::exchange(asked_for_all_, true)) {
    std::set<std::string> wanted;
    for (const auto& [each, symbol] : nameable_) {
      if (!Probe::find(known_, each)) wanted.insert(each);
    }
    for (const std::shared_ptr<const CudaSource>& source : sources_) {
      const std::optional<std::string> answers = ask_again(*source, probe_for(wanted));
      known_ += answers.value_or("");
      if (!answers && wanted.size() > 1) unanswered_.push_back(source);
    }
  }
  for (const std::shared_ptr<const CudaSource>& source : unanswered_) {
    if (!Probe::find(known_, name)) known_ += ask_again(*source, probe_for({name})).value_or("");
  }
  for (const std::shared_ptr<const CudaSource>& source : sources_) {
    if (!Probe::find(known_, name)) known_ += ask_of_symbol(nameable_.at(name), *source);
  }
}

}  // namespace tenure
