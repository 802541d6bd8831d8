/// A batch's commands between being given and reaching the driver, and the cached executables that
/// replay them. docs/design-notes.md has the reasons.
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

/// Steps that lie one behind the other. A captured call is a step of type `child`.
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

/// Launches, copies, fills and captured calls, and the edges between them. Its **shape** is all
/// that no patch can change: the edges, and each step's form but for a launch's kernel.
class Run {
 public:
  /// False if the command cannot be a node. If this throws, nothing has changed.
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

/// An executable that does what some run did, and can be patched into any run of that shape.
class RunExecutable {
 public:
  RunExecutable(Run& run, backend::Gpu& gpu);
  RunExecutable(const RunExecutable&) = delete;
  RunExecutable& operator=(const RunExecutable&) = delete;
  /// Waits for no work, even with branches.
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

/// One stream's executables, and the choice of which runs deserve one. It has no lock.
///
/// All runs of one shape share an executable, from the second time that the shape is seen. A
/// model's layers then need their weights patched at each replay. So a run that comes at regular
/// intervals, with others of its shape in between, gets an executable of its own.
class ReplayCache {
 public:
  static constexpr std::size_t capacity = 128;

  /// Replays the run, and counts that in `statistics`. False if the run must go directly instead.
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
    /// The time since the sighting before. Zero if there was none.
    std::uint64_t interval = 0;
    /// The interval before was as long.
    bool is_regular = false;
  };

  struct Repeats {
    std::uint64_t batch = 0;
    std::uint64_t count = 0;
  };

  [[nodiscard]] std::uint64_t own_key(const Run& run, std::uint64_t batch);
  /// The key of the executable that is to replay the run, which may have to be built. Zero if none.
  [[nodiscard]] std::uint64_t choose(std::uint64_t own, std::uint64_t shared);
  [[nodiscard]] Sighting sight(std::uint64_t key);
  [[nodiscard]] bool make_room(std::size_t limit, std::uint64_t interval);
  void earn(std::size_t credit) noexcept;

  std::unordered_map<std::uint64_t, Entry> entries_;
  /// Of the keys that have no executable.
  std::unordered_map<std::uint64_t, Sighting> sightings_;
  /// By a run's `form_hash`.
  std::unordered_map<std::uint64_t, Repeats> repeats_;
  std::uint64_t now_ = 0;
  /// What builds have cost, and runs have not yet paid for.
  std::size_t debt_ = 0;
};

}  // namespace tenure::cuda
