/// What is particular to CuPy. Part of <tenure/python.hpp>, and idle unless the program has
/// imported it.
///
/// CuPy's pool has no `record_stream`, so its arrays are always held. `__dlpack__` wants the
/// consumer's stream, but a stream whose handle is out cannot batch. So Tenure asks CuPy for no
/// ordering, and waits for CuPy's current stream itself.
#pragma once

#include "tenure/python/streams.hpp"
#include "tenure/python/weak_map.hpp"

namespace tenure::python::detail::cupy {

/// What each import calls, looked up once.
struct Library {
  Object cuda = get(loaded_module("cupy"), "cuda");
  Object get_current_stream = get(cuda.get(), "get_current_stream");
  Object pooled_memory = get(get(cuda.get(), "memory").get(), "PooledMemory");
  Object ptr = checked(PyUnicode_InternFromString("ptr"));
};

/// CuPy's object for its current stream on a device.
inline Object current_stream_object(int ordinal) {
  return invoke(the<Library>().get_current_stream.get(),
                to_object(static_cast<std::size_t>(ordinal)).get());
}

inline std::uintptr_t number_of(PyObject* stream) {
  return std::max(to_number(checked(PyObject_GetAttr(stream, the<Library>().ptr.get()))),
                  legacy_stream);
}

inline Writer current_writer(int ordinal) {
  return {number_of(current_stream_object(ordinal).get()), ordinal};
}

/// CuPy's current stream on a device. CuPy's object keeps its handle valid, so the driver is asked
/// only once for each.
inline Stream current_stream(int ordinal) {
  const Object object = current_stream_object(ordinal);
  auto& known = the<WeakMap<Stream>>();
  // The default stream has one object for all devices.
  if (const Stream* stream = known.find(object.get());
      stream != nullptr && stream->device().place().ordinal == ordinal) {
    return *stream;
  }
  Stream stream = borrow(Device::cuda(ordinal), number_of(object.get()));
  if (is_identified(stream)) known.set(object.get(), stream);
  return stream;
}

/// An array that has been imported. Asking CuPy costs more than a batched launch, and a program
/// passes the same arrays at every step, so the import is kept while the array lives. The import
/// holds the array's memory, and not the array.
struct Import {
  /// Empty unless `array` has been imported. Of all that describes an array, a program can change
  /// only the shape, and then not the bytes that the array spans.
  [[nodiscard]] static Tensor find(PyObject* array, bool needs_shape) {
    const Import* known = the<WeakMap<Import>>().find(array);
    Tensor tensor = known != nullptr ? known->tensor : Tensor();
    if (tensor && needs_shape && tensor.shape() != to_dims(get(array, "shape").get())) tensor = {};
    return tensor;
  }

  /// Caches the import of `array`, if that is safe, and returns the tensor to use.
  static Tensor remember(PyObject* array, const Tensor& imported) {
    const Library& cupy = the<Library>();
    Object memory = get(array, "data");
    // Other memory has an owner, which may hold the array. Caching its import would then make a
    // cycle that is never freed.
    if (type_of(get(memory.get(), "mem").get()) != cupy.pooled_memory.get()) return imported;
    const OwnOptions options{.memory = imported.owner()->memory_range()};
    Tensor tensor =
        with_owner(imported, own(Reference(std::move(memory)), options), imported.place());
    the<WeakMap<Import>>().set(array, {tensor});
    return tensor;
  }

  Tensor tensor;
};

/// The stream that CuPy queues its work on now, on its current device.
inline Writer current_writer() {
  return current_writer(
      static_cast<int>(to_number(invoke_method(the<Library>().cuda.get(), "get_device_id"))));
}

/// CuPy's pinned arrays are NumPy's, over memory of its own. If `array` is one, gives CuPy's
/// current stream, which may be writing it.
inline std::optional<Writer> writer_if_pinned(PyObject* array) {
  static PyObject* const base_name = PyUnicode_InternFromString("base");
  Object base = checked(PyObject_GetAttr(array, base_name));
  PyObject* cuda = base.get() != Py_None ? loaded_module("cupy.cuda") : nullptr;
  if (cuda == nullptr) return {};
  const Object pinned = get(cuda, "PinnedMemoryPointer");
  while (base && PyObject_IsInstance(base.get(), pinned.get()) != 1) {
    base = attribute(base.get(), PyMemoryView_Check(base.get()) ? "obj" : "base");
  }
  if (!base) return {};
  return current_writer();
}

/// CuPy names its current stream when it imports, but its array does not keep that stream alive.
/// The result holds CuPy's current stream if that has this number, and is otherwise empty.
inline Handle hold_stream(std::uintptr_t number) {
  if (number <= per_thread_stream || loaded_module("cupy.cuda") == nullptr) return {};
  Object stream = invoke(the<Library>().get_current_stream.get());
  if (number_of(stream.get()) != number) return {};
  return own(Reference(std::move(stream)));
}

}  // namespace tenure::python::detail::cupy
