/// Runs programs through Tenure, and compares the results with a model on the CPU.
#pragma once

#include <map>

#include "tests/random/program.hpp"
#include "tests/support/cuda.hpp"

namespace tenure::test::programs {

/// What the programs so far have exercised.
struct Coverage {
  std::atomic<std::size_t> replayed{0};
  std::atomic<std::size_t> patched{0};
  std::atomic<std::size_t> captured{0};
  std::atomic<std::size_t> built_after_eviction{0};
  std::atomic<std::size_t> changed{0};
  std::atomic<std::size_t> updated{0};
  std::atomic<std::size_t> exceptions{0};
};

/// What one thread's programs share, because it is slow to make.
struct Workbench {
  Workbench(const Device& gpu, const Library& kernels, const Library& early_kernels,
            std::size_t most_bytes, Coverage& counts);

  Device device;
  Kernel mix;
  Kernel early_mix;
  Kernel flip;
  Kernel nothing;
  /// Every buffer starts as a copy of this pinned memory.
  Buffer noise;
  /// Pinned memory for reading results.
  Buffer staging;
  /// The buffers of each kind of memory. Pool memory is allocated afresh instead.
  std::map<Memory, std::vector<Buffer>> buffers;
  Coverage& coverage;
};

/// The first difference from the model, or the first unexpected error. Empty if there is none.
std::string run(const Workbench& bench, const Program& program,
                const std::function<Stream()>& adopt_stream);

}  // namespace tenure::test::programs
