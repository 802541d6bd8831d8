module;
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.compile:options;

import tenure.device;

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

  /// Passed as they are to NVRTC, to NVVM, or, for PTX and `link`, to nvJitLink.
  Strings flags{};
  /// Off, the cache is neither read nor written.
  bool cache = true;
};

}  // namespace tenure
