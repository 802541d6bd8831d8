/// What nvcc takes from the host's headers, which NVRTC does not have.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "plugins/nvrtc/diagnostics.hpp"
#include "plugins/nvrtc/includes.hpp"

namespace tenure::nvrtc {

/// The text for a name such as "cstdint", "stdint.h" or "cufft.h". Empty if it is none of them.
std::optional<std::string> standard_header(std::string_view name);

/// A header that goes in front of the source.
struct Supplement {
  std::string name{};
  std::string text{};
  /// An option that NVRTC needs with it, if any.
  std::string flag{};
};

/// Declares the name that an error is about, if nvcc would have had it. These declarations are in
/// no standard header, where they would slow every compile and could clash with the source's own.
std::optional<Supplement> supplement_for(const Diagnostic& error, const IncludeSearch& search);

}  // namespace tenure::nvrtc
