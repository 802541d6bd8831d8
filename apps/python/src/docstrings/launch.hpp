/// The docstrings of launch.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* kernel = R"doc(
A loaded `__global__` function, which keeps its code loaded.

Get a kernel from `Code.kernel` or `Library.kernel`. Queue it with `launch`, or on a stream
of your choice with `Stream.launch`.

A kernel never changes, so `copy.deepcopy` gives the kernel itself. It can be pickled, so a
`torch.nn.Module` that has kernels can be saved:

- A pickle holds the code's bytes, the device's number and the kernel's types. Unpickling
  needs that device, and a cubin needs its architecture. PTX also loads on later ones.
- Kernels and `Code` that are pickled together still share one library, whose variables
  start afresh.
- Pickling a borrowed kernel, or one of a borrowed or adopted library, raises `UsageError`.

Example:
    ::

        source = (
            'extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {'
            "  int i = blockIdx.x * blockDim.x + threadIdx.x;"
            "  if (i < n) y[i] += a * x[i];"
            "}"
        )
        saxpy = tenure.compile(source, device).kernel("saxpy")
        stream.launch(saxpy, *tenure.cover(n, 256), 2.0, x, y, n)
)doc";

constexpr const char* typed = R"doc(
Returns the kernel with a stated signature, against which launches check their arguments.

Code that Tenure did not compile from CUDA C++ needs a signature before it takes Python's
numbers. If the source is known and contradicts the signature, launches are refused.

A signature lists types without names, as in `"float, const float*, int"`. A type is a
dtype, an arithmetic type of CUDA C++, a pointer to either, `Strided<const float, 2>`, or
`byte[24]` for a struct of that size.

Raises:
    UsageError: If the signature cannot be parsed, or the number or sizes of its parameters
        are not the kernel's.
)doc";

constexpr const char* strict = R"doc(
Returns the kernel with `inferred_signature` as its stated signature.

Launches follow the inferred signature anyway. Call this to be sure that there is one.

Raises:
    UsageError: If the kernel's source is unknown.
)doc";

constexpr const char* launch =
    R"doc(launch($self, kernel, grid, block, /, *arguments, shared_bytes=0, cluster=None,
       cooperative=False, programmatic=False, priority=None, retain=None)
--

Queues a kernel, or replays an `Executable`, and keeps what it uses until it has finished.

`grid` and `block` have one to three extents; see `cover`. A grid of 0 runs nothing. Each
argument is checked against the kernel's source or signature, and may be:

- A tensor of any library. A pointer parameter gets its address, and needs it to be
  contiguous. A `tenure::Strided` parameter also gets its shape and strides.
- A `bool`, `int`, `float` or `complex`, which is converted to the parameter's type.
- A NumPy, `ml_dtypes` or `ctypes` scalar or struct, or `bytes`, which is passed as its
  bytes. A scalar of another type than its parameter's converts as a plain number does.
- `None`, for a null pointer.
- A `TensorMap` or a `Condition`.
- The result of `strided`, `address_of`, `unmanaged`, `as_is`, `reads` or `writes`.

The kernel writes the tensors that it takes by a pointer that is not `const`, and the launch
raises PyTorch's version of each. If the kernel's types are unknown, only `writes` raises a
version. A replay raises no version for memory that a node only retains.

PyTorch's tensors need no `record_stream`:

- On one of PyTorch's streams, Tenure tells PyTorch's allocator of the use, so memory is
  reused as early as with bare pointers.
- In PyTorch's capture, the graph holds the storage, unless it is of the graph's own pool.
- On any other stream, Tenure holds the storage, as `from_dlpack` does. So it does for
  memory that PyTorch only wraps or has sent to another process, and under another allocator
  than the native one.
- If PyTorch's internals are not as Tenure expects, it warns once and holds every storage.

JAX's arrays are immutable, so write to `Stream.empty` and hand the result to
`jax.dlpack.from_dlpack`. Synchronize the stream before you donate an array that a launch
has used.

Keyword Args:
    shared_bytes: The dynamic shared memory of each block. More than 48 KiB needs no opt-in.
    cluster: The extents of a cluster of blocks.
    cooperative: Whether the whole grid may synchronize.
    programmatic: Whether the kernel may start before the previous kernel has ended. Its
        code must have a `griddepcontrol.wait`. Tenure launches it in the ordinary way
        wherever an early start would be unsafe.
    priority: A priority in place of the stream's. Lower is more urgent.
    retain: A tensor, a handle or a list of them to keep alive as well, such as the memory
        behind a table of pointers. Each counts as written unless it is wrapped in `reads`.

Raises:
    UsageError: If the number of arguments is wrong. If a tensor has the wrong dtype, is
        misaligned or out of the device's reach, or is read-only and would be written. If a
        number does not fit its parameter, is a `float` for an integer, or has a parameter
        of unknown type. If the grid, the block or an option exceeds the device's limits. If
        the kernel or executable is of another device, or a replay is being captured.
)doc";

}  // namespace tenure::python::doc
