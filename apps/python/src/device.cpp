/// Devices, streams and events.
#include "docstrings/device.hpp"
#include "api.hpp"

namespace tenure::python {
namespace {

nb::handle properties_type;
nb::handle core_dump_type;

nb::object properties_of(const Device& device) {
  const DeviceProperties& all = device.properties();
  return properties_type(
      "name"_a = all.name, "pci_address"_a = all.pci_address, "architecture"_a = all.architecture,
      "multiprocessors"_a = all.multiprocessors, "memory_bytes"_a = all.memory_bytes,
      "shared_bytes_per_block"_a = all.shared_bytes_per_block,
      "shared_bytes_per_multiprocessor"_a = all.shared_bytes_per_multiprocessor,
      "l2_bytes"_a = all.l2_bytes, "warp_size"_a = all.warp_size,
      "max_block_threads"_a = all.max_block_threads,
      "threads_per_multiprocessor"_a = all.threads_per_multiprocessor,
      "registers_per_multiprocessor"_a = all.registers_per_multiprocessor,
      "most_urgent_priority"_a = all.most_urgent_priority, "integrated"_a = all.integrated,
      "has_cooperative_launch"_a = all.has_cooperative_launch, "has_clusters"_a = all.has_clusters,
      "driver_version"_a = all.driver_version);
}

void bind_core_dumps(nb::module_& module) {
  core_dump_type = add_record(
      module, "CoreDumpSettings",
      "When and where the driver dumps a GPU's state. `core_dump_settings` returns this.");
  module.def(
      "core_dump_settings",
      [](nb::handle device) {
        const Device gpu = device_or_none(device);
        const CoreDumpSettings all = without_gil([&] { return core_dump_settings(gpu); });
        return core_dump_type("on_exception"_a = all.on_exception,
                              "on_user_trigger"_a = all.on_user_trigger,
                              "file"_a = from_path(all.file.value_or("")),
                              "pipe"_a = from_path(all.pipe.value_or("")), "flags"_a = all.flags);
      },
      "device"_a = nb::none(), doc::core_dump_settings);
  module.def(
      "set_core_dump_settings",
      [](nb::handle device, std::optional<bool> on_exception, std::optional<bool> on_user_trigger,
         nb::handle file, nb::handle pipe, std::optional<unsigned> flags) {
        const Device gpu = device_or_none(device);
        CoreDumpSettings given{
            .on_exception = on_exception, .on_user_trigger = on_user_trigger, .flags = flags};
        if (!file.is_none()) given.file = to_path(file);
        if (!pipe.is_none()) given.pipe = to_path(pipe);
        without_gil([&] { set_core_dump_settings(given, gpu); });
      },
      "device"_a = nb::none(), nb::kw_only(), "on_exception"_a = nb::none(),
      "on_user_trigger"_a = nb::none(), "file"_a = nb::none(), "pipe"_a = nb::none(),
      "flags"_a = nb::none(), doc::set_core_dump_settings);
}

Event borrow_event(const Device& device, nb::handle event) {
  nb::object number = nb::borrow(event);
  for (const char* name : {"ptr", "event_id", "cuda_event"})
    number = nb::getattr(event, name, number);
  std::uintptr_t native = 0;
  if (PyBool_Check(number.ptr()) || !nb::try_cast(number, native, false)) {
    detail::refuse_type("borrow an event: %R is neither a CUDA event nor its handle", event.ptr());
  }
  Event borrowed = without_gil([&] { return Event::borrow(device, to_pointer(native)); });
  if (!number.is(event)) borrowed.keep_alive(to_handle(event));
  return borrowed;
}

void bind_event(nb::module_& module) {
  nb::class_<Event, Handle>(module, "Event", doc::event)
      .def_static("borrow", borrow_event, "device"_a, "event"_a, doc::event_borrow)
      .def_static(
          "adopt",
          [](const Device& device, std::uintptr_t native) {
            return Event::adopt(device, to_pointer(native));
          },
          "device"_a, "native"_a, NoGil(), doc::event_adopt)
      .def(
          "done",
          [](const Event& self) {
            const bool is_done = without_gil([&] { return self.done(); });
            if (is_done) share_finished(self);
            return is_done;
          },
          doc::event_done)
      .def(
          "since", [](const Event& self, const Event& start) { return self.since(start).count(); },
          "start"_a, NoGil(), doc::event_since);
}

/// What `with stream.enqueue(...)` gives. It calls `Stream::enqueue` once as the block begins and
/// once as it ends. The block cannot run inside one call: Python code under the stream's lock would
/// deadlock with a thread that has the GIL and wants that lock.
class ForeignWork {
 public:
  ForeignWork(Stream stream, nb::tuple uses) : stream_(std::move(stream)), uses_(std::move(uses)) {}

  std::uintptr_t enter() {
    if (held_) throw UsageError("enqueue: this block has already begun");
    Operands operands(stream_, Operands::Last::yes);
    Handle held = operands.retained(uses_);
    const std::uintptr_t native = mark(held);  // The stream waits until they are ready.
    operands.note_writes();
    held_ = std::move(held);
    pause_ = std::make_unique<backend::Batcher::Pause>(
        backend::Handles::get(stream_, "enqueue").batcher());
    return native;
  }

  /// Retains the uses even after an exception, since some of the work may have been queued.
  void exit() {
    if (!held_) throw UsageError("enqueue: this block has not begun");
    const auto pause = std::move(pause_);
    (void)mark(std::exchange(held_, {}));
  }

 private:
  [[nodiscard]] std::uintptr_t mark(const Handle& uses) const {
    void* native = nullptr;
    without_gil([&] { stream_.enqueue({uses}, [&](void* queue) { native = queue; }); });
    return reinterpret_cast<std::uintptr_t>(native);
  }

  Stream stream_;
  nb::tuple uses_;
  Handle held_;
  std::unique_ptr<backend::Batcher::Pause> pause_;
};

void bind_work(nb::class_<Stream, Handle>& stream) {
  stream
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
          "tensor"_a, doc::contiguous)
      .def(
          "copy",
          [](const Stream& self, nb::handle to, nb::handle from, nb::handle retain) {
            Operands operands(self);
            const Tensor target = operands.tensor(to);
            const Tensor source = operands.tensor(from);
            const EnqueueOptions options{operands.retained(retain)};
            without_gil([&] { self.copy(target, source, options); });
            operands.will_write(to);
            operands.note_writes();
          },
          "to"_a, "source"_a, nb::kw_only(), "retain"_a = nb::none(), doc::copy)
      .def(
          "fill",
          [](const Stream& self, nb::handle to, nb::handle value, nb::handle retain) {
            Operands operands(self);
            const Tensor target = operands.tensor(to);
            const EnqueueOptions options{operands.retained(retain)};
            with_element(target, value, [&](std::span<const std::byte> bytes, DType dtype) {
              self.fill_bytes(target, bytes, dtype, options);
            });
            operands.will_write(to);
            operands.note_writes();
          },
          "to"_a, "value"_a, nb::kw_only(), "retain"_a = nb::none(), doc::fill)
      .def(
          "call",
          [](const Stream& self, nb::handle function, nb::handle retain) {
            std::function<void()> call = to_host_function(function);
            Operands operands(self, Operands::Last::yes);
            const EnqueueOptions options{operands.retained(retain)};
            without_gil([&] { self.call(std::move(call), options); });
            operands.note_writes();
          },
          "function"_a, nb::kw_only(), "retain"_a = nb::none(), doc::call)
      .def(
          "enqueue",
          [](const Stream& self, const nb::args& uses) { return ForeignWork(self, uses); },
          "uses"_a, nb::keep_alive<0, 1>(), doc::enqueue)
      .def(
          "retain",
          [](const Stream& self, nb::handle objects) {
            const Handle handle = Operands(self).retained(objects);
            without_gil([&] { self.retain(handle); });
          },
          "objects"_a, doc::retain)
      .def(
          "mark_ready",
          [](const Stream& self, TensorObject& object) {
            const Tensor& tensor = object.for_use_on(self);
            without_gil([&] { self.mark_ready(tensor); });
          },
          "tensor"_a, doc::mark_ready)
      .def(
          "record",
          [](const Stream& self, const Event* event, bool timed) {
            if (event == nullptr) return without_gil([&] { return self.record({.timed = timed}); });
            if (timed) throw UsageError("record an event: pass timed to create_event instead");
            without_gil([&] { self.record(*event); });
            share_record(self, *event);
            return *event;
          },
          "event"_a = nb::none(), nb::kw_only(), "timed"_a = false, doc::record)
      .def(
          "wait",
          [](const Stream& self, const Event& other) {
            without_gil([&] { self.wait(other); });
            share_wait(self, other);
          },
          "other"_a, doc::wait)
      .def(
          "wait", [](const Stream& self, const Stream& other) { self.wait(other); }, "other"_a,
          NoGil());
}

void bind_stream(nb::module_& module) {
  nb::class_<ForeignWork>(
      module, "ForeignWork",
      "The context manager of `Stream.enqueue`. Entering it gives the `CUstream`.")
      .def("__enter__", &ForeignWork::enter)
      .def("__exit__", [](ForeignWork& self, const nb::args& /*exception*/) { self.exit(); });

  nb::class_<Stream, Handle> stream(module, "Stream", doc::stream);
  stream
      .def_static(
          "borrow",
          [](const Device& device, nb::handle other) { return to_stream(device, other.ptr()); },
          "device"_a, "stream"_a, nb::keep_alive<0, 2>(), doc::stream_borrow)
      .def_static(
          "adopt",
          [](const Device& device, std::uintptr_t native) {
            return Stream::adopt(device, to_pointer(native));
          },
          "device"_a, "native"_a, NoGil(), doc::stream_adopt)
      .def_prop_ro("device", &Stream::device, "The device on which the stream's work runs.")
      .def("__cuda_stream__",
           [](const Stream& self) {
             return nb::make_tuple(0, without_gil([&] { return self.native<std::uintptr_t>(); }));
           })
      .def("is_capturing", &Stream::is_capturing, NoGil(), doc::is_capturing)
      .def("done", &Stream::done, NoGil(), doc::stream_done)
      .def("__repr__", [](nb::pointer_and_handle<Stream> self) {
        return describe(self.h, "on " + to_string(self.p->device().place()));
      });
  bind_work(stream);
}

}  // namespace

void bind_device(nb::module_& module) {
  properties_type = add_record(
      module, "DeviceProperties",
      "A device's common figures, from `Device.properties`. What the host lacks is zero or empty.");
  nb::class_<Device, Handle> device(module, "Device", doc::device);
  device.def_static("cuda", &Device::cuda, "ordinal"_a = 0, NoGil(), doc::cuda)
      .def_static("host", &Device::host, doc::host)
      .def_static("cuda_count", &Device::cuda_count, NoGil(), doc::cuda_count)
      .def_prop_ro(
          "place", [](const Device& self) { return to_string(self.place()); },
          "The place of the device's own memory, such as 'host' or 'cuda:0'.")
      .def_prop_ro(
          "name", [](const Device& self) { return self.properties().name; },
          "The name of the model.")
      .def_prop_ro(
          "architecture", [](const Device& self) { return self.properties().architecture; },
          "The compute capability: 90 for 9.0, and zero for the host.")
      .def_prop_ro(
          "multiprocessors", [](const Device& self) { return self.properties().multiprocessors; },
          "The number of multiprocessors.")
      .def_prop_ro(
          "memory_bytes", [](const Device& self) { return self.properties().memory_bytes; },
          "The size of the device's memory, free or not.")
      .def_prop_ro("properties", properties_of,
                   "The device's common figures. `attribute` gives any other.")
      .def("attribute", &Device::attribute, "which"_a, NoGil(), doc::attribute)
      .def(
          "create_stream",
          [](const Device& self, int priority, bool ordered) {
            return self.create_stream({.priority = priority, .ordered = ordered});
          },
          nb::kw_only(), "priority"_a = 0, "ordered"_a = false, NoGil(), doc::create_stream)
      .def("create_partitions", &Device::create_partitions, "multiprocessors"_a, NoGil(),
           doc::create_partitions)
      .def(
          "create_event",
          [](const Device& self, bool timed) { return self.create_event({.timed = timed}); },
          nb::kw_only(), "timed"_a = false, NoGil(), doc::create_event)
      .def(
          "__eq__", [](const Device& self, const Device& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const Device& self) { return self.place().ordinal; })
      .def("__getstate__", [](const Device& self) { return to_string(self.place()); })
      .def("__setstate__",
           [](Device* self, std::string_view place) {
             ::new (self) Device(without_gil([&] { return Device::of(Place::parse(place)); }));
           })
      .def("__repr__",
           [](const Device& self) { return text("<tenure.Device {}>", to_string(self.place())); });
  make_copyable(device);
  nb::class_<Partition, Handle>(module, "Partition", doc::partition)
      .def_prop_ro("multiprocessors", &Partition::multiprocessors,
                   "The number of multiprocessors, after the driver's rounding.")
      .def(
          "create_stream",
          [](const Partition& self, int priority, bool ordered) {
            return self.create_stream({.priority = priority, .ordered = ordered});
          },
          nb::kw_only(), "priority"_a = 0, "ordered"_a = false, NoGil(), doc::partition_stream)
      .def("__repr__", [](nb::pointer_and_handle<Partition> self) {
        return describe(self.h, text("of {} multiprocessors", self.p->multiprocessors()));
      });
  bind_core_dumps(module);
  bind_event(module);
  bind_stream(module);
}

}  // namespace tenure::python
