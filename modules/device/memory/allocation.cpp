module;
#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "modules/device/memory/shelf.hpp"
module tenure.device;

import :allocation;

namespace tenure::detail {

Allocation::Allocation(Allocator& from, std::size_t bytes)
    : Owner(state_of(from).buffer_kind, Handle::share(from)), bytes_(bytes) {
  if (state_of(from).open_descriptor == nullptr) return;
  allow_edge_changes();  // An export waits for all the work that reaches it: see `witness_of`.
  allow_weak_access();   // An import finds it.
}

Allocation::Allocation(Allocator& from, const Shelves& shelves, Shelf::Block block)
    : Owner(state_of(from).buffer_kind, Handle::share(from)),
      data_(block.data),
      bytes_(block.size),
      stream_kind_(shelves.stream_kind) {
  produce_at(shelves.timeline, block.last_use, *this);
}

Allocation::~Allocation() {
  if (data_ == nullptr || freed_ || end_loan(0, true)) return;
  if (state_of(allocator()).open_descriptor != nullptr) forget_shared(*this);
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

void Allocation::throw_refusal() const {
  if (refusal_) std::rethrow_exception(refusal_);
}

bool Allocation::take(backend::Stream& stream, std::size_t size) {
  const auto in_order = [&](auto&& work) {
    if (work.diverted()) return false;
    if (!ask(size, stream.queue())) return true;
    padding_ = size - bytes_;
    stream_kind_ = &stream.kind().options();
    work.commit();
    return true;
  };
  // Tenure's pools queue no work, so they may run ahead of a batch. But not of the frees that wait
  // behind it, if those could serve much memory, or if there has not been enough.
  const bool needs_frees = std::exchange(tried_, true) || size > Shelf::small;
  const bool patient =
      state_of(allocator()).is_pool && !(needs_frees && has_releases_to_queue(stream));
  if (patient ? in_order(PatientWork(stream, *this)) : in_order(Work(stream, *this))) {
    return data_ != nullptr;
  }
  // A graph retains ordinary memory, and needs no memory node.
  return obtain(nullptr);
}

bool Allocation::obtain_for_reuse(backend::Stream& stream) {
  const std::shared_ptr<Shelves>& shelves = state_of(stream).shelves;
  // A pool with a limit must hold as many buffers as that promises.
  const bool exact = state_of(allocator()).max_bytes != unlimited;
  const std::size_t size = exact ? bytes_.load() : Shelf::size_for(bytes_);
  const std::optional<Shelf::Block> block = shelves->take(allocator(), size, bytes_);
  if (!block) {
    if (!take(stream, size)) return false;
    if (stream_kind_ == nullptr) return true;  // A capture has just begun.
    shelves->lend(allocator(), size, bytes_);
    shelves_ = shelves;
    return true;
  }
  publish(data_, block->data);
  padding_ = size - bytes_;
  stream_kind_ = shelves->stream_kind;
  shelves_ = shelves;
  std::atomic<bool>& barrier_needed = state_of(stream).freed_since_barrier;
  if (!barrier_needed && !shelves->timeline->passed(block->last_use)) barrier_needed = true;
  try {
    // It takes its place in the stream as any allocation does, but needs no tick of its own.
    produce_at(shelves->timeline, shelves->timeline->submitted(), *this);
  } catch (...) {
    // Without its stamp it could be freed under that work.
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
  // One that was dropped without getting its memory must not fill the budget.
  const bool failed = data_ == nullptr && count_of(*this) == 0;
  return {.address = data_, .bytes = failed ? 0 : bytes_.load()};
}

Holdings Allocation::holdings() const noexcept {
  if (data_ == nullptr) return {.memory = memory_range()};
  return holdings_for(allocator(), {.address = data_, .bytes = bytes_ + padding_});
}

const void* Allocation::domain() const noexcept { return allocator().domain(); }

bool Allocation::end_loan(Tick last_use, bool keep) noexcept {
  const std::shared_ptr<Shelves> shelves = std::move(shelves_);
  return shelves &&
         shelves->take_back(allocator(), {data_, bytes_ + padding_, last_use}, bytes_, keep);
}

bool Allocation::leave_for_reuse(const Progress& timeline, Tick last_use) noexcept {
  if (shelves_ && shelves_->timeline.get() == &timeline) freed_ = end_loan(last_use, true);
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
  state_of(stream).freed_since_barrier = true;
  // An allocation from a full pool may wait for this free, and must not wait for later work too.
  if (state_of(allocator()).max_bytes != unlimited) expect_waiters(stream);
  freed_ = true;
  (void)end_loan(0, false);
}

}  // namespace tenure::detail
