/// The docstrings of dlpack.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* from_dlpack = R"doc(from_dlpack(tensor, /, *, consumer=None)
--

Returns another library's tensor as a `Tensor`, without a copy.

It takes any DLPack producer or capsule, or an object with `__cuda_array_interface__`.
Commands take all of those directly, so you need this only for views, or to import once for
many uses. The result holds the memory. Each stream's first use of it waits for the work
that its library had queued. If that work is on the default stream, the wait may also cover
what is queued there up to the first use.

- The pinned tensors of PyTorch and CuPy import as pinned. With PyTorch before 2.7, call
  `torch.cuda.init()` first.
- A PyTorch tensor's storage is held, so `module.half()` and `p.data = other` are safe.
- So are `x.untyped_storage().resize_(0)`, as FSDP calls it, and `share_memory_()`: Tenure
  wraps those methods of `torch.UntypedStorage`. Queued work, imports and graphs keep the
  old memory, and do not see the new.
- PyTorch 2.11 and earlier cannot hand over memory that is pinned or has been sent to
  another process. Those two methods then wait for all of Tenure's work, and raise
  `BufferError` if an import or a graph still has the memory.
- Tenure cannot see a storage that PyTorch resizes from C++: by a tensor's `resize_`, by an
  `out=` that grows it, or in compiled code. That is safe only for a tensor that is passed
  directly on one of PyTorch's streams, outside an exclusive batch or a communicator's
  group.

Keyword Args:
    consumer: The stream that will use the tensor. Give it if that stream, or the library's
        current stream, is being captured.

Raises:
    BufferError: If DLPack cannot describe the tensor. For PyTorch that is a sparse, nested,
        quantized or fake tensor, one with a conjugate or negative bit, one whose storage
        has shrunk, or `float8` on a version that cannot export it. Some of these raise
        PyTorch's own exception, with the cause as a note.
    UsageError: If the producer's description is not valid, or is of another kind of device.
    Unavailable: If the tensor is of PyTorch before 2.4.

Example:
    ::

        view = tenure.from_dlpack(numpy.arange(6).reshape(2, 3))
        print(view[:, 1].strides)
)doc";

constexpr const char* dlpack = R"doc(
Exports the tensor as a DLPack capsule, by the array API's protocol.

Keyword Args:
    stream: The consumer's stream, which then waits for the work that has used the tensor.
        `None` and 1 are the default stream, and -1 asks for no ordering.
    max_version: The latest version of DLPack that the consumer knows. Without it the
        capsule has the legacy form, which cannot describe a read-only tensor.
    dl_device: The device to export to, as DLPack's type and id. Another device than the
        tensor's needs a copy, which waits.
    copy: `True` always copies, `False` never does, and `None` copies only if it must.

Raises:
    BufferError: If the capsule cannot describe the tensor, `dl_device` does not exist, or a
        copy is needed and `copy` is `False`.
    UsageError: If `stream` is not valid for the tensor's place.
)doc";

constexpr const char* array = R"doc(
Waits for the work that uses the tensor, and returns a NumPy view of it.

NumPy calls this in `numpy.asarray`, and passes its own `dtype` and `copy`.

Raises:
    TypeError: If the host cannot reach the memory, or NumPy has no such dtype. Use
        `Stream.download` for a GPU's memory.
)doc";

constexpr const char* dlpack_device = R"doc(
Returns DLPack's device type and id for the tensor's place.

Raises nothing.
)doc";

constexpr const char* current_stream = R"doc(
Returns the stream on which a tensor's library now queues its work.

For PyTorch and CuPy that is the current stream of the tensor's device. For Numba it is the
array's own stream. For a library that has no current stream, such as JAX, it is the default
stream.

While a green context is current, by PyTorch's `GreenContext.set_context()`, PyTorch's
default stream is another than Tenure's. Work on that context's own `Stream()` instead.

Raises:
    UsageError: If the tensor is of PyTorch or Tenure, and is in host memory.
    TypeError: If it is any other library's tensor in host memory.

Example:
    ::

        stream.fill(y, 1.0)
        tenure.current_stream(y).wait(stream)  # The library's later work sees the fill.
)doc";

constexpr const char* empty_like = R"doc(
Returns an uninitialised, row-major tensor of the same library and device as `tensor`.

The memory is from that library's own allocator: PyTorch's, CuPy's or NumPy's.

Keyword Args:
    shape: The result's shape, by default that of `tensor`.
    dtype: The result's dtype, by default that of `tensor`.

Raises:
    UsageError: If the shape or the dtype is not valid.
    TypeError: If the library offers no allocator.
    MemoryError: If the library has no memory left. It may raise its own exception instead.
)doc";

}  // namespace tenure::python::doc
