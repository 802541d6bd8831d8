/// Buffers that grow in place: each reserves addresses, and maps memory into them as it is needed.
module;
#include <cuda.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

class VirtualMemory final : public Resource {
 public:
  VirtualMemory(Device& device, std::size_t capacity)
      : Resource(device, Space::cuda, Release::after_use, false), capacity_(capacity) {
    state_of(*this).buffer_kind = kinds.mapped;
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = access_for(context.ordinal).location;
    check(RelaxedScope(context.get())
              ->cuMemGetAllocationGranularity(&page_, &properties_,
                                              CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "create virtual memory");
    list();
  }

  ~VirtualMemory() override { unlist(); }

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    check_capacity("allocate", bytes);
    const RelaxedScope api(context.get());
    CUdeviceptr base = 0;
    const CUresult result = api->cuMemAddressReserve(&base, in_pages(capacity_), page_, 0, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "reserve addresses");
    Undo free([&] { deallocate(pointer(base), 0, nullptr); });
    if (!grow(pointer(base), bytes)) return nullptr;
    free.dismiss();
    return pointer(base);
  }

  bool grow(void* data, std::size_t bytes) override {
    check_capacity("grow a buffer to", bytes);
    const RelaxedScope api(context.get());
    const std::scoped_lock lock(context.sharing.mutex);
    Range& range = ranges_[address(data)];
    if (bytes <= range.mapped) return true;
    if (bytes > device_bytes) return false;
    const CUdeviceptr end = address(data) + range.mapped;
    const std::size_t size = in_pages(bytes) - range.mapped;

    CUmemGenericAllocationHandle memory = 0;
    const CUresult result = api->cuMemCreate(&memory, size, &properties_, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
    check(result, "allocate");
    // The mapping holds the memory from here on.
    const Undo release([&] { check(api->cuMemRelease(memory), "release memory"); });
    check(api->cuMemMap(end, size, 0, memory, 0), "map memory");
    Undo unmap([&] { api->cuMemUnmap(end, size); });
    allow(api, end, size, context.ordinal);
    for (const int peer : context.sharing.peers) allow(api, end, size, peer);
    range.pieces.push_back(size);
    unmap.dismiss();
    range.mapped += size;
    tally_.add(size);
    return true;
  }

  void deallocate(void* data, std::size_t /*bytes*/, void* /*stream*/) override {
    std::unique_lock lock(context.sharing.mutex);
    auto entry = ranges_.extract(address(data));
    lock.unlock();
    const Range range = entry ? std::move(entry.mapped()) : Range{};
    tally_.remove(range.mapped);
    const RelaxedScope api(context.get());
    // One failure does not keep the rest from being given back.
    CUdeviceptr next = address(data);
    for (const std::size_t size : range.pieces) {
      release_quietly([&] { check(api->cuMemUnmap(next, size), "unmap memory"); });
      next += size;
    }
    release_quietly([&] {
      check(api->cuMemAddressFree(address(data), in_pages(capacity_)), "free addresses");
    });
  }

  MemoryStatistics statistics() override { return tally_.statistics(); }

 private:
  struct Range {
    std::size_t mapped = 0;
    std::vector<std::size_t> pieces;
  };

  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    return {{given.address, in_pages(given.bytes)}};
  }

  void open_to(int ordinal) override {
    const RelaxedScope api(context.get());
    for (const auto& [base, range] : ranges_) {
      if (range.mapped != 0) allow(api, base, range.mapped, ordinal);
    }
  }

  [[nodiscard]] std::size_t in_pages(std::size_t bytes) const { return round_up(bytes, page_); }

  void check_capacity(const char* operation, std::size_t bytes) const {
    if (bytes <= capacity_) return;
    throw UsageError(text("{} {} bytes: the resource's capacity is {}; create one with more",
                          operation, bytes, capacity_));
  }

  std::size_t capacity_;
  std::size_t page_ = 0;
  CUmemAllocationProp properties_{};
  Tally tally_;
  std::map<CUdeviceptr, Range> ranges_;  // Guarded by the context's sharing mutex.
};

}  // namespace

MemoryResource Device::create_virtual_memory(std::size_t capacity) {
  return MemoryResource(make_owner<VirtualMemory>(*this, capacity));
}

}  // namespace tenure::cuda
