module;
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "modules/device/memory/block_cache.hpp"
module tenure.device:allocation;

import tenure.tensor;
import :backend.stream;
import :backend.device;
import :memory;

namespace tenure::detail {

/// The blocks that one stream has dropped, from every pool.
///
/// A free in stream order says only that later work on the stream may have the memory, and Tenure
/// knows that without the driver. So dropping a buffer that only its own stream still uses puts the
/// block here, with the tick of its last use. That touches no queue, and so also works on an
/// exposed stream and in a batch.
///
/// A block that is evicted while work may still use it becomes an `Allocation` again, with that
/// work's stamp, and is dropped. So there is only one way to free. The cache outlives the stream
/// for as long as any block is lent to a buffer. A pool's destructor removes the pool's blocks.
class StreamCache final : public backend::MemoryCache,
                          public std::enable_shared_from_this<StreamCache> {
 public:
  using Block = BlockCache::Block;

  explicit StreamCache(Timeline& stream);
  ~StreamCache();

  /// Frees every block, and from now on caches nothing.
  void close() noexcept override;

  /// Takes a cached block of `size`, which then counts as lent. If there is none, evicts blocks to
  /// make room for a new one, and returns nothing. A small block is taken only if its last use is
  /// no later than `through`.
  [[nodiscard]] std::optional<Block> take(Allocator& pool, std::size_t size, std::size_t bytes,
                                          Tick through);
  /// Counts a new block as lent.
  void lend(Allocator& pool, std::size_t size, std::size_t bytes) noexcept;
  /// Ends a loan. False if the block is not kept, and so is still the caller's to free.
  [[nodiscard]] bool take_back(Allocator& pool, Block block, std::size_t bytes, bool keep) noexcept;

  /// Frees the blocks that no work uses any more, of every pool and stream. Returns their total
  /// size.
  static std::size_t free_all_finished();

  const std::shared_ptr<Progress> timeline;
  /// Identifies the kind of the stream.
  const KindOptions* const stream_kind;

 private:
  friend void free_cached(Allocator& pool);
  friend void forget_cached(Allocator& pool) noexcept;
  friend std::size_t free_expired(Allocator& pool);
  friend std::size_t idle_bytes(const Allocator& pool);

  class LateReport;

  /// Frees `blocks` behind their last uses. Call it without the mutex, and keep the pool alive.
  void free_in_order(Allocator& pool, const BlockCache::Blocks& blocks) noexcept;
  /// Frees at once the blocks whose last use is no later than `through`, and returns their total
  /// size. Call it with the mutex, which keeps the pool's destructor from finishing.
  static std::size_t free_now(Allocator& pool, BlockCache& cache, Tick through,
                              LateReport& report) noexcept;
  void limit_others(Allocator& pool);

  Mutex<Lock::block_cache> mutex_;
  std::map<Allocator*, BlockCache, std::less<>> pools_;
  std::size_t loans_ = 0;
  /// Keeps the cache alive from `close` until the last loan ends.
  std::shared_ptr<StreamCache> self_;
  bool listed_ = false;
  bool closed_ = false;
};

/// The owner of a buffer that an `Allocator` has given.
class Allocation final : public Owner {
 public:
  Allocation(Allocator& from, std::size_t bytes);
  /// Makes an owner for a block that `cache` has evicted, so that dropping it frees the block.
  Allocation(Allocator& from, const StreamCache& cache, BlockCache::Block block);
  ~Allocation() override;

  // `obtain`, `obtain_for_reuse` and `grow` return false if there is not enough memory.

  /// Allocates in the order of `stream`, unless that is null.
  [[nodiscard]] bool obtain(backend::Stream* stream);
  /// Allocates in the order of `stream`, from its cache if possible.
  [[nodiscard]] bool obtain_for_reuse(backend::Stream& stream);
  [[nodiscard]] bool grow(std::size_t bytes);

  /// Makes the size at least `bytes`, which the allocator has already given.
  void widen(std::size_t bytes) noexcept;

  /// Throws the allocator's own `OutOfMemory`, if it has thrown one, or else one with statistics.
  [[noreturn]] void throw_out_of_memory(std::size_t bytes) const;
  /// Returns the process's one owner of this shareable memory, so that a wait through any view of
  /// the memory covers all the views.
  [[nodiscard]] Ref<Allocation> sole_owner();

  [[nodiscard]] inline Allocator& allocator() const { return *static_cast<Allocator*>(origin()); }
  void* native() override;
  [[nodiscard]] MemoryRange memory_range() const noexcept override;

 private:
  [[nodiscard]] bool ask(std::size_t size, void* queue);
  [[nodiscard]] bool take(backend::Stream& stream, std::size_t size);
  /// Ends the loan from the cache, if there is one. True if the cache keeps the block.
  bool end_loan(Tick last_use, bool keep) noexcept;

  [[nodiscard]] const void* domain() const noexcept override;
  [[nodiscard]] Holdings holdings() const noexcept override;
  void release_on(Timeline& timeline) override;
  bool recycle(const Progress& timeline, Tick last_use) noexcept override;

  // A snapshot may read these at any time. They change only while there is a handle.
  std::atomic<void*> data_ = nullptr;
  std::atomic<std::size_t> bytes_;

  /// What the allocator was asked for beyond `bytes_`.
  std::size_t padding_ = 0;
  /// Identifies the kind of the stream that allocated the memory. Null if no stream did.
  const KindOptions* stream_kind_ = nullptr;
  /// The cache that the block goes back to, if any.
  StreamCache* cache_ = nullptr;
  std::exception_ptr refusal_;
  bool tried_ = false;
  bool freed_ = false;
};

}  // namespace tenure::detail
