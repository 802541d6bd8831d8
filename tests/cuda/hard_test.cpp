/// A dead context, the end of the process, a fork, and a driver that fails.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using Hard = CudaTest;

TEST_F(Hard, ATrapSurfacesAtTheNextWaitAndDeletersStillRun) {
  const auto scenario = [this] {
    const Producer producer;
    const Probe call;
    const Stream borrowed = Stream::adopt(device, raw_stream());
    Tensor tensor = from_dlpack(producer.give(ints({1})));
    Graph graph(device);
    graph.fill(tensor, 2);
    Executable replay = graph.instantiate();
    Gate gate(stream);
    stream.launch(kernel("crash"), {});
    stream.call([] { ADD_FAILURE() << "ran after the trap"; }, {.retain = call.make()});
    stream.launch(replay);
    borrowed.wait(stream);
    borrowed.fill(tensor, 3);
    gate.open();
    EXPECT_TRUE(refuses<DeviceError>([&] { stream.synchronize(); }, {"synchronize", "restart"}));
    EXPECT_THROW(stream.launch(kernel("nothing"), {}), DeviceError);
    EXPECT_TRUE(refuses<DeviceError>([&] { wait_until_unused(tensor); }, {"restart"}));
    tensor = {};
    graph = {};
    replay = {};
    EXPECT_TRUE(refuses<DeviceError>(synchronize, {"restart"}));
    synchronize();
    EXPECT_TRUE(producer.deleter.released() && call.released());
    EXPECT_EQ(take_errors(), std::vector<std::string>{});
    _exit(HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(scenario(), testing::ExitedWithCode(0), "");
}

TEST_F(Hard, StaticHandlesAndPendingWorkAtExitEndCleanly) {
  const std::string program = test_folder() / "fixtures" / "exit_with_work";
  const std::string command = text("seq 100 | xargs -P 5 -n 1 '{}'", program);
  EXPECT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
}

TEST_F(Hard, AForkedChildGetsAClearErrorAndCallsNoDriver) {
  Buffer buffer = stream.allocate(4);
  Library library = load_kernels();
  stream.fill(buffer, 9);
  synchronize();
  const auto releases = [] {
    const sim::Control* driver = simulator();
    return driver != nullptr ? driver->calls("cuMemFreeAsync") + driver->calls("cuLibraryUnload")
                             : 0;
  };
  const long before = releases();
  const pid_t child = fork();
  if (child == 0) {
    bool fine = refuses([&] { stream.fill(buffer, 1); }, {"fork()"});
    fine &= refuses<Unavailable>([] { return Device::cuda(); }, {"fork()"});
    fine &= refuses<Unavailable>([&] { return device.create_stream(); }, {"fork()"});
    buffer = {};
    library = {};
    _exit(fine && releases() == before ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(read(buffer), Ints{9});
}

/// Uses most of Tenure, and gives the number that it computes.
int tour(const Device& device, const Library& library, const Producer& producer, int& given) {
  const Stream stream = device.create_stream();
  const Stream side = device.create_stream({.priority = -1});
  const Kernel add = library.kernel("add");
  const Buffer sum = stream.allocate(sizeof(int));
  const Buffer staging = device.pinned_memory().allocate(sizeof(int));
  const Stream borrowed = Stream::borrow(device, side.native());
  DLManagedTensorVersioned* managed = producer.give(device.memory().allocate(sizeof(int)));
  ++given;
  const Tensor one = from_dlpack(managed, {.ready_on = borrowed});
  side.fill(one, 1);
  stream.wait(side);
  stream.fill(sum, 0);
  stream.launch(add, {.shared_bytes = 60'000}, sum, one, 1);

  const Graph graph = capture(stream, [&] { stream.launch(add, {}, sum, one, 1); });
  graph.embed(graph.clone());
  const Node node = graph.launch(add, {.priority = 0}, sum, one, 1);
  graph.call([] {});
  (void)graph.native();
  node.change().set_argument(2, 1);
  const Executable replay = graph.instantiate();
  replay.update(graph);
  replay.change(node).set_argument(1, sum);
  stream.launch(replay);
  node.remove();

  const Graph branching(device);
  branching.run_if(branching.create_condition(1)).body().launch(add, {}, sum, one, 1);
  stream.launch(branching.instantiate());

  DLManagedTensorVersioned* exported = to_dlpack(one, {.consumer = side});
  exported->deleter(exported);
  stream.copy(staging, sum);
  stream.synchronize();
  return staging.values<int>()[0];
}

TEST_F(Hard, EachDriverCallFailsInTurnWithAnErrorAndNoLeak) {
  const sim::Control* driver = simulator();
  if (driver == nullptr) GTEST_SKIP() << "only the simulated driver can be made to fail";
  const std::size_t owners = live().size();
  const auto objects = [&] {
    EXPECT_TRUE(eventually([&] {
      driver->live_objects();
      synchronize();
      return live().size() == owners;
    }));
    device.pinned_memory().trim();
    return driver->live_objects();
  };
  const std::size_t before = objects();
  int failures = 0;
  for (int nth = 1; !HasFailure(); ++nth) {
    const Producer producer;
    int given = 0;
    std::optional<int> result;
    driver->fail_call(nth);
    try {
      result = tour(device, load_kernels(), producer, given);
    } catch (const DeviceError& error) {
      EXPECT_EQ(error.code(), CUDA_ERROR_UNKNOWN);
    } catch (const Unavailable& error) {
      EXPECT_TRUE(mentions(error.what(), {"initialise"}));
    }
    const char* failed = driver->fail_call(0);
    SCOPED_TRACE(text("call {}: {}", nth, failed != nullptr ? failed : "none"));
    EXPECT_TRUE(eventually([&] { return objects() == before; }));
    EXPECT_EQ(producer.deleter.releases(), given);
    EXPECT_EQ(driver->take_violations(), 0);
    EXPECT_EQ(result.value_or(7), 7);
    // A call that is not the user's own reports to the handler, and is tried again.
    EXPECT_EQ(failed != nullptr, !result || !take_errors().empty());
    if (failed == nullptr) break;
    ++failures;
  }
  EXPECT_GT(failures, 80);
}

}  // namespace
}  // namespace tenure::test
