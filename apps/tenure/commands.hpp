#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

namespace cli {

using Words = std::span<const std::string_view>;

/// The command line is wrong: exit status 2.
struct BadUsage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each takes the words after its name, and returns the exit status.

int cache(Words words);
int compile(Words words);
int doctor(Words words);
int plugins(Words words);

}  // namespace cli
