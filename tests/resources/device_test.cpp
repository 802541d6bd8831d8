/// Properties, timed events, priorities, tensor maps and core-dump settings.
#include <numeric>

#include "tests/support/heap.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

using Properties = CudaTest;

TEST_F(Properties, AgreeWithTheDriver) {
  const DeviceProperties& gpu = device.properties();
  EXPECT_FALSE(gpu.name.empty());
  EXPECT_EQ(gpu.pci_address.size(), std::string("00000000:00:00.0").size()) << gpu.pci_address;
  EXPECT_EQ(gpu.warp_size, 32);
  EXPECT_EQ(gpu.max_block_threads, 1024);
  EXPECT_GE(gpu.threads_per_multiprocessor, gpu.max_block_threads);
  EXPECT_GE(gpu.shared_bytes_per_multiprocessor, gpu.shared_bytes_per_block);
  EXPECT_EQ(gpu.has_clusters, gpu.architecture >= 90);
  EXPECT_GE(gpu.driver_version, 13000);
  EXPECT_EQ(gpu.multiprocessors, device.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  EXPECT_GT(device.free_bytes(), 0U);
  EXPECT_LE(device.free_bytes(), gpu.memory_bytes);
  EXPECT_TRUE(refuses([&] { return device.attribute(-3); }, {"-3", "CUdevice_attribute"}));
  EXPECT_TRUE(refuses([&] { return Device::host().attribute(1); }, {"GPU"}));
  EXPECT_LE(Device::host().free_bytes(), Device::host().properties().memory_bytes);
}

using Timing = CudaTest;

TEST_F(Timing, MeasuresTheWorkBetweenTwoEvents) {
  for (const Stream& queue : {stream, Device::host().create_stream()}) {
    const auto begun = std::chrono::steady_clock::now();
    const Event start = queue.record({.timed = true});
    start.synchronize();
    Gate gate(queue);
    const Event end = queue.record({.timed = true});
    std::this_thread::sleep_for(20ms);
    EXPECT_FALSE(end.done());
    EXPECT_TRUE(refuses([&] { return end.since(start); }, {"done"}));
    gate.open();
    end.synchronize();
    EXPECT_GE(end.since(start), 19ms);
    EXPECT_LE(end.since(start), std::chrono::steady_clock::now() - begun + 1ms);

    const Event untimed = queue.record();
    untimed.synchronize();
    EXPECT_TRUE(refuses([&] { return untimed.since(start); }, {"timed"}));
    EXPECT_TRUE(refuses([&] { return queue.device().create_event({.timed = true}).since(start); },
                        {"recorded"}));
  }
}

TEST_F(Timing, RefusesEventsOfTwoDevices) {
  const Event here = stream.record({.timed = true});
  const Event there = Device::host().create_stream().record({.timed = true});
  EXPECT_TRUE(refuses([&] { return here.since(there); }, {"host", "cuda:0"}));
}

using Priorities = CudaTest;

TEST_F(Priorities, ReachTheDriverAndAreClamped) {
  if (driver_symbol("cuStreamGetPriority") == nullptr) GTEST_SKIP() << "the driver keeps none";
  const auto given = [&](int asked) {
    const Stream made = device.create_stream({.priority = asked});
    int priority = 99;
    made.enqueue({}, [&](void* queue) {
      RAW(cuStreamGetPriority, static_cast<CUstream>(queue), &priority);
    });
    return priority;
  };
  const int most_urgent = device.properties().most_urgent_priority;
  ASSERT_LT(most_urgent, 0);
  EXPECT_EQ(given(0), 0);
  EXPECT_EQ(given(-1), -1);
  EXPECT_EQ(given(-1000), most_urgent);
  EXPECT_EQ(given(1000), 0);
}

class TensorMaps : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (device && device.properties().architecture < 90) GTEST_SKIP() << "needs sm_90";
  }

  /// 16 rows of 32, counting from zero.
  [[nodiscard]] Tensor matrix() const {
    Ints values(16 * 32);
    std::iota(values.begin(), values.end(), 0);
    return ints(values).view({16, 32}, dtype::int32);
  }
};

constexpr const char* load_tile = R"(
struct alignas(128) Map { unsigned long long opaque[16]; };

extern "C" __global__ void load_tile(const __grid_constant__ Map map, int row, int column, int* to) {
  __shared__ alignas(128) int tile[2 * 4];
  __shared__ alignas(8) unsigned long long barrier;
  const unsigned at = unsigned(__cvta_generic_to_shared(&barrier));
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(at) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(at), "r"(unsigned(sizeof tile)) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               :: "r"(unsigned(__cvta_generic_to_shared(tile))), "l"(&map), "r"(column), "r"(row),
                  "r"(at) : "memory");
  unsigned done = 0;
  for (int tries = 0; !done && tries < 100000; ++tries) {
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0;"
                 " selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(at) : "memory");
  }
  for (int i = 0; i < 2 * 4; ++i) to[i] = done ? tile[i] : -1;
})";

TEST_F(TensorMaps, LoadATileOfAViewThatOnlyTheMapHolds) {
  const Code code = compile(Source::cuda(load_tile), {.target = device});
  if (simulator() != nullptr) GTEST_SKIP() << "the kernel compiles, but only a GPU can run it";
  const Kernel load = code.kernel("load_tile");
  const Probe probe;
  const Buffer inside = ints(Ints(8));
  const Buffer at_the_edge = ints(Ints(8));
  TensorMap map(device, probe.watch(matrix()).slice(0, 2, 8).slice(1, 8, 20), {.box = {2, 4}});
  Gate gate(stream);
  stream.launch(load, {}, map, 1, 4, inside);
  stream.launch(load, {}, map, 5, 8, at_the_edge);
  map = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(read(inside), (Ints{108, 109, 110, 111, 140, 141, 142, 143}));
  EXPECT_EQ(read(at_the_edge), (Ints{240, 241, 242, 243, 0, 0, 0, 0}));
  EXPECT_TRUE(probe.released());
}

/// Binds a map as a struct of the user's would, for a kernel that the simulated driver has.
struct SizeOfMap {
  TensorMap map;
};

int to_kernel_argument(const SizeOfMap& of, Binder& bind) {
  return static_cast<int>(to_kernel_argument(of.map, bind).bytes.size());
}

TEST_F(TensorMaps, HoldTheirTensorFromInsideAStruct) {
  static_assert(KernelArgument<TensorMap> && sizeof(TensorMap::Descriptor) == sizeof(CUtensorMap) &&
                alignof(TensorMap::Descriptor) == alignof(CUtensorMap));
  const Probe probe;
  const Buffer size = ints({0});
  SizeOfMap argument{TensorMap(device, probe.watch(matrix()), {.box = {2, 4}})};
  Gate gate(stream);
  stream.launch(kernel("assign"), {}, size, argument, 1);
  argument = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(read(size), Ints{128});
  EXPECT_TRUE(probe.released());
}

TEST_F(TensorMaps, AcceptEveryOptionAndNameWhatIsWrong) {
  const Tensor whole = matrix();
  const auto make = [&](const Tensor& tensor, const TensorMapOptions& options) {
    return [=, this] { return TensorMap(device, tensor, options); };
  };
  EXPECT_TRUE(make(whole.reinterpret(dtype::float16), {.box = {4, 32},
                                                       .steps = {2, 1},
                                                       .swizzle_bytes = 64,
                                                       .l2_fetch_bytes = 128,
                                                       .fill_with_nan = true})());
  EXPECT_TRUE(make(whole.reinterpret(dtype::int8).select(0, 1), {.box = {16}})());
  EXPECT_TRUE(make(whole.reshape({2, 2, 4, 1, 32}), {.box = {1, 1, 2, 1, 8}})());

  const TensorMapOptions tile{.box = {2, 4}};
  EXPECT_TRUE(refuses(make(whole.permute({1, 0}), tile), {"strides are [1, 32]"}));
  EXPECT_TRUE(refuses(make(whole.slice(0, {}, {}, -1), tile), {"strides"}));
  EXPECT_TRUE(refuses(make(whole.reshape({256, 2}), tile), {"strides", "pad"}));
  EXPECT_TRUE(refuses(make(whole.slice(1, 1, 9), tile), {"aligned"}));
  EXPECT_TRUE(refuses(make(whole.slice(0, 0, 0), tile), {"shape is [0, 32]"}));
  EXPECT_TRUE(refuses(make(whole.reinterpret(dtype::complex128), tile), {"complex128"}));
  EXPECT_TRUE(refuses(make(whole, {}), {"box", "2 axes"}));
  EXPECT_TRUE(refuses(make(whole, {.box = {2, 3}}), {"box is [2, 3]"}));
  EXPECT_TRUE(refuses(make(whole, {.box = {257, 4}}), {"256"}));
  EXPECT_TRUE(refuses(make(whole, {.box = {2, 4}, .steps = {1, 2}}), {"steps"}));
  EXPECT_TRUE(refuses(make(whole, {.box = {2, 16}, .swizzle_bytes = 32}), {"swizzle", "64 bytes"}));
  EXPECT_TRUE(refuses(make(whole, {.box = {2, 4}, .l2_fetch_bytes = 3}), {"l2_fetch_bytes"}));
  EXPECT_TRUE(refuses(make(whole, {.box = {2, 4}, .fill_with_nan = true}), {"int32"}));
  EXPECT_TRUE(refuses(make(Device::host().memory().empty({2, 4}, dtype::int32), tile), {"reach"}));
  EXPECT_TRUE(refuses(make(Tensor(), tile), {"empty"}));
}

/// On a GPU no test here turns dumping on.
using CoreDumps = CudaTest;

TEST_F(CoreDumps, ANameSetFromATemporaryIsReadBackManyTimes) {
  for (const Device& scope : {Device(), device}) {
    SCOPED_TRACE(scope ? "device" : "process");
    const CoreDumpSettings before = core_dump_settings(scope);
    for (const std::size_t length : {1023, 3, 40}) {
      set_core_dump_settings({.file = std::string(length, 'f')}, scope);
      EXPECT_EQ(core_dump_settings(scope).file, std::string(length, 'f'));
    }
    const std::size_t heap = heap_bytes();
    // The simulated driver is slow, and the sanitizers find a leak in one round.
    const int rounds = scope || simulator() == nullptr ? 10'000 : 100;
    int wrong = 0;
    for (int round = 0; round < rounds; ++round) {
      const CoreDumpSettings now = core_dump_settings(scope);
      wrong += now.file != std::string(40, 'f') || now.pipe != before.pipe ||
               now.flags != before.flags || now.on_exception != before.on_exception ||
               now.on_user_trigger != before.on_user_trigger;
    }
    EXPECT_EQ(wrong, 0);
    EXPECT_LT(heap_bytes(), heap + 64'000);
    set_core_dump_settings({.file = before.file}, scope);
  }
}

TEST_F(CoreDumps, SettingOneFieldLeavesTheOthers) {
  const CoreDumpSettings before = core_dump_settings();
  set_core_dump_settings({.pipe = "a pipe", .flags = CU_COREDUMP_SKIP_SHARED_MEMORY});
  CoreDumpSettings now = core_dump_settings();
  EXPECT_EQ(now.pipe, "a pipe");
  EXPECT_EQ(now.flags, CU_COREDUMP_SKIP_SHARED_MEMORY);
  EXPECT_EQ(now.file, before.file);
  set_core_dump_settings({.pipe = before.pipe, .flags = before.flags});
  if (simulator() == nullptr) return;
  set_core_dump_settings({.on_exception = true, .on_user_trigger = true});
  now = core_dump_settings();
  EXPECT_TRUE(now.on_exception == true && now.on_user_trigger == true);
  EXPECT_EQ(core_dump_settings(device).on_exception, false);
  set_core_dump_settings(before);
}

TEST_F(CoreDumps, ABadFieldChangesNothing) {
  const CoreDumpSettings before = core_dump_settings();
  const auto set = [](const CoreDumpSettings& settings, const Device& scope = {}) {
    return [=] { set_core_dump_settings(settings, scope); };
  };
  EXPECT_TRUE(refuses(set({.file = "new", .pipe = std::string(1024, 'p')}), {"pipe", "1023"}));
  EXPECT_TRUE(refuses(set({.file = std::string("a\0b", 3)}), {"file", "NUL"}));
  EXPECT_TRUE(refuses(set({.pipe = "p"}, device), {"process"}));
  EXPECT_TRUE(refuses(set({}, Device::host()), {"host"}));
  EXPECT_EQ(core_dump_settings().file, before.file);
}

}  // namespace
}  // namespace tenure::test
