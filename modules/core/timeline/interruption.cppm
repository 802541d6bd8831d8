/// Work that another library ends early, as NCCL does when a rank has died. Its queue sees nothing
/// wrong, so the user must be told another way.
module;
#include <atomic>
export module tenure.core:interruption;

import :error;
import :handle;
import :owner;
import :progress;

export namespace tenure::detail {

/// A new owner that has the stamps of all unfinished work that reaches `holder`, through groups and
/// executables too.
[[nodiscard]] Handle witness_of(Owner& holder);
/// The same work as points.
[[nodiscard]] Points unfinished_work_on(Owner& holder);
/// Removes those of its points that are known to have passed. Neither function waits.
void remove_finished(Points& points) noexcept;

/// While it lives, graphs that hold `cause` are not replayed. If any work that reaches `cause` is
/// unfinished, the user's next wait throws `error`, and so does the next for each such timeline.
class Interruption {
 public:
  /// `cause` outlives this. With `unseen_work` it may have work that
  /// Tenure knows nothing of.
  Interruption(Owner& cause, const DeviceError& error, bool unseen_work);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  [[nodiscard]] inline bool cut_work_short() const noexcept { return cut_work_short_; }

 private:
  Owner& cause_;
  bool cut_work_short_ = false;
};

/// Unless it is set, the next two have nothing to do.
extern std::atomic<bool> any_interruption;

/// Throws an error that is owed, after a wait for `subject`: a timeline, an owner that work has
/// named, or with null everything. A release is not the user's wait, and is passed over.
void throw_interruption(Owner* subject);
/// Throws if `holder` leads to the cause of an `Interruption`.
void refuse_interrupted(Owner& holder);

}  // namespace tenure::detail
