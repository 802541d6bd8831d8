// Buffers and tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <tenure/cu/handle.hpp>
#include <type_traits>
#include <utility>
#include <vector>

// NOLINTBEGIN(*-reserved-identifier, readability-identifier-naming): CUDA's own names.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(*-reserved-identifier, readability-identifier-naming)

namespace tenure::cu {

/// The type of a tensor's elements, as in DLPack.
using DType = tenure_dtype;

/// Where memory or a device is: a kind of memory and the number of a GPU.
using Place = tenure_place;

/// A tensor's shape: the extent of each axis.
using Dims = std::vector<std::int64_t>;

namespace detail {

/// A kind of number: its DLPack type code, and its name in a signature.
struct Family {
  std::uint8_t code;
  /// Null for a type that has no dtype.
  const char* name;
};

template <class Qualified>
constexpr Family family_of() {
  using T = std::remove_cv_t<Qualified>;
  if (std::is_same_v<T, bool>) return {6, "bool"};
  if (std::is_integral_v<T>) return std::is_signed_v<T> ? Family{0, "int"} : Family{1, "uint"};
  if (std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_same_v<T, __half>)
    return {2, "float"};
  if (std::is_same_v<T, __nv_bfloat16>) return {4, "bfloat"};
  return {3, nullptr};
}

/// The dtype of a tensor whose elements are `T`. A struct counts as `sizeof(T)` opaque bytes.
template <class T>
constexpr DType element_dtype() {
  static_assert(std::is_trivially_copyable_v<T>, "tenure: elements must be plain values");
  constexpr Family family = family_of<T>();
  if (std::is_same_v<std::remove_cv_t<T>, std::byte> || family.name == nullptr)
    return {family.code, 8, sizeof(T), 0};
  return {family.code, static_cast<std::uint8_t>(8 * sizeof(T)), 1, 0};
}

/// The dtype of `T` if it is a number, and otherwise the unknown dtype.
template <class T>
constexpr DType dtype_of() {
  if constexpr (family_of<T>().name != nullptr) return element_dtype<T>();
  return {};
}

}  // namespace detail

/// The base of `Buffer` and `Tensor`, for functions that take either.
class Memory : public Handle {
 public:
  using Handle::Handle;

  /// The address of the first element, which keeps nothing alive.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] void* data() const { return describe().data; }

  /// Where the memory is.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] Place place() const { return describe().place; }

  /// The number of elements in a tensor, or of bytes in a buffer.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] std::size_t size() const {
    const tenure_memory memory = describe();
    std::size_t size = 1;
    for (std::size_t axis = 0; axis < memory.rank; ++axis)
      size *= static_cast<std::size_t>(memory.shape[axis]);
    return size;
  }

  /// The address, place, dtype, shape and strides, which stay valid as long as this handle. A
  /// buffer is described as one axis of bytes.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] tenure_memory describe() const {
    tenure_memory memory{};
    memory.struct_size = sizeof memory;
    check(tenure_describe(get(), &memory));
    return memory;
  }
};

/// A view of memory with a dtype, a shape and strides. It keeps the memory alive.
///
/// ```cuda
/// cu::Tensor matrix = stream.empty<float>({4, n});
/// stream.zero(matrix);
/// stream.fill(matrix.slice(0, 1, 3), 1.0F);  // Rows 1 and 2.
/// std::vector<float> values = stream.download<float>(matrix);
/// ```
///
/// The element type may be a number, `bool`, `__half` or `__nv_bfloat16`. Any other trivially
/// copyable type is stored as opaque bytes. A tensor has at most 64 axes.
class Tensor : public Memory {
 public:
  using Memory::Memory;

  /// The type of the elements.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] DType dtype() const { return describe().dtype; }

  /// The extent of each axis.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the handle is empty.
  [[nodiscard]] Dims shape() const {
    const tenure_memory memory = describe();
    return {memory.shape, memory.shape + memory.rank};
  }

  /// A view of part of one axis, as `[begin:end:step]` gives in Python. A negative axis or bound
  /// counts from the end, and bounds are clamped to the axis.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if there is no such axis, `step` is zero, or the view
  ///   would begin inside a byte of packed elements.
  [[nodiscard]] Tensor slice(int axis, std::int64_t begin, std::int64_t end,
                             std::int64_t step = 1) const {
    return detail::make<Tensor>(tenure_slice, get(), axis, begin, end, step);
  }

  /// A view of the same elements with another shape. One extent may be -1, and is then inferred.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the number of elements differs, or the new shape
  ///   would need a copy.
  [[nodiscard]] Tensor reshape(const Dims& shape) const {
    return detail::make<Tensor>(tenure_reshape, get(), shape.size(), shape.data());
  }

  /// A view with another shape, given as a braced list of any one integer type.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the number of elements differs, or the new shape
  ///   would need a copy.
  template <class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  [[nodiscard]] Tensor reshape(std::initializer_list<Count> shape) const {
    return reshape(Dims(shape.begin(), shape.end()));
  }
};

/// A range of bytes with no type. It keeps its memory alive.
///
/// ```cuda
/// cu::Buffer bytes = stream.allocate(4096);
/// stream.zero(bytes.subbuffer(0, 256));
/// cu::Tensor floats = bytes.view<float>({32, 32});
/// ```
class Buffer : public Memory {
 public:
  using Memory::Memory;
  Buffer() noexcept = default;

  /// Makes a buffer for memory that was allocated elsewhere.
  ///
  /// The buffer keeps `owner` alive, and `owner` must keep the memory alive. It is usually a result
  /// of `own` whose release frees the memory.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if `owner` is empty, `data` is null and `bytes` is not
  ///   zero, the range does not fit in the address space, or `place` does not exist.
  Buffer(const Handle& owner, void* data, std::size_t bytes, Place place)
      : Memory(detail::make<Memory>(tenure_buffer_from_address, owner.get(), data, bytes, place)) {}

  /// A buffer for `bytes` bytes at `offset`, which keeps the whole allocation alive.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if the range does not fit in this buffer.
  [[nodiscard]] Buffer subbuffer(std::size_t offset, std::size_t bytes) const {
    return detail::make<Buffer>(tenure_subbuffer, get(), offset, bytes);
  }

  /// A row-major tensor of `T` that views the start of this buffer.
  ///
  /// @throws Error with `TENURE_USAGE_ERROR` if an extent is negative, or the tensor does not fit
  ///   in the buffer.
  template <class T>
  [[nodiscard]] Tensor view(const Dims& shape) const {
    return detail::make<Tensor>(tenure_view, get(), detail::element_dtype<T>(), shape.size(),
                                shape.data(), nullptr);
  }
};

namespace detail {

/// A buffer or a tensor with a mode: the result of `reads` and `writes`.
struct Marked {
  Memory memory;
  tenure_mode mode;

  operator Handle() const { return make<Handle>(tenure_mark, memory.get(), mode); }
};

}  // namespace detail

/// Says that a command only reads a buffer or a tensor.
///
/// Ordered streams, parallel batches and the race check find conflicts from what commands read and
/// write. By default an argument for a pointer to `const` is read, and any other argument is
/// written. A handle in `retain` or among the uses of `Stream::enqueue` counts as writing its whole
/// allocation. Pass the result of `reads` or `writes` in any of those places to say otherwise, and
/// to narrow a retained view to its own bytes.
///
/// Throws nothing.
[[nodiscard]] inline detail::Marked reads(Memory memory) {
  return {std::move(memory), TENURE_MODE_READS};
}

/// Says that a command writes a buffer or a tensor, and may read it too. Pass the result as an
/// argument, as `retain`, or among the uses of `Stream::enqueue`.
///
/// Throws nothing.
[[nodiscard]] inline detail::Marked writes(Memory memory) {
  return {std::move(memory), TENURE_MODE_WRITES};
}

/// Imports another library's tensor through DLPack, without a copy.
///
/// Tenure takes `managed` over, also if this throws, and calls its deleter once, after the last
/// drop and the last use. `ready_on` is the stream, if any, on which the producer is writing the
/// tensor. A first use on any other stream then waits for the work queued there so far.
///
/// @throws Error with `TENURE_USAGE_ERROR` if `managed` is null, or one of its fields is not valid
///   or not supported.
/// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
[[nodiscard]] inline Tensor from_dlpack(DLManagedTensorVersioned* managed,
                                        const Handle& ready_on = {}) {
  return detail::make<Tensor>(tenure_from_dlpack, managed, ready_on.get());
}

/// Exports a tensor through DLPack, without a copy. The receiver must call the deleter of the
/// result.
///
/// `consumer` is the stream, if any, on which the receiver will work. That stream waits for the
/// work that has used the tensor, and the memory outlives whatever is queued there when the deleter
/// is called. The stream must still exist then.
///
/// @throws Error with `TENURE_USAGE_ERROR` if `tensor` is empty, or `consumer` is neither empty nor
///   a stream.
/// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
[[nodiscard]] inline DLManagedTensorVersioned* to_dlpack(const Tensor& tensor,
                                                         const Handle& consumer = {}) {
  return detail::result_of<DLManagedTensorVersioned*>(tenure_to_dlpack, tensor.get(),
                                                      consumer.get());
}

}  // namespace tenure::cu
