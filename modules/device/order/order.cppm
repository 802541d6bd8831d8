/// Ordered streams and the race check. Both follow each command's uses of memory.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
export module tenure.device:order;

import tenure.tensor;
import :arguments;
import :command;

export namespace tenure {

/// Turns the race check on or off, as `TENURE_CHECK=1` does at the start, and returns whether it
/// was on. It follows the commands that are given while it is on, on every stream. Two that use the
/// same bytes, one of them writing, with nothing to order them, are reported to the error handler
/// as the second is given. So is host access to memory that queued work uses.
bool check_races(bool on);

namespace backend {
class Stream;
}

namespace detail {

class CaptureOrder;

/// A stream's part in both.
struct OrderState {
  /// Numbers the streams, from 1.
  std::uint64_t lane = 0;
  /// Zero unless its queue may be borrowed again, as another lane. It is never reused.
  std::uint64_t queue_id = 0;
  /// It is set before the first handle is given out.
  bool ordered = false;
  /// Whether the race check has ever heard of it.
  std::atomic<bool> checked{false};
  /// That of the capture of Tenure's that it is in. It is changed under the capture's locks.
  std::atomic<bool> has_capture{false};
  std::shared_ptr<CaptureOrder> capture;

  // A back end sets one of these, so that streams of the host and of a GPU can wait for each other.
  // They are called inside a `Work`.

  /// Queues a function that may block. If the function throws, the stream fails, and skips its
  /// later commands. Such a function is never skipped: it gets the stream's failure, or null.
  std::function<void(std::function<void(const DeviceError*)>)> run;
  /// Holds later work up until a word of pinned memory is not zero.
  std::function<void(const void*)> await_word;

  /// For each device of the other sort, a stream of it that waits in this one's place.
  std::map<const Owner*, Handle> relays;
  std::mutex relays_mutex;
};

/// The last chance to stop one try at an enqueue. It is called once the `Work` has begun. If it
/// says no, the try must end with nothing queued. If it says yes, the `Work` must be committed.
using Admission = std::function<bool(bool diverted)>;
using Attempt = std::function<void(const Admission&)>;

/// Calls `attempt` until it is admitted, and makes the stream wait for what it must in between.
void submit_in_order(backend::Stream& stream, const backend::Command& command,
                     const Attempt& attempt);

/// One use by one node of a graph.
struct NodeUse {
  Handle owner;
  Extent extent;
  /// Empty unless the node is a launch.
  Handle kernel{};
};

/// The same for a replay.
void replay_in_order(backend::Stream& stream, Owner& executable, std::span<const NodeUse> uses,
                     const Attempt& attempt);

/// Another library's work on `consumer` may use `tensor` from now on, or has ended.
void order_export(backend::Stream& consumer, const Tensor& tensor, bool begins);
/// The first use of `product` on any other stream waits for this one's work so far.
void note_product(backend::Stream& stream, Owner& product);
void end_order(backend::Stream& stream) noexcept;

/// The graph plugin calls these, for each capture.
[[nodiscard]] std::shared_ptr<CaptureOrder> begin_capture_order();
/// With the stream's capture locked. Null takes it out.
void set_capture_order(backend::Stream& stream, std::shared_ptr<CaptureOrder> order) noexcept;
/// Before the end, with no lock held. Unless `origin` is null, it first waits for the ordered
/// streams that are in the capture.
void end_capture_order(CaptureOrder& order, backend::Stream* origin);

/// What a framework's storage is known by, since each launch imports it anew. The owner of such an
/// import also derives from this. Uses are remembered for as long as the anchor lives.
struct Anchored {
  virtual ~Anchored();
  Handle anchor;
};

// These do nothing unless the check is on.

/// Gives the error handler `message`, unless it has had the same.
void report_once(const std::string& message);
void report_empty_handle(const char* operation);

}  // namespace detail
}  // namespace tenure
