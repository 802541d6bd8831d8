/// The CUDA driver, opened at run time, and the habits that every call into it needs.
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

/// Opens and initialises the driver at first use. Throws `Unavailable` if that fails, and in a
/// child that was forked after it.
inline const Driver& cu() {
  if (!opened::usable) opened::make_usable();
  return opened::driver;
}

/// The message of `cu`'s error, or nothing.
std::string driver_problem();

[[nodiscard]] int device_count();

/// Throws `Unavailable`, naming the feature, if the driver is older.
void require_driver(int version, const char* feature);

[[noreturn]] void fail(CUresult result, const char* operation);

inline void check(CUresult result, const char* operation) {
  if (result != CUDA_SUCCESS) fail(result, operation);
}

/// Whether the result says that the context is dead, so that none of its work will run again.
bool ends_all_work(CUresult result) noexcept;

/// False if the context is dead, which the call that follows will find for itself.
inline bool check_unless_dead(CUresult result, const char* operation) {
  if (result != CUDA_SUCCESS && !ends_all_work(result)) fail(result, operation);
  return result == CUDA_SUCCESS;
}

/// Runs a release. A dead context has nothing left to release; other errors go to the handler.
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

/// An owner whose release calls `action`, so `kind` decides how long the call is put off. `domain`
/// is for `Release::when_idle`. Until the call, `held` counts against the pending budget.
Handle run_at_release(Kind kind, Handle origin, std::function<void()> action,
                      const void* domain = nullptr, detail::Holdings held = {});

/// Releases a native object, unless dismissed once its owner exists.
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

/// Makes a context current, and puts the caller's back. With null it leaves the thread as it is.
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

/// The context that a launch, record or allocation on `stream` needs to be current. A stream brings
/// its own, unless it is a default one.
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

/// The size of a device's scratch memory. The graph plugin needs room for a fill that is not small.
inline constexpr std::size_t scratch_bytes = 8192;

/// The kernel's context must be current for this function and the next.
[[nodiscard]] int attribute_of(CUfunction function, CUfunction_attribute which);
/// A kernel's `__cluster_dims__`, or zeros.
[[nodiscard]] Dim3 required_cluster(CUfunction function);

/// Makes a native graph, and its clones and executables, keep `handles` alive.
CUuserObject attach_to_graph(CUgraph graph, std::vector<Handle> handles);

}  // namespace tenure::cuda
