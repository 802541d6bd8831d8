/// The docstrings of wait.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* stream_synchronize = R"doc(
Waits for the stream's work, and then releases whatever has finished.

Ctrl-C ends this wait, and Tenure's other waits, within about 20 ms. The work goes on, and
keeps what it uses. To allow that, the main thread polls before it waits in the driver. Work
that another thread queues meanwhile may be waited for too, and that last wait cannot be
interrupted.

Raises:
    UsageError: If the stream is being captured.
    DeviceError: If work on the stream has failed.
    KeyboardInterrupt: On Ctrl-C.
)doc";

constexpr const char* event_synchronize = R"doc(
Waits for the work before the event, and then releases whatever has finished.

Raises:
    DeviceError: If that work has failed.
    KeyboardInterrupt: On Ctrl-C. The work goes on.
)doc";

constexpr const char* synchronize = R"doc(
Waits for Tenure's work on every stream, and then releases all that waited for it.

Raises:
    DeviceError: If work has failed.
    KeyboardInterrupt: On Ctrl-C. The work goes on.
)doc";

constexpr const char* wait_until_unused = R"doc(
Waits for the work so far that uses a `Tensor` or a `Handle`, on any stream.

That includes uses of any view of the tensor's allocation, and uses through a graph or a
group. It does not include another library's own work.

Raises:
    TypeError: If the argument is another library's tensor. Synchronize the stream instead.
    DeviceError: If the work has failed.
    KeyboardInterrupt: On Ctrl-C. The work goes on.
)doc";

constexpr const char* wait_until_ready = R"doc(
Waits for the work that allocates or produces a `Tensor` or a `Handle`.

That is its allocation, the work before its import, and the work before a
`Stream.mark_ready`. To wait for kernels that write it, use `wait_until_unused`.

Raises:
    TypeError: If the argument is another library's tensor. Synchronize the stream instead.
    DeviceError: If the work has failed.
    KeyboardInterrupt: On Ctrl-C. The work goes on.
)doc";

constexpr const char* collect = R"doc(
Releases the dropped objects whose work has finished, without waiting for other work.

Tenure also does this by itself, within milliseconds.

Raises nothing.
)doc";

constexpr const char* pending_bytes = R"doc(
Returns the bytes of memory that have been dropped, and wait only for work to finish.

Raises nothing.
)doc";

constexpr const char* set_pending_budget = R"doc(
Sets how many bytes of dropped memory may wait for one device, and returns the last budget.

A host that runs far ahead of the GPU could keep any amount of dropped memory waiting. Past
the budget, a command that brings new memory first waits for some to be released. The
default is 2 GiB, and `None` turns the limit off. Turn it off if queued work waits for
something that the queuing thread does later.

Raises nothing.
)doc";

}  // namespace tenure::python::doc
