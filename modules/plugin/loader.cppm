module;
#include <string>
#include <string_view>
#include <vector>
export module tenure.plugin:loader;

import tenure.core;

export namespace tenure {

/// A plugin could not be loaded. The message names its path and the cause.
class PluginError : public Error {
 public:
  using Error::Error;
  ~PluginError() override;
};

struct PluginInfo {
  std::string name{};
  std::string path{};
  std::vector<std::string> services{};
  /// Why it is unusable, and the fix; empty if it is usable.
  std::string problem{};
};

/// Every plugin that is loaded, or was found and failed to load. Each is asked whether it can work,
/// which opens the libraries that it needs.
///
/// Plugins are the `.so` files in the absolute folders of `TENURE_PLUGIN_PATH`, then in `tenure/`
/// beside the core library. The first of a name wins.
[[nodiscard]] std::vector<PluginInfo> plugins();

/// Loads a plugin by path, if there is a slash, or else by file name, without `.so`, from the
/// folders above. Returns its name. Loading the same file again does nothing.
std::string load_plugin(std::string_view name_or_path);

/// Withdraws a plugin's services. Its code stays mapped until the last object it made has gone.
/// Throws `UsageError` if none of that name is loaded.
void unload_plugin(std::string_view name);

}  // namespace tenure
