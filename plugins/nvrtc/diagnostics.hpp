/// Reads NVRTC's log.
#pragma once

#include <string_view>
#include <vector>

namespace tenure::nvrtc {

/// Views of one message in a log.
struct Diagnostic {
  /// The whole message, including the lines that quote the source and give the context.
  std::string_view whole{};
  /// "file(line)". Empty if the message is not about a line.
  std::string_view place{};
  /// The rest of the first line: "error: ...", "warning #177-D: ...".
  std::string_view message{};
  /// The quoted source line, split at the caret.
  std::string_view before{};
  std::string_view after{};

  [[nodiscard]] bool says(std::string_view words) const {
    return message.find(words) != std::string_view::npos;
  }
  [[nodiscard]] bool is_error() const { return message.starts_with("error") || is_fatal(); }
  [[nodiscard]] bool is_fatal() const { return message.starts_with("catastrophic error"); }
  /// Whether NVRTC refuses a function, variable or lambda because it is host code.
  [[nodiscard]] bool is_of_host_code() const { return is_error() && says("allowed in JIT mode"); }
  /// The text inside the message's last pair of quotes.
  [[nodiscard]] std::string_view quoted() const;
};

std::vector<Diagnostic> diagnostics_in(std::string_view log);

}  // namespace tenure::nvrtc
