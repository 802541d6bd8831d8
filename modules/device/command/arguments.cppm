module;
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <tenure/padding.hpp>
#include <type_traits>
#include <utility>
#include <vector>
export module tenure.device:arguments;

import tenure.tensor;
import :buffer;
import :signature;

namespace tenure {

export namespace detail {

/// What a command does to memory. An unknown use counts as a write.
enum class Mode : std::uint8_t { unknown, reads, writes, none, records_event };

/// Which of an owner's memory a command uses, and how. Has no padding, so its bytes can be
/// compared.
struct Extent {
  /// From the lowest byte to the highest. Ignored if `whole` is set.
  const void* begin = nullptr;
  std::size_t bytes = 0;
  /// The index of the kernel argument that names the memory, or -1.
  std::int16_t argument = -1;
  Mode mode = Mode::unknown;
  /// The command may use all the memory that the owner has or holds.
  bool whole = true;
  /// The command skips some of the bytes. The race check then needs a layout that says which.
  bool sparse = false;
  /// The mode comes from a parameter's `const`, which says nothing of what the memory points at.
  bool inferred = false;
  /// Too little is known for the race check, which leaves the memory out.
  bool unchecked = false;
  bool padding = false;
};

[[nodiscard]] inline Extent extent_at(const void* begin, std::size_t bytes, Mode mode) noexcept {
  return {.begin = begin, .bytes = bytes, .mode = mode, .whole = false};
}
[[nodiscard]] inline Extent extent_at(const void* first, const Layout& layout, Mode mode) noexcept {
  Extent extent = extent_at(static_cast<const std::byte*>(first) + layout.lowest_byte(),
                            layout.span_bytes(), mode);
  extent.sparse = !layout.is_contiguous();
  return extent;
}
[[nodiscard]] Extent extent_of(const Buffer& buffer, Mode mode) noexcept;
[[nodiscard]] Extent extent_of(const Tensor& tensor, Mode mode) noexcept;

/// What a value with no dtype is, as far as its C++ type says.
enum class Sort : std::uint8_t { unknown, enumeration, record, half };

}  // namespace detail

export namespace backend {

/// A handle inside a structured argument, and where its memory is if a kernel will address it.
struct Retained {
  Handle handle;
  std::optional<Place> place;
  detail::Extent extent{};
  /// Null unless the extent is sparse and its layout is known.
  std::shared_ptr<const Layout> layout{};
  /// False for a pointer that was found in a struct, which may be meant for another device.
  bool must_be_reachable = true;
};

/// One argument of a kernel or an invoked function, valid for the length of the call that it was
/// bound for.
struct Argument {
  /// Null if the value is `address`.
  const void* value = nullptr;
  std::size_t size = sizeof(void*);
  void* address = nullptr;
  /// The owner of a buffer or tensor, which `memory` then describes.
  Owner* owner = nullptr;
  MemoryOptions memory{};
  DType dtype{};
  Parameter::Form form = Parameter::Form::pointer;
  detail::Mode mode = detail::Mode::unknown;
  detail::Sort sort = detail::Sort::unknown;
  /// See `tenure::as_is`.
  bool as_is = false;
  /// For a value that has been searched for pointers: whether it may have some that `retained`
  /// lacks.
  std::optional<bool> has_unknown_pointers{};
  std::span<const Retained> retained{};
  /// How far a buffer or tensor reaches and, unless it is contiguous, its layout.
  std::size_t span_bytes = 0;
  const Layout* layout = nullptr;
  /// How far a raw pointer is from the start of its allocation, which `span_bytes` then measures.
  std::size_t offset = 0;

  [[nodiscard]] inline const void* bytes() const noexcept {
    return value != nullptr ? value : &address;
  }
  /// Whether this is a library's handle, for an invoked function. `address` then leads to its
  /// value.
  [[nodiscard]] inline bool is_handle() const noexcept {
    return owner != nullptr && form == Parameter::Form::value;
  }
};

/// Throws `UsageError` if `owned` is empty.
[[nodiscard]] Argument handle_argument(const Handle& owned, void* value);

}  // namespace backend

export namespace detail {
[[nodiscard]] backend::Retained retained_tensor(const Tensor& tensor, Mode mode,
                                                std::optional<Place> place = {});
}

/// A raw pointer that Tenure is told not to look after. See `unmanaged`.
export template <class T>
struct Unmanaged {
  T* pointer;
};

/// Passes a raw pointer to a kernel. Keeping its memory alive is up to you.
export template <class T>
constexpr Unmanaged<T> unmanaged(T* pointer) noexcept {
  return {pointer};
}

namespace detail {
export struct AddressOf {
  Tensor tensor;
};
export struct StridedOf {
  Tensor tensor;
};

/// Holds what an `Argument` points at. The argument is built in place, because copying one that has
/// just been written would stall the processor.
export template <class T>
struct Bound;

export template <class T>
struct Marked;

export template <class T>
struct AsIs {
  T value;
};

/// A handle that holds `memory`, and tells a command that retains it what is used, and how.
export [[nodiscard]] Handle mark(Handle memory, Extent extent, const Layout* layout = nullptr);

/// The owner behind such a handle. It is what `reads` and `writes` make of a handle.
class Mark final : public Owner {
 public:
  Mark(Handle memory, Extent marked, const Layout* gaps);
  [[nodiscard]] inline Owner& memory() const noexcept { return *origin(); }

  const Extent extent;
  const std::optional<Layout> layout;
};

[[noreturn]] void refuse_empty_argument();
[[noreturn]] void refuse_strided_argument(const Tensor& tensor);

}  // namespace detail

/// Passes a tensor as the address of its first element, even if it is not contiguous.
export inline detail::AddressOf address_of(Tensor tensor) { return {std::move(tensor)}; }

/// Passes a tensor with its shape and strides, to a `tenure::Strided<T, Rank>` parameter.
export inline detail::StridedOf strided(Tensor tensor) { return {std::move(tensor)}; }

template <class T>
struct detail::Marked {
  T value;
  Mode mode;

  operator Handle() const
    requires std::derived_from<T, Handle>
  {
    if constexpr (std::derived_from<T, Tensor>) {
      return mark(value, extent_of(value, mode), &value.layout());
    } else if constexpr (std::derived_from<T, Buffer>) {
      return mark(value, extent_of(value, mode));
    } else {
      return mark(value, {.mode = mode});
    }
  }
};

/// Says that a command only reads some memory, for ordered streams and the race check. It wraps a
/// kernel's argument, or a handle for `retain`, `enqueue` or a `Group`.
export template <class T>
  requires(!std::is_trivially_copyable_v<T>)
[[nodiscard]] detail::Marked<T> reads(T memory) {
  return {std::move(memory), detail::Mode::reads};
}

/// Says that a command may write some memory, whatever the parameter's type says.
export template <class T>
  requires(!std::is_trivially_copyable_v<T>)
[[nodiscard]] detail::Marked<T> writes(T memory) {
  return {std::move(memory), detail::Mode::writes};
}

export class Arguments;
export class Binder;

export namespace detail {
// These give a mode to what was added last.
void mark_last(Arguments& list, Mode mode) noexcept;
void mark_last(Binder& binder, Mode mode) noexcept;
void mark_last_as_is(Arguments& list) noexcept;
}  // namespace detail

/// Lets a struct of yours that holds handles be a kernel argument. Define, beside the struct, a
/// function that returns what the kernel takes, and get every address in it from the binder:
///
///     Params to_kernel_argument(const Job& job, tenure::Binder& bind) {
///       return {.input = bind.address<const float>(job.input), .n = job.n};
///     }
export class Binder {
 public:
  /// Retains the memory, and checks that the device can reach it. If `T` is not const it must be
  /// writable, and a tensor's dtype must be that of `T`, if `T` has one.
  template <class T = void>
  T* address(const Buffer& buffer) {
    add(buffer, !std::is_const_v<T>);
    return static_cast<T*>(buffer.data());
  }

  /// A tensor that is not contiguous is passed on purpose, as `address_of(tensor)`.
  template <class T = void>
  T* address(const Tensor& tensor) {
    if (!tensor.is_contiguous()) detail::refuse_strided_argument(tensor);
    return first_element<T>(tensor);
  }

  template <class T = void>
  T* address(const detail::AddressOf& of) {
    return first_element<T>(of.tensor);
  }

  /// Retains anything else that the kernel needs.
  void retain(const Handle& handle);

 private:
  template <class T>
  friend struct detail::Bound;
  friend void detail::mark_last(Binder& binder, detail::Mode mode) noexcept;

  template <class T>
  T* first_element(const Tensor& tensor) {
    if (dtype_of<T>.bits != 0) tensor.expect({.dtype = dtype_of<T>, .name = "bind an address"});
    add(tensor, !std::is_const_v<T>);
    return static_cast<T*>(tensor.data());
  }

  [[nodiscard]] std::span<const backend::Retained> retained() const noexcept;
  void add(const Buffer& buffer, bool writes);
  void add(const Tensor& tensor, bool writes);
  void add(backend::Retained use);

  std::array<backend::Retained, 8> few_;
  std::size_t count_ = 0;
  std::vector<backend::Retained> many_;
};

namespace detail {

/// Plain bytes, which as far as can be told point at nothing.
template <class T>
concept PlainValue = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                     !std::is_array_v<T> && !std::ranges::borrowed_range<T>;

template <class T>
concept Structured = requires(const T& value, Binder& binder) {
  { to_kernel_argument(value, binder) } -> PlainValue;
};

template <class T>
constexpr Sort sort_of() noexcept {
#ifdef __FLT16_MAX__
  if (std::same_as<T, _Float16>) return Sort::half;
#endif
  return std::is_enum_v<T> ? Sort::enumeration : std::is_class_v<T> ? Sort::record : Sort::unknown;
}

/// Refers to a value that can have no padding, as `padding::Zeroed` holds one that can.
template <class T>
struct InPlace {
  explicit InPlace(const T& given) noexcept : value(given) {}
  [[nodiscard]] const void* data() const noexcept { return std::addressof(value); }
  const T& value;
};

template <class T>
  requires(PlainValue<T> && !Structured<T>)
struct Bound<T> {
  explicit Bound(const T& given) noexcept : value(given) {}
  std::conditional_t<padding::is_possible_in<T>, padding::Zeroed<T>, InPlace<T>> value;

  [[nodiscard]] backend::Argument argument() const noexcept {
    return {.value = value.data(),
            .size = sizeof(T),
            .dtype = dtype_of<T>,
            .form = Parameter::Form::value,
            .sort = sort_of<T>()};
  }
};

template <Structured T>
struct Bound<T> {
  using Value = decltype(to_kernel_argument(std::declval<const T&>(), std::declval<Binder&>()));

  explicit Bound(const T& source) : value(to_kernel_argument(source, binder)) {}
  Binder binder;
  padding::Zeroed<Value> value;

  [[nodiscard]] backend::Argument argument() const noexcept {
    return {.value = value.data(),
            .size = sizeof(Value),
            .dtype = dtype_of<Value>,
            .form = Parameter::Form::value,
            .retained = binder.retained()};
  }
};

template <class T>
struct Bound<Unmanaged<T>> {
  Unmanaged<T> raw;

  [[nodiscard]] backend::Argument argument() const noexcept {
    return {.address = const_cast<std::remove_cv_t<T>*>(raw.pointer),
            .memory = {.read_only = std::is_const_v<T>},
            .dtype = dtype_of<T>};
  }
};

template <>
struct Bound<std::nullptr_t> {
  std::nullptr_t null;
  [[nodiscard]] static inline backend::Argument argument() noexcept { return {}; }
};

template <class Memory>
backend::Argument address_argument(const Memory& memory, DType dtype, std::size_t span_bytes,
                                   const Layout* layout = nullptr) {
  if (!memory) refuse_empty_argument();
  return {.address = memory.data(),
          .owner = memory.owner(),
          .memory = {.place = memory.place(), .read_only = memory.is_read_only()},
          .dtype = dtype,
          .span_bytes = span_bytes,
          .layout = layout};
}

export inline backend::Argument strided_argument(const Tensor& tensor) {
  return address_argument(tensor, tensor.dtype(), tensor.layout().span_bytes(),
                          tensor.is_contiguous() ? nullptr : &tensor.layout());
}

template <>
struct Bound<Buffer> {
  const Buffer& buffer;
  [[nodiscard]] inline backend::Argument argument() const {
    return address_argument(buffer, {}, buffer.size());
  }
};

template <>
struct Bound<Tensor> {
  const Tensor& tensor;

  [[nodiscard]] inline backend::Argument argument() const {
    if (!tensor.is_contiguous()) refuse_strided_argument(tensor);
    return address_argument(tensor, tensor.dtype(), tensor.layout().span_bytes());
  }
};

template <>
struct Bound<AddressOf> {
  const AddressOf& of;
  [[nodiscard]] inline backend::Argument argument() const { return strided_argument(of.tensor); }
};

template <>
struct Bound<StridedOf> {
  explicit Bound(const StridedOf& of);
  const Tensor& tensor;
  std::array<std::int64_t, 1 + 2 * max_rank> words;

  [[nodiscard]] backend::Argument argument() const;
};

template <class T>
  requires requires(const T& value) { Bound<T>{value}.argument(); }
struct Bound<Marked<T>> {
  explicit Bound(const Marked<T>& marked) : inner{marked.value}, mode(marked.mode) {}
  Bound<T> inner;
  Mode mode;

  [[nodiscard]] backend::Argument argument() const {
    backend::Argument bound = inner.argument();
    bound.mode = mode;
    return bound;
  }
};

template <class T>
struct Bound<AsIs<T>> {
  explicit Bound(const AsIs<T>& given) : inner{given.value} {}
  Bound<T> inner;

  [[nodiscard]] backend::Argument argument() const {
    backend::Argument bound = inner.argument();
    bound.as_is = true;
    return bound;
  }
};

}  // namespace detail

/// A `Buffer`, a contiguous `Tensor`, a plain value, `nullptr`, a struct that has a
/// `to_kernel_argument`, or the result of `strided`, `address_of`, `unmanaged`, `reads`, `writes`
/// or `as_is`.
///
/// A raw pointer is not one: nothing would keep its memory alive. Write `unmanaged(p)` to mean it.
export template <class T>
concept KernelArgument = requires(const T& value) { detail::Bound<T>{value}.argument(); };

/// Passes an argument's bits to a parameter of another type, on purpose. The argument is not
/// converted or checked against that type, but must have the parameter's size.
export template <KernelArgument T>
[[nodiscard]] detail::AsIs<T> as_is(T argument) {
  return {std::move(argument)};
}

export template <class Target>
class Vocabulary;

/// An argument list that is known only at run time. It copies values and holds handles.
export class Arguments {
 public:
  template <KernelArgument T>
  Arguments& add(const T& value) {
    const detail::Bound<T> bound{value};
    const backend::Argument argument = bound.argument();
    return append(argument, argument.owner != nullptr ? Handle::share(*argument.owner) : Handle());
  }

  inline Arguments& add(Tensor&& tensor) {
    const backend::Argument argument = detail::Bound<Tensor>{tensor}.argument();
    return append(argument, std::move(tensor));
  }

  /// A value given as its bytes. A signature checks `dtype`, if it is known.
  Arguments& add_bytes(std::span<const std::byte> bytes, DType dtype = {});

  [[nodiscard]] inline std::size_t size() const noexcept { return bound_.size(); }
  /// Keeps the capacity, so that a list which is reused does not allocate.
  void clear() noexcept;

  Arguments() noexcept = default;
  Arguments(const Arguments& other);
  Arguments(Arguments&&) noexcept = default;
  inline Arguments& operator=(const Arguments& other) { return *this = Arguments(other); }
  Arguments& operator=(Arguments&&) noexcept = default;
  ~Arguments() = default;

 private:
  template <class Target>
  friend class Vocabulary;
  friend void detail::mark_last(Arguments& list, detail::Mode mode) noexcept;
  friend void detail::mark_last_as_is(Arguments& list) noexcept;

  /// `owner` is the argument's.
  Arguments& append(const backend::Argument& argument, Handle&& owner);
  void make_room_for(const backend::Argument& argument);
  [[nodiscard]] inline std::span<const backend::Argument> bound() const noexcept { return bound_; }
  void repoint() noexcept;

  std::vector<backend::Argument> bound_;
  std::vector<std::byte> bytes_;
  std::vector<backend::Retained> retained_;
  std::vector<Handle> owners_;
  std::vector<std::shared_ptr<const Layout>> layouts_;
};

}  // namespace tenure
