/// A dead context, the end of the process, and a fork.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/plugins/cuda/starts_processes.hpp"

namespace tenure::test {
namespace {

using Hard = StartsProcesses;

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
  // Processes that open one GPU at the same time take seconds each to make their contexts.
  const char* runs = simulator() != nullptr ? "seq 100 | xargs -P 5" : "seq 1 99 100 | xargs";
  const std::string command = text("{} -n 1 timeout 60 '{}'", runs, program);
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
  const pid_t child = fork();
  if (child == 0) {
    const long before = releases();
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

}  // namespace
}  // namespace tenure::test
