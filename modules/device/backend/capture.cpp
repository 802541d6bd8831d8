/// Which streams are in a capture, and the order among their commands.
module;
#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "modules/device/order/tracker.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

import :ordering;

namespace tenure::backend {
namespace {

/// The captures that have begun and not ended, by the driver's id.
struct OpenCaptures {
  detail::Mutex<detail::Lock::leaf> mutex;
  std::map<std::uint64_t, Ref<Capture>> by_id;
  /// How many of the open captures have logged an access by an ordered stream.
  std::atomic<int> with_ordered_work{0};
};

OpenCaptures& open_captures() { return support::per_process<OpenCaptures>(); }

}  // namespace

/// A capture's own access log. Nothing runs in a capture, so there are no ticks to wait for.
/// Instead an event is recorded behind each ordered command. A later command that conflicts waits
/// for that event, and the wait becomes an edge of the graph.
struct Capture::Log {
  struct OrderedStream {
    Stream* stream;
    /// The event behind each of the stream's commands that use memory, in order.
    std::vector<Ref<Event>> ends{};
  };

  static Ref<Event> record_end(Stream& stream) {
    Ref<Event> event = stream.device().create_event({});
    const Access access{event.get(), {.mode = detail::Mode::records_event}};
    stream.submit_unordered({Record{event.get()}, {&access, 1}});
    return event;
  }

  static void wait(Stream& stream, Event& event) {
    const Access access = untouched(event);
    stream.submit_unordered({Wait{&event}, {&access, 1}});
  }

  std::map<order::QueueId, OrderedStream> streams;
  order::Tracker tracker;
  detail::Checker checker;
  order::Position checked_commands = 0;
};

Capture::Capture(Kind kind, Stream& origin)
    : Owner(kind, Handle::share(origin)), members_{&origin}, log_(std::make_unique<Log>()) {}

Capture::~Capture() = default;

Ref<Capture> Capture::find(std::uint64_t id) {
  if (id == 0) return {};
  const std::scoped_lock lock(open_captures().mutex);
  const auto found = open_captures().by_id.find(id);
  return found != open_captures().by_id.end() ? found->second : Ref<Capture>();
}

void Capture::begin() {
  Stream& stream = *members_.front();
  Work work(stream, std::span<Owner* const>());
  if (work.capturing()) throw UsageError("begin a capture: the stream is already being captured");
  // No fence can be recorded during the capture, so the stream's earlier work gets its fences now.
  work.prepare_for_capture();
  const Stream::CaptureLock lock = stream.lock_capture();
  begin_native();
  try {
    id_ = stream.capture_info().id;
    const std::scoped_lock listing(open_captures().mutex);
    open_captures().by_id.emplace(id_, Ref<Capture>::share(*this));
  } catch (...) {
    discard_native();
    throw;
  }
  stream.capture_ = this;
  stream.needs_barrier_in_capture_ = false;  // Another library's capture may have left it set.
}

/// The capture's lock is held for the whole command, and `end` takes the same lock. If the capture
/// has just ended, the stream submits the command again. So a command is either wholly in the
/// graph, or runs and is stamped.
bool Capture::add(Stream& stream, const Command& command, detail::OrderedCommand* order) {
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  if (!log_) return false;
  Stream::CaptureLock asking = stream.lock_capture();
  const Stream::CaptureInfo info = stream.capture_info();
  if (!info.capturing || (info.valid && info.id != id_)) {  // A raw call has ended the capture.
    if (stream.capture_ == this) stream.capture_ = nullptr;
    return false;
  }
  asking.unlock();
  Stream::require_capturable(info, command);
  add_member(stream);
  // The driver crashes if another thread destroys an event while the event's capture goes on.
  if (command.as<Record>() != nullptr || command.as<Wait>() != nullptr) {
    Handle::share(*this).keep_alive(Handle::share(*command.accesses.front().owner));
  }
  if (order != nullptr && stream.is_ordered()) wait_for_conflicts(stream, *order);
  record(stream, command);
  if (log_) stream.end_overlap(true);
  if (order != nullptr) log(stream, *order);
  return true;
}

void Capture::issue(Stream& stream, const Command& command) const {
  assert(holds(detail::Lock::capture));
  stream.issue_in(id_, command);
}

void Capture::add_member(Stream& stream) {
  assert(holds(detail::Lock::capture));
  if (std::ranges::count(members_, &stream) != 0) return;
  // Destroying a stream while it is in a capture would invalidate the capture.
  Handle::share(*this).keep_alive(Handle::share(stream));
  members_.push_back(&stream);
  const Stream::CaptureLock lock = stream.lock_capture();
  stream.capture_ = this;
}

void Capture::join_conflicting(Stream& stream, const detail::OrderedCommand& order) {
  if (open_captures().with_ordered_work == 0 || stream.device().is_host()) return;
  const auto* nothing = order.footprint.command.as<Nothing>();
  if ((nothing != nullptr && !nothing->joins_captures) || stream.capture()) return;
  const DeferralScope deferral;
  std::unique_lock listing(open_captures().mutex);
  const std::map<std::uint64_t, Ref<Capture>> all = open_captures().by_id;
  listing.unlock();
  for (const auto& [id, capture] : all) {
    if (!capture->has_ordered_work_) continue;  // Avoids a lock that may be held for long.
    const std::scoped_lock lock(capture->mutex_);
    if (capture->log_ && capture->wait_for_conflicts(stream, order)) return;
  }
}

/// Makes `stream` wait for the captured commands that conflict with its command. Returns false if
/// there are none.
bool Capture::wait_for_conflicts(Stream& stream, const detail::OrderedCommand& order) {
  const std::span<const order::Moment> waits =
      log_->tracker.waits(stream.number(), order.footprint.spans());
  for (const order::Moment& moment : waits) {
    Log::wait(stream, *log_->streams.at(moment.queue).ends.at(moment.position - 1));
    log_->streams.try_emplace(stream.number(), Log::OrderedStream{&stream});
    log_->tracker.follow(stream.number(), moment);
  }
  return !waits.empty();
}

/// Gives a captured command to the race check and, if its stream is ordered, records the event that
/// later commands wait for. Recording the event submits a command, which takes the capture's lock
/// again.
void Capture::log(Stream& stream, detail::OrderedCommand& order) {
  if (!log_) return;  // The user's `enqueue` function has ended the capture.
  const detail::Footprint& footprint = order.footprint;
  if (footprint.is_exact) {
    log_->checker.command(stream, ++log_->checked_commands, footprint, order.reports);
  }
  if (!stream.is_ordered()) return;
  std::vector<Ref<Event>>& ends =
      log_->streams.try_emplace(stream.number(), Log::OrderedStream{&stream}).first->second.ends;
  if (footprint.spans().empty()) return;
  ends.push_back(Log::record_end(stream));
  log_->tracker.record(stream.number(), ends.size(), footprint.spans());
  if (!has_ordered_work_.exchange(true)) ++open_captures().with_ordered_work;
}

Buffer Capture::allocate(Stream& stream, Allocator& pool, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  return log_ ? allocate_temporary(stream, pool, bytes) : Buffer();
}

void Capture::note_product(Stream& stream, Owner& product) {
  const std::scoped_lock lock(mutex_);
  if (log_) log_->checker.produce(stream, product);
}

void Capture::end() {
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  assert(log_ && "a capture ends once");
  try {
    // Ordered streams join a capture automatically, so they are also joined back to the origin
    // automatically.
    for (const auto& [queue, ordered] : log_->streams) {
      if (ordered.stream == members_.front()) continue;
      Log::wait(*members_.front(), *Log::record_end(*ordered.stream));
    }
    stop_queries();
    end_native();
  } catch (...) {
    abandon();
    throw;
  }
  close();
}

void Capture::abandon() noexcept {
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  stop_queries();
  discard_native();
  close();
}

/// Makes the member streams report that they are captured without asking the driver, so that no
/// such query overlaps with the end of the driver's capture.
void Capture::stop_queries() noexcept {
  ending_ = true;
  for (Stream* stream : members_) (void)stream->lock_capture();  // Waits for a query under way.
}

void Capture::close() noexcept {
  log_.reset();
  if (has_ordered_work_) --open_captures().with_ordered_work;
  {
    const std::scoped_lock listing(open_captures().mutex);
    open_captures().by_id.erase(id_);
  }
  for (Stream* stream : members_) {
    const Stream::CaptureLock lock = stream->lock_capture();
    if (stream->capture_ != this) continue;
    stream->capture_ = nullptr;
    stream->needs_barrier_in_capture_ = false;
    stream->last_start_in_capture_ = Start::no_kernel;
  }
  // Owners that were held for work from before the capture can now be stamped, since fences can be
  // recorded again.
  try {
    for (Stream* stream : members_) detail::Track::of(*stream).stamp_held();
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): the next enqueue does it.
  } catch (...) {
    report_current_exception();
  }
}

}  // namespace tenure::backend
