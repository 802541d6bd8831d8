/// Allocation by reuse: what a stream drops, it keeps for its next allocations. The device's own
/// order makes that safe, as it does a free in stream order, and the driver need not hear of it.
module;
#include <cstddef>
#include <memory>
export module tenure.device:reuse;

import tenure.tensor;
import :memory;

export namespace tenure::detail {

/// What one stream keeps, from every pool.
class Shelves;

[[nodiscard]] std::shared_ptr<Shelves> make_shelves(Timeline& stream);
/// The stream is ending, and so has no work left. Frees all, and from now on keeps nothing.
void close(Shelves& shelves) noexcept;

// For a pool that has set `AllocatorState::reuses` to call. They concern all streams.

/// Frees what is kept, in each stream's order.
void free_kept(Allocator& pool);
/// The same at the start of the pool's destructor.
void forget_kept(Allocator& pool) noexcept;
/// Frees what no work uses, and has been kept since the last call. Gives its size.
std::size_t free_expired(Allocator& pool);
/// What the pool has given out, and no buffer has.
[[nodiscard]] std::size_t idle_bytes(const Allocator& pool);

}  // namespace tenure::detail
