/// Kernels' and variables' symbols, and the names that they have in the source.
#pragma once

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <cctype>
#include <string>
#include <string_view>
#include <vector>

namespace tenure::support {

/// A kernel's name as its source has it, for messages: "scale<float>" for "_Z5scaleIfEvPT_".
inline std::string source_name(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  const std::string whole = boost::core::demangle(symbol.c_str());
  std::string_view name = whole;
  if (name.starts_with("void ")) name.remove_prefix(name.find(' ') + 1);
  // Takes off the parameters, whose types may have brackets of their own.
  for (int depth = 0; name.ends_with(')') || depth > 0;) {
    depth += name.back() == ')' ? 1 : name.back() == '(' ? -1 : 0;
    name.remove_suffix(1);
    if (depth == 0 || name.empty()) break;
  }
  return std::string(name);
}

/// Removes white space and any leading `&` or `::`, so that two spellings of one name compare
/// equal.
inline std::string squeezed(std::string name) {
  std::erase_if(name, [](unsigned char c) { return std::isspace(c) != 0; });
  name.erase(0, name.find_first_not_of("&:"));
  return name;
}

/// The symbols whose full source name is `name`. If there are none, the symbols that match `name`
/// without their namespaces or template arguments.
inline std::vector<std::string> symbols_named(const std::string& name,
                                              const std::vector<std::string>& symbols) {
  const std::string wanted = squeezed(name);
  std::vector<std::string> whole;
  std::vector<std::string> partly;
  for (const std::string& symbol : symbols) {
    std::string full = squeezed(source_name(symbol));
    if (full == wanted) whole.push_back(symbol);
    if (wanted.find('<') == std::string::npos) full.resize(std::min(full.size(), full.find('<')));
    if (full == wanted || full.ends_with("::" + wanted)) partly.push_back(symbol);
  }
  return whole.empty() ? partly : whole;
}

/// The symbol of a variable: "_ZN2ns5countE" for "ns::count". Outside a namespace the symbol is the
/// name itself.
inline std::string symbol_of_variable(const std::string& name) {
  std::string qualified = squeezed(name);
  if (qualified.find("::") == std::string::npos) return qualified;
  std::string symbol = "_ZN";
  for (std::size_t begin = 0; begin < qualified.size();) {
    const std::size_t end = std::min(qualified.find("::", begin), qualified.size());
    symbol += std::to_string(end - begin) + qualified.substr(begin, end - begin);
    begin = end + 2;
  }
  return symbol + 'E';
}

}  // namespace tenure::support
