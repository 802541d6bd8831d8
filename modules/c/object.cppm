/// What a C handle points at, and the helpers that every C function uses.
module;
#include <tenure/tenure.h>

#include <atomic>
#include <boost/mp11/algorithm.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <variant>
module tenure.c:object;

import tenure.compile;
import tenure.dlpack;
import tenure.graph;

extern "C++" {
struct tenure_object {  // NOLINT(readability-identifier-naming): C's name.
  using Value =
      std::variant<tenure::Handle, tenure::Device, tenure::Stream, tenure::Event, tenure::Buffer,
                   tenure::Tensor, tenure::Code, tenure::Kernel, tenure::Graph, tenure::Executable,
                   tenure::Batch, tenure::Capture, tenure::Owned<std::shared_ptr<void>>>;

  Value value;
  std::atomic<std::size_t> count{1};
  /// If true, the object is never deleted, and sharing and dropping leave `count` alone.
  bool is_permanent = false;
  /// A buffer's size, for `tenure_describe` to point at.
  std::int64_t bytes = 0;
};
}

namespace tenure::c {

/// What `tenure_own` makes.
using OwnedValue = Owned<std::shared_ptr<void>>;

/// Records the exception being handled as the thread's latest failure, and returns its status.
tenure_status fail() noexcept;

/// Runs `action`, and turns any exception into a status.
template <class Action>
tenure_status guarded(const Action& action) noexcept {
  try {
    action();
    return TENURE_OK;
  } catch (...) {
    return fail();
  }
}

[[noreturn]] void refuse_null(const char* parameter);
[[noreturn]] void refuse_kind(const tenure_object* handle, const char* parameter,
                              const char* wanted);
/// The name of an alternative of `Value`.
const char* kind_name(std::size_t index) noexcept;

template <class T>
T* given(T* pointer, const char* parameter) {
  if (pointer == nullptr) refuse_null(parameter);
  return pointer;
}

template <class T>
const T* get_if(const tenure_object* handle) noexcept {
  return handle != nullptr ? std::get_if<T>(&handle->value) : nullptr;
}

template <class T>
const T& get(const tenure_object* handle, const char* parameter) {
  const T* value = get_if<T>(handle);
  constexpr std::size_t index = boost::mp11::mp_find<tenure_object::Value, T>::value;
  if (value == nullptr) refuse_kind(handle, parameter, kind_name(index));
  return *value;
}

/// As `get`, but returns an empty handle for null.
template <class T>
T get_or_none(const tenure_object* handle, const char* parameter) {
  return handle != nullptr ? get<T>(handle, parameter) : T();
}

/// Takes any C handle except a batch or a capture.
const Handle& any(const tenure_object* handle, const char* parameter);
Handle any_or_none(const tenure_object* handle, const char* parameter);
backend::Region region(const tenure_object* handle, const char* parameter);

template <class T>
tenure_object* wrap(T value) {
  std::int64_t bytes = 0;
  if constexpr (std::is_same_v<T, Buffer>) bytes = static_cast<std::int64_t>(value.size());
  return new tenure_object{.value{std::in_place_type<T>, std::move(value)}, .bytes = bytes};
}

/// Gives the caller a handle to what `make` returns.
template <class Make>
tenure_status produce(tenure_handle* result, const Make& make) noexcept {
  return guarded([&] {
    tenure_handle made = nullptr;
    try {
      given(result, "the result");
      made = wrap(make());
    } catch (...) {
      if (result != nullptr) *result = nullptr;
      throw;
    }
    *result = made;
  });
}

/// Throws unless a struct of `size` bytes has the `known` bytes of this version, and only zeros
/// after them.
void require_size(const void* options, std::size_t size, std::size_t known);

/// Copies the caller's options, or returns zeros for null. If the struct has gained fields,
/// `first_size` is its original size, which programs built with an older header still pass.
template <class Options>
Options read(const Options* options, std::size_t first_size = sizeof(Options)) {
  if (options == nullptr) return {};
  if (options->struct_size == sizeof(Options)) return *options;
  if (options->struct_size != first_size)
    require_size(options, options->struct_size, sizeof(Options));
  Options known{};
  std::memcpy(&known, options, options->struct_size == first_size ? first_size : sizeof known);
  return known;
}

inline DType from_c(tenure_dtype dtype) noexcept {
  return dtype.bits == 0 ? DType()
                         : DType{.code = static_cast<DType::Code>(dtype.code),
                                 .bits = dtype.bits,
                                 .lanes = dtype.lanes,
                                 .padded = dtype.padded != 0};
}

detail::Mode mode_of(std::int64_t mode);
/// Throws `UsageError` unless the range fits in the address space.
void check_range(const void* data, std::size_t bytes);

}  // namespace tenure::c
