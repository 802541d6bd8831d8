#include "modules/support/tokens.hpp"

#include <algorithm>
#include <cctype>
#include <string>

namespace tenure::support {
namespace {

using std::string_view;

std::size_t length_through(string_view text, string_view end, std::size_t from) {
  return std::min(text.find(end, from), text.size()) + end.size();
}

/// The length through the first `end` that is not escaped by a backslash, or else to the end of the
/// line.
std::size_t length_in_line(string_view text, char end) {
  std::size_t at = 1;
  while (at < text.size() && text[at] != end && text[at] != '\n') at += text[at] == '\\' ? 2 : 1;
  return at < text.size() && text[at] != '\n' ? at + 1 : at;
}

string_view take(string_view& text, bool in_directive) {
  std::size_t length = first_word(text).size();
  if (length != 0) {
    if (is_any(text.substr(0, length), {"R", "LR", "uR", "UR", "u8R"}) &&
        text.substr(length).starts_with('"')) {
      const string_view delimiter = text.substr(length + 1, text.find('(') - length - 1);
      length = length_through(text, ')' + std::string(delimiter) + '"', length);
    } else if (std::isdigit(static_cast<unsigned char>(text[0])) != 0) {
      while (text.substr(length).starts_with('\'')) {
        length += 1 + first_word(text.substr(length + 1)).size();
      }
    }
  } else if (text.starts_with("/*")) {
    length = length_through(text, "*/", 2);
  } else if (text.starts_with("//")) {
    length = length_in_line(text, '\n');
  } else if (text[0] == '"' || text[0] == '\'') {
    length = length_in_line(text, text[0]);
  } else if (text[0] == '#' && !in_directive) {
    string_view rest = text;
    while (!rest.empty() && rest[0] != '\n') take(rest, true);
    length = text.size() - rest.size();
  } else if (text.starts_with("\\\r\n")) {
    length = 3;
  } else {
    length = is_any(text.substr(0, 2), {"::", "->", "\\\n"}) ? 2 : 1;
  }
  const string_view token = text.substr(0, length);
  text.remove_prefix(token.size());
  return token;
}

}  // namespace

bool in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

string_view first_word(string_view text) {
  return {text.begin(), std::ranges::find_if_not(text, in_word)};
}

bool is_any(string_view word, std::initializer_list<string_view> words) {
  return std::ranges::count(words, word) != 0;
}

string_view take_token(string_view& text) { return take(text, false); }

bool is_code(string_view token) {
  const auto first = static_cast<unsigned char>(token[0]);
  return first > ' ' && first != '#' && first != '\\' && !token.starts_with("//") &&
         !token.starts_with("/*");
}

}  // namespace tenure::support
