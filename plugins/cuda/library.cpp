/// Loaded code and its kernels.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

backend::Kernel::Description describe(const Context& context, CUfunction function,
                                      std::uint64_t code, std::optional<std::size_t> parameters) {
  const RelaxedScope api(context.get());
  const char* name = nullptr;
  check(api->cuFuncGetName(&name, function), "get a kernel's name");
  backend::Kernel::Description description{
      .name = name,
      .function = function,
      .max_block_threads = attribute_of(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .architecture = attribute_of(function, CU_FUNC_ATTRIBUTE_BINARY_VERSION),
      .ptx_architecture = attribute_of(function, CU_FUNC_ATTRIBUTE_PTX_VERSION),
      .code = code,
      .has_own_cluster = required_cluster(function).x != 0};
  // The driver cannot say how many parameters a kernel has. If the image does not say either, the
  // count is the first index that the driver refuses. compute-sanitizer reports that refusal as an
  // error, so the image's count is preferred.
  for (std::size_t index = 0; parameters != index; ++index) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult result = api->cuFuncGetParamInfo(function, index, &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) break;
    check(result, "get a kernel's parameters");
    description.parameter_sizes.push_back(size);
    description.parameter_offsets.push_back(offset);
    description.parameter_bytes = offset + size;
  }
  return description;
}

/// Throws if the device cannot run the image. The driver would notice only when the first kernel is
/// loaded, and its error names neither the code's version nor the device's.
void require_runnable(const backend::Image& image, const DeviceProperties& device) {
  if (image.format != Format::cubin && image.format != Format::ptx &&
      image.format != Format::fatbin) {
    throw UsageError(text("load code: the code is {}, which a device cannot run; link it first",
                          image.format == Format::ltoir ? "LTO-IR" : "a host object or archive"));
  }
  if (image.architecture > device.architecture ||
      (image.format == Format::cubin && image.architecture / 10 != device.architecture / 10)) {
    throw UsageError(
        text("load code: the code is for sm_{0}, but {1} is sm_{2}; compile it for sm_{2}",
             image.architecture, device.name, device.architecture));
  }
  // PTX 9.n came with CUDA 13.n at the earliest.
  const int major = image.ptx_version / 10 + 4;
  const int minor = image.ptx_version % 10;
  if (1000 * major + 10 * minor > device.driver_version) {
    throw Unavailable(
        text("load code: PTX {}.{} needs a driver for CUDA {}.{}, and this one is for CUDA {}.{}; "
             "compile to a cubin, or update the driver",
             image.ptx_version / 10, minor, major, minor, device.driver_version / 1000,
             device.driver_version % 1000 / 10));
  }
}

std::uint64_t new_code_number() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

class Kernel final : public backend::Kernel {
 public:
  Kernel(Device& device, Handle origin, CUfunction function, std::uint64_t number,
         std::optional<std::size_t> parameters)
      : backend::Kernel(device.kinds.kernel, std::move(origin), device,
                        describe(device.context, function, number, parameters)),
        context_(device.context),
        function_(function) {
    // A kernel that states its own cluster needs permission for a large one, just as a launch does.
    const RelaxedScope api(context_.get());
    permit_cluster(required_cluster(function));
  }

  void permit(const LaunchOptions& options) override {
    if (options.shared_bytes > shared_bytes_) permit_shared(options.shared_bytes);
    if (options.cluster) permit_cluster(*options.cluster);
  }

  KernelAttributes attributes() override {
    const RelaxedScope api(context_.get());
    const auto get = [&](CUfunction_attribute which) { return attribute_of(function_, which); };
    return {
        .registers = get(CU_FUNC_ATTRIBUTE_NUM_REGS),
        .local_bytes = static_cast<std::size_t>(get(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)),
        .static_shared_bytes = static_cast<std::size_t>(get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)),
        .constant_bytes = static_cast<std::size_t>(get(CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES)),
        .max_block_threads = get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
        .architecture = description().architecture};
  }

  int blocks_per_multiprocessor(int block_threads, std::size_t shared_bytes) override {
    const RelaxedScope api(context_.get());
    if (shared_bytes > most_shared_bytes()) return 0;
    // The driver's answer allows only for the shared memory that the kernel has opted in to.
    permit({.shared_bytes = shared_bytes});
    int blocks = 0;
    check(api->cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function_, block_threads,
                                                           shared_bytes),
          "get a kernel's occupancy");
    return blocks;
  }

  LaunchOptions full_occupancy(std::size_t shared_bytes) override {
    permit({.shared_bytes = shared_bytes});
    int grid = 0;
    int block = 0;
    check(
        RelaxedScope(context_.get())
            ->cuOccupancyMaxPotentialBlockSize(&grid, &block, function_, nullptr, shared_bytes, 0),
        "get a kernel's occupancy");
    return {.grid = grid, .block = block, .shared_bytes = shared_bytes};
  }

  MemoryRange find_variable(const std::string& symbol) override {
    const RelaxedScope api(context_.get());
    CUmodule code = nullptr;
    check(api->cuFuncGetModule(&code, function_), "find a kernel's variables");
    CUdeviceptr variable = 0;
    std::size_t bytes = 0;
    const CUresult result = api->cuModuleGetGlobal(&variable, &bytes, code, symbol.c_str());
    if (result == CUDA_ERROR_NOT_FOUND) return {};
    check(result, "find a kernel's variables");
    return {pointer(variable), bytes};
  }

 private:
  /// The context must be current.
  [[nodiscard]] std::size_t most_shared_bytes() const {
    return device().properties().shared_bytes_per_block -
           attribute_of(function_, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  }

  void permit_cluster(Dim3 cluster) {
    constexpr std::int64_t portable = 8;
    if (cluster.x * cluster.y * cluster.z <= portable || large_clusters_) return;
    check(
        RelaxedScope(context_.get())
            ->cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
        "allow large clusters");
    large_clusters_ = true;
  }

  /// Opts the kernel in to the device's largest amount of shared memory, so that no launch ever
  /// lowers the limit that another launch needs.
  void permit_shared(std::size_t bytes) {
    const RelaxedScope api(context_.get());
    auto allowed = static_cast<std::size_t>(
        attribute_of(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
    if (bytes > allowed) {
      allowed = most_shared_bytes();
      if (bytes > allowed) {
        throw UsageError(
            text("launch '{}': shared_bytes is {}, but this device allows the kernel at most {}",
                 support::source_name(description().name), bytes, allowed));
      }
      check(api->cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    static_cast<int>(allowed)),
            "allow more shared memory");
    }
    shared_bytes_ = allowed;
  }

  Context& context_;
  CUfunction function_;
  std::atomic<std::size_t> shared_bytes_{0};
  std::atomic<bool> large_clusters_{false};
};

class Library final : public backend::Library {
 public:
  Library(Device& device, CUlibrary library, bool owned, std::vector<backend::Image::Entry> entries,
          std::vector<backend::KernelSurvey> surveys)
      : backend::Library(device.kinds.library, Handle::share(device), std::move(surveys)),
        device_(device),
        library_(library),
        owned_(owned),
        entries_(std::move(entries)) {}

  ~Library() override {
    backend::BatchRecorder::forget_everywhere(code_);
    if (!owned_) return;
    release_quietly([this] {
      check(RelaxedScope(device_.context.get())->cuLibraryUnload(library_), "unload a library");
    });
  }

  void* native() override { return library_; }

  Ref<backend::Kernel> kernel(const std::string& wanted) override {
    const RelaxedScope api(device_.context.get());
    CUkernel kernel = nullptr;
    const std::string name = symbol_for(wanted);
    check(api->cuLibraryGetKernel(&kernel, library_, name.c_str()), "get a kernel");
    // A CUfunction launches faster than a CUkernel, and is loaded now rather than at its first
    // launch.
    CUfunction function = nullptr;
    check(api->cuKernelGetFunction(&function, kernel), "load a kernel");
    const auto entry = std::ranges::lower_bound(entries_, name, {}, &backend::Image::Entry::name);
    const bool known = entry != entries_.end() && entry->name == name;
    return make_owner<Kernel>(device_, Handle::share(*this), function, code_,
                              known ? entry->parameters : std::nullopt);
  }

  std::vector<std::string> kernel_names() override {
    const RelaxedScope api(device_.context.get());
    unsigned count = 0;
    check(api->cuLibraryGetKernelCount(&count, library_), "list kernels");
    std::vector<CUkernel> kernels(count);
    if (count != 0) {
      check(api->cuLibraryEnumerateKernels(kernels.data(), count, library_), "list kernels");
    }
    std::vector<std::string> names;
    for (CUkernel kernel : kernels) {
      const char* symbol = nullptr;
      check(api->cuKernelGetName(&symbol, kernel), "list kernels");
      names.emplace_back(symbol);
    }
    return names;
  }

  Buffer global(const std::string& wanted) override {
    const std::string name = support::symbol_of_variable(wanted);
    const RelaxedScope api(device_.context.get());
    CUdeviceptr variable = 0;
    std::size_t bytes = 0;
    CUresult found = api->cuLibraryGetGlobal(&variable, &bytes, library_, name.c_str());
    if (found == CUDA_ERROR_NOT_FOUND) {
      found = api->cuLibraryGetManaged(&variable, &bytes, library_, name.c_str());
    }
    if (found == CUDA_ERROR_NOT_FOUND) {
      throw UsageError(
          text("get a global: there is none named '{}'; give its namespaces too, and list a "
               "template's instance in the option names",
               wanted));
    }
    check(found, "get a global");
    unsigned managed = 0;
    api->cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, variable);
    Place place = device_.place();
    if (managed != 0) place.space = Space::managed;
    return {Handle::share(*this), pointer(variable), bytes, {.place = place}};
  }

 private:
  [[nodiscard]] const void* domain() const noexcept override { return &device_; }

  /// Finds the symbol that `name` means. The driver is never asked for a name that it lacks,
  /// because compute-sanitizer would report that as an error.
  std::string symbol_for(const std::string& name) {
    if (std::ranges::binary_search(entries_, name, {}, &backend::Image::Entry::name)) return name;
    const std::vector<std::string> all = kernel_names();
    if (std::ranges::count(all, name) != 0) return name;
    const std::vector<std::string> meant = support::symbols_named(name, all);
    if (meant.size() == 1) return meant.front();
    std::string list;
    for (const std::string& symbol : meant.empty() ? all : meant) {
      list += (list.empty() ? "" : ", ") + support::source_name(symbol) +
              (meant.empty() ? "" : " (" + symbol + ")");
    }
    if (!meant.empty())
      throw UsageError(text(
          "get a kernel: '{}' could be any of {}; give the full name or the symbol", name, list));
    throw UsageError(text("get a kernel: there is none named '{}'{}. The library has: {}", name,
                          name.find('<') != std::string::npos
                              ? "; list a template's instance in the option names"
                              : "",
                          list.empty() ? "no kernels" : list));
  }

  Device& device_;
  CUlibrary library_;
  const std::uint64_t code_ = new_code_number();
  bool owned_;
  std::vector<backend::Image::Entry> entries_;
};

Ref<backend::Library> wrap(Device& device, CUlibrary library, bool owned,
                           std::vector<backend::Image::Entry> entries = {},
                           std::span<const std::byte> image = {}) {
  Undo unload([&] {
    if (owned) RelaxedScope(device.context.get())->cuLibraryUnload(library);
  });
  Ref<Library> wrapped =
      make_owner<Library>(device, library, owned, std::move(entries), backend::survey(image));
  unload.dismiss();
  return wrapped;
}

}  // namespace

Ref<backend::Library> Device::load(std::span<const std::byte> image) {
  require_outside_callback("load code");
  // The driver takes no size, and trusts the offsets in the image. So the image is checked first.
  backend::Image contents = backend::inspect(image, "load code");
  require_runnable(contents, properties());
  // PTX must end in a NUL, which the caller's bytes need not have.
  std::vector<std::byte> terminated(image.size() + 1);
  std::ranges::copy(image, terminated.begin());
  CUlibrary library = nullptr;
  check(RelaxedScope(context.get())
            ->cuLibraryLoadData(&library, terminated.data(), nullptr, nullptr, 0, nullptr, nullptr,
                                0),
        "load code");
  return wrap(*this, library, true, std::move(contents.kernels), image);
}

Ref<backend::Library> Device::wrap_library(void* native, backend::Ownership ownership) {
  return wrap(*this, static_cast<CUlibrary>(native), ownership == backend::Ownership::adopted);
}

Ref<backend::Kernel> Device::wrap_kernel(void* native, Handle owner,
                                         std::optional<std::size_t> parameters) {
  Handle origin = owner ? Group{Handle::share(*this), std::move(owner)} : Handle::share(*this);
  return make_owner<Kernel>(*this, std::move(origin), static_cast<CUfunction>(native),
                            new_code_number(), parameters);
}

}  // namespace tenure::cuda
