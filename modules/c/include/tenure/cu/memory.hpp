/// Buffers and tensors.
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

using DType = tenure_dtype;
using Place = tenure_place;
using Dims = std::vector<std::int64_t>;

namespace detail {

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

/// The dtype of a tensor of `T`s. A plain struct is so many opaque bytes.
template <class T>
constexpr DType element_dtype() {
  static_assert(std::is_trivially_copyable_v<T>, "tenure: elements must be plain values");
  constexpr Family family = family_of<T>();
  if (std::is_same_v<std::remove_cv_t<T>, std::byte> || family.name == nullptr)
    return {family.code, 8, sizeof(T), 0};
  return {family.code, static_cast<std::uint8_t>(8 * sizeof(T)), 1, 0};
}

/// Unknown for a type that is no number.
template <class T>
constexpr DType dtype_of() {
  if constexpr (family_of<T>().name != nullptr) return element_dtype<T>();
  return {};
}

}  // namespace detail

/// A buffer or a tensor.
class Memory : public Handle {
 public:
  using Handle::Handle;

  /// The address, which keeps nothing alive.
  [[nodiscard]] void* data() const { return describe().data; }
  [[nodiscard]] Place place() const { return describe().place; }
  /// Of a tensor, in elements. Of a buffer, in bytes.
  [[nodiscard]] std::size_t size() const {
    const tenure_memory memory = describe();
    std::size_t size = 1;
    for (std::size_t axis = 0; axis < memory.rank; ++axis)
      size *= static_cast<std::size_t>(memory.shape[axis]);
    return size;
  }

  [[nodiscard]] tenure_memory describe() const {
    tenure_memory memory{};
    memory.struct_size = sizeof memory;
    check(tenure_describe(get(), &memory));
    return memory;
  }
};

/// A strided view of memory, which it keeps alive.
class Tensor : public Memory {
 public:
  using Memory::Memory;

  [[nodiscard]] DType dtype() const { return describe().dtype; }
  [[nodiscard]] Dims shape() const {
    const tenure_memory memory = describe();
    return {memory.shape, memory.shape + memory.rank};
  }
  /// As Python's `[begin:end:step]` on one axis.
  [[nodiscard]] Tensor slice(int axis, std::int64_t begin, std::int64_t end,
                             std::int64_t step = 1) const {
    return detail::make<Tensor>(tenure_slice, get(), axis, begin, end, step);
  }
  /// The same elements with another shape, in which one extent may be -1. It never copies.
  [[nodiscard]] Tensor reshape(const Dims& shape) const {
    return detail::make<Tensor>(tenure_reshape, get(), shape.size(), shape.data());
  }
  template <class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  [[nodiscard]] Tensor reshape(std::initializer_list<Count> shape) const {
    return reshape(Dims(shape.begin(), shape.end()));
  }
};

/// A range of bytes, which it keeps alive.
class Buffer : public Memory {
 public:
  using Memory::Memory;
  Buffer() noexcept = default;
  /// Adopts memory that `owner` keeps alive.
  Buffer(const Handle& owner, void* data, std::size_t bytes, Place place)
      : Memory(detail::make<Memory>(tenure_buffer_from_address, owner.get(), data, bytes, place)) {}

  [[nodiscard]] Buffer subbuffer(std::size_t offset, std::size_t bytes) const {
    return detail::make<Buffer>(tenure_subbuffer, get(), offset, bytes);
  }
  /// A row-major tensor at its start.
  template <class T>
  [[nodiscard]] Tensor view(const Dims& shape) const {
    return detail::make<Tensor>(tenure_view, get(), detail::element_dtype<T>(), shape.size(),
                                shape.data(), nullptr);
  }
};

namespace detail {

struct Marked {
  Memory memory;
  tenure_mode mode;

  operator Handle() const { return make<Handle>(tenure_mark, memory.get(), mode); }
};

}  // namespace detail

/// Says how a command uses an argument, or what it retains, for ordered streams and the race check.
[[nodiscard]] inline detail::Marked reads(Memory memory) {
  return {std::move(memory), TENURE_MODE_READS};
}
[[nodiscard]] inline detail::Marked writes(Memory memory) {
  return {std::move(memory), TENURE_MODE_WRITES};
}

/// Takes `managed` over, also if it throws. Other streams' first uses wait for `ready_on`.
[[nodiscard]] inline Tensor from_dlpack(DLManagedTensorVersioned* managed,
                                        const Handle& ready_on = {}) {
  return detail::make<Tensor>(tenure_from_dlpack, managed, ready_on.get());
}

/// The caller calls the result's deleter. `consumer` is the stream that will work on it.
[[nodiscard]] inline DLManagedTensorVersioned* to_dlpack(const Tensor& tensor,
                                                         const Handle& consumer = {}) {
  return detail::result_of<DLManagedTensorVersioned*>(tenure_to_dlpack, tensor.get(),
                                                      consumer.get());
}

}  // namespace tenure::cu
