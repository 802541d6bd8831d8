/// Kernels and libraries, as a device plugin implements them.
module;
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>
export module tenure.device:backend.code;

import tenure.tensor;
import :buffer;
import :command;
import :kernel;
import :signature;

export namespace tenure::backend {

class Kernel : public Owner {
 public:
  struct Description {
    std::string name{};
    void* function = nullptr;
    std::vector<std::size_t> parameter_sizes{};
    std::int64_t max_block_threads = 0;
    std::optional<Signature> signature{};
  };

  Kernel(Kind kind, Handle&& origin, Device& device, Description description);

  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  [[nodiscard]] inline const Description& description() const noexcept { return description_; }
  void* native() override;
  /// Called before a launch that asks for dynamic shared memory or a cluster.
  virtual void permit(const LaunchOptions& options) = 0;

 private:
  Device& device_;
  Description description_;
};

class Library : public Owner {
 public:
  virtual Ref<Kernel> kernel(const std::string& name) = 0;

 protected:
  using Owner::Owner;
};

}  // namespace tenure::backend
