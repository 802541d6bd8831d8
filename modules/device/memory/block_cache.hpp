#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <vector>

namespace tenure::detail {

/// The blocks that one stream has dropped, and keeps from one pool for its next allocations. The
/// class only does the accounting: its caller holds the lock, and frees the evicted blocks.
///
/// For each size, the lowest address is handed out first. So a loop gets the same addresses at each
/// turn, in whatever order it drops them.
class BlockCache {
 public:
  struct Block {
    void* data = nullptr;
    std::size_t size = 0;
    /// The tick of the stream's last work on the block.
    std::uint64_t last_use = 0;
    /// The cache's count of puts when it got the block.
    std::uint64_t put_at = 0;
  };
  using Blocks = std::vector<Block>;

  static constexpr std::size_t most_bytes = std::size_t{256} << 20U;
  static constexpr std::size_t most_blocks = 4096;
  /// Blocks up to this size are rounded up.
  static constexpr std::size_t small = std::size_t{1} << 20U;

  /// Returns the block size for a request. Small sizes are rounded up by an eighth at most, so that
  /// a size that grows slowly still finds cached blocks.
  [[nodiscard]] static std::size_t size_for(std::size_t bytes) noexcept;

  /// Removes and returns the lowest cached block of `size` whose last use is no later than
  /// `through`.
  [[nodiscard]] std::optional<Block> take(
      std::size_t size, std::uint64_t through = std::numeric_limits<std::uint64_t>::max()) noexcept;
  /// Caches a block. False if the block is too large, or there is no memory to list it with.
  [[nodiscard]] bool put(Block block) noexcept;

  // These two count the start and the end of a loan: a buffer of `bytes` in a block of `size`.
  void lend(std::size_t size, std::size_t bytes) noexcept;
  void take_back(std::size_t size, std::size_t bytes) noexcept;

  [[nodiscard]] bool overfull() const noexcept {
    return cached_ > most_bytes || count_ > most_blocks;
  }
  /// Evicts the sizes that were dropped longest ago, until the cache is no longer `overfull`.
  [[nodiscard]] Blocks evict_excess();
  /// Makes room before the pool is asked for a new block of `size`. It evicts the oldest sizes
  /// until the lent and cached bytes together are little above the most that has been lent. So
  /// cached blocks of the wrong sizes hardly raise the pool's peak.
  [[nodiscard]] Blocks evict_for(std::size_t size);
  /// Evicts the blocks whose last use is no later than `tick`.
  [[nodiscard]] Blocks evict_through(std::uint64_t tick);
  /// Evicts the blocks whose last use is no later than `tick`, and that have been cached since the
  /// last call.
  [[nodiscard]] Blocks evict_expired(std::uint64_t tick);

  [[nodiscard]] std::size_t cached_bytes() const noexcept { return cached_; }
  /// The bytes that the pool counts as used, but that no buffer has.
  [[nodiscard]] std::size_t idle_bytes() const noexcept { return cached_ + padding_; }

 private:
  struct Bin {
    /// A heap, with the lowest address on top, and then the blocks that `take` has passed over.
    Blocks blocks;
    std::size_t heap_size = 0;
    /// The tick for which those blocks were passed over.
    std::uint64_t passed_over_for = 0;
    /// The value of `puts_` when the bin last got a block.
    std::uint64_t filled_at = 0;
  };

  [[nodiscard]] Blocks evict_down_to(std::size_t bytes, std::size_t blocks);
  [[nodiscard]] Blocks evict_unless(const std::function<bool(const Block&)>& stays);

  /// The bins, by block size. An empty bin stays for a while, so that a loop does not create it
  /// again each time.
  std::map<std::size_t, Bin> bins_;
  std::uint64_t puts_ = 0;
  std::uint64_t puts_at_expiry_ = 0;
  std::size_t count_ = 0;
  std::size_t cached_ = 0;
  std::size_t lent_ = 0;
  std::size_t most_lent_ = 0;
  std::size_t padding_ = 0;
};

}  // namespace tenure::detail
