/// Another library's calls, on streams, in batches, in captures and in graphs. The library here is
/// raw driver calls. tests/libraries has NVIDIA's own.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

/// The library's handle.
struct Mixer {
  CUfunction kernel;
  /// A setting, which the handle's owner can change.
  unsigned extra_salt = 0;
  /// If this is set, the library ignores the stream that it is given.
  CUstream bound = nullptr;
};

int calls = 0;

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

void mix(CUstream queue, const Mixer& mixer, unsigned* to, const unsigned* from, unsigned salt) {
  ++calls;
  salt += mixer.extra_salt;
  int count = 1;
  std::array<void*, 4> values{static_cast<void*>(&to), static_cast<void*>(&from), &salt, &count};
  const CUlaunchConfig config{
      1, 1, 1, 1, 1, 1, 0, mixer.bound != nullptr ? mixer.bound : queue, nullptr, 0};
  RAW(cuLaunchKernelEx, &config, mixer.kernel, values.data(), nullptr);
}

/// As cuBLAS does with no workspace set.
void mix_with_workspace(CUstream queue, const Mixer& mixer, unsigned* to, const unsigned* from,
                        unsigned salt) {
  CUdeviceptr workspace = 0;
  RAW(cuMemAllocAsync, &workspace, sizeof(unsigned), queue);
  RAW(cuMemcpyAsync, workspace, address(from), sizeof(unsigned), queue);
  mix(queue, mixer, to, std::bit_cast<const unsigned*>(workspace), salt);
  RAW(cuMemFreeAsync, workspace, queue);
}

class Invoke : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    calls = 0;
    mixer = own(Mixer{kernel("mix").native<CUfunction>()});
    state = ints({0});
    one = ints({1});
  }
  void TearDown() override {
    mixer = {};
    state = one = {};
    CudaTest::TearDown();
  }

  void expect_mix(unsigned salt) { expected_ = 31 * expected_ + 1 + salt; }
  void launch(unsigned salt) {
    stream.launch(kernel("mix"), {}, state, one, salt, 1);
    expect_mix(salt);
  }
  template <class Function>
  void call(Function function, unsigned salt) {
    stream.invoke(function, mixer, state, one, salt);
    expect_mix(salt);
  }
  /// A batch with the call between two launches.
  template <class Function>
  void turn(Function function, unsigned salt = 7, BatchOptions options = {}) {
    const Batch scope(stream, options);
    launch(1);
    call(function, salt);
    launch(2);
  }
  [[nodiscard]] testing::AssertionResult has_serial_result() const {
    const auto found = static_cast<unsigned>(read(state)[0]);
    return found == expected_ ? testing::AssertionSuccess()
                              : testing::AssertionFailure() << found << " is not " << expected_;
  }
  /// How many commands of `body` come from an executable.
  std::size_t replayed_in(const std::function<void()>& body) const {
    const BatchStatistics before = stream.batch_statistics();
    body();
    const BatchStatistics after = stream.batch_statistics();
    return after.replayed + after.patched - before.replayed - before.patched;
  }
  /// The simulated driver counts what spoils a capture as a broken rule.
  static void forgive_spoilt_captures() {
    if (simulator() != nullptr) EXPECT_GT(simulator()->take_violations(), 0);
  }

  Owned<Mixer> mixer;
  Buffer state;
  Buffer one;

 private:
  unsigned expected_ = 0;
};

TEST_F(Invoke, OutsideABatchCallsEachTimeAndRetainsItsArguments) {
  const Probe probe;
  Gate gate(stream);
  for (int i = 0; i < 3; ++i) call(mix, 5);
  stream.invoke(mix, probe.watch(own(*mixer)), state, probe.watch(device.memory().allocate(4)), 0);
  EXPECT_EQ(calls, 4);
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_TRUE(eventually([&] { return probe.releases() == 2; }));
}

TEST_F(Invoke, ChecksAndConvertsItsArgumentsAsALaunchDoes) {
  stream.invoke(mix, mixer, state, one, std::int64_t{4});
  EXPECT_EQ(read(state), Ints{5});
  const Buffer constant(one, one.data(), one.size(), {.place = device, .read_only = true});
  const Buffer host = Device::host().memory().allocate(4);
  const auto refused = [&](std::initializer_list<std::string_view> words, const auto&... values) {
    return refuses([&] { stream.invoke(mix, values...); }, words);
  };
  EXPECT_TRUE(refused({"invoke", "argument 3", "does not fit"}, mixer, state, one, -1));
  EXPECT_TRUE(refused({"argument 3", "float32"}, mixer, state, one, 1.5F));
  EXPECT_TRUE(refused({"argument 1", "read-only"}, mixer, constant, one, 0));
  EXPECT_TRUE(refused({"argument 2", "float32"}, mixer, state, one.view(1, dtype::float32), 0));
  EXPECT_TRUE(refused({"argument 2", "aligned"}, mixer, state, one.subbuffer(1, 2), 0));
  EXPECT_TRUE(refused({"argument 2", "a value"}, mixer, state, 1, 0));
  EXPECT_TRUE(refused({"argument 2", "cannot reach"}, mixer, state, host, 0));
  EXPECT_TRUE(refused({"invoke", "empty"}, Owned<Mixer>(), state, one, 0));
  EXPECT_EQ(calls, 1);
}

TEST_F(Invoke, JoinsARunAndIsNotCalledAgainWhileItsArgumentsStay) {
  for (int i = 0; i < 3; ++i) turn(mix);
  EXPECT_EQ(replayed_in([&] { turn(mix); }), 3U);
  EXPECT_EQ(calls, 1);
  const std::size_t patched = stream.batch_statistics().patched;
  for (const unsigned salt : {8, 7, 8}) EXPECT_EQ(replayed_in([&] { turn(mix, salt); }), 3U);
  EXPECT_EQ(calls, 2);
  EXPECT_EQ(stream.batch_statistics().captured, 2U);
  EXPECT_EQ(stream.batch_statistics().patched, patched + 3);
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, MatchesTemporariesByAddressAndKeepsNothingAlive) {
  const Probe probe;
  probe.watch(mixer);
  for (int i = 0; i < 5; ++i) {
    const Batch scope(stream);
    const Buffer temporary = stream.allocate(4);
    stream.copy(temporary, one);
    stream.invoke(mix, mixer, state, temporary, 3);
    expect_mix(3);
  }
  EXPECT_EQ(calls, 1);
  EXPECT_TRUE(has_serial_result());
  mixer = {};
  EXPECT_TRUE(probe.released());
}

TEST_F(Invoke, IsCapturedAgainAfterAnyOtherUseOfItsHandle) {
  Mixer* const raw = &*mixer;
  const Group group{mixer};
  const auto bump = [raw](void*) { ++raw->extra_salt; };
  const std::vector<std::function<void()>> uses{
      [&] { ++mixer->extra_salt; }, [&] { stream.enqueue({mixer}, bump); },
      [&] { device.create_stream().enqueue({group}, bump); },
      [&] {
        batch(stream, [&] { stream.invoke([](void*, Mixer& it) { ++it.extra_salt; }, mixer); });
      },
      // Another handle, which may well get the first one's address.
      [&] { mixer = own(Mixer{raw->kernel, raw->extra_salt + 1}); }};
  unsigned extra = 0;
  for (const auto& use : uses) {
    for (int i = 0; i < 3; ++i) batch(stream, [&] { stream.invoke(mix, mixer, state, one, 0); });
    for (int i = 0; i < 3; ++i) expect_mix(extra);
    use();
    expect_mix(++extra);
    batch(stream, [&] { stream.invoke(mix, mixer, state, one, 0); });
    EXPECT_TRUE(has_serial_result()) << "use " << extra;
  }
}

TEST_F(Invoke, FollowsEveryChangeThatAFunctionWithNoWorkMakesToItsHandle) {
  for (unsigned extra = 0; extra < 10; ++extra) {
    const Batch scope(stream);
    stream.invoke([](void*, Mixer& it, unsigned setting) { it.extra_salt = setting; }, mixer,
                  extra);
    stream.invoke(mix, mixer, state, one, 0);
    expect_mix(extra);
  }
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, ThatAllocatesStillRunsIfItsRunCannotBeBuilt) {
  if (simulator() == nullptr) GTEST_SKIP() << "only the simulated driver can be made to fail";
  simulator()->fail_every(TENURE_SYMBOL(cuGraphAddKernelNode));
  for (int i = 0; i < 6; ++i) {
    const Batch scope(stream);
    call(mix_with_workspace, 3);
    launch(1);
  }
  simulator()->fail_every(nullptr);
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, IsCapturedAgainOnceTheMemoryOfItsFillHasBeenFreed) {
  const auto set = [](CUstream queue, int* to) {
    ++calls;
    RAW(cuMemsetD32Async, address(to), 9, 1, queue);
  };
  for (int i = 0; i < 4; ++i) {
    const Buffer fresh = device.plain_memory().allocate(4);  // The address may well be the same.
    for (int again = 0; again < 3; ++again) batch(stream, [&] { stream.invoke(set, fresh); });
    EXPECT_EQ(read(fresh), Ints{9});
    synchronize();
  }
  EXPECT_EQ(calls, 4);
}

TEST_F(Invoke, IsCalledEachTimeIfItsWorkMayDependOnHostMemory) {
  const auto with_host_salt = [](CUstream queue, const Mixer& it, unsigned* to,
                                 const unsigned* from,
                                 const unsigned* salt) { mix(queue, it, to, from, *salt); };
  const Buffer pinned = device.pinned_memory().allocate(4);
  for (unsigned salt = 0; salt < 5; ++salt) {
    *static_cast<unsigned*>(pinned.data()) = salt;
    const Batch scope(stream);
    stream.invoke(with_host_salt, mixer, state, one, unmanaged(&salt));
    stream.invoke(with_host_salt, mixer, state, one, pinned);
    expect_mix(salt);
    expect_mix(salt);
  }
  EXPECT_GT(stream.batch_statistics().patched, 0U);
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, ReplaysACallThatAllocates) {
  const Buffer other = ints({0});
  const auto step = [&](unsigned salt) {
    const Batch scope(stream);
    launch(1);
    stream.fill(other, std::uint16_t{0x0102});
    call(mix_with_workspace, salt);
    call(mix_with_workspace, salt);
  };
  for (int i = 0; i < 6; ++i) step(3);
  const int settled = calls;
  EXPECT_EQ(replayed_in([&] { step(3); }), 4U);
  EXPECT_EQ(calls, settled);
  // Such a call cannot be patched, so with arguments that never recur it goes directly.
  const std::size_t captured = stream.batch_statistics().captured;
  for (unsigned salt = 4; salt < 9; ++salt) turn(mix_with_workspace, salt);
  EXPECT_EQ(stream.batch_statistics().captured, captured);
  step(3);
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, ThatWaitsIsCalledDirectlyAndSeldomTriedAgain) {
  const auto waits = [](CUstream queue, const Mixer& it, unsigned* to, const unsigned* from,
                        unsigned salt) {
    mix(queue, it, to, from, salt);
    if (RAW_CALL(cuStreamSynchronize, queue) != CUDA_SUCCESS) throw std::runtime_error("captured");
  };
  for (int i = 0; i < 40; ++i) turn(waits);
  EXPECT_EQ(stream.batch_statistics().why_direct.not_captured, 40U);
  EXPECT_LE(calls, 40 + 6);
  for (int i = 0; i < 3; ++i) turn(mix);
  EXPECT_EQ(replayed_in([&] { turn(mix); }), 3U);
  EXPECT_TRUE(has_serial_result());
  forgive_spoilt_captures();
}

TEST_F(Invoke, WhoseWorkCannotRunTwiceOrLaterIsCalledDirectly) {
  static std::atomic<int> host_calls;
  host_calls = 0;
  const auto calls_back = [](CUstream queue) {
    RAW(cuLaunchHostFunc, queue, [](void*) { ++host_calls; }, nullptr);
  };
  const auto uploads = [](CUstream queue, int* to, int value) {
    RAW(cuMemcpyAsync, address(to), address(&value), sizeof value, queue);
  };
  for (int value = 0; value < 4; ++value) {
    batch(stream, [&] {
      stream.invoke(calls_back);
      stream.invoke(uploads, state, value);
    });
    EXPECT_EQ(read(state), Ints{value});
  }
  EXPECT_EQ(host_calls, 4);
  EXPECT_EQ(stream.batch_statistics().why_direct.not_captured, 8U);
}

TEST_F(Invoke, ThatThrowsLosesNoWork) {
  const auto throws = [](CUstream queue, const Mixer& it, unsigned* to, const unsigned* from) {
    mix(queue, it, to, from, 9);
    throw std::runtime_error("the library failed");
  };
  for (int i = 0; i < 4; ++i) {
    const Batch scope(stream);
    launch(1);
    EXPECT_TRUE(refuses<std::runtime_error>([&] { stream.invoke(throws, mixer, state, one); },
                                            {"library failed"}));
    expect_mix(9);
    call(mix, 2);
  }
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, ThatIgnoresItsStreamOvertakesNothing) {
  mixer->bound = stream.native<CUstream>();
  for (int i = 0; i < 9; ++i) turn(mix, 7, {.exclusive = true});
  EXPECT_EQ(calls, 9);
  EXPECT_TRUE(has_serial_result());
}

TEST_F(Invoke, CannotAllocateThroughTenureEvenWhileItIsCaptured) {
  const auto allocates = [](void*, const Stream& queue) { (void)queue.allocate(4); };
  const Owned<Stream> owned = own(stream);
  const Batch scope(stream);
  EXPECT_TRUE(refuses([&] { stream.invoke(allocates, owned); }, {"inside another enqueue"}));
}

TEST_F(Invoke, GoesIntoCapturesAndGraphsWhichKeepItsArguments) {
  const Probe probe;
  std::vector<Executable> executables;
  for (const auto function : {mix, mix_with_workspace}) {
    const Owned<Mixer> kept = probe.watch(own(*mixer));
    const auto record = [&] {
      batch(stream, [&] { stream.invoke(function, kept, state, one, 1); });
    };
    executables.push_back(capture(stream, record).instantiate());
    const Graph graph(device);
    EXPECT_EQ(graph.invoke(function, kept, state, one, 2).type(), NodeType::child);
    graph.launch(kernel("mix"), {}, state, one, 3, 1);
    executables.push_back(graph.instantiate());
  }
  for (int round = 0; round < 2; ++round) {
    for (const Executable& each : executables) stream.launch(each);
    for (const unsigned salt : {1, 2, 3, 1, 2, 3}) expect_mix(salt);
  }
  EXPECT_TRUE(has_serial_result());
  EXPECT_TRUE(probe.held());
  executables.clear();
  EXPECT_TRUE(eventually([&] { return probe.releases() == 2; }));
}

TEST_F(Invoke, ThatCannotBeCapturedLeavesAGraphAsItWas) {
  const Graph graph(device);
  const auto waits = [](CUstream queue) { (void)RAW_CALL(cuStreamSynchronize, queue); };
  EXPECT_TRUE(refuses([&] { graph.invoke(waits); }, {"illegal in a capture"}));
  EXPECT_TRUE(graph.nodes().empty());
  forgive_spoilt_captures();
}

TEST_F(Invoke, WritesItsHandleInAParallelBatchAndOnOrderedStreams) {
  const Buffer other = ints({0});
  const auto joins_with = [&](const Owned<Mixer>& second) {
    const long before = driver_calls("join");
    for (int i = 0; i < 3; ++i) {
      const Batch scope(stream, {.parallel = true});
      call(mix, 1);
      stream.invoke(mix, second, other, one, 1);
      stream.launch(kernel("mix"), {}, other, state, 0, 1);
    }
    return driver_calls("join") - before;
  };
  EXPECT_EQ(joins_with(mixer), 0);
  EXPECT_EQ(joins_with(own(*mixer)), simulator() != nullptr ? 1 : 0);
  EXPECT_TRUE(has_serial_result());

  const Stream first = device.create_stream({.ordered = true});
  const Stream second = device.create_stream({.ordered = true});
  const Gate gate(first);
  first.invoke(mix, mixer, state, one, 0);
  second.invoke(mix, mixer, other, one, 0);
  settle();
  EXPECT_FALSE(second.done());
}

TEST_F(Invoke, RemembersABoundedNumberOfCalls) {
  const auto run = [&](unsigned first) {
    for (unsigned salt = first; salt < first + 4500; ++salt) {
      batch(stream, [&] {
        call(mix, 0);
        call(mix, salt);
      });
      if (salt % 64 == 0) stream.synchronize();
    }
    stream.synchronize();
  };
  run(1);
  run(10'000);
  EXPECT_EQ(calls, 9001);
  if (simulator() != nullptr) EXPECT_LT(simulator()->live_objects(), 4200U);
  EXPECT_TRUE(has_serial_result());
}

}  // namespace
}  // namespace tenure::test
