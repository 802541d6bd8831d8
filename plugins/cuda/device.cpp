module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <mutex>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

std::size_t device_count() {
  int count = 0;
  check(cu().cuDeviceGetCount(&count), "count the devices");
  return count;
}

DeviceProperties properties_of(const Context& context) {
  std::array<char, 256> name{};
  check(cu().cuDeviceGetName(name.data(), name.size() - 1, context.device), "get a device's name");
  const auto number = [&](CUdevice_attribute which) { return context.attribute(which); };
  const auto size = [&](CUdevice_attribute which) {
    return static_cast<std::size_t>(number(which));
  };
  DeviceProperties properties{
      .name = name.data(),
      .pci_address =
          text("{:08X}:{:02X}:{:02X}.0", number(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
               number(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), number(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)),
      .architecture = 10 * number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = number(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_block = size(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .shared_bytes_per_multiprocessor =
          size(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2_bytes = size(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .warp_size = number(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
      .max_block_threads = number(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .threads_per_multiprocessor = number(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .registers_per_multiprocessor = number(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
      .integrated = number(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0,
      .has_cooperative_launch = number(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH) != 0,
      .has_clusters = number(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) != 0};
  int least_urgent = 0;
  check(RelaxedScope(context.get())
            ->cuCtxGetStreamPriorityRange(&least_urgent, &properties.most_urgent_priority),
        "get a device's priorities");
  check(cu().cuDeviceTotalMem(&properties.memory_bytes, context.device), "get a device's memory");
  check(cu().cuDriverGetVersion(&properties.driver_version), "get the driver's version");
  return properties;
}

}  // namespace

Kinds::Kinds(backend::Registrar& registrar)
    : context(registrar.kind("cuda.context", {.may_wait = true})),
      device(registrar.kind("cuda.device")),
      stream(registrar.kind("cuda.stream")),
      event(registrar.kind("cuda.event")),
      library(registrar.kind("cuda.library", {.release = Release::when_idle})),
      kernel(registrar.kind("cuda.kernel")),
      partition(registrar.kind("cuda.partition", {.release = Release::when_idle})),
      cleanup(registrar.kind("cuda.cleanup", {.may_wait = true})),
      retired(registrar.kind("cuda.retired", {.release = Release::when_idle})),
      mapped(Kind("buffer", {.may_wait = true})) {}

Device::Device(const Kinds& all_kinds, const Ref<Context>& primary)
    : backend::Device(all_kinds.device, Handle(primary),
                      {.space = Space::cuda, .ordinal = primary->ordinal}),
      kinds(all_kinds),
      context(*primary),
      properties_(properties_of(context)),
      memory_(make_default_pool(*this)),
      pinned_(make_pinned_pool(*this)),
      plain_(make_direct(*this, Space::cuda)),
      managed_(make_direct(*this, Space::managed)),
      shareable_(make_shareable(*this)),
      reachable_(device_count()) {
  reachable_[context.ordinal] = true;
  if (context.attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) == 0) {
    detail::note_exclusive_managed_access(static_cast<backend::Device*>(this));
  }
  memory_.set_label("default pool");
  pinned_.set_label("pinned memory");
  plain_.set_label("plain memory");
  managed_.set_label("managed memory");
  shareable_.set_label("shareable memory");
}

void Device::clean_up_later(std::function<void(const ContextScope&)> call) noexcept {
  const auto run = [current = context.get()](const auto& action) {
    release_quietly([&] { action(RelaxedScope(current)); });
  };
  release_quietly([&] {
    (void)own(std::move(call), run, {.kind = kinds.cleanup, .keeps_alive = Handle::share(context)});
  });
}

int Device::attribute(int which) const {
  int value = 0;
  // A newer driver knows numbers that the header does not.
  const CUresult result =
      which > 0 ? cu().cuDeviceGetAttribute(&value, std::bit_cast<CUdevice_attribute>(which),
                                            context.device)
                : CUDA_ERROR_INVALID_VALUE;
  if (result == CUDA_ERROR_INVALID_VALUE) {
    throw UsageError(text("get a device attribute: {} is not a known CUdevice_attribute", which));
  }
  check(result, "get a device attribute");
  return value;
}

bool Device::can_reach(Place place) const {
  if (place.space != Space::cuda) return place.space != Space::host;
  const auto ordinal = static_cast<std::size_t>(place.ordinal);
  return ordinal < reachable_.size() && reachable_[ordinal];
}

bool Device::can_access_peer(Place peer) const {
  if (peer.space != Space::cuda) return false;
  CUdevice other = 0;
  int possible = 0;
  check(cu().cuDeviceGet(&other, peer.ordinal), "ask about peer access");
  check(cu().cuDeviceCanAccessPeer(&possible, context.device, other), "ask about peer access");
  return possible != 0;
}

void Device::enable_peer_access(backend::Device& peer) {
  Context& other = static_cast<Device&>(peer).context;
  const std::scoped_lock lock(other.sharing.mutex);
  if (reachable_[other.ordinal]) return;
  // This covers cuMemAlloc only. Pools and mapped ranges each keep their own list.
  const CUresult result = RelaxedScope(context.get())->cuCtxEnablePeerAccess(other.get(), 0);
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result, "enable peer access");
  for (Resource* resource : other.sharing.resources) resource->open_to(context.ordinal);
  other.sharing.peers.push_back(context.ordinal);
  reachable_[other.ordinal] = true;
}

void Device::for_each_owner(const Visitor& visit) const {
  for (const MemoryResource* resource : {&memory_, &pinned_, &plain_, &managed_, &shareable_}) {
    visit(*resource->owner());
  }
}

}  // namespace tenure::cuda
