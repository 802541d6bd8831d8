/// The docstrings of memory.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* resource = R"doc(
A source of memory, such as a pool. It outlives its tensors.

Get one from `Device.memory`, `Device.create_pool` or another of the device's methods.
Allocate from it with `empty`, or in a stream's order with `Stream.empty`. Allocations are
aligned to 256 bytes.

Example:
    ::

        pool = device.create_pool(max_bytes=1 << 30)
        scratch = stream.empty((1024, 1024), "float32", memory=pool)
        print(pool.statistics().used_bytes)
)doc";

constexpr const char* resource_empty = R"doc(
Returns an uninitialised, row-major tensor that any stream can use at once.

Raises:
    UsageError: If the shape or the dtype is not valid.
    OutOfMemory: If the resource has no room.
)doc";

constexpr const char* grow = R"doc(
Grows a tensor of virtual memory in place, and returns it with the new shape.

The address and the bytes stay, so older views and graphs remain valid. Grow only the first
axis if elements must keep their indices.

Raises:
    UsageError: If the resource is not from `Device.create_virtual_memory`, `tensor` is not
        contiguous or does not begin one of its allocations, or the size exceeds the
        capacity.
    OutOfMemory: If the device has no room.

Example:
    ::

        growing = device.create_virtual_memory(1 << 30)
        cache = growing.empty((1024, 128), "float16")
        cache = growing.grow(cache, (65536, 128))
)doc";

constexpr const char* statistics = R"doc(
Returns the bytes that the resource has given out and holds, or zeros if it does not count.

Raises:
    DeviceError: If the driver cannot report on a pool.
)doc";

constexpr const char* trim = R"doc(
Gives unused memory back to the system now, keeping up to `keep` bytes in all.

A pool also does so by itself, for memory that has been unused for 5 seconds. Trimming
pinned memory waits for the whole device.

Raises:
    DeviceError: If the driver refuses.
)doc";

constexpr const char* device_empty = R"doc(
Returns an uninitialised, row-major tensor that any stream can use at once.

For a temporary of one stream, `Stream.empty` is cheaper.

Keyword Args:
    pinned: Whether to take page-locked host memory in place of the device's own.

Raises:
    UsageError: If the shape or the dtype is not valid.
    OutOfMemory: If there is no room.
)doc";

constexpr const char* memory = R"doc(
Returns the default memory resource: a stream-ordered pool on a GPU, or the host's heap.

On a GPU that has no pools, the default is `plain_memory`.

Raises nothing.
)doc";

constexpr const char* pinned_memory = R"doc(
Returns the pool of page-locked host memory, which this device copies without blocking.

Kernels can also use that memory directly.

Raises nothing.
)doc";

constexpr const char* plain_memory = R"doc(
Returns the resource that makes one `cuMemAlloc` for each tensor.

It is for code that cannot take pool memory. Freeing such memory stalls the GPU, so Tenure
frees it only when the device is idle.

Raises:
    UsageError: If the device is the host.
)doc";

constexpr const char* managed_memory = R"doc(
Returns the resource of managed memory, which migrates between the host and GPUs.

Tenure frees such memory only when the device is idle. See `advise` and `Stream.prefetch`.

Raises:
    UsageError: If the device is the host.
)doc";

constexpr const char* shareable_memory = R"doc(
Returns the resource of GPU memory that other processes can map.

Its tensors pass through the queues, pipes and arguments of `multiprocessing` with no copy.
For any other channel, use `export_memory`. The memory lasts until its last use in any
process has finished. Each allocation takes whole pages, usually of 2 MiB.

- The receiver sees Tenure's work so far on the tensor, and the work on the default stream.
  Later work in the two processes is not ordered.
- Start processes by `spawn` or `forkserver`.
- Keep the sender running until the tensor is received. An unreceived tensor is freed when
  the sender exits.
- A pickle can be loaded once.
- A tensor of other memory is refused with `UsageError`, which a `Queue` can only print.

Raises:
    UsageError: If the device is the host.

Example:
    ::

        batch = device.shareable_memory().empty(n, "float32")
        stream.copy(batch, x)
        queue.put(batch)
)doc";

constexpr const char* create_pool = R"doc(
Creates a stream-ordered pool with statistics and limits of its own.

Keyword Args:
    release_threshold_bytes: The pool gives unused memory back while it holds more than
        this. With `None`, it gives memory back once that has been unused for 5 seconds.
    max_bytes: The most that the pool may hold, or `None` for no limit. The driver rounds it
        up.
    reuse: Whether a stream keeps what it drops for its next allocations, with no call to
        the driver. A threshold turns that off, and so does `TENURE_REUSE=0`.

Raises:
    UsageError: If the device is the host, or `max_bytes` is 0.
    Unavailable: If the GPU has no pools.
)doc";

constexpr const char* create_virtual_memory = R"doc(
Creates a resource whose tensors can each grow in place, up to `capacity` bytes.

Each tensor reserves that many addresses, and takes memory in pages, usually of 2 MiB. See
`MemoryResource.grow`.

Raises:
    UsageError: If the device is the host, or `capacity` is not from 1 byte to 16 TiB.
)doc";

constexpr const char* free_bytes = R"doc(
Returns how many bytes of the device's memory are free now.

What a pool keeps in reserve is not free.

Raises:
    UsageError: If it is called inside a host call.
)doc";

constexpr const char* can_reach = R"doc(
Returns whether work on this device can address memory at `place`.

Raises:
    UsageError: If `place` is not the name of a place.
)doc";

constexpr const char* can_access_peer = R"doc(
Returns whether `enable_peer_access` is possible for `peer`.

Raises:
    UsageError: If it is called inside a host call.
)doc";

constexpr const char* enable_peer_access = R"doc(
Lets this device's kernels use the memory of `peer`, old and new.

The access is one-way, and cannot be withdrawn. It does not cover another library's
stream-ordered pools. Copies need no peer access, except in a graph.

Raises:
    Unavailable: If the two devices are not connected.
)doc";

constexpr const char* stream_empty = R"doc(
Returns an uninitialised, row-major tensor that is allocated in this stream's order.

Another stream's first use of the tensor waits for the allocation. Once the tensor is
dropped, this stream's next allocation can have the memory, with no wait.

Keyword Args:
    memory: The resource to allocate from, by default `Device.memory`.

Raises:
    UsageError: If the shape or the dtype is not valid.
    OutOfMemory: If there is no room.
)doc";

constexpr const char* prefetch = R"doc(
Queues a move of managed memory to the place `to`, by default this stream's device.

It changes speed, and never results. It does nothing on a GPU without concurrent managed
access, as under WSL.

Raises:
    UsageError: If the memory is not managed, or the stream is the host's or is being
        captured.
)doc";

constexpr const char* export_memory = R"doc(
Returns a file descriptor by which another process can map a tensor's allocation.

The call waits for the work so far on that allocation, so the importer sees its results.
Later work in the two processes is not ordered. Pass `descriptor.value` through a Unix
socket or by inheritance, and call `import_memory` there. The descriptor gives access to the
whole allocation. With `multiprocessing`, just send the tensor.

Raises:
    UsageError: If the tensor is not from `Device.shareable_memory` or `import_memory`.

Example:
    ::

        sent = tenure.export_memory(device.shareable_memory().empty(n, "float32"))
        same = tenure.import_memory(
            device, sent.descriptor.value, sent.bytes, shape=n, dtype="float32"
        )
)doc";

constexpr const char* import_memory = R"doc(
Maps an allocation that `export_memory` has exported, and returns a tensor over it.

`bytes` is the size of the whole allocation. The descriptor stays yours, and may be closed
at once.

Keyword Args:
    shape: The tensor's shape. By default it has one axis, from `offset` to the end.
    dtype: The tensor's dtype.
    strides: Its strides, in elements. By default it is row-major.
    offset: Where its first element is in the allocation, in bytes.

Raises:
    UsageError: If the descriptor is not of shareable memory, `bytes` is not its size, the
        tensor does not fit, or `strides` is given without `shape`.
)doc";

constexpr const char* advise = R"doc(
Gives the driver a hint about managed memory, which changes speed and never results.

It does nothing on a GPU without concurrent managed access, as under WSL.

Args:
    tensor: A tensor of managed memory.
    advice: `"read_mostly"`, `"preferred_location"` or `"accessed_by"`. To undo one,
        `"not_read_mostly"`, `"no_preferred_location"` or `"not_accessed_by"`.
    place: The place that the advice is about, by default the host.

Raises:
    UsageError: If the memory is not managed, or the advice is unknown.

Example:
    ::

        table = device.managed_memory().empty(n, "float32")
        tenure.advise(table, "read_mostly")
        stream.prefetch(table)
)doc";

constexpr const char* from_address = R"doc(
Returns a tensor over foreign memory, whose first element is at `address`.

Nothing checks the address or the place. If a stream is still writing the memory, call that
stream's `mark_ready` with the result.

Keyword Args:
    place: Where the memory is.
    owner: Any object that keeps the memory valid. It is kept until the tensor's last use.
    strides: The strides, in elements. By default the tensor is row-major.
    read_only: Whether commands refuse to write the tensor.

Raises:
    UsageError: If the shape, the strides, the dtype or the name of the place is not valid.

Example:
    ::

        array = numpy.zeros(8, "int32")
        view = tenure.from_address(array.ctypes.data, 8, "int32", place="host", owner=array)
)doc";

}  // namespace tenure::python::doc
