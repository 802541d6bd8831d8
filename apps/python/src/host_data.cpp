/// The host's own data to and from tensors: `upload`, `download` and `item`.
#include "docstrings/host_data.hpp"
#include "api.hpp"

namespace tenure::python {
namespace {

/// The bytes of a row-major NumPy array. The buffer protocol would refuse ml_dtypes' types.
std::span<std::byte> bytes_of(nb::handle array) {
  const auto address = nb::cast<std::uintptr_t>(array.attr("__array_interface__")["data"][0]);
  return {static_cast<std::byte*>(to_pointer(address)),
          nb::cast<std::size_t>(array.attr("nbytes"))};
}

nb::object upload(const Stream& self, nb::handle values, nb::handle dtype) {
  const nb::object name = dtype.is_none() ? nb::none() : nb::cast(to_string(to_dtype(dtype)));
  const nb::object array = nb::module_::import_("numpy").attr("asarray")(values, name, "C");
  const Layout layout(to_dims(array.attr("shape")), to_dtype(array.attr("dtype")));
  const std::span<const std::byte> bytes = bytes_of(array);
  return TensorObject::make(without_gil([&] {
    Tensor tensor = self.empty(layout.shape(), layout.dtype());
    self.copy(tensor, bytes);
    return tensor;
  }));
}

nb::object download(const Stream& self, nb::handle object) {
  Operands operands(self);
  const Tensor tensor = operands.tensor(object);
  const nb::object array = nb::module_::import_("numpy").attr("empty")(to_tuple(tensor.shape()),
                                                                       to_string(tensor.dtype()));
  const std::span<std::byte> bytes = bytes_of(array);
  watch_stream(self);
  without_gil([&] { self.copy(bytes, tensor); });
  return array;
}

template <class Number>
Number widen(std::span<const std::byte> bytes, DType from, DType to) {
  const auto converted = tenure::detail::convert(bytes, from, to);
  if (!converted) {
    throw UsageError(text("item: {} is no type of number that Python has; reinterpret the tensor",
                          to_string(from)));
  }
  Number number{};
  std::memcpy(&number, converted->data(), sizeof number);
  return number;
}

nb::object item(TensorObject& self) {
  const Tensor& tensor = self.for_use_on(any_stream);
  if (tensor.size() != 1) {
    throw UsageError(text("item: the tensor has shape {}, but must have one element",
                          to_string(tensor.shape())));
  }
  // A tensor's uses cannot be polled, so Ctrl-C needs a thread to do the waiting.
  watch_thread([tensor] { wait_until_unused(tensor); });
  const Tensor copy = without_gil([&] { return finished_copy(tensor, {}); });
  const std::span bytes(static_cast<const std::byte*>(copy.data()), copy.layout().span_bytes());
  const DType type = tensor.dtype();
  switch (type.code) {
    case DType::Code::boolean:
      return nb::bool_(bytes[0] != std::byte{0});
    case DType::Code::signed_integer:
      return nb::int_(widen<std::int64_t>(bytes, type, dtype::int64));
    case DType::Code::unsigned_integer:
      return nb::int_(widen<std::uint64_t>(bytes, type, dtype::uint64));
    case DType::Code::complex: {
      const auto parts = widen<std::array<double, 2>>(bytes, type, dtype::complex128);
      return nb::steal(detail::checked(PyComplex_FromDoubles(parts[0], parts[1])).release());
    }
    default:
      return nb::float_(widen<double>(bytes, type, dtype::float64));
  }
}

}  // namespace

Tensor finished_copy(const Tensor& tensor, Place place) {
  const Device target = Device::of(place);
  const Stream stream =
      (detail::has_streams(tensor.place()) ? Device::of(tensor.place()) : target).create_stream();
  Tensor copy = target.memory().empty(tensor.shape(), tensor.dtype());
  wait_until_unused(tensor);
  stream.copy(copy, tensor);
  stream.synchronize();
  return copy;
}

void bind_host_data(nb::module_& /*module*/) {
  bound_class<Stream>()
      .def("upload", upload, "values"_a, "dtype"_a = nb::none(), doc::upload)
      .def("download", download, "tensor"_a, doc::download);
  tensor_method("item", item, doc::item);
}

}  // namespace tenure::python
