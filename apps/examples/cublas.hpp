/// A wrapper for the few cuBLAS functions that the examples call. It opens cuBLAS at run time, so
/// the examples build without it. A program that links cuBLAS would include <cublas_v2.h> instead.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <stdexcept>
#include <string>

class Cublas {
 public:
  /// `file` is a path, or a name for the loader to find.
  explicit Cublas(const char* file = "libcublas.so.13") : library_(dlopen(file, RTLD_NOW)) {}

  explicit operator bool() const { return library_ != nullptr; }

  [[nodiscard]] void* create() const {
    void* handle = nullptr;
    create_(&handle);
    return handle;
  }

  /// Whether cuBLAS can work with this machine's driver.
  [[nodiscard]] bool can_start() const try {
    destroy(create());
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }

  void destroy(void* handle) const { destroy_(handle); }

  /// Sets the stream and the workspace of a cuBLAS handle. `workspace` may be null.
  void use(void* handle, void* stream, void* workspace, std::size_t bytes) const {
    set_stream_(handle, stream);  // This also unsets the workspace.
    if (workspace != nullptr) set_workspace_(handle, workspace, bytes);
  }

  /// c = a b, for column-major floats: a is m x k, and b is k x n.
  void sgemm(void* handle, int m, int n, int k, const void* a, const void* b, void* c) const {
    sgemm_(handle, as_it_is, as_it_is, m, n, k, &one, a, m, b, k, &zero, c, m);
  }

  /// y = a x, for a row-major matrix of float16. The sums are in float32.
  void half_gemv(void* handle, int rows, int columns, const void* a, const void* x, void* y) const {
    constexpr int float16 = 2;
    constexpr int sum_in_float32 = 68;
    constexpr int any_algorithm = -1;
    gemm_ex_(handle, transposed, as_it_is, rows, 1, columns, &one, a, float16, columns, x, float16,
             columns, &zero, y, float16, rows, sum_in_float32, any_algorithm);
  }

 private:
  static constexpr int as_it_is = 0;
  static constexpr int transposed = 1;
  static constexpr float one = 1;
  static constexpr float zero = 0;

  struct Function {
    template <class... Arguments>
    void operator()(Arguments... arguments) const {
      if (address == nullptr) throw std::runtime_error(std::string("cuBLAS has no ") + name);
      if (const int status = reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
          status != 0)
        throw std::runtime_error(name + (" failed with status " + std::to_string(status)));
    }

    const char* name;
    void* address;
  };

  [[nodiscard]] Function find(const char* name) const {
    return {name, library_ != nullptr ? dlsym(library_, name) : nullptr};
  }

  void* library_;
  Function create_ = find("cublasCreate_v2");
  Function destroy_ = find("cublasDestroy_v2");
  Function set_stream_ = find("cublasSetStream_v2");
  Function set_workspace_ = find("cublasSetWorkspace_v2");
  Function sgemm_ = find("cublasSgemm_v2");
  Function gemm_ex_ = find("cublasGemmEx");
};
