/// Devices, streams and events.
#include "binding.hpp"

namespace tenure::python {
namespace {

Tensor empty(const MemoryResource& memory, nb::handle shape, nb::handle dtype) {
  const Layout layout(to_dims(shape), to_dtype(dtype));
  return without_gil([&] { return memory.empty(layout.shape(), layout.dtype()); });
}

void bind_event(nb::module_& module) {
  nb::class_<Event, Handle>(module, "Event")
      .def("done", &Event::done)
      .def("synchronize", [](const Event& self) { without_gil([&] { self.synchronize(); }); })
      .def(
          "since", [](const Event& self, const Event& start) { return self.since(start).count(); },
          "start"_a);
}

void fill(const Stream& self, nb::handle to, nb::handle value) {
  const Tensor tensor = Operands(self).tensor(to);
  const Parameter element{.dtype = tensor.dtype(),
                          .size = static_cast<std::size_t>(tensor.dtype().storage_bits()) / 8};
  convert_value(value, &element, [&](std::span<const std::byte> bytes, DType dtype) {
    without_gil([&] { self.fill_bytes(tensor, bytes, dtype); });
  });
}

void bind_stream(nb::module_& module) {
  nb::class_<Stream, Handle>(module, "Stream")
      .def_static(
          "borrow",
          [](const Device& device, nb::handle stream) { return to_stream(device, stream.ptr()); },
          "device"_a, "stream"_a, nb::keep_alive<0, 2>())
      .def_prop_ro("device", &Stream::device)
      .def("native", [](const Stream& self) { return self.native<std::uintptr_t>(); })
      .def("__cuda_stream__",
           [](const Stream& self) { return nb::make_tuple(0, self.native<std::uintptr_t>()); })
      .def(
          "empty",
          [](const Stream& self, nb::handle shape, nb::handle dtype) {
            const Layout layout(to_dims(shape), to_dtype(dtype));
            return TensorObject::make(
                without_gil([&] { return self.empty(layout.shape(), layout.dtype()); }));
          },
          "shape"_a, "dtype"_a)
      .def(
          "contiguous",
          [](const Stream& self, nb::handle object) {
            // The result may be the import itself, which any stream can then be given.
            const TensorObject* own = TensorObject::of(object);
            if (own != nullptr && own->tensor.is_contiguous()) return nb::borrow(object);
            const Tensor tensor =
                own != nullptr ? Operands(self).tensor(object) : to_tensor(object.ptr(), self);
            return TensorObject::make(without_gil([&] { return self.contiguous(tensor); }));
          },
          "tensor"_a)
      .def("copy",
           [](const Stream& self, nb::handle to, nb::handle from) {
             Operands operands(self);
             const Tensor target = operands.tensor(to);
             const Tensor source = operands.tensor(from);
             without_gil([&] { self.copy(target, source); });
           })
      .def("fill", fill)
      .def(
          "retain",
          [](const Stream& self, nb::handle objects) {
            const Handle handle = Operands(self).retained(objects);
            without_gil([&] { self.retain(handle); });
          },
          "objects"_a)
      .def(
          "record",
          [](const Stream& self, bool timed) {
            return without_gil([&] { return self.record({.timed = timed}); });
          },
          nb::kw_only(), "timed"_a = false)
      .def(
          "wait",
          [](const Stream& self, const Event& other) { without_gil([&] { self.wait(other); }); },
          "other"_a)
      .def(
          "wait",
          [](const Stream& self, const Stream& other) { without_gil([&] { self.wait(other); }); },
          "other"_a)
      .def("is_capturing", &Stream::is_capturing)
      .def("done", &Stream::done)
      .def("synchronize", [](const Stream& self) { without_gil([&] { self.synchronize(); }); });
}

}  // namespace

void bind_device(nb::module_& module) {
  nb::class_<Device, Handle>(module, "Device")
      .def_static(
          "cuda", [](int ordinal) { return without_gil([&] { return Device::cuda(ordinal); }); },
          "ordinal"_a = 0)
      .def_static("host", &Device::host)
      .def_static("cuda_count", &Device::cuda_count)
      .def_prop_ro("place", [](const Device& self) { return to_string(self.place()); })
      .def_prop_ro("name", [](const Device& self) { return self.properties().name; })
      .def_prop_ro("architecture",
                   [](const Device& self) { return self.properties().architecture; })
      .def_prop_ro("multiprocessors",
                   [](const Device& self) { return self.properties().multiprocessors; })
      .def_prop_ro("memory_bytes",
                   [](const Device& self) { return self.properties().memory_bytes; })
      .def(
          "create_stream",
          [](const Device& self, int priority) {
            return self.create_stream({.priority = priority});
          },
          nb::kw_only(), "priority"_a = 0)
      .def(
          "empty",
          [](const Device& self, nb::handle shape, nb::handle dtype, bool pinned) {
            return TensorObject::make(
                empty(pinned ? self.pinned_memory() : self.memory(), shape, dtype));
          },
          "shape"_a, "dtype"_a, nb::kw_only(), "pinned"_a = false)
      .def(
          "__eq__", [](const Device& self, const Device& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const Device& self) { return self.place().ordinal; })
      .def("__repr__",
           [](const Device& self) { return text("<tenure.Device {}>", to_string(self.place())); });
  bind_event(module);
  bind_stream(module);
}

}  // namespace tenure::python
