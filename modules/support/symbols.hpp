/// Functions of libraries that are opened at run time.
#pragma once

#include <dlfcn.h>

namespace tenure::support {

/// Sets `function` to the function `name` of a library from `dlopen`. False if there is none.
template <class Function>
bool find_symbol(void* library, const char* name, Function*& function) noexcept {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace tenure::support

/// For a list of a library's functions: declares a pointer that has the function's name and type.
#define TENURE_FUNCTION_POINTER(name) \
  decltype(&::name) name{};  // NOLINT(bugprone-macro-parentheses)
