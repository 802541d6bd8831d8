/// The format, architecture and kernels of compiled code.
module;
#include <elf.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "modules/support/text.hpp"
module tenure.device;

import :backend.image_reader;

namespace tenure::backend {
namespace {

/// A kernel's `.nv.info` section is records of a form, an attribute and 16 bits, which are the size
/// of what follows if the form is `sized`.
std::optional<std::size_t> count_parameters(const Reader& info) {
  constexpr std::uint8_t sized = 4;
  constexpr std::uint8_t parameter_bank = 0x0a;
  constexpr std::uint8_t parameter = 0x17;
  constexpr std::uint8_t large_parameter = 0x45;
  std::size_t count = 0;
  bool has_some = false;
  for (std::size_t offset = 0; offset + 4 <= info.size(); offset += 4) {
    const auto attribute = info.at<std::uint8_t>(offset + 1);
    if (attribute == parameter || attribute == large_parameter) ++count;
    has_some |= attribute == parameter_bank;
    if (info.at<std::uint8_t>(offset) == sized) offset += info.at<std::uint16_t>(offset + 2);
  }
  return count == 0 && has_some ? std::nullopt : std::optional(count);
}

Image inspect_elf(const Reader& file, std::string_view operation) {
  const auto header = file.at<Elf64_Ehdr>(0);
  if (header.e_machine != EM_CUDA && header.e_type != ET_REL) {
    throw UsageError(
        text("{}: it is a host program or shared library; give a cubin, fatbin or PTX", operation));
  }
  const Elf elf(file);
  const std::vector<Elf64_Shdr>& sections = elf.sections;
  std::map<std::string_view, std::size_t> by_name;
  for (std::size_t i = 1; i < sections.size(); ++i) {
    by_name[elf.name_of(i)] = i;
    // Some of NVIDIA's own types, such as shared memory, have a size but no bytes.
    if (sections[i].sh_type != SHT_NOBITS && sections[i].sh_type <= SHT_LOPROC)
      (void)elf.contents(i);
  }
  if (header.e_machine != EM_CUDA) return {.format = Format::object};

  Image image{.architecture = elf.architecture()};
  const auto table = std::ranges::find(sections, Elf64_Word{SHT_SYMTAB}, &Elf64_Shdr::sh_type);
  if (table == sections.end()) return image;
  const Reader symbols = elf.contents(table - sections.begin());
  const Reader strings = elf.contents(table->sh_link);
  for (std::size_t offset = 0; offset < symbols.size(); offset += sizeof(Elf64_Sym)) {
    const auto symbol = symbols.at<Elf64_Sym>(offset);
    if (!is_kernel(symbol)) continue;
    Image::Entry& entry = image.kernels.emplace_back();
    entry.name = strings.string_at(symbol.st_name);
    const auto info = by_name.find(".nv.info." + entry.name);
    if (info != by_name.end()) entry.parameters = count_parameters(elf.contents(info->second));
  }
  return image;
}

Image inspect_fatbin(const Reader& file) {
  const Reader members = file.part(file.at<std::uint16_t>(6), file.at<std::uint64_t>(8));
  for (std::size_t offset = 0; offset < members.size();) {
    const auto header = members.at<std::uint32_t>(offset + 4);
    if (header < 16) file.refuse();
    offset += header + members.part(offset + header, members.at<std::uint64_t>(offset + 8)).size();
  }
  return {.format = Format::fatbin};
}

/// `rest` follows the `.version` directive.
Image inspect_ptx(std::string_view rest, const Reader& file) {
  const std::string_view version = next_token(rest);
  Image image{.format = Format::ptx,
              .ptx_version = 10 * number_after(version, ' ') + number_after(version, '.')};
  std::ptrdiff_t depth = 0;
  std::string_view previous;
  for (std::string_view token; !(token = next_token(rest)).empty(); previous = token) {
    if (token == "{") ++depth;
    if (token == "}") --depth;
    if (token == ".target") image.architecture = number_after(next_token(rest), '_');
    if (token != ".entry" || previous == ".extern") continue;
    const std::string_view name = next_token(rest);
    std::size_t parameters = 0;
    for (; token != "{" && token != ";"; token = next_token(rest)) {
      if (token.empty()) file.refuse();
      if (token.starts_with(".param")) ++parameters;
      // It ends in a semicolon of its own.
      for (const bool is_pragma = token == ".pragma"; is_pragma && token != ";" && !token.empty();)
        token = next_token(rest);
    }
    if (token == ";") continue;  // Only a declaration.
    ++depth;
    image.kernels.push_back({.name = std::string(name), .parameters = parameters});
  }
  if (depth != 0 || image.architecture == 0) file.refuse();
  return image;
}

Image inspect_any(std::string_view bytes, std::string_view operation) {
  if (bytes.starts_with(ELFMAG))
    return inspect_elf({bytes, operation, "cubin or object"}, operation);
  if (bytes.starts_with(fatbin_magic)) return inspect_fatbin({bytes, operation, "fatbin"});
  if (bytes.starts_with("\xed\x43\x4e\x7f")) return {.format = Format::ltoir};
  if (bytes.starts_with("!<arch>\n")) return {.format = Format::archive};
  std::string_view rest = bytes.substr(0, bytes.find('\0'));
  if (next_token(rest) == ".version") return inspect_ptx(rest, {bytes, operation, "PTX"});
  throw UsageError(text(
      "{}: the {} bytes are not a cubin, fatbin, PTX, LTO-IR or object; compile source code first",
      operation, bytes.size()));
}

}  // namespace

Image inspect(std::span<const std::byte> bytes, std::string_view operation) {
  Image image = inspect_any({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, operation);
  std::ranges::sort(image.kernels, {}, &Image::Entry::name);
  return image;
}

}  // namespace tenure::backend
