/// A library's variables, and the occupancy of its kernels.
#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/sim/state.hpp"

using namespace sim;

/// Any name in the image is a variable of four ints, at first zero, which is kept for good.
CUresult cuLibraryGetGlobal(CUdeviceptr* address, std::size_t* bytes, CUlibrary library,
                            const char* name) {
  SIM_CALL(context | unsafe, {
    static auto* const variables = new std::map<std::pair<CUlibrary, std::string>, CUdeviceptr>;
    const std::string& image = state().libraries[library]->image;
    // A cubin's names end in a NUL, and an array's in PTX in a bracket.
    if (image.find(std::string(name) + '\0') == std::string::npos &&
        image.find(std::string(name) + '[') == std::string::npos) {
      throw Failure{CUDA_ERROR_NOT_FOUND};
    }
    *bytes = 4 * sizeof(int);
    CUdeviceptr& variable = (*variables)[{library, name}];
    if (variable == 0) {
      variable = allocate({.size = *bytes, .device = current_device()});
      std::memset(reinterpret_cast<void*>(variable), 0, *bytes);  // NOLINT(*-no-int-to-ptr)
    }
    *address = variable;
  });
}

/// A library's handle also stands for its module.
CUresult cuFuncGetModule(CUmodule* module, CUfunction function) {
  SIM_CALL(none, {
    for (const auto& [handle, library] : state().libraries.objects) {
      if (library == state().functions[function]->library)
        *module = reinterpret_cast<CUmodule>(handle);
    }
  });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, std::size_t* bytes, CUmodule module,
                           const char* name) {
  return cuLibraryGetGlobal(address, bytes, reinterpret_cast<CUlibrary>(module), name);
}

CUresult cuLibraryGetManaged(CUdeviceptr* /*address*/, std::size_t* /*bytes*/,
                             CUlibrary /*library*/, const char* /*name*/) {
  SIM_CALL(context, { throw Failure{CUDA_ERROR_NOT_FOUND}; });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     std::size_t shared_bytes) {
  SIM_CALL(context, {
    const int bytes = static_cast<int>(shared_bytes);
    *blocks = bytes > state().functions[function]->shared_bytes
                  ? 0
                  : std::min({32, 2048 / threads, shared_bytes_limit / std::max(bytes, 1)});
  });
}

CUresult cuOccupancyMaxPotentialBlockSize(int* grid, int* block, CUfunction function,
                                          CUoccupancyB2DSize /*size*/, std::size_t shared_bytes,
                                          int /*limit*/) {
  *block = 1024;
  const CUresult result =
      cuOccupancyMaxActiveBlocksPerMultiprocessor(grid, function, *block, shared_bytes);
  *grid *= sim::multiprocessors;
  return result;
}
