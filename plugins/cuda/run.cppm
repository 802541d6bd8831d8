/// A batch's commands between being given and reaching the driver, and the executables that replay
/// them. docs/design.md has the reasons.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>
export module tenure_cuda.backend:run;

import tenure_cuda.driver;

export namespace tenure::cuda {

/// Launches, copies and fills, in order. Each is a form, which no patch can change, and values.
class Run {
 public:
  /// One side of a copy or fill.
  struct Operand {
    bool on_host;
    /// Pool, virtual or shareable memory. The driver patches no side of a copy between such memory
    /// and any other.
    bool mapped;
    /// A node is bound to the allocation, so another one at the same address needs a patch.
    std::uint64_t allocation;
  };

  struct Form {
    enum class Type : std::uint8_t { launch, copy, fill };

    void* function = nullptr;
    /// Tells the function from an unloaded one that had its address.
    std::uint64_t code = 0;
    /// Zero if there is none.
    std::array<std::uint32_t, 3> cluster{};
    Type type = Type::launch;
    bool programmatic = false;
    /// Which sides of a copy are mapped, or a fill's width.
    std::uint16_t operands = 0;

    bool operator==(const Form&) const = default;
  };

  // These change nothing if they throw.
  void add(const backend::Launch& launch, bool programmatic);
  void add(backend::Copy copy, Operand to, Operand from);
  void add(backend::Fill fill, Operand to);
  void clear() noexcept;

  [[nodiscard]] inline std::size_t size() const noexcept { return steps_.size(); }
  /// Of the forms alone.
  [[nodiscard]] inline std::uint64_t hash() const noexcept { return hash_; }
  [[nodiscard]] bool has_forms_of(const Run& other) const noexcept;
  [[nodiscard]] bool uses(std::uint64_t code) const noexcept;
  [[nodiscard]] inline const Form& form(std::size_t index) const noexcept {
    return steps_[index].form;
  }

  // These need a run with the same forms.
  [[nodiscard]] bool differs_at(std::size_t index, const Run& other) const noexcept;
  void take_values_of(const Run& other) noexcept;

  /// What a command that is read back points into.
  struct Scratch {
    LaunchOptions options;
    std::vector<void*> values;
  };
  /// Its kernel must still exist. It has no uses: those were stamped when it was given.
  [[nodiscard]] backend::Command command(std::size_t index, Scratch& scratch);
  /// Gives a node of `executable` this step's values.
  [[nodiscard]] CUresult patch(std::size_t index, CUgraphExec executable, CUgraphNode node,
                               CUcontext context, Scratch& scratch);

 private:
  struct Step {
    Form form;
    backend::Kernel* kernel;
    /// Its part of `values_`.
    std::size_t begin;
    std::size_t end;
  };

  /// Gives zeroed room for the step's values.
  std::byte* append(const Form& form, backend::Kernel* kernel, std::size_t bytes);

  std::vector<Step> steps_;
  std::vector<std::byte> values_;
  std::uint64_t hash_ = 0;
};

/// A chain of nodes that does what some run did.
class Replay {
 public:
  Replay(Run& run, CUcontext context, CUdeviceptr scratch_memory);
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  /// Patches in the values of `run`, which has the same forms, and launches. Gives how many nodes
  /// that changed. If it throws, nothing was launched, and this is of no more use.
  std::size_t launch(Run& run, CUstream stream, Run::Scratch& scratch);
  [[nodiscard]] inline const Run& last_run() const noexcept { return last_; }

 private:
  void destroy() noexcept;

  CUcontext context_;
  /// Its kernels may have gone.
  Run last_;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  std::vector<CUgraphNode> nodes_;
};

/// One stream's replays, and the choice of which runs deserve one. Any call can wait, so a drop
/// makes none.
class Replays {
 public:
  /// Shorter runs are faster launched one by one.
  static constexpr std::size_t shortest_run = 4;
  static constexpr std::size_t capacity = 128;

  inline Replays(CUcontext context, CUdeviceptr scratch_memory) noexcept
      : context_(context), scratch_memory_(scratch_memory) {}

  /// `turn` tells one batch from the next. False if the run must be launched directly instead.
  [[nodiscard]] bool launch(Run& run, std::uint64_t turn, CUstream stream,
                            BatchStatistics& statistics) noexcept;
  /// Destroys those that have a kernel of this code.
  void forget(std::uint64_t code) noexcept;
  void clear() noexcept;

 private:
  /// Time is counted in runs.
  using Time = std::uint64_t;

  struct Entry {
    std::unique_ptr<Replay> replay;
    Time used_at;
  };
  struct Repeats {
    std::uint64_t turn = 0;
    std::uint64_t count = 0;
  };

  /// A build costs about as much as launching its run twice. This many runs must have been launched
  /// directly, or one replayed, to pay for another.
  static constexpr std::size_t price = 32;

  [[nodiscard]] std::uint64_t key_of(const Run& run, std::uint64_t turn);
  [[nodiscard]] bool admits(std::uint64_t key);

  CUcontext context_;
  CUdeviceptr scratch_memory_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Entry> entries_;
  /// When each key that has no entry was last seen.
  std::unordered_map<std::uint64_t, Time> seen_;
  /// By a run's hash.
  std::unordered_map<std::uint64_t, Repeats> repeats_;
  Run::Scratch scratch_;
  Time now_ = 0;
  std::size_t credit_ = capacity * price;
};

}  // namespace tenure::cuda
