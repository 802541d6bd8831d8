/// The folders that Python imports from, which is where NVIDIA's wheels are. The Python package
/// sets them and plugins read them, so these functions are in libtenure.so alone.
#pragma once

#include <filesystem>
#include <vector>

namespace tenure::support {

void set_python_path(std::vector<std::filesystem::path> folders);

/// The folders that were last set, or else the entries of `PYTHONPATH`. Some may be relative, or
/// empty.
std::vector<std::filesystem::path> python_path();

}  // namespace tenure::support
