/// Compilers, as a plugin implements them.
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

/// Source text as UTF-8 with LF line ends, bitcode, or compiled code. A NUL follows each view.
struct CompilerInput {
  std::string_view name;
  std::string_view bytes;
};

struct CompilerOutput {
  std::string bytes{};
  std::string log{};
  /// By name expression.
  std::map<std::string, std::string> symbols{};
  /// Stands for the contents of the files that it read. The cache sets it, if it watched them.
  std::string files{};
  /// See `types_of`. A compiler leaves it empty.
  std::string types{};
};

/// Gives the types of the code's kernels, in a form that can be stored. The function may run the
/// compiler, and does not keep the code alive.
[[nodiscard]] std::function<std::string()> types_of(const Code& code);
/// `Code::from_bytes`, with what `types_of` gave for the same bytes.
[[nodiscard]] Code code_with_types(std::span<const std::byte> bytes, std::string types,
                                   const tenure::Device& device);

/// With this among its flags, "compiler.cuda" need give only the symbols.
inline constexpr std::string_view syntax_only = "-fdevice-syntax-only";

/// The files that a compilation may depend on. A cached result is used only while each has the
/// same contents, or is still missing.
class Dependencies {
 public:
  /// Call this, before compiling, for every path that the compiler might try. Empty if no file is
  /// there.
  virtual std::optional<std::string> read(const std::string& path) = 0;
  /// The result depends on something that cannot be watched, and must not be reused.
  virtual void distrust() = 0;
  /// Stands for all that was read, in letters and digits, together with `more`. Empty after
  /// `distrust`.
  [[nodiscard]] virtual std::string digest(std::string_view more) const = 0;

 protected:
  ~Dependencies() = default;
};

/// The services "compiler.cuda", "compiler.nvvm" and "compiler.link", called on many threads at
/// once. Options arrive checked: those that are set apply to this compiler.
class Compiler : public Service {
 public:
  /// Throws `Unavailable` if the compiler is missing.
  [[nodiscard]] virtual CompilerInfo info() = 0;
  /// Everything, other than inputs, options and dependencies, that could change the output.
  [[nodiscard]] virtual std::string identity() = 0;
  /// Only "compiler.link" is given more than one input. A `CompileError` holds just the log.
  virtual CompilerOutput run(std::span<const CompilerInput> inputs, const CompileOptions& options,
                             Dependencies& dependencies) = 0;

  /// The message of `info`'s error.
  [[nodiscard]] std::string problem() override;

 protected:
  using Service::Service;
};

}  // namespace tenure::backend
