/// What becomes of queued host work when the process exits.
#include <cstdlib>

#include "tests/plugins/cuda/starts_processes.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

/// A named type, as a report gives it.
struct Save {
  void operator()() const { std::fprintf(stderr, "%s saved %d\n", who, *value); }

  const char* who;
  const int* value;
};

class Exit : public StartsProcesses {
 protected:
  /// The process exits after `queue`, with status 0, and its standard error matches `printed`.
  void expect_at_exit(const std::function<void(const Buffer&, const int*)>& queue,
                      const char* printed) {
    const auto run = [&] {
      set_error_handler({});
      const Buffer cell = device.pinned_memory().allocate(sizeof(int));
      cell.values<int>()[0] = 0;
      queue(cell, cell.values<const int>().data());
      std::exit(0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), printed);
  }

  static void delay(const Stream& on) {
    on.call([] { std::this_thread::sleep_for(100ms); });
  }
};

TEST_F(Exit, QueuedHostCallsRunInTheirOrderBeforeStaticsAreDestroyed) {
  expect_at_exit(
      [this](const Buffer& cell, const int* value) {
        const Stream gpu = device.create_stream({.ordered = true});
        const Stream host = Device::host().create_stream({.ordered = true});
        const Graph graph(device);
        graph.call(Save{"replay", value}, {.retain = cell});
        const Executable replay = graph.instantiate();
        delay(gpu);
        gpu.fill(cell, 1);
        gpu.call(Save{"gpu", value}, {.retain = cell});
        gpu.fill(cell, 2);
        gpu.launch(replay);
        gpu.fill(cell, 3);
        host.call(Save{"host", value}, {.retain = cell});
        host.fill(cell, 4);
        static const Owned<Save> last = own(Save{"static", value}, [](Save& save) { save(); });
      },
      "^gpu saved 1\nreplay saved 2\nhost saved 3\nstatic saved 4\n$");
}

TEST_F(Exit, CallsThatAnotherThreadsExitFindsQueuedRunToo) {
  expect_at_exit(
      [this](const Buffer& cell, const int* value) {
        delay(stream);
        stream.fill(cell, 1);
        stream.call(Save{"gpu", value}, {.retain = cell});
        std::thread([] { std::exit(0); }).join();
      },
      "^gpu saved 1\n$");
}

TEST_F(Exit, CallsThatAreStillQueuedAtTheLimitAreNamedAndNeverRun) {
  expect_at_exit(
      [this](const Buffer& cell, const int* value) {
        setenv("TENURE_EXIT_SECONDS", "0.1", 1);
        stream.set_label("saver");
        // It opens after the limit, as a static is destroyed.
        static const auto open = [this](Gate* gate) {
          delete gate;
          stream.synchronize();
        };
        static const std::unique_ptr<Gate, decltype(open)> gate(new Gate(stream), open);
        for (int i = 0; i < 2; ++i) stream.call(Save{"gpu", value}, {.retain = cell});
      },
      "^tenure: exit: [^\n]* 0.1 seconds[^\n]*\n  2 host calls of [^\n]*Save on stream 'saver'\n$");
}

TEST_F(Exit, CallsBehindATrapAreNamed) {
  expect_at_exit(
      [this](const Buffer& cell, const int* value) {
        const Stream gpu = device.create_stream({.ordered = true});
        const Stream host = Device::host().create_stream({.ordered = true});
        host.set_label("saver");
        const Gate gate(gpu);
        gpu.launch(kernel("crash"), {.retain = cell});
        host.call(Save{"host", value}, {.retain = cell});
      },
      "^tenure: exit: [^\n]*failed[^\n]*\n  1 host call of [^\n]*Save on stream 'saver'\n$");
}

}  // namespace
}  // namespace tenure::test
