/// Importing through `__cuda_array_interface__`, for producers such as Numba that have no DLPack.
/// Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/streams.hpp"

namespace tenure::python::detail {

inline constexpr char array_interface_name[] = "__cuda_array_interface__";

/// The letters of a `typestr`, such as the "f" of "<f4".
inline constexpr std::array<std::pair<char, DType::Code>, 5> typestr_letters{
    {{'i', DType::Code::signed_integer},
     {'u', DType::Code::unsigned_integer},
     {'f', DType::Code::floating},
     {'c', DType::Code::complex},
     {'b', DType::Code::boolean}}};

/// One object's description of itself.
class ArrayInterface {
 public:
  explicit ArrayInterface(PyObject* object)
      : object_(object), fields_(get(object, array_interface_name)) {
    if (!PyDict_Check(fields_.get())) refuse("it is not a dict");
    if (optional("mask") != nullptr) refuse("it has a mask; pass the data and the mask apart");
  }

  /// The tensor, which holds the object. `near` is any GPU, and gives an empty tensor its place.
  [[nodiscard]] Tensor tensor(const Device& near) const {
    unsigned long long address = 0;
    int read_only = 0;
    if (PyArg_Parse(required("data"), "(Kp):data", &address, &read_only) == 0) throw PythonError();
    auto* data = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
    Layout layout = this->layout();
    const Place place = layout.size() == 0 ? near.place() : without_gil([&] {
      return backend::Handles::gpu(near, "import a tensor").place_of(data);
    });
    if (place.space == Space::host) refuse("CUDA does not know the address of its data");
    const MemoryRange memory = tenure::detail::range_of(data, layout);
    return {own(Reference(Object(Py_NewRef(object_))), {.memory = memory}), data, std::move(layout),
            MemoryOptions{.place = place, .read_only = read_only != 0}};
  }

  /// The stream that may still be writing the data. Numba names none for its default stream.
  [[nodiscard]] std::uintptr_t stream() const {
    PyObject* number = optional("stream");
    return number != nullptr ? std::max(to_number(checked(PyNumber_Index(number))), legacy_stream)
                             : legacy_stream;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const {
    PyErr_Format(PyExc_BufferError, "import the %s of %R: %s", array_interface_name,
                 type_of(object_), cause.c_str());
    throw PythonError();
  }

  /// Null if the field is missing or None.
  [[nodiscard]] PyObject* optional(const char* name) const noexcept {
    PyObject* field = PyDict_GetItemString(fields_.get(), name);
    return field != Py_None ? field : nullptr;
  }

  [[nodiscard]] PyObject* required(const char* name) const {
    if (PyObject* field = optional(name)) return field;
    refuse(std::string("it has no '") + name + "'");
  }

  [[nodiscard]] DType dtype() const {
    const std::string typestr = to_text(required("typestr"));
    if (typestr.starts_with('>')) refuse("its elements are big-endian");
    for (const auto [letter, code] : typestr_letters) {
      for (const int bytes : {1, 2, 4, 8, 16}) {
        if (typestr.size() > 2 && typestr.substr(1) == letter + std::to_string(bytes))
          return {.code = code, .bits = static_cast<std::uint8_t>(8 * bytes)};
      }
    }
    refuse("its typestr, '" + typestr + "', is not a number's; view it as one");
  }

  [[nodiscard]] Layout layout() const {
    const DType type = dtype();
    Dims shape = to_dims(required("shape"));
    PyObject* given = optional("strides");
    if (given == nullptr) return {std::move(shape), type};
    Dims strides = to_dims(given);
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] % (type.bits / 8) != 0) refuse("a stride is no whole number of elements");
      strides[axis] /= type.bits / 8;
    }
    return {std::move(shape), std::move(strides), type};
  }

  PyObject* object_;
  Object fields_;
};

}  // namespace tenure::python::detail
