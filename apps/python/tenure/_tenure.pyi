from collections.abc import Buffer, Mapping, Sequence
from types import EllipsisType
from typing import Any, ClassVar, Protocol, Self, SupportsIndex, final, overload

from typing_extensions import CapsuleType

__version__: str

class _Producer(Protocol):
    def __dlpack__(self) -> Any: ...

type _Memory = _Producer | CapsuleType
type _Dims = SupportsIndex | Sequence[SupportsIndex]
# A name such as "float32", or a dtype of NumPy, CuPy, JAX or PyTorch.
type _DType = object
type _Index = SupportsIndex | slice | EllipsisType | None
type _Value = complex | Buffer
type _Retained = _Memory | Handle | Sequence[_Memory | Handle] | None

class Error(RuntimeError): ...
class UsageError(Error, ValueError): ...
class OutOfMemory(Error, MemoryError): ...
class Unavailable(Error): ...

class DeviceError(Error):
    code: int
    """The driver's own: a CUresult."""

class CompileError(Error): ...

class Handle:
    """Anything but a tensor that work can retain."""

@final
class Tensor:
    """A strided view of memory, which it keeps alive."""

    __dlpack_c_exchange_api__: ClassVar[CapsuleType]
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
    @property
    def dtype(self) -> str: ...
    @property
    def place(self) -> str:
        """One of "host", "pinned", "cuda:0" and "managed:0"."""
    @property
    def device(self) -> Device: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def address(self) -> int:
        """Of the first element. It keeps nothing alive."""
    @property
    def is_contiguous(self) -> bool: ...
    @property
    def is_read_only(self) -> bool: ...
    def __len__(self) -> int: ...
    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Tensor: ...
    def permute(self, *axes: _Dims) -> Tensor: ...
    def reshape(self, *shape: _Dims) -> Tensor:
        """Never copies: raises UsageError instead."""
    def broadcast(self, *shape: _Dims) -> Tensor:
        """Read-only if elements repeat."""
    def squeeze(self, axis: int | None = None) -> Tensor: ...
    def unsqueeze(self, axis: int) -> Tensor: ...
    def reinterpret(self, dtype: _DType) -> Tensor: ...
    def as_read_only(self) -> Tensor: ...
    def expect(
        self,
        *,
        dtype: _DType = None,
        shape: _Dims | None = None,
        place: Device | str | None = None,
        contiguous: bool = False,
        writable: bool = False,
        name: str = "tensor",
    ) -> Self:
        """Raises UsageError with every difference. An extent of -1 matches any."""
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

class Device(Handle):
    @staticmethod
    def cuda(ordinal: int = 0) -> Device: ...
    @staticmethod
    def host() -> Device: ...
    @staticmethod
    def cuda_count() -> int: ...
    @property
    def place(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def architecture(self) -> int:
        """90 for compute capability 9.0."""
    @property
    def multiprocessors(self) -> int: ...
    @property
    def memory_bytes(self) -> int: ...
    def create_stream(self, *, priority: int = 0) -> Stream: ...
    def empty(self, shape: _Dims, dtype: _DType, *, pinned: bool = False) -> Tensor:
        """Uninitialised memory that any stream can use at once."""

class Event(Handle):
    def done(self) -> bool: ...
    def synchronize(self) -> None: ...
    def since(self, start: Event) -> float:
        """In seconds. Both must be timed and done."""

class Stream(Handle):
    """An in-order queue. It takes any library's tensors, and keeps them until its work has run."""

    @staticmethod
    def borrow(device: Device, stream: object) -> Stream:
        """From a handle, or a stream of PyTorch, CuPy or cuda.core, which the result holds."""
    @property
    def device(self) -> Device: ...
    def native(self) -> int:
        """The CUstream. Once it is out, each enqueue also records an event."""
    def __cuda_stream__(self) -> tuple[int, int]: ...
    def empty(self, shape: _Dims, dtype: _DType) -> Tensor: ...
    def contiguous(self, tensor: _Memory) -> Tensor: ...
    def copy(self, to: _Memory, source: _Memory, /) -> None: ...
    def fill(self, to: _Memory, value: _Value, /) -> None: ...
    @overload
    def launch(self, executable: Executable, /) -> None: ...
    @overload
    def launch(
        self,
        kernel: Kernel,
        grid: _Dims,
        block: _Dims,
        /,
        *arguments: _Memory | _Value | Argument | None,
        shared_bytes: int = 0,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
        retain: _Retained = None,
    ) -> None:
        """A bare number needs a kernel with a signature. A sized scalar does not."""
    def capture(self) -> Capture:
        """In the `with` block, work goes into a graph instead of running."""
    def is_capturing(self) -> bool: ...
    def retain(self, objects: _Retained) -> None: ...
    def record(self, *, timed: bool = False) -> Event: ...
    def wait(self, other: Event | Stream) -> None: ...
    def done(self) -> bool: ...
    def synchronize(self) -> None: ...

class Kernel(Handle):
    @property
    def name(self) -> str: ...
    @property
    def device(self) -> Device: ...
    def typed(self, signature: str) -> Kernel:
        """With a signature such as "float, const float*, Strided<float, 2>, int"."""

class Code(Handle):
    def kernel(self, name: str, signature: str | None = None) -> Kernel: ...
    @property
    def log(self) -> str: ...
    def __bytes__(self) -> bytes: ...

class Capture:
    """An exception in its `with` block discards the work."""

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...
    @property
    def graph(self) -> Graph: ...

class Graph(Handle):
    def instantiate(self) -> Executable: ...
    def to_dot(self) -> str: ...

class Executable(Handle):
    def upload(self, stream: Stream) -> None:
        """Does the first replay's set-up ahead of time."""
    def update(self, graph: Graph) -> None:
        """Takes all arguments from a graph of the same shape, and lets go of the old ones."""

class Argument:
    """The result of `strided`, `address_of` or `unmanaged`."""

def compile(
    source: str,
    target: Device | str | tuple[Device, str],
    *,
    filename: str = "source.cu",
    names: Sequence[str] = (),
    defines: Sequence[str] = (),
    include_paths: Sequence[str] = (),
    headers: Mapping[str, str] = {},
    standard: str = "",
    precompile_headers: bool = False,
    debug: bool = False,
    line_info: bool = False,
    optimize: bool | None = None,
    fast_math: bool = False,
    fma: bool = True,
    max_registers: int = 0,
    flags: Sequence[str] = (),
    cache: bool = True,
) -> Code:
    """CUDA C++ to a cubin. The options are those of CompileOptions in C++."""

def from_dlpack(tensor: _Memory, /, *, consumer: Stream | None = None) -> Tensor:
    """A view that any stream can use. Give `consumer` if that one is being captured."""

def current_stream(tensor: _Producer) -> Stream:
    """The current stream of the tensor's library, which must have DLPack's C exchange table."""

def empty_like[T: _Producer](tensor: T, *, shape: _Dims | None = None, dtype: _DType = None) -> T:
    """A row-major tensor from the allocator of the tensor's own library."""

def strided(tensor: _Memory) -> Argument: ...
def address_of(tensor: _Memory) -> Argument: ...
def unmanaged(address: int) -> Argument: ...
def synchronize() -> None: ...
def collect() -> None: ...
def pending_bytes() -> int: ...
def set_pending_budget(budget: int | None, /) -> int | None:
    """None turns it off. Returns the previous budget."""
