/// What Tenure reads from compiled code of each kernel's variables and waits.
#include "tests/support/test.hpp"

import tenure.device;

namespace tenure::test {
namespace {

constexpr const char* source = R"(
    __device__ int first, plain, called, pointee, unused;
    __device__ int* pointer = &pointee;
    __managed__ int managed;
    __device__ __noinline__ void helper(int value) {
      called = value;
    #if __CUDA_ARCH__ >= 900
      asm volatile("griddepcontrol.wait;");
    #endif
    }
    extern "C" __global__ void a(int* p) { first = plain + managed + *p; }
    extern "C" __global__ void b(int* p) { helper(*p); }
    extern "C" __global__ void c(int* p) { *pointer = *p; }
    extern "C" __global__ void d(float* p) { printf("%f", sinf(*p)); })";

std::string spell(const std::vector<backend::KernelSurvey>& kernels) {
  std::string all;
  for (const backend::KernelSurvey& kernel : kernels) {
    all += kernel.name + (kernel.waits ? " waits:" : ":");
    for (const std::string& variable : kernel.variables) all += " " + variable;
    all += "; ";
  }
  return all;
}

std::string expected(bool waits) {
  return text("a: first managed plain; b{}: called; c: pointee pointer; d:; ",
              waits ? " waits" : "");
}

std::string surveyed(const CompileOptions& options) {
  return spell(backend::survey(compile(Source::cuda(source), options).bytes()));
}

TEST(Survey, ReadsTheMachineCodeOfEachArchitecture) {
  for (const int number : {75, 80, 89, 90, 100, 120}) {
    EXPECT_EQ(surveyed({.target = text("sm_{}", number)}), expected(number >= 90)) << number;
  }
}

TEST(Survey, ReadsPtxAndCodeThatIsBuiltInOtherWays) {
  EXPECT_EQ(surveyed({.target = "sm_80", .format = Format::ptx}), expected(false));
  EXPECT_EQ(surveyed({.target = "sm_90", .format = Format::ptx}), expected(true));
  EXPECT_EQ(surveyed({.target = "sm_90", .format = Format::ptx, .debug = true}), expected(true));
  EXPECT_EQ(surveyed({.target = "sm_90", .relocatable = true}), expected(true));
  EXPECT_EQ(surveyed({.target = "sm_90", .debug = true}), expected(true));
  EXPECT_EQ(surveyed({.target = "sm_90", .optimize = false}), expected(true));
  EXPECT_EQ(surveyed({.target = "sm_120", .optimize = false}), expected(true));
  EXPECT_EQ(surveyed({.target = "sm_90", .flags = {"--ptxas-options=-O0"}}), expected(true));
}

TEST(Survey, FollowsAConstantThatPointsAtAVariable) {
  const Source indirect = Source::cuda(R"(
      __device__ int far;
      __constant__ int* constant = &far;
      extern "C" __global__ void k() { *constant = 1; })");
  for (CompileOptions options : {CompileOptions{}, {.format = Format::ptx}, {.debug = true}}) {
    options.target = "sm_90";
    EXPECT_EQ(spell(backend::survey(compile(indirect, options).bytes())), "k: far; ");
  }
}

TEST(Survey, LeavesOutCodeThatIsCutShort) {
  const Code code = compile(Source::cuda(source), {.target = "sm_90"});
  for (std::size_t size = 0; size < code.bytes().size() / 2; size += 97) {
    EXPECT_TRUE(backend::survey(code.bytes().first(size)).empty());
  }
}

}  // namespace
}  // namespace tenure::test
