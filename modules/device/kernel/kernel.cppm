module;
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.device:kernel;

import tenure.tensor;
import :buffer;
import :handle;
import :signature;

export namespace tenure {

/// The size of a grid, block or cluster: `256` or `{16, 16}`, in any integer types.
struct Dim3 {
  constexpr Dim3() noexcept = default;
  template <std::integral X, std::integral Y = int, std::integral Z = int>
  constexpr Dim3(X along_x, Y along_y = 1, Z along_z = 1) noexcept
      : x(static_cast<std::int64_t>(along_x)),
        y(static_cast<std::int64_t>(along_y)),
        z(static_cast<std::int64_t>(along_z)) {}

  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

struct LaunchOptions {
  Dim3 grid{};
  Dim3 block{};
  /// Dynamic shared memory. Asking for more than 48 KiB needs no opt-in.
  std::size_t shared_bytes = 0;
  /// In blocks.
  std::optional<Dim3> cluster{};
  bool cooperative = false;
  /// Programmatic dependent launch: the kernel may start before the previous one has ended. A
  /// kernel whose code has no `griddepcontrol.wait` is launched as an ordinary one.
  bool programmatic = false;
  /// The stream's, if not given. Lower is more urgent.
  std::optional<int> priority{};
  /// More to keep alive than the arguments show. Use a `Group` for several.
  Handle retain{};
};

/// Options whose grid is the smallest that gives each of `threads` a thread. Throws `UsageError` if
/// a count is negative, or the block is empty.
[[nodiscard]] LaunchOptions cover(Dim3 threads, Dim3 block);

/// The forms of compiled code. All are NVIDIA's own, as nvcc writes them.
enum class Format : std::uint8_t {
  /// Machine code for one architecture.
  cubin,
  /// Assembly text, which the driver compiles as it loads it.
  ptx,
  /// Input for link-time optimisation.
  ltoir,
  /// Several of the above in one file.
  fatbin,
  /// A host object file with device code inside, to be linked.
  object,
  /// A static library of such files.
  archive,
};

/// What the compiler made of a kernel.
struct KernelAttributes {
  /// For each thread.
  int registers = 0;
  /// For each thread: its stack, and registers that were spilled.
  std::size_t local_bytes = 0;
  /// For each block, not counting `LaunchOptions::shared_bytes`.
  std::size_t static_shared_bytes = 0;
  std::size_t constant_bytes = 0;
  int max_block_threads = 0;
  /// Of its machine code: 90 for sm_90.
  int architecture = 0;
};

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
  /// Its parameters as its source has them. Null unless Tenure compiled it from CUDA C++.
  [[nodiscard]] const Signature* inferred_signature() const;
  [[nodiscard]] KernelAttributes attributes() const;

  /// How many such blocks one multiprocessor can run at once. Zero if the block cannot run at all.
  [[nodiscard]] int blocks_per_multiprocessor(int block_threads,
                                              std::size_t shared_bytes = 0) const;
  /// The block size with the highest occupancy, and the smallest grid that then fills the device.
  [[nodiscard]] LaunchOptions full_occupancy(std::size_t shared_bytes = 0) const;

 private:
  friend struct backend::Access;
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

  /// By its symbol, or by any name that means just one kernel: "scale", "ns::scale<float, 4>".
  /// Otherwise throws `UsageError`, listing the kernels.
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
  friend struct backend::Access;
  inline explicit Library(Handle handle) noexcept : Handle(std::move(handle)) {}
};

}  // namespace tenure
