module;
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
export module tenure.device:handle;

import tenure.tensor;
import :memory;

export namespace tenure {

namespace backend {
struct Access;
}

class Event;
class Library;
class Stream;

struct StreamOptions {
  /// Lower is more urgent. It is clamped to what the device has.
  int priority = 0;
};

struct EventOptions {
  /// Needed for `Event::since`, and dearer to record.
  bool timed = false;
};

struct DeviceProperties {
  std::string name{};
  /// 90 for compute capability 9.0. Zero for the host.
  int architecture = 0;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  /// The most that one block can have.
  std::size_t shared_bytes_per_block = 0;
  /// The CUDA version that the driver supports: 13000 for 13.0.
  int driver_version = 0;
};

/// A GPU, or the host. There is no current device: each call sets up what it needs, and leaves the
/// thread's CUDA context as it was. The native handle of a GPU is its primary `CUcontext`.
class Device : public Handle {
 public:
  Device() noexcept = default;

  /// Throws `Unavailable`, with what to install, if there is no driver or no such device.
  static Device cuda(int ordinal = 0);
  /// Host memory, and streams that run copies, fills and host calls on threads. It has no kernels.
  static Device host();
  /// The device that memory belongs to. Pinned memory belongs to the host.
  static Device of(Place place);
  /// Zero without a driver.
  static int cuda_count();

  /// Where its own memory is.
  [[nodiscard]] Place place() const;
  inline operator Place() const { return place(); }
  [[nodiscard]] const DeviceProperties& properties() const;

  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const;
  [[nodiscard]] Event create_event(EventOptions options = {}) const;

  /// What `Stream::allocate` uses. On a GPU it is a stream-ordered pool of Tenure's own.
  [[nodiscard]] MemoryResource memory() const;
  /// Host memory that this device can reach, and copy to and from without blocking. It is pooled.
  [[nodiscard]] MemoryResource pinned_memory() const;

  /// Loads a cubin, a fatbin or PTX text. The image is copied.
  [[nodiscard]] Library load(std::span<const std::byte> image) const;

  friend inline bool operator==(const Device& a, const Device& b) {
    return a && b ? a.place() == b.place() : !a && !b;
  }

 private:
  friend struct backend::Access;
  inline explicit Device(Handle handle) noexcept : Handle(std::move(handle)) {}
};

}  // namespace tenure
