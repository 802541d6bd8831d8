/// The part of NCCL's C interface that Tenure calls, as it has been since version 2.18. It is
/// declared here because NCCL's header comes only with the library, which is large and optional.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming, performance-enum-size): NCCL's own names and sizes.
struct ncclComm;

struct ncclUniqueId {
  std::array<std::byte, 128> internal;
};

enum ncclResult_t : int {
  ncclSuccess = 0,
  ncclSystemError = 2,
  ncclInvalidArgument = 4,
  ncclRemoteError = 6,
  ncclInProgress = 7,
};

enum ncclRedOp_t : int { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg };

enum ncclDataType_t : int {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
};

extern "C" {
ncclResult_t ncclGetVersion(int* version);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm* unused);

ncclResult_t ncclCommInitRank(ncclComm** made, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** made, void* config);
ncclResult_t ncclCommDestroy(ncclComm* comm);
ncclResult_t ncclCommAbort(ncclComm* comm);
ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* state);
ncclResult_t ncclCommCount(ncclComm* comm, int* size);
ncclResult_t ncclCommUserRank(ncclComm* comm, int* rank);
ncclResult_t ncclCommCuDevice(ncclComm* comm, int* ordinal);

ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm* comm, CUstream stream);
ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t how, int root, ncclComm* comm, CUstream stream);
ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm* comm, CUstream stream);
ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm* comm, CUstream stream);
ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t how, ncclComm* comm, CUstream stream);
ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm* comm, CUstream stream);
ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm* comm,
                      CUstream stream);
}
// NOLINTEND(readability-identifier-naming, performance-enum-size)

#define TENURE_NCCL_FUNCTIONS(X) \
  X(ncclAllGather)               \
  X(ncclAllReduce)               \
  X(ncclBroadcast)               \
  X(ncclCommAbort)               \
  X(ncclCommCount)               \
  X(ncclCommCuDevice)            \
  X(ncclCommDestroy)             \
  X(ncclCommGetAsyncError)       \
  X(ncclCommInitRank)            \
  X(ncclCommSplit)               \
  X(ncclCommUserRank)            \
  X(ncclGetErrorString)          \
  X(ncclGetLastError)            \
  X(ncclGetUniqueId)             \
  X(ncclGetVersion)              \
  X(ncclGroupEnd)                \
  X(ncclGroupStart)              \
  X(ncclRecv)                    \
  X(ncclReduce)                  \
  X(ncclReduceScatter)           \
  X(ncclSend)
