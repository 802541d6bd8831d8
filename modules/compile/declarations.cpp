#include "modules/compile/declarations.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstddef>

namespace tenure::support {
namespace {

using std::string_view;
using Tokens = std::vector<string_view>;

bool in_word(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

/// The length of a literal or directive, up to an `end` that has no backslash before it. Neither
/// goes past the end of its line.
std::size_t length_up_to(string_view rest, char end) {
  std::size_t at = 1;
  while (at < rest.size() && rest[at] != end && rest[at] != '\n') at += rest[at] == '\\' ? 2 : 1;
  return at + 1;
}

/// Whether a kernel or variable could have this name.
bool is_name(string_view word) {
  constexpr auto keywords =
      std::to_array<string_view>({"alignas", "asm", "auto", "const", "decltype", "noexcept",
                                  "operator", "requires", "sizeof", "throw", "void"});
  return in_word(word[0]) && (word[0] < '0' || word[0] > '9') && !word.starts_with("__") &&
         std::ranges::count(keywords, word) == 0;
}

bool has(const Tokens& statement, string_view word) {
  return std::ranges::count(statement, word) != 0;
}

/// The last name before parentheses. An earlier one is a macro for an attribute.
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

/// What a brace after this statement adds to qualified names: "a::b::", or "::" in an unnamed
/// namespace, or nothing.
std::string scope_of(const Tokens& statement) {
  const auto keyword = std::ranges::find(statement, "namespace");
  if (keyword == statement.end()) return {};
  std::string scope;
  for (auto at = keyword + 1; at != statement.end(); ++at) scope += *at;
  return scope + "::";
}

}  // namespace

std::vector<string_view> tokens_of(string_view source) {
  Tokens tokens;
  for (string_view rest = source; !rest.empty();) {
    std::size_t length = 1;
    if (rest.starts_with("/*")) {
      length = std::min(rest.find("*/", 2), rest.size()) + 2;
    } else if (rest.starts_with("//") || rest[0] == '#') {
      length = length_up_to(rest, '\n');
    } else if (rest[0] == '"' || rest[0] == '\'') {
      length = length_up_to(rest, rest[0]);
    } else if (static_cast<unsigned char>(rest[0]) > ' ') {
      length = std::max<std::size_t>(std::ranges::find_if_not(rest, in_word) - rest.begin(), 1);
      tokens.push_back(rest.substr(0, length));
    }
    rest.remove_prefix(std::min(length, rest.size()));
  }
  return tokens;
}

void guess_declarations(string_view source, Declarations& found) {
  std::vector<std::string> scopes;
  const auto add = [&](std::set<std::string>& names, string_view name) {
    if (name.empty() || std::ranges::count(scopes, "::") != 0) return;
    std::string qualified;
    for (const std::string& scope : scopes) qualified += scope;
    names.insert(qualified.append(name));
  };
  // It leaves out what is in parentheses.
  Tokens statement;
  int depth = 0;
  for (const string_view token : tokens_of(source)) {
    if (depth == 0) statement.push_back(token);
    depth = std::max(depth + (token == "(" ? 1 : token == ")" ? -1 : 0), 0);
    if (depth != 0 || (token != "{" && token != "}" && token != ";")) continue;
    statement.pop_back();
    add(found.kernels, kernel_in(statement));
    add(found.constants, constant_in(statement));
    if (token == "{") scopes.push_back(scope_of(statement));
    if (token == "}" && !scopes.empty()) scopes.pop_back();
    statement.clear();
  }
}

}  // namespace tenure::support
