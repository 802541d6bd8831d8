/// Ordered streams and the race check. Both follow the memory that each command accesses.
module;
#include <atomic>
#include <cstdint>
#include <string>
export module tenure.device:order;

import tenure.tensor;

export namespace tenure {

/// Turns the race check on or off, and returns whether it was on. `TENURE_CHECK=1` turns it on at
/// the start of the process.
///
/// ```cpp
/// tenure::check_races(true);
/// stream.zero(x);
/// side.copy(y, x);  // Reported: nothing makes `side` wait for `stream`.
/// ```
///
/// The check follows the commands that are given on any stream while it is on, and adds no waits.
/// It reports two commands that use the same bytes if one of them writes and nothing orders them,
/// whatever their timing. Events, waits between streams, waits on the host, allocations, imports
/// and exports all count as order. `reads` says what counts as a read or a write, and strided views
/// are compared element by element.
///
/// A report goes to the error handler as the second command is given, and names streams and memory
/// by their labels. With no handler it is printed, and a process that would exit with status 0
/// exits with 66. Two conflicting commands are reported once for each pair of streams, for up to 32
/// pairs, and one command gives up to 16 new reports.
///
/// The check also reports:
///
/// - `values` or `at` on memory that queued work conflicts with. Asking for mutable values counts
///   as a write at that moment, so ask inside a host call for what the call will use.
/// - An empty handle in a `Group`, a `retain` or an `enqueue`, which has probably been moved from.
/// - Raw work on a stream while a batch's run is pending there. The work still runs.
/// - A raw wait for that stream or its device, such as `cudaDeviceSynchronize`. The wait fails, on
///   any thread, because the check keeps the stream in a capture while a run is pending. To check a
///   program that needs such waits, also set `TENURE_BATCH=0`.
///
/// Limits:
///
/// - Raw waits, such as `cuStreamWaitEvent` and the legacy default stream's implicit waits, are not
///   seen. So the check reports the races that they prevent.
/// - Races are missed in raw work, in captures that another library began, and through `data()`,
///   `unmanaged` pointers, and pointers inside memory or a plain struct. Ordered streams do not see
///   those uses either.
/// - In a replay, the check misses races within the graph, and races on strided views, in embedded
///   graphs, and in captured `enqueue` calls with plain handles.
/// - The check forgets the uses of all but the last 64 streams that have been released. It forgets
///   the uses of an import once that is released, unless it is a tensor of PyTorch's.
/// - Raw work and raw waits during a batch are not seen on a blocking stream or the legacy default
///   stream.
///
/// Throws nothing.
bool check_races(bool on);

namespace detail {

/// Whether the race check is on.
extern std::atomic<bool> checking;

/// The base class of streams, with the state that ordered streams and the race check need.
class OrderedTimeline : public Timeline {
 public:
  /// The stream's number, counted from 1, for trackers and messages.
  [[nodiscard]] inline std::uint64_t number() const noexcept { return number_; }
  /// The driver's id for a queue that may be borrowed again as another stream, or zero.
  [[nodiscard]] inline std::uint64_t borrowed_id() const noexcept { return borrowed_id_; }
  [[nodiscard]] inline bool is_ordered() const noexcept { return ordered_; }
  /// Whether the stream's commands go through an `OrderedCommand`.
  [[nodiscard]] inline bool is_followed() const noexcept { return ordered_ || checking; }
  [[nodiscard]] inline Owner& device_owner() const noexcept { return *origin(); }

 protected:
  OrderedTimeline(Kind kind, Handle&& device, TimelineOptions options, bool ordered,
                  std::uint64_t borrowed_id);
  ~OrderedTimeline() override;

 private:
  const std::uint64_t number_;
  const std::uint64_t borrowed_id_;
  const bool ordered_;
};

/// A second base class for the owner of a framework's imported storage. Each launch imports the
/// storage anew, so the race check remembers its accesses for as long as `anchor` lives.
struct Anchored {
  virtual ~Anchored();
  Handle anchor;
};

/// While one exists, the race check's reports name `where` as the source of this thread's commands.
/// An interpreter gives its file and line.
class CallSite {
 public:
  explicit CallSite(std::string where) noexcept;
  CallSite(const CallSite&) = delete;
  CallSite& operator=(const CallSite&) = delete;
  ~CallSite();

 private:
  std::string where_;
  const std::string* outer_;
};

/// Tells the race check that another library has made the host wait. If `subject` is a stream or a
/// device, the wait was for its work so far. Otherwise it was for the latest record of `subject`.
void note_foreign_wait(Owner& subject);

/// If the check is on, reports that `operation` was given an empty handle to retain.
void report_empty_handle(const char* operation);

}  // namespace detail
}  // namespace tenure
