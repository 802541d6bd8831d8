/// Substitutes for what nvcc takes from the host's headers, which NVRTC does not have.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "plugins/nvrtc/diagnostics.hpp"
#include "plugins/nvrtc/includes.hpp"

namespace tenure::nvrtc {

/// Returns the substitute for a header such as "cstdint", "stdint.h" or "cufft.h", or nothing if
/// that header has no substitute.
std::optional<std::string> standard_header(std::string_view name);

/// A header that goes in front of the source.
struct Supplement {
  std::string name{};
  std::string text{};
  /// A flag that NVRTC needs with this header, if any.
  std::string flag{};
};

/// Returns a header that declares the name in an error, if nvcc would have provided that name.
/// These declarations are kept out of the substitute headers, where they would slow every compile
/// and could clash with the source's own.
std::optional<Supplement> supplement_for(const Diagnostic& error, const IncludeSearch& search);

}  // namespace tenure::nvrtc
