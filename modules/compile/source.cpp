module;
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <boost/endian/conversion.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <cctype>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/scratch.hpp"
#include "modules/support/text.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

using namespace std::string_view_literals;

template <class Unit, std::endian Order>
std::string to_utf8(std::string_view bytes) {
  namespace conv = boost::locale::conv;
  if (bytes.size() % sizeof(Unit) != 0) throw conv::conversion_error();
  std::basic_string<Unit> units(bytes.size() / sizeof(Unit), 0);
  std::memcpy(units.data(), bytes.data(), bytes.size());
  if constexpr (Order != std::endian::native) {
    for (Unit& unit : units) boost::endian::endian_reverse_inplace(unit);
  }
  return conv::utf_to_utf<char>(units, conv::stop);
}

struct Encoding {
  std::string_view mark;
  const char* name;
  std::string (*to_utf8)(std::string_view bytes);
};

constexpr std::array wide_encodings{
    Encoding{"\xff\xfe\0\0"sv, "UTF-32", to_utf8<char32_t, std::endian::little>},
    Encoding{"\0\0\xfe\xff"sv, "UTF-32", to_utf8<char32_t, std::endian::big>},
    Encoding{"\xff\xfe"sv, "UTF-16", to_utf8<char16_t, std::endian::little>},
    Encoding{"\xfe\xff"sv, "UTF-16", to_utf8<char16_t, std::endian::big>}};

std::string from_wide(std::string_view bytes, const Encoding& encoding, std::string_view name) {
  try {
    return encoding.to_utf8(bytes);
  } catch (const boost::locale::conv::conversion_error&) {
    throw CompileError(
        text("compile {}: the text has the byte order mark of {}, but is not valid in that "
             "encoding; save it as UTF-8",
             name, encoding.name));
  }
}

void replace_all(std::string& in, std::string_view from, std::string_view to) {
  std::size_t at = in.find(from);
  if (at == std::string::npos) return;
  std::string out;
  std::size_t done = 0;
  for (; at != std::string::npos; at = in.find(from, done)) {
    out.append(in, done, at - done).append(to);
    done = at + from.size();
  }
  in = std::move(out.append(in, done));
}

/// The assembler refuses anything but ASCII, even in a comment.
void blank_wide_comments(std::string& ptx) {
  std::string_view end;
  for (std::size_t i = 0; i < ptx.size(); ++i) {
    const std::string_view rest = std::string_view(ptx).substr(i);
    if (end.empty()) {
      end = rest.starts_with("//")   ? "\n"
            : rest.starts_with("/*") ? "*/"
            : rest[0] == '"'         ? "\""
                                     : "";
    } else if (rest.starts_with(end)) {
      end = {};
    } else if (end != "\"" && static_cast<unsigned char>(ptx[i]) >= 0x80) {
      ptx[i] = '?';
    }
  }
}

bool is_file_with(const std::string& path, const std::string& source) try {
  const std::optional<std::string> saved =
      Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)).read_all();
  return saved && clean_text(*saved, Language::cuda, path) == source;
} catch (const CompileError&) {
  return false;
}

}  // namespace

Source Source::cuda(std::string_view text, std::string_view name) {
  return {Language::cuda, std::string(text), std::string(name)};
}

Source Source::nvvm(std::string_view text, std::string_view name) {
  return {Language::nvvm, std::string(text), std::string(name)};
}

Source Source::nvvm(std::span<const std::byte> bitcode, std::string_view name) {
  return nvvm(std::string_view(reinterpret_cast<const char*>(bitcode.data()), bitcode.size()),
              name);
}

Source Source::ptx(std::string_view text, std::string_view name) {
  return {Language::ptx, std::string(text), std::string(name)};
}

Source Source::file(const std::string& path) {
  std::string bytes = read_file(path);
  std::string extension = std::filesystem::path(path).extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const bool is_cuda = extension == ".cu" || extension == ".cuh";
  if (!is_cuda && extension != ".ll" && extension != ".bc" && extension != ".ptx") {
    throw UsageError(support::text(
        "read {}: its language is unknown; the name must end in .cu, .cuh, .ll, .bc or .ptx. For "
        "CUDA C++ under another name, pass its text, or give `tenure compile` the option -x cu",
        path));
  }
  if (bytes.empty()) {
    throw UsageError(support::text("read {}: it is empty; save or generate it again", path));
  }
  const Language language = is_cuda               ? Language::cuda
                            : extension == ".ptx" ? Language::ptx
                                                  : Language::nvvm;
  return {language, std::move(bytes), path};
}

std::string clean_text(std::string_view bytes, Language language, std::string_view name) {
  if (language == Language::nvvm &&
      (bytes.starts_with("BC\xc0\xde") || bytes.starts_with("\xde\xc0\x17\x0b"))) {
    return std::string(bytes);
  }
  const auto wide = std::ranges::find_if(  // NOLINT(readability-qualified-auto)
      wide_encodings, [&](const Encoding& encoding) { return bytes.starts_with(encoding.mark); });
  std::string clean =
      wide != wide_encodings.end() ? from_wide(bytes, *wide, name) : std::string(bytes);
  replace_all(clean, "\r\r\n", "\n");
  replace_all(clean, "\r\n", "\n");
  replace_all(clean, "\r", "\n");
  // Concatenated files each start with a byte order mark.
  replace_all(clean, "\n\xef\xbb\xbf", "\n");
  while (clean.starts_with("\xef\xbb\xbf")) clean.erase(0, 3);
  // A C string's terminator, or the end-of-file mark of DOS.
  while (clean.ends_with('\0') || clean.ends_with('\x1a')) clean.pop_back();
  const auto refuse = [&](std::string_view found, const char* why) {
    if (const std::size_t at = clean.find(found); at != std::string::npos) {
      throw CompileError(text("compile {}: line {} has {}", name,
                              1 + std::ranges::count(std::string_view(clean).substr(0, at), '\n'),
                              why));
    }
  };
  refuse("\0"sv,
         "a NUL character, so the source is binary, or UTF-16 with no byte order mark; save it as "
         "UTF-8");
  refuse("\x1b[", "a terminal's colour code; remove it, or in a string write it as \\033");
  if (!clean.ends_with('\n')) clean += '\n';
  if (language == Language::ptx) blank_wide_comments(clean);
  return clean;
}

void DebugFiles::add(std::string& source, const std::string& name) try {
  if (is_file_with(name, source)) return;
  if (!owner) {
    const auto scratch =
        own(std::make_unique<support::ScratchFolder>(), {.kind = Kind("debug source")});
    folder_ = (*scratch)->path();
    owner = scratch;
  }
  // Each file gets its own folder, since names may clash or escape with "..".
  const std::filesystem::path folder = text("{}/{}", folder_, names_.size());
  std::filesystem::create_directory(folder);
  std::string file = std::filesystem::path(name).filename();
  if (file.find_first_not_of('.') == std::string::npos) file = "source.cu";
  const std::string path = folder / file;
  if (!Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)).write_all(source)) {
    throw std::system_error(errno, std::generic_category(), path);
  }
  names_.emplace_back(path, name);
  // The compiler still gets the user's name for the source, so quoted includes are found as usual.
  // Only the #line directive names the temporary file.
  std::string quoted = path;
  replace_all(quoted, "\\", "\\\\");
  replace_all(quoted, "\"", "\\\"");
  replace_all(quoted, "\n", "\\n");
  source.insert(0, text("#line 1 \"{}\"\n", quoted));
} catch (const std::system_error& error) {
  throw Error(
      text("compile {}: cannot write its source for the debugger: {}; set TMPDIR to a "
           "writable folder",
           name, error.what()));
}

std::string DebugFiles::restore_names(std::string log) const {
  for (const auto& [path, name] : names_) replace_all(log, path, name);
  return log;
}

}  // namespace tenure
