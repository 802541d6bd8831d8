/// Tensors for other libraries: from their allocators, or over Tenure's memory. Part of
/// <tenure/python.hpp>.
#pragma once

#include "tenure/python/foreign_streams.hpp"

namespace tenure::python {
namespace detail {

/// Lets the deleter of one of Tenure's exports be called with the GIL held, as frameworks do.
template <class Managed>
Managed* for_python(Managed* managed) noexcept {
  using backend::Exported;
  static_cast<Exported*>(managed->manager_ctx)->around_fence = [](void (*fence)(Exported&),
                                                                  Exported& exported) {
    const bool has_gil = Py_IsInitialized() != 0 && PyThreadState_GetDict() != nullptr;
    has_gil ? without_gil([&] { fence(exported); }) : fence(exported);
  };
  return managed;
}

inline PyObject* wrap(const DLPackExchangeAPI& table, DLManagedTensorVersioned* managed) {
  void* object = nullptr;
  if (call(table.managed_tensor_to_py_object_no_sync, managed, &object) != 0) throw PythonError();
  return static_cast<PyObject*>(object);
}

/// For a library with no exchange table, whose module has NumPy's `empty_like`.
inline PyObject* empty_by_module(PyObject* like, const Dims& shape, DType dtype) {
  const Object path = checked(PyObject_GetAttrString(type_of(like), "__module__"));
  const Object parts = checked(PyObject_CallMethod(path.get(), "partition", "s", "."));
  const Object library = checked(PyImport_Import(PyTuple_GetItem(parts.get(), 0)));
  const Object function = attribute(library.get(), "empty_like");
  if (!function) refuse_type("empty_like: the library of %R offers no allocator", like);
  const Object extents = checked(PyTuple_New(static_cast<Py_ssize_t>(shape.size())));
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    PyTuple_SetItem(extents.get(), static_cast<Py_ssize_t>(axis),
                    checked(PyLong_FromLongLong(shape[axis])).release());
  }
  const Object keywords = checked(Py_BuildValue("{sssssO}", "dtype", to_string(dtype).c_str(),
                                                "order", "C", "shape", extents.get()));
  return checked(call(PyObject_Call, function.get(), checked(PyTuple_Pack(1, like)).get(),
                      keywords.get()))
      .release();
}

}  // namespace detail

/// Allocates an uninitialised, row-major tensor from the library of `like`, and returns a new
/// reference to it.
///
/// The result is on the device of `like`, and by default has its shape and dtype. The library needs
/// DLPack's C exchange table or an `empty_like` function, as PyTorch, CuPy and NumPy have.
///
/// @throws PythonError if `like` is no tensor, or its library has no allocator or no memory.
/// @throws UsageError if the shape is not valid.
inline PyObject* empty_like(PyObject* like, const std::optional<Dims>& shape = {},
                            std::optional<DType> dtype = {}) {
  detail::Provenance from;
  const Tensor model = detail::ask_for_tensor(like, detail::producer_of(like), {}, from);
  const Layout layout(shape.value_or(model.shape()), dtype.value_or(model.dtype()));
  const DType type = layout.dtype();
  const DLPackExchangeAPI* table = detail::producer_of(like).table;
  if (table == nullptr) return detail::empty_by_module(like, layout.shape(), type);

  Dims extents = layout.shape();
  DLTensor prototype{.data = nullptr,
                     .device = detail::device_of(model.place()),
                     .ndim = static_cast<std::int32_t>(extents.size()),
                     .dtype = {static_cast<std::uint8_t>(type.code), type.bits, type.lanes},
                     .shape = extents.data(),
                     .strides = nullptr,
                     .byte_offset = 0};
  const auto raise = [](void* /*context*/, const char* kind, const char* message) {
    const bool memory = std::strcmp(kind, "MemoryError") == 0;
    PyErr_Format(memory ? PyExc_MemoryError : PyExc_RuntimeError, "empty_like: %s", message);
  };
  DLManagedTensorVersioned* managed = nullptr;
  if (table->managed_tensor_allocator(&prototype, &managed, nullptr, raise) != 0) {
    throw PythonError();
  }
  return detail::wrap(*table, managed);
}

/// Hands `tensor` to the library of `like` without a copy, and returns a new reference to the
/// library's tensor.
///
/// That library's current stream waits for the work that has used the tensor so far. For host
/// memory, the caller waits.
///
/// @throws PythonError if the library is not PyTorch and has no DLPack C exchange table, or if it
///   refuses the tensor.
/// @throws UsageError if `tensor` is empty.
/// @throws DeviceError if the work that the caller waits for has failed.
inline PyObject* from_tensor(const Tensor& tensor, PyObject* like) {
  const detail::Producer producer = detail::producer_of(like);
  if (producer.table == nullptr)
    detail::refuse_type("export a tensor: %R has no DLPack exchange table", like);
  const Stream consumer = detail::has_streams(tensor.place())
                              ? detail::current_stream_of(producer, tensor.place().ordinal)
                              : Stream();
  return detail::wrap(*producer.table, without_gil([&] {
    if (!consumer) wait_until_unused(tensor);
    return detail::for_python(to_dlpack(tensor, {.consumer = consumer}));
  }));
}

}  // namespace tenure::python
