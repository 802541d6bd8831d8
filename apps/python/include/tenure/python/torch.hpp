/// What is particular to PyTorch. Part of <tenure/python.hpp>, and idle unless the program has
/// imported it.
#pragma once

#include "tenure/python/streams.hpp"
#include "tenure/python/torch_internals.hpp"
#include "tenure/python/torch_resize.hpp"
#include "tenure/python/weak_map.hpp"

namespace tenure::python::detail::torch {

/// Throws `Unavailable` if PyTorch is older than any that Tenure is tested with.
inline std::pair<int, int> supported_version(PyObject* module) {
  const std::string version = to_text(get(module, "__version__").get());
  const char* const end = version.data() + version.size();
  std::pair<int, int> number;
  const char* dot = std::from_chars(version.data(), end, number.first).ptr;
  if (dot != end) std::from_chars(dot + 1, end, number.second);
  if (number >= std::pair(2, 4)) return number;
  throw Unavailable("use a PyTorch tensor: this is PyTorch " + version +
                    ", but Tenure needs 2.4 or later; upgrade PyTorch");
}

/// What each import calls, looked up once.
struct Library {
  Library() { wrap_replacing_methods(storage.get()); }

  Object module{Py_NewRef(loaded_module("torch"))};
  std::pair<int, int> version = supported_version(module.get());
  Object native = get(module.get(), "_C");
  Object cuda = get(module.get(), "cuda");
  Object tensor = get(module.get(), "Tensor");
  Object parameter = get(get(module.get(), "nn").get(), "Parameter");
  Object is_neg = get(tensor.get(), "is_neg");
  Object is_conj = get(tensor.get(), "is_conj");
  Object is_pinned = get(tensor.get(), "is_pinned");
  Object untyped_storage = get(tensor.get(), "untyped_storage");
  Object storage = get(module.get(), "UntypedStorage");
  Object data_ptr = get(storage.get(), "data_ptr");
  Object nbytes = get(storage.get(), "nbytes");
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

/// Null if this PyTorch is not as Tenure expects, which gives one warning. The check is made once,
/// on the first `tensor` that has a storage.
inline const Internals* internals_of(PyObject* tensor) {
  static const Internals* verified = nullptr;
  static bool is_checked = false;
  if (is_checked) return verified;
  const Directly directly(tensor);
  const Object storage(call(PyObject_CallFunctionObjArgs, the<Library>().untyped_storage.get(),
                            tensor, static_cast<PyObject*>(nullptr)));
  if (!storage) {
    PyErr_Clear();
    return nullptr;
  }
  auto found = std::make_unique<Internals>();
  const char* surprise = found->check(tensor, storage.get());
  if (std::exchange(is_checked, true)) return verified;  // Another thread was quicker.
  if (surprise == nullptr) return verified = found.release();
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                       "Tenure does not know this PyTorch's %s. Launches will hold each tensor "
                       "until they have run, which is safe, but slower and takes more memory",
                       surprise) != 0) {
    throw PythonError();
  }
  return nullptr;
}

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

/// Whether a storage has all the elements of a tensor. PyTorch's strides are never negative.
inline bool holds(const void* storage, std::size_t bytes, const void* data,
                  const Layout& layout) noexcept {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(storage);
  return storage != nullptr && offset <= bytes && layout.span_bytes() <= bytes - offset;
}

/// The storage of `object`, which was imported as `tensor`. Throws if DLPack's description leaves
/// something out, such as a negative bit, or if the storage lacks some of the elements.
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
  const std::size_t bytes = to_number(invoke(torch.nbytes.get(), storage.get()));
  if (!holds(PyLong_AsVoidPtr(address.get()), bytes, tensor.data(), tensor.layout())) {
    refuse("its storage does not hold all its elements; it is fake, or has been resized");
  }
  return storage;
}

/// The owner by which the race check identifies a storage, for as long as the storage lives.
struct Anchor {
  static Handle of(PyObject* storage) {
    if (const Anchor* known = the<WeakMap<Anchor>>().find(storage)) return known->handle;
    Handle handle = own(0);
    the<WeakMap<Anchor>>().set(storage, {handle});
    return handle;
  }

  Handle handle;
};

/// An owner of a storage's memory. Its anchor lets the race check recognise the storage in a later
/// command.
class AnchoredOwner : public Owner, public tenure::detail::Anchored {
 protected:
  AnchoredOwner(Kind kind, Handle origin, PyObject* storage) : Owner(kind, std::move(origin)) {
    if (tenure::detail::checking) anchor = Anchor::of(storage);
  }

 private:
  void for_each_owner(const Visitor& visit) const final {
    if (anchor) visit(*anchor.owner());
  }
};

/// PyTorch's export holds the tensor, whose storage `module.half()` or `p.data = other` replaces.
/// This holds the storage's memory as well.
class Storage final : public AnchoredOwner {
 public:
  Storage(Handle import, PyObject* object, const Object& storage)
      : AnchoredOwner(storage_kind(), std::move(import), storage.get()),
        tensor_(Object(Py_NewRef(object))),
        hold_(Object(Py_NewRef(storage.get()))) {
    tenure::detail::stay_out_of_routes(*this);
  }

  /// The tensor of PyTorch's that `owner` is the import of, or null.
  [[nodiscard]] static PyObject* tensor_of(const Owner* owner) noexcept {
    // Unlike a type, a kind is one object in every extension module.
    const bool is_import = owner != nullptr && owner->kind() == storage_kind();
    return is_import ? static_cast<const Storage*>(owner)->tensor_.get() : nullptr;
  }

  void* native() override { return origin()->native(); }
  [[nodiscard]] MemoryRange memory_range() const noexcept override {
    return origin()->memory_range();
  }

 private:
  static Kind storage_kind() {
    static const Kind kind("torch.storage");
    return kind;
  }

  Reference tensor_;
  Hold hold_;
};

/// Tells autograd that one of PyTorch's tensors has been written. An inference tensor has no
/// version to raise.
inline void note_write(PyObject* object) {
  if (const Internals* internals = internals_of(object)) {
    const NativeTensor& tensor = internals->tensor(object);
    if (!internals->is_inference(tensor)) internals->bump_version(tensor);
    return;
  }
  const Directly directly(object);
  if (is_true(invoke_method(object, "is_inference"))) return;
  const Object graph = get(get(the<Library>().module.get(), "autograd").get(), "graph");
  invoke_method(graph.get(), "increment_version", object);
}

/// If `object` is pinned, gives the stream that may be writing it.
inline std::optional<Writer> writer_if_pinned(PyObject* object) {
  const Library& torch = the<Library>();
  if (is_true(invoke_method(torch.cuda.get(), "is_initialized"))) {
    if (!is_true(invoke(torch.is_pinned.get(), object))) return {};
    const Object stream = invoke_method(torch.cuda.get(), "current_stream");
    return Writer{std::max(to_number(get(stream.get(), "cuda_stream")), legacy_stream),
                  static_cast<int>(to_number(get(stream.get(), "device_index")))};
  }
  // Pinning starts CUDA behind the back of `torch.cuda`. Older versions would start CUDA to answer,
  // and a child that was forked afterwards could not use a GPU.
  if (torch.version < std::pair(2, 7)) return {};
  try {
    return is_true(invoke(torch.is_pinned.get(), object)) ? std::optional(Writer()) : std::nullopt;
  } catch (const PythonError&) {
    return {};  // This is a forked child, such as a data loader's, where CUDA may not be asked.
  }
}

/// A `torch.Stream` of a GPU as a `torch.cuda.Stream`, which has a handle. Any other object is
/// returned as it is.
inline Object as_cuda_stream(PyObject* object) {
  PyObject* module = loaded_module("torch");
  if (type_of(object) != get(module, "Stream").get() ||
      to_text(get(get(object, "device").get(), "type").get()) != "cuda") {
    return Object(Py_NewRef(object));
  }
  const Object keywords = checked(PyDict_New());
  for (const char* field : {"stream_id", "device_index", "device_type"}) {
    if (PyDict_SetItemString(keywords.get(), field, get(object, field).get()) != 0)
      throw PythonError();
  }
  const Object type = get(get(module, "cuda").get(), "Stream");
  return checked(call(PyObject_Call, type.get(), checked(PyTuple_New(0)).get(), keywords.get()));
}

/// Whether it is `torch.from_dlpack` that has called into Tenure.
inline bool is_importing() {
  PyObject* module = loaded_module("torch.utils.dlpack");
  return module != nullptr && PyEval_GetGlobals() == PyModule_GetDict(module);
}

}  // namespace tenure::python::detail::torch
