#include "plugins/nvrtc/diagnostics.hpp"

#include <algorithm>

namespace tenure::nvrtc {

constexpr std::size_t none = std::string_view::npos;

std::string_view Diagnostic::quoted() const {
  const std::size_t close = message.rfind('"');
  const std::size_t open = close == none || close == 0 ? none : message.rfind('"', close - 1);
  return open == none ? std::string_view() : message.substr(open + 1, close - open - 1);
}

std::vector<Diagnostic> diagnostics_in(std::string_view log) {
  std::vector<Diagnostic> all;
  for (std::string_view previous; !log.empty();) {
    const std::string_view line = log.substr(0, log.find('\n'));
    log.remove_prefix(std::min(line.size() + 1, log.size()));
    if (line.empty()) {
      // An empty line ends a message.
    } else if (line[0] != ' ' || previous.empty()) {
      const std::size_t end = line.find("): ");
      all.push_back({.whole = line,
                     .place = end == none ? "" : line.substr(0, end + 1),
                     .message = end == none ? line : line.substr(end + 3)});
    } else {
      Diagnostic& last = all.back();
      last.whole = {last.whole.begin(), line.end()};
      const std::size_t column = line.find_first_not_of(" \t");
      if (column < previous.size() && line.substr(column) == "^" && last.after.empty()) {
        last.before = previous.substr(0, column);
        last.after = previous.substr(column);
      }
    }
    previous = line;
  }
  return all;
}

}  // namespace tenure::nvrtc
