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
/// Says that the host may touch managed memory only while this domain's timelines are idle.
void note_exclusive_managed_access(const void* domain);
/// Waits for those, if the memory is managed.
void prepare_host_access(Place place);

/// Set while the race check is on, which must know when the host is given the address of memory.
extern std::atomic<void (*)(Owner& owner, MemoryRange memory, bool writes)> host_access_check;

inline void note_host_access(const Handle& memory, const volatile void* data, std::size_t bytes,
                             bool writes) {
  const auto check = host_access_check.load();
  if (check != nullptr) check(*memory.owner(), {const_cast<const void*>(data), bytes}, writes);
}

/// The values of a temporary, which must last through `for (float v : make().values<float>())`.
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
/// The beginning and the end of all that `owner` has lent. The end is zero if that is nothing.
[[nodiscard]] std::pair<std::uintptr_t, std::uintptr_t> lent_range(Owner& owner) noexcept;
/// Says that `owner`, which states no `memory_range`, keeps this memory alive.
void note_adopted(Owner& owner, MemoryRange memory);
[[nodiscard]] std::vector<MemoryRange> adopted_memory(Owner& owner);

/// Selects the constructor of a `Tensor` whose memory another library keeps alive.
struct KeptElsewhere {};

}  // namespace detail

struct MemoryOptions {
  Place place{};
  bool read_only = false;
};

/// What `Tensor::expect` checks. Fields left out are not checked.
struct Expectation {
  std::optional<DType> dtype{};
  /// An extent of -1 matches any.
  std::optional<Dims> shape{};
  std::optional<Place> place{};
  bool contiguous = false;
  bool writable = false;
  /// What the message calls the tensor.
  std::string_view name = "tensor";
};

/// A strided view of memory, which it keeps alive. Views of a tensor share its one owner, and up to
/// rank six allocate nothing. A negative axis or index counts from the end. What cannot be done
/// without a copy throws `UsageError`.
class Tensor : public Handle {
 public:
  inline Tensor() noexcept = default;

  /// Over memory that `owner` keeps alive. `data` is the address of the first element.
  template <std::convertible_to<Layout> AnyLayout = Layout>
  Tensor(Handle owner, void* data, AnyLayout&& layout, MemoryOptions options)
      : Handle(std::move(owner)),
        data_(data),
        layout_(std::forward<AnyLayout>(layout)),
        options_(options) {
    if (!*this || data == nullptr) check_memory();
    if (this->owner()->memory_range().address == nullptr) note_adopted();
  }

  /// `stand_in` is any handle that is not empty. It is not taken to own the memory.
  inline Tensor(detail::KeptElsewhere /*tag*/, Handle stand_in, void* data, Layout&& layout,
                Place place) noexcept
      : Handle(std::move(stand_in)), data_(data), layout_(std::move(layout)), options_{place} {}

  [[nodiscard]] inline const Layout& layout() const noexcept { return layout_; }
  [[nodiscard]] inline DType dtype() const noexcept { return layout_.dtype(); }
  [[nodiscard]] inline const Dims& shape() const noexcept { return layout_.shape(); }
  /// In elements.
  [[nodiscard]] inline const Dims& strides() const noexcept { return layout_.strides(); }
  [[nodiscard]] inline std::size_t rank() const noexcept { return shape().size(); }
  /// The number of elements.
  [[nodiscard]] inline std::int64_t size() const noexcept { return *this ? layout_.size() : 0; }
  [[nodiscard]] inline bool is_contiguous() const noexcept { return layout_.is_contiguous(); }
  [[nodiscard]] inline Place place() const noexcept { return options_.place; }
  [[nodiscard]] inline bool is_read_only() const noexcept { return options_.read_only; }
  /// The address of the first element. It keeps nothing alive.
  [[nodiscard]] inline void* data() const noexcept { return *this ? data_ : nullptr; }
  /// Returns `data()` as a `T`: `tensor.native<CUdeviceptr>()`.
  template <class T = void*>
  [[nodiscard]] T native() const {
    (void)checked("get a native handle");
    return from_native<T>(data_);
  }
  using Handle::native;

  /// Returns this tensor, or throws `UsageError` with what was expected and what was found.
  const Tensor& expect(const Expectation& expected) const&;
  inline Tensor expect(const Expectation& expected) && {
    std::as_const(*this).expect(expected);
    return std::move(*this);
  }

  /// As Python's `[begin:end:step]` on one axis: bounds are clamped, and may be left out.
  [[nodiscard]] Tensor slice(int axis, std::optional<std::int64_t> begin,
                             std::optional<std::int64_t> end, std::int64_t step = 1) const;
  /// Removes `axis`, fixed at `index`.
  [[nodiscard]] Tensor select(int axis, std::int64_t index) const;
  /// Axis `i` of the result is axis `axes[i]` of this.
  [[nodiscard]] Tensor permute(const Dims& axes) const;
  /// The same elements in row-major order. One extent may be -1.
  [[nodiscard]] Tensor reshape(const Dims& shape) const;
  /// By NumPy's rules. If elements repeat, the result is read-only.
  [[nodiscard]] Tensor broadcast(const Dims& shape) const;
  /// Removes an axis of one element, or all of them.
  [[nodiscard]] Tensor squeeze(std::optional<int> axis = {}) const;
  /// Inserts an axis of one element.
  [[nodiscard]] Tensor unsqueeze(int axis) const;
  /// The same bytes as another type. If the width differs, the last axis, which must have no gaps,
  /// grows or shrinks.
  [[nodiscard]] Tensor reinterpret(DType dtype) const;
  [[nodiscard]] Tensor as_read_only() const;

  // Host access checks the dtype, or the size of a `T` that has none, that the host can reach the
  // memory and, unless `T` is const, that it is writable. Synchronize first: it waits only where
  // the GPU cannot share managed memory with the host.

  /// All the elements of a contiguous tensor.
  template <class T>
  [[nodiscard]] std::span<T> values() const& {
    check_access(detail::element_dtype<T>(), alignof(T), !std::is_const_v<T>, true);
    detail::note_host_access(*this, data_, layout_.span_bytes(), !std::is_const_v<T>);
    return {static_cast<T*>(data_), static_cast<std::size_t>(size())};
  }
  /// For a temporary tensor, returns a span that keeps the memory alive.
  template <class T>
  [[nodiscard]] detail::HeldValues<T> values() const&& {
    return {values<T>(), *this};
  }

  /// One element: `t.at<float>({row, column})`.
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

/// The dtype, shape and place: "float32 [2, 3] on cuda:0". Strides follow if there are gaps.
std::string to_string(const Tensor& tensor);

}  // namespace tenure

template <class T>
inline constexpr bool std::ranges::enable_borrowed_range<tenure::detail::HeldValues<T>> = true;
template <class T>
inline constexpr bool std::ranges::enable_view<tenure::detail::HeldValues<T>> = true;
