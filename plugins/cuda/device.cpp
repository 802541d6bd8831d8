/// A GPU: its primary context, its properties, its peers and its partitions.
module;
#include <cuda.h>

#include <array>
#include <bit>
#include <cstddef>
#include <functional>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {

Context::Context(Kind kind, Handle plugin, int index)
    : Owner(kind, std::move(plugin)), ordinal(index) {
  check(cu().cuDeviceGet(&device, ordinal), "open a device");
  check(cu().cuDevicePrimaryCtxRetain(&context_, device), "open a device's primary context");
  Undo undo([this] { release(); });
  const RelaxedScope api(context_);
  check(api->cuStreamCreateWithPriority(&idle_stream_, CU_STREAM_NON_BLOCKING, 0), "open a device");
  check(api->cuMemAlloc(&scratch_, scratch_bytes), "open a device");
  undo.dismiss();
}

Context::~Context() { release(); }

void Context::release() noexcept {
  release_quietly([this] {
    const RelaxedScope api(context_);
    for (const std::vector<CUevent>& spares : events_) {
      for (CUevent event : spares) api->cuEventDestroy(event);
    }
    for (CUevent event : retired_events_) api->cuEventDestroy(event);
    if (idle_stream_ != nullptr) api->cuStreamDestroy(idle_stream_);
    if (scratch_ != 0) api->cuMemFree(scratch_);
  });
  release_quietly([this] { check(cu().cuDevicePrimaryCtxRelease(device), "release a context"); });
}

int Context::attribute(CUdevice_attribute which) const {
  int value = 0;
  check(cu().cuDeviceGetAttribute(&value, which, device), "get a device attribute");
  return value;
}

std::size_t Context::free_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  check(RelaxedScope(context_)->cuMemGetInfo(&free, &total), "get free memory");
  return free;
}

Context::Wait Context::chosen_wait() const {
  unsigned flags = 0;
  check(ContextScope(context_)->cuCtxGetFlags(&flags), "get a context's flags");
  return (flags & CU_CTX_SCHED_BLOCKING_SYNC) != 0 ? Wait::sleeps : Wait::spins;
}

CUevent Context::take_event(Wait wait) {
  std::vector<CUevent>& spares = events_[static_cast<std::size_t>(wait)];
  CUevent event = nullptr;
  if (const std::scoped_lock lock(mutex_); !spares.empty()) {
    event = spares.back();
    spares.pop_back();
    return event;
  }
  unsigned flags = CU_EVENT_DISABLE_TIMING;
  if (wait == Wait::sleeps) flags |= CU_EVENT_BLOCKING_SYNC;
  check(RelaxedScope(context_)->cuEventCreate(&event, flags), "create a fence");
  return event;
}

void Context::return_event(CUevent event, Wait wait) noexcept {
  try {
    const std::scoped_lock lock(mutex_);
    events_[static_cast<std::size_t>(wait)].push_back(event);
  } catch (const std::bad_alloc&) {
    release_quietly([&] { RelaxedScope(context_)->cuEventDestroy(event); });
  }
}

bool Context::retire_event(CUevent event) noexcept try {
  const std::scoped_lock lock(mutex_);
  retired_events_.push_back(event);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void Context::destroy_retired_events() {
  constexpr std::size_t kept = 1024;
  for (std::unique_lock lock(mutex_); retired_events_.size() > kept; lock.lock()) {
    CUevent oldest = retired_events_.front();
    retired_events_.pop_front();
    lock.unlock();
    check(RelaxedScope(context_)->cuEventDestroy(oldest), "destroy an event");
  }
}

namespace {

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
      retired(registrar.kind("cuda.retired", {.release = Release::when_idle})) {}

Device::Device(const Kinds& all_kinds, const Ref<Context>& primary)
    : Gpu(all_kinds.device, Handle(primary), {.space = Space::cuda, .ordinal = primary->ordinal}),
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

void Device::clean_up_later(const std::function<void(const ContextScope&)>& call) noexcept {
  release_quietly([&] {
    (void)run_at_release(kinds.cleanup, Handle::share(context),
                         [call, current = context.get()] { call(RelaxedScope(current)); });
  });
}

Place Device::place_of(const void* data) const {
  std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  std::array<void*, asked.size()> answers{&type, &managed, &ordinal};
  check(ContextScope(context.get())
            ->cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address(data)),
        "look up an address");
  if (managed != 0) return {.space = Space::managed, .ordinal = ordinal};
  if (type == CU_MEMORYTYPE_DEVICE) return {.space = Space::cuda, .ordinal = ordinal};
  return {.space = type == CU_MEMORYTYPE_HOST ? Space::pinned : Space::host};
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

void Device::enable_peer_access(backend::Gpu& peer) {
  Context& other = static_cast<Device&>(peer).context;
  const std::scoped_lock lock(other.sharing.mutex);
  if (reachable_[other.ordinal]) return;
  // This call covers only memory from cuMemAlloc. Each pool and mapped range has its own list of
  // peers.
  const CUresult result = RelaxedScope(context.get())->cuCtxEnablePeerAccess(other.get(), 0);
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result, "enable peer access");
  for (Resource* resource : other.sharing.resources) resource->open_to(context.ordinal);
  other.sharing.peers.push_back(context.ordinal);
  reachable_[other.ordinal] = true;
}

void Device::for_each_owner(const Visitor& visit) const {
  for (const Ref<Allocator>* resource : {&memory_, &pinned_, &plain_, &managed_, &shareable_}) {
    visit(*resource->owner());
  }
}

namespace {

// Partitions, which the driver calls green contexts.

constexpr const char* operation = "partition a device";

class Partition final : public backend::Partition {
 public:
  Partition(Device& device, CUdevResource share)
      : backend::Partition(device.kinds.partition, Handle::share(device)),
        device_(device),
        multiprocessors_(static_cast<int>(share.sm.smCount)) {
    const RelaxedScope api(device.context.get());
    CUdevResourceDesc description = nullptr;
    check(api->cuDevResourceGenerateDesc(&description, &share, 1), operation);
    check(api->cuGreenCtxCreate(&green_, description, device.context.device,
                                CU_GREEN_CTX_DEFAULT_STREAM),
          operation);
  }

  ~Partition() override {
    release_quietly([this] {
      check(RelaxedScope(device_.context.get())->cuGreenCtxDestroy(green_), "release a partition");
    });
  }

  void* native() override { return green_; }
  [[nodiscard]] int multiprocessors() const noexcept override { return multiprocessors_; }
  Ref<backend::Stream> create_stream(const StreamOptions& options) override {
    return device_.create_stream_in(Handle::share(*this), options);
  }

 private:
  [[nodiscard]] const void* domain() const noexcept override {
    return static_cast<backend::Device*>(&device_);
  }

  Device& device_;
  int multiprocessors_;
  CUgreenCtx green_ = nullptr;
};

}  // namespace

std::vector<Ref<backend::Partition>> Device::create_partitions(
    std::span<const int> multiprocessors) {
  require_driver(12050, "a partition of a device");
  std::vector<Ref<backend::Partition>> parts;
  // The driver can split only the multiprocessors of a device or of a green context. So each
  // remainder becomes a temporary green context before it is split further.
  std::vector<Ref<Partition>> rests;
  const RelaxedScope api(context.get());
  CUdevResource rest{};
  check(api->cuDeviceGetDevResource(context.device, &rest, CU_DEV_RESOURCE_TYPE_SM), operation);
  for (const int count : multiprocessors) {
    const int left = rest.type == CU_DEV_RESOURCE_TYPE_SM ? static_cast<int>(rest.sm.smCount) : 0;
    const auto refusal = [&] {
      return UsageError(
          text("{}: part {} asks for {} multiprocessors, and cannot be made from the {} of {} that "
               "are left; the driver rounds each count up, so ask for fewer",
               operation, parts.size(), count != 0 ? std::to_string(count) : "the rest of the",
               left, properties_.multiprocessors));
    };
    if (left == 0 || count > left) throw refusal();
    if (count == 0 || count == left) {
      parts.emplace_back(make_owner<Partition>(*this, rest));
      rest = {};
      continue;
    }
    CUdevResource whole = rest;
    if (!parts.empty()) {
      auto* green =
          static_cast<CUgreenCtx>(rests.emplace_back(make_owner<Partition>(*this, rest))->native());
      check(api->cuGreenCtxGetDevResource(green, &whole, CU_DEV_RESOURCE_TYPE_SM), operation);
    }
    CUdevResource share{};
    unsigned made = 1;
    rest = {};
    const CUresult result =
        api->cuDevSmResourceSplitByCount(&share, &made, &whole, &rest, 0, count);
    if (result == CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION || made == 0) throw refusal();
    check(result, operation);
    parts.emplace_back(make_owner<Partition>(*this, share));
  }
  return parts;
}

}  // namespace tenure::cuda
