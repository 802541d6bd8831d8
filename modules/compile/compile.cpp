/// Checks a job's options, chooses the compilers for it, and runs them.
module;
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/target.hpp"
#include "modules/support/text.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

/// The work that one `compile` or `link` does, which decides the options that it can honour.
struct Stages {
  bool preprocesses = false;
  /// Optimises intermediate code, and writes PTX from it.
  bool optimizes = false;
  /// Turns PTX into machine code.
  bool assembles = false;
  bool links = false;
  /// Has PTX at some point, and so can apply `early_start` to it.
  bool rewrites_ptx = false;
};

void check_values(const CompileOptions& options, std::string_view operation) {
  const auto refuse = [&](const std::string& why) {
    throw UsageError(text("{}: {}", operation, why));
  };
  const auto check_text = [&](std::string_view value, const std::string& option) {
    refuse_nul(value, text("{}: option {}", operation, option));
    if (value.empty()) refuse(text("option {} is empty; give it a value or leave it out", option));
  };

  const std::string& architecture = options.target.architecture;
  if (architecture.empty()) refuse("there is no target; give a device, or a name such as sm_90");
  check_text(architecture, "target");
  if (!support::is_architecture(architecture)) {
    refuse(text("target '{}' is not an architecture; write one like sm_90 or sm_90a, also for PTX",
                architecture));
  }
  if (options.format != Format::cubin && options.format != Format::ptx &&
      options.format != Format::ltoir) {
    refuse("option format must be cubin, ptx or ltoir");
  }
  if (!support::is_register_limit(options.max_registers)) {
    refuse(text("option max_registers is {}; give 16 to 255, or 0", options.max_registers));
  }
  if (!options.standard.empty()) check_text(options.standard, "standard");
  for (const auto& [name, list] :
       {std::pair{"names", &options.names}, std::pair{"defines", &options.defines},
        std::pair{"include_paths", &options.include_paths}, std::pair{"flags", &options.flags}}) {
    for (std::size_t i = 0; i < list->size(); ++i) check_text((*list)[i], text("{}[{}]", name, i));
  }
  for (const std::string& define : options.defines) {
    if (define.find('\n') != std::string::npos) {
      refuse(
          text("option defines has a line break in '{}'; define that macro in a header", define));
    }
  }
  std::set<std::string_view> seen;
  for (const Header& header : options.headers) {
    check_text(header.name, text("headers[{}].name", seen.size()));
    if (!seen.insert(header.name).second) {
      refuse(text("option headers has '{}' twice; keep one", header.name));
    }
  }
}

void check_options(const CompileOptions& options, Stages stages, std::string_view operation) {
  check_values(options, operation);

  struct Use {
    const char* option;
    bool is_set;
  };
  const auto only_if = [&](bool applies, std::string_view reason, std::initializer_list<Use> uses) {
    for (const Use& use : uses) {
      if (use.is_set && !applies) {
        throw UsageError(
            text("{}: option {} would have no effect: {}", operation, use.option, reason));
      }
    }
  };
  const bool generates = stages.optimizes || stages.assembles;
  only_if(stages.preprocesses, "it applies only when compiling CUDA C++",
          {{"names", !options.names.empty()},
           {"defines", !options.defines.empty()},
           {"include_paths", !options.include_paths.empty()},
           {"headers", !options.headers.empty()},
           {"standard", !options.standard.empty()},
           {"precompile_headers", options.precompile_headers}});
  only_if(stages.optimizes, "it applies only to CUDA C++, NVVM IR and LTO-IR",
          {{"fast_math", options.fast_math}, {"fma", !options.fma}});
  only_if(stages.assembles,
          "this step makes no machine code; give the option to the compile or link that does",
          {{"max_registers", options.max_registers != 0}});
  only_if(generates, "this step generates no code; leave the option out",
          {{"optimize", options.optimize.has_value()}, {"line_info", options.line_info}});
  only_if(generates || stages.links, "this step generates no code; leave the option out",
          {{"debug", options.debug}, {"flags", !options.flags.empty()}});
  only_if(stages.rewrites_ptx,
          "it changes PTX, so give it to a compile whose result is PTX or a finished cubin",
          {{"early_start", options.early_start}});
  only_if(!stages.links,
          "the linker makes this result, so it cannot be linked again; compile to PTX or LTO-IR, "
          "and link that instead",
          {{"relocatable", options.relocatable}});
}

/// Makes `fork` wait while any NoFork exists. Otherwise the child would inherit the compilers'
/// locks, with no thread to unlock them.
class NoFork {
 public:
  NoFork() {
    // A compiler may itself fork, to run a program.
    [[maybe_unused]] static const int registered = pthread_atfork(
        [] {
          if (depth == 0) pthread_rwlock_wrlock(&gate);
        },
        [] {
          if (depth == 0) pthread_rwlock_unlock(&gate);
        },
        [] {
          if (depth == 0) gate = unlocked;
        });
    if (depth++ == 0) pthread_rwlock_rdlock(&gate);
  }
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;
  ~NoFork() {
    if (--depth == 0) pthread_rwlock_unlock(&gate);
  }

 private:
  /// The lock prefers writers, or busy compiling threads could keep a fork waiting for ever.
  static constexpr pthread_rwlock_t unlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  static inline pthread_rwlock_t gate = unlocked;
  static inline thread_local int depth = 0;
};

using backend::CompilerInput;
using backend::CompilerOutput;

constinit backend::ServiceLookup cuda_compiler("compiler.cuda");
constinit backend::ServiceLookup nvvm_compiler("compiler.nvvm");
constinit backend::ServiceLookup linker("compiler.link");

/// Whether the target is a plain architecture that has a variant, as sm_90 has sm_90a.
bool has_variant(const Target& target) {
  const std::string& name = target.architecture;
  return support::is_architecture(name) && name.back() <= '9' && std::stoi(name.substr(3)) >= 90;
}

/// Whether a failure's log asks for the architecture's variant, or refuses an instruction that the
/// variant may have.
bool needs_variant(std::string_view log, const Target& target) {
  return has_variant(target) &&
         (log.find("not supported on .target") != std::string_view::npos ||
          log.find(text("_{}a", target.architecture.substr(3))) != std::string_view::npos);
}

/// A cached result with these bytes records a failure for which `needs_variant` is true. The
/// result's log is the failure's log.
constexpr std::string_view refused = "needs a variant";

/// Compiles, and returns a failure that `needs_variant` as a result, so that it is cached. A
/// compile for a device goes on to try the variant, and would otherwise repeat the failing compile
/// every time.
CompilerOutput compile_or_remember(backend::Compiler& compiler,
                                   std::span<const CompilerInput> inputs,
                                   const CompileOptions& options, Watch& watch) try {
  return compile_with_types(compiler, inputs, options, watch);
} catch (const CompileError& error) {
  if (!options.target.device || !needs_variant(error.what(), options.target)) throw;
  return {.bytes = std::string(refused), .log = error.what()};
}

CompilerOutput run(backend::ServiceLookup& service, const std::string& operation,
                   std::span<const CompilerInput> inputs, const CompileOptions& options,
                   const DebugFiles& files = {}, Job job = nullptr) {
  const backend::Lease<backend::Compiler> compiler = service.get<backend::Compiler>();
  detail::start_tracing();
  // This must follow the two calls above. They can load plugins, and so take locks that a fork
  // takes before it waits for NoFork.
  const NoFork no_fork;
  const detail::Traced range(operation);
  try {
    CompilerOutput output = run_cached(*compiler.service, inputs, options, job);
    if (output.bytes == refused) throw CompileError(output.log);
    output.log = files.restore_names(std::move(output.log));
    return output;
  } catch (const CompileError& error) {
    std::string log = files.restore_names(error.what());
    log.erase(log.find_last_not_of('\n') + 1);
    throw CompileError(text("{}:\n{}", operation, log));
  } catch (const UsageError& error) {
    throw UsageError(text("{}: {}", operation, error.what()));
  }
}

Code make_code(const std::string& name, CompilerOutput output, const CompileOptions& options,
               Handle debug_files = {}, CudaSources sources = {}) {
  return CodeOwner::handle(make_owner<CodeOwner>(name, options.format, std::move(output),
                                                 options.target.device, std::move(debug_files),
                                                 std::move(sources)));
}

/// The options of a job's first step, which stops at PTX.
CompileOptions up_to_ptx(CompileOptions options) {
  options.format = Format::ptx;
  options.max_registers = 0;
  return options;
}

/// The second step: applies `early_start`, and makes machine code if the job asks for that.
CompilerOutput from_ptx(CompilerOutput ptx, const std::string& name, const std::string& operation,
                        const CompileOptions& options) {
  // As with CUDA C++, code that launches kernels gets no early start.
  if (options.early_start && !launches_kernels(ptx.bytes))
    ptx.bytes = backend::with_early_start(ptx.bytes);
  if (options.format == Format::ptx) return ptx;
  CompileOptions assembly{.target = options.target,
                          .debug = options.debug,
                          .line_info = options.line_info,
                          .optimize = options.optimize,
                          .max_registers = options.max_registers,
                          .cache = options.cache};
  // The assembler runs in nvJitLink here, so forward the NVRTC flags that are meant for it.
  for (const std::string& flag : options.flags) {
    const std::size_t end = flag.find_first_of("= ");
    if (end == std::string::npos) continue;
    const std::string_view option(flag.data(), end);
    const std::string value = flag.substr(end + 1);
    if (option == "--ptxas-options" || option == "-Xptxas")
      assembly.flags.push_back("-Xptxas=" + value);
    if (option.ends_with("-maxrregcount")) assembly.flags.push_back("-maxrregcount=" + value);
  }
  const std::string ptx_name = name + " (as PTX)";
  CompilerOutput cubin =
      run(linker, operation, std::array{CompilerInput{ptx_name, ptx.bytes}}, assembly);
  ptx.bytes = std::move(cubin.bytes);
  ptx.log += cubin.log;
  return ptx;
}

Code compile_cuda(std::string source, const std::string& name, const std::string& operation,
                  CompileOptions options) {
  const bool to_cubin = options.format == Format::cubin;
  check_options(
      options,
      {.preprocesses = true,
       .optimizes = true,
       .assembles = to_cubin,
       .rewrites_ptx = options.format == Format::ptx || (to_cubin && !options.relocatable)},
      operation);
  for (Header& header : options.headers) {
    header.text = clean_text(header.text, Language::cuda, header.name);
  }
  DebugFiles files;
  if (options.debug || options.line_info) {
    files.add(source, name);
    for (Header& header : options.headers) files.add(header.text, header.name);
    // Such code names temporary files, which are removed with the code.
    if (files.owner) options.cache = false;
  }
  const std::array inputs{CompilerInput{name, source}};
  CompilerOutput output =
      run(cuda_compiler, operation, inputs, options.early_start ? up_to_ptx(options) : options,
          files, compile_or_remember);
  if (output.bytes.empty()) {
    throw UsageError(
        text("{}: NVRTC made no code of this format; choose the output with the options format and "
             "target, not with flags",
             operation));
  }
  if (options.early_start) output = from_ptx(std::move(output), name, operation, options);
  const auto kept =
      std::make_shared<CudaSource>(CudaSource{name, std::move(source), options, output.files});
  kept->options.target.device = {};
  return make_code(name, std::move(output), options, files.owner, {kept});
}

Code link_once(const std::vector<Code>& inputs, const CompileOptions& options) {
  if (inputs.empty()) throw UsageError("link: there are no inputs; give at least one");
  std::string names;
  std::vector<CompilerInput> parts;
  std::vector<Handle> debug_files;
  CudaSources sources;
  std::string types;
  std::map<std::string, std::string> symbols;
  // Objects and fatbins can hold LTO-IR, which nvJitLink uses only with the flag -lto.
  Stages stages{.optimizes = std::ranges::count(options.flags, "-lto") != 0, .links = true};
  bool has_ptx = false;
  for (const Code& input : inputs) {
    const CodeOwner& code = CodeOwner::of(input, "link");
    names += (names.empty() ? "" : ", ") + code.name;
    parts.push_back({code.name, code.output.bytes});
    if (code.sources) debug_files.push_back(code.sources);
    sources.insert(sources.end(), code.cuda_sources.begin(), code.cuda_sources.end());
    types += code.output.types;
    symbols.insert(code.output.symbols.begin(), code.output.symbols.end());
    stages.optimizes |= code.format == Format::ltoir;
    has_ptx |= code.format == Format::ptx;
    if (options.format == Format::ptx &&
        (code.format == Format::ptx || code.format == Format::cubin)) {
      throw UsageError(
          text("link: option format can be ptx only if every input is LTO-IR, and {} is not; link "
               "to a cubin instead",
               code.name));
    }
  }
  const std::string operation = "link " + names;
  stages.assembles = options.format == Format::cubin && (stages.optimizes || has_ptx);
  check_options(options, stages, operation);
  if (options.format == Format::ltoir) {
    throw UsageError(text("{}: option format must be cubin or ptx", operation));
  }
  CompilerOutput output = run(linker, operation, parts, options);
  output.symbols = std::move(symbols);
  output.types = std::move(types);
  return make_code(names, std::move(output), options,
                   debug_files.empty() ? Group() : Group(std::move(debug_files)),
                   std::move(sources));
}

/// A kernel that launches a kernel must be linked, and the linker adds the runtime. Such code is
/// given no early start.
Code compile_with_device_runtime(std::string source, const std::string& name,
                                 const std::string& operation, CompileOptions options) {
  options.relocatable = true;
  options.early_start = false;
  return link_once({compile_cuda(std::move(source), name, operation, options)},
                   {.target = options.target, .debug = options.debug, .cache = options.cache});
}

Code compile_nvvm(const std::string& source, const std::string& name, const std::string& operation,
                  const CompileOptions& options) {
  const bool to_cubin = options.format == Format::cubin;
  const bool has_ptx = options.format != Format::ltoir;
  check_options(
      options,
      {.optimizes = true, .assembles = to_cubin, .links = to_cubin, .rewrites_ptx = has_ptx},
      operation);
  const std::array inputs{CompilerInput{name, source}};
  if (!has_ptx) return make_code(name, run(nvvm_compiler, operation, inputs, options), options);
  CompilerOutput ptx = run(nvvm_compiler, operation, inputs, up_to_ptx(options));
  return make_code(name, from_ptx(std::move(ptx), name, operation, options), options);
}

Code compile_ptx(std::string source, const std::string& name, const std::string& operation,
                 const CompileOptions& options) {
  const bool to_cubin = options.format == Format::cubin;
  check_options(options, {.assembles = to_cubin, .links = to_cubin, .rewrites_ptx = true},
                operation);
  if (options.format == Format::ltoir) {
    throw UsageError(text(
        "{}: option format cannot be ltoir for PTX; pass the PTX to link as it is", operation));
  }
  if (source.find(".version") == std::string::npos) {
    throw CompileError(
        text("{}: the source is not PTX, which starts with a .version line", operation));
  }
  const backend::Image image = backend::inspect(std::as_bytes(std::span(source)), operation);
  if (image.format != Format::ptx) {
    throw UsageError(
        text("{}: the source is compiled code, not PTX; read it with Code::from_file", operation));
  }
  if (options.early_start) source = backend::with_early_start(source);
  if (!to_cubin) return make_code(name, {.bytes = std::move(source)}, options);
  return make_code(name, run(linker, operation, std::array{CompilerInput{name, source}}, options),
                   options);
}

Code compile_once(const Source& source, const CompileOptions& options) {
  refuse_nul(source.name, "compile: the source's name");
  const std::string name = source.name.empty() ? "source" : source.name;
  const std::string operation = "compile " + name;
  std::string clean = clean_text(source.text, source.language, name);
  switch (source.language) {
    case Language::cuda:
      try {
        return compile_cuda(clean, name, operation, options);
      } catch (const CompileError& error) {
        const bool launches = std::string_view(error.what()).find("device-side kernel launch") !=
                              std::string_view::npos;
        if (!launches || options.relocatable || options.format != Format::cubin) throw;
      }
      return compile_with_device_runtime(std::move(clean), name, operation, options);
    case Language::nvvm:
      return compile_nvvm(clean, name, operation, options);
    case Language::ptx:
      return compile_ptx(std::move(clean), name, operation, options);
  }
  throw UsageError(text("{}: the source's language is not one of cuda, nvvm and ptx", operation));
}

/// Whether PTX has instructions that need the architecture's variant. The compiler does not report
/// them, because nothing checks the instructions of PTX until it is loaded.
bool has_instructions_of_variant(const Code& code) {
  if (code.format() != Format::ptx) return false;
  const std::string& ptx = CodeOwner::of(code, "compile").output.bytes;
  for (const char* name : {"wgmma.", "setmaxnreg.", "tensormap.replace", "tcgen05."}) {
    for (std::size_t at = 0; (at = ptx.find(name, at + 1)) != std::string::npos;) {
      // An instruction follows a separator. Any other match is part of a name, such as a file's.
      if (std::string_view(" \t\n{;").find(ptx[at - 1]) != std::string_view::npos) return true;
    }
  }
  return false;
}

/// Runs `attempt`. If the target is a device and the source needs the architecture's variant, runs
/// it again for the variant. The plain architecture comes first because its code loads on more
/// GPUs.
template <class Attempt>
Code build(const CompileOptions& options, const Attempt& attempt) try {
  const Target& target = options.target;
  const auto is_free = [&] {
    return target.device && target.architecture == Target(target.device).architecture;
  };
  try {
    Code code = attempt(options);
    if (!has_instructions_of_variant(code) || !is_free() || !has_variant(target)) return code;
  } catch (const CompileError& error) {
    if (!needs_variant(error.what(), target)) throw;
    if (!is_free()) {
      throw CompileError(text("{}\nnote: Try the target {}a, which has more instructions.",
                              error.what(), target.architecture));
    }
  }
  CompileOptions variant = options;
  variant.target.architecture += 'a';
  return attempt(variant);
} catch (const CompileError& error) {
  throw CompileError(first_cause(error.what()));
}

}  // namespace

CompilerOutput run_cuda_compiler(const std::string& name, const std::string& source,
                                 const CompileOptions& options) {
  return run(cuda_compiler, "infer the signatures of " + name,
             std::array{CompilerInput{name, source}}, options);
}

std::string backend::Compiler::problem() {
  try {
    (void)info();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

Code compile(const Source& source, const CompileOptions& options) {
  return build(options, [&](const CompileOptions& chosen) { return compile_once(source, chosen); });
}

Code link(const std::vector<Code>& inputs, const CompileOptions& options) {
  return build(options, [&](const CompileOptions& chosen) { return link_once(inputs, chosen); });
}

std::vector<CompilerInfo> compilers() {
  std::vector<CompilerInfo> all;
  for (const auto& [name, service] :
       {std::pair{"nvrtc", &cuda_compiler}, std::pair{"nvvm", &nvvm_compiler},
        std::pair{"nvjitlink", &linker}}) {
    try {
      all.push_back(service->get<backend::Compiler>()->info());
    } catch (const Error& error) {
      all.push_back({.name = name, .problem = error.what()});
    }
  }
  return all;
}

}  // namespace tenure
