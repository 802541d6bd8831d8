/// Results, lifetimes and failures, between two processes.
#include <complex>

#include "tests/modules/communication/ranks.hpp"

namespace tenure::test {
namespace {

using namespace std::chrono_literals;

/// One of each, on rank 0's {1, 2, 3, 4} and rank 1's {10, 20, 30, 40}.
struct Collective {
  const char* name;
  std::function<void(const Communicator&, const Stream&, const Tensor& to, const Tensor& from)>
      call;
  std::array<Ints, 2> expected;
};

std::vector<Collective> every_collective() {
  using World = const Communicator&;
  using On = const Stream&;
  using Of = const Tensor&;
  return {
      {"all_reduce",
       [](World world, On on, Of to, Of from) { world.all_reduce(on, to, from); },
       {{{11, 22, 33, 44}, {11, 22, 33, 44}}}},
      {"reduce",
       [](World world, On on, Of to, Of from) {
         world.reduce(on, to, from, 1, Reduction::product);
       },
       {{{0, 0, 0, 0}, {10, 40, 90, 160}}}},
      {"broadcast",
       [](World world, On on, Of to, Of from) {
         world.broadcast(on, world.rank() == 1 ? from : to, 1);
       },
       {{{10, 20, 30, 40}, {0, 0, 0, 0}}}},
      {"all_gather",
       [](World world, On on, Of to, Of from) { world.all_gather(on, to, from.slice(0, 0, 2)); },
       {{{1, 2, 10, 20}, {1, 2, 10, 20}}}},
      {"reduce_scatter",
       [](World world, On on, Of to, Of from) {
         world.reduce_scatter(on, to.slice(0, 0, 2), from.reshape({2, 2}), Reduction::min);
       },
       {{{1, 2, 0, 0}, {3, 4, 0, 0}}}},
      {"all_to_all",
       [](World world, On on, Of to, Of from) { world.all_to_all(on, to, from); },
       {{{1, 2, 10, 20}, {3, 4, 30, 40}}}},
      {"send",
       [](World world, On on, Of to, Of from) {
         world.rank() == 0 ? world.send(on, from, 1) : world.receive(on, to, 0);
       },
       {{{0, 0, 0, 0}, {1, 2, 3, 4}}}},
      {"group",
       [](World world, On on, Of to, Of from) {
         Communicator::group([&] {
           world.send(on, from, 1 - world.rank());
           Communicator::group([&] { world.receive(on, to, 1 - world.rank()); });
         });
       },
       {{{10, 20, 30, 40}, {1, 2, 3, 4}}}}};
}

class Collectives : public TwoRanks {
 protected:
  [[nodiscard]] Tensor source() const { return up(by_rank({1, 2, 3, 4}, {10, 20, 30, 40})); }
};

TEST_F(Collectives, EachGivesTheRightValuesAndKeepsWhatIsDroppedInFlight) {
  for (const Collective& each : every_collective()) {
    SCOPED_TRACE(each.name);
    Tensor to = up({0, 0, 0, 0});
    each.call(world, stream, to, source());
    EXPECT_EQ(down(to), each.expected[rank]);

    const Probe probe;
    const Stream side = device.create_stream();
    to = up({0, 0, 0, 0});
    Tensor from = probe.watch(source());
    stream.synchronize();
    Gate gate(side);
    each.call(world, side, to, std::exchange(from, {}));
    // A rank that only receives has not used it.
    const bool is_used = std::string_view(each.name) != (rank == 0 ? "broadcast" : "send");
    EXPECT_EQ(probe.held(), is_used);
    stream.fill(stream.empty<int>({n}), -1);
    gate.open();
    side.synchronize();
    EXPECT_EQ(down(to), each.expected[rank]);
    EXPECT_TRUE(probe.released());
  }
}

TEST_F(Collectives, EachCanBeReplayedAfterItsSourceAndCommunicatorAreDropped) {
  const Probe probe;
  std::vector<std::pair<Executable, Tensor>> replays;
  for (const Collective& each : every_collective()) {
    const Tensor to = up({0, 0, 0, 0});
    const Tensor from = source();
    each.call(world, stream, to, from);
    replays.emplace_back(capture(stream, [&] { each.call(world, stream, to, from); }).instantiate(),
                         to);
  }
  probe.watch(std::exchange(world, {}));
  for (int turn = 0; turn < 2; ++turn) {
    for (std::size_t i = 0; i < replays.size(); ++i) {
      stream.zero(replays[i].second);
      stream.launch(replays[i].first);
      EXPECT_EQ(down(replays[i].second), every_collective()[i].expected[rank]);
    }
  }
  EXPECT_TRUE(probe.held());
  replays.clear();
  EXPECT_TRUE(probe.released());
}

TEST_F(Collectives, OtherTypesAndReductionsWorkInPlace) {
  const auto reduced = [&]<class T>(T first, T second, Reduction reduction) {
    const Tensor value = stream.upload(std::array{rank == 0 ? first : second});
    world.all_reduce(stream, value, value, reduction);
    T result{};
    stream.copy(std::span(&result, 1), value);
    return result;
  };
  EXPECT_EQ(reduced(1.0F, 2.0F, Reduction::average), 1.5F);
  EXPECT_EQ(reduced(1.0, -2.0, Reduction::max), 1.0);
  EXPECT_EQ(reduced(std::int8_t{-3}, std::int8_t{2}, Reduction::min), -3);
  EXPECT_EQ(reduced(std::uint64_t{1} << 63U, std::uint64_t{1}, Reduction::min), 1U);
  EXPECT_EQ(reduced(true, false, Reduction::min), false);
  EXPECT_EQ(reduced(std::complex(1.0F, 2.0F), std::complex(3.0F, 4.0F), Reduction::sum),
            std::complex(4.0F, 6.0F));

  const Tensor whole =
      stream.upload(std::vector<std::int16_t>(2, static_cast<std::int16_t>(rank + 1)));
  world.all_gather(stream, whole, whole.select(0, rank));
  EXPECT_EQ(stream.download<std::int16_t>(whole), (std::vector<std::int16_t>{1, 2}));
}

TEST_F(Collectives, MatchElementsByIndexWhereTheRanksOrderTheirAxesDifferently) {
  const auto square = [&](const Ints& values, bool by_columns) {
    const Tensor rows = stream.empty<int>({2, 2});
    const Tensor laid_out = by_columns ? rows.permute({1, 0}) : rows;
    stream.copy(laid_out, values);
    return laid_out;
  };
  const Ints mine = by_rank({1, 2, 3, 4}, {10, 20, 30, 40});
  const Tensor both = square(mine, rank == 0);
  world.all_reduce(stream, both, both);
  EXPECT_EQ(down(both), (Ints{11, 22, 33, 44}));

  const Tensor from = square({0, 0, 0, 0}, rank == 1);
  const Tensor to = square({0, 0, 0, 0}, true);
  Communicator::group([&] {
    world.send(stream, from, 1 - rank);
    world.receive(stream, to, 1 - rank);
    stream.copy(from, mine);  // It is queued before the group's calls are.
  });
  EXPECT_EQ(down(to), by_rank({10, 20, 30, 40}, {1, 2, 3, 4}));

  const auto twice = [&] {
    world.all_reduce(stream, to, to);
    world.all_reduce(stream, from, to);
  };
  EXPECT_TRUE(refuses([&] { Communicator::group(twice); }, {"writes memory that"}));
}

TEST_F(Collectives, OrderedStreamsWaitForThemAndBatchesDoNotOvertakeThem) {
  const Stream compute = device.create_stream({.ordered = true});
  const Stream exchange = device.create_stream({.ordered = true});
  const Tensor x = up({0, 0, 0, 0});
  const Tensor y = up({0, 0, 0, 0});
  stream.synchronize();
  Gate gate(compute);
  compute.fill(x, rank + 1);
  world.all_reduce(exchange, y, x);
  batch(compute, [&] {
    compute.launch(kernel("add"), {}, y, y, n);
    world.all_reduce(compute, y, y);
    compute.fill(x, 0);
  });
  EXPECT_FALSE(exchange.done());
  gate.open();
  EXPECT_EQ(compute.download<int>(y), Ints(n, 12));
}

TEST_F(Collectives, AGroupOnTwoStreamsKeepsTheTensorsOfBoth) {
  const Stream side = device.create_stream();
  const Tensor to = up({0, 0, 0, 0});
  const auto swap = [&](Tensor from) {
    Communicator::group([&] {
      world.receive(stream, to, 1 - rank);
      world.send(side, std::exchange(from, {}), 1 - rank);
    });
  };
  swap(source());
  synchronize();
  const Probe probe;
  Tensor from = probe.watch(source());
  stream.zero(to);
  Gate gate(side);
  swap(std::move(from));
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(down(to), by_rank({10, 20, 30, 40}, {1, 2, 3, 4}));
  EXPECT_TRUE(probe.released());
}

TEST_F(Collectives, ASplitOrdersByKeyAndOutlivesItsParent) {
  const Communicator turned = world.split(7, -rank);
  const Communicator alone = world.split(rank == 0 ? std::optional(0) : std::nullopt);
  world = {};
  EXPECT_EQ(turned.rank(), 1 - rank);
  EXPECT_EQ(alone ? alone.size() : 0, 1 - rank);
  const Tensor whole = up({0, 0});
  turned.all_gather(stream, whole, up({rank}));
  EXPECT_EQ(down(whole), (Ints{1, 0}));
}

TEST_F(Collectives, WrongShapesAreRefusedAndNothingIsSent) {
  const Tensor x = source();
  const Tensor odd = up({1, 2, 3});
  EXPECT_TRUE(
      refuses([&] { world.all_gather(stream, x, odd); }, {"all_gather", "[4]", "2 parts", "[3]"}));
  EXPECT_TRUE(
      refuses([&] { world.reduce_scatter(stream, x.slice(0, 1, 3), x); }, {"overlap", "place"}));
  EXPECT_TRUE(refuses([&] { world.all_to_all(stream, odd, up({1, 2, 3})); }, {"2 equal parts"}));
  const Tensor nibbles = stream.empty({1}, DType::parse("float4_e2m1fn"));
  EXPECT_TRUE(
      refuses([&] { world.all_gather(stream, stream.empty({2}, nibbles.dtype()), nibbles); },
              {"whole number of bytes"}));
  EXPECT_TRUE(refuses(
      [&] {
        Communicator::group([&] {
          if (rank == 0) world.send(stream, x, 1);
          world.send(stream, x, 2);
        });
      },
      {"peer is 2", "0 to 1"}));
  world.all_reduce(stream, x, x);
  EXPECT_EQ(down(x), (Ints{11, 22, 33, 44}));
}

TEST_F(Collectives, AKilledRankEndsTheOtherWithAnErrorAndNothingIsLeft) {
  Communicator hasty = connect(short_limit());
  const Probe probe;
  const Stream later = device.create_stream();
  if (rank == 0) {
    const Tensor x = probe.watch(source());
    hasty.all_reduce(stream, x, x);
    later.wait(stream);
    probe.watch(std::exchange(hasty, {}));  // It is still watched after its last handle has gone.
  }
  lose_rank_1();
  // The stream that took the results is told too.
  EXPECT_TRUE(refuses<DeviceError>([&] { later.synchronize(); }, {"a communicator has failed"}));
  EXPECT_TRUE(refuses<DeviceError>([&] { stream.synchronize(); }, {"a communicator has failed"}));
  EXPECT_EQ(down(up({5})), Ints{5});
  EXPECT_TRUE(eventually([&] { return probe.releases() == 2; }));
  EXPECT_EQ(take_errors().size(), 1U);
}

TEST_F(Collectives, AKilledRankEndsAReplayAndLaterOnesAreRefused) {
  const Communicator hasty = connect(short_limit());
  const Tensor x = source();
  const Executable replay = capture(stream, [&] { hasty.all_reduce(stream, x, x); }).instantiate();
  stream.launch(replay);
  stream.synchronize();
  if (rank == 0) stream.launch(replay);
  lose_rank_1();
  EXPECT_TRUE(refuses<DeviceError>(synchronize, {"a communicator has failed"}));
  EXPECT_TRUE(refuses<DeviceError>([&] { stream.launch(replay); }, {"a communicator has failed"}));
  EXPECT_TRUE(refuses<DeviceError>([&] { hasty.all_reduce(stream, x, x); }, {"start a new one"}));
  stream.launch(capture(stream, [&] { stream.fill(x, 3); }).instantiate());
  EXPECT_EQ(down(x), Ints(n, 3));
  EXPECT_EQ(take_errors().size(), 1U);
}

TEST_F(Collectives, AKilledRankEndsACallThatWaitsForIt) {
  const Communicator hasty = connect(short_limit());
  lose_rank_1();
  EXPECT_TRUE(refuses<DeviceError>([&] { return hasty.split(0); }, {"a communicator has failed"}));
}

TEST_F(Collectives, ALongRunOfThemIsNotTakenForADeadRank) {
  const Communicator hasty = connect(short_limit());
  const auto until = std::chrono::steady_clock::now() + 1.5 * short_limit();
  // Two are always queued, so the stream is never seen idle.
  const Tensor more = device.pinned_memory().empty({1}, dtype::int32);
  const Tensor x = source();
  for (more.values<int>()[0] = 1; more.values<int>()[0] != 0;) {
    stream.fill(x.slice(0, 0, 1), std::chrono::steady_clock::now() < until ? 1 : 0);
    hasty.all_reduce(stream, x, x, Reduction::min);
    stream.copy(more, x.slice(0, 0, 1));
    const Event known = stream.record();
    hasty.all_reduce(stream, x, x, Reduction::min);
    known.synchronize();
  }
  EXPECT_EQ(down(x), (Ints{0, 2, 3, 4}));
}

}  // namespace
}  // namespace tenure::test
