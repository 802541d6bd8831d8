module;
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
export module tenure.compile:source;

export namespace tenure {

enum class Language : std::uint8_t { cuda, nvvm, ptx };

/// What to compile. Text may have any line endings, and be UTF-8, or UTF-16 or UTF-32 with a byte
/// order mark.
struct Source {
  /// CUDA C++.
  static Source cuda(std::string_view text, std::string_view name = "source.cu");
  /// NVVM IR, as text or bitcode.
  static Source nvvm(std::string_view text, std::string_view name = "source.ll");
  static Source nvvm(std::span<const std::byte> bitcode, std::string_view name = "source.bc");
  static Source ptx(std::string_view text, std::string_view name = "source.ptx");
  /// Reads a .cu, .ll, .bc or .ptx file.
  static Source file(const std::string& path);

  Language language = Language::cuda;
  std::string text{};
  /// What messages call it. Quoted includes are looked for beside it, as if it were a path.
  std::string name{};
};

}  // namespace tenure
