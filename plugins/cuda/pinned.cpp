/// Pinned host memory. Freeing it stalls the device, so freed blocks are kept for the next request.
module;
#include <cuda.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

/// Eight sizes to each doubling, so that at most an eighth is wasted.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 512);
  return (bytes + step - 1) / step * step;
}

class PinnedPool final : public Resource {
 public:
  explicit PinnedPool(Device& device) : Resource(device, Space::pinned, Release::after_use, true) {}

  ~PinnedPool() override {
    release_quietly([this] { free_blocks(0); });
  }

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    const std::size_t size = block_size(bytes);
    std::unique_lock lock(mutex_);
    void* data = nullptr;
    if (const auto spare = spare_.find(size); spare != spare_.end()) {
      data = spare_.extract(spare).mapped();
    } else {
      lock.unlock();
      const CUresult result =
          RelaxedScope(context.get())->cuMemHostAlloc(&data, size, CU_MEMHOSTALLOC_PORTABLE);
      if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
      check(result, "allocate pinned memory");
      lock.lock();
      statistics_.reserved_bytes += size;
      statistics_.peak_reserved_bytes =
          std::max(statistics_.peak_reserved_bytes, statistics_.reserved_bytes);
    }
    statistics_.used_bytes += size;
    return data;
  }

  void deallocate(void* data, std::size_t bytes, void* /*stream*/) override {
    const std::scoped_lock lock(mutex_);
    spare_.emplace(block_size(bytes), data);
    statistics_.used_bytes -= block_size(bytes);
  }

  void trim(std::size_t keep) override { free_blocks(keep); }

  MemoryStatistics statistics() override {
    const std::scoped_lock lock(mutex_);
    return statistics_;
  }

 private:
  std::size_t free_bytes() override { return unlimited; }

  void free_blocks(std::size_t keep) {
    for (std::unique_lock lock(mutex_); statistics_.reserved_bytes > keep && !spare_.empty();
         lock.lock()) {
      const auto block = spare_.extract(std::prev(spare_.end()));
      statistics_.reserved_bytes -= block.key();
      lock.unlock();
      check(RelaxedScope(context.get())->cuMemFreeHost(block.mapped()), "free pinned memory");
    }
  }

  std::mutex mutex_;
  std::multimap<std::size_t, void*> spare_;
  MemoryStatistics statistics_;
};

}  // namespace

MemoryResource make_pinned_pool(Device& device) {
  return MemoryResource(make_owner<PinnedPool>(device));
}

}  // namespace tenure::cuda
