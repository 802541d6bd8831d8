#include "plugins/nvrtc/advice.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "modules/support/text.hpp"
#include "plugins/nvrtc/diagnostics.hpp"
#include "plugins/nvrtc/host_code.hpp"
#include "plugins/nvrtc/standard_headers.hpp"

namespace tenure::nvrtc {
namespace {

using std::string_view;

constexpr std::size_t none = string_view::npos;
constexpr string_view include_mark = "__tenure_include_";

/// Puts a `#warning` above each `#include`. Each warning gives the number of lines that were added
/// before it, so that the original line number can be recovered.
std::string with_includes_marked(string_view source) {
  std::string marked;
  for (int added = 0; !source.empty();) {
    const string_view line = source.substr(0, std::min(source.find('\n'), source.size() - 1) + 1);
    source.remove_prefix(line.size());
    const std::size_t word = line.find_first_not_of("# \t");
    if (word != none && line.find('#') < word && line.substr(word).starts_with("include"))
      marked += text("#warning {}{}\n", include_mark, added++);
    marked += line;
  }
  return marked;
}

/// Returns the place of the user's `#include` that led to an error in the toolkit's headers, which
/// NVRTC does not report. This compiles again with the includes marked. Empty if that does not show
/// the place.
std::string including_line(const IncludeSearch& search, const LogOf& log_of) {
  std::vector<UserFile> files = user_files(search);
  std::erase_if(files, [](const UserFile& file) {
    return file.name.starts_with("__tenure") || standard_header(file.name);
  });
  for (UserFile& file : files) file.text = with_includes_marked(file.text);
  const std::string log = log_of(with_files(search, files));
  std::string place;
  for (const Diagnostic& each : diagnostics_in(log)) {
    if (each.is_error()) return place;
    const std::size_t mark = each.message.find(include_mark);
    const std::size_t open = each.place.rfind('(');
    if (mark == none || open == none) continue;
    const auto number = [](string_view digits) { return std::stol(std::string(digits)); };
    place = text("{}({})", each.place.substr(0, open),
                 number(each.place.substr(open + 1)) -
                     number(each.message.substr(mark + include_mark.size())));
  }
  return {};
}

std::string for_missing_header(const Diagnostic& error, const IncludeSearch& search,
                               bool has_toolkit_headers) {
  std::string places =
      "the option headers, Tenure's own headers, the including file's folder (for a quoted name)";
  for (const std::string& folder : include_folders(search.flags)) places += ", " + folder;
  return text("Looked in: {}.\nnote: {}", places,
              !has_toolkit_headers
                  ? "CUDA's own headers are missing: `pip install cuda-toolkit[cudart,cccl,crt]`, "
                    "`conda install cuda-cudart-dev`, or set CUDA_HOME."
                  : text("If only host code needs that header, put {} {}. Otherwise add the "
                         "header's folder to include_paths (-I).",
                         error.place, how_to_guard));
}

std::string advice_for(string_view log, const IncludeSearch& search, bool has_toolkit_headers,
                       const LogOf& log_of) {
  const auto says = [&](string_view words) { return log.find(words) != none; };
  const std::vector<Diagnostic> all = diagnostics_in(log);
  const auto first = std::ranges::find_if(all, &Diagnostic::is_error);
  const Diagnostic error = first != all.end() ? *first : Diagnostic();
  if (has_toolkit_headers && search.texts[0].text.find("cub/cub.cuh") != none &&
      (says("/cub/") || says("/thrust/") || says("<cub/"))) {
    return "<cub/cub.cuh> has host code, which NVRTC cannot compile; include only what the kernel "
           "uses, such as <cub/block/block_reduce.cuh>.";
  }
  if (has_toolkit_headers && is_in_toolkit(error.place, search) &&
      error.whole.find("detected during") == none) {
    const std::string place = including_line(search, log_of);
    if (!place.empty()) {
      return text("{} includes that header. If only host code needs it, put that line {}.", place,
                  how_to_guard);
    }
  }
  if (says("open source file")) return for_missing_header(error, search, has_toolkit_headers);
  if (error.says("dynamic initialization is not supported"))
    return text("If only host code needs that variable, put {} {}.", error.place, how_to_guard);
  if (error.says("identifier \"cuda") && error.says("is undefined"))
    return text("If that is host code, put {} {}.", error.place, how_to_guard);
  if (says(utf8_mark) || says("\xff\xfe") || says("\xfe\xff")) {
    return "That header has a byte order mark, which NVRTC cannot read; save it as UTF-8 with "
           "none.";
  }
  if (says("unrecognized token") &&
      std::ranges::any_of(log, [](unsigned char c) { return c > 127; })) {
    return "Look in that line for a character that is not ASCII, such as a non-breaking space or a "
           "curly quote.";
  }
  if (says("Unresolved extern")) {
    return "To link this code with other code, set the option relocatable. A kernel cannot call a "
           "host function.";
  }
  return {};
}

}  // namespace

std::string with_advice(std::string log, const IncludeSearch& search, bool has_toolkit_headers,
                        const LogOf& log_of) {
  const std::string advice = advice_for(log, search, has_toolkit_headers, log_of);
  return advice.empty() ? std::move(log) : text("{}\nnote: {}", log, advice);
}

}  // namespace tenure::nvrtc
