/// Code that is compiled as by `nvcc --default-stream per-thread`.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <tenure/cu.hpp>
#undef CUDA_API_PER_THREAD_DEFAULT_STREAM

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using PerThreadCode = CudaTest;

TEST_F(PerThreadCode, MeansThePerThreadStreamByZero) {
  const cu::Device gpu(to_c(device));
  tenure_handle from_c = nullptr;
  ASSERT_EQ(tenure_stream_borrow(gpu.get(), nullptr, &from_c), TENURE_OK);
  EXPECT_EQ(cu::Stream(from_c).native<CUstream>(), CU_STREAM_PER_THREAD);
  EXPECT_EQ(cu::Stream::borrow(gpu, nullptr).native<CUstream>(), CU_STREAM_PER_THREAD);
  EXPECT_EQ(cu::Stream::borrow(gpu, CU_STREAM_LEGACY).native<CUstream>(), CU_STREAM_LEGACY);
}

}  // namespace
}  // namespace tenure::test
