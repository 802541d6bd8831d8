#include "modules/device/memory/block_cache.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <new>
#include <utility>

namespace tenure::detail {
namespace {

/// The least excess over the peak that `evict_for` allows. The driver's pools grow in steps of this
/// size anyway.
constexpr std::size_t least_slack = std::size_t{32} << 20U;
constexpr std::size_t most_empty_bins = 256;

}  // namespace

std::size_t BlockCache::size_for(std::size_t bytes) noexcept {
  if (bytes > small) return bytes;
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 512);
  return (bytes + step - 1) & ~(step - 1);
}

std::optional<BlockCache::Block> BlockCache::take(std::size_t size,
                                                  std::uint64_t through) noexcept {
  const auto found = bins_.find(size);
  if (found == bins_.end()) return std::nullopt;
  Bin& bin = found->second;
  Block* const first = bin.blocks.data();
  if (std::exchange(bin.passed_over_for, through) != through) {
    while (bin.heap_size < bin.blocks.size())
      std::ranges::push_heap(first, first + ++bin.heap_size, std::greater(), &Block::data);
  }
  while (bin.heap_size != 0) {
    std::ranges::pop_heap(first, first + bin.heap_size--, std::greater(), &Block::data);
    if (first[bin.heap_size].last_use > through) continue;
    const Block block = std::exchange(first[bin.heap_size], bin.blocks.back());
    bin.blocks.pop_back();
    cached_ -= size;
    --count_;
    return block;
  }
  return std::nullopt;
}

bool BlockCache::put(Block block) noexcept try {
  if (block.size > most_bytes) return false;
  if (bins_.size() > 2 * count_ + most_empty_bins) {
    std::erase_if(bins_, [](const auto& entry) { return entry.second.blocks.empty(); });
  }
  Bin& bin = bins_[block.size];
  block.put_at = bin.filled_at = ++puts_;
  bin.blocks.push_back(block);
  Block* const first = bin.blocks.data();
  std::swap(first[bin.heap_size], bin.blocks.back());
  std::ranges::push_heap(first, first + ++bin.heap_size, std::greater(), &Block::data);
  cached_ += block.size;
  ++count_;
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void BlockCache::lend(std::size_t size, std::size_t bytes) noexcept {
  lent_ += size;
  padding_ += size - bytes;
  most_lent_ = std::max(most_lent_, lent_);
}

void BlockCache::take_back(std::size_t size, std::size_t bytes) noexcept {
  lent_ -= size;
  padding_ -= size - bytes;
}

// Evicts to well below the limit on the number of blocks, so that the next drops need not evict.
BlockCache::Blocks BlockCache::evict_excess() {
  return evict_down_to(most_bytes, count_ > most_blocks ? most_blocks / 8 * 7 : most_blocks);
}

BlockCache::Blocks BlockCache::evict_for(std::size_t size) {
  const std::size_t peak = std::max(most_lent_, lent_ + size);
  return evict_down_to(peak + std::max(peak / 16, least_slack) - (lent_ + size), most_blocks);
}

BlockCache::Blocks BlockCache::evict_down_to(std::size_t bytes, std::size_t blocks) {
  const auto fits = [&] { return cached_ <= bytes && count_ <= blocks; };
  if (fits()) return {};
  std::vector<std::pair<std::uint64_t, std::size_t>> by_age;
  for (const auto& [size, bin] : bins_) by_age.emplace_back(bin.filled_at, size);
  std::ranges::sort(by_age);
  Blocks evicted;
  evicted.reserve(count_);
  for (const auto& [age, size] : by_age) {
    for (std::optional<Block> block; !fits() && (block = take(size));) evicted.push_back(*block);
  }
  return evicted;
}

BlockCache::Blocks BlockCache::evict_through(std::uint64_t tick) {
  most_lent_ = lent_;
  return evict_unless([tick](const Block& block) { return block.last_use > tick; });
}

BlockCache::Blocks BlockCache::evict_expired(std::uint64_t tick) {
  const std::uint64_t old = std::exchange(puts_at_expiry_, puts_);
  return evict_unless(
      [&](const Block& block) { return block.last_use > tick || block.put_at > old; });
}

BlockCache::Blocks BlockCache::evict_unless(const std::function<bool(const Block&)>& stays) {
  Blocks evicted;
  evicted.reserve(count_);
  for (auto& [size, bin] : bins_) {
    const auto gone = std::ranges::partition(bin.blocks, stays);
    evicted.insert(evicted.end(), gone.begin(), gone.end());
    cached_ -= size * gone.size();
    count_ -= gone.size();
    bin.blocks.erase(gone.begin(), gone.end());
    std::ranges::make_heap(bin.blocks, std::greater(), &Block::data);
    bin.heap_size = bin.blocks.size();
  }
  return evicted;
}

}  // namespace tenure::detail
