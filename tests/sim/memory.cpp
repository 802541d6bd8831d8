/// Memory. In all but mapped ranges, AddressSanitizer sees what the checks here miss.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <utility>

#include "tests/sim/pool_addresses.hpp"
#include "tests/sim/pools.hpp"
#include "tests/sim/state.hpp"

namespace sim {
namespace {

std::byte* bytes_at(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

constexpr std::size_t page = std::size_t{2} << 20U;

/// A pool's limit is rounded up to this.
constexpr std::size_t pool_step = std::size_t{32} << 20U;
/// Each takes addresses for twice a device's memory. A process has room for this many on an H100.
constexpr std::size_t most_pools = 825;

struct PoolSettings {
  std::size_t limit = 0;
  cuuint64_t threshold = 0;
  std::set<int> peers{};
  /// The sizes of the frees that their streams have not reached.
  std::multiset<std::size_t> queued_frees{};
};

/// One stream's frees from one pool that the host has not waited for: see pools.hpp.
struct UnseenFrees {
  std::shared_ptr<Pool> pool;
  unsigned long long stream = 0;
  std::size_t bytes = 0;
  /// Those that have been queued behind all of these frees.
  std::vector<std::weak_ptr<double>> marks{};
};

/// Physical memory, which lasts while it has a handle or a mapping.
struct Physical {
  explicit Physical(std::size_t bytes) : size(bytes) { state().memory_used += size; }
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical() {
    state().memory_used -= size;
    if (file >= 0) close(file);
  }

  std::size_t size;
  int device = 0;
  /// If other processes can map it. Its name ends in the device's digit.
  int file = -1;
  bool imported = false;
};

struct Mapping {
  std::shared_ptr<Physical> memory;
  std::set<int> devices{};
};

struct Memory {
  std::map<const Pool*, PoolSettings> pools;
  PoolAddresses pool_addresses;
  std::vector<UnseenFrees> unseen_frees;
  /// From, to.
  std::set<std::pair<int, int>> peers;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> physical;
  CUmemGenericAllocationHandle last_handle = 0;
  std::map<CUdeviceptr, Mapping> mappings;
  unsigned long long last_id = 0;
};

Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

/// The allocation that holds all of the range, or null.
std::shared_ptr<Allocation> allocation_at(const std::byte* first, std::size_t bytes) {
  auto after = state().allocations.upper_bound(first);
  if (after == state().allocations.begin()) return nullptr;
  const auto& [base, found] = *--after;
  return first + bytes <= base + found->size ? found : nullptr;
}

bool can_address(int device, const Allocation& allocation, CUdeviceptr address) {
  if (auto after = memory().mappings.upper_bound(address); after != memory().mappings.begin()) {
    const auto& [base, mapping] = *--after;
    if (address < base + mapping.memory->size) return mapping.devices.contains(device);
  }
  if (allocation.device < 0 || allocation.device == device) return true;
  return allocation.pool ? memory().pools[allocation.pool.get()].peers.contains(device)
                         : memory().peers.contains({device, allocation.device});
}

/// The reservation that `address` lies in. Its size is what is mapped, from the start.
Allocation& reservation_of(CUdeviceptr address) {
  return *std::prev(state().allocations.upper_bound(bytes_at(address)))->second;
}

void require_managed(CUdeviceptr address, std::size_t bytes) {
  const auto allocation = allocation_at(bytes_at(address), bytes);
  if (bytes == 0 || !allocation || allocation->device >= 0) forbid("memory that is not managed");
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
  if (!entry.mapped()->pool) return std::free(bytes_at(address));
  memory().pool_addresses.give_back(bytes_at(address), entry.mapped()->size);
}

void enqueue_fill(CUstream stream, const CUDA_MEMSET_NODE_PARAMS& params) {
  enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET,
          fill(params.dst, params.value, params.elementSize, params.width), {.fill = params});
}

void refuse_memory_node(CUstream stream) {
  if (stream_of(stream)->capture) forbid("an allocation or free became a graph node");
}

void note_free(const std::shared_ptr<Pool>& pool, const Stream& stream, std::size_t bytes) {
  std::vector<UnseenFrees>& all = memory().unseen_frees;
  const auto open = std::ranges::find_if(all, [&](const UnseenFrees& each) {
    return each.pool == pool && each.stream == stream.id && each.marks.empty();
  });
  (open != all.end() ? *open : all.emplace_back(pool, stream.id)).bytes += bytes;
}

/// What a trim cannot take from the pool.
cuuint64_t least_reserved(const Pool& pool) {
  cuuint64_t bytes = pool.used;
  for (const UnseenFrees& each : memory().unseen_frees) {
    if (each.pool.get() == &pool) bytes += each.bytes;
  }
  return std::min(bytes, pool.reserved);
}

}  // namespace

void note_mark(const Stream& stream, const std::shared_ptr<double>& mark) {
  for (UnseenFrees& each : memory().unseen_frees) {
    if (each.stream != stream.id) continue;
    std::erase_if(each.marks, [](const auto& earlier) { return earlier.expired(); });
    each.marks.push_back(mark);
  }
}

void note_host_wait(const std::shared_ptr<double>& mark) {
  std::erase_if(memory().unseen_frees, [&](const UnseenFrees& each) {
    return std::ranges::any_of(each.marks, [&](const auto& one) { return one.lock() == mark; });
  });
}

CUdeviceptr allocate(Allocation allocation) {
  if (allocation.device >= 0) {
    if (state().memory_used + allocation.size > state().memory_limit) {
      throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    }
    state().memory_used += allocation.size;
  }
  allocation.id = ++memory().last_id;
  void* data = allocation.pool ? memory().pool_addresses.take(allocation.size) : nullptr;
  if (!allocation.pool) (void)posix_memalign(&data, 256, allocation.size);
  if (data == nullptr) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
  state().allocations[static_cast<std::byte*>(data)] =
      std::make_shared<Allocation>(std::move(allocation));
  return reinterpret_cast<CUdeviceptr>(data);
}

void release(CUdeviceptr address) {
  give_up(address);
  discard(address);
}

std::function<bool()> watch(const void* address, std::size_t bytes, bool pageable_too) {
  const auto allocation = allocation_at(static_cast<const std::byte*>(address), bytes);
  if (allocation && !pageable_too && !context_stack().empty() &&
      !can_address(current_device(), *allocation, reinterpret_cast<CUdeviceptr>(address))) {
    violation("work addresses memory that its device has no access to");
  }
  const bool allowed_without = pageable_too || address == nullptr;
  return [allocation, allowed_without] {
    const bool usable = allocation ? allocation->usable : allowed_without;
    if (!usable) violation("work touches memory that is freed, or not yet allocated");
    return usable;
  };
}

std::function<std::function<bool()>()> watch_pointer(const void* address) {
  return [address, first = allocation_at(static_cast<const std::byte*>(address), 1),
          check = watch(address, 1, false)] {
    return first && first->freed ? watch(address, 1, false) : check;
  };
}

bool is_mapped(CUdeviceptr address) {
  const auto allocation = allocation_at(bytes_at(address), 1);
  return allocation && (allocation->pool || allocation->reserved);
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
  SIM_CALL(destroys | unsafe, { release(address); });
}

CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  SIM_CALL(context | unsafe, { *data = bytes_at(allocate({.size = bytes})); });
}

CUresult cuMemFreeHost(void* data) {
  SIM_CALL(destroys | unsafe, { release(reinterpret_cast<CUdeviceptr>(data)); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (lacks(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)) return CUDA_ERROR_NOT_SUPPORTED;
  SIM_CALL(context | unsafe, {
    if (state().pools.objects.size() >= most_pools) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    *pool = state().pools.add(std::make_shared<Pool>(Pool{.device = properties->location.id}));
    memory().pools[state().pools[*pool].get()] = {.limit = (properties->maxSize + pool_step - 1) /
                                                           pool_step * pool_step};
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  SIM_CALL(destroys | unsafe, {
    const std::shared_ptr<Pool> ended = state().pools.remove(pool);
    std::erase_if(memory().unseen_frees, [&](const auto& each) { return each.pool == ended; });
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void* value) {
  SIM_CALL(context, {
    PoolSettings& settings = memory().pools[state().pools[pool].get()];
    if (which != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return;
    settings.threshold = *static_cast<cuuint64_t*>(value);
  });
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* access, std::size_t /*one*/) {
  SIM_CALL(context | unsafe,
           { memory().pools[state().pools[pool].get()].peers.insert(access->location.id); });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute which, void* value) {
  SIM_CALL(context, {
    Pool& pool = *state().pools[handle];
    pool.reserved = std::clamp(memory().pools[&pool].threshold, pool.used, pool.reserved);
    *static_cast<cuuint64_t*>(value) = which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT    ? pool.used
                                       : which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH ? pool.peak
                                                                                    : pool.reserved;
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, std::size_t keep) {
  SIM_CALL(context | unsafe, {
    Pool& pool = *state().pools[handle];
    pool.reserved = std::clamp<cuuint64_t>(keep, least_reserved(pool), pool.reserved);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, std::size_t bytes, CUmemoryPool handle,
                                 CUstream stream) {
  SIM_CALL(on_stream | unsafe, {
    refuse_memory_node(stream);
    const auto pool = state().pools[handle];
    const auto& [limit, threshold, peers, queued_frees] = memory().pools[pool.get()];
    if (limit != 0 && pool->used + bytes > limit) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    if (limit != 0 && pool->used + pool->freeing + bytes > limit) {
      // A full pool hands out a block that is still in use, and makes the stream wait for it. But
      // it cannot make that block any longer.
      if (queued_frees.empty() || *queued_frees.rbegin() < bytes) {
        throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
      }
      enqueue(stream, CU_GRAPH_NODE_TYPE_EMPTY, emit(await(pool->last_free)));
    }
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

/// For a library's workspace. Tenure itself names a pool.
CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t bytes, CUstream stream) {
  SIM_CALL(on_stream, {
    if (stream_of(stream)->capture) return capture_memory_node(stream, *address, bytes);
    *address = allocate({.size = bytes, .device = stream_of(stream)->device});
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  SIM_CALL(on_stream | unsafe, {
    if (const auto found = allocation_at(bytes_at(address), 1); found && found->of_graph)
      return capture_memory_node(stream, address, 0);
    refuse_memory_node(stream);
    const Allocation allocation = give_up(address);
    // A free with nothing before it happens at once: that is when an early one does its harm.
    const auto queue = stream_of(stream);
    if (allocation.pool) note_free(allocation.pool, *queue, allocation.size);
    if (queue->idle() && stream != CU_STREAM_LEGACY) return discard(address);
    const auto pool = allocation.pool ? allocation.pool : std::make_shared<Pool>();
    pool->freeing += allocation.size;
    memory().pools[pool.get()].queued_frees.insert(allocation.size);
    enqueue(stream, CU_GRAPH_NODE_TYPE_MEM_FREE, [&](std::deque<Op>& ops) {
      ops.push_back({.run = [address, pool, size = allocation.size](Stream&) {
        discard(address);
        pool->freeing -= size;
        memory().pools[pool.get()].queued_frees.extract(size);
      }});
      queue->last_free = pool->last_free = mark_end(ops);
    });
  });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t bytes, unsigned /*flags*/) {
  SIM_CALL(context | unsafe, { *address = allocate({.size = bytes, .managed = true}); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values,
                                CUdeviceptr address) {
  SIM_CALL(context, {
    const auto found = allocation_at(bytes_at(address), 1);
    for (unsigned i = 0; found && i < count; ++i) {
      const auto answer = [&]<class T>(T value) { *static_cast<T*>(values[i]) = value; };
      // A mapped range is taken to be of this device.
      const bool on_host = found->device < 0 && !found->reserved && !found->managed;
      if (which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        answer(on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
      }
      if (which[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED) answer(found->managed ? 1U : 0U);
      if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) answer(std::max(found->device, 0));
      if (which[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID) answer(found->id);
      if (which[i] == CU_POINTER_ATTRIBUTE_CONTEXT) {
        answer(is_mapped(address) ? nullptr : context_stack().back());
      }
    }
  });
}

CUresult cuMemAdvise(CUdeviceptr address, std::size_t bytes, CUmem_advise /*advice*/,
                     CUmemLocation /*location*/) {
  if (lacks(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)) return CUDA_ERROR_INVALID_DEVICE;
  SIM_CALL(context | unsafe, { require_managed(address, bytes); });
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, std::size_t bytes, CUmemLocation /*location*/,
                            unsigned /*flags*/, CUstream stream) {
  if (lacks(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)) return CUDA_ERROR_INVALID_DEVICE;
  SIM_CALL(context, {
    require_managed(address, bytes);
    if (stream_of(stream)->capture) forbid("a prefetch in a capture");
    enqueue(
        stream, CU_GRAPH_NODE_TYPE_EMPTY,
        emit({.run = [usable = watch(bytes_at(address), bytes, false)](Stream&) { usable(); }}));
  });
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  SIM_CALL(none, { *possible = device != peer ? 1 : 0; });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  SIM_CALL(context | unsafe, {
    const int other = static_cast<int>(reinterpret_cast<std::uintptr_t>(peer)) - 1;
    if (memory().peers.emplace(current_device(), other).second) return;
    throw Failure{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED};
  });
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*of*/,
                                       CUmemAllocationGranularity_flags /*which*/) {
  SIM_CALL(none, { *bytes = page; });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  SIM_CALL(context | unsafe, {
    if (bytes % page != 0) forbid("a reservation that is not whole pages");
    void* base =
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    state().allocations[static_cast<std::byte*>(base)] =
        std::make_shared<Allocation>(Allocation{.reserved = true, .id = ++memory().last_id});
    *address = reinterpret_cast<CUdeviceptr>(base);
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  SIM_CALL(destroys | unsafe, {
    if (give_up(address).size != 0) forbid("addresses freed while they are mapped");
    state().allocations.extract(bytes_at(address)).mapped()->usable = false;
    munmap(bytes_at(address), bytes);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  SIM_CALL(context | unsafe, {
    if (bytes == 0 || bytes % page != 0) forbid("physical memory that is not whole pages");
    if (state().memory_used + bytes > state().memory_limit) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    *handle = ++memory().last_handle;
    Physical& made = *(memory().physical[*handle] = std::make_shared<Physical>(bytes));
    made.device = properties->location.id;
    if (properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return;
    made.file = memfd_create(("simulated_gpu" + std::to_string(made.device)).c_str(), MFD_CLOEXEC);
    if (ftruncate(made.file, static_cast<off_t>(bytes)) != 0) forbid("no file for shared memory");
  });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  SIM_CALL(context, {
    const Physical& found = *memory().physical.at(handle);
    if (found.file < 0 || found.imported) forbid("an export of memory that cannot be");
    // Each export is opened afresh, so it has nothing in common with the last but the memory.
    const std::string link = "/proc/self/fd/" + std::to_string(found.file);
    const int opened = open(link.c_str(), O_RDWR);
    if (opened < 0) throw Failure{CUDA_ERROR_OPERATING_SYSTEM};
    *static_cast<int*>(descriptor) = opened;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* given,
                                        CUmemAllocationHandleType /*type*/) {
  SIM_CALL(context | unsafe, {
    const auto descriptor = static_cast<int>(reinterpret_cast<std::intptr_t>(given));
    const std::filesystem::path link = "/proc/self/fd/" + std::to_string(descriptor);
    const std::string name = read_symlink(link);
    constexpr std::string_view prefix = "/memfd:simulated_gpu";
    if (!name.starts_with(prefix)) throw Failure{CUDA_ERROR_OPERATING_SYSTEM};
    *handle = ++memory().last_handle;
    Physical& found = *(memory().physical[*handle] = std::make_shared<Physical>(file_size(link)));
    found.device = name[prefix.size()] - '0';
    found.file = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    found.imported = true;
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  SIM_CALL(context, {
    properties->location = {CU_MEM_LOCATION_TYPE_DEVICE, memory().physical.at(handle)->device};
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  SIM_CALL(destroys | unsafe, {
    if (memory().physical.erase(handle) == 0) forbid("dead physical memory");
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  SIM_CALL(context | unsafe, {
    const std::shared_ptr<Physical>& whole = memory().physical.at(handle);
    if (bytes != whole->size) throw Failure{CUDA_ERROR_NOT_SUPPORTED};
    if (!memory().mappings.emplace(address, Mapping{whole}).second)
      forbid("a mapping over another");
    const int sharing = whole->file >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (mmap(bytes_at(address), bytes, PROT_READ | PROT_WRITE, MAP_FIXED | sharing, whole->file,
             0) == MAP_FAILED)
      throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    reservation_of(address).size += bytes;
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                        std::size_t /*one*/) {
  SIM_CALL(context | unsafe, {
    for (auto& [base, mapping] : memory().mappings) {
      if (base >= address && base < address + bytes) mapping.devices.insert(access->location.id);
    }
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  SIM_CALL(destroys | unsafe, {
    const auto mapping = memory().mappings.extract(address);
    if (!mapping || mapping.mapped().memory->size != bytes) forbid("an unmap of no whole mapping");
    reservation_of(address).size -= bytes;
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType /*type*/, cuuint32_t rank,
                                void* data, const cuuint64_t* /*shape*/, const cuuint64_t* strides,
                                const cuuint32_t* /*box*/, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle /*swizzle*/,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  SIM_CALL(context, {
    if (std::any_of(strides, strides + rank - 1, [](cuuint64_t step) { return step % 16 != 0; })) {
      forbid("a tensor map with a misaligned stride");
    }
    // Bit 85 is set for any tensor, as the drivers up to CUDA 13.1 do.
    *map = {{reinterpret_cast<cuuint64_t>(data), cuuint64_t{1} << 21U}};
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  SIM_CALL(context, {
    const auto target = allocation_at(bytes_at(to), bytes);
    const bool captured = stream_of(stream)->capture != nullptr;
    if (!target && !captured) {
      // A copy to ordinary host memory is over when it returns.
      std::shared_ptr<double> end;
      enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, [&](std::deque<Op>& ops) {
        copy(to, from, bytes)(ops);
        end = mark_end(ops);
      });
      return wait_until([&] { return *end >= 0; });
    }
    if (captured || target->device < 0 || allocation_at(bytes_at(from), bytes)) {
      return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, copy(to, from, bytes),
                     {.operands = {to, from}, .mapped = {is_mapped(to), is_mapped(from)}});
    }
    // Ordinary host memory is read at once, however far behind the stream is.
    const auto stage =
        std::make_shared<std::vector<std::byte>>(bytes_at(from), bytes_at(from) + bytes);
    enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, [&](std::deque<Op>& ops) {
      copy(to, reinterpret_cast<CUdeviceptr>(stage->data()), bytes)(ops);
      ops.push_back({.run = [stage](Stream&) {}});
    });
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext /*to_context*/, CUdeviceptr from,
                           CUcontext /*from_context*/, std::size_t bytes, CUstream stream) {
  SIM_CALL(context, {
    if (stream_of(stream)->capture) forbid("a peer copy in a capture");
    enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, copy(to, from, bytes));
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t count, CUstream stream) {
  SIM_CALL(context, { enqueue_fill(stream, {to, 0, value, 1, count, 1}); });
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, std::size_t count,
                          CUstream stream) {
  SIM_CALL(context, { enqueue_fill(stream, {to, 0, value, 2, count, 1}); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, std::size_t count, CUstream stream) {
  SIM_CALL(context, { enqueue_fill(stream, {to, 0, value, 4, count, 1}); });
}
