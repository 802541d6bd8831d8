/// The docstrings of compile.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* code = R"doc(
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
)doc";

constexpr const char* from_bytes = R"doc(
Copies a cubin, PTX, LTO-IR, a fatbin, an object or an archive.

`device` is where `kernel` and `variable` load the code. Its kernels' types are unknown, so
give `kernel` a signature.

Raises:
    UsageError: If the image is truncated or of no such format, or is a `str` that is not
        PTX.
)doc";

constexpr const char* from_file = R"doc(
Reads a file that `save` or nvcc wrote.

`device` is where `kernel` and `variable` load the code. Its kernels' types are unknown, so
give `kernel` a signature.

Raises:
    UsageError: If the file cannot be read, is truncated or is of no known format.
)doc";

constexpr const char* save = R"doc(
Writes `bytes(code)` to a file.

The file holds neither the kernels' types nor the option `names`. A pickle holds both.

Raises:
    Error: If the file cannot be written. A file that was there is then unchanged.
)doc";

constexpr const char* symbol = R"doc(
Returns the mangled symbol for one of the `names` that `compile` was given.

Any other name is returned as it is.

Raises nothing.
)doc";

constexpr const char* kernel_names = R"doc(
Returns the kernels' symbols, sorted. For a cubin or PTX this needs no GPU.

Raises:
    UsageError: If the code must be linked first, or is a fatbin that has no device.
)doc";

constexpr const char* cache_options = R"doc(
Returns the compile cache's options, with the folder filled in.

Raises nothing.
)doc";

constexpr const char* set_cache_options = R"doc(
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
)doc";

constexpr const char* cache_statistics = R"doc(
Returns this process's hits and misses in the compile cache, and what is on disk.

Raises nothing.
)doc";

constexpr const char* clear_cache = R"doc(
Removes every entry of the compile cache, in memory and on disk, and no other file.

Raises:
    Error: If the folder cannot be used, or an entry cannot be removed.
)doc";

constexpr const char* compile = R"doc(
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
)doc";

constexpr const char* link = R"doc(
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
)doc";

constexpr const char* compilers = R"doc(
Opens NVRTC, NVVM and nvJitLink, and describes each. It needs no GPU.

If `CUDA_HOME` or `CUDA_PATH` is set, Tenure looks only there. Otherwise NVIDIA's wheels
along `sys.path` come first. A compiler that is missing has a `problem`.

Raises nothing.
)doc";

}  // namespace tenure::python::doc
