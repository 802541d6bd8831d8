#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tenure::support {

/// The value of an environment variable. Empty if the variable is not set, or the process is
/// privileged.
std::string environment(const char* variable);

/// The non-empty entries of a colon-separated variable.
std::vector<std::filesystem::path> path_list(const char* variable);

/// The absolute folder of the program or shared object that holds `address`.
std::filesystem::path folder_of_code(const void* address);

}  // namespace tenure::support
