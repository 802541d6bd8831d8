#include "sys_path.hpp"

#include <nanobind/nanobind.h>

#include <filesystem>
#include <utility>
#include <vector>

#include "modules/support/python_path.hpp"

namespace tenure::python {

void share_sys_path() {
  namespace nb = nanobind;
  const nb::object path = nb::borrow(PySys_GetObject("path"));
  if (!path) return;
  std::vector<std::filesystem::path> folders;
  for (const nb::handle entry : path) {
    if (const nb::object name = nb::steal(PyUnicode_EncodeFSDefault(entry.ptr()))) {
      folders.emplace_back(PyBytes_AsString(name.ptr()));
    } else {
      PyErr_Clear();  // No import finds anything in an entry that is not a folder's name.
    }
  }
  support::set_python_path(std::move(folders));
}

}  // namespace tenure::python
