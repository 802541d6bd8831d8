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
  /// The toolkit's include folders. Where NVIDIA's headers include a header through a macro, they
  /// also spell that header's name out, so such includes need not prevent caching.
  std::vector<std::string> toolkit_folders{};
  /// Reads a file. A scan calls it once for each path at which a header could be.
  std::function<std::optional<std::string>(const std::string& path)> read{};
};

/// Reads every file that the source could include. Returns false if the output may depend on more
/// than those files: on a header named by a macro, on the time, or on a flag that reads or writes
/// files.
bool read_includes(const IncludeSearch& search);

/// NVRTC cannot read a header that starts with the UTF-8 byte order mark. Returns in-memory copies
/// of such headers without the mark, by name. A name that could also mean another file is skipped.
std::map<std::string, std::string> unmarked_headers(const IncludeSearch& search);

/// Maps each name that may be included, and is not in memory, to the real paths of the files that
/// it could mean.
std::map<std::string, std::set<std::string>> files_by_name(const IncludeSearch& search);

/// The folders that the flags add to the search.
std::vector<std::string> include_folders(const std::vector<std::string>& flags);

/// Whether a path is below one of the toolkit's folders.
bool is_in_toolkit(std::string_view path, const IncludeSearch& search);

/// A source or header that is not the toolkit's, and that an edited copy in memory can replace.
struct UserFile {
  /// The name of a text in memory, or the real path of a file on disk.
  std::string name{};
  std::string text{};
  /// For a file on disk, `aliases` has the names by which it is included, and `redirection` is a
  /// header for each alias that includes `name`.
  std::vector<std::string> aliases{};
  std::string redirection{};
};

/// Returns the source and the user's headers. Leaves out a file whose include name could also mean
/// another file.
std::vector<UserFile> user_files(const IncludeSearch& search);

/// Returns `search` with these files in place of the originals. The result holds views of `files`.
IncludeSearch with_files(IncludeSearch search, const std::vector<UserFile>& files);

}  // namespace tenure::nvrtc
