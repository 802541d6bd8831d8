module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <new>
#include <utility>
#include <vector>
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

void Context::make_room_for_replays() {
  constexpr std::size_t other_executables = 32;
  if (has_room_for_replays_.exchange(true)) return;
  reserve_executables(context_, scratch_, Replays::capacity + other_executables);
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

}  // namespace tenure::cuda
