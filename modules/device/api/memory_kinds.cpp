module;
#include <unistd.h>

#include <cstddef>
#include <utility>

#include "modules/support/text.hpp"
module tenure.device;

import :allocation;

namespace tenure {

using backend::Handles;

namespace {

Buffer managed_bytes(backend::Region region, const char* operation) {
  Buffer bytes = region.span(operation);
  if (bytes.place().space != Space::managed) {
    throw UsageError(text("{}: the memory is on {}; allocate it from device.managed_memory",
                          operation, to_string(bytes.place())));
  }
  return bytes;
}

}  // namespace

void prefetch(const Stream& stream, backend::Region memory, Place to) {
  const Buffer bytes = managed_bytes(memory, "prefetch");
  backend::Device& device = Handles::get(stream, "prefetch").device();
  if (device.is_host()) {
    throw UsageError("prefetch: a host stream cannot move pages; use a GPU's stream");
  }
  if (bytes.size() == 0) return;
  stream.enqueue({detail::mark(bytes, {.mode = detail::Mode::none})}, [&](void* queue) {
    device.gpu("prefetch").prefetch(queue, {.address = bytes.data(), .bytes = bytes.size()}, to);
  });
}

void advise(backend::Region memory, Advice advice, Place place) {
  const Buffer bytes = managed_bytes(memory, "advise");
  const Device device = Device::of(bytes.place());
  if (bytes.size() == 0) return;
  Handles::gpu(device, "advise")
      .advise({.address = bytes.data(), .bytes = bytes.size()}, advice, place);
}

using detail::Allocation;

ExportedMemory export_memory(backend::Region memory) {
  constexpr const char* operation = "export memory";
  require_outside_callback(operation);
  Owner* owner = memory.span(operation).owner();
  auto* allocation = dynamic_cast<Allocation*>(owner);
  if (allocation == nullptr || !traits_of(allocation->allocator()).shareable) {
    throw UsageError(
        "export memory: other processes cannot map it; allocate it from device.shareable_memory, "
        "or copy it there");
  }
  const MemoryRange whole = allocation->memory_range();
  if (whole.address == nullptr)
    throw UsageError("export memory: the allocation has no bytes; allocate at least one");

  (void)allocation->sole_owner();  // Lists the owner, in case this process imports the memory.
  // The export itself waits. An IPC event would die with its exporter, and a flag in the memory
  // would block an importer for ever if the exporter died.
  wait_until_unused(detail::witness_of(*owner));
  Allocator& source = allocation->allocator();
  // Work on another library's view of the memory stamps only the import of that view.
  if (detail::lent_range(*owner).second != 0) {
    await(detail::unfinished_work(backend::device_at(source.place()).get()));
  }
  const int descriptor = open_descriptor_of(source, const_cast<void*>(whole.address));
  const void* first = memory.buffer != nullptr ? memory.buffer->data() : memory.tensor->data();
  return {.descriptor = own(descriptor, [](int opened) { close(opened); }),
          .bytes = whole.bytes,
          .offset = static_cast<std::size_t>(static_cast<const std::byte*>(first) -
                                             static_cast<const std::byte*>(whole.address))};
}

Buffer import_memory(const Device& device, int descriptor, std::size_t bytes) {
  require_outside_callback("import memory");
  detail::wait_for_scarce();
  const MemoryResource source(Handles::gpu(device, "import memory").imported_memory(descriptor));
  if (const std::size_t most = device.properties().memory_bytes; bytes == 0 || bytes > most) {
    throw UsageError(
        text("import memory: the size is {}, but must be from 1 to the device's {}", bytes, most));
  }
  const Buffer mapped = source.allocate(bytes);
  Ref<Allocation> owner = static_cast<Allocation&>(*mapped.owner()).sole_owner();
  owner->widen(bytes);
  return {std::move(owner), mapped.data(), bytes, {.place = mapped.place()}};
}

}  // namespace tenure
