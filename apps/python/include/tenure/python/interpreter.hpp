/// References, exceptions and calls. Part of <tenure/python.hpp>. Standard headers must come
/// before an import, so this includes those of all the parts.
#pragma once

#include <Python.h>
#include <dlfcn.h>
#include <dlpack/dlpack.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

import tenure;
import tenure.device;
import tenure.dlpack;

namespace tenure::python {

/// An exception that Python code raised, on its way through C++.
///
/// Catch it where your extension returns to Python. Hold the GIL when you destroy it.
///
/// ```c++
/// try {
///   return tenure::python::empty_like(object);
/// } catch (const tenure::python::PythonError& error) {
///   error.restore();
///   return nullptr;
/// }
/// ```
class PythonError : public std::exception {
 public:
  /// Takes the Python exception that is set, and clears it. Throws nothing.
  PythonError() : raised_(PyErr_GetRaisedException(), Py_DecRef) {}

  /// Sets the exception again as Python's current one.
  void restore() const noexcept { PyErr_SetRaisedException(Py_XNewRef(raised_.get())); }
  [[nodiscard]] const char* what() const noexcept override { return "a Python exception"; }

 private:
  std::shared_ptr<PyObject> raised_;
};

namespace detail {

/// Calls a function of Python's that may take the GIL. At exit, taking the GIL unwinds a daemon
/// thread, which C++ callers cannot survive, so the thread stops here instead, as it does from
/// Python 3.14 on.
template <class Function, class... Arguments>
auto call(Function function, Arguments... arguments) noexcept {
  try {
    return function(arguments...);
  } catch (...) {
    for (;;) pause();
  }
}

struct Decref {
  void operator()(PyObject* object) const noexcept { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Decref>;

inline Object checked(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Object(result);
}

/// The object's attribute, or null if it has none.
inline Object attribute(PyObject* object, const char* name) {
  PyObject* found = PyObject_GetAttrString(object, name);
  if (found == nullptr && PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw PythonError();
  if (found == nullptr) PyErr_Clear();
  return Object(found);
}

inline PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }

[[noreturn]] inline void refuse_type(const char* format, PyObject* object) {
  PyErr_Format(PyExc_TypeError, format, type_of(object));
  throw PythonError();
}

inline Object get(PyObject* object, const char* name) {
  return checked(PyObject_GetAttrString(object, name));
}

template <class... Arguments>
Object invoke(PyObject* function, Arguments*... arguments) {
  const std::array<PyObject*, sizeof...(Arguments)> list{arguments...};
  return checked(call(PyObject_Vectorcall, function, list.data(), list.size(), nullptr));
}

template <class... Arguments>
Object invoke_method(PyObject* object, const char* name, Arguments*... arguments) {
  return invoke(get(object, name).get(), arguments...);
}

inline Object to_object(std::size_t number) { return checked(PyLong_FromSize_t(number)); }

inline std::size_t to_number(const Object& object) {
  const std::size_t number = PyLong_AsSize_t(object.get());
  if (number == ~std::size_t{0} && PyErr_Occurred() != nullptr) throw PythonError();
  return number;
}

inline std::int64_t to_integer(PyObject* object) {
  const std::int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

/// Converts an integer, or a sequence of integers.
inline Dims to_dims(PyObject* object) {
  if (PySequence_Check(object) == 0) return to_integer(object);
  const Object items = checked(PySequence_Tuple(object));
  Dims dims = Dims::zeros(static_cast<std::size_t>(PyTuple_Size(items.get())));
  for (std::size_t axis = 0; axis < dims.size(); ++axis)
    dims[axis] = to_integer(PyTuple_GetItem(items.get(), static_cast<Py_ssize_t>(axis)));
  return dims;
}

inline std::string to_text(PyObject* object) {
  const Object text = checked(PyObject_Str(object));
  const char* characters = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (characters == nullptr) throw PythonError();
  return characters;
}

inline bool is_true(const Object& object) noexcept { return object.get() == Py_True; }

/// Runs `body` for a caller in C. Returns 0, or else -1 with a Python exception set.
template <class Body>
int status_of(const Body& body) noexcept {
  try {
    body();
    return 0;
  } catch (const PythonError& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return -1;
}

/// The module of that name, or null unless the program has imported it. Tenure never imports a
/// framework itself.
inline PyObject* loaded_module(const char* name) noexcept {
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module != Py_None ? module : nullptr;
}

/// The single instance of `T`. It is guarded by the GIL, and never destroyed: Python is gone before
/// statics are.
template <class T>
T& the() {
  // This is no guarded static, because constructing a `T` can release the GIL, and a second thread
  // would wait with the GIL.
  static T* made = nullptr;
  if (made == nullptr) {
    auto fresh = std::make_unique<T>();
    if (made == nullptr) made = fresh.release();
  }
  return *made;
}

/// Runs `action`, which must not throw, with the GIL held, on any thread. False, with nothing done,
/// once the interpreter has gone.
template <class Action>
bool with_gil(const Action& action) noexcept {
  if (Py_IsInitialized() == 0) return false;
  const PyGILState_STATE gil = call(PyGILState_Ensure);
  action();
  PyGILState_Release(gil);
  return true;
}

/// Keeps a Python object until it is released, on any thread.
class Reference {
 public:
  explicit Reference(Object object) noexcept : object_(std::move(object)) {}
  Reference(Reference&&) noexcept = default;
  Reference& operator=(Reference&&) = delete;
  ~Reference() {
    if (PyObject* object = object_.release()) with_gil([object] { call(Py_DecRef, object); });
  }

  [[nodiscard]] PyObject* get() const noexcept { return object_.get(); }

 private:
  Object object_;
};

}  // namespace detail
}  // namespace tenure::python
