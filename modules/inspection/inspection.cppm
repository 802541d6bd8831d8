/// Snapshots of the lifetime graph, leak reports, and ranges for a profiler.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.inspection;

export import tenure.plugin;

export namespace tenure {

/// What holds the root of an owner's path. If several do, the first of these is given.
enum class Hold : std::uint8_t {
  /// A loaded plugin keeps the owner for its own use.
  plugin,
  /// A handle: the program's, a native graph's, or that of an owner which is not tracked.
  handle,
  /// Only work that is not known to have finished.
  work,
  /// Nothing: its release is due, or waits for its device to be idle.
  release,
};

/// One owner in a snapshot.
struct LiveOwner {
  /// Unique in the process, in order of creation.
  std::uint64_t id = 0;
  std::string kind{};
  std::string label{};
  std::size_t bytes = 0;
  /// Handles other than the edges of tracked dependents: those that the program holds.
  std::size_t handles = 0;
  /// The ids of the owners that this one depends on.
  std::vector<std::uint64_t> keeps_alive{};
  /// The ids of the timelines on which work that uses it is not known to have finished.
  std::vector<std::uint64_t> in_use_on{};
  /// The path that holds it goes through this dependent, or zero if it is the root itself.
  std::uint64_t held_by = 0;
  std::uint64_t root = 0;
  Hold hold = Hold::handle;
};

/// Records the owners that are created from now on, or stops doing so. It is off at the start.
void track_owners(bool on) noexcept;

/// The tracked owners that have not been released, oldest first.
[[nodiscard]] std::vector<LiveOwner> snapshot();

/// The part of a snapshot that stays until the program drops a handle.
[[nodiscard]] std::vector<LiveOwner> leaks();

// Each takes a snapshot, or part of one in its order.

/// Each owner with the path that holds it, for people.
[[nodiscard]] std::string to_text(std::span<const LiveOwner> owners);
/// An array with an object for each owner, whose keys are the fields of `LiveOwner`.
[[nodiscard]] std::string to_json(std::span<const LiveOwner> owners);
/// For Graphviz. An arrow goes from what holds to what is held.
[[nodiscard]] std::string to_dot(std::span<const LiveOwner> owners);

/// Turns tracking on, and prints any `leaks` to standard error once the program's statics have
/// gone. Call it before anything else of Tenure's. TENURE_LEAK_REPORT=1 does the same.
void report_leaks_at_exit() noexcept;

namespace detail {

/// The service "tracer", which shows names and ranges to a profiler.
class Tracer : public backend::Service {
 public:
  virtual void begin(std::string_view range) noexcept = 0;
  /// Ends this thread's latest range.
  virtual void end() noexcept = 0;
  virtual void labelled(Owner& owner, std::string_view label) noexcept = 0;

 protected:
  using Service::Service;
};

/// Null unless a profiler is attached. Once set, the tracer lasts for ever.
extern std::atomic<Tracer*> tracer;

/// Sets `tracer`, if a profiler has asked for NVTX. Only the first call does anything.
void start_tracing() noexcept;

/// A range in the profiler, if one is attached.
class Traced {
 public:
  inline explicit Traced(std::string_view range) noexcept : tracer_(tracer) {
    if (tracer_ != nullptr) tracer_->begin(range);
  }
  inline Traced(Traced&& other) noexcept : tracer_(std::exchange(other.tracer_, nullptr)) {}
  inline ~Traced() {
    if (tracer_ != nullptr) tracer_->end();
  }

 private:
  Tracer* tracer_;
};

}  // namespace detail

}  // namespace tenure
