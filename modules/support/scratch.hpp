#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

namespace tenure::support {

/// A new, private folder in the temporary directory, removed with all that it holds.
class ScratchFolder {
 public:
  /// Throws `std::system_error`.
  ScratchFolder() {
    std::string name = absolute(std::filesystem::temp_directory_path()) / "tenure-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), name);
    }
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    // A forked child leaves the folder for its parent to remove.
    if (getpid() == creator_) remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  pid_t creator_ = getpid();
};

}  // namespace tenure::support
