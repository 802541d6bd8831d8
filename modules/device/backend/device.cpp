module;
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {

Device::Device(Kind kind, Handle&& origin, Place place)
    : Owner(kind, std::move(origin)), place_(place) {
  expect_many_dependents();
}

void Device::unsupported(const char* operation) const {
  throw UsageError(
      text("{}: the {} device cannot do that; it needs a GPU", operation, to_string(place_)));
}

Ref<Library> Device::load(std::span<const std::byte> /*image*/) { unsupported("load code"); }
int Device::attribute(int /*which*/) const { unsupported("get a device attribute"); }
void* Device::scratch() const noexcept { return nullptr; }
MemoryResource Device::create_pool(const PoolOptions& /*options*/) { unsupported("create a pool"); }
MemoryResource Device::create_virtual_memory(std::size_t /*capacity*/) {
  unsupported("create virtual memory");
}
MemoryResource Device::plain_memory() { unsupported("get plain memory"); }
MemoryResource Device::managed_memory() { unsupported("get managed memory"); }
MemoryResource Device::shareable_memory() { unsupported("get shareable memory"); }
MemoryResource Device::imported_memory(int /*descriptor*/) { unsupported("import memory"); }
std::vector<Ref<Partition>> Device::create_partitions(std::span<const int> /*multiprocessors*/) {
  unsupported("partition a device");
}
void Device::prefetch(void* /*queue*/, MemoryRange /*memory*/, Place /*to*/) {
  unsupported("prefetch");
}
void Device::advise(MemoryRange /*memory*/, Advice /*advice*/, Place /*place*/) {
  unsupported("advise");
}
TensorMap::Descriptor Device::encode(const Tensor& /*tensor*/,
                                     const TensorMapOptions& /*options*/) {
  unsupported("make a tensor map");
}
bool Device::can_access_peer(Place /*peer*/) const { return false; }
void Device::enable_peer_access(Device& /*peer*/) { unsupported("enable peer access"); }
Ref<Stream> Device::wrap_stream(void* /*native*/, Ownership /*ownership*/) {
  unsupported("use a native stream");
}
Ref<Event> Device::wrap_event(void* /*native*/, Ownership /*ownership*/) {
  unsupported("use a native event");
}
Ref<Library> Device::wrap_library(void* /*native*/, Ownership /*ownership*/) {
  unsupported("use a native library");
}
// NOLINTBEGIN(performance-unnecessary-value-param): overriders keep these.
Ref<Kernel> Device::wrap_known_kernel(void* native, std::size_t /*parameters*/) {
  return wrap_kernel(native, {});
}

Ref<Kernel> Device::wrap_kernel(void* /*native*/, Handle /*owner*/) {
  unsupported("use a native kernel");
}
void Device::set_recorder(std::uint64_t /*capture*/, Ref<Recorder> /*recorder*/) {
  unsupported("capture");
}
// NOLINTEND(performance-unnecessary-value-param)

CoreDumpSettings Platform::core_dump_settings(Device* /*device*/) {
  throw UsageError("get core-dump settings: this back end has none");
}
void Platform::set_core_dump_settings(const CoreDumpSettings& /*settings*/, Device* /*device*/) {
  throw UsageError("set core-dump settings: this back end has none");
}

}  // namespace tenure::backend
