/// The module, its errors, and the lifetime graph's own calls.
#include "binding.hpp"

namespace tenure::python {
namespace {

struct ErrorType {
  PyObject* type;
  bool (*matches)(const std::exception&);
};

/// Bases first.
std::vector<ErrorType> error_types;

template <class Thrown>
nb::handle add_error(nb::module_& module, const char* name, nb::handle bases) {
  PyObject* type =
      detail::checked(PyErr_NewException(text("tenure.{}", name).c_str(), bases.ptr(), nullptr))
          .release();
  module.attr(name) = nb::handle(type);
  error_types.push_back({type, [](const std::exception& error) {
                           return dynamic_cast<const Thrown*>(&error) != nullptr;
                         }});
  return type;
}

/// To the exception that is set.
void add_code(int code) noexcept {
  PyObject* raised = PyErr_GetRaisedException();
  const detail::Object number(PyLong_FromLong(code));
  if (number) PyObject_SetAttrString(raised, "code", number.get());
  PyErr_SetRaisedException(raised);
}

/// Leaves what is not Tenure's to nanobind, by throwing it on.
void translate(const std::exception_ptr& thrown, void* /*context*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonError& error) {
    error.restore();
  } catch (const Error& error) {
    const auto found = std::find_if(error_types.rbegin(), error_types.rend(),
                                    [&](const ErrorType& type) { return type.matches(error); });
    PyErr_Format(found->type, "%s", error.what());  // Tolerates a log that is not UTF-8.
    if (const auto* failure = dynamic_cast<const DeviceError*>(&error)) add_code(failure->code());
  }
}

}  // namespace

void raise_current_exception() noexcept {
  try {
    translate(std::current_exception(), nullptr);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    const bool is_value = error.type() == nb::exception_type::value_error;
    PyErr_Format(is_value ? PyExc_ValueError : PyExc_TypeError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

void bind_core(nb::module_& module) {
  const nb::handle base = add_error<Error>(module, "Error", PyExc_RuntimeError);
  add_error<UsageError>(module, "UsageError", nb::make_tuple(base, nb::handle(PyExc_ValueError)));
  add_error<OutOfMemory>(module, "OutOfMemory",
                         nb::make_tuple(base, nb::handle(PyExc_MemoryError)));
  add_error<Unavailable>(module, "Unavailable", base);
  add_error<DeviceError>(module, "DeviceError", base);
  add_error<CompileError>(module, "CompileError", base);
  nb::register_exception_translator(translate);

  const nb::class_<Handle> handle(module, "Handle");
  module.def("synchronize", [] { without_gil(synchronize); });
  module.def("collect", [] { without_gil(collect); });
  module.def("pending_bytes", pending_bytes);
  module.def(
      "set_pending_budget",
      [](std::optional<std::size_t> bytes) {
        const std::size_t previous = set_pending_budget(bytes.value_or(unlimited));
        return previous == unlimited ? std::nullopt : std::optional(previous);
      },
      nb::arg().none());
}

}  // namespace tenure::python

NB_MODULE(_tenure, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tenure::python;
  // The tensor type is never freed, and so neither are its methods.
  nb::set_leak_warnings(false);
  (void)detail::state();
  module.attr("__version__") = TENURE_VERSION;
  bind_core(module);
  bind_tensor(module);
  bind_dlpack(module);
  bind_device(module);
  bind_launch(module);
  bind_compile(module);
  bind_graph(module);
}
