module;
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "modules/device/memory/shelf.hpp"
module tenure.device:allocation;

import tenure.tensor;
import :backend.stream;
import :memory;
import :reuse;

namespace tenure::detail {

/// The stream and its buffers share it, so it can outlive the stream. A pool takes its shelf away
/// as it ends. A kept block that is evicted while work may still use it becomes an `Allocation`
/// again, with that work's stamp, and so is freed as any dropped buffer is.
class Shelves : public std::enable_shared_from_this<Shelves> {
 public:
  using Block = Shelf::Block;

  explicit Shelves(Timeline& stream);
  ~Shelves();

  /// A kept block, which now counts as lent. Without one, makes room for a new block instead.
  [[nodiscard]] std::optional<Block> take(Allocator& pool, std::size_t size, std::size_t bytes);
  /// Counts a new block as lent.
  void lend(Allocator& pool, std::size_t size, std::size_t bytes) noexcept;
  /// Ends a loan. False if the block is not kept, and so is still the caller's to free.
  [[nodiscard]] bool take_back(Allocator& pool, Block block, std::size_t bytes, bool keep) noexcept;

  /// Frees the blocks that no work uses any more, of every pool and stream. Gives their size.
  static std::size_t free_all_finished();

  const std::shared_ptr<Progress> timeline;
  /// Stands for the kind of the stream.
  const KindOptions* const stream_kind;

 private:
  friend void close(Shelves& shelves) noexcept;
  friend void free_kept(Allocator& pool);
  friend void forget_kept(Allocator& pool) noexcept;
  friend std::size_t free_expired(Allocator& pool);
  friend std::size_t idle_bytes(const Allocator& pool);

  class LateReport;

  /// Without the mutex. The caller keeps the pool alive.
  void free_in_order(Allocator& pool, const Shelf::Blocks& blocks) noexcept;
  /// With the mutex, which keeps the pool from ending. Gives their size.
  static std::size_t free_now(Allocator& pool, Shelf& shelf, Tick through,
                              LateReport& report) noexcept;
  void limit_others(Allocator& pool);

  /// It is held across no call that can wait, so a drop may take it.
  std::mutex mutex_;
  std::map<Allocator*, Shelf, std::less<>> shelves_;
  bool listed_ = false;
  bool closed_ = false;
};

/// The owner of a buffer that an `Allocator` has given.
class Allocation final : public Owner {
 public:
  Allocation(Allocator& from, std::size_t bytes);
  /// For a block that `shelves` have evicted.
  Allocation(Allocator& from, const Shelves& shelves, Shelf::Block block);
  ~Allocation() override;

  // These are false if there is not enough memory.

  /// In the order of `stream`, unless that is null.
  [[nodiscard]] bool obtain(backend::Stream* stream);
  /// The same, from what the stream has kept if it can.
  [[nodiscard]] bool obtain_for_reuse(backend::Stream& stream);
  [[nodiscard]] bool grow(std::size_t bytes);

  /// Makes its size at least `bytes`, which the allocator has already given.
  void widen(std::size_t bytes) noexcept;

  /// If the allocator has said with an exception that there is not enough, throws that.
  void throw_refusal() const;

  [[nodiscard]] inline Allocator& allocator() const { return *static_cast<Allocator*>(origin()); }
  void* native() override;
  [[nodiscard]] MemoryRange memory_range() const noexcept override;

  /// See `note_lent`.
  std::atomic<bool> lent{false};

 private:
  [[nodiscard]] bool ask(std::size_t size, void* queue);
  [[nodiscard]] bool take(backend::Stream& stream, std::size_t size);
  /// Ends the loan from the shelves, if there is one. True if they keep the block.
  bool end_loan(Tick last_use, bool keep) noexcept;

  [[nodiscard]] const void* domain() const noexcept override;
  [[nodiscard]] Holdings holdings() const noexcept override;
  void release_on(Timeline& timeline) override;
  bool leave_for_reuse(const Progress& timeline, Tick last_use) noexcept override;

  // A snapshot may read these at any time. They change only while there is a handle.
  std::atomic<void*> data_ = nullptr;
  std::atomic<std::size_t> bytes_;

  /// What the allocator was asked for beyond `bytes_`.
  std::size_t padding_ = 0;
  /// Stands for the kind of the stream that allocated it, if one did.
  const KindOptions* stream_kind_ = nullptr;
  /// Where it goes back to, if anywhere.
  std::shared_ptr<Shelves> shelves_;
  std::exception_ptr refusal_;
  bool tried_ = false;
  bool freed_ = false;
};

/// For the destructor of an allocation that other processes can map: see sharing.cpp.
void forget_shared(const Allocation& allocation) noexcept;

}  // namespace tenure::detail
