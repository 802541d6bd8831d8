/// A device's default pool as a memory resource of CCCL's, which RMM takes too. CCCL before 3.1
/// needs LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE to be defined.
#pragma once

#include <cstddef>
#include <cuda/memory_resource>
#include <cuda/stream_ref>
#include <memory>
#include <tenure/cu/allocator.hpp>
#include <utility>

namespace tenure::cu {

/// Copies share what they have given out.
class CcclResource {
 public:
  static constexpr std::size_t most_alignment = 256;

  /// See `Stream::borrow` for the default stream.
  explicit CcclResource(Device device, void* default_stream = TENURE_DEFAULT_STREAM)
      : device_(std::move(device)),
        own_(device_.create_stream()),
        default_stream_(default_stream) {}

  [[nodiscard]] void* allocate(::cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = most_alignment) {
    return allocate_on(Stream::borrow(device_, stream.get(), default_stream_), bytes, alignment);
  }
  void deallocate(::cuda::stream_ref stream, void* data, std::size_t /*bytes*/,
                  std::size_t /*alignment*/ = most_alignment) noexcept try {
    lent_->deallocate(Stream::borrow(device_, stream.get(), default_stream_), data);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the stream's next wait reports it.
  }

  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = most_alignment) {
    void* data = allocate_on(own_, bytes, alignment);
    own_.synchronize();
    return data;
  }
  /// The work that used it must have finished.
  void deallocate_sync(void* data, std::size_t /*bytes*/,
                       std::size_t /*alignment*/ = most_alignment) noexcept try {
    lent_->deallocate(own_, data);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the same.
  }

  // The names before CCCL 3.1.

  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = most_alignment) {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* data, std::size_t bytes, std::size_t alignment = most_alignment) noexcept {
    deallocate_sync(data, bytes, alignment);
  }
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     ::cuda::stream_ref stream) {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* data, std::size_t bytes, std::size_t alignment,
                        ::cuda::stream_ref stream) noexcept {
    deallocate(stream, data, bytes, alignment);
  }

  friend void get_property(const CcclResource& /*resource*/,
                           ::cuda::mr::device_accessible /*property*/) noexcept {}
  friend bool operator==(const CcclResource& a, const CcclResource& b) noexcept {
    return a.lent_ == b.lent_;
  }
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
