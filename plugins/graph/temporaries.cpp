/// The memory of a capture that reuses what it drops.
module;
#include <cuda.h>

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/free_ranges.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

/// The allocator of a capture with `reuse_memory`. Each buffer is a lease on a range of a chunk.
/// Once only the graph holds a lease, its range goes to the first stream whose allocation is
/// ordered after all the lease's uses. Vector clocks, which follow the driver's own edges, give
/// that order.
///
/// Chunks come from the requested pool. For the default pool they are virtual memory instead, and
/// the latest chunk grows in place, so that allocations of ever larger sizes leave no gaps.
class Temporaries final : public CaptureMemory {
 public:
  explicit Temporaries(const GraphDevice& gpu);

  Buffer allocate(backend::Stream& stream, Allocator& pool, std::size_t bytes) override;
  void capture(backend::Stream& stream, const backend::Command& command,
               const std::function<Tail()>& tail, const std::function<void()>& issue) override;

 private:
  using Range = support::FreeRanges::Range;
  /// For each stream, by its index here, how many of its commands are certain to have ended.
  using Clock = std::vector<std::uint64_t>;

  /// One stream of the capture.
  struct StreamState {
    std::size_t index = 0;
    /// The commands that are certain to have ended once the nodes of `tail` have.
    Clock clock{};
    Tail tail{};
    /// The nodes that programmatic launches overlap. Such a launch may end before those nodes, so
    /// the next ordinary command gets edges from them too.
    Tail overlapped{};
    /// The ranges that all the stream's later work may use, by pool.
    std::map<const Owner*, support::FreeRanges> unused{};
  };

  struct Lease {
    Handle handle;
    const Owner* pool;
    Range range;
    /// How many of the lease's handles the graph holds.
    std::size_t in_graph = 0;
    /// The work that the range's next buffer must follow.
    Clock uses{};
    /// Whether the range has had an earlier buffer. If so, `earlier` and `earlier_nodes` are the
    /// work that this buffer's uses must follow, and `admitted` lists the streams that already
    /// follow it.
    bool recycled = false;
    Clock earlier{};
    Tail earlier_nodes{};
    std::vector<const StreamState*> admitted{};
  };

  void for_each_owner(const Visitor& visit) const override;
  /// Returns a range of new memory. Sets `recycled` if the range begins with memory at a chunk's
  /// end that `state` had unused.
  Range extend(StreamState& state, Allocator& pool, std::size_t size, bool& recycled);
  Range grow_in_place(StreamState& state, const Owner* pool, std::size_t size, bool& recycled);
  Range start_growing(std::size_t size);

  // Call these with the mutex held.
  StreamState& state_for(const Timeline& stream);
  void collect_dropped(StreamState& state, std::size_t wanted);
  void depend_on(Tail nodes, StreamState& state, backend::Stream& stream);
  void follow(StreamState& state, const Tail& tail);
  void admit(Lease& lease, StreamState& state, backend::Stream& stream);

  const GraphDevice gpu_;

  // Guarded by the capture's lock.
  MemoryResource virtual_memory_;
  Buffer growing_chunk_;
  std::size_t growing_capacity_ = 0;

  mutable detail::Mutex<detail::Lock::members> mutex_;
  std::map<std::uintptr_t, Buffer> chunks_;
  std::map<const Timeline*, StreamState> streams_;
  std::unordered_map<CUgraphNode, Clock> clocks_;
  std::unordered_map<const Owner*, Lease> leases_;
  std::size_t leased_bytes_ = 0;
  std::size_t wanted_since_collection_ = 0;
};

using Ticks = std::vector<std::uint64_t>;

constexpr std::size_t alignment = 256;

void merge(Ticks& into, const Ticks& other) {
  into.resize(std::max(into.size(), other.size()));
  for (std::size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

bool covers(const Ticks& later, const Ticks& earlier) {
  for (std::size_t i = 0; i < earlier.size(); ++i) {
    if (earlier[i] > (i < later.size() ? later[i] : 0)) return false;
  }
  return true;
}

Temporaries::Temporaries(const GraphDevice& gpu)
    : CaptureMemory(gpu.kinds.capture, Handle(gpu.origin)), gpu_(gpu) {}

void Temporaries::for_each_owner(const Visitor& visit) const {
  visit(*gpu_.origin.owner());
  const std::scoped_lock lock(mutex_);
  for (const auto& [base, chunk] : chunks_) visit(*chunk.owner());
  for (const auto& [owner, lease] : leases_) visit(*lease.handle.owner());
}

Temporaries::StreamState& Temporaries::state_for(const Timeline& stream) {
  return streams_.try_emplace(&stream, StreamState{.index = streams_.size()}).first->second;
}

Buffer Temporaries::allocate(backend::Stream& stream, Allocator& pool, std::size_t bytes) {
  const std::size_t size = (bytes + alignment - 1) / alignment * alignment;
  std::optional<DeferralScope> deferral(std::in_place);
  std::unique_lock lock(mutex_);
  StreamState& state = state_for(stream);
  collect_dropped(state, size);
  std::optional<Range> range = state.unused[&pool].take(size);
  bool recycled = range.has_value();
  lock.unlock();
  deferral.reset();
  if (!range) range = extend(state, pool, size, recycled);

  lock.lock();
  const Buffer chunk = chunks_.at(range->chunk);
  lock.unlock();
  const Handle lease =
      detail::mark(chunk, detail::extent_at(pointer(range->address), bytes, detail::Mode::unknown));
  lock.lock();
  Lease made{.handle = lease, .pool = &pool, .range = *range, .recycled = recycled};
  if (recycled) {
    made.uses = made.earlier = state.clock;
    made.earlier_nodes = state.tail;
    std::ranges::copy(state.overlapped, std::back_inserter(made.earlier_nodes));
  }
  leases_.emplace(lease.owner(), std::move(made));
  leased_bytes_ += range->size;
  lock.unlock();
  if (recycled) stream.note_product(*lease.owner());
  return {lease, pointer(range->address), bytes, {.place = chunk.place()}};
}

void Temporaries::collect_dropped(StreamState& state, std::size_t wanted) {
  // With many leases, scanning them all at each allocation would take quadratic time.
  constexpr std::size_t few = 1024;
  wanted_since_collection_ += wanted;
  if (leases_.size() > few && wanted_since_collection_ < leased_bytes_ / 64) return;
  wanted_since_collection_ = 0;
  for (auto each = leases_.begin(); each != leases_.end();) {
    const Lease& lease = each->second;
    Owner& owner = *lease.handle.owner();
    // A stamp means work outside the capture, which nothing orders with a replay.
    if (detail::count_of(owner) != 1 + lease.in_graph || !detail::stamps_of(owner).empty() ||
        !covers(state.clock, lease.uses)) {
      ++each;
      continue;
    }
    const Lease ended = std::move(leases_.extract(each++).mapped());
    leased_bytes_ -= ended.range.size;
    state.unused[ended.pool].add(ended.range);
  }
}

Temporaries::Range Temporaries::extend(StreamState& state, Allocator& pool, std::size_t size,
                                       bool& recycled) {
  if (&pool == &gpu_.device->memory() && size <= gpu_.device->properties().memory_bytes) {
    return grow_in_place(state, &pool, size, recycled);
  }
  const Buffer chunk = detail::allocate(pool, nullptr, size);
  const std::scoped_lock lock(mutex_);
  chunks_.emplace(address(chunk.data()), chunk);
  return {address(chunk.data()), size, address(chunk.data())};
}

Temporaries::Range Temporaries::grow_in_place(StreamState& state, const Owner* pool,
                                              std::size_t size, bool& recycled) {
  assert(holds(detail::Lock::capture));
  if (!growing_chunk_) return start_growing(size);
  const std::uintptr_t base = address(growing_chunk_.data());
  const std::uintptr_t end = base + growing_chunk_.size();
  std::unique_lock lock(mutex_);
  const std::optional<Range> last = state.unused[pool].take_before(end, base);
  lock.unlock();
  const Range range{last ? last->address : end, size, base};
  Undo put_back([&] {
    const std::scoped_lock again(mutex_);
    if (last) state.unused[pool].add(*last);
  });
  const std::size_t needed = std::max(range.address + size, end) - base;
  if (needed > growing_capacity_) return start_growing(size);
  growing_chunk_ = virtual_memory_.grow(growing_chunk_, needed);
  put_back.dismiss();
  recycled = last.has_value();
  return {range.address, base + needed - range.address, base};
}

Temporaries::Range Temporaries::start_growing(std::size_t size) {
  // A process has address space for only a few hundred times a device's memory, and may have more
  // graphs than that. So the reservation is scaled to the allocation.
  constexpr std::size_t least = std::size_t{4} << 30U;
  const std::size_t capacity =
      std::max(least, std::min(256 * size, 2 * gpu_.device->properties().memory_bytes));
  MemoryResource addresses(gpu_.device->create_virtual_memory(capacity));
  growing_chunk_ = addresses.allocate(size);
  virtual_memory_ = std::move(addresses);
  growing_capacity_ = capacity;
  const std::uintptr_t base = address(growing_chunk_.data());
  const std::scoped_lock lock(mutex_);
  chunks_.emplace(base, growing_chunk_);
  return {base, size, base};
}

void Temporaries::depend_on(Tail nodes, StreamState& state, backend::Stream& stream) {
  std::unordered_set seen(state.tail.begin(), state.tail.end());
  std::erase_if(nodes, [&](CUgraphNode node) { return !seen.insert(node).second; });
  if (nodes.empty()) return;
  check(ContextScope(gpu_.context)
            ->cuStreamUpdateCaptureDependencies(static_cast<CUstream>(stream.queue()), nodes.data(),
                                                nullptr, nodes.size(),
                                                CU_STREAM_ADD_CAPTURE_DEPENDENCIES),
        "order a capture's reused memory");
  state.tail.insert(state.tail.end(), nodes.begin(), nodes.end());
}

void Temporaries::follow(StreamState& state, const Tail& tail) {
  for (CUgraphNode node : tail) {
    if (const auto known = clocks_.find(node); known != clocks_.end()) {
      merge(state.clock, known->second);
    }
  }
  state.tail = tail;
}

/// Makes a stream's first use of a recycled buffer wait for the allocation, as it would outside a
/// capture.
void Temporaries::admit(Lease& lease, StreamState& state, backend::Stream& stream) {
  if (!lease.recycled || std::ranges::count(lease.admitted, &state) != 0) return;
  if (!covers(state.clock, lease.earlier)) {
    depend_on(lease.earlier_nodes, state, stream);
    merge(state.clock, lease.earlier);
    stream.join_in_capture();
  }
  stream.require_barrier(true);
  lease.admitted.push_back(&state);
}

void Temporaries::capture(backend::Stream& stream, const backend::Command& command,
                          const std::function<Tail()>& tail, const std::function<void()>& issue) {
  const std::vector<Handle> reached =
      detail::walk_edges(command.accesses, [](Owner&) { return true; });
  const auto for_each_lease = [&](const auto& action) {
    for (const Handle& handle : reached) {
      if (const auto lease = leases_.find(handle.owner()); lease != leases_.end()) {
        action(lease->second);
      }
    }
  };
  const Tail before = tail();
  std::unique_lock lock(mutex_);
  StreamState& state = state_for(stream);
  follow(state, before);
  for_each_lease([&](Lease& lease) { admit(lease, state, stream); });
  const auto* launch = command.as<backend::Launch>();
  if (launch != nullptr && launch->options->programmatic && !stream.barrier_flag(true)) {
    std::ranges::copy(before, std::back_inserter(state.overlapped));
  } else if (!state.overlapped.empty() &&
             !std::holds_alternative<backend::Nothing>(command.operation)) {
    depend_on(std::exchange(state.overlapped, {}), state, stream);
  }
  lock.unlock();

  // If `issue` throws, the graph holds more handles than `in_graph` counts, so those leases are
  // never reused.
  issue();

  const Tail after = tail();
  lock.lock();
  follow(state, after);
  state.clock.resize(std::max(state.clock.size(), state.index + 1));
  ++state.clock[state.index];
  if (after.size() == 1) clocks_[after.front()] = state.clock;
  for_each_lease([&](Lease& lease) { merge(lease.uses, state.clock); });
  for (const backend::Access& access : command.accesses) {
    if (const auto lease = leases_.find(access.owner); lease != leases_.end())
      ++lease->second.in_graph;
  }
}

}  // namespace

Ref<CaptureMemory> make_temporaries(const GraphDevice& gpu) { return make_owner<Temporaries>(gpu); }

}  // namespace tenure::cuda
