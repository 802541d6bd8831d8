/// The streams' caches of dropped blocks, and giving back cached memory that goes unused.
module;
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/device/memory/block_cache.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

import :allocation;

namespace tenure::detail {
namespace {

/// The caches of the streams that have allocated.
struct Directory {
  Mutex<Lock::leaf> mutex;
  std::unordered_set<StreamCache*> all;
};

Directory& directory() { return support::per_process<Directory>(); }

std::vector<std::shared_ptr<StreamCache>> all_caches() {
  std::vector<std::shared_ptr<StreamCache>> all;
  const std::scoped_lock lock(directory().mutex);
  all.reserve(directory().all.size());
  for (StreamCache* each : directory().all) {
    if (auto alive = each->weak_from_this().lock()) all.push_back(std::move(alive));
  }
  return all;
}

}  // namespace

/// Reports an error from its destructor, after the locks that were taken later have been released.
/// The error handler may drop buffers, which takes those locks.
class StreamCache::LateReport {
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

StreamCache::StreamCache(Timeline& stream)
    : timeline(progress_of(stream)), stream_kind(&stream.kind().options()) {}

StreamCache::~StreamCache() {
  if (!listed_) return;
  const std::scoped_lock lock(directory().mutex);
  directory().all.erase(this);
}

std::optional<StreamCache::Block> StreamCache::take(Allocator& pool, std::size_t size,
                                                    std::size_t bytes, Tick through) {
  std::unique_lock lock(mutex_);
  if (!listed_) {
    const std::scoped_lock listing(directory().mutex);
    directory().all.insert(this);
    listed_ = true;
  }
  BlockCache& cache = pools_[&pool];
  // Kernels on large blocks fill the device by themselves, and gain nothing from a branch.
  if (const auto block = cache.take(size, size <= BlockCache::small ? through : any_tick)) {
    cache.lend(size, bytes);
    ++loans_;
    return block;
  }
  const BlockCache::Blocks evicted = cache.evict_for(size);
  lock.unlock();
  free_in_order(pool, evicted);
  if (size > BlockCache::small) limit_others(pool);
  return std::nullopt;
}

/// Empties other streams' caches once they hold over `most_bytes` together. Otherwise each idle
/// stream would keep a full cache while the pool grows.
void StreamCache::limit_others(Allocator& pool) {
  std::size_t kept = 0;
  for (const std::shared_ptr<StreamCache>& other : all_caches()) {
    if (other.get() == this) continue;
    std::unique_lock lock(other->mutex_);
    const auto cache = other->pools_.find(&pool);
    if (cache == other->pools_.end()) continue;
    if (kept + cache->second.cached_bytes() <= BlockCache::most_bytes) {
      kept += cache->second.cached_bytes();
      continue;
    }
    const BlockCache::Blocks evicted = cache->second.evict_through(any_tick);
    lock.unlock();
    other->free_in_order(pool, evicted);
  }
}

void StreamCache::lend(Allocator& pool, std::size_t size, std::size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  pools_.find(&pool)->second.lend(size, bytes);
  ++loans_;
}

bool StreamCache::take_back(Allocator& pool, Block block, std::size_t bytes, bool keep) noexcept {
  std::shared_ptr<StreamCache> alive;  // Once the loan has ended, only the lock keeps the cache.
  std::unique_lock lock(mutex_);
  if (--loans_ == 0) alive = std::move(self_);
  BlockCache& cache = pools_.find(&pool)->second;
  cache.take_back(block.size, bytes);
  // A kept block is freed late, behind work that does not use it. So a pool with a limit keeps
  // little, or an allocation that needs the room would wait for that work.
  const bool has_room = cache.cached_bytes() + block.size <= traits_of(pool).max_bytes / 8;
  if (!keep || !has_room || closed_ || !cache.put(block)) return false;
  if (!cache.overfull()) return true;
  try {
    const BlockCache::Blocks evicted = cache.evict_excess();
    alive = shared_from_this();
    lock.unlock();
    free_in_order(pool, evicted);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next drop tries again.
  }
  return true;
}

void StreamCache::free_in_order(Allocator& pool, const BlockCache::Blocks& blocks) noexcept {
  for (const Block& block : blocks) {
    try {
      (void)make_owner<Allocation>(pool, *this, block);
    } catch (...) {
      report_current_exception();  // It is leaked, which is safe.
    }
  }
}

std::size_t StreamCache::free_now(Allocator& pool, BlockCache& cache, Tick through,
                                  LateReport& report) noexcept {
  const std::size_t before = cache.cached_bytes();
  try {
    for (const Block& block : cache.evict_through(through)) {
      try {
        pool.deallocate(block.data, block.size, nullptr);
      } catch (...) {
        report.error = std::current_exception();
      }
    }
  } catch (const std::bad_alloc&) {
    report.error = std::current_exception();
  }
  return before - cache.cached_bytes();
}

std::size_t StreamCache::free_all_finished() {
  LateReport report;
  std::size_t freed = 0;
  for (const std::shared_ptr<StreamCache>& each : all_caches()) {
    const std::scoped_lock lock(each->mutex_);
    for (auto& [pool, cache] : each->pools_) {
      freed += free_now(*pool, cache, each->timeline->completed(), report);
    }
  }
  return freed;
}

void StreamCache::close() noexcept {
  LateReport report;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  if (loans_ != 0) self_ = shared_from_this();
  for (auto& [pool, cache] : pools_) free_now(*pool, cache, any_tick, report);
}

void free_cached(Allocator& pool) {
  for (const std::shared_ptr<StreamCache>& each : all_caches()) {
    std::unique_lock lock(each->mutex_);
    const auto cache = each->pools_.find(&pool);
    if (cache == each->pools_.end()) continue;
    const BlockCache::Blocks evicted = cache->second.evict_through(any_tick);
    lock.unlock();
    each->free_in_order(pool, evicted);
  }
}

// A pool outlasts the last use of each block, so none is in use.
void forget_cached(Allocator& pool) noexcept {
  StreamCache::LateReport report;
  for (const std::shared_ptr<StreamCache>& each : all_caches()) {
    const std::scoped_lock lock(each->mutex_);
    if (auto cache = each->pools_.extract(&pool))
      StreamCache::free_now(pool, cache.mapped(), any_tick, report);
  }
}

std::size_t free_expired(Allocator& pool) {
  std::size_t freed = 0;
  for (const std::shared_ptr<StreamCache>& each : all_caches()) {
    std::unique_lock lock(each->mutex_);
    const auto cache = each->pools_.find(&pool);
    if (cache == each->pools_.end()) continue;
    const BlockCache::Blocks evicted = cache->second.evict_expired(each->timeline->completed());
    lock.unlock();
    each->free_in_order(pool, evicted);
    for (const BlockCache::Block& block : evicted) freed += block.size;
  }
  return freed;
}

std::size_t idle_bytes(const Allocator& pool) {
  std::size_t idle = 0;
  for (const std::shared_ptr<StreamCache>& each : all_caches()) {
    const std::scoped_lock lock(each->mutex_);
    const auto cache = each->pools_.find(&pool);
    if (cache != each->pools_.end()) idle += cache->second.idle_bytes();
  }
  return idle;
}

namespace {

/// The interval of expiry. It is long compared with the time that getting memory from the driver
/// again takes.
constexpr int interval_seconds = 5;

/// No handle is dropped under the mutex, which keeps a listed resource's destructor from finishing.
struct Schedule {
  Mutex<Lock::expiry> mutex;
  std::set<Expiring*> resources;
  bool alarm_is_set = false;
};

Schedule& schedule() { return support::per_process<Schedule>(); }

void on_alarm() {
  {
    const std::scoped_lock lock(schedule().mutex);
    schedule().alarm_is_set = false;
  }
  expire_unused_memory();
}

}  // namespace

Expiring::Expiring(Owner& self) noexcept : self_(self) {}

Expiring::~Expiring() {
  const std::scoped_lock lock(schedule().mutex);
  schedule().resources.erase(this);
}

void Expiring::schedule_expiry() noexcept try {
  const std::scoped_lock lock(schedule().mutex);
  schedule().resources.insert(this);
  if (!schedule().alarm_is_set) schedule().alarm_is_set = call_later(interval_seconds, on_alarm);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next allocation tries again.
}

void expire_unused_memory() noexcept try {
  std::vector<std::pair<Expiring*, Handle>> due;
  {
    const std::scoped_lock lock(schedule().mutex);
    due.reserve(schedule().resources.size());
    for (Expiring* resource : std::exchange(schedule().resources, {})) {
      if (Handle alive = Handle::try_share(resource->self_)) {
        due.emplace_back(resource, std::move(alive));
      }
    }
  }
  // A program that has stopped making calls leaves its last work looking unfinished.
  for (const Point& work : due.empty() ? Points() : unfinished_work()) {
    Track::of(*work.timeline).try_poll();
  }
  for (const auto& [resource, alive] : due) {
    try {
      if (resource->expire()) resource->schedule_expiry();
    } catch (...) {
      report_current_exception();
    }
  }
} catch (...) {
  report_current_exception();
}

}  // namespace tenure::detail
