/// Python's objects in the lifetime graph: owned, called from other threads, and told of errors.
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <thread>

#include "api.hpp"
#include "docstrings/lifetime.hpp"

namespace tenure::python {
namespace {

/// How many threads `close_interpreter` must wait for.
std::atomic<int> visitors{0};
/// The thread that ends the interpreter, once it has begun to.
std::atomic<std::thread::id> closer;
thread_local int depth = 0;
/// How many Python functions Tenure holds now.
std::atomic<int> functions{0};

bool is_closed() noexcept { return closer.load() != std::thread::id(); }

/// Takes the GIL on any thread, unless the interpreter is ending. An exception that is set stays.
class Gil {
 public:
  Gil() noexcept : foreign_(PyGILState_GetThisThreadState() == nullptr) {
    ++visitors;
    held_ = !is_closed() || (closer.load() == std::this_thread::get_id() && !foreign_);
    if (held_) {
      state_ = detail::call(PyGILState_Ensure);
      pending_ = PyErr_GetRaisedException();
      ++depth;
    }
    // An exit does not wait for Python's own daemon threads. `detail::call` stops those.
    if (!held_ || !foreign_) --visitors;
  }
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() {
    if (!held_) return;
    --depth;
    PyErr_SetRaisedException(pending_);
    detail::call(PyGILState_Release, state_);
    if (foreign_) --visitors;
  }

  explicit operator bool() const noexcept { return held_; }

 private:
  bool foreign_;
  bool held_ = false;
  PyGILState_STATE state_{};
  PyObject* pending_ = nullptr;
};

/// An exiting Python stops any thread that asks for the GIL, and that must not happen to the
/// driver's thread. So this first gives queued host calls time to run. Then it waits for the calls
/// that have begun, and lets no other call begin.
void close_interpreter() {
  without_gil(tenure::detail::finish_host_work);
  without_gil(stop_background_collection);
  closer = std::this_thread::get_id();
  // A function holds its globals, where no collector sees, so a script's files would never be
  // closed. Python does clear the globals of a module that outlives `sys.modules`.
  if (functions > 0) (void)nb::module_::import_("__main__").release();
  while (visitors > 0) {
    without_gil([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
    if (PyErr_CheckSignals() != 0) throw PythonError();
  }
}

/// What a host call or a release raised, on its way to the error handler.
class Raised final : public Error {
 public:
  Raised(const std::string& message, Held raised) : Error(message), exception(std::move(raised)) {}
  Held exception;
};

/// Calls `function`. Returns null, with the exception set, if the function raises. `argument` may
/// be null.
PyObject* call_python(PyObject* function, PyObject* argument) noexcept {
  return detail::call(PyObject_CallFunctionObjArgs, function, argument,
                      static_cast<PyObject*>(nullptr));
}

std::string traceback_of(PyObject* exception) {
  const detail::Object module(detail::call(PyImport_ImportModule, "traceback"));
  const detail::Object format(module ? PyObject_GetAttrString(module.get(), "format_exception")
                                     : nullptr);
  const detail::Object lines(format ? call_python(format.get(), exception) : nullptr);
  std::string all;
  for (Py_ssize_t i = 0; lines && i < PyList_Size(lines.get()); ++i) {
    const detail::Object line(
        PyUnicode_AsEncodedString(PyList_GetItem(lines.get(), i), "utf-8", "backslashreplace"));
    if (line) all += PyBytes_AsString(line.get());
  }
  PyErr_Clear();
  // Nothing can be imported late in an exit.
  if (!lines) return nb::repr(exception).c_str();
  if (all.ends_with('\n')) all.pop_back();
  return all;
}

/// Calls `function` from any thread, and throws `Raised` if it raises.
void invoke(const char* what, const Held& function, PyObject* argument = nullptr) {
  const Gil gil;
  if (!gil) return;
  if (PyObject* result = call_python(function.get(), argument)) {
    return detail::call(Py_DecRef, result);
  }
  const Held exception = hold(nb::steal(PyErr_GetRaisedException()));
  throw Raised(text("{} raised an exception:\n{}", what, traceback_of(exception.get())), exception);
}

Held hold_callable(nb::handle function, const char* refusal) {
  if (PyCallable_Check(function.ptr()) == 0) detail::refuse_type(refusal, function.ptr());
  ++functions;
  return {function.ptr(), [held = hold(function)](PyObject* /*same*/) { --functions; }};
}

struct PythonHandler {
  void operator()(const std::exception& error) const {
    const Gil gil;
    if (!gil) return (void)std::fprintf(stderr, "tenure: %s\n", error.what());
    const auto* raised = dynamic_cast<const Raised*>(&error);
    if (raised == nullptr) raise_error(error);
    PyObject* exception =
        raised != nullptr ? Py_NewRef(raised->exception.get()) : PyErr_GetRaisedException();
    PyObject* result = call_python(function.get(), exception);
    if (result == nullptr) detail::call(PyErr_WriteUnraisable, function.get());
    detail::call(Py_DecRef, result);
    detail::call(Py_DecRef, exception);
  }

  Held function;
};

nb::object replace_error_handler(nb::handle function) {
  ErrorHandler handler;
  if (!function.is_none()) {
    handler = PythonHandler{
        hold_callable(function, "set_error_handler: give a function or None, not %R")};
  }
  const ErrorHandler previous = set_error_handler(std::move(handler));
  if (!previous) return nb::none();
  if (const auto* ours = previous.target<PythonHandler>()) return nb::borrow(ours->function.get());
  // The previous handler is an extension's. Wrapping it lets the caller put it back.
  return nb::cpp_function(
      [previous](nb::handle error) { previous(Error(nb::str(error).c_str())); });
}

Owned<Held> own_object(nb::handle value, Held release) {
  static const Kind kind("python.object");
  return own(hold(value),
             [release = std::move(release)](const Held& held) {
               if (release) invoke("a release", release, held.get());
             },
             {.kind = kind});
}

void keep_alive(const Handle& self, nb::handle other) {
  const Handle kept = to_handle(other);
  without_gil([&] { self.keep_alive(kept); });
}

constexpr const char* label_doc =
    "A name for snapshots, race reports and Nsight Systems. A tensor shares it with its views.";

void bind_handle(nb::module_& module) {
  nb::class_<Handle>(module, "Handle", doc::handle)
      .def("keep_alive", keep_alive, "other"_a, doc::keep_alive)
      .def_prop_rw(
          "label", [](const Handle& self) { return from_text(self.label()); }, &Handle::set_label,
          label_doc)
      .def(
          "native",
          [](const Handle& self, std::optional<std::string_view> kind) {
            return kind ? self.native<std::uintptr_t>(*kind) : self.native<std::uintptr_t>();
          },
          "kind"_a = nb::none(), NoGil(), doc::native)
      .def("__repr__", [](nb::handle self) { return describe(self); });

  tensor_method(
      "keep_alive", [](TensorObject& self, nb::handle other) { keep_alive(self.tensor, other); },
      "other"_a, doc::keep_alive);
  TensorObject::type().attr("label") = nb::handle(reinterpret_cast<PyObject*>(&PyProperty_Type))(
      nb::cpp_function([](TensorObject& self) { return from_text(self.tensor.label()); }),
      nb::cpp_function(
          [](TensorObject& self, std::string_view label) { self.tensor.set_label(label); }),
      nb::none(), label_doc);
}

}  // namespace

Held hold(nb::handle object) {
  return {Py_NewRef(object.ptr()), [](PyObject* held) {
            if (const Gil gil; gil) detail::call(Py_DecRef, held);
          }};
}

Handle to_handle(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<Handle>(object)) return nb::cast<Handle>(object);
  // An object without DLPack is only kept, and not imported. So it is kept even if Tenure would
  // refuse its `__cuda_array_interface__`.
  if (detail::producer_of(object.ptr()).has_dlpack()) return Operands(any_stream).tensor(object);
  return own_object(object, nullptr);
}

std::function<void()> to_host_function(nb::handle function) {
  if (is_closed()) throw UsageError("host call: the interpreter is exiting, so it would never run");
  return [held = hold_callable(function, "host call: give a function of no arguments, not %R")] {
    invoke("a host call", held);
  };
}

bool is_called_back() noexcept { return depth != 0; }

nb::str describe(nb::handle object, std::string_view details) {
  std::string words = text("<tenure.{}", nb::str(object.type().attr("__name__")).c_str());
  if (const nb::object label = object.attr("label"); nb::len(label) != 0) {
    words += text(" {}", nb::repr(label).c_str());
  }
  return from_text(text("{}{}{}>", words, details.empty() ? "" : " ", details));
}

void bind_lifetime(nb::module_& module) {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(close_interpreter));
  pthread_atfork(nullptr, nullptr, [] { visitors = 0; });
  bind_handle(module);

  nb::class_<Owned<Held>, Handle>(
      module, "Owned", "A handle to a Python object, which `own` makes.", nb::is_generic())
      .def_prop_ro(
          "value", [](const Owned<Held>& self) { return nb::borrow(self->get()); }, "The object.")
      .def("__repr__", [](nb::pointer_and_handle<Owned<Held>> self) {
        return describe(self.h, text("of {}", nb::inst_name((*self.p)->get()).c_str()));
      });
  module.def(
      "own",
      [](nb::handle value, nb::handle release) {
        if (release.is_none()) return own_object(value, nullptr);
        return own_object(value, hold_callable(release, "own: release must be a function, not %R"));
      },
      "value"_a.none(), "release"_a = nb::none(), doc::own);

  nb::class_<Group, Handle>(module, "Group", doc::group)
      .def(
          "__init__",
          [](Group* self, const nb::iterable& members) {
            std::vector<Handle> handles;
            for (const nb::handle member : members) handles.push_back(to_handle(member));
            ::new (self) Group(std::move(handles));
          },
          "members"_a, doc::group_init);

  module.def("set_error_handler", replace_error_handler, "handler"_a.none(),
             doc::set_error_handler);
}

}  // namespace tenure::python
