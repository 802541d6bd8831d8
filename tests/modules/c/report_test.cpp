/// How a test suite fails on a report of the race check.
#include <cstdlib>
#include <tenure/cu.hpp>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

void race() {
  const cu::Device host = cu::Device::host();
  const cu::Stream first = host.create_stream();
  const cu::Buffer memory = first.allocate(4);
  cu::check_races(true);
  first.zero(memory);
  host.create_stream().call([] {}, memory);
  cu::check_races(false);
}

using Reports = Test;

TEST_F(Reports, GoToAHandlerWhichIsReleasedWhenItIsReplaced) {
  const auto seen = std::make_shared<std::vector<cu::Error>>();
  cu::set_error_handler([seen](const cu::Error& error) { seen->push_back(error); });
  race();
  ASSERT_EQ(seen->size(), 1U);
  EXPECT_EQ(seen->front().status(), TENURE_ERROR);
  EXPECT_TRUE(mentions(seen->front().what(), {"check: ", "nothing orders"}));
  cu::set_error_handler({});
  EXPECT_EQ(seen.use_count(), 1);
}

TEST_F(Reports, ThatNoHandlerTakesFailTheRunAfterItsExitHandlers) {
  const auto run = [](int status, const std::function<void(const cu::Error&)>& handler) {
    cu::set_error_handler(handler);
    std::atexit([] { std::fputs("last words\n", stderr); });
    race();
    std::exit(status);
  };
  EXPECT_EXIT(run(0, {}), testing::ExitedWithCode(66), "nothing orders.*1 report.*last words");
  EXPECT_EXIT(run(3, {}), testing::ExitedWithCode(3), "nothing orders");
  EXPECT_EXIT(run(0, [](const cu::Error&) {}), testing::ExitedWithCode(0), "^last words");
  EXPECT_EXIT(run(0, [](const cu::Error& error) { throw error; }), testing::ExitedWithCode(66),
              "nothing orders");
}

}  // namespace
}  // namespace tenure::test
