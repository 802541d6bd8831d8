/// Python's spellings of devices, paths, enumerations and records.
#include "api.hpp"

namespace tenure::python {

Device try_device(nb::handle object) {
  if (nb::isinstance<Device>(object)) return nb::cast<Device>(object);
  if (const nb::handle cupy = detail::loaded_module("cupy.cuda");
      cupy && nb::isinstance(object, cupy.attr("Device"))) {
    const int ordinal = nb::cast<int>(object.attr("id"));
    return without_gil([&] { return Device::cuda(ordinal); });
  }
  const nb::object type = nb::getattr(object, "type", nb::none());
  if (!nb::isinstance<nb::str>(type) || !nb::hasattr(object, "index")) return {};
  const auto name = nb::cast<std::string_view>(type);
  if (name == "cpu") return without_gil(Device::host);
  if (name != "cuda") throw UsageError(text("use a device: '{}' is neither cuda nor cpu", name));
  nb::object index = object.attr("index");
  if (index.is_none()) {  // To PyTorch that means its current device.
    const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
    const bool chosen = !torch.is_none() && nb::bool_(torch.attr("cuda").attr("is_initialized")());
    index = !chosen ? nb::int_(0) : torch.attr("cuda").attr("current_device")();
  }
  int ordinal = 0;
  if (!nb::try_cast(index, ordinal)) return {};
  return without_gil([&] { return Device::cuda(ordinal); });
}

Device device_or_none(nb::handle object) {
  if (object.is_none()) return {};
  Device device = try_device(object);
  if (!device) detail::refuse_type("%R is neither a Device nor a torch.device", object.ptr());
  return device;
}

Place place_of(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return Place::parse(nb::cast<std::string_view>(object));
  if (const Device device = try_device(object)) return device;
  detail::refuse_type("a place is a Device or a name such as 'cuda:0', not %R", object.ptr());
}

std::string to_path(nb::handle object) {
  return to_bytes(nb::module_::import_("os").attr("fsencode")(object));
}

nb::str from_path(std::string_view path) {
  return nb::steal<nb::str>(detail::checked(PyUnicode_DecodeFSDefaultAndSize(
                                                path.data(), static_cast<Py_ssize_t>(path.size())))
                                .release());
}

bool is_path_like(nb::handle object) { return nb::hasattr(object.type(), "__fspath__"); }

std::string to_bytes(nb::handle object) {
  const bool is_text = nb::isinstance<nb::str>(object);
  if (!is_text && PyObject_CheckBuffer(object.ptr()) == 0) {
    detail::refuse_type("expected a str, bytes or an os.PathLike, not %R", object.ptr());
  }
  const detail::Object bytes = detail::checked(is_text ? PyUnicode_AsUTF8String(object.ptr())
                                                       : PyBytes_FromObject(object.ptr()));
  return {PyBytes_AsString(bytes.get()), static_cast<std::size_t>(PyBytes_Size(bytes.get()))};
}

nb::str from_text(std::string_view bytes) {
  return nb::steal<nb::str>(
      detail::checked(
          PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace"))
          .release());
}

std::size_t choose(std::string_view what, std::string_view given,
                   std::span<const char* const> names) {
  std::string all;
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (given == names[index]) return index;
    all += text("{}'{}'", index == 0 ? "" : ", ", names[index]);
  }
  throw UsageError(text("{} is '{}'; it must be one of {}", what, given, all));
}

nb::handle add_record(nb::module_& module, const char* name, const char* doc) {
  nb::dict members;
  members["__doc__"] = doc;
  members["__module__"] = "tenure";
  const nb::object base = nb::module_::import_("types").attr("SimpleNamespace");
  nb::object type = base.type()(name, nb::make_tuple(base), members);
  module.attr(name) = type;
  return type.release();
}

void make_copyable(nb::handle type) {
  const auto add = [&](const char* name, auto function) {
    nb::cpp_function_def(function, nb::scope(type), nb::name(name), nb::is_method());
  };
  add("__copy__", [](nb::object self) { return self; });
  add("__deepcopy__", [](nb::object self, nb::handle /*memo*/) { return self; });
  // What protocol 2 does by itself, for the older ones too.
  add("__reduce__", [](nb::handle self) {
    return nb::make_tuple(nb::module_::import_("copyreg").attr("__newobj__"),
                          nb::make_tuple(self.type()), self.attr("__getstate__")());
  });
}

}  // namespace tenure::python
