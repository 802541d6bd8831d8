/// CUDA C++, compiled by NVRTC.
#include <cstdlib>  // Must be first, or NVIDIA's headers would include it inside extern "C".

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstddef>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/scratch.hpp"
#include "modules/support/text.hpp"
#include "plugins/nvrtc/advice.hpp"
#include "plugins/nvrtc/diagnostics.hpp"
#include "plugins/nvrtc/host_code.hpp"
#include "plugins/nvrtc/includes.hpp"
#include "plugins/nvrtc/standard_headers.hpp"
#include "plugins/toolkit/toolkit.hpp"

import tenure.compile;

namespace tenure::nvrtc {
namespace {

/// A header that is included before every source. NVRTC declares `cudaGraphSetConditional` only for
/// relocatable code, but any code can call it, because the driver supplies the function.
constexpr Text prelude{"__tenure_prelude.h", R"(
typedef unsigned long long cudaGraphConditionalHandle;
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(cudaGraphConditionalHandle,
                                                                      unsigned int);
)"};

constexpr Text built_in_headers[] = {
    prelude,
#include "built_in_headers.inc"
};

#define TENURE_NVRTC_FUNCTIONS(X) \
  X(nvrtcAddNameExpression)       \
  X(nvrtcCompileProgram)          \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcGetCUBIN)                \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetLoweredName)          \
  X(nvrtcGetLTOIR)                \
  X(nvrtcGetLTOIRSize)            \
  X(nvrtcGetNumSupportedArchs)    \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcGetPTX)                  \
  X(nvrtcGetPTXSize)              \
  X(nvrtcGetSupportedArchs)       \
  X(nvrtcVersion)

struct Nvrtc {
  Nvrtc() : library({"NVRTC", "libnvrtc.so", "cuda-toolkit[nvrtc,cudart,cccl,crt]", "cuda-nvrtc"}) {
#define TENURE_RESOLVE(name) library.resolve(#name, name);
    TENURE_NVRTC_FUNCTIONS(TENURE_RESOLVE)
#undef TENURE_RESOLVE
    check(nvrtcVersion(&major, &minor));
    // NVRTC opens its builtins library by name, and its folder may not be on the loader's path.
    const std::filesystem::path builtins =
        library.path().parent_path() / text("libnvrtc-builtins.so.{}.{}", major, minor);
    dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    identity = library.identity() + toolkit::identity_of(builtins);

    const std::string include = toolkit::for_target("include");
    for (const std::filesystem::path& found :
         {library.find_folder({include + "/cccl", "include/cccl", include, "include"},
                              "cuda/std/version"),
          library.find_folder({include, "include"}, "cuda_fp16.h"),
          library.find_folder({include, "include"}, "crt/host_defines.h")}) {
      if (!found.empty() && std::ranges::count(header_folders, found.string()) == 0)
        header_folders.push_back(found);
      has_headers &= !found.empty();
      identity += found.string() + '\n';
    }
  }

  [[nodiscard]] int version() const { return 1000 * major + 10 * minor; }

  void check(nvrtcResult result) const {
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) throw OutOfMemory("run NVRTC: out of host memory");
    if (result != NVRTC_SUCCESS) throw Error(text("run NVRTC: {}", nvrtcGetErrorString(result)));
  }

  [[nodiscard]] std::string architectures() const {
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    std::vector<int> numbers(count);
    check(nvrtcGetSupportedArchs(numbers.data()));
    std::string list;
    for (const int number : numbers) list += text("{}sm_{}", list.empty() ? "" : ", ", number);
    return list;
  }

  toolkit::SharedLibrary library;
  int major = 0;
  int minor = 0;
  std::string identity;
  std::vector<std::string> header_folders;
  bool has_headers = true;
  TENURE_NVRTC_FUNCTIONS(TENURE_FUNCTION_POINTER)
};

/// The folders of precompiled headers. NVRTC would reuse a precompiled header after its files have
/// changed, so each version of the files gets its own folder. A precompiled header is valid only in
/// the process that made it, so processes never share the folders.
class Precompiled {
 public:
  /// Hold `mutex` from this call until the compiler has finished.
  std::string folder_for(const std::string& digest) {
    constexpr std::size_t most_kept = 8;
    std::erase(recent_, digest);
    recent_.push_back(digest);
    if (recent_.size() > most_kept) {
      remove_all(scratch_.path() / recent_.front());
      recent_.pop_front();
    }
    create_directory(scratch_.path() / digest);
    return scratch_.path() / digest;
  }

  std::mutex mutex;

 private:
  support::ScratchFolder scratch_;
  std::deque<std::string> recent_;
};

/// Whether this process was forked and has not called exec since, even if the fork came before
/// Tenure was loaded. The ninth field of /proc/self/stat has the process's flags.
bool is_forked() {
  constexpr unsigned forked_without_exec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  unsigned flags = 0;
  // NOLINTNEXTLINE(*-unchecked-string-to-number-conversion)
  std::sscanf(status.c_str() + (status.rfind(')') + 1), "%*s %*s %*s %*s %*s %*s %u", &flags);
  return (flags & forked_without_exec) != 0;
}

std::vector<std::string> flags_for(const CompileOptions& options, const Nvrtc& api) {
  const std::string number = options.target.architecture.substr(3);
  std::vector<std::string> flags{
      (options.format == Format::ptx ? "-arch=compute_" : "-arch=sm_") + number,
      text("--pre-include={}", prelude.name)};
  const auto add = [&](bool wanted, std::string flag) {
    if (wanted) flags.push_back(std::move(flag));
  };
  // NVRTC's own cache would initialise the driver, and write to the user's home.
  add(api.version() >= 12090, "--no-cache");
  const bool optimize = options.optimize.value_or(!options.debug);
  add(options.format == Format::ltoir, "-dlto");
  add(options.relocatable, "--relocatable-device-code=true");
  add(!options.standard.empty(), "--std=" + options.standard);
  add(options.debug, "--device-debug");
  add(options.line_info && !options.debug, "--generate-line-info");
  add(optimize && options.debug, "--dopt=on");
  add(!optimize && !options.debug,
      api.version() >= 12090 ? "--Ofast-compile=max" : "--ptxas-options=-O0");
  add(options.fast_math, "--use_fast_math");
  add(!options.fma, "--fmad=false");
  add(options.max_registers != 0, text("--maxrregcount={}", options.max_registers));
  for (const std::string& define : options.defines) flags.push_back("--define-macro=" + define);
  for (const std::string& path : options.include_paths) {
    // NVRTC would trim a blank at the end.
    flags.push_back("--include-path=" + path +
                    (path.ends_with(' ') || path.ends_with('\t') ? "/" : ""));
  }
  flags.insert(flags.end(), options.flags.begin(), options.flags.end());
  for (const std::string& path : api.header_folders) flags.push_back("--include-path=" + path);
  return flags;
}

/// The source, then its headers.
std::vector<Text> texts_for(const backend::CompilerInput& source, const CompileOptions& options) {
  std::vector<Text> texts{{source.name, source.bytes}};
  for (const Header& header : options.headers) texts.push_back({header.name, header.text});
  for (const Text& header : built_in_headers) {
    if (std::ranges::count(options.headers, header.name, &Header::name) == 0) {
      texts.push_back(header);
    }
  }
  return texts;
}

/// Returns in-memory headers, by name, that may fix the failure in `log`.
std::map<std::string, std::string> remedies_for(std::string_view log, const IncludeSearch& search) {
  if (log.find(utf8_mark) != std::string_view::npos) return unmarked_headers(search);
  constexpr std::string_view before_name = "open source file \"";
  const std::size_t at = log.find(before_name);
  if (at == std::string_view::npos) return {};
  log.remove_prefix(at + before_name.size());
  const std::string named(log.substr(0, log.find('"')));
  if (!standard_header(named)) return {};
  // Add every missing standard header at once, since each retry compiles from the start.
  std::map<std::string, std::set<std::string>> files = files_by_name(search);
  files.try_emplace(named);
  std::map<std::string, std::string> headers;
  for (const auto& [name, paths] : files) {
    const std::optional<std::string> contents = standard_header(name);
    if (contents && paths.empty()) headers[name] = *contents;
    // A user's header, such as "math.h", includes the standard header of the same name. The
    // in-memory substitute would hide the user's file, so it also includes a copy of that file.
    if (contents && paths.size() == 1 && name == named) {
      const std::string& path = *paths.begin();
      headers[name] = text("#pragma once\n{}#include \"{}.own\"\n", *contents, path);
      headers[path + ".own"] = search.read(path).value_or("");
    }
  }
  return headers;
}

class Program {
 public:
  Program(const Nvrtc& api, std::span<const Text> texts) : api_(api) {
    std::vector<const char*> names;
    std::vector<const char*> contents;
    for (const Text& text : texts) {
      // NOLINTBEGIN(bugprone-suspicious-stringview-data-usage): a NUL follows each.
      names.push_back(text.name.data());
      contents.push_back(text.text.data());
      // NOLINTEND(bugprone-suspicious-stringview-data-usage)
    }
    api.check(api.nvrtcCreateProgram(&program_, contents[0], names[0],
                                     static_cast<int>(texts.size() - 1), &contents[1], &names[1]));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { api_.nvrtcDestroyProgram(&program_); }

  backend::CompilerOutput compile(const std::vector<std::string>& flags,
                                  const CompileOptions& options) {
    for (const std::string& name : options.names) {
      api_.check(api_.nvrtcAddNameExpression(program_, name.c_str()));
    }
    const nvrtcResult result = api_.nvrtcCompileProgram(program_, static_cast<int>(flags.size()),
                                                        toolkit::pointers_to(flags).data());
    std::string log =
        toolkit::fetch_text(program_, api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog);
    if (result != NVRTC_SUCCESS) refuse(result, log, options);

    backend::CompilerOutput output{.bytes = code(options.format), .log = std::move(log)};
    for (const std::string& name : options.names) {
      const char* symbol = nullptr;
      api_.check(api_.nvrtcGetLoweredName(program_, name.c_str(), &symbol));
      output.symbols[name] = symbol;
    }
    return output;
  }

  /// Returns the output of `compile`. A compile to a cubin also gives PTX; one to LTO-IR does not.
  [[nodiscard]] std::string code(Format format) const {
    if (format == Format::ptx) {
      return toolkit::fetch_text(program_, api_.nvrtcGetPTXSize, api_.nvrtcGetPTX);
    }
    return format == Format::ltoir
               ? toolkit::fetch(program_, api_.nvrtcGetLTOIRSize, api_.nvrtcGetLTOIR)
               : toolkit::fetch(program_, api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN);
  }

 private:
  [[noreturn]] void refuse(nvrtcResult result, std::string log,
                           const CompileOptions& options) const {
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) api_.check(result);
    if (result == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE) throw Unavailable(log);
    log.erase(log.find_last_not_of('\n') + 1);
    if (result != NVRTC_ERROR_INVALID_OPTION) {
      throw CompileError(log.empty() ? api_.nvrtcGetErrorString(result) : log);
    }
    if (log.find("invalid value for --gpu-architecture") != std::string::npos) {
      throw UsageError(text("NVRTC {}.{} does not know the target {}; it supports {}", api_.major,
                            api_.minor, options.target.architecture, api_.architectures()));
    }
    throw UsageError(text("{}; check the options flags and standard", log));
  }

  const Nvrtc& api_;
  nvrtcProgram program_ = nullptr;
};

/// Compiles one source. Fixes, such as missing headers, names and overloads, are added only after
/// an error asks for them. So a source that compiles without them is unaffected, and takes no
/// longer.
class Job {
 public:
  Job(const Nvrtc& api, std::string identity, const backend::CompilerInput& source,
      const CompileOptions& options, backend::Dependencies& dependencies)
      : api_(api),
        identity_(std::move(identity)),
        options_(options),
        dependencies_(dependencies),
        search_{
            .texts = texts_for(source, options),
            .flags = flags_for(options, api),
            .toolkit_folders = api.header_folders,
            .read = [&dependencies](const std::string& path) { return dependencies.read(path); }} {}

  backend::CompilerOutput run() {
    for (;;) {
      if ((options_.cache || options_.precompile_headers) &&
          (!support::environment("NVRTC_APPEND_FLAGS").empty() || !read_includes(search_))) {
        dependencies_.distrust();
      }
      try {
        return attempt(search_);
      } catch (const CompileError& error) {
        if (mend(error.what())) continue;
        throw CompileError(with_advice(error.what(), search_, api_.has_headers,
                                       [&](const IncludeSearch& other) { return log_of(other); }));
      }
    }
  }

 private:
  /// Adds fixes for the errors in `log`. Returns false if there is nothing new to try.
  bool mend(std::string_view log) {
    const std::vector<Diagnostic> diagnostics = diagnostics_in(log);
    const std::size_t before = added_.size();
    for (const auto& [name, contents] : remedies_for(log, search_)) add(name, contents);
    if (!has_host_code_ && std::ranges::any_of(diagnostics, &Diagnostic::is_of_host_code)) {
      // The other errors may be in host code, so retry without the host code before fixing them.
      has_host_code_ = true;
      return true;
    }
    for (const Diagnostic& each : diagnostics) {
      const std::optional<Supplement> supplement = supplement_for(each, search_);
      if (!supplement || !add(supplement->name, supplement->text)) continue;
      search_.flags.insert(search_.flags.begin(), "--pre-include=" + supplement->name);
      if (!supplement->flag.empty()) search_.flags.push_back(supplement->flag);
    }
    return added_.size() != before;
  }

  bool add(const std::string& name, const std::string& contents) {
    const auto [header, is_new] = added_.try_emplace(name, contents);
    if (is_new) search_.texts.push_back({header->first, header->second});
    return is_new;
  }

  backend::CompilerOutput attempt(const IncludeSearch& search) {
    if (!has_host_code_) {
      Program program(api_, search.texts);
      return compile(program, search);
    }
    const HostCode host(search, [&](const IncludeSearch& other) { return trial(other); });
    if (host.refusal()) throw CompileError(*host.refusal());
    Program program(api_, host.device_code().texts);
    backend::CompilerOutput output = compile(program, host.device_code());
    const std::string ptx = options_.format == Format::ltoir ? "" : program.code(Format::ptx);
    if (const std::optional<std::string> error = host.misuse(ptx)) throw CompileError(*error);
    return output;
  }

  /// Compiles, and returns the log whether or not the compile succeeds.
  std::string log_of(const IncludeSearch& search) try {
    return attempt(search).log;
  } catch (const CompileError& error) {
    return error.what();
  }

  [[nodiscard]] Trial trial(const IncludeSearch& search) const try {
    const CompileOptions plain{
        .target = options_.target, .format = Format::ptx, .names = options_.names};
    std::vector<std::string> flags = search.flags;
    for (std::string& flag : flags) {
      if (flag.starts_with("-arch=sm_")) flag = "-arch=compute_" + flag.substr(flag.find('_') + 1);
    }
    for (const char* flag :
         {"-dlto", "--relocatable-device-code=true", "-rdc=true", "-dc", "--device-c",
          "--device-debug", "-G", "--dopt=on", "-dopt=on", "--Ofast-compile=max"}) {
      std::erase(flags, flag);
    }
    return {.ptx = Program(api_, search.texts).compile(flags, plain).bytes};
  } catch (const CompileError& error) {
    return {.log = error.what()};
  }

  backend::CompilerOutput compile(Program& program, const IncludeSearch& search) const {
    std::vector<std::string> flags = search.flags;
    if (!options_.precompile_headers) return program.compile(flags, options_);

    std::string state = identity_;
    for (const std::string& flag : flags) state += flag + '\0';
    for (const Text& header : std::span(search.texts).subspan(1)) {
      state += text("{}\n{}\n{}", header.name, header.text.size(), header.text);
    }
    const std::string digest = dependencies_.digest(state);
    std::unique_lock<std::mutex> lock;
    std::string problem = "Tenure cannot tell when the precompiled headers would be stale";
    try {
      if (api_.version() < 12080) {
        problem = "it needs NVRTC 12.8 or later";
      } else if (is_forked()) {
        problem =
            "this process was forked, and might exit without removing the precompiled headers";
      } else if (!digest.empty()) {
        static Precompiled precompiled;
        lock = std::unique_lock(precompiled.mutex);
        flags.insert(flags.end(), {"--pch-dir=" + precompiled.folder_for(digest), "--pch",
                                   "--pch-verbose=false"});
        problem.clear();
      }
    } catch (const std::system_error& error) {
      problem = error.what();
    }
    backend::CompilerOutput output = program.compile(flags, options_);
    if (!problem.empty()) output.log += text("precompile_headers was not used: {}\n", problem);
    return output;
  }

  const Nvrtc& api_;
  std::string identity_;
  const CompileOptions& options_;
  backend::Dependencies& dependencies_;
  IncludeSearch search_;
  /// The headers that were added as fixes, by name.
  std::map<std::string, std::string> added_;
  bool has_host_code_ = false;
};

class Compiler final : public backend::Compiler {
 public:
  explicit Compiler(backend::Registrar& registrar) : backend::Compiler(registrar) {}

  CompilerInfo info() override {
    const Nvrtc& api = api_.get();
    return {.name = "nvrtc",
            .version = api.version(),
            .path = api.library.path(),
            .resources = api.header_folders};
  }

  std::string identity() override {
    return text("{}{}\n{}", api_.get().identity, support::environment("NV_NVVM_VERSION"),
                support::environment("NVRTC_APPEND_FLAGS"));
  }

  backend::CompilerOutput run(std::span<const backend::CompilerInput> inputs,
                              const CompileOptions& options,
                              backend::Dependencies& dependencies) override {
    return Job(api_.get(), identity(), inputs[0], options, dependencies).run();
  }

 private:
  toolkit::Lazy<Nvrtc> api_;
};

}  // namespace
}  // namespace tenure::nvrtc

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "nvrtc", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::nvrtc::Compiler>("compiler.cuda");
      }};
  return &manifest;
}
