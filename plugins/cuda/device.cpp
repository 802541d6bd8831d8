module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <functional>
#include <string>
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

DeviceProperties properties_of(const Context& context) {
  std::array<char, 256> name{};
  check(cu().cuDeviceGetName(name.data(), name.size() - 1, context.device), "get a device's name");
  DeviceProperties properties{
      .name = name.data(),
      .architecture = 10 * context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_block = static_cast<std::size_t>(
          context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))};
  check(cu().cuDeviceTotalMem(&properties.memory_bytes, context.device), "get a device's memory");
  check(cu().cuDriverGetVersion(&properties.driver_version), "get the driver's version");
  return properties;
}

}  // namespace

Kinds::Kinds(backend::Registrar& registrar)
    : context(registrar.kind("cuda.context")),
      device(registrar.kind("cuda.device")),
      stream(registrar.kind("cuda.stream")),
      event(registrar.kind("cuda.event")),
      library(registrar.kind("cuda.library", Release::when_idle)),
      kernel(registrar.kind("cuda.kernel")) {}

Device::Device(const Kinds& all_kinds, const Ref<Context>& primary)
    : backend::Device(all_kinds.device, Handle(primary),
                      {.space = Space::cuda, .ordinal = primary->ordinal}),
      kinds(all_kinds),
      context(*primary),
      properties_(properties_of(context)),
      memory_(make_pool(context, unlimited)),
      pinned_(make_pinned_pool(context)) {}

bool Device::can_reach(Place place) const {
  return place.space == Space::cuda ? place.ordinal == context.ordinal : place.space != Space::host;
}

void Device::for_each_owner(const Visitor& visit) const {
  visit(*memory_.owner());
  visit(*pinned_.owner());
}

}  // namespace tenure::cuda
