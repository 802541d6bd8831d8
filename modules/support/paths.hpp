#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tenure::support {

/// The value of an environment variable. Empty if the variable is not set, or the process is
/// privileged.
std::string environment(const char* variable);

/// Whether a variable turns something on. `0`, `off`, `false` and `no`, in any case, turn it off,
/// and any other value turns it on. If the variable is empty or not set, the result is
/// `by_default`.
bool is_on(const char* variable, bool by_default);

/// The non-empty entries of a colon-separated variable.
std::vector<std::filesystem::path> path_list(const char* variable);

/// The absolute folder of the program or shared object that holds `address`.
std::filesystem::path folder_of_code(const void* address);

}  // namespace tenure::support
