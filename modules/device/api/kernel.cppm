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

/// Options whose grid is the smallest that gives each of `threads` a thread. Throws `UsageError` if
/// a count is negative, or the block is empty.
[[nodiscard]] LaunchOptions cover(Dim3 threads, Dim3 block);

/// A loaded `__global__` function. It keeps its library alive. The native handle is a `CUfunction`.
///
/// If its parameters' types are known, from its source or from `typed`, a launch checks each
/// argument's form, dtype, constness and alignment, and converts a number that fits. See `as_is`.
class Kernel : public Handle {
 public:
  Kernel() noexcept = default;

  /// Uses a `CUfunction`, such as `cudaGetFuncBySymbol` gives, whose code `owner` keeps loaded.
  /// Code that is linked into the program needs no owner.
  static Kernel borrow(const Device& device, void* function, Handle owner = {});

  /// The kernel with a stated signature, for code whose source Tenure has not seen. Throws
  /// `UsageError` if the number or sizes of the parameters are not the kernel's. If the source
  /// contradicts the signature, launches are refused.
  [[nodiscard]] Kernel typed(Signature signature) const;
  template <class Function>
  [[nodiscard]] Kernel typed() const {
    return typed(Signature::of<Function>());
  }

  /// The kernel typed with its inferred signature, which its launches follow anyway. Throws
  /// `UsageError` if there is none.
  [[nodiscard]] Kernel strict() const;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] Device device() const;
  /// Null unless the kernel is typed.
  [[nodiscard]] const Signature* signature() const;
  /// The parameters as the source has them. Null unless Tenure compiled it from CUDA C++.
  [[nodiscard]] const Signature* inferred_signature() const;
  [[nodiscard]] KernelAttributes attributes() const;

  /// How many such blocks one multiprocessor can run at once. Zero if the block cannot run at all.
  [[nodiscard]] int blocks_per_multiprocessor(int block_threads,
                                              std::size_t shared_bytes = 0) const;
  /// The block size with the highest occupancy, and the smallest grid that then fills the device.
  [[nodiscard]] LaunchOptions full_occupancy(std::size_t shared_bytes = 0) const;

 private:
  friend struct backend::Handles;
  inline explicit Kernel(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// Code loaded on a device. Unloading stalls a GPU, so it is put off until the device's streams are
/// idle. The native handle is a `CUlibrary`.
class Library : public Handle {
 public:
  Library() noexcept = default;

  /// Uses a library that stays its owner's, and must outlive the work on its kernels.
  static Library borrow(const Device& device, void* native);
  /// Takes a library over, also if this throws.
  static Library adopt(const Device& device, void* native);

  /// Finds a kernel by its symbol, or by any name that means just one kernel: "scale",
  /// "ns::scale<float, 4>". Otherwise throws `UsageError`, listing the kernels.
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  template <class Function>
  [[nodiscard]] Kernel kernel(std::string_view name) const {
    return kernel(name).typed<Function>();
  }
  /// The kernels' symbols, sorted.
  [[nodiscard]] std::vector<std::string> kernel_names() const;

  /// A `__device__`, `__constant__` or `__managed__` variable, by its symbol or qualified name. The
  /// buffer keeps the library loaded.
  [[nodiscard]] Buffer global(std::string_view name) const;

 private:
  friend struct backend::Handles;
  inline explicit Library(Handle handle) noexcept : Handle(std::move(handle)) {}
};

/// A descriptor for the Tensor Memory Accelerator, which keeps its tensor alive. Pass it for a
/// `const __grid_constant__ CUtensorMap` parameter. A kernel's coordinates list the last axis
/// first.
class TensorMap : public Handle {
 public:
  /// Laid out as a `CUtensorMap`.
  struct alignas(128) Descriptor {
    std::array<std::byte, 128> bytes;
  };

  TensorMap() noexcept = default;

  /// Throws `UsageError` unless the device has compute capability 9.0 and the tensor has 1 to 5
  /// axes of up to 2^31 elements, no gaps along the last, and an address and other strides in
  /// multiples of 16 bytes.
  TensorMap(const Device& device, const Tensor& tensor, const TensorMapOptions& options);

  [[nodiscard]] inline const Tensor& tensor() const noexcept { return tensor_; }
  /// A tensor map has no handle of the driver's: `to_kernel_argument` gives the descriptor.
  template <class T = void*>
  T native() const = delete;

 private:
  friend Descriptor to_kernel_argument(const TensorMap& map, Binder& bind);

  Tensor tensor_;
  std::array<std::byte, sizeof(Descriptor)> bytes_{};
};

/// Call it from your own `to_kernel_argument` to put a descriptor inside a struct.
TensorMap::Descriptor to_kernel_argument(const TensorMap& map, Binder& bind);

}  // namespace tenure
