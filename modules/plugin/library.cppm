module;
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>
module tenure.plugin:library;

import tenure.core;
import :service;

namespace tenure::detail {

/// A mapped plugin file. Everything the plugin makes leads here, so it is unmapped last.
class Library final : public Owner {
 public:
  /// Maps the file and does the handshake. Throws `PluginError`.
  explicit Library(const std::filesystem::path& path);
  ~Library() override;

  [[nodiscard]] const backend::Manifest& manifest() const noexcept { return *manifest_; }
  Kind add_kind(std::string_view name, KindOptions options);
  void* native() override { return mapping_; }

 private:
  void* mapping_ = nullptr;
  const backend::Manifest* manifest_ = nullptr;
  std::vector<Kind> kinds_;
};

[[noreturn]] void refuse_plugin(const std::filesystem::path& path, std::string_view cause);

/// In order of precedence. Relative entries are included, to be reported rather than searched.
std::vector<std::filesystem::path> plugin_folders();

}  // namespace tenure::detail
