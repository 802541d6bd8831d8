/// Reads compiled code, without trusting a single offset in it: first its format, architecture and
/// kernels, and then which variables each kernel uses and whether it waits for the previous kernel.
module;
#include <elf.h>

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "modules/device/code/ptx.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

using ptx::next_token;
using ptx::number_after;

constexpr std::string_view fatbin_magic = "\x50\xed\x55\xba";

class Reader {
 public:
  Reader(std::string_view bytes, std::string_view operation, const char* noun)
      : bytes_(bytes), operation_(operation), noun_(noun) {}

  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  [[nodiscard]] std::string_view bytes() const { return bytes_; }

  [[nodiscard]] Reader part(std::uint64_t offset, std::uint64_t length) const {
    if (offset > size() || length > size() - offset) refuse();
    return {bytes_.substr(offset, length), operation_, noun_};
  }

  template <class T>
  [[nodiscard]] T at(std::uint64_t offset) const {
    T value;
    part(offset, sizeof value).bytes_.copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  [[nodiscard]] std::string_view string_at(std::uint64_t offset) const {
    const std::size_t end = bytes_.find('\0', offset);
    if (end == std::string_view::npos) refuse();
    return bytes_.substr(offset, end - offset);
  }

  [[noreturn]] void refuse() const {
    throw UsageError(std::string(operation_) + ": the " + noun_ +
                     " is truncated or damaged; build or copy it again");
  }

 private:
  std::string_view bytes_;
  std::string_view operation_;
  const char* noun_;
};

/// The sections of a cubin or a host object.
struct Elf {
  explicit Elf(const Reader& whole) : file(whole), header(whole.at<Elf64_Ehdr>(0)) {
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_shentsize != sizeof(Elf64_Shdr)) {
      file.refuse();
    }
    (void)file.part(header.e_phoff, std::uint64_t{header.e_phnum} * header.e_phentsize);
    // Counts that do not fit in the header are in the first section's.
    const auto first = file.at<Elf64_Shdr>(header.e_shoff);
    const std::uint64_t count = header.e_shnum != 0 ? header.e_shnum : first.sh_size;
    if (count > file.size() / sizeof first) file.refuse();
    sections.resize(count);
    for (std::uint64_t i = 0; i < count; ++i) {
      sections[i] = file.at<Elf64_Shdr>(header.e_shoff + i * sizeof first);
    }
    names = header.e_shstrndx != SHN_XINDEX ? header.e_shstrndx : first.sh_link;
    (void)contents(names);
  }

  [[nodiscard]] Reader contents(std::size_t section) const {
    if (section >= sections.size()) file.refuse();
    return file.part(sections[section].sh_offset, sections[section].sh_size);
  }

  [[nodiscard]] std::string_view name_of(std::size_t section) const {
    if (section >= sections.size()) file.refuse();
    return contents(names).string_at(sections[section].sh_name);
  }

  /// 90 for a cubin for sm_90.
  [[nodiscard]] int architecture() const {
    const unsigned shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
    return static_cast<int>((header.e_flags >> shift) & 0xffU);
  }

  Reader file;
  Elf64_Ehdr header;
  std::vector<Elf64_Shdr> sections;
  /// The section that holds the sections' names.
  std::size_t names = 0;
};

bool is_kernel(const Elf64_Sym& symbol) {
  constexpr unsigned entry = 0x10;
  return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && (symbol.st_other & entry) != 0 &&
         symbol.st_shndx != SHN_UNDEF;
}

/// Counts a kernel's parameters in its `.nv.info` section. Each record there has a form byte, an
/// attribute byte and a 16-bit value. If the form is `sized`, that value is the size of the data
/// that follows.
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

/// Inspects PTX. `rest` is the text after the `.version` directive.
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
      // A pragma ends in a semicolon of its own.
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

namespace {

using std::string_view;

/// A function, variable or section of one cubin or PTX.
struct Symbol {
  enum class Sort : std::uint8_t { function, kernel, variable, constant, other_data };

  Sort sort = Sort::function;
  bool waits = false;
  bool reads_constants = false;
  std::set<string_view> refers_to;
};

using Symbols = std::map<string_view, Symbol>;

/// String literals, virtual tables and the maths library's tables, none of which is ever written.
bool is_compilers_own(string_view variable) {
  const auto starts = [&](string_view prefix) { return variable.starts_with(prefix); };
  return variable.find('$') != string_view::npos || starts("__cudart_") || starts("__unnamed_") ||
         starts("__const") || starts("_ZTV");
}

/// Visits what `kernel` leads to: everything, or only the functions that it calls by name.
template <class Visit>
void walk(const Symbols& symbols, string_view kernel, bool only_calls, const Visit& visit) {
  std::set<string_view> seen{kernel};
  for (std::vector<string_view> open{kernel}; !open.empty();) {
    const auto found = symbols.find(open.back());
    open.pop_back();
    if (found == symbols.end()) continue;
    const auto& [name, symbol] = *found;
    if (only_calls && name != kernel && symbol.sort != Symbol::Sort::function) continue;
    visit(name, symbol);
    for (const string_view next : symbol.refers_to) {
      if (seen.insert(next).second) open.push_back(next);
    }
  }
}

void add_kernels(const Symbols& symbols, const KernelSurvey& image, string_view only,
                 std::vector<KernelSurvey>& surveys) {
  for (const auto& [name, symbol] : symbols) {
    if (symbol.sort != Symbol::Sort::kernel || (!only.empty() && name != only)) continue;
    KernelSurvey& kernel = surveys.emplace_back(image);
    kernel.name = name;
    walk(symbols, name, true, [&](string_view, const Symbol& each) { kernel.waits |= each.waits; });
    // The marker counts only if the code also has the wait that makes an early start safe.
    kernel.starts_early =
        kernel.waits && symbols.contains(text("{}{}", ptx::early_start_marker, name));
    walk(symbols, name, false, [&](string_view variable, const Symbol& each) {
      kernel.reads_constants |= each.reads_constants;
      if (is_compilers_own(variable)) return;
      if (each.sort == Symbol::Sort::variable) kernel.variables.emplace_back(variable);
      if (each.sort == Symbol::Sort::constant) kernel.constants.emplace_back(variable);
    });
    std::ranges::sort(kernel.variables);
  }
}

// PTX.

/// Reads from just after a function's or variable's directive to the end of its definition.
void read_definition(string_view& rest, Symbol::Sort sort, Symbols& symbols) {
  Symbol* symbol = nullptr;
  ptx::for_each_in_definition(rest, [&](string_view token, ptx::Depth depth) {
    const auto first = static_cast<unsigned char>(token.front());
    const bool is_name = std::isalpha(first) != 0 || first == '_' || first == '$';
    if (!is_name) return;
    if (symbol == nullptr && depth.parentheses == 0) {
      symbol = &symbols[token];
      symbol->sort = sort;
    } else if (symbol != nullptr && token == "griddepcontrol.wait") {
      symbol->waits = true;
    } else if (symbol != nullptr && symbols.contains(token)) {  // PTX declares before it uses.
      symbol->refers_to.insert(token);
      symbol->reads_constants |= symbols[token].sort == Symbol::Sort::constant;
    }
  });
}

void survey_ptx(string_view rest, string_view only, std::vector<KernelSurvey>& surveys) {
  KernelSurvey image{.format = Format::ptx};
  Symbols symbols;
  for (string_view token; !(token = next_token(rest)).empty();) {
    if (token == ".target") image.architecture = number_after(next_token(rest), '_');
    if (token == ".entry") read_definition(rest, Symbol::Sort::kernel, symbols);
    if (token == ".func") read_definition(rest, Symbol::Sort::function, symbols);
    if (token == ".global") read_definition(rest, Symbol::Sort::variable, symbols);
    if (token == ".const") read_definition(rest, Symbol::Sort::constant, symbols);
  }
  add_kernels(symbols, image, only, surveys);
}

// Machine code. Relocatable and debug code names what it uses in relocations. Other code loads
// each variable's address from a slot of constant bank 4, and only the slot has a relocation.

constexpr string_view constant_bank = ".nv.constant3";
constexpr string_view address_bank = ".nv.constant4";

/// The first half of a machine instruction. NVIDIA documents neither the opcodes nor the operands.
/// These fields are as nvdisasm shows them for the architectures that `is_known` accepts, and a
/// test compares the results with the source for sm_75 to sm_120. On a later architecture every
/// kernel counts as using every variable, and as having no wait.
struct Instruction {
  static constexpr std::size_t bytes = 16;
  static bool is_known(int architecture) { return architecture >= 70 && architecture < 130; }

  [[nodiscard]] unsigned field(unsigned first, unsigned count) const {
    return static_cast<unsigned>(bits >> first) & ((1U << count) - 1);
  }
  [[nodiscard]] unsigned opcode() const { return field(0, 12); }
  /// Whether this is ACQBULK, which `griddepcontrol.wait` compiles to.
  [[nodiscard]] bool waits() const { return opcode() == 0x82e; }
  [[nodiscard]] bool reads_bank(unsigned bank) const {
    return (field(9, 3) == 3 || field(9, 3) == 5) && field(54, 5) == bank;
  }
  /// An LDC whose offset is in a register, which is how the address of `vprintf` is found.
  [[nodiscard]] bool is_indexed() const { return opcode() == 0xb82 && field(24, 8) != 0xff; }
  /// The operand's offset into its constant bank. LDCU has one more bit for it.
  [[nodiscard]] unsigned offset() const {
    return opcode() == 0x7ac ? field(37, 17) : field(38, 16);
  }

  std::uint64_t bits;
};

class Cubin {
 public:
  explicit Cubin(const Elf& elf) : elf_(elf) {
    for (std::size_t section = 0; section < elf.sections.size(); ++section) {
      if (elf.sections[section].sh_type == SHT_SYMTAB) read_symbols(section);
    }
    for (std::size_t section = 0; section < elf.sections.size(); ++section) {
      const Elf64_Word type = elf.sections[section].sh_type;
      if (type == SHT_REL) read_relocations(section, sizeof(Elf64_Rel));
      if (type == SHT_RELA) read_relocations(section, sizeof(Elf64_Rela));
    }
    for (std::size_t section = 0; section < elf.sections.size(); ++section) {
      if (elf.name_of(section).starts_with(".text.")) read_code(section);
    }
  }

  [[nodiscard]] const Symbols& symbols() const { return symbols_; }

 private:
  void read_symbols(std::size_t table) {
    const Reader entries = elf_.contents(table);
    const Reader strings = elf_.contents(elf_.sections[table].sh_link);
    for (std::size_t at = 0; at < entries.size(); at += sizeof(Elf64_Sym)) {
      const auto entry = entries.at<Elf64_Sym>(at);
      const string_view name = names_.emplace_back(strings.string_at(entry.st_name));
      if (entry.st_shndx == SHN_UNDEF || entry.st_shndx >= SHN_LORESERVE || entry.st_size == 0)
        continue;
      const string_view section = elf_.name_of(entry.st_shndx);
      Symbol& symbol = symbols_[name];
      if (ELF64_ST_TYPE(entry.st_info) == STT_FUNC) {
        if (is_kernel(entry)) symbol.sort = Symbol::Sort::kernel;
        symbol.refers_to.insert(section);
        continue;
      }
      symbol.sort = section.starts_with(".nv.global") ? Symbol::Sort::variable
                    : section == constant_bank        ? Symbol::Sort::constant
                                                      : Symbol::Sort::other_data;
      if (section == constant_bank) symbols_[constant_bank].refers_to.insert(name);
      data_[entry.st_shndx][entry.st_value] = name;
    }
  }

  void read_relocations(std::size_t table, std::size_t entry_bytes) {
    const Elf64_Word section = elf_.sections[table].sh_info;
    const string_view section_name = elf_.name_of(section);
    const Reader entries = elf_.contents(table);
    Symbol& whole = symbols_[section_name];
    if (!section_name.starts_with(".text.")) whole.sort = Symbol::Sort::other_data;
    const std::map<std::uint64_t, string_view>& data = data_[section];
    for (std::size_t at = 0; at < entries.size(); at += entry_bytes) {
      const auto entry = entries.at<Elf64_Rel>(at);
      if (ELF64_R_SYM(entry.r_info) >= names_.size()) entries.refuse();
      const string_view target = names_[ELF64_R_SYM(entry.r_info)];
      whole.refers_to.insert(target);
      if (section_name == address_bank) slots_[entry.r_offset / sizeof(void*)] = target;
      // A variable that is initialised with another's address.
      if (auto holder = data.upper_bound(entry.r_offset); holder != data.begin())
        symbols_[(--holder)->second].refers_to.insert(target);
    }
  }

  void read_code(std::size_t section) {
    Symbol& code = symbols_[elf_.name_of(section)];
    // Unoptimised code leaves no sign of which constants it reads, and one may point at a variable.
    code.refers_to.insert(constant_bank);
    if (!Instruction::is_known(elf_.architecture())) {
      code.refers_to.insert(address_bank);
      code.reads_constants = true;
      return;
    }
    const Reader text = elf_.contents(section);
    for (std::size_t at = 0; at < text.size(); at += Instruction::bytes) {
      const auto instruction = text.at<Instruction>(at);
      code.waits |= instruction.waits();
      code.reads_constants |= instruction.reads_bank(3);
      if (!instruction.reads_bank(4) || instruction.is_indexed()) continue;
      if (const auto slot = slots_.find(instruction.offset() / sizeof(void*)); slot != slots_.end())
        code.refers_to.insert(slot->second);
    }
  }

  const Elf& elf_;
  Symbols symbols_;
  /// The symbols' names, by index.
  std::vector<string_view> names_;
  /// Variables and constants, by section and offset.
  std::map<std::size_t, std::map<std::uint64_t, string_view>> data_;
  /// The symbol whose address each slot of constant bank 4 holds.
  std::map<std::uint64_t, string_view> slots_;
};

void survey_image(const Reader& image, string_view only, std::vector<KernelSurvey>& surveys) {
  const string_view bytes = image.bytes();
  if (!bytes.starts_with(ELFMAG))
    return survey_ptx(bytes.substr(0, bytes.find('\0')), only, surveys);
  const Elf elf(image);
  if (elf.contents(elf.names).bytes().find(only) == string_view::npos) return;
  add_kernels(Cubin(elf).symbols(), {.architecture = elf.architecture()}, only, surveys);
}

/// Surveys the members of one fatbin that are not compressed, and returns the fatbin's size.
std::size_t survey_fatbin(const Reader& file, string_view only,
                          std::vector<KernelSurvey>& surveys) {
  constexpr std::uint16_t ptx = 1;
  constexpr std::uint16_t cubin = 2;
  const auto start = file.at<std::uint16_t>(6);
  const Reader members = file.part(start, file.at<std::uint64_t>(8));
  for (std::size_t at = 0; at < members.size();) {
    const auto kind = members.at<std::uint16_t>(at);
    const auto header = members.at<std::uint32_t>(at + 4);
    const bool compressed = members.at<std::uint32_t>(at + 16) != 0;
    if (header < 20) file.refuse();
    const Reader member = members.part(at + header, members.at<std::uint64_t>(at + 8));
    if ((kind == ptx || kind == cubin) && !compressed) survey_image(member, only, surveys);
    at += header + member.size();
  }
  return start + members.size();
}

}  // namespace

std::vector<KernelSurvey> survey(std::span<const std::byte> bytes, string_view only) {
  const string_view all(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const Reader file(all, "survey code", "code");
  std::vector<KernelSurvey> surveys;
  try {
    if (!all.starts_with(fatbin_magic)) survey_image(file, only, surveys);
    for (std::size_t at = 0; at < all.size() && all.substr(at).starts_with(fatbin_magic);) {
      const std::size_t size = survey_fatbin(file.part(at, all.size() - at), only, surveys);
      at = all.find_first_not_of('\0', at + std::max<std::size_t>(size, 1));
    }
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): the rest stays unknown.
  }
  std::ranges::sort(surveys, {}, &KernelSurvey::name);
  return surveys;
}

}  // namespace tenure::backend
