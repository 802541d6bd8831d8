/// Kernels, their arguments, and `Stream.launch`.
#include "modules/support/names.hpp"
// Last, since it imports.
#include "api.hpp"

namespace tenure::python {
namespace {

/// The result of `strided`, `address_of`, `unmanaged`, `reads`, `writes` or `as_is`. A tensor is
/// imported only at the launch, when the stream is known.
struct Passed {
  enum class How : std::uint8_t { strided, address, unmanaged, reads, writes, as_is };

  How how;
  nb::object tensor{};
  std::uintptr_t address = 0;

  [[nodiscard]] bool is_mark() const noexcept { return how == How::reads || how == How::writes; }
  [[nodiscard]] tenure::detail::Mode mode() const noexcept {
    return how == How::reads ? tenure::detail::Mode::reads : tenure::detail::Mode::writes;
  }
};

nb::handle kernel_type;
nb::handle passed_type;

}  // namespace

bool is_tensor(nb::handle value) {
  if (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr())) return false;
  const detail::Producer producer = detail::producer_of(value.ptr());
  return producer.table != nullptr || producer.has_method;
}

std::pair<nb::handle, tenure::detail::Mode> without_mode(nb::handle object) {
  const Passed* passed = object.type().is(passed_type) ? nb::inst_ptr<Passed>(object) : nullptr;
  if (passed == nullptr || !passed->is_mark()) return {object, tenure::detail::Mode::unknown};
  return {passed->tensor, passed->mode()};
}

void add_argument(Arguments& list, nb::handle value, const Parameter* parameter,
                  Operands& operands) {
  if (value.is_none()) {
    list.add(nullptr);
  } else if (is_tensor(value)) {
    if (parameter != nullptr && parameter->form == Parameter::Form::strided) {
      list.add(strided(operands.tensor(value)));
    } else {
      list.add(operands.tensor(value));
    }
  } else if (value.type().is(tensor_map_type)) {
    list.add(nb::cast<const TensorMap&>(value));
  } else if (value.type().is(condition_type)) {
    list.add(nb::cast<Condition>(value));
  } else if (!value.type().is(passed_type)) {
    convert_value(value, parameter, [&](std::span<const std::byte> bytes, DType dtype) {
      list.add_bytes(bytes, dtype);
    });
  } else if (const Passed& passed = *nb::inst_ptr<Passed>(value);
             passed.how == Passed::How::strided) {
    list.add(strided(operands.tensor(passed.tensor)));
  } else if (passed.is_mark()) {
    add_argument(list, passed.tensor, parameter, operands);
    mark_last(list, passed.mode());
  } else if (passed.how == Passed::How::as_is) {
    if (is_plain_number(passed.tensor)) {
      throw UsageError("a Python number has no size for as_is; pass one such as numpy.int32(x)");
    }
    // Without its dtype, the parameter converts nothing.
    const Parameter untyped{.form =
                                parameter != nullptr ? parameter->form : Parameter::Form::value};
    add_argument(list, passed.tensor, &untyped, operands);
    tenure::detail::mark_last_as_is(list);
  } else if (passed.how == Passed::How::address) {
    list.add(address_of(operands.tensor(passed.tensor)));
  } else {
    list.add(unmanaged(reinterpret_cast<void*>(passed.address)));  // NOLINT(*-no-int-to-ptr)
  }
}

Handle retained_with_mode(nb::handle object, Operands& operands) {
  if (!object.type().is(passed_type) || !nb::inst_ptr<Passed>(object)->is_mark()) return {};
  const Passed& passed = *nb::inst_ptr<Passed>(object);
  if (is_tensor(passed.tensor)) {
    return tenure::detail::Marked<Tensor>{operands.tensor(passed.tensor), passed.mode()};
  }
  return tenure::detail::Marked<Handle>{operands.retained(passed.tensor), passed.mode()};
}

const Parameter* parameter_for(const Kernel& kernel, std::size_t index) {
  const auto& parameters = backend::Handles::get(kernel, "launch").description().parameters;
  return index < parameters.size() ? &parameters[index] : nullptr;
}

namespace {

template <class T>
T convert(nb::handle value, std::string_view name) {
  T converted{};
  if (!nb::try_cast(value, converted)) {
    throw nb::type_error(text("launch: {} cannot be {}", name, nb::repr(value).c_str()).c_str());
  }
  return converted;
}

/// The list of the last launch, for its capacity. Guarded by the GIL.
Arguments spare_list;

PyObject* launch(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return entry_point([&] {
    const Stream& stream = *nb::inst_ptr<Stream>(self);
    if (count < 3 || !nb::inst_ready(self)) {
      Executable executable;
      if (count != 1 || keywords != nullptr || !nb::inst_ready(self) ||
          !nb::try_cast(nb::handle(arguments[0]), executable, false)) {
        throw nb::type_error(
            "call it as stream.launch(kernel, grid, block, *arguments) or "
            "stream.launch(executable)");
      }
      without_gil([&] { stream.launch(executable); });
      return Py_NewRef(Py_None);
    }
    if (!nb::handle(arguments[0]).type().is(kernel_type) || !nb::inst_ready(arguments[0])) {
      detail::refuse_type("launch: the first argument must be a Kernel, not %R", arguments[0]);
    }
    const Kernel& kernel = *nb::inst_ptr<Kernel>(arguments[0]);
    Operands operands(stream);
    LaunchOptions options{.grid = to_dim3(arguments[1]), .block = to_dim3(arguments[2])};
    for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_Size(keywords); ++i) {
      const auto name = nb::cast<std::string_view>(nb::handle(PyTuple_GetItem(keywords, i)));
      if (!set_launch_option(options, name, arguments[count + i], operands)) {
        throw nb::type_error(text("launch: there is no option '{}'", name).c_str());
      }
    }
    Arguments list = std::move(spare_list);
    add_arguments(list, kernel, std::span(arguments, count).subspan(3), operands);
    without_gil([&] { stream.launch(kernel, options, list); });
    list.clear();
    spare_list = std::move(list);
    return Py_NewRef(Py_None);
  });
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

bool set_launch_option(LaunchOptions& options, std::string_view name, nb::handle value,
                       Operands& operands) {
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
    return false;
  }
  return true;
}

void add_arguments(Arguments& list, const Kernel& kernel, std::span<PyObject* const> values,
                   Operands& operands) {
  const std::size_t count =
      backend::Handles::get(kernel, "launch").description().parameter_sizes.size();
  if (count != values.size()) {
    throw UsageError(text("launch '{}': it takes {} arguments, but {} were given",
                          support::source_name(kernel.name()), count, values.size()));
  }
  for (std::size_t index = 0; index < values.size(); ++index) {
    try {
      add_argument(list, values[index], parameter_for(kernel, index), operands);
    } catch (const UsageError& error) {
      throw UsageError(text("launch '{}': argument {}: {}", support::source_name(kernel.name()),
                            index, error.what()));
    }
  }
}

void bind_launch(nb::module_& module) {
  kernel_type = nb::class_<Kernel, Handle>(module, "Kernel", "A loaded __global__ function.")
                    .def_prop_ro("name", &Kernel::name, "Its symbol.")
                    .def_prop_ro("device", &Kernel::device, "Where it is loaded.")
                    .def(
                        "typed",
                        [](const Kernel& self, std::string_view signature) {
                          return self.typed(Signature::parse(signature));
                        },
                        "signature"_a,
                        "With a signature such as 'float, const float*, Strided<float, 2>, int'.")
                    .def("strict", &Kernel::strict, NoGil(),
                         "Typed with its inferred signature, which its launches follow anyway.");

  passed_type = nb::class_<Passed>(
      module, "Argument",
      "The result of `strided`, `address_of`, `unmanaged`, `reads`, `writes` or `as_is`.");
  module.def(
      "strided", [](nb::object tensor) { return Passed{Passed::How::strided, std::move(tensor)}; },
      "tensor"_a, "Passes a tensor with its shape and strides, for a `tenure::Strided` parameter.");
  module.def(
      "address_of",
      [](nb::object tensor) { return Passed{Passed::How::address, std::move(tensor)}; }, "tensor"_a,
      "Passes the address of a tensor's first element, whatever its layout.");
  module.def(
      "unmanaged",
      [](std::uintptr_t address) {
        return Passed{.how = Passed::How::unmanaged, .address = address};
      },
      "address"_a, "Passes an address that keeps nothing alive.");

  module.def(
      "reads", [](nb::object memory) { return Passed{Passed::How::reads, std::move(memory)}; },
      "memory"_a,
      "Says that a command only reads an argument, or what it retains or enqueues with.");
  module.def(
      "writes", [](nb::object memory) { return Passed{Passed::How::writes, std::move(memory)}; },
      "memory"_a, "Says that a command may write it, whatever the parameter's type says.");
  module.def(
      "as_is", [](nb::object argument) { return Passed{Passed::How::as_is, std::move(argument)}; },
      "argument"_a, "Passes an argument's bits to a parameter of another type, on purpose.");
  module.def("check_races", check_races, "on"_a = true,
             "Turns the check on or off, as TENURE_CHECK=1 does, and returns whether it was on.\n\n"
             "It reports to the error handler each race between streams.");

  // Not through nanobind, which would build a tuple of the arguments.
  static PyMethodDef method{
      "launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(launch)),
      METH_FASTCALL | METH_KEYWORDS,
      "launch($self, kernel, grid, block, /, *arguments, shared_bytes=0, cluster=None, "
      "cooperative=False, programmatic=False, priority=None, retain=None)\n--\n\n"
      "Queues a kernel, and keeps its arguments alive until it has run.\n\n"
      "launch(executable) replays a graph."};
  const nb::handle type = nb::type<Stream>();
  type.attr("launch") = nb::steal(
      detail::checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method))
          .release());
}

}  // namespace tenure::python
