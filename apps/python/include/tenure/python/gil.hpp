/// Releasing the GIL, and telling the race check which line of Python did so. Part of
/// <tenure/python.hpp>.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python {
namespace detail {

/// Whether a frame is of Tenure's or PyTorch's own Python code.
inline bool is_library_frame(PyObject* frame) {
  PyObject* module = PyDict_GetItemString(get(frame, "f_globals").get(), "__name__");
  const std::string name = module != nullptr ? to_text(module) : "";
  const std::string_view package = std::string_view(name).substr(0, name.find('.'));
  return package == "tenure" || package == "torch";
}

/// Such as "model.py:12, called from train.py:40". The second line tells the callers of a helper
/// function apart.
inline std::string calling_lines() {
  std::string lines;
  for (Object frame(Py_XNewRef(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
       frame && frame.get() != Py_None; frame = get(frame.get(), "f_back")) {
    if (is_library_frame(frame.get())) continue;
    const Object name = get(get(frame.get(), "f_code").get(), "co_filename");
    std::string line = PyBytes_AsString(checked(PyUnicode_EncodeFSDefault(name.get())).get());
    line.append(":").append(to_text(get(frame.get(), "f_lineno").get()));
    if (!lines.empty()) return lines.append(", called from ").append(line);
    lines = std::move(line);
  }
  return lines;
}

/// Has the package follow the waits of each framework that has been imported. This runs before a
/// command, and only a wait that comes after a command can matter.
inline void follow_frameworks() {
  static std::array<const char*, 2> unfollowed{"torch", "cupy"};
  for (const char*& name : unfollowed) {
    if (name == nullptr || loaded_module(name) == nullptr) continue;
    PyObject* waits = loaded_module("tenure._foreign_waits");
    if (waits == nullptr) return;
    invoke_method(waits, "follow",
                  checked(PyUnicode_FromString(std::exchange(name, nullptr))).get());
  }
}

/// Releases the GIL for as long as it exists.
class ReleasedGil {
 public:
  ReleasedGil() noexcept {
    if (tenure::detail::checking) [[unlikely]]
      prepare_check();
    state_ = PyEval_SaveThread();
  }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { call(PyEval_RestoreThread, state_); }

 private:
  [[gnu::noinline]] void prepare_check() noexcept {
    PyObject* pending = PyErr_GetRaisedException();
    const int status = status_of([this] {
      follow_frameworks();
      if (std::string lines = calling_lines(); !lines.empty()) site_.emplace(std::move(lines));
    });
    if (status != 0) PyErr_WriteUnraisable(nullptr);
    PyErr_SetRaisedException(pending);
  }

  std::optional<tenure::detail::CallSite> site_;
  PyThreadState* state_;
};

}  // namespace detail

/// Runs `action` with the GIL released, and returns its result.
///
/// Put it around every enqueue and every wait. Either may wait for a release, and a producer's
/// deleter may need the GIL. Throws what `action` throws.
template <class Action>
decltype(auto) without_gil(const Action& action) {
  const detail::ReleasedGil released;
  return action();
}

namespace detail {

/// Releases may need the interpreter, so the threads that run them must end before it does.
struct State {
  State() {
    static PyMethodDef stop{"stop_background_collection",
                            [](PyObject* /*self*/, PyObject* /*none*/) {
                              without_gil(tenure::detail::finish_host_work);
                              without_gil(stop_background_collection);
                              return Py_NewRef(Py_None);
                            },
                            METH_NOARGS, nullptr};
    checked(PyObject_CallMethod(checked(PyImport_ImportModule("atexit")).get(), "register", "N",
                                PyCFunction_New(&stop, nullptr)));
  }
};

inline State& state() { return the<State>(); }

}  // namespace detail
}  // namespace tenure::python
