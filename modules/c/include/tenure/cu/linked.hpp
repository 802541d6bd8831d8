/// The `__global__` functions and the variables that nvcc has linked into the program.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>
#include <tenure/cu/kernel.hpp>

// Each shared object may have a CUDA runtime of its own, which knows only that object's kernels. So
// what leads to the runtime is hidden, and no object gets another's copy.

namespace tenure::cu::detail {

/// Calls `ask`, a query of the runtime's. The runtime answers for the current context, which during
/// an enqueue is the stream's.
template <class Ask>
[[gnu::visibility("hidden")]] void ask_runtime(tenure_handle stream, const char* sought, Ask ask) {
  struct Query {
    Ask& ask;
    cudaError_t result;
  } query{ask, cudaSuccess};
  const auto run = [](void* context, void* /*native*/) {
    auto* each = static_cast<Query*>(context);
    // It may load code, which a capture would otherwise not survive.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    each->result = each->ask();
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
  };
  Handle::check(tenure_enqueue(stream, run, &query, nullptr));
  if (query.result == cudaSuccess) return;
  (void)cudaGetLastError();
  throw Error(TENURE_DEVICE_ERROR,
              std::string("find ") + sought + ": " + cudaGetErrorString(query.result) +
                  "; is it one, and compiled for this GPU?",
              query.result);
}

[[gnu::visibility("hidden")]] inline Buffer linked_variable(const void* symbol,
                                                            tenure_handle stream, Place place) {
  if (place.space != TENURE_SPACE_CUDA)
    throw Error(TENURE_USAGE_ERROR, "find a variable: the stream is empty, or the host's");
  if (auto known = make<Buffer>(tenure_linked_find, symbol, place.ordinal)) return known;
  void* address = nullptr;
  std::size_t bytes = 0;
  ask_runtime(stream, "a __constant__ or __device__ variable", [&] {
    const cudaError_t found = cudaGetSymbolAddress(&address, symbol);
    return found != cudaSuccess ? found : cudaGetSymbolSize(&bytes, symbol);
  });
  return make<Buffer>(tenure_linked_add_variable, symbol, place.ordinal, address, bytes);
}

template <class... Parameters>
[[gnu::visibility("hidden")]] Handle linked_kernel(void (*symbol)(Parameters...),
                                                   tenure_handle stream, Place place) {
  if (stream == nullptr) throw Error(TENURE_USAGE_ERROR, "launch: the stream is an empty handle");
  if (place.space != TENURE_SPACE_CUDA)
    throw Error(TENURE_USAGE_ERROR, "launch: a host stream has no kernels; use call");
  const auto* address = reinterpret_cast<const void*>(symbol);
  if (auto known = make<Handle>(tenure_linked_find, address, place.ordinal)) return known;
  cudaFunction_t function = nullptr;
  ask_runtime(stream, "a __global__ function",
              [&] { return cudaGetFuncBySymbol(&function, address); });
  return make<Handle>(tenure_linked_add, address, place.ordinal, function,
                      signature_of(symbol).c_str());
}

}  // namespace tenure::cu::detail
#endif
