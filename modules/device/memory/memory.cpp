module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <utility>

#include "modules/support/installed_memory.hpp"
#include "modules/support/text.hpp"
module tenure.device;

import :allocation;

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

Kind own_kind(bool stalls_when_destroyed) {
  return Kind("allocator",
              {.release = stalls_when_destroyed ? Release::when_idle : Release::after_use});
}

Kind kind_for(Release release) {
  if (release == Release::at_drop) {
    throw UsageError("create an allocator: memory cannot be released at_drop; use after_use");
  }
  return Kind("buffer", {.release = release});
}

bool is_gpu(Place place) {
  return place.space == Space::cuda && place.ordinal < Device::cuda_count();
}

/// No waiting could make room for more than this.
std::size_t capacity_of(Allocator& source) {
  const Place place = source.place();
  std::size_t capacity = state_of(source).max_bytes;
  if (is_gpu(place)) capacity = std::min(capacity, Device::of(place).properties().memory_bytes);
  if (place.space == Space::host || place.space == Space::pinned) {
    capacity = std::min(capacity, support::installed_memory());
  }
  return capacity;
}

/// Whether the device has room for `bytes`, so that only a pool's own limit can be in the way.
bool only_limit_binds(Allocator& source, std::size_t bytes) {
  // The driver's pools grow in steps of this size.
  constexpr std::size_t step = std::size_t{32} << 20U;
  return state_of(source).max_bytes != unlimited &&
         Device::of(source.place()).free_bytes() >= bytes + step;
}

/// For an `attempt` that has failed. Each time, it makes more room before it tries again.
bool retry(Allocator& source, std::size_t bytes, const std::function<bool()>& attempt) {
  // Inside an enqueue nothing can be waited for, so that is left to whoever called the allocator.
  if (detail::inside_enqueue() || bytes > capacity_of(source)) return false;
  collect();
  detail::free_kept(source);
  detail::Shelves::free_all_finished();
  if (attempt()) return true;

  const auto attempt_with_default_pool_empty = [&] {
    if (is_gpu(source.place())) Device::of(source.place()).memory().trim();
    return attempt();
  };
  // Other threads can fill the room again with memory that they drop in turn. So it goes on while
  // enough is seen to be pending. They may also hold it just then, which is why it looks thrice.
  constexpr int most_rounds = 64;
  for (int round = 0, hopeless = 0; round < most_rounds && hopeless < 3; ++round) {
    const bool limited = only_limit_binds(source, bytes);
    std::size_t pending = pending_bytes();
    const auto enough = [&] {
      pending += detail::Shelves::free_all_finished();
      source.trim(0);
      return attempt() || (!limited && attempt_with_default_pool_empty());
    };
    if (detail::reclaim_until(enough, limited ? &source : nullptr)) return true;
    if (limited && attempt_with_default_pool_empty()) return true;
    pending += pending_bytes() + detail::idle_bytes(source);
    hopeless = pending < bytes ? hopeless + 1 : 0;
  }
  return false;
}

/// Memory that is not freed in its drop can pile up with no enqueue, where the budget would stop
/// it.
void keep_to_budget(Allocator& source, Timeline* stream) {
  const KindOptions& buffers = state_of(source).buffer_kind.options();
  if (buffers.may_wait) collect();
  if (buffers.release != Release::when_idle || detail::inside_enqueue()) return;
  if (stream != nullptr && static_cast<backend::Stream*>(stream)->is_capturing()) return;
  detail::wait_for_budget(source.domain());
}

/// Empty unless the stream's capture reuses memory.
Ref<detail::CaptureMemory> capture_memory_of(backend::Stream& stream) {
  const std::scoped_lock lock(state_of(stream).capture_mutex);
  detail::CaptureMemory* memory = state_of(stream).capture_memory;
  return memory != nullptr ? Ref<detail::CaptureMemory>::share(*memory)
                           : Ref<detail::CaptureMemory>();
}

}  // namespace

Allocator::Allocator(AllocatorOptions options)
    : Owner(own_kind(options.stalls_when_destroyed), std::move(options.keeps_alive)),
      place_(options.place),
      state_{.buffer_kind = kind_for(options.release)} {
  expect_many_dependents();
}
Allocator::~Allocator() = default;
void Allocator::trim(std::size_t /*keep*/) {}
MemoryStatistics Allocator::statistics() { return {}; }
std::size_t Allocator::free_bytes() { return unlimited; }
detail::Holdings Allocator::occupied_by(MemoryRange given) const noexcept {
  return {.memory = given};
}

bool Allocator::grow(void* /*data*/, std::size_t /*bytes*/) {
  throw UsageError(
      "grow a buffer: its resource cannot; allocate it from device.create_virtual_memory");
}

const void* Allocator::domain() const noexcept {
  if (const auto* upstream = dynamic_cast<const Allocator*>(origin())) return upstream->domain();
  return dynamic_cast<const backend::Device*>(origin());
}

void MemoryResource::give_up(Allocator& source, std::size_t bytes) {
  const std::size_t free = source.free_bytes();
  const MemoryStatistics held = source.statistics();
  throw OutOfMemory(text(
      "allocate {} bytes on {}: out of memory, with {} bytes free and {} held by this resource "
      "({} in use); drop some buffers, ask for less, or raise the resource's limit",
      bytes, to_string(source.place()),
      free == unlimited ? std::string("an unknown number of") : std::to_string(free),
      held.reserved_bytes, held.used_bytes));
}

Allocator& MemoryResource::allocator(const char* operation) const {
  return static_cast<Allocator&>(checked(operation));
}

Buffer MemoryResource::allocate_on(Timeline* stream, std::size_t bytes) const {
  Allocator& source = allocator("allocate");
  check_request(source, bytes);
  auto* ordered = source.state_.buffer_kind.options().release == Release::in_order
                      ? static_cast<backend::Stream*>(stream)
                      : nullptr;
  if (ordered != nullptr && ordered->device().place().space == Space::host) ordered = nullptr;

  bool reuses = false;
  if (ordered != nullptr && source.state_.is_pool && bytes != 0) {
    const bool captured = detail::may_be_diverted(*ordered) && ordered->is_capturing();
    if (const auto memory = captured ? capture_memory_of(*ordered) : Ref<detail::CaptureMemory>()) {
      return memory->allocate(*ordered, *this, bytes);
    }
    reuses = source.state_.reuses && !captured;
  }

  if (ordered == nullptr && detail::over_budget()) keep_to_budget(source, stream);
  Ref<Allocation> allocation = make_owner<Allocation>(source, bytes);
  const auto obtain = [&] {
    return reuses ? allocation->obtain_for_reuse(*ordered) : allocation->obtain(ordered);
  };
  if (bytes != 0 && !obtain() && !retry(source, bytes, obtain)) {
    allocation->throw_refusal();
    give_up(source, bytes);
  }
  if (detail::checking && ordered != nullptr && !ordered->is_capturing()) {
    detail::note_product(*ordered, *allocation);
  }
  void* data = allocation->native();
  return {std::move(allocation), data, bytes, {.place = source.place()}};
}

Buffer MemoryResource::allocate(std::size_t bytes) const { return allocate_on(nullptr, bytes); }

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
    throw UsageError("grow a buffer: it must be the start of an allocation from this resource");
  }
  if (buffer.data() == nullptr) {
    throw UsageError("grow a buffer: it has no address to keep; allocate at least one byte");
  }
  const auto extend = [&] { return allocation->grow(bytes); };
  if (!extend() && !retry(source, bytes, extend)) give_up(source, bytes);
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
