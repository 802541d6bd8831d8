/// Kernel files that also have host code.
#include "tests/modules/compile/samples.hpp"

namespace tenure::test {
namespace {

using Names = std::vector<std::string>;

class HostCode : public InScratch<Test> {
 protected:
  static Code cuda(const std::string& source, const CompileOptions& options = to_ptx) {
    return compile(Source::cuda(source, "k.cu"), options);
  }

  static testing::AssertionResult fails_briefly(const std::string& source,
                                                std::initializer_list<std::string_view> words,
                                                const CompileOptions& options = to_ptx) try {
    (void)cuda(source, options);
    return testing::AssertionFailure() << "it compiled";
  } catch (const CompileError& error) {
    if (std::ranges::count(std::string_view(error.what()), '\n') >= 9)
      return testing::AssertionFailure() << "too long: " << error.what();
    return mentions(error.what(), words);
  }
};

const std::string launchers_cu = R"cu(
#include "ops.h"
static int launches = 1'000;
const char* label = "}";
constexpr int tiles(int n) { return (n + 31) / 32; }
template <int N> __global__ void fill(int* to) { *to = N; }
EVERYWHERE int scale(int x) { return 7321 * x; }
extern "C" __global__ void apply(int* to) { *to = scale(*to) + tiles(33); }
void scale(int* to, cudaStream_t stream) {
#if defined(WIDE)
  if (to) {
#else
  if (!stream) {  // }
#endif
#define SET_IN_A_BODY
    apply<<<tiles(++launches), 32, 0, stream>>>(to);
  }
  fputs(R"(")})", stderr);
}
template <class T> void copy(T* to) { cudaMemcpy(to, label, 1, cudaMemcpyDefault); fill<1><<<1, 1>>>(0); }
template <class T> T get(T* from) { fill<2><<<1, 1>>>(0); return *from; }
template int get(int*);
template <class T> struct Owner { ~Owner() { cudaFreeHost(nullptr); } };
Timer::Timer() : start{nullptr}, count(0) { cudaEventCreate(&start); }
namespace util { __host__ auto report(FILE* to) noexcept -> int { return fflush(to); } }
#ifndef SET_IN_A_BODY
#error
#endif
static_assert(__LINE__ == 29);
)cu";

TEST_F(HostCode, IsLeftOutOfEveryKindOfResult) {
  write("check.h", "#pragma once\ninline void check(int status) { if (status) exit(1); }");
  write("ops.h", R"(#pragma once
      #include <stdio.h>
      #include "check.h"
      #define EVERYWHERE __host__ __device__
      void scale(int* to, cudaStream_t stream);
      template <class T> void copy(T* to);
      typedef struct __align__(8) { int a; } Aligned;
      struct Timer { Timer(); cudaEvent_t start; int count; };)");
  const Code code = cuda(launchers_cu);
  EXPECT_EQ(code.kernel_names(), Names{"apply"});
  EXPECT_TRUE(has(code, "7321"));
  EXPECT_EQ(code.log(), "");
  EXPECT_EQ(cache_statistics().entries, 1U);
  EXPECT_EQ(cuda(launchers_cu, {.target = "sm_90", .debug = true}).kernel_names(), Names{"apply"});
  EXPECT_EQ(link({cuda(launchers_cu, to_ltoir)}, to_cubin).kernel_names(), Names{"apply"});
}

TEST_F(HostCode, CudasHeadersCompileInACuFileAndACuhFile) {
  for (const char* file : {"k.cu", "k.cuh"}) {
    write(file, R"(#pragma once
      #include <cuda.h>
      #include <cuda_runtime.h>
      #include <cuda_profiler_api.h>
      #include <cublas_v2.h>
      #include <cufft.h>
      #include <stdio.h>
      #include <stdlib.h>
      cublasStatus_t multiply(cublasHandle_t handle, cufftHandle plan);
      extern "C" __global__ void k(const __grid_constant__ CUtensorMap map, cufftComplex* z, half h) {
        z->x = CUFFT_FORWARD * __half2float(h);
      })");
    EXPECT_EQ(compile(Source::file(file), to_ptx).kernel_names(), Names{"k"});
  }
}

TEST_F(HostCode, LibrariesThatAreNotInstalledStillGiveTheirTypes) {
  make_toolkit("kit");
  write("kit/include/cuda_bf16.h", "");
  write("kit/include/cuda/std/version", "");
  write("kit/include/cuda/std/cstdint", "");
  write("kit/include/cuComplex.h", "typedef float2 cuComplex; typedef double2 cuDoubleComplex;");
  write("k.cuh", R"(#include <cublas_v2.h>
      #include <cufft.h>
      cublasStatus_t multiply(cublasHandle_t handle, cufftHandle plan);
      __global__ void k(cufftComplex* z, int* to) { *to = VALUE; })");
  EXPECT_TRUE(mentions(shell(R"(CUDA_HOME=kit "$T" compile k.cuh --arch sm_90 -ptx -o -)").output,
                       {"7321"}));
}

TEST_F(HostCode, AKernelCannotUseAHostVariableOrFunction) {
  // More declarations than NVRTC reports by default.
  std::string many;
  for (int i = 0; i < 120; ++i) many += text("void host{}();", i);
  EXPECT_TRUE(fails_briefly(many + "int gain = 2;\n__global__ void k(int* p) { *p = gain; }",
                            {"k.cu(2): error", "host variable \"gain\"", "__device__"}));
  for (const CompileOptions& options : {to_cubin, to_ltoir}) {
    EXPECT_TRUE(fails_briefly(R"(namespace n { int gain = 2; }
                                 constexpr int get(int x) { return x ? n::gain : 0; }
                                 __global__ void k(int* p) { *p = get(*p); })",
                              {"k.cu(1): error", "host variable \"gain\""}, options));
    EXPECT_TRUE(
        fails_briefly("\nint two() { return 2; }\n__global__ void k(int* p) { *p = two(); }",
                      {"k.cu(2): error", "host function \"two\""}, options));
  }
}

TEST_F(HostCode, WhatCannotBeLeftOutGetsAShortErrorWithTheLineToGuard) {
  constexpr std::string_view guard = "#ifndef __CUDACC_RTC__";
  EXPECT_TRUE(
      fails_briefly("#include <cuda.h>\n#include <iostream>\n", {"k.cu(2)", "iostream", guard}));
  EXPECT_TRUE(fails_briefly(assign_cu + "int main() { assign<<<1, 1>>>(0, 0, 0); }",
                            {"k.cu(4)", "main", guard}));
  EXPECT_TRUE(fails_briefly("int count();\nint total = count();", {"k.cu(2)", guard}));
  write("mine.h",
        "#include <cuda_runtime.h>\n\n#include <cuda_fp16.h>\n#include <thrust/host_vector.h>\n");
  EXPECT_TRUE(
      fails_briefly("#include <cuda_runtime.h>\n#include \"mine.h\"", {"mine.h(4)", guard}));
  EXPECT_EQ(cuda(text("{}\n#include <iostream>\nint main() {{}}\n#endif\n{}", guard, assign_cu))
                .kernel_names(),
            Names{"assign"});
}

TEST_F(HostCode, AFailureGivesItsFirstCauseUnlessTheWholeLogIsAskedFor) {
  std::string source = "__global__ void idle() { int unused; }\n";
  for (int i = 0; i < 20; ++i) source += text("__device__ int f{0}() {{ return absent{0}; }}\n", i);
  EXPECT_TRUE(fails_briefly(source, {"k.cu(2): error", "absent0", "TENURE_FULL_LOG"}));
  const Variable full("TENURE_FULL_LOG", "1");
  EXPECT_TRUE(refuses<CompileError>([&] { return cuda(source); }, {"unused", "absent19"}));
}

}  // namespace
}  // namespace tenure::test
