module;
#include <utility>
module tenure.device;

namespace tenure::backend {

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
