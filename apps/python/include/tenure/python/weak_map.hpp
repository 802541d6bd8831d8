/// Values that last as long as Python objects do. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python::detail {

/// Maps objects, by identity, to values that are destroyed when their objects are. Reach it through
/// `the<WeakMap<Value>>()`, so there is one for each type of value.
template <class Value>
class WeakMap {
 public:
  /// Null if there is none. The result lasts until Python code next runs.
  [[nodiscard]] Value* find(PyObject* object) noexcept {
    const auto known = entries_.find(object);
    return known != entries_.end() ? &known->second.value : nullptr;
  }

  /// Replaces any value that `object` has. `value` must not keep `object` alive.
  void set(PyObject* object, Value value) {
    static PyMethodDef gone{"forget_object",
                            [](PyObject* address, PyObject* /*reference*/) {
                              // The value's destructor may use the map, so it runs afterwards.
                              const auto entry =
                                  the<WeakMap>().entries_.extract(PyLong_AsVoidPtr(address));
                              return Py_NewRef(Py_None);
                            },
                            METH_O, nullptr};
    const Object callback =
        checked(PyCFunction_New(&gone, checked(PyLong_FromVoidPtr(object)).get()));
    Entry entry{std::move(value), checked(PyWeakref_NewRef(object, callback.get()))};
    const auto replaced = entries_.extract(object);
    entries_.emplace(object, std::move(entry));
  }

 private:
  struct Entry {
    Value value;
    Object weak_reference;
  };

  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace tenure::python::detail
