/// What the files that wrap the C++ API one to one share. Include it after other libraries'
/// headers, because it imports modules.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <map>

#include "binding.hpp"

namespace tenure::python {

void bind_lifetime(nb::module_& module);
void bind_arguments(nb::module_& module);
void bind_host_data(nb::module_& module);
void bind_race_check(nb::module_& module);
void bind_batch(nb::module_& module);
void bind_invoke(nb::module_& module);
void bind_wait(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_library(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_communication(nb::module_& module);

/// Sets `error` as Python's exception.
void raise_error(const std::exception& error) noexcept;

/// `without_gil` for a whole function. Any call to the driver needs one or the other: it may wait
/// for a host call, which needs the GIL.
using NoGil = nb::call_guard<detail::ReleasedGil>;

/// The empty stream, for `Operands` whose tensors any stream may use.
inline const Stream any_stream;

/// Returns a class that another file has bound, so that methods can be added to it.
template <class T>
nb::class_<T> bound_class() {
  return nb::borrow<nb::class_<T>>(nb::type<T>());
}

// lifetime.cpp

/// A reference that any thread may drop, with or without the GIL.
using Held = std::shared_ptr<PyObject>;
Held hold(nb::handle object);
/// Converts a handle or any library's tensor to its handle, and None to an empty handle. Any other
/// object is wrapped as `own` does.
Handle to_handle(nb::handle object);
std::function<void()> to_host_function(nb::handle function);
/// Whether Tenure called the Python code that this thread is running.
bool is_called_back() noexcept;
/// A handle's `repr`, such as `<tenure.Stream 'upload' on cuda:0>`.
nb::str describe(nb::handle object, std::string_view details = {});

// wait.cpp

/// Lets Ctrl-C end a wait that cannot be polled. It runs `wait` on a new thread, which is left to
/// finish alone after Ctrl-C. On a thread that gets no signals, it does nothing and returns false.
bool watch_thread(std::function<void()> wait);
/// Lets Ctrl-C end a wait for the stream's work so far. The real wait must follow.
void watch_stream(const Stream& stream);

// race_check.cpp

// An event of PyTorch's or CuPy's may be recorded by one library and awaited by the other. Call
// these three after Tenure has recorded an event, made a stream wait for one, or seen one finish.
void share_record(const Stream& stream, const Event& event);
void share_wait(const Stream& stream, const Event& event);
void share_finished(const Event& event);

// graph.cpp

/// Replays `object` if it is an `Executable`. Otherwise it does nothing and returns false.
bool try_replay(const Stream& stream, nb::handle object);

// convert.cpp

/// Converts a `Device`, a `torch.device` or CuPy's `Device`. The result is empty for anything else.
Device try_device(nb::handle object);
/// Converts what `try_device` does, and None to an empty device. Anything else raises TypeError.
Device device_or_none(nb::handle object);
/// Converts a device, or a name that `Tensor.place` could have.
Place place_of(nb::handle object);
/// Converts a `str`, `bytes` or `os.PathLike`.
std::string to_path(nb::handle object);
nb::str from_path(std::string_view path);
bool is_path_like(nb::handle object);
/// Converts a `str`, as UTF-8, or anything with the buffer protocol.
std::string to_bytes(nb::handle object);
/// Decodes text, and replaces any bytes that are not UTF-8.
nb::str from_text(std::string_view bytes);
inline void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}
/// The position of `given` among `names`, which are those of an enumeration.
std::size_t choose(std::string_view what, std::string_view given,
                   std::span<const char* const> names);
/// Adds a type of named fields, which is called with keywords. Unlike a tuple, it can gain fields
/// without breaking programs.
nb::handle add_record(nb::module_& module, const char* name, const char* doc);
/// Makes a class whose objects never change copy as itself, and pickle by `__getstate__`.
void make_copyable(nb::handle type);

// compile.cpp

/// `tenure.Code`. It adds what a pickle needs and `Code` does not expose.
struct Compiled : Code {
  Device device{};
  std::map<std::string, std::string, std::less<>> symbols{};
  std::string messages{};

  [[nodiscard]] std::string symbol_of(std::string_view name) const {
    const auto found = symbols.find(name);
    return found != symbols.end() ? found->second : std::string(name);
  }
};
/// Reads code from an `os.PathLike`, or from the contents.
Compiled read_code(nb::handle image, const Device& device);

/// Runs `submit` with the bytes of `value` as an element of `to`, without the GIL.
template <class Submit>
void with_element(const Tensor& to, nb::handle value, const Submit& submit) {
  const Parameter element{.dtype = to.dtype(),
                          .size = static_cast<std::size_t>(to.dtype().storage_bits()) / 8};
  convert_value(value, &element, [&](std::span<const std::byte> bytes, DType dtype) {
    without_gil([&] { submit(bytes, dtype); });
  });
}

}  // namespace tenure::python
