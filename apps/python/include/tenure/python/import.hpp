/// Other libraries' tensors as Tenure's. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/producers.hpp"

namespace tenure::python {
namespace detail {

/// Imports with no fence.
inline Tensor import_tensor(PyObject* object, const Stream& consumer, Provenance& from) {
  const Producer producer = producer_of(object);
  Tensor tensor = ask_for_tensor(object, producer, consumer, from);
  const bool is_torch = producer.framework == Framework::torch;
  if (!(is_torch || producer.framework == Framework::numpy) || tensor.size() == 0) return tensor;
  std::optional<torch::Directly> directly;
  if (is_torch) directly.emplace(object);
  // These libraries call pinned memory "CPU", like any other host memory.
  if (tensor.place().space == Space::host) {
    if (const std::optional<Writer> writer =
            is_torch ? torch::writer_if_pinned(object) : cupy::writer_if_pinned(object)) {
      tensor = with_owner(tensor, tensor, {.space = Space::pinned});
      from = {.writer = *writer};
    }
  }
  if (!is_torch) return tensor;
  const Object storage = torch::checked_storage(object, tensor);
  static_cast<Handle&>(tensor) = make_owner<torch::Storage>(tensor, object, storage);
  return tensor;
}

}  // namespace detail

/// Imports any library's tensor without a copy, ready for use on any stream.
///
/// It takes a DLPack producer or capsule, or an object with `__cuda_array_interface__`. The result
/// holds the memory, and every stream's first use waits for the producer's work so far. Give
/// `consumer` if the tensor is for a stream that is being captured, or if the producer's stream is
/// being captured.
///
/// ```c++
/// namespace py = tenure::python;
/// const tenure::Tensor x = py::to_tensor(x_object);
/// const tenure::Stream current = py::current_stream(x_object);
/// py::without_gil([&] {
///   side.launch(kernel, tenure::cover(x.size(), 256), x, x.size());
///   current.wait(side);  // The library's later work sees the result.
/// });
/// ```
///
/// As with all of `<tenure/python.hpp>`, hold the GIL for the call. Commands that an extension
/// queues do not raise the version of a PyTorch tensor.
///
/// @throws PythonError if the object is no tensor, or its library cannot export it.
/// @throws UsageError if the tensor's description is not valid.
/// @throws Unavailable if the tensor is of PyTorch before 2.4.
inline Tensor to_tensor(PyObject* object, const Stream& consumer = {}) {
  detail::Provenance from;
  Tensor tensor = detail::import_tensor(object, consumer, from);
  if (from.writer.stream != 0) detail::mark_ready(tensor, from.writer, consumer);
  return tensor;
}

}  // namespace tenure::python
