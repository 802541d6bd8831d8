/// Checks of compile options that the library and the `tenure` command share.
#pragma once

#include <string_view>

namespace tenure::support {

constexpr bool is_architecture(std::string_view name) {
  if (name.ends_with('a') || name.ends_with('f')) name.remove_suffix(1);
  return name.starts_with("sm_") && (name.size() == 5 || name.size() == 6) &&
         name.find_first_not_of("0123456789", 3) == std::string_view::npos;
}

/// Whether `count` is a valid limit on a thread's registers. Zero means no limit.
constexpr bool is_register_limit(int count) { return count == 0 || (count >= 16 && count <= 255); }

}  // namespace tenure::support
