module;
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/text.hpp"
module tenure.device;

namespace tenure {

using backend::Access;

namespace {

/// A kernel with a signature. It depends on the one without.
class TypedKernel final : public backend::Kernel {
 public:
  TypedKernel(backend::Kernel& plain, Description description)
      : Kernel(plain.kind(), Handle::share(plain), plain.device(), std::move(description)) {}

  void permit(const LaunchOptions& options) override {
    static_cast<backend::Kernel*>(origin())->permit(options);
  }
};

Library wrap(const Device& device, void* native, backend::Ownership ownership) {
  if (native == nullptr) throw UsageError("use a native library: it is null");
  return Access::handle(
      Access::get(device, "use a native library").wrap_library(native, ownership));
}

}  // namespace

Kernel Kernel::borrow(const Device& device, void* function, Handle owner) {
  if (function == nullptr) throw UsageError("use a native kernel: it is null");
  return Access::handle(
      Access::get(device, "use a native kernel").wrap_kernel(function, std::move(owner)));
}

Kernel Kernel::typed(Signature signature) const {
  backend::Kernel& plain = Access::get(*this, "give a kernel a signature");
  backend::Kernel::Description description = plain.description();
  const std::vector<std::size_t>& sizes = description.parameter_sizes;
  if (signature.size() != sizes.size()) {
    throw UsageError(text("signature of '{}': it has {} parameters, but the kernel has {}", name(),
                          signature.size(), sizes.size()));
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (signature[index].size != sizes[index]) {
      throw UsageError(text("signature of '{}': parameter {} is {} bytes, but the kernel's is {}",
                            name(), index, signature[index].size, sizes[index]));
    }
  }
  description.signature = std::move(signature);
  return Kernel(make_owner<TypedKernel>(plain, std::move(description)));
}

const std::string& Kernel::name() const {
  return Access::get(*this, "get a kernel's name").description().name;
}

Device Kernel::device() const {
  return Access::handle(Access::get(*this, "get a kernel's device").device());
}

const Signature* Kernel::signature() const {
  const auto& signature = Access::get(*this, "get a kernel's signature").description().signature;
  return signature ? &*signature : nullptr;
}

Library Library::borrow(const Device& device, void* native) {
  return wrap(device, native, backend::Ownership::borrowed);
}

Library Library::adopt(const Device& device, void* native) {
  return wrap(device, native, backend::Ownership::adopted);
}

Kernel Library::kernel(std::string_view name) const {
  if (name.find('\0') != std::string_view::npos) {
    throw UsageError("get a kernel: its name contains a NUL character");
  }
  return Access::handle(Access::get(*this, "get a kernel").kernel(std::string(name)));
}

}  // namespace tenure
