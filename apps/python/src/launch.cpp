/// Kernels, `Stream.launch`, and the native half of `Kernel.launch`.
#include "docstrings/launch.hpp"
#include "modules/support/names.hpp"
// Last, since it imports.
#include "api.hpp"

namespace tenure::python {
namespace {

nb::handle kernel_type;

template <class T>
T convert(nb::handle value, std::string_view name) {
  T converted{};
  if (!nb::try_cast(value, converted)) {
    throw nb::type_error(text("launch: {} cannot be {}", name, nb::repr(value).c_str()).c_str());
  }
  return converted;
}

const Kernel& to_kernel(nb::handle object) {
  if (!object.type().is(kernel_type) || !nb::inst_ready(object)) {
    detail::refuse_type("launch: the first argument must be a Kernel, not %R", object.ptr());
  }
  return *nb::inst_ptr<Kernel>(object);
}

/// The argument list of the last launch, kept so that the next launch reuses its capacity. Guarded
/// by the GIL.
Arguments spare_list;

void launch_kernel(const Stream& stream, const Kernel& kernel, const LaunchOptions& options,
                   std::span<PyObject* const> values, Operands& operands) {
  Arguments list = std::move(spare_list);
  add_arguments(list, kernel, values, operands);
  without_gil([&] {
    operands.record_uses();
    stream.launch(kernel, options, list);
  });
  list.clear();
  spare_list = std::move(list);
  operands.note_writes();
}

PyObject* launch(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return entry_point([&] {
    const Stream& stream = *nb::inst_ptr<Stream>(self);
    if (count < 3 || !nb::inst_ready(self)) {
      if (count != 1 || keywords != nullptr || !nb::inst_ready(self) ||
          !try_replay(stream, arguments[0])) {
        throw nb::type_error(
            "call it as stream.launch(kernel, grid, block, *arguments) or "
            "stream.launch(executable)");
      }
      return Py_NewRef(Py_None);
    }
    const Kernel& kernel = to_kernel(arguments[0]);
    Operands operands(stream);
    LaunchOptions options{.grid = to_dim3(arguments[1]), .block = to_dim3(arguments[2])};
    for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_Size(keywords); ++i) {
      set_launch_option(options, PyTuple_GetItem(keywords, i), arguments[count + i], operands);
    }
    launch_kernel(stream, kernel, options, std::span(arguments, count).subspan(3), operands);
    return Py_NewRef(Py_None);
  });
}

/// The current streams of PyTorch and CuPy, as far as a launch has tensors of theirs.
class CurrentStreams {
 public:
  CurrentStreams(const Kernel& kernel, std::span<PyObject* const> values) {
    const int ordinal = backend::Handles::get(kernel, "launch").device().place().ordinal;
    PyObject* previous_type = nullptr;
    for (PyObject* given : values) {
      PyObject* value = unwrapped(given).ptr();
      if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
          std::exchange(previous_type, detail::type_of(value)) == detail::type_of(value)) {
        continue;
      }
      const detail::Producer producer = detail::producer_of(value);
      if (producer.framework != detail::Framework::torch &&
          producer.framework != detail::Framework::cupy) {
        continue;
      }
      if (!first) framework = producer.framework;
      Stream& stream = producer.framework == framework ? first : second;
      if (!stream) stream = detail::current_stream_of(producer, ordinal);
    }
    if (first) return;
    throw UsageError(
        text("launch '{}': no argument is a tensor of PyTorch or CuPy, so there is no current "
             "stream; name one, with stream.launch(kernel, ...)",
             support::source_name(kernel.name())));
  }

  /// The library of the first such tensor, and its stream.
  detail::Framework framework = detail::Framework::other;
  Stream first;
  /// Empty unless there are tensors of both libraries.
  Stream second;
};

/// Takes a kernel, a grid, a block, a tuple of arguments and a dict of options.
PyObject* launch_on_current_stream(PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
  return entry_point([&] {
    if (count != 5 || !PyTuple_Check(given[3]) || !PyDict_Check(given[4]))
      throw nb::type_error("call it as kernel.launch(grid, block, *arguments)");
    const Kernel& kernel = to_kernel(given[0]);
    FewOf<PyObject*> arguments(PyTuple_Size(given[3]));
    for (Py_ssize_t index = 0; PyObject*& each : arguments)
      each = PyTuple_GetItem(given[3], index++);
    const std::span<PyObject* const> values(arguments.data(), arguments.size());

    const CurrentStreams streams(kernel, values);
    Operands operands(streams.first, Operands::Last::no, streams.framework);
    LaunchOptions options{.grid = to_dim3(given[1]), .block = to_dim3(given[2])};
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(given[4], &position, &name, &value) != 0;) {
      set_launch_option(options, name, value, operands);
    }
    launch_kernel(streams.first, kernel, options, values, operands);
    // The other library's later work must see the results too. Nothing runs in a capture.
    if (streams.second && detail::number_of(streams.second) != detail::number_of(streams.first)) {
      without_gil([&] {
        if (!streams.first.is_capturing()) streams.second.wait(streams.first);
      });
    }
    return Py_NewRef(Py_None);
  });
}

/// The kernels that compiled graphs name by number. PyTorch does not say when it drops a graph, so
/// the kernels are never released. They are numbered in order of first use, so that PyTorch's cache
/// keys repeat in the next process.
struct TracedKernels {
  nb::list kernels;
  /// The `_tracing_key` of each kernel, by its native function and its signature.
  nb::dict keys;
};

/// What torch.compile guards on: the kernel's number, an "r" or a "w" for each parameter, and how
/// many variables the kernel uses. None until the kernel is traced, so that a failing guard or a
/// debugger keeps no kernel.
nb::object tracing_key(nb::handle self) {
  const auto& code = backend::Handles::get(to_kernel(self), "trace a launch").description();
  auto& traced = detail::the<TracedKernels>();
  const nb::tuple identity =
      nb::make_tuple(reinterpret_cast<std::uintptr_t>(code.function), self.attr("signature"),
                     self.attr("inferred_signature").is_none());
  if (!traced.keys.contains(identity)) {
    const nb::handle guards = detail::loaded_module("torch._guards");
    if (!guards || guards.attr("TracingContext").attr("try_get")().is_none()) return nb::none();
    std::string modes;
    for (const Parameter& parameter : code.parameters)
      modes += parameter.writes || parameter.form == Parameter::Form::value ? 'w' : 'r';
    traced.keys[identity] = text("{} {} {}", traced.kernels.size(), modes, code.variables.size());
    traced.kernels.append(self);
  }
  return traced.keys[identity];
}

}  // namespace

Dim3 to_dim3(nb::handle object) {
  if (PyLong_CheckExact(object.ptr())) {
    if (const long long extent = PyLong_AsLongLong(object.ptr()); extent != -1) return extent;
    PyErr_Clear();
  }
  const Dims dims = to_dims(object);
  if (dims.empty() || dims.size() > 3) {
    throw UsageError(text("launch: {} must have one to three extents", to_string(dims)));
  }
  return {dims[0], dims.size() > 1 ? dims[1] : 1, dims.size() > 2 ? dims[2] : 1};
}

void set_launch_option(LaunchOptions& options, nb::handle keyword, nb::handle value,
                       Operands& operands) {
  const auto name = nb::cast<std::string_view>(keyword);
  if (name == "shared_bytes") {
    options.shared_bytes = convert<std::size_t>(value, name);
  } else if (name == "cluster") {
    if (!value.is_none()) options.cluster = to_dim3(value);
  } else if (name == "cooperative") {
    options.cooperative = convert<bool>(value, name);
  } else if (name == "programmatic") {
    options.programmatic = convert<bool>(value, name);
  } else if (name == "priority") {
    if (!value.is_none()) options.priority = convert<int>(value, name);
  } else if (name == "retain") {
    options.retain = operands.retained(value);
  } else {
    throw nb::type_error(text("launch: there is no option '{}'", name).c_str());
  }
}

void bind_launch(nb::module_& module) {
  kernel_type =
      nb::class_<Kernel, Handle>(module, "Kernel", doc::kernel)
          .def_prop_ro("name", &Kernel::name,
                       "The kernel's symbol, which is mangled unless the kernel is `extern \"C\"`.")
          .def_prop_ro("device", &Kernel::device, "The device on which the kernel is loaded.")
          .def(
              "typed",
              [](const Kernel& self, std::string_view signature) {
                return self.typed(Signature::parse(signature));
              },
              "signature"_a, doc::typed)
          .def("strict", &Kernel::strict, NoGil(), doc::strict);

  // Dynamo reads a C descriptor and guards on its value. It would try to trace a `property`.
  static PyGetSetDef key{"_tracing_key",
                         [](PyObject* self, void* /*closure*/) {
                           return entry_point([&] { return tracing_key(self).release().ptr(); });
                         },
                         nullptr, nullptr, nullptr};
  kernel_type.attr(key.name) = nb::steal(
      detail::checked(PyDescr_NewGetSet(reinterpret_cast<PyTypeObject*>(kernel_type.ptr()), &key))
          .release());
  module.def(
      "_traced_kernel",
      [](std::size_t number) -> nb::object {
        return nb::object(detail::the<TracedKernels>().kernels)[nb::int_(number)];
      },
      "number"_a);

  // This method bypasses nanobind, which would build a tuple of the arguments.
  static PyMethodDef method{"launch",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(launch)),
                            METH_FASTCALL | METH_KEYWORDS, doc::launch};
  const nb::handle type = nb::type<Stream>();
  type.attr("launch") = nb::steal(
      detail::checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method))
          .release());
  static std::array<PyMethodDef, 2> functions{
      {{"_launch_on_current_stream",
        reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(launch_on_current_stream)),
        METH_FASTCALL, nullptr}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw nb::python_error();
}

}  // namespace tenure::python
