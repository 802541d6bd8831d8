/// Reading PTX word by word.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tenure::ptx {

/// A variable whose name is this prefix and a kernel's name says that the kernel was compiled with
/// `early_start`. Saved code keeps the variable, and so needs no format of its own.
inline constexpr std::string_view early_start_marker = "tenure_early_start$";

/// Takes the next word or punctuation mark from PTX, passing over comments and strings.
inline std::string_view next_token(std::string_view& rest) {
  const auto skip_past = [&](std::string_view end, std::size_t from) {
    const std::size_t found = rest.find(end, from);
    rest.remove_prefix(found == std::string_view::npos ? rest.size() : found + end.size());
  };
  const auto in_word = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '$' || c == '%' || c == '.';
  };
  while (!rest.empty()) {
    if (rest.starts_with("//")) {
      skip_past("\n", 2);
    } else if (rest.starts_with("/*")) {
      skip_past("*/", 2);
    } else if (rest[0] == '"') {
      skip_past("\"", 1);
    } else if (static_cast<unsigned char>(rest[0]) <= ' ') {
      rest.remove_prefix(1);
    } else {
      const auto length = std::ranges::find_if_not(rest, in_word) - rest.begin();
      const std::string_view token = rest.substr(0, std::max<std::size_t>(length, 1));
      rest.remove_prefix(token.size());
      return token;
    }
  }
  return {};
}

/// How deeply a token is nested. An opening bracket counts itself, and a closing one does not.
struct Depth {
  int parentheses = 0;
  int braces = 0;
};

/// Calls `visit(token, depth)` from just after a directive such as `.entry` to the end of the
/// definition or declaration.
template <class Visit>
void for_each_in_definition(std::string_view& rest, const Visit& visit) {
  Depth depth;
  std::string_view previous;
  for (std::string_view token; !(token = next_token(rest)).empty(); previous = token) {
    depth.parentheses += token == "(" ? 1 : token == ")" ? -1 : 0;
    depth.braces += token == "{" ? 1 : token == "}" ? -1 : 0;
    if (depth.braces == 0 && (token == "}" || (token == ";" && previous != ".pragma"))) return;
    visit(token, depth);
  }
}

/// The number that follows `mark` in a token. Zero if there is none, or it is absurd.
inline int number_after(std::string_view token, char mark) {
  token.remove_prefix(token.find(mark) + 1);
  std::uint8_t number = 0;
  std::from_chars(token.data(), token.data() + token.size(), number);
  return number;
}

}  // namespace tenure::ptx
