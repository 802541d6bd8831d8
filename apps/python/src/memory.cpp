/// Where tensors come from. Python has no `Buffer`: a tensor of uint8 serves.
#include "docstrings/memory.hpp"
#include "api.hpp"

namespace tenure::python {
namespace {

nb::handle statistics_type;
nb::handle exported_type;

Layout to_layout(nb::handle shape, nb::handle dtype) { return {to_dims(shape), to_dtype(dtype)}; }

Layout to_layout(nb::handle shape, nb::handle dtype, nb::handle strides) {
  return strides.is_none() ? to_layout(shape, dtype)
                           : Layout(to_dims(shape), to_dims(strides), to_dtype(dtype));
}

nb::object empty(const MemoryResource& memory, nb::handle shape, nb::handle dtype) {
  const Layout layout = to_layout(shape, dtype);
  return TensorObject::make(
      without_gil([&] { return memory.empty(layout.shape(), layout.dtype()); }));
}

nb::object grow(const MemoryResource& self, TensorObject& object, nb::handle shape) {
  const Tensor& tensor = object.tensor;
  tensor.expect({.contiguous = true, .name = "grow"});
  const Layout layout(to_dims(shape), tensor.dtype());
  const Buffer start(tensor, tensor.data(), tensor.layout().span_bytes(),
                     {.place = tensor.place(), .read_only = tensor.is_read_only()});
  return TensorObject::make(
      without_gil([&] { return self.grow(start, layout.span_bytes()).view(layout); }));
}

nb::object from_address(std::uintptr_t address, nb::handle shape, nb::handle dtype,
                        nb::handle place, nb::handle owner, nb::handle strides, bool read_only) {
  const Layout layout = to_layout(shape, dtype, strides);
  const MemoryOptions options{.place = place_of(place), .read_only = read_only};
  const MemoryRange range = tenure::detail::range_of(to_pointer(address), layout);
  // An owner of its own tells the pending budget of the memory.
  const Handle memory = own(0, {.keeps_alive = to_handle(owner), .memory = range});
  return TensorObject::make(Tensor(memory, to_pointer(address), layout, options));
}

void bind_resource(nb::module_& module) {
  statistics_type =
      add_record(module, "MemoryStatistics",
                 "A memory resource's use of memory, from `MemoryResource.statistics`.");
  nb::class_<MemoryResource, Handle>(module, "MemoryResource", doc::resource)
      .def_prop_ro(
          "place", [](const MemoryResource& self) { return to_string(self.place()); },
          "The place of the resource's memory, such as 'cuda:0'.")
      .def("empty", empty, "shape"_a, "dtype"_a, doc::resource_empty)
      .def("grow", grow, "tensor"_a, "shape"_a, doc::grow)
      .def(
          "statistics",
          [](const MemoryResource& self) {
            const MemoryStatistics all = without_gil([&] { return self.statistics(); });
            return statistics_type("used_bytes"_a = all.used_bytes,
                                   "reserved_bytes"_a = all.reserved_bytes,
                                   "peak_reserved_bytes"_a = all.peak_reserved_bytes);
          },
          doc::statistics)
      .def("trim", &MemoryResource::trim, "keep"_a = 0, NoGil(), doc::trim)
      .def("__repr__", [](nb::pointer_and_handle<MemoryResource> self) {
        return describe(self.h, "on " + to_string(self.p->place()));
      });
}

void bind_sources() {
  bound_class<Device>()
      .def(
          "empty",
          [](const Device& self, nb::handle shape, nb::handle dtype, bool pinned) {
            return empty(without_gil([&] { return pinned ? self.pinned_memory() : self.memory(); }),
                         shape, dtype);
          },
          "shape"_a, "dtype"_a, nb::kw_only(), "pinned"_a = false, doc::device_empty)
      .def("memory", &Device::memory, NoGil(), doc::memory)
      .def("pinned_memory", &Device::pinned_memory, NoGil(), doc::pinned_memory)
      .def("plain_memory", &Device::plain_memory, NoGil(), doc::plain_memory)
      .def("managed_memory", &Device::managed_memory, NoGil(), doc::managed_memory)
      .def("shareable_memory", &Device::shareable_memory, NoGil(), doc::shareable_memory)
      .def(
          "create_pool",
          [](const Device& self, std::optional<std::size_t> threshold,
             std::optional<std::size_t> most, bool reuse) {
            return self.create_pool({.release_threshold_bytes = threshold.value_or(unlimited),
                                     .max_bytes = most.value_or(unlimited),
                                     .reuse = reuse});
          },
          nb::kw_only(), "release_threshold_bytes"_a = nb::none(), "max_bytes"_a = nb::none(),
          "reuse"_a = true, NoGil(), doc::create_pool)
      .def("create_virtual_memory", &Device::create_virtual_memory, "capacity"_a, NoGil(),
           doc::create_virtual_memory)
      .def("free_bytes", &Device::free_bytes, NoGil(), doc::free_bytes)
      .def(
          "can_reach",
          [](const Device& self, nb::handle place) { return self.can_reach(place_of(place)); },
          "place"_a, doc::can_reach)
      .def("can_access_peer", &Device::can_access_peer, "peer"_a, NoGil(), doc::can_access_peer)
      .def("enable_peer_access", &Device::enable_peer_access, "peer"_a, NoGil(),
           doc::enable_peer_access);

  bound_class<Stream>()
      .def(
          "empty",
          [](const Stream& self, nb::handle shape, nb::handle dtype, const MemoryResource* memory) {
            const Layout layout = to_layout(shape, dtype);
            return TensorObject::make(without_gil([&] {
              return memory != nullptr ? self.allocate(layout.span_bytes(), *memory).view(layout)
                                       : self.empty(layout.shape(), layout.dtype());
            }));
          },
          "shape"_a, "dtype"_a, nb::kw_only(), "memory"_a = nb::none(), doc::stream_empty)
      .def(
          "prefetch",
          [](const Stream& self, nb::handle object, nb::handle to) {
            const Place place = to.is_none() ? self.device().place() : place_of(to);
            const Tensor tensor = Operands(self, Operands::Last::yes).tensor(object);
            without_gil([&] { prefetch(self, tensor, place); });
          },
          "tensor"_a, "to"_a = nb::none(), doc::prefetch);
}

void bind_sharing(nb::module_& module) {
  exported_type =
      add_record(module, "ExportedMemory",
                 "What another process needs to map an allocation, from `export_memory`.");
  module.def(
      "export_memory",
      [](TensorObject& object) {
        const Tensor& tensor = object.for_use_on(any_stream);
        const ExportedMemory exported = without_gil([&] { return export_memory(tensor); });
        const nb::object descriptor =
            nb::module_::import_("tenure").attr("own")(*exported.descriptor);
        nb::cast<Handle>(descriptor).keep_alive(exported.descriptor);
        return exported_type("descriptor"_a = descriptor, "bytes"_a = exported.bytes,
                             "offset"_a = exported.offset);
      },
      "tensor"_a, doc::export_memory);
  module.def(
      "import_memory",
      [](const Device& device, int descriptor, std::size_t bytes, nb::handle shape,
         nb::handle dtype, nb::handle strides, std::size_t offset) {
        if (shape.is_none() && !strides.is_none()) {
          throw UsageError("import memory: strides need a shape");
        }
        const Buffer whole = without_gil([&] { return import_memory(device, descriptor, bytes); });
        const DType element = to_dtype(dtype);
        const auto elements = static_cast<std::int64_t>((bytes - std::min(offset, bytes)) * 8 /
                                                        std::max(element.storage_bits(), 1));
        return TensorObject::make(whole.view(
            shape.is_none() ? Layout({elements}, element) : to_layout(shape, dtype, strides),
            offset));
      },
      "device"_a, "descriptor"_a, "bytes"_a, nb::kw_only(), "shape"_a = nb::none(),
      "dtype"_a = "uint8", "strides"_a = nb::none(), "offset"_a = 0, doc::import_memory);
}

}  // namespace

void bind_memory(nb::module_& module) {
  bind_sharing(module);
  bind_resource(module);
  bind_sources();
  module.def(
      "advise",
      [](nb::handle object, std::string_view name, nb::handle place) {
        constexpr std::array names{"read_mostly",           "not_read_mostly", "preferred_location",
                                   "no_preferred_location", "accessed_by",     "not_accessed_by"};
        static_assert(names.size() == static_cast<std::size_t>(Advice::not_accessed_by) + 1);
        const auto advice = static_cast<Advice>(choose("advise: the advice", name, names));
        const Place where = place.is_none() ? Place() : place_of(place);
        const Tensor tensor = Operands(any_stream).tensor(object);
        without_gil([&] { advise(tensor, advice, where); });
      },
      "tensor"_a, "advice"_a, "place"_a = nb::none(), doc::advise);
  module.def("from_address", from_address, "address"_a, "shape"_a, "dtype"_a, nb::kw_only(),
             "place"_a, "owner"_a.none(), "strides"_a = nb::none(), "read_only"_a = false,
             doc::from_address);
}

}  // namespace tenure::python
