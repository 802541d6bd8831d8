/// What the memory resources share.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

class LateAction final : public Owner {
 public:
  LateAction(Kind kind, Handle origin, const void* domain, detail::Holdings held,
             std::function<void()> action)
      : Owner(kind, std::move(origin)), domain_(domain), held_(held), action_(std::move(action)) {}
  ~LateAction() override { release_quietly(action_); }

 private:
  [[nodiscard]] const void* domain() const noexcept override { return domain_; }
  [[nodiscard]] detail::Holdings holdings() const noexcept override { return held_; }

  const void* domain_;
  detail::Holdings held_;
  std::function<void()> action_;
};

}  // namespace

Resource::Resource(Device& device, Space space, Release release, bool stalls_when_destroyed)
    : Allocator({.place = {.space = space,
                           .ordinal = space == Space::pinned ? 0 : device.context.ordinal},
                 .release = release,
                 .keeps_alive = Handle::share(device.context),
                 .stalls_when_destroyed = stalls_when_destroyed}),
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
  return make_owner<LateAction>(kinds.retired, std::move(origin), domain_, detail::Holdings{},
                                std::move(action));
}

void Resource::clean_up_later(detail::Holdings held, std::function<void()> action) const {
  (void)make_owner<LateAction>(kinds.cleanup, Handle::share(context), domain_, held,
                               std::move(action));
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

void allow(const ContextScope& api, CUdeviceptr first, std::size_t size, int ordinal) {
  const CUmemAccessDesc access = access_for(ordinal);
  check(api->cuMemSetAccess(first, size, &access, 1), "give a device access to memory");
}

}  // namespace tenure::cuda
