/// The `__global__` functions that nvcc has linked into the program.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime_api.h>

#include <string>
#include <tenure/cu/kernel.hpp>

// Each shared object may have a CUDA runtime of its own, which knows only that object's kernels. So
// what leads to the runtime is hidden, and no object gets another's copy.

namespace tenure::cu::detail {

/// The runtime answers for the current context, which during an enqueue is the stream's.
[[gnu::visibility("hidden")]] inline void* function_of(const void* symbol, tenure_handle stream) {
  struct Query {
    const void* symbol;
    cudaFunction_t function;
    cudaError_t result;
  } query{symbol, nullptr, cudaSuccess};
  const auto ask = [](void* context, void* /*native*/) {
    auto* each = static_cast<Query*>(context);
    // It may load code, which a capture would otherwise not survive.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    each->result = cudaGetFuncBySymbol(&each->function, each->symbol);
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
  };
  Handle::check(tenure_enqueue(stream, ask, &query, nullptr));
  if (query.result == cudaSuccess) return query.function;
  (void)cudaGetLastError();
  throw Error(TENURE_DEVICE_ERROR,
              std::string("find a __global__ function: ") + cudaGetErrorString(query.result) +
                  "; is it one, and compiled for this GPU?",
              query.result);
}

template <class... Parameters>
[[gnu::visibility("hidden")]] Handle linked_kernel(void (*symbol)(Parameters...),
                                                   tenure_handle stream, Place place) {
  if (stream == nullptr) throw Error(TENURE_USAGE_ERROR, "launch: the stream is an empty handle");
  if (place.space != TENURE_SPACE_CUDA)
    throw Error(TENURE_USAGE_ERROR, "launch: a host stream has no kernels; use call");
  const auto* address = reinterpret_cast<const void*>(symbol);
  if (auto known = make<Handle>(tenure_linked_find, address, place.ordinal)) return known;
  return make<Handle>(tenure_linked_add, address, place.ordinal, function_of(address, stream),
                      signature_of(symbol).c_str());
}

}  // namespace tenure::cu::detail
#endif
