/// Rewrites PTX so that its kernels can overlap the end of the kernel before them.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "modules/device/code/ptx.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

using ptx::next_token;
using std::string_view;

/// A kernel or a device function. The views point into the PTX.
struct Function {
  string_view name;
  bool is_kernel = false;
  /// The brace that opens the body. Empty if the function is only declared.
  string_view brace;
  /// The `.nc` of each load that goes through the read-only cache.
  std::vector<string_view> read_only_loads;
  bool calls = false;
  /// The function has its own `griddepcontrol`, or reads in a way that a wait does not order.
  bool is_unsuitable = false;
};

void read_instruction(string_view token, Function& function) {
  const auto is = [token](string_view opcode) {
    return token.starts_with(opcode) && token.substr(opcode.size()).starts_with('.');
  };
  function.calls |= token == "call" || is("call");
  function.is_unsuitable |= is("griddepcontrol") || is("tex") || is("tld4") || is("ldu");
  // After a qualifier such as `.L1::no_allocate`, the rest of the instruction is another token.
  for (std::size_t at = 0; (at = token.find(".nc", at)) != string_view::npos; ++at) {
    const string_view after = token.substr(at + 3);
    if (after.empty() || after.starts_with('.'))
      function.read_only_loads.push_back(token.substr(at, 3));
  }
}

/// Reads from just after `.entry` or `.func` to the end of the definition or declaration.
Function read_function(string_view& rest) {
  Function function;
  ptx::for_each_in_definition(rest, [&](string_view token, ptx::Depth depth) {
    if (depth.braces == 0 && depth.parentheses == 0 && function.name.empty() && token != ")" &&
        !token.starts_with('.')) {
      function.name = token;
    }
    if (token == "{" && function.brace.empty()) function.brace = token;
    if (depth.braces != 0) read_instruction(token, function);
  });
  return function;
}

/// Whether a call could lead to unsuitable code, or to code that is not in this PTX.
bool has_unsuitable_callee(const std::vector<Function>& functions) {
  constexpr std::array<string_view, 4> harmless{"vprintf", "__assertfail", "malloc", "free"};
  std::vector<string_view> known(harmless.begin(), harmless.end());
  for (const Function& function : functions) {
    if (!function.brace.empty()) known.push_back(function.name);
  }
  std::ranges::sort(known);
  return std::ranges::any_of(functions, [&](const Function& function) {
    return !function.is_kernel &&
           (function.is_unsuitable || !std::ranges::binary_search(known, function.name));
  });
}

}  // namespace

std::string with_early_start(string_view ptx) {
  constexpr int first_with_early_start = 90;
  int architecture = 0;
  std::vector<Function> functions;
  for (string_view rest = ptx, token; !(token = next_token(rest)).empty();) {
    if (token == ".target") architecture = ptx::number_after(next_token(rest), '_');
    if (token != ".entry" && token != ".func") continue;
    functions.push_back(read_function(rest));
    functions.back().is_kernel = token == ".entry";
  }
  if (architecture < first_with_early_start) return std::string(ptx);

  const bool calls_are_unsafe = has_unsuitable_callee(functions);
  std::string result;
  std::string markers;
  std::size_t copied = 0;
  const auto replace = [&](string_view part, string_view with) {
    const auto begin = static_cast<std::size_t>(part.data() - ptx.data());
    result.append(ptx.substr(copied, begin - copied)).append(with);
    copied = begin + part.size();
  };
  for (const Function& function : functions) {
    if (function.brace.empty() || function.is_unsuitable || (function.calls && calls_are_unsafe))
      continue;
    if (function.is_kernel) {
      replace(function.brace, "{ griddepcontrol.launch_dependents; griddepcontrol.wait;");
      markers += text(".weak .global .b8 {}{};\n", ptx::early_start_marker, function.name);
    }
    // Such a load is outside the memory model, so the assembler may move it above the wait.
    for (const string_view qualifier : function.read_only_loads) replace(qualifier, "");
  }
  result.append(ptx.substr(copied));
  return markers.empty() ? result : result + '\n' + markers;
}

}  // namespace tenure::backend
