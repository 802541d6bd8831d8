/// The docstrings of host_data.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* upload = R"doc(
Returns a new tensor on the stream's device, with anything that `numpy.asarray` takes.

You may change the values as soon as the call returns. They go through pinned memory, and
the call waits only while the stream has 32 MiB there. A captured upload gives the same
values at each replay.

Args:
    values: A NumPy array, a list or a number.
    dtype: The dtype to convert the values to. By default NumPy chooses.

Raises:
    UsageError: If the elements are not numbers.
    OutOfMemory: If the tensor cannot be allocated.
)doc";

constexpr const char* download = R"doc(
Waits for the stream's work so far, and returns a copy of a tensor as a NumPy array.

The tensor may be any library's, with any strides. For a dtype that NumPy lacks, such as
`bfloat16`, import `ml_dtypes` first.

Raises:
    UsageError: If the stream is being captured.
    DeviceError: If work on the stream has failed.
    KeyboardInterrupt: On Ctrl-C. The work goes on.
)doc";

constexpr const char* item = R"doc(
Waits for the work that uses the tensor, and returns its one element as a Python number.

Each call creates a stream for the copy. In a loop, `Stream.download` is cheaper.

Raises:
    UsageError: If the tensor does not have exactly one element, or Python has no such type
        of number.
    DeviceError: If the work has failed.
    KeyboardInterrupt: On Ctrl-C. The work goes on.
)doc";

}  // namespace tenure::python::doc
