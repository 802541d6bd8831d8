/// Memory that migrates, and memory that several processes map.
module;
#include <cstddef>
export module tenure.device:memory_kinds;

import tenure.tensor;
import :buffer;
import :device;
import :options;
import :stream;
import :vocabulary;

export namespace tenure {

// Hints for managed memory. Each takes a `Buffer` or a `Tensor`, and throws `UsageError` unless
// that is managed. They change speed, never results.

/// Moves the pages to a device, or to `Device::host()`, in the order of a GPU's stream. It cannot
/// be captured.
void prefetch(const Stream& stream, backend::Region memory, Place to);

/// `place` is a device, or the host if left out.
void advise(backend::Region memory, Advice advice, Place place = {});

// Memory that several processes map. The driver counts the mappings and descriptors, so it lasts
// until its last use in any of them has finished, whichever drops it or dies first.
//
//     Buffer made = device.shareable_memory().allocate(bytes);
//     ExportedMemory exported = export_memory(made);  // Send `*exported.descriptor` and the size.
//     Buffer same = import_memory(device, descriptor, bytes);  // In the other process.

struct ExportedMemory {
  /// The driver's own file descriptor for the whole allocation. It is closed with its last handle.
  Owned<int> descriptor{};
  /// The size of the whole allocation.
  std::size_t bytes = 0;
  /// Where in the allocation the buffer, or the tensor's first element, is.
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

}  // namespace tenure
