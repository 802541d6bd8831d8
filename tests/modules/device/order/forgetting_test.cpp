/// Ordered streams keep no memory for work that has finished.
#include "tests/support/heap.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Forgetting : public Test {
 protected:
  /// By how much the heap grows over `rounds` calls of `round`, each with a new range of memory.
  [[nodiscard]] std::int64_t growth(std::size_t rounds,
                                    const std::function<void(const Buffer&)>& round) const {
    const auto run = [&](std::size_t from) {
      for (std::size_t i = from; i < from + rounds; ++i) round(all.subbuffer(i * range, range));
      return static_cast<std::int64_t>(heap_bytes());
    };
    const std::int64_t warm = run(0);
    return run(rounds) - warm;
  }

  void write_each_byte(const Buffer& part) const {
    for (std::size_t i = 0; i < part.size(); ++i) first.zero(part.subbuffer(i, 1));
  }

  void TearDown() override {
    first = second = {};
    all = {};
    Test::TearDown();
  }

  /// The uses of so many views take about 100 kB.
  static constexpr std::size_t range = 500;
  Stream first = Device::host().create_stream({.ordered = true});
  Stream second = Device::host().create_stream({.ordered = true});
  Buffer all = Device::host().memory().allocate(100 * range);
};

TEST_F(Forgetting, EachSortOfWaitForgetsTheUses) {
  const std::vector<std::function<void()>> waits{
      [&] { first.synchronize(); }, [] { synchronize(); }, [&] { wait_until_unused(all); },
      [&] { EXPECT_TRUE(eventually([&] { return first.done(); })); },
      [&] {
        second.zero(all);
        second.synchronize();
      }};
  for (std::size_t which = 0; which < waits.size(); ++which) {
    all = Device::host().memory().allocate(all.size());
    const auto round = [&](const Buffer& part) {
      write_each_byte(part);
      waits[which]();
    };
    EXPECT_LT(growth(1, round), 40'000) << which;
  }
}

TEST_F(Forgetting, UsesStayFewIfTheProgramWaitsByOtherMeans) {
  const auto round = [&](const Buffer& part) {
    write_each_byte(part);
    first.record().synchronize();
  };
  EXPECT_LT(growth(40, round), 1'000'000);
}

TEST_F(Forgetting, UnfinishedUsesAreKept) {
  const Buffer copy = Device::host().memory().allocate(1);
  first.fill(all, std::uint8_t{1});
  Gate gate(first);
  write_each_byte(all.subbuffer(0, 10 * range));
  second.zero(copy);
  second.synchronize();
  wait_until_unused(copy);
  second.copy(copy, all.subbuffer(0, 1));
  settle();
  EXPECT_FALSE(second.done());
  gate.open();
  second.synchronize();
  EXPECT_EQ(copy.values<const std::uint8_t>()[0], 0);
}

}  // namespace
}  // namespace tenure::test
