/// Splits C++ source into tokens, without preprocessing it.
#pragma once

#include <initializer_list>
#include <string_view>

namespace tenure::support {

/// Whether a name or a number can have this character.
bool in_word(char c);

/// The name or number that `text` begins with. Empty if it begins with neither.
std::string_view first_word(std::string_view text);

bool is_any(std::string_view word, std::initializer_list<std::string_view> words);

/// Removes and returns the next token of a text that is not empty: a word, a literal, a comment, a
/// whole directive, or else one or two characters.
std::string_view take_token(std::string_view& text);

/// False for white space, comments, directives and line continuations.
bool is_code(std::string_view token);

}  // namespace tenure::support
