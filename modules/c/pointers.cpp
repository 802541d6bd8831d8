/// Raw pointers: allocating, registering and freeing, and their copies and fills.
module;
#include <tenure/tenure.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "modules/support/text.hpp"
module tenure.c;

import :object;
import :pointer_table;

using namespace tenure;
using namespace tenure::c;

namespace {

using Origin = PointerTable::Source;

/// Allocates one extra byte, so that the address one past the end belongs to no other allocation.
Buffer allocate_padded(const Stream& stream, std::size_t bytes) {
  const std::size_t padded = bytes + (bytes != SIZE_MAX ? 1 : 0);
  try {
    return stream.allocate(padded).subbuffer(0, bytes);
  } catch (const OutOfMemory&) {
    if (!PointerTable::end_quarantine()) throw;
  }
  return stream.allocate(padded).subbuffer(0, bytes);
}

Place place_at(backend::Device& device, const void* pointer) {
  return device.is_host() ? Place{.space = Space::host}
                          : device.gpu("look up an address").place_of(pointer);
}

struct Lookup {
  /// Empty if the pointer is unknown or freed.
  Buffer whole;
  bool is_end = false;
  bool is_freed = false;
};

Lookup look_up(const void* pointer) {
  PointerTable::Reader table;
  const PointerTable::Found found = table.find(pointer);
  return {found.memory != nullptr ? *found.memory : Buffer(), found.is_end, found.is_freed};
}

/// One side of a copy, or the destination of a fill.
class Side {
 public:
  /// `role` begins each message: "copy: the source".
  Side(const Stream& stream, const tenure_argument& argument, std::size_t bytes, const char* role) {
    if (argument.form == TENURE_FORM_MEMORY) {
      const auto [buffer, tensor] = region(argument.memory, "an argument's memory");
      tensor_ = tensor;
      if (buffer != nullptr) buffer_ = part_of(*buffer, buffer->data(), bytes, role);
      return;
    }
    if (argument.form != TENURE_FORM_POINTER && argument.form != TENURE_FORM_UNMANAGED)
      throw UsageError(
          text("{} must be memory or a pointer, but its form is {}", role, argument.form));
    pointer_ = const_cast<void*>(argument.value);
    if (pointer_ == nullptr) throw UsageError(text("{} is null", role));
    const bool is_managed = argument.form == TENURE_FORM_POINTER;
    const Lookup found = is_managed ? look_up(pointer_) : Lookup();
    if (found.whole && !found.is_end) {
      buffer_ = part_of(found.whole, pointer_, bytes, role);
      return;
    }
    require_outside_callback("copy or fill");
    const Place place = place_at(backend::Handles::get(stream, "copy or fill").device(), pointer_);
    const bool on_host = place.space == Space::host || place.space == Space::pinned;
    if (is_managed && (found.is_freed || !on_host))
      throw UsageError(text("{} is {}", role, explain_missing(pointer_, found.is_freed)));
    if (is_managed || place.space == Space::host) return;
    check_range(pointer_, bytes);
    buffer_ = Buffer(own(0), pointer_, bytes, {.place = place});
  }

  /// True for unregistered host memory, which a copy must have finished with when it returns.
  [[nodiscard]] bool is_host_data() const noexcept { return tensor_ == nullptr && !buffer_; }
  [[nodiscard]] bool is_tensor() const noexcept { return tensor_ != nullptr; }
  [[nodiscard]] void* pointer() const noexcept { return pointer_; }
  [[nodiscard]] backend::Region memory() const noexcept {
    return tensor_ != nullptr ? backend::Region(*tensor_) : backend::Region(buffer_);
  }

 private:
  static Buffer part_of(const Buffer& whole, const void* first, std::size_t bytes,
                        const char* role) {
    const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(first) -
                                                 static_cast<const std::byte*>(whole.data()));
    if (bytes > whole.size() - offset) {
      throw UsageError(text("{} has {} bytes from {} to its end, but {} are asked for", role,
                            whole.size() - offset, first, bytes));
    }
    return whole.subbuffer(offset, bytes);
  }

  void* pointer_ = nullptr;
  const Tensor* tensor_ = nullptr;
  Buffer buffer_;
};

std::size_t bytes_of(std::size_t count, std::size_t each, const char* operation) {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, each, &bytes) || bytes > PTRDIFF_MAX)
    throw UsageError(
        text("{}: {} elements are too many; is the count negative?", operation, count));
  return bytes;
}

/// A tensor is copied whole, and the other side must have elements of its type.
void check_tensor(const Side& side, std::size_t bytes, DType element, const char* role) {
  if (!side.is_tensor()) return;
  const Tensor& tensor = *side.memory().tensor;
  if ((element.bits != 0 && !detail::can_stand_for(element, tensor.dtype())) ||
      Layout(tensor.shape(), tensor.dtype()).span_bytes() != bytes) {
    throw UsageError(text("{} is {}, but the other side is {} bytes{}; slice a tensor to copy part",
                          role, to_string(tensor), bytes,
                          element.bits != 0 ? " of " + to_string(element) : ""));
  }
}

tenure_argument pointer_argument(const void* pointer) noexcept {
  return {TENURE_FORM_POINTER, TENURE_MODE_UNSAID, nullptr, pointer, 0};
}

}  // namespace

extern "C" {

tenure_status tenure_malloc(tenure_handle stream, size_t bytes, void** pointer) {
  return guarded([&] {
    *given(pointer, "the result") = nullptr;
    const auto& queue = get<Stream>(stream, "stream");
    const Buffer memory = allocate_padded(queue, bytes);
    // A capture with `reuse_memory` allocates from its own memory, not from the pool.
    const bool is_from_pool =
        traits_of(backend::Handles::get(queue, "allocate").device().memory()).is_pool &&
        !queue.is_capturing();
    PointerTable::add(memory, is_from_pool ? Origin::pool : Origin::padded, "allocate");
    *pointer = memory.data();
  });
}

tenure_status tenure_free(const void* pointer) {
  return guarded([&] {
    if (pointer != nullptr) PointerTable::free(pointer);
  });
}

tenure_status tenure_register_memory(tenure_handle device, void* pointer, size_t bytes,
                                     void (*release)(void*), void* context) {
  return guarded([&] {
    constexpr const char* operation = "register memory";
    require_outside_callback(operation);
    backend::Device& asked = backend::Handles::get(get<Device>(device, "device"), operation);
    if (pointer == nullptr && bytes == 0) return release != nullptr ? release(context) : void();
    check_range(given(pointer, "pointer"), bytes);
    if (bytes == 0) throw UsageError("register memory: its size is zero");
    const Place place = place_at(asked, pointer);
    if (!asked.is_host() && place.space == Space::host) {
      throw UsageError(text(
          "register memory: CUDA does not know the address {}; for ordinary host memory, give the "
          "host as the device",
          static_cast<const void*>(pointer)));
    }
    if (place_at(asked, static_cast<std::byte*>(pointer) + bytes - 1) != place) {
      throw UsageError(text("register memory: the allocation at {} has fewer than {} bytes",
                            static_cast<const void*>(pointer), bytes));
    }
    // A release such as `cudaFree` waits for the device, so it runs only when the device is idle.
    static const Kind stalls("registered memory", {.release = Release::when_idle});
    static const Kind plain("registered memory");
    using Function = void (*)(void*);
    const Owned<Function> owner =
        own(Function(),
            [context](Function armed) {
              if (armed != nullptr) armed(context);
            },
            {.kind = release != nullptr && !asked.is_host() ? stalls : plain,
             .keeps_alive =
                 place.space == Space::cuda ? Device::of(place) : get<Device>(device, "device")});
    PointerTable::add(Buffer(owner, pointer, bytes, {.place = place}), Origin::registered,
                      operation);
    *owner = release;  // Set last, so that after a failure the memory is still the caller's.
  });
}

tenure_status tenure_register_buffer(tenure_handle memory) {
  return guarded([&] {
    const Buffer all = region(memory, "memory").span("register memory");
    if (all.size() == 0) throw UsageError("register memory: its size is zero");
    PointerTable::add(all, Origin::registered, "register memory");
  });
}

tenure_status tenure_buffer_of(const void* pointer, tenure_handle* buffer) {
  return produce(buffer, [&] {
    if (pointer == nullptr) return Buffer(own(0), nullptr, 0, {});
    Lookup found = look_up(pointer);
    if (found.whole) return std::move(found.whole);
    throw UsageError("find a pointer's memory: the pointer is " +
                     explain_missing(pointer, found.is_freed));
  });
}

tenure_status tenure_copy_elements(tenure_handle stream, const tenure_argument* to,
                                   const tenure_argument* from, size_t count, size_t element_bytes,
                                   tenure_dtype dtype) {
  return guarded([&] {
    const auto& queue = get<Stream>(stream, "stream");
    const std::size_t bytes = bytes_of(count, element_bytes, "copy");
    if (bytes == 0) return;
    const Side target(queue, *given(to, "to"), bytes, "copy: the destination");
    const Side source(queue, *given(from, "from"), bytes, "copy: the source");
    check_tensor(target, bytes, c::from_c(dtype), "copy: the destination");
    check_tensor(source, bytes, c::from_c(dtype), "copy: the source");
    if (target.is_host_data() && source.is_host_data()) {
      throw UsageError(
          "copy: neither side is memory from stream.malloc or registered; has one been freed?");
    }
    constexpr DType raw = detail::element_dtype<std::byte>();
    if (source.is_host_data())
      return detail::upload(queue, target.memory(), {source.pointer(), bytes, raw});
    if (target.is_host_data())
      return detail::download(queue, {target.pointer(), bytes, raw}, source.memory());
    queue.copy(target.memory(), source.memory());
  });
}

tenure_status tenure_fill_elements(tenure_handle stream, const tenure_argument* to, size_t count,
                                   const void* value, size_t element_bytes) {
  return guarded([&] {
    const auto& queue = get<Stream>(stream, "stream");
    const std::size_t bytes = bytes_of(count, element_bytes, "fill");
    if (bytes == 0) return;
    const Side target(queue, *given(to, "to"), bytes, "fill: the destination");
    check_tensor(target, bytes, {}, "fill: the destination");
    if (target.is_host_data())
      throw UsageError("fill: the destination is " + explain_missing(target.pointer(), false));
    if (value == nullptr) return queue.zero(target.memory());
    queue.fill_bytes(target.memory(), {static_cast<const std::byte*>(value), element_bytes}, {});
  });
}

tenure_status tenure_memcpy(tenure_handle stream, void* to, const void* from, size_t bytes) {
  const tenure_argument target = pointer_argument(to);
  const tenure_argument source = pointer_argument(from);
  return tenure_copy_elements(stream, &target, &source, bytes, 1, {});
}

tenure_status tenure_memset(tenure_handle stream, void* to, int byte, size_t bytes) {
  const tenure_argument target = pointer_argument(to);
  const auto value = static_cast<unsigned char>(byte);
  return tenure_fill_elements(stream, &target, bytes, &value, 1);
}
}
