/// What the memory resources share.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <unordered_set>
#include <vector>
module tenure_cuda.backend;

namespace tenure::cuda {

Resource::Resource(Device& device, Space space, Release release, bool stalls_when_destroyed)
    : Allocator({.place = {.space = space,
                           .ordinal = space == Space::pinned ? 0 : device.context.ordinal},
                 .release = release,
                 .keeps_alive = Handle::share(device.context),
                 .stalls_when_destroyed = stalls_when_destroyed}),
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

void Tally::add(std::size_t bytes) noexcept {
  const std::size_t used = used_ += bytes;
  for (std::size_t peak = peak_; peak < used && !peak_.compare_exchange_weak(peak, used);) {
  }
}

MemoryStatistics Tally::statistics() const noexcept {
  const std::size_t used = used_;
  return {.used_bytes = used,
          .reserved_bytes = used,
          .peak_reserved_bytes = std::max<std::size_t>(peak_, used)};
}

CUmemAccessDesc access_for(int ordinal) noexcept {
  return {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
          .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

}  // namespace tenure::cuda
