/// Buffers and tensors.
module;
#include <tenure/tenure.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "modules/support/text.hpp"
module tenure.c;

import :object;

namespace tenure::c {
namespace {

Dims dims_of(const std::int64_t* values, std::size_t rank, const char* parameter) {
  if (rank > max_rank)
    throw UsageError(text("make a tensor: its rank is {}, but the limit is {}", rank, max_rank));
  return rank == 0 ? Dims() : Dims(std::span(given(values, parameter), rank));
}

Place place_of(tenure_place place) {
  if (place.space < TENURE_SPACE_HOST || place.space > TENURE_SPACE_MANAGED) {
    throw UsageError(text("call Tenure from C: {} is not a tenure_space", place.space));
  }
  const bool on_gpu = place.space == TENURE_SPACE_CUDA || place.space == TENURE_SPACE_MANAGED;
  if (place.ordinal < 0 || (on_gpu && place.ordinal >= Device::cuda_count())) {
    throw UsageError(text("call Tenure from C: no device has the ordinal {}", place.ordinal));
  }
  return {.space = static_cast<Space>(place.space), .ordinal = place.ordinal};
}

template <class Memory>
tenure_memory description_of(const Memory& memory, DType dtype) {
  const Place place = memory.place();
  return {.struct_size = sizeof(tenure_memory),
          .data = memory.data(),
          .place = {static_cast<std::int32_t>(place.space), place.ordinal},
          .dtype = {static_cast<std::uint8_t>(dtype.code), dtype.bits, dtype.lanes, dtype.padded},
          .read_only = memory.is_read_only(),
          .rank = 1,
          .shape = nullptr,
          .strides = nullptr};
}

}  // namespace

void check_range(const void* data, std::size_t bytes) {
  if (bytes > PTRDIFF_MAX || bytes > UINTPTR_MAX - reinterpret_cast<std::uintptr_t>(data)) {
    throw UsageError(
        text("make a buffer: {} bytes at {} do not fit in the address space", bytes, data));
  }
}

backend::Region region(const tenure_object* handle, const char* parameter) {
  if (const auto* buffer = get_if<Buffer>(handle)) return *buffer;
  if (const auto* tensor = get_if<Tensor>(handle)) return *tensor;
  refuse_kind(handle, parameter, "a buffer or a tensor");
}

detail::Mode mode_of(std::int64_t mode) {
  if (mode < TENURE_MODE_UNSAID || mode > TENURE_MODE_WRITES)
    throw UsageError(text("call Tenure from C: {} is not a tenure_mode", mode));
  return static_cast<detail::Mode>(mode);
}

}  // namespace tenure::c

using namespace tenure;
using namespace tenure::c;

extern "C" {

tenure_status tenure_allocate(tenure_handle stream, size_t bytes, tenure_handle* buffer) {
  return produce(buffer, [&] { return get<Stream>(stream, "stream").allocate(bytes); });
}

tenure_status tenure_allocate_pinned(tenure_handle device, size_t bytes, tenure_handle* buffer) {
  return produce(buffer,
                 [&] { return get<Device>(device, "device").pinned_memory().allocate(bytes); });
}

tenure_status tenure_empty(tenure_handle stream, tenure_dtype dtype, size_t rank,
                           const int64_t* shape, tenure_handle* tensor) {
  return produce(tensor, [&] {
    return get<Stream>(stream, "stream").empty(dims_of(shape, rank, "shape"), c::from_c(dtype));
  });
}

tenure_status tenure_buffer_from_address(tenure_handle owner, void* data, size_t bytes,
                                         tenure_place place, tenure_handle* buffer) {
  return produce(buffer, [&] {
    check_range(data, bytes);
    return Buffer(any(owner, "owner"), data, bytes, {.place = place_of(place)});
  });
}

tenure_status tenure_subbuffer(tenure_handle buffer, size_t offset, size_t bytes,
                               tenure_handle* part) {
  return produce(part, [&] { return get<Buffer>(buffer, "buffer").subbuffer(offset, bytes); });
}

tenure_status tenure_view(tenure_handle buffer, tenure_dtype dtype, size_t rank,
                          const int64_t* shape, const int64_t* strides, tenure_handle* tensor) {
  return produce(tensor, [&] {
    const auto& whole = get<Buffer>(buffer, "buffer");
    Dims extents = dims_of(shape, rank, "shape");
    if (strides == nullptr) return whole.view(std::move(extents), c::from_c(dtype));
    return whole.view(
        Layout(std::move(extents), dims_of(strides, rank, "strides"), c::from_c(dtype)));
  });
}

tenure_status tenure_slice(tenure_handle tensor, int axis, int64_t begin, int64_t end, int64_t step,
                           tenure_handle* view) {
  return produce(view, [&] { return get<Tensor>(tensor, "tensor").slice(axis, begin, end, step); });
}

tenure_status tenure_reshape(tenure_handle tensor, size_t rank, const int64_t* shape,
                             tenure_handle* view) {
  return produce(
      view, [&] { return get<Tensor>(tensor, "tensor").reshape(dims_of(shape, rank, "shape")); });
}

tenure_status tenure_describe(tenure_handle memory, tenure_memory* description) {
  return guarded([&] {
    static constexpr std::int64_t one = 1;
    const std::size_t size = given(description, "description")->struct_size;
    if (size < sizeof *description) require_size(description, size, sizeof *description);
    const auto [buffer, tensor] = region(memory, "memory");
    *description = buffer != nullptr ? description_of(*buffer, dtype::uint8)
                                     : description_of(*tensor, tensor->dtype());
    description->shape = buffer != nullptr ? &memory->bytes : tensor->shape().data();
    description->strides = buffer != nullptr ? &one : tensor->strides().data();
    if (tensor != nullptr) description->rank = tensor->rank();
  });
}

tenure_status tenure_mark(tenure_handle memory, tenure_mode mode, tenure_handle* marked) {
  return produce(marked, [&]() -> Handle {
    if (const auto* buffer = get_if<Buffer>(memory))
      return detail::Marked<Buffer>{*buffer, mode_of(mode)};
    if (const auto* tensor = get_if<Tensor>(memory))
      return detail::Marked<Tensor>{*tensor, mode_of(mode)};
    return detail::Marked<Handle>{any(memory, "memory"), mode_of(mode)};
  });
}

tenure_status tenure_from_dlpack(DLManagedTensorVersioned* managed, tenure_handle ready_on,
                                 tenure_handle* tensor) {
  // The import comes first, so that `managed` is taken over even if another argument is wrong.
  Tensor imported;
  const auto* producer = get_if<Stream>(ready_on);
  const tenure_status status = guarded([&] {
    imported = from_dlpack(managed, {.ready_on = producer != nullptr ? *producer : Stream()});
  });
  if (status != TENURE_OK) {
    if (tensor != nullptr) *tensor = nullptr;
    return status;
  }
  return produce(tensor, [&] {
    (void)get_or_none<Stream>(ready_on, "ready_on");
    return std::move(imported);
  });
}

tenure_status tenure_to_dlpack(tenure_handle tensor, tenure_handle consumer,
                               DLManagedTensorVersioned** managed) {
  return guarded([&] {
    *given(managed, "managed") = nullptr;
    *managed = to_dlpack(get<Tensor>(tensor, "tensor"),
                         {.consumer = get_or_none<Stream>(consumer, "consumer")});
  });
}
}
