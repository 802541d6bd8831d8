/// The docstrings of tensor.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* tensor = R"doc(
A strided view of memory, which keeps that memory alive.

Get a tensor from `Stream.empty`, `Device.empty`, `Stream.upload`, `from_dlpack` or
`from_address`. You may drop it while work still uses it. A tensor has no arithmetic. It has
NumPy's basic indexing, with integers, slices, `...` and `None`. Indexing and the other
views never copy, and negative axes and indices count from the end.

Other libraries take a tensor without a copy:

- By DLPack, as in `torch.from_dlpack(t)`. The consumer's stream waits for the work that has
  used the tensor; for host memory, the caller waits. That stream must outlive the
  consumer's tensor, which Tenure ensures for CuPy. DLPack's C exchange table uses the
  default stream.
- By `__cuda_array_interface__`, as in `cupy.asarray(t)` or `numba.cuda.as_cuda_array(t)`.
  That protocol names no consumer. So the default stream and the current streams of PyTorch
  and CuPy wait, and the memory outlives the work on them.
- By `numpy.asarray(t)`, if the host can reach the memory.

The memory outlives the work on the stream that was current in `torch.from_dlpack(t)`, but
PyTorch ignores `record_stream` for it. After using PyTorch's tensor on another stream, call
`tenure.Stream.borrow(device, other).retain(t)`.

Example:
    ::

        matrix = stream.empty((4, 6), "float32")
        stream.fill(matrix, 0.0)
        stream.fill(matrix[:, ::2], 1.0)
        print(stream.download(matrix.permute(1, 0)))
)doc";

constexpr const char* getitem = R"doc(
Returns a view by NumPy's basic indexing: integers, slices, `...` and `None`.

Raises:
    IndexError: If an index is outside its axis, or there are too many indices.
    UsageError: If a view of packed elements, such as fp4, would not begin on a byte.
)doc";

constexpr const char* permute = R"doc(
Returns a view with the axes in the given order, as in `permute(1, 0)`.

Raises:
    UsageError: If the arguments do not name each axis once.
)doc";

constexpr const char* reshape = R"doc(
Returns a view with another shape, as in `reshape(2, 3)` or `reshape((2, -1))`.

One extent may be -1, and is then worked out from the others.

Raises:
    UsageError: If the number of elements differs, or the shape would need a copy. Call
        `Stream.contiguous` first.
)doc";

constexpr const char* broadcast = R"doc(
Returns a view that is broadcast to a shape by NumPy's rules.

The view is read-only if elements repeat.

Raises:
    UsageError: If the tensor cannot be broadcast to that shape.
)doc";

constexpr const char* squeeze = R"doc(
Returns a view without `axis`, or by default without any axis of one element.

Raises:
    UsageError: If `axis` is out of range, or does not have exactly one element.
)doc";

constexpr const char* unsqueeze = R"doc(
Returns a view with a new axis of one element, at position `axis`.

Raises:
    UsageError: If `axis` is out of range, or the view would have more than 64 axes.
)doc";

constexpr const char* reinterpret = R"doc(
Returns a view of the same bytes as another dtype.

If the element size changes, the last axis grows or shrinks.

Raises:
    UsageError: If the dtype is unknown, or the layout does not divide into its elements.
)doc";

constexpr const char* as_read_only = R"doc(
Returns a view that copies, fills and kernels of known types refuse to write.

Raises nothing.
)doc";

constexpr const char* expect = R"doc(
Checks the tensor against what a function needs, and returns the tensor.

Keyword Args:
    dtype: The dtype that the tensor must have.
    shape: The shape that it must have. An extent of -1 matches any.
    place: The place where its memory must be.
    contiguous: Whether it must be row-major, with no gaps.
    writable: Whether a read-only tensor is refused.
    name: What the error message calls the tensor.

Raises:
    UsageError: If the tensor differs. The message lists every difference.

Example:
    ::

        points = stream.empty((8, 3), "float32")
        points.expect(dtype="float32", shape=(-1, 3), place=device, name="points")
)doc";

}  // namespace tenure::python::doc
