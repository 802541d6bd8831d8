// Raw pointers. A command that is given one keeps its allocation alive: see `Stream::malloc`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <tenure/cu/memory.hpp>
#include <type_traits>
#include <utility>

namespace tenure::cu {

/// A pointer that Tenure passes on without looking it up: the result of `unmanaged`.
template <class T>
struct Unmanaged {
  /// The address to pass.
  T* pointer;
};

/// Passes a pointer that Tenure does not know to a launch, `invoke`, copy or fill.
///
/// You must keep its memory alive. Ordered streams and the race check do not see its uses.
template <class T>
constexpr Unmanaged<T> unmanaged(T* pointer) noexcept {
  return {pointer};
}

namespace detail {

template <class T>
inline constexpr bool is_unmanaged = false;
template <class T>
inline constexpr bool is_unmanaged<Unmanaged<T>> = true;

/// The size of one element. A count for a `void*` is in bytes.
template <class T>
inline constexpr std::size_t size_of = sizeof(std::conditional_t<std::is_void_v<T>, char, T>);

/// The size of `count` elements. On overflow it is `SIZE_MAX`, which every call refuses.
template <class T>
constexpr std::size_t bytes_of(std::size_t count) noexcept {
  return count > SIZE_MAX / size_of<T> ? SIZE_MAX : count * size_of<T>;
}

inline void* plain(const volatile void* pointer) noexcept { return const_cast<void*>(pointer); }

}  // namespace detail

/// Frees memory from `Stream::malloc`, or ends a registration, in place of `cudaFree`. Null is
/// ignored.
///
/// The call never waits: the memory lives until its last use through Tenure has finished. Unlike
/// `cudaFree`, it does not protect raw CUDA work that still uses the memory.
///
/// Commands refuse a freed pointer until its address is allocated again. The race check delays that
/// reuse: it holds back the last 1,024 freed allocations of `Stream::malloc`, up to a sixteenth of
/// the GPU's memory.
///
/// @throws Error with `TENURE_USAGE_ERROR` if `pointer` is unknown, has been freed already, or is
///   not the start of its allocation.
inline void free(const volatile void* pointer) {
  Handle::check(tenure_free(detail::plain(pointer)));
}

/// Lets commands take raw pointers into `count` elements of memory that stays yours, until
/// `cu::free`.
///
/// Wait for the work that uses the memory before you release it.
///
/// - For a `void*`, `count` is in bytes.
/// - For ordinary host memory, pass `Device::host()` as `device`.
/// - If one registered range begins where another ends, a pointer to that address uses the later
///   range and keeps both alive.
///
/// @throws Error with `TENURE_USAGE_ERROR` if the size is zero or larger than the allocation, the
///   range overlaps memory that is registered or from `Stream::malloc`, or `device` is a GPU and
///   CUDA does not know the address.
template <class T>
void register_memory(const Handle& device, T* pointer, std::size_t count) {
  Handle::check(tenure_register_memory(device.get(), detail::plain(pointer),
                                       detail::bytes_of<T>(count), nullptr, nullptr));
}

/// Takes over memory from `cudaMalloc` or elsewhere, and lets commands take raw pointers into it
/// until `cu::free`.
///
/// After `cu::free` and the last use, `release(pointer)` is called, once the device is idle. It
/// must not throw. If this function throws, the memory stays yours.
///
/// ```cuda
/// float* shared = nullptr;
/// cudaMallocManaged(&shared, n * sizeof(float));
/// cu::register_memory(device, shared, n, cudaFree);
/// stream.zero(shared, n);
/// cu::free(shared);  // cudaFree runs after the fill.
/// ```
///
/// @throws Error with `TENURE_USAGE_ERROR` if the size is zero or larger than the allocation, the
///   range overlaps memory that is registered or from `Stream::malloc`, or `device` is a GPU and
///   CUDA does not know the address.
template <class T, class Release>
void register_memory(const Handle& device, T* pointer, std::size_t count, Release release) {
  struct Call {
    T* pointer;
    Release release;
  };
  std::unique_ptr<Call> call(
      new Call{pointer, std::move(release)});  // NOLINT(*-make-unique): C++17.
  const auto run = [](void* context) {
    const std::unique_ptr<Call> last(static_cast<Call*>(context));
    (void)last->release(last->pointer);
  };
  Handle::check(tenure_register_memory(device.get(), detail::plain(pointer),
                                       detail::bytes_of<T>(count), run, call.get()));
  (void)call.release();  // NOLINT(bugprone-unused-return-value): `run` deletes it.
}

/// Returns a raw pointer to a buffer or a tensor, which commands accept until `cu::free`. The
/// memory lives at least until then.
///
/// `register_memory<float>(device.allocate_pinned(bytes))` replaces `cudaMallocHost`.
///
/// @throws Error with `TENURE_USAGE_ERROR` if the memory has no bytes, or overlaps memory that is
///   registered or from `Stream::malloc`.
template <class T>
[[nodiscard]] T* register_memory(const Memory& memory) {
  Handle::check(tenure_register_buffer(memory.get()));
  return memory.native<T*>();
}

/// A buffer for the whole allocation that a raw pointer is in, for calls that take a handle. For
/// null, the buffer has no bytes.
///
/// @throws Error with `TENURE_USAGE_ERROR` if `pointer` has been freed, or is neither from
///   `Stream::malloc` nor registered.
[[nodiscard]] inline Buffer buffer_of(const volatile void* pointer) {
  return detail::make<Buffer>(tenure_buffer_of, detail::plain(pointer));
}

/// A buffer for only the `count` elements at a raw pointer. A launch that is given this buffer does
/// not conflict with work on the rest of the allocation.
///
/// @throws Error with `TENURE_USAGE_ERROR` if `pointer` is unknown or freed, or the elements run
///   past the allocation's end.
template <class T>
[[nodiscard]] Buffer buffer_of(T* pointer, std::size_t count) {
  const Buffer whole = buffer_of(pointer);
  return whole.subbuffer(
      static_cast<char*>(detail::plain(pointer)) - static_cast<char*>(whole.data()),
      detail::bytes_of<T>(count));
}

namespace detail {

/// A pointer, or a struct that holds pointers, with a mode: the result of `reads` and `writes`.
template <class T>
struct MarkedValue {
  T value;
  tenure_mode mode;

  template <class Pointer = T, class = std::enable_if_t<std::is_pointer_v<Pointer>>>
  operator Handle() const {
    return Marked{buffer_of(value), mode};
  }
};

template <class T>
using IfMarkable =
    std::enable_if_t<!std::is_convertible_v<T, Handle> && !is_unmanaged<T> &&
                         (std::is_pointer_v<T> || std::is_class_v<T> || std::is_union_v<T>),
                     MarkedValue<T>>;

/// One side of a copy or fill. Its `Element` is `void` for a buffer or a tensor.
template <class T>
struct Side {
  static_assert(std::is_base_of_v<Memory, T>,
                "tenure: with a count, each side is a pointer, a Buffer or a Tensor");
  using Element = void;
  static tenure_argument of(const Memory& memory) {
    return {TENURE_FORM_MEMORY, TENURE_MODE_UNSAID, memory.get(), nullptr, 0};
  }
};

template <class T>
struct Side<T*> {
  using Element = T;
  static tenure_argument of(T* pointer) {
    return {TENURE_FORM_POINTER, TENURE_MODE_UNSAID, nullptr, plain(pointer), 0};
  }
};

template <class T>
struct Side<Unmanaged<T>> {
  using Element = T;
  static tenure_argument of(Unmanaged<T> raw) {
    return {TENURE_FORM_UNMANAGED, TENURE_MODE_UNSAID, nullptr, plain(raw.pointer), 0};
  }
};

/// Turns an array into a pointer and, unlike `std::decay`, removes `__restrict__` from a pointer.
template <class T>
T* decayed(T* pointer);
template <class T, class = std::enable_if_t<std::is_class_v<T>>>
T decayed(const T& other);

template <class Given>
using SideOf = Side<decltype(decayed(std::declval<Given&>()))>;

template <class To, class From>
void copy(tenure_handle stream, To& to, From& from, std::size_t count) {
  constexpr bool to_handle = std::is_base_of_v<Memory, To>;
  constexpr bool from_handle = std::is_base_of_v<Memory, From>;
  using Written = typename SideOf<To>::Element;
  using Read = std::remove_cv_t<typename SideOf<From>::Element>;
  using Element = std::conditional_t<to_handle, Read, std::remove_cv_t<Written>>;
  static_assert(!to_handle || !from_handle, "tenure: a copy between two handles takes no count");
  static_assert(!std::is_const_v<Written>, "tenure: the destination of a copy points to const");
  static_assert(from_handle || std::is_same_v<Element, Read>,
                "tenure: a copy's two pointers have different types; for a count in bytes, cast "
                "both to void*");
  const tenure_argument target = SideOf<To>::of(to);
  const tenure_argument source = SideOf<From>::of(from);
  Handle::check(
      tenure_copy_elements(stream, &target, &source, count, size_of<Element>, dtype_of<Element>()));
}

/// A null `value` fills with zeros.
template <class To>
void fill(tenure_handle stream, const To& to, const void* value, std::size_t count) {
  using Element = typename SideOf<const To>::Element;
  static_assert(!std::is_base_of_v<Memory, To>, "tenure: a fill of a handle takes no count");
  static_assert(!std::is_const_v<Element>, "tenure: the destination of a fill points to const");
  const tenure_argument target = SideOf<const To>::of(to);
  Handle::check(tenure_fill_elements(stream, &target, count, value, size_of<Element>));
}

}  // namespace detail

/// Says that a command only reads through a raw pointer, or through every pointer in a struct
/// argument.
///
/// A marked pointer may also be given as `retain` or among the uses of `Stream::enqueue`, where it
/// stands for its whole allocation.
///
/// Throws nothing.
template <class T>
[[nodiscard]] detail::IfMarkable<T> reads(T value) {
  return {std::move(value), TENURE_MODE_READS};
}

/// Says that a command writes through a raw pointer, or through every pointer in a struct argument.
///
/// A marked pointer may also be given as `retain` or among the uses of `Stream::enqueue`, where it
/// stands for its whole allocation.
///
/// Throws nothing.
template <class T>
[[nodiscard]] detail::IfMarkable<T> writes(T value) {
  return {std::move(value), TENURE_MODE_WRITES};
}

}  // namespace tenure::cu
