/// Finds the definitions of functions in C++ that is not preprocessed. It misses those that a macro
/// makes, and cannot tell which are the host's.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tenure::nvrtc {

/// The views are of the text that was searched.
struct Function {
  /// The tokens before the body, without those inside brackets.
  std::vector<std::string_view> head;
  /// One of `head`: the word before the parameters, or `operator`.
  std::string_view name;
  /// Between the braces.
  std::string_view body;
};

/// Those at namespace or class scope, in order.
std::vector<Function> functions_in(std::string_view text);

/// The text with only its line breaks, and the directives that affect the text after it.
std::string without_code(std::string_view text);

/// The letters, digits and underscores that the text starts with.
std::string_view first_word(std::string_view text);

}  // namespace tenure::nvrtc
