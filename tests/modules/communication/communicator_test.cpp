/// Starting, checks and borrowing, in one process.
#include "plugins/nccl/abi.hpp"
// Last, because it imports.
#include "tests/modules/communication/ranks.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;
using OneRank = WithNccl;

TEST_F(OneRank, WithNoLauncherItIsAWorldOfOne) {
  const Communicator world = Communicator::from_environment(device);
  EXPECT_EQ(world.rank(), 0);
  EXPECT_EQ(world.size(), 1);
  EXPECT_EQ(world.device(), device);
  EXPECT_EQ(Communicator::local_rank(), 0);
  const Tensor to = up({0, 0});
  world.all_reduce(stream, to, up({1, 2}));
  world.all_reduce(stream, to.slice(0, 0, 0), stream.empty<int>({0}));
  EXPECT_EQ(down(to), (Ints{1, 2}));
}

TEST_F(OneRank, WrongArgumentsAreRefusedBeforeNcclSeesThem) {
  const Communicator world = Communicator::from_environment(device);
  const Tensor x = up({1, 2, 3, 4});
  const auto refused = [&](const Tensor& to, const Tensor& from,
                           std::initializer_list<std::string_view> words,
                           Reduction reduction = Reduction::sum) {
    return refuses([&] { world.all_reduce(stream, to, from, reduction); }, words);
  };
  const long calls = driver_calls("ncclAllReduce");
  EXPECT_TRUE(refused(x.reinterpret(dtype::float32), x, {"all_reduce", "int32", "float32"}));
  EXPECT_TRUE(refused(x.reshape({2, 2}), x, {"[4]", "[2, 2]"}));
  EXPECT_TRUE(refused(x.slice(0, 0, 2), x.slice(0, 0, 4, 2), {"source", "not contiguous"}));
  const Tensor repeated(x, x.data(), Layout({2, 2}, {0, 3}, x.dtype()), {.place = x.place()});
  EXPECT_TRUE(refused(repeated, x.reshape({2, 2}), {"destination", "not contiguous"}));
  EXPECT_TRUE(refused(x.slice(0, 0, 2), x.slice(0, 1, 3), {"overlap"}));
  EXPECT_TRUE(refused(x.as_read_only(), x, {"read-only"}));
  EXPECT_TRUE(refused({}, x, {"destination", "empty"}));
  EXPECT_TRUE(refused(x, Device::host().memory().empty({n}, dtype::int32), {"host", "cuda:0"}));
  for (const DType type : {dtype::int16, dtype::boolean, dtype::complex64}) {
    const Tensor other = x.reinterpret(type);
    EXPECT_TRUE(refused(other, other, {to_string(type)}, Reduction::product));
  }
  EXPECT_TRUE(refuses([&] { world.all_reduce(Device::host().create_stream(), x, x); },
                      {"stream is on host"}));
  EXPECT_TRUE(refuses([&] { world.broadcast(stream, x, 1); }, {"root is 1"}));
  EXPECT_TRUE(refuses([&] { world.all_to_all(stream, x, x); }, {"overlap"}));
  EXPECT_TRUE(refuses([&] { world.send(stream, x, 0); }, {"this rank", "group"}));
  EXPECT_TRUE(refuses([&] { return world.split(-1); }, {"negative"}));
  EXPECT_TRUE(refuses([&] { Communicator::group([&] { (void)world.split(0); }); }, {"group"}));
  EXPECT_TRUE(refuses([&] { Communicator().all_reduce(stream, x, x); }, {"empty"}));
  if (Device::cuda_count() > 1) {
    EXPECT_TRUE(refused(x, Device::cuda(1).memory().empty({n}, dtype::int32), {"cuda:1"}));
  }
  EXPECT_EQ(driver_calls("ncclAllReduce"), calls);
}

TEST_F(OneRank, AWrongStartIsRefused) {
  const Communicator::Id id = Communicator::create_id();
  EXPECT_TRUE(refuses([&] { return Communicator::join(device, id, 2, 2); }, {"rank 2 of 2"}));
  EXPECT_TRUE(refuses([&] { return Communicator::join(device, {}, 0, 1); }, {"blank"}));
  EXPECT_TRUE(refuses([&] { return Communicator::join(Device::host(), id, 0, 1); }, {"GPU"}));
  EXPECT_TRUE(refuses([&] { return Communicator::join(device, id, 0, 1, {.timeout = 0s}); },
                      {"timeout", "positive"}));
  EXPECT_TRUE(refuses([&] { return Communicator::borrow(device, nullptr); }, {"null"}));
  const std::chrono::duration<double> never(std::numeric_limits<double>::infinity());
  EXPECT_EQ(Communicator::join(device, id, 0, 1, {.start_timeout = never, .timeout = never}).size(),
            1);
}

TEST_F(OneRank, TheRaceCheckKnowsWhatACollectiveReadsAndWrites) {
  const Communicator world = Communicator::from_environment(device);
  const Stream side = device.create_stream();
  const Tensor from = up({1, 2});
  const Tensor to = up({0, 0});
  const Tensor other = up({0, 0});
  stream.synchronize();
  const bool was_on = check_races(true);
  world.all_reduce(stream, to, from);
  side.copy(other, from);
  EXPECT_EQ(take_errors().size(), 0U);
  side.copy(other, to);
  EXPECT_EQ(take_errors().size(), 1U);
  check_races(was_on);
}

TEST_F(OneRank, DroppingItNeverWaitsAndItOutlivesItsWork) {
  const Probe probe;
  Communicator world = probe.watch(Communicator::from_environment(device));
  const Tensor from = up({1, 2});
  const Tensor to = up({0, 0});
  world.all_reduce(stream, to, from);
  const long ended = driver_calls("ncclCommDestroy");
  Gate gate(stream);
  std::exchange(world, {}).all_reduce(stream, to, from);
  EXPECT_TRUE(probe.held());
  EXPECT_EQ(driver_calls("ncclCommDestroy"), ended);
  gate.open();
  EXPECT_TRUE(probe.released());
  EXPECT_TRUE(eventually([&] {
    synchronize();
    return simulator() == nullptr || driver_calls("ncclCommDestroy") == ended + 1;
  }));
}

TEST_F(OneRank, AnAbortWithNothingInFlightFailsOnlyLaterCalls) {
  const Communicator world = Communicator::from_environment(device);
  const Tensor x = up({1});
  world.all_reduce(stream, x, x);
  stream.enqueue({}, [](void* native) { RAW(cuStreamSynchronize, static_cast<CUstream>(native)); });
  world.abort();
  EXPECT_TRUE(refuses<DeviceError>([&] { world.all_reduce(stream, x, x); }, {"aborted"}));
  settle();
  EXPECT_EQ(down(x), Ints{1});
}

TEST_F(OneRank, ABorrowedOneKeepsItsOwnerAndIsNeverEnded) {
  const Probe probe;
  Communicator lender = probe.watch(Communicator::from_environment(device));
  const Tensor to = up({0});
  Communicator borrowed = Communicator::borrow(device, lender.native(), lender);
  lender = {};
  borrowed.all_reduce(stream, to, up({3}));
  EXPECT_EQ(down(to), Ints{3});
  EXPECT_TRUE(refuses([&] { borrowed.abort(); }, {"borrowed"}));
  if (Device::cuda_count() > 1) {
    EXPECT_TRUE(refuses([&] { return Communicator::borrow(Device::cuda(1), borrowed.native()); },
                        {"on cuda:0"}));
  }
  EXPECT_TRUE(probe.held());
  borrowed = {};
  EXPECT_TRUE(probe.released());
}

TEST_F(OneRank, ANonBlockingOnesWorkIsStampedOnlyOnceItIsQueued) {
  NEEDS_SIMULATOR();
  ncclComm* native = nullptr;
  const Current current(device);
  setenv("SIMULATED_NCCL_NONBLOCKING", "1", 1);
  reinterpret_cast<decltype(&ncclCommInitRank)>(driver_symbol("ncclCommInitRank"))(
      &native, 1, {Communicator::create_id()}, 0);
  unsetenv("SIMULATED_NCCL_NONBLOCKING");
  const Tensor to = up({0});
  Communicator::borrow(device, native).all_reduce(stream, to, up({3}));
  EXPECT_EQ(down(to), Ints{3});
  EXPECT_EQ(Communicator::borrow(device, native).split(0).size(), 1);
  reinterpret_cast<decltype(&ncclCommDestroy)>(driver_symbol("ncclCommDestroy"))(native);
}

TEST_F(OneRank, OneThreadDrivesTwoGpusInAGroupAndNcclsOwnErrorEndsTheWait) {
  NEEDS_SIMULATOR();
  const Communicator::Id id = Communicator::create_id();
  auto joining =
      std::async(std::launch::async, [&] { return Communicator::join(Device::cuda(1), id, 1, 2); });
  const Communicator first = Communicator::join(device, id, 0, 2);
  const Communicator second = joining.get();
  const Stream there = second.device().create_stream();
  const Tensor x = up({1});
  const Tensor y = there.upload(Ints{2});
  Communicator::group([&] {
    first.all_reduce(stream, x, x);
    second.all_reduce(there, y, y);
  });
  EXPECT_EQ(down(x), Ints{3});
  EXPECT_EQ(there.download<int>(y), Ints{3});

  first.all_reduce(stream, x, x);
  simulator()->fail_every("ncclCommGetAsyncError");
  EXPECT_TRUE(eventually([&] { return !take_errors().empty(); }));
  simulator()->fail_every(nullptr);
  // An unrelated wait is told first. That takes nothing from the one that needs to know.
  EXPECT_TRUE(refuses<DeviceError>([&] { there.synchronize(); }, {"has failed", "NCCL error 6"}));
  EXPECT_TRUE(refuses<DeviceError>([&] { return down(x); }, {"has failed"}));
  stream.synchronize();
}

TEST_F(OneRank, AFailureIsToldIfARawReplayMayHaveBeenCutShort) {
  NEEDS_SIMULATOR();
  const Communicator world = Communicator::from_environment(device);
  const Tensor x = up({1});
  const Graph graph = capture(stream, [&] { world.all_reduce(stream, x, x); });
  simulator()->fail_every("ncclCommGetAsyncError");
  EXPECT_TRUE(eventually([&] { return !take_errors().empty(); }));
  simulator()->fail_every(nullptr);
  EXPECT_TRUE(refuses<DeviceError>(synchronize, {"has failed"}));
}

TEST_F(OneRank, SlowWorkBehindACollectiveIsNotTakenForADeadRank) {
  const Communicator world = Communicator::from_environment(device, {.timeout = 400ms});
  const Tensor x = up({1});
  Gate gate(device);
  world.all_reduce(stream, x, x);
  gate.add_stop(stream);
  std::this_thread::sleep_for(700ms);
  gate.open();
  world.all_reduce(stream, x, x);
  EXPECT_EQ(down(x), Ints{1});
}

TEST_F(OneRank, NorIsADownloadThatWaitsForSuchWork) {
  const Communicator world = Communicator::from_environment(device, {.timeout = 400ms});
  const Tensor x = up({1});
  Gate gate(device);
  world.all_reduce(stream, x, x);
  gate.add_stop(stream);
  const std::jthread opener([&] {
    std::this_thread::sleep_for(700ms);
    gate.open();
  });
  EXPECT_EQ(down(x), Ints{1});
  world.all_reduce(stream, x, x);
}

TEST_F(OneRank, NorIsAProcessThatWasSuspended) {
  const Communicator world = Communicator::from_environment(device, {.timeout = 1200ms});
  const Tensor x = up({1});
  world.all_reduce(stream, x, x);
  Gate gate(stream);
  world.all_reduce(stream, x, x);
  // NOLINTNEXTLINE(cert-env33-c, bugprone-command-processor)
  ASSERT_EQ(std::system("sleep 0.2; kill -STOP $PPID; sleep 1.3; kill -CONT $PPID; sleep 0.1"), 0);
  gate.open();
  world.all_reduce(stream, x, x);
  EXPECT_EQ(down(x), Ints{1});
}

TEST_F(OneRank, AThreadCanCommunicateAsItEnds) {
  const Communicator world = Communicator::from_environment(device);
  const Tensor from = up({1});
  const Tensor to = up({0});
  std::thread([&] {
    thread_local const std::shared_ptr<void> last(
        nullptr, [&](void*) { Communicator::group([&] { world.all_reduce(stream, to, from); }); });
    world.all_reduce(stream, from, from);
  }).join();
  EXPECT_EQ(down(to), Ints{1});
}

TEST_F(OneRank, ACaptureThatEndsBeforeItsGroupIsRefused) {
  const Communicator world = Communicator::from_environment(device);
  const Tensor to = up({0});
  const Tensor from = up({1});
  const auto body = [&] { (void)capture(stream, [&] { world.all_reduce(stream, to, from); }); };
  EXPECT_TRUE(refuses([&] { Communicator::group(body); }, {"capture", "group"}));
  EXPECT_EQ(down(to), Ints{0});
}

/// Two ranks in this process, of which the second makes no call.
class TwoGpus : public WithNccl {
 protected:
  void SetUp() override {
    WithNccl::SetUp();
    NEEDS_SIMULATOR();
    const Communicator::Id id = Communicator::create_id();
    auto joining = std::async(std::launch::async,
                              [&] { return Communicator::join(Device::cuda(1), id, 1, 2); });
    world = Communicator::join(device, id, 0, 2, {.timeout = 400ms});
    silent_ = joining.get();
  }

  void TearDown() override {
    world = silent_ = {};
    WithNccl::TearDown();
  }

  Communicator world;

 private:
  Communicator silent_;
};

TEST_F(TwoGpus, TheTimeLimitEndsAKernelsLoadThatWaitsForAStuckCollective) {
  const Tensor x = up({1});
  const Library library = load_kernels();
  stream.synchronize();
  setenv("SIMULATED_CUDA_LOADS_WAIT", "1", 1);
  world.all_reduce(stream, x, x);
  (void)library.kernel("add");
  unsetenv("SIMULATED_CUDA_LOADS_WAIT");
  EXPECT_TRUE(refuses<DeviceError>([&] { stream.synchronize(); }, {"timeout"}));
  EXPECT_TRUE(eventually([&] { return !take_errors().empty(); }));
}

TEST_F(TwoGpus, AFailureIsNotOwedToStreamsThatHadFinishedWithIt) {
  const Tensor x = up({1});
  const Stream before = device.create_stream();
  const Stream after = device.create_stream();
  before.retain(world);
  world.all_reduce(stream, x, x);
  after.retain(world);
  EXPECT_TRUE(refuses<DeviceError>([&] { stream.synchronize(); }, {"timeout"}));
  EXPECT_NO_THROW(before.synchronize());
  EXPECT_NO_THROW(after.synchronize());
  EXPECT_TRUE(eventually([&] { return !take_errors().empty(); }));
}

TEST_F(TwoGpus, NcclsOwnLooseEndIsNoOpenForkButItsKernelIs) {
  const Tensor x = up({1});
  const Stream side = device.create_stream();
  EXPECT_EQ(capture(stream, [&] { world.all_reduce(stream, x, x); }).nodes().size(), 2U);
  const auto unjoined = [&] {
    side.wait(stream);
    world.all_reduce(side, x, x);
  };
  EXPECT_TRUE(refuses([&] { return capture(stream, unjoined); }, {"has not joined"}));
}

TEST_F(OneRank, AStartThatTimesOutLeavesNothingEvenIfTheOtherComesLate) {
  NEEDS_SIMULATOR();
  const Communicator::Id id = Communicator::create_id();
  EXPECT_TRUE(refuses<Unavailable>(
      [&] { return Communicator::join(device, id, 0, 2, {.start_timeout = 20ms}); },
      {"2 ranks", "start_timeout"}));
  const long aborts = driver_calls("ncclCommAbort");
  const Communicator late = Communicator::join(device, id, 1, 2);
  EXPECT_TRUE(eventually([&] { return driver_calls("ncclCommAbort") == aborts + 1; }));
}

}  // namespace
}  // namespace tenure::test
