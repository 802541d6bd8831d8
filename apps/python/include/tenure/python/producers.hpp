/// DLPack's two ways to get a tensor: the C exchange table, and `__dlpack__`. Part of
/// <tenure/python.hpp>.
#pragma once

#include "tenure/python/torch_table.hpp"

namespace tenure::python::detail {

/// What a type offers.
struct Producer {
  PyObject* type = nullptr;
  const DLPackExchangeAPI* table = nullptr;
  bool has_method = false;
  /// Its `__dlpack__`, if that cannot be replaced and so needs no look-up. The type holds it.
  PyObject* fixed_method = nullptr;
  bool is_torch = false;
  bool is_numpy = false;
};

struct Producers {
  Producers() { (void)state(); }

  Object dlpack = checked(PyUnicode_InternFromString("__dlpack__"));
  Object dlpack_device = checked(PyUnicode_InternFromString("__dlpack_device__"));
  Object version = checked(Py_BuildValue("ii", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  Object stream_keyword = checked(Py_BuildValue("(N)", PyUnicode_InternFromString("stream")));
  Object version_keyword = checked(Py_BuildValue("(N)", PyUnicode_InternFromString("max_version")));
  Object both_keywords = checked(Py_BuildValue("NN", PyUnicode_InternFromString("max_version"),
                                               PyUnicode_InternFromString("stream")));
  std::array<Producer, 16> producers{};
  std::size_t next_producer = 0;
};

inline const DLPackExchangeAPI* find_table(PyObject* type) {
  const Object capsule = attribute(type, "__dlpack_c_exchange_api__");
  if (!capsule || PyCapsule_IsValid(capsule.get(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

inline Producer learn_producer(PyObject* type) {
  const Object method = attribute(type, "__dlpack__");
  const bool fixed =
      method && Py_TYPE(method.get()) == &PyMethodDescr_Type &&
      (PyType_GetFlags(reinterpret_cast<PyTypeObject*>(type)) & Py_TPFLAGS_IMMUTABLETYPE) != 0;
  PyObject* numpy = loaded_module("numpy");
  const bool is_torch = torch::is_tensor_type(type);
  if (is_torch) (void)the<torch::Library>();  // It refuses a version that is too old.
  const DLPackExchangeAPI* table = find_table(type);
  const Producer found{.type = type,
                       .table = table == nullptr && is_torch ? &torch::substitute_table : table,
                       .has_method = method != nullptr,
                       .fixed_method = fixed ? method.get() : nullptr,
                       .is_torch = is_torch,
                       .is_numpy = numpy != nullptr && attribute(numpy, "ndarray").get() == type};
  auto& known = the<Producers>();
  Py_INCREF(type);  // So that no other type gets its address.
  Py_DecRef(
      std::exchange(known.producers[known.next_producer++ % known.producers.size()], found).type);
  return found;
}

inline Producer producer_of(PyObject* object) {
  for (const Producer& producer : the<Producers>().producers) {
    if (producer.type == type_of(object)) return producer;
  }
  return learn_producer(type_of(object));
}

inline const DLPackExchangeAPI& table_of(PyObject* object, const char* refusal) {
  const DLPackExchangeAPI* table = producer_of(object).table;
  if (table == nullptr) refuse_type(refusal, object);
  return *table;
}

inline DLDevice device_of(Place place) noexcept {
  constexpr std::array types{kDLCPU, kDLCUDAHost, kDLCUDA, kDLCUDAManaged};
  return {types[static_cast<std::size_t>(place.space)],
          place.space == Space::cuda ? place.ordinal : 0};
}

inline std::uintptr_t work_stream(const DLPackExchangeAPI& table, int ordinal) {
  void* stream = nullptr;
  if (table.current_work_stream(kDLCUDA, ordinal, &stream) != 0) throw PythonError();
  return number_of(stream);
}

inline Tensor consume(PyObject* capsule) {
  if (void* managed = PyCapsule_GetPointer(capsule, "dltensor_versioned")) {
    PyCapsule_SetName(capsule, "used_dltensor_versioned");
    return from_dlpack(static_cast<DLManagedTensorVersioned*>(managed));
  }
  PyErr_Clear();
  if (void* managed = PyCapsule_GetPointer(capsule, "dltensor")) {
    PyCapsule_SetName(capsule, "used_dltensor");
    return from_dlpack(static_cast<DLManagedTensor*>(managed));
  }
  PyErr_Clear();
  refuse_type("import a tensor: %R is neither a DLPack producer nor an unused DLPack capsule",
              capsule);
}

/// The stream to name to `object`, or zero to leave it the default.
inline std::uintptr_t stream_to_name(PyObject* object, const Stream& consumer) {
  if (number_of(consumer) <= legacy_stream) return 0;
  // The producer would make it wait for work outside the capture, which is illegal.
  if (!backend::Handles::get(consumer, "import a tensor").is_borrowed() &&
      capture_of(consumer) != 0) {
    return 0;
  }
  const Object device =
      checked(call(PyObject_CallMethodObjArgs, object, the<Producers>().dlpack_device.get(),
                   static_cast<PyObject*>(nullptr)));
  int type = 0;
  int id = 0;
  if (PyArg_Parse(device.get(), "(ii):__dlpack_device__", &type, &id) == 0) throw PythonError();
  // Managed memory names no GPU of its own.
  const Place place = consumer.device().place();
  if (type == kDLCUDA ? id != place.ordinal : type != kDLCUDAManaged) {
    return 0;
  }
  return without_gil([&] { return consumer.native<std::uintptr_t>(); });
}

/// `named` is the stream to pass, or zero for the default one. That is passed as None, since
/// PyTorch takes a missing stream to mean that it need order nothing.
inline Object call_method(PyObject* object, const Producer& library, std::uintptr_t named) {
  const auto& known = the<Producers>();
  const Object stream = named != 0 ? to_object(named) : Object(Py_NewRef(Py_None));
  const auto ask = [&](const Object& keywords, auto*... values) {
    const std::array<PyObject*, 1 + sizeof...(values)> arguments{object, values...};
    return library.fixed_method != nullptr ? call(PyObject_Vectorcall, library.fixed_method,
                                                  arguments.data(), 1, keywords.get())
                                           : call(PyObject_VectorcallMethod, known.dlpack.get(),
                                                  arguments.data(), 1, keywords.get());
  };
  if (library.is_numpy) {  // It has no streams, and reads a keyword in a tenth of an import's time.
    if (PyObject* capsule = ask(known.version_keyword, known.version.get())) return Object(capsule);
    PyErr_Clear();
  }
  PyObject* capsule = ask(known.both_keywords, known.version.get(), stream.get());
  const auto refused_keyword = [&capsule] {
    if (capsule != nullptr || PyErr_ExceptionMatches(PyExc_TypeError) == 0) return false;
    PyErr_Clear();
    return true;
  };
  // A producer from before DLPack 1.0 knows no `max_version`, and one for the host may know no
  // `stream`.
  if (named == 0 && refused_keyword()) capsule = ask(known.version_keyword, known.version.get());
  if (refused_keyword()) capsule = ask(known.stream_keyword, stream.get());
  if (named == 0 && refused_keyword()) capsule = ask(nullptr);
  return checked(capsule);
}

/// Where imports come from. One of these may serve all the tensors of one call.
struct Provenance {
  /// Of the latest import.
  Writer writer;
  /// Set if `writer` is this table's answer for that device, and need not be asked for again.
  const DLPackExchangeAPI* table = nullptr;
};

/// What `object` says of itself through DLPack, with no fence.
inline Tensor ask_for_tensor(PyObject* object, const Producer& library, const Stream& consumer,
                             Provenance& from) {
  if (library.table != nullptr) {
    DLManagedTensorVersioned* managed = nullptr;
    if (call(library.table->managed_tensor_from_py_object_no_sync, object, &managed) != 0) {
      if (library.is_torch) torch::explain_refusal(object);
      throw PythonError();
    }
    Tensor tensor = from_dlpack(managed);
    const Place place = tensor.place();
    if (!has_streams(place)) {
      from = {};
    } else if (from.table != library.table || from.writer.ordinal != place.ordinal) {
      from = {{work_stream(*library.table, place.ordinal), place.ordinal}, library.table};
    }
    return tensor;
  }
  from = {};
  if (!library.has_method) return consume(object);
  const std::uintptr_t named = consumer ? stream_to_name(object, consumer) : 0;
  Tensor tensor = consume(call_method(object, library, named).get());
  if (has_streams(tensor.place())) {
    from.writer = {std::max(named, legacy_stream), tensor.place().ordinal};
  }
  return tensor;
}

}  // namespace tenure::python::detail
