/// An export, and a wait on the host, cover each way by which work can write a tensor.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

/// Queues work on `stream` that sets `x` to `value` without naming it. The result holds the route.
struct Writer {
  const char* name;
  std::function<Handle(const Tensor& x, int value)> write;
};

template <class Base>
class WithWriters : public Base {
 protected:
  [[nodiscard]] std::vector<Writer> writers() const {
    const Stream& on = this->stream;
    const Kernel assign = this->kernel("assign");
    const auto retaining = [&on, assign](const Handle& route, const Tensor& x, int value) {
      on.launch(assign, {.retain = route}, unmanaged(static_cast<int*>(x.data())), value, n);
      return route;
    };
    const auto replaying = [&on](const Graph& graph) -> Handle {
      Executable replay = graph.instantiate();
      on.launch(replay);
      return replay;
    };
    const auto graph_of = [&on, assign](const Tensor& x, int value) {
      Graph graph(on.device());
      graph.launch(assign, {}, x, value, n);
      return graph;
    };
    return {{"a group", [=](const Tensor& x, int value) { return retaining(Group{x}, x, value); }},
            {"a marked view",
             [=](const Tensor& x, int value) {
               return retaining(writes(x.reshape({2, 2})), x, value);
             }},
            {"a replay", [=](const Tensor& x, int value) { return replaying(graph_of(x, value)); }},
            {"an embedded graph",
             [=, &on](const Tensor& x, int value) {
               const Graph outer(on.device());
               outer.embed(graph_of(x, value));
               return replaying(outer);
             }},
            {"another library's view of an export", [&on, assign](const Tensor& x, int value) {
               DLManagedTensorVersioned* ours = to_dlpack(x);
               const Tensor theirs = from_dlpack(
                   Producer().give(x.data(), {.shape = {n}, .device = ours->dl_tensor.device},
                                   [ours] { ours->deleter(ours); }));
               on.launch(assign, {}, theirs, value, n);
               return Handle(theirs);
             }}};
  }
};

using ExportRoutes = WithWriters<CudaTest>;

/// Exports `x` to a consumer on `side`, which copies it to `seen`.
void consume(const Tensor& x, const Stream& side, const Buffer& seen) {
  side.copy(seen, from_dlpack(to_dlpack(x, {.consumer = side})));
}

TEST_F(ExportRoutes, AConsumerSeesWhatEachWrites) {
  const Stream side = device.create_stream();
  const Buffer seen = ints(Ints(n));
  for (const Writer& writer : writers()) {
    SCOPED_TRACE(writer.name);
    const Tensor x = ints(Ints(n)).view({n}, dtype::int32);
    Gate gate(stream);
    const Handle route = writer.write(x, 7);
    consume(x, side, seen);
    std::this_thread::sleep_for(5ms);
    EXPECT_FALSE(side.done());
    gate.open();
    side.synchronize();
    EXPECT_EQ(read(seen), Ints(n, 7));
  }
}

TEST_F(ExportRoutes, WaitUntilUnusedWaitsForEach) {
  for (const Writer& writer : writers()) {
    SCOPED_TRACE(writer.name);
    const Tensor x = ints(Ints(n)).view({n}, dtype::int32);
    Gate gate(stream);
    const Handle route = writer.write(x, 7);
    auto wait = std::async(std::launch::async, [&] { wait_until_unused(x); });
    EXPECT_EQ(wait.wait_for(20ms), std::future_status::timeout);
    gate.open();
  }
}

TEST_F(ExportRoutes, WorkOnOtherTensorsHoldsUpNeither) {
  const Stream side = device.create_stream();
  const Buffer seen = ints(Ints(n));
  for (const Writer& writer : writers()) {
    SCOPED_TRACE(writer.name);
    const Tensor x = ints(Ints(n)).view({n}, dtype::int32);
    const Tensor other = ints(Ints(n)).view({n}, dtype::int32);
    const Handle finished = writer.write(x, 1);
    stream.synchronize();
    const Gate gate(stream);
    const Handle running = writer.write(other, 2);
    wait_until_unused(x);
    consume(x, side, seen);
    EXPECT_EQ(side.download<int>(seen), Ints(n, 1));
  }
}

TEST_F(ExportRoutes, AnExportSubmitsABatchThatHoldsAGroup) {
  const Tensor x = ints(Ints(n)).view({n}, dtype::int32);
  const Batch batch(stream);
  const Handle group = writers().front().write(x, 7);
  (void)from_dlpack(to_dlpack(x));
  EXPECT_EQ(stream.batch_statistics().direct, 1U);
}

TEST_F(ExportRoutes, AReplayThatNoLongerUsesTheTensorIsNotWaitedFor) {
  const Buffer x = ints(Ints(n));
  const Buffer other = ints(Ints(n));
  const Graph graph(device);
  const Node node = graph.launch(kernel("assign"), {}, x, 7, n);
  const Executable replay = graph.instantiate();
  stream.launch(replay);
  replay.change(node).set_argument(0, other);
  stream.synchronize();
  const Gate gate(stream);
  stream.launch(replay);
  wait_until_unused(x);
  EXPECT_FALSE(stream.done());
}

TEST_F(ExportRoutes, AWaitForAResourceCoversTheWorkOnItsBuffers) {
  const MemoryResource pool = device.create_pool();
  const Buffer x = pool.allocate(sizeof(int));
  Gate gate(stream);
  stream.fill(x, 1);
  auto wait = std::async(std::launch::async, [&] { wait_until_unused(pool); });
  EXPECT_EQ(wait.wait_for(20ms), std::future_status::timeout);
  gate.open();
}

using CheckedRoutes = WithWriters<CheckedTest>;

TEST_F(CheckedRoutes, TheCheckTakesAWaitOrAnExportAsOrder) {
  const Stream side = device.create_stream();
  const Buffer seen = ints(Ints(n));
  for (const Writer& writer : writers()) {
    SCOPED_TRACE(writer.name);
    const Tensor x = ints(Ints(n)).view({n}, dtype::int32);
    const Handle first = writer.write(x, 1);
    wait_until_unused(x);
    side.copy(seen, x);
    side.synchronize();
    const Handle second = writer.write(x, 2);
    consume(x, side, seen);
    side.synchronize();
    EXPECT_EQ(take_errors(), std::vector<std::string>{});
  }
}

}  // namespace
}  // namespace tenure::test
