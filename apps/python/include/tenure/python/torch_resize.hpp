/// A reference to a PyTorch storage does not hold its memory: `resize_` and the move to shared
/// memory free that at once. So those methods are wrapped, and first give the memory to any `Hold`
/// of it. Part of <tenure/python.hpp>.
///
/// A `record_stream` on a stream that follows Tenure's would also cover resizes from C++. But it
/// would cost every launch an event and a wait, and would miss batches and graphs.
#pragma once

#include "tenure/python/gil.hpp"
#include "tenure/python/torch_holds.hpp"
#include "tenure/python/wrapped.hpp"

namespace tenure::python::detail::torch {

/// Moves a storage's memory to a second storage, the keeper, so that replacing the first one's
/// memory frees nothing.
class Handover {
 public:
  /// `storage` still has its first `bytes` afterwards.
  Handover(PyObject* storage, std::size_t bytes)
      : storage_(storage), swap_(attribute(storage, "_swap_data_ptr_")) {
    swap_ ? take_by_swap(bytes) : share_until_written();
  }

  /// Null if PyTorch cannot move this memory.
  [[nodiscard]] PyObject* keeper() const noexcept { return keeper_.get(); }

  /// Gives the storage its memory back. It keeps the Python exception that is set.
  void undo() {
    const PythonError failure;
    if (swap_) {
      // The swap needs one of the two storages to be empty.
      resize(0);
      invoke(swap_.get(), keeper_.get());
    } else {
      keeper_.reset();
      invoke_method(storage_, "data_ptr");  // With no sharer left, this write copies nothing.
    }
    failure.restore();
  }

 private:
  /// Resizes the storage by the method of the base class, which is not wrapped.
  void resize(std::size_t bytes) const {
    const Object base = get(get(loaded_module("torch"), "_C").get(), "StorageBase");
    invoke_method(base.get(), "resize_", storage_, to_object(bytes).get());
  }

  void take_by_swap(std::size_t bytes) {
    // `new` keeps a pinned allocator, but takes the current GPU for the storage's own.
    keeper_ = is_true(get(storage_, "is_cuda")) ? on_its_device(type_of(storage_), "()")
                                                : invoke_method(storage_, "new");
    invoke(swap_.get(), keeper_.get());
    if (bytes == 0) return;
    try {
      resize(bytes);
      const Object start =
          checked(PySequence_GetSlice(keeper_.get(), 0, static_cast<Py_ssize_t>(bytes)));
      invoke_method(storage_, "copy_", start.get());
    } catch (const PythonError& error) {
      error.restore();
      undo();
      throw PythonError();
    }
  }

  /// Older versions have no swap, but a copy on write. Pinned and shared memory have neither.
  void share_until_written() try {
    const Object empty = on_its_device(get(loaded_module("torch"), "empty").get(), "(i)", 0);
    const Object whole = invoke_method(empty.get(), "set_", storage_);
    keeper_ = invoke_method(invoke_method(whole.get(), "_lazy_clone").get(), "untyped_storage");
  } catch (const PythonError&) {
    keeper_.reset();
  }

  template <class... Values>
  Object on_its_device(PyObject* function, const char* format, Values... values) const {
    const Object keywords = checked(Py_BuildValue("{sO}", "device", get(storage_, "device").get()));
    return checked(call(PyObject_Call, function, checked(Py_BuildValue(format, values...)).get(),
                        keywords.get()));
  }

  PyObject* storage_;
  Object swap_;
  Object keeper_;
};

/// How many of its bytes a storage keeps in a call with these arguments. None if the call will
/// leave its memory alone.
using BytesKept = std::optional<std::size_t> (*)(PyObject* storage, PyObject* arguments);

inline std::optional<std::size_t> kept_by_resize(PyObject* storage, PyObject* arguments) {
  if (PyTuple_Size(arguments) != 1 || !is_true(invoke_method(storage, "resizable"))) return {};
  const Py_ssize_t wanted = PyNumber_AsSsize_t(PyTuple_GetItem(arguments, 0), nullptr);
  PyErr_Clear();
  if (wanted < 0) return {};
  return std::min<std::size_t>(wanted, to_number(invoke_method(storage, "nbytes")));
}

inline std::optional<std::size_t> kept_by_sharing(PyObject* storage, PyObject* /*arguments*/) {
  if (is_true(invoke_method(storage, "is_shared"))) return {};
  return to_number(invoke_method(storage, "nbytes"));
}

/// Calls `method`, which replaces the memory of a storage that is held.
inline Object replace_held(PyObject* storage, std::size_t bytes, const Original& method) {
  Handover handover(storage, bytes);
  if (handover.keeper() == nullptr) {
    without_gil(tenure::detail::reclaim);
    if (!Hold::any_of(storage)) return checked(method());
    PyErr_SetString(PyExc_BufferError,
                    "replace a storage's memory: a tensor or graph of Tenure's still uses it, and "
                    "this PyTorch cannot hand such memory over; drop that tensor or graph first");
    throw PythonError();
  }
  Object result(method());
  result ? Hold::redirect(storage, handover.keeper()) : handover.undo();
  return checked(result.release());
}

/// The wrapper of a method that may replace a storage's memory.
template <BytesKept bytes_kept>
PyObject* replace(PyObject* storage, PyObject* arguments, const Original& original) {
  const auto bytes = Hold::any_of(storage) ? bytes_kept(storage, arguments) : std::nullopt;
  return bytes ? replace_held(storage, *bytes, original).release() : original();
}

/// Only the first extension module wraps them: a second wrapper would find the memory gone.
inline void wrap_replacing_methods(PyObject* storage_type) {
  if (!Hold::start_list(storage_type)) return;
  static constexpr char resize[] = "resize_";
  static constexpr char share_by_descriptor[] = "_share_fd_cpu_";
  static constexpr char share_by_name[] = "_share_filename_cpu_";
  Wrapped<resize, replace<kept_by_resize>>::install(storage_type);
  Wrapped<share_by_descriptor, replace<kept_by_sharing>>::install(storage_type);
  Wrapped<share_by_name, replace<kept_by_sharing>>::install(storage_type);
}

}  // namespace tenure::python::detail::torch
