module;
#include <cstddef>
#include <cstdint>
#include <utility>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

void Buffer::refuse_memory() const {
  (void)checked("make a buffer with an owner");
  throw UsageError(text("make a buffer: data is null, but its size is {} bytes", size_));
}

Buffer Buffer::subbuffer(std::size_t offset, std::size_t bytes) const {
  (void)checked("take a subbuffer");
  if (offset > size_ || bytes > size_ - offset) {
    throw UsageError(text("take a subbuffer: {} bytes at offset {} do not fit in a buffer of {}",
                          bytes, offset, size_));
  }
  return {*this, static_cast<std::byte*>(data_) + offset, bytes, options_};
}

Tensor Buffer::view(Dims shape, DType dtype) const { return view(Layout(std::move(shape), dtype)); }

Tensor Buffer::view(Layout layout, std::size_t offset) const {
  (void)checked("view a buffer");
  const auto below = static_cast<std::size_t>(-layout.lowest_byte());
  if (offset > size_ || below > offset || layout.span_bytes() - below > size_ - offset) {
    throw UsageError(
        text("view a buffer: {} with shape {} and strides {} at offset {} does not fit in {} bytes",
             to_string(layout.dtype()), to_string(layout.shape()), to_string(layout.strides()),
             offset, size_));
  }
  return {*this, static_cast<std::byte*>(data_) + offset, std::move(layout), options_};
}

void Buffer::check_access(std::size_t size, std::size_t alignment, bool writes) const {
  (void)checked("host access");
  if (!place().host_can_reach()) {
    throw UsageError(
        text("host access: the buffer is on {}; copy it to host memory first", to_string(place())));
  }
  detail::prepare_host_access(place());
  if (writes && is_read_only())
    throw UsageError("host access: the buffer is read-only; use const elements");
  if (size_ % size != 0 || reinterpret_cast<std::uintptr_t>(data_) % alignment != 0) {
    throw UsageError(
        text("host access: {} bytes at this address are not whole, aligned values of {} bytes",
             size_, size));
  }
}

}  // namespace tenure
