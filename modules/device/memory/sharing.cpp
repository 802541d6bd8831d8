module;
#include <unistd.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "modules/support/empty.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.device;

import :allocation;

namespace tenure {

using detail::Allocation;

namespace {

/// The latest owner of each mapping that has been exported or imported. A back end maps an
/// allocation once, so the address names it. The mutex keeps a listed owner's destructor from
/// finishing, and no handle is dropped under it.
struct SharedOwners {
  std::mutex mutex;
  std::map<const void*, Allocation*> by_address;
};

SharedOwners& shared_owners() { return support::per_process<SharedOwners>(); }

/// The one owner for the memory of `candidate`, so that a wait through any view covers them all. If
/// the last owner has been dropped, `candidate` takes over from it, with its unfinished work.
Ref<Allocation> sole_owner(Allocation& candidate) {
  const std::scoped_lock lock(shared_owners().mutex);
  Allocation*& listed =
      shared_owners().by_address.try_emplace(candidate.native(), &candidate).first->second;
  if (Ref<Allocation> alive = Ref<Allocation>::try_share(*listed)) return alive;
  detail::stamps_of(candidate).add_uses(detail::stamps_of(*listed).unfinished_uses());
  listed = &candidate;
  return Ref<Allocation>::share(candidate);
}

}  // namespace

void detail::forget_shared(const Allocation& allocation) noexcept {
  const std::scoped_lock lock(shared_owners().mutex);
  auto& all = shared_owners().by_address;
  const auto listed = all.find(allocation.memory_range().address);
  if (listed != all.end() && listed->second == &allocation) all.erase(listed);
}

void detail::note_lent(const Tensor& tensor) noexcept {
  if (auto* allocation = dynamic_cast<Allocation*>(tensor.owner())) allocation->lent = true;
}

ExportedMemory export_memory(backend::Region memory) {
  constexpr const char* operation = "export memory";
  require_outside_callback(operation);
  const bool is_buffer = memory.buffer != nullptr;
  Owner* owner = is_buffer ? memory.buffer->owner() : memory.tensor->owner();
  if (owner == nullptr) throw UsageError(support::empty_handle(operation));
  auto* allocation = dynamic_cast<Allocation*>(owner);
  if (allocation == nullptr || state_of(allocation->allocator()).open_descriptor == nullptr) {
    throw UsageError(
        "export memory: other processes cannot map it; allocate it from device.shareable_memory, "
        "or copy it there");
  }
  const MemoryRange whole = allocation->memory_range();
  if (whole.address == nullptr) throw UsageError("export memory: it has no bytes");

  (void)sole_owner(*allocation);  // The memory may come back to this process.
  wait_until_unused(detail::witness_of(*owner));
  Allocator& source = allocation->allocator();
  // Work on another library's view of it stamps only the import of that view.
  if (allocation->lent) {
    detail::await_domain(&backend::Access::get(Device::of(source.place()), operation));
  }
  const int descriptor = state_of(source).open_descriptor(source, const_cast<void*>(whole.address));
  const void* first = is_buffer ? memory.buffer->data() : memory.tensor->data();
  return {.descriptor = own(descriptor, [](int opened) { close(opened); }),
          .bytes = whole.bytes,
          .offset = static_cast<std::size_t>(static_cast<const std::byte*>(first) -
                                             static_cast<const std::byte*>(whole.address))};
}

Buffer import_memory(const Device& device, int descriptor, std::size_t bytes) {
  require_outside_callback("import memory");
  detail::wait_for_scarce();
  const MemoryResource source =
      backend::Access::get(device, "import memory").imported_memory(descriptor);
  if (const std::size_t most = device.properties().memory_bytes; bytes == 0 || bytes > most) {
    throw UsageError(
        text("import memory: the size is {}, but must be from 1 to the device's {}", bytes, most));
  }
  const Buffer mapped = source.allocate(bytes);
  Ref<Allocation> owner = sole_owner(static_cast<Allocation&>(*mapped.owner()));
  owner->widen(bytes);
  return {std::move(owner), mapped.data(), bytes, {.place = mapped.place()}};
}

}  // namespace tenure
