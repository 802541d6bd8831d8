// A device's default pool as a CCCL memory resource.
#pragma once

#include <cstddef>
#include <cuda/memory_resource>
#include <cuda/stream_ref>
#include <memory>
#include <tenure/cu/allocator.hpp>
#include <tenure/cu/device.hpp>
#include <utility>

namespace tenure::cu {

/// A device's default pool as a CCCL memory resource, which RMM accepts too.
///
/// Include `<tenure/cu/memory_resource.hpp>`, which `<tenure/cu.hpp>` leaves out. With CCCL before
/// 3.1, define `LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE` first. Copies of a resource may
/// free each other's memory.
///
/// ```cuda
/// cu::CcclResource resource(device);
/// const cuda::stream_ref queue(cudaStreamPerThread);
/// void* scratch = resource.allocate(queue, 4096);
/// cudaMemsetAsync(scratch, 0, 4096, queue.get());
/// resource.deallocate(queue, scratch, 4096);  // The memory outlives the fill.
/// ```
class CcclResource {
  /// The alignment of all that the resource allocates.
  static constexpr std::size_t most_alignment = 256;

 public:
  /// Makes a resource for the default pool of `device`.
  ///
  /// Leave `default_stream` out. It makes a null stream mean the default stream of the calling
  /// code, as in `Stream::borrow`.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `device` is empty.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver cannot create the resource's own
  ///   stream.
  explicit CcclResource(Device device, void* default_stream = TENURE_DEFAULT_STREAM)
      : device_(std::move(device)),
        own_(device_.create_stream()),
        default_stream_(default_stream) {}

  /// Allocates uninitialised memory for work that is queued on `stream` afterwards.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_USAGE_ERROR` if `alignment` is over 256, or the stream belongs to
  ///   another device.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] void* allocate(::cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = most_alignment) {
    return allocate_on(Stream::borrow(device_, stream.get(), default_stream_), bytes, alignment);
  }

  /// Frees memory once the work queued on `stream` so far has finished, without waiting. A device
  /// failure is left for the stream's next wait to report.
  void deallocate(::cuda::stream_ref stream, void* data, std::size_t /*bytes*/,
                  std::size_t /*alignment*/ = most_alignment) noexcept try {
    lent_->deallocate(Stream::borrow(device_, stream.get(), default_stream_), data);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the stream's next wait reports it.
  }

  /// Allocates uninitialised memory that any stream may use at once.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_USAGE_ERROR` if `alignment` is over 256.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = most_alignment) {
    void* data = allocate_on(own_, bytes, alignment);
    own_.synchronize();
    return data;
  }

  /// Frees memory. The work that used the memory must have finished.
  void deallocate_sync(void* data, std::size_t /*bytes*/,
                       std::size_t /*alignment*/ = most_alignment) noexcept try {
    lent_->deallocate(own_, data);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the stream's next wait reports it.
  }

  /// The name of `allocate_sync` before CCCL 3.1.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_USAGE_ERROR` if `alignment` is over 256.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = most_alignment) {
    return allocate_sync(bytes, alignment);
  }

  /// The name of `deallocate_sync` before CCCL 3.1.
  void deallocate(void* data, std::size_t bytes, std::size_t alignment = most_alignment) noexcept {
    deallocate_sync(data, bytes, alignment);
  }

  /// The name of the stream-ordered `allocate` before CCCL 3.1.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_USAGE_ERROR` if `alignment` is over 256, or the stream belongs to
  ///   another device.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     ::cuda::stream_ref stream) {
    return allocate(stream, bytes, alignment);
  }

  /// The name of the stream-ordered `deallocate` before CCCL 3.1.
  void deallocate_async(void* data, std::size_t bytes, std::size_t alignment,
                        ::cuda::stream_ref stream) noexcept {
    deallocate(stream, data, bytes, alignment);
  }

  /// Tells CCCL that device code can access the memory.
  friend void get_property(const CcclResource& /*resource*/,
                           ::cuda::mr::device_accessible /*property*/) noexcept {}
  /// True if the resources are copies of one original, and so can free each other's memory.
  friend bool operator==(const CcclResource& a, const CcclResource& b) noexcept {
    return a.lent_ == b.lent_;
  }
  /// True if the resources cannot free each other's memory.
  friend bool operator!=(const CcclResource& a, const CcclResource& b) noexcept {
    return !(a == b);
  }

 private:
  void* allocate_on(const Stream& stream, std::size_t bytes, std::size_t alignment) {
    if (alignment > most_alignment)
      throw Error(TENURE_USAGE_ERROR, "allocate: the alignment is more than 256 bytes");
    return lent_->allocate(stream, bytes);
  }

  Device device_;
  Stream own_;
  void* default_stream_;
  std::shared_ptr<detail::Lent> lent_ = detail::make_lent();
};

}  // namespace tenure::cu
