/// The docstrings of lifetime.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* keep_alive = R"doc(
Keeps `other`, which is any object, alive until this object has been released.

A tensor is released with its memory: after its last view has gone, and its last use has
finished.

Raises:
    UsageError: If that would close a cycle of handles.
)doc";

constexpr const char* handle = R"doc(
The base class of the objects that work can retain, other than tensors.

Devices, streams, events, kernels and graphs are handles. You may drop a handle on any
thread and in any order. Its resource is released once no handle is left and the last work
that uses it has finished.

Python's garbage collector cannot see through a handle, so a cycle through a handle is never
freed. An owned object or a host call must therefore not refer to what holds it.
)doc";

constexpr const char* native = R"doc(
Returns the driver's handle, such as a `CUstream`. Tenure still owns it.

Once a stream's handle has been given out, each enqueue also records an event, and a batch
needs `exclusive=True`. `Stream.enqueue` lends the handle without those costs.

Args:
    kind: A kind of object that this one depends on, such as `"cuda.context"` or
        `"cuda.library"`. The result is then that object's handle.

Raises:
    UsageError: If the object depends on nothing of that kind.
)doc";

constexpr const char* own = R"doc(
Wraps any object in a handle, so that work can retain it.

`release(value)` runs once, on any thread, after the last handle has gone and the last use
has finished. What it raises goes to the error handler.

Neither the value nor `release` may refer to what holds the handle, since such a cycle is
never freed. A function refers to its module's globals. At exit the main script's globals
are cleared all the same, so a release that runs then should need none of them.

Raises:
    TypeError: If `release` is not callable.

Example:
    ::

        log = tenure.own(open("steps.txt", "w"), lambda file: file.close())
        stream.call(lambda file=log.value: file.write("done"), retain=log)
)doc";

constexpr const char* group = R"doc(
A fixed set of objects that work retains at the cost of one.

Use it for memory that a kernel reaches through pointers, such as the pages behind a table.

Example:
    ::

        pages = tenure.Group([stream.empty(1024, "float32") for _ in range(16)])
        stream.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n, retain=pages)
)doc";

constexpr const char* group_init = R"doc(
Makes a group of tensors, handles and any other objects.

Raises nothing.
)doc";

constexpr const char* set_error_handler = R"doc(
Sets the function that gets the errors which no call can raise, and returns the last one.

Those are the exceptions of host calls and releases, the reports of `check_races`, and
failures of communicators. The handler runs on any thread, and gets the exception itself.
`None` restores the default, which prints each error with its traceback.

Raises:
    TypeError: If `handler` is neither callable nor `None`.

Example:
    ::

        tenure.set_error_handler(lambda error: logging.error("tenure", exc_info=error))
)doc";

}  // namespace tenure::python::doc
