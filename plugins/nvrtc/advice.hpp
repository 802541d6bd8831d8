/// Adds advice to NVRTC's errors, where the log alone does not show the fix.
#pragma once

#include <functional>
#include <string>

#include "plugins/nvrtc/includes.hpp"

namespace tenure::nvrtc {

/// Compiles another version of the source, and gives its log.
using LogOf = std::function<std::string(const IncludeSearch&)>;

/// Returns the log of a failure, followed by a line that starts with "note: " for each piece of
/// advice.
std::string with_advice(std::string log, const IncludeSearch& search, bool has_toolkit_headers,
                        const LogOf& log_of);

}  // namespace tenure::nvrtc
