module;
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>
export module tenure.tensor:view;

import tenure.core;
import :dtype;
import :layout;

export namespace tenure {

namespace detail {
/// Records that the host may touch managed memory only while this domain's timelines are idle.
void note_exclusive_managed_access(const void* domain);
/// If `place` is managed memory, waits for the domains given to `note_exclusive_managed_access`.
void prepare_host_access(Place place);

/// The bytes from the lowest to the highest of a tensor whose first element is at `first`.
[[nodiscard]] inline MemoryRange range_of(const void* first, const Layout& layout) noexcept {
  return {static_cast<const std::byte*>(first) + layout.lowest_byte(), layout.span_bytes()};
}

/// Set while the race check is on, which must know when the host is given the address of memory.
extern std::atomic<void (*)(Owner& owner, MemoryRange memory, bool writes)> host_access_check;

inline void note_host_access(const Handle& memory, const volatile void* data, std::size_t bytes,
                             bool writes) {
  const auto check = host_access_check.load();
  if (check != nullptr) check(*memory.owner(), {const_cast<const void*>(data), bytes}, writes);
}

/// A span that keeps a temporary's memory alive, so that the memory lasts through
/// `for (float v : make().values<float>())`.
template <class T>
class HeldValues : public std::span<T> {
 public:
  HeldValues() noexcept = default;
  HeldValues(std::span<T> values, Handle memory) noexcept
      : std::span<T>(values), memory_(std::move(memory)) {}
  HeldValues& operator=(std::span<T> values) noexcept {
    std::span<T>::operator=(values);
    return *this;
  }

  using std::span<T>::first, std::span<T>::last, std::span<T>::subspan;
  [[nodiscard]] HeldValues first(std::size_t count) const { return subspan(0, count); }
  [[nodiscard]] HeldValues last(std::size_t count) const { return subspan(this->size() - count); }
  [[nodiscard]] HeldValues subspan(std::size_t offset,
                                   std::size_t count = std::dynamic_extent) const {
    return {std::span<T>::subspan(offset, count), memory_};
  }

 private:
  Handle memory_;
};

// Memory that crosses to and from other libraries: see foreign_memory.cpp.

/// Says that another library has been given this memory of `owner`. From now on, work on an owner
/// that is made over the memory, such as the import of the library's view, counts as work on
/// `owner` in waits.
void note_lent_memory(Owner& owner, MemoryRange memory);
/// Returns the bounds of all the memory that `owner` has lent. The end is zero if it has lent none.
[[nodiscard]] std::pair<std::uintptr_t, std::uintptr_t> lent_range(Owner& owner) noexcept;
/// Says that `owner`, which states no `memory_range`, keeps this memory alive.
void note_adopted(Owner& owner, MemoryRange memory);
[[nodiscard]] std::vector<MemoryRange> adopted_memory(Owner& owner);

/// Selects the constructor of a `Tensor` whose memory another library keeps alive.
struct KeptElsewhere {};

}  // namespace detail

/// Describes existing memory that a `Tensor` or a `Buffer` is made over.
struct MemoryOptions {
  /// Where the memory is. The default is ordinary host memory.
  Place place{};
  /// Whether Tenure must refuse to write to the memory.
  bool read_only = false;
};

/// The properties that `Tensor::expect` checks. A field that is left out is not checked.
struct Expectation {
  /// The dtype that the tensor must have.
  std::optional<DType> dtype{};
  /// The shape that the tensor must have. An extent of -1 matches any extent.
  std::optional<Dims> shape{};
  /// Where the tensor's memory must be.
  std::optional<Place> place{};
  /// Whether the tensor must be row-major with no gaps.
  bool contiguous = false;
  /// Whether the tensor must not be read-only.
  bool writable = false;
  /// What the error message calls the tensor.
  std::string_view name = "tensor";
};

/// A strided view of memory, which keeps the memory alive. It has a dtype, a shape, strides, a
/// place and a read-only flag.
///
/// Get a tensor from `Stream::empty`, `MemoryResource::empty`, `Buffer::view` or `from_dlpack`.
///
/// ```cpp
/// tenure::Tensor points = stream.empty({n, 3}, tenure::dtype::float32);
/// tenure::Tensor heights = points.select(1, 2);          // The last column.
/// tenure::Tensor reversed = points.slice(0, {}, {}, -1);  // The rows, last first.
/// stream.fill(heights, 1.0F);
/// ```
///
/// `slice`, `reshape` and the other views never copy elements. A view shares its tensor's owner,
/// and up to rank six allocates nothing. A negative axis or index counts from the end.
///
/// A contiguous tensor is passed to a kernel as a pointer. For any other layout, pass
/// `strided(tensor)` or `address_of(tensor)`.
class Tensor : public Handle {
 public:
  /// Makes an empty handle.
  inline Tensor() noexcept = default;

  /// Makes a tensor over existing memory, which `owner` keeps alive. `data` is the address of the
  /// first element. Tenure cannot check that the layout fits in the memory.
  ///
  /// ```cpp
  /// auto values = tenure::own(std::vector<int>(6));
  /// tenure::Tensor matrix(values, values->data(), tenure::Layout({2, 3}, tenure::dtype::int32),
  ///                       {.place = tenure::Device::host()});
  /// ```
  ///
  /// @throws UsageError if `owner` is empty, or if `data` is null and the layout has elements.
  template <std::convertible_to<Layout> AnyLayout = Layout>
  Tensor(Handle owner, void* data, AnyLayout&& layout, MemoryOptions options)
      : Handle(std::move(owner)),
        data_(data),
        layout_(std::forward<AnyLayout>(layout)),
        options_(options) {
    if (!*this || data == nullptr) check_memory();
    if (this->owner()->memory_range().address == nullptr) note_adopted();
  }

  /// Makes a tensor whose memory another library keeps alive. For Tenure only.
  /// `stand_in` is any handle that is not empty, and is not taken to own the memory.
  inline Tensor(detail::KeptElsewhere /*tag*/, Handle stand_in, void* data, Layout&& layout,
                Place place) noexcept
      : Handle(std::move(stand_in)), data_(data), layout_(std::move(layout)), options_{place} {}

  /// Returns the dtype, the shape and the strides together.
  [[nodiscard]] inline const Layout& layout() const noexcept { return layout_; }
  /// Returns the type of the elements.
  [[nodiscard]] inline DType dtype() const noexcept { return layout_.dtype(); }
  /// Returns the number of elements along each axis.
  [[nodiscard]] inline const Dims& shape() const noexcept { return layout_.shape(); }
  /// Returns the distance between neighbours along each axis, in elements.
  [[nodiscard]] inline const Dims& strides() const noexcept { return layout_.strides(); }
  /// Returns the number of axes, which is at most `max_rank`.
  [[nodiscard]] inline std::size_t rank() const noexcept { return shape().size(); }
  /// Returns the number of elements, or zero for an empty handle.
  [[nodiscard]] inline std::int64_t size() const noexcept { return *this ? layout_.size() : 0; }
  /// Returns whether the elements are in row-major order with no gaps.
  [[nodiscard]] inline bool is_contiguous() const noexcept { return layout_.is_contiguous(); }
  /// Returns where the memory is.
  [[nodiscard]] inline Place place() const noexcept { return options_.place; }
  /// Returns whether Tenure refuses to write through this view. See `as_read_only`.
  [[nodiscard]] inline bool is_read_only() const noexcept { return options_.read_only; }
  /// Returns the address of the first element, or null for an empty handle. The address keeps
  /// nothing alive.
  [[nodiscard]] inline void* data() const noexcept { return *this ? data_ : nullptr; }
  /// Returns `data()` as a pointer or integer type, as in `tensor.native<CUdeviceptr>()`.
  ///
  /// @throws UsageError if the handle is empty.
  template <class T = void*>
  [[nodiscard]] T native() const {
    (void)checked("get a native handle");
    return from_native<T>(data_);
  }
  using Handle::native;

  /// Checks the tensor's properties, and returns the tensor.
  ///
  /// ```cpp
  /// x.expect({.dtype = tenure::dtype::float32, .shape = {{-1, 3}}, .place = device, .name = "x"});
  /// // UsageError: x: expected dtype float32, found float16; expected shape [-1, 3], found [8]
  /// ```
  ///
  /// @throws UsageError if the handle is empty or a check fails. The message lists every mismatch.
  const Tensor& expect(const Expectation& expected) const&;
  /// Checks a temporary tensor's properties, and returns the tensor by value.
  ///
  /// @throws UsageError if the handle is empty or a check fails. The message lists every mismatch.
  inline Tensor expect(const Expectation& expected) && {
    std::as_const(*this).expect(expected);
    return std::move(*this);
  }

  /// Returns a view of part of one axis, as Python's `[begin:end:step]` does. Bounds are clamped to
  /// the axis, and `{}` leaves a bound out.
  ///
  /// @throws UsageError if the handle is empty, the axis is out of range, `step` is zero, or a view
  /// of packed elements such as fp4 would begin inside a byte.
  [[nodiscard]] Tensor slice(int axis, std::optional<std::int64_t> begin,
                             std::optional<std::int64_t> end, std::int64_t step = 1) const;
  /// Returns the view at `index` along `axis`, which has one axis fewer.
  ///
  /// @throws UsageError if the handle is empty, the axis or index is out of range, or a view of
  /// packed elements would begin inside a byte.
  [[nodiscard]] Tensor select(int axis, std::int64_t index) const;
  /// Returns a view with the axes reordered. Axis `i` of the result is axis `axes[i]` of this
  /// tensor.
  ///
  /// @throws UsageError if the handle is empty, or `axes` does not name each axis exactly once.
  [[nodiscard]] Tensor permute(const Dims& axes) const;
  /// Returns a view of the same elements, in row-major order, with a new shape. One extent may be
  /// -1, and is then inferred.
  ///
  /// @throws UsageError if the handle is empty, the number of elements differs, or the strides
  /// would need a copy. `Stream::contiguous` makes that copy.
  [[nodiscard]] Tensor reshape(const Dims& shape) const;
  /// Returns a view that is stretched to `shape` by NumPy's broadcasting rules. If elements repeat,
  /// the view is read-only.
  ///
  /// @throws UsageError if the handle is empty, or the tensor does not broadcast to `shape`.
  [[nodiscard]] Tensor broadcast(const Dims& shape) const;
  /// Returns a view without `axis`, which must have one element. With no argument, removes every
  /// axis that has one element.
  ///
  /// @throws UsageError if the handle is empty, or the axis is out of range or its extent is not 1.
  [[nodiscard]] Tensor squeeze(std::optional<int> axis = {}) const;
  /// Returns a view with a new axis of one element, which is axis `axis` of the result.
  ///
  /// @throws UsageError if the handle is empty, the axis is out of range, or the rank would exceed
  /// `max_rank`.
  [[nodiscard]] Tensor unsqueeze(int axis) const;
  /// Returns a view of the same bytes as another dtype. If the element size differs, the last axis
  /// grows or shrinks.
  ///
  /// @throws UsageError if the handle is empty or the dtype is not valid. If the size differs, also
  /// if the tensor has no axis, its last axis has gaps, or that axis or a stride is not a whole
  /// number of new elements.
  [[nodiscard]] Tensor reinterpret(DType dtype) const;
  /// Returns a read-only view. Copies, fills, host access and kernels with known types refuse to
  /// write to it.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Tensor as_read_only() const;

  /// Returns all the elements of a contiguous tensor, for the host to read or write. Use a const
  /// `T` to only read.
  ///
  /// This does not wait for the GPU, so synchronize first. The exception is managed memory on a GPU
  /// that cannot share it with the host, as under WSL: then the call waits for that GPU's queued
  /// work.
  ///
  /// ```cpp
  /// stream.synchronize();
  /// std::span<const float> all = y.values<const float>();
  /// y.at<float>({0, 2}) = all.back();
  /// ```
  ///
  /// `T` must match the dtype. A `T` that has no dtype, such as a struct, need only have the
  /// element's size. The span does not keep the memory alive.
  ///
  /// @throws UsageError if the handle is empty, `T` does not match, the tensor is not contiguous,
  /// the host cannot reach the memory, the data is misaligned for `T`, or the tensor is read-only
  /// and `T` is not const.
  template <class T>
  [[nodiscard]] std::span<T> values() const& {
    check_access(detail::element_dtype<T>(), alignof(T), !std::is_const_v<T>, true);
    detail::note_host_access(*this, data_, layout_.span_bytes(), !std::is_const_v<T>);
    return {static_cast<T*>(data_), static_cast<std::size_t>(size())};
  }
  /// Returns all the elements of a temporary tensor, as a span that keeps the memory alive. So
  /// `for (float v : make().values<float>())` is safe.
  ///
  /// @throws UsageError in the same cases as for a tensor that is not a temporary.
  template <class T>
  [[nodiscard]] detail::HeldValues<T> values() const&& {
    return {values<T>(), *this};
  }

  /// Returns one element for the host to read or write, as in `t.at<float>({row, column})`. The
  /// tensor may have any layout. Synchronize first, as for `values`.
  ///
  /// @throws UsageError if the handle is empty, the index is outside the shape, `T` does not match,
  /// the host cannot reach the memory, the data is misaligned for `T`, or the tensor is read-only
  /// and `T` is not const.
  template <class T>
  [[nodiscard]] T& at(const Dims& index) const {
    check_access(detail::element_dtype<T>(), alignof(T), !std::is_const_v<T>, false);
    T& element = static_cast<T*>(data_)[offset_of(index)];
    detail::note_host_access(*this, &element, sizeof(T), !std::is_const_v<T>);
    return element;
  }

 private:
  void check_memory() const;
  void note_adopted() const;
  void check_access(DType dtype, std::size_t alignment, bool writes, bool whole) const;
  [[nodiscard]] std::int64_t offset_of(const Dims& index) const;
  [[nodiscard]] Tensor derive(Layout&& layout) const;

  void* data_ = nullptr;
  Layout layout_;
  MemoryOptions options_;
};

/// Describes a tensor's dtype, shape and place, as in `float32 [2, 3] on cuda:0`. The strides
/// follow if the tensor is not contiguous. Throws nothing.
std::string to_string(const Tensor& tensor);

}  // namespace tenure

template <class T>
inline constexpr bool std::ranges::enable_borrowed_range<tenure::detail::HeldValues<T>> = true;
template <class T>
inline constexpr bool std::ranges::enable_view<tenure::detail::HeldValues<T>> = true;
