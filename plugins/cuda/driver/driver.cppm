/// The CUDA driver, opened at run time, and the habits that every call into it needs.
module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plugins/cuda/driver/entry_points.hpp"
export module tenure_cuda.driver;

export import tenure.device;

export namespace tenure::cuda {

struct Driver {
#define TENURE_MEMBER(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  TENURE_CUDA_FUNCTIONS(TENURE_MEMBER)
#undef TENURE_MEMBER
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

/// The same, for calls that would otherwise break a global-mode capture on any thread: those that
/// allocate, free, load, query or wait.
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

  /// Undoes `LaunchOptions::programmatic`.
  void forbid_early_start() noexcept;

 private:
  void add_attributes(const LaunchOptions& options) noexcept;

  std::array<CUlaunchAttribute, 4> attributes_;
};

// Commands as the nodes of a graph. The results point into their arguments.

CUDA_KERNEL_NODE_PARAMS params_of(const backend::Launch& launch) noexcept;
CUgraphNodeParams params_of(const backend::Command& command, CUcontext context);
/// Gives a kernel node all its options but `programmatic`, which is a property of its edges.
void set_attributes(CUgraphNode node, const LaunchOptions& options);
/// From a kernel to one that is launched as programmatic.
CUgraphEdgeData programmatic_edge() noexcept;

// Making executables.

/// The driver builds a fill node of up to this many bytes in a way of its own. If such a node is
/// later patched into a larger fill of 16-bit values, every replay but the first writes wrong
/// bytes.
inline constexpr std::size_t small_fill_bytes = 4096;
/// The size of a device's scratch memory, which is enough for a fill that is not small.
inline constexpr std::size_t scratch_bytes = 2 * small_fill_bytes;

inline bool is_small(const CUDA_MEMSET_NODE_PARAMS& fill) noexcept {
  return fill.height == 1 && fill.width * fill.elementSize <= small_fill_bytes;
}
CUDA_MEMSET_NODE_PARAMS fill_params(CUgraphNode node);

/// A fill node and its context, which the driver does not tell.
struct FillNode {
  CUgraphNode node;
  CUcontext context;
};

struct Instantiated {
  CUgraphExec executable;
  /// False if the driver would not resize a fill, so that small ones were instantiated as they are.
  bool fills_can_grow;
};

/// Instantiates `graph` so that each of `fills` can later be patched into any other fill. The
/// context must be current, with the capture mode relaxed.
Instantiated instantiate(CUgraph graph, unsigned long long flags, std::span<const FillNode> fills,
                         CUdeviceptr scratch);

/// Grows the driver's table of executables now, so that later instantiations need not. Growing it
/// waits for the whole device, and the table never shrinks. A failure is ignored.
void reserve_executables(CUcontext context, CUdeviceptr scratch, std::size_t count);

/// Makes a native graph, and its clones and executables, keep `handles` alive.
CUuserObject attach_to_graph(CUgraph graph, std::vector<Handle> handles);

}  // namespace tenure::cuda
