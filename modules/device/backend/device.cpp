module;
#include <algorithm>
#include <cstddef>
#include <utility>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {
namespace {

constinit backend::ServiceLookup cuda_platform("device.cuda");
constinit backend::ServiceLookup host_platform("device.host");

Kind own_kind(bool stalls_when_destroyed) {
  return Kind("allocator",
              {.release = stalls_when_destroyed ? Release::when_idle : Release::after_use});
}

Kind kind_for(Release release, bool frees_slowly) {
  if (release == Release::at_drop) {
    throw UsageError("create an allocator: memory cannot be released at_drop; use after_use");
  }
  return Kind("buffer", {.release = release, .may_wait = frees_slowly});
}

}  // namespace

Allocator::Allocator(AllocatorOptions options, detail::AllocatorTraits traits)
    : Owner(own_kind(options.stalls_when_destroyed), std::move(options.keeps_alive)),
      place_(options.place),
      traits_(traits),
      buffer_kind_(kind_for(options.release, traits.frees_slowly)) {
  detail::expect_many_dependents(*this);
}
Allocator::~Allocator() = default;
void Allocator::trim(std::size_t /*keep*/) {}
MemoryStatistics Allocator::statistics() { return {}; }
std::size_t Allocator::free_bytes() { return unlimited; }
detail::Holdings Allocator::occupied_by(MemoryRange given) const noexcept {
  return {.memory = given};
}

int Allocator::open_descriptor(void* /*data*/) { return -1; }

bool Allocator::grow(void* /*data*/, std::size_t /*bytes*/) {
  throw UsageError(
      "grow a buffer: its memory resource cannot grow buffers; allocate the buffer from "
      "device.create_virtual_memory");
}

const void* Allocator::domain() const noexcept {
  if (const auto* upstream = dynamic_cast<const Allocator*>(origin())) return upstream->domain();
  return dynamic_cast<const backend::Device*>(origin());
}

void backend::Tally::add(std::size_t bytes) noexcept {
  const std::size_t used = used_ += bytes;
  for (std::size_t peak = peak_; peak < used && !peak_.compare_exchange_weak(peak, used);) {
  }
}

MemoryStatistics backend::Tally::statistics() const noexcept {
  const std::size_t used = used_;
  return {.used_bytes = used,
          .reserved_bytes = used,
          .peak_reserved_bytes = std::max<std::size_t>(peak_, used)};
}

backend::Device::Device(Kind kind, Handle&& origin, Place place)
    : Owner(kind, std::move(origin)), place_(place) {
  detail::expect_many_dependents(*this);
}

backend::Gpu& backend::Device::gpu(const char* operation) {
  if (!is_host()) return static_cast<Gpu&>(*this);
  throw UsageError(
      text("{}: the {} device cannot do that; it needs a GPU", operation, to_string(place_)));
}

backend::Lease<backend::GpuPlatform> backend::gpu_platform() {
  return cuda_platform.get<GpuPlatform>();
}

int backend::gpu_count() {
  try {
    return gpu_platform()->count();
  } catch (const Unavailable&) {
    return 0;
  }
}

Ref<backend::Device> backend::device_at(Place place) {
  detail::start_tracing();
  const bool on_host = place.space == Space::host || place.space == Space::pinned;
  return on_host ? host_platform.get<Platform>()->device(0) : gpu_platform()->device(place.ordinal);
}

}  // namespace tenure
