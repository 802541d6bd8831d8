module;
#include <cstddef>
#include <exception>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/device/memory/shelf.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

import :allocation;

namespace tenure::detail {
namespace {

constexpr Tick any_tick = std::numeric_limits<Tick>::max();

/// The streams that have allocated. Its mutex comes after each one's own.
struct Directory {
  std::mutex mutex;
  std::unordered_set<Shelves*> all;
};

Directory& directory() { return support::per_process<Directory>(); }

std::vector<std::shared_ptr<Shelves>> all_shelves() {
  std::vector<std::shared_ptr<Shelves>> all;
  const std::scoped_lock lock(directory().mutex);
  all.reserve(directory().all.size());
  for (Shelves* each : directory().all) {
    if (auto alive = each->weak_from_this().lock()) all.push_back(std::move(alive));
  }
  return all;
}

}  // namespace

/// Keeps an error until the locks that were taken after it have gone. The handler may drop buffers.
class Shelves::LateReport {
 public:
  LateReport() noexcept = default;
  LateReport(const LateReport&) = delete;
  LateReport& operator=(const LateReport&) = delete;
  ~LateReport() {
    try {
      if (error) std::rethrow_exception(error);
    } catch (...) {
      report_current_exception();
    }
  }

  std::exception_ptr error;
};

Shelves::Shelves(Timeline& stream)
    : timeline(progress_of(stream)), stream_kind(&stream.kind().options()) {}

Shelves::~Shelves() {
  if (!listed_) return;
  const std::scoped_lock lock(directory().mutex);
  directory().all.erase(this);
}

std::optional<Shelves::Block> Shelves::take(Allocator& pool, std::size_t size, std::size_t bytes) {
  std::unique_lock lock(mutex_);
  if (!listed_) {
    const std::scoped_lock listing(directory().mutex);
    directory().all.insert(this);
    listed_ = true;
  }
  Shelf& shelf = shelves_[&pool];
  if (const std::optional<Block> block = shelf.take(size)) {
    shelf.lend(size, bytes);
    return block;
  }
  const Shelf::Blocks evicted = shelf.evict_for(size);
  lock.unlock();
  free_in_order(pool, evicted);
  if (size > Shelf::small) limit_others(pool);
  return std::nullopt;
}

/// Streams that have gone quiet must not each sit on their share while the pool grows.
void Shelves::limit_others(Allocator& pool) {
  std::size_t kept = 0;
  for (const std::shared_ptr<Shelves>& other : all_shelves()) {
    if (other.get() == this) continue;
    std::unique_lock lock(other->mutex_);
    const auto shelf = other->shelves_.find(&pool);
    if (shelf == other->shelves_.end()) continue;
    if (kept + shelf->second.kept_bytes() <= Shelf::most_bytes) {
      kept += shelf->second.kept_bytes();
      continue;
    }
    const Shelf::Blocks evicted = shelf->second.evict_through(any_tick);
    lock.unlock();
    other->free_in_order(pool, evicted);
  }
}

void Shelves::lend(Allocator& pool, std::size_t size, std::size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  shelves_.find(&pool)->second.lend(size, bytes);
}

bool Shelves::take_back(Allocator& pool, Block block, std::size_t bytes, bool keep) noexcept {
  std::unique_lock lock(mutex_);
  Shelf& shelf = shelves_.find(&pool)->second;
  shelf.take_back(block.size, bytes);
  // A kept block is freed late, behind work that does not use it. So a pool with a limit keeps
  // little, or an allocation that needs the room would wait for that work.
  const bool has_room = shelf.kept_bytes() + block.size <= state_of(pool).max_bytes / 8;
  if (!keep || !has_room || closed_ || !shelf.put(block)) return false;
  if (!shelf.overfull()) return true;
  try {
    const Shelf::Blocks evicted = shelf.evict_excess();
    lock.unlock();
    free_in_order(pool, evicted);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next drop tries again.
  }
  return true;
}

void Shelves::free_in_order(Allocator& pool, const Shelf::Blocks& blocks) noexcept {
  for (const Block& block : blocks) {
    try {
      (void)make_owner<Allocation>(pool, *this, block);
    } catch (...) {
      report_current_exception();  // It is leaked, which is safe.
    }
  }
}

std::size_t Shelves::free_now(Allocator& pool, Shelf& shelf, Tick through,
                              LateReport& report) noexcept {
  const std::size_t before = shelf.kept_bytes();
  try {
    for (const Block& block : shelf.evict_through(through)) {
      try {
        pool.deallocate(block.data, block.size, nullptr);
      } catch (...) {
        report.error = std::current_exception();
      }
    }
  } catch (const std::bad_alloc&) {
    report.error = std::current_exception();
  }
  return before - shelf.kept_bytes();
}

std::size_t Shelves::free_all_finished() {
  LateReport report;
  std::size_t freed = 0;
  for (const std::shared_ptr<Shelves>& each : all_shelves()) {
    const std::scoped_lock lock(each->mutex_);
    for (auto& [pool, shelf] : each->shelves_) {
      freed += free_now(*pool, shelf, each->timeline->completed(), report);
    }
  }
  return freed;
}

std::shared_ptr<Shelves> make_shelves(Timeline& stream) {
  return std::make_shared<Shelves>(stream);
}

void close(Shelves& shelves) noexcept {
  Shelves::LateReport report;
  const std::scoped_lock lock(shelves.mutex_);
  shelves.closed_ = true;
  for (auto& [pool, shelf] : shelves.shelves_) Shelves::free_now(*pool, shelf, any_tick, report);
}

void free_kept(Allocator& pool) {
  for (const std::shared_ptr<Shelves>& each : all_shelves()) {
    std::unique_lock lock(each->mutex_);
    const auto shelf = each->shelves_.find(&pool);
    if (shelf == each->shelves_.end()) continue;
    const Shelf::Blocks evicted = shelf->second.evict_through(any_tick);
    lock.unlock();
    each->free_in_order(pool, evicted);
  }
}

// A pool outlasts the last use of each block, so none is in use.
void forget_kept(Allocator& pool) noexcept {
  Shelves::LateReport report;
  for (const std::shared_ptr<Shelves>& each : all_shelves()) {
    const std::scoped_lock lock(each->mutex_);
    if (auto shelf = each->shelves_.extract(&pool))
      Shelves::free_now(pool, shelf.mapped(), any_tick, report);
  }
}

std::size_t free_expired(Allocator& pool) {
  std::size_t freed = 0;
  for (const std::shared_ptr<Shelves>& each : all_shelves()) {
    std::unique_lock lock(each->mutex_);
    const auto shelf = each->shelves_.find(&pool);
    if (shelf == each->shelves_.end()) continue;
    const Shelf::Blocks evicted = shelf->second.evict_expired(each->timeline->completed());
    lock.unlock();
    each->free_in_order(pool, evicted);
    for (const Shelf::Block& block : evicted) freed += block.size;
  }
  return freed;
}

std::size_t idle_bytes(const Allocator& pool) {
  std::size_t idle = 0;
  for (const std::shared_ptr<Shelves>& each : all_shelves()) {
    const std::scoped_lock lock(each->mutex_);
    const auto shelf = each->shelves_.find(&pool);
    if (shelf != each->shelves_.end()) idle += shelf->second.idle_bytes();
  }
  return idle;
}

}  // namespace tenure::detail
