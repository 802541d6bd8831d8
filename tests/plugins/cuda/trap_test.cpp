/// Host work behind a kernel that traps. Each test has a process of its own, whose context dies.
#include <unistd.h>

#include "tests/plugins/cuda/starts_processes.hpp"

namespace tenure::test {
namespace {

class Trap : public StartsProcesses {
 protected:
  void in_a_new_process(const std::function<void()>& scenario) {
    const auto run = [&] {
      scenario();
      _exit(HasFailure() ? 1 : 0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
  }

  static Stream host_stream(bool ordered) {
    return Device::host().create_stream({.ordered = ordered});
  }

  [[nodiscard]] Buffer pinned(int value) const {
    Buffer buffer = device.pinned_memory().allocate(sizeof(int));
    buffer.values<int>()[0] = value;
    return buffer;
  }

  static testing::AssertionResult fails(const std::function<void()>& wait) {
    return refuses<DeviceError>(wait, {"restart"});
  }
};

TEST_F(Trap, HostWorkBehindItDoesNotRunAndEveryWaitThrows) {
  in_a_new_process([this] {
    const Stream gpu = device.create_stream({.ordered = true});
    const std::array hosts{host_stream(true), host_stream(true), host_stream(false)};
    const Stream unrelated = host_stream(true);
    const Buffer result = pinned(1);
    const std::array copies{pinned(0), pinned(0), pinned(0), pinned(0)};
    const Probe call;
    Gate gate(gpu);
    hosts[0].fill(copies[3], 5);
    gpu.launch(kernel("crash"), {.retain = result});
    hosts[0].copy(copies[0], result);
    hosts[0].call([] { ADD_FAILURE() << "ran after the trap"; }, {.retain = call.make()});
    hosts[1].copy(copies[1], copies[0]);
    hosts[1].fill(copies[1], 2);
    const Event event = hosts[0].record();
    hosts[2].wait(event);
    hosts[2].fill(copies[2], 3);
    gate.open();

    EXPECT_TRUE(fails([&] { wait_until_unused(copies[1]); }));
    EXPECT_TRUE(fails([&] { event.synchronize(); }));
    for (const Stream& host : hosts) {
      EXPECT_TRUE(fails([&] { host.synchronize(); }));
      EXPECT_TRUE(fails([&] { (void)host.done(); }));
    }
    EXPECT_TRUE(fails(synchronize));
    for (std::size_t i = 0; i < 3; ++i) EXPECT_EQ(copies[i].values<const int>()[0], 0);
    EXPECT_EQ(copies[3].values<const int>()[0], 5);
    EXPECT_TRUE(call.released());
    EXPECT_EQ(unrelated.download<int>(unrelated.upload(Ints{4})), Ints{4});
  });
}

TEST_F(Trap, HostWorkThatIsGivenAfterItIsKnownDoesNotRunEither) {
  in_a_new_process([this] {
    Stream gpu = device.create_stream({.ordered = true});
    const Buffer result = pinned(1);
    const Buffer product = pinned(1);
    const Buffer copy = pinned(0);
    Gate gate(gpu);
    gpu.launch(kernel("crash"), {.retain = result});
    gpu.mark_ready(product);
    gate.open();
    EXPECT_TRUE(fails([&] { gpu.synchronize(); }));

    const auto copying = [&](const Stream& host, const Buffer& from) {
      return fails([&] {
        host.copy(copy, from);
        host.synchronize();
      });
    };
    EXPECT_TRUE(copying(host_stream(false), product));
    gpu = {};
    EXPECT_TRUE(copying(host_stream(true), result));
    // By now the only use that is remembered may be of that host stream, which has gone too.
    EXPECT_TRUE(copying(host_stream(true), result));
    EXPECT_EQ(copy.values<const int>()[0], 0);
  });
}

TEST_F(Trap, AWaitForWhatAReplayUsedThrowsAlsoOnceTheExecutableHasGone) {
  in_a_new_process([this] {
    const Buffer result = pinned(1);
    Graph graph(device);
    graph.launch(kernel("crash"), {.retain = result});
    Executable executable = graph.instantiate();
    stream.launch(executable);
    EXPECT_TRUE(fails([&] { stream.synchronize(); }));
    executable = {};
    EXPECT_TRUE(fails([&] { wait_until_unused(result); }));
  });
}

TEST_F(Trap, AGpuBehindSkippedHostWorkIsNotLeftWaitingAndItsWaitThrows) {
  if (simulator() == nullptr) GTEST_SKIP() << "only the simulated driver can be made to fail";
  in_a_new_process([this] {
    const Stream first = device.create_stream({.ordered = true});
    const Stream last = device.create_stream({.ordered = true});
    const Stream host = host_stream(true);
    const std::array buffers{pinned(0), pinned(0), ints({0})};
    Gate gate(first);
    first.fill(buffers[0], 1);
    host.copy(buffers[1], buffers[0]);
    last.copy(buffers[2], buffers[1]);
    // So the host's wait fails, and the device of `last` goes on working.
    simulator()->fail_every("cuEventQuery");
    EXPECT_THROW(host.synchronize(), DeviceError);
    simulator()->fail_every(nullptr);
    gate.open();
    EXPECT_THROW(last.synchronize(), DeviceError);
  });
}

}  // namespace
}  // namespace tenure::test
