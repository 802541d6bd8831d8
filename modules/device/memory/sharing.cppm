/// Memory that several processes map. The driver counts the mappings and descriptors, so it lasts
/// until its last use in any of them has finished, whichever drops it or dies first.
///
///     Buffer made = device.shareable_memory().allocate(bytes);
///     ExportedMemory exported = export_memory(made);  // Send `*exported.descriptor` and the size.
///     Buffer same = import_memory(device, descriptor, bytes);  // In the other process.
module;
#include <cstddef>
export module tenure.device:sharing;

import tenure.tensor;
import :buffer;
import :command;
import :handle;

export namespace tenure {

struct ExportedMemory {
  /// The driver's own file descriptor for the whole allocation. It is closed with its last handle.
  Owned<int> descriptor{};
  /// Of the whole allocation.
  std::size_t bytes = 0;
  /// Where in that the buffer, or the tensor's first element, is.
  std::size_t offset = 0;
};

/// Takes a `Buffer` or a `Tensor` of `Device::shareable_memory` or `import_memory`. It waits for
/// the work so far that uses the allocation, so an importer sees all of it. Later work is not
/// ordered.
[[nodiscard]] ExportedMemory export_memory(backend::Region memory);

/// Maps a whole allocation of this device. `descriptor` stays the caller's, and may be closed at
/// once. Throws `UsageError` if it is not of such memory, or `bytes` does not end in its last page.
/// If this process has the allocation mapped already, the buffer is a view of that mapping.
[[nodiscard]] Buffer import_memory(const Device& device, int descriptor, std::size_t bytes);

namespace detail {
/// Says that another library has a view of it, so that an export cannot know all its uses.
void note_lent(const Tensor& tensor) noexcept;
}  // namespace detail

}  // namespace tenure
