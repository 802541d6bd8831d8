#include <cstdlib>

#include "modules/support/paths.hpp"
// Last, because it imports.
#include "tests/support/test.hpp"

namespace tenure::test {
namespace {

bool is_on(const char* value, bool by_default) {
  setenv("TENURE_TEST_SWITCH", value, 1);
  return support::is_on("TENURE_TEST_SWITCH", by_default);
}

TEST(Environment, TakesTheUsualSpellingsOfASwitch) {
  for (const bool by_default : {false, true}) {
    for (const char* off : {"0", "off", "OFF", "False", "no"}) EXPECT_FALSE(is_on(off, by_default));
    for (const char* on : {"1", "on", "true", "yes"}) EXPECT_TRUE(is_on(on, by_default));
    EXPECT_EQ(is_on("", by_default), by_default);
  }
}

}  // namespace
}  // namespace tenure::test
