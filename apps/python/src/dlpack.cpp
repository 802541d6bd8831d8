/// Tensors to and from other libraries: the array API's methods, the C exchange table, and
/// `__cuda_array_interface__`.
#include "docstrings/dlpack.hpp"
#include "binding.hpp"

import tenure.dlpack;

namespace tenure::python {
namespace {

using detail::has_streams;
using detail::legacy_stream;

Stream default_stream(Place place) { return detail::borrow(Device::of(place), legacy_stream); }

PyObject* import_object(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* keywords) {
  return entry_point([&] {
    Stream consumer;
    const bool has_stream = keywords != nullptr && PyTuple_Size(keywords) != 0;
    if (count != 1 ||
        (has_stream &&
         (PyTuple_Size(keywords) != 1 ||
          PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "consumer") != 0 ||
          (arguments[1] != Py_None && !nb::try_cast(nb::handle(arguments[1]), consumer))))) {
      throw nb::type_error("call it as from_dlpack(tensor, /, *, consumer: Stream | None = None)");
    }
    if (TensorObject::of(arguments[0]) != nullptr) return Py_NewRef(arguments[0]);
    detail::Provenance from;
    nb::object object = TensorObject::make_in_place(
        [&] { return detail::import_tensor(arguments[0], consumer, from); });
    auto& made = *reinterpret_cast<TensorObject*>(object.ptr());
    made.unfenced = from.writer.stream == legacy_stream && has_streams(made.tensor.place());
    if (from.writer.stream != 0 && !made.unfenced) {
      detail::mark_ready(made.tensor, from.writer, consumer);
    }
    return object.release().ptr();
  });
}

/// `stream` lasts until the consumer has called the deleter. It may be empty.
template <class Managed>
nb::object to_capsule(Managed* managed, const Handle& stream) {
  static constexpr const char* name =
      std::same_as<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";
  PyObject* capsule = PyCapsule_New(detail::for_python(managed), name, [](PyObject* self) {
    if (PyCapsule_IsValid(self, name) == 0) return;  // A consumer has taken it.
    const nb::error_scope keep_error;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, name));
    unused->deleter(unused);
  });
  if (capsule == nullptr) managed->deleter(managed);
  nb::object made = nb::steal(detail::checked(capsule).release());
  if (stream) static_cast<backend::Exported*>(managed->manager_ctx)->self.keep_alive(stream);
  return made;
}

Place requested_place(nb::handle device, Place own) {
  if (device.is_none()) return own;
  const Dims pair = to_dims(device);
  const DLDevice same = detail::device_of(own);
  if (pair == Dims(static_cast<int>(same.device_type), same.device_id)) return own;
  if (pair == Dims(static_cast<int>(kDLCPU), 0)) return {};
  if (pair.size() == 2 && pair[0] == kDLCUDA && pair[1] >= 0 && pair[1] < Device::cuda_count()) {
    return {.space = Space::cuda, .ordinal = static_cast<int>(pair[1])};
  }
  throw nb::buffer_error(text("__dlpack__: there is no device {}", to_string(pair)).c_str());
}

/// The consumer's stream, by the array API's numbering. Empty if there is none to order.
Stream consumer_stream(std::optional<std::int64_t> number, Place place) {
  if (number == -1 || place.space == Space::pinned) return {};
  if (!has_streams(place)) {
    if (number) throw UsageError("__dlpack__: host memory has no streams; pass stream=None");
    return {};
  }
  if (number && *number <= 0) {
    throw UsageError(text("__dlpack__: stream {} is not valid; the default stream is 1", *number));
  }
  return detail::borrow(Device::of(place), number.value_or(legacy_stream));
}

nb::object export_capsule(TensorObject& self, std::optional<std::int64_t> stream,
                          nb::handle max_version, nb::handle dl_device, std::optional<bool> copy) {
  const Place own = self.tensor.place();
  Place place = requested_place(dl_device, own);
  // PyTorch refuses DLPack's name for pinned memory, and finds out for itself.
  if (place.space == Space::pinned && detail::torch::is_importing()) place = {};
  const bool moves = place != own && !(place.space == Space::host && own.host_can_reach());
  if (moves && copy == false) {
    throw nb::buffer_error(
        text("__dlpack__: going from {} to {} needs a copy", to_string(own), to_string(place))
            .c_str());
  }
  const bool versioned = !max_version.is_none() && to_dims(max_version)[0] >= DLPACK_MAJOR_VERSION;
  const ExportOptions options{.consumer = consumer_stream(stream, place),
                              .copied = moves || copy == true};
  // The consumer may be the host.
  const bool waits = place.host_can_reach() && (!stream || (stream != -1 && !options.consumer));
  Tensor tensor = self.for_use_on(options.copied || waits ? Stream() : options.consumer);
  const auto prepare = [&] {
    if (options.copied) {
      tensor = finished_copy(tensor, place);
    } else if (waits) {
      wait_until_unused(tensor);
      tensor = detail::with_owner(tensor, tensor, place);
    }
  };
  without_gil(prepare);
  const Handle held = detail::cupy::hold_stream(options.consumer ? stream.value_or(0) : 0);
  try {
    if (versioned) return to_capsule(without_gil([&] { return to_dlpack(tensor, options); }), held);
    return to_capsule(without_gil([&] { return to_legacy_dlpack(tensor, options); }), held);
  } catch (const UsageError& error) {
    throw nb::buffer_error(error.what());
  }
}

/// `Tensor.__array__`. Without it, NumPy would take a tensor for a sequence, and make an array of
/// its views.
nb::object to_array(TensorObject& self, nb::handle dtype, nb::handle copy) {
  const Tensor& tensor = self.tensor;
  if (!tensor.place().host_can_reach()) {
    throw nb::type_error(text("make a NumPy array: the tensor is on {}; copy it with "
                              "numpy.from_dlpack(tensor, device=\"cpu\")",
                              to_string(tensor.place()))
                             .c_str());
  }
  const DType type = tensor.dtype();
  if (type.lanes != 1 || type.bits < 8 || type.code > DType::Code::boolean ||
      type.code == DType::Code::bfloat || type.code == DType::Code::opaque) {
    throw nb::type_error(
        text("make a NumPy array: NumPy has no {}; reinterpret the tensor", to_string(type))
            .c_str());
  }
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object view = numpy.attr("from_dlpack")(nb::handle(&self.base));
  return copy.is_none() ? numpy.attr("asarray")(view, dtype)
                        : numpy.attr("array")(view, dtype, "copy"_a = copy);
}

/// The streams on which a user of `__cuda_array_interface__` may work. The protocol does not say
/// who is asking. Numba's streams, and CuPy's by default, are in order with the legacy one.
FewOf<std::uintptr_t> likely_consumers(int ordinal) {
  FewOf<std::uintptr_t> numbers{legacy_stream};
  const auto add = [&](std::uintptr_t number) {
    if (std::ranges::count(numbers, number) == 0) numbers.push_back(number);
  };
  if (detail::loaded_module("cupy") != nullptr) add(detail::cupy::current_writer(ordinal).stream);
  if (const nb::handle cuda = detail::loaded_module("torch.cuda");
      cuda && nb::cast<bool>(cuda.attr("is_initialized")())) {
    add(detail::number_of(detail::torch::current_stream_handle(ordinal)));
  }
  return numbers;
}

/// A consumer holds the Python object, and says nothing when it has finished. So the object keeps
/// an export for each likely stream, whose end then waits for the work there.
nb::object to_array_interface(TensorObject& self) {
  const Tensor& tensor = self.tensor;
  const DType type = tensor.dtype();
  const auto* letter =
      std::ranges::find(detail::typestr_letters, type.code, &std::pair<char, DType::Code>::second);
  // Consumers test for the attribute, and try another protocol if it is missing.
  if (!has_streams(tensor.place()) || letter == detail::typestr_letters.end() || type.lanes != 1 ||
      type.bits % 8 != 0) {
    throw nb::attribute_error(text("{}: it cannot describe a tensor of {}; use DLPack",
                                   detail::array_interface_name, to_string(tensor))
                                  .c_str());
  }
  if (self.interface_exports == nullptr) self.interface_exports = nb::dict().release().ptr();
  for (const std::uintptr_t number : likely_consumers(tensor.place().ordinal)) {
    nb::handle(self.interface_exports)[nb::int_(number)] =
        export_capsule(self, number, nb::make_tuple(DLPACK_MAJOR_VERSION, 0), nb::none(), {});
  }
  const int bytes = type.bits / 8;
  Dims strides = tensor.strides();
  for (std::size_t axis = 0; axis < strides.size(); ++axis) strides[axis] *= bytes;
  const auto address =
      reinterpret_cast<std::uintptr_t>(tensor.size() == 0 ? nullptr : tensor.data());
  return nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(
      "version"_a = 3, "shape"_a = to_tuple(tensor.shape()),
      "strides"_a = tensor.is_contiguous() ? nb::none() : nb::object(to_tuple(strides)),
      "typestr"_a = text("{}{}{}", bytes == 1 ? '|' : '<', letter->first, bytes),
      "data"_a = nb::make_tuple(address, tensor.is_read_only()), "stream"_a = legacy_stream);
}

// The exchange table. Tenure has no current stream, so it reports the legacy default stream and
// orders that one.

int allocate(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
             void (*set_error)(void*, const char*, const char*)) noexcept {
  try {
    const DLDevice where = prototype->device;
    if (where.device_type != kDLCPU && where.device_type != kDLCUDA) {
      throw UsageError("allocate a tensor: only CPU and CUDA memory can be asked for");
    }
    const Device device =
        where.device_type == kDLCPU ? Device::host() : Device::cuda(where.device_id);
    const DType dtype{.code = static_cast<DType::Code>(prototype->dtype.code),
                      .bits = prototype->dtype.bits,
                      .lanes = prototype->dtype.lanes};
    const Tensor tensor = device.memory().empty(
        std::span(prototype->shape, static_cast<std::size_t>(prototype->ndim)), dtype);
    // The caller need not hold the GIL, so the stream does not come from the cache.
    const bool gpu = has_streams(tensor.place());
    *out = detail::for_python(
        to_dlpack(tensor, {.consumer = gpu ? Stream::borrow(device, nullptr) : Stream()}));
    return 0;
  } catch (const OutOfMemory& error) {
    set_error(context, "MemoryError", error.what());
  } catch (const std::exception& error) {
    set_error(context, "RuntimeError", error.what());
  }
  return -1;
}

int from_object(void* object, DLManagedTensorVersioned** out) noexcept {
  try {
    TensorObject* self = TensorObject::of(static_cast<PyObject*>(object));
    if (self == nullptr) throw nb::type_error("export a tensor: it is not a tenure.Tensor");
    const Tensor& tensor = self->tensor;
    const Stream consumer = has_streams(tensor.place()) ? default_stream(tensor.place()) : Stream();
    *out = without_gil([&] {
      if (!consumer) wait_until_unused(tensor);
      return detail::for_python(to_dlpack(tensor, {.consumer = consumer}));
    });
    return 0;
  } catch (...) {
    raise_current_exception();
    return -1;
  }
}

int to_object(DLManagedTensorVersioned* managed, void** out) noexcept {
  *out = entry_point([&] {
    Tensor tensor = from_dlpack(managed);
    const bool unfenced = has_streams(tensor.place());
    return TensorObject::make(std::move(tensor), unfenced).release().ptr();
  });
  return *out != nullptr ? 0 : -1;
}

int work_stream(DLDeviceType /*type*/, std::int32_t /*id*/, void** out) noexcept {
  *out = nullptr;
  return 0;
}

constexpr DLPackExchangeAPI table{
    .header = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, .prev_api = nullptr},
    .managed_tensor_allocator = allocate,
    .managed_tensor_from_py_object_no_sync = from_object,
    .managed_tensor_to_py_object_no_sync = to_object,
    .dltensor_from_py_object_no_sync = nullptr,  // It would keep nothing alive.
    .current_work_stream = work_stream};

}  // namespace

void bind_dlpack(nb::module_& module) {
  static std::array<PyMethodDef, 2> functions{
      {{"from_dlpack", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(import_object)),
        METH_FASTCALL | METH_KEYWORDS, doc::from_dlpack}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw nb::python_error();

  tensor_method("__dlpack__", export_capsule, nb::kw_only(), "stream"_a = nb::none(),
                "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none(),
                doc::dlpack);
  tensor_method("__array__", to_array, "dtype"_a = nb::none(), "copy"_a = nb::none(), doc::array);
  tensor_method(
      "__dlpack_device__",
      [](TensorObject& self) {
        const DLDevice device = detail::device_of(self.tensor.place());
        return nb::make_tuple(static_cast<int>(device.device_type), device.device_id);
      },
      doc::dlpack_device);
  TensorObject::type().attr(detail::array_interface_name) = nb::handle(reinterpret_cast<PyObject*>(
      &PyProperty_Type))(nb::cpp_function(to_array_interface, nb::is_method()));
  TensorObject::type().attr("__dlpack_c_exchange_api__") =
      nb::capsule(&table, "dlpack_exchange_api");

  module.def(
      "current_stream", [](nb::handle tensor) { return current_stream(tensor.ptr()); }, "tensor"_a,
      doc::current_stream);
  module.def(
      "empty_like",
      [](nb::handle like, nb::handle shape, nb::handle dtype) {
        return nb::steal(
            empty_like(like.ptr(), shape.is_none() ? std::nullopt : std::optional(to_dims(shape)),
                       dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype))));
      },
      "tensor"_a, nb::kw_only(), "shape"_a = nb::none(), "dtype"_a = nb::none(), doc::empty_like);
}

}  // namespace tenure::python
