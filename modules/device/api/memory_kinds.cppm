/// Hints for managed memory, and memory that several processes map.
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

/// Moves the pages of a managed `Buffer` or `Tensor` to a GPU or to `Device::host()`, in the order
/// of a GPU's stream.
///
/// A prefetch changes speed, never results, and keeps the memory alive like any other work. On a
/// GPU without concurrent managed access, as under WSL, it does nothing.
///
/// @throws UsageError if the memory is not managed, `to` names no device, or the stream is the
/// host's or is being captured.
/// @throws DeviceError if the driver refuses the prefetch.
void prefetch(const Stream& stream, backend::Region memory, Place to);

/// Tells the driver how a managed `Buffer` or `Tensor` will be used. `place` is the device that the
/// advice is about, and is the host if left out.
///
/// ```cpp
/// tenure::Tensor table = device.managed_memory().empty({n}, tenure::dtype::float32);
/// tenure::advise(table, tenure::Advice::read_mostly);
/// tenure::prefetch(stream, table, device);
/// ```
///
/// Advice changes speed, never results. On a GPU without concurrent managed access, as under WSL,
/// it does nothing.
///
/// @throws UsageError if the memory is not managed, or `place` names no device.
/// @throws DeviceError if the driver refuses the advice.
void advise(backend::Region memory, Advice advice, Place place = {});

/// What another process needs to map an allocation. `export_memory` returns it.
///
/// ```cpp
/// tenure::Buffer made = device.shareable_memory().allocate(1 << 20);
/// tenure::ExportedMemory exported = tenure::export_memory(made);
/// // Pass the descriptor on, through a Unix socket or by inheritance. Then, in the other process:
/// tenure::Buffer same = tenure::import_memory(device, *exported.descriptor, exported.bytes);
/// ```
///
/// The memory lasts until its last use in any process has finished and its last descriptor is
/// closed, whichever process drops it, exits or is killed first.
struct ExportedMemory {
  /// The driver's file descriptor, which gives access to the whole allocation. It is closed when
  /// its last handle is dropped.
  Owned<int> descriptor{};
  /// The size of the whole allocation.
  std::size_t bytes = 0;
  /// The offset in bytes of the buffer, or of the tensor's first element, within the allocation.
  std::size_t offset = 0;
};

/// Opens a file descriptor through which another process can map a `Buffer` or a `Tensor`. The
/// memory must come from `Device::shareable_memory` or `import_memory`.
///
/// The call waits for the work so far that uses the allocation, so the importer sees its results.
/// Later work in the two processes is neither ordered nor checked for races.
///
/// - Once another library has a view of the memory, the call waits for all the work that Tenure has
///   queued on the device.
/// - The call waits for another library's own work only if its `Stream::enqueue` named the memory.
///
/// @throws UsageError if the memory is not shareable, or has no bytes.
/// @throws DeviceError if the awaited work has failed, or the driver cannot export the memory.
[[nodiscard]] ExportedMemory export_memory(backend::Region memory);

/// Maps the whole of an allocation that `export_memory` has exported. `bytes` is
/// `ExportedMemory::bytes`. The caller goes on owning `descriptor`, and may close it at once.
///
/// - A process maps an allocation once, and holds one file descriptor for it. A second import is a
///   view of the same mapping, so ordered streams and the race check treat both as one memory.
/// - Tenure recognises an allocation by a tag on its descriptors, which it reads from
///   `/proc/self/fdinfo`. An import gets a mapping of its own in a sandbox that shows no locks
///   there, and so does each separate export by another library.
/// - The call waits while 64 pools and imports are held by dropped objects that wait for work,
///   unless the pending budget is `unlimited`.
///
/// @throws UsageError if the descriptor is not one of this GPU's memory, or `bytes` does not end in
/// the allocation's last page.
/// @throws Unavailable if the GPU cannot share memory by file descriptor.
/// @throws Error if the process has no file descriptor left.
/// @throws DeviceError if the driver cannot map the memory.
[[nodiscard]] Buffer import_memory(const Device& device, int descriptor, std::size_t bytes);

}  // namespace tenure
