#pragma once

#include <fmt/base.h>

#include <string>

namespace tenure::support {

std::string vtext(fmt::string_view format, fmt::format_args arguments);

/// fmt::format with the formatter compiled once, so that no binary depends on a shared fmt.
template <class... T>
std::string text(fmt::format_string<T...> format, T&&... arguments) {
  return vtext(format.str, fmt::make_format_args(arguments...));
}

/// The message for an operation on an empty handle.
inline std::string empty_handle(const char* operation) {
  return std::string(operation) + ": the handle is empty; it was default-constructed or moved from";
}

}  // namespace tenure::support

using tenure::support::text;
