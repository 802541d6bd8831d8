#include "modules/support/paths.hpp"

#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace tenure::support {

std::string environment(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr ? value : "";
}

bool is_on(const char* variable, bool by_default) {
  const std::string value = environment(variable);
  if (value.empty()) return by_default;
  return std::ranges::none_of(std::array{"0", "off", "false", "no"},
                              [&](const char* off) { return strcasecmp(value.c_str(), off) == 0; });
}

std::vector<std::filesystem::path> path_list(const char* variable) {
  std::vector<std::filesystem::path> paths;
  std::istringstream entries(environment(variable));
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (!entry.empty()) paths.emplace_back(entry);
  }
  return paths;
}

std::filesystem::path folder_of_code(const void* address) {
  Dl_info info{};
  if (dladdr(address, &info) == 0 || info.dli_fname == nullptr) return {};
  std::error_code ignored;
  return std::filesystem::weakly_canonical(info.dli_fname, ignored).parent_path();
}

}  // namespace tenure::support
