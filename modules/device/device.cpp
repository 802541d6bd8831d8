module;
#include <cstddef>
#include <span>
#include <string>
module tenure.device;

namespace tenure {

using backend::Access;

namespace {

constinit backend::ServiceLookup cuda_platform("device.cuda");
constinit backend::ServiceLookup host_platform("device.host");

}  // namespace

Device Device::cuda(int ordinal) {
  return Device(cuda_platform.get<backend::Platform>()->device(ordinal));
}

Device Device::host() { return Device(host_platform.get<backend::Platform>()->device(0)); }

Device Device::of(Place place) {
  return place.space == Space::host || place.space == Space::pinned ? host() : cuda(place.ordinal);
}

int Device::cuda_count() {
  try {
    return cuda_platform.get<backend::Platform>()->count();
  } catch (const Unavailable&) {
    return 0;
  }
}

Place Device::place() const { return Access::get(*this, "get a device's place").place(); }

const DeviceProperties& Device::properties() const {
  return Access::get(*this, "get a device's properties").properties();
}

Stream Device::create_stream(StreamOptions options) const {
  return Access::handle(Access::get(*this, "create a stream").create_stream(options));
}

Event Device::create_event(EventOptions options) const {
  return Access::handle(Access::get(*this, "create an event").create_event(options));
}

MemoryResource Device::memory() const { return Access::get(*this, "get memory").memory(); }

MemoryResource Device::pinned_memory() const {
  return Access::get(*this, "get pinned memory").pinned_memory();
}

Library Device::load(std::span<const std::byte> image) const {
  if (image.empty()) throw UsageError("load code: the image is empty");
  return Access::handle(Access::get(*this, "load code").load(image));
}

}  // namespace tenure
