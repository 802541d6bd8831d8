# Written by `./dev stubs`. To change it, edit the bindings or apps/python/stubs.
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from types import EllipsisType
from typing import Any, ClassVar, Literal, Protocol, Self, SupportsIndex, overload

from typing_extensions import CapsuleType

from ._arguments import Argument

class _DLPackProducer(Protocol):
    def __dlpack__(self) -> Any: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int | None: ...

class _CuPyDevice(Protocol):
    @property
    def id(self) -> int: ...

type _Producer = _DLPackProducer | _CudaArray
type _Memory = _Producer | CapsuleType
type _Dims = SupportsIndex | Sequence[SupportsIndex]
type _DType = object
type _Index = SupportsIndex | slice | EllipsisType | None
type _Value = complex | Buffer
type _Use = _Memory | Handle | Argument
type _Retained = _Use | Sequence[_Use] | None
type _Argument = _Memory | _Value | Argument | Condition | TensorMap | None
type _Device = Device | _TorchDevice | _CuPyDevice
type _Place = _Device | str
type _Target = _Device | str | tuple[_Device, str]
type _Path = str | bytes | PathLike[str] | PathLike[bytes]
type _Contents = str | Buffer | PathLike[str] | PathLike[bytes]
type _Handler = Callable[[BaseException], object]
type _Reduction = Literal["sum", "product", "min", "max", "average"]
type _Advice = Literal[
    "read_mostly",
    "not_read_mostly",
    "preferred_location",
    "no_preferred_location",
    "accessed_by",
    "not_accessed_by",
]
type _NodeType = Literal[
    "kernel",
    "copy",
    "fill",
    "call",
    "record",
    "wait",
    "empty",
    "child",
    "allocate",
    "free",
    "conditional",
    "other",
]
__version__: str

class Error(RuntimeError):
    """
    The base of Tenure's errors. The message names the operation, the cause and the fix.
    """

class UsageError(Error, ValueError):
    """The call was wrong. It was refused before anything changed."""

class OutOfMemory(Error, MemoryError):
    """An allocation failed, even after all that could be reclaimed was."""

class Unavailable(Error):
    """
    A plugin, driver, library or device that the call needs is not on this machine.
    """

class DeviceError(Error):
    """
    The driver refused a call, or earlier work failed. `code` is its CUresult.
    """

    code: int

class CompileError(Error):
    """
    The source is wrong, or does not link. The message gives the first cause.
    """

class PluginError(Error):
    """A plugin could not be loaded."""

class Tensor:
    """A strided view of memory, which it keeps alive."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def place(self) -> str: ...
    @property
    def device(self) -> Device: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def is_contiguous(self) -> bool: ...
    @property
    def is_read_only(self) -> bool: ...
    def __len__(self) -> int: ...
    def __getitem__(self, key: _Index | tuple[_Index, ...] | None) -> Tensor: ...
    def permute(self, *args: _Dims) -> Tensor:
        """A view whose axis i is axis axes[i] of this."""

    def reshape(self, *args: _Dims) -> Tensor:
        """A view with another shape. It never copies, but raises UsageError."""

    def broadcast(self, *args: _Dims) -> Tensor:
        """A view by NumPy's rules. It is read-only if elements repeat."""

    def squeeze(self, axis: int | None = None) -> Tensor:
        """A view without an axis of one element, or without all of them."""

    def unsqueeze(self, axis: int) -> Tensor:
        """A view with a new axis of one element."""

    def reinterpret(self, dtype: _DType) -> Tensor:
        """The same bytes as another dtype. The last axis may grow or shrink."""

    def as_read_only(self) -> Tensor:
        """A view that work may not write."""

    def expect(
        self,
        *,
        dtype: _DType | None = None,
        shape: _Dims | None = None,
        place: Device | str | None = None,
        contiguous: bool = False,
        writable: bool = False,
        name: str = "tensor",
    ) -> Self:
        """
        Returns the tensor, or raises UsageError with every difference. An extent of -1 matches any.
        """

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __array__(self, dtype: _DType | None = None, copy: bool | None = None) -> Any:
        """
        The elements, once the work on them has finished, if the host can reach them.
        """

    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    __dlpack_c_exchange_api__: ClassVar[CapsuleType]

    def keep_alive(self, other: object) -> None:
        """
        Keeps `other`, which is any object, alive until this has been released.

        Raises UsageError if that would close a cycle of handles.
        """

    @property
    def label(self) -> str:
        """A name for snapshots and leak reports. Views share it."""

    @label.setter
    def label(self, label: str, /) -> None: ...
    def item(self) -> Any:
        """
        Waits for the work that uses the tensor, and gives its one element as a number.
        """

def from_dlpack(tensor: _Memory, /, *, consumer: Stream | None = None) -> Tensor:
    """
    A view of any DLPack producer, or of an object with `__cuda_array_interface__`.
    """

def current_stream(tensor: _Producer) -> Stream:
    """
    The current stream of the tensor's library, such as PyTorch or CuPy.

    For a library that has none, such as JAX, it is the default stream.
    """

def empty_like[T: _Producer](tensor: T, *, shape: _Dims | None = None, dtype: _DType = None) -> T:
    """A row-major tensor from the allocator of the tensor's own library."""

class Handle:
    """Anything but a tensor that work can retain."""

    def keep_alive(self, other: object) -> None:
        """
        Keeps `other`, which is any object, alive until this has been released.

        Raises UsageError if that would close a cycle of handles.
        """

    @property
    def label(self) -> str:
        """A name for snapshots and leak reports. Views share it."""

    @label.setter
    def label(self, arg: str, /) -> None: ...
    def native(self, kind: str | None = None) -> int:
        """
        The driver's handle, such as a CUstream. It stays Tenure's.

        With a `kind`, such as 'cuda.context' or 'cuda.library', that of what this depends on.
        Once a stream's is out, each enqueue also records an event.
        """

class Owned[T](Handle):
    """A handle to a Python object. See `own`."""

    @property
    def value(self) -> T:
        """The object."""

def own[T](value: T, release: Callable[[T], object] | None = None) -> Owned[T]:
    """
    Puts any object in the lifetime graph, so that work can retain it.

    `release(value)` runs once, on any thread, after the last handle and the last use. What it
    raises goes to the error handler.
    """

class Group(Handle):
    """A fixed set of objects that work retains at the cost of one."""

    def __init__(self, members: Iterable[object]) -> None:
        """From tensors, handles and any other objects."""

def set_error_handler(handler: _Handler | None) -> _Handler | None:
    """
    Sets the function that gets the exceptions of host calls and releases.

    It runs on any thread. None prints them. Returns the previous handler.
    """

class DeviceProperties:
    """A device's common figures. What the host lacks is zero or empty."""

    name: str
    pci_address: str
    architecture: int
    multiprocessors: int
    memory_bytes: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int
    l2_bytes: int
    warp_size: int
    max_block_threads: int
    threads_per_multiprocessor: int
    registers_per_multiprocessor: int
    most_urgent_priority: int
    integrated: bool
    has_cooperative_launch: bool
    has_clusters: bool
    driver_version: int

class Device(Handle):
    """A GPU, or the host."""

    @staticmethod
    def cuda(ordinal: int = 0) -> Device:
        """Raises Unavailable, with what to install, if there is no such GPU."""

    @staticmethod
    def host() -> Device:
        """
        Host memory, and streams that run copies, fills and host calls on threads.
        """

    @staticmethod
    def cuda_count() -> int:
        """Zero without a driver."""

    @property
    def place(self) -> str:
        """Where its own memory is: 'host' or 'cuda:0', say."""

    @property
    def name(self) -> str:
        """The model."""

    @property
    def architecture(self) -> int:
        """90 for compute capability 9.0."""

    @property
    def multiprocessors(self) -> int:
        """How many it has."""

    @property
    def memory_bytes(self) -> int:
        """All its memory, free or not."""

    @property
    def properties(self) -> DeviceProperties:
        """Its common figures. See also `attribute`."""

    def attribute(self, which: int) -> int:
        """Any CUdevice_attribute of a GPU, by its number."""

    def create_stream(self, *, priority: int = 0, ordered: bool = False) -> Stream:
        """
        A non-blocking stream. A lower priority is more urgent.

        Ordered streams wait for each other wherever their commands use the same memory.
        """

    def create_partitions(self, multiprocessors: Sequence[int]) -> list[Partition]:
        """
        Divides a GPU's multiprocessors into parts that share none, one for each count.

        The driver rounds a count up. A last count of zero takes the rest.
        """

    def create_event(self, *, timed: bool = False) -> Event:
        """
        An event to record later. `timed` is needed for `Event.since`, and is dearer.
        """

    def empty(self, shape: _Dims, dtype: _DType, *, pinned: bool = False) -> Tensor:
        """Uninitialised memory that any stream can use at once."""

    def memory(self) -> MemoryResource:
        """The default resource. On a GPU it is a stream-ordered pool."""

    def pinned_memory(self) -> MemoryResource:
        """
        Pooled host memory that this device can reach, and copy without blocking.
        """

    def plain_memory(self) -> MemoryResource:
        """
        One cuMemAlloc for each tensor, which is freed when the device is idle.
        """

    def managed_memory(self) -> MemoryResource:
        """Memory that migrates between the host and devices. See `advise`."""

    def shareable_memory(self) -> MemoryResource:
        """
        Memory that other processes can map, so that its tensors cross multiprocessing's queues.
        """

    def create_pool(
        self,
        *,
        release_threshold_bytes: int | None = None,
        max_bytes: int | None = None,
        reuse: bool = True,
    ) -> MemoryResource:
        """
        A stream-ordered pool with statistics and limits of its own.

        It gives unused memory back while it holds more than the threshold. Without one, and
        with `reuse`, a stream keeps what it drops for its next allocations.
        """

    def create_virtual_memory(self, capacity: int) -> MemoryResource:
        """
        A resource whose tensors can each `grow` in place, up to `capacity` bytes.
        """

    def free_bytes(self) -> int:
        """Memory that nobody holds now. What a pool keeps in reserve is held."""

    def can_reach(self, place: _Place) -> bool:
        """Whether work on this device can address memory there."""

    def can_access_peer(self, peer: Device) -> bool:
        """Whether `enable_peer_access` is possible."""

    def enable_peer_access(self, peer: Device) -> None:
        """
        Lets this device's kernels reach the memory of `peer`, for good. It is one-way.
        """

    def load(self, image: _Contents) -> Library:
        """Loads a cubin, a fatbin or PTX, from its contents or a pathlib.Path."""

class Partition(Handle):
    """Some of a GPU's multiprocessors: a green context."""

    @property
    def multiprocessors(self) -> int:
        """How many it has."""

    def create_stream(self, *, priority: int = 0, ordered: bool = False) -> Stream:
        """A stream of the device whose kernels run only here."""

class CoreDumpSettings:
    """
    When and where the driver dumps a GPU's state. See `set_core_dump_settings`.
    """

    on_exception: bool
    on_user_trigger: bool
    file: str
    pipe: str
    flags: int

def core_dump_settings(device: _Device | None = None) -> CoreDumpSettings:
    """Those of one GPU or, without one, those of the process."""

def set_core_dump_settings(
    device: _Device | None = None,
    *,
    on_exception: bool | None = None,
    on_user_trigger: bool | None = None,
    file: _Path | None = None,
    pipe: _Path | None = None,
    flags: int | None = None,
) -> None:
    """
    Changes the settings that are given, for one GPU or for those that are opened later.

    A dump goes to `file` when a kernel faults, with `on_exception`, or when `pipe` is written
    to, with `on_user_trigger`. The driver takes a `file` that begins with '|' for a command.
    `flags` are CUCoredumpGenerationFlags.
    """

class Event(Handle):
    """A point in a stream. One that was never recorded counts as done."""

    @staticmethod
    def borrow(device: Device, event: object) -> Event:
        """From a CUevent that stays its owner's, or an event of PyTorch or CuPy."""

    @staticmethod
    def adopt(device: Device, native: int) -> Event:
        """Takes a CUevent over, also if this raises."""

    def done(self) -> bool:
        """Whether the work before it has finished. Does not wait."""

    def since(self, start: Event) -> float:
        """The seconds from `start`. Both must be timed and done."""

    def synchronize(self) -> None:
        """
        Waits for it, then releases whatever has finished. Ctrl-C ends the wait.
        """

class ForeignWork:
    """The context manager of `Stream.enqueue`."""

    def __enter__(self) -> int: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...

class Stream(Handle):
    """
    An in-order queue. It takes any library's tensors, and keeps them until its work has run.
    """

    @staticmethod
    def borrow(device: Device, stream: object) -> Stream:
        """
        From a handle, or a stream of PyTorch, CuPy or cuda.core, which the result holds.
        """

    @staticmethod
    def adopt(device: Device, native: int) -> Stream:
        """Takes a CUstream over, also if this raises."""

    @property
    def device(self) -> Device:
        """Where its work runs."""

    def __cuda_stream__(self) -> tuple[int, int]: ...
    def is_capturing(self) -> bool:
        """
        Whether its work goes into a graph now, by Tenure's capture or another library's.
        """

    def done(self) -> bool:
        """Whether all its work has finished. Does not wait."""

    def contiguous(self, tensor: _Memory) -> Tensor:
        """The tensor itself if it is contiguous, and otherwise a row-major copy."""

    def copy(self, to: _Memory, source: _Memory, *, retain: _Retained | None = None) -> None:
        """Copies between tensors of one shape and dtype, with any strides."""

    def fill(self, to: _Memory, value: _Value, *, retain: _Retained | None = None) -> None:
        """Sets every element to a number, a sized scalar or bytes."""

    def call(self, function: Callable[[], object], *, retain: _Retained | None = None) -> None:
        """
        Runs `function()` on another thread, in the stream's order.

        It must not use a GPU or wait for a stream. What it raises goes to the error handler.
        """

    def enqueue(self, *uses: _Use) -> ForeignWork:
        """
        Lends the CUstream to another library: `with stream.enqueue(x, y) as native:`.

        The work that is queued in the block waits until `uses` are ready, and retains them.
        """

    def retain(self, objects: _Retained) -> None:
        """Keeps tensors or handles alive until the work so far has finished."""

    def mark_ready(self, tensor: Tensor) -> None:
        """
        Makes the tensor's first use on any other stream wait for this one's work so far.
        """

    def record(self, event: Event | None = None, *, timed: bool = False) -> Event:
        """Records `event`, or a new one, and returns it."""

    @overload
    def wait(self, other: Event) -> None:
        """
        Later work waits for an event, or for a stream's work so far. The host does not.
        """

    @overload
    def wait(self, other: Stream) -> None: ...
    def synchronize(self) -> None:
        """
        Waits for its work, then releases whatever has finished. Ctrl-C ends the wait.
        """

    def batch(self, *, exclusive: bool = False, parallel: bool = False) -> Batch:
        """
        In the `with` block, launches, copies, fills and `invoke` calls go to the driver in runs.

        A run that recurs is replayed as a graph. A stream that another library can see needs
        `exclusive`: a promise that nothing else enqueues there during the block. With
        `parallel`, commands that do not write each other's memory may run together.
        """

    def batch_statistics(self) -> BatchStatistics:
        """
        Of all its batches so far. Commands count once they have been submitted.
        """

    def empty(self, shape: _Dims, dtype: _DType, *, memory: MemoryResource | None = None) -> Tensor:
        """
        Uninitialised memory in this stream's order, by default from the device's pool.
        """

    def prefetch(self, tensor: _Memory, to: _Place | None = None) -> None:
        """
        Moves the pages of managed memory to a place, by default this stream's device.
        """

    def upload(self, values: object, dtype: _DType | None = None) -> Tensor:
        """
        A new tensor with the elements of anything that `numpy.asarray` takes.

        The values may change as soon as this returns.
        """

    def download(self, tensor: _Memory) -> Any:
        """
        Waits for the stream's work so far, and gives any library's tensor as a NumPy array.
        """

    @overload
    def launch(self, executable: Executable, /) -> None: ...
    @overload
    def launch(
        self,
        kernel: Kernel,
        grid: _Dims,
        block: _Dims,
        /,
        *arguments: _Argument,
        shared_bytes: int = 0,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
        retain: _Retained = None,
    ) -> None:
        """
        Queues a kernel, and keeps its arguments alive until it has run.

        launch(executable) replays a graph.
        """

    def capture(self, *, reuse_memory: bool = False) -> Capture:
        """
        In the `with` block, the stream's work goes into a graph instead of running.

        With `reuse_memory`, what the block allocates and drops serves its later allocations.
        """

    def invoke(self, function: Callable[..., object], *arguments: object) -> None:
        """
        Queues a library's call as if it were a kernel: `function(native_stream, *arguments)`.

        The function must only queue work on that stream, and the work must depend only on the
        arguments, because a batch may skip a call or repeat one. So it may have no closure and no
        default values. Arguments are tensors, which count as written unless wrapped in `reads`;
        an `Owned`, which arrives as its value; and numbers, strings, None and tuples of those.
        """

def synchronize() -> None:
    """
    Waits for every stream's work, then releases all that waited. Ctrl-C ends the wait.
    """

def wait_until_unused(handle: Tensor | Handle) -> None:
    """
    Waits for the work so far that uses this tensor or handle, also through a graph.
    """

def wait_until_ready(handle: Tensor | Handle) -> None:
    """Waits for the work that allocates or produces this tensor or handle."""

def collect() -> None:
    """
    Releases whatever has finished, without waiting. Tenure does so by itself, soon.
    """

def pending_bytes() -> int:
    """The bytes that have no handle left, and wait only for work."""

def set_pending_budget(budget: int | None) -> int | None:
    """
    Sets how many bytes may be pending on a device before work that brings more waits.

    None turns it off. Returns the previous budget.
    """

class BatchStatistics:
    """
    How many batched commands were replayed as they were, patched first, or launched directly,
    how many executables were built, and how often an invoked function was captured.
    """

    replayed: int
    patched: int
    direct: int
    built: int
    captured: int
    why_direct: DirectCauses

class DirectCauses:
    """Why batched commands were launched directly."""

    exposed_stream: int
    short_run: int
    new_run: int
    enqueued: int
    not_captured: int
    unsuitable: int
    batching_off: int

class Batch:
    """
    The context manager of `Stream.batch`. An exception in its block still submits the work.
    """

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...

class ExportedMemory:
    """
    A file descriptor for a whole allocation, its size, and the offset of the tensor in it.
    """

    descriptor: Owned[int]
    bytes: int
    offset: int

def export_memory(tensor: Tensor) -> ExportedMemory:
    """
    Waits for the work so far on a tensor of `shareable_memory`, and names it for another process.

    `descriptor.value` is open for as long as `descriptor` lives.
    """

def import_memory(
    device: Device,
    descriptor: int,
    bytes: int,
    *,
    shape: _Dims | None = None,
    dtype: _DType = "uint8",
    strides: _Dims | None = None,
    offset: int = 0,
) -> Tensor:
    """
    Maps another process's allocation. Without a shape, the tensor is all of it from `offset`.

    The descriptor stays yours, and may be closed at once.
    """

class MemoryStatistics:
    """
    The bytes that a resource has given out, holds from the system, and has held at most.
    """

    used_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int

class MemoryResource(Handle):
    """A source of memory. It outlives its tensors."""

    @property
    def place(self) -> str:
        """Where its memory is, as `Tensor.place`."""

    def empty(self, shape: _Dims, dtype: _DType) -> Tensor:
        """Uninitialised memory that any stream can use at once."""

    def grow(self, tensor: Tensor, shape: _Dims) -> Tensor:
        """
        A tensor of `shape` at the same address, for virtual memory.

        `tensor` must begin an allocation of this resource. Its bytes and views stay valid.
        """

    def statistics(self) -> MemoryStatistics:
        """Zeros if the resource keeps none."""

    def trim(self, keep: int = 0) -> None:
        """
        Returns unused memory to the system, keeping up to `keep` bytes in all.
        """

def advise(tensor: _Memory, advice: _Advice, place: _Place | None = None) -> None:
    """
    Gives a hint for managed memory, which changes speed and never results.

    It is 'read_mostly', 'preferred_location' or 'accessed_by', or undoes one: 'not_read_mostly',
    'no_preferred_location' or 'not_accessed_by'. The place is the host if left out.
    """

def from_address(
    address: int,
    shape: _Dims,
    dtype: _DType,
    *,
    place: _Place,
    owner: object | None,
    strides: _Dims | None = None,
    read_only: bool = False,
) -> Tensor:
    """
    A tensor over memory that `owner`, which is any object, keeps valid.

    Nothing checks the address or the place. Strides are in elements.
    """

def check_races(on: bool = True) -> bool:
    """
    Turns the check on or off, as TENURE_CHECK=1 does, and returns whether it was on.

    It reports to the error handler each race between streams.
    """

class Kernel(Handle):
    """A loaded __global__ function."""

    @property
    def name(self) -> str:
        """Its symbol."""

    @property
    def device(self) -> Device:
        """Where it is loaded."""

    def typed(self, signature: str) -> Kernel:
        """
        With a signature such as 'float, const float*, Strided<float, 2>, int'.
        """

    def strict(self) -> Kernel:
        """Typed with its inferred signature, which its launches follow anyway."""

    @staticmethod
    def borrow(device: Device, function: int, *, owner: object | None = None) -> Kernel:
        """
        Uses a CUfunction whose code `owner`, which is any object, keeps loaded.
        """

    @property
    def signature(self) -> str | None:
        """Its parameters, with dtypes' names, if it is typed."""

    @property
    def inferred_signature(self) -> str | None:
        """
        Its parameters as its source has them, if Tenure compiled it from CUDA C++.
        """

    def attributes(self) -> KernelAttributes:
        """Its registers, and its local, shared and constant memory."""

    def blocks_per_multiprocessor(self, block_threads: int, shared_bytes: int = 0) -> int:
        """
        How many such blocks one multiprocessor runs at once. Zero if none can run.
        """

    def full_occupancy(self, shared_bytes: int = 0) -> tuple[int, int]:
        """
        (grid, block): the block with the highest occupancy, and the least grid that fills the GPU.
        """

    def launch(
        self,
        grid: _Dims,
        block: _Dims,
        /,
        *arguments: _Argument,
        shared_bytes: int = 0,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
        retain: _Retained = None,
    ) -> None:
        """
        As `Stream.launch`, on the current stream of PyTorch or CuPy. torch.compile can trace it.
        """
    _tracing_key: str | None

class Code(Handle):
    """
    Compiled code, which can be pickled. What is loaded from it does not need it to stay.
    """

    @staticmethod
    def from_bytes(image: str | Buffer, device: _Device | None = None) -> Code:
        """
        Copies a cubin, PTX, LTO-IR, fatbin, object or archive. It loads on `device`.
        """

    @staticmethod
    def from_file(path: _Path, device: _Device | None = None) -> Code:
        """Reads what `save` or nvcc wrote."""

    def save(self, path: _Path) -> None:
        """
        Writes `bytes(code)`. If that fails, a file that was there is unchanged.
        """

    @property
    def format(self) -> Literal["cubin", "ptx", "ltoir", "fatbin", "object", "archive"]:
        """'cubin', 'ptx', 'ltoir', 'fatbin', 'object' or 'archive'."""

    @property
    def log(self) -> str:
        """The compiler's warnings, also after a cache hit."""

    def symbol(self, name: str) -> str:
        """
        The symbol for one of the option `names`. Any other name is its own symbol.
        """

    def kernel_names(self) -> list[str]:
        """The kernels' symbols, sorted. For a cubin or PTX this needs no GPU."""

    def __bytes__(self) -> bytes: ...
    def library(self, device: _Device | None = None) -> Library:
        """
        Loads it, once for each device: by default the one that it was compiled or read for.
        """

    def kernel(self, name: str, signature: str | None = None) -> Kernel:
        """
        A kernel, which keeps its code loaded.

        Launches check each argument against the source, or against a signature such as
        'float, const float*, int'.
        """

    def variable(self, name: str, dtype: _DType = "uint8") -> Tensor:
        """
        A __device__, __constant__ or __managed__ variable, as a tensor of one axis.
        """

class CacheOptions:
    """See `set_cache_options`."""

    enabled: bool
    folder: str
    disk_bytes: int
    memory_bytes: int

class CacheStatistics:
    """
    This process's hits and misses, and the entries and bytes on disk.

    `problem` says why the folder cannot be used, and is empty if it can.
    """

    memory_hits: int
    disk_hits: int
    misses: int
    uncacheable: int
    entries: int
    bytes: int
    problem: str

def cache_options() -> CacheOptions:
    """The compile cache's options, with the folder filled in."""

def set_cache_options(
    *,
    enabled: bool | None = None,
    folder: _Path | None = None,
    disk_bytes: int | None = None,
    memory_bytes: int | None = None,
) -> None:
    """
    Changes the options that are given, and empties the cache's level in memory.

    A size of zero turns that level off, and an empty folder is the default one.
    """

def cache_statistics() -> CacheStatistics:
    """What the compile cache has done and holds."""

def clear_cache() -> None:
    """
    Removes every entry of the compile cache, in memory and on disk, and no other file.
    """

def compile(
    source: _Contents,
    target: _Target,
    *,
    language: Literal["cuda", "nvvm", "ptx"] | None = None,
    filename: _Path | None = None,
    format: Literal["cubin", "ptx", "ltoir"] = "cubin",
    relocatable: bool = False,
    names: Sequence[str] = (),
    defines: Sequence[str] | Mapping[str, object] = (),
    include_paths: Sequence[_Path] = (),
    headers: Mapping[str, str] = {},
    standard: str = "",
    precompile_headers: bool = False,
    debug: bool = False,
    line_info: bool = False,
    optimize: bool | None = None,
    fast_math: bool = False,
    fma: bool = True,
    max_registers: int = 0,
    early_start: bool = False,
    flags: Sequence[str] = (),
    cache: bool = True,
) -> Code:
    """
    Compiles CUDA C++, NVVM IR or PTX to a cubin, PTX or LTO-IR.

    source: text or bytes in `language` ('cuda', 'nvvm' or 'ptx'), or a pathlib.Path.
    target: a Device or torch.device, a name such as 'sm_90', or a pair of both.
    filename: what messages call the source. Quoted includes are looked for beside it.
    format: 'cubin', 'ptx' or 'ltoir'. `relocatable` is for code that will be linked.
    names: templates to instantiate and C++ names to look up, such as 'reduce<256>'.
    defines: a dict, or a list of 'NAME' and 'NAME=value'.
    headers: the text of headers that are not on disk, by name.
    early_start: lets each kernel start while the one before it is ending.
    flags: passed to the compiler as they are.

    Raises CompileError for bad source, and UsageError for an option that has no effect.
    """

def link(
    inputs: Iterable[Code | PathLike[str] | PathLike[bytes]],
    target: _Target,
    *,
    format: Literal["cubin", "ptx"] = "cubin",
    debug: bool = False,
    line_info: bool = False,
    optimize: bool | None = None,
    fast_math: bool = False,
    fma: bool = True,
    max_registers: int = 0,
    flags: Sequence[str] = (),
    cache: bool = True,
) -> Code:
    """
    Joins relocatable code and files. All the LTO-IR is optimised as one program.

    The options are those of `compile`.
    """

class CompilerInfo:
    """
    A compiler's library. `problem` says why it is unusable, and is empty if it is usable.
    """

    name: str
    version: int
    path: str
    resources: list[str]
    problem: str

def compilers() -> list[CompilerInfo]:
    """Opens NVRTC, NVVM and nvJitLink, and describes each. It needs no GPU."""

class Library(Handle):
    """Code that is loaded on a device."""

    @staticmethod
    def borrow(device: Device, native: int) -> Library:
        """Uses a CUlibrary, which must outlive its kernels' work."""

    @staticmethod
    def adopt(device: Device, native: int) -> Library:
        """Takes a CUlibrary over, also if this raises."""

    def kernel(self, name: str, signature: str | None = None) -> Kernel:
        """
        A kernel, which keeps its code loaded.

        Launches check each argument against the source, or against a signature such as
        'float, const float*, int'.
        """

    def kernel_names(self) -> list[str]:
        """The kernels' symbols, sorted."""

    def variable(self, name: str, dtype: _DType = "uint8") -> Tensor:
        """
        A __device__, __constant__ or __managed__ variable, as a tensor of one axis.
        """

class KernelAttributes:
    """
    What the compiler made of a kernel. Registers and local bytes are for each thread.
    """

    registers: int
    local_bytes: int
    static_shared_bytes: int
    constant_bytes: int
    max_block_threads: int
    architecture: int

class TensorMap(Handle):
    """
    A descriptor for the Tensor Memory Accelerator, which keeps its tensor alive.

    Pass it for a `const __grid_constant__ CUtensorMap`, which is `byte[128]` in a signature.
    """

    def __init__(
        self,
        device: Device,
        tensor: _Memory,
        *,
        box: _Dims,
        steps: _Dims | None = None,
        swizzle_bytes: int = 0,
        l2_fetch_bytes: int = 0,
        fill_with_nan: bool = False,
    ) -> None:
        """`box` is the tile that one copy moves, in the tensor's order of axes."""

    @property
    def tensor(self) -> Tensor:
        """What it describes."""

class NodeChange:
    """
    Gives a node another operation of the same type. What it used before is let go.
    """

    def set_argument(self, index: int, value: _Argument | None) -> None:
        """
        Replaces one argument of a kernel. A bare number follows `node.kernel`'s signature.
        """

    def launch(
        self,
        kernel: Kernel,
        grid: _Dims,
        block: _Dims,
        *arguments: _Argument,
        shared_bytes: int = 0,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
        retain: _Retained = None,
    ) -> None:
        """A kernel, with the arguments and options of `Stream.launch`."""

    def copy(self, to: _Memory, source: _Memory, *, retain: _Retained | None = None) -> None:
        """A copy, as `Stream.copy`."""

    def fill(self, to: _Memory, value: _Value, *, retain: _Retained | None = None) -> None:
        """A fill, as `Stream.fill`."""

    def call(self, function: Callable[[], object], *, retain: _Retained | None = None) -> None:
        """A host call, as `Stream.call`."""

    def record(self, event: Event) -> None:
        """A record of an event, which work outside the graph can wait for."""

    def wait(self, event: Event) -> None:
        """A wait for an event's latest record."""

    def retain(self, objects: _Retained) -> None:
        """An empty node that keeps tensors or handles alive."""

class Node:
    """A node of a graph, which it keeps alive."""

    @property
    def type(self) -> _NodeType:
        """
        'kernel', 'copy', 'fill', 'call', 'record', 'wait', 'empty', 'child',
        'allocate', 'free', 'conditional' or, if another library added it, 'other'.
        """

    @property
    def graph(self) -> Graph:
        """The graph or body that it is in."""

    @property
    def kernel(self) -> Kernel | None:
        """None unless it is a launch that went through Tenure."""

    @property
    def label(self) -> str:
        """A name for `Graph.to_dot`."""

    @label.setter
    def label(self, arg: str, /) -> None: ...
    @property
    def body_count(self) -> int:
        """Zero unless it is a conditional."""

    def body(self, index: int = 0) -> Graph:
        """A conditional's body, to add nodes to."""

    def dependencies(self) -> list[Node]:
        """The nodes that it directly follows."""

    def dependents(self) -> list[Node]:
        """The nodes that directly follow it."""

    def add_dependency(self, earlier: Node) -> None:
        """
        Makes it follow `earlier`. Raises UsageError if that would close a cycle.
        """

    def remove_dependency(self, earlier: Node) -> None:
        """Removes an edge."""

    def change(self) -> NodeChange:
        """
        Changes what it does. Executables and clones that were made before keep what they had.
        """

    def remove(self) -> None:
        """Removes it and its edges, and lets go of its uses."""

    def native(self) -> int:
        """The CUgraphNode. It counts as giving out the graph's native handle."""

class Condition:
    """
    Decides a conditional node. Pass it to a kernel of the same graph, which takes a
    cudaGraphConditionalHandle (uint64 in a signature) and calls cudaGraphSetConditional.
    """

    def native(self) -> int:
        """The CUgraphConditionalHandle, for a struct."""

class GraphMemory:
    """
    Memory that exists between two nodes of a replay, for the graph's nodes alone.
    """

    @property
    def node(self) -> Node:
        """What allocates it."""

    @property
    def tensor(self) -> Tensor:
        """For the nodes between `node` and the one that frees it."""

class GraphPosition(Handle):
    """Where new nodes go: the end of a Graph, or what `Graph.after` gives."""

    def join(self) -> Node:
        """A node that only orders others."""

    def embed(self, child: Graph) -> Node:
        """A copy of `child` as it is now, as one node."""

    def allocate(self, shape: _Dims, dtype: _DType) -> GraphMemory:
        """A node that allocates memory, which this graph must also free."""

    def free(self, memory: GraphMemory) -> Node:
        """A node that frees what `allocate` gave."""

    def run_if(self, condition: Condition) -> Node:
        """A node that runs its `body()` if the condition is not zero."""

    def run_if_else(self, condition: Condition) -> Node:
        """
        A node that runs `body(0)` if the condition is not zero, and otherwise `body(1)`.
        """

    def run_while(self, condition: Condition) -> Node:
        """
        A node that runs its `body()` for as long as the condition is not zero.
        """

    def run_switch(self, condition: Condition, bodies: int) -> Node:
        """A node that runs the body that the condition numbers, if there is one."""

    def launch(
        self,
        kernel: Kernel,
        grid: _Dims,
        block: _Dims,
        *arguments: _Argument,
        shared_bytes: int = 0,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
        retain: _Retained = None,
    ) -> Node:
        """A kernel, with the arguments and options of `Stream.launch`."""

    def copy(self, to: _Memory, source: _Memory, *, retain: _Retained | None = None) -> Node:
        """A copy, as `Stream.copy`."""

    def fill(self, to: _Memory, value: _Value, *, retain: _Retained | None = None) -> Node:
        """A fill, as `Stream.fill`."""

    def call(self, function: Callable[[], object], *, retain: _Retained | None = None) -> Node:
        """A host call, as `Stream.call`."""

    def record(self, event: Event) -> Node:
        """A record of an event, which work outside the graph can wait for."""

    def wait(self, event: Event) -> Node:
        """A wait for an event's latest record."""

    def retain(self, objects: _Retained) -> Node:
        """An empty node that keeps tensors or handles alive."""

    def invoke(self, function: Callable[..., object], *arguments: object) -> Node:
        """A library's call, as `Stream.invoke`. It is captured now."""

class Executable(Handle):
    """
    A graph that is ready for `stream.launch(executable)`. Changes affect later replays only.
    """

    def upload(self, stream: Stream) -> None:
        """Does the first replay's set-up ahead of time."""

    def update(self, graph: Graph) -> None:
        """
        Takes all arguments from a graph of the same shape, and lets go of the old ones.
        """

    def change(self, node: Node) -> NodeChange:
        """Changes what a node of the graph that was instantiated does here."""

    def set_enabled(self, node: Node, enabled: bool) -> None:
        """A disabled kernel, copy or fill does nothing, but keeps its arguments."""

class Graph(GraphPosition):
    """
    Work that is described once and replayed. It keeps what its nodes use.

    A new node runs after all the nodes so far, unless it is added through `after`.
    """

    def __init__(self, device: Device) -> None:
        """An empty graph for a GPU."""

    @staticmethod
    def adopt(device: Device, native: int) -> Graph:
        """Takes a CUgraph over, also if this raises."""

    @property
    def device(self) -> Device:
        """Where it runs."""

    def after(self, *nodes: Node) -> GraphPosition:
        """
        Each node that is added through the result follows exactly these nodes.
        """

    def create_condition(self, initial: int = 0) -> Condition:
        """
        A value for exactly one conditional node. Each replay starts with `initial`.
        """

    def nodes(self) -> list[Node]:
        """Its nodes, without those of bodies and children."""

    def clone(self) -> Graph:
        """A copy that can be changed on its own."""

    def find(self, original: Node) -> Node:
        """In a clone, the copy of a node of the original."""

    def instantiate(self) -> Executable:
        """
        Makes it ready to replay. Later changes to the graph do not affect the result.
        """

    def to_dot(self) -> str:
        """For Graphviz, with kernel names and labels."""

class Capture:
    """
    The context manager of `Stream.capture`. An exception in its block discards the work.
    """

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...
    @property
    def graph(self) -> Graph:
        """What was captured, once the block has ended."""

class LiveOwner:
    """One owner in a snapshot."""

    @property
    def id(self) -> int:
        """Unique in the process, in order of creation."""

    @property
    def kind(self) -> str:
        """Such as 'buffer' or 'cuda.stream'."""

    @property
    def label(self) -> str:
        """Empty unless set."""

    @property
    def bytes(self) -> int:
        """The memory that it holds itself."""

    @property
    def handles(self) -> int:
        """How many handles the program holds."""

    @property
    def keeps_alive(self) -> list[int]:
        """The ids of what it depends on."""

    @property
    def in_use_on(self) -> list[int]:
        """The ids of the streams whose work uses it."""

    @property
    def held_by(self) -> int:
        """The id of the dependent that holds it, or zero."""

    @property
    def root(self) -> int:
        """The id at which the path that holds it ends."""

    @property
    def hold(self) -> Literal["plugin", "handle", "work", "release"]:
        """What holds the root: 'plugin', 'handle', 'work' or 'release'."""

class Snapshot:
    """Owners, oldest first. Printed, it shows the path that holds each."""

    def __init__(self, owners: Iterable[LiveOwner]) -> None:
        """From some of another's owners."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[LiveOwner]: ...
    def to_json(self) -> str:
        """An array of objects, whose keys are the fields of LiveOwner."""

    def to_dot(self) -> str:
        """For Graphviz. An arrow goes from what holds to what is held."""

def track_owners(on: bool = True) -> None:
    """
    Records the owners that are created from now on, for `snapshot`, or stops doing so.
    """

def snapshot() -> Snapshot:
    """
    The tracked owners that have not been released, and why. See `track_owners`.
    """

def leaks() -> Snapshot:
    """The part of a snapshot that stays until the program drops a handle."""

class PluginInfo:
    """
    A plugin. `problem` says why it is unusable, and is empty if it is usable.
    """

    name: str
    path: str
    services: list[str]
    problem: str

def plugins() -> list[PluginInfo]:
    """Every plugin that is loaded, or was found and failed to load."""

def load_plugin(name_or_path: _Path) -> str:
    """
    Loads a plugin by its path, or its file's name without '.so'. Returns its name.
    """

def unload_plugin(name: str) -> None:
    """Withdraws a plugin's services. The objects that it made still work."""

class CommunicationGroup:
    """The context manager of `Communicator.group`."""

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...

class Communicator(Handle):
    """
    One rank's part in a set of GPUs that exchange tensors through NCCL.

    All ranks must make the same calls in the same order. Each takes any library's tensors
    that have no gaps, and keeps them until it has run.
    """

    @property
    def rank(self) -> int:
        """From 0."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    @property
    def device(self) -> Device:
        """This rank's GPU."""

    @staticmethod
    def from_environment(
        device: Device, *, start_timeout: float = 300.0, timeout: float = 600.0
    ) -> Communicator:
        """
        Joins the ranks that torchrun, mpirun or srun has started, or is a world of one.

        All must come within `start_timeout` seconds. If queued communication takes more than
        `timeout`, a rank is taken for dead, and the next wait raises DeviceError.
        """

    @staticmethod
    def local_rank() -> int:
        """This process's number among those on its machine, to choose a GPU by."""

    @staticmethod
    def create_id() -> bytes:
        """
        For `join`. One process makes it, passes it round, and stays until all have joined.
        """

    @staticmethod
    def join(
        device: Device,
        id: Buffer,
        rank: int,
        size: int,
        *,
        start_timeout: float = 300.0,
        timeout: float = 600.0,
    ) -> Communicator:
        """Joins the ranks that have the same id."""

    @staticmethod
    def borrow(device: Device, native: int, *, owner: object | None = None) -> Communicator:
        """
        Uses another library's ncclComm_t, and keeps `owner` alive. Tenure never ends it.
        """

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """
        A communicator of the ranks that give the same color, in the order of `key`.

        All ranks must call it. One whose color is None gets None.
        """

    def abort(self) -> None:
        """Makes it fail now, without waiting."""

    def all_reduce(
        self,
        stream: Stream,
        to: _Memory,
        source: _Memory | None = None,
        *,
        reduction: _Reduction = "sum",
    ) -> None:
        """
        Combines all ranks' `source`, which is `to` if left out, into each rank's `to`.

        The reduction is 'sum', 'product', 'min', 'max' or 'average'.
        """

    def reduce(
        self,
        stream: Stream,
        to: _Memory | None,
        source: _Memory,
        root: int,
        *,
        reduction: _Reduction = "sum",
    ) -> None:
        """The same, but only `root` gets the result. Elsewhere `to` may be None."""

    def broadcast(self, stream: Stream, tensor: _Memory, root: int) -> None:
        """Every other rank's tensor gets the elements of `root`'s."""

    def all_gather(self, stream: Stream, whole: _Memory, part: _Memory) -> None:
        """
        Puts each rank's part in `whole`: on a new first axis, or along the parts' own.
        """

    def reduce_scatter(
        self, stream: Stream, part: _Memory, whole: _Memory, *, reduction: _Reduction = "sum"
    ) -> None:
        """
        Combines all ranks' `whole`, and gives each its own part of the result.
        """

    def all_to_all(self, stream: Stream, to: _Memory, source: _Memory) -> None:
        """
        Part j of rank i's `source`, along the first axis, becomes part i of rank j's `to`.
        """

    def send(self, stream: Stream, source: _Memory, peer: int) -> None:
        """
        Holds the stream up until `peer` receives. Ranks that both send must do so in a group.
        """

    def receive(self, stream: Stream, to: _Memory, peer: int) -> None:
        """Takes what `peer` sends."""

    @staticmethod
    def group() -> CommunicationGroup:
        """
        What the `with` block gives any communicator is queued at its end, as one operation.

        If the block raises, none of that is queued.
        """

def _launch_on_current_stream(
    kernel: Kernel,
    grid: _Dims,
    block: _Dims,
    arguments: tuple[_Argument, ...],
    options: dict[str, Any],
    /,
) -> None: ...
def _traced_kernel(number: int) -> Kernel: ...
def _note_record(ordinal: int, stream: int, event: int) -> None: ...
def _note_wait(ordinal: int, stream: int, event: int) -> None: ...
def _note_stream_finished(ordinal: int, stream: int) -> None: ...
def _note_event_finished(event: int) -> None: ...
def _note_device_finished(ordinal: int) -> None: ...
def _forget_event(event: int) -> None: ...
