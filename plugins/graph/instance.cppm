module;
#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>
export module tenure_cuda.graphs:instance;

import tenure.graph;
import tenure_cuda.driver;

export namespace tenure::cuda {

struct GraphKinds {
  Kind graph;
  Kind store;
  Kind executable;
  Kind capture;
  Kind memory;
  /// For destroying a native executable: once the device is idle, and as soon as may be.
  Kind retired;
  Kind cleanup;
};

/// What every graph object of one device needs. It keeps the device and this plugin.
struct Site {
  GraphKinds kinds;
  Handle origin;
  backend::Device* device;
  CUcontext context;
};

/// A native executable. Destroying one can wait for the whole device and stall every thread's
/// launches, so it outlives the `Executable`, whose arguments need not wait for that.
class Instance {
 public:
  /// What the executable knows at its end.
  struct Remains {
    std::size_t nodes = 0;
    /// If so, arguments live as long as the native executable does.
    bool has_user_objects = false;
    /// If the native handle was given out, all that raw launches may still be using.
    std::vector<Handle> used_by_raw_launches{};
  };

  /// Instantiates `graph`.
  Instance(Site site, CUgraph graph, unsigned long long flags, std::span<const FillNode> fills);
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance();

  /// Valid until `retire`.
  [[nodiscard]] inline CUgraphExec get() const noexcept { return executable_; }
  /// See `Instantiated`.
  [[nodiscard]] inline bool fills_can_grow() const noexcept { return fills_can_grow_; }
  [[nodiscard]] inline bool retired() const noexcept { return retired_; }

  /// Arranges for it to be destroyed. It makes no call to the driver.
  static void retire(const std::shared_ptr<Instance>& instance, Remains remains);
  /// Destroys a retired one now, unless that has been done. It can wait for the device.
  void destroy() noexcept;

 private:
  class Step;

  void outlast_raw_launches() noexcept;

  const Site site_;
  std::atomic<bool> retired_{false};
  std::mutex mutex_;
  CUgraphExec executable_ = nullptr;
  bool fills_can_grow_ = false;
  std::vector<Handle> used_by_raw_launches_;
  /// Its share of what waits for an idle device.
  std::size_t weight_ = 0;
};

}  // namespace tenure::cuda
