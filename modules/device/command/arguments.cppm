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

/// The category of a C++ type that has no dtype.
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
  /// The argument was wrapped in `tenure::as_is`, and so is neither converted nor checked for its
  /// type.
  bool as_is = false;
  /// For a value that has been searched for pointers: whether it may have some that `retained`
  /// lacks.
  std::optional<bool> has_unknown_pointers{};
  std::span<const Retained> retained{};
  /// The bytes from the lowest to the highest of a buffer or tensor and, unless it is contiguous,
  /// its layout.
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

/// Makes the argument for a library's handle, whose value is at `value`. Throws `UsageError` if
/// `owned` is empty.
[[nodiscard]] Argument handle_argument(const Handle& owned, void* value);

}  // namespace backend

export namespace detail {
[[nodiscard]] backend::Retained retained_tensor(const Tensor& tensor, Mode mode,
                                                std::optional<Place> place = {});
}

/// A raw pointer that is passed to a kernel without keeping its memory alive. `unmanaged` makes
/// one.
export template <class T>
struct Unmanaged {
  /// The address that the kernel receives.
  T* pointer;
};

/// Passes a raw pointer as a kernel argument. You must keep its memory alive until the kernel has
/// finished. Ordered streams and the race check do not see its use.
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

/// Returns a handle that holds `memory`. A command that retains the handle uses the bytes, and has
/// the mode, that `extent` gives.
export [[nodiscard]] Handle mark(Handle memory, Extent extent, const Layout* layout = nullptr);

/// The owner behind a handle from `mark`. `reads` and `writes` make one when they convert to a
/// `Handle`.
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

/// Passes a tensor of any layout to a pointer parameter, as the address of its first element. A
/// tensor that is passed without it must be contiguous. Throws nothing.
export inline detail::AddressOf address_of(Tensor tensor) { return {std::move(tensor)}; }

/// Passes a tensor of any layout, with its shape and strides, to a parameter of type
/// `tenure::Strided<T, Rank>` from `<tenure/strided.hpp>`.
///
/// ```cpp
/// stream.launch(kernel, tenure::cover(x.size(), 256), tenure::strided(x.permute({1, 0})));
/// ```
///
/// The launch always checks the rank, through the argument's size. It checks the dtype and
/// constness too if the kernel's types are known.
///
/// Throws nothing.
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

/// Declares that a command only reads some memory, for ordered streams, parallel batches and the
/// race check.
///
/// ```cpp
/// stream.launch(kernel, {.retain = tenure::reads(buffer)}, tenure::reads(x), y, n);
/// stream.enqueue({tenure::reads(x), tenure::writes(y)}, [](void*) { /* A library call. */ });
/// ```
///
/// It wraps a kernel argument, or a handle for `retain`, `enqueue` or a `Group`. It also narrows a
/// retained view to the view's own bytes, where a plain handle stands for its whole allocation.
/// Without `reads` or `writes`, these rules apply:
///
/// - A copy, a fill or a collective reads its source and writes its destination.
/// - An argument is read if its memory is read-only, or its parameter is a pointer to `const` or a
///   `Strided<const T, Rank>`. Any other argument is written, and so is one whose parameter's type
///   is unknown.
/// - A kernel uses all of each argument. Pass views where two streams work on parts of one buffer.
/// - Memory inside a struct is read if `Binder::address` was asked for a `const` type, and is
///   otherwise written.
/// - A tensor map, a handle in the `retain` option and a use of `enqueue` are written.
/// - A replay uses what its nodes use. All that an embedded graph holds is written, and so is what
///   a capture only retained.
/// - `Vocabulary::retain` and an `unmanaged` pointer neither read nor write.
/// - `Library::global` gives the rules for a kernel's variables.
///
/// Throws nothing.
export template <class T>
  requires(!std::is_trivially_copyable_v<T>)
[[nodiscard]] detail::Marked<T> reads(T memory) {
  return {std::move(memory), detail::Mode::reads};
}

/// Declares that a command may write some memory, whatever its parameter's type says. It goes
/// wherever `reads` does, and also narrows a retained view to the view's own bytes. Throws nothing.
export template <class T>
  requires(!std::is_trivially_copyable_v<T>)
[[nodiscard]] detail::Marked<T> writes(T memory) {
  return {std::move(memory), detail::Mode::writes};
}

export class Arguments;
export class Binder;

export namespace detail {
// These functions mark the argument or the address that was added last.
void mark_last(Arguments& list, Mode mode) noexcept;
void mark_last(Binder& binder, Mode mode) noexcept;
void mark_last_as_is(Arguments& list) noexcept;
}  // namespace detail

/// Collects the memory that a struct of yours refers to, so that the struct can be a kernel
/// argument.
///
/// Beside the struct, define a function `to_kernel_argument` that returns the value that the kernel
/// takes. Get every address in that value from the binder, which keeps the memory alive for the
/// launch.
///
/// ```cpp
/// // At namespace scope.
/// struct Job {
///   tenure::Buffer input;
///   int count;
/// };
/// struct DeviceJob {
///   const float* input;
///   int count;
/// };
///
/// DeviceJob to_kernel_argument(const Job& job, tenure::Binder& bind) {
///   return {bind.address<const float>(job.input), job.count};
/// }
///
/// void run(const Job& job) { stream.launch(kernel, tenure::cover(job.count, 256), job); }
/// ```
export class Binder {
 public:
  /// Retains a buffer, and returns its address. The memory counts as read if `T` is `const`, and
  /// otherwise as written. The launch checks that the device can reach it.
  ///
  /// @throws UsageError if the buffer is empty, or is read-only and `T` is not `const`.
  template <class T = void>
  T* address(const Buffer& buffer) {
    add(buffer, !std::is_const_v<T>);
    return static_cast<T*>(buffer.data());
  }

  /// Retains a contiguous tensor, and returns the address of its first element. The memory counts
  /// as read if `T` is `const`, and otherwise as written.
  ///
  /// @throws UsageError if the tensor is empty or not contiguous, `T` has a dtype that is not the
  /// tensor's, or the tensor is read-only and `T` is not `const`.
  template <class T = void>
  T* address(const Tensor& tensor) {
    if (!tensor.is_contiguous()) detail::refuse_strided_argument(tensor);
    return first_element<T>(tensor);
  }

  /// Retains a tensor of any layout, given as `address_of(tensor)`, and returns the address of its
  /// first element.
  ///
  /// @throws UsageError if the tensor is empty, `T` has a dtype that is not the tensor's, or the
  /// tensor is read-only and `T` is not `const`.
  template <class T = void>
  T* address(const detail::AddressOf& of) {
    return first_element<T>(of.tensor);
  }

  /// Keeps any other handle alive until the kernel has finished. Its memory counts as written,
  /// unless it is wrapped in `reads`.
  ///
  /// @throws UsageError if the handle is empty.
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

/// A trivially copyable type that is not a pointer, an array or a view of other memory.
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

/// Refers to a value that cannot have padding. A value that can is copied into a `padding::Zeroed`
/// instead.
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

/// A type that can be passed to a kernel, or to the function of an `invoke`.
///
/// - A `Buffer` or a contiguous `Tensor`, which the kernel receives as a pointer, or `nullptr`.
/// - A plain value: a number, an enum or a trivially copyable struct. Tenure zeroes a struct's
///   padding, so that padding never makes a batch patch a node. A pointer inside the struct keeps
///   nothing alive.
/// - A `TensorMap`, or a struct that has a `to_kernel_argument`, as described at `Binder`.
/// - The result of `strided`, `address_of`, `unmanaged`, `reads`, `writes` or `as_is`.
///
/// A raw pointer is not a kernel argument, because nothing would keep its memory alive. To pass one
/// all the same, wrap it in `unmanaged`.
export template <class T>
concept KernelArgument = requires(const T& value) { detail::Bound<T>{value}.argument(); };

/// Passes an argument's bits unchanged to a parameter of another type. The argument is neither
/// converted nor checked against that type, but must have the parameter's size.
///
/// ```cpp
/// stream.launch(kernel, {}, tenure::as_is(x), y, n);  // x has another dtype, on purpose.
/// ```
///
/// Throws nothing.
export template <KernelArgument T>
[[nodiscard]] detail::AsIs<T> as_is(T argument) {
  return {std::move(argument)};
}

export template <class Target>
class Vocabulary;

/// A list of kernel arguments that is built at run time. It copies the values and holds the handles
/// that it is given.
///
/// ```cpp
/// tenure::Arguments arguments;
/// arguments.add(x).add(y).add(n);
/// stream.launch(kernel, tenure::cover(n, 256), arguments);
/// ```
export class Arguments {
 public:
  /// Appends any `KernelArgument`, and returns this list.
  ///
  /// @throws UsageError if the argument is an empty handle, or a tensor that is not contiguous.
  template <KernelArgument T>
  Arguments& add(const T& value) {
    const detail::Bound<T> bound{value};
    const backend::Argument argument = bound.argument();
    return append(argument, argument.owner != nullptr ? Handle::share(*argument.owner) : Handle());
  }

  /// Appends a tensor by moving its handle into the list, and returns this list.
  ///
  /// @throws UsageError if the tensor is empty or not contiguous.
  inline Arguments& add(Tensor&& tensor) {
    const backend::Argument argument = detail::Bound<Tensor>{tensor}.argument();
    return append(argument, std::move(tensor));
  }

  /// Appends a value that is given as its bytes, and returns this list. If `dtype` is given, a
  /// launch checks and converts the value as a number of that type.
  ///
  /// @throws UsageError if `bytes` is empty.
  Arguments& add_bytes(std::span<const std::byte> bytes, DType dtype = {});

  /// Returns the number of arguments.
  [[nodiscard]] inline std::size_t size() const noexcept { return bound_.size(); }
  /// Removes all the arguments. The list keeps its capacity, so filling it again does not allocate.
  void clear() noexcept;

  Arguments() noexcept = default;
  /// Copies the values, and shares the handles, of `other`. Throws nothing.
  Arguments(const Arguments& other);
  Arguments(Arguments&&) noexcept = default;
  /// Replaces the arguments with copies of those of `other`. Throws nothing.
  inline Arguments& operator=(const Arguments& other) { return *this = Arguments(other); }
  Arguments& operator=(Arguments&&) noexcept = default;
  ~Arguments() = default;

 private:
  template <class Target>
  friend class Vocabulary;
  friend void detail::mark_last(Arguments& list, detail::Mode mode) noexcept;
  friend void detail::mark_last_as_is(Arguments& list) noexcept;

  /// Appends `argument`. `owner` is a handle to `argument.owner`, or is empty if that is null.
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
