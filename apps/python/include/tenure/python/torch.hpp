/// What is particular to PyTorch. Part of <tenure/python.hpp>, and idle unless the program has
/// imported it. docs/design-notes.md has the reasons.
#pragma once

#include "tenure/python/streams.hpp"
#include "tenure/python/torch_resize.hpp"

namespace tenure::python::detail::torch {

/// Whether `type` is PyTorch's tensor, or derives from it.
inline bool is_tensor_type(PyObject* type) {
  PyObject* module = loaded_module("torch");
  const Object tensor = module != nullptr ? attribute(module, "Tensor") : nullptr;
  return tensor && PyType_Check(tensor.get()) &&
         PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type),
                          reinterpret_cast<PyTypeObject*>(tensor.get())) != 0;
}

/// The module `torch`. Throws `Unavailable` if it is older than any that Tenure is tested with.
inline Object supported_module() {
  Object module(Py_NewRef(loaded_module("torch")));
  const std::string version = to_text(get(module.get(), "__version__").get());
  const char* const end = version.data() + version.size();
  std::pair<int, int> number;
  const char* dot = std::from_chars(version.data(), end, number.first).ptr;
  if (dot != end) std::from_chars(dot + 1, end, number.second);
  if (number >= std::pair(2, 4)) return module;
  throw Unavailable("use a PyTorch tensor: this is PyTorch " + version +
                    ", but Tenure needs 2.4 or later; upgrade PyTorch");
}

/// What each import calls, looked up once.
struct Library {
  Library() { wrap_replacing_methods(storage.get()); }

  Object module = supported_module();
  Object native = get(module.get(), "_C");
  Object cuda = get(module.get(), "cuda");
  Object tensor = get(module.get(), "Tensor");
  Object parameter = get(get(module.get(), "nn").get(), "Parameter");
  Object is_neg = get(tensor.get(), "is_neg");
  Object is_conj = get(tensor.get(), "is_conj");
  Object is_pinned = get(tensor.get(), "is_pinned");
  Object record_stream = get(tensor.get(), "record_stream");
  Object untyped_storage = get(tensor.get(), "untyped_storage");
  Object storage = get(module.get(), "UntypedStorage");
  Object data_ptr = get(storage.get(), "data_ptr");
  Object nbytes = get(storage.get(), "nbytes");
  Object resizable = get(storage.get(), "resizable");
};

/// While it lasts, a subclass cannot intercept calls on its tensor.
class Directly {
 public:
  explicit Directly(PyObject* object) {
    const Library& torch = the<Library>();
    if (type_of(object) == torch.tensor.get() || type_of(object) == torch.parameter.get()) return;
    guard_ = invoke_method(torch.native.get(), "DisableTorchFunctionSubclass");
    invoke_method(guard_.get(), "__enter__");
  }
  Directly(const Directly&) = delete;
  Directly& operator=(const Directly&) = delete;
  ~Directly() {
    if (guard_) Py_DecRef(PyObject_CallMethod(guard_.get(), "__exit__", nullptr));
  }

 private:
  Object guard_;
};

[[noreturn]] inline void refuse(const char* cause) {
  PyErr_Format(PyExc_BufferError, "import a PyTorch tensor: %s", cause);
  throw PythonError();
}

/// PyTorch has refused to export `object`, for a cause that it seldom names. Adds the cause as a
/// note to the exception that is set.
inline void explain_refusal(PyObject* object) {
  const Object raised(PyErr_GetRaisedException());
  const Directly directly(object);
  const auto has = [object](const char* name) { return is_true(get(object, name)); };
  // Older versions refuse what newer ones export.
  const auto says = [message = to_text(raised.get())](const char* words) {
    return message.find(words) != std::string::npos;
  };
  const char* cause = "it has no storage of its own; call Tenure from inside a custom_op";
  if (has("is_nested")) {
    cause = "it is nested; pass its values(), or the tensors of unbind()";
  } else if (get(object, "layout") != get(the<Library>().module.get(), "strided")) {
    cause = "its layout is not strided; pass its to_dense(), or its parts";
  } else if (has("is_quantized")) {
    cause = "it is quantized; pass its int_repr() or dequantize()";
  } else if (has("is_meta")) {
    cause = "it is on the meta device, which has no memory";
  } else if (says("out of bounds for storage")) {
    cause = "its storage does not hold all its elements; it has been resized";
  } else if (says("supported by dlpack")) {
    cause = "this PyTorch cannot export its dtype; pass its view(torch.uint8)";
  }
  checked(PyObject_CallMethod(raised.get(), "add_note", "N",
                              PyUnicode_FromFormat("Tenure cannot import it: %s", cause)));
  PyErr_SetRaisedException(Py_NewRef(raised.get()));
}

/// The storage of `object`, which was imported as `tensor`. Throws if that is not the whole truth
/// about it.
inline Object checked_storage(PyObject* object, const Tensor& tensor) {
  const Library& torch = the<Library>();
  if (is_true(invoke(torch.is_neg.get(), object))) {
    refuse("its negative bit is set, as in z.conj().imag; pass its resolve_neg()");
  }
  if (tensor.dtype().code == DType::Code::complex && is_true(invoke(torch.is_conj.get(), object))) {
    refuse("its conjugate bit is set; pass its resolve_conj()");
  }
  Object storage = invoke(torch.untyped_storage.get(), object);
  const Object address(call(PyObject_CallFunctionObjArgs, torch.data_ptr.get(), storage.get(),
                            static_cast<PyObject*>(nullptr)));
  if (!address) {
    PyErr_Clear();
    refuse("it wraps other tensors, and has no storage of its own; pass one of those");
  }
  // PyTorch's strides are never negative.
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(tensor.data()) - to_number(address);
  const std::size_t bytes = to_number(invoke(torch.nbytes.get(), storage.get()));
  if (offset == reinterpret_cast<std::uintptr_t>(tensor.data()) || offset > bytes ||
      tensor.layout().span_bytes() > bytes - offset) {
    refuse("its storage does not hold all its elements; it is fake, or has been resized");
  }
  return storage;
}

/// What the race check knows each storage by, for as long as that lives.
class Anchors {
 public:
  Handle of(PyObject* storage) {
    if (const auto known = anchors_.find(storage); known != anchors_.end())
      return known->second.anchor;
    static PyMethodDef gone{"forget_storage",
                            [](PyObject* address, PyObject* /*reference*/) {
                              const auto entry =
                                  the<Anchors>().anchors_.extract(PyLong_AsVoidPtr(address));
                              return Py_NewRef(Py_None);
                            },
                            METH_O, nullptr};
    const Object callback =
        checked(PyCFunction_New(&gone, checked(PyLong_FromVoidPtr(storage)).get()));
    Entry entry{own(0), checked(PyWeakref_NewRef(storage, callback.get()))};
    return anchors_.try_emplace(storage, std::move(entry)).first->second.anchor;
  }

 private:
  struct Entry {
    Handle anchor;
    Object weak_reference;
  };

  std::map<const void*, Entry> anchors_;
};

/// PyTorch's export holds the tensor, whose storage `module.half()` or `p.data = other` replaces.
/// This holds the storage's memory as well.
class Storage final : public Owner, public tenure::detail::Anchored {
 public:
  Storage(Handle import, PyObject* object, const Object& storage)
      : Owner(storage_kind(), std::move(import)),
        tensor(Object(Py_NewRef(object))),
        hold_(Object(Py_NewRef(storage.get()))) {
    stay_out_of_routes();
    if (tenure::detail::checking) anchor = the<Anchors>().of(storage.get());
  }

  void* native() override { return origin()->native(); }
  [[nodiscard]] MemoryRange memory_range() const noexcept override {
    return origin()->memory_range();
  }

  const Reference tensor;

 private:
  void for_each_owner(const Visitor& visit) const override {
    if (anchor) visit(*anchor.owner());
  }

  static Kind storage_kind() {
    static const Kind kind("torch.storage");
    return kind;
  }

  Hold hold_;
};

/// Tells autograd that one of PyTorch's tensors has been written.
inline void note_write(PyObject* object) {
  const Object graph = get(get(the<Library>().module.get(), "autograd").get(), "graph");
  try {
    invoke_method(graph.get(), "increment_version", object);
  } catch (const PythonError&) {
    // An inference tensor has no version, which older versions of PyTorch take for an error.
    if (!is_true(invoke_method(object, "is_inference"))) throw;
  }
}

/// The same if `view` was imported from one.
inline void note_write(const Tensor& view) {
  if (const auto* held = dynamic_cast<const Storage*>(view.owner())) note_write(held->tensor.get());
}

/// Whether it is `torch.from_dlpack` that has called into Tenure.
inline bool is_importing() {
  PyObject* module = loaded_module("torch.utils.dlpack");
  return module != nullptr && PyEval_GetGlobals() == PyModule_GetDict(module);
}

}  // namespace tenure::python::detail::torch
