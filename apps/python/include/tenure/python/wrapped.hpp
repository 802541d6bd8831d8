/// Wrapping a method of another library's class. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python::detail {

/// The call that a wrapper stands in for.
struct Original {
  /// Gives a new reference, or null with an exception set.
  PyObject* operator()() const noexcept { return call(PyObject_Call, method, arguments, keywords); }

  PyObject* method;
  PyObject* arguments;
  PyObject* keywords;
};

/// Has `wrapper` take every call of the method `name`. It returns as `original` does, or throws.
template <const char* name,
          PyObject* (*wrapper)(PyObject* self, PyObject* arguments, const Original& original)>
class Wrapped {
 public:
  /// Wraps the method of `type`. Later calls do nothing.
  static void install(PyObject* type) {
    static PyMethodDef definition{
        name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter)),
        METH_VARARGS | METH_KEYWORDS,
        "The class's own method, which Tenure wraps to keep the memory that it uses."};
    const Object descriptor =
        checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type), &definition));
    if (method != nullptr) return;
    method = get(type, name).release();
    if (PyObject_SetAttrString(type, name, descriptor.get()) != 0) throw PythonError();
  }

 private:
  static PyObject* enter(PyObject* self, PyObject* arguments, PyObject* keywords) noexcept {
    PyObject* result = nullptr;
    status_of([&] {
      const Object all =
          checked(PySequence_Concat(checked(PyTuple_Pack(1, self)).get(), arguments));
      result = wrapper(self, arguments, {method, all.get(), keywords});
    });
    return result;
  }

  static inline PyObject* method = nullptr;
};

}  // namespace tenure::python::detail
