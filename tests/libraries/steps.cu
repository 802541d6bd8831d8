#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_fp16.h>
#include <cufft.h>
#include <cusparse.h>
#include <thrust/execution_policy.h>
#include <thrust/scan.h>

#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "tests/libraries/steps.hpp"

namespace steps {
namespace {

namespace cu = tenure::cu;

constexpr float one = 1;
constexpr float zero = 0;
constexpr std::size_t workspace_bytes = std::size_t{32} << 20U;
// cuBLAS splits so long a sum, and so needs a workspace.
constexpr int side = 64;
constexpr int depth = size / side;

template <class Status>
void check(Status status) {
  if (status != Status{}) throw std::runtime_error("status " + std::to_string(status));
}

__constant__ float factor;

__global__ void stir(float* to, const float* from, int count) {
  const int i = int(blockIdx.x * blockDim.x + threadIdx.x);
  if (i < size) to[i] = sinf(to[i] + from[i % count] + float(i % 97));
}

// `__half2` is not trivially copyable, and must compile as an argument all the same.
__global__ void scale(float* x, __half2 /*unused*/) { *x *= factor; }

void gemm(cudaStream_t queue, cublasHandle_t blas, void* workspace, float* out, const float* x,
          float alpha) {
  check(cublasSetStream(blas, queue));
  if (workspace != nullptr) check(cublasSetWorkspace(blas, workspace, workspace_bytes));
  check(cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, side, side, depth, &alpha, x, depth, x, depth,
                    &zero, out, side));
}

/// cuBLAS waits for a result that goes to the host, so this cannot be captured.
void dot_through_host(cudaStream_t queue, cublasHandle_t blas, float* out, const float* x) {
  float result = 0;
  check(cublasSetStream(blas, queue));
  check(cublasSdot(blas, size, x, 1, x, 1, &result));
  check(cudaMemcpyAsync(out, &result, sizeof result, cudaMemcpyHostToDevice, queue));
}

void matmul(cudaStream_t queue, cublasLtHandle_t blas, void* workspace, float* out,
            const float* x) {
  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t left{};
  cublasLtMatrixLayoutOpaque_t right{};
  cublasLtMatrixLayoutOpaque_t result{};
  check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  check(cublasLtMatrixLayoutInit(&left, CUDA_R_32F, side, depth, side));
  check(cublasLtMatrixLayoutInit(&right, CUDA_R_32F, depth, side, depth));
  check(cublasLtMatrixLayoutInit(&result, CUDA_R_32F, side, side, side));
  check(cublasLtMatmul(blas, &product, &one, x, &left, x, &right, &zero, out, &result, out, &result,
                       nullptr, workspace, workspace != nullptr ? workspace_bytes : 0, queue));
}

/// The matrix is diagonal, and has the first of `x` for its values.
void spmv(cudaStream_t queue, cusparseHandle_t sparse, void* workspace, const int* counting,
          float* out, const float* x) {
  constexpr int rows = side * side;
  cusparseConstSpMatDescr_t matrix = nullptr;
  cusparseConstDnVecDescr_t from = nullptr;
  cusparseDnVecDescr_t to = nullptr;
  check(cusparseSetStream(sparse, queue));
  check(cusparseCreateConstCsr(&matrix, rows, rows, rows, counting, counting, x, CUSPARSE_INDEX_32I,
                               CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO, CUDA_R_32F));
  check(cusparseCreateConstDnVec(&from, rows, x, CUDA_R_32F));
  check(cusparseCreateDnVec(&to, rows, out, CUDA_R_32F));
  check(cusparseSpMV(sparse, CUSPARSE_OPERATION_NON_TRANSPOSE, &one, matrix, from, &zero, to,
                     CUDA_R_32F, CUSPARSE_SPMV_CSR_ALG2, workspace));
  check(cusparseDestroySpMat(matrix));
  check(cusparseDestroyDnVec(from));
  check(cusparseDestroyDnVec(to));
}

void fft(cudaStream_t queue, cufftHandle plan, float* out, float* x) {
  check(cufftSetStream(plan, queue));
  check(cufftExecC2C(plan, reinterpret_cast<cufftComplex*>(x), reinterpret_cast<cufftComplex*>(out),
                     CUFFT_FORWARD));
}

void sort(cudaStream_t queue, void* workspace, float* out, const float* x) {
  std::size_t bytes = workspace_bytes;
  check(cub::DeviceRadixSort::SortKeys(workspace, bytes, x, out, size, 0, 32, queue));
}

void chevrons(cudaStream_t queue, float* out, const float* x, bool waits) {
  check(cudaMemsetAsync(out, 0, size * sizeof(float), queue));
  stir<<<size / 256, 256, 0, queue>>>(out, x, size);
  if (waits) (void)cudaStreamSynchronize(queue);
  check(cudaPeekAtLastError());
}

template <class Handle, class Create, class Destroy>
cu::Owned<Handle> own_new(const cu::Device& device, Create create, Destroy destroy) {
  Handle handle{};
  check(create(&handle));
  return cu::own(handle, destroy, device);
}

using Call = std::function<void(const cu::Tensor& out, const cu::Tensor& x, int turn)>;

Call call_of(const std::string& library, const cu::Device& device, const cu::Stream& stream) {
  const cu::Buffer workspace = stream.allocate(workspace_bytes);
  const bool has_workspace = library.find("NoWorkspace") == std::string::npos;
  if (library.rfind("CublasLt", 0) == 0) {
    const auto blas = own_new<cublasLtHandle_t>(device, cublasLtCreate, cublasLtDestroy);
    return [=](auto& out, auto& x, int) {
      has_workspace ? stream.invoke(matmul, blas, workspace, out, x)
                    : stream.invoke(matmul, blas, nullptr, out, x);
    };
  }
  if (library.rfind("Cublas", 0) == 0) {
    const auto blas = own_new<cublasHandle_t>(device, cublasCreate, cublasDestroy);
    if (library == "CublasResultOnHost")
      return [=](auto& out, auto& x, int) { stream.invoke(dot_through_host, blas, out, x); };
    const int change = library == "CublasChanging" ? 1 : 0;
    return [=](auto& out, auto& x, int turn) {
      has_workspace ? stream.invoke(gemm, blas, workspace, out, x, 1 + change * turn)
                    : stream.invoke(gemm, blas, nullptr, out, x, 1);
    };
  }
  if (library == "Cusparse") {
    const auto sparse = own_new<cusparseHandle_t>(device, cusparseCreate, cusparseDestroy);
    std::vector<int> numbers(side * side + 1);
    std::iota(numbers.begin(), numbers.end(), 0);
    return [=, counting = stream.upload(numbers)](auto& out, auto& x, int) {
      stream.invoke(spmv, sparse, workspace, counting, out, x);
    };
  }
  if (library == "CufftWithNewPlans") {
    return [=, plan = cu::Owned<cufftHandle>()](auto& out, auto& x, int turn) mutable {
      if (turn % 4 == 0) {
        plan = {};
        cu::synchronize();  // cuFFT unloads the old plan's kernels.
        const auto create = [turn](cufftHandle* made) {
          return cufftPlan1d(made, 4096 - 256 * turn, CUFFT_C2C, 1);
        };
        plan = own_new<cufftHandle>(device, create, cufftDestroy);
      }
      stream.invoke(fft, plan, out, x);
    };
  }
  if (library == "Cufft") {
    const auto create = [](cufftHandle* plan) { return cufftPlan1d(plan, size / 2, CUFFT_C2C, 1); };
    const auto plan = own_new<cufftHandle>(device, create, cufftDestroy);
    return [=](auto& out, auto& x, int) { stream.invoke(fft, plan, out, x); };
  }
  if (library == "Cub")
    return [=](auto& out, auto& x, int) { stream.invoke(sort, workspace, out, x); };
  if (library == "Thrust") {
    return [=](const cu::Tensor& out, const cu::Tensor& x, int) {
      cu::ThrustAllocator allocator(stream);
      stream.lend_briefly({out, x}, [&](void* native) {
        thrust::inclusive_scan(thrust::cuda::par_nosync(allocator).on(cudaStream_t(native)),
                               x.native<int*>(), x.native<int*>() + size, out.native<int*>(),
                               ::cuda::maximum<>());
      });
    };
  }
  return [=](auto& out, auto& x, int) {
    stream.invoke(chevrons, out, x, library == "ChevronsThatWait");
  };
}

}  // namespace

void load_kernels() {
  const cu::Stream stream = cu::Device::cuda().create_stream();
  stream.launch(stir, {0, 1}, nullptr, nullptr, 0);
  stream.launch(scale, {0, 1}, nullptr, __half2{});
}

Step make(const std::string& library, const cu::Device& device, const cu::Stream& stream) {
  return [stream, call = call_of(library, device, stream)](const cu::Tensor& state, int turn) {
    const cu::Tensor out = stream.empty<float>({size});
    stream.zero(out);
    stream.launch(stir, cu::cover(size, 256), state, out, size);
    call(out, state, turn);
    stream.launch(stir, cu::cover(size, 256), state, out, side * side);
  };
}

void intrude(const std::string& how, const cu::Device& device, const cu::Stream& stream) {
  const auto blas = own_new<cublasHandle_t>(device, cublasCreate, cublasDestroy);
  const cu::Tensor x = stream.upload(std::vector{1.0F});
  stream.enqueue({blas},
                 [&](void* native) { check(cublasSetStream(*blas, cudaStream_t(native))); });
  cu::batch(stream, [&] {
    stream.launch(scale, {1, 1}, x, __half2{});
    if (how == "cublas") return check(cublasSscal(*blas, 1, &one, x.native<float*>(), 1));
    (void)cudaDeviceSynchronize();
    (void)cudaGetLastError();
    check(cudaMemcpyToSymbol(factor, &one, sizeof one));
  });
  stream.synchronize();
}

}  // namespace steps
