/// Holding the memory of a PyTorch storage. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python::detail::torch {

/// Keeps the memory that a storage has now. Make and move it with the GIL held; any thread may
/// destroy it. All holds are in one list, which the GIL guards, and which every extension module
/// shares.
class Hold {
 public:
  explicit Hold(Object storage) noexcept : storage_(std::move(storage)), next_(*first) {
    if (next_ != nullptr) next_->link_ = &next_;
    *first = this;
  }
  Hold(Hold&& other) noexcept : Hold(std::move(other.storage_)) {}
  Hold& operator=(Hold&&) = delete;
  ~Hold() {
    if (link_ != nullptr && !with_gil([this] { end(); })) leave_list();
  }

  /// Call it before making any hold. Finds the list, which is kept on PyTorch's storage class, or
  /// else starts it and gives true.
  static bool start_list(PyObject* storage_type) {
    // The number changes with this class's members.
    static constexpr char name[] = "_tenure_holds_1";
    static Hold* head = nullptr;
    const Object known = attribute(storage_type, name);
    first = known ? static_cast<Hold**>(PyCapsule_GetPointer(known.get(), name)) : &head;
    if (first == nullptr) throw PythonError();
    if (known) return false;
    const Object capsule = checked(PyCapsule_New(static_cast<void*>(first), name, nullptr));
    if (PyObject_SetAttrString(storage_type, name, capsule.get()) != 0) throw PythonError();
    return true;
  }

  /// Lets the memory go now. The caller has the GIL, which the destructor then need not take.
  void end() noexcept { call(Py_DecRef, leave_list()); }

  [[nodiscard]] static bool any_of(PyObject* storage) noexcept {
    const Hold* hold = *first;
    while (hold != nullptr && hold->storage_.get() != storage) hold = hold->next_;
    return hold != nullptr;
  }

  /// The memory of `storage`, which the caller keeps, has gone to the storage `keeper`.
  static void redirect(PyObject* storage, PyObject* keeper) noexcept {
    for (Hold* hold = *first; hold != nullptr; hold = hold->next_) {
      if (hold->storage_.get() == storage) hold->storage_.reset(Py_NewRef(keeper));
    }
  }

 private:
  /// Gives up the reference to the storage.
  PyObject* leave_list() noexcept {
    *link_ = next_;
    if (next_ != nullptr) next_->link_ = link_;
    link_ = nullptr;
    return storage_.release();
  }

  /// Points at the head of the list.
  static inline Hold** first = nullptr;

  Object storage_;
  Hold* next_;
  /// What points at this hold, or null once it has ended.
  Hold** link_ = first;
};

}  // namespace tenure::python::detail::torch
