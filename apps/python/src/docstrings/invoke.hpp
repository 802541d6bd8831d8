/// The docstrings of invoke.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* invoke = R"doc(
Queues another library's work as if it were a kernel: `function(native, *arguments)`.

`native` is the `CUstream` to queue the work on. In a batch the function is captured, and is
not called again while its arguments stay the same. So it must keep these rules:

- It only queues work, and the work depends only on the arguments. It is a plain function or
  a lambda, with no closure and no default values.
- It uses the stream that it is given at every call, and does not call Tenure.
- It takes no temporary from a caching allocator. Pass a workspace as an argument. A
  function that frees a PyTorch tensor is called directly each time. Tenure cannot see
  CuPy's temporaries.

An argument is a tensor, which counts as written unless it is wrapped in `reads`; an
`Owned`, which arrives as its value; or a number, a string, `None` or a tuple of those. When
the function is called directly, the thread's CUDA context is left as it is. What the
function raises is passed on.

Raises:
    UsageError: If the function has a closure or default values.
    TypeError: If it is no plain function, or a batch cannot compare an argument. Wrap such
        an argument with `own`.

Example:
    ::

        def matmul(native, out, a, b):
            with torch.cuda.stream(torch.cuda.ExternalStream(native)):
                torch.mm(a, b, out=out)

        with stream.batch(exclusive=True):
            stream.invoke(matmul, y, tenure.reads(weights), tenure.reads(x))
)doc";

constexpr const char* graph_invoke = R"doc(
Captures `function(native, *arguments)` now, and adds its work as a child graph.

The function and its arguments follow the rules of `Stream.invoke`. What the function raises
is passed on.

Raises:
    UsageError: If the function has a closure or default values, or cannot be captured: it
        waits, queues a host function, copies ordinary host memory or frees a PyTorch
        tensor.
)doc";

}  // namespace tenure::python::doc
