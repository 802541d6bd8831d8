#include "plugins/nvrtc/includes.hpp"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <filesystem>
#include <set>
#include <system_error>
#include <unordered_set>
#include <utility>
#include "modules/support/tokens.hpp"

namespace tenure::nvrtc {
namespace {

constexpr std::size_t none = std::string_view::npos;
constexpr std::string_view blanks = " \t\f\v";
constexpr std::size_t most_places = 1'000'000;

/// Uses memmem, which is faster than `string_view::find` over the megabytes that CUB includes.
std::size_t find(std::string_view in, std::string_view word, std::size_t from = 0) {
  const void* found = memmem(in.data() + from, in.size() - from, word.data(), word.size());
  return found != nullptr ? static_cast<const char*>(found) - in.data() : none;
}

bool has_any(std::string_view in, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return find(in, word) != none; });
}

using support::in_word;

std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

/// Drops leading blanks and comments.
std::string_view skip_space(std::string_view text) {
  for (;;) {
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    const std::size_t end = text.starts_with("/*") ? text.find("*/", 2) : none;
    if (end == none) return text;
    text.remove_prefix(end + 2);
  }
}

/// Joins lines that end in a backslash.
std::string splice(std::string_view text) {
  std::string joined;
  for (std::size_t at = text.find('\\'); at != none; at = text.find('\\')) {
    std::size_t end = text.find_first_not_of(" \t", at + 1);
    if (end != none && text.substr(end).starts_with("\r\n")) ++end;
    const bool continues = end != none && (text[end] == '\n' || text[end] == '\r');
    joined += text.substr(0, continues ? at : at + 1);
    text.remove_prefix(continues ? end + 1 : at + 1);
  }
  return joined.append(text);
}

/// Whether a word that follows `before` could be the name of a directive.
bool starts_directive(std::string_view before) {
  before = trim_end(before);
  for (const std::string_view mark : {"#", "%:", "?\?="}) {
    if (!before.ends_with(mark)) continue;
    before = trim_end(before.substr(0, before.size() - mark.size()));
    return before.empty() || before.ends_with('\n') || before.ends_with('\r') ||
           before.ends_with("*/");
  }
  return before.ends_with("*/");
}

std::string folder_of(std::string_view path) {
  return std::string(path.substr(0, path.rfind('/') + 1));
}

std::string real_path(const std::string& folder) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(folder.empty() ? "." : folder, ignored);
}

/// The values of an option, in each of NVRTC's spellings.
std::vector<std::string> values_of(const std::vector<std::string>& flags,
                                   std::initializer_list<std::string_view> spellings) {
  std::vector<std::string> values;
  for (std::size_t i = 0; i < flags.size(); ++i) {
    for (const std::string_view spelling : spellings) {
      std::string_view flag = flags[i];
      flag.remove_prefix(std::min(flag.find_first_not_of(blanks), flag.size()));
      if (!flag.starts_with(spelling)) continue;
      flag.remove_prefix(std::min(flag.find_first_not_of("= \t", spelling.size()), flag.size()));
      values.emplace_back(flag.empty() && i + 1 < flags.size() ? flags[i + 1] : flag);
    }
  }
  return values;
}

class Scanner {
 public:
  explicit Scanner(const IncludeSearch& search) : search_(search) {
    for (const std::string& folder : include_folders(search.flags)) {
      const bool of_toolkit = std::ranges::count(search.toolkit_folders, real_path(folder)) != 0;
      folders_.push_back({folder + '/', of_toolkit});
    }
  }

  bool run() {
    const Folder beside_source{folder_of(search_.texts.front().name)};
    for (const std::string& flag : search_.flags) {
      if (flag.starts_with("-D") || flag.starts_with("--define-macro")) {
        scan(flag, beside_source);
      } else if (!flag.starts_with("-I") && !flag.starts_with("--include-path") &&
                 has_any(flag, {"pch", "-time", "Xcudafe", "optf", "options-file", "@", "__TIME",
                                "__DATE__", "has_include"})) {
        sure_ = false;
      }
    }
    for (const std::string& name :
         values_of(search_.flags, {"-include", "--pre-include", "--preinclude"})) {
      if (std::ranges::count(search_.texts, name, &Text::name) != 0) continue;
      visit({}, name);
      follow(name, &beside_source);
    }
    for (const Text& text : search_.texts) scan(text.text, {folder_of(text.name)});
    while (sure_ && !waiting_.empty()) {
      const auto [text, folder] = std::move(waiting_.back());
      waiting_.pop_back();
      scan(text, folder);
    }
    return sure_;
  }

  /// The paths that were tried for each name.
  [[nodiscard]] const auto& places() const { return places_; }

 private:
  struct Folder {
    /// Empty, or ends in a slash.
    std::string path{};
    bool of_toolkit = false;
  };

  void scan(std::string_view raw, const Folder& folder) {
    const std::string text = splice(raw);
    for (const std::string_view stem : {"include", "_HAS_INCLUDE"}) {
      for (std::size_t at = find(text, stem); at != none; at = find(text, stem, at + 1)) {
        examine(text, at, folder);
      }
    }
    if (!folder.of_toolkit && has_any(text, {"__DATE__", "__TIME__", "__TIMESTAMP__", "?\?/"})) {
      sure_ = false;
    }
  }

  /// Looks at the word that holds position `at`.
  void examine(std::string_view text, std::size_t at, const Folder& folder) {
    std::size_t end = at;
    while (at > 0 && in_word(text[at - 1])) --at;
    while (end < text.size() && in_word(text[end])) ++end;
    const std::string_view word = text.substr(at, end - at);
    const std::string_view before = text.substr(0, at);
    std::string_view after = skip_space(text.substr(end));

    bool may_be_macro = false;
    if (word == "include" || word == "include_next") {
      if (!starts_directive(before)) return;
      may_be_macro = !after.empty() && in_word(after[0]);
    } else if (word.starts_with("__has_include") || word.ends_with("_HAS_INCLUDE")) {
      // If the word is not called, it is either being tested for, or being aliased by a macro.
      const std::string_view line = before.substr(before.rfind('\n') + 1);
      may_be_macro = after.starts_with('(') || !has_any(line, {"if", "defined", "//"});
      if (after.starts_with('(')) after = skip_space(after.substr(1));
    } else {
      return;
    }

    if (after.starts_with('<') || after.starts_with('"')) {
      const bool quoted = after[0] == '"';
      const std::size_t close = after.find_first_of(quoted ? "\"\n" : ">\n", 1);
      if (close != none && close > 1)
        follow(after.substr(1, close - 1), quoted ? &folder : nullptr);
    } else if (may_be_macro && !folder.of_toolkit) {
      sure_ = false;
    }
  }

  /// Visits every file that `name` could mean, not just the first. That also covers
  /// `#include_next`.
  void follow(std::string_view name, const Folder* beside) {
    if (name.starts_with('/')) return visit({}, name);
    if (beside != nullptr) visit(*beside, name);
    if (!searched_.emplace(name).second) return;
    for (const Folder& folder : folders_) visit(folder, name);
  }

  void visit(const Folder& in, std::string_view name) {
    const std::string path = in.path + std::string(name);
    places_[std::string(name)].insert(path);
    if (!tried_.insert(path).second) return;
    if (tried_.size() > most_places) sure_ = false;
    std::optional<std::string> text = search_.read(path);
    if (!text) return;
    if (text->starts_with(utf8_mark)) text->erase(0, utf8_mark.size());
    Folder folder{folder_of(path), in.of_toolkit};
    // Headers that include each other through ".." have endlessly many paths.
    if (name.find("./") != none &&
        !detours_.insert(real_path(folder.path) + '/' + path.substr(folder.path.size())).second) {
      return;
    }
    waiting_.emplace_back(std::move(*text), std::move(folder));
  }

  const IncludeSearch& search_;
  std::vector<Folder> folders_;
  std::map<std::string, std::set<std::string>> places_;
  std::unordered_set<std::string> searched_;
  std::unordered_set<std::string> tried_;
  std::unordered_set<std::string> detours_;
  std::vector<std::pair<std::string, Folder>> waiting_;
  bool sure_ = true;
};

}  // namespace

bool read_includes(const IncludeSearch& search) { return Scanner(search).run(); }

std::map<std::string, std::string> unmarked_headers(const IncludeSearch& search) {
  Scanner scanner(search);
  scanner.run();
  std::map<std::string, std::string> headers;
  for (const auto& [name, paths] : scanner.places()) {
    std::map<std::string, std::string> files;
    for (const std::string& path : paths) {
      if (std::optional<std::string> text = search.read(path)) files[real_path(path)] = *text;
    }
    if (files.size() != 1 || std::ranges::count(search.texts, name, &Text::name) != 0) continue;
    const auto& [path, text] = *files.begin();
    if (!text.starts_with(utf8_mark)) continue;
    // The copy is named by its full path, so that its own quoted includes are found beside it.
    headers[name] = "#include \"" + path + "\"\n";
    headers[path] = text.substr(utf8_mark.size());
  }
  return headers;
}

std::map<std::string, std::set<std::string>> files_by_name(const IncludeSearch& search) {
  Scanner scanner(search);
  scanner.run();
  std::map<std::string, std::set<std::string>> files;
  for (const auto& [name, paths] : scanner.places()) {
    if (std::ranges::count(search.texts, name, &Text::name) != 0) continue;
    std::set<std::string>& found = files[name];
    for (const std::string& path : paths) {
      if (search.read(path)) found.insert(real_path(path));
    }
  }
  return files;
}

bool is_in_toolkit(std::string_view path, const IncludeSearch& search) {
  return std::ranges::any_of(search.toolkit_folders, [&](const std::string& folder) {
    return path.starts_with(folder + '/');
  });
}

std::vector<UserFile> user_files(const IncludeSearch& search) {
  std::vector<UserFile> files;
  for (const Text& text : search.texts) {
    files.push_back({.name = std::string(text.name), .text = std::string(text.text)});
  }
  std::map<std::string, std::vector<std::string>> aliases;
  std::set<std::string> left_out;
  Scanner scanner(search);
  scanner.run();
  for (const auto& [name, paths] : scanner.places()) {
    if (std::ranges::count(search.texts, name, &Text::name) != 0) continue;
    std::set<std::string> found;
    for (const std::string& path : paths) {
      if (!search.read(path)) continue;
      found.insert(real_path(path));
      if (is_in_toolkit(path, search)) left_out.insert(real_path(path));
    }
    if (found.size() == 1) aliases[*found.begin()].push_back(name);
    if (found.size() > 1) left_out.merge(found);
  }
  for (auto& [path, names] : aliases) {
    if (left_out.contains(path) || is_in_toolkit(path, search)) continue;
    std::erase(names, path);
    // The copy is named by its full path, so that its own quoted includes are found beside it.
    files.push_back(
        {path, search.read(path).value_or(""), std::move(names), "#include \"" + path + "\"\n"});
  }
  return files;
}

IncludeSearch with_files(IncludeSearch search, const std::vector<UserFile>& files) {
  for (const UserFile& file : files) {
    const auto old = std::ranges::find(search.texts, file.name, &Text::name);
    (old != search.texts.end() ? *old : search.texts.emplace_back()) = {file.name, file.text};
    for (const std::string& alias : file.aliases) search.texts.push_back({alias, file.redirection});
  }
  return search;
}

std::vector<std::string> include_folders(const std::vector<std::string>& flags) {
  return values_of(flags, {"-I", "--include-path"});
}

}  // namespace tenure::nvrtc
