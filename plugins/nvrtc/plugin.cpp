#include <dlfcn.h>
#include <nvrtc.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "support/text.hpp"

import tenure.compile;

namespace tenure::nvrtc {
namespace {

void* library() {
  static void* const mapping = dlopen("libnvrtc.so.13", RTLD_NOW | RTLD_LOCAL);
  if (mapping == nullptr) {
    throw Unavailable("libnvrtc.so.13 is not on the loader's path; install the CUDA 13 toolkit");
  }
  return mapping;
}

#define NVRTC(function) reinterpret_cast<decltype(&function)>(dlsym(library(), #function))

class Compiler final : public backend::Compiler {
 public:
  explicit Compiler(backend::Registrar& registrar) : backend::Compiler(registrar) {}

  std::vector<std::byte> compile(const Source& source, const std::string& architecture) override {
    nvrtcProgram program = nullptr;
    NVRTC(nvrtcCreateProgram)(&program, source.text.c_str(), source.name.c_str(), 0, nullptr,
                              nullptr);
    const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> guard(
        &program, NVRTC(nvrtcDestroyProgram));
    const std::string option = "--gpu-architecture=" + architecture;
    const char* options = option.c_str();
    std::size_t size = 0;
    if (NVRTC(nvrtcCompileProgram)(program, 1, &options) != NVRTC_SUCCESS) {
      NVRTC(nvrtcGetProgramLogSize)(program, &size);
      std::string log(size, '\0');
      NVRTC(nvrtcGetProgramLog)(program, log.data());
      throw CompileError(text("compile {}: {}", source.name, log.c_str()));
    }
    NVRTC(nvrtcGetCUBINSize)(program, &size);
    std::vector<std::byte> cubin(size);
    NVRTC(nvrtcGetCUBIN)(program, reinterpret_cast<char*>(cubin.data()));
    return cubin;
  }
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
