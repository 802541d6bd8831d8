module;
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "support/text.hpp"
module tenure.device;

namespace tenure::backend {

Device::Device(Kind kind, Handle&& origin, Place place)
    : Owner(kind, std::move(origin)), place_(place) {}

void Device::unsupported(const char* operation) const {
  throw UsageError(text("{}: the {} device cannot do that; it needs a GPU, from Device::cuda",
                        operation, to_string(place_)));
}

Ref<Library> Device::load(std::span<const std::byte> /*image*/) { unsupported("load code"); }
Ref<Stream> Device::wrap_stream(void* /*native*/, Ownership /*ownership*/) {
  unsupported("use a native stream");
}
Ref<Event> Device::wrap_event(void* /*native*/, Ownership /*ownership*/) {
  unsupported("use a native event");
}
Ref<Library> Device::wrap_library(void* /*native*/, Ownership /*ownership*/) {
  unsupported("use a native library");
}
Ref<Kernel> Device::wrap_kernel(void* /*native*/, Handle /*owner*/) {
  unsupported("use a native kernel");
}
void Device::set_recorder(std::uint64_t /*capture*/, Ref<Recorder> /*recorder*/) {
  unsupported("capture");
}

}  // namespace tenure::backend
