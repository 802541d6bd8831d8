/// When a communicator is destroyed or aborted, and what that may touch.
#include "tests/modules/communication/ranks.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

/// Sets an environment variable for a scope.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

class EndingTwoRanks : public TwoRanks {
 protected:
  /// Unlike `connect`, it makes no call, so the ranks have yet to connect to each other.
  [[nodiscard]] Communicator start_unconnected() const {
    const Variable late("SIMULATED_NCCL_CONNECTS_LATE", "1");
    return Communicator::from_environment(device, {.start_timeout = 60s, .timeout = short_limit()});
  }
};

TEST_F(EndingTwoRanks, ARankThatDiesBeforeTheFirstCollectiveEndsItWithAnError) {
  const Communicator hasty = start_unconnected();
  const Tensor x = up({1});
  lose_rank_1();
  const auto reduce = [&] {
    hasty.all_reduce(stream, x, x);
    stream.synchronize();
  };
  EXPECT_TRUE(refuses<DeviceError>(reduce, {"a communicator has failed"}));
  // Whether the failure is told again depends on how far NCCL had come.
  EXPECT_TRUE(eventually([&] { return !refuses<DeviceError>(synchronize, {}); }));
  take_errors();
  EXPECT_EQ(down(up({5})), Ints{5});
}

TEST_F(EndingTwoRanks, ADropDoesNotSpoilAnotherLibrarysCapture) {
  const Probe probe;
  probe.watch(world);
  const Current current(device);
  CUstream captured = raw_stream();
  synchronize();
  RAW(cuStreamBeginCapture, captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
  world = {};
  EXPECT_TRUE(probe.released());
  std::this_thread::sleep_for(simulator() != nullptr ? 50ms : 1000ms);
  CUgraph graph = nullptr;
  RAW(cuStreamEndCapture, captured, &graph);
  if (graph != nullptr) RAW(cuGraphDestroy, graph);
  RAW(cuStreamDestroy, captured);
}

using Ending = WithNccl;

TEST_F(Ending, ADroppedOneIsDestroyedOnlyInsideASynchronizeOrAStart) {
  NEEDS_SIMULATOR();
  const Communicator world = Communicator::from_environment(device);
  Communicator started;
  const std::array<std::function<void()>, 3> waits{
      [] { synchronize(); }, [&] { started = world.split(0); },
      [&] { started = Communicator::from_environment(device); }};
  for (const auto& wait : waits) {
    const long destroyed = driver_calls("ncclCommDestroy");
    const Probe probe;
    probe.watch(Communicator::from_environment(device));
    EXPECT_TRUE(probe.released());
    stream.synchronize();
    settle();
    EXPECT_EQ(driver_calls("ncclCommDestroy"), destroyed);
    wait();
    EXPECT_EQ(driver_calls("ncclCommDestroy"), destroyed + 1);
    started = {};
    synchronize();
  }
}

/// Two ranks in this process.
class EndingTwoGpus : public WithNccl {
 protected:
  void SetUp() override {
    WithNccl::SetUp();
    NEEDS_SIMULATOR();
  }

  [[nodiscard]] std::pair<Communicator, Communicator> start(CommunicatorOptions first = {}) const {
    const Communicator::Id id = Communicator::create_id();
    auto second = std::async(std::launch::async,
                             [&] { return Communicator::join(Device::cuda(1), id, 1, 2); });
    return {Communicator::join(device, id, 0, 2, first), second.get()};
  }
};

TEST_F(EndingTwoGpus, AnNcclThatCannotAbortWithoutFreeingIsLeftUntilItsCallReturns) {
  const Variable old("SIMULATED_NCCL_VERSION", "22105");
  const auto [world, late] = start({.timeout = 100ms});
  const long aborts = driver_calls("ncclCommAbort");
  auto split = std::async(std::launch::async, [&] {
    return refuses<DeviceError>([&] { return world.split(0); }, {"timeout"});
  });
  std::vector<std::string> reports;
  EXPECT_TRUE(eventually([&] { return !(reports = take_errors()).empty(); }));
  EXPECT_TRUE(mentions(reports.empty() ? "" : reports[0], {"timeout", "2.22"}));
  EXPECT_EQ(driver_calls("ncclCommAbort"), aborts);
  (void)late.split(std::nullopt);
  EXPECT_TRUE(split.get());
  // The split that came too late is aborted too.
  EXPECT_TRUE(eventually([&] { return driver_calls("ncclCommAbort") == aborts + 2; }));
}

TEST_F(EndingTwoGpus, AbortingASplitThatSharesResourcesFailsItsRelativesAndTheirWork) {
  const Variable shares("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1");
  const auto [lender, silent] = start();
  const auto split = [&](const Communicator& parent) {
    auto other = std::async(std::launch::async, [&] { return silent.split(std::nullopt); });
    Communicator made = parent.split(0);
    EXPECT_FALSE(other.get());
    return made;
  };
  const Communicator world = Communicator::borrow(device, lender.native(), lender);
  const Communicator part = split(world);
  const Communicator sibling = split(world);
  const Communicator nephew = sibling.split(0);
  const Communicator unrelated = Communicator::from_environment(device);
  const Tensor x = up({1});
  world.all_reduce(stream, x, x);
  part.abort();
  for (const Communicator& relative : {world, sibling, nephew}) {
    EXPECT_TRUE(refuses<DeviceError>([&] { relative.all_reduce(stream, x, x); },
                                     {"NCCL_COMM_SPLIT_SHARE_RESOURCES", "aborted"}));
  }
  EXPECT_TRUE(refuses<DeviceError>([&] { stream.synchronize(); }, {"has failed", "aborted"}));
  EXPECT_TRUE(eventually([&] { return !take_errors().empty(); }));
  unrelated.all_reduce(stream, x, up({7}));
  EXPECT_EQ(down(x), Ints{7});
}

}  // namespace
}  // namespace tenure::test
