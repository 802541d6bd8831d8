/// What the plugin offers. Programs include this, and do not link the plugin.
#pragma once

#include <filesystem>
#include <string_view>

import tenure;
import tenure.plugin;

namespace mapped_file {

inline constexpr std::string_view service_name = "mapped_file";

class Mapper : public tenure::backend::Service {
 public:
  /// A whole file as a read-only tensor of one axis. It stays mapped until its last view and its
  /// last use have gone, and must not shrink meanwhile. Throws `tenure::UsageError`.
  virtual tenure::Tensor map(const std::filesystem::path& path, tenure::DType dtype) = 0;

 protected:
  using Service::Service;
};

/// Throws `tenure::Unavailable` if the plugin is not loaded.
inline tenure::Tensor map(const std::filesystem::path& path, tenure::DType dtype) {
  static tenure::backend::ServiceLookup lookup(service_name);
  return lookup.get<Mapper>()->map(path, dtype);
}

}  // namespace mapped_file
