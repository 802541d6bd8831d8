/// Raw pointers, from `malloc` or registered, in every kind of command.
#include "tests/modules/c/pointers.hpp"

namespace tenure::test {
namespace {

using Pointers = WithPointers<CudaTest>;
using CheckedPointers = WithPointers<CheckedTest>;

void copy_word(CUstream native, int* to, const int* from) {
  if (from == nullptr) return;
  RAW(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from),
      sizeof(int), native);
}

void copy_job(CUstream native, Job job) { copy_word(native, job.to, job.from); }

TEST_F(Pointers, EveryCommandKeepsFreedMemoryUntilItsWorkHasEnded) {
  const cu::Stream side = gpu.create_stream();
  const std::vector<std::function<void(int*, int*)>> commands{
      [&](int* to, int* from) { side.launch(add, {1, 1}, to, from + 1, 1); },
      [&](int* to, int* from) { side.launch(add, {1, 1}, to, cu::reads(from + 1), 1); },
      [&](int* to, int* from) { side.launch(add, {1, 1}, to, cu::as_is(from + 1), 1); },
      [&](int* to, int* from) { side.launch(scale, {1, 1}, Job{from + 1, to, 1}); },
      [&](int* to, int* from) { side.launch(scale, {1, 1}, cu::as_is(Job{from + 1, to, 1})); },
      [&](int* to, int* from) { side.invoke(copy_word, to, from + 1); },
      [&](int* to, int* from) { side.invoke(copy_job, Job{from + 1, to, 1}); },
      [&](int* to, int* from) { side.copy(to, from + 1, 1); },
      [&](int* to, int* from) { side.fill(from, 7, 1), side.fill(to, 7, 1); },
      [&](int* to, int* from) {
        side.enqueue({cu::writes(to), cu::reads(from)},
                     [&](void* native) { copy_word(static_cast<CUstream>(native), to, from + 1); });
      }};
  for (const auto& command : commands) {
    SCOPED_TRACE(&command - commands.data());
    const Probe probe;
    int* const to = upload({0});
    int* const from = watch(probe, upload({1, 7}));
    Gate gate(from_c<Stream>(side.get()));
    command(to, from);
    cu::free(from);
    int* const next = queue.malloc<int>(2);
    EXPECT_NE(next, from);
    cu::free(next);
    EXPECT_TRUE(probe.held());
    gate.open();
    side.synchronize();
    EXPECT_EQ(download(to, 1), Ints{7});
    EXPECT_TRUE(probe.released());
  }
}

TEST_F(Pointers, AreReplayedInBatchesAndRetainedByGraphs) {
  const Probe probe;
  int* const sums = upload({0, 0});
  int* const terms = watch(probe, upload({1, 10, 100, 1000}));
  for (int turn = 0; turn < 4; ++turn) {
    cu::batch(queue, [&] {
      queue.launch(add, {1, 1}, sums, terms + turn, 1);
      queue.invoke(copy_word, sums + 1, sums);
      queue.launch(scale, {1, 1}, Job{sums + 1, sums + 1, 2});
    });
  }
  EXPECT_EQ(download(sums, 2), (Ints{1111, 2222}));
  EXPECT_GE(queue.batch_statistics().replayed, 3U);

  cu::Executable replay = cu::capture(queue, [&] {
                            queue.launch(scale, {1, 1}, Job{terms + 3, sums, 3});
                          }).instantiate();
  cu::free(terms);
  EXPECT_TRUE(probe.held());
  queue.launch(std::exchange(replay, {}));
  EXPECT_EQ(download(sums, 1), Ints{3000});
  EXPECT_TRUE(probe.released());
}

TEST_F(Pointers, AreOrderedAsTheirWholeAllocationsAre) {
  const cu::Stream first = gpu.create_stream({.ordered = true});
  const cu::Stream second = gpu.create_stream({.ordered = true});
  int* const x = upload({1, 2});
  int* const y = upload({0});
  int* const z = upload({0});
  Gate gate(from_c<Stream>(first.get()));
  first.launch(add, {1, 1}, y, x + 1, 1);
  second.launch(scale, {1, 1}, Job{x, z, 5});  // Readers do not wait for readers.
  second.synchronize();
  second.fill(x, 9, 1);
  settle();
  EXPECT_FALSE(second.done());
  gate.open();
  cu::synchronize();
  EXPECT_EQ(download(y, 1), Ints{2});
}

TEST_F(Pointers, AnUnknownOrFreedOneIsRefusedByName) {
  int* const known = upload({1, 2});
  const Buffer handle = ints({5});
  int* const unknown = handle.native<int*>();
  int* const freed = queue.malloc<int>(n);
  cu::free(freed);
  for (const auto& [bad, cause] :
       {std::pair(unknown, "register"), {freed + 1, "which has been freed"}}) {
    const auto refused = [&](const auto& action, const char* name) {
      return refuses<cu::Error>(action, {name, cause});
    };
    EXPECT_TRUE(refused([&] { queue.launch(add, {1, 1}, known, bad, 1); }, "'add': argument 1"));
    EXPECT_TRUE(refused([&] { queue.invoke(copy_word, bad, known); }, "invoke: argument 0"));
    EXPECT_TRUE(refused([&] { queue.copy(bad, known, 1); }, "copy: the destination"));
    EXPECT_TRUE(refused([&] { queue.copy(known, bad, 1); }, "copy: the source"));
    EXPECT_TRUE(refused([&] { queue.zero(bad, 1); }, "fill: the destination"));
    EXPECT_TRUE(refused([&] { (void)cu::buffer_of(bad); }, "pointer's memory"));
  }
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(scale, {1, 1}, Job{freed, known, 1}); },
                                 {"'scale': argument 0 holds", "freed"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::free(freed); }, {"freed already"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::free(known + 1); }, {"4 bytes into"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::free(unknown); }, {"neither"}));
  cu::free(nullptr);

  queue.launch(add, {1, 1}, known, cu::unmanaged(unknown), 1);
  queue.copy(known + 1, cu::unmanaged(unknown), 1);
  queue.launch(add, {1, 1}, NULL, 0, 0);  // NOLINT(modernize-use-nullptr)
  queue.invoke(copy_word, known, NULL);   // NOLINT(modernize-use-nullptr)
  EXPECT_EQ(download(known, 2), (Ints{6, 5}));
}

TEST_F(Pointers, AFreedAddressThatAHandleHasTakenMayBeInAStruct) {
  int* const to = upload({0});
  int* const freed = queue.malloc<int>(n);
  cu::free(freed);
  const cu::Buffer reused = queue.allocate(n * sizeof(int));
  ASSERT_EQ(reused.data(), freed);
  queue.fill(reused, 4);
  queue.launch(scale, {.retain = reused}, Job{reused.native<int*>(), to, 2});
  EXPECT_EQ(download(to, 1), Ints{8});
}

TEST_F(Pointers, TheAddressPastTheEndBelongsToItsAllocation) {
  const cu::Stream side = gpu.create_stream();
  const Probe ended;
  const Probe first_half;
  int* const padded = watch(ended, upload(Ints(256)));
  const Buffer both = ints({1, 2, 3});
  int* const halves = both.native<int*>();
  cu::register_memory(gpu, halves, 1, [&](int*) { first_half.count(); });
  cu::register_memory(gpu, halves + 1, 1);
  Gate gate(from_c<Stream>(side.get()));
  side.launch(add, {1, 1}, padded + 256, halves + 2, 0);
  EXPECT_TRUE(
      refuses<cu::Error>([&] { side.launch(assign, {}, padded + 257, 0, 0); }, {"argument 0"}));
  cu::free(padded);
  EXPECT_TRUE(ended.held());

  // Where two allocations touch, the address may be of either.
  cu::Executable replay =
      cu::capture(queue, [&] { queue.launch(assign, {}, halves + 1, 0, 0); }).instantiate();
  cu::free(halves + 1);
  EXPECT_TRUE(refuses<cu::Error>([&] { side.launch(assign, {}, halves + 1, 0, 0); }, {"freed"}));
  cu::free(halves);
  gate.open();
  cu::synchronize();
  EXPECT_TRUE(ended.released());
  EXPECT_TRUE(first_half.held());
  replay = {};
  EXPECT_TRUE(first_half.released());
}

TEST_F(Pointers, RegisteredMemoryIsReleasedOnceAfterItsLastUse) {
  const Probe probe;
  const Current current(device);
  CUdeviceptr address = 0;
  RAW(cuMemAlloc, &address, n * sizeof(int));
  auto* const memory = reinterpret_cast<int*>(address);  // NOLINT(performance-no-int-to-ptr)
  const auto release = [&](int* pointer) {
    const Current there(device);
    RAW(cuMemFree, reinterpret_cast<CUdeviceptr>(pointer));
    probe.count();
  };
  // A registration that fails leaves the memory alone.
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::register_memory(gpu, memory, SIZE_MAX / 2, release); },
                                 {"do not fit"}));
  cu::register_memory(gpu, memory, n, release);
  EXPECT_TRUE(
      refuses<cu::Error>([&] { cu::register_memory(gpu, memory + 1, 1, release); }, {"overlap"}));
  Ints on_host(n);
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::register_memory(gpu, on_host.data(), n, release); },
                                 {"CUDA does not know"}));
  int* const sum = upload({1});
  Gate gate(stream);
  queue.fill(memory, 6, n);
  queue.launch(add, {1, 1}, sum, memory + 3, 1);
  cu::free(memory);
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::free(memory); }, {"freed already"}));
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(download(sum, 1), Ints{7});
  EXPECT_TRUE(probe.released());
}

TEST_F(Pointers, HostDataMayBeginWhereRegisteredMemoryEnds) {
  int* const x = upload({0});
  Ints host{1, 2};
  cu::register_memory(cu::Device::host(), host.data(), 1);
  queue.copy(x, &host[1], 1);
  cu::free(host.data());
  EXPECT_EQ(download(x, 1), Ints{2});
}

TEST_F(Pointers, ACopyWithRegisteredPinnedMemoryDoesNotWait) {
  int* const pinned = cu::register_memory<int>(gpu.allocate_pinned(2 * sizeof(int)));
  int* const x = upload({3, 4});
  pinned[0] = pinned[1] = 0;
  Gate gate(stream);
  queue.copy(pinned + 1, x, 1);
  EXPECT_EQ(pinned[1], 0);
  gate.open();
  queue.synchronize();
  EXPECT_EQ(Ints(pinned, pinned + 2), (Ints{0, 3}));
  cu::free(pinned);
}

TEST_F(Pointers, CopiesAndFillsTakeACountAndStayWithinTheirAllocation) {
  int* const x = upload({0, 0, 0, 0});
  const int host[] = {1, 2, 3, 4};
  const cu::Tensor tensor = queue.empty<int>({2, 2});
  queue.copy(tensor, host, n);
  queue.copy(x + 1, tensor.reshape({-1}).slice(0, 0, 4, 2), 2);
  ASSERT_EQ(tenure_memset(queue.get(), x + 3, 1, 2), TENURE_OK);
  ASSERT_EQ(tenure_memcpy(queue.get(), x, &host[3], sizeof(int)), TENURE_OK);
  queue.copy(static_cast<int*>(nullptr), x, 0);
  EXPECT_EQ(download(x, n), (Ints{4, 1, 3, 0x0101}));

  Ints other(n);
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.copy(x + 1, host, n); }, {"has 12 bytes", "16 are"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.fill(x, 0, -1); }, {"negative"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.copy(other.data(), host, n); }, {"neither side"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.copy(tensor, host, 3); }, {"slice"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.copy(queue.empty<float>({n}), x, n); }, {"of int32"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { (void)queue.malloc<int>(-1); }, {"negative"}));
  EXPECT_EQ(download(x, n), (Ints{4, 1, 3, 0x0101}));
  cu::free(queue.malloc<void>(0));
}

TEST_F(Pointers, InCAStructIsSearchedForThem) {
  const Probe probe;
  void* from = nullptr;
  ASSERT_EQ(tenure_malloc(queue.get(), sizeof(int), &from), TENURE_OK);
  queue.fill(watch(probe, static_cast<int*>(from)), 6, 1);
  const Job job{static_cast<int*>(from), upload({0}), 7};
  const tenure_argument argument{TENURE_FORM_VALUE, 0, nullptr, &job, sizeof job};
  const tenure_launch_options options{sizeof options, {1}, {1}, {}, 0, 0, 0, nullptr};
  const cu::Stream side = gpu.create_stream();
  Gate gate(from_c<Stream>(side.get()));
  ASSERT_EQ(tenure_launch(side.get(), scale.get(), &options, &argument, 1), TENURE_OK);
  ASSERT_EQ(tenure_free(from), TENURE_OK);
  EXPECT_EQ(tenure_free(from), TENURE_USAGE_ERROR);
  EXPECT_TRUE(probe.held());
  gate.open();
  side.synchronize();
  EXPECT_EQ(download(job.to, 1), Ints{42});
  EXPECT_TRUE(probe.released());
}

TEST_F(Pointers, ALaunchThatRacesWithAFreeRetainsTheMemoryOrIsRefused) {
  int* const sum = upload({0});
  std::atomic<int*> latest = upload({1});
  std::atomic<int> launched = 0;
  std::jthread launcher([&](const std::stop_token& stop) {
    const cu::Stream side = gpu.create_stream();
    while (!stop.stop_requested()) {
      try {
        side.launch(add, {1, 1}, sum, latest.load(), 1);
        if (++launched % 64 == 0) side.synchronize();
      } catch (const cu::Error& error) {
        EXPECT_TRUE(mentions(error.what(), {"argument 1", "freed"}));
      }
    }
    side.synchronize();
  });
  for (int turn = 0; turn < 300 || launched < 100; ++turn) {
    int* const next = queue.malloc<int>(1);
    queue.fill(next, 1, 1);
    queue.synchronize();
    cu::free(latest.exchange(next));
  }
  launcher = {};
  cu::free(latest);
  EXPECT_EQ(download(sum, 1), Ints{launched});
}

TEST_F(CheckedPointers, TheCheckSeesThemAlsoInStructs) {
  const cu::Stream side = gpu.create_stream();
  int* const shared = upload({1, 2});
  int* const x = upload({0, 0});
  int* const y = upload({0});
  queue.launch(scale, {1, 1}, Job{shared, x, 1});
  side.launch(scale, {1, 1}, Job{shared + 1, y, 1});
  EXPECT_EQ(take_errors(), std::vector<std::string>());
  side.launch(add, {1, 1}, y, x + 1, 1);
  EXPECT_TRUE(reported({"argument 1 of 'add'", "reads 8 bytes", "argument 0 of 'scale'"}));

  cu::synchronize();
  queue.launch(assign, {1, 1}, cu::buffer_of(x, 1), 1, 1);
  side.launch(assign, {1, 1}, cu::buffer_of(x + 1, 1), 1, 1);
}

TEST_F(CheckedPointers, TheCheckDelaysReuseSoThatAStalePointerIsRefused) {
  int* const stale = queue.malloc<int>(n);
  queue.call([stale] { cu::free(stale); });
  queue.synchronize();
  for (int i = 0; i < 100; ++i) {
    int* const next = queue.malloc<int>(n);
    ASSERT_NE(next, stale);
    cu::free(next);
  }
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.zero(stale, 1); }, {"which has been freed"}));
  const std::size_t used = device.memory().statistics().used_bytes;
  for (int i = 0; i < 3000; ++i) cu::free(queue.malloc<int>(n));
  EXPECT_LE(device.memory().statistics().used_bytes, used + 1024 * std::size_t{512});
}

}  // namespace
}  // namespace tenure::test
