/// The calls of one group run at the same time, so none may write what another uses.
#include "tests/modules/communication/ranks.hpp"

namespace tenure::test {
namespace {

using GroupOfTwoRanks = TwoRanks;

TEST_F(GroupOfTwoRanks, CallsThatDependOnEachOtherAreRefusedAndIndependentOnesRun) {
  const int other = 1 - rank;
  const Stream side = device.create_stream();
  const Tensor x = up({1, 1});
  const Tensor y = up({0, 0});
  const Tensor z = up({0, 0});
  const Tensor whole = up({0, 0, 0, 0});
  const auto refused = [](const std::function<void()>& first, const std::function<void()>& second,
                          std::string_view words) {
    const auto both = [&] {
      first();
      Communicator::group(second);
    };
    return refuses([&] { Communicator::group(both); }, {"group", words});
  };
  const auto y_from_x = [&] { world.all_reduce(stream, y, x); };
  EXPECT_TRUE(refused(
      y_from_x, [&] { world.all_reduce(stream, z, y); },
      "call 1 (all_reduce) writes memory that call 2 (all_reduce) reads"));
  EXPECT_TRUE(refused(
      y_from_x, [&] { world.all_to_all(side, x, z); },
      "call 2 (all_to_all) writes memory that call 1 (all_reduce) reads"));
  EXPECT_TRUE(refused(y_from_x, y_from_x, "(all_reduce) also writes"));
  EXPECT_TRUE(refused([&] { world.send(stream, x, other); },
                      [&] { world.receive(stream, x.slice(0, 1, 2), other); },
                      "call 2 (receive) writes memory that call 1 (send) reads"));
  EXPECT_TRUE(refused([&] { world.all_gather(stream, whole, x); },
                      [&] { world.send(stream, whole.slice(0, 3, 4), other); }, "(all_gather)"));
  EXPECT_TRUE(refused([&] { world.reduce_scatter(stream, y, whole); },
                      [&] { world.receive(stream, whole.slice(0, 3, 4), other); },
                      "(reduce_scatter)"));
  EXPECT_EQ(down(y), (Ints{0, 0}));

  // Two calls read `x`, and two work in place on neighbouring bytes.
  stream.fill(whole, 2);
  Communicator::group([&] {
    y_from_x();
    world.all_reduce(stream, z, x, Reduction::max);
    for (const Tensor& half : {whole.slice(0, 0, 2), whole.slice(0, 2, 4)}) {
      world.all_reduce(stream, half, half);
    }
  });
  EXPECT_EQ(down(y), (Ints{2, 2}));
  EXPECT_EQ(down(z), (Ints{1, 1}));
  EXPECT_EQ(down(whole), Ints(4, 4));

  // A rank's own part of a gather in place is not written, by either spelling.
  const Tensor parts = up(by_rank({5, 0}, {0, 6}));
  const Tensor own = parts.select(0, rank);
  Communicator::group([&] {
    for (int peer = 0; peer < 2; ++peer) {
      world.send(stream, own, peer);
      world.receive(stream, parts.select(0, peer), peer);
    }
  });
  EXPECT_EQ(down(parts), (Ints{5, 6}));
  Communicator::group([&] {
    world.all_gather(stream, parts, own);
    world.all_gather(stream, y, own);
  });
  EXPECT_EQ(down(y), (Ints{5, 6}));
}

}  // namespace
}  // namespace tenure::test
