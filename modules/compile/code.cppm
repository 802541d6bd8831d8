/// Sources, compile options, compiled code, and the functions `compile` and `link`.
module;
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.compile:code;

import tenure.device;

export namespace tenure {

/// The language of a `Source`.
enum class Language : std::uint8_t {
  cuda,  ///< CUDA C++.
  nvvm,  ///< NVVM IR, as text or bitcode.
  ptx    ///< PTX assembly.
};

/// The input of `compile`: a program in CUDA C++, NVVM IR or PTX, and its name.
///
/// ```cpp
/// tenure::Source from_text = tenure::Source::cuda(text, "saxpy.cu");
/// tenure::Source from_disk = tenure::Source::file("kernels/reduce.cu");
/// tenure::Code code = tenure::compile(from_text, {.target = device});
/// ```
///
/// The text may have any line endings. It may be UTF-8, or UTF-16 or UTF-32 with a byte order mark.
/// NVRTC reads headers on disk itself, so those must be UTF-8, with LF or CRLF line endings.
struct Source {
  /// Makes a source from CUDA C++, which NVRTC compiles to a cubin, PTX or LTO-IR.
  ///
  /// Names that nvcc provides with no include, such as `uint`, `M_PI` and `std::sqrt`, need none
  /// here either. Nor does `cudaGraphSetConditional`, which drives a conditional graph node.
  /// `CompileOptions::include_paths` says where headers are found.
  ///
  /// A file that was written for nvcc may have host code beside its kernels. Tenure compiles the
  /// device code and leaves the host code out, which takes at least two more passes of the
  /// compiler's front end. If some host code cannot be left out, the error names its line. Guard
  /// that line with the macro that only NVRTC defines:
  ///
  /// ```cuda
  /// #ifndef __CUDACC_RTC__
  /// #include <iostream>
  /// int main() { std::cout << "host only"; }
  /// #endif
  /// ```
  ///
  /// These rules apply to host code in the source and in its headers:
  ///
  /// - Host functions are left out, including launchers that use `<<<>>>`. So no launcher
  ///   instantiates a template kernel: list its instances in `CompileOptions::names`.
  /// - Device code may call `constexpr` functions, as with the nvcc flag
  ///   `--expt-relaxed-constexpr`.
  /// - A host variable is accepted unless it needs code to initialise it. It also takes space on
  ///   the device, so guard a large array.
  /// - `<cuda.h>`, `<cuda_runtime.h>`, `<cublas_v2.h>`, `<cufft.h>`, `<stdio.h>` and `<stdlib.h>`
  ///   provide their types and constants, such as `CUtensorMap` and `cufftComplex`.
  /// - As with nvcc, a kernel may not call a host function, or use a host variable that is not
  ///   `const`.
  /// - `main` must be guarded, and so must a header that needs the host, such as `<iostream>` or
  ///   `<vector>`.
  /// - A host function that a macro defines must be guarded, unless its body is also valid device
  ///   code.
  ///
  /// Throws nothing.
  static Source cuda(std::string_view text, std::string_view name = "source.cu");
  /// Makes a source from NVVM IR, as text or bitcode. NVVM compiles it to PTX or LTO-IR, and
  /// nvJitLink turns the PTX into a cubin.
  ///
  /// `compile` verifies the IR first. The IR must state `!nvvmir.version`. The functions of
  /// libdevice, such as `__nv_cbrtf`, need only be declared.
  ///
  /// Throws nothing.
  static Source nvvm(std::string_view text, std::string_view name = "source.ll");
  /// Makes a source from NVVM bitcode that is held as bytes. Throws nothing.
  static Source nvvm(std::span<const std::byte> bitcode, std::string_view name = "source.bc");
  /// Makes a source from PTX, which nvJitLink compiles to a cubin. The output format may also be
  /// PTX, but not LTO-IR. Throws nothing.
  static Source ptx(std::string_view text, std::string_view name = "source.ptx");
  /// Reads a source from a file, and names the source after `path`.
  ///
  /// The extension gives the language: `.cu` and `.cuh` are CUDA C++, `.ll` and `.bc` are NVVM IR,
  /// and `.ptx` is PTX.
  ///
  /// @throws UsageError if the file cannot be read, is empty, is larger than 1 GiB, is not a
  /// regular file, or has another extension.
  static Source file(const std::string& path);

  /// The language of `text`.
  Language language = Language::cuda;
  /// The program's text, or its bitcode.
  std::string text{};
  /// The file name that diagnostics show. It is also treated as a path: `#include "..."` searches
  /// the folder in the name, or the working directory if the name has no folder.
  std::string name{};
};

}  // namespace tenure

namespace tenure {

namespace detail {

struct AnyString {
  template <class T>
    requires std::constructible_from<std::string, const T&>
  AnyString(const T& text) : value(text) {}
  template <std::convertible_to<std::span<const std::byte>> T>
  AnyString(const T& bytes) {
    for (const std::byte byte : bytes) value += static_cast<char>(byte);
  }

  std::string value;
};

}  // namespace detail

/// A vector of strings that can be written as a mixed list of literals, strings, string views,
/// paths and bytes. It holds a copy of each item.
///
/// ```cpp
/// const std::string tile = "TILE=" + std::to_string(n);
/// tenure::Strings defines{"NDEBUG", tile};
/// ```
export struct Strings : std::vector<std::string> {
  // If this constructor is inline, GCC 15 writes a module that it cannot read back.
  /// Makes an empty list.
  Strings() noexcept;
  /// Copies each item into the list as a string. Throws nothing.
  Strings(std::initializer_list<detail::AnyString> items);
  /// Takes over a vector of strings.
  Strings(std::vector<std::string> items) noexcept;
};

/// What to compile for: a device, an architecture name such as `"sm_90"`, or both. Compiling for a
/// name needs no GPU.
///
/// ```cpp
/// tenure::Target this_gpu = device;
/// tenure::Target no_gpu_needed = "sm_90";
/// tenure::Target with_variant{device, "sm_90a"};
/// ```
///
/// A device stands for its plain architecture, such as `sm_90`. If the code has instructions that
/// need the architecture's variant, such as `wgmma`, Tenure compiles for the variant, `sm_90a`.
///
/// - Code that tests `__CUDA_ARCH_FEAT_SM90_ALL` and has a fallback gets the fallback. Name the
///   variant for such code.
/// - A name without a device is used exactly as it is given.
/// - The name starts with `sm_` even when the output is PTX.
export struct Target {
  Target() noexcept = default;
  /// Targets the architecture of `gpu`, and makes `gpu` the default device of the compiled code.
  ///
  /// @throws UsageError if `gpu` is empty or is the host device.
  Target(const Device& gpu);
  /// Targets an architecture by name, with no device. `compile` and `link` check the name. Throws
  /// nothing.
  template <std::convertible_to<std::string_view> Name>
  Target(const Name& name) : architecture(name) {}
  /// Targets a named architecture, such as the variant `"sm_90a"`, and makes `gpu` the default
  /// device of the compiled code. Throws nothing.
  Target(Device gpu, std::string_view name);

  /// The device on which `Code::kernel`, `Code::global` and `Code::library` load the code. It may
  /// be empty.
  Device device;
  /// The architecture's name, such as `"sm_90"`.
  std::string architecture;
};

/// A header that is held in memory, for `CompileOptions::headers`.
///
/// ```cpp
/// tenure::Header config{.name = "config.h", .text = "constexpr int tile = 64;"};
/// tenure::Code code =
///     tenure::compile(tenure::Source::cuda(text), {.target = device, .headers = {config}});
/// ```
export struct Header {
  /// The exact name by which `#include` finds the header.
  std::string name{};
  /// The header's contents.
  std::string text{};
};

/// The options of `compile` and `link`. Only `target` is required.
///
/// ```cpp
/// tenure::CompileOptions options{.target = device,
///                                .names = {"reduce<float, 256>"},
///                                .defines = {"TILE=64"},
///                                .standard = "c++20",
///                                .fast_math = true};
/// tenure::Code code = tenure::compile(tenure::Source::cuda(text), options);
/// ```
///
/// An option that could have no effect on the given input and format is refused, with a
/// `UsageError` that names the option. So is an item of a list that is empty or contains a NUL.
export struct CompileOptions {
  /// The device or architecture to compile for.
  Target target{};
  /// The output format: `cubin`, `ptx` or `ltoir`.
  ///
  /// A cubin loads on any driver of the compiler's major version, even one that is older than the
  /// compiler. PTX needs a driver that is at least as new as the compiler.
  Format format = Format::cubin;
  /// Makes code for `link`, which may call other code and be called by it.
  ///
  /// LTO-IR is always relocatable. The option is refused by `link`, and when NVVM IR or PTX is
  /// compiled to a cubin: link the PTX or LTO-IR instead.
  bool relocatable = false;

  /// Templates to instantiate and C++ names to look up, such as `"reduce<float, 256>"` or
  /// `"&ns::counter"`. `Code::kernel`, `Code::global` and `Code::symbol` then accept these names.
  /// For CUDA C++ only.
  Strings names{};
  /// Macros to define, each as `"NAME"` or `"NAME=value"`, like `-D`. For CUDA C++ only.
  Strings defines{};
  /// Folders to search for headers, like `-I`. For CUDA C++ only.
  ///
  /// `#include` searches these places, in order:
  ///
  /// 1. The option `headers`, and Tenure's own headers, such as `<tenure/strided.hpp>`.
  /// 2. For a quoted name, the folder of the including file. See `Source::name`.
  /// 3. `include_paths`.
  /// 4. The CUDA toolkit: `<cuda_fp16.h>`, `<cooperative_groups.h>`, libcu++, CUB and the rest.
  /// 5. Tenure's substitutes for the standard headers that device code uses, such as `<cstdint>`,
  ///    `<math.h>` and `<type_traits>`, which declare their names in `std`.
  ///
  /// The substitutes have these limits:
  ///
  /// - Most come from libcu++, so specialise their templates in `cuda::std`, not in `std`.
  /// - Headers that need the host, such as `<vector>`, have no substitute.
  /// - If cuBLAS or cuFFT is not installed, the substitute for its header has only the handle,
  ///   status and number types.
  /// - After `<complex>` and `using namespace std`, write `std::sqrt(x)` for a real `x`. The
  ///   unqualified name is ambiguous with the one in libcu++.
  Strings include_paths{};
  /// Headers that are held in memory. Each must have a different name. For CUDA C++ only.
  std::vector<Header> headers{};
  /// The C++ standard, such as `"c++20"`. The compiler's default is C++17. For CUDA C++ only.
  std::string standard{};
  /// Parses the directives at the top of a source once, for all the sources in this process that
  /// start with the same directives and have the same options. For CUDA C++ only.
  ///
  /// `Code::log` says when a precompiled header was made or used, or why the option was ignored.
  ///
  /// - The option needs NVRTC 12.8 or later, and is ignored in a forked process.
  /// - Compiles that use precompiled headers run one at a time.
  /// - A precompiled header is valid only in the process that made it. It stays in a temporary
  ///   folder until that process exits.
  bool precompile_headers = false;

  /// Adds full debug information, for cuda-gdb and Nsight. NVVM IR must have debug metadata.
  ///
  /// Those tools need CUDA C++ as a file. If `Source::name` is a file with the same text, as it is
  /// after `Source::file`, they are given that file. Otherwise Tenure writes the source to a
  /// private folder in `TMPDIR`, and does the same for each of `headers`. Code that needs the
  /// folder is not cached. The folder is removed once the code, and everything that was loaded or
  /// linked from the code, has been released.
  bool debug = false;
  /// Adds only line numbers, for profilers. NVVM IR must have debug metadata. CUDA C++ is written
  /// to a file when necessary, as described for `debug`.
  bool line_info = false;
  /// Whether to optimise. By default optimisation is on, unless `debug` is set.
  std::optional<bool> optimize{};
  /// Flushes denormals to zero, and approximates division and square roots. In CUDA C++ it also
  /// replaces functions such as `sinf` with their intrinsics. For CUDA C++, NVVM IR and LTO-IR.
  bool fast_math = false;
  /// Lets the compiler fuse a multiply and an add into one operation. For CUDA C++, NVVM IR and
  /// LTO-IR.
  bool fma = true;
  /// The most registers that a thread may use, from 16 to 255. Zero lets the compiler choose. Give
  /// this option to the `compile` or `link` that makes the machine code.
  int max_registers = 0;
  /// Lets each kernel start while the previous kernel is ending, which hides the gap between two
  /// dependent kernels.
  ///
  /// Each kernel waits for the previous one before it touches memory, so the source and the
  /// launches need no change. Early starts work on plain streams and in batches, captures and
  /// graphs, and survive `Code::save`.
  ///
  /// - The option is for a `compile` whose result is PTX, or a cubin that is not relocatable. The
  ///   cubin is then made by nvJitLink.
  /// - Loads through the read-only cache, from `__ldg` or `const __restrict__`, become ordinary
  ///   loads.
  /// - Only a kernel with this option starts early behind another such kernel. Any other command
  ///   waits for the whole kernel, and so does a `programmatic` launch or another library's launch.
  /// - The option has no effect before sm_90, in a cooperative launch, or on code that launches
  ///   kernels. Nor does it affect a kernel that has its own `griddepcontrol`, reads a texture, or
  ///   calls a function that is linked in later.
  /// - On an exposed stream (see `Stream`), the option saves time only in an exclusive batch.
  ///   Elsewhere on such a stream each kernel is followed by a fill of one byte, which costs as
  ///   much as a launch.
  bool early_start = false;

  /// Flags that are passed unchanged to the compiler: NVRTC for CUDA C++, NVVM for NVVM IR, and
  /// nvJitLink for PTX and for `link`.
  Strings flags{};
  /// Whether to use the compile cache. If false, the cache is neither read nor written. See
  /// `CacheOptions`.
  bool cache = true;
};

class CodeOwner;

/// The error for a source that does not compile, or for code that does not link.
///
/// The message gives the first error, with its file name and line, in under ten lines. With
/// `TENURE_FULL_LOG=1` in the environment, the message has the compiler's whole log.
///
/// ```cpp
/// try {
///   tenure::Code code = tenure::compile(tenure::Source::cuda(text), {.target = device});
/// } catch (const tenure::CompileError& error) {
///   std::puts(error.what());
/// }
/// ```
export class CompileError : public Error {
 public:
  /// Makes the error from a message. Throws nothing.
  using Error::Error;
  ~CompileError() override;
};

/// A handle to compiled code, from which you get kernels and device variables.
///
/// ```cpp
/// tenure::Code code = tenure::compile(tenure::Source::cuda(text), {.target = device});
/// tenure::Kernel saxpy = code.kernel("saxpy");
/// stream.launch(saxpy, tenure::cover(n, 256), 2.0F, x, y, n);
/// code.save("saxpy.cubin");
/// ```
///
/// The code is loaded on a device at first need. Libraries, kernels and variables that come from
/// the code can outlive it. Each result of `compile` or `link` loads its own library, with its own
/// variables, even after a cache hit.
///
/// Tenure learns the parameter types of the kernels that it compiles from CUDA C++, including
/// templates, typedefs and `extern "C"` kernels. It keeps the types through the cache and through
/// `link`, and checks every launch against them: see `Kernel`. In these cases the types are
/// unknown, so only the arguments' sizes are checked unless you state a signature:
///
/// - The code came from `from_bytes` or `from_file`, or was compiled from PTX or NVVM IR.
/// - The kernel has the same qualified name as another kernel.
/// - The kernel comes from a macro or from a header on disk, and a header changed between the
///   compile and the kernel's first look-up.
/// - The kernel comes from a macro or from a header on disk, and is in LTO-IR that Python pickled
///   before it was linked.
export class Code : public Handle {
 public:
  Code() noexcept = default;

  /// Copies compiled code of any `Format`, such as the output of nvcc. `device` becomes the code's
  /// default device.
  ///
  /// @throws UsageError if the bytes are truncated, or are in none of the formats.
  static Code from_bytes(std::span<const std::byte> bytes, const Device& device = {});
  /// Reads compiled code of any `Format` from a file that `save` or nvcc wrote. `device` becomes
  /// the code's default device.
  ///
  /// @throws UsageError if the file cannot be read, is larger than 1 GiB, is truncated, or is in
  /// none of the formats.
  static Code from_file(const std::string& path, const Device& device = {});
  /// Writes `bytes()` to a file. If the write fails, an existing file is left unchanged.
  ///
  /// The file holds neither the kernels' parameter types nor `CompileOptions::names`. Keep the
  /// results of `symbol` if you will need them.
  ///
  /// @throws UsageError if the handle is empty, or the path contains a NUL.
  /// @throws Error if the file cannot be written.
  void save(const std::string& path) const;

  /// Returns the plain cubin, PTX or other image, which NVIDIA's tools can read. The span is valid
  /// while a handle to this code exists.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] std::span<const std::byte> bytes() const;
  /// Returns the format of `bytes()`.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Format format() const;
  /// Returns the compiler's warnings, even if the code came from the cache.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] const std::string& log() const;
  /// Returns the mangled symbol for one of `CompileOptions::names`, ignoring blanks in the name.
  /// Any other name is returned unchanged.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] std::string symbol(std::string_view name) const;
  /// Returns the symbols of the kernels, sorted.
  ///
  /// A cubin or PTX needs no device for this. A fatbin is loaded on the code's default device.
  ///
  /// @throws UsageError if the handle is empty, if the code is LTO-IR, an object or an archive, or
  /// if it is a fatbin with no default device.
  /// @throws DeviceError if the driver cannot load a fatbin.
  /// @throws OutOfMemory if the device has no room for a fatbin.
  [[nodiscard]] std::vector<std::string> kernel_names() const;

  /// Loads the code on a device, and returns the library. Later calls for that device return the
  /// same library.
  ///
  /// If `device` is empty, the code's default device is used: the one that the code was compiled or
  /// read for. PTX or a relocatable cubin that launches kernels is first linked with the device
  /// runtime.
  ///
  /// @throws UsageError if the handle is empty, there is no device, the code is for another
  /// architecture, or the code is LTO-IR, an object or an archive, which must be linked first.
  /// @throws Unavailable if the code is PTX that is newer than the driver. The message names both
  /// versions.
  /// @throws CompileError if the code does not link with the device runtime.
  /// @throws DeviceError if the driver refuses the code.
  /// @throws OutOfMemory if the device has no room for the code.
  [[nodiscard]] Library library(const Device& device = {}) const;

  /// Returns a kernel, loading the code on its default device if necessary. The kernel keeps its
  /// library loaded.
  ///
  /// `name` is the kernel's symbol, one of `CompileOptions::names`, or any C++ name that matches
  /// just one kernel. Blanks in the name are ignored.
  ///
  /// The compile has already found the parameter types of the kernels that are written out in the
  /// source or in `CompileOptions::headers`, or listed in `CompileOptions::names`. For other
  /// kernels, the first look-up runs the compiler's front end again. Each such pass takes nearly as
  /// long as a compile, and its result is cached:
  ///
  /// - One pass covers all the kernels that come from a macro or from a header on disk.
  /// - A kernel that shares its name with another `void` function takes two passes.
  /// - An `extern "C"` kernel inside a namespace takes three, if it comes from a macro or from a
  ///   header on disk.
  ///
  /// @throws UsageError if no kernel or several kernels match the name, if a template's instance
  /// was not listed in `CompileOptions::names`, or for the reasons that `library` gives.
  /// @throws Unavailable if the code is PTX that is newer than the driver.
  /// @throws CompileError if the code does not link with the device runtime.
  /// @throws DeviceError if the driver refuses the code.
  /// @throws OutOfMemory if the device has no room for the code.
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  /// Returns a kernel with a stated signature, as in `code.kernel<void(float*, int)>("scale")`.
  /// This is short for `kernel(name).typed<Function>()`.
  ///
  /// Launches are checked against the signature, so state one when the code's types are unknown. If
  /// the types are known and contradict the signature, launches are refused.
  ///
  /// @throws UsageError if the signature does not have the number and sizes of the kernel's
  /// parameters. Also throws what `kernel(name)` throws.
  template <class Function>
  [[nodiscard]] Kernel kernel(std::string_view name) const {
    return kernel(name).typed<Function>();
  }
  /// Returns a `__device__`, `__constant__` or `__managed__` variable as a buffer, loading the code
  /// on its default device if necessary. The buffer keeps the library loaded.
  ///
  /// `name` is the variable's qualified name, such as `"ns::total"`, or one of
  /// `CompileOptions::names`.
  ///
  /// @throws UsageError if no variable has that name, or for the reasons that `library` gives.
  /// @throws Unavailable if the code is PTX that is newer than the driver.
  /// @throws CompileError if the code does not link with the device runtime.
  /// @throws DeviceError if the driver refuses the code.
  /// @throws OutOfMemory if the device has no room for the code.
  [[nodiscard]] Buffer global(std::string_view name) const;

 private:
  friend class CodeOwner;
  inline explicit Code(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Compiles CUDA C++, NVVM IR or PTX to a cubin, PTX or LTO-IR.
///
/// ```cpp
/// tenure::Code code = tenure::compile(tenure::Source::cuda(text),
///                                     {.target = device, .names = {"reduce<float, 256>"}});
/// tenure::Kernel reduce = code.kernel("reduce<float, 256>");
/// ```
///
/// Compiling needs no GPU, and any number of threads may compile at once. Results are cached: see
/// `CacheOptions`. After a success, `Code::log` has the warnings.
///
/// - If a kernel launches kernels and the result is a finished cubin, the code is linked with the
///   toolkit's `libcudadevrt.a`.
/// - A `fork` waits for the compiles and links that are under way.
///
/// @throws CompileError if the source does not compile.
/// @throws UsageError if there is no target, the compiler does not know the target, or an option is
/// invalid or would have no effect.
/// @throws Unavailable if a compiler is missing. The message lists the places that were searched,
/// and what to install. See `compilers`.
/// @throws OutOfMemory if the compiler runs out of host memory.
/// @throws Error if `debug` or `line_info` is set and the source cannot be written to `TMPDIR`.
export [[nodiscard]] Code compile(const Source& source, const CompileOptions& options);

/// Links relocatable cubins, PTX, LTO-IR, fatbins, host objects and static libraries into one piece
/// of code.
///
/// All the LTO-IR among the inputs is optimised as one program, so a function in NVVM IR can be
/// inlined into CUDA C++.
///
/// ```cpp
/// const tenure::CompileOptions part{.target = device, .format = tenure::Format::ltoir};
/// tenure::Code caller = tenure::compile(tenure::Source::file("kernel.cu"), part);
/// tenure::Code callee = tenure::compile(tenure::Source::file("function.ll"), part);
/// tenure::Code linked = tenure::link({caller, callee}, {.target = device});
/// ```
///
/// The result keeps its inputs' `CompileOptions::names` and parameter types. Like `compile`, `link`
/// needs no GPU, is cached, and may be called from many threads at once.
///
/// - The result is a cubin. If every input is LTO-IR, the format may also be PTX.
/// - For objects from `nvcc -dlto`, add `.flags = {"-lto"}`.
/// - If a kernel launches kernels, the toolkit's `libcudadevrt.a` is added to the inputs.
///
/// @throws CompileError if the inputs do not link. If nvJitLink is older than the compiler that
/// made an input, the message names the wheels to install.
/// @throws UsageError if there are no inputs, an input is empty or is a cubin that is not
/// relocatable, there is no target, or an option is invalid or would have no effect.
/// @throws Unavailable if nvJitLink is missing, or `libcudadevrt.a` is needed and missing.
export [[nodiscard]] Code link(const std::vector<Code>& inputs, const CompileOptions& options);

/// Describes one of the compilers that `compilers` lists.
export struct CompilerInfo {
  /// The compiler's name: `"nvrtc"`, `"nvvm"` or `"nvjitlink"`.
  std::string name{};
  /// The version that the library reports, as 1000 * major + 10 * minor: 13000 for 13.0. Zero if
  /// the compiler is unusable.
  int version = 0;
  /// The path of the compiler's shared library. Empty if the compiler is unusable.
  std::string path{};
  /// Other files that the compiler uses: folders of headers, or libdevice.
  std::vector<std::string> resources{};
  /// Why the compiler is unusable, and the fix. Empty if the compiler is usable.
  std::string problem{};
};

/// Opens NVRTC, NVVM and nvJitLink, and describes each. This needs no GPU.
///
/// ```cpp
/// for (const tenure::CompilerInfo& compiler : tenure::compilers()) {
///   std::puts(compiler.problem.empty() ? compiler.path.c_str() : compiler.problem.c_str());
/// }
/// ```
///
/// Tenure opens each compiler at its first use. If `CUDA_HOME` is set, or else `CUDA_PATH`, Tenure
/// looks only in that folder. Otherwise it takes the first library that it finds in these places:
///
/// 1. NVIDIA's wheels along Python's `sys.path`, or outside Python along `PYTHONPATH`. Then the
///    package folder or the prefix in which Tenure is installed.
/// 2. `VIRTUAL_ENV`, then `CONDA_PREFIX`.
/// 3. The dynamic loader's search path.
/// 4. The prefix of each `bin` folder on `PATH`, then `~/.local`.
/// 5. `/usr/local/cuda`, each `/usr/local/cuda-VERSION` from the newest, and `/opt/cuda`.
///
/// Tenure searches all those places for CUDA 13, and then all of them for CUDA 12.
///
/// - CUDA 12 comes first if the driver is for CUDA 12. It also comes first if the package folders
///   of step 1 have all the wheels of the Python extra `cu12`, with NVRTC's wheel ahead of any
///   wheel of CUDA 13.
/// - Within a prefix, NVIDIA's pip wheels come before the prefix's own libraries.
/// - Headers and libdevice come from the library's own toolkit, if that toolkit has them.
///
/// A missing compiler is reported in `CompilerInfo::problem`. Throws nothing.
export [[nodiscard]] std::vector<CompilerInfo> compilers();

}  // namespace tenure
