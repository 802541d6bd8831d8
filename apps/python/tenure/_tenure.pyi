# Written by `./dev stubs`. To change it, edit the bindings or apps/python/stubs.
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from types import EllipsisType
from typing import Any, ClassVar, Literal, Protocol, Self, SupportsIndex, overload

from typing_extensions import CapsuleType

from . import _arguments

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
type _Use = _Memory | Handle | _arguments.Argument
type _Retained = _Use | Sequence[_Use] | None
type _Argument = _Memory | _Value | _arguments.Argument | Condition | TensorMap | None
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
    """

class UsageError(Error, ValueError):
    """
    The call was wrong, and was refused before anything changed. It is also a `ValueError`.
    """

class OutOfMemory(Error, MemoryError):
    """
    An allocation failed. It is also a `MemoryError`.

    Before raising it, Tenure waits for the work that holds dropped memory, releases that memory
    and tries again. The message gives the bytes that were asked for, are free and are held.
    """

class Unavailable(Error):
    """
    A plugin, driver, library or device that the call needs is not on this machine.
    """

class DeviceError(Error):
    """
    The driver refused a call, or earlier work failed.

    After a kernel traps, CUDA is unusable until the process restarts. Tenure still releases
    everything.
    """

    code: int
    "The driver's `CUresult`."

class CompileError(Error):
    """
    The source is wrong, or the code does not link.

    The message gives the first error, with its file and line. With `TENURE_FULL_LOG=1` in the
    environment, the message is the compiler's whole log.
    """

class PluginError(Error):
    """A plugin could not be loaded."""

class Tensor:
    """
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
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each axis, in elements."""

    @property
    def dtype(self) -> str:
        """The name of the element type, such as 'float32'."""

    @property
    def place(self) -> str:
        """
        Where the memory is, such as 'host', 'pinned', 'cuda:0' or 'managed:0'.
        """

    @property
    def device(self) -> Device:
        """
        The device that the memory belongs to. Pinned memory belongs to the host.
        """

    @property
    def ndim(self) -> int:
        """The number of axes."""

    @property
    def size(self) -> int:
        """The number of elements."""

    @property
    def address(self) -> int:
        """The address of the first element. The number keeps nothing alive."""

    @property
    def is_contiguous(self) -> bool:
        """Whether the tensor is row-major, with no gaps."""

    @property
    def is_read_only(self) -> bool:
        """Whether commands refuse to write the tensor."""

    def __len__(self) -> int: ...
    def __getitem__(self, key: _Index | tuple[_Index, ...] | None) -> Tensor:
        """
        Returns a view by NumPy's basic indexing: integers, slices, `...` and `None`.

        Raises:
            IndexError: If an index is outside its axis, or there are too many indices.
            UsageError: If a view of packed elements, such as fp4, would not begin on a byte.
        """

    def permute(self, *args: _Dims) -> Tensor:
        """
        Returns a view with the axes in the given order, as in `permute(1, 0)`.

        Raises:
            UsageError: If the arguments do not name each axis once.
        """

    def reshape(self, *args: _Dims) -> Tensor:
        """
        Returns a view with another shape, as in `reshape(2, 3)` or `reshape((2, -1))`.

        One extent may be -1, and is then worked out from the others.

        Raises:
            UsageError: If the number of elements differs, or the shape would need a copy. Call
                `Stream.contiguous` first.
        """

    def broadcast(self, *args: _Dims) -> Tensor:
        """
        Returns a view that is broadcast to a shape by NumPy's rules.

        The view is read-only if elements repeat.

        Raises:
            UsageError: If the tensor cannot be broadcast to that shape.
        """

    def squeeze(self, axis: int | None = None) -> Tensor:
        """
        Returns a view without `axis`, or by default without any axis of one element.

        Raises:
            UsageError: If `axis` is out of range, or does not have exactly one element.
        """

    def unsqueeze(self, axis: int) -> Tensor:
        """
        Returns a view with a new axis of one element, at position `axis`.

        Raises:
            UsageError: If `axis` is out of range, or the view would have more than 64 axes.
        """

    def reinterpret(self, dtype: _DType) -> Tensor:
        """
        Returns a view of the same bytes as another dtype.

        If the element size changes, the last axis grows or shrinks.

        Raises:
            UsageError: If the dtype is unknown, or the layout does not divide into its elements.
        """

    def as_read_only(self) -> Tensor:
        """
        Returns a view that copies, fills and kernels of known types refuse to write.

        Raises nothing.
        """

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
        """

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType:
        """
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
        """

    def __array__(self, dtype: _DType | None = None, copy: bool | None = None) -> Any:
        """
        Waits for the work that uses the tensor, and returns a NumPy view of it.

        NumPy calls this in `numpy.asarray`, and passes its own `dtype` and `copy`.

        Raises:
            TypeError: If the host cannot reach the memory, or NumPy has no such dtype. Use
                `Stream.download` for a GPU's memory.
        """

    def __dlpack_device__(self) -> tuple[int, int]:
        """
        Returns DLPack's device type and id for the tensor's place.

        Raises nothing.
        """

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The description for CuPy and Numba. Host memory and some dtypes have none."""
    __dlpack_c_exchange_api__: ClassVar[CapsuleType]

    def keep_alive(self, other: object) -> None:
        """
        Keeps `other`, which is any object, alive until this object has been released.

        A tensor is released with its memory: after its last view has gone, and its last use has
        finished.

        Raises:
            UsageError: If that would close a cycle of handles.
        """

    @property
    def label(self) -> str:
        """
        A name for snapshots, race reports and Nsight Systems. A tensor shares it with its views.
        """

    @label.setter
    def label(self, label: str, /) -> None: ...
    def item(self) -> Any:
        """
        Waits for the work that uses the tensor, and returns its one element as a Python number.

        Each call creates a stream for the copy. In a loop, `Stream.download` is cheaper.

        Raises:
            UsageError: If the tensor does not have exactly one element, or Python has no such type
                of number.
            DeviceError: If the work has failed.
            KeyboardInterrupt: On Ctrl-C. The work goes on.
        """

def from_dlpack(tensor: _Memory, /, *, consumer: Stream | None = None) -> Tensor:
    """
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
    """

def current_stream(tensor: _Producer) -> Stream:
    """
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
    """

def empty_like[T: _Producer](tensor: T, *, shape: _Dims | None = None, dtype: _DType = None) -> T:
    """
    Returns an uninitialised, row-major tensor of the same library and device as `tensor`.

    The memory is from that library's own allocator: PyTorch's, CuPy's or NumPy's.

    Keyword Args:
        shape: The result's shape, by default that of `tensor`.
        dtype: The result's dtype, by default that of `tensor`.

    Raises:
        UsageError: If the shape or the dtype is not valid.
        TypeError: If the library offers no allocator.
        MemoryError: If the library has no memory left. It may raise its own exception instead.
    """

class Handle:
    """
    The base class of the objects that work can retain, other than tensors.

    Devices, streams, events, kernels and graphs are handles. You may drop a handle on any
    thread and in any order. Its resource is released once no handle is left and the last work
    that uses it has finished.

    Python's garbage collector cannot see through a handle, so a cycle through a handle is never
    freed. An owned object or a host call must therefore not refer to what holds it.
    """

    def keep_alive(self, other: object) -> None:
        """
        Keeps `other`, which is any object, alive until this object has been released.

        A tensor is released with its memory: after its last view has gone, and its last use has
        finished.

        Raises:
            UsageError: If that would close a cycle of handles.
        """

    @property
    def label(self) -> str:
        """
        A name for snapshots, race reports and Nsight Systems. A tensor shares it with its views.
        """

    @label.setter
    def label(self, arg: str, /) -> None: ...
    def native(self, kind: str | None = None) -> int:
        """
        Returns the driver's handle, such as a `CUstream`. Tenure still owns it.

        Once a stream's handle has been given out, each enqueue also records an event, and a batch
        needs `exclusive=True`. `Stream.enqueue` lends the handle without those costs.

        Args:
            kind: A kind of object that this one depends on, such as `"cuda.context"` or
                `"cuda.library"`. The result is then that object's handle.

        Raises:
            UsageError: If the object depends on nothing of that kind.
        """

class Owned[T](Handle):
    """A handle to a Python object, which `own` makes."""

    @property
    def value(self) -> T:
        """The object that `own` was given."""

def own[T](value: T, release: Callable[[T], object] | None = None) -> Owned[T]:
    """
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
    """

class Group(Handle):
    """
    A fixed set of objects that work retains at the cost of one.

    Use it for memory that a kernel reaches through pointers, such as the pages behind a table.

    Example:
        ::

            pages = tenure.Group([stream.empty(1024, "float32") for _ in range(16)])
            stream.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n, retain=pages)
    """

    def __init__(self, members: Iterable[object]) -> None:
        """
        Makes a group of tensors, handles and any other objects.

        Raises nothing.
        """

def set_error_handler(handler: _Handler | None) -> _Handler | None:
    """
    Sets the function that gets the errors which no call can raise, and returns the last one.

    Those are the exceptions of host calls and releases, the reports of `check_races`, and
    failures of communicators. The handler runs on any thread, and gets the exception itself.
    `None` restores the default, which prints each error with its traceback.

    Raises:
        TypeError: If `handler` is neither callable nor `None`.

    Example:
        ::

            tenure.set_error_handler(lambda error: logging.error("tenure", exc_info=error))
    """

class DeviceProperties:
    """
    A device's common figures, from `Device.properties`. What the host lacks is zero or empty.
    """

    name: str
    "The name of the model."
    pci_address: str
    "The PCI address, as nvidia-smi prints it."
    architecture: int
    "The compute capability: 90 for 9.0."
    multiprocessors: int
    "The number of multiprocessors."
    memory_bytes: int
    "The size of the device's memory, free or not."
    shared_bytes_per_block: int
    "The most shared memory that one block can have."
    shared_bytes_per_multiprocessor: int
    "The shared memory of each multiprocessor."
    l2_bytes: int
    "The size of the L2 cache."
    warp_size: int
    "The number of threads in a warp."
    max_block_threads: int
    "The most threads that one block can have."
    threads_per_multiprocessor: int
    "The most threads that one multiprocessor runs at once."
    registers_per_multiprocessor: int
    "The number of 32-bit registers in each multiprocessor."
    most_urgent_priority: int
    "Priorities run from this value, which is negative or zero, to zero."
    integrated: bool
    "Whether the device shares the host's physical memory."
    has_cooperative_launch: bool
    "Whether a launch may be `cooperative`."
    has_clusters: bool
    "Whether a launch may have a `cluster`."
    driver_version: int
    "The CUDA version that the driver supports: 13000 for 13.0."

class Device(Handle):
    """
    A GPU or the host, which makes streams, events and memory.

    There is no current device. Tenure uses a GPU's primary context, as PyTorch and CuPy do, and
    each call leaves the thread's CUDA context as it was. Devices can be compared, hashed and
    pickled; a pickle holds the device's number.

    Example:
        ::

            device = tenure.Device.cuda(0)
            print(device.name, device.architecture, device.free_bytes())
            stream = device.create_stream()
    """

    @staticmethod
    def cuda(ordinal: int = 0) -> Device:
        """
        Returns the GPU with this number.

        Raises:
            Unavailable: If there is no driver or no such GPU. The message says what to install.
        """

    @staticmethod
    def host() -> Device:
        """
        Returns the host as a device, which needs no GPU.

        It has host memory, and streams that run copies, fills and host calls on threads. It has no
        kernels or graphs.

        Raises:
            Unavailable: If the `host` plugin is missing.
        """

    @staticmethod
    def cuda_count() -> int:
        """
        Returns the number of GPUs, which is zero without a driver.

        Raises nothing.
        """

    @property
    def place(self) -> str:
        """The place of the device's own memory, such as 'host' or 'cuda:0'."""

    @property
    def name(self) -> str:
        """The name of the model."""

    @property
    def architecture(self) -> int:
        """The compute capability: 90 for 9.0, and zero for the host."""

    @property
    def multiprocessors(self) -> int:
        """The number of multiprocessors."""

    @property
    def memory_bytes(self) -> int:
        """The size of the device's memory, free or not."""

    @property
    def properties(self) -> DeviceProperties:
        """The device's common figures. `attribute` gives any other."""

    def attribute(self, which: int) -> int:
        """
        Returns any `CUdevice_attribute` of a GPU, by its number.

        Raises:
            UsageError: If the device is the host, or there is no such attribute.
        """

    def create_stream(self, *, priority: int = 0, ordered: bool = False) -> Stream:
        """
        Creates a stream, which does not wait for the default stream, nor that for it.

        Create streams at the start: now and then the driver waits for the whole device to do it.

        Keyword Args:
            priority: Lower is more urgent, from 0 down to `properties.most_urgent_priority`.
            ordered: Whether the stream waits for other ordered streams wherever one command writes
                memory that another uses. A program on ordered streams gives the result of running
                its commands one by one, with no events. See `reads`.

        Raises:
            DeviceError: If the driver cannot create a stream.
        """

    def create_partitions(self, multiprocessors: Sequence[int]) -> list[Partition]:
        """
        Divides a GPU's multiprocessors into parts that share none, one part for each count.

        The driver rounds each count up, from compute capability 9.0 on to a multiple of 8. A last
        count of zero takes the rest. The call waits for all the device's work.

        Raises:
            UsageError: If the device is the host, there is no count, a count is not positive, or
                the GPU has too few multiprocessors.
        """

    def create_event(self, *, timed: bool = False) -> Event:
        """
        Creates an event for `Stream.record`.

        Keyword Args:
            timed: Whether the event can be used with `Event.since`. A timed event costs more to
                record.

        Raises:
            DeviceError: If the driver cannot create an event.
        """

    def empty(self, shape: _Dims, dtype: _DType, *, pinned: bool = False) -> Tensor:
        """
        Returns an uninitialised, row-major tensor that any stream can use at once.

        For a temporary of one stream, `Stream.empty` is cheaper.

        Keyword Args:
            pinned: Whether to take page-locked host memory in place of the device's own.

        Raises:
            UsageError: If the shape or the dtype is not valid.
            OutOfMemory: If there is no room.
        """

    def memory(self) -> MemoryResource:
        """
        Returns the default memory resource: a stream-ordered pool on a GPU, or the host's heap.

        On a GPU that has no pools, the default is `plain_memory`.

        Raises nothing.
        """

    def pinned_memory(self) -> MemoryResource:
        """
        Returns the pool of page-locked host memory, which this device copies without blocking.

        Kernels can also use that memory directly.

        Raises nothing.
        """

    def plain_memory(self) -> MemoryResource:
        """
        Returns the resource that makes one `cuMemAlloc` for each tensor.

        It is for code that cannot take pool memory. Freeing such memory stalls the GPU, so Tenure
        frees it only when the device is idle.

        Raises:
            UsageError: If the device is the host.
        """

    def managed_memory(self) -> MemoryResource:
        """
        Returns the resource of managed memory, which migrates between the host and GPUs.

        Tenure frees such memory only when the device is idle. See `advise` and `Stream.prefetch`.

        Raises:
            UsageError: If the device is the host.
        """

    def shareable_memory(self) -> MemoryResource:
        """
        Returns the resource of GPU memory that other processes can map.

        Its tensors pass through the queues, pipes and arguments of `multiprocessing` with no copy.
        For any other channel, use `export_memory`. The memory lasts until its last use in any
        process has finished. Each allocation takes whole pages, usually of 2 MiB.

        - The receiver sees Tenure's work so far on the tensor, and the work on the default stream.
          Later work in the two processes is not ordered.
        - Start processes by `spawn` or `forkserver`.
        - Keep the sender running until the tensor is received. An unreceived tensor is freed when
          the sender exits.
        - A pickle can be loaded once.
        - A tensor of other memory is refused with `UsageError`, which a `Queue` can only print.

        Raises:
            UsageError: If the device is the host.

        Example:
            ::

                batch = device.shareable_memory().empty(n, "float32")
                stream.copy(batch, x)
                queue.put(batch)
        """

    def create_pool(
        self,
        *,
        release_threshold_bytes: int | None = None,
        max_bytes: int | None = None,
        reuse: bool = True,
    ) -> MemoryResource:
        """
        Creates a stream-ordered pool with statistics and limits of its own.

        Keyword Args:
            release_threshold_bytes: The pool gives unused memory back while it holds more than
                this. With `None`, it gives memory back once that has been unused for 5 seconds.
            max_bytes: The most that the pool may hold, or `None` for no limit. The driver rounds it
                up.
            reuse: Whether a stream keeps what it drops for its next allocations, with no call to
                the driver. A threshold turns that off, and so does `TENURE_REUSE=0`.

        Raises:
            UsageError: If the device is the host, or `max_bytes` is 0.
            Unavailable: If the GPU has no pools.
        """

    def create_virtual_memory(self, capacity: int) -> MemoryResource:
        """
        Creates a resource whose tensors can each grow in place, up to `capacity` bytes.

        Each tensor reserves that many addresses, and takes memory in pages, usually of 2 MiB. See
        `MemoryResource.grow`.

        Raises:
            UsageError: If the device is the host, or `capacity` is not from 1 byte to 16 TiB.
        """

    def free_bytes(self) -> int:
        """
        Returns how many bytes of the device's memory are free now.

        What a pool keeps in reserve is not free.

        Raises:
            UsageError: If it is called inside a host call.
        """

    def can_reach(self, place: _Place) -> bool:
        """
        Returns whether work on this device can address memory at `place`.

        Raises:
            UsageError: If `place` is not the name of a place.
        """

    def can_access_peer(self, peer: Device) -> bool:
        """
        Returns whether `enable_peer_access` is possible for `peer`.

        Raises:
            UsageError: If it is called inside a host call.
        """

    def enable_peer_access(self, peer: Device) -> None:
        """
        Lets this device's kernels use the memory of `peer`, old and new.

        The access is one-way, and cannot be withdrawn. It does not cover another library's
        stream-ordered pools. Copies need no peer access, except in a graph.

        Raises:
            Unavailable: If the two devices are not connected.
        """

    def load(self, image: _Contents) -> Library:
        """
        Loads a cubin, a fatbin or PTX on this device.

        `image` is the contents, as `bytes` or a `str` of PTX, or a file, as a `pathlib.Path`.

        Raises:
            UsageError: If the device is the host, or the image cannot be read or is of another
                format.
            DeviceError: If the driver cannot load the code on this GPU.
        """

class Partition(Handle):
    """
    Some of a GPU's multiprocessors: one of the driver's green contexts.

    A partition shares the device's memory, kernels and events. A kernel runs in the partition
    of the stream that launched or captured it. So a graph that is built node by node uses the
    whole device, and a batch on a partition's stream launches its commands directly.

    Example:
        ::

            small, rest = device.create_partitions([16, 0])
            urgent, bulk = small.create_stream(), rest.create_stream()
    """

    @property
    def multiprocessors(self) -> int:
        """The number of multiprocessors, after the driver's rounding."""

    def create_stream(self, *, priority: int = 0, ordered: bool = False) -> Stream:
        """
        Creates a stream whose kernels run only on this partition.

        Keyword Args:
            priority: Lower is more urgent, as for `Device.create_stream`.
            ordered: Whether the stream waits for other ordered streams, as for
                `Device.create_stream`.

        Raises:
            DeviceError: If the driver cannot create a stream.
        """

class CoreDumpSettings:
    """
    When and where the driver dumps a GPU's state. `core_dump_settings` returns this.
    """

    on_exception: bool
    "Whether the driver dumps when a kernel faults."
    on_user_trigger: bool
    "Whether the driver dumps when something is written to `pipe`."
    file: str
    "Where a dump goes."
    pipe: str
    "The pipe that triggers a dump."
    flags: int
    "What a dump leaves out, as `CUCoredumpGenerationFlags`."

def core_dump_settings(device: _Device | None = None) -> CoreDumpSettings:
    """
    Returns the core-dump settings of one GPU or, without `device`, of the process.

    Raises:
        UsageError: If `device` is the host.
        Unavailable: If there is no driver.
    """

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
    Changes the core-dump settings that are given, for one GPU or for the process.

    A GPU takes the process's settings when it is first opened. The driver's own
    `CUDA_COREDUMP_*` variables take precedence.

    Keyword Args:
        on_exception: Whether to dump when a kernel faults.
        on_user_trigger: Whether to dump when something is written to `pipe`.
        file: Where a dump goes. The driver expands `%p`, `%h` and `%t`, and runs a name that
            begins with `|` as a command.
        pipe: The pipe that triggers a dump.
        flags: What to leave out of a dump, as `CUCoredumpGenerationFlags`.

    Raises:
        UsageError: If `device` is the host, a name has over 1,023 bytes, or `pipe` or
            `on_user_trigger` is given with a device.
        Unavailable: If there is no driver.
    """

class Event(Handle):
    """
    A point in a stream, which other streams and the host can wait for.

    Get one from `Stream.record` or `Device.create_event`. An event that was never recorded
    counts as done.

    Example:
        ::

            start = stream.record(timed=True)
            stream.fill(x, 0.0)
            end = stream.record(timed=True)
            end.synchronize()
            print(end.since(start), "seconds")
    """

    @staticmethod
    def borrow(device: Device, event: object) -> Event:
        """
        Uses a `CUevent`, or an event of PyTorch or CuPy, without taking it over.

        The result keeps a library's event object alive. A bare `CUevent` must outlive the graphs
        that name it.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
        """

    @staticmethod
    def adopt(device: Device, native: int) -> Event:
        """
        Takes over a `CUevent`, and destroys it after its last use.

        A GPU's event is taken over even if the call raises.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
        """

    def done(self) -> bool:
        """
        Returns whether the work before the event has finished, without waiting.

        Raises:
            DeviceError: If that work has failed.
        """

    def since(self, start: Event) -> float:
        """
        Returns the seconds on the device from the event `start` to this event.

        Raises:
            UsageError: Unless both events are timed, done and of one device.
        """

    def synchronize(self) -> None:
        """
        Waits for the work before the event, and then releases whatever has finished.

        Raises:
            DeviceError: If that work has failed.
            KeyboardInterrupt: On Ctrl-C. The work goes on.
        """

class ForeignWork:
    """
    The context manager of `Stream.enqueue`. Entering it gives the `CUstream`.
    """

    def __enter__(self) -> int: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...

class Stream(Handle):
    """
    An in-order queue of work, which keeps what the work uses until it has finished.

    Get a stream from `Device.create_stream`, `current_stream` or `Stream.borrow`. Its commands
    take any library's tensors, and threads may share it.

    - A stream's first use of another library's tensor waits for the work that the library had
      queued.
    - The library's later work does not wait for this stream. After writing its tensor `y` here,
      call `tenure.current_stream(y).wait(stream)`.
    - Two streams' reads and writes of one tensor are ordered only by `wait`, or if both streams
      were created with `ordered=True`.
    - A command that writes a PyTorch tensor raises its version, as an in-place operator does.
      So `backward` raises if a tensor that autograd had saved was overwritten.
    - If a framework's current stream is being captured, another stream that is given its
      tensors joins that capture.

    Example:
        ::

            stream = tenure.Device.cuda(0).create_stream()
            x, y = stream.upload([1, 2, 3], "float32"), stream.empty(3, "float32")
            stream.fill(y, 0.0)
            stream.launch(kernel, *tenure.cover(3, 256), 2.0, x, y, 3)
            del x  # The memory stays until the kernel has finished.
            print(stream.download(y))
    """

    @staticmethod
    def borrow(device: Device, stream: object) -> Stream:
        """
        Uses another library's stream without taking it over.

        `stream` is a `CUstream`, where 0 is the default stream, or a stream of PyTorch, CuPy, Numba
        or cuda.core. The result keeps such an object alive. Each enqueue on a borrowed stream also
        records an event.

        Raises:
            UsageError: If `device` is the host, or the stream is of another device.
        """

    @staticmethod
    def adopt(device: Device, native: int) -> Stream:
        """
        Takes over a `CUstream`, and destroys it after its last work.

        A GPU's stream is taken over even if the call raises.

        Raises:
            UsageError: If `device` is the host, or the stream is a default stream or is of another
                device.
        """

    @property
    def device(self) -> Device:
        """The device on which the stream's work runs."""

    def __cuda_stream__(self) -> tuple[int, int]: ...
    def is_capturing(self) -> bool:
        """
        Returns whether the stream is being captured, by Tenure or by another library.

        Raises:
            UsageError: If it is called inside a host call.
        """

    def done(self) -> bool:
        """
        Returns whether all the stream's work has finished, without waiting.

        It submits the commands that a batch is holding back.

        Raises:
            DeviceError: If work on the stream has failed.
        """

    def contiguous(self, tensor: _Memory) -> Tensor:
        """
        Returns a contiguous tensor as it is, and otherwise queues a row-major copy and returns
        that.

        Raises:
            OutOfMemory: If the copy cannot be allocated.
        """

    def copy(self, to: _Memory, source: _Memory, *, retain: _Retained | None = None) -> None:
        """
        Queues a copy from `source` to `to`, which have one shape and dtype, and any strides.

        On a GPU's stream, a copy with ordinary host memory, such as a NumPy array's, can make the
        caller wait. A copy between pinned and device memory does not.

        Keyword Args:
            retain: More to keep alive until the copy has finished, as for `Stream.launch`.

        Raises:
            UsageError: If the shapes or dtypes differ, the two sides share an element, or `to` is
                read-only or may overlap itself.
            OutOfMemory: If the copy needs a staging buffer, and none can be allocated.
        """

    def fill(self, to: _Memory, value: _Value, *, retain: _Retained | None = None) -> None:
        """
        Queues a fill that sets every element of `to` to `value`.

        The value is a number, a NumPy or `ctypes` scalar, or the `bytes` of one element. To fill
        packed elements, such as fp4, reinterpret them as bytes.

        Keyword Args:
            retain: More to keep alive until the fill has finished, as for `Stream.launch`.

        Raises:
            UsageError: If the value does not fit the dtype, or `to` is read-only.
        """

    def call(self, function: Callable[[], object], *, retain: _Retained | None = None) -> None:
        """
        Queues a host call: `function()` runs on another thread, and the stream waits for it.

        - The function must not use a GPU, through any library, nor wait for a stream.
        - What it raises goes to the handler of `set_error_handler`.
        - It needs the GIL, which Tenure's waits release. Another library that waits for the GPU
          while it holds the GIL deadlocks with a host call that is still queued.
        - At exit, Python waits up to 10 seconds, or `TENURE_EXIT_SECONDS`, for queued calls, and
          then only for a call that has begun. The error handler is told of the rest.

        Keyword Args:
            retain: More to keep alive until the call has returned, as for `Stream.launch`.

        Raises:
            UsageError: If the interpreter is exiting.

        Example:
            ::

                done = threading.Event()
                stream.call(done.set)
        """

    def enqueue(self, *uses: _Use) -> ForeignWork:
        """
        Returns a context manager that lends the `CUstream` to another library.

        The work that is queued in the `with` block waits until `uses` are ready, and retains them.
        `uses` are tensors and handles, and count as written unless they are wrapped in `reads`. If
        the stream is being captured, the graph retains them.

        - Use the native stream only in the block, and begin no capture on it.
        - The block may call Tenure. The thread's CUDA context is left as it is.
        - The block ends a batch's run, and no command in the block is held back. For work that a
          batch should replay, use `invoke`.

        Raises:
            TypeError: As the block begins, if a use is neither a tensor nor a handle.
            UsageError: If the context manager is entered again before its block has ended.

        Example:
            ::

                with stream.enqueue(tenure.reads(x), y) as native:
                    cublas.setStream(handle, native)
                    cublas.saxpy(handle, n, alpha, x.address, 1, y.address, 1)
        """

    def retain(self, objects: _Retained) -> None:
        """
        Keeps a tensor, a handle or a list of them alive until the work so far has finished.

        That includes the work that other libraries have queued on the stream.

        Raises:
            TypeError: If an object is neither a tensor nor a handle. Wrap it with `own`.
        """

    def mark_ready(self, tensor: Tensor) -> None:
        """
        Makes the tensor's first use on any other stream wait for this stream's work so far.

        Call it when another library is still writing the memory on this stream, as after
        `from_address`. In a capture it does nothing.

        Raises:
            DeviceError: If the driver cannot record an event on the stream.
        """

    def record(self, event: Event | None = None, *, timed: bool = False) -> Event:
        """
        Records `event`, or a new event, behind the work so far, and returns the event.

        Keyword Args:
            timed: Whether the new event can be used with `Event.since`.

        Raises:
            UsageError: If `event` is of another device, or both `event` and `timed` are given.
        """

    @overload
    def wait(self, other: Event) -> None: ...
    @overload
    def wait(self, other: Stream) -> None:
        """
        Makes later work wait for an event, or for another stream's work so far.

        The host does not wait. In a capture, a wait forks or joins a stream.

        Raises:
            UsageError: If one side is of a GPU and the other of the host, or the stream is being
                captured and the event was recorded outside the capture.
        """

    def synchronize(self) -> None:
        """
        Waits for the stream's work, and then releases whatever has finished.

        Ctrl-C ends this wait, and Tenure's other waits, within about 20 ms. The work goes on, and
        keeps what it uses. To allow that, the main thread polls before it waits in the driver. Work
        that another thread queues meanwhile may be waited for too, and that last wait cannot be
        interrupted.

        Raises:
            UsageError: If the stream is being captured.
            DeviceError: If work on the stream has failed.
            KeyboardInterrupt: On Ctrl-C.
        """

    def batch(self, *, exclusive: bool = False, parallel: bool = False) -> Batch:
        """
        Returns a context manager in which the stream replays recurring commands as graphs.

        Use it where small kernels are bound by their launches. In the `with` block, this thread's
        launches, copies, fills and `invoke` calls go to the driver in runs of up to 64. A run that
        has been seen before is replayed, with only its differences patched in. Arguments, grids and
        the sequence itself may change at every turn. A batch affects the timing of work, and never
        its results.

        - Batches nest, and an exception still submits what the block has queued.
        - Any wait through Tenure submits the run so far. A wait through another library does not,
          so end the batch first.
        - In a capture, on the per-thread default stream and on the host, a batch does nothing.
          `TENURE_BATCH=0` turns all batches off.
        - Zero the padding of a struct argument, or it causes needless patches.

        Keyword Args:
            exclusive: A promise that nothing else queues work on the stream or captures it during
                the block, and that nothing relies on its implicit order with the default stream.
                Without it, a stream that another library can see launches its commands directly. On
                the current stream of PyTorch or CuPy, the block may allocate and drop tensors, but
                must run operators only through `invoke` or `enqueue`. PyTorch's tensors are held
                until their run is submitted, so a run also ends once it holds 64 MiB of them.
            parallel: Whether commands that do not write each other's memory may run together. It is
                a promise that no kernel follows a pointer that is stored in memory, unless `retain`
                names the target. A function of `invoke` always runs alone.

        Raises:
            DeviceError: As the block ends, if the driver has refused a command. The other commands
                still run.
            UsageError: If the context manager is entered again before its block has ended.

        Example:
            ::

                for size in range(1, n):
                    with stream.batch():
                        scores = stream.empty(size, "float32")
                        stream.fill(scores, 0.0)
                        stream.launch(kernel, *tenure.cover(size, 256), 2.0, x, scores, size)
        """

    def batch_statistics(self) -> BatchStatistics:
        """
        Returns the counts of all the stream's batches so far, which show why a batch is slow.

        A command counts once its run has been submitted.

        Raises nothing.
        """

    def empty(self, shape: _Dims, dtype: _DType, *, memory: MemoryResource | None = None) -> Tensor:
        """
        Returns an uninitialised, row-major tensor that is allocated in this stream's order.

        Another stream's first use of the tensor waits for the allocation. Once the tensor is
        dropped, this stream's next allocation can have the memory, with no wait.

        Keyword Args:
            memory: The resource to allocate from, by default `Device.memory`.

        Raises:
            UsageError: If the shape or the dtype is not valid.
            OutOfMemory: If there is no room.
        """

    def prefetch(self, tensor: _Memory, to: _Place | None = None) -> None:
        """
        Queues a move of managed memory to the place `to`, by default this stream's device.

        It changes speed, and never results. It does nothing on a GPU without concurrent managed
        access, as under WSL.

        Raises:
            UsageError: If the memory is not managed, or the stream is the host's or is being
                captured.
        """

    def upload(self, values: object, dtype: _DType | None = None) -> Tensor:
        """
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
        """

    def download(self, tensor: _Memory) -> Any:
        """
        Waits for the stream's work so far, and returns a copy of a tensor as a NumPy array.

        The tensor may be any library's, with any strides. For a dtype that NumPy lacks, such as
        `bfloat16`, import `ml_dtypes` first.

        Raises:
            UsageError: If the stream is being captured.
            DeviceError: If work on the stream has failed.
            KeyboardInterrupt: On Ctrl-C. The work goes on.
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
        """

    def capture(self, *, reuse_memory: bool = False) -> Capture:
        """
        Returns a context manager in which the stream's work goes into a graph instead of running.

        Another stream joins the capture by waiting for this stream, which must wait for it in turn
        before the block ends. An exception discards the work, and leaves every stream usable.

        Pass other libraries' tensors directly, or name this stream as the `consumer` of
        `from_dlpack`. To capture CuPy's own work as well, capture a stream that is borrowed from
        CuPy.

        Keyword Args:
            reuse_memory: Whether pool memory that the block allocates and drops serves its later
                allocations. Such memory carries nothing from one replay to the next, and the graph
                refuses to lose a node or a dependency. By default the graph keeps each allocation.

        Raises:
            UsageError: As the block begins, if the stream is a default stream, the host's or
                already being captured. As it ends, if a forked stream has not joined, or an illegal
                call has spoilt the capture.

        Example:
            ::

                with stream.capture() as capture:
                    stream.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)
                executable = capture.graph.instantiate()
                del x  # The graph and the executable keep it.
                stream.launch(executable)
        """

    def invoke(self, function: Callable[..., object], *arguments: object) -> None:
        """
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
        """

def synchronize() -> None:
    """
    Waits for Tenure's work on every stream, and then releases all that waited for it.

    Raises:
        DeviceError: If work has failed.
        KeyboardInterrupt: On Ctrl-C. The work goes on.
    """

def wait_until_unused(handle: Tensor | Handle) -> None:
    """
    Waits for the work so far that uses a `Tensor` or a `Handle`, on any stream.

    That includes uses of any view of the tensor's allocation, and uses through a graph or a
    group. It does not include another library's own work.

    Raises:
        TypeError: If the argument is another library's tensor. Synchronize the stream instead.
        DeviceError: If the work has failed.
        KeyboardInterrupt: On Ctrl-C. The work goes on.
    """

def wait_until_ready(handle: Tensor | Handle) -> None:
    """
    Waits for the work that allocates or produces a `Tensor` or a `Handle`.

    That is its allocation, the work before its import, and the work before a
    `Stream.mark_ready`. To wait for kernels that write it, use `wait_until_unused`.

    Raises:
        TypeError: If the argument is another library's tensor. Synchronize the stream instead.
        DeviceError: If the work has failed.
        KeyboardInterrupt: On Ctrl-C. The work goes on.
    """

def collect() -> None:
    """
    Releases the dropped objects whose work has finished, without waiting for other work.

    Tenure also does this by itself, within milliseconds.

    Raises nothing.
    """

def pending_bytes() -> int:
    """
    Returns the bytes of memory that have been dropped, and wait only for work to finish.

    Raises nothing.
    """

def set_pending_budget(budget: int | None) -> int | None:
    """
    Sets how many bytes of dropped memory may wait for one device, and returns the last budget.

    A host that runs far ahead of the GPU could keep any amount of dropped memory waiting. Past
    the budget, a command that brings new memory first waits for some to be released. The
    default is 2 GiB, and `None` turns the limit off. Turn it off if queued work waits for
    something that the queuing thread does later.

    Raises nothing.
    """

class BatchStatistics:
    """
    What became of the commands of a stream's batches, from `Stream.batch_statistics`.
    """

    replayed: int
    "Commands that ran from a graph as they were."
    patched: int
    "Commands whose nodes had to be changed before the replay."
    direct: int
    "Commands that went to the driver one by one. `why_direct` has the causes."
    built: int
    "Executables that were built. If this keeps growing, the runs have too many shapes."
    captured: int
    "Calls that `invoke` has captured. It grows while their arguments keep changing."
    why_direct: DirectCauses
    "The direct commands, by cause."

class DirectCauses:
    """How many batched commands were launched directly, for each cause."""

    exposed_stream: int
    "Another library can see the stream, and the batch is not `exclusive`."
    short_run: int
    "The command was alone in its run."
    new_run: int
    "The run had not been seen before, or the stream's cache had no room for it."
    enqueued: int
    "The work came from `enqueue` or a collective. `invoke` can be replayed."
    not_captured: int
    "`invoke` could not capture the function, and called it directly."
    unsuitable: int
    "No node can do the command, such as a cooperative launch."
    batching_off: int
    "The stream cannot batch, or an environment variable turns batches off."

class Batch:
    """
    The context manager of `Stream.batch`. An exception in its block still submits the work.
    """

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...

class ExportedMemory:
    """What another process needs to map an allocation, from `export_memory`."""

    descriptor: Owned[int]
    "The file descriptor, as `descriptor.value`. It is open while this handle lives."
    bytes: int
    "The size of the whole allocation."
    offset: int
    "Where the tensor's first element is in the allocation, in bytes."

def export_memory(tensor: Tensor) -> ExportedMemory:
    """
    Returns a file descriptor by which another process can map a tensor's allocation.

    The call waits for the work so far on that allocation, so the importer sees its results.
    Later work in the two processes is not ordered. Pass `descriptor.value` through a Unix
    socket or by inheritance, and call `import_memory` there. The descriptor gives access to the
    whole allocation. With `multiprocessing`, just send the tensor.

    Raises:
        UsageError: If the tensor is not from `Device.shareable_memory` or `import_memory`.

    Example:
        ::

            sent = tenure.export_memory(device.shareable_memory().empty(n, "float32"))
            same = tenure.import_memory(
                device, sent.descriptor.value, sent.bytes, shape=n, dtype="float32"
            )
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
    Maps an allocation that `export_memory` has exported, and returns a tensor over it.

    `bytes` is the size of the whole allocation. The descriptor stays yours, and may be closed
    at once.

    Keyword Args:
        shape: The tensor's shape. By default it has one axis, from `offset` to the end.
        dtype: The tensor's dtype.
        strides: Its strides, in elements. By default it is row-major.
        offset: Where its first element is in the allocation, in bytes.

    Raises:
        UsageError: If the descriptor is not of shareable memory, `bytes` is not its size, the
            tensor does not fit, or `strides` is given without `shape`.
    """

class MemoryStatistics:
    """A memory resource's use of memory, from `MemoryResource.statistics`."""

    used_bytes: int
    "The bytes that the resource has given out."
    reserved_bytes: int
    "The bytes that it holds from the system, used or not."
    peak_reserved_bytes: int
    "The most that it has held."

class MemoryResource(Handle):
    """
    A source of memory, such as a pool. It outlives its tensors.

    Get one from `Device.memory`, `Device.create_pool` or another of the device's methods.
    Allocate from it with `empty`, or in a stream's order with `Stream.empty`. Allocations are
    aligned to 256 bytes.

    Example:
        ::

            pool = device.create_pool(max_bytes=1 << 30)
            scratch = stream.empty((1024, 1024), "float32", memory=pool)
            print(pool.statistics().used_bytes)
    """

    @property
    def place(self) -> str:
        """The place of the resource's memory, such as 'cuda:0'."""

    def empty(self, shape: _Dims, dtype: _DType) -> Tensor:
        """
        Returns an uninitialised, row-major tensor that any stream can use at once.

        Raises:
            UsageError: If the shape or the dtype is not valid.
            OutOfMemory: If the resource has no room.
        """

    def grow(self, tensor: Tensor, shape: _Dims) -> Tensor:
        """
        Grows a tensor of virtual memory in place, and returns it with the new shape.

        The address and the bytes stay, so older views and graphs remain valid. Grow only the first
        axis if elements must keep their indices.

        Raises:
            UsageError: If the resource is not from `Device.create_virtual_memory`, `tensor` is not
                contiguous or does not begin one of its allocations, or the size exceeds the
                capacity.
            OutOfMemory: If the device has no room.

        Example:
            ::

                growing = device.create_virtual_memory(1 << 30)
                cache = growing.empty((1024, 128), "float16")
                cache = growing.grow(cache, (65536, 128))
        """

    def statistics(self) -> MemoryStatistics:
        """
        Returns the bytes that the resource has given out and holds, or zeros if it does not count.

        Raises:
            DeviceError: If the driver cannot report on a pool.
        """

    def trim(self, keep: int = 0) -> None:
        """
        Gives unused memory back to the system now, keeping up to `keep` bytes in all.

        A pool also does so by itself, for memory that has been unused for 5 seconds. Trimming
        pinned memory waits for the whole device.

        Raises:
            DeviceError: If the driver refuses.
        """

def advise(tensor: _Memory, advice: _Advice, place: _Place | None = None) -> None:
    """
    Gives the driver a hint about managed memory, which changes speed and never results.

    It does nothing on a GPU without concurrent managed access, as under WSL.

    Args:
        tensor: A tensor of managed memory.
        advice: `"read_mostly"`, `"preferred_location"` or `"accessed_by"`. To undo one,
            `"not_read_mostly"`, `"no_preferred_location"` or `"not_accessed_by"`.
        place: The place that the advice is about, by default the host.

    Raises:
        UsageError: If the memory is not managed, or the advice is unknown.

    Example:
        ::

            table = device.managed_memory().empty(n, "float32")
            tenure.advise(table, "read_mostly")
            stream.prefetch(table)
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
    Returns a tensor over foreign memory, whose first element is at `address`.

    Nothing checks the address or the place. If a stream is still writing the memory, call that
    stream's `mark_ready` with the result.

    Keyword Args:
        place: Where the memory is.
        owner: Any object that keeps the memory valid. It is kept until the tensor's last use.
        strides: The strides, in elements. By default the tensor is row-major.
        read_only: Whether commands refuse to write the tensor.

    Raises:
        UsageError: If the shape, the strides, the dtype or the name of the place is not valid.

    Example:
        ::

            array = numpy.zeros(8, "int32")
            view = tenure.from_address(array.ctypes.data, 8, "int32", place="host", owner=array)
    """

def check_races(on: bool = True) -> bool:
    """
    Turns the race check on or off, and returns whether it was on.

    `TENURE_CHECK=1` turns it on from the start. When two streams' commands conflict and nothing
    orders them, the check gives the error handler an `Error`, whatever the timing. The handler
    runs inside the call that queues the second command. A report gives the Python line of each
    command, and the line that called it. With no error handler the report is printed, and a
    process that would exit with status 0 exits with 66.

    - Both sides of a race must be Tenure's commands. The frameworks' own operators are not
      checked, nor is memory behind `unmanaged` or behind pointers in memory.
    - It follows PyTorch's `wait_stream`, events, every `synchronize`, a true `query`, and the
      waits inside autograd and `item()`. That uses PyTorch's GPU trace, which then stays on
      until the process ends.
    - It follows CuPy's `wait_event`, and `synchronize` or a true `done` of a stream or an
      event, by wrapping those methods.
    - It does not see raw waits, CuPy's `Device.synchronize` and `get`, or the default stream's
      implicit waits. So it reports the races that only those prevent.
    - It also reports a PyTorch operator that overtakes the commands of an exclusive batch.

    Raises nothing.
    """

class Kernel(Handle):
    """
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
    """

    @property
    def name(self) -> str:
        """
        The kernel's symbol, which is mangled unless the kernel is `extern "C"`.
        """

    @property
    def device(self) -> Device:
        """The device on which the kernel is loaded."""

    def typed(self, signature: str) -> Kernel:
        """
        Returns the kernel with a stated signature, against which launches check their arguments.

        Code that Tenure did not compile from CUDA C++ needs a signature before it takes Python's
        numbers. If the source is known and contradicts the signature, launches are refused.

        A signature lists types without names, as in `"float, const float*, int"`. A type is a
        dtype, an arithmetic type of CUDA C++, a pointer to either, `Strided<const float, 2>`, or
        `byte[24]` for a struct of that size.

        Raises:
            UsageError: If the signature cannot be parsed, or the number or sizes of its parameters
                are not the kernel's.
        """

    def strict(self) -> Kernel:
        """
        Returns the kernel with `inferred_signature` as its stated signature.

        Launches follow the inferred signature anyway. Call this to be sure that there is one.

        Raises:
            UsageError: If the kernel's source is unknown.
        """

    @staticmethod
    def borrow(device: Device, function: int, *, owner: object | None = None) -> Kernel:
        """
        Uses a `CUfunction` that another library has loaded.

        Its types are unknown, so give it a signature with `typed`.

        Keyword Args:
            owner: Any object that keeps the function's code loaded. It is kept until the kernel's
                last use.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
        """

    @property
    def signature(self) -> str | None:
        """
        The signature that `typed` or `strict` has stated, with dtypes' names, or `None`.
        """

    @property
    def inferred_signature(self) -> str | None:
        """
        The signature in the kernel's source, or `None` unless Tenure compiled it from CUDA C++.
        """

    def attributes(self) -> KernelAttributes:
        """
        Returns the kernel's use of registers, and of local, shared and constant memory.

        Raises:
            UsageError: If it is called inside a host call.
        """

    def blocks_per_multiprocessor(self, block_threads: int, shared_bytes: int = 0) -> int:
        """
        Returns how many blocks one multiprocessor runs at once, or zero if none can run.

        Args:
            block_threads: The threads of each block.
            shared_bytes: The dynamic shared memory of each block.

        Raises:
            UsageError: If `block_threads` is less than 1.
        """

    def full_occupancy(self, shared_bytes: int = 0) -> tuple[int, int]:
        """
        Returns `(grid, block)`: the smallest grid that fills the GPU, with the best block size.

        The block size is that with the highest occupancy, if each block has `shared_bytes` of
        dynamic shared memory.

        Raises:
            UsageError: If no block can have that much shared memory.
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
        Queues the kernel on the current stream of PyTorch or CuPy, like one of their operators.

        The arguments and keyword options are those of `Stream.launch`. At least one argument must
        be a tensor of one of those libraries. With tensors of both, the kernel goes to the first
        one's stream, and the other library's stream waits for it.

        `torch.compile` traces the call, also with `fullgraph=True`, dynamic shapes and
        `mode="reduce-overhead"`. You register no operator: each launch becomes one generic
        operator, which mutates the tensors that the kernel may write. That is tested with PyTorch
        2.11 and 2.13. On PyTorch 2.4 every launch breaks the graph.

        - Compile kernels outside the compiled function. A kernel that has been traced stays loaded
          until the process ends.
        - Arguments may be tensors, Python numbers, `bytes` and `None`, also inside `reads`,
          `writes`, `strided`, `address_of` and `as_is`. Each value of a `float` is a compilation of
          its own, so pass one that changes in a tensor.
        - A launch breaks the graph if it writes no tensor, uses a `__device__` variable, has
          `retain`, or has any other sort of argument. With `fullgraph=True` the error then names
          `launch_that_a_graph_cannot_describe`. Wrap such a launch, or a `Stream.launch`, in a
          `torch.library.custom_op`.
        - Compiled code keeps only the elements of a view. So a kernel must not index beyond its
          argument, even through `address_of`.

        Raises:
            UsageError: If no argument is a tensor of PyTorch or CuPy, or `Stream.launch` would
                refuse the launch.

        Example:
            ::

                x, y = torch.ones(n, device="cuda"), torch.zeros(n, device="cuda")
                kernel.launch(*tenure.cover(n, 256), 2.0, x, y, n)
        """
    _tracing_key: str | None

class Code(Handle):
    """
    Compiled code, from `compile`, `link`, a file or bytes.

    `bytes(code)` gives the plain cubin, PTX or LTO-IR. Kernels and variables that are loaded
    from the code stay valid after it is dropped. Each `Code` loads its own library, with its
    own variables. Code never changes, and can be pickled with its kernels' types.

    Example:
        ::

            code = tenure.compile(source, device)
            saxpy = code.kernel("saxpy")
            code.save("saxpy.cubin")
            again = tenure.Code.from_file("saxpy.cubin", device)
            saxpy = again.kernel("saxpy", "float, const float*, float*, int")
    """

    @staticmethod
    def from_bytes(image: str | Buffer, device: _Device | None = None) -> Code:
        """
        Copies a cubin, PTX, LTO-IR, a fatbin, an object or an archive.

        `device` is where `kernel` and `variable` load the code. Its kernels' types are unknown, so
        give `kernel` a signature.

        Raises:
            UsageError: If the image is truncated or of no such format, or is a `str` that is not
                PTX.
        """

    @staticmethod
    def from_file(path: _Path, device: _Device | None = None) -> Code:
        """
        Reads a file that `save` or nvcc wrote.

        `device` is where `kernel` and `variable` load the code. Its kernels' types are unknown, so
        give `kernel` a signature.

        Raises:
            UsageError: If the file cannot be read, is truncated or is of no known format.
        """

    def save(self, path: _Path) -> None:
        """
        Writes `bytes(code)` to a file.

        The file holds neither the kernels' types nor the option `names`. A pickle holds both.

        Raises:
            Error: If the file cannot be written. A file that was there is then unchanged.
        """

    @property
    def format(self) -> Literal["cubin", "ptx", "ltoir", "fatbin", "object", "archive"]:
        """The format: 'cubin', 'ptx', 'ltoir', 'fatbin', 'object' or 'archive'."""

    @property
    def log(self) -> str:
        """The compiler's warnings, also after a cache hit."""

    def symbol(self, name: str) -> str:
        """
        Returns the mangled symbol for one of the `names` that `compile` was given.

        Any other name is returned as it is.

        Raises nothing.
        """

    def kernel_names(self) -> list[str]:
        """
        Returns the kernels' symbols, sorted. For a cubin or PTX this needs no GPU.

        Raises:
            UsageError: If the code must be linked first, or is a fatbin that has no device.
        """

    def __bytes__(self) -> bytes: ...
    def library(self, device: _Device | None = None) -> Library:
        """
        Loads the code, once for each device, and returns the library.

        The default device is the one that the code was compiled or read for.

        Raises:
            UsageError: If the code has no device and none is given, or must be linked first.
            DeviceError: If the driver cannot load the code on that GPU.
        """

    def kernel(self, name: str, signature: str | None = None) -> Kernel:
        """
        Returns a kernel, which keeps its code loaded.

        Get kernels at the start: loading one waits for all the device's work.

        Args:
            name: The kernel's symbol, or any name that means just one kernel, such as `"scale"` or
                `"ns::reduce<float, 4>"`.
            signature: The parameters' types, as for `Kernel.typed`. Give them unless Tenure
                compiled the code from CUDA C++.

        Raises:
            UsageError: If no kernel or several have that name, the signature is not the kernel's,
                or the code has no device or must be linked first.
        """

    def variable(self, name: str, dtype: _DType = "uint8") -> Tensor:
        """
        Returns a `__device__`, `__constant__` or `__managed__` variable as a tensor of one axis.

        `name` is the variable's symbol or qualified name. The tensor has elements of `dtype`, and
        keeps the code loaded.

        Raises:
            UsageError: If there is no such variable, or its size is no multiple of the dtype's.
        """

class CacheOptions:
    """The settings of the compile cache, from `cache_options`."""

    enabled: bool
    "Whether results are cached."
    folder: str
    "Where results are kept on disk."
    disk_bytes: int
    "The most to keep on disk."
    memory_bytes: int
    "The most to keep in memory."

class CacheStatistics:
    """
    What the compile cache has done in this process and holds, from `cache_statistics`.
    """

    memory_hits: int
    "Results that were found in memory."
    disk_hits: int
    "Results that were found on disk."
    misses: int
    "Results that had to be compiled."
    uncacheable: int
    "Misses that were not stored, since Tenure could not tell what they depend on."
    entries: int
    "The number of entries on disk."
    bytes: int
    "The size of the entries on disk."
    problem: str
    "Why the folder cannot be used, and the fix. Empty if it can be used."

def cache_options() -> CacheOptions:
    """
    Returns the compile cache's options, with the folder filled in.

    Raises nothing.
    """

def set_cache_options(
    *,
    enabled: bool | None = None,
    folder: _Path | None = None,
    disk_bytes: int | None = None,
    memory_bytes: int | None = None,
) -> None:
    """
    Changes the compile cache's options that are given, and empties the cache in memory.

    Any number of processes can share the folder, and you can delete it at any time. If it
    cannot be used, compiles still succeed, and `cache_statistics` says why.

    Keyword Args:
        enabled: Whether results are cached. `TENURE_CACHE=0` turns the cache off whatever this
            says.
        folder: Where results are kept. An empty name means the default: `TENURE_CACHE_DIR`, or
            else `tenure` in `XDG_CACHE_HOME` or in `~/.cache`.
        disk_bytes: The most to keep on disk, at first 1 GiB. Zero keeps nothing there.
        memory_bytes: The most to keep in memory, at first 64 MiB. Zero keeps nothing there.

    Raises:
        UsageError: If the folder's name has a NUL character.
    """

def cache_statistics() -> CacheStatistics:
    """
    Returns this process's hits and misses in the compile cache, and what is on disk.

    Raises nothing.
    """

def clear_cache() -> None:
    """
    Removes every entry of the compile cache, in memory and on disk, and no other file.

    Raises:
        Error: If the folder cannot be used, or an entry cannot be removed.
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
    Compiles CUDA C++, NVVM IR or PTX, and returns the `Code`.

    It needs no GPU, and many threads may call it at once. Results are cached in memory and on
    disk. Tenure learns the parameter types of CUDA C++ kernels, and checks each launch against
    them. Host code beside the kernels is left out; guard what cannot be, such as `main`, with
    `#ifndef __CUDACC_RTC__`.

    Args:
        source: The source itself, as a `str` or `bytes`, or a file, as a `pathlib.Path`. A
            file's extension gives its language.
        target: A `Device`, or the `device` of a PyTorch tensor or a CuPy array. A
            `torch.device` without an index is PyTorch's current device. It may also be an
            architecture such as `"sm_90"`, or a pair such as `(device, "sm_90a")`.

    Keyword Args:
        language: `"cuda"`, `"nvvm"` or `"ptx"`, for a source that is no file. The default is
            CUDA C++.
        filename: What messages call the source. Quoted includes are looked for beside it.
        format: What to produce: `"cubin"`, `"ptx"` or `"ltoir"`.
        relocatable: Whether the code will be given to `link`. LTO-IR is always relocatable.
        names: Templates to instantiate and C++ names to look up, such as `"reduce<256>"`.
        defines: Macros, as a dict or as a list of `"NAME"` and `"NAME=value"`. In a dict,
            `None` gives a bare name, and `True` and `False` give 1 and 0.
        include_paths: Folders to search for headers, before the toolkit's.
        headers: The text of headers that are not on disk, by name.
        standard: The C++ standard, such as `"c++20"`. The compiler's default is C++17.
        precompile_headers: Whether to parse the leading includes once for all of this process's
            sources that share them.
        debug: Whether to add full debug information.
        line_info: Whether to add line numbers, for profilers.
        optimize: Whether to optimise. The default is on, unless `debug` is.
        fast_math: Whether to flush denormals, and approximate division, roots and `sinf` and
            its like.
        fma: Whether a multiply and an add may become one operation.
        max_registers: The limit for each thread, from 16 to 255. Zero leaves it to the
            compiler.
        early_start: Whether each kernel may start while the one before it is ending. Results
            stay the same. It has no effect before compute capability 9.0.
        flags: More flags, which go to the compiler as they are.
        cache: Whether to read and write the cache.

    Raises:
        CompileError: If the source is wrong.
        UsageError: If an option is not valid or could have no effect, the target is the host,
            or the file cannot be read.
        Unavailable: If the compiler is not installed. The message says what to install.

    Example:
        ::

            code = tenure.compile(source, device, defines={"TILE": 64})
            ptx = bytes(tenure.compile(source, "sm_90", format="ptx"))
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
    Links relocatable code, and returns the `Code`.

    All the LTO-IR among the inputs is optimised as one program, so a function in NVVM IR can be
    inlined into C++. The result knows the `names` of its inputs.

    Args:
        inputs: `Code` objects, and files as `pathlib.Path`: relocatable cubins, PTX, LTO-IR,
            fatbins, host objects and static libraries.
        target: A device, an architecture or both, as for `compile`.

    Keyword Args:
        format: `"cubin"`, or `"ptx"` if every input is LTO-IR.
        debug: Whether to add full debug information.
        line_info: Whether to add line numbers, for profilers.
        optimize: Whether to optimise. The default is on, unless `debug` is.
        fast_math: Whether LTO-IR flushes denormals, and approximates division and roots.
        fma: Whether a multiply and an add in LTO-IR may become one operation.
        max_registers: The limit for each thread, from 16 to 255. Zero leaves it to the linker.
        flags: More flags for nvJitLink. Objects from `nvcc -dlto` need `"-lto"`.
        cache: Whether to read and write the cache.

    Raises:
        CompileError: If the inputs do not link, or nvJitLink is older than their compiler.
        UsageError: If an option is not valid or could have no effect, or a file cannot be read.
        Unavailable: If nvJitLink is not installed.

    Example:
        ::

            part = tenure.compile(source, device, format="ltoir")
            saxpy = tenure.link([part], device).kernel("saxpy")
    """

class CompilerInfo:
    """One of NVIDIA's compiler libraries, from `compilers`."""

    name: str
    "One of 'nvrtc', 'nvvm' and 'nvjitlink'."
    version: int
    "The library's version: 13000 for 13.0."
    path: str
    "The library's file."
    resources: list[str]
    "Other files that the compiler uses: folders of headers, or libdevice."
    problem: str
    "Why the compiler is unusable, and the fix. Empty if it is usable."

def compilers() -> list[CompilerInfo]:
    """
    Opens NVRTC, NVVM and nvJitLink, and describes each. It needs no GPU.

    If `CUDA_HOME` or `CUDA_PATH` is set, Tenure looks only there. Otherwise NVIDIA's wheels
    along `sys.path` come first. A compiler that is missing has a `problem`.

    Raises nothing.
    """

class Library(Handle):
    """
    Code that is loaded on a device, from `Device.load` or `Code.library`.

    Its kernels and variables keep it loaded. Unloading stalls a GPU, so Tenure unloads a
    dropped library only when the device is idle. A library keeps a copy of its bytes on the
    host, so that its kernels can be pickled.

    Example:
        ::

            library = device.load(pathlib.Path("saxpy.cubin"))
            print(library.kernel_names())
            saxpy = library.kernel("saxpy", "float, const float*, float*, int")
    """

    @staticmethod
    def borrow(device: Device, native: int) -> Library:
        """
        Uses a `CUlibrary` without taking it over. It must outlive the work on its kernels.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
        """

    @staticmethod
    def adopt(device: Device, native: int) -> Library:
        """
        Takes over a `CUlibrary`, and unloads it after its last use.

        A GPU's library is taken over even if the call raises.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
        """

    def kernel(self, name: str, signature: str | None = None) -> Kernel:
        """
        Returns a kernel, which keeps its code loaded.

        Get kernels at the start: loading one waits for all the device's work.

        Args:
            name: The kernel's symbol, or any name that means just one kernel, such as `"scale"` or
                `"ns::reduce<float, 4>"`.
            signature: The parameters' types, as for `Kernel.typed`. Give them unless Tenure
                compiled the code from CUDA C++.

        Raises:
            UsageError: If no kernel or several have that name, the signature is not the kernel's,
                or the code has no device or must be linked first.
        """

    def kernel_names(self) -> list[str]:
        """
        Returns the kernels' symbols, sorted.

        Raises:
            UsageError: If it is called inside a host call.
        """

    def variable(self, name: str, dtype: _DType = "uint8") -> Tensor:
        """
        Returns a `__device__`, `__constant__` or `__managed__` variable as a tensor of one axis.

        `name` is the variable's symbol or qualified name. The tensor has elements of `dtype`, and
        keeps the code loaded.

        Raises:
            UsageError: If there is no such variable, or its size is no multiple of the dtype's.
        """

class KernelAttributes:
    """
    The resources that a kernel's machine code needs, from `Kernel.attributes`.
    """

    registers: int
    "The registers of each thread."
    local_bytes: int
    "The local memory of each thread: its stack and its spilled registers."
    static_shared_bytes: int
    "The shared memory of each block, without a launch's `shared_bytes`."
    constant_bytes: int
    "The constant memory that the kernel needs."
    max_block_threads: int
    "The most threads that a block of this kernel can have."
    architecture: int
    "The architecture of the machine code: 90 for sm_90."

class TensorMap(Handle):
    """
    A descriptor for the Tensor Memory Accelerator, which keeps its tensor alive.

    Pass it for a `const __grid_constant__ CUtensorMap` parameter, which is `byte[128]` in a
    signature. The kernel's coordinates list the last axis first. A map needs compute capability
    9.0.

    The tensor has 1 to 5 axes, and elements of 1, 2, 4 or 8 bytes. Its last axis must have no
    gaps. Its address and its other strides must be multiples of 16 bytes.

    Keyword Args:
        box: The tile that one copy moves, in the tensor's order of axes: from 1 to 256 elements
            along each, and a multiple of 16 bytes along the last.
        steps: The step along each axis, from 1 to 8, but 1 along the last. The default is all
            ones.
        swizzle_bytes: The span of the shared-memory swizzle: 32, 64 or 128, or 0 for none. A
            row of the box must fit in it.
        l2_fetch_bytes: How much a miss in L2 fetches: 64, 128 or 256, or 0 for the default.
        fill_with_nan: Whether elements outside a floating-point tensor read as NaN, and not
            zero.

    Raises:
        UsageError: If the device, the tensor or an option breaks one of these rules.

    Example:
        ::

            matrix = device.empty((256, 256), "float32")
            tiles = tenure.TensorMap(device, matrix, box=(64, 32), swizzle_bytes=128)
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
        """
        Describes a tensor, with the options that the class explains.

        Raises:
            UsageError: If the device, the tensor or an option breaks one of the class's rules.
        """

    @property
    def tensor(self) -> Tensor:
        """The tensor that the map describes."""

class NodeChange:
    """
    Changes what one node does. `Node.change` and `Executable.change` return this.

    `set_argument` replaces one argument of a kernel. Each other method replaces the whole
    operation with another of the same type. What the node used before is released after its
    last use. A change takes effect in full, or raises.

    A kernel node keeps its `cluster`, `cooperative`, `programmatic` and `priority` options. An
    executable also refuses to move one side of a copy to another device or kind of memory, and
    to change between kernels with and without `early_start`. Instantiate a new graph for those.
    """

    def set_argument(self, index: int, value: _Argument | None) -> None:
        """
        Replaces one argument of a kernel node, with any value that `Stream.launch` takes.

        A Python number is converted by the signature of `Node.kernel`.

        Raises:
            UsageError: If the node is not a launch that went through Tenure, there is no such
                argument, or the value does not suit the parameter. Also after an
                `Executable.update` with a graph that was built by other calls.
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
        """
        Makes a kernel node, with the arguments and keyword options of `Stream.launch`.

        Raises:
            UsageError: If `Stream.launch` would refuse the launch, or a changed node cannot take
                it.
        """

    def copy(self, to: _Memory, source: _Memory, *, retain: _Retained | None = None) -> None:
        """
        Makes a node that copies `source` to `to`, which have one shape and dtype.

        Keyword Args:
            retain: More to keep alive for the node, as for `Stream.launch`.

        Raises:
            UsageError: If `Stream.copy` would refuse the copy, it needs a staging buffer, or a
                changed node cannot take it. Pinned memory needs no staging.
        """

    def fill(self, to: _Memory, value: _Value, *, retain: _Retained | None = None) -> None:
        """
        Makes a node that sets every element of `to` to a number, a sized scalar or bytes.

        Keyword Args:
            retain: More to keep alive for the node, as for `Stream.launch`.

        Raises:
            UsageError: If `Stream.fill` would refuse the fill, or a changed node cannot take it.
        """

    def call(self, function: Callable[[], object], *, retain: _Retained | None = None) -> None:
        """
        Makes a node that runs `function()` on the host, under the rules of `Stream.call`.

        A function that refers to its own graph is never released.

        Keyword Args:
            retain: More to keep alive for the node, as for `Stream.launch`.

        Raises:
            UsageError: If the graph is a conditional's body, or a changed node is of another type.
        """

    def record(self, event: Event) -> None:
        """
        Makes a node that records an event, which work outside the graph can wait for.

        Raises:
            UsageError: If the event is of another device, the graph is a conditional's body, or a
                changed node is of another type.
        """

    def wait(self, event: Event) -> None:
        """
        Makes a node that waits for an event's latest record.

        Raises:
            UsageError: If the event is the host's, the graph is a conditional's body, or a changed
                node is of another type.
        """

    def retain(self, objects: _Retained) -> None:
        """
        Makes an empty node that keeps a tensor, a handle or a list of them alive.

        Raises:
            UsageError: If that would close a cycle of handles, or a changed node is of another
                type.
        """

class Node:
    """
    A node of a graph, which keeps the graph alive.

    Each call that adds to a graph returns the new node. Nodes can be compared and hashed. A node
    that has been removed raises `UsageError` when it is read or changed.

    Example:
        ::

            graph = tenure.Graph(device)
            first, second = graph.fill(x, 1.0), graph.fill(y, 2.0)
            second.remove_dependency(first)  # The two fills may now run together.
            second.change().fill(y, 3.0)
    """

    @property
    def type(self) -> _NodeType:
        """
        What the node does, such as 'kernel' or 'copy'. Another library's may be 'other'.
        """

    @property
    def graph(self) -> Graph:
        """The graph, or the conditional's body, that the node is in."""

    @property
    def kernel(self) -> Kernel | None:
        """
        The node's kernel, or `None` unless it is a launch that went through Tenure.
        """

    @property
    def label(self) -> str:
        """A name for `Graph.to_dot`."""

    @label.setter
    def label(self, arg: str, /) -> None: ...
    @property
    def body_count(self) -> int:
        """The number of bodies, which is zero unless the node is a conditional."""

    def body(self, index: int = 0) -> Graph:
        """
        Returns the body number `index` of a conditional node, as a graph to add nodes to.

        A body cannot have host calls, events or memory nodes. To fill a body by capture, `embed`
        the captured graph.

        Raises:
            UsageError: If the node has no such body.
        """

    def dependencies(self) -> list[Node]:
        """
        Returns the nodes that this node directly follows.

        Raises:
            UsageError: If the node has been removed.
        """

    def dependents(self) -> list[Node]:
        """
        Returns the nodes that directly follow this node.

        Raises:
            UsageError: If the node has been removed.
        """

    def add_dependency(self, earlier: Node) -> None:
        """
        Makes this node run after the node `earlier`.

        Raises:
            UsageError: If that would close a cycle, or `earlier` is of another graph or body.
        """

    def remove_dependency(self, earlier: Node) -> None:
        """
        Removes the edge from the node `earlier` to this node.

        Raises:
            UsageError: If `earlier` is of another graph or body, or the graph has memory nodes or
                was captured with `reuse_memory`.
        """

    def change(self) -> NodeChange:
        """
        Returns a `NodeChange` that changes this node in its graph.

        Executables and clones that were made before keep what they had.

        Raises nothing.
        """

    def remove(self) -> None:
        """
        Removes the node and its edges, and releases what only this node used.

        Raises:
            UsageError: If the graph has memory nodes, or was captured with `reuse_memory`.
        """

    def native(self) -> int:
        """
        Returns the `CUgraphNode`. That counts as giving out the graph's native handle.

        Raises:
            UsageError: If the node has been removed.
        """

class Condition:
    """
    A value that kernels set, and that decides one conditional node of their graph.

    Get one from `Graph.create_condition`, and pass it to a kernel of the same graph. The kernel
    takes a `cudaGraphConditionalHandle`, which is `uint64` in a signature, and calls
    `cudaGraphSetConditional`.

    Example:
        ::

            graph = tenure.Graph(device)
            again = graph.create_condition(1)
            graph.run_while(again).body().launch(count_down, 1, 1, again, left)
    """

    def native(self) -> int:
        """
        Returns the `CUgraphConditionalHandle`, to put in a struct argument.

        Raises nothing.
        """

class GraphMemory:
    """
    Memory that exists between two nodes of a replay, and that only the graph's nodes can use.

    Example:
        ::

            graph = tenure.Graph(device)
            scratch = graph.allocate(n, "float32")
            graph.fill(scratch.tensor, 1.0)
            graph.copy(y, scratch.tensor)
            graph.free(scratch)
    """

    @property
    def node(self) -> Node:
        """The node that allocates the memory."""

    @property
    def tensor(self) -> Tensor:
        """The memory, for the nodes between `node` and the node that frees it."""

class GraphPosition(Handle):
    """
    Where new nodes go: the end of a `Graph`, or the place that `Graph.after` returns.

    Each method adds a node there. The graph holds what the node uses, including the storage of
    a PyTorch tensor.
    """

    def join(self) -> Node:
        """
        Adds an empty node, which only orders other nodes.

        Raises:
            UsageError: If a node that it would follow has been removed.
        """

    def embed(self, child: Graph) -> Node:
        """
        Adds a copy of the graph `child`, as it is now, as one node.

        Raises:
            UsageError: If `child` is of another device, or has conditional or memory nodes.
        """

    def allocate(self, shape: _Dims, dtype: _DType) -> GraphMemory:
        """
        Adds a node that allocates a row-major tensor at each replay.

        The graph must also `free` the memory. For ordinary memory, just pass any tensor to a node.

        Raises:
            UsageError: If the tensor would be empty, or the graph is a conditional's body.
        """

    def free(self, memory: GraphMemory) -> Node:
        """
        Adds a node that frees the memory which `allocate` returned.

        Raises:
            UsageError: If the memory is already freed, or is another graph's.
        """

    def run_if(self, condition: Condition) -> Node:
        """
        Adds a node that runs its `Node.body` if the condition is not zero.

        Raises:
            UsageError: If the condition is another graph's, or already decides a node.
        """

    def run_if_else(self, condition: Condition) -> Node:
        """
        Adds a node that runs `body(0)` if the condition is not zero, and otherwise `body(1)`.

        Raises:
            UsageError: If the condition is another graph's, or already decides a node.
        """

    def run_while(self, condition: Condition) -> Node:
        """
        Adds a node that runs its `Node.body` for as long as the condition is not zero.

        Raises:
            UsageError: If the condition is another graph's, or already decides a node.
        """

    def run_switch(self, condition: Condition, bodies: int) -> Node:
        """
        Adds a node with `bodies` bodies, which runs the body whose index is the condition.

        If there is no such body, the node runs none.

        Raises:
            UsageError: If `bodies` is zero or too large, or the condition is another graph's or
                already decides a node.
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
    ) -> Node:
        """
        Makes a kernel node, with the arguments and keyword options of `Stream.launch`.

        Raises:
            UsageError: If `Stream.launch` would refuse the launch, or a changed node cannot take
                it.
        """

    def copy(self, to: _Memory, source: _Memory, *, retain: _Retained | None = None) -> Node:
        """
        Makes a node that copies `source` to `to`, which have one shape and dtype.

        Keyword Args:
            retain: More to keep alive for the node, as for `Stream.launch`.

        Raises:
            UsageError: If `Stream.copy` would refuse the copy, it needs a staging buffer, or a
                changed node cannot take it. Pinned memory needs no staging.
        """

    def fill(self, to: _Memory, value: _Value, *, retain: _Retained | None = None) -> Node:
        """
        Makes a node that sets every element of `to` to a number, a sized scalar or bytes.

        Keyword Args:
            retain: More to keep alive for the node, as for `Stream.launch`.

        Raises:
            UsageError: If `Stream.fill` would refuse the fill, or a changed node cannot take it.
        """

    def call(self, function: Callable[[], object], *, retain: _Retained | None = None) -> Node:
        """
        Makes a node that runs `function()` on the host, under the rules of `Stream.call`.

        A function that refers to its own graph is never released.

        Keyword Args:
            retain: More to keep alive for the node, as for `Stream.launch`.

        Raises:
            UsageError: If the graph is a conditional's body, or a changed node is of another type.
        """

    def record(self, event: Event) -> Node:
        """
        Makes a node that records an event, which work outside the graph can wait for.

        Raises:
            UsageError: If the event is of another device, the graph is a conditional's body, or a
                changed node is of another type.
        """

    def wait(self, event: Event) -> Node:
        """
        Makes a node that waits for an event's latest record.

        Raises:
            UsageError: If the event is the host's, the graph is a conditional's body, or a changed
                node is of another type.
        """

    def retain(self, objects: _Retained) -> Node:
        """
        Makes an empty node that keeps a tensor, a handle or a list of them alive.

        Raises:
            UsageError: If that would close a cycle of handles, or a changed node is of another
                type.
        """

    def invoke(self, function: Callable[..., object], *arguments: object) -> Node:
        """
        Captures `function(native, *arguments)` now, and adds its work as a child graph.

        The function and its arguments follow the rules of `Stream.invoke`. What the function raises
        is passed on.

        Raises:
            UsageError: If the function has a closure or default values, or cannot be captured: it
                waits, queues a host function, copies ordinary host memory or frees a PyTorch
                tensor.
        """

class Executable(Handle):
    """
    A graph that is ready to replay, with `stream.launch(executable)`.

    Get one from `Graph.instantiate`. It keeps what its nodes use, and does not need the graph
    to stay. A change affects only later replays, and what it replaces is released once the
    earlier replays have ended.

    Example:
        ::

            graph = tenure.Graph(device)
            node = graph.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)
            executable = graph.instantiate()
            stream.launch(executable)
            executable.change(node).set_argument(0, 3.0)
            stream.launch(executable)
    """

    def upload(self, stream: Stream) -> None:
        """
        Queues the set-up of the first replay on `stream`, ahead of time.

        Raises:
            UsageError: If the stream is of another device.
        """

    def update(self, graph: Graph) -> None:
        """
        Takes every node's parameters from a graph of the same shape, and releases the old ones.

        Unless both graphs were built by the same calls and neither native handle has been given
        out, `NodeChange.set_argument` is refused afterwards.

        Raises:
            UsageError: If the driver refuses the graph. The message has the reason, and nothing
                changes.
        """

    def change(self, node: Node) -> NodeChange:
        """
        Returns a `NodeChange` that changes a node in this executable only.

        `node` is of the graph that was instantiated, even after an `update`.

        Raises nothing.
        """

    def set_enabled(self, node: Node, enabled: bool) -> None:
        """
        Turns a kernel, copy or fill node off or on for later replays.

        A disabled node does nothing, but keeps its arguments.

        Raises:
            UsageError: If the node is of another type, or not of the graph that was instantiated.
        """

class Graph(GraphPosition):
    """
    Work that is described once and replayed. A graph keeps what its nodes use.

    Build one with the methods of `GraphPosition`, or get one from `Stream.capture`. A new node
    runs after all the nodes so far, unless it is added through `after`.

    A graph with memory or conditional nodes cannot be cloned or embedded, and has one
    executable at a time. Once `native` has given out the `CUgraph`, raw clones and raw
    executables keep the nodes' memory too.

    Example:
        ::

            graph = tenure.Graph(device)
            root = graph.join()
            graph.after(root).fill(x, 1.0)
            graph.after(root).fill(y, 0.0)
            graph.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)  # After both fills.
            stream.launch(graph.instantiate())
    """

    def __init__(self, device: Device) -> None:
        """
        Makes an empty graph for a GPU.

        Raises:
            UsageError: If `device` is the host.
            Unavailable: If the `graph` plugin is missing.
        """

    @staticmethod
    def adopt(device: Device, native: int) -> Graph:
        """
        Takes over a `CUgraph`. You must keep alive what its existing nodes use.

        A GPU's graph is taken over even if the call raises, unless the `graph` plugin is missing.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
        """

    @property
    def device(self) -> Device:
        """The device on which the graph runs."""

    def after(self, *nodes: Node) -> GraphPosition:
        """
        Returns a position at which each new node follows exactly these nodes.

        With no nodes, a new node follows nothing.

        Raises:
            UsageError: If a node is of another graph or body.
        """

    def create_condition(self, initial: int = 0) -> Condition:
        """
        Creates a `Condition`, which must then decide exactly one conditional node.

        Each replay starts with the value `initial`.

        Raises:
            DeviceError: If the driver refuses.
        """

    def nodes(self) -> list[Node]:
        """
        Returns the graph's nodes, without those inside bodies and child graphs.

        Raises:
            DeviceError: If the driver cannot list them.
        """

    def clone(self) -> Graph:
        """
        Returns a copy of the graph, which can be changed on its own.

        Raises:
            UsageError: If the graph has conditional or memory nodes, or is a conditional's body.
        """

    def find(self, original: Node) -> Node:
        """
        Returns this clone's copy of a node of the original graph.

        Raises:
            UsageError: If this graph is not a clone of the node's graph.
        """

    def instantiate(self) -> Executable:
        """
        Returns an `Executable` of the graph. Later changes to the graph do not affect it.

        Raises:
            UsageError: If an allocation has no free node, a condition decides no node, or the graph
                is a conditional's body. Also if it has memory or conditional nodes, and still has
                an executable.
        """

    def to_dot(self) -> str:
        """
        Returns the graph in Graphviz's DOT language, with kernel names and labels.

        Raises:
            DeviceError: If the driver cannot list the nodes.
        """

class Capture:
    """
    The context manager of `Stream.capture`. An exception in its block discards the work.
    """

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...
    @property
    def graph(self) -> Graph:
        """
        The captured graph. Reading it raises `UsageError` until the block has ended with no error.
        """

class LiveOwner:
    """
    One owner in a `Snapshot`: an object that releases one resource, such as memory or a stream.
    """

    @property
    def id(self) -> int:
        """A number that is unique in the process, in order of creation."""

    @property
    def kind(self) -> str:
        """
        What it is, such as 'buffer', 'cuda.stream' or, for `own`, 'python.object'.
        """

    @property
    def label(self) -> str:
        """The handle's label, which is empty unless it was set."""

    @property
    def bytes(self) -> int:
        """The bytes of memory that the owner itself holds."""

    @property
    def handles(self) -> int:
        """How many handles the program holds."""

    @property
    def keeps_alive(self) -> list[int]:
        """The ids of the owners that this owner keeps alive."""

    @property
    def in_use_on(self) -> list[int]:
        """The ids of the streams whose work uses it."""

    @property
    def held_by(self) -> int:
        """
        The id of the next owner on the path that holds this one, or zero at the root.
        """

    @property
    def root(self) -> int:
        """The id of the last owner on the path that holds this one."""

    @property
    def hold(self) -> Literal["plugin", "handle", "work", "release"]:
        """
        What holds the root, and so when the owner goes.

        - `"plugin"`: a loaded plugin keeps it for its own use.
        - `"handle"`: the program has a handle, and must drop it.
        - `"work"`: only work that is not known to have finished.
        - `"release"`: nothing. Its release is due, or waits for its device to be idle.
        """

class Snapshot:
    """
    The owners that were alive at one moment, oldest first, from `snapshot` or `leaks`.

    Printing a snapshot shows the shortest path that holds each owner. Iterating over it gives a
    `LiveOwner` for each. A library's copy of its bytes has the kind `python.image`.

    Example:
        ::

            tenure.track_owners()  # Before the objects are made.
            weights = device.empty(4096, "uint8")
            weights.label = "weights"
            print(tenure.snapshot())
            print(tenure.Snapshot(owner for owner in tenure.leaks() if owner.bytes).to_dot())
    """

    def __init__(self, owners: Iterable[LiveOwner]) -> None:
        """
        Makes a snapshot of some of another snapshot's owners.

        Raises:
            TypeError: If an item is not a `LiveOwner`.
        """

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[LiveOwner]: ...
    def to_json(self) -> str:
        """
        Returns a JSON array of objects, whose keys are the fields of `LiveOwner`.

        Raises nothing.
        """

    def to_dot(self) -> str:
        """
        Returns the owners in Graphviz's DOT language.

        An arrow goes from what holds to what is held. Bold arrows are holding paths, and dashed
        arrows are work.

        Raises nothing.
        """

def track_owners(on: bool = True) -> None:
    """
    Starts or stops recording the owners that are created, for `snapshot` and `leaks`.

    Owners that were created earlier are not recorded, so call it before anything else. While it
    is on, creating and releasing an owner each take a lock.

    Raises nothing.
    """

def snapshot() -> Snapshot:
    """
    Returns the tracked owners that have not been released, and what holds each.

    It is empty unless `track_owners` was called. It does not ask the GPU which work has
    finished, so call `collect` first to be current.

    Raises nothing.
    """

def leaks() -> Snapshot:
    """
    Returns the part of a `snapshot` that stays until the program drops a handle.

    With `TENURE_LEAK_REPORT=1`, Tenure tracks owners from the start and prints this at exit.

    Raises nothing.
    """

class PluginInfo:
    """One plugin, from `plugins`."""

    name: str
    "The plugin's name."
    path: str
    "The plugin's file."
    services: list[str]
    "The names of the services that it offers."
    problem: str
    "Why the plugin is unusable, and the fix. Empty if it is usable."

def plugins() -> list[PluginInfo]:
    """
    Returns every plugin that is loaded, or was found and failed to load.

    Plugins are the `.so` files in the folders of `TENURE_PLUGIN_PATH`, and then Tenure's own.
    Each is asked whether it can work, which opens the libraries that it needs.

    Raises nothing.
    """

def load_plugin(name_or_path: _Path) -> str:
    """
    Loads a plugin, and returns its name. Loading the same file again does nothing.

    A `pathlib.Path`, or a `str` with a slash, is the plugin's file. Any other `str` is a file's
    name without `.so`, which is looked for in the folders that `plugins` searches.

    Raises:
        PluginError: If the plugin is not found, or cannot be loaded.
        UsageError: If the name has a NUL character.
    """

def unload_plugin(name: str) -> None:
    """
    Withdraws a plugin's services. The objects that it made still work.

    Raises:
        UsageError: If no plugin of that name is loaded.
    """

class CommunicationGroup:
    """The context manager of `Communicator.group`."""

    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, value: object, trace: object, /) -> None: ...

class Communicator(Handle):
    """
    One rank's part in a set of GPUs that exchange tensors through NCCL.

    All ranks must make the same calls in the same order, with the same sizes. A call takes any
    library's tensors, keeps them until it has finished, and can be captured. The tensors must
    have one dtype and no gaps, and be on the communicator's GPU, pinned or managed. Other
    tensors raise `UsageError`.

    - Load kernels before the first collective. Loading waits for the device, and so for the
      other ranks.
    - A communicator fails if NCCL reports an error, its work exceeds the timeout, or `abort` is
      called. Its work is then ended, and what that wrote is undefined. The next wait for such
      work raises `DeviceError`, as do later calls. Streams stay usable.
    - A dropped communicator is destroyed in the next `tenure.synchronize()`, start or split, or
      at exit. Drop it on all its ranks before any of them synchronizes.

    Example:
        ::

            device = tenure.Device.cuda(tenure.Communicator.local_rank())
            world = tenure.Communicator.from_environment(device, timeout=60)
            world.all_reduce(tenure.current_stream(x), x, reduction="average")
    """

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""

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
        Joins the ranks that torchrun, mpirun or srun has started, or makes a world of one.

        Rank 0 hands NCCL's id out over TCP, on the first free one of the 8 ports after
        `MASTER_PORT`. The exchange has no authentication, so whoever can reach that port during the
        start can take a rank's place. Ctrl-C ends the start.

        Keyword Args:
            start_timeout: The seconds within which all ranks must come.
            timeout: The seconds that queued communication may take, including the work ahead of it
                on its stream. After that the communicator fails.

        Raises:
            UsageError: If `device` is the host, a timeout is not positive, or the launcher's
                variables are incomplete or not valid.
            Unavailable: If NCCL is not installed, or some ranks have not come in time.
        """

    @staticmethod
    def local_rank() -> int:
        """
        Returns this process's number among the ranks on its machine, to choose a GPU by.

        It is zero if no launcher started the process.

        Raises:
            UsageError: If the launcher's variables are not valid.
        """

    @staticmethod
    def create_id() -> bytes:
        """
        Returns a new id for `join`.

        One process creates the id, sends it to the others, and stays until all have joined.

        Raises:
            Unavailable: If NCCL is not installed.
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
        """
        Joins the `size` ranks that have the same `id`, as the rank `rank`. Ctrl-C ends the wait.

        Keyword Args:
            start_timeout: The seconds within which all ranks must come.
            timeout: The seconds that queued communication may take before the communicator fails.

        Raises:
            UsageError: If `device` is the host, `id` is not from `create_id`, `rank` is not below
                `size`, or a timeout is not positive.
            Unavailable: If NCCL is not installed, or some ranks have not come in time.
        """

    @staticmethod
    def borrow(device: Device, native: int, *, owner: object | None = None) -> Communicator:
        """
        Uses another library's `ncclComm_t`. Tenure neither times its work nor ends it.

        Keyword Args:
            owner: Any object that keeps the communicator valid. It is kept until the last use.

        Raises:
            UsageError: If the handle is null, or `device` is the host.
            Unavailable: If NCCL is not installed.
        """

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """
        Returns a communicator of the ranks that give the same `color`, in the order of `key`.

        All ranks must call it. A rank whose color is `None` gets `None`. The result has this
        communicator's timeout. Ctrl-C ends the split by aborting this communicator.

        Raises:
            UsageError: If `color` is negative, or a group is open.
            DeviceError: If the communicator has failed.
        """

    def abort(self) -> None:
        """
        Makes the communicator fail now, without waiting. Its queued work is ended.

        Before a global-mode capture, such as `torch.cuda.graph`, drop an aborted communicator and
        call `tenure.synchronize()`.

        Raises:
            UsageError: If the communicator is borrowed.
        """

    def all_reduce(
        self,
        stream: Stream,
        to: _Memory,
        source: _Memory | None = None,
        *,
        reduction: _Reduction = "sum",
    ) -> None:
        """
        Queues a reduction of all ranks' `source` into each rank's `to`.

        The two have one shape and dtype. Without `source`, `to` is reduced in place.

        Keyword Args:
            reduction: `"sum"`, `"product"`, `"min"`, `"max"` or `"average"`. Floats, and integers
                of 8, 32 or 64 bits, have all of them. Complex numbers have `"sum"` and `"average"`,
                and `bool` has `"min"` and `"max"`.

        Raises:
            UsageError: If the tensors do not match, or their dtype has no such reduction.
            DeviceError: If the communicator has failed.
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
        """
        Queues a reduction of all ranks' `source` into `to` on the rank `root`.

        On the other ranks `to` is ignored, and may be `None`.

        Keyword Args:
            reduction: `"sum"`, `"product"`, `"min"`, `"max"` or `"average"`, as for `all_reduce`.

        Raises:
            UsageError: If the tensors do not match, their dtype has no such reduction, or `root` is
                no rank.
            DeviceError: If the communicator has failed.
        """

    def broadcast(self, stream: Stream, tensor: _Memory, root: int) -> None:
        """
        Queues a copy of the tensor on the rank `root` into every other rank's tensor.

        Raises:
            UsageError: If the tensor has gaps, or `root` is no rank.
            DeviceError: If the communicator has failed.
        """

    def all_gather(self, stream: Stream, whole: _Memory, part: _Memory) -> None:
        """
        Queues a gather of every rank's `part` into each rank's `whole`.

        The parts are stacked on a new first axis, or joined along their own first axis. `part` may
        be this rank's slice of `whole`.

        Raises:
            UsageError: If `whole` does not consist of one part for each rank.
            DeviceError: If the communicator has failed.
        """

    def reduce_scatter(
        self, stream: Stream, part: _Memory, whole: _Memory, *, reduction: _Reduction = "sum"
    ) -> None:
        """
        Queues a reduction of all ranks' `whole`, of which each rank gets its own `part`.

        The shapes are those of `all_gather`.

        Keyword Args:
            reduction: `"sum"`, `"product"`, `"min"`, `"max"` or `"average"`, as for `all_reduce`.

        Raises:
            UsageError: If `whole` does not consist of one part for each rank, or the dtype has no
                such reduction.
            DeviceError: If the communicator has failed.
        """

    def all_to_all(self, stream: Stream, to: _Memory, source: _Memory) -> None:
        """
        Queues an exchange in which part j of rank i's `source` becomes part i of rank j's `to`.

        The parts are equal slices of the first axis.

        Raises:
            UsageError: If the tensors differ in shape or overlap, or the number of ranks does not
                divide the first axis.
            DeviceError: If the communicator has failed.
        """

    def send(self, stream: Stream, source: _Memory, peer: int) -> None:
        """
        Queues a send of `source` to the rank `peer`.

        The send holds its stream up until the peer receives. So ranks that both send and receive
        must do so in a `group`.

        Raises:
            UsageError: If the tensor has gaps, or `peer` is no rank.
            DeviceError: If the communicator has failed.
        """

    def receive(self, stream: Stream, to: _Memory, peer: int) -> None:
        """
        Queues a receive, into `to`, of what the rank `peer` sends.

        Raises:
            UsageError: If the tensor has gaps or is read-only, or `peer` is no rank.
            DeviceError: If the communicator has failed.
        """

    @staticmethod
    def group() -> CommunicationGroup:
        """
        Returns a context manager whose calls to any communicator are queued together at its end.

        The calls run at the same time, so one cannot use another's result. If the block raises,
        none is queued. Do not use the calls' streams from another thread meanwhile. A capture goes
        around a group, and not inside it.

        Raises:
            UsageError: As the block ends, if one call writes memory that another uses. Nothing is
                then queued.

        Example:
            ::

                world = tenure.Communicator.from_environment(device)
                with world.group():
                    world.send(stream, x, (world.rank + 1) % world.size)
                    world.receive(stream, y, (world.rank - 1) % world.size)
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
