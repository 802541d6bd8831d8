/// The ways to ask an object for its tensor: DLPack's C exchange table, `__dlpack__`, and
/// `__cuda_array_interface__`. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/array_interface.hpp"
#include "tenure/python/cupy.hpp"
#include "tenure/python/torch_table.hpp"

namespace tenure::python::detail {

/// The frameworks that Tenure knows more of than their protocols say.
enum class Framework : std::uint8_t { other, torch, cupy, numpy };

/// The protocols by which a Python type offers its tensors.
struct Producer {
  [[nodiscard]] bool has_dlpack() const noexcept { return table != nullptr || has_method; }
  /// `object` is of this type.
  [[nodiscard]] bool offers_tensor(PyObject* object) const {
    return has_dlpack() || has_interface ||
           (has_instance_attributes && attribute(object, array_interface_name));
  }

  PyObject* type = nullptr;
  const DLPackExchangeAPI* table = nullptr;
  /// Its `__dlpack__`, if that cannot be replaced and so needs no look-up. The type holds it.
  PyObject* fixed_method = nullptr;
  bool has_method = false;
  /// The type itself has `__cuda_array_interface__`.
  bool has_interface = false;
  bool has_instance_attributes = false;
  Framework framework = Framework::other;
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

inline Framework framework_of(PyObject* type) {
  const auto derives_from = [type](const char* module_name, const char* name) {
    PyObject* module = loaded_module(module_name);
    const Object base = module != nullptr ? attribute(module, name) : nullptr;
    return base && PyType_Check(base.get()) &&
           PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type),
                            reinterpret_cast<PyTypeObject*>(base.get())) != 0;
  };
  if (derives_from("torch", "Tensor")) return Framework::torch;
  if (derives_from("cupy", "ndarray")) return Framework::cupy;
  PyObject* numpy = loaded_module("numpy");
  const bool is_numpy = numpy != nullptr && attribute(numpy, "ndarray").get() == type;
  return is_numpy ? Framework::numpy : Framework::other;
}

inline Producer learn_producer(PyObject* type) {
  const Object method = attribute(type, "__dlpack__");
  const bool fixed =
      method && Py_TYPE(method.get()) == &PyMethodDescr_Type &&
      (PyType_GetFlags(reinterpret_cast<PyTypeObject*>(type)) & Py_TPFLAGS_IMMUTABLETYPE) != 0;
  const Framework framework = framework_of(type);
  const bool is_torch = framework == Framework::torch;
  if (is_torch) (void)the<torch::Library>();  // It refuses a version that is too old.
  const DLPackExchangeAPI* table = find_table(type);
  const Producer found{
      .type = type,
      .table = table == nullptr && is_torch ? &torch::substitute_table : table,
      .fixed_method = fixed ? method.get() : nullptr,
      .has_method = method != nullptr,
      .has_interface = attribute(type, array_interface_name) != nullptr,
      .has_instance_attributes = to_integer(get(type, "__dictoffset__").get()) != 0,
      .framework = framework};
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
  refuse_type(
      "import a tensor: %R is neither a DLPack producer nor an unused DLPack capsule, and has no "
      "__cuda_array_interface__",
      capsule);
}

/// The stream to name to `object`, or zero to leave it the default.
inline std::uintptr_t stream_to_name(PyObject* object, const Stream& consumer) {
  if (number_of(consumer) <= legacy_stream) return 0;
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
  return without_gil([&] {
    const bool is_borrowed = backend::Handles::get(consumer, "import a tensor").is_borrowed();
    return is_borrowed ? consumer.native<std::uintptr_t>() : Relay::number_for(consumer);
  });
}

/// `named` is the stream to pass, -1 for none, or zero for the default one. Zero is passed as None,
/// since PyTorch takes a missing stream to mean that it need order nothing.
inline Object call_method(PyObject* object, const Producer& producer, std::intptr_t named) {
  const auto& known = the<Producers>();
  const Object stream = checked(named != 0 ? PyLong_FromSsize_t(named) : Py_NewRef(Py_None));
  const auto ask = [&](const Object& keywords, auto*... values) {
    const std::array<PyObject*, 1 + sizeof...(values)> arguments{object, values...};
    return producer.fixed_method != nullptr ? call(PyObject_Vectorcall, producer.fixed_method,
                                                   arguments.data(), 1, keywords.get())
                                            : call(PyObject_VectorcallMethod, known.dlpack.get(),
                                                   arguments.data(), 1, keywords.get());
  };
  // NumPy has no streams, and reads a keyword in a tenth of an import's time.
  if (producer.framework == Framework::numpy) {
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

/// The stream and framework that imports come from. One `Provenance` may serve all the tensors of
/// one call.
struct Provenance {
  /// Sets `writer` to the current stream of a producer that is CuPy or has an exchange table.
  void ask(const Producer& producer, int ordinal) {
    if (framework != Framework::other && framework == producer.framework &&
        writer.ordinal == ordinal)
      return;
    writer = producer.framework == Framework::cupy
                 ? cupy::current_writer(ordinal)
                 : Writer{work_stream(*producer.table, ordinal), ordinal};
    framework = producer.framework;
  }

  /// The stream that may be writing the latest import.
  Writer writer;
  /// Unless it is `other`, `writer` is this framework's current stream, and is not asked for again.
  Framework framework = Framework::other;
};

inline Tensor ask_table(PyObject* object, const Producer& producer) {
  DLManagedTensorVersioned* managed = nullptr;
  if (call(producer.table->managed_tensor_from_py_object_no_sync, object, &managed) != 0) {
    if (producer.framework == Framework::torch) torch::explain_refusal(object);
    throw PythonError();
  }
  return from_dlpack(managed);
}

/// Imports `object` by the best protocol that it has, and records no fence.
inline Tensor ask_for_tensor(PyObject* object, const Producer& producer, const Stream& consumer,
                             Provenance& from) {
  if (producer.table != nullptr || producer.framework == Framework::cupy) {
    Tensor tensor = producer.table != nullptr ? ask_table(object, producer)
                                              : consume(call_method(object, producer, -1).get());
    if (has_streams(tensor.place())) {
      from.ask(producer, tensor.place().ordinal);
    } else {
      from = {};
    }
    return tensor;
  }
  from = {};
  if (producer.has_method) {
    const std::uintptr_t named = consumer ? stream_to_name(object, consumer) : 0;
    Tensor tensor = consume(call_method(object, producer, static_cast<std::intptr_t>(named)).get());
    if (has_streams(tensor.place()))
      from.writer = {std::max(named, legacy_stream), tensor.place().ordinal};
    return tensor;
  }
  if (!producer.offers_tensor(object)) return consume(object);
  const ArrayInterface array(object);
  const bool has_gpu = consumer && number_of(consumer) != 0;
  const Device near = has_gpu ? consumer.device() : without_gil([] { return Device::cuda(0); });
  Tensor tensor = array.tensor(near);
  from.writer = {array.stream(), (has_streams(tensor.place()) ? tensor.place() : near).ordinal};
  return tensor;
}

}  // namespace tenure::python::detail
