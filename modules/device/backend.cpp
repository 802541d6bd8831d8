module;
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

Kind host_call_kind() {
  static const Kind kind("host call");
  return kind;
}

}  // namespace

HostCall::HostCall(std::function<void()> function)
    : Owner(host_call_kind()), function_(std::move(function)) {}

void HostCall::run(void* call) noexcept {
  const CallbackScope callback;
  try {
    static_cast<HostCall*>(call)->function_();
  } catch (...) {
    report_current_exception();
  }
}

Event::Event(Kind kind, Device& device) : Owner(kind, Handle::share(device)), device_(device) {}
void* Event::native_for_graph() noexcept { return nullptr; }
bool Event::may_divert() const noexcept { return false; }

Kernel::Kernel(Kind kind, Handle&& origin, Device& device, Description description)
    : Owner(kind, std::move(origin)), device_(device), description_(std::move(description)) {}
void* Kernel::native() { return description_.function; }

Stream::Stream(Kind kind, Device& device, void* queue, bool exposed, bool varies_by_thread)
    : Timeline(kind, Handle::share(device), {.exposed = exposed, .domain = &device}),
      Sink(device),
      queue_(queue),
      varies_by_thread_(varies_by_thread) {}

Stream& Stream::for_this_thread() { return *this; }

void Stream::issue_diverted(const Command& /*command*/) {
  throw UsageError("enqueue: this back end cannot record work");
}

void Stream::submit(const Command& command) {
  Work work(*this, command.uses);
  if (work.diverted()) [[unlikely]] {
    issue_diverted(command);
    return;
  }
  if (const auto* wait = std::get_if<Wait>(&command.operation);
      wait != nullptr && wait->event->may_divert()) [[unlikely]] {
    work.divert();
    issue(command);
    return;
  }
  try {
    issue(command);
  } catch (...) {
    // Foreign code may have queued part of its work before it threw.
    if (std::holds_alternative<Foreign>(command.operation)) work.commit();
    throw;
  }
  work.commit();
}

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

Device& Access::get(const tenure::Device& device, const char* operation) {
  return static_cast<Device&>(device.checked(operation));
}
Stream& Access::get(const tenure::Stream& stream, const char* operation) {
  auto& named = static_cast<Stream&>(stream.checked(operation));
  return named.varies_by_thread() ? named.for_this_thread() : named;
}
Event& Access::get(const tenure::Event& event, const char* operation) {
  return static_cast<Event&>(event.checked(operation));
}
Kernel& Access::get(const tenure::Kernel& kernel, const char* operation) {
  return static_cast<Kernel&>(kernel.checked(operation));
}
Library& Access::get(const tenure::Library& library, const char* operation) {
  return static_cast<Library&>(library.checked(operation));
}

tenure::Device Access::handle(Device& device) noexcept {
  return tenure::Device(Handle::share(device));
}
tenure::Stream Access::handle(Ref<Stream> stream) noexcept {
  return tenure::Stream(std::move(stream));
}
tenure::Event Access::handle(Ref<Event> event) noexcept { return tenure::Event(std::move(event)); }
tenure::Kernel Access::handle(Ref<Kernel> kernel) noexcept {
  return tenure::Kernel(std::move(kernel));
}
tenure::Library Access::handle(Ref<Library> library) noexcept {
  return tenure::Library(std::move(library));
}

}  // namespace tenure::backend
