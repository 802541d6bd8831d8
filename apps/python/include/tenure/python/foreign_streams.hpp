/// Other libraries' streams as Tenure's. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/producers.hpp"
#include "tenure/python/torch_allocator.hpp"

namespace tenure::python {
namespace detail {

/// The stream on which the library of `producer` now queues its work for a device. A library that
/// has no current stream gets the default one, as in the array API.
inline Stream current_stream_of(const Producer& producer, int ordinal) {
  if (producer.framework == Framework::cupy) return cupy::current_stream(ordinal);
  const Writer name{
      producer.table != nullptr ? work_stream(*producer.table, ordinal) : legacy_stream, ordinal};
  const bool lasts =
      name.stream == legacy_stream || the<BorrowedStreams>().find_lasting(name) != nullptr;
  return lasts ? lasting_stream(name) : borrow(Device::cuda(ordinal), name.stream);
}

}  // namespace detail

/// Borrows another library's stream of `device`.
///
/// `given` is a handle as an integer, a `torch.Stream`, or an object with `__cuda_stream__`,
/// `cuda_stream` or `ptr`. The result does not keep that object alive.
///
/// @throws PythonError if `given` is neither a stream nor a handle.
/// @throws UsageError if `device` is the host, or the stream is of another device.
inline Stream to_stream(const Device& device, PyObject* given) {
  const bool may_be_torch = !PyLong_Check(given) && detail::loaded_module("torch.cuda") != nullptr;
  const detail::Object held =
      may_be_torch ? detail::torch::as_cuda_stream(given) : detail::Object(Py_NewRef(given));
  PyObject* object = held.get();
  detail::Object number;
  if (const detail::Object protocol = detail::attribute(object, "__cuda_stream__")) {
    const detail::Object pair = detail::checked(
        PyCallable_Check(protocol.get()) != 0 ? detail::call(PyObject_CallNoArgs, protocol.get())
                                              : Py_NewRef(protocol.get()));
    number = detail::checked(PySequence_GetItem(pair.get(), 1));
  }
  if (!number) number = detail::attribute(object, "cuda_stream");
  if (!number) number = detail::attribute(object, "ptr");
  if (!number) number.reset(Py_NewRef(object));
  if (!PyLong_Check(number.get()) || PyBool_Check(number.get())) {
    detail::refuse_type("borrow a stream: %R is neither a CUDA stream nor its handle", object);
  }
  Stream stream = detail::borrow(device, detail::to_number(number));
  if (may_be_torch) detail::the<detail::torch::RecordableStreams>().consider(object, stream);
  return stream;
}

/// Borrows the stream on which the library of `tensor` now queues work for that tensor.
///
/// For a library that has no current stream, such as Numba or JAX, it is the array's own stream or
/// else the default stream.
///
/// @throws UsageError if the tensor is in host memory, and its library is PyTorch or has DLPack's C
///   exchange table.
/// @throws PythonError if the object is no tensor, or is any other library's tensor in host memory.
inline Stream current_stream(PyObject* tensor) {
  const detail::Producer producer = detail::producer_of(tensor);
  if (!producer.offers_tensor(tensor))
    detail::refuse_type("current_stream: %R is not a tensor", tensor);
  detail::Provenance from;
  const Place place = detail::ask_for_tensor(tensor, producer, {}, from).place();
  if (!detail::has_streams(place)) {
    if (producer.table != nullptr)
      throw UsageError(
          "current_stream: a tensor in host memory has none; pass a tensor that is on a GPU");
    detail::refuse_type(
        "current_stream: %R is in host memory, and has no DLPack exchange table to name a stream",
        tensor);
  }
  return producer.has_dlpack() ? detail::current_stream_of(producer, place.ordinal)
                               : detail::borrow(Device::of(place), from.writer.stream);
}

}  // namespace tenure::python
