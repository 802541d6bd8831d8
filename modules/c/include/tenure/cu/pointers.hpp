/// Raw pointers. A command that is given one retains its allocation, as it would a buffer.
///
///     float* w = stream.malloc<float>(layers * n);  // In place of cudaMalloc.
///     stream.launch(scale, {blocks, 256}, w + layer * n, n);
///     cu::free(w);                                  // The memory outlives the kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <tenure/cu/memory.hpp>
#include <type_traits>
#include <utility>

namespace tenure::cu {

template <class T>
struct Unmanaged {
  T* pointer;
};

/// Passes a pointer that Tenure does not know. Keeping its memory alive is up to you.
template <class T>
constexpr Unmanaged<T> unmanaged(T* pointer) noexcept {
  return {pointer};
}

namespace detail {

template <class T>
inline constexpr bool is_unmanaged = false;
template <class T>
inline constexpr bool is_unmanaged<Unmanaged<T>> = true;

/// A count of `void`s is in bytes.
template <class T>
inline constexpr std::size_t size_of = sizeof(std::conditional_t<std::is_void_v<T>, char, T>);

/// The largest size stands for any that overflows, and every call refuses it.
template <class T>
constexpr std::size_t bytes_of(std::size_t count) noexcept {
  return count > SIZE_MAX / size_of<T> ? SIZE_MAX : count * size_of<T>;
}

inline void* plain(const volatile void* pointer) noexcept { return const_cast<void*>(pointer); }

}  // namespace detail

/// Takes the start of memory from `Stream::malloc` or that is registered, or null. It never waits:
/// the memory lives until its last use has finished. Any other pointer throws.
inline void free(const volatile void* pointer) {
  Handle::check(tenure_free(detail::plain(pointer)));
}

/// Lets commands take pointers into memory from `cudaMalloc` or elsewhere, until `cu::free`. The
/// memory stays yours to release after that.
template <class T>
void register_memory(const Handle& device, T* pointer, std::size_t count) {
  Handle::check(tenure_register(device.get(), detail::plain(pointer), detail::bytes_of<T>(count),
                                nullptr, nullptr));
}

/// Takes the memory over, unless it throws. `release`, such as `cudaFree`, gets the pointer after
/// `cu::free` and the last use, once the device is idle. It must not throw.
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
  Handle::check(tenure_register(device.get(), detail::plain(pointer), detail::bytes_of<T>(count),
                                run, call.get()));
  (void)call.release();  // NOLINT(bugprone-unused-return-value): `run` deletes it.
}

/// Gives a pointer to a buffer or a tensor, which then lives until `cu::free` and the last use.
template <class T>
[[nodiscard]] T* register_memory(const Memory& memory) {
  Handle::check(tenure_register_buffer(memory.get()));
  return memory.native<T*>();
}

/// The whole allocation that a pointer is in, for whatever takes a handle.
[[nodiscard]] inline Buffer buffer_of(const volatile void* pointer) {
  return detail::make<Buffer>(tenure_buffer_of, detail::plain(pointer));
}

/// Only the `count` elements at the pointer. A launch on those does not conflict with the rest.
template <class T>
[[nodiscard]] Buffer buffer_of(T* pointer, std::size_t count) {
  const Buffer whole = buffer_of(pointer);
  return whole.subbuffer(
      static_cast<char*>(detail::plain(pointer)) - static_cast<char*>(whole.data()),
      detail::bytes_of<T>(count));
}

namespace detail {

/// A pointer, or a struct that holds some, with a mode.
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

/// Makes an array a pointer, and takes `__restrict__` off one, as `std::decay` does not.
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

/// A null `value` gives zeros.
template <class To>
void fill(tenure_handle stream, const To& to, const void* value, std::size_t count) {
  using Element = typename SideOf<const To>::Element;
  static_assert(!std::is_base_of_v<Memory, To>, "tenure: a fill of a handle takes no count");
  static_assert(!std::is_const_v<Element>, "tenure: the destination of a fill points to const");
  const tenure_argument target = SideOf<const To>::of(to);
  Handle::check(tenure_fill_elements(stream, &target, count, value, size_of<Element>));
}

}  // namespace detail

/// As for a buffer. For a struct, the mode is that of every pointer in it.
template <class T>
[[nodiscard]] detail::IfMarkable<T> reads(T value) {
  return {std::move(value), TENURE_MODE_READS};
}
template <class T>
[[nodiscard]] detail::IfMarkable<T> writes(T value) {
  return {std::move(value), TENURE_MODE_WRITES};
}

}  // namespace tenure::cu
