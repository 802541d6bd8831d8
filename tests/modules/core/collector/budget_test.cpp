#include "modules/core/collector/budget.hpp"
// Last, because it imports.
#include "tests/support/test.hpp"

namespace tenure::test {
namespace {

using detail::Budget;
using support::Coverage;

TEST(Coverage, AgreesWithCountingEveryByte) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    Coverage coverage;
    std::vector<Coverage::Range> ranges;
    for (int step = 0; step < 300; ++step) {
      if (ranges.empty() || random() % 5 < 3) {
        coverage.add(ranges.emplace_back(1 + random() % 200, random() % (2 + seed)));
      } else {
        std::swap(ranges[random() % ranges.size()], ranges.back());
        coverage.remove(ranges.back());
        ranges.pop_back();
      }
      std::array<bool, 256> covered{};
      std::array<bool, 256> continues{};
      for (const auto [address, bytes] : ranges) {
        for (std::size_t i = 0; i < bytes; ++i) {
          covered.at(address + i) = true;
          continues.at(address + i) |= i > 0;
        }
      }
      const std::size_t bytes = std::ranges::count(covered, true);
      ASSERT_EQ(coverage.bytes(), bytes) << "seed " << seed;
      ASSERT_EQ(coverage.pieces(), bytes - std::ranges::count(continues, true)) << "seed " << seed;
    }
  }
}

TEST(Coverage, TakesRangesWithNoAddressAndPastTheEnd) {
  Coverage coverage;
  const std::array<Coverage::Range, 4> ranges{
      {{0, 5}, {0, 5}, {UINTPTR_MAX, 1}, {UINTPTR_MAX - 2, 9}}};
  for (const auto range : ranges) coverage.add(range);
  EXPECT_EQ(coverage.bytes(), 13U);
  for (const auto range : ranges) coverage.remove(range);
  EXPECT_EQ(coverage.pieces(), 0U);
}

TEST(Budget, CountsEachScarceThingOnceUnlessItIsTurnedOff) {
  Budget budget;
  const std::array<char, Budget::most_scarce> things{};
  std::vector<Budget::Charge> charges;
  for (const char& thing : things) {
    ASSERT_FALSE(budget.holds_up_scarce());
    for (int i = 0; i < 2; ++i) charges.push_back(budget.add({.scarce = &thing}));
  }
  EXPECT_TRUE(budget.holds_up_scarce());
  EXPECT_FALSE(budget.exceeded());
  const std::size_t limit = budget.set_limit(unlimited);
  EXPECT_FALSE(budget.holds_up_scarce());
  budget.set_limit(limit);
  budget.remove(charges[0]);
  EXPECT_TRUE(budget.holds_up_scarce());
  budget.remove(charges[1]);
  EXPECT_FALSE(budget.holds_up_scarce());
}

TEST(Budget, IsExceededByTheUnionAndNotTheSum) {
  Budget budget;
  budget.set_limit(100);
  std::vector<Budget::Charge> charges;
  for (std::uintptr_t address = 1; address <= 51; ++address) {
    charges.push_back(budget.add({nullptr, {address, 50}}));
    ASSERT_FALSE(budget.exceeded());
  }
  const Budget::Charge apart = budget.add({nullptr, {500, 1}});
  EXPECT_TRUE(budget.exceeded());
  for (const Budget::Charge& charge : charges) budget.remove(charge);
  EXPECT_FALSE(budget.exceeded());
  budget.remove(budget.add({nullptr, {600, 7}}));
  EXPECT_EQ(budget.pending_bytes(), 1U);
  budget.remove(apart);
  EXPECT_EQ(budget.pending_bytes(), 0U);
}

TEST(Budget, HoldsUpOneDomainOrWithNoneAll) {
  const std::array<int, 2> devices{};
  Budget budget;
  budget.set_limit(10);
  const Budget::Charge large = budget.add({&devices[0], {100, 50}});
  EXPECT_FALSE(budget.holds_up(&devices[0], {})) << "one piece may be of any size";
  const Budget::Charge small = budget.add({&devices[0], {200, 5}});
  EXPECT_TRUE(budget.exceeded() && budget.holds_up(&devices[0], {}));
  EXPECT_FALSE(budget.holds_up(&devices[0], std::array{large.range}));
  EXPECT_FALSE(budget.holds_up(&devices[1], {}));
  budget.remove(large);
  budget.remove(small);
  EXPECT_FALSE(budget.exceeded());
  for (const auto range : {large.range, small.range}) (void)budget.add({nullptr, range});
  EXPECT_TRUE(budget.holds_up(&devices[1], {}));
}

}  // namespace
}  // namespace tenure::test
