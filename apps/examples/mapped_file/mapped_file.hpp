/// The interface of the plugin's service. Programs include this header, and do not link the plugin.
#pragma once

#include <filesystem>
#include <string_view>

import tenure;
import tenure.plugin;

namespace mapped_file {

inline constexpr std::string_view service_name = "mapped_file";

class Mapper : public tenure::backend::Service {
 public:
  /// Maps a whole file as a read-only tensor with one axis. The file stays mapped until its last
  /// view is dropped and the last work that uses it has finished, and must not shrink meanwhile.
  /// Throws `tenure::UsageError` if the file cannot be mapped, or does not hold a whole number of
  /// elements.
  virtual tenure::Tensor map(const std::filesystem::path& path, tenure::DType dtype) = 0;

 protected:
  using Service::Service;
};

/// Finds the service and calls `Mapper::map`. Throws `tenure::Unavailable` if the plugin is not
/// loaded.
inline tenure::Tensor map(const std::filesystem::path& path, tenure::DType dtype) {
  static tenure::backend::ServiceLookup lookup(service_name);
  return lookup.get<Mapper>()->map(path, dtype);
}

}  // namespace mapped_file
