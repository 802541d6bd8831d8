/// Kernels, libraries and tensor maps, as applications hold them.
module;
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.device:kernel;

import tenure.tensor;
import :arguments;
import :buffer;
import :code;
import :command;
import :device;
import :options;
import :signature;

export namespace tenure {

/// Returns launch options with the given block, and the smallest grid that has at least `threads`
/// threads along each axis. For example, `cover(1000, 256)` has a grid of 4.
///
/// @throws UsageError if a count of threads is negative, or a size of the block is below 1.
[[nodiscard]] LaunchOptions cover(Dim3 threads, Dim3 block);

/// A loaded `__global__` function, which keeps its library loaded.
///
/// ```cpp
/// const tenure::Code code = tenure::compile(tenure::Source::cuda(text), {.target = device});
/// const tenure::Kernel saxpy = code.kernel("saxpy");
/// stream.launch(saxpy, tenure::cover(n, 256), 2.0F, x, y, n);
/// ```
///
/// Every launch checks the number and sizes of its arguments, and that the device can reach their
/// memory. Tenure knows the parameters' types too if it compiled the kernel from CUDA C++, or if
/// `typed` has stated them. Each launch, and each change to a graph's node, then follows these
/// rules, unless the argument is wrapped in `as_is`:
///
/// - A number parameter takes any number that fits, and converts it. It refuses memory, a
///   floating-point number for an integer, an enum or a struct for a `float` or `double`, and a
///   16-bit integer for a 16-bit float, whose bits the integer may hold.
/// - A struct parameter takes a value of its size. It refuses memory and real numbers.
/// - A pointer takes a buffer, or a tensor of its dtype. A `Strided<T, Rank>` takes `strided` of
///   such a tensor. Integers of one width may be mixed, and a pointer to bytes, to `void` or to a
///   struct takes any dtype. Both refuse a misaligned address, a number and an iterator.
/// - If the elements are not `const`, the parameter also refuses read-only memory, unless that is
///   wrapped in `reads`.
///
/// The native handle is a `CUfunction`, and `kernel.native<CUlibrary>("cuda.library")` gives its
/// library.
class Kernel : public Handle {
 public:
  Kernel() noexcept = default;

  /// Wraps a `CUfunction`, such as `cudaGetFuncBySymbol` gives. `owner` keeps the function's code
  /// loaded. Code that is linked into the program needs no owner.
  ///
  /// - Tenure cannot read a borrowed kernel's code, so it does not know which variables the kernel
  ///   uses. For ordered streams and the race check, retain their memory with `reads` or `writes`.
  /// - Tenure counts the parameters by asking the driver until it refuses. compute-sanitizer
  ///   reports that one refused `cuFuncGetParamInfo`, which is harmless.
  ///
  /// @throws UsageError if `function` is null, or the device is the host.
  /// @throws DeviceError if the driver does not accept the function.
  static Kernel borrow(const Device& device, void* function, Handle owner = {});

  /// Returns this kernel with a stated signature, against which its launches are checked. Use it
  /// for code whose source Tenure has not seen. If the source is known and contradicts the
  /// signature, launches are refused.
  ///
  /// @throws UsageError if the number or sizes of the signature's parameters are not the kernel's.
  [[nodiscard]] Kernel typed(Signature signature) const;

  /// Returns this kernel with the signature of a function type, as in
  /// `kernel.typed<void(float*, int)>()`.
  ///
  /// @throws UsageError if the number or sizes of the function's parameters are not the kernel's.
  template <class Function>
  [[nodiscard]] Kernel typed() const {
    return typed(Signature::of<Function>());
  }

  /// Returns this kernel with its inferred signature as the stated one. Launches follow an inferred
  /// signature anyway, so use this to make sure that Tenure knows the types.
  ///
  /// @throws UsageError if the kernel has no inferred signature.
  [[nodiscard]] Kernel strict() const;

  /// Returns the kernel's symbol, which is mangled unless the kernel has C linkage.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] const std::string& name() const;
  /// Returns the device on which the kernel is loaded.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Device device() const;
  /// Returns the signature that `typed` or `strict` has stated, or null if there is none.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] const Signature* signature() const;

  /// Returns the parameters as the kernel's source declares them, or null if they are unknown.
  ///
  /// They are known for code that Tenure has compiled from CUDA C++, even if the code came from the
  /// cache or has been linked. They are unknown for code that was loaded as bytes, borrowed, or
  /// compiled from PTX or NVVM IR, and for two kernels with the same qualified name.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] const Signature* inferred_signature() const;

  /// Returns the registers and memory that the compiled kernel uses.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] KernelAttributes attributes() const;

  /// Returns how many blocks one multiprocessor can run at once, if each has `block_threads`
  /// threads and `shared_bytes` of dynamic shared memory. The result is zero if such a block cannot
  /// run at all.
  ///
  /// @throws UsageError if `block_threads` is below 1.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] int blocks_per_multiprocessor(int block_threads,
                                              std::size_t shared_bytes = 0) const;

  /// Returns launch options with the block size that gives the highest occupancy, and the smallest
  /// grid that then fills the device.
  ///
  /// @throws UsageError if `shared_bytes` is more than the device allows the kernel.
  /// @throws DeviceError if the driver refuses the query.
  [[nodiscard]] LaunchOptions full_occupancy(std::size_t shared_bytes = 0) const;

 private:
  friend struct backend::Handles;
  inline explicit Kernel(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Code that is loaded on a GPU, with its kernels and variables. `Device::load` makes a library.
///
/// ```cpp
/// const tenure::Library library = device.load(std::as_bytes(std::span(text)));  // PTX.
/// stream.fill(library.global("factor"), 2.0F);
/// stream.launch(library.kernel<void(float*, int)>("scale"), tenure::cover(n, 256), x, n);
/// ```
///
/// Unloading stalls the GPU, so a dropped library is unloaded only when the device is idle. The
/// native handle is a `CUlibrary`.
class Library : public Handle {
 public:
  Library() noexcept = default;

  /// Wraps a `CUlibrary` that the caller goes on owning. The native library must outlive the work
  /// that uses its kernels.
  ///
  /// @throws UsageError if `native` is null, or the device is the host.
  static Library borrow(const Device& device, void* native);

  /// Takes ownership of a `CUlibrary`, and unloads it after its last use. Given a GPU, it takes
  /// ownership even if it throws.
  ///
  /// @throws UsageError if `native` is null, or the device is the host.
  static Library adopt(const Device& device, void* native);

  /// Finds and loads a kernel, by its symbol or by any name that fits just one kernel, such as
  /// `scale` or `ns::scale<float, 4>`.
  ///
  /// - Loading a kernel makes the driver wait for all the work on the GPU, and holds up other
  ///   threads' launches meanwhile. So get kernels at the start.
  /// - For a fatbin, Tenure counts the parameters by asking the driver until it refuses.
  ///   compute-sanitizer reports that one refused `cuFuncGetParamInfo`, which is harmless.
  ///
  /// @throws UsageError if no kernel or several kernels fit the name. The message lists the
  /// candidates.
  /// @throws DeviceError if the driver cannot load the kernel.
  [[nodiscard]] Kernel kernel(std::string_view name) const;

  /// Finds and loads a kernel, and states its signature, as in
  /// `library.kernel<void(float*, int)>("scale")`.
  ///
  /// @throws UsageError if no kernel or several kernels fit the name, or the number or sizes of the
  /// function's parameters are not the kernel's.
  /// @throws DeviceError if the driver cannot load the kernel.
  template <class Function>
  [[nodiscard]] Kernel kernel(std::string_view name) const {
    return kernel(name).typed<Function>();
  }

  /// Returns the symbols of the library's kernels, sorted.
  ///
  /// @throws UsageError if the handle is empty.
  /// @throws DeviceError if the driver cannot list the kernels.
  [[nodiscard]] std::vector<std::string> kernel_names() const;

  /// Returns the memory of a `__device__`, `__constant__` or `__managed__` variable, found by its
  /// symbol or qualified name. The buffer keeps the library loaded.
  ///
  /// For ordered streams and the race check, Tenure reads from a kernel's machine code or PTX which
  /// variables it refers to, also through the functions that it calls and through pointers with an
  /// initial value. It cannot tell a read from a write:
  ///
  /// - A kernel counts as writing each `__device__` or `__managed__` variable that it refers to. To
  ///   say that it only reads, put `reads(variable)` in `LaunchOptions::retain`, or `reads(kernel)`
  ///   for all its variables.
  /// - The race check reports no write that is only assumed. It takes such a use for a read, unless
  ///   `writes` names the variable.
  /// - Every kernel of the library counts as reading a `__constant__` or `const` variable, once
  ///   `global` has returned it. The race check reports such a read only if the code plainly reads
  ///   a constant, or is unknown. Only source that Tenure has compiled shows which variables are
  ///   `const`.
  /// - Tenure cannot read a borrowed library, or a fatbin whose members are all compressed. By
  ///   default nvcc compresses only PTX. Each kernel of unreadable code counts as writing all the
  ///   variables that `global` has returned.
  ///
  /// @throws UsageError if the library has no such variable.
  /// @throws DeviceError if the driver cannot load the variable.
  [[nodiscard]] Buffer global(std::string_view name) const;

 private:
  friend struct backend::Handles;
  inline explicit Library(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// A descriptor for the Tensor Memory Accelerator of compute capability 9.0 and later, which keeps
/// its tensor alive.
///
/// ```cpp
/// tenure::TensorMap tiles(device, x, {.box = {64, 32}, .swizzle_bytes = 128});
/// stream.launch(kernel, {.grid = 16, .block = 128}, tiles, y);
/// ```
///
/// Pass it for a `const __grid_constant__ CUtensorMap` parameter. The kernel's source gets that
/// type from `<cuda.h>`. `TensorMapOptions::box` has the tensor's order of axes, but the kernel's
/// coordinates list the last axis first.
///
/// - Maps are tiled, with no interleave.
/// - Tenure cannot tell whether a kernel stores through a map. So it does not refuse a read-only
///   tensor, and any other tensor counts as written unless the map is wrapped in `reads`.
class TensorMap : public Handle {
 public:
  /// The value that a kernel receives, with the size and alignment of a `CUtensorMap`.
  struct alignas(128) Descriptor {
    /// The driver's encoding of the map.
    std::array<std::byte, 128> bytes;
  };

  TensorMap() noexcept = default;

  /// Describes `tensor` for the kernels of `device`.
  ///
  /// The tensor must have 1 to 5 axes of up to 2^31 elements each, elements of 1, 2, 4 or 8 bytes,
  /// and a last stride of 1. Its address and its other strides must be multiples of 16 bytes, and
  /// no stride may be negative.
  ///
  /// @throws UsageError if the tensor or the options break a rule, or the device is below compute
  /// capability 9.0 or cannot reach the tensor.
  /// @throws DeviceError if the driver refuses the map.
  TensorMap(const Device& device, const Tensor& tensor, const TensorMapOptions& options);

  /// Returns the tensor that the map describes.
  [[nodiscard]] inline const Tensor& tensor() const noexcept { return tensor_; }
  /// A tensor map has no native handle. `to_kernel_argument` gives its descriptor.
  template <class T = void*>
  T native() const = delete;

 private:
  friend Descriptor to_kernel_argument(const TensorMap& map, Binder& bind);

  Tensor tensor_;
  std::array<std::byte, sizeof(Descriptor)> bytes_{};
};

/// Returns a tensor map's descriptor, and retains its tensor through `bind`. Call it from your own
/// `to_kernel_argument` to put a descriptor inside a struct.
///
/// @throws UsageError if the map is empty.
TensorMap::Descriptor to_kernel_argument(const TensorMap& map, Binder& bind);

}  // namespace tenure
