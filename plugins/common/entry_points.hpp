#pragma once

#include <cuda.h>

/// Every driver function that Tenure calls. cuda.h's macros turn each name into its versioned one.
#define TENURE_CUDA_FUNCTIONS(X)       \
  X(cuCtxGetCurrent)                   \
  X(cuCtxPopCurrent)                   \
  X(cuCtxPushCurrent)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDeviceTotalMem)                  \
  X(cuDriverGetVersion)                \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventElapsedTime)                \
  X(cuEventQuery)                      \
  X(cuEventRecord)                     \
  X(cuEventSynchronize)                \
  X(cuFuncGetAttribute)                \
  X(cuFuncGetName)                     \
  X(cuFuncGetParamInfo)                \
  X(cuFuncSetAttribute)                \
  X(cuGetErrorName)                    \
  X(cuGetErrorString)                  \
  X(cuGraphRetainUserObject)           \
  X(cuInit)                            \
  X(cuKernelGetFunction)               \
  X(cuKernelGetName)                   \
  X(cuLaunchHostFunc)                  \
  X(cuLaunchKernelEx)                  \
  X(cuLibraryEnumerateKernels)         \
  X(cuLibraryGetKernel)                \
  X(cuLibraryGetKernelCount)           \
  X(cuLibraryLoadData)                 \
  X(cuLibraryUnload)                   \
  X(cuMemAllocFromPoolAsync)           \
  X(cuMemFreeAsync)                    \
  X(cuMemFreeHost)                     \
  X(cuMemGetInfo)                      \
  X(cuMemHostAlloc)                    \
  X(cuMemPoolCreate)                   \
  X(cuMemPoolDestroy)                  \
  X(cuMemPoolGetAttribute)             \
  X(cuMemPoolSetAttribute)             \
  X(cuMemPoolTrimTo)                   \
  X(cuMemcpyAsync)                     \
  X(cuMemsetD16Async)                  \
  X(cuMemsetD32Async)                  \
  X(cuMemsetD8Async)                   \
  X(cuStreamCreateWithPriority)        \
  X(cuStreamDestroy)                   \
  X(cuStreamGetCaptureInfo)            \
  X(cuStreamGetCtx)                    \
  X(cuStreamGetId)                     \
  X(cuStreamIsCapturing)               \
  X(cuStreamQuery)                     \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate)                \
  X(cuUserObjectRelease)

#define TENURE_QUOTE(name) #name
#define TENURE_SYMBOL(name) TENURE_QUOTE(name)
