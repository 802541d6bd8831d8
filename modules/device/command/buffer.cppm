module;
#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>
export module tenure.device:buffer;

import tenure.tensor;

export namespace tenure {

/// A range of bytes in device or host memory, which the buffer keeps alive.
///
/// ```cpp
/// tenure::Buffer bytes = stream.allocate(4096);
/// stream.zero(bytes.subbuffer(0, 256));
/// tenure::Tensor matrix = bytes.view({32, 32}, tenure::dtype::float32);
/// stream.fill(matrix, 1.0F);
/// ```
///
/// Copies, subbuffers and tensor views share the buffer's owner. The memory is freed once all of
/// them have been dropped and the work that uses it has finished.
class Buffer : public Handle {
 public:
  inline Buffer() noexcept = default;

  /// Wraps memory from elsewhere, which `owner` keeps alive. Any handle can be the owner.
  ///
  /// ```cpp
  /// auto values = tenure::own(std::vector<float>(1024));
  /// tenure::Buffer on_host(values, values->data(), 4096, {.place = tenure::Device::host()});
  /// ```
  ///
  /// If freeing the memory stalls the GPU, as `cuMemFree` does, give the owner a `Kind` with
  /// `Release::when_idle`. If another library is still writing the memory on some stream, call
  /// `Stream::mark_ready` on that stream.
  ///
  /// @throws UsageError if `owner` is empty, or `data` is null and `bytes` is not zero.
  inline Buffer(Handle owner, void* data, std::size_t bytes, MemoryOptions options)
      : Handle(std::move(owner)), data_(data), size_(bytes), options_(options) {
    if (!*this || (data == nullptr && bytes != 0)) refuse_memory();
    Owner& holder = *this->owner();
    if (holder.memory_range().address == nullptr) detail::note_adopted(holder, {data, bytes});
  }

  /// Returns the address of the first byte, or null for an empty handle. The pointer keeps nothing
  /// alive.
  [[nodiscard]] inline void* data() const noexcept { return *this ? data_ : nullptr; }

  /// Returns the address as any pointer or integer type, as in `buffer.native<CUdeviceptr>()`.
  ///
  /// For memory from a `MemoryResource`, `native<T>("buffer")` gives the start of the whole
  /// allocation, and `native<T>("allocator")` gives a pool's `CUmemoryPool`.
  ///
  /// @throws UsageError if the handle is empty.
  template <class T = void*>
  [[nodiscard]] T native() const {
    (void)checked("get a native handle");
    return from_native<T>(data_);
  }
  using Handle::native;
  /// Returns the size in bytes, or zero for an empty handle.
  [[nodiscard]] inline std::size_t size() const noexcept { return *this ? size_ : 0; }
  /// Returns where the memory is.
  [[nodiscard]] inline Place place() const noexcept { return options_.place; }
  /// Returns whether Tenure refuses commands and host accesses that would write the memory.
  [[nodiscard]] inline bool is_read_only() const noexcept { return options_.read_only; }

  /// Returns a buffer of `bytes` bytes that begins `offset` bytes into this one.
  ///
  /// @throws UsageError if the range does not fit in the buffer.
  [[nodiscard]] Buffer subbuffer(std::size_t offset, std::size_t bytes) const;

  /// Returns a row-major tensor that begins at the start of the buffer.
  ///
  /// @throws UsageError if the shape or the dtype is invalid, or the tensor does not fit in the
  /// buffer.
  [[nodiscard]] Tensor view(Dims shape, DType dtype) const;
  /// Returns a tensor of any layout, whose first element is `offset` bytes into the buffer.
  ///
  /// @throws UsageError if the tensor does not fit in the buffer.
  [[nodiscard]] Tensor view(Layout layout, std::size_t offset = 0) const;

  /// Returns the contents as a span of `T`, for the host to read or write. It does not wait for the
  /// work that uses the memory, so synchronize first.
  ///
  /// @throws UsageError if the host cannot reach the memory, the bytes are not a whole number of
  /// aligned `T`, or the buffer is read-only and `T` is not `const`.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::span<T> values() const& {
    check_access(sizeof(T), alignof(T), !std::is_const_v<T>);
    detail::note_host_access(*this, data_, size_, !std::is_const_v<T>);
    return {static_cast<T*>(data_), size_ / sizeof(T)};
  }

  /// Returns the contents of a temporary buffer, as a span of `T` that keeps the memory alive.
  ///
  /// @throws UsageError if the host cannot reach the memory, the bytes are not a whole number of
  /// aligned `T`, or the buffer is read-only and `T` is not `const`.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] detail::HeldValues<T> values() const&& {
    return {values<T>(), *this};
  }

 private:
  [[noreturn]] void refuse_memory() const;
  void check_access(std::size_t size, std::size_t alignment, bool writes) const;

  void* data_ = nullptr;
  std::size_t size_ = 0;
  MemoryOptions options_;
};

}  // namespace tenure
