/// What the memory resources share, and the two simplest: plain and managed memory, which make one
/// driver allocation for each buffer.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <functional>
#include <mutex>
#include <utility>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {

Resource::Resource(Device& device, Space space, Release release, bool stalls_when_destroyed,
                   detail::AllocatorTraits traits)
    : Allocator({.place = {.space = space,
                           .ordinal = space == Space::pinned ? 0 : device.context.ordinal},
                 .release = release,
                 .keeps_alive = Handle::share(device.context),
                 .stalls_when_destroyed = stalls_when_destroyed},
                traits),
      kinds(device.kinds),
      context(device.context),
      device_bytes(device.properties().memory_bytes),
      domain_(static_cast<backend::Device*>(&device)) {}

void Resource::open_to(int /*ordinal*/) {}

void Resource::list() {
  const std::scoped_lock lock(context.sharing.mutex);
  for (const int peer : context.sharing.peers) open_to(peer);
  context.sharing.resources.insert(this);
}

void Resource::unlist() noexcept {
  const std::scoped_lock lock(context.sharing.mutex);
  context.sharing.resources.erase(this);
}

Handle Resource::when_idle(Handle origin, std::function<void()> action) const {
  return run_at_release(kinds.retired, std::move(origin), std::move(action), domain_);
}

void Resource::clean_up_later(detail::Holdings held, std::function<void()> action) const {
  (void)run_at_release(kinds.cleanup, Handle::share(context), std::move(action), domain_, held);
}

CUmemAccessDesc access_for(int ordinal) noexcept {
  return {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
          .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

void allow(const ContextScope& api, CUdeviceptr first, std::size_t size, int ordinal) {
  const CUmemAccessDesc access = access_for(ordinal);
  check(api->cuMemSetAccess(first, size, &access, 1), "give a device access to memory");
}

namespace {

class Direct final : public Resource {
 public:
  Direct(Device& device, Space space) : Resource(device, space, Release::when_idle, false) {}

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    if (place().space == Space::cuda && bytes > device_bytes) return nullptr;
    const RelaxedScope api(context.get());
    CUdeviceptr memory = 0;
    const CUresult result = place().space == Space::managed
                                ? api->cuMemAllocManaged(&memory, bytes, CU_MEM_ATTACH_GLOBAL)
                                : api->cuMemAlloc(&memory, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate");
    tally_.add(bytes);
    return pointer(memory);
  }

  void deallocate(void* data, std::size_t bytes, void* /*stream*/) override {
    tally_.remove(bytes);
    release_quietly(
        [&] { check(RelaxedScope(context.get())->cuMemFree(address(data)), "free memory"); });
  }

  MemoryStatistics statistics() override { return tally_.statistics(); }

 private:
  /// The driver packs small allocations, and gives whole pages to the rest.
  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    constexpr std::size_t grain = 512;
    constexpr std::size_t page = std::size_t{2} << 20U;
    return {{given.address, round_up(given.bytes, given.bytes > page / 2 ? page : grain)}};
  }

  backend::Tally tally_;
};

CUmemLocation location_of(Place place, const char* operation) {
  if (place.space == Space::host || place.space == Space::pinned) {
    return {.type = CU_MEM_LOCATION_TYPE_HOST, .id = 0};
  }
  if (place.ordinal < 0 || place.ordinal >= device_count()) {
    throw UsageError(text("{}: there is no {}; name a Device", operation, to_string(place)));
  }
  return access_for(place.ordinal).location;
}

/// A GPU without concurrent managed access, as under WSL, moves all managed memory at each launch.
/// The driver refuses a hint that is given to such a GPU, or that names one.
bool takes_hints(const Context& context, CUmemLocation location) {
  constexpr CUdevice_attribute concurrent = CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
  if (context.attribute(concurrent) == 0) return false;
  if (location.type != CU_MEM_LOCATION_TYPE_DEVICE || location.id == context.ordinal) return true;
  CUdevice named = 0;
  int value = 0;
  check(cu().cuDeviceGet(&named, location.id), "get a device");
  check(cu().cuDeviceGetAttribute(&value, concurrent, named), "get a device attribute");
  return value != 0;
}

}  // namespace

Ref<Allocator> make_direct(Device& device, Space space) {
  return make_owner<Direct>(device, space);
}

void Device::prefetch(void* queue, MemoryRange memory, Place to) {
  const RelaxedScope api(context.get());
  auto* stream = static_cast<CUstream>(queue);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(api->cuStreamIsCapturing(stream, &status), "prefetch");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw UsageError(
        "prefetch: a prefetch cannot be captured; prefetch before the graph is launched");
  }
  const CUmemLocation location = location_of(to, "prefetch");
  if (!takes_hints(context, location)) return;
  check(api->cuMemPrefetchAsync(address(memory.address), memory.bytes, location, 0, stream),
        "prefetch");
}

void Device::advise(MemoryRange memory, Advice advice, Place place) {
  constexpr std::array native{
      CU_MEM_ADVISE_SET_READ_MOSTLY,        CU_MEM_ADVISE_UNSET_READ_MOSTLY,
      CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION,
      CU_MEM_ADVISE_SET_ACCESSED_BY,        CU_MEM_ADVISE_UNSET_ACCESSED_BY};
  const RelaxedScope api(context.get());
  const CUmemLocation location = location_of(place, "advise");
  if (!takes_hints(context, location)) return;
  check(api->cuMemAdvise(address(memory.address), memory.bytes,
                         native.at(static_cast<std::size_t>(advice)), location),
        "advise");
}

}  // namespace tenure::cuda
