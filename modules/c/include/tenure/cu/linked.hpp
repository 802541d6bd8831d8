// The `__global__` functions and the variables that nvcc has linked into the program.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>
#include <tenure/cu/kernel.hpp>
#include <tenure/cu/library_support.hpp>

// Each shared object may have a CUDA runtime of its own, which knows only that object's kernels. So
// every function that calls the runtime has hidden visibility, and each object uses its own copy.

namespace tenure::cu::detail {

/// Calls `ask`, which queries the CUDA runtime. The runtime answers for the current context, so the
/// query runs inside an enqueue, where the stream's context is current.
template <class Ask>
[[gnu::visibility("hidden")]] void ask_runtime(tenure_handle stream, const char* sought, Ask ask) {
  struct Query {
    Ask& ask;
    cudaError_t result;
  } query{ask, cudaSuccess};
  const auto run = [](void* context, void* /*native*/) {
    auto* each = static_cast<Query*>(context);
    // The query may load code, which would invalidate a capture unless the mode is relaxed.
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
                  "; check that it is declared as such, and compiled for this GPU",
              query.result);
}

[[gnu::visibility("hidden")]] inline Buffer linked_variable(const void* symbol,
                                                            tenure_handle stream, Place place) {
  if (place.space != TENURE_SPACE_CUDA) {
    throw Error(
        TENURE_USAGE_ERROR,
        "find a variable: the stream is an empty handle or a host stream; use a GPU's stream");
  }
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
  return make<Handle>(tenure_linked_add_kernel, address, place.ordinal, function,
                      signature_of(symbol).c_str());
}

}  // namespace tenure::cu::detail
#endif
