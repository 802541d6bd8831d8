/// A copy that makes its caller wait holds up no other thread.
#include <cstring>
#include <numeric>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

class BlockingCopy : public CudaTest {
 protected:
  /// While `copy` waits for work that `gate` holds up, another thread can go on using `on`.
  void expect_others_to_go_on(const Stream& on, Gate& gate,
                              const std::function<void()>& copy) const {
    auto copying = std::async(std::launch::async, copy);
    EXPECT_EQ(copying.wait_for(50ms), std::future_status::timeout);
    auto others = std::async(std::launch::async, [&] {
      on.launch(kernel("nothing"), {});
      (void)device.create_event();
    });
    EXPECT_EQ(others.wait_for(2s), std::future_status::ready);
    gate.open();
    copying.get();
  }

  /// The same for both ways of copying `x`, which will be 7, to ordinary host memory.
  void expect_others_to_go_on(const Stream& on, const Buffer& x, Gate& gate) const {
    const Buffer host = Device::host().memory().allocate(x.size());
    auto download = std::async(std::launch::async, [&] { return on.download<int>(x); });
    expect_others_to_go_on(on, gate, [&] { on.copy(host, x); });
    on.synchronize();
    EXPECT_EQ(host.values<const int>()[0], 7);
    EXPECT_EQ(download.get(), Ints{7});
  }
};

TEST_F(BlockingCopy, BehindItsOwnStreamsWork) {
  const Buffer x = ints({0});
  Gate gate(stream);
  stream.fill(x, 7);
  expect_others_to_go_on(stream, x, gate);
}

TEST_F(BlockingCopy, BehindWorkThatTenureHasNotSeen) {
  const Buffer x = ints({7});
  CUstream theirs = raw_stream();
  const Stream adopted = Stream::adopt(device, theirs);
  Gate gate(stream);
  const Event event = stream.record();
  const Current current(device);
  RAW(cuStreamWaitEvent, theirs, event.native<CUevent>(), 0);
  expect_others_to_go_on(adopted, x, gate);
}

TEST_F(BlockingCopy, BehindTheProducerOfItsSource) {
  const Stream side = device.create_stream();
  const Buffer x = ints({0});
  Gate gate(side);
  side.fill(x, 7);
  side.mark_ready(x);
  expect_others_to_go_on(stream, x, gate);
}

TEST_F(BlockingCopy, BehindAnotherOrderedStream) {
  const Stream writer = device.create_stream({.ordered = true});
  const Stream reader = device.create_stream({.ordered = true});
  const Buffer x = ints({0});
  Gate gate(writer);
  writer.fill(x, 7);
  expect_others_to_go_on(reader, x, gate);
}

TEST_F(BlockingCopy, OfMoreUploadsThanTheDriverCanStage) {
  for (const std::size_t bytes : {mebibyte / 16, 8 * mebibyte}) {
    const Buffer host = Device::host().memory().allocate(bytes);
    const Buffer x = stream.allocate(bytes);
    Gate gate(stream);
    expect_others_to_go_on(stream, gate, [&] {
      for (std::size_t sent = 0; sent < 8 * mebibyte; sent += bytes) stream.copy(x, host);
    });
  }
}

TEST_F(BlockingCopy, ThatIsMadeInPiecesIsWhole) {
  const std::size_t count = 8 * mebibyte + 3;
  const Buffer host = Device::host().memory().allocate(count * sizeof(int));
  const std::span<int> values = host.values<int>();
  std::iota(values.begin(), values.end(), 0);
  const Buffer x = stream.allocate(host.size());
  stream.copy(x, host);
  EXPECT_EQ(std::memcmp(stream.download<int>(x).data(), host.data(), host.size()), 0);
}

}  // namespace
}  // namespace tenure::test
