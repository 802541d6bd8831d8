/// The interface that a compiler plugin implements.
module;
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
export module tenure.compile:backend;

import tenure.plugin;
import :code;

export namespace tenure::backend {

/// One input of a compiler: source text as UTF-8 with LF line endings, bitcode, or compiled code. A
/// NUL follows each view.
struct CompilerInput {
  std::string_view name;
  std::string_view bytes;
};

struct CompilerOutput {
  std::string bytes{};
  std::string log{};
  /// The symbol for each of `CompileOptions::names`.
  std::map<std::string, std::string> symbols{};
  /// A hash of the files that the compiler read. The cache sets it, if it could watch those files.
  std::string files{};
  /// The kernels' parameter types: see `types_of`. A compiler leaves this empty.
  std::string types{};
};

/// Returns a function that gives the parameter types of the code's kernels, as a string that can be
/// stored. That function may run the compiler, and does not keep the code alive.
[[nodiscard]] std::function<std::string()> types_of(const Code& code);
/// Like `Code::from_bytes`, but also restores the types that `types_of` gave for the same bytes.
[[nodiscard]] Code code_with_types(std::span<const std::byte> bytes, std::string types,
                                   const tenure::Device& device);

/// When this is among the flags, "compiler.cuda" need return only the symbols, and no code.
inline constexpr std::string_view syntax_only = "-fdevice-syntax-only";

/// The files that a compilation may depend on. A cached result is used only while each has the
/// same contents, or is still missing.
class Dependencies {
 public:
  /// Reads a file and records it as a dependency. Call this before compiling, for every path that
  /// the compiler might try. Returns nothing if there is no such file.
  virtual std::optional<std::string> read(const std::string& path) = 0;
  /// Marks the result as uncacheable, because it depends on something that cannot be watched.
  virtual void distrust() = 0;
  /// Returns a hash, in letters and digits, of `more` and of every file that was read. Empty after
  /// `distrust`.
  [[nodiscard]] virtual std::string digest(std::string_view more) const = 0;

 protected:
  ~Dependencies() = default;
};

/// The interface of the services "compiler.cuda", "compiler.nvvm" and "compiler.link". Many threads
/// may call it at once. The caller has checked the options, so each one that is set applies to this
/// compiler.
class Compiler : public Service {
 public:
  /// Describes the compiler. Throws `Unavailable` if the compiler is missing.
  [[nodiscard]] virtual CompilerInfo info() = 0;
  /// Returns a string for the cache key. It covers everything that could change the output, other
  /// than the inputs, the options and the dependencies.
  [[nodiscard]] virtual std::string identity() = 0;
  /// Runs the compiler. Only "compiler.link" is given more than one input. The message of a
  /// `CompileError` is just the compiler's log.
  virtual CompilerOutput run(std::span<const CompilerInput> inputs, const CompileOptions& options,
                             Dependencies& dependencies) = 0;

  /// Returns the message of the error that `info` throws, or an empty string if it succeeds.
  [[nodiscard]] std::string problem() override;

 protected:
  using Service::Service;
};

}  // namespace tenure::backend
