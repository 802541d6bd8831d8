module;
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
export module tenure.device:kernel;

import tenure.tensor;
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
  /// Programmatic dependent launch: the kernel may start before the previous one has ended.
  bool programmatic = false;
  /// The stream's, if not given. Lower is more urgent.
  std::optional<int> priority{};
  /// More to keep alive than the arguments show. Use a `Group` for several.
  Handle retain{};
};

/// A loaded `__global__` function. It keeps its library alive. The native handle is a `CUfunction`.
class Kernel : public Handle {
 public:
  Kernel() noexcept = default;

  /// Uses a `CUfunction`, such as `cudaGetFuncBySymbol` gives, whose code `owner` keeps loaded.
  /// Code that is linked into the program needs no owner.
  static Kernel borrow(const Device& device, void* function, Handle owner = {});

  /// The same kernel, whose launches also check each argument's form, dtype and constness.
  /// Throws `UsageError` if the number or sizes of the parameters are not the kernel's.
  [[nodiscard]] Kernel typed(Signature signature) const;
  template <class Function>
  [[nodiscard]] Kernel typed() const {
    return typed(signature_of<Function>());
  }

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] Device device() const;
  /// Null unless the kernel is typed.
  [[nodiscard]] const Signature* signature() const;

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

  /// By its symbol. Throws `UsageError`, listing the kernels, if there is none of that name.
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  template <class Function>
  [[nodiscard]] Kernel kernel(std::string_view name) const {
    return kernel(name).typed<Function>();
  }

 private:
  friend struct backend::Access;
  inline explicit Library(Handle handle) noexcept : Handle(std::move(handle)) {}
};

}  // namespace tenure
