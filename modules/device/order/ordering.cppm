module;
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "modules/device/order/tracker.hpp"
module tenure.device:ordering;

import tenure.tensor;
import :backend.stream;
import :checker;
import :event;
import :footprint;

namespace tenure::detail {

void forget_order_of(Owner& owner) noexcept;
/// Of one stream and of the work that it has waited for, or with null of all streams.
void forget_finished_uses(backend::Stream* only) noexcept;
/// Makes later work on `stream` wait for `point`, which is of a stream of the other sort: the
/// host's for a GPU's, or the reverse. If that work fails, so does `stream`.
void wait_across(backend::Stream& stream, const Point& point, backend::Device& producer);

/// The order within one capture. Nothing runs there, so a wait is an event, which becomes an edge.
class CaptureOrder : public std::enable_shared_from_this<CaptureOrder> {
 public:
  /// Draws `stream` into any capture whose work the footprint conflicts with. True if there is one.
  static bool draw_in(backend::Stream& stream, const Footprint& footprint);

  /// For a stream that is in it. False, with nothing done, if it has ended.
  bool submit(backend::Stream& stream, const Footprint& footprint, const Attempt& attempt);
  /// The same for a command that has just drawn its stream in.
  void joined(backend::Stream& stream, const Footprint& footprint);
  void produce(backend::Stream& stream, Owner& product);
  void end(backend::Stream* origin);

 private:
  /// One ordered stream.
  struct Lane {
    backend::Stream* stream;
    /// Recorded behind each of its commands that use memory, in order.
    std::vector<Event> marks{};
  };

  /// False if there is nothing to wait for.
  bool wait_for_conflicts(backend::Stream& stream, const Footprint& footprint);
  void mark(backend::Stream& stream, const Footprint& footprint);

  /// Held for a whole command, and before any other lock.
  std::recursive_mutex mutex_;
  bool ended_ = false;
  bool listed_ = false;
  order::Tracker tracker_;
  std::map<order::Lane, Lane> lanes_;
  Checker checker_;
  order::Position commands_ = 0;
};

}  // namespace tenure::detail
