/// Finds every file that a source could include, which NVRTC does not report. It ignores
/// conditions and comments, so it may find too many, but never too few.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tenure::nvrtc {

inline constexpr std::string_view utf8_mark = "\xef\xbb\xbf";

/// A source or header that is in memory.
struct Text {
  std::string_view name;
  std::string_view text;
};

struct IncludeSearch {
  std::vector<Text> texts{};
  /// NVRTC's options.
  std::vector<std::string> flags{};
  /// Headers below these are NVIDIA's, whose macros name only headers that they also spell out.
  std::vector<std::string> toolkit_folders{};
  /// Called once for each place where a header could be.
  std::function<std::optional<std::string>(const std::string& path)> read{};
};

/// False if the output may depend on more than the files that were read: on a header named by a
/// macro, on the time, or on a flag that reads or writes files.
bool read_includes(const IncludeSearch& search);

/// NVRTC cannot read a header that starts with UTF-8's byte order mark. These headers, by name,
/// stand in for each that does, unless its name could also mean another file.
std::map<std::string, std::string> unmarked_headers(const IncludeSearch& search);

/// For each name that may be included and is not in memory, the real paths of the files that have
/// it.
std::map<std::string, std::set<std::string>> files_by_name(const IncludeSearch& search);

/// The folders that the flags add to the search.
std::vector<std::string> include_folders(const std::vector<std::string>& flags);

/// Whether a path is below one of the toolkit's folders.
bool is_in_toolkit(std::string_view path, const IncludeSearch& search);

/// A text that is not the toolkit's, and that a copy in memory can replace.
struct UserFile {
  /// Its name in memory, or else its real path.
  std::string name{};
  std::string text{};
  /// For a file on disk, the names that include it, and a header that leads from those to `name`.
  std::vector<std::string> aliases{};
  std::string redirection{};
};

/// Leaves out a file that has a name in common with another.
std::vector<UserFile> user_files(const IncludeSearch& search);

/// The search with views of these files in place of the originals.
IncludeSearch with_files(IncludeSearch search, const std::vector<UserFile>& files);

}  // namespace tenure::nvrtc
