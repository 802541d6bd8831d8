/// embed ROOT OUTPUT: writes the PTX of the copy kernels as a string literal. It runs in the build.
#include <cstdlib>  // First: NVIDIA's headers would include it inside extern "C".

#include <nvrtc.h>

#include <cstddef>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, "#include \"plugins/copy/kernels.cu\"", "copy.cu", 0, nullptr,
                     nullptr);
  // The oldest architecture of CUDA 13: the driver compiles it for any later one.
  const std::string include = std::string("--include-path=") + argv[1];
  const char* options[] = {"--gpu-architecture=compute_75", "--std=c++20", "-default-device",
                           include.c_str()};
  const bool compiled = nvrtcCompileProgram(program, std::size(options), options) == NVRTC_SUCCESS;

  std::size_t size = 1;
  (compiled ? nvrtcGetPTXSize : nvrtcGetProgramLogSize)(program, &size);
  std::string result(size, '\0');
  (compiled ? nvrtcGetPTX : nvrtcGetProgramLog)(program, result.data());
  result.pop_back();
  nvrtcDestroyProgram(&program);
  if (!compiled) {
    std::fputs(result.c_str(), stderr);
    return 1;
  }
  return std::ofstream(argv[2]) << "R\"ptx(" << result << ")ptx\"\n" << std::flush ? 0 : 1;
}
