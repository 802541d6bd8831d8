/// Ordered streams and the race check. Both follow the memory that each command accesses.
module;
#include <atomic>
#include <cstdint>
#include <string>
export module tenure.device:order;

import tenure.tensor;

export namespace tenure {

/// Turns the race check on or off, as `TENURE_CHECK=1` does at the start, and returns whether it
/// was on. The check follows the commands that are given while it is on, on every stream. Two
/// commands that use the same bytes, one of them writing, with nothing to order them, are reported
/// to the error handler as the second is given. So is host access to memory that queued work uses.
/// If there is no handler, the report is printed, and an exit status of 0 becomes 66.
bool check_races(bool on);

namespace detail {

/// Whether the race check is on.
extern std::atomic<bool> checking;

/// A stream, as ordering and the race check see it.
class OrderedTimeline : public Timeline {
 public:
  /// Numbers the streams from 1, for trackers and messages.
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

/// Tells the race check that another library has made the host wait for the work so far of
/// `subject`, which is a stream or a device, or else for the latest record of `subject`.
void note_foreign_wait(Owner& subject);

/// If the check is on, reports that `operation` was given an empty handle to retain.
void report_empty_handle(const char* operation);

}  // namespace detail
}  // namespace tenure
