#include "tests/modules/compile/samples.hpp"

namespace tenure::test {
namespace {

using Loaded = InScratch<CudaTest>;
using Names = std::vector<std::string>;

/// For kernels that the simulated driver has no host build of.
class OnGpu : public Loaded {
 protected:
  void SetUp() override {
    Loaded::SetUp();
    if (simulator() != nullptr) GTEST_SKIP() << "needs a GPU";
  }
};

TEST_F(Loaded, CodeRunsFromEachFormatAndAfterSaving) {
  const Buffer to = ints({0, 0});
  int value = 0;
  for (const Format format : {Format::cubin, Format::ptx}) {
    const Code code = compile(Source::cuda(assign_cu), {.target = device, .format = format});
    code.save("saved");
    for (const Code& each : {code, Code::from_file("saved", device)}) {
      stream.launch(each.kernel<void(int*, int, int)>("assign"), {}, to, ++value, 2);
      EXPECT_EQ(read(to), (Ints{value, value}));
      EXPECT_EQ(each.library().owner(), each.library(device).owner());
      EXPECT_EQ(each.library().kernel_names(), Names{"assign"});
    }
  }
}

TEST_F(Loaded, ADeviceMeansItsVariantOnlyForCodeThatNeedsIt) {
  if (device.properties().architecture != 90) GTEST_SKIP() << "needs compute capability 9.0";
  const Source source = Source::cuda(wgmma_cu);
  const CompileOptions ptx{.target = device, .format = Format::ptx};
  EXPECT_TRUE(has(compile(source, ptx), ".target sm_90a"));
  EXPECT_TRUE(has(compile(Source::cuda(assign_cu), ptx), ".target sm_90\n"));
  const Code code = compile(source, {.target = device});
  const CacheStatistics before = cache_statistics();
  EXPECT_EQ(text_of(compile(source, {.target = device})), text_of(code));
  EXPECT_EQ(cache_statistics().misses, before.misses);
  EXPECT_TRUE(refuses<CompileError>([&] { return compile(source, to_cubin); }, {"sm_90a"}));

  std::vector<Code> all{code};
  const LeakyLinker unchecked;
  for (const Format format : {Format::cubin, Format::ptx, Format::ltoir}) {
    all.push_back(link({compile(source, {.target = device, .format = format, .relocatable = true})},
                       {.target = device}));
  }
  for (const Code& each : all) {
    EXPECT_EQ(each.kernel_names(), Names{"fence"});
    EXPECT_TRUE(each.library());
    if (simulator() != nullptr) continue;
    const Buffer to = ints({0});
    stream.launch(each.kernel("fence"), {.block = 128}, to);
    EXPECT_EQ(read(to), Ints{7321});
  }
}

TEST_F(OnGpu, NvvmIrLaunchesAKernel) {
  const LeakyLinker unchecked;
  for (const Format format : {Format::cubin, Format::ptx}) {
    const Buffer to = ints({0});
    const Code code = compile(Source::nvvm(launches_ll), {.target = device, .format = format});
    stream.launch(code.kernel("parent"), {}, to);
    EXPECT_EQ(read(to), Ints{7321});
  }
}

TEST_F(Loaded, CountsParametersWithoutACallThatFails) {
  if (simulator() == nullptr) GTEST_SKIP() << "needs the simulated driver";
  for (const Format format : {Format::cubin, Format::ptx}) {
    const Code code = compile(Source::cuda(assign_cu + "extern \"C\" __global__ void nothing() {}"),
                              {.target = device, .format = format});
    const long before = simulator()->calls("cuFuncGetParamInfo");
    (void)code.kernel("assign");
    (void)code.kernel("nothing");
    EXPECT_EQ(simulator()->calls("cuFuncGetParamInfo") - before, 3);
  }
}

TEST_F(Loaded, RefusesWhatTheDeviceCannotRunNamingBothSides) {
  const auto load = [&](const std::string& image) { return device.load(bytes_of(image)); };
  const Source source = Source::cuda(assign_cu);
  const std::string cubin = text_of(compile(source, {.target = device}));
  std::string ptx = text_of(compile(source, {.target = device, .format = Format::ptx}));
  const int architecture = device.properties().architecture;
  const std::string other = architecture / 10 == 8 ? "sm_90" : "sm_80";

  EXPECT_TRUE(refuses([&] { return load(cubin.substr(0, cubin.size() - 1)); }, {"truncated"}));
  EXPECT_TRUE(refuses([&] { return load(ptx.substr(0, ptx.rfind('}'))); }, {"truncated"}));
  EXPECT_TRUE(refuses([&] { return load(assign_cu); }, {"not a cubin", "compile"}));
  EXPECT_TRUE(refuses([&] { return load(contents("/bin/sh")); }, {"host program"}));
  EXPECT_TRUE(refuses([&] { return load(text_of(compile(source, to_ltoir))); }, {"link it"}));
  EXPECT_TRUE(refuses([&] { return compile(source, {.target = other}).library(device); },
                      {other, text("sm_{}", architecture)}));
  const int driver = device.properties().driver_version;
  ptx.replace(ptx.find(".version "), 12, ".version 20.1");
  EXPECT_TRUE(refuses<Unavailable>(
      [&] { return load(ptx); },
      {"PTX 20.1", "CUDA 24.1", text("CUDA {}.{}", driver / 1000, driver % 1000 / 10), "cubin"}));
}

TEST_F(Loaded, AGlobalHoldsItsLibrary) {
  Code code = compile(Source::cuda("namespace ns { __device__ int table[4]; }" + assign_cu),
                      {.target = device, .names = {"&ns::table"}});
  const Probe library;
  library.watch(code.library());
  Buffer table = code.global("&ns::table");
  EXPECT_EQ(table.size(), 4 * sizeof(int));
  EXPECT_EQ(table.place(), device.place());
  EXPECT_EQ(table.native(), table.data());
  EXPECT_TRUE(refuses([&] { return code.global("absent"); }, {"'absent'"}));
  code = {};
  EXPECT_TRUE(library.held());

  const Buffer result = device.pinned_memory().allocate(table.size());
  Gate gate(stream);
  stream.launch(kernel("assign"), {}, table, 7, 3);
  stream.copy(result, table);
  table = {};
  EXPECT_TRUE(library.held());
  gate.open();
  stream.synchronize();
  EXPECT_TRUE(std::ranges::equal(result.values<int>(), Ints{7, 7, 7, 0}));
  EXPECT_TRUE(library.released());
}

TEST_F(Loaded, OccupancyFallsWithSharedMemoryAndGivesALaunch) {
  const Kernel assign = kernel("assign").typed<void(int*, int, int)>();
  const std::size_t most = device.properties().shared_bytes_per_block;
  EXPECT_EQ(assign.attributes().max_block_threads, 1024);
  EXPECT_GT(assign.blocks_per_multiprocessor(128), 1);
  EXPECT_EQ(assign.blocks_per_multiprocessor(128, most), 1);
  EXPECT_EQ(assign.blocks_per_multiprocessor(128, most + 1), 0);
  EXPECT_EQ(assign.blocks_per_multiprocessor(2048), 0);
  EXPECT_TRUE(refuses([&] { return assign.blocks_per_multiprocessor(0); }, {"block_threads"}));

  const LaunchOptions full = assign.full_occupancy();
  EXPECT_EQ(full.grid.x, device.properties().multiprocessors *
                             assign.blocks_per_multiprocessor(static_cast<int>(full.block.x)));
  const Buffer to = ints({0, 0});
  stream.launch(assign, full, to, 5, 2);
  EXPECT_EQ(read(to), (Ints{5, 5}));
}

TEST_F(OnGpu, ATemplatedCubReductionSums) {
  const Kernel sum =
      compile(Source::cuda(block_sum_cu), {.target = device, .names = {"block_sum<int, 128>"}})
          .kernel<void(const int*, int*)>("block_sum<int, 128>");
  Ints values(128);
  for (int i = 0; i < 128; ++i) values[i] = i;
  const Buffer total = ints({0});
  stream.launch(sum, {.block = 128}, ints(values), total);
  EXPECT_EQ(read(total), Ints{127 * 64});
  const KernelAttributes attributes = sum.attributes();
  EXPECT_GT(attributes.registers, 0);
  EXPECT_GT(attributes.static_shared_bytes, 0U);
  EXPECT_EQ(attributes.architecture, device.properties().architecture);
}

TEST_F(OnGpu, AnNvvmKernelCallsLibdevice) {
  const Source source = Source::nvvm(root_ll);
  for (const Code& code :
       {compile(source, {.target = device}),
        compile(source, {.target = device, .format = Format::ptx}),
        link({compile(source, {.target = device, .format = Format::ltoir})}, {.target = device})}) {
    const Buffer value = ints({std::bit_cast<int>(27.0F)});
    stream.launch(code.kernel("root"), {}, value);
    EXPECT_FLOAT_EQ(std::bit_cast<float>(read(value)[0]), 4.0F);
  }
}

TEST_F(OnGpu, ACppKernelIsOptimisedWithAnNvvmFunction) {
  const CompileOptions parts{.target = device, .format = Format::ltoir};
  const Code linked =
      link({compile(Source::cuda(calls_twice_cu), parts), compile(Source::nvvm(twice_ll), parts)},
           {.target = device});
  const Buffer values = ints({1, 2, 3});
  stream.launch(linked.kernel("apply"), {.block = 3}, values);
  EXPECT_EQ(read(values), (Ints{2, 4, 6}));
}

TEST_F(OnGpu, KernelsSeeConstantAndManagedGlobalsAndLargeParameters) {
  const Code code = compile(Source::cuda(R"(
    struct Large { int values[2000]; };
    __constant__ int factor;
    __managed__ int result = 1;
    extern "C" __global__ void run(int index, Large large) { result += factor * large.values[index]; }
  )"),
                            {.target = device});
  std::array<int, 2000> large{};
  large[1999] = 7;
  stream.fill(code.global("factor"), 3);
  stream.launch(code.kernel("run"), {}, 1999, large);
  stream.synchronize();
  EXPECT_EQ(code.global("result").values<int>()[0], 22);
}

}  // namespace
}  // namespace tenure::test
