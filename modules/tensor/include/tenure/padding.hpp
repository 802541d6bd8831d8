/// A struct's padding holds whatever was on the stack. Zeroing it makes equal arguments equal
/// bytes, so that a batch need not patch them. The modules and <tenure/cu.hpp> both use this file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace tenure::padding {

/// Whether a `T` may contain padding bytes.
template <class T>
inline constexpr bool is_possible_in =
    !std::is_scalar_v<std::remove_all_extents_t<T>> && !std::has_unique_object_representations_v<T>;

/// A copy of a plain value's bytes, with zeros for its padding. The padding stays as it is with a
/// compiler that cannot find it: Clang in a struct that has a bit-field, and GCC in one that has a
/// copy constructor.
template <class T>
class Zeroed {
 public:
  /// Copies the bytes of `value`, and zeroes the padding in the copy.
  explicit Zeroed(const T& value) noexcept {
#if __has_builtin(__builtin_dump_struct) && __clang_major__ >= 15 && !defined(__CUDACC__)
    MemberCopier copier{bytes_, reinterpret_cast<std::uintptr_t>(__builtin_addressof(value))};
    copier.copy(value);
    if (copier.complete) return;
#endif
    std::memcpy(bytes_, static_cast<const void*>(__builtin_addressof(value)), sizeof(T));
#if __has_builtin(__builtin_clear_padding)
    if constexpr (std::is_trivially_copyable_v<T>)
      __builtin_clear_padding(reinterpret_cast<T*>(bytes_));
#endif
  }

  /// Returns the address of the `sizeof(T)` copied bytes.
  [[nodiscard]] const void* data() const noexcept { return bytes_; }

 private:
#if __has_builtin(__builtin_dump_struct) && __clang_major__ >= 15 && !defined(__CUDACC__)
  /// Clang has no builtin that clears padding, but has one that passes each member of a struct to a
  /// function like printf. This class stands in for that function.
  struct MemberCopier {
    template <class Member>
    void copy(const Member& member) {
      if constexpr (is_possible_in<Member> && std::is_array_v<Member>) {
        for (const auto& element : member) copy(element);
      } else if constexpr (is_possible_in<Member> && std::is_class_v<Member>) {
        __builtin_dump_struct(__builtin_addressof(member), *this);
      } else {
        const auto* source = __builtin_addressof(member);
        const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(source) - from;
        // NOLINTNEXTLINE(bugprone-sizeof-expression): a member may be a pointer.
        constexpr std::size_t size = sizeof(Member);
        complete &= offset < sizeof(T);  // A reference member leads outside.
        if (complete) std::memcpy(to + offset, const_cast<std::remove_cv_t<Member>*>(source), size);
      }
    }

    /// The format, the indent, the type and the name come first. A member that printf could not
    /// show comes as its address.
    template <class Member>
    void operator()(const char*, const char*, const char*, const char*, Member&& member) {
      if constexpr (std::is_lvalue_reference_v<Member>) {
        copy(member);
      } else {
        copy(*member);
      }
    }
    /// A bit-field, with its width.
    template <class Member>
    void operator()(const char*, const char*, const char*, const char*, std::size_t, Member) {
      complete = false;
    }
    /// Text between the members.
    void operator()(const char*, const char* = nullptr, const char* = nullptr,
                    const char* = nullptr) const {}

    unsigned char* to;
    std::uintptr_t from;
    bool complete = true;
  };
#endif

  alignas(T) unsigned char bytes_[sizeof(T)]{};
};

}  // namespace tenure::padding
