module;
#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

using backend::Handles;

namespace {

/// Returns the GPU, for an operation that calls the driver and so is refused inside a host call.
backend::Gpu& usable(const Device& device, const char* operation) {
  require_outside_callback(operation);
  return Handles::gpu(device, operation);
}

/// Returns the GPU whose core-dump settings are meant, or null for those of the process.
backend::Device* core_dump_scope(const Device& device, const char* operation) {
  require_outside_callback(operation);
  if (!device) return nullptr;
  if (device.place().space != Space::cuda) {
    throw UsageError(
        text("{}: the host has no such settings; name a GPU, or no device", operation));
  }
  return &Handles::get(device, operation);
}

void check_core_dump_name(const char* field, const std::optional<std::string>& name) {
  constexpr std::size_t longest = backend::longest_core_dump_name;
  if (!name || (name->size() <= longest && name->find('\0') == std::string::npos)) return;
  throw UsageError(text("set core-dump settings: {} must be at most {} bytes, none of them NUL",
                        field, longest));
}

}  // namespace

backend::Device& Handles::get(const tenure::Device& device, const char* operation) {
  return static_cast<Device&>(device.checked(operation));
}

backend::Gpu& Handles::gpu(const tenure::Device& device, const char* operation) {
  return get(device, operation).gpu(operation);
}

backend::Event& Handles::get(const tenure::Event& event, const char* operation) {
  return static_cast<Event&>(event.checked(operation));
}

Device Handles::wrap(Device& device) noexcept { return tenure::Device(Handle::share(device)); }
Event Handles::wrap(Ref<Event> event) noexcept { return tenure::Event(std::move(event)); }

Device Device::cuda(int ordinal) { return of({.space = Space::cuda, .ordinal = ordinal}); }
Device Device::host() { return of({.space = Space::host}); }
Device Device::of(Place place) { return Device(backend::device_at(place)); }
int Device::cuda_count() { return backend::gpu_count(); }

Place Device::place() const { return Handles::get(*this, "get a device's place").place(); }

const DeviceProperties& Device::properties() const {
  return Handles::get(*this, "get a device's properties").properties();
}

int Device::attribute(int which) const {
  return usable(*this, "get a device attribute").attribute(which);
}

std::size_t Device::free_bytes() const {
  require_outside_callback("get free memory");
  return Handles::get(*this, "get free memory").free_bytes();
}

Stream Device::create_stream(StreamOptions options) const {
  return Handles::wrap(Handles::get(*this, "create a stream").create_stream(options));
}

std::vector<Partition> Device::create_partitions(const std::vector<int>& multiprocessors) const {
  backend::Gpu& device = usable(*this, "partition a device");
  if (multiprocessors.empty()) throw UsageError("partition a device: give at least one count");
  for (const int& count : multiprocessors) {
    if (count > 0 || (count == 0 && &count == &multiprocessors.back())) continue;
    throw UsageError(text(
        "partition a device: a count is {}; each must be positive, or the last zero for the rest",
        count));
  }
  std::vector<Partition> parts;
  for (Ref<backend::Partition>& part : device.create_partitions(multiprocessors)) {
    parts.push_back(Partition(std::move(part)));
  }
  return parts;
}

int Partition::multiprocessors() const {
  return static_cast<backend::Partition&>(checked("count multiprocessors")).multiprocessors();
}

Stream Partition::create_stream(StreamOptions options) const {
  return Handles::wrap(
      static_cast<backend::Partition&>(checked("create a stream")).create_stream(options));
}

Event Device::create_event(EventOptions options) const {
  return Handles::wrap(Handles::get(*this, "create an event").create_event(options));
}

MemoryResource Device::memory() const {
  return MemoryResource(Ref<Allocator>::share(Handles::get(*this, "get memory").memory()));
}

MemoryResource Device::pinned_memory() const {
  return MemoryResource(
      Ref<Allocator>::share(Handles::get(*this, "get pinned memory").pinned_memory()));
}

MemoryResource Device::create_pool(PoolOptions options) const {
  if (options.max_bytes == 0) {
    throw UsageError("create a pool: max_bytes is 0; leave it out for no limit");
  }
  return MemoryResource(usable(*this, "create a pool").create_pool(options));
}

MemoryResource Device::plain_memory() const {
  return MemoryResource(Handles::gpu(*this, "get plain memory").plain_memory());
}

MemoryResource Device::managed_memory() const {
  return MemoryResource(Handles::gpu(*this, "get managed memory").managed_memory());
}

MemoryResource Device::create_virtual_memory(std::size_t capacity) const {
  constexpr std::size_t largest = std::size_t{1} << 44U;
  if (capacity == 0 || capacity > largest) {
    throw UsageError(text(
        "create virtual memory: the capacity is {}, but must be from 1 byte to 16 TiB", capacity));
  }
  return MemoryResource(usable(*this, "create virtual memory").create_virtual_memory(capacity));
}

MemoryResource Device::shareable_memory() const {
  return MemoryResource(Handles::gpu(*this, "get shareable memory").shareable_memory());
}

bool Device::can_reach(Place place) const {
  return Handles::get(*this, "ask what a device can reach").can_reach(place);
}

bool Device::can_access_peer(const Device& peer) const {
  constexpr const char* operation = "ask about peer access";
  require_outside_callback(operation);
  backend::Device& self = Handles::get(*this, operation);
  if (peer.place() == self.place()) return true;
  return !self.is_host() && self.gpu(operation).can_access_peer(peer.place());
}

void Device::enable_peer_access(const Device& peer) const {
  if (!can_access_peer(peer)) {
    throw Unavailable(text("enable peer access: {} cannot reach the memory of {}; copy it instead",
                           to_string(place()), to_string(peer.place())));
  }
  if (can_reach(peer)) return;
  usable(*this, "enable peer access").enable_peer_access(Handles::gpu(peer, "enable peer access"));
}

Library Device::load(std::span<const std::byte> image) const {
  if (image.empty()) throw UsageError("load code: the image is empty; give a cubin, fatbin or PTX");
  return Handles::wrap(Handles::gpu(*this, "load code").load(image));
}

CoreDumpSettings core_dump_settings(const Device& device) {
  backend::Device* scope = core_dump_scope(device, "get core-dump settings");
  return backend::gpu_platform()->core_dump_settings(scope);
}

void set_core_dump_settings(const CoreDumpSettings& settings, const Device& device) {
  backend::Device* scope = core_dump_scope(device, "set core-dump settings");
  check_core_dump_name("file", settings.file);
  check_core_dump_name("pipe", settings.pipe);
  if (scope != nullptr && (settings.pipe || settings.on_user_trigger)) {
    throw UsageError(
        "set core-dump settings: pipe and on_user_trigger belong to the process; name no device");
  }
  backend::gpu_platform()->set_core_dump_settings(settings, scope);
}

namespace {

Event wrap(const Device& device, void* native, backend::Ownership ownership) {
  if (native == nullptr) throw UsageError("use a native event: it is null; pass a valid CUevent");
  return Handles::wrap(Handles::gpu(device, "use a native event").wrap_event(native, ownership));
}

[[noreturn]] void refuse_device(const char* operation, backend::Event& event, Place other) {
  throw UsageError(text("{}: the event belongs to {}, but is used on {}; create the event there",
                        operation, to_string(event.device().place()), to_string(other)));
}

}  // namespace

Event Event::borrow(const Device& device, void* native) {
  return wrap(device, native, backend::Ownership::borrowed);
}

Event Event::adopt(const Device& device, void* native) {
  return wrap(device, native, backend::Ownership::adopted);
}

bool Event::done() const {
  backend::Event& event = Handles::get(*this, "query an event");
  return detail::wait_for_user(detail::Observer::Wait::producers, &event,
                               [&] { return event.done(); });
}

void Event::synchronize() const {
  require_outside_callback("wait for an event");
  backend::Event& event = Handles::get(*this, "wait for an event");
  detail::wait_for_user(detail::Observer::Wait::producers, &event, [&] {
    event.synchronize();
    return true;
  });
  collect();
}

std::chrono::duration<double> Event::since(const Event& start) const {
  backend::Event& from = Handles::get(start, "time two events");
  backend::Event& to = Handles::get(*this, "time two events");
  if (from.device().place() != to.device().place()) {
    refuse_device("time two events", from, to.device().place());
  }
  return std::chrono::duration<double>(to.seconds_since(from));
}

void backend::record(Sink& sink, const tenure::Event& event) {
  Event& recorded = Handles::get(event, "record an event");
  if (recorded.device().place() != sink.device().place()) {
    refuse_device("record an event", recorded, sink.device().place());
  }
  const Access access{&recorded, {.mode = detail::Mode::records_event}};
  sink.submit({Record{&recorded}, {&access, 1}});
}

void backend::wait(Sink& sink, const tenure::Event& event) {
  Event& awaited = Handles::get(event, "wait for an event");
  if (awaited.device().place().space != sink.device().place().space) {
    refuse_device("wait for an event", awaited, sink.device().place());
  }
  const Access access = untouched(awaited);
  sink.submit({Wait{&awaited}, {&access, 1}});
}

}  // namespace tenure
