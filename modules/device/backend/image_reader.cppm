/// Reads compiled code without trusting a single offset in it.
module;
#include <elf.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>
module tenure.device:backend.image_reader;

import tenure.tensor;

namespace tenure::backend {

inline constexpr std::string_view fatbin_magic = "\x50\xed\x55\xba";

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

  /// Of a cubin: 90 for sm_90.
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

inline bool is_kernel(const Elf64_Sym& symbol) {
  constexpr unsigned entry = 0x10;
  return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && (symbol.st_other & entry) != 0 &&
         symbol.st_shndx != SHN_UNDEF;
}

/// Takes the next word or punctuation mark from PTX, passing over comments and strings.
inline std::string_view next_token(std::string_view& rest) {
  const auto skip_past = [&](std::string_view end, std::size_t from) {
    const std::size_t found = rest.find(end, from);
    rest.remove_prefix(found == std::string_view::npos ? rest.size() : found + end.size());
  };
  const auto in_word = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '$' || c == '%' || c == '.';
  };
  while (!rest.empty()) {
    if (rest.starts_with("//")) {
      skip_past("\n", 2);
    } else if (rest.starts_with("/*")) {
      skip_past("*/", 2);
    } else if (rest[0] == '"') {
      skip_past("\"", 1);
    } else if (static_cast<unsigned char>(rest[0]) <= ' ') {
      rest.remove_prefix(1);
    } else {
      const auto length = std::ranges::find_if_not(rest, in_word) - rest.begin();
      const std::string_view token = rest.substr(0, std::max<std::size_t>(length, 1));
      rest.remove_prefix(token.size());
      return token;
    }
  }
  return {};
}

/// Zero if there is none, or it is absurd.
inline int number_after(std::string_view token, char mark) {
  token.remove_prefix(token.find(mark) + 1);
  std::uint8_t number = 0;
  std::from_chars(token.data(), token.data() + token.size(), number);
  return number;
}

}  // namespace tenure::backend
