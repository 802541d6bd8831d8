/// Shortens a compiler's log to its first cause.
module;
#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

/// With the message's first line, which names the operation, the total stays under ten lines.
constexpr std::size_t most_lines = 8;

/// Lines that quote the source are indented.
bool starts_message(std::string_view line) { return line[0] != ' ' && line[0] != '\t'; }

bool is_error(std::string_view line) {
  const auto has = [&](std::string_view words) { return line.find(words) != std::string::npos; };
  return starts_message(line) &&
         (has("error:") || has("error #") || has("error   :") || has("fatal   :") || has("Error:"));
}

}  // namespace

std::string first_cause(std::string_view message) {
  if (support::is_on("TENURE_FULL_LOG", false)) return std::string(message);
  std::vector<std::string_view> lines;
  std::vector<std::string_view> notes;
  for (std::string_view rest = message; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (!line.empty()) (line.starts_with("note: ") ? notes : lines).push_back(line);
  }
  if (lines.empty()) return std::string(message);
  std::string brief(lines.front());
  lines.erase(lines.begin());

  if (lines.size() + notes.size() > most_lines) {
    const auto errors = std::ranges::count_if(lines, is_error);
    if (errors != 0) lines.erase(lines.begin(), std::ranges::find_if(lines, is_error));
    // NVRTC indents the continuation lines of a diagnostic. The other compilers do not.
    if (lines.size() > 1 && !starts_message(lines[1]))
      lines.erase(std::find_if(lines.begin() + 1, lines.end(), starts_message), lines.end());
    notes.resize(std::min<std::size_t>(notes.size(), 2));
    // In a chain of template instantiations, the last line is in the user's code, so keep it.
    const auto room = static_cast<std::ptrdiff_t>(most_lines - notes.size() - 1);
    if (std::ssize(lines) > room) lines.erase(lines.begin() + room - 1, lines.end() - 1);
    notes.emplace_back(errors > 1 ? "There are more errors. TENURE_FULL_LOG=1 shows the whole log."
                                  : "TENURE_FULL_LOG=1 shows the whole log.");
  }
  lines.insert(lines.end(), notes.begin(), notes.end());
  for (const std::string_view line : lines) brief += text("\n{}", line);
  return brief;
}

}  // namespace tenure
