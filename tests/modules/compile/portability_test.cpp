/// Source that was written for nvcc, and processes that fork.
#include <sys/wait.h>
#include <unistd.h>

#include "modules/support/names.hpp"
// Last, because it imports.
#include "tests/modules/compile/samples.hpp"

namespace tenure::test {
namespace {

using ForNvcc = InScratch<Test>;
using Names = std::vector<std::string>;

TEST_F(ForNvcc, StandardHeadersWorkInBothSpellings) {
  EXPECT_EQ(compile(Source::file(test_folder() / "standard.cu"), to_ptx).kernel_names(),
            Names{"standard"});
}

TEST_F(ForNvcc, TheStandardLibraryTakesWhatItDoesThere) {
  const Source source = Source::cuda(R"(
      #include <algorithm>
      #include <cinttypes>
      #include <cmath>
      #include <complex>
      #include <cstdio>
      #include <utility>
      extern "C" __global__ void k(float* x, uint i, std::int64_t n, std::complex<float> z) {
        const auto mixed = std::pow(x[0], 0.5) + std::pow(2, i) + std::atan2(x[0], 1);
        static_assert(sizeof(std::pow(x[0], 0.5)) == 8 && sizeof(std::pow(x[0], x[0])) == 4);
        static_assert(std::min({3, 1, 2}) == 1 && std::max({1, 3, 2}) == 3);
        static_assert(sizeof(std::abs(z)) == sizeof(float) && FP_NAN != FP_ZERO);
        x[1] = mixed + std::isnan(i) + std::abs(z) + std::sqrt(z).real() + std::log2f(x[0]);
        printf("%" PRId64 " %" PRIx32, n, i);
        using namespace std;
        x[2] = move(x[3]) + forward<float>(x[3]) + min({x[4], x[5]});
      })");
  const Code code = compile(source, to_ptx);
  EXPECT_EQ(code.kernel_names(), Names{"k"});
  EXPECT_EQ(code.log(), "");
}

TEST_F(ForNvcc, WhatNvccIncludesByItselfNeedsNoInclude) {
  const Code code = compile(Source::cuda(R"(
      __global__ void k(ushort* to, ulong* any) {
        *any = std::sqrt(*any) + pow(2, *to) + M_PI + RAND_MAX;
        *to = 7320 + (fpclassify(1e-40f) == FP_SUBNORMAL && fpclassify(1e-40) == FP_NORMAL &&
                      fpclassify(0) == FP_ZERO && fpclassify(NAN) == FP_NAN && !isnormal(INFINITY));
      })"),
                            to_ptx);
  EXPECT_TRUE(has(code, "7321"));
}

TEST_F(ForNvcc, ANamedTargetThatLacksAnInstructionNamesItsVariant) {
  EXPECT_TRUE(refuses<CompileError>([] { return compile(Source::cuda(wgmma_cu), to_cubin); },
                                    {"wgmma", "sm_90a"}));
}

TEST_F(ForNvcc, NvvmIrThatLaunchesAKernelIsLinkedWithTheRuntime) {
  const LeakyLinker unchecked;
  const Source source = Source::nvvm(launches_ll);
  for (const Code& code : {compile(source, to_cubin), link({compile(source, to_ltoir)}, to_cubin)})
    EXPECT_EQ(std::ranges::count(code.kernel_names(), "parent"), 1);
}

TEST_F(ForNvcc, AUsersHeaderOfAStandardNameWinsEvenIfItComesLater) {
  const Source source = Source::cuda(
      "#include <stdio.h>\n#include <cstdint>\n#ifndef VALUE\n#define VALUE 7001\n#endif\n" +
      store_value_cu);
  const auto result = [&] {
    const Code code =
        compile(source, {.target = "sm_90", .format = Format::ptx, .include_paths = {"mine"}});
    return std::string(reinterpret_cast<const char*>(code.bytes().data()), code.bytes().size());
  };
  EXPECT_TRUE(mentions(result(), {"7001"}));
  write("mine/cstdint", "#define VALUE 7002");
  EXPECT_TRUE(mentions(result(), {"7002"}));
}

TEST_F(ForNvcc, AUsersHeaderMayIncludeTheStandardOneOfItsOwnName) {
  write("math.h", "#pragma once\n#include <math.h>\n#define VALUE int(M_PI)");
  EXPECT_EQ(
      compile(Source::cuda("#include \"math.h\"\n" + store_value_cu), to_ptx).kernel_names().size(),
      1U);
}

TEST_F(ForNvcc, AllOfCubIsRefusedWithWhatToIncludeInstead) {
  EXPECT_TRUE(refuses<CompileError>(
      [] { return compile(Source::cuda("#include <cub/cub.cuh>"), to_ptx); }, {"cub/block/"}));
}

TEST_F(ForNvcc, AKernelThatLaunchesAKernelIsLinkedWithTheRuntime) {
  const LeakyLinker unchecked;
  const Source source = Source::cuda(R"(extern "C" __global__ void child() {}
                                        extern "C" __global__ void parent() { child<<<1, 1>>>(); })");
  EXPECT_EQ(std::ranges::count(compile(source, to_cubin).kernel_names(), "parent"), 1);
  EXPECT_EQ(
      std::ranges::count(link({compile(source, to_ltoir)}, to_cubin).kernel_names(), "parent"), 1);
}

TEST_F(ForNvcc, APragmaHidesNoEntry) {
  const Source source = Source::ptx(
      ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() .pragma \"nounroll\"; { ret; }");
  EXPECT_EQ(compile(source, to_ptx).kernel_names(), Names{"k"});
}

TEST_F(ForNvcc, AForkedChildCompilesBesideABusyParentAndLeavesNothing) {
  fs::create_directory("temporary");
  const Variable temporary("TMPDIR", folder / "temporary");
  const Source source = Source::cuda("#include <tenure/strided.hpp>\n" + assign_cu);
  (void)compile(source, to_ptx);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) (void)compile(source, {.target = "sm_90", .cache = false});
  });
  for (int turn = 0; turn < 4; ++turn) {
    std::this_thread::sleep_for(std::chrono::milliseconds(7));
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      _exit(compile(source, {.target = "sm_90", .precompile_headers = true, .cache = false}) ? 0
                                                                                             : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_TRUE(fs::is_empty("temporary"));
}

TEST(SourceNames, FindTheSymbolsThatTheyMean) {
  const Names symbols{"_ZN2ns5plainEPi", "_Z6listedIfLi256EEvPT_", "_Z6listedIiLi1EEvPT_", "c"};
  for (const char* name : {"plain", "ns::plain", "&::ns::plain"})
    EXPECT_EQ(support::symbols_named(name, symbols), Names{symbols[0]});
  EXPECT_EQ(support::symbols_named("listed<float,256>", symbols), Names{symbols[1]});
  EXPECT_EQ(support::symbols_named("listed", symbols).size(), 2U);
  EXPECT_TRUE(support::symbols_named("lain", symbols).empty());
  const Code code = compile(Source::cuda("namespace a::bc { __device__ int total; }"),
                            {.target = "sm_90", .names = {"&a::bc::total"}});
  EXPECT_EQ(support::symbol_of_variable("a::bc::total"), code.symbol("a :: bc::total"));
}

}  // namespace
}  // namespace tenure::test
