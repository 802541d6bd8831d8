#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

namespace cli {

using Words = std::span<const std::string_view>;

/// The error for a wrong command line, which gives exit status 2.
struct BadUsage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each command takes the arguments after its name, and returns the exit status.

int cache(Words words);
int compile(Words words);
int doctor(Words words);
int plugins(Words words);

}  // namespace cli
