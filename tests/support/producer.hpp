#pragma once

#include "tests/support/test.hpp"

namespace tenure::test {

struct Description {
  std::vector<std::int64_t> shape{};
  /// If this is empty, the tensor's strides are null.
  std::vector<std::int64_t> strides{};
  DLDataType dtype{kDLInt, 32, 1};
  DLDevice device{kDLCPU, 0};
  std::uint64_t byte_offset = 0;
  std::uint64_t flags = 0;
};

/// Another library's side of DLPack. Each tensor it gives is the only owner of its storage.
class Producer {
 public:
  /// Gives a tensor over `data`, whose deleter calls `release`.
  DLManagedTensorVersioned* give(void* data, Description description,
                                 std::function<void()> release = {}) const;
  DLManagedTensor* give_legacy(void* data, Description description,
                               std::function<void()> release = {}) const;
  /// Gives a tensor over the host ints 0, 1, 2 and so on, which the deleter overwrites and frees.
  [[nodiscard]] DLManagedTensorVersioned* give_counting(std::vector<std::int64_t> shape) const;
  /// Gives a tensor of ints over `storage`, which the deleter drops.
  [[nodiscard]] DLManagedTensorVersioned* give(const Buffer& storage) const;

  /// Counts deleter calls.
  Probe deleter;
};

}  // namespace tenure::test
