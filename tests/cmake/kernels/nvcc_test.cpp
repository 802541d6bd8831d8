/// Tenure beside nvcc and the CUDA runtime.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>
#include <set>

#include "early_kernels.hpp"
#include "embedded_kernels.hpp"
#include "tests/cmake/kernels/linked.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

import tenure.device;

namespace tenure::test {
namespace {

static_assert(dtype_of<const __half> == dtype::float16 && dtype_of<nv_bfloat16> == dtype::bfloat16);
static_assert(dtype_of<__nv_fp8_e4m3>.code == DType::Code::float8_e4m3fn);
static_assert(dtype_of<__nv_fp8_e5m2>.code == DType::Code::float8_e5m2);

TEST(EmbeddedKernels, AreOneWholeFatbin) {
  struct Header {
    std::uint32_t magic;
    std::uint16_t version;
    std::uint16_t size;
    std::uint64_t content_size;
  } header{};
  ASSERT_GT(embedded_kernels().size(), sizeof header);
  std::memcpy(&header, embedded_kernels().data(), sizeof header);
  EXPECT_EQ(header.magic, 0xba55ed50);
  EXPECT_EQ(header.size + header.content_size, embedded_kernels().size());
}

TEST(EmbeddedKernels, HaveAnEarlyStartOnlyIfAskedAndFromSm90On) {
  std::multiset<int> early;
  for (const auto code : {embedded_kernels(), early_kernels()}) {
    for (const backend::KernelSurvey& kernel : backend::survey(code)) {
      if (kernel.starts_early) early.insert(kernel.architecture);
    }
  }
  EXPECT_EQ(early, (std::multiset{90, 90}));
}

using Nvcc = CudaTest;

TEST_F(Nvcc, AnEmbeddedKernelStartsEarly) {
  const Kernel multiply = device.load(early_kernels()).kernel("multiply");
  EXPECT_EQ(backend::Handles::get(multiply, "test").description().starts_early,
            device.properties().architecture >= 90);
  const Buffer values = ints({1, 2});
  for (int i = 0; i < 10; ++i) stream.launch(multiply, {.block = 2}, values);
  EXPECT_EQ(read(values), (Ints{1024, 2048}));
}

TEST_F(Nvcc, AnEmbeddedFatbinLaunches) {
  const Buffer values = ints({1, 2});
  stream.launch(device.load(embedded_kernels()).kernel<void(int*)>("multiply"), {.block = 2},
                values);
  EXPECT_EQ(read(values), (Ints{3, 6}));
}

TEST_F(Nvcc, ALinkedKernelLaunchesByItsNativeHandleWithChecks) {
  cudaFunction_t function = nullptr;
  ASSERT_EQ(cudaGetFuncBySymbol(&function, bump_symbol()), cudaSuccess);
  const Kernel linked = Kernel::borrow(device, function);
  const Buffer values = ints({1, 2});
  EXPECT_TRUE(refuses([&] { stream.launch(linked, {}, values, 1); }, {"bump", "1 arguments"}));
  stream.launch(linked, {.block = 2}, values);
  EXPECT_EQ(read(values), (Ints{6, 7}));
}

TEST_F(Nvcc, ARuntimeLaunchRetainsWhatItNames) {
  const Probe probe;
  const Buffer result = ints({0});
  Buffer value = probe.watch(ints({1}));
  const auto launch = [&](void* queue) {
    bump(static_cast<int*>(value.data()), 1, static_cast<cudaStream_t>(queue));
  };
  stream.enqueue({value}, launch);  // The runtime loads a kernel at first use, which may wait.
  stream.copy(result, value);
  const Stream side = device.create_stream();
  side.wait(stream);
  Gate gate(side);
  side.enqueue({value}, launch);
  value = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_TRUE(probe.released());
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(read(result), Ints{6});
}

TEST_F(Nvcc, AnInvokedFunctionDoesNotSeeTheErrorOfItsFailedCapture) {
  const auto waits = [](cudaStream_t queue, int* values) {
    bump(values, 1, queue);
    (void)cudaStreamSynchronize(queue);
    if (cudaPeekAtLastError() != cudaSuccess) throw std::runtime_error("an earlier error");
  };
  const Buffer value = ints({1});
  batch(stream, [&] { stream.invoke(waits, value); });
  EXPECT_EQ(read(value), Ints{6});
}

TEST_F(Nvcc, ThePrimaryContextIsSharedWithTheRuntime) {
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  CUcontext runtimes = nullptr;
  RAW(cuCtxGetCurrent, &runtimes);
  EXPECT_EQ(runtimes, device.native<CUcontext>());

  // Each side's memory and streams work on the other.
  void* memory = nullptr;
  cudaStream_t native = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, sizeof(int)), cudaSuccess);
  ASSERT_EQ(cudaStreamCreate(&native), cudaSuccess);
  const Buffer theirs(own(memory, cudaFree), memory, sizeof(int), {.place = device});
  const Buffer ours = ints({2});
  const Stream adopted = Stream::adopt(device, native);
  adopted.launch(kernel("assign"), {}, theirs, 40, 1);
  adopted.launch(kernel("add"), {}, ours, theirs, 1);
  int sum = 0;
  EXPECT_EQ(cudaMemcpy(&sum, ours.data(), sizeof sum, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_EQ(sum, 42);
}

}  // namespace
}  // namespace tenure::test
