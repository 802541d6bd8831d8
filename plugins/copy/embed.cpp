/// embed ROOT OUTPUT: writes the images of the copy kernels as string literals. It runs in the
/// build.
#include <cstdlib>  // First: NVIDIA's headers would include it inside extern "C".

#include <nvrtc.h>

#include <cstddef>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>

namespace {

std::string compile(const std::string& root, const std::string& architecture) {
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, "#include \"plugins/copy/kernels.cu\"", "copy.cu", 0, nullptr,
                     nullptr);
  const std::string include = "--include-path=" + root;
  const std::string target = "--gpu-architecture=" + architecture;
  const char* options[] = {target.c_str(), "--std=c++20", "-default-device", include.c_str()};
  const bool compiled = nvrtcCompileProgram(program, std::size(options), options) == NVRTC_SUCCESS;
  const bool is_ptx = architecture.starts_with("compute");

  std::size_t size = 1;
  (!compiled ? nvrtcGetProgramLogSize
   : is_ptx  ? nvrtcGetPTXSize
             : nvrtcGetCUBINSize)(program, &size);
  std::string result(size, '\0');
  (!compiled ? nvrtcGetProgramLog : is_ptx ? nvrtcGetPTX : nvrtcGetCUBIN)(program, result.data());
  nvrtcDestroyProgram(&program);
  if (compiled) return result;
  std::fputs(result.c_str(), stderr);
  std::exit(1);
}

void write(std::ofstream& out, int architecture, const std::string& bytes) {
  out << '{' << architecture << ", {\"" << std::hex;
  for (const unsigned char byte : bytes) out << "\\x" << unsigned{byte};
  out << "\", " << std::dec << bytes.size() << "}},\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::ofstream out(argv[2]);
  // NVRTC writes its own PTX version, which an older driver refuses. The kernels need nothing so
  // new, so the version is lowered.
  std::string ptx = compile(argv[1], "compute_75");
  const std::size_t version = ptx.find(".version");
  ptx.replace(version, ptx.find('\n', version) - version, ".version 8.4");
  write(out, 0, ptx);
  for (const int architecture : {75, 80, 90, 100, 110, 120}) {
    write(out, architecture, compile(argv[1], "sm_" + std::to_string(architecture)));
  }
  return out.flush() ? 0 : 1;
}
