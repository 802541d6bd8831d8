/// The CUDA driver, which is opened at run time, and the helpers for calling it: error checks,
/// context scopes and deferred releases.
module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "modules/support/symbols.hpp"
#include "plugins/cuda/driver/entry_points.hpp"
export module tenure_cuda.driver;

export import tenure.device;

export namespace tenure::cuda {

struct Driver {
  TENURE_CUDA_FUNCTIONS(TENURE_FUNCTION_POINTER)
  /// 13000 for CUDA 13.0.
  int version;
};

namespace opened {
extern Driver driver;
extern std::atomic<bool> usable;
void make_usable();
}  // namespace opened

/// Returns the driver, which is opened and initialised at first use. Throws `Unavailable` if that
/// fails, or in a child that was forked after the driver was initialised.
inline const Driver& cu() {
  if (!opened::usable) opened::make_usable();
  return opened::driver;
}

/// The message of the error that `cu` throws, or an empty string if the driver works.
std::string driver_problem();

[[nodiscard]] int device_count();

/// Throws `Unavailable`, naming the feature, if the driver is older than `version`.
void require_driver(int version, const char* feature);

[[noreturn]] void fail(CUresult result, const char* operation);

inline void check(CUresult result, const char* operation) {
  if (result != CUDA_SUCCESS) fail(result, operation);
}

/// Whether the result says that the context is dead, so that none of its work will run again.
bool ends_all_work(CUresult result) noexcept;

/// Like `check`, but returns false if the context is dead. The next driver call then reports that
/// error.
inline bool check_unless_dead(CUresult result, const char* operation) {
  if (result != CUDA_SUCCESS && !ends_all_work(result)) fail(result, operation);
  return result == CUDA_SUCCESS;
}

/// Runs a release, and gives any error to the error handler. The error of a dead context is
/// ignored, since such a context has nothing left to release.
template <class Action>
void release_quietly(const Action& action) noexcept {
  try {
    action();
  } catch (const DeviceError& error) {
    if (!ends_all_work(static_cast<CUresult>(error.code()))) report_current_exception();
  } catch (...) {
    report_current_exception();
  }
}

/// Creates an owner whose release calls `action`, so `kind` decides how long the call is put off.
/// `domain` is the device that `Release::when_idle` waits for. Until the call, `held` counts
/// against the pending budget.
Handle run_at_release(Kind kind, Handle origin, std::function<void()> action,
                      const void* domain = nullptr, detail::Holdings held = {});

/// A scope guard that releases a native object. Dismiss it once the object has an owner.
template <class Action>
class Undo {
 public:
  explicit Undo(Action action) noexcept : action_(action) {}
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo() {
    if (!dismissed_) release_quietly(action_);
  }
  void dismiss() noexcept { dismissed_ = true; }

 private:
  Action action_;
  bool dismissed_ = false;
};

/// Makes a context current, and restores the caller's at the end of the scope. Given null, it
/// leaves the current context alone.
class ContextScope {
 public:
  inline explicit ContextScope(CUcontext context) : driver_(cu()) {
    if (context == nullptr) return;
    CUcontext current = nullptr;
    if (driver_.cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == context) return;
    pushed_ = check_unless_dead(driver_.cuCtxPushCurrent(context), "make the device current");
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  inline ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
  }

  inline const Driver* operator->() const noexcept { return &driver_; }

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

/// A `ContextScope` for calls that would otherwise break a global-mode capture on any thread: those
/// that allocate, free, load, query or wait.
class RelaxedScope : public ContextScope {
 public:
  inline explicit RelaxedScope(CUcontext context) : ContextScope(context) {
    check_unless_dead((*this)->cuThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode");
  }
  RelaxedScope(const RelaxedScope&) = delete;
  RelaxedScope& operator=(const RelaxedScope&) = delete;
  inline ~RelaxedScope() { (*this)->cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// The context that must be current for a launch, record or allocation on `stream`. Null if any
/// will do: only the two default streams depend on the current context.
inline CUcontext context_for(void* stream, CUcontext context) noexcept {
  return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ? context : nullptr;
}

inline CUdeviceptr address(const void* pointer) noexcept {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

inline void* pointer(CUdeviceptr address) noexcept {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline bool has_attributes(const LaunchOptions& options) noexcept {
  return options.cluster || options.cooperative || options.priority || options.programmatic;
}

/// A launch's options, in the driver's terms.
class LaunchConfig : public CUlaunchConfig {
 public:
  inline LaunchConfig(const LaunchOptions& options, CUstream stream) noexcept
      : CUlaunchConfig{.gridDimX = static_cast<unsigned>(options.grid.x),
                       .gridDimY = static_cast<unsigned>(options.grid.y),
                       .gridDimZ = static_cast<unsigned>(options.grid.z),
                       .blockDimX = static_cast<unsigned>(options.block.x),
                       .blockDimY = static_cast<unsigned>(options.block.y),
                       .blockDimZ = static_cast<unsigned>(options.block.z),
                       .sharedMemBytes = static_cast<unsigned>(options.shared_bytes),
                       .hStream = stream,
                       .attrs = nullptr,
                       .numAttrs = 0} {
    if (has_attributes(options)) add_attributes(options);
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  /// Does what `LaunchOptions::programmatic` does, to a launch that does not have it.
  void allow_early_start() noexcept;
  /// Undoes `LaunchOptions::programmatic`.
  void forbid_early_start() noexcept;

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) noexcept;
  void add_attributes(const LaunchOptions& options) noexcept;

  std::array<CUlaunchAttribute, 4> attributes_;
};

/// The size of a device's scratch memory. The graph plugin needs room there for a fill of more than
/// 4,096 bytes.
inline constexpr std::size_t scratch_bytes = 8192;

/// Gets an attribute of a kernel, whose context must be current.
[[nodiscard]] int attribute_of(CUfunction function, CUfunction_attribute which);
/// A kernel's `__cluster_dims__`, or zeros. The kernel's context must be current.
[[nodiscard]] Dim3 required_cluster(CUfunction function);

/// Makes a native graph, and its clones and executables, keep `handles` alive.
CUuserObject attach_to_graph(CUgraph graph, std::vector<Handle> handles);

}  // namespace tenure::cuda
