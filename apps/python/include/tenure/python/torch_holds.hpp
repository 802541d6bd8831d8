/// Holding the memory of a PyTorch storage. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python::detail::torch {

/// Keeps the memory that a storage has now. Make and move it with the GIL held; any thread may
/// destroy it. All are in one list, which the GIL guards.
class Hold {
 public:
  explicit Hold(Object storage) noexcept : storage_(std::move(storage)), next_(first) {
    if (next_ != nullptr) next_->link_ = &next_;
    first = this;
  }
  Hold(Hold&& other) noexcept : Hold(std::move(other.storage_)) {}
  Hold& operator=(Hold&&) = delete;
  ~Hold() {
    PyObject* storage = nullptr;
    const auto leave_list = [&] {
      *link_ = next_;
      if (next_ != nullptr) next_->link_ = link_;
      storage = storage_.release();
    };
    const bool had_gil = with_gil([&] {
      leave_list();
      call(Py_DecRef, storage);
    });
    if (!had_gil) leave_list();
  }

  [[nodiscard]] static bool any_of(PyObject* storage) noexcept {
    const Hold* hold = first;
    while (hold != nullptr && hold->storage_.get() != storage) hold = hold->next_;
    return hold != nullptr;
  }

  /// The memory of `storage`, which the caller keeps, has gone to the storage `keeper`.
  static void redirect(PyObject* storage, PyObject* keeper) noexcept {
    for (Hold* hold = first; hold != nullptr; hold = hold->next_) {
      if (hold->storage_.get() == storage) hold->storage_.reset(Py_NewRef(keeper));
    }
  }

 private:
  static inline Hold* first = nullptr;

  Object storage_;
  Hold* next_;
  /// What points at this hold.
  Hold** link_ = &first;
};

}  // namespace tenure::python::detail::torch
