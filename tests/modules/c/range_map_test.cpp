#include "modules/support/range_map.hpp"

#include <random>

#include "tests/support/test.hpp"

namespace tenure::test {
namespace {

TEST(RangeMap, FindsWhatASearchOfAllRangesFinds) {
  using Map = support::RangeMap<int>;
  std::mt19937_64 random(1);
  const auto up_to_bits = [&](unsigned most) { return random() >> (63 - random() % most); };
  Map map;
  std::vector<Map::Range> all;
  const auto first_in = [&](Map::Address begin, Map::Address end) {
    return std::ranges::find_if(all,
                                [&](const auto& it) { return it.begin < end && begin < it.end; });
  };
  for (int turn = 0; turn < 3000; ++turn) {
    const Map::Address begin = up_to_bits(50);
    const Map::Address end = begin + 1 + up_to_bits(45);
    const auto overlapped = first_in(begin, end);
    ASSERT_EQ(map.first_in(begin, end) != nullptr, overlapped != all.end());
    if (overlapped == all.end()) {
      map.insert(begin, end, all.emplace_back(begin, end, turn).value);
    } else if (turn % 2 == 0) {
      map.erase(*map.find(overlapped->begin));
      all.erase(overlapped);
    }
    for (const Map::Address address : {begin - 1, begin, begin + (end - begin) / 2, end - 1, end}) {
      const auto expected = first_in(address, address + 1);
      const Map::Range* found = map.find(address);
      ASSERT_EQ(found != nullptr ? found->value : -1, expected != all.end() ? expected->value : -1);
    }
  }
  EXPECT_GT(all.size(), 20U);
}

}  // namespace
}  // namespace tenure::test
