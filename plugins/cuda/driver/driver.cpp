module;
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/symbols.hpp"
#include "modules/support/text.hpp"
#include "plugins/cuda/driver/entry_points.hpp"
module tenure_cuda.driver;

namespace tenure::cuda {

Driver opened::driver;
std::atomic<bool> opened::usable{false};

namespace {

using opened::driver;

constexpr int oldest_driver = 12040;

bool forked = false;

/// Stands in for a function that the driver lacks, so that only the features that need the function
/// fail.
template <class... Arguments>
CUresult missing(Arguments... /*arguments*/) {
  return CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
}

template <class... Arguments>
void resolve(void* library, const char* symbol, CUresult (*&function)(Arguments...)) {
  if (!support::find_symbol(library, symbol, function)) function = &missing<Arguments...>;
}

std::string describe(CUresult result) {
  const char* name = "an unknown error";
  const char* meaning = "no description";
  if (const char* found = nullptr; driver.cuGetErrorName(result, &found) == CUDA_SUCCESS) {
    name = found;
  }
  if (const char* found = nullptr; driver.cuGetErrorString(result, &found) == CUDA_SUCCESS) {
    meaning = found;
  }
  return text("{} ({}): {}", name, static_cast<int>(result), meaning);
}

void open_driver() {
  const std::string chosen = support::environment("TENURE_CUDA_DRIVER");
  const std::string file = chosen.empty() ? "libcuda.so.1" : chosen;
  // The library is never closed, because the driver has threads of its own.
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) {
    throw Unavailable(text(
        "open the CUDA driver: {}. Looked {}. Install the NVIDIA driver, version 550 or later",
        dlerror(),
        chosen.empty() ? "in LD_LIBRARY_PATH and the system's library folders; TENURE_CUDA_DRIVER "
                         "can name the file"
                       : "only where TENURE_CUDA_DRIVER says"));
  }
#define TENURE_RESOLVE(name) resolve(library, TENURE_SYMBOL(name), driver.name);
  TENURE_CUDA_FUNCTIONS(TENURE_RESOLVE)
#undef TENURE_RESOLVE
  if (const CUresult result = driver.cuInit(0); result != CUDA_SUCCESS) {
    throw Unavailable(
        text("initialise the CUDA driver in {}: {}. Check that nvidia-smi shows a GPU, and "
             "CUDA_VISIBLE_DEVICES",
             file, describe(result)));
  }
  int version = 0;
  check(driver.cuDriverGetVersion(&version), "get the driver's version");
  if (version < oldest_driver) {
    throw Unavailable(text(
        "open the CUDA driver: it supports CUDA {}.{}, and Tenure needs 12.4. Install the NVIDIA "
        "driver, version 550 or later",
        version / 1000, version % 1000 / 10));
  }
  driver.version = version;
  if (version < 12080) resolve(library, "cuEventElapsedTime", driver.cuEventElapsedTime);
}

}  // namespace

void opened::make_usable() {
  if (forked) {
    throw Unavailable(
        "use CUDA: it was initialised before fork(), so this child cannot use it; start the child "
        "with exec or spawn");
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (usable) return;
  open_driver();
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    usable = false;
  });
  usable = true;
}

std::string driver_problem() {
  try {
    cu();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

int device_count() {
  int count = 0;
  check(cu().cuDeviceGetCount(&count), "count the devices");
  return count;
}

void require_driver(int version, const char* feature) {
  const int found = cu().version;
  if (found >= version) return;
  throw Unavailable(
      text("{} needs a driver for CUDA {}.{}, and this one is for CUDA {}.{}; update the driver",
           feature, version / 1000, version % 1000 / 10, found / 1000, found % 1000 / 10));
}

void fail(CUresult result, const char* operation) {
  std::string message = text("{}: {}", operation, describe(result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  if (result == CUDA_ERROR_CONTEXT_IS_DESTROYED) {
    message +=
        ". The device was reset, as by cudaDeviceReset, and the process must restart to use it "
        "again";
  } else if (ends_all_work(result) && result != CUDA_ERROR_DEINITIALIZED) {
    message +=
        ". Earlier work on the device failed, and the process must restart to use it again; "
        "CUDA_LAUNCH_BLOCKING=1 makes the kernel's own launch throw, and compute-sanitizer finds "
        "the line";
  }
  throw DeviceError(message, result);
}

bool ends_all_work(CUresult result) noexcept {
  switch (result) {
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
      return true;
    default:
      return false;
  }
}

CUlaunchAttributeValue& LaunchConfig::add(CUlaunchAttributeID id) noexcept {
  attrs = attributes_.data();
  attrs[numAttrs] = {};
  attrs[numAttrs].id = id;
  return attrs[numAttrs++].value;
}

void LaunchConfig::add_attributes(const LaunchOptions& options) noexcept {
  if (const auto& cluster = options.cluster) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {static_cast<unsigned>(cluster->x),
                                                             static_cast<unsigned>(cluster->y),
                                                             static_cast<unsigned>(cluster->z)};
  }
  if (options.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (options.priority) add(CU_LAUNCH_ATTRIBUTE_PRIORITY).priority = *options.priority;
  if (options.programmatic) allow_early_start();
}

void LaunchConfig::allow_early_start() noexcept {
  add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      .programmaticStreamSerializationAllowed = 1;
}

void LaunchConfig::forbid_early_start() noexcept {
  // This attribute is always the last in the list.
  constexpr auto early_start = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  if (numAttrs != 0 && attrs[numAttrs - 1].id == early_start) --numAttrs;
}

int attribute_of(CUfunction function, CUfunction_attribute which) {
  int value = 0;
  check(cu().cuFuncGetAttribute(&value, which, function), "get a kernel attribute");
  return value;
}

Dim3 required_cluster(CUfunction function) {
  const int width = attribute_of(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH);
  if (width == 0) return {0, 0, 0};
  return {width, attribute_of(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT),
          attribute_of(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)};
}

CUuserObject attach_to_graph(CUgraph graph, std::vector<Handle> handles) {
  const Driver& api = cu();
  void* data = into_callback_data(std::move(handles));
  CUuserObject object = nullptr;
  const CUresult created =
      api.cuUserObjectCreate(&object, data, drop_in_callback, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  if (created != CUDA_SUCCESS) {
    drop_in_callback(data);
    fail(created, "create a user object");
  }
  const CUresult moved = api.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (moved != CUDA_SUCCESS) {
    api.cuUserObjectRelease(object, 1);
    fail(moved, "attach a user object to a graph");
  }
  return object;
}

namespace {

class LateAction final : public Owner {
 public:
  LateAction(Kind kind, Handle origin, const void* domain, detail::Holdings held,
             std::function<void()> action)
      : Owner(kind, std::move(origin)), domain_(domain), held_(held), action_(std::move(action)) {}
  ~LateAction() override { release_quietly(action_); }

 private:
  [[nodiscard]] const void* domain() const noexcept override { return domain_; }
  [[nodiscard]] detail::Holdings holdings() const noexcept override { return held_; }

  const void* domain_;
  detail::Holdings held_;
  std::function<void()> action_;
};

}  // namespace

Handle run_at_release(Kind kind, Handle origin, std::function<void()> action, const void* domain,
                      detail::Holdings held) {
  return make_owner<LateAction>(kind, std::move(origin), domain, held, std::move(action));
}

}  // namespace tenure::cuda
