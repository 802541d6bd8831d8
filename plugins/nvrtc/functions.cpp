#include "plugins/nvrtc/functions.hpp"

#include <algorithm>

#include "modules/support/tokens.hpp"

namespace tenure::nvrtc {
namespace {

using std::string_view;
using support::first_word;
using support::is_any;
using Tokens = std::vector<string_view>;

/// "ifdef" for "# ifdef A". Empty for any other token.
string_view directive_of(string_view token) {
  if (token[0] != '#') return {};
  return first_word(token.substr(std::min(token.find_first_not_of("# \t"), token.size())));
}

/// Splits the text into tokens. If the first branch of an `#if` leaves its braces unbalanced, the
/// other branches are skipped, so that the braces still match.
Tokens tokens_of(string_view text) {
  Tokens tokens;
  std::vector<int> braces_at_conditionals;
  int braces = 0;
  std::size_t skipped_level = 0;
  while (!text.empty()) {
    const string_view token = support::take_token(text);
    const string_view directive = directive_of(token);
    if (directive.starts_with("if")) {
      braces_at_conditionals.push_back(braces);
    } else if (directive.starts_with("el") && !braces_at_conditionals.empty()) {
      if (skipped_level == 0 && braces != braces_at_conditionals.back())
        skipped_level = braces_at_conditionals.size();
    } else if (directive == "endif" && !braces_at_conditionals.empty()) {
      if (skipped_level == braces_at_conditionals.size()) skipped_level = 0;
      braces_at_conditionals.pop_back();
    } else if (skipped_level == 0 && support::is_code(token)) {
      braces += static_cast<int>(token == "{") - static_cast<int>(token == "}");
      tokens.push_back(token);
    }
  }
  return tokens;
}

/// The index of the bracket that closes the one at `open`, or the number of tokens.
std::size_t closing(const Tokens& tokens, std::size_t open) {
  const string_view close = tokens[open] == "(" ? ")" : "}";
  int depth = 0;
  for (std::size_t at = open; at < tokens.size(); ++at) {
    depth += static_cast<int>(tokens[at] == tokens[open]) - static_cast<int>(tokens[at] == close);
    if (depth == 0) return at;
  }
  return tokens.size();
}

/// Where a function's declarator ends: at its trailing return type, at a constructor's
/// initialisers, or else at the end of the head.
std::size_t end_of_declarator(const Tokens& head) {
  for (std::size_t at = 1; at < head.size(); ++at) {
    if (is_any(head[at], {":", "->"}) && is_any(head[at - 1], {")", "const", "noexcept"}))
      return at;
  }
  return head.size();
}

/// The name of the function that `head` declares. Empty if it does not declare a function.
string_view name_in(const Tokens& head) {
  std::size_t end = end_of_declarator(head);
  for (;;) {
    if (end > 0 &&
        is_any(head[end - 1], {"const", "volatile", "&", "noexcept", "override", "final"})) {
      --end;
    } else if (end > 2 && is_any(head[end - 3], {"noexcept", "throw"}) && head[end - 1] == ")") {
      end -= 3;
    } else {
      break;
    }
  }
  if (end < 3 || head[end - 1] != ")" || std::ranges::count(head, "namespace") != 0) return {};
  // Neither `struct __align__(16) {` nor `struct Derived : decltype(base) {` is a function.
  if (end > 3 && is_any(head[end - 4], {"struct", "class", "union", "enum"})) return {};
  if (head[end - 3] == "decltype") return {};
  const auto keyword = std::ranges::find(head, "operator");
  return keyword != head.end() ? *keyword : head[end - 3];
}

}  // namespace

std::vector<Function> functions_in(std::string_view text) {
  const Tokens tokens = tokens_of(text);
  std::vector<Function> functions;
  Tokens head;
  for (std::size_t at = 0; at < tokens.size(); ++at) {
    const string_view token = tokens[at];
    const string_view name = token == "{" ? name_in(head) : "";
    if (token != "(" && name.empty()) {
      is_any(token, {"{", "}", ";"}) ? head.clear() : head.push_back(token);
      continue;
    }
    at = closing(tokens, at);
    if (at == tokens.size()) break;
    const std::size_t end = end_of_declarator(head);
    const bool initialises_member =
        end < head.size() && head[end] == ":" && !is_any(head.back(), {")", "}"});
    if (token == "(" || initialises_member) {
      head.insert(head.end(), {token, tokens[at]});
    } else {
      functions.push_back({head, name, {token.end(), tokens[at].begin()}});
      head.clear();
    }
  }
  return functions;
}

std::string without_code(std::string_view text) {
  std::string kept;
  while (!text.empty()) {
    const string_view token = support::take_token(text);
    const string_view directive = directive_of(token);
    if (directive.starts_with("if") || directive.starts_with("el") ||
        is_any(directive, {"endif", "define", "undef", "line"})) {
      kept += token;
    } else {
      kept.append(std::ranges::count(token, '\n'), '\n');
    }
  }
  return kept;
}

}  // namespace tenure::nvrtc
