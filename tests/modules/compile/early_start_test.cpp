/// What `early_start` does to code. tests/modules/device/stream/batch launches the result.
#include "tests/support/test.hpp"

import tenure.device;

namespace tenure::test {
namespace {

constexpr const char* source = R"(
  __device__ __noinline__ float twice(const float* __restrict__ x) { return 2 * __ldg(x); }
  extern "C" __global__ void loads(float* __restrict__ to, const float* __restrict__ from) {
    asm volatile("ld.global.L1::no_allocate.nc.f32 %0, [%1];" : "=f"(to[1]) : "l"(from + 2));
    to[threadIdx.x] = from[threadIdx.x] + twice(from);
    printf("ld.global.nc");
  }
  extern "C" __global__ void waits(float* __restrict__ to, const float* __restrict__ from) {
  #if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;");
  #endif
    *to = *from;
  }
  extern "C" __global__ void samples(float* to, unsigned long long texture) {
    *to = tex1Dfetch<float>(texture, 0);
  }
  template <int N> __global__ void numbered(int* to) { *to = N; }
)";

std::string text_of(const Code& code) {
  return {reinterpret_cast<const char*>(code.bytes().data()), code.bytes().size()};
}

std::vector<std::string> early_kernels(const Code& code) {
  std::vector<std::string> names;
  for (const backend::KernelSurvey& kernel : backend::survey(code.bytes())) {
    if (kernel.starts_early) names.push_back(kernel.name);
  }
  return names;
}

using EarlyStart = Test;

TEST_F(EarlyStart, ReachesEverySuitableKernelInPtxAndInACubin) {
  for (const Format format : {Format::ptx, Format::cubin}) {
    const Code code = compile(
        Source::cuda(source),
        {.target = "sm_90", .format = format, .names = {"numbered<2>"}, .early_start = true});
    EXPECT_EQ(early_kernels(code), (std::vector<std::string>{code.symbol("numbered<2>"), "loads"}));
  }
}

TEST_F(EarlyStart, MakesReadOnlyLoadsOrdinaryOnlyWhereItApplies) {
  const Code plain = compile(Source::cuda(source), {.target = "sm_90", .format = Format::ptx});
  EXPECT_TRUE(early_kernels(plain).empty());
  const CompileOptions options{.target = "sm_90", .format = Format::ptx, .early_start = true};
  const std::string early = text_of(compile(Source::ptx(text_of(plain)), options));
  const std::size_t waits = early.find(".entry waits");
  EXPECT_GT(early.find(".nc."), waits);
  EXPECT_NE(early.find(".nc.", waits), std::string::npos);
  EXPECT_TRUE(mentions(early, {"{ griddepcontrol.launch_dependents; griddepcontrol.wait;"}));
  EXPECT_EQ(text_of(compile(Source::ptx(early), options)), early);
}

TEST_F(EarlyStart, LeavesOlderArchitecturesAndCallsIntoUnknownCodeAsTheyAre) {
  CompileOptions options{.target = "sm_80", .format = Format::ptx};
  const std::string plain = text_of(compile(Source::cuda(source), options));
  options.early_start = true;
  EXPECT_EQ(text_of(compile(Source::cuda(source), options)), plain);

  const char* calls_out = R"(extern __device__ void elsewhere();
    extern "C" __global__ void calls() { elsewhere(); }
    extern "C" __global__ void alone() {})";
  options.target = "sm_90";
  options.relocatable = true;
  EXPECT_EQ(early_kernels(compile(Source::cuda(calls_out), options)),
            std::vector<std::string>{"alone"});
}

TEST_F(EarlyStart, IsRefusedWhereThereIsNoPtxToChange) {
  const Source empty = Source::cuda("__global__ void k() {}");
  for (const CompileOptions& options :
       {CompileOptions{.target = "sm_90", .format = Format::ltoir, .early_start = true},
        CompileOptions{.target = "sm_90", .relocatable = true, .early_start = true}}) {
    EXPECT_TRUE(refuses([&] { return compile(empty, options); }, {"early_start", "no effect"}));
  }
  const Code part = compile(empty, {.target = "sm_90", .format = Format::ltoir});
  EXPECT_TRUE(refuses([&] { return link({part}, {.target = "sm_90", .early_start = true}); },
                      {"early_start", "no effect"}));
}

}  // namespace
}  // namespace tenure::test
