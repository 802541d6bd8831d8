/// What is compiled, how, and the code that results.
module;
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.compile:code;

import tenure.device;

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
  /// Reads a .cu, .cuh, .ll, .bc or .ptx file.
  static Source file(const std::string& path);

  Language language = Language::cuda;
  std::string text{};
  /// What messages call it. Quoted includes are looked for beside it, as if it were a path.
  std::string name{};
};

}  // namespace tenure

namespace tenure {

namespace detail {

struct AnyString {
  template <class T>
    requires std::constructible_from<std::string, const T&>
  AnyString(const T& text) : value(text) {}
  template <std::convertible_to<std::span<const std::byte>> T>
  AnyString(const T& bytes) {
    for (const std::byte byte : bytes) value += static_cast<char>(byte);
  }

  std::string value;
};

}  // namespace detail

/// A vector of strings that can be written as a list of literals, strings, views, paths and bytes.
export struct Strings : std::vector<std::string> {
  Strings() noexcept;  // Inline, it makes GCC 15 write a module that it cannot read.
  Strings(std::initializer_list<detail::AnyString> items);
  Strings(std::vector<std::string> items) noexcept;
};

/// What to compile for: a device, or an architecture such as "sm_90", which needs no GPU.
export struct Target {
  Target() noexcept = default;
  Target(const Device& gpu);
  template <std::convertible_to<std::string_view> Name>
  Target(const Name& name) : architecture(name) {}
  /// For a device, with the features of a variant such as "sm_90a".
  Target(Device gpu, std::string_view name);

  /// Where `Code::kernel` loads the code.
  Device device;
  std::string architecture;
};

/// A header that is not on disk. `#include` finds it by exactly this name.
export struct Header {
  std::string name{};
  std::string text{};
};

/// For both `compile` and `link`. An option that cannot take effect is refused by name.
export struct CompileOptions {
  Target target{};
  /// `cubin`, `ptx` or `ltoir`.
  Format format = Format::cubin;
  /// The code will be linked, so it may call, and be called by, other code. LTO-IR always is.
  bool relocatable = false;

  // For CUDA C++ only.

  /// Templates to instantiate and C++ names to look up: "reduce<256>", "&ns::counter".
  Strings names{};
  /// "NAME" or "NAME=value".
  Strings defines{};
  /// Searched before the toolkit's headers.
  Strings include_paths{};
  std::vector<Header> headers{};
  /// "c++20", say. The compiler's default is C++17.
  std::string standard{};
  /// Parses the leading `#include`s once for all of this process's sources that share them.
  bool precompile_headers = false;

  // Code generation.

  /// Full debug information. CUDA C++ that is not a file is put in one, for the debugger.
  bool debug = false;
  /// Only line numbers, for profilers, with the same file.
  bool line_info = false;
  /// If not given, on unless `debug` is.
  std::optional<bool> optimize{};
  /// Flushes denormals to zero, and approximates division and square roots. In CUDA C++ it also
  /// turns `sinf` and its like into their intrinsics.
  bool fast_math = false;
  /// Lets a multiply and an add become one operation.
  bool fma = true;
  /// For each thread, from 16 to 255. Zero leaves it to the compiler.
  int max_registers = 0;
  /// Each kernel may start while the one before it is ending, and waits for that one before it
  /// touches memory. The source and the launches stay as they are. It has no effect before sm_90.
  bool early_start = false;

  /// Passed as they are to NVRTC, to NVVM, or, for PTX and `link`, to nvJitLink.
  Strings flags{};
  /// Off, the cache is neither read nor written.
  bool cache = true;
};

class CodeOwner;

/// The source is wrong, or does not link. The message gives the first cause.
export class CompileError : public Error {
 public:
  using Error::Error;
  ~CompileError() override;
};

/// Compiled code. Libraries and kernels that are loaded from the code can outlive it.
export class Code : public Handle {
 public:
  Code() noexcept = default;

  /// Copies code of any `Format`. Throws `UsageError` if it is truncated or of none.
  static Code from_bytes(std::span<const std::byte> bytes, const Device& device = {});
  /// Like `from_bytes`, for a file from `save` or from nvcc.
  static Code from_file(const std::string& path, const Device& device = {});
  /// Writes `bytes()` and nothing else. If that fails, a file that was there is unchanged.
  void save(const std::string& path) const;

  /// Valid while this code is.
  [[nodiscard]] std::span<const std::byte> bytes() const;
  [[nodiscard]] Format format() const;
  /// The compiler's warnings, also after a cache hit.
  [[nodiscard]] const std::string& log() const;
  /// The symbol for one of `CompileOptions::names`. Any other name is its own symbol.
  [[nodiscard]] std::string symbol(std::string_view name) const;
  /// The kernels' symbols, sorted. For a cubin or PTX this needs no device.
  [[nodiscard]] std::vector<std::string> kernel_names() const;

  /// Loads the code, once for each device: by default the one that it was compiled or read for.
  [[nodiscard]] Library library(const Device& device = {}) const;

  // The next functions use `library()`. A name may also be one of `CompileOptions::names`.

  [[nodiscard]] Kernel kernel(std::string_view name) const;
  template <class Function>
  [[nodiscard]] Kernel kernel(std::string_view name) const {
    return kernel(name).typed<Function>();
  }
  /// A device variable. The buffer keeps the library loaded.
  [[nodiscard]] Buffer global(std::string_view name) const;

 private:
  friend class CodeOwner;
  inline explicit Code(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Throws `CompileError` for bad source, `UsageError` for bad options, and `Unavailable`, with what
/// to install, if the compiler is missing. Any number of threads may compile at once.
export [[nodiscard]] Code compile(const Source& source, const CompileOptions& options);

/// Joins relocatable code of any format. What is LTO-IR is optimised as one program.
export [[nodiscard]] Code link(const std::vector<Code>& inputs, const CompileOptions& options);

export struct CompilerInfo {
  /// "nvrtc", "nvvm" or "nvjitlink".
  std::string name{};
  /// The library's own number: 13000 for 13.0.
  int version = 0;
  std::string path{};
  /// Other files that the compiler uses: folders of headers, or libdevice.
  std::vector<std::string> resources{};
  /// Why the compiler is unusable, and the fix. Empty if the compiler is usable.
  std::string problem{};
};

/// Opens each of the three compilers, and describes it. It needs no GPU.
export [[nodiscard]] std::vector<CompilerInfo> compilers();

}  // namespace tenure
