/// The docstrings of device.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* core_dump_settings = R"doc(
Returns the core-dump settings of one GPU or, without `device`, of the process.

Raises:
    UsageError: If `device` is the host.
    Unavailable: If there is no driver.
)doc";

constexpr const char* set_core_dump_settings = R"doc(
Changes the core-dump settings that are given, for one GPU or for the process.

A GPU takes the process's settings when it is first opened. The driver's own
`CUDA_COREDUMP_*` variables take precedence.

Keyword Args:
    on_exception: Whether to dump when a kernel faults.
    on_user_trigger: Whether to dump when something is written to `pipe`.
    file: Where a dump goes. The driver expands `%p`, `%h` and `%t`, and runs a name that
        begins with `|` as a command.
    pipe: The pipe that triggers a dump.
    flags: What to leave out of a dump, as `CUCoredumpGenerationFlags`.

Raises:
    UsageError: If `device` is the host, a name has over 1,023 bytes, or `pipe` or
        `on_user_trigger` is given with a device.
    Unavailable: If there is no driver.
)doc";

constexpr const char* event = R"doc(
A point in a stream, which other streams and the host can wait for.

Get one from `Stream.record` or `Device.create_event`. An event that was never recorded
counts as done.

Example:
    ::

        start = stream.record(timed=True)
        stream.fill(x, 0.0)
        end = stream.record(timed=True)
        end.synchronize()
        print(end.since(start), "seconds")
)doc";

constexpr const char* event_borrow = R"doc(
Uses a `CUevent`, or an event of PyTorch or CuPy, without taking it over.

The result keeps a library's event object alive. A bare `CUevent` must outlive the graphs
that name it.

Raises:
    UsageError: If the handle is null, or `device` is the host.
)doc";

constexpr const char* event_adopt = R"doc(
Takes over a `CUevent`, and destroys it after its last use.

A GPU's event is taken over even if the call raises.

Raises:
    UsageError: If the handle is null, or `device` is the host.
)doc";

constexpr const char* event_done = R"doc(
Returns whether the work before the event has finished, without waiting.

Raises:
    DeviceError: If that work has failed.
)doc";

constexpr const char* event_since = R"doc(
Returns the seconds on the device from the event `start` to this event.

Raises:
    UsageError: Unless both events are timed, done and of one device.
)doc";

constexpr const char* contiguous = R"doc(
Returns a contiguous tensor as it is, and otherwise queues a row-major copy and returns
that.

Raises:
    OutOfMemory: If the copy cannot be allocated.
)doc";

constexpr const char* copy = R"doc(
Queues a copy from `source` to `to`, which have one shape and dtype, and any strides.

On a GPU's stream, a copy with ordinary host memory, such as a NumPy array's, can make the
caller wait. A copy between pinned and device memory does not.

Keyword Args:
    retain: More to keep alive until the copy has finished, as for `Stream.launch`.

Raises:
    UsageError: If the shapes or dtypes differ, the two sides share an element, or `to` is
        read-only or may overlap itself.
    OutOfMemory: If the copy needs a staging buffer, and none can be allocated.
)doc";

constexpr const char* fill = R"doc(
Queues a fill that sets every element of `to` to `value`.

The value is a number, a NumPy or `ctypes` scalar, or the `bytes` of one element. To fill
packed elements, such as fp4, reinterpret them as bytes.

Keyword Args:
    retain: More to keep alive until the fill has finished, as for `Stream.launch`.

Raises:
    UsageError: If the value does not fit the dtype, or `to` is read-only.
)doc";

constexpr const char* call = R"doc(
Queues a host call: `function()` runs on another thread, and the stream waits for it.

- The function must not use a GPU, through any library, nor wait for a stream.
- What it raises goes to the handler of `set_error_handler`.
- It needs the GIL, which Tenure's waits release. Another library that waits for the GPU
  while it holds the GIL deadlocks with a host call that is still queued.
- At exit, Python waits up to 10 seconds, or `TENURE_EXIT_SECONDS`, for queued calls, and
  then only for a call that has begun. The error handler is told of the rest.

Keyword Args:
    retain: More to keep alive until the call has returned, as for `Stream.launch`.

Raises:
    UsageError: If the interpreter is exiting.

Example:
    ::

        done = threading.Event()
        stream.call(done.set)
)doc";

constexpr const char* enqueue = R"doc(
Returns a context manager that lends the `CUstream` to another library.

The work that is queued in the `with` block waits until `uses` are ready, and retains them.
`uses` are tensors and handles, and count as written unless they are wrapped in `reads`. If
the stream is being captured, the graph retains them.

- Use the native stream only in the block, and begin no capture on it.
- The block may call Tenure. The thread's CUDA context is left as it is.
- The block ends a batch's run, and no command in the block is held back. For work that a
  batch should replay, use `invoke`.

Raises:
    TypeError: As the block begins, if a use is neither a tensor nor a handle.
    UsageError: If the context manager is entered again before its block has ended.

Example:
    ::

        with stream.enqueue(tenure.reads(x), y) as native:
            cublas.setStream(handle, native)
            cublas.saxpy(handle, n, alpha, x.address, 1, y.address, 1)
)doc";

constexpr const char* retain = R"doc(
Keeps a tensor, a handle or a list of them alive until the work so far has finished.

That includes the work that other libraries have queued on the stream.

Raises:
    TypeError: If an object is neither a tensor nor a handle. Wrap it with `own`.
)doc";

constexpr const char* mark_ready = R"doc(
Makes the tensor's first use on any other stream wait for this stream's work so far.

Call it when another library is still writing the memory on this stream, as after
`from_address`. In a capture it does nothing.

Raises:
    DeviceError: If the driver cannot record an event on the stream.
)doc";

constexpr const char* record = R"doc(
Records `event`, or a new event, behind the work so far, and returns the event.

Keyword Args:
    timed: Whether the new event can be used with `Event.since`.

Raises:
    UsageError: If `event` is of another device, or both `event` and `timed` are given.
)doc";

constexpr const char* wait = R"doc(
Makes later work wait for an event, or for another stream's work so far.

The host does not wait. In a capture, a wait forks or joins a stream.

Raises:
    UsageError: If one side is of a GPU and the other of the host, or the stream is being
        captured and the event was recorded outside the capture.
)doc";

constexpr const char* stream = R"doc(
An in-order queue of work, which keeps what the work uses until it has finished.

Get a stream from `Device.create_stream`, `current_stream` or `Stream.borrow`. Its commands
take any library's tensors, and threads may share it.

- A stream's first use of another library's tensor waits for the work that the library had
  queued.
- The library's later work does not wait for this stream. After writing its tensor `y` here,
  call `tenure.current_stream(y).wait(stream)`.
- Two streams' reads and writes of one tensor are ordered only by `wait`, or if both streams
  were created with `ordered=True`.
- A command that writes a PyTorch tensor raises its version, as an in-place operator does.
  So `backward` raises if a tensor that autograd had saved was overwritten.
- If a framework's current stream is being captured, another stream that is given its
  tensors joins that capture.

Example:
    ::

        stream = tenure.Device.cuda(0).create_stream()
        x, y = stream.upload([1, 2, 3], "float32"), stream.empty(3, "float32")
        stream.fill(y, 0.0)
        stream.launch(kernel, *tenure.cover(3, 256), 2.0, x, y, 3)
        del x  # The memory stays until the kernel has finished.
        print(stream.download(y))
)doc";

constexpr const char* stream_borrow = R"doc(
Uses another library's stream without taking it over.

`stream` is a `CUstream`, where 0 is the default stream, or a stream of PyTorch, CuPy, Numba
or cuda.core. The result keeps such an object alive. Each enqueue on a borrowed stream also
records an event.

Raises:
    UsageError: If `device` is the host, or the stream is of another device.
)doc";

constexpr const char* stream_adopt = R"doc(
Takes over a `CUstream`, and destroys it after its last work.

A GPU's stream is taken over even if the call raises.

Raises:
    UsageError: If `device` is the host, or the stream is a default stream or is of another
        device.
)doc";

constexpr const char* is_capturing = R"doc(
Returns whether the stream is being captured, by Tenure or by another library.

Raises:
    UsageError: If it is called inside a host call.
)doc";

constexpr const char* stream_done = R"doc(
Returns whether all the stream's work has finished, without waiting.

It submits the commands that a batch is holding back.

Raises:
    DeviceError: If work on the stream has failed.
)doc";

constexpr const char* device = R"doc(
A GPU or the host, which makes streams, events and memory.

There is no current device. Tenure uses a GPU's primary context, as PyTorch and CuPy do, and
each call leaves the thread's CUDA context as it was. Devices can be compared, hashed and
pickled; a pickle holds the device's number.

Example:
    ::

        device = tenure.Device.cuda(0)
        print(device.name, device.architecture, device.free_bytes())
        stream = device.create_stream()
)doc";

constexpr const char* cuda = R"doc(
Returns the GPU with this number.

Raises:
    Unavailable: If there is no driver or no such GPU. The message says what to install.
)doc";

constexpr const char* host = R"doc(
Returns the host as a device, which needs no GPU.

It has host memory, and streams that run copies, fills and host calls on threads. It has no
kernels or graphs.

Raises:
    Unavailable: If the `host` plugin is missing.
)doc";

constexpr const char* cuda_count = R"doc(
Returns the number of GPUs, which is zero without a driver.

Raises nothing.
)doc";

constexpr const char* attribute = R"doc(
Returns any `CUdevice_attribute` of a GPU, by its number.

Raises:
    UsageError: If the device is the host, or there is no such attribute.
)doc";

constexpr const char* create_stream = R"doc(
Creates a stream, which does not wait for the default stream, nor that for it.

Create streams at the start: now and then the driver waits for the whole device to do it.

Keyword Args:
    priority: Lower is more urgent, from 0 down to `properties.most_urgent_priority`.
    ordered: Whether the stream waits for other ordered streams wherever one command writes
        memory that another uses. A program on ordered streams gives the result of running
        its commands one by one, with no events. See `reads`.

Raises:
    DeviceError: If the driver cannot create a stream.
)doc";

constexpr const char* create_partitions = R"doc(
Divides a GPU's multiprocessors into parts that share none, one part for each count.

The driver rounds each count up, from compute capability 9.0 on to a multiple of 8. A last
count of zero takes the rest. The call waits for all the device's work.

Raises:
    UsageError: If the device is the host, there is no count, a count is not positive, or
        the GPU has too few multiprocessors.
)doc";

constexpr const char* create_event = R"doc(
Creates an event for `Stream.record`.

Keyword Args:
    timed: Whether the event can be used with `Event.since`. A timed event costs more to
        record.

Raises:
    DeviceError: If the driver cannot create an event.
)doc";

constexpr const char* partition = R"doc(
Some of a GPU's multiprocessors: one of the driver's green contexts.

A partition shares the device's memory, kernels and events. A kernel runs in the partition
of the stream that launched or captured it. So a graph that is built node by node uses the
whole device, and a batch on a partition's stream launches its commands directly.

Example:
    ::

        small, rest = device.create_partitions([16, 0])
        urgent, bulk = small.create_stream(), rest.create_stream()
)doc";

constexpr const char* partition_stream = R"doc(
Creates a stream whose kernels run only on this partition.

Keyword Args:
    priority: Lower is more urgent, as for `Device.create_stream`.
    ordered: Whether the stream waits for other ordered streams, as for
        `Device.create_stream`.

Raises:
    DeviceError: If the driver cannot create a stream.
)doc";

}  // namespace tenure::python::doc
