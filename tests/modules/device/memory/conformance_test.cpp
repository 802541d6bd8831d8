/// What every memory resource promises, whoever wrote it.
#include <ostream>
#include <random>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

/// A user's allocator: raw driver memory, whose release stalls the device.
class RawMemory final : public Allocator {
 public:
  explicit RawMemory(const Device& device)
      : Allocator({.place = device, .release = Release::when_idle, .keeps_alive = device}),
        context_(device.native<CUcontext>()) {}

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    CUdeviceptr memory = 0;
    in_context([&] { RAW(cuMemAlloc, &memory, bytes); });
    used_ += bytes;
    return reinterpret_cast<void*>(memory);  // NOLINT(performance-no-int-to-ptr)
  }

  void deallocate(void* data, std::size_t bytes, void* /*stream*/) override {
    in_context([&] { RAW(cuMemFree, reinterpret_cast<CUdeviceptr>(data)); });
    used_ -= bytes;
  }

  MemoryStatistics statistics() override {
    return {.used_bytes = used_, .reserved_bytes = used_, .peak_reserved_bytes = used_};
  }

 private:
  void in_context(const std::function<void()>& action) const {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUcontext popped = nullptr;
    RAW(cuCtxPushCurrent, context_);
    RAW(cuThreadExchangeStreamCaptureMode, &mode);
    action();
    RAW(cuThreadExchangeStreamCaptureMode, &mode);
    RAW(cuCtxPopCurrent, &popped);
  }

  CUcontext context_;
  std::atomic<std::size_t> used_{0};
};

/// Another: it draws on a stream-ordered resource, in the same order.
class Forwarder final : public Allocator {
 public:
  explicit Forwarder(const MemoryResource& from)
      : Allocator({.place = from.place(), .release = Release::in_order, .keeps_alive = from}) {}

  void* allocate(std::size_t bytes, void* stream) override {
    return upstream().allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, void* stream) override {
    upstream().deallocate(data, bytes, stream);
  }
  void trim(std::size_t keep) override { upstream().trim(keep); }
  MemoryStatistics statistics() override { return upstream().statistics(); }

 private:
  Allocator& upstream() { return *static_cast<Allocator*>(origin()); }
};

struct Subject {
  const char* name;
  MemoryResource (*make)(const Device&);
  /// The device does not keep it, so it goes with its last handle.
  bool created = false;
  /// For each thread. Mapping memory can take a GPU's driver a tenth of a second.
  int rounds = 24;

  friend std::ostream& operator<<(std::ostream& to, const Subject& subject) {
    return to << subject.name;
  }
};

const std::array subjects{
    Subject{"host", [](const Device&) { return Device::host().memory(); }},
    Subject{"default_pool", [](const Device& gpu) { return gpu.memory(); }},
    Subject{"pinned", [](const Device& gpu) { return gpu.pinned_memory(); }},
    Subject{"plain", [](const Device& gpu) { return gpu.plain_memory(); }},
    Subject{"managed", [](const Device& gpu) { return gpu.managed_memory(); }},
    Subject{"own_pool", [](const Device& gpu) { return gpu.create_pool(); }, true},
    Subject{"virtual", [](const Device& gpu) { return gpu.create_virtual_memory(8 << 20); }, true,
            3},
    Subject{"users_raw",
            [](const Device& gpu) { return MemoryResource(make_owner<RawMemory>(gpu)); }, true},
    Subject{
        "users_ordered",
        [](const Device& gpu) { return MemoryResource(make_owner<Forwarder>(gpu.create_pool())); },
        true}};

class EveryResource : public CudaTest, public testing::WithParamInterface<Subject> {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    resource = GetParam().make(device);
    home = resource.place().space == Space::host ? Device::host() : device;
    queue = home.create_stream();
  }

  void TearDown() override {
    resource = {};
    queue = {};
    home = {};
    CudaTest::TearDown();
  }

  [[nodiscard]] bool holds(const Stream& on, const Buffer& buffer, std::uint8_t value) const {
    const Buffer copy = home.pinned_memory().allocate(buffer.size());
    on.copy(copy, buffer);
    on.synchronize();
    return std::ranges::all_of(copy.values<const std::uint8_t>(),
                               [&](std::uint8_t byte) { return byte == value; });
  }

  [[nodiscard]] bool comes_back_to(std::size_t used) const {
    return eventually([&] {
      synchronize();
      resource.trim(unlimited);
      return resource.statistics().used_bytes == used;
    });
  }

  MemoryResource resource;
  Device home;
  Stream queue;
};

TEST_P(EveryResource, GivesAlignedSeparateMemoryOfTheSizeAsked) {
  std::vector<Buffer> buffers;
  for (const std::size_t bytes : {1, 255, 256, 4097, 100'003}) {
    for (const Buffer& buffer : {resource.allocate(bytes), queue.allocate(bytes, resource)}) {
      EXPECT_EQ(buffer.size(), bytes);
      EXPECT_EQ(buffer.place(), resource.place());
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 256, 0U);
      queue.fill(buffer, static_cast<std::uint8_t>(buffers.size()));
      buffers.push_back(buffer);
    }
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    EXPECT_TRUE(holds(queue, buffers[i], static_cast<std::uint8_t>(i))) << i;
  }
}

TEST_P(EveryResource, TakesZeroBytesAndRefusesANegativeSize) {
  const Buffer none = queue.allocate(0, resource);
  EXPECT_TRUE(none);
  EXPECT_EQ(none.size(), 0U);
  EXPECT_EQ(resource.empty({3, 0}, dtype::float32).size(), 0);
  EXPECT_TRUE(refuses<OutOfMemory>([&] { return resource.allocate(SIZE_MAX); }, {"negative"}));
}

TEST_P(EveryResource, KeepsADroppedSubbufferUntilAnotherStreamHasReadIt) {
  const Probe probe;
  // Not pinned: the driver makes a copy from host memory to host memory at once.
  const Buffer result = home.memory().allocate(64);
  const Stream reader = home.create_stream();
  Buffer part = probe.watch(queue.allocate(1024, resource)).subbuffer(512, 64);
  queue.fill(part, std::uint8_t{7});
  queue.synchronize();
  Gate gate(reader);
  reader.copy(result, part);
  part = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  reader.synchronize();
  EXPECT_TRUE(holds(reader, result, 7));
  EXPECT_TRUE(probe.released());
}

TEST_P(EveryResource, OutlivesItsBuffers) {
  const Probe probe;
  if (GetParam().created) probe.watch(resource);
  Buffer buffer = queue.allocate(64, resource);
  resource = {};
  EXPECT_TRUE(probe.held());
  queue.fill(buffer, std::uint8_t{9});
  EXPECT_TRUE(holds(queue, buffer, 9));
  buffer = {};
  EXPECT_TRUE(!GetParam().created || probe.released());
}

TEST_P(EveryResource, CountsWhatIsInUseAndTrimsTheRest) {
  constexpr std::size_t bytes = 1 << 20;
  synchronize();
  resource.trim();
  const MemoryStatistics before = resource.statistics();
  Buffer buffer = resource.allocate(bytes);
  const MemoryStatistics during = resource.statistics();
  EXPECT_GE(during.used_bytes, before.used_bytes + bytes);
  EXPECT_GE(during.reserved_bytes, during.used_bytes);
  EXPECT_GE(during.peak_reserved_bytes, during.reserved_bytes);
  buffer = {};
  EXPECT_TRUE(comes_back_to(before.used_bytes));
  resource.trim();
  EXPECT_LE(resource.statistics().reserved_bytes, before.reserved_bytes);
}

long stalling_calls() {
  return driver_calls(TENURE_SYMBOL(cuMemFree)) + driver_calls("cuMemFreeHost");
}

// On a GPU a call that stalls would wait at the gate, and so would the other thread.
TEST_P(EveryResource, ReleasesNothingThatStallsWhileTheDeviceIsBusy) {
  const Probe probe;
  if (GetParam().created) probe.watch(resource);
  Buffer buffer = probe.watch(resource.allocate(4096));
  const Kernel nothing = kernel("nothing");
  const Stream busy = device.create_stream();
  stream.launch(nothing, {});
  synchronize();
  const long before = stalling_calls();
  Gate gate(busy);
  buffer = {};
  resource = {};
  settle();
  std::jthread([&] {
    stream.launch(nothing, {});
    stream.synchronize();
  }).join();
  EXPECT_FALSE(busy.done());
  EXPECT_EQ(stalling_calls(), before);
  gate.open();
  EXPECT_TRUE(eventually([&] { return probe.releases() == (GetParam().created ? 2 : 1); }));
}

TEST_P(EveryResource, LeavesAnotherLibrarysCaptureIntact) {
  const Current current(device);
  CUstream capturing = raw_stream();
  CUgraph graph = nullptr;
  const Stream borrowed = Stream::borrow(device, capturing);
  Buffer earlier = resource.allocate(64);
  RAW(cuStreamBeginCapture, capturing, CU_STREAM_CAPTURE_MODE_GLOBAL);
  earlier = {};
  EXPECT_EQ(resource.allocate(70'000).size(), 70'000U);
  EXPECT_EQ(borrowed.allocate(64, resource).size(), 64U);
  collect();
  RAW(cuStreamEndCapture, capturing, &graph);
  std::size_t nodes = 1;
  RAW(cuGraphGetNodes, graph, nullptr, &nodes);
  EXPECT_EQ(nodes, 0U);
  RAW(cuGraphDestroy, graph);
  RAW(cuStreamDestroy, capturing);
}

TEST_P(EveryResource, ServesThreadsWithoutSharingAByte) {
  synchronize();
  resource.trim(unlimited);
  const std::size_t before = resource.statistics().used_bytes;
  std::atomic<int> wrong{0};
  {
    std::vector<std::jthread> threads;
    for (std::uint8_t id = 1; id <= 4; ++id) {
      threads.emplace_back([&, id] {
        std::mt19937 random(id);
        const Stream own = home.create_stream();
        std::array<Buffer, 3> kept;
        for (int round = 0; round < GetParam().rounds; ++round) {
          Buffer& slot = kept[random() % kept.size()];
          if (slot && !holds(own, slot, id)) ++wrong;
          const std::size_t bytes = 1 + random() % 3000;
          slot = random() % 2 == 0 ? resource.allocate(bytes) : own.allocate(bytes, resource);
          own.fill(slot, id);
        }
        for (const Buffer& slot : kept) wrong += slot && !holds(own, slot, id) ? 1 : 0;
      });
    }
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_TRUE(comes_back_to(before));
}

INSTANTIATE_TEST_SUITE_P(Memory, EveryResource, testing::ValuesIn(subjects),
                         [](const auto& subject) { return subject.param.name; });

}  // namespace
}  // namespace tenure::test
