#include "modules/support/python_path.hpp"

#include <atomic>
#include <utility>

#include "modules/support/paths.hpp"

namespace tenure::support {
namespace {

/// A `Setting` is never freed, so a reader needs no lock. A forked child could find a lock taken.
struct Setting {
  std::vector<std::filesystem::path> folders;
  const Setting* earlier;  // Keeps old settings reachable for leak checkers.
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
