/// Devices and contexts.
#include <cstdio>
#include <utility>

#include "tests/sim/state.hpp"

using namespace sim;

CUresult cuInit(unsigned /*flags*/) { SIM_CALL(none, {}); }
CUresult cuDriverGetVersion(int* version) {
  SIM_CALL(none, { *version = CUDA_VERSION; });
}

CUresult cuGetErrorName(CUresult /*error*/, const char** name) {
  SIM_CALL(reliable, { *name = "CUDA_ERROR_SIMULATED"; });
}

CUresult cuGetErrorString(CUresult /*error*/, const char** meaning) {
  SIM_CALL(reliable, { *meaning = "an error of the simulated driver"; });
}

CUresult cuDeviceGetCount(int* count) {
  SIM_CALL(none, { *count = device_count; });
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  SIM_CALL(none, { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  SIM_CALL(none, { std::snprintf(name, size, "Simulated GPU %d", device); });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  SIM_CALL(none, { *bytes = state().memory_limit; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  SIM_CALL(none, {
    const std::map<CUdevice_attribute, int> known{
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_bytes_limit}};
    *value = known.contains(which) ? known.at(which) : 1;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  SIM_CALL(none, { *primary = reinterpret_cast<CUcontext>(std::intptr_t{device} + 1); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { SIM_CALL(reliable, {}); }

CUresult cuCtxGetCurrent(CUcontext* current) {
  SIM_CALL(reliable, { *current = context_stack().empty() ? nullptr : context_stack().back(); });
}

CUresult cuCtxPushCurrent(CUcontext pushed) {
  SIM_CALL(reliable, { context_stack().push_back(pushed); });
}

CUresult cuCtxPopCurrent(CUcontext* popped) {
  SIM_CALL(reliable, {
    if (context_stack().empty()) forbid("a pop with no context", CUDA_ERROR_INVALID_CONTEXT);
    *popped = context_stack().back();
    context_stack().pop_back();
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  SIM_CALL(reliable, { std::swap(*mode, capture_mode()); });
}
