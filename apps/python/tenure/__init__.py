"""GPU tensors, streams and kernels that live until their last use has finished.

Tenure compiles CUDA C++ and launches it on the tensors of PyTorch, CuPy, JAX, Numba and
NumPy. It checks each argument, and keeps each tensor's memory until the work that uses it
has finished. Start with `compile`, `Kernel.launch`, `Stream` and `Tensor`.

The whole package shares these conventions:

- A tensor argument is a `Tensor`, any DLPack producer or capsule, or an object with
  `__cuda_array_interface__`, unless the signature says `Tensor`.
- A dtype is a name such as `"float32"`, or a dtype of NumPy, CuPy, JAX or PyTorch.
- A shape, a grid or a block is an integer or a sequence of integers. Strides are in
  elements.
- A place says where memory is: `"host"`, `"pinned"`, `"cuda:0"` or `"managed:0"`. A
  `Device` stands for the place of its own memory.
- A native handle, such as a `CUstream`, is an `int`.
- A record of results, such as `DeviceProperties`, is a namespace, which `vars()` turns into
  a dict.
- A call releases the GIL while it queues work or waits.
- In signatures, `_Memory` and `_Producer` stand for such tensors, `_Dims` for a shape,
  `_Device` for a `Device` or the device of PyTorch or CuPy, and `_Argument` and `_Retained`
  for the arguments and the `retain` of `Stream.launch`.
- `Error` lists the exceptions that any call can raise.

Example:
    ::

        kernel = tenure.compile(source, x.device).kernel("saxpy")
        kernel.launch(*tenure.cover(n, 256), 2.0, x, y, n)  # x and y are PyTorch's.
"""

from . import _foreign_waits as _foreign_waits
from . import _launch as _launch
from . import _sharing as _sharing
from ._arguments import Argument as Argument
from ._arguments import address_of as address_of
from ._arguments import as_is as as_is
from ._arguments import cover as cover
from ._arguments import reads as reads
from ._arguments import strided as strided
from ._arguments import unmanaged as unmanaged
from ._arguments import writes as writes
from ._tenure import *  # noqa: F403
from ._tenure import __version__ as __version__
