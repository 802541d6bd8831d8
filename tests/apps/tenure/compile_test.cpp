#include "tests/modules/compile/samples.hpp"

namespace tenure::test {
namespace {

class Command : public InScratch<Test> {
 protected:
  Command() { write("a.cu", assign_cu); }

  [[nodiscard]] testing::AssertionResult exits(
      int status, const std::string& script,
      std::initializer_list<std::string_view> words = {}) const {
    const Outcome outcome = shell(script);
    if (outcome.status == status) return mentions(outcome.output, words);
    return testing::AssertionFailure() << "status " << outcome.status << ": " << outcome.output;
  }
};

TEST_F(Command, CompilesWithOptionsAsNvccSpellsThem) {
  write(
      "my h\xc3\xa9"
      "aders/a.h",
      "#define A 7000");
  write("my s\xc3\xb6urce/b.h", "#define B 300");
  write("my s\xc3\xb6urce/k.cu", "#include <a.h>\n#include \"b.h\"\n" + store_value_cu);
  for (const char* options :
       {"--arch sm_90 --emit ptx -I my\\ h* -D 'VALUE=A+B+__cplusplus%100' --std c++20 -o out",
        "-arch=sm_90 --emit=ptx -I\"$(echo my\\ h*)\" -DVALUE=A+B+__cplusplus%100 -std=c++20 "
        "-o=out "
        "-lineinfo"}) {
    fs::remove("out");
    EXPECT_TRUE(exits(0, text("\"$T\" compile my\\ s*/k.cu {}", options)));
    EXPECT_TRUE(mentions(contents("out"), {"7302"}));
  }
}

TEST_F(Command, TakesItsOwnOutputAndLinksSeveralFiles) {
  write("caller.cu", calls_twice_cu);
  write("twice.ll", twice_ll);
  EXPECT_TRUE(exits(0, R"(set -e
    "$T" compile a.cu --arch sm_90 -o a.ptx
    "$T" compile a.ptx --arch sm_90 -o a.cubin
    "$T" compile twice.ll --arch sm_90 -o twice.ltoir
    "$T" compile caller.cu twice.ll a.ptx -DUNUSED --use_fast_math --arch sm_90 -o all.cubin
    "$T" compile caller.cu twice.ltoir -G --arch sm_90 -o debug.cubin)"));
  using Names = std::vector<std::string>;
  EXPECT_EQ(Code::from_file("a.cubin").format(), Format::cubin);
  EXPECT_EQ(Code::from_file("all.cubin").kernel_names(), (Names{"apply", "assign"}));
  EXPECT_EQ(Code::from_file("debug.cubin").kernel_names(), Names{"apply"});
}

TEST_F(Command, ACuhFileIsCudaAlsoAmongSeveral) {
  write("b.cuh", "#pragma once\nvoid launch(int*);\n" + store_value_cu);
  EXPECT_TRUE(exits(0, R"("$T" compile a.cu b.cuh -DVALUE=7321 --arch sm_90 -ptx -o -)", {"7321"}));
}

TEST_F(Command, RelaxedConstexprLetsNoKernelReadAHostVariable) {
  write("k.cu", "int VALUE;\n" + store_value_cu);
  EXPECT_TRUE(exits(1, R"("$T" compile k.cu --expt-relaxed-constexpr --arch sm_90 -o out)",
                    {"k.cu(2)", "host variable"}));
}

TEST_F(Command, ShowsDiagnosticsAndAFailureLeavesTheOutputUntouched) {
  write("warns.cu", "__global__ void k() { int idle; }");
  EXPECT_TRUE(exits(0, "\"$T\" compile warns.cu --arch sm_90 -o out", {"warns.cu(1): warning"}));
  write("out", "old");
  write("bad.cu", "\nnonsense");
  write("notes.txt", "");
  EXPECT_TRUE(exits(1, "\"$T\" compile bad.cu --arch sm_90 -o out", {"bad.cu(2): error"}));
  EXPECT_TRUE(exits(1, "\"$T\" compile a.cu bad.cu --arch sm_90 -o out", {"bad.cu(2): error"}));
  EXPECT_TRUE(exits(1, "\"$T\" compile absent.cu --arch sm_90 -o out", {"absent.cu", "No such"}));
  EXPECT_TRUE(exits(1, "\"$T\" compile notes.txt --arch sm_90 -o out", {"notes.txt", "-x cu"}));
  EXPECT_TRUE(
      exits(1, "trap '' XFSZ; ulimit -f 1; \"$T\" compile a.cu --arch sm_90 -o out", {"out"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu -o out", {"--arch"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu --arch sm_90 -o", {"-o needs a value"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu --arch sm_90 -o out --emit elf", {"'elf'"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu --arch sm_90 -o out -Q3", {"-Q3"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu --arch sm_90 -o ./a.cu", {"overwrite"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu --arch 90 -o out", {"--arch", "'90'"}));
  EXPECT_TRUE(exits(2, "\"$T\" compile a.cu --arch sm_90 -o out -maxrregcount=7", {"16 to 255"}));
  EXPECT_TRUE(exits(0, R"("$T" doctor --help && "$T" plugins -h)", {"fixes", "its path"}));
  EXPECT_EQ(contents("out"), "old");
  EXPECT_EQ(contents("a.cu"), assign_cu);
}

TEST_F(Command, DescribesAndClearsTheCache) {
  const std::string build = "\"$T\" compile a.cu --arch sm_90 -o a.ptx";
  EXPECT_TRUE(
      exits(0, "export TENURE_CACHE=0; " + build + " && \"$T\" cache info", {"off", "entries  0"}));
  EXPECT_TRUE(
      exits(0, build + " && \"$T\" cache info", {"entries  1", (folder / "cache").string()}));
  EXPECT_TRUE(exits(0, "\"$T\" cache clear && \"$T\" cache info", {"removed 1", "entries  0"}));
  EXPECT_TRUE(exits(0, "TENURE_CACHE_DIR= XDG_CACHE_HOME=$PWD/x \"$T\" cache info", {"/x/tenure"}));
  EXPECT_TRUE(exits(0, "TENURE_CACHE_DIR= XDG_CACHE_HOME= HOME=$PWD/h \"$T\" cache info",
                    {"/h/.cache/tenure"}));
  EXPECT_TRUE(exits(2, "\"$T\" cache", {"info or clear"}));
}

TEST_F(Command, WithNoCompilerAllElseWorksAndTheErrorSaysWhatToInstall) {
  fs::create_directory("empty");
  write("twice.ll", twice_ll);
  const std::string empty = folder / "empty";
  EXPECT_TRUE(
      exits(0, "CUDA_HOME=empty \"$T\" plugins", {"host       usable", "nvrtc      unusable"}));
  EXPECT_TRUE(exits(1, "CUDA_HOME=empty \"$T\" compile a.cu --arch sm_90 -o out",
                    {"libnvrtc.so.13", empty, "CUDA_HOME", "pip install", "conda install"}));
  EXPECT_TRUE(exits(1, "CUDA_HOME= CUDA_PATH=empty \"$T\" compile twice.ll --arch sm_90 -o out",
                    {"libnvvm.so.4", empty, "CUDA_PATH", "nvidia-nvvm"}));
}

TEST_F(Command, FindsTheCompilersInWheelsAndInACondaEnvironment) {
  for (const CompilerInfo& compiler : compilers()) {
    EXPECT_EQ(compiler.problem, "");
    EXPECT_GT(compiler.version, 0);
    EXPECT_TRUE(fs::exists(compiler.path));
  }
  for (const auto& [variable, root] :
       {std::pair{"VIRTUAL_ENV", "env/lib/python3.12/site-packages/nvidia/cu13"},
        std::pair{"CONDA_PREFIX", "env"}}) {
    fs::remove_all("env");
    make_toolkit(root);
    write("b.cu", "#include <cuda_fp16.h>\n" + store_value_cu);
    EXPECT_TRUE(exits(0,
                      text("unset CUDA_HOME CUDA_PATH VIRTUAL_ENV CONDA_PREFIX; {}=$PWD/env \"$T\" "
                           "compile b.cu --arch sm_90 --emit ptx -o /dev/stdout",
                           variable),
                      {"7321"}));
  }
}

TEST_F(Command, WritesToStandardOutputAndReplacesNoLink) {
  EXPECT_TRUE(exits(0, R"(set -e
    ln -s /proc/self/fd/1 out; ln -s made dangling; echo earlier > all
    { for to in out out -; do "$T" compile a.cu --arch sm_90 -ptx -o $to; done; } >> all
    "$T" compile a.cu --arch sm_90 -o dangling
    test -L out -a -L dangling -a -f made -a ! -e -
    head -n 1 all; grep -c '^.version' all)",
                    {"earlier\n3\n"}));
}

TEST_F(Command, NvccsFlagsMeanWhatTheyDoThere) {
  write("first.h", "#define FIRST 1");
  write("system /s.h", "constexpr int five() { return 5; }");
  write("k.cc", R"(#include <s.h>
    #ifdef GONE
    #error
    #endif
    constexpr int dims[] = {DIMS};
    static_assert(A + B + FIRST == 4 && F(1, 2) == 3 && dims[1] == 2);
    template <int N> __global__ void k(int* p) { *p = five() * N; })");
  EXPECT_TRUE(
      exits(0, R"("$T" compile -x cu k.cc -arch=sm_80 -arch sm_90 -O3 -cubin -DA=1,B=2 -D DIMS=1,2 \
      -D 'F(a,b)=a+b' -DGONE -UGONE -include first.h -isystem 'system ' -Xptxas -v,-O2 \
      --expt-relaxed-constexpr --name 'k<2>' -o k.fatbin)",
            {"sm_90 replaces sm_80", "no fatbin", "registers", "k<2> is _Z1kILi2EEvPi"}));
  EXPECT_TRUE(
      exits(2, R"("$T" compile a.cu -gencode arch=compute_90,code=sm_90 -o a)", {"--arch sm_90"}));
}

}  // namespace
}  // namespace tenure::test
