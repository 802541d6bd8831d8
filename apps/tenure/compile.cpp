#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <regex>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "apps/tenure/commands.hpp"
#include "modules/support/target.hpp"
#include "modules/support/text.hpp"

import tenure;

namespace {

using cli::BadUsage;
using tenure::Code;
using tenure::CompileOptions;
using tenure::Format;

constexpr const char* usage = R"(usage: tenure compile FILE... --arch sm_90 -o OUT [OPTION...]

Compiles CUDA C++ (.cu, .cuh), NVVM IR (.ll, .bc) or PTX (.ptx), with no need for a GPU. Several
files are linked, with link-time optimisation unless -G is given. The inputs of a link may also be
.cubin, .ltoir, .fatbin, .o or .a files.

  tenure compile kernel.cu --arch sm_90 -I include -D TILE=64 --std c++20 -o kernel.cubin
  tenure compile kernel.cu --arch sm_90 --emit ptx -o -
  tenure compile kernel.cu function.ll --arch sm_90 -o linked.cubin

Options:
  --arch sm_90             the architecture to compile for; native means that of GPU 0
  -o OUT                   the file to write; - means standard output
  --emit cubin|ptx|ltoir   the output format; by default the extension of OUT, or else cubin
  -I FOLDER                search FOLDER for headers
  -D NAME[=VALUE]          define a macro; -DA=1,B=2 defines two, and -D DIMS=1,2 defines one
  --std c++20              the C++ standard
  --name 'reduce<256>'     instantiate a template, and print its symbol
  --precompile-headers     parse the #includes that the files start with only once
  -dc                      make relocatable code, to be linked later
  -G                       add debug information
  -lineinfo                add line numbers, for profilers
  --use_fast_math          approximate division and square roots, and flush denormals
  --maxrregcount N         use at most N registers for each thread, from 16 to 255
  --early-start            let each kernel start while the previous kernel is ending
  --flag FLAG              pass FLAG to the compiler of each source file
  --no-cache               neither read nor write the cache

These flags of nvcc work as they do there, also in their long spellings: -arch, -ptx, -cubin,
-x cu, -U, -include, -isystem, -Xptxas and -std. So do -rdc=true and -rdc=false. These are accepted
and change nothing: -O0 to -O3, --expt-relaxed-constexpr and --extended-lambda.

Diagnostics go to standard error. A failure shows its first error; set TENURE_FULL_LOG=1 for the
whole log. A failure leaves an existing output file unchanged. The exit status is 1 if compiling
fails, and 2 if the command line is wrong.
)";

struct Job {
  std::vector<std::string> files;
  std::string output;
  std::optional<Format> emit;
  CompileOptions options;
  /// Flags that only CUDA C++ takes.
  std::vector<std::string> cuda_flags;
  /// The folders of -isystem, which are searched after those of -I.
  std::vector<std::string> system_paths;
  /// Set by `-x cu`: every source file is CUDA C++, whatever its extension.
  bool all_cuda = false;
};

void warn(const std::string& message) {
  std::fputs(text("tenure: warning: {}\n", message).c_str(), stderr);
}

/// Splits the argument of -D into macros. nvcc splits at every comma, but this keeps a comma that
/// can only be part of a value, as in DIMS=1,2.
std::vector<std::string> defines_in(const std::string& list) {
  static const std::regex several(
      R"(\w+(=[^,()]*)?(,[A-Za-z_]\w*=[^,()]*)+|\w+(,[A-Za-z_]\w*(=[^,()]*)?)+)");
  static const std::regex comma(",");
  constexpr std::size_t longest = 4096;
  if (list.size() < longest && std::regex_match(list, several)) {
    return {std::sregex_token_iterator(list.begin(), list.end(), comma, -1), {}};
  }
  return {list};
}

std::string extension_of(const std::string& path) {
  std::string extension = std::filesystem::path(path).extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension.empty() ? extension : extension.substr(1);
}

std::optional<Format> format_named(std::string_view name) {
  if (name == "cubin") return Format::cubin;
  if (name == "ptx") return Format::ptx;
  if (name == "ltoir") return Format::ltoir;
  return {};
}

/// Takes options as nvcc spells them: `--std c++20`, `-std=c++20`, `-I dir`, `-Idir`.
class Parser {
 public:
  explicit Parser(cli::Words words) : rest_(words) {}

  Job parse() {
    Job job;
    while (!rest_.empty()) take_one(job);
    if (job.files.empty()) throw BadUsage("compile needs a file");
    if (job.options.target.architecture.empty())
      throw BadUsage("compile needs --arch, such as sm_90");
    if (job.output.empty()) throw BadUsage("compile needs -o and the file to write");
    job.options.format =
        job.emit.value_or(format_named(extension_of(job.output)).value_or(Format::cubin));
    if (extension_of(job.output) == "fatbin")
      warn(
          "the output is named .fatbin but is no fatbin, which only nvcc makes; the driver can "
          "still load it");
    job.options.include_paths.insert(job.options.include_paths.end(), job.system_paths.begin(),
                                     job.system_paths.end());
    return job;
  }

 private:
  using Names = std::initializer_list<std::string_view>;

  void take_one(Job& job) {
    CompileOptions& options = job.options;
    word_ = next();
    if (!word_.starts_with('-')) {
      job.files.emplace_back(word_);
    } else if (word_ == "--") {
      while (!rest_.empty()) job.files.emplace_back(next());
    } else if (is({"-dc", "--device-c", "-rdc=true"})) {
      options.relocatable = true;
    } else if (is({"-G", "--device-debug"})) {
      options.debug = true;
    } else if (is({"-lineinfo", "--generate-line-info"})) {
      options.line_info = true;
    } else if (is({"-use_fast_math", "--use_fast_math"})) {
      options.fast_math = true;
    } else if (is({"--early-start"})) {
      options.early_start = true;
    } else if (is({"--precompile-headers"})) {
      options.precompile_headers = true;
    } else if (is({"--no-cache"})) {
      options.cache = false;
    } else if (has_value({"-o", "--output-file"})) {
      job.output = value_;
    } else if (has_value({"-arch", "--arch", "--gpu-architecture"})) {
      take_architecture(options.target);
    } else if (has_value({"-std", "--std"})) {
      options.standard = value_;
    } else if (has_value({"-I", "--include-path"})) {
      options.include_paths.emplace_back(value_);
    } else if (has_value({"-D", "--define-macro"})) {
      for (std::string& define : defines_in(std::string(value_)))
        options.defines.push_back(std::move(define));
    } else if (has_value({"--name"})) {
      options.names.emplace_back(value_);
    } else if (has_value({"--flag"})) {
      options.flags.emplace_back(value_);
    } else if (has_value({"--emit"})) {
      job.emit = format_named(value_);
      if (!job.emit) throw BadUsage(text("--emit takes cubin, ptx or ltoir, not '{}'", value_));
    } else if (has_value({"-maxrregcount", "--maxrregcount"})) {
      const auto [end, error] =
          std::from_chars(value_.begin(), value_.end(), options.max_registers);
      if (error != std::errc() || end != value_.end() ||
          !tenure::support::is_register_limit(options.max_registers)) {
        throw BadUsage(
            text("--maxrregcount takes a number from 16 to 255, or 0, not '{}'", value_));
      }
    } else {
      take_one_of_nvcc(job);
    }
  }

  void take_one_of_nvcc(Job& job) {
    if (is({"-ptx", "--ptx", "-cubin", "--cubin"})) {
      job.emit = word_.ends_with("ptx") ? Format::ptx : Format::cubin;
    } else if (is({"-O0", "-O1", "-O2", "-O3", "-rdc=false", "--extended-lambda",
                   "--expt-extended-lambda", "--expt-relaxed-constexpr",
                   "-expt-relaxed-constexpr"})) {
      // These flags affect only host code, or ask for what is already the default.
    } else if (has_value({"-x", "--x"})) {
      if (value_ != "cu") throw BadUsage(text("-x takes only cu, not '{}'", value_));
      job.all_cuda = true;
    } else if (has_value({"-U", "--undefine-macro"})) {
      job.cuda_flags.push_back(text("--undefine-macro={}", value_));
    } else if (has_value({"-include", "--pre-include"})) {
      job.cuda_flags.push_back(text("--pre-include={}", value_));
    } else if (has_value({"-isystem", "--system-include"})) {
      job.system_paths.emplace_back(value_);
    } else if (has_value({"-Xptxas", "--ptxas-options"})) {
      for (const auto option : std::views::split(value_, ',')) {
        job.cuda_flags.push_back("--ptxas-options=" + std::string(option.begin(), option.end()));
      }
    } else if (has_value({"-gencode", "--generate-code", "-code", "--gpu-code"})) {
      throw BadUsage(
          text("compile makes code for one architecture; write --arch sm_90 for {}", word_));
    } else {
      throw BadUsage(text("compile has no option {}. If NVRTC's manual has it, write --flag {}",
                          word_, word_));
    }
  }

  void take_architecture(tenure::Target& target) const {
    const std::string name = value_ == "native"
                                 ? tenure::Target(tenure::Device::cuda(0)).architecture
                                 : std::string(value_);
    if (!tenure::support::is_architecture(name)) {
      throw BadUsage(text("--arch takes a name such as sm_90 or sm_90a, not '{}'", value_));
    }
    if (!target.architecture.empty() && target.architecture != name)
      warn(text("--arch {} replaces {}", name, target.architecture));
    target = name;
  }

  std::string_view next() {
    const std::string_view word = rest_.front();
    rest_ = rest_.subspan(1);
    return word;
  }

  [[nodiscard]] bool is(Names names) const { return std::ranges::count(names, word_) != 0; }

  bool has_value(Names names) {
    for (const std::string_view name : names) {
      if (!word_.starts_with(name)) continue;
      value_ = word_.substr(name.size());
      if (value_.starts_with('=')) {
        value_.remove_prefix(1);
      } else if (value_.empty()) {
        if (!rest_.empty()) value_ = next();
      } else if (name != "-I" && name != "-D" && name != "-U") {
        continue;
      }
      if (value_.empty()) throw BadUsage(text("{} needs a value", name));
      return true;
    }
    return false;
  }

  cli::Words rest_;
  std::string_view word_;
  std::string_view value_;
};

bool is_compiled(const std::string& file) {
  constexpr std::array<std::string_view, 5> extensions{"cubin", "ltoir", "fatbin", "o", "a"};
  return std::ranges::count(extensions, extension_of(file)) != 0;
}

Code with_log_shown(Code code) {
  std::fputs(code.log().c_str(), stderr);
  return code;
}

CompileOptions without_preprocessor(CompileOptions options) {
  options.names.clear();
  options.include_paths.clear();
  options.defines.clear();
  options.standard.clear();
  options.precompile_headers = false;
  return options;
}

tenure::Source source_of(const Job& job, const std::string& file) {
  if (!job.all_cuda) return tenure::Source::file(file);
  const std::ifstream input(file);
  if (!input) throw tenure::Error(text("read {}: the file cannot be opened; check the path", file));
  return tenure::Source::cuda((std::ostringstream() << input.rdbuf()).str(), file);
}

CompileOptions with_cuda_flags(const Job& job, CompileOptions options) {
  options.flags.insert(options.flags.end(), job.cuda_flags.begin(), job.cuda_flags.end());
  return options;
}

Code link_files(const Job& job) {
  const auto is_cuda = [&](const std::string& file) {
    return job.all_cuda ? !is_compiled(file)
                        : extension_of(file) == "cu" || extension_of(file) == "cuh";
  };
  if (!job.options.names.empty() && std::ranges::count_if(job.files, is_cuda) > 1) {
    throw BadUsage(
        "--name needs a single .cu file; compile that file with -dc first, and link the result");
  }
  CompileOptions each = job.options;
  each.format = job.options.debug ? Format::ptx : Format::ltoir;
  each.relocatable = true;
  each.max_registers = 0;
  if (job.options.early_start)
    throw BadUsage("--early-start needs a single source file, and cannot be used when linking");
  std::vector<Code> parts;
  bool used_flags = false;
  for (const std::string& file : job.files) {
    if (is_compiled(file)) {
      parts.push_back(Code::from_file(file));
      continue;
    }
    const tenure::Source source = source_of(job, file);
    const bool is_ptx = source.language == tenure::Language::ptx;
    used_flags |= !is_ptx;
    parts.push_back(with_log_shown(
        compile(source, is_ptx ? CompileOptions{.target = each.target, .format = Format::ptx}
                        : is_cuda(file) ? with_cuda_flags(job, each)
                                        : without_preprocessor(each))));
  }
  // Options that no source file could use are passed on, for the linker to use or refuse.
  CompileOptions last =
      std::ranges::any_of(job.files, is_cuda) ? without_preprocessor(job.options) : job.options;
  if (used_flags) {
    last.flags.clear();
    last.fast_math = last.fast_math && !last.debug;
  }
  return link(parts, last);
}

}  // namespace

int cli::compile(Words words) {
  if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") != 0) {
    std::fputs(usage, stdout);
    return 0;
  }
  const Job job = Parser(words).parse();
  for (const std::string& file : job.files) {
    if (std::error_code ignored; std::filesystem::equivalent(file, job.output, ignored)) {
      throw BadUsage(text("-o would overwrite the input {}", file));
    }
  }
  const bool links = job.files.size() > 1 || is_compiled(job.files[0]);
  const Code code = with_log_shown(
      links ? link_files(job)
            : tenure::compile(source_of(job, job.files[0]), with_cuda_flags(job, job.options)));
  code.save(job.output == "-" ? "/proc/self/fd/1" : job.output);
  for (const std::string& name : job.options.names)
    std::fputs(text("{} is {}\n", name, code.symbol(name)).c_str(), stderr);
  return 0;
}
