/// Python's numbers and bytes as values for a kernel. None is narrowed or guessed at silently.
#include "modules/support/binary_float.hpp"
// Last, since it imports.
#include "binding.hpp"

namespace tenure::python {
namespace {

using Code = DType::Code;

[[noreturn]] void refuse(nb::handle value, DType dtype, const char* cause) {
  throw UsageError(text("{} {} {}", nb::repr(value).c_str(), cause, to_string(dtype)));
}

template <class T>
void add_low_bytes(ValueSink& sink, const T& value, DType dtype) {
  static_assert(std::endian::native == std::endian::little);
  sink.take(std::as_bytes(std::span(&value, 1)).first(dtype.bits / 8), dtype);
}

void add_integer(ValueSink& sink, nb::handle value, DType dtype) {
  if (!PyLong_Check(value.ptr())) refuse(value, dtype, "is no integer, but the type is");
  const int spare = 64 - (dtype.code == Code::boolean ? 1 : dtype.bits);
  std::uint64_t bits = 0;
  bool fits = false;
  if (dtype.code == Code::signed_integer) {
    bits = static_cast<std::uint64_t>(PyLong_AsLongLong(value.ptr()));
    fits = static_cast<std::int64_t>(bits << spare) >> spare == static_cast<std::int64_t>(bits);
  } else {
    bits = PyLong_AsUnsignedLongLong(value.ptr());
    fits = bits << spare >> spare == bits;
  }
  if (!fits || (bits == ~std::uint64_t{0} && PyErr_Occurred() != nullptr)) {
    PyErr_Clear();
    refuse(value, dtype, "does not fit in");
  }
  add_low_bytes(sink, bits, dtype);
}

void add_floating(ValueSink& sink, nb::handle value, DType dtype) {
  const bool is_complex = PyComplex_Check(value.ptr());
  const bool wants_complex = dtype.code == Code::complex;
  if (is_complex && !wants_complex) refuse(value, dtype, "is complex, but the type is");
  const int width = wants_complex ? dtype.bits / 2 : dtype.bits;
  const auto part = [&](double number) {
    const auto bits = support::BinaryFloat(width, dtype.code == Code::bfloat).encode(number);
    if (!bits || (number == -1 && PyErr_Occurred() != nullptr)) {
      PyErr_Clear();
      refuse(value, dtype, "does not fit in");
    }
    return *bits;
  };
  std::array<std::uint64_t, 2> words{part(PyComplex_RealAsDouble(value.ptr()))};
  if (is_complex) words[width / 64] |= part(PyComplex_ImagAsDouble(value.ptr())) << (width % 64);
  add_low_bytes(sink, words, dtype);
}

void add_number(ValueSink& sink, nb::handle value, const Parameter* parameter) {
  if (parameter == nullptr) {
    throw UsageError(
        text("the Python number {} has no size, and the kernel's source is unknown; give it a "
             "signature, or pass a sized "
             "scalar such as numpy.float32(x)",
             nb::repr(value).c_str()));
  }
  if (parameter->form != Parameter::Form::value) {
    throw UsageError("a number is not memory; pass a tensor, None or tenure.unmanaged(address)");
  }
  const DType dtype = parameter->dtype;
  const int width = dtype.code == Code::complex ? dtype.bits / 2 : dtype.bits;
  const bool plain = dtype.lanes == 1 && std::has_single_bit(dtype.bits) && width <= 64;
  if (plain && width >= 8 &&
      (dtype.code <= Code::unsigned_integer || dtype.code == Code::boolean)) {
    add_integer(sink, value, dtype);
  } else if (plain && width >= 16 && dtype.code != Code::opaque) {
    add_floating(sink, value, dtype);
  } else {
    refuse(value, dtype, "must be given as bytes, for the type");
  }
}

/// From a format of the `struct` module. Unknown for a record.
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

/// False unless it is `bytes`, or a buffer of one item.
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
