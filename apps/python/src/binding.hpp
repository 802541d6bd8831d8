/// What the binding's files share. Include it after other libraries' headers, because it imports
/// modules.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <boost/container/small_vector.hpp>
#include <chrono>
#include <cmath>
#include <complex>
#include <limits>
#include <new>
#include <span>
#include <string_view>
#include <vector>

#include "modules/support/text.hpp"
#include "tenure/python.hpp"

namespace tenure::python {

namespace nb = nanobind;
using namespace nb::literals;

// Each of these binds the names of one file.
void bind_core(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_device(nb::module_& module);
void bind_launch(nb::module_& module);
void bind_compile(nb::module_& module);
void bind_graph(nb::module_& module);

/// A list that allocates nothing at the length of a usual kernel's arguments.
template <class T>
using FewOf = boost::container::small_vector<T, 16>;

/// Sets the exception being handled as Python's.
void raise_current_exception() noexcept;

/// The body of a function that Python calls without nanobind's dispatch.
template <class Body>
PyObject* entry_point(const Body& body) noexcept {
  try {
    return body();
  } catch (...) {
    raise_current_exception();
    return nullptr;
  }
}

/// `tenure.Tensor`. It is no nanobind class, whose bookkeeping would cost as much as an import.
struct TensorObject {
  PyObject base;
  Tensor tensor;
  /// True if the legacy default stream may still be writing the tensor. That stream cannot be
  /// destroyed or captured, so its fence can wait until another stream needs it.
  bool unfenced;
  /// Null, or a dict of the exports that stand for users of `__cuda_array_interface__`.
  PyObject* interface_exports;

  [[nodiscard]] static nb::handle type() noexcept {
    return reinterpret_cast<PyObject*>(python_type);
  }
  /// The object as a `TensorObject`, or null if it is no `tenure.Tensor`.
  [[nodiscard]] static TensorObject* of(nb::handle object) noexcept {
    return object.type().is(type()) ? reinterpret_cast<TensorObject*>(object.ptr()) : nullptr;
  }
  [[nodiscard]] static nb::object make(Tensor&& tensor, bool unfenced = false);
  /// Constructs the tensor in place from the result of `give`, which saves a move.
  template <class Give>
  [[nodiscard]] static nb::object make_in_place(const Give& give) {
    std::unique_ptr<TensorObject, Recycle> object(allocate());
    ::new (&object->tensor) Tensor(give());
    object->unfenced = false;
    object->interface_exports = nullptr;
    return nb::steal(PyObject_Init(&object.release()->base, python_type));
  }

  [[nodiscard]] static TensorObject* allocate() {
    void* memory =
        spare != nullptr ? std::exchange(spare, nullptr) : PyObject_Malloc(sizeof(TensorObject));
    if (memory == nullptr) throw std::bad_alloc();
    return static_cast<TensorObject*>(memory);
  }
  struct Recycle {
    void operator()(TensorObject* object) const noexcept {
      if (void* older = std::exchange(spare, object)) PyObject_Free(older);
    }
  };

  /// The memory of the object that was freed last, kept for reuse since most tensors are
  /// temporaries. Guarded by the GIL.
  static inline void* spare = nullptr;
  static inline PyTypeObject* python_type = nullptr;

  /// The tensor, made safe for work on `stream`, or on any stream if that is empty.
  const Tensor& for_use_on(const Stream& stream);
};

/// Adds a method to `tenure.Tensor`.
template <class Function, class... Extra>
void tensor_method(const char* name, Function function, const Extra&... extra) {
  nb::cpp_function_def(std::move(function), nb::scope(TensorObject::type()), nb::name(name),
                       nb::is_method(), extra...);
}

/// Takes the tensors of one enqueue, from any library, so that `stream` can use them. With an empty
/// stream, any stream can use them.
class Operands {
 public:
  /// Whether the tensors may be used after the `Operands` object is destroyed.
  enum class Last : std::uint8_t { no, yes };

  /// `current_in` is the framework whose current stream is `stream`, if that is known.
  explicit Operands(const Stream& stream, Last last = Last::no,
                    detail::Framework current_in = detail::Framework::other);

  [[nodiscard]] Tensor tensor(nb::handle object);
  /// See `Loan::take_pointer`.
  [[nodiscard]] Tensor pointer(nb::handle object);
  void record_uses() { loan_.record_uses(); }
  /// A tensor, any other Tenure object, a list or tuple of those, or None. `mode` is what an
  /// enclosing `reads` or `writes` has said.
  [[nodiscard]] Handle retained(nb::handle object,
                                tenure::detail::Mode mode = tenure::detail::Mode::unknown);

  /// Says that the command writes `object`, which is any library's tensor.
  void will_write(nb::handle object);
  /// Tells autograd of those writes. Call it once the command has been queued.
  void note_writes();

 private:
  const Stream& stream_;
  Last last_;
  Loan loan_;
  /// The PyTorch tensors that the command writes.
  FewOf<nb::object> written_;
};

/// These types are set when they are bound. A launch compares an argument's type with them, which
/// is cheaper than a look-up.
inline nb::handle tensor_map_type;
inline nb::handle condition_type;

/// Appends one of Python's values. `parameter` is null if there is no signature.
void add_argument(Arguments& list, nb::handle value, const Parameter* parameter,
                  Operands& operands);
/// The kernel's parameter at `index`, or null if its type is unknown.
const Parameter* parameter_for(const Kernel& kernel, std::size_t index);
/// Whether `value` is a plain `int`, `float` or `complex`, which has no size of its own.
bool is_plain_number(nb::handle value);
/// What is inside a `tenure.Argument`. Any other object is returned as it is.
nb::handle unwrapped(nb::handle object);
/// What `reads` or `writes` has wrapped, with its mode. Any other object is returned as it is.
std::pair<nb::handle, tenure::detail::Mode> without_mode(nb::handle object);
/// Whether the object is any library's tensor.
bool is_tensor(nb::handle value);
/// Whether an argument is known to be written, and not just assumed to be. `parameter` may be null.
bool is_known_write(tenure::detail::Mode mode, const Parameter* parameter) noexcept;

/// Appends Python's values as the arguments of `kernel`.
void add_arguments(Arguments& list, const Kernel& kernel, std::span<PyObject* const> values,
                   Operands& operands);
/// Where a converted value goes.
class ValueSink {
 public:
  virtual void take(std::span<const std::byte> bytes, DType dtype) = 0;

 protected:
  ~ValueSink() = default;
};
/// Converts a value that is no tensor: a number, a sized scalar or bytes. `parameter` is null if
/// there is no signature.
void convert_value(ValueSink& sink, nb::handle value, const Parameter* parameter);

template <std::invocable<std::span<const std::byte>, DType> Take>
void convert_value(nb::handle value, const Parameter* parameter, const Take& take) {
  struct Sink final : ValueSink {
    explicit Sink(const Take& given) : function(given) {}
    void take(std::span<const std::byte> bytes, DType dtype) override { function(bytes, dtype); }
    const Take& function;
  } sink(take);
  convert_value(sink, value, parameter);
}

/// Applies one of `launch`'s keywords.
void set_launch_option(LaunchOptions& options, nb::handle keyword, nb::handle value,
                       Operands& operands);

/// A row-major copy at `place`, once all the work that uses `tensor` has finished. Each call
/// creates a stream, because a cached stream would be reported as a leak.
Tensor finished_copy(const Tensor& tensor, Place place);

/// Converts an integer, or a sequence of integers.
inline Dims to_dims(nb::handle object) { return detail::to_dims(object.ptr()); }
nb::tuple to_tuple(const Dims& dims);
Dim3 to_dim3(nb::handle object);
/// Converts a name, or a dtype of NumPy, CuPy, JAX or PyTorch.
DType to_dtype(nb::handle object);

}  // namespace tenure::python

template <>
struct nanobind::detail::type_caster<tenure::python::TensorObject> {
  using Value = tenure::python::TensorObject;
  static constexpr auto Name = const_name("Tensor");  // NOLINT(readability-identifier-naming)
  template <class T>
  using Cast = Value&;
  template <class T>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle object, std::uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = Value::of(object);
    return value != nullptr;
  }
  explicit operator Value&() const { return *value; }

  Value* value = nullptr;
};
