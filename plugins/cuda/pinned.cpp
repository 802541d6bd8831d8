/// Pinned host memory. Freeing it stalls the device, so it is kept in chunks that later buffers
/// reuse. Chunks that have been unused for a whole interval of expiry are freed once the device is
/// idle.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "modules/support/free_ranges.hpp"
#include "modules/support/installed_memory.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

constexpr std::size_t grain = 512;
/// Buffers below this size come from separate chunks, so that a small, long-lived buffer never
/// holds a large chunk.
constexpr std::size_t large = std::size_t{1} << 20U;

/// Up to this much unused memory is not worth a stall.
constexpr std::size_t least_to_expire = std::size_t{64} << 20U;

/// The size of the chunk for a request. Powers of two are the easiest to reuse. For huge requests
/// those would waste too much, so there are eight sizes to each doubling.
std::size_t chunk_size(std::size_t size) {
  constexpr std::size_t huge = std::size_t{256} << 20U;
  return size <= huge ? std::bit_ceil(size) : round_up(size, std::bit_floor(size) / 8);
}

class PinnedPool final : public Resource, detail::Expiring {
 public:
  explicit PinnedPool(Device& device)
      : Resource(device, Space::pinned, Release::after_use, true),
        Expiring(static_cast<Owner&>(*this)) {
    allow_weak_access();
  }

  ~PinnedPool() override {
    release_quietly([this] { free_chunks(0); });
  }

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    // The driver would take all the host's memory before it failed.
    if (bytes > installed_bytes_) return nullptr;
    const std::size_t size = round_up(bytes, grain);
    std::unique_lock lock(mutex_);
    std::optional<support::FreeRanges::Range> range = class_of(size).unused.take(size);
    if (!range) {
      lock.unlock();
      const std::uintptr_t chunk = new_chunk(size);
      if (chunk == 0) return nullptr;
      lock.lock();
      range = {chunk, size, chunk};
      add_chunk(*range);
      lock.unlock();
      // Only after the chunk is listed. An earlier expiry could find no reserve, and stop
      // recurring.
      schedule_expiry();
      lock.lock();
    }
    statistics_.used_bytes += size;
    SizeClass& size_class = class_of(size);
    size_class.peak = std::max(size_class.peak, size_class.used += size);
    shrink_if_too_large(lock);
    return pointer(range->address);
  }

  void deallocate(void* data, std::size_t bytes, void* /*stream*/) override {
    const std::size_t size = round_up(bytes, grain);
    std::unique_lock lock(mutex_);
    auto& [base, chunk] = *std::prev(chunks_.upper_bound(address(data)));
    class_of(size).unused.add({address(data), size, base});
    chunk.last_used = interval_;
    statistics_.used_bytes -= size;
    class_of(size).used -= size;
    shrink_if_too_large(lock);
  }

  void trim(std::size_t keep) override {
    free_chunks(keep);
    const std::scoped_lock lock(mutex_);
    for (SizeClass& size_class : classes_)
      size_class.peak = std::min(size_class.peak, statistics_.reserved_bytes);
  }

  MemoryStatistics statistics() override {
    const std::scoped_lock lock(mutex_);
    return statistics_;
  }

 private:
  /// The small buffers, or the large ones.
  struct SizeClass {
    support::FreeRanges unused;
    std::size_t used = 0;
    std::size_t peak = 0;
  };

  struct Chunk {
    std::size_t size = 0;
    /// The interval of expiry in which a buffer was last freed from it.
    std::uint64_t last_used = 0;
  };

  std::size_t free_bytes() override { return unlimited; }

  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    return {{given.address, round_up(given.bytes, grain)}};
  }

  bool expire() override {
    std::unique_lock lock(mutex_);
    const std::uint64_t ended = interval_++;
    std::size_t expired = 0;
    for (const auto& [base, chunk] : chunks_) {
      const auto has_all = [&](const SizeClass& size_class) {
        return size_class.unused.has_chunk(base, chunk.size);
      };
      if (chunk.last_used < ended && std::ranges::any_of(classes_, has_all)) expired += chunk.size;
    }
    const bool holds_more = statistics_.reserved_bytes > least_to_expire;
    if (expired <= least_to_expire || std::exchange(expiring_, true)) return holds_more;
    lock.unlock();
    (void)when_idle(Handle::share(*this), [this] {
      std::unique_lock again(mutex_);
      expiring_ = false;
      const std::uint64_t last_ended = interval_ - 1;
      again.unlock();
      free_chunks(0, last_ended);
    });
    return true;
  }

  SizeClass& class_of(std::size_t size) { return classes_[size < large ? 0 : 1]; }
  [[nodiscard]] std::size_t most_to_keep() const {
    return 2 * (classes_[0].peak + classes_[1].peak);
  }

  /// Allocates a chunk for a request of `size`. Returns zero if there is not enough memory.
  [[nodiscard]] std::uintptr_t new_chunk(std::size_t size) const {
    void* data = nullptr;
    const CUresult result = RelaxedScope(context.get())
                                ->cuMemHostAlloc(&data, chunk_size(size), CU_MEMHOSTALLOC_PORTABLE);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
    check(result, "allocate pinned memory");
    return address(data);
  }

  /// `first` is the part of the chunk that is in use.
  void add_chunk(support::FreeRanges::Range first) {
    const std::size_t size = chunk_size(first.size);
    chunks_.emplace(first.chunk, Chunk{.size = size});
    if (size > first.size) {
      class_of(first.size).unused.add({first.chunk + first.size, size - first.size, first.chunk});
    }
    statistics_.reserved_bytes += size;
    statistics_.peak_reserved_bytes =
        std::max(statistics_.peak_reserved_bytes, statistics_.reserved_bytes);
  }

  /// Frees chunks, once the device is idle, if the reserve is over twice the peak use. Requests
  /// that keep growing leave chunks behind that are too small to reuse.
  void shrink_if_too_large(std::unique_lock<detail::Mutex<detail::Lock::leaf>>& lock) noexcept {
    if (statistics_.reserved_bytes <= most_to_keep() || std::exchange(shrinking_, true)) return;
    lock.unlock();
    release_quietly([this] {
      (void)when_idle(Handle::share(*this), [this] {
        std::unique_lock again(mutex_);
        shrinking_ = false;
        const std::size_t keep = most_to_keep();
        again.unlock();
        free_chunks(keep);
      });
    });
  }

  /// Frees unused chunks until at most `keep` bytes are reserved. The smallest go first, since a
  /// larger chunk can serve their requests too. Chunks that were used in the interval `spare_from`
  /// or later are kept.
  void free_chunks(std::size_t keep, std::uint64_t spare_from = UINT64_MAX) {
    std::unique_lock lock(mutex_);
    std::vector<std::pair<std::size_t, std::uintptr_t>> by_size;
    for (const auto& [base, chunk] : chunks_) by_size.emplace_back(chunk.size, base);
    std::ranges::sort(by_size);
    for (const auto& [size, chunk] : by_size) {
      if (statistics_.reserved_bytes <= keep) return;
      const auto still = chunks_.find(chunk);
      if (still == chunks_.end() || still->second.size != size) continue;
      if (still->second.last_used >= spare_from) continue;
      if (!classes_[0].unused.take_chunk(chunk, size) &&
          !classes_[1].unused.take_chunk(chunk, size))
        continue;
      chunks_.erase(still);
      statistics_.reserved_bytes -= size;
      lock.unlock();
      check(RelaxedScope(context.get())->cuMemFreeHost(pointer(chunk)), "free pinned memory");
      lock.lock();
    }
  }

  const std::size_t installed_bytes_ = support::installed_memory();
  detail::Mutex<detail::Lock::leaf> mutex_;
  /// By address.
  std::map<std::uintptr_t, Chunk> chunks_;
  std::array<SizeClass, 2> classes_;
  MemoryStatistics statistics_;
  std::uint64_t interval_ = 0;
  // Whether a job to shrink, or to expire, is already waiting for the device to be idle.
  bool shrinking_ = false;
  bool expiring_ = false;
};

}  // namespace

Ref<Allocator> make_pinned_pool(Device& device) { return make_owner<PinnedPool>(device); }

}  // namespace tenure::cuda
