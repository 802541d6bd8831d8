/// `tenure.Tensor` and its views.
#include "docstrings/tensor.hpp"
#include "binding.hpp"

namespace tenure::python {
namespace {

void deallocate(PyObject* object) {
  auto* self = reinterpret_cast<TensorObject*>(object);
  Py_XDECREF(self->interface_exports);
  std::destroy_at(&self->tensor);
  TensorObject::Recycle()(self);
  TensorObject::type().dec_ref();
}

nb::object view_of(const TensorObject& self, Tensor view) {
  return TensorObject::make(std::move(view), self.unfenced);
}

/// Accepts both `reshape(2, 3)` and `reshape((2, 3))`.
Dims spread_dims(const nb::args& values) {
  return to_dims(values.size() == 1 ? nb::handle(values[0]) : nb::handle(values));
}

/// NumPy's basic indexing.
Tensor index(Tensor view, nb::handle key) {
  const nb::tuple items =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  int ellipses = 0;
  auto unnamed = static_cast<int>(view.rank());
  for (const nb::handle item : items) {
    ellipses += item.is(Py_Ellipsis) ? 1 : 0;
    unnamed -= item.is(Py_Ellipsis) || item.is_none() ? 0 : 1;
  }
  if (ellipses > 1) throw nb::index_error("index a tensor: there can be only one ellipsis");
  if (unnamed < 0) {
    throw nb::index_error(
        text("index a tensor: too many indices for rank {}", view.rank()).c_str());
  }
  int axis = 0;
  for (const nb::handle item : items) {
    if (item.is(Py_Ellipsis)) {
      axis += unnamed;
    } else if (item.is_none()) {
      view = view.unsqueeze(axis++);
    } else if (PySlice_Check(item.ptr())) {
      Py_ssize_t begin = 0;
      Py_ssize_t end = 0;
      Py_ssize_t step = 0;
      if (PySlice_Unpack(item.ptr(), &begin, &end, &step) != 0) throw PythonError();
      view = view.slice(axis++, begin, end, step);
    } else if (PyIndex_Check(item.ptr()) != 0 && !PyBool_Check(item.ptr())) {
      const std::int64_t at = detail::to_integer(item.ptr());
      const std::int64_t extent = view.shape()[axis];
      if (at < -extent || at >= extent) {
        throw nb::index_error(
            text("index a tensor: {} is outside an axis of {} elements", at, extent).c_str());
      }
      view = view.select(axis, at);
    } else {
      detail::refuse_type("index a tensor: only integers, slices, ... and None give a view, not %R",
                          item.ptr());
    }
  }
  return view;
}

/// Converts a device, or a name that `Tensor.place` could have.
Place to_place(nb::handle object) {
  if (nb::isinstance<Device>(object)) return nb::cast<const Device&>(object);
  if (!nb::isinstance<nb::str>(object)) {
    detail::refuse_type("a place is a Device or a name such as 'cuda:0', not %R", object.ptr());
  }
  return Place::parse(nb::cast<std::string_view>(object));
}

template <class Get>
void property(const char* name, const char* docstring, Get get) {
  TensorObject::type().attr(name) = nb::handle(reinterpret_cast<PyObject*>(&PyProperty_Type))(
      nb::cpp_function([get](TensorObject& self) { return get(self.tensor); }, nb::is_method(),
                       docstring),
      nb::none(), nb::none(), docstring);
}

void bind_properties() {
  property("shape", "The extent of each axis.",
           [](const Tensor& t) { return to_tuple(t.shape()); });
  property("strides", "The stride of each axis, in elements.",
           [](const Tensor& t) { return to_tuple(t.strides()); });
  property("dtype", "The name of the element type, such as 'float32'.",
           [](const Tensor& t) { return to_string(t.dtype()); });
  property("place", "Where the memory is, such as 'host', 'pinned', 'cuda:0' or 'managed:0'.",
           [](const Tensor& t) { return to_string(t.place()); });
  property("device", "The device that the memory belongs to. Pinned memory belongs to the host.",
           [](const Tensor& t) { return Device::of(t.place()); });
  property("ndim", "The number of axes.", [](const Tensor& t) { return t.rank(); });
  property("size", "The number of elements.", [](const Tensor& t) { return t.size(); });
  property("address", "The address of the first element. The number keeps nothing alive.",
           [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.data()); });
  property("is_contiguous", "Whether the tensor is row-major, with no gaps.",
           [](const Tensor& t) { return t.is_contiguous(); });
  property("is_read_only", "Whether commands refuse to write the tensor.",
           [](const Tensor& t) { return t.is_read_only(); });
  tensor_method("__len__", [](TensorObject& self) {
    if (self.tensor.rank() == 0) throw nb::type_error("a tensor of rank 0 has no length");
    return self.tensor.shape()[0];
  });
  tensor_method("__bool__", [](TensorObject& /*self*/) { return true; });
  tensor_method("__repr__", [](TensorObject& self) {
    const Tensor& t = self.tensor;
    return text("<tenure.Tensor {} {} on {}, strides {}{}>", to_string(t.dtype()),
                to_string(t.shape()), to_string(t.place()), to_string(t.strides()),
                t.is_read_only() ? ", read-only" : "");
  });
}

void bind_views() {
  tensor_method(
      "__getitem__",
      [](TensorObject& self, nb::handle key) { return view_of(self, index(self.tensor, key)); },
      "key"_a.none(), doc::getitem);
  tensor_method(
      "permute",
      [](TensorObject& self, const nb::args& axes) {
        return view_of(self, self.tensor.permute(spread_dims(axes)));
      },
      doc::permute);
  tensor_method(
      "reshape",
      [](TensorObject& self, const nb::args& shape) {
        return view_of(self, self.tensor.reshape(spread_dims(shape)));
      },
      doc::reshape);
  tensor_method(
      "broadcast",
      [](TensorObject& self, const nb::args& shape) {
        return view_of(self, self.tensor.broadcast(spread_dims(shape)));
      },
      doc::broadcast);
  tensor_method(
      "squeeze",
      [](TensorObject& self, std::optional<int> axis) {
        return view_of(self, self.tensor.squeeze(axis));
      },
      "axis"_a = nb::none(), doc::squeeze);
  tensor_method(
      "unsqueeze",
      [](TensorObject& self, int axis) { return view_of(self, self.tensor.unsqueeze(axis)); },
      "axis"_a, doc::unsqueeze);
  tensor_method(
      "reinterpret",
      [](TensorObject& self, nb::handle dtype) {
        return view_of(self, self.tensor.reinterpret(to_dtype(dtype)));
      },
      "dtype"_a, doc::reinterpret);
  tensor_method(
      "as_read_only", [](TensorObject& self) { return view_of(self, self.tensor.as_read_only()); },
      doc::as_read_only);
  tensor_method(
      "expect",
      [](TensorObject& self, nb::handle dtype, nb::handle shape, nb::handle place, bool contiguous,
         bool writable, const char* name) {
        Expectation expected{.contiguous = contiguous, .writable = writable, .name = name};
        if (!dtype.is_none()) expected.dtype = to_dtype(dtype);
        if (!shape.is_none()) expected.shape = to_dims(shape);
        if (!place.is_none()) expected.place = to_place(place);
        self.tensor.expect(expected);
        return nb::borrow(&self.base);
      },
      nb::kw_only(), "dtype"_a = nb::none(), "shape"_a = nb::none(), "place"_a = nb::none(),
      "contiguous"_a = false, "writable"_a = false, "name"_a = "tensor", doc::expect);
}

}  // namespace

nb::object TensorObject::make(Tensor&& tensor, bool unfenced) {
  nb::object object = make_in_place([&] { return std::move(tensor); });
  reinterpret_cast<TensorObject*>(object.ptr())->unfenced = unfenced;
  return object;
}

const Tensor& TensorObject::for_use_on(const Stream& stream) {
  if (unfenced && (!stream || detail::number_of(stream) != detail::legacy_stream ||
                   stream.device().place().ordinal != tensor.place().ordinal)) {
    detail::mark_ready(tensor, {detail::legacy_stream, tensor.place().ordinal});
    unfenced = false;
  }
  return tensor;
}

nb::tuple to_tuple(const Dims& dims) {
  nb::list list;
  for (const std::int64_t value : dims) list.append(value);
  return nb::tuple(list);
}

DType to_dtype(nb::handle object) {
  const nb::str name(PyType_Check(object.ptr()) ? object.attr("__name__") : nb::borrow(object));
  std::string_view spelling = name.c_str();
  if (spelling.starts_with("torch.")) spelling.remove_prefix(spelling.find('.') + 1);
  return DType::parse(spelling);
}

void bind_tensor(nb::module_& module) {
  static std::array<PyType_Slot, 3> slots{{{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                           {Py_tp_doc, const_cast<char*>(doc::tensor)}}};
  static PyType_Spec spec{"tenure.Tensor", sizeof(TensorObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  TensorObject::python_type =
      reinterpret_cast<PyTypeObject*>(detail::checked(PyType_FromSpec(&spec)).release());
  module.attr("Tensor") = TensorObject::type();
  bind_properties();
  bind_views();
}

}  // namespace tenure::python
