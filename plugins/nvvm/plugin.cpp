/// NVVM IR, compiled by libNVVM.
#include <cstdlib>  // Must be first, or NVIDIA's headers would include it inside extern "C".

#include <nvvm.h>

#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"
#include "plugins/toolkit/toolkit.hpp"

import tenure.compile;

namespace tenure::nvvm {
namespace {

#define TENURE_NVVM_FUNCTIONS(X) \
  X(nvvmAddModuleToProgram)      \
  X(nvvmCompileProgram)          \
  X(nvvmCreateProgram)           \
  X(nvvmDestroyProgram)          \
  X(nvvmGetCompiledResult)       \
  X(nvvmGetCompiledResultSize)   \
  X(nvvmGetErrorString)          \
  X(nvvmGetProgramLog)           \
  X(nvvmGetProgramLogSize)       \
  X(nvvmIRVersion)               \
  X(nvvmLazyAddModuleToProgram)  \
  X(nvvmVerifyProgram)           \
  X(nvvmVersion)

struct Nvvm {
  Nvvm() : library({"NVVM", "libnvvm.so", "nvidia-nvvm", "cuda-nvvm", 4}) {
#define TENURE_RESOLVE(name) library.resolve(#name, name);
    TENURE_NVVM_FUNCTIONS(TENURE_RESOLVE)
#undef TENURE_RESOLVE
    check(nvvmVersion(&major, &minor));
    int ir_minor = 0;
    int debug_major = 0;
    int debug_minor = 0;
    check(nvvmIRVersion(&ir_major, &ir_minor, &debug_major, &debug_minor));

    constexpr const char* file = "libdevice.10.bc";
    libdevice_path = library.find_folder({"nvvm/libdevice"}, file) / file;
    std::ostringstream contents;
    if (!libdevice_path.is_absolute() || !(contents << std::ifstream(libdevice_path).rdbuf())) {
      throw Unavailable(
          text("open NVVM: no nvvm/libdevice/{} can be read in the toolkit of {}; reinstall that "
               "toolkit",
               file, library.path().string()));
    }
    libdevice = std::move(contents).str();
    identity = library.identity() + toolkit::identity_of(libdevice_path);
  }

  void check(nvvmResult result) const {
    if (result == NVVM_ERROR_OUT_OF_MEMORY) throw OutOfMemory("run NVVM: out of host memory");
    if (result != NVVM_SUCCESS) throw Error(text("run NVVM: {}", nvvmGetErrorString(result)));
  }

  [[nodiscard]] std::string version_lines() const {
    return text("!nvvmir.version = !{{!99}}\n!99 = !{{i32 {}, i32 0}}\n", ir_major);
  }

  toolkit::SharedLibrary library;
  int major = 0;
  int minor = 0;
  int ir_major = 0;
  std::filesystem::path libdevice_path;
  std::string libdevice;
  std::string identity;
  TENURE_NVVM_FUNCTIONS(TENURE_FUNCTION_POINTER)
};

class Program {
 public:
  Program(const Nvvm& api, std::vector<std::string> flags) : api_(api), flags_(std::move(flags)) {
    api.check(api.nvvmCreateProgram(&program_));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { api_.nvvmDestroyProgram(&program_); }

  void add(const backend::CompilerInput& input) {
    api_.check(api_.nvvmAddModuleToProgram(program_, input.bytes.data(), input.bytes.size(),
                                           std::string(input.name).c_str()));
  }

  void verify() { call(api_.nvvmVerifyProgram); }

  backend::CompilerOutput compile() {
    // Add libdevice lazily, so that only the functions in use are linked.
    api_.check(api_.nvvmLazyAddModuleToProgram(program_, api_.libdevice.data(),
                                               api_.libdevice.size(), "libdevice"));
    std::string log = call(api_.nvvmCompileProgram);
    return {.bytes = toolkit::fetch(program_, api_.nvvmGetCompiledResultSize,
                                    api_.nvvmGetCompiledResult),
            .log = std::move(log)};
  }

 private:
  /// Runs one step, verification or compilation, and returns its log.
  std::string call(decltype(&nvvmCompileProgram) step) {
    const nvvmResult result =
        step(program_, static_cast<int>(flags_.size()), toolkit::pointers_to(flags_).data());
    std::string log =
        toolkit::fetch_text(program_, api_.nvvmGetProgramLogSize, api_.nvvmGetProgramLog);
    if (result == NVVM_SUCCESS) return log;
    if (result == NVVM_ERROR_OUT_OF_MEMORY) api_.check(result);
    if (result == NVVM_ERROR_INVALID_OPTION) {
      throw UsageError(text("{}; check the options flags and target", log));
    }
    if (result == NVVM_ERROR_IR_VERSION_MISMATCH) {
      log += "\nThe module must state its version:\n" + api_.version_lines();
    }
    throw CompileError(log.empty() ? api_.nvvmGetErrorString(result) : log);
  }

  const Nvvm& api_;
  std::vector<std::string> flags_;
  nvvmProgram program_ = nullptr;
};

std::vector<std::string> flags_for(const CompileOptions& options) {
  std::vector<std::string> flags{"-arch=compute_" + options.target.architecture.substr(3)};
  if (options.debug) flags.emplace_back("-g");
  if (options.line_info && !options.debug) flags.emplace_back("-generate-line-info");
  if (!options.optimize.value_or(!options.debug)) flags.emplace_back("-opt=0");
  if (options.fast_math) flags.insert(flags.end(), {"-ftz=1", "-prec-div=0", "-prec-sqrt=0"});
  if (!options.fma) flags.emplace_back("-fma=0");
  flags.insert(flags.end(), options.flags.begin(), options.flags.end());
  return flags;
}

/// Returns an IR module that lists the kernels in `llvm.used`. Link-time optimisation silently
/// drops a kernel that is not listed there. Kernels from CUDA C++ are listed already.
std::string module_that_keeps(const std::vector<backend::Image::Entry>& kernels, const Nvvm& api) {
  std::string ir = R"(target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
)";
  std::string used;
  for (const backend::Image::Entry& kernel : kernels) {
    ir += text("declare void @\"{}\"()\n", kernel.name);
    used += text("{}i8* bitcast (void ()* @\"{}\" to i8*)", used.empty() ? "" : ", ", kernel.name);
  }
  return text("{}@llvm.used = appending global [{} x i8*] [{}], section \"llvm.metadata\"\n{}", ir,
              kernels.size(), used, api.version_lines());
}

class Compiler final : public backend::Compiler {
 public:
  explicit Compiler(backend::Registrar& registrar) : backend::Compiler(registrar) {}

  CompilerInfo info() override {
    const Nvvm& api = api_.get();
    return {.name = "nvvm",
            .version = 1000 * api.major + 10 * api.minor,
            .path = api.library.path(),
            .resources = {api.libdevice_path}};
  }

  std::string identity() override {
    return text("{}{}\n{}", api_.get().identity, support::environment("NV_NVVM_VERSION"),
                support::environment("NVVM_IR_VER_CHK"));
  }

  backend::CompilerOutput run(std::span<const backend::CompilerInput> inputs,
                              const CompileOptions& options,
                              backend::Dependencies& /*dependencies*/) override {
    const Nvvm& api = api_.get();
    std::vector<std::string> flags = flags_for(options);
    Program program(api, flags);
    program.add(inputs[0]);
    program.verify();
    backend::CompilerOutput ptx = program.compile();
    if (!ptx.bytes.starts_with("//")) {
      throw UsageError(
          "NVVM made no PTX; choose the output with the option format, not with flags");
    }
    std::erase(ptx.bytes, '\0');
    if ((options.debug || options.line_info) && ptx.bytes.find(".file") == std::string::npos) {
      throw UsageError(text("option {} would have no effect: the IR has no debug metadata",
                            options.debug ? "debug" : "line_info"));
    }
    if (options.format == Format::ptx) return ptx;

    flags.emplace_back("-gen-lto");
    Program for_lto(api, flags);
    for_lto.add(inputs[0]);
    const backend::Image image = backend::inspect(std::as_bytes(std::span(ptx.bytes)), "read PTX");
    const std::string keeper = module_that_keeps(image.kernels, api);
    if (!image.kernels.empty()) for_lto.add({"kernels", keeper});
    return for_lto.compile();
  }

 private:
  toolkit::Lazy<Nvvm> api_;
};

}  // namespace
}  // namespace tenure::nvvm

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "nvvm", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::nvvm::Compiler>("compiler.nvvm");
      }};
  return &manifest;
}
