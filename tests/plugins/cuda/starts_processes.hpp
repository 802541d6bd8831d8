#pragma once

#include <cstdlib>

#include "tests/support/cuda.hpp"

namespace tenure::test {

/// For a test that starts processes. They open the GPU with the driver's usual number of hardware
/// queues, which takes much less time than with the number that other tests ask for.
class StartsProcesses : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    setenv(variable, "8", 1);
  }

  void TearDown() override {
    setenv(variable, before_.c_str(), 1);
    CudaTest::TearDown();
  }

 private:
  static constexpr const char* variable = "CUDA_DEVICE_MAX_CONNECTIONS";
  std::string before_ = support::environment(variable);
};

}  // namespace tenure::test
