/// Python's numbers and bytes as values for a kernel. None is narrowed or guessed at silently.
#include "binding.hpp"

namespace tenure::python {
namespace {

using Code = DType::Code;

[[noreturn]] void refuse(nb::handle value, DType dtype, const char* cause) {
  throw UsageError(text("{} {} {}", nb::repr(value).c_str(), cause, to_string(dtype)));
}

template <class T>
std::optional<tenure::detail::Number> convert(const T& number, DType from, DType to) {
  return tenure::detail::convert(std::as_bytes(std::span(&number, 1)), from, to);
}

/// Reads a Python number as the widest type of its sort, and converts that to `dtype`.
std::optional<tenure::detail::Number> convert(PyObject* value, DType dtype) {
  if (PyComplex_Check(value)) {
    const std::array parts{PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value)};
    return convert(parts, dtype::complex128, dtype);
  }
  if (PyLong_Check(value)) {
    int overflow = 0;
    const long long small = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) return convert(small, dtype::int64, dtype);
    const unsigned long long large = PyLong_AsUnsignedLongLong(value);
    if (PyErr_Occurred() == nullptr) return convert(large, dtype::uint64, dtype);
    PyErr_Clear();
  }
  const double real = PyFloat_AsDouble(value);
  if (real != -1 || PyErr_Occurred() == nullptr) return convert(real, dtype::float64, dtype);
  PyErr_Clear();
  return std::nullopt;
}

void add_number(ValueSink& sink, nb::handle value, const Parameter* parameter) {
  if (parameter == nullptr) {
    throw UsageError(
        text("the Python number {} has no size, and the kernel's source is unknown; give it a "
             "signature, or pass a sized scalar such as numpy.float32(x)",
             nb::repr(value).c_str()));
  }
  if (parameter->form != Parameter::Form::value) {
    throw UsageError("a number is not memory; pass a tensor, None or tenure.unmanaged(address)");
  }
  const DType dtype = parameter->dtype;
  if (const std::optional<tenure::detail::Number> number = convert(value.ptr(), dtype)) {
    return sink.take(std::span(*number).first(dtype.bits / 8), dtype);
  }
  // Zero fits every type, so it shows whether this sort of number converts at all.
  if (!convert(0, dtype::int32, dtype))
    refuse(value, dtype, "must be given as bytes, for the type");
  if (!PyLong_Check(value.ptr()) && !convert(0.0, dtype::float64, dtype)) {
    refuse(value, dtype, "is no integer, but the type is");
  }
  const bool loses_part = PyComplex_Check(value.ptr()) && dtype.code != Code::complex;
  refuse(value, dtype, loses_part ? "is complex, but the type is" : "does not fit in");
}

/// The dtype of a format of the `struct` module. A record's dtype is unknown.
DType dtype_of_format(std::string_view format, std::size_t size) {
  if (format.starts_with('>') || format.starts_with('!')) {
    throw UsageError("the scalar is big-endian; convert it to the native order");
  }
  format.remove_prefix(std::min(format.find_first_not_of("@=<"), format.size()));
  const auto one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != std::string_view::npos;
  };
  const auto sized = [&](Code code) {
    return DType{.code = code, .bits = static_cast<std::uint8_t>(8 * size)};
  };
  if (one_of("PzZO") || format.starts_with('&')) {
    throw UsageError("nothing would keep a raw pointer's memory alive; write tenure.unmanaged(p)");
  }
  if (one_of("bhilqn")) return sized(Code::signed_integer);
  if (one_of("BHILQN")) return sized(Code::unsigned_integer);
  if (one_of("efd")) return sized(Code::floating);
  if (one_of("?")) return dtype::boolean;
  return format == "Zf" || format == "Zd" ? sized(Code::complex) : DType{};
}

/// A NumPy scalar of another type than its parameter converts as the plain number would. A 16-bit
/// one is left to the launch, which refuses it where it could be a half's bits.
void add_scalar(ValueSink& sink, nb::handle value, std::span<const std::byte> bytes, DType dtype,
                const Parameter* parameter) {
  if (parameter != nullptr && parameter->form == Parameter::Form::value && dtype.bits != 0 &&
      parameter->dtype.bits != 0 && parameter->dtype != dtype && nb::hasattr(value, "item") &&
      !(dtype.bits == 16 && parameter->size == 2)) {
    return add_number(sink, value.attr("item")(), parameter);
  }
  sink.take(bytes, dtype);
}

/// Converts `value` if it is `bytes` or a buffer of one item. Otherwise it returns false.
bool add_sized(ValueSink& sink, nb::handle value, const Parameter* parameter) {
  if (PyObject_CheckBuffer(value.ptr()) == 0) return false;
  Py_buffer view{};
  std::optional<DType> named;
  if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    // The types that ml_dtypes adds to NumPy have a name, but no format.
    const PythonError refusal;
    if (!nb::hasattr(value, "dtype")) throw PythonError(refusal);
    named = to_dtype(value.attr("dtype"));
    if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_STRIDED_RO) != 0) throw PythonError();
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const bool raw = PyBytes_Check(value.ptr());
  if (!raw && view.ndim != 0) return false;
  const std::span bytes(static_cast<const std::byte*>(view.buf),
                        static_cast<std::size_t>(view.len));
  if (!named) named = raw ? DType{} : dtype_of_format(view.format, bytes.size());
  add_scalar(sink, value, bytes, *named, parameter);
  return true;
}

}  // namespace

bool is_plain_number(nb::handle value) {
  PyObject* object = value.ptr();
  return (PyLong_Check(object) || PyFloat_Check(object) || PyComplex_Check(object)) &&
         PyObject_CheckBuffer(object) == 0;
}

void convert_value(ValueSink& sink, nb::handle value, const Parameter* parameter) {
  // Sized first: numpy.float64 is also a Python float.
  if (add_sized(sink, value, parameter)) return;
  if (!PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr()) && !PyComplex_Check(value.ptr())) {
    detail::refuse_type("%R is not a tensor, a number, a sized scalar or bytes", value.ptr());
  }
  add_number(sink, value, parameter);
}

}  // namespace tenure::python
