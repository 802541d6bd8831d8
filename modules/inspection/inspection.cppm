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

/// What keeps an owner alive, at the end of the owner's holding path in a `snapshot`. If several
/// things do, the snapshot gives the first in this list.
enum class Hold : std::uint8_t {
  /// A loaded plugin keeps the owner for its own use, until the plugin is unloaded. Devices,
  /// default pools and services are held this way.
  plugin,
  /// A handle holds the owner, until the handle is dropped.
  ///
  /// A handle that Tenure cannot see into counts as the program's. That covers handles inside a
  /// host call's closure, a value given to `own`, a native CUDA graph or an untracked owner, and
  /// the handle behind an exported DLPack tensor.
  handle,
  /// Only work holds the owner, and Tenure has not yet seen that work finish.
  work,
  /// Nothing holds the owner. Its release is due, or waits for its device to be idle.
  release,
};

/// One owner in a `snapshot`, with the reason why it is alive.
///
/// The reason is a holding path: the shortest chain of dependents from this owner to a root, which
/// is held as `hold` says. Follow `held_by` to walk the path.
struct LiveOwner {
  /// A number that is unique in the process, and rises in order of creation.
  std::uint64_t id = 0;
  /// The name of the owner's `Kind`.
  std::string kind{};
  /// The name given by `Handle::set_label`, or an empty string.
  std::string label{};
  /// The size of the owner's `Owner::memory_range`.
  std::size_t bytes = 0;
  /// How many handles the program holds to the owner. References from tracked owners are not
  /// counted.
  std::size_t handles = 0;
  /// The ids of the tracked owners that this owner holds.
  std::vector<std::uint64_t> keeps_alive{};
  /// The ids of the streams whose work on this owner is not known to have finished. An untracked
  /// stream has the id zero.
  std::vector<std::uint64_t> in_use_on{};
  /// The id of the next owner on the holding path, or zero if this owner is the root.
  std::uint64_t held_by = 0;
  /// The id of the last owner on the holding path, which may be this owner.
  std::uint64_t root = 0;
  /// What holds the root.
  Hold hold = Hold::handle;
};

/// Starts or stops recording new owners for `snapshot`. Tracking is off at the start.
///
/// Turn it on before anything else. Only owners that are created while it is on are recorded, and
/// references from the other owners count as the program's handles.
///
/// While tracking is off, it costs one load of a flag when an owner is created, and nothing at a
/// launch. While it is on, creating and releasing an owner each take a lock.
void track_owners(bool on) noexcept;

/// Lists the tracked owners that have not been released, oldest first, each with the reason why it
/// is alive.
///
/// ```cpp
/// tenure::track_owners(true);
/// tenure::Buffer weights = stream.allocate(4096);
/// weights.set_label("weights");
/// std::vector<tenure::LiveOwner> owners = tenure::snapshot();
/// std::erase_if(owners, [](const auto& owner) { return owner.hold == tenure::Hold::plugin; });
/// std::fputs(tenure::to_text(owners).c_str(), stderr);
/// ```
///
/// A snapshot does not query the GPU, so it may list work that has finished since Tenure last
/// looked. Call `collect` first to be current.
///
/// Throws nothing.
[[nodiscard]] std::vector<LiveOwner> snapshot();

/// Returns the part of a `snapshot` that stays alive until the program drops a handle: the owners
/// with `Hold::handle`. Throws nothing.
[[nodiscard]] std::vector<LiveOwner> leaks();

/// Formats a snapshot for people, giving each owner's id, kind, label, size and holding path.
///
/// `owners` may be filtered, but must keep the snapshot's order. A path of more than eight steps is
/// shortened. In labels, control characters are escaped and bytes that are not UTF-8 become U+FFFD.
///
/// Throws nothing.
[[nodiscard]] std::string to_text(std::span<const LiveOwner> owners);
/// Formats a snapshot as a JSON array, with one object for each owner. The keys are the fields of
/// `LiveOwner`.
///
/// Bytes of a label that are not UTF-8 become U+FFFD. Throws nothing.
[[nodiscard]] std::string to_json(std::span<const LiveOwner> owners);
/// Formats a snapshot as a Graphviz graph, in which arrows lead from each holder to what it holds.
///
/// Bold arrows are holding paths, dashed arrows are unfinished work, and owners that plugins keep
/// are grey. `owners` may be filtered, but must keep the snapshot's order.
///
/// Throws nothing.
[[nodiscard]] std::string to_dot(std::span<const LiveOwner> owners);

/// Turns tracking on, and prints the `leaks` to standard error at exit. Call it first in `main`, or
/// set `TENURE_LEAK_REPORT=1` instead.
///
/// The report comes after the program's static objects have been destroyed. It leaves out what
/// Tenure and its plugins keep, and what only waits for work. It prints nothing if there is no
/// leak, and does not change the exit status.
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
