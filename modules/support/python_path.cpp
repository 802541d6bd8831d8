#include "modules/support/python_path.hpp"

#include <atomic>
#include <utility>

#include "modules/support/paths.hpp"

namespace tenure::support {
namespace {

/// None is ever freed, so a reader needs no lock, which a forked child could find taken.
struct Setting {
  std::vector<std::filesystem::path> folders;
  const Setting* earlier;  // Keeps it reachable for leak checkers.
};

std::atomic<const Setting*> latest;

}  // namespace

void set_python_path(std::vector<std::filesystem::path> folders) {
  const Setting* earlier = latest;
  if (earlier != nullptr && earlier->folders == folders) return;
  latest = new Setting{.folders = std::move(folders), .earlier = earlier};
}

std::vector<std::filesystem::path> python_path() {
  const Setting* setting = latest;
  return setting != nullptr ? setting->folders : path_list("PYTHONPATH");
}

}  // namespace tenure::support
