/// Signatures that are learnt from the source.
#include <fstream>

#include "modules/support/names.hpp"
#include "modules/support/scratch.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

import tenure.device;

namespace tenure::test {
namespace {

std::string spell(const std::optional<Signature>& signature) {
  if (!signature) return "unknown";
  std::string all;
  for (std::size_t i = 0; i < signature->size(); ++i) {
    const Parameter& each = (*signature)[i];
    const bool value = each.form == Parameter::Form::value;
    all += text("{}{}{}{} ", value || each.writes ? "" : "const ",
                each.dtype.bits != 0 ? to_string(each.dtype) : "?",
                value                                   ? text("[{}]", each.size)
                : each.form == Parameter::Form::pointer ? "*"
                                                        : "<>",
                each.is_record ? "{}" : "");
  }
  return all;
}

class Inference : public CudaTest {
 protected:
  /// Through the library, since the simulated driver loads only the kernels that it can run.
  static std::string of(const Code& code, std::string_view name) {
    const Library library = code.library();
    return spell(
        backend::Handles::get(library, "test").info()->source()->signature_of(code.symbol(name)));
  }

  static std::string named(const Code& code, const std::string& name) {
    return of(code, support::symbols_named(name, code.kernel_names()).at(0));
  }

  [[nodiscard]] Code built(const std::string& source, CompileOptions options = {}) const {
    options.target = device;
    return compile(Source::cuda(source), options);
  }
};

TEST_F(Inference, SeesThroughConstTypedefsTemplatesAndLinkage) {
  const Code code = built(R"(
      #include <cuda_bf16.h>
      #include <tenure/strided.hpp>
      #define T nonsense
      typedef const double* Input;
      enum class Small : unsigned char {};
      struct Opaque;
      struct Pair { short a, b, c; };
      extern "C" __global__ void plain(float* __restrict__ y, const Input x, size_t n, bool b) {}
      extern "C" __global__ void none() {}
      namespace space {
      __global__ void mangled(Small s, Pair p, const Opaque* o, void* v, volatile int* w, const float** t) {}
      template <class E, int N> __global__ void made(const E* in, E scale, tenure::Strided<const E, N> view) {}
      })",
                          {.names = {"space::mangled", "&space::made<__nv_bfloat16, 2>"}});
  EXPECT_EQ(of(code, "plain"), "float32* const float64* uint64[8] bool[1] ");
  EXPECT_EQ(of(code, "none"), "");
  EXPECT_EQ(of(code, "space::mangled"), "uint8[1] ?[6]{} const ?* ?* int32* ?* ");
  EXPECT_EQ(of(code, "&space::made<__nv_bfloat16, 2>"),
            "const bfloat16* bfloat16[2] const bfloat16<> ");
}

TEST_F(Inference, AnswersForTheOthersIfOneCannotBeNamed) {
  const Code code = built(R"(
      __global__ void twice(int) {}
      __global__ void twice(float) {}
      __global__ void once(const char*) {})");
  EXPECT_EQ(of(code, "_Z5twicei"), "unknown");
  EXPECT_EQ(of(code, "_Z4oncePKc"), std::is_signed_v<char> ? "const int8* " : "const uint8* ");
}

TEST_F(Inference, TakesNoSecondPassForKernelsThatTheTextOrTheNamesShow) {
  const CacheOptions usual = cache_options();
  set_cache_options({.enabled = true, .disk_bytes = 0});
  const std::string source = R"(
      #include "mine.h"
      #define BOUNDS(n) __launch_bounds__(n)
      #if 0
      __global__ void absent(float);
      #endif
      extern "C" { __global__ void BOUNDS(32) assign(int*, int, int) {} }
      namespace a::b { inline namespace c { static __global__ void deep(char) {} } }
      template <class T> __global__ void made(T) {} // __global__ void {)";
  const CacheStatistics before = cache_statistics();
  for (int turn = 0; turn < 2; ++turn) {
    const Code code = built(source, {.names = {"made< short >"},
                                     .headers = {{"mine.h", "__global__ void mine(bool) {}"}}});
    EXPECT_EQ(spell(*code.kernel("assign").inferred_signature()), "int32* int32[4] int32[4] ");
    EXPECT_EQ(code.kernel("assign").signature(), nullptr);
    EXPECT_EQ(code.kernel_names().size(), 4U);
    for (const std::string& symbol : code.kernel_names()) EXPECT_NE(of(code, symbol), "unknown");
    EXPECT_EQ(code.log().find("__tenure"), std::string::npos);
  }
  EXPECT_EQ(cache_statistics().misses - before.misses, 1U);
  EXPECT_EQ(cache_statistics().memory_hits - before.memory_hits, 1U);
  EXPECT_EQ(kernel("add").inferred_signature(), nullptr);
  set_cache_options(usual);
}

TEST_F(Inference, FindsKernelsThatAMacroOrAnExplicitInstanceMakes) {
  const Code code = built(R"(
      #define KERNEL(T) extern "C" __global__ void for_##T(T*) {}
      KERNEL(float) KERNEL(int)
      template <class T> __global__ void made(T) {}
      template __global__ void made<short>(short);)");
  EXPECT_EQ(of(code, "for_float"), "float32* ");
  EXPECT_EQ(of(code, "for_int"), "int32* ");
  EXPECT_EQ(of(code, "_Z4madeIsEvT_"), "int16[2] ");
}

TEST_F(Inference, NeedsNoSecondPassForUnnamedNamespacesOrCLinkage) {
  const CacheOptions usual = cache_options();
  set_cache_options({.enabled = true, .disk_bytes = 0});
  const CacheStatistics before = cache_statistics();
  const Code code = built(R"(
      __device__ void hidden(double) {}
      namespace { __global__ void hidden(char*) {} namespace in { __global__ void deep(short) {} } }
      namespace space {
      extern "C" __global__ void single(int) {}
      extern "C" { __global__ void block(float) {} }
      }
      __global__ void norm(float*, int) {})");
  EXPECT_EQ(named(code, "hidden"), std::is_signed_v<char> ? "int8* " : "uint8* ");
  EXPECT_EQ(named(code, "deep"), "int16[2] ");
  EXPECT_EQ(named(code, "single"), "int32[4] ");
  EXPECT_EQ(named(code, "block"), "float32[4] ");
  EXPECT_EQ(named(code, "norm"), "float32* int32[4] ");
  EXPECT_EQ(cache_statistics().misses - before.misses, 1U);
  set_cache_options(usual);
}

TEST_F(Inference, FindsKernelsThatShareANameWithAFunctionOrThatAMacroHides) {
  const Code code = built(R"(
      #define KERNEL __global__ void
      __global__ void sincos(float*) {}
      __global__ void add(const int*) {}
      void add(const int* x, cudaStream_t stream) { add<<<1, 1, 0, stream>>>(x); }
      namespace a::b { extern "C" KERNEL plain(bool) {} }
      namespace {
      struct Pair { int a, b; };
      KERNEL hidden(Pair) {}
      template <class T> KERNEL made(T*) {}
      template KERNEL made<Pair>(Pair*);
      })");
  EXPECT_EQ(named(code, "sincos"), "float32* ");
  EXPECT_EQ(named(code, "add"), "const int32* ");
  EXPECT_EQ(named(code, "plain"), "bool[1] ");
  EXPECT_EQ(named(code, "hidden"), "?[8]{} ");
  EXPECT_EQ(named(code, "made"), "?* ");
}

TEST_F(Inference, ChangesNeitherWhatCompilesNorItsErrors) {
  const Code clashes = built(R"(typedef int __half; extern "C" __global__ void k(__half) {})");
  EXPECT_EQ(clashes.kernel_names(), std::vector<std::string>{"k"});
  try {
    (void)built("__global__ void k() {");
    ADD_FAILURE() << "it compiled";
  } catch (const CompileError& error) {
    EXPECT_EQ(std::string_view(error.what()).find("__tenure"), std::string_view::npos);
  }
}

TEST_F(Inference, GivesNoKernelTheTypesOfAnOverloadThatIsLinkedWithIt) {
  const Code linked = link({built("__global__ void k(int) {}", {.relocatable = true}),
                            built("__global__ void k(float) {}", {.relocatable = true})},
                           {.target = device});
  EXPECT_EQ(of(linked, "_Z1kf"), "unknown");
}

TEST_F(Inference, NeverGivesTheTypesOfAHeaderThatHasChangedSince) {
  const CacheOptions usual = cache_options();
  set_cache_options({.enabled = true, .disk_bytes = 0});
  support::ScratchFolder folder;
  std::ofstream(folder.path() / "type.h") << "typedef float Type; __global__ void inner(Type) {}";
  const Code code = built(R"(#include "type.h"
                             extern "C" __global__ void k(Type) {})",
                          {.include_paths = {folder.path().string()}});
  std::ofstream(folder.path() / "type.h") << "typedef int Type; __global__ void inner(Type) {}";
  EXPECT_EQ(of(code, "k"), "float32[4] ");
  EXPECT_EQ(of(code, "_Z5innerf"), "unknown");
  set_cache_options(usual);
}

TEST_F(Inference, LastsThroughLinking) {
  const Code helper = built("__device__ int one() { return 1; }", {.format = Format::ltoir});
  const Code user = built(R"(__device__ int one();
                             extern "C" __global__ void k(int* to, const half_t*) { *to = one(); })",
                          {.format = Format::ltoir, .defines = {"half_t=short"}});
  EXPECT_EQ(of(link({helper, user}, {.target = device}), "k"), "int32* const int16* ");
}

}  // namespace
}  // namespace tenure::test
