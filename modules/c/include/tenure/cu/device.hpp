// Devices, and compiling for them.
#pragma once

#include <cstddef>
#include <string>
#include <tenure/cu/stream.hpp>

namespace tenure::cu {

/// A GPU, or the host. A device creates streams.
///
/// ```cuda
/// cu::Device gpu = cu::Device::cuda(0);
/// cu::StreamOptions options;
/// options.ordered = true;
/// cu::Stream upload = gpu.create_stream(options);
/// cu::Stream compute = gpu.create_stream(options);
/// upload.copy(x, y);
/// compute.launch(scale, cu::cover(n, 256), x, 2.0F, n);  // Waits for the copy.
/// ```
///
/// Tenure has no current device, and leaves the thread's CUDA context as it was. So keep
/// `cudaSetDevice` where another library creates its handle on a GPU other than the first. Tenure
/// uses a GPU's primary context, as the CUDA runtime does, so memory and streams pass between the
/// two.
class Device : public Handle {
 public:
  using Handle::Handle;

  /// Opens the GPU with the given ordinal, counted from zero.
  ///
  /// @throws Error with `TENURE_UNAVAILABLE` if there is no such GPU, or no driver for CUDA 12.4 or
  ///   later.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] static Device cuda(int ordinal = 0) {
    return detail::make<Device>(tenure_device_cuda, ordinal);
  }

  /// Opens the host as a device. Its streams run copies, fills and host calls but no kernels, and
  /// need no GPU.
  ///
  /// @throws Error with `TENURE_UNAVAILABLE` if Tenure's host plugin is not installed.
  [[nodiscard]] static Device host() { return detail::make<Device>(tenure_device_host); }

  /// The number of GPUs, which is zero if there is no driver.
  ///
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] static int cuda_count() { return detail::result_of<int>(tenure_cuda_count); }

  /// The place of the device's own memory, which includes a GPU's ordinal.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] Place place() const { return detail::result_of<Place>(tenure_place_of, get()); }

  /// Creates a stream on this device. To destroy the stream, drop its handles.
  ///
  /// The stream does not wait for CUDA's legacy default stream, nor the default stream for it.
  /// Create streams at the start of a program, because the driver sometimes waits for the whole
  /// device to create one.
  ///
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] Stream create_stream(StreamOptions options = {}) const {
    const tenure_stream_options chosen{sizeof chosen, options.priority, options.ordered};
    return detail::make<Stream>(tenure_stream_create, get(), &chosen);
  }

  /// Allocates a buffer of uninitialised, page-locked host memory, which any stream may use at
  /// once.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if the host has no room.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] Buffer allocate_pinned(std::size_t bytes) const {
    return detail::make<Buffer>(tenure_allocate_pinned, get(), bytes);
  }
};

/// Options for `compile`.
struct CompileOptions {
  /// Makes each kernel's start overlap the end of the kernel before it, with the same results.
  ///
  /// It takes effect from compute capability 9.0 on, between two kernels that were both compiled
  /// with the option. Loads through the read-only cache become ordinary loads. On an exposed stream
  /// it saves time only in an `exclusive` batch, and otherwise costs about one more launch for each
  /// kernel.
  bool early_start = false;
};

/// Compiles CUDA C++ for `device` with NVRTC, or takes the result from the cache.
///
/// For macros, include paths and template instances, call `tenure_compile` and give its result to
/// the constructor of `Code`.
///
/// @throws Error with `TENURE_COMPILE_ERROR` if the source has an error. The message gives the
///   first error, or the whole log with `TENURE_FULL_LOG=1` in the environment.
/// @throws Error with `TENURE_USAGE_ERROR` if `device` is the host.
/// @throws Error with `TENURE_UNAVAILABLE` if NVRTC is not installed.
[[nodiscard]] inline Code compile(const std::string& source, const Device& device,
                                  CompileOptions options = {}) {
  tenure_compile_options chosen{};
  chosen.struct_size = sizeof chosen;
  chosen.early_start = options.early_start ? 1 : 0;
  return detail::make<Code>(tenure_compile, device.get(), source.c_str(), &chosen);
}

}  // namespace tenure::cu
