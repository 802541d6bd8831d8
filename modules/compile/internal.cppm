module;
#include <unistd.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
module tenure.compile:internal;

import tenure.device;
import :backend;
import :cache;
import :code;

namespace tenure {

// files.cpp

class Descriptor {
 public:
  explicit Descriptor(int number) noexcept : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const noexcept { return number_ >= 0; }
  [[nodiscard]] int get() const noexcept { return number_; }

  // If `read_all` or `write_all` fails, errno says why.

  /// Fails unless the file is a regular file of at most 1 GiB.
  [[nodiscard]] std::optional<std::string> read_all() const;
  [[nodiscard]] bool write_all(std::string_view bytes) const;

 private:
  int number_;
};

/// Returns the message for the current errno.
std::string last_error();
void refuse_nul(std::string_view value, std::string_view what);
/// Returns a hash of 32 hexadecimal digits.
std::string hash(std::string_view bytes);

/// Throws `UsageError` if the file cannot be read.
std::string read_file(const std::string& path);
/// Atomically replaces the file at `path`, which is relative to `folder`. On failure the old file
/// stays.
[[nodiscard]] bool replace_file(int folder, const std::string& path, std::string_view bytes,
                                unsigned mode);

struct WatchedFile {
  /// The path of a missing folder ends in a slash, and stands for every file below that folder.
  std::string path{};
  /// The hash of the contents. Empty if the file is missing.
  std::string hash{};
  /// The file's inode, size and times, if they are old enough that any write would change them.
  std::string stamp{};

  [[nodiscard]] bool unchanged() const;
};

class Watch final : public backend::Dependencies {
 public:
  std::optional<std::string> read(const std::string& path) override;
  void distrust() override { trusted_ = false; }
  [[nodiscard]] std::string digest(std::string_view more) const override;

  /// Call this after the compilation, to get the files that it depends on. Returns nothing after
  /// `distrust`, or if a file changed during the compilation.
  [[nodiscard]] std::optional<std::vector<WatchedFile>> finish();

 private:
  bool has_folder_of(std::string_view path);

  std::vector<WatchedFile> files_;
  std::vector<std::pair<std::string, std::string>> recent_stamps_;
  std::map<std::string, bool, std::less<>> folders_;
  bool trusted_ = true;
};

// cache.cpp

/// A function that runs on a cache miss, in place of `compiler.run`.
using Job = backend::CompilerOutput (*)(backend::Compiler& compiler,
                                        std::span<const backend::CompilerInput> inputs,
                                        const CompileOptions& options, Watch& watch);

backend::CompilerOutput run_cached(backend::Compiler& compiler,
                                   std::span<const backend::CompilerInput> inputs,
                                   const CompileOptions& options, Job job);

// source.cpp

/// Converts text to the form that every compiler accepts: UTF-8 with LF line endings and no byte
/// order mark. Bitcode is returned unchanged.
std::string clean_text(std::string_view bytes, Language language, std::string_view name);

/// Temporary source files for a debugger to show. Their folder is created at first need.
class DebugFiles {
 public:
  /// Writes `source` to a temporary file, and starts `source` with a `#line` directive that names
  /// the file. Does nothing if `name` is already a file with this text.
  void add(std::string& source, const std::string& name);
  /// Replaces the temporary files' paths in a compiler's log with the names that the user gave.
  [[nodiscard]] std::string restore_names(std::string log) const;

  /// Removes the files when it is released.
  Handle owner;

 private:
  std::string folder_;
  std::vector<std::pair<std::string, std::string>> names_;
};

// log.cpp

/// Shortens a `CompileError`'s message to under ten lines: its first line, the log's first error,
/// and the lines that start with "note: ". With TENURE_FULL_LOG, the message is left whole.
std::string first_cause(std::string_view message);

// compile.cpp

backend::CompilerOutput run_cuda_compiler(const std::string& name, const std::string& source,
                                          const CompileOptions& options);

// inference.cpp

/// The qualified name of a kernel's or variable's symbol.
std::string name_in_source(const std::string& symbol);

/// The `Job` for CUDA C++, which also fills in the output's types.
backend::CompilerOutput compile_with_types(backend::Compiler& compiler,
                                           std::span<const backend::CompilerInput> inputs,
                                           const CompileOptions& options, Watch& watch);

/// What a second pass of the compiler needs in order to find parameter types. The options hold no
/// device: the device's libraries hold this source, so that would make a cycle.
struct CudaSource {
  std::string name;
  std::string text;
  CompileOptions options;
  /// See `CompilerOutput::files`.
  std::string files;
};

using CudaSources = std::vector<std::shared_ptr<const CudaSource>>;

/// The parameter types of the kernels in one piece of code. For a kernel that is not in `known`,
/// this class runs the compiler again.
class Types final : public backend::SourceInfo {
 public:
  Types(std::string known, CudaSources sources, const std::vector<std::string>& kernels);

  [[nodiscard]] std::optional<Signature> signature_of(const std::string& symbol) override;
  [[nodiscard]] bool is_const(const std::string& variable) override;
  /// See `backend::types_of`.
  [[nodiscard]] std::string all();

 private:
  void complete(const std::string& name);

  CudaSources sources_;
  /// Maps each name that matches exactly one kernel to that kernel's symbol.
  std::map<std::string, std::string> nameable_;

  detail::Mutex<detail::Lock::kernel_types> mutex_;
  std::string known_;
  std::set<std::string> asked_;
  bool asked_for_all_ = false;
  /// The sources for which the pass that asked about all the kernels at once failed.
  CudaSources unanswered_;
};

// code.cpp

/// Whether PTX or a relocatable cubin calls the device runtime, as a launch from a kernel does.
bool launches_kernels(std::string_view code);

class CodeOwner final : public Owner {
 public:
  CodeOwner(std::string code_name, Format code_format, backend::CompilerOutput code, Device target,
            Handle debug_files, CudaSources compiled_from = {});

  static CodeOwner& of(const Code& code, const char* operation);
  static Code handle(Ref<CodeOwner> owner) noexcept { return Code(std::move(owner)); }

  [[nodiscard]] Library library(const Device& chosen);
  /// Returns the kernels' types, which are made at first need and shared with the loaded libraries.
  [[nodiscard]] std::shared_ptr<Types> types();

  const std::string name;
  const Format format;
  const backend::CompilerOutput output;
  const Device device;
  const Handle sources;
  const CudaSources cuda_sources;

 private:
  void for_each_owner(const Visitor& visit) const override;

  mutable detail::Mutex<detail::Lock::members> mutex_;
  std::map<const Owner*, Library> libraries_;
  std::shared_ptr<Types> types_;
};

}  // namespace tenure
