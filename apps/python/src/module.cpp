/// The module and its errors.
#include "docstrings/module.hpp"
#include "api.hpp"
#include "sys_path.hpp"

namespace tenure::python {
namespace {

struct ErrorType {
  PyObject* type;
  bool (*matches)(const std::exception&);
};

/// A base class comes before the classes that derive from it.
std::vector<ErrorType> error_types;

template <class Thrown>
nb::handle add_error(nb::module_& module, const char* name, nb::handle bases, const char* doc) {
  PyObject* type = detail::checked(PyErr_NewExceptionWithDoc(text("tenure.{}", name).c_str(), doc,
                                                             bases.ptr(), nullptr))
                       .release();
  module.attr(name) = nb::handle(type);
  error_types.push_back({type, [](const std::exception& error) {
                           return dynamic_cast<const Thrown*>(&error) != nullptr;
                         }});
  return type;
}

/// Adds the attribute `code` to the Python exception that is set.
void add_code(int code) noexcept {
  PyObject* raised = PyErr_GetRaisedException();
  const detail::Object number(PyLong_FromLong(code));
  if (number) PyObject_SetAttrString(raised, "code", number.get());
  PyErr_SetRaisedException(raised);
}

/// Sets Python's exception for one of Tenure's. Any other exception is rethrown, for nanobind.
void translate(const std::exception_ptr& thrown, void* /*context*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonError& error) {
    error.restore();
  } catch (const Error& error) {
    raise_error(error);
  }
}

}  // namespace

void raise_error(const std::exception& error) noexcept {
  const auto found = std::find_if(error_types.rbegin(), error_types.rend(),
                                  [&](const ErrorType& type) { return type.matches(error); });
  // This tolerates a log that is not UTF-8.
  PyErr_Format(found != error_types.rend() ? found->type : PyExc_RuntimeError, "%s", error.what());
  if (const auto* failure = dynamic_cast<const DeviceError*>(&error)) add_code(failure->code());
}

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
  const nb::handle base = add_error<Error>(module, "Error", PyExc_RuntimeError, doc::error);
  add_error<UsageError>(
      module, "UsageError", nb::make_tuple(base, nb::handle(PyExc_ValueError)),
      "The call was wrong, and was refused before anything changed. It is also a `ValueError`.");
  add_error<OutOfMemory>(module, "OutOfMemory", nb::make_tuple(base, nb::handle(PyExc_MemoryError)),
                         doc::out_of_memory);
  add_error<Unavailable>(
      module, "Unavailable", base,
      "A plugin, driver, library or device that the call needs is not on this machine.");
  add_error<DeviceError>(module, "DeviceError", base, doc::device_error);
  add_error<CompileError>(module, "CompileError", base, doc::compile_error);
  add_error<PluginError>(module, "PluginError", base, "A plugin could not be loaded.");
  nb::register_exception_translator(translate);
}

}  // namespace tenure::python

NB_MODULE(_tenure, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tenure::python;
  // The tensor type is never freed, and so neither are its methods.
  nb::set_leak_warnings(false);
  (void)detail::state();
  share_sys_path();  // For an extension that compiles from C++.
  module.attr("__version__") = std::string(tenure::version());
  bind_core(module);
  bind_tensor(module);
  bind_dlpack(module);
  bind_lifetime(module);
  bind_device(module);
  bind_wait(module);
  bind_batch(module);
  bind_memory(module);
  bind_host_data(module);
  bind_race_check(module);
  bind_arguments(module);
  bind_launch(module);
  bind_compile(module);
  bind_library(module);
  bind_graph(module);
  bind_invoke(module);
  bind_inspection(module);
  bind_communication(module);
}
