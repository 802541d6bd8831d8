/// Memory. All of it is the host's heap, so AddressSanitizer sees what the checks here miss.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "tests/sim/state.hpp"

namespace sim {
namespace {

std::byte* bytes_at(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// The first half of a free: from here on the address may not be freed again.
Allocation& give_up(CUdeviceptr address) {
  const auto found = state().allocations.find(bytes_at(address));
  if (found == state().allocations.end() || found->second->freed) forbid("a double or wild free");
  Allocation& allocation = *found->second;
  allocation.freed = true;
  if (allocation.device >= 0) state().memory_used -= allocation.size;
  if (allocation.pool) allocation.pool->used -= allocation.size;
  return allocation;
}

void discard(CUdeviceptr address) {
  auto entry = state().allocations.extract(bytes_at(address));
  if (!entry.mapped()->usable) violation("a free that runs ahead of its allocation");
  entry.mapped()->usable = false;
  std::free(bytes_at(address));
}

void refuse_memory_node(CUstream stream) {
  if (stream_of(stream)->capture) forbid("an allocation or free became a graph node");
}

}  // namespace

CUdeviceptr allocate(Allocation allocation) {
  if (allocation.device >= 0) {
    if (state().memory_used + allocation.size > state().memory_limit) {
      throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    }
    state().memory_used += allocation.size;
  }
  void* data = nullptr;
  if (posix_memalign(&data, 256, allocation.size) != 0) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
  state().allocations[static_cast<std::byte*>(data)] = std::make_shared<Allocation>(allocation);
  return reinterpret_cast<CUdeviceptr>(data);
}

void release(CUdeviceptr address) {
  give_up(address);
  discard(address);
}

std::function<bool()> watch(const void* address, std::size_t bytes, bool pageable_too) {
  const auto* first = static_cast<const std::byte*>(address);
  std::shared_ptr<Allocation> allocation;
  if (auto after = state().allocations.upper_bound(first); after != state().allocations.begin()) {
    const auto& [base, found] = *--after;
    if (first + bytes <= base + found->size) allocation = found;
  }
  const bool allowed_without = pageable_too || address == nullptr;
  return [allocation, allowed_without] {
    const bool usable = allocation ? allocation->usable : allowed_without;
    if (!usable) violation("work touches memory that is freed, or not yet allocated");
    return usable;
  };
}

Emit copy(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
  return emit({.run = [=, target = watch(bytes_at(to), bytes, true),
                       source = watch(bytes_at(from), bytes, true)](Stream&) {
    if (target() && source()) std::memcpy(bytes_at(to), bytes_at(from), bytes);
  }});
}

Emit fill(CUdeviceptr to, unsigned pattern, std::size_t width, std::size_t count) {
  return emit({.run = [=, target = watch(bytes_at(to), width * count, false)](Stream&) {
    if (!target()) return;
    for (std::size_t i = 0; i < count; ++i) std::memcpy(bytes_at(to) + i * width, &pattern, width);
  }});
}

}  // namespace sim

using namespace sim;

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  SIM_CALL(context, {
    *total = state().memory_limit;
    *free = *total - std::min(*total, state().memory_used);
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  SIM_CALL(context | unsafe, { *address = allocate({.size = bytes, .device = current_device()}); });
}

CUresult cuMemFree(CUdeviceptr address) {
  SIM_CALL(reliable | unsafe, { release(address); });
}

CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  SIM_CALL(context | unsafe, { *data = bytes_at(allocate({.size = bytes})); });
}

CUresult cuMemFreeHost(void* data) {
  SIM_CALL(reliable | unsafe, { release(reinterpret_cast<CUdeviceptr>(data)); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  SIM_CALL(context | unsafe, {
    *pool = state().pools.add(std::make_shared<Pool>(Pool{.device = properties->location.id}));
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  SIM_CALL(reliable | unsafe, { state().pools.remove(pool); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute /*which*/, void* /*value*/) {
  SIM_CALL(context, { (void)state().pools[pool]; });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute which, void* value) {
  SIM_CALL(context, {
    const Pool& pool = *state().pools[handle];
    *static_cast<cuuint64_t*>(value) = which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT    ? pool.used
                                       : which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH ? pool.peak
                                                                                    : pool.reserved;
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, std::size_t keep) {
  SIM_CALL(context | unsafe, {
    Pool& pool = *state().pools[handle];
    pool.reserved = std::clamp<cuuint64_t>(keep, pool.used, pool.reserved);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, std::size_t bytes, CUmemoryPool handle,
                                 CUstream stream) {
  SIM_CALL(context | unsafe, {
    refuse_memory_node(stream);
    const auto pool = state().pools[handle];
    *address = allocate({.size = bytes, .device = pool->device, .usable = false, .pool = pool});
    pool->used += bytes;
    pool->reserved = std::max(pool->reserved, pool->used);
    pool->peak = std::max(pool->peak, pool->reserved);
    enqueue(stream, CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            emit({.run = [made = state().allocations[bytes_at(*address)]](Stream&) {
              made->usable = true;
            }}));
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  SIM_CALL(context | reliable | unsafe, {
    refuse_memory_node(stream);
    give_up(address);
    enqueue(stream, CU_GRAPH_NODE_TYPE_MEM_FREE,
            emit({.run = [address](Stream&) { discard(address); }}));
    // A free with nothing before it happens at once: that is when an early one does its harm.
    if (stream_of(stream)->ops.size() == 1 && !stream_of(stream)->in_callback) {
      stream_of(stream)->ops.clear();
      discard(address);
    }
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  SIM_CALL(context, { enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, copy(to, from, bytes)); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t count, CUstream stream) {
  SIM_CALL(context, { enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET, fill(to, value, 1, count)); });
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, std::size_t count,
                          CUstream stream) {
  SIM_CALL(context, { enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET, fill(to, value, 2, count)); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, std::size_t count, CUstream stream) {
  SIM_CALL(context, { enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET, fill(to, value, 4, count)); });
}
