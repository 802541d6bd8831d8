module;
#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>
export module tenure.device:buffer;

import tenure.tensor;

export namespace tenure {

/// A range of bytes, which it keeps alive.
class Buffer : public Handle {
 public:
  inline Buffer() noexcept = default;

  /// Adopts memory that `owner` keeps alive: `Buffer(owner, p, n, {.place = device})`.
  inline Buffer(Handle owner, void* data, std::size_t bytes, MemoryOptions options)
      : Handle(std::move(owner)), data_(data), size_(bytes), options_(options) {
    if (!*this || (data == nullptr && bytes != 0)) refuse_memory();
    Owner& holder = *this->owner();
    if (holder.memory_range().address == nullptr) detail::note_adopted(holder, {data, bytes});
  }

  /// The address, which keeps nothing alive.
  [[nodiscard]] inline void* data() const noexcept { return *this ? data_ : nullptr; }
  /// The address, as any pointer or integer type: `buffer.native<CUdeviceptr>()`.
  template <class T = void*>
  [[nodiscard]] T native() const {
    (void)checked("get a native handle");
    return from_native<T>(data_);
  }
  using Handle::native;
  /// In bytes.
  [[nodiscard]] inline std::size_t size() const noexcept { return *this ? size_ : 0; }
  [[nodiscard]] inline Place place() const noexcept { return options_.place; }
  [[nodiscard]] inline bool is_read_only() const noexcept { return options_.read_only; }

  // Views share the buffer's owner. Making one that does not fit in the buffer throws `UsageError`.

  [[nodiscard]] Buffer subbuffer(std::size_t offset, std::size_t bytes) const;
  /// A row-major tensor at the start of the buffer.
  [[nodiscard]] Tensor view(Dims shape, DType dtype) const;
  /// A tensor whose first element is `offset` bytes in.
  [[nodiscard]] Tensor view(Layout layout, std::size_t offset = 0) const;

  /// The contents, for the host. Throws `UsageError` unless the host can reach them, they are whole
  /// aligned `T`s and, if `T` is not const, writable. Synchronize first, as for a `Tensor`.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::span<T> values() const& {
    check_access(sizeof(T), alignof(T), !std::is_const_v<T>);
    detail::note_host_access(*this, data_, size_, !std::is_const_v<T>);
    return {static_cast<T*>(data_), size_ / sizeof(T)};
  }
  /// For a temporary buffer, returns a span that keeps the memory alive.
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
