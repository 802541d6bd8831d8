/// Captures, changes and enqueues on several threads at once.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class GraphThreads : public CudaTest {
 protected:
  static constexpr int cell_count = 4000;

  void SetUp() override {
    CudaTest::SetUp();
    if (!device) return;
    track_owners(false);  // Its lock would order the threads, and hide races.
    cells = ints(Ints(cell_count));
    one = ints({1});
  }

  void TearDown() override {
    cells = one = {};
    CudaTest::TearDown();
    EXPECT_TRUE(eventually([&] { return probe.releases() == terms; }));
  }

  /// A 1 in memory that only its users keep.
  Buffer term(const Stream& through) {
    Buffer buffer = probe.watch(through.allocate(sizeof(int)));
    ++terms;
    through.copy(buffer, one);
    through.synchronize();
    return buffer;
  }

  /// Adds `from` to a cell of its own, so each cell tells how often its launch ran.
  void count_once(const Stream& on, const Buffer& from) {
    const std::size_t cell = used++;
    on.launch(kernel("add"), {}, cells.subbuffer(cell * sizeof(int), sizeof(int)), from, 1);
  }

  Ints counts() {
    synchronize();
    return read(cells.subbuffer(0, used * sizeof(int)));
  }

  Buffer cells;
  Buffer one;
  std::atomic<int> used = 0;
  Probe probe;
  std::atomic<int> terms = 0;
};

TEST_F(GraphThreads, ALaunchBesideACaptureIsCapturedOrRuns) {
  const Stream fork = device.create_stream();
  const Stream aside = device.create_stream();
  std::jthread launcher([&] {
    const Stream mine = device.create_stream();
    while (used < cell_count) {
      const Buffer from = term(mine);
      for (int i = 0; i < 20; ++i) count_once(i % 4 == 0 ? fork : stream, from);
      try {
        stream.synchronize();
      } catch (const UsageError& error) {
        EXPECT_TRUE(mentions(error.what(), {"being captured"}));
      }
    }
  });
  for (int round = 0; used < cell_count; ++round) {
    Capture scope(stream);
    if (round % 4 != 0) {
      aside.launch(scope.end().instantiate());
      continue;
    }
    // This one is abandoned, and with it whatever the other thread gave either stream.
    fork.wait(stream);
  }
  launcher.join();
  const Ints ran = counts();
  EXPECT_EQ(std::ranges::count(ran, 0) + std::ranges::count(ran, 1), std::ssize(ran));
  EXPECT_GT(std::ranges::count(ran, 1), 0);
}

TEST_F(GraphThreads, AStreamBorrowedInItsCaptureIsTheSameStream) {
  void* native = stream.native();
  Capture scope(stream);
  EXPECT_EQ(Stream::borrow(device, native).owner(), stream.owner())
      << "or ending the capture would not exclude its enqueues";
  (void)scope.end();
}

TEST_F(GraphThreads, ALibraryMayDeleteAnExportInACaptureBesideAnotherThreadsLaunch) {
  const Producer producer;
  DLManagedTensorVersioned* exported =
      to_dlpack(from_dlpack(producer.give(ints({3}))), {.consumer = stream});
  Capture scope(stream);
  std::jthread launcher;
  stream.enqueue({one}, [&](void* /*native*/) {
    launcher = std::jthread([&] { count_once(stream, one); });
    settle();  // It gets as far as it can.
    exported->deleter(exported);
  });
  launcher.join();
  stream.launch(scope.end().instantiate());
  EXPECT_EQ(counts(), Ints{1});
  EXPECT_TRUE(producer.deleter.released());
}

/// The driver does not guard a capture's graph, and a record or a wait on a fork changes it too.
TEST_F(GraphThreads, OnlyOneThreadAtATimeGivesACaptureAnything) {
  const Stream fork = device.create_stream();
  const Event event = device.create_event();
  Capture scope(stream);
  fork.wait(stream);
  const std::array<std::function<void()>, 3> commands{
      [&] { fork.record(event); }, [&] { fork.wait(event); }, [&] { count_once(fork, one); }};
  for (const std::function<void()>& command : commands) {
    std::atomic<bool> given = false;
    std::jthread other;
    stream.enqueue({one}, [&](void* /*native*/) {
      other = std::jthread([&] {
        command();
        given = true;
      });
      settle();
      EXPECT_FALSE(given);
    });
  }
  stream.wait(fork);
  stream.launch(scope.end().instantiate());
  EXPECT_EQ(counts(), Ints{1});
}

/// A few streams that come and go, each of which one thread may begin to capture and another end.
TEST_F(GraphThreads, RandomHistoriesRunEachLaunchOnceAndLeaveNothing) {
  struct Lane {
    Stream stream;
    std::optional<Capture> capture;
  };
  std::mutex mutex;
  std::array<Lane, 3> lanes;
  for (Lane& lane : lanes) lane.stream = device.create_stream();
  const Buffer replayed = ints({0});
  std::atomic<int> replays = 0;
  const Graph graph(device);
  const Node node = graph.launch(kernel("add"), {}, replayed, one, 1);
  const Executable shared = graph.instantiate();

  const auto step = [&](std::mt19937& random, const Stream& mine) {
    Lane& lane = lanes.at(random() % lanes.size());
    const unsigned action = random() % 100;
    std::unique_lock lock(mutex);
    const Stream on = lane.stream;
    if (action < 16) {
      if (!lane.capture) return (void)lane.capture.emplace(on);
      mine.launch(lane.capture->end().instantiate());
      return lane.capture.reset();
    }
    if (action < 20 && !lane.capture) {
      lane.stream = action % 2 == 0 ? device.create_stream() : Stream::adopt(device, raw_stream());
    }
    lock.unlock();
    const Buffer from = term(mine);
    if (action % 16 == 0) {
      from.keep_alive(
          own(0, [](int) { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }));
    }
    if (action < 60) return count_once(on, from);
    if (action < 70) return shared.change(node).set_argument(1, from);
    if (action < 76) return node.change().set_argument(1, from);
    if (action < 80) return shared.update(graph);
    if (action < 85) return on.retain(Group{shared, graph});
    mine.launch(shared);
    ++replays;
  };
  {
    std::vector<std::jthread> threads;
    for (unsigned seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        const Stream mine = device.create_stream();
        for (int i = 0; i < 400; ++i) step(random, mine);
      });
    }
  }
  for (Lane& lane : lanes) {
    if (lane.capture) stream.launch(lane.capture->end().instantiate());
  }
  EXPECT_TRUE(counts() == Ints(used, 1));
  EXPECT_EQ(read(replayed), Ints{replays});
}

}  // namespace
}  // namespace tenure::test
