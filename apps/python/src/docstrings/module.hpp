/// The docstrings of module.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* error = R"doc(
The base class of Tenure's errors. A message names the operation, the cause and the fix.

Each function lists its own errors. Those lists, and "Raises nothing", leave out the errors
that many calls share:

- `TypeError`, if an argument has the wrong Python type.
- `BufferError`, or the other library's own exception, if another library's tensor cannot be
  imported. See `from_dlpack`.
- `DeviceError`, from any call that reaches the driver, if the driver refuses the call or
  earlier work has failed.
- `UsageError`, from a call that queues work or waits, inside a host call or in a child of
  `fork`.

Example:
    ::

        try:
            tenure.compile("not CUDA", device)
        except tenure.Error as error:
            print(error)
)doc";

constexpr const char* out_of_memory = R"doc(
An allocation failed. It is also a `MemoryError`.

Before raising it, Tenure waits for the work that holds dropped memory, releases that memory
and tries again. The message gives the bytes that were asked for, are free and are held.
)doc";

constexpr const char* device_error = R"doc(
The driver refused a call, or earlier work failed.

After a kernel traps, CUDA is unusable until the process restarts. Tenure still releases
everything.
)doc";

constexpr const char* compile_error = R"doc(
The source is wrong, or the code does not link.

The message gives the first error, with its file and line. With `TENURE_FULL_LOG=1` in the
environment, the message is the compiler's whole log.
)doc";

}  // namespace tenure::python::doc
