#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tenure::support {

/// Qualified names, such as "ns::scale".
struct Declarations {
  std::set<std::string> kernels;
  /// Variables that are both `__device__` and const.
  std::set<std::string> constants;
};

/// Adds what CUDA C++ seems to declare. The text is not preprocessed, so some names may be wrong,
/// and some missing.
void guess_declarations(std::string_view source, Declarations& found);

/// The words and punctuation marks of C++, without its comments, literals and directives.
std::vector<std::string_view> tokens_of(std::string_view source);

}  // namespace tenure::support
