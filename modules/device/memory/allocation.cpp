/// Getting memory from an allocator, making room when there is not enough, and giving it back.
module;
#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <exception>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "modules/device/memory/block_cache.hpp"
#include "modules/support/backoff.hpp"
#include "modules/support/installed_memory.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.device;

import :allocation;

namespace tenure::detail {
namespace {

/// The latest owner of each mapping that has been exported or imported. A back end maps an
/// allocation once, so the address names it. The mutex keeps a listed owner's destructor from
/// finishing, and no handle is dropped under it.
struct SharedOwners {
  Mutex<Lock::shared_memory> mutex;
  std::map<const void*, Allocation*> by_address;
};

SharedOwners& shared_owners() { return support::per_process<SharedOwners>(); }

}  // namespace

Allocation::Allocation(Allocator& from, std::size_t bytes)
    : Owner(buffer_kind_of(from), Handle::share(from)), bytes_(bytes) {
  if (!traits_of(from).shareable) return;
  allow_edge_changes();  // An export waits for all the work that reaches it: see `witness_of`.
  allow_weak_access();   // An import looks this owner up in `shared_owners`.
}

Allocation::Allocation(Allocator& from, const StreamCache& cache, BlockCache::Block block)
    : Owner(buffer_kind_of(from), Handle::share(from)),
      data_(block.data),
      bytes_(block.size),
      stream_kind_(cache.stream_kind) {
  produce_at(cache.timeline, block.last_use, *this);
}

Allocation::~Allocation() {
  if (data_ == nullptr || freed_ || end_loan(0, true)) return;
  if (traits_of(allocator()).shareable) {
    const std::scoped_lock lock(shared_owners().mutex);
    auto& all = shared_owners().by_address;
    const auto listed = all.find(data_);
    if (listed != all.end() && listed->second == this) all.erase(listed);
  }
  try {
    allocator().deallocate(data_, bytes_ + padding_, nullptr);
  } catch (...) {
    report_current_exception();
  }
}

bool Allocation::obtain(backend::Stream* stream) {
  return stream != nullptr ? take(*stream, bytes_) : ask(bytes_, nullptr);
}

bool Allocation::ask(std::size_t size, void* queue) {
  try {
    data_ = allocator().allocate(size, queue);
  } catch (const OutOfMemory&) {
    refusal_ = std::current_exception();
  }
  return data_ != nullptr;
}

void Allocation::throw_out_of_memory(std::size_t bytes) const {
  if (refusal_ && data_ == nullptr) std::rethrow_exception(refusal_);
  const std::size_t free = allocator().free_bytes();
  const MemoryStatistics held = allocator().statistics();
  throw OutOfMemory(text(
      "allocate {} bytes on {}: out of memory, with {} bytes free and {} held by this resource "
      "({} in use); drop some buffers, ask for less, or raise the resource's limit",
      bytes, to_string(allocator().place()),
      free == unlimited ? std::string("an unknown number of") : std::to_string(free),
      held.reserved_bytes, held.used_bytes));
}

/// If the previous owner of the memory has been dropped, this owner takes over its unfinished work.
Ref<Allocation> Allocation::sole_owner() {
  assert(traits_of(allocator()).shareable);
  const std::scoped_lock lock(shared_owners().mutex);
  Allocation*& listed = shared_owners().by_address.try_emplace(data_, this).first->second;
  if (Ref<Allocation> alive = Ref<Allocation>::try_share(*listed)) return alive;
  stamps_of(*this).add_uses(stamps_of(*listed).unfinished_uses());
  listed = this;
  return Ref<Allocation>::share(*this);
}

bool Allocation::take(backend::Stream& stream, std::size_t size) {
  // An allocation from one of Tenure's pools queues no work, so it may run ahead of a pending
  // batch. But frees may be waiting for that batch. A large request, or one that has already
  // failed, needs their memory, and so flushes the batch first.
  const bool needs_frees = std::exchange(tried_, true) || size > BlockCache::small;
  const bool runs_ahead =
      traits_of(allocator()).is_pool &&
      !(needs_frees && detail::Track::of(stream).requested(detail::Track::release_in_order));
  Work work(stream, *this, runs_ahead ? Flush::later : Flush::first);
  // A graph retains ordinary memory, and needs no memory node.
  if (work.capturing()) return obtain(nullptr);
  if (const backend::Batcher::Unwatched unwatched(stream.batcher()); !ask(size, stream.queue()))
    return false;
  padding_ = size - bytes_;
  stream_kind_ = &stream.kind().options();
  work.commit();
  return true;
}

bool Allocation::obtain_for_reuse(backend::Stream& stream) {
  auto* cache = static_cast<StreamCache*>(
      &stream.memory_cache([](Timeline& timeline) -> std::shared_ptr<backend::MemoryCache> {
        return std::make_shared<StreamCache>(timeline);
      }));
  // A pool with a limit must fit as many buffers as the limit promises, so sizes are not rounded.
  const bool exact = traits_of(allocator()).max_bytes != unlimited;
  const std::size_t size = exact ? bytes_.load() : BlockCache::size_for(bytes_);
  const std::optional<BlockCache::Block> block =
      cache->take(allocator(), size, bytes_, stream.batcher().reusable_through());
  if (!block) {
    if (!take(stream, size)) return false;
    if (stream_kind_ == nullptr) return true;  // A capture has just begun.
    cache->lend(allocator(), size, bytes_);
    cache_ = cache;
    return true;
  }
  publish(data_, block->data);
  padding_ = size - bytes_;
  stream_kind_ = cache->stream_kind;
  cache_ = cache;
  if (!cache_->timeline->passed(block->last_use)) stream.require_barrier(false);
  try {
    // The block needs no tick of its own. It counts as produced by the stream's latest tick, so
    // another stream waits for it as for any allocation.
    produce_at(cache_->timeline, cache_->timeline->submitted(), *this);
  } catch (...) {
    // Without a stamp the block could be freed while earlier work uses it, so return it to the
    // cache.
    (void)end_loan(block->last_use, true);
    freed_ = true;
    throw;
  }
  return true;
}

bool Allocation::grow(std::size_t bytes) {
  if (!allocator().grow(data_, bytes)) return false;
  widen(bytes);
  return true;
}

void Allocation::widen(std::size_t bytes) noexcept {
  for (std::size_t size = bytes_; size < bytes && !bytes_.compare_exchange_weak(size, bytes);) {
  }
}

void* Allocation::native() { return data_; }

MemoryRange Allocation::memory_range() const noexcept {
  // An allocation that was dropped without getting its memory must not fill the budget.
  const bool failed = data_ == nullptr && count_of(*this) == 0;
  return {.address = data_, .bytes = failed ? 0 : bytes_.load()};
}

Holdings Allocation::holdings() const noexcept {
  if (data_ == nullptr) return {.memory = memory_range()};
  return allocator().occupied_by({.address = data_, .bytes = bytes_ + padding_});
}

const void* Allocation::domain() const noexcept { return allocator().domain(); }

bool Allocation::end_loan(Tick last_use, bool keep) noexcept {
  StreamCache* cache = std::exchange(cache_, nullptr);
  return cache != nullptr &&
         cache->take_back(allocator(), {data_, bytes_ + padding_, last_use}, bytes_, keep);
}

bool Allocation::recycle(const Progress& timeline, Tick last_use) noexcept {
  if (cache_ != nullptr && cache_->timeline.get() == &timeline) freed_ = end_loan(last_use, true);
  return freed_;
}

void Allocation::release_on(Timeline& timeline) {
  // Any timeline can be named as the producer, by `mark_ready`. The core then waits instead.
  if (&timeline.kind().options() != stream_kind_) {
    throw UsageError("free in order: the memory was not allocated on such a stream");
  }
  if (freed_) return;
  auto& stream = static_cast<backend::Stream&>(timeline);
  allocator().deallocate(data_, bytes_ + padding_, stream.queue());
  stream.require_barrier(false);
  // An allocation from a full pool may wait for this free, and must not wait for later work too.
  if (traits_of(allocator()).max_bytes != unlimited)
    detail::Track::of(stream).request(detail::Track::fence_first);
  freed_ = true;
  (void)end_loan(0, false);
}

}  // namespace tenure::detail

namespace tenure {

using detail::Allocation;

namespace {

/// No machine has this much, and below it no allocator's rounding can overflow.
constexpr std::size_t largest_allocation = std::size_t{1} << 56U;

void check_request(const Allocator& source, std::size_t bytes) {
  require_outside_callback("allocate");
  if (bytes > largest_allocation) {
    throw OutOfMemory(
        text("allocate {} bytes on {}: no machine has that much; is it a negative size?", bytes,
             to_string(source.place())));
  }
}

bool is_gpu(Place place) {
  return place.space == Space::cuda && place.ordinal < backend::gpu_count();
}

/// Returns the most that `source` could ever hold. No waiting can make room for more.
std::size_t capacity_of(Allocator& source) {
  const Place place = source.place();
  std::size_t capacity = traits_of(source).max_bytes;
  if (is_gpu(place))
    capacity = std::min(capacity, backend::device_at(place)->properties().memory_bytes);
  if (place.space == Space::host || place.space == Space::pinned) {
    capacity = std::min(capacity, support::installed_memory());
  }
  return capacity;
}

/// Whether the device has room for `bytes`, so that only a pool's own limit can be in the way.
bool only_limit_binds(Allocator& source, std::size_t bytes) {
  // The driver's pools grow in steps of this size.
  constexpr std::size_t step = std::size_t{32} << 20U;
  return traits_of(source).max_bytes != unlimited &&
         backend::device_at(source.place())->free_bytes() >= bytes + step;
}

/// Each time that more of the work enqueued so far has finished, collects and calls `enough`.
/// Returns false if `enough` is still false when all the work has finished. Given a `source`, it
/// waits only for the work that this owner, or any dropped owner, waits for.
///
/// It polls all the streams and blocks on none, since it cannot tell which will finish first.
bool reclaim_until(const std::function<bool()>& enough, Owner* source) {
  require_outside_callback("allocate");
  if (source == nullptr) detail::hurry_memory();
  detail::Points work = source != nullptr ? detail::awaited_work() : detail::unfinished_work();
  if (source != nullptr) {
    std::ranges::copy(detail::stamps_of(*source).unfinished_uses(), std::back_inserter(work));
  }
  std::optional<detail::Tick> left_before;
  for (support::Backoff backoff; left_before != 0U; backoff.pause()) {
    detail::Tick left = 0;
    for (const auto& [timeline, tick] : work) {
      if (!detail::Track::of(*timeline).poll_for(tick))
        left += tick - std::min(tick, timeline->completed());
    }
    if (std::exchange(left_before, left) == left) continue;
    collect();
    if (enough()) return true;
  }
  return false;
}

/// Repeats an `attempt` that has failed, and makes more room each time.
bool retry(Allocator& source, std::size_t bytes, const std::function<bool()>& attempt) {
  // Inside an enqueue nothing can be waited for, so that is left to whoever called the allocator.
  if (detail::inside_enqueue() || bytes > capacity_of(source)) return false;
  collect();
  detail::free_cached(source);
  detail::StreamCache::free_all_finished();
  if (attempt()) return true;

  const auto attempt_with_default_pool_empty = [&] {
    if (is_gpu(source.place())) backend::device_at(source.place())->memory().trim(0);
    return attempt();
  };
  // Other threads can take the freed memory, and then drop it again. So the loop goes on while
  // enough dropped memory is pending. Those threads may hold the memory at the moment of the count,
  // so the loop gives up only after three low counts in a row.
  constexpr int most_rounds = 64;
  for (int round = 0, hopeless = 0; round < most_rounds && hopeless < 3; ++round) {
    const bool limited = only_limit_binds(source, bytes);
    std::size_t pending = pending_bytes();
    const auto enough = [&] {
      pending += detail::StreamCache::free_all_finished();
      source.trim(0);
      return attempt() || (!limited && attempt_with_default_pool_empty());
    };
    if (reclaim_until(enough, limited ? &source : nullptr)) return true;
    if (limited && attempt_with_default_pool_empty()) return true;
    pending += pending_bytes() + detail::idle_bytes(source);
    hopeless = pending < bytes ? hopeless + 1 : 0;
  }
  return false;
}

/// Applies the pending budget to an allocation. The budget normally makes an enqueue wait, but
/// memory that is not freed at its drop can pile up in a loop that enqueues nothing.
void keep_to_budget(Allocator& source, backend::Stream* stream) {
  const KindOptions& buffers = buffer_kind_of(source).options();
  if (buffers.may_wait) collect();
  if (buffers.release != Release::when_idle || detail::inside_enqueue()) return;
  if (stream != nullptr && stream->is_capturing()) return;
  detail::wait_for_budget(source.domain(), std::span<Owner* const>());
}

}  // namespace

Allocator& MemoryResource::allocator(const char* operation) const {
  return static_cast<Allocator&>(checked(operation));
}

constinit std::atomic<void (*)(MemoryRange)> detail::allocation_listener{nullptr};

Buffer detail::allocate(Allocator& source, backend::Stream* stream, std::size_t bytes) {
  check_request(source, bytes);
  const bool in_order = buffer_kind_of(source).options().release == Release::in_order;
  backend::Stream* ordered =
      in_order && stream != nullptr && !stream->device().is_host() ? stream : nullptr;

  bool reuses = false;
  if (ordered != nullptr && traits_of(source).is_pool && bytes != 0) {
    const bool captured = !ordered->runs_its_work();
    if (const auto capture = captured ? ordered->capture() : Ref<backend::Capture>()) {
      if (Buffer reused = capture->allocate(*ordered, source, bytes)) return reused;
    }
    reuses = traits_of(source).reuses && !captured;
  }

  if (ordered == nullptr && detail::over_budget()) keep_to_budget(source, stream);
  Ref<Allocation> allocation = make_owner<Allocation>(source, bytes);
  const auto obtain = [&] {
    return reuses ? allocation->obtain_for_reuse(*ordered) : allocation->obtain(ordered);
  };
  if (bytes != 0 && !obtain() && !retry(source, bytes, obtain)) {
    allocation->throw_out_of_memory(bytes);
  }
  if (detail::checking && ordered != nullptr && !ordered->is_capturing()) {
    ordered->note_product(*allocation);
  }
  void* data = allocation->native();
  if (const auto tell = allocation_listener.load()) tell({data, bytes});
  return {std::move(allocation), data, bytes, {.place = source.place()}};
}

Buffer MemoryResource::allocate(std::size_t bytes) const {
  return detail::allocate(allocator("allocate"), nullptr, bytes);
}

Tensor MemoryResource::empty(Dims shape, DType dtype) const {
  Layout layout(std::move(shape), dtype);
  const std::size_t bytes = layout.span_bytes();
  return allocate(bytes).view(std::move(layout));
}

Buffer MemoryResource::grow(const Buffer& buffer, std::size_t bytes) const {
  Allocator& source = allocator("grow a buffer");
  check_request(source, bytes);
  auto* allocation = dynamic_cast<Allocation*>(buffer.owner());
  if (allocation == nullptr || &allocation->allocator() != &source ||
      allocation->native() != buffer.data()) {
    throw UsageError(
        "grow a buffer: the buffer must be the start of an allocation from this resource");
  }
  if (buffer.data() == nullptr) {
    throw UsageError("grow a buffer: it has no address to keep; allocate at least one byte");
  }
  const auto extend = [&] { return allocation->grow(bytes); };
  if (!extend() && !retry(source, bytes, extend)) allocation->throw_out_of_memory(bytes);
  return {
      buffer, buffer.data(), bytes, {.place = buffer.place(), .read_only = buffer.is_read_only()}};
}

Place MemoryResource::place() const { return allocator("get a resource's place").place(); }

MemoryStatistics MemoryResource::statistics() const {
  require_outside_callback("get memory statistics");
  return allocator("get memory statistics").statistics();
}

void MemoryResource::trim(std::size_t keep) const {
  require_outside_callback("trim memory");
  allocator("trim memory").trim(keep);
}

}  // namespace tenure
