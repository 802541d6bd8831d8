module;
#include <cstdint>
#include <string>
#include <string_view>
export module tenure.tensor:place;

export namespace tenure {

enum class Space : std::uint8_t {
  /// Ordinary host memory, which kernels cannot reach.
  host,
  /// Page-locked host memory, which the host and every device can reach.
  pinned,
  /// Memory of one CUDA device.
  cuda,
  /// CUDA managed memory, which migrates between the host and devices.
  managed,
};

/// Where memory is. A `Device` converts to the place of its own memory.
struct Place {
  Space space = Space::host;
  /// The CUDA device, for `cuda` and `managed`. Otherwise zero.
  int ordinal = 0;

  /// The reverse of `to_string`. Throws `UsageError`.
  static Place parse(std::string_view name);

  [[nodiscard]] constexpr bool host_can_reach() const noexcept { return space != Space::cuda; }
  friend constexpr bool operator==(Place a, Place b) noexcept {
    return a.space == b.space && a.ordinal == b.ordinal;
  }
};

/// "host", "pinned", "cuda:0" or "managed:0".
std::string to_string(Place place);

}  // namespace tenure
