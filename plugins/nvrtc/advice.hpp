/// What NVRTC's log leaves the user to guess.
#pragma once

#include <functional>
#include <string>

#include "plugins/nvrtc/includes.hpp"

namespace tenure::nvrtc {

/// Compiles another version of the source, and gives its log.
using LogOf = std::function<std::string(const IncludeSearch&)>;

/// The log of a failure, and then a line that starts with "note: " for each piece of advice.
std::string with_advice(std::string log, const IncludeSearch& search, bool has_toolkit_headers,
                        const LogOf& log_of);

}  // namespace tenure::nvrtc
