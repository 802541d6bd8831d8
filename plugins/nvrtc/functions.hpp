/// Finds function definitions in C++ that has not been preprocessed. It misses functions that a
/// macro defines, and cannot tell host functions from device functions.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tenure::nvrtc {

/// A function definition, as views of the text that was searched.
struct Function {
  /// The tokens before the body, without those inside brackets.
  std::vector<std::string_view> head;
  /// The token of `head` that names the function: the word before the parameters, or `operator`.
  std::string_view name;
  /// The text between the braces.
  std::string_view body;
};

/// Returns the functions that are defined at namespace or class scope, in order.
std::vector<Function> functions_in(std::string_view text);

/// Removes everything from the text but its line breaks, and the directives that affect later text.
std::string without_code(std::string_view text);

}  // namespace tenure::nvrtc
