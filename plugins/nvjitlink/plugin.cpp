/// Linking, link-time optimisation and PTX assembly, by nvJitLink.
#include <cstdlib>  // Must be first, or NVIDIA's headers would include it inside extern "C".

#include <elf.h>
#include <nvJitLink.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "modules/support/text.hpp"
#include "plugins/toolkit/toolkit.hpp"

import tenure.compile;

namespace tenure::nvjitlink {
namespace {

#define TENURE_NVJITLINK_FUNCTIONS(X) \
  X(nvJitLinkAddData)                 \
  X(nvJitLinkComplete)                \
  X(nvJitLinkCreate)                  \
  X(nvJitLinkDestroy)                 \
  X(nvJitLinkGetErrorLog)             \
  X(nvJitLinkGetErrorLogSize)         \
  X(nvJitLinkGetInfoLog)              \
  X(nvJitLinkGetInfoLogSize)          \
  X(nvJitLinkGetLinkedCubin)          \
  X(nvJitLinkGetLinkedCubinSize)      \
  X(nvJitLinkGetLinkedPtx)            \
  X(nvJitLinkGetLinkedPtxSize)

struct NvJitLink {
  NvJitLink() : library({"nvJitLink", "libnvJitLink.so", "nvidia-nvjitlink", "libnvjitlink"}) {
    decltype(&nvJitLinkVersion) version = nullptr;
    library.resolve("nvJitLinkVersion", version);
    version(&major, &minor);
    // Every minor version also exports the symbols of minor version 0.
#define TENURE_RESOLVE(name) library.resolve(text("__" #name "_{}_0", major).c_str(), name);
    TENURE_NVJITLINK_FUNCTIONS(TENURE_RESOLVE)
#undef TENURE_RESOLVE
  }

  toolkit::SharedLibrary library;
  unsigned major = 0;
  unsigned minor = 0;
  TENURE_NVJITLINK_FUNCTIONS(TENURE_FUNCTION_POINTER)
};

Format format_of(const backend::CompilerInput& input) {
  const Format format = backend::inspect(std::as_bytes(std::span(input.bytes)), input.name).format;
  // nvJitLink would silently skip this input.
  if (format == Format::cubin && input.bytes[offsetof(Elf64_Ehdr, e_type)] != ET_REL) {
    throw UsageError(text(
        "{} is a finished cubin, which cannot be linked; compile it with the option relocatable",
        input.name));
  }
  return format;
}

nvJitLinkInputType input_type(Format format) {
  switch (format) {
    case Format::cubin:
      return NVJITLINK_INPUT_CUBIN;
    case Format::ptx:
      return NVJITLINK_INPUT_PTX;
    case Format::ltoir:
      return NVJITLINK_INPUT_LTOIR;
    case Format::fatbin:
      return NVJITLINK_INPUT_FATBIN;
    case Format::object:
      return NVJITLINK_INPUT_OBJECT;
    case Format::archive:
      return NVJITLINK_INPUT_LIBRARY;
  }
  return NVJITLINK_INPUT_ANY;
}

std::vector<std::string> flags_for(const CompileOptions& options, bool has_ltoir, int version) {
  std::vector<std::string> flags{"-arch=" + options.target.architecture};
  // nvJitLink's own cache would initialise the driver, and write to the user's home.
  if (version >= 12050) flags.emplace_back("-no-cache");
  if (has_ltoir) flags.emplace_back("-lto");
  if (options.format == Format::ptx) flags.emplace_back("-ptx");
  if (options.debug) flags.emplace_back("-g");
  if (options.line_info && !options.debug) flags.emplace_back("-lineinfo");
  if (options.optimize) flags.emplace_back(*options.optimize ? "-O3" : "-O0");
  if (options.fast_math) flags.insert(flags.end(), {"-ftz=1", "-prec-div=0", "-prec-sqrt=0"});
  if (!options.fma) flags.emplace_back("-fma=0");
  if (options.max_registers != 0) flags.push_back(text("-maxrregcount={}", options.max_registers));
  flags.insert(flags.end(), options.flags.begin(), options.flags.end());
  return flags;
}

class Job {
 public:
  explicit Job(const NvJitLink& api) : api_(api) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
    if (link_ != nullptr) api_.nvJitLinkDestroy(&link_);
  }

  /// Creates the link. This is not in the constructor, because a failure also leaves a handle,
  /// which holds the log and must be destroyed.
  void start(const std::vector<std::string>& flags) {
    if (api_.nvJitLinkCreate(&link_, static_cast<std::uint32_t>(flags.size()),
                             toolkit::pointers_to(flags).data()) != NVJITLINK_SUCCESS) {
      throw UsageError(text("nvJitLink {}.{}: {}; check the options flags and target", api_.major,
                            api_.minor, errors()));
    }
  }

  void add(const backend::CompilerInput& input, Format format) {
    const std::string& name = names_.emplace_back(input.name);
    const std::size_t terminator = format == Format::ptx ? 1 : 0;
    check(api_.nvJitLinkAddData(link_, input_type(format), input.bytes.data(),
                                input.bytes.size() + terminator, name.c_str()),
          name);
  }

  backend::CompilerOutput finish(Format format) {
    check(api_.nvJitLinkComplete(link_), "the linked PTX");
    backend::CompilerOutput output{
        .bytes = format == Format::ptx ? toolkit::fetch_text(link_, api_.nvJitLinkGetLinkedPtxSize,
                                                             api_.nvJitLinkGetLinkedPtx)
                                       : toolkit::fetch(link_, api_.nvJitLinkGetLinkedCubinSize,
                                                        api_.nvJitLinkGetLinkedCubin),
        .log = toolkit::fetch_text(link_, api_.nvJitLinkGetInfoLogSize, api_.nvJitLinkGetInfoLog)};
    if (output.bytes.empty()) {
      throw UsageError(
          "nvJitLink made no code of this format; choose the output with the option format, not "
          "with flags");
    }
    return output;
  }

 private:
  [[nodiscard]] std::string errors() const {
    if (link_ == nullptr) return "the linker did not start";
    std::string log =
        toolkit::fetch_text(link_, api_.nvJitLinkGetErrorLogSize, api_.nvJitLinkGetErrorLog);
    log.erase(log.find_last_not_of('\n') + 1);
    return log;
  }

  void check(nvJitLinkResult result, const std::string& name) const {
    if (result == NVJITLINK_SUCCESS) return;
    std::string log = errors();
    constexpr std::string_view anonymous = "application ptx input";
    for (std::size_t at = 0; (at = log.find(anonymous, at)) != std::string::npos;
         at += name.size()) {
      log.replace(at, anonymous.size(), name);
    }
    if (log.empty())
      log = text("nvJitLink failed on {} with error {}", name, static_cast<int>(result));
    if (result == NVJITLINK_ERROR_LTO_NOT_ENABLED) log += "\nAdd -lto to the option flags.";
    // These are nvJitLink's messages for PTX that is too new, and for LTO-IR that is too new.
    if (log.find("Unsupported .version") != std::string::npos ||
        log.find("may need newer version of nvJitLink") != std::string::npos) {
      log += '\n' + toolkit::advice_for_newer_code(api_.library, api_.major, api_.minor);
    }
    throw CompileError(log);
  }

  std::deque<std::string> names_;  // nvJitLinkComplete reads the inputs' names again.
  const NvJitLink& api_;
  nvJitLinkHandle link_ = nullptr;
};

constexpr const char* device_runtime = "libcudadevrt.a";

/// Whether the log reports a missing function of the device runtime. CUDA C++ calls the runtime by
/// the first of these names, and NVVM IR may use the others.
bool lacks_device_runtime(std::string_view log) {
  return std::ranges::any_of(
      std::array{"'__cudaCDP", "'cudaLaunchDevice", "'cudaGetParameterBuffer"},
      [&](const char* name) { return log.find(name) != std::string_view::npos; });
}

class Linker final : public backend::Compiler {
 public:
  explicit Linker(backend::Registrar& registrar) : backend::Compiler(registrar) {}

  CompilerInfo info() override {
    const NvJitLink& api = api_.get();
    return {.name = "nvjitlink",
            .version = static_cast<int>(1000 * api.major + 10 * api.minor),
            .path = api.library.path()};
  }

  std::string identity() override { return api_.get().library.identity(); }

  backend::CompilerOutput run(std::span<const backend::CompilerInput> inputs,
                              const CompileOptions& options,
                              backend::Dependencies& dependencies) override {
    for (const std::string& flag : options.flags) {
      for (const char* names_a_file : {"optf", "-file", "@"}) {
        if (flag.find(names_a_file) != std::string::npos) dependencies.distrust();
      }
    }
    std::vector<Format> formats(inputs.size());
    std::ranges::transform(inputs, formats.begin(), format_of);
    const auto link = [&](const std::optional<std::string>& runtime) {
      Job job(api_.get());
      job.start(
          flags_for(options, std::ranges::count(formats, Format::ltoir) != 0, info().version));
      for (std::size_t i = 0; i < inputs.size(); ++i) job.add(inputs[i], formats[i]);
      if (runtime) job.add({device_runtime, *runtime}, Format::archive);
      return job.finish(options.format);
    };
    try {
      return link({});
    } catch (const CompileError& error) {
      if (!lacks_device_runtime(error.what())) throw;
    }
    const std::filesystem::path folder = api_.get().library.find_folder(
        {"lib64", "lib", toolkit::for_target("lib")}, device_runtime);
    const std::optional<std::string> runtime =
        folder.empty() ? std::nullopt : dependencies.read(folder / device_runtime);
    if (runtime) return link(runtime);
    throw Unavailable(
        text("link a kernel that launches kernels: the toolkit has no {}; install the whole "
             "toolkit, or give that file as an input",
             device_runtime));
  }

 private:
  toolkit::Lazy<NvJitLink> api_;
};

}  // namespace
}  // namespace tenure::nvjitlink

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "nvjitlink", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::nvjitlink::Linker>("compiler.link");
      }};
  return &manifest;
}
