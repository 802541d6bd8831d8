#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "tests/support/test.hpp"

namespace {

/// Prints the stack of a thread that crashes, since a crash on a GPU machine may not recur. A
/// sanitizer's own handler is left in place.
void print_stack_at_crash() {
  struct sigaction action{};
  sigaction(SIGSEGV, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return;
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  action.sa_handler = [](int) {
    std::array<void*, 64> stack{};
    backtrace_symbols_fd(stack.data(), backtrace(stack.data(), stack.size()), STDERR_FILENO);
    raise(SIGSEGV);
  };
  sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace

/// With --simulated, CUDA and NCCL are the simulated ones.
int main(int argc, char** argv) {
  // Before GoogleTest drops arguments, and in the environment, so that death tests inherit it.
  if (std::ranges::count(std::span(argv, argc), std::string_view("--simulated")) != 0) {
    const auto driver = tenure::test::test_folder() / "libsimulated_cuda.so";
    setenv("TENURE_CUDA_DRIVER", driver.c_str(), 1);
    setenv("TENURE_NCCL_LIBRARY", driver.c_str(), 1);
  }
  // Streams that share a hardware queue would wait at each other's gates.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  // Tests leave the user's compile cache alone.
  setenv("TENURE_CACHE_DIR", (tenure::test::test_folder() / "cache").c_str(), 1);
  unsetenv("TENURE_CACHE");
  print_stack_at_crash();
  tenure::track_owners(true);
  testing::InitGoogleTest(&argc, argv);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  return RUN_ALL_TESTS();
}
