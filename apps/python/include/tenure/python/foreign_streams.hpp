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
  const bool lasts = name.stream == legacy_stream || (producer.framework == Framework::torch &&
                                                      the<torch::LastingStreams>().has(name));
  return lasts ? lasting_stream(name) : borrow(Device::cuda(ordinal), name.stream);
}

}  // namespace detail

/// Borrows a stream given as a number, a `torch.Stream`, or an object with `__cuda_stream__`,
/// `cuda_stream` or `ptr`.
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
  if (may_be_torch) detail::the<detail::torch::LastingStreams>().consider(object, stream);
  return stream;
}

/// The stream on which the library of `tensor` now queues work for it. For a library that has no
/// current stream, such as JAX, it is the array's own stream or else the default one.
inline Stream current_stream(PyObject* tensor) {
  const detail::Producer producer = detail::producer_of(tensor);
  if (!producer.offers_tensor(tensor))
    detail::refuse_type("current_stream: %R is not a tensor", tensor);
  detail::Provenance from;
  const Place place = detail::ask_for_tensor(tensor, producer, {}, from).place();
  if (!detail::has_streams(place)) {
    if (producer.table != nullptr)
      throw UsageError("current_stream: a tensor in host memory has none");
    detail::refuse_type(
        "current_stream: %R is in host memory, and has no DLPack exchange table to name a stream",
        tensor);
  }
  return producer.has_dlpack() ? detail::current_stream_of(producer, place.ordinal)
                               : detail::borrow(Device::of(place), from.writer.stream);
}

}  // namespace tenure::python
