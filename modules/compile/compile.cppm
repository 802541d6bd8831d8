/// Source to kernels, at run time.
module;
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.compile;

export import tenure.device;

export namespace tenure {

/// The source is wrong. The message holds the compiler's log.
class CompileError : public Error {
 public:
  using Error::Error;
  ~CompileError() override;
};

struct Source {
  /// CUDA C++. Messages call it `name`.
  static Source cuda(std::string text, std::string name = "source.cu");

  std::string text;
  std::string name;
};

/// What to compile for: a device, or an architecture such as "sm_90", which needs no GPU.
struct Target {
  Target(const Device& gpu);
  Target(const char* name);

  Device device;
  std::string architecture;
};

struct CompileOptions {
  Target target;
};

/// Compiled code.
class Code : public Handle {
 public:
  Code() noexcept = default;

  [[nodiscard]] std::span<const std::byte> bytes() const;

  /// Loads the code, once, on the device that it was compiled for.
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  template <class Function>
  [[nodiscard]] Kernel kernel(std::string_view name) const {
    return kernel(name).typed<Function>();
  }

 private:
  friend Code compile(const Source& source, const CompileOptions& options);
  inline explicit Code(Handle handle) noexcept : Handle(std::move(handle)) {}
};

[[nodiscard]] Code compile(const Source& source, const CompileOptions& options);

namespace backend {

/// The service "compiler.cuda".
class Compiler : public Service {
 public:
  virtual std::vector<std::byte> compile(const Source& source, const std::string& architecture) = 0;

 protected:
  using Service::Service;
};

}  // namespace backend
}  // namespace tenure
