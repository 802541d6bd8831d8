/// Loaded code and its kernels.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

int attribute(const ContextScope& api, CUfunction function, CUfunction_attribute which) {
  int value = 0;
  check(api->cuFuncGetAttribute(&value, which, function), "get a kernel attribute");
  return value;
}

backend::Kernel::Description describe(const Context& context, CUfunction function) {
  const RelaxedScope api(context.get());
  const char* name = nullptr;
  check(api->cuFuncGetName(&name, function), "get a kernel's name");
  backend::Kernel::Description description{
      .name = name,
      .function = function,
      .max_block_threads = attribute(api, function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)};
  // The driver has no count: the first index that it refuses is the end.
  for (std::size_t index = 0;; ++index) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult result = api->cuFuncGetParamInfo(function, index, &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) return description;
    check(result, "get a kernel's parameters");
    description.parameter_sizes.push_back(size);
  }
}

class Kernel final : public backend::Kernel {
 public:
  Kernel(Device& device, Handle origin, CUfunction function)
      : backend::Kernel(device.kinds.kernel, std::move(origin), device,
                        describe(device.context, function)),
        context_(device.context),
        function_(function) {}

  void permit(const LaunchOptions& options) override {
    if (options.shared_bytes > shared_bytes_.load(std::memory_order_acquire)) {
      permit_shared(options.shared_bytes);
    }
    constexpr std::int64_t portable_cluster = 8;
    if (const auto& cluster = options.cluster;
        cluster && cluster->x * cluster->y * cluster->z > portable_cluster && !large_clusters_) {
      check(RelaxedScope(context_.get())
                ->cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                                     1),
            "allow large clusters");
      large_clusters_ = true;
    }
  }

 private:
  /// Opts in to the most there is, so that no launch ever lowers what another needs.
  void permit_shared(std::size_t bytes) {
    const RelaxedScope api(context_.get());
    auto allowed = static_cast<std::size_t>(
        attribute(api, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
    if (bytes > allowed) {
      allowed = device().properties().shared_bytes_per_block -
                attribute(api, function_, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
      if (bytes > allowed) {
        throw UsageError(text("launch '{}': shared_bytes is {}, but this device allows it {}",
                              description().name, bytes, allowed));
      }
      check(api->cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    static_cast<int>(allowed)),
            "allow more shared memory");
    }
    shared_bytes_.store(allowed, std::memory_order_release);
  }

  Context& context_;
  CUfunction function_;
  std::atomic<std::size_t> shared_bytes_{0};
  std::atomic<bool> large_clusters_{false};
};

class Library final : public backend::Library {
 public:
  Library(Device& device, CUlibrary library, bool owned)
      : backend::Library(device.kinds.library, Handle::share(device)),
        device_(device),
        library_(library),
        owned_(owned) {}

  ~Library() override {
    if (!owned_) return;
    release_quietly([this] {
      check(RelaxedScope(device_.context.get())->cuLibraryUnload(library_), "unload a library");
    });
  }

  void* native() override { return library_; }

  Ref<backend::Kernel> kernel(const std::string& name) override {
    require_outside_callback("get a kernel");
    const RelaxedScope api(device_.context.get());
    CUkernel kernel = nullptr;
    const CUresult found = api->cuLibraryGetKernel(&kernel, library_, name.c_str());
    if (found == CUDA_ERROR_NOT_FOUND) refuse_name(api, name);
    check(found, "get a kernel");
    // A function launches faster than a kernel, and is loaded now rather than at its first launch.
    CUfunction function = nullptr;
    check(api->cuKernelGetFunction(&function, kernel), "load a kernel");
    return make_owner<Kernel>(device_, Handle::share(*this), function);
  }

 private:
  [[nodiscard]] const void* domain() const noexcept override { return &device_; }

  [[noreturn]] void refuse_name(const ContextScope& api, const std::string& name) const {
    unsigned count = 0;
    check(api->cuLibraryGetKernelCount(&count, library_), "list kernels");
    std::vector<CUkernel> kernels(count);
    if (count != 0) {
      check(api->cuLibraryEnumerateKernels(kernels.data(), count, library_), "list kernels");
    }
    std::string names;
    for (CUkernel kernel : kernels) {
      const char* symbol = nullptr;
      check(api->cuKernelGetName(&symbol, kernel), "list kernels");
      names += text("{}{}", names.empty() ? "" : ", ", symbol);
    }
    throw UsageError(
        text("get a kernel: there is none named '{}'; is it extern \"C\"? The library has: {}",
             name, names.empty() ? "no kernels" : names));
  }

  Device& device_;
  CUlibrary library_;
  bool owned_;
};

}  // namespace

Ref<backend::Library> Device::load(std::span<const std::byte> image) {
  require_outside_callback("load code");
  // PTX must end in a NUL, which the caller's bytes need not have.
  std::vector<std::byte> terminated(image.size() + 1);
  std::ranges::copy(image, terminated.begin());
  CUlibrary library = nullptr;
  check(RelaxedScope(context.get())
            ->cuLibraryLoadData(&library, terminated.data(), nullptr, nullptr, 0, nullptr, nullptr,
                                0),
        "load code");
  return wrap_library(library, backend::Ownership::adopted);
}

Ref<backend::Library> Device::wrap_library(void* native, backend::Ownership ownership) {
  auto* library = static_cast<CUlibrary>(native);
  const bool owned = ownership == backend::Ownership::adopted;
  Undo unload([&] {
    if (owned) RelaxedScope(context.get())->cuLibraryUnload(library);
  });
  Ref<Library> wrapped = make_owner<Library>(*this, library, owned);
  unload.dismiss();
  return wrapped;
}

Ref<backend::Kernel> Device::wrap_kernel(void* native, Handle owner) {
  return make_owner<Kernel>(*this, Group{Handle::share(*this), std::move(owner)},
                            static_cast<CUfunction>(native));
}

}  // namespace tenure::cuda
