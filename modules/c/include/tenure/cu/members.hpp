// Finds out what a struct argument's members are, with no declaration from its author.
//
// A struct without constructors can be initialised from a flat list of values, one for each member
// of its own or of its nested structs and arrays. Given values that convert to any type, each
// conversion learns the type of one member.
//
// Only members of unknown type are searched for addresses, because a search has two faults. Every
// pointer found counts as a write, so the race check would report two streams that read the same
// weights. And numbers can look like addresses: a pool's begin at 0x302000000 with driver 580, so
// a `float` of 1 beside an `int` of 3 can equal one.
#pragma once

#include <tenure/tenure.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <tenure/cu/handle.hpp>
#include <tenure/cu/library_support.hpp>
#include <type_traits>
#include <utility>

// The flat list has no inner braces, and may leave members out.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace tenure::cu::detail {

/// The members after this many are searched as plain bytes.
inline constexpr std::size_t most_members = 256;

/// Whether the flat list initialises this type member by member, rather than with one value.
template <class T>
inline constexpr bool is_nested =
    std::is_aggregate_v<T> && !std::is_union_v<T> && !std::is_empty_v<T>;

/// Whether a member of this type can be made from zero bytes without running code that follows a
/// pointer.
template <class T>
inline constexpr bool is_harmless = std::is_trivially_copyable_v<T> || sizeof(T) < sizeof(void*);

/// Converts to the value that `tenure_struct::members` wants for a member of type `T`.
struct AnyMember {
  template <class T, class = std::enable_if_t<!is_nested<T> && is_harmless<T>>>
  operator T() && {
    if constexpr (std::is_pointer_v<T> && !std::is_function_v<std::remove_pointer_t<T>>) {
      constexpr bool is_const = std::is_const_v<std::remove_pointer_t<T>>;
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return reinterpret_cast<T>(is_const ? TENURE_MEMBER_READS : TENURE_MEMBER_WRITES);
    } else if constexpr (std::is_union_v<T> && std::is_aggregate_v<T>) {
      return T();  // GCC cannot copy an anonymous union.
    } else {
      // Bytes, 64-bit integers and classes with constructors may hold an address.
      constexpr bool is_plain = std::is_floating_point_v<T> || std::is_same_v<T, bool> ||
                                (sizeof(T) > 1 && sizeof(T) < sizeof(void*));
      alignas(T) unsigned char bytes[sizeof(T)]{};
      // An enum stays zero, because 1 may be outside its range.
      if (is_plain && !std::is_enum_v<T>) std::memset(bytes, 1, sizeof bytes);
      return std::move(*std::launder(reinterpret_cast<T*>(bytes)));
    }
  }
};

/// Converts to any member, to count members. Without `TakesHandles` it does not convert to a
/// handle, so the count stops at the first handle.
template <bool TakesHandles>
struct CountedMember {
  template <class T, class = std::enable_if_t<!is_nested<T> &&
                                              (TakesHandles || !std::is_base_of_v<Handle, T>)>>
  operator T() &&;
};

template <class Member, std::size_t Index>
using Repeat = Member;

template <class T, class Member, class Indices, class = void>
inline constexpr bool takes_list = false;
template <class T, class Member, std::size_t... Index>
inline constexpr bool takes_list<T, Member, std::index_sequence<Index...>,
                                 std::void_t<decltype(T{Repeat<Member, Index>()...})>> = true;

/// The length of the longest list that initialises a `T`, by bisection.
template <class T, class Member, std::size_t Least = 0,
          std::size_t Most = (sizeof(T) < most_members ? sizeof(T) : most_members)>
constexpr std::size_t count_members() {
  constexpr std::size_t middle = (Least + Most + 1) / 2;
  if constexpr (Least == Most) {
    return Least;
  } else if constexpr (takes_list<T, Member, std::make_index_sequence<middle>>) {
    return count_members<T, Member, middle, Most>();
  } else {
    return count_members<T, Member, Least, middle - 1>();
  }
}

/// Whether `T` is or holds a handle. It is false where the compiler cannot tell, and
/// `copies_handle` then checks at run time.
template <class T>
constexpr bool has_handle() {
  if constexpr (is_nested<T> && !std::is_trivially_destructible_v<T>)
    return count_members<T, CountedMember<true>>() != count_members<T, CountedMember<false>>();
  return std::is_base_of_v<Handle, T>;
}

/// Whether copying `value` copies a handle. This finds a handle that is private, or in a class with
/// a constructor.
template <class T>
bool copies_handle(const T& value) {
  if constexpr (!std::is_trivially_destructible_v<T> && std::is_copy_constructible_v<T>) {
    const std::size_t before = tenure_count_shares();
    (void)T(value);
    return tenure_count_shares() != before;
  }
  return false;
}

/// The `tenure_struct::members` for a `T`. It is all zeros if no flat list can initialise a `T`.
template <class T>
class Members {
 public:
  Members() {
    // Assignability rules out reference members, which would be bound to temporaries.
    if constexpr (is_nested<T> && std::is_trivially_destructible_v<T> &&
                  std::is_copy_assignable_v<T>)
      describe(std::make_index_sequence<count_members<T, AnyMember>()>());
  }

  [[nodiscard]] const void* data() const noexcept { return bytes_; }

 private:
  template <std::size_t... Index>
  void describe(std::index_sequence<Index...> /*all*/) {
    if constexpr (sizeof...(Index) != 0) ::new (bytes_) T{Repeat<AnyMember, Index>()...};
  }

  alignas(T) unsigned char bytes_[sizeof(T)]{};
};

}  // namespace tenure::cu::detail

#pragma GCC diagnostic pop
