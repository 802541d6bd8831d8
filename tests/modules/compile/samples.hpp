/// Sources and helpers for the tests of compilation. Include it last: it imports.
#pragma once

#include <sys/wait.h>

#include <bit>
#include <cstdio>
#include <fstream>
#include <random>
#include <sstream>

#include "modules/support/scratch.hpp"
#include "tests/support/cuda.hpp"
#include "tests/support/shell.hpp"

// NOLINTBEGIN(*-reserved-identifier): the leak checker's own names. They are null without it.
extern "C" [[gnu::weak]] void __lsan_disable();
extern "C" [[gnu::weak]] void __lsan_enable();
// NOLINTEND(*-reserved-identifier)

namespace tenure::test {

namespace fs = std::filesystem;

/// Turns the leak checker off. nvJitLink 13.0 leaks some of its own memory on an undefined symbol,
/// a refused option or the device runtime's archive, even though its handle is destroyed.
struct LeakyLinker {
  LeakyLinker() {
    if (__lsan_disable != nullptr) __lsan_disable();
  }
  ~LeakyLinker() {
    if (__lsan_enable != nullptr) __lsan_enable();
  }
};

inline const std::string assign_cu =
    "extern \"C\" __global__ void assign(int* to, int value, int n) {\n"
    "  for (int i = 0; i < n; ++i) to[i] = value;\n"
    "}\n";

/// Its PTX shows the value of the macro VALUE.
inline const std::string store_value_cu = "__global__ void store(int* to) { *to = VALUE; }\n";

inline const std::string calls_twice_cu = R"(
extern "C" __device__ int twice(int);
extern "C" __global__ void apply(int* values) { values[threadIdx.x] = twice(values[threadIdx.x]); }
)";

inline const std::string block_sum_cu = R"(
#include <cub/block/block_reduce.cuh>
template <class T, int Threads>
__global__ void block_sum(const T* values, T* sum) {
  using Reduce = cub::BlockReduce<T, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  const T total = Reduce(storage).Sum(values[threadIdx.x]);
  if (threadIdx.x == 0) *sum = total;
}
)";

inline std::string nvvm_module(const std::string& body) {
  return "target triple = \"nvptx64-nvidia-cuda\"\n"
         "target datalayout = \"e-i64:64-i128:128-v16:16-v32:32-n16:32:64\"\n" +
         body + "!nvvmir.version = !{!9}\n!9 = !{i32 2, i32 0}\n";
}

inline const std::string twice_ll = nvvm_module(R"(
define i32 @twice(i32 %x) {
  %y = mul i32 %x, 2
  ret i32 %y
}
)");

/// x = (cbrt(x) * x + x) / x
inline const std::string root_ll = nvvm_module(R"(
declare float @__nv_cbrtf(float)
define void @root(float* %p) {
  %x = load float, float* %p
  %r = call float @__nv_cbrtf(float %x)
  %m = fmul float %r, %x
  %a = fadd float %m, %x
  %d = fdiv float %a, %x
  store float %d, float* %p
  ret void
}
!nvvm.annotations = !{!0}
!0 = !{void (float*)* @root, !"kernel", i32 1}
)");

/// The kernel parent launches one that stores 7321.
inline const std::string launches_ll = nvvm_module(R"(
%dim3 = type { i32, i32, i32 }
declare i8* @cudaGetParameterBufferV2(i8*, %dim3, %dim3, i32)
declare i32 @cudaLaunchDeviceV2(i8*, i8*)
define void @child(i32* %to) {
  store i32 7321, i32* %to
  ret void
}
define void @parent(i32* %to) {
  %buffer = call i8* @cudaGetParameterBufferV2(i8* bitcast (void (i32*)* @child to i8*),
      %dim3 {i32 1, i32 1, i32 1}, %dim3 {i32 1, i32 1, i32 1}, i32 0)
  %slot = bitcast i8* %buffer to i32**
  store i32* %to, i32** %slot
  %status = call i32 @cudaLaunchDeviceV2(i8* %buffer, i8* null)
  ret void
}
!nvvm.annotations = !{!0, !1}
!0 = !{void (i32*)* @child, !"kernel", i32 1}
!1 = !{void (i32*)* @parent, !"kernel", i32 1}
)");

/// Only sm_90a has its instruction.
inline const std::string wgmma_cu = R"(
extern "C" __global__ void fence(int* to) { asm volatile("wgmma.fence.sync.aligned;"); *to = 7321; }
)";

inline const CompileOptions to_cubin{.target = "sm_90"};
inline const CompileOptions to_ptx{.target = "sm_90", .format = Format::ptx};
inline const CompileOptions to_ltoir{.target = "sm_90", .format = Format::ltoir};

inline std::string text_of(const Code& code) {
  return {reinterpret_cast<const char*>(code.bytes().data()), code.bytes().size()};
}

inline std::span<const std::byte> bytes_of(std::string_view bytes) {
  return std::as_bytes(std::span(bytes));
}

inline bool has(const Code& code, std::string_view part) {
  return text_of(code).find(part) != std::string::npos;
}

inline std::string contents(const fs::path& file) {
  std::ostringstream all;
  all << std::ifstream(file).rdbuf();
  return all.str();
}

inline std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  if (!exists(folder)) return files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) files.push_back(entry.path());
  }
  return files;
}

/// Sets a variable until the end of the scope.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

/// Runs a test in an empty folder, with an empty cache.
template <class Base>
class InScratch : public Base {
 protected:
  InScratch() {
    fs::current_path(folder);
    set_cache_options({.folder = folder / "cache"});
  }
  ~InScratch() override {
    set_cache_options(options_before_);
    fs::current_path(folder_before_);
  }

  static void write(const fs::path& file, const std::string& bytes) {
    fs::create_directories(absolute(file).parent_path());
    std::ofstream(file) << bytes;
  }

  /// A toolkit with a copy of NVRTC, and a cuda_fp16.h that only defines VALUE as 7321.
  static void make_toolkit(const fs::path& root) {
    const fs::path real = compilers()[0].path;
    write(root / "include/cuda_fp16.h", "#define VALUE 7321");
    fs::create_directories(root / "lib");
    fs::copy_file(real, root / "lib/libnvrtc.so.13");
    for (const auto& file : fs::directory_iterator(real.parent_path())) {
      if (file.path().filename().string().starts_with("libnvrtc-builtins.so")) {
        fs::create_symlink(file.path(), root / "lib" / file.path().filename());
      }
    }
  }

  /// In the script, $T is the `tenure` command, which shares the test's cache.
  [[nodiscard]] Outcome shell(const std::string& script) const {
    const Variable command("T", test_folder().parent_path() / "bin/tenure");
    const Variable cache("TENURE_CACHE_DIR", folder / "cache");
    const Variable on("TENURE_CACHE", "");
    return run(script);
  }

 private:
  support::ScratchFolder scratch_;
  fs::path folder_before_ = fs::current_path();
  CacheOptions options_before_ = cache_options();

 protected:
  const fs::path folder = canonical(scratch_.path());
};

}  // namespace tenure::test
