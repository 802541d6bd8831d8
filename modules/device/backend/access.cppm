/// The way between public handles and back ends.
module;
#include <utility>
export module tenure.device:backend.access;

import tenure.tensor;
import :backend.code;
import :backend.device;
import :backend.stream;
import :event;
import :handle;
import :kernel;
import :stream;

export namespace tenure::backend {

/// Converts between the handles that applications hold and the owners behind them. An empty handle
/// throws `UsageError`, naming `operation`.
struct Access {
  static Device& get(const tenure::Device& device, const char* operation);
  /// For a per-thread handle, the calling thread's stream.
  static Stream& get(const tenure::Stream& stream, const char* operation);
  static Event& get(const tenure::Event& event, const char* operation);
  static Kernel& get(const tenure::Kernel& kernel, const char* operation);
  static Library& get(const tenure::Library& library, const char* operation);

  static tenure::Device handle(Device& device) noexcept;
  static tenure::Stream handle(Ref<Stream> stream) noexcept;
  static tenure::Event handle(Ref<Event> event) noexcept;
  static tenure::Kernel handle(Ref<Kernel> kernel) noexcept;
  static tenure::Library handle(Ref<Library> library) noexcept;
};

}  // namespace tenure::backend
