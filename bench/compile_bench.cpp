/// What Tenure adds to a compile, and what its cache saves, against NVRTC with its own cache off.
#include <cstdlib>  // First: NVIDIA's headers would include it inside extern "C".

#include <dlfcn.h>
#include <nvrtc.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/paired.hpp"
#include "modules/support/scratch.hpp"
#include "modules/support/text.hpp"

import tenure;

namespace bench {
namespace {

using namespace tenure;

constexpr const char* small_kernel = R"(
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
})";

constexpr const char* cub_kernel = R"(
#include <cub/block/block_reduce.cuh>
extern "C" __global__ void sum(const float* values, float* total) {
  using Reduce = cub::BlockReduce<float, 256>;
  __shared__ Reduce::TempStorage storage;
  const float found = Reduce(storage).Sum(values[threadIdx.x]);
  if (threadIdx.x == 0) *total = found;
})";

#define NVRTC(function, ...)                                                           \
  if (reinterpret_cast<decltype(&(function))>(dlsym(library, #function))(__VA_ARGS__)) \
  throw std::runtime_error(#function " failed")

/// Times a direct call of NVRTC, with the library and headers that Tenure found.
Sample direct(const char* source) {
  const CompilerInfo found = compilers()[0];
  if (!found.problem.empty()) throw std::runtime_error(found.problem);
  void* library = dlopen(found.path.c_str(), RTLD_NOW);
  std::vector<std::string> flags{"-arch=sm_90", "--no-cache"};
  for (const std::string& folder : found.resources) flags.push_back("-I" + folder);
  return timed(1, [=] {
    std::vector<const char*> pointers;
    pointers.reserve(flags.size());
    for (const std::string& flag : flags) pointers.push_back(flag.c_str());
    nvrtcProgram program = nullptr;
    std::size_t size = 0;
    NVRTC(nvrtcCreateProgram, &program, source, "source.cu", 0, nullptr, nullptr);
    NVRTC(nvrtcCompileProgram, program, static_cast<int>(pointers.size()), pointers.data());
    NVRTC(nvrtcGetCUBINSize, program, &size);
    std::string cubin(size, '\0');
    NVRTC(nvrtcGetCUBIN, program, cubin.data());
    NVRTC(nvrtcDestroyProgram, &program);
  });
}

Sample in_microseconds(const Sample& sample) {
  return [sample] { return sample() / 1000; };
}

enum class Level : unsigned char { cold, disk, memory };

/// A cold compile includes finding the headers that it depends on, learning its kernels' types, and
/// writing the entry.
Row row(const char* kernel, const char* source, Level level, int pairs) {
  const bool cold = level == Level::cold;
  return {.name = text("{}, {}",
                       cold                   ? "cold compile"
                       : level == Level::disk ? "disk cache hit"
                                              : "memory cache hit",
                       kernel),
          .baseline = "NVRTC",
          // A few cold compiles differ among themselves by more than the target allows.
          .target = !cold        ? 0.01
                    : pairs > 10 ? 1.5
                                 : 0,
          .needs_gpu = false,
          .pairs = pairs,
          .unit = "us",
          .set_up = [=] {
            const auto scratch = std::make_shared<support::ScratchFolder>();
            CacheOptions options{.folder = scratch->path()};
            if (level == Level::disk) options.memory_bytes = 0;
            set_cache_options(options);
            const auto build = [=] { (void)compile(Source::cuda(source), {.target = "sm_90"}); };
            if (!cold) build();
            const auto after = [scratch, cold] {
              if (cold) clear_cache();
            };
            return Sides{in_microseconds(timed(1, build, after)), in_microseconds(direct(source))};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {row("small kernel", small_kernel, Level::cold, 30),
          row("small kernel", small_kernel, Level::disk, 12),
          row("small kernel", small_kernel, Level::memory, 12),
          row("CUB", cub_kernel, Level::cold, 3), row("CUB", cub_kernel, Level::disk, 1)};
}

}  // namespace bench
