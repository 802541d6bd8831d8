/// The docstrings of library.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* kernel_borrow = R"doc(
Uses a `CUfunction` that another library has loaded.

Its types are unknown, so give it a signature with `typed`.

Keyword Args:
    owner: Any object that keeps the function's code loaded. It is kept until the kernel's
        last use.

Raises:
    UsageError: If the handle is null, or `device` is the host.
)doc";

constexpr const char* attributes = R"doc(
Returns the kernel's use of registers, and of local, shared and constant memory.

Raises:
    UsageError: If it is called inside a host call.
)doc";

constexpr const char* blocks_per_multiprocessor = R"doc(
Returns how many blocks one multiprocessor runs at once, or zero if none can run.

Args:
    block_threads: The threads of each block.
    shared_bytes: The dynamic shared memory of each block.

Raises:
    UsageError: If `block_threads` is less than 1.
)doc";

constexpr const char* full_occupancy = R"doc(
Returns `(grid, block)`: the smallest grid that fills the GPU, with the best block size.

The block size is that with the highest occupancy, if each block has `shared_bytes` of
dynamic shared memory.

Raises:
    UsageError: If no block can have that much shared memory.
)doc";

constexpr const char* tensor_map = R"doc(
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
)doc";

constexpr const char* tensor_map_init = R"doc(
Describes a tensor, with the options that the class explains.

Raises:
    UsageError: If the device, the tensor or an option breaks one of the class's rules.
)doc";

constexpr const char* kernel = R"doc(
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
)doc";

constexpr const char* variable = R"doc(
Returns a `__device__`, `__constant__` or `__managed__` variable as a tensor of one axis.

`name` is the variable's symbol or qualified name. The tensor has elements of `dtype`, and
keeps the code loaded.

Raises:
    UsageError: If there is no such variable, or its size is no multiple of the dtype's.
)doc";

constexpr const char* library = R"doc(
Code that is loaded on a device, from `Device.load` or `Code.library`.

Its kernels and variables keep it loaded. Unloading stalls a GPU, so Tenure unloads a
dropped library only when the device is idle. A library keeps a copy of its bytes on the
host, so that its kernels can be pickled.

Example:
    ::

        library = device.load(pathlib.Path("saxpy.cubin"))
        print(library.kernel_names())
        saxpy = library.kernel("saxpy", "float, const float*, float*, int")
)doc";

constexpr const char* library_borrow = R"doc(
Uses a `CUlibrary` without taking it over. It must outlive the work on its kernels.

Raises:
    UsageError: If the handle is null, or `device` is the host.
)doc";

constexpr const char* library_adopt = R"doc(
Takes over a `CUlibrary`, and unloads it after its last use.

A GPU's library is taken over even if the call raises.

Raises:
    UsageError: If the handle is null, or `device` is the host.
)doc";

constexpr const char* library_kernel_names = R"doc(
Returns the kernels' symbols, sorted.

Raises:
    UsageError: If it is called inside a host call.
)doc";

constexpr const char* load = R"doc(
Loads a cubin, a fatbin or PTX on this device.

`image` is the contents, as `bytes` or a `str` of PTX, or a file, as a `pathlib.Path`.

Raises:
    UsageError: If the device is the host, or the image cannot be read or is of another
        format.
    DeviceError: If the driver cannot load the code on this GPU.
)doc";

constexpr const char* code_library = R"doc(
Loads the code, once for each device, and returns the library.

The default device is the one that the code was compiled or read for.

Raises:
    UsageError: If the code has no device and none is given, or must be linked first.
    DeviceError: If the driver cannot load the code on that GPU.
)doc";

}  // namespace tenure::python::doc
