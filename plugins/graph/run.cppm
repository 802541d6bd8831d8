/// The commands that a batch has not yet sent to the driver, and the cached executables that replay
/// them.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>
export module tenure_cuda.graphs:run;

import tenure.graph;
import tenure_cuda.driver;
import :calls;
import :step;

export namespace tenure::cuda {

/// Steps that are packed consecutively in one buffer. A captured call is a step of type `child`.
class StepList {
 public:
  /// Packs a new last step. If this throws, nothing has changed.
  [[nodiscard]] Step& add(const backend::Command& command);
  void clear() noexcept;

  [[nodiscard]] inline std::size_t size() const noexcept { return size_; }
  [[nodiscard]] inline Step& at(std::size_t offset) noexcept {
    return *reinterpret_cast<Step*>(&bytes_[offset]);
  }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (std::size_t offset = 0; offset < used_; offset += at(offset).size) visit(at(offset));
  }

 private:
  /// All zero from `used_` on.
  std::vector<std::byte> bytes_;
  std::size_t used_ = 0;
  std::size_t size_ = 0;
};

/// A batch's pending launches, copies, fills and captured calls, and the edges between them. The
/// run's **shape** is all that no patch can change: the edges, and each step's form except for a
/// launch's kernel.
///
/// Runs that differ only in their kernels share an executable, since patching is cheaper than
/// launching. The driver patches a node's arguments in 0.35 us and its kernel in 2.6 us, and takes
/// 4 to 5 us for a launch (H200, driver 580).
class Run {
 public:
  /// Appends the command, or returns false if it cannot be a node. If this throws, nothing has
  /// changed.
  bool add(const backend::Command& command, backend::CommandSet after, bool barrier,
           backend::Gpu& gpu);
  void clear() noexcept;

  [[nodiscard]] inline std::uint64_t shape_hash() const noexcept { return shape_hash_; }
  /// A hash of the shape and the kernels.
  [[nodiscard]] inline std::uint64_t form_hash() const noexcept {
    return mix(shape_hash_, kernels_hash_);
  }

  StepList steps;
  /// For each step, all the steps that it follows.
  std::array<backend::CommandSet, backend::longest_run> edges{};
  /// The work of the steps that are calls, in order.
  std::vector<std::shared_ptr<CapturedCall>> calls;

 private:
  [[nodiscard]] Step* add_step(const backend::Command& command, backend::Gpu& gpu);

  std::uint64_t shape_hash_ = 0;
  std::uint64_t kernels_hash_ = 0;
};

/// An executable that was built from one run, and can be patched into any run of the same shape.
///
/// Capturing each run and calling `cuGraphExecUpdate` can cost more than the replay saves. So a run
/// is compared with the last one that was replayed, and only the nodes that differ are patched.
class RunExecutable {
 public:
  RunExecutable(Run& run, backend::Gpu& gpu);
  RunExecutable(const RunExecutable&) = delete;
  RunExecutable& operator=(const RunExecutable&) = delete;
  /// Destroying the executable waits for no work, even with 32 branches, so eviction need not put
  /// it off. Building an executable with branches can wait: beside a long kernel, 47 of the first
  /// 128 builds did.
  ~RunExecutable();

  /// Patches the nodes that differ from the last replay's, launches, and returns how many differed.
  /// If this throws, nothing has been launched, and the executable must be destroyed.
  std::size_t replay(Run& run, CUstream queue);
  /// Whether a node has, or has had, a kernel of this code.
  [[nodiscard]] bool has_used(std::uint64_t code) const noexcept;

 private:
  void add_nodes(Run& run, std::vector<FillNode>& fills);
  void patch(std::size_t index, const Step& before, Step& step, const CapturedCall* call);
  void note_code(const Step& step);

  CUcontext context_;
  /// The run that was last replayed. Its kernels may have been released.
  StepList last_;
  std::array<backend::CommandSet, backend::longest_run> edges_;
  std::vector<std::uint64_t> codes_;
  CUgraph graph_ = nullptr;
  std::vector<CUgraphNode> nodes_;
  std::unique_ptr<NativeExecutable> executable_;
};

/// One stream's executables, and the policy for which runs get one. It has no lock. Each stream has
/// its own cache, because the driver serializes all the launches of one executable.
///
/// All runs of one shape share an executable, from the second time that the shape is seen. A
/// model's layers launch the same kernels with different weights, which would be patched at each
/// replay. So a run gets its own executable once it has recurred twice at the same interval, with
/// other runs of its shape in between. Runs that vary at random seldom do that.
class ReplayCache {
 public:
  static constexpr std::size_t capacity = 128;

  /// Replays the run, and counts that in `statistics`. Returns false if the caller must launch the
  /// commands one by one instead.
  bool replay(Run& run, backend::Gpu& gpu, CUstream queue, std::uint64_t batch,
              BatchStatistics& statistics) noexcept;
  /// Destroys the executables that have used this code.
  void forget(std::uint64_t code) noexcept;
  void clear() noexcept;

 private:
  // Time is counted in runs.

  struct Entry {
    inline Entry(Run& run, backend::Gpu& gpu) : executable(run, gpu) {}

    RunExecutable executable;
    std::uint64_t used_at = 0;
    /// The `own_key` of the run that was last replayed.
    std::uint64_t used_by = 0;
  };

  struct Sighting {
    std::uint64_t at = 0;
    /// The time since the previous sighting. Zero if there was none.
    std::uint64_t interval = 0;
    /// Whether the last two intervals were equal.
    bool is_regular = false;
  };

  struct Repeats {
    std::uint64_t batch = 0;
    std::uint64_t count = 0;
  };

  [[nodiscard]] std::uint64_t own_key(const Run& run, std::uint64_t batch);
  /// Returns the key of the executable that should replay the run, which may have to be built
  /// first. Returns zero if the run should not be replayed.
  [[nodiscard]] std::uint64_t choose(std::uint64_t own, std::uint64_t shared);
  [[nodiscard]] Sighting sight(std::uint64_t key);
  [[nodiscard]] bool make_room(std::size_t limit, std::uint64_t interval);
  void earn(std::size_t credit) noexcept;

  std::unordered_map<std::uint64_t, Entry> entries_;
  /// When each key that has no executable was last seen.
  std::unordered_map<std::uint64_t, Sighting> sightings_;
  /// How often each `form_hash` has occurred in its latest batch.
  std::unordered_map<std::uint64_t, Repeats> repeats_;
  std::uint64_t now_ = 0;
  /// The cost of the builds so far, less the credit that runs and replays have earned. It limits
  /// the rate of builds.
  std::size_t debt_ = 0;
};

}  // namespace tenure::cuda
