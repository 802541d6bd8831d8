/// DLPack's C exchange table for PyTorch before 2.10, which has none of its own. `__dlpack__` would
/// not do: it does not name the current stream, and refuses a tensor that requires grad. Part of
/// <tenure/python.hpp>.
#pragma once

#include "tenure/python/torch.hpp"

namespace tenure::python::detail::torch {

/// The same tensor in DLPack's other struct. The result owns `inner`, and so does a failure.
template <class Outer, class Inner>
Outer* repackage(Inner* inner) {
  auto* outer = new (std::nothrow) Outer{};
  if (outer == nullptr) {
    inner->deleter(inner);
    PyErr_NoMemory();
    throw PythonError();
  }
  outer->dl_tensor = inner->dl_tensor;
  outer->manager_ctx = inner;
  outer->deleter = [](Outer* self) {
    auto* held = static_cast<Inner*>(self->manager_ctx);
    delete self;
    held->deleter(held);
  };
  return outer;
}

inline DLManagedTensorVersioned* export_object(PyObject* object) {
  const Object capsule = invoke_method(the<Library>().native.get(), "_to_dlpack", object);
  void* legacy = PyCapsule_GetPointer(capsule.get(), "dltensor");
  if (legacy == nullptr) throw PythonError();
  PyCapsule_SetName(capsule.get(), "used_dltensor");
  auto* managed = repackage<DLManagedTensorVersioned>(static_cast<DLManagedTensor*>(legacy));
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}

inline PyObject* import_managed(DLManagedTensorVersioned* managed) {
  auto* legacy = repackage<DLManagedTensor>(managed);
  PyObject* capsule = PyCapsule_New(legacy, "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor") == 0) return;  // PyTorch has taken it.
    auto* unused = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, "dltensor"));
    unused->deleter(unused);
  });
  if (capsule == nullptr) legacy->deleter(legacy);
  const Object owned = checked(capsule);
  return invoke_method(the<Library>().native.get(), "_from_dlpack", capsule).release();
}

inline DLManagedTensorVersioned* allocate_like(const DLTensor& prototype) {
  PyObject* module = the<Library>().module.get();
  const DType dtype{.code = static_cast<DType::Code>(prototype.dtype.code),
                    .bits = prototype.dtype.bits,
                    .lanes = prototype.dtype.lanes};
  const std::string device = prototype.device.device_type == kDLCUDA
                                 ? "cuda:" + std::to_string(prototype.device.device_id)
                                 : "cpu";
  const Object shape = checked(PyTuple_New(prototype.ndim));
  for (int axis = 0; axis < prototype.ndim; ++axis) {
    PyTuple_SetItem(shape.get(), axis, to_object(prototype.shape[axis]).release());
  }
  const Object keywords = checked(Py_BuildValue(
      "{sOss}", "dtype", get(module, to_string(dtype).c_str()).get(), "device", device.c_str()));
  const Object made = checked(call(PyObject_Call, get(module, "empty").get(),
                                   checked(PyTuple_Pack(1, shape.get())).get(), keywords.get()));
  return export_object(made.get());
}

inline void* current_stream_handle(int ordinal) {
  if (!attribute(the<Library>().native.get(), "_cuda_getCurrentRawStream")) return nullptr;
  const Object number = invoke_method(the<Library>().native.get(), "_cuda_getCurrentRawStream",
                                      to_object(static_cast<std::size_t>(ordinal)).get());
  return PyLong_AsVoidPtr(number.get());
}

/// Only Tenure calls it, and always with the GIL held.
inline constexpr DLPackExchangeAPI substitute_table{
    .header = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, .prev_api = nullptr},
    .managed_tensor_allocator =
        [](DLTensor* prototype, DLManagedTensorVersioned** out, void* /*context*/,
           void (* /*set_error*/)(void*, const char*, const char*)) {
          return status_of([&] { *out = allocate_like(*prototype); });
        },
    .managed_tensor_from_py_object_no_sync =
        [](void* object, DLManagedTensorVersioned** out) {
          return status_of([&] { *out = export_object(static_cast<PyObject*>(object)); });
        },
    .managed_tensor_to_py_object_no_sync =
        [](DLManagedTensorVersioned* managed, void** out) {
          return status_of([&] { *out = import_managed(managed); });
        },
    .dltensor_from_py_object_no_sync = nullptr,
    .current_work_stream =
        [](DLDeviceType /*type*/, std::int32_t ordinal, void** out) {
          return status_of([&] { *out = current_stream_handle(ordinal); });
        }};

}  // namespace tenure::python::detail::torch
