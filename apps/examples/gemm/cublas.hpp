/// The little of cuBLAS that the example calls, opened at run time so that it builds without it. A
/// program that links cuBLAS includes <cublas_v2.h> instead.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <stdexcept>
#include <string>

class Cublas {
 public:
  /// `file` is a path, or a name for the loader to find.
  explicit Cublas(const char* file) : library_(dlopen(file, RTLD_NOW)) {}

  explicit operator bool() const { return library_ != nullptr; }

  [[nodiscard]] void* create() const {
    void* handle = nullptr;
    call("cublasCreate_v2", &handle);
    return handle;
  }

  void destroy(void* handle) const { call("cublasDestroy_v2", handle); }

  void use(void* handle, void* stream, void* workspace, std::size_t bytes) const {
    call("cublasSetStream_v2", handle, stream);
    call("cublasSetWorkspace_v2", handle, workspace, bytes);
  }

  /// c = a b, for column-major floats: a is m x k, and b is k x n.
  void sgemm(void* handle, int m, int n, int k, const void* a, const void* b, void* c) const {
    const int as_it_is = 0;
    const float one = 1;
    const float zero = 0;
    call("cublasSgemm_v2", handle, as_it_is, as_it_is, m, n, k, &one, a, m, b, k, &zero, c, m);
  }

 private:
  template <class... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name.c_str()));
    if (function == nullptr) throw std::runtime_error("cuBLAS has no " + name);
    if (const int status = function(arguments...); status != 0) {
      throw std::runtime_error(name + " failed with status " + std::to_string(status));
    }
  }

  void* library_;
};
