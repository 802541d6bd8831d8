/// How a command goes through a stream. Start reading at `submit`.
///
/// These are the locks that a launch takes once its stream has seen its owners. A lock in brackets
/// is taken under the lock before it.
///
/// - Plain: `timeline`. An exposed stream also asks the driver whether it is being captured, under
///   `timeline[stream_capture]`.
/// - Batched: `timeline`. A flush takes `timeline[batch_replays, leaf]`. An invoked function is
///   first looked up under `batch_replays`, and is captured under no lock.
/// - Ordered: `timeline[order]`. The race check has a second lock of the level `order`. A conflict
///   adds the `timeline` of both streams, then `order`, and then a second try.
/// - Captured: `timeline[stream_capture]`, `stream_capture`, and then `capture[stream_capture,
///   graph]`. With `reuse_memory`, `members` is also taken under `capture`. An ordered stream then
///   records an event under `capture`, which takes these locks again.
///
/// An owner's first use on a stream also takes its `owner` lock, and so does every use from a fifth
/// stream on. Its first use in a capture takes `routes`, and seldom `cycles`. The per-thread
/// default stream takes `per_thread_streams`. Any launch may also do the collector's work for its
/// stream.
module;
#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "modules/device/order/tracker.hpp"
module tenure.device;

import :ordering;

namespace tenure::backend {

using detail::Conflict;
using detail::OrderedCommand;

namespace {

/// A wait for an event that was recorded in a capture makes a running stream join that capture.
bool may_join_capture(const Command& command) noexcept {
  const auto* wait = command.as<Wait>();
  return wait != nullptr && (wait->event->is_captured() || wait->event->is_exposed());
}

}  // namespace

void Stream::submit(const Command& command) {
  is_followed() ? submit_ordered(command) : submit_unordered(command);
}

/// The path of an ordered stream, and of every stream while the race check is on. Conflicts are
/// found with the timeline locked, but are waited for with it unlocked, because a wait locks both
/// timelines. Another conflict can appear meanwhile, so the loop repeats until none is left.
void Stream::submit_ordered(const Command& command) {
  // Throws inside a host call. That must happen before the footprint takes any lock.
  (void)detail::Track::of(*this).may_be_capturing();
  OrderedCommand order(*this, command);
  do {
    // To the race check, retaining an event is the same as waiting for it.
    if (wait_outside_capture(command)) return submit({Nothing{}, command.accesses});
    if (is_ordered()) wait_for_conflicts(order);
  } while (!try_submit(command, &order));
  order.finish();
}

void Stream::submit_unordered(const Command& command) {
  while (!try_submit(command, nullptr)) {
    if (wait_outside_capture(command)) return submit_unordered({Nothing{}, command.accesses});
  }
}

/// One attempt to enqueue a command. The caller holds a handle to each owner until this returns, so
/// no owner can be dropped before it is stamped.
///
/// Returns false, with nothing queued, if the caller must try again:
///
/// - the stream's capture has just ended;
/// - a batch's run had to end before the command;
/// - the command may make the stream join a capture; or
/// - the stream must first wait for conflicting work.
bool Stream::try_submit(const Command& command, OrderedCommand* order) {
  const bool in_batch = batcher_.is_open();
  const std::uintptr_t name = in_batch ? batcher_.name_in_run(command) : 0;
  // Locks the timeline, and makes the stream wait for the producers of what the command uses.
  Work work(*this, command.accesses, name != 0 ? detail::Flush::later : detail::Flush::first);
  // In a capture the `Work` has already unlocked the timeline. Nothing will run, so nothing is
  // stamped, and the graph holds the owners instead.
  if (work.capturing()) return add_to_capture(command, order);
  if (name != 0 && command.as<Nothing>() == nullptr && batcher_.ends_run(name)) {
    // After the flush, the next try can record the fences and frees that waited for the run.
    detail::WorkSteps::flush(work);
    return false;
  }
  if (may_join_capture(command) || (order != nullptr && !order->admit())) return false;
  try {
    if (const auto* replay = command.as<Replay>()) {
      const std::scoped_lock unchanged(*replay->unchanged);
      issue(command, {});
      detail::WorkSteps::stamp(work);
    } else if (!in_batch || !batcher_.add(work, command, name)) {
      issue_in(0, command);
    }
  } catch (...) {
    // The tick is committed even so. Other streams may already wait for an admitted command's tick,
    // and another library may have queued part of its work.
    if (order != nullptr || command.as<Foreign>() != nullptr) work.commit();
    throw;
  }
  work.commit();
  if (last_start_ == Start::early && !detail::Track::of(*this).has_pending_batch())
    end_overlap(false);
  return true;
}

/// Gives the command to the back end, with a barrier if one is due. `capture` is the id of the
/// stream's capture, or zero if the command will run.
void Stream::issue_in(std::uint64_t capture, const Command& command) {
  Barrier barrier(barrier_flag(capture != 0), command);
  issue_behind_last(command, barrier.needed(), capture != 0);
  barrier.placed();
  if (const auto* record = command.as<Record>()) record->event->capture_id_ = capture;
  // In a capture the driver makes every edge into a programmatic launch programmatic, so such a
  // launch would overtake the wait. The first kernel after a wait therefore gets a barrier.
  if (capture != 0 && command.as<Wait>() != nullptr) join_in_capture();
}

// Kernels that overlap.

/// Issues the command, and lets its kernels overlap the previous one only where that is safe.
void Stream::issue_behind_last(const Command& command, bool barrier, bool captured) {
  std::atomic<Start>& last = captured ? last_start_in_capture_ : last_start_;
  const Start before = last;
  IssueOptions options{.barrier = barrier || before == Start::early, .captured = captured};
  const auto* launch = command.as<Launch>();
  if (launch == nullptr) {
    if (command.as<Foreign>() != nullptr) detail::publish(last, Start::programmatic);
    issue(command, options);
    // No kernel starts early across a copy or a fill.
    if (command.as<Copy>() != nullptr || command.as<Fill>() != nullptr)
      detail::publish(last, Start::no_kernel);
    return;
  }
  const Start start = start_of(*launch);
  if (start == Start::early) {
    // A kernel with an early start waits for the previous kernel before it touches memory. So it
    // may start early even after memory has been reused.
    options.barrier = true;
    options.early =
        may_overlap(before, start) && !launch->options->cooperative && !takes_raw_work();
  }
  issue(command, options);
  detail::publish(last, start);
}

bool Stream::takes_raw_work() noexcept {
  return detail::Track::of(*this).exposed() || batcher_.pauses_ != 0;
}

/// A kernel with `early_start` lets any programmatic launch start at once. Tenure cannot put a
/// barrier before a raw launch, so where one may come next, the barrier goes in beforehand.
void Stream::end_overlap(bool captured) {
  if ((captured ? last_start_in_capture_ : last_start_) == Start::early && takes_raw_work())
    issue_behind_last({Foreign::mark()}, true, captured);
}

void Stream::expose_queue() {
  expose();
  if (last_start_ == Start::early || last_start_in_capture_ == Start::early)
    submit({Foreign::mark()});
}

// Captures.

bool Stream::add_to_capture(const Command& command, OrderedCommand* order) {
  Ref<Capture> ours;
  CaptureInfo info;
  if (const CaptureLock lock = lock_capture(); capture_ != nullptr) {
    ours = Ref<Capture>::share(*capture_);
  } else {
    info = capture_info();
    ours = Capture::find(info.id);  // Raw calls may have forked the stream from Tenure's capture.
  }
  if (ours) return ours->add(*this, command, order);
  if (!info.capturing) return false;

  // The capture is another library's. A raw replay of its graph waits for no producer, so the host
  // waits for the producers here. The graph holds the owners through a user object.
  require_capturable(info, command);
  std::vector<Handle> used;
  for (const Access& access : command.accesses) {
    wait_until_ready(used.emplace_back(Handle::share(*access.owner)));
  }
  if (traits_.partition) used.push_back(traits_.partition);
  if (!used.empty()) attach_to_foreign_graph(info.graph, std::move(used));
  issue_in(info.id, command);
  end_overlap(true);
  return true;
}

void Stream::require_capturable(const CaptureInfo& capture, const Command& command) {
  if (command.as<Replay>() != nullptr) {
    throw UsageError("replay a graph: the stream is being captured; use graph.embed instead");
  }
  if (!capture.valid) {
    throw UsageError("enqueue: an earlier error has spoilt the stream's capture; end the capture");
  }
  if (command.as<Wait>() != nullptr && !may_join_capture(command)) {
    throw UsageError(
        "wait in a capture: the event was recorded outside the capture; wait before the capture "
        "begins");
  }
}

/// If the command may make this running stream join a capture, issues the command and returns true.
/// The caller must then still retain the event.
bool Stream::wait_outside_capture(const Command& command) {
  if (!may_join_capture(command) || !runs_its_work()) return false;
  const DeferralScope deferral;
  const Ref<Capture> ours = Capture::find(command.as<Wait>()->event->capture_id_);
  std::unique_lock<decltype(Capture::mutex_)> holds_off_the_end;
  if (ours) holds_off_the_end = std::unique_lock(ours->mutex_);
  Work work(*this, command.accesses, detail::Flush::first);
  if (work.capturing()) return false;
  work.prepare_for_capture();
  CaptureLock lock = lock_capture();
  issue(command, {});
  const CaptureInfo joined = capture_info();
  lock.unlock();
  if (joined.capturing) join_in_capture();
  if (ours && joined.id == ours->id_) ours->add_member(*this);
  return true;
}

/// Locks the stream's capture state. In a forked child the result holds no lock, since the mutex
/// may never be unlocked there. The back end itself refuses calls from such a child.
Stream::CaptureLock Stream::lock_capture() {
  return generation_ == detail::process_generation() ? CaptureLock(capture_mutex_) : CaptureLock();
}

/// Needs `lock_capture`. Returns `capture_`, which is first cleared if a raw call has ended it.
Capture* Stream::own_capture() {
  if (capture_ == nullptr || capture_->ending_) return capture_;
  const bool others_can_end_it = detail::Track::of(*capture_->origin_stream()).exposed();
  if (others_can_end_it && !queue_is_capturing()) capture_ = nullptr;
  return capture_;
}

Stream::CaptureLock Stream::lock_outside_capture(const char* refusal) {
  require_outside_callback("use a stream");
  CaptureLock lock = lock_capture();
  batcher_.stop_watching();
  if (own_capture() != nullptr || queue_is_capturing()) throw UsageError(refusal);
  return lock;
}

bool Stream::capturing() {
  const CaptureLock lock = lock_capture();
  return !batcher_.watching_ && (own_capture() != nullptr || queue_is_capturing());
}

bool Stream::runs_its_work() {
  return !detail::Track::of(*this).may_be_capturing() || !capturing();
}

bool Stream::makes_lasting_node() {
  require_outside_callback("enqueue");
  return capturing();
}

std::uint64_t Stream::capture_id() {
  require_outside_callback("use a stream");
  const CaptureLock lock = lock_capture();
  if (batcher_.watching_) return 0;
  return own_capture() != nullptr ? capture_->id_ : capture_info().id;
}

Ref<Capture> Stream::capture() {
  const CaptureLock lock = lock_capture();
  return own_capture() != nullptr ? Ref<Capture>::share(*capture_) : Ref<Capture>();
}

Stream* running_stream(Sink& sink) {
  auto* stream = dynamic_cast<Stream*>(&sink);
  return stream != nullptr && stream->runs_its_work() ? stream : nullptr;
}

// Ordered streams.

/// Makes the stream wait for the conflicts that the last `admit` found. Even if there are none, the
/// stream joins any open capture whose ordered work uses the same bytes.
void Stream::wait_for_conflicts(OrderedCommand& order) {
  for (const Conflict& conflict : order.conflicts) {
    if (!queue_wait(conflict)) break;
    order.note_wait(conflict);
  }
  order.conflicts.clear();
  Capture::join_conflicting(*this, order);

  // A copy that blocks, or that reads its source during the call, touches memory from this thread.
  // So this thread must wait too, and not only the stream.
  const auto* copy = order.footprint.command.as<Copy>();
  if (copy == nullptr || !(copy->blocks || copy->reads_at_once) || capturing()) return;
  const auto from = reinterpret_cast<order::Address>(copy->from);
  const std::array source{order::ByteAccess{.begin = from, .end = from + copy->bytes}};
  for (const Conflict& conflict : detail::conflicts_with_host(
           copy->waits_in_driver() ? order.footprint.spans() : std::span(source))) {
    detail::await({conflict.point});
    conflict.point.timeline->require_success(conflict.point.tick);
  }
}

/// Makes this stream wait for the conflicting work. Returns false if the stream is being captured.
/// Throws if the awaited work is known to have failed.
bool Stream::queue_wait(const Conflict& conflict) {
  const detail::Point& point = conflict.point;
  if (point.timeline->passed(point.tick)) {
    point.timeline->require_success(point.tick);
    return true;
  }
  auto& producer = static_cast<Device&>(*conflict.device.owner());
  if (producer.is_host() == device().is_host()) return detail::Track::of(*this).order_after(point);
  if (capturing()) return false;

  // The host and a GPU have no fences in common. So a relay, which is a stream on the producer's
  // device, waits in this stream's place. It then signals by an event or a word of pinned memory.
  Stream& relay = [&]() -> Stream& {
    const DeferralScope deferral;
    const std::scoped_lock lock(relays_mutex_);
    const auto is_there = [&](const Ref<Stream>& each) { return &each->device() == &producer; };
    const auto found = std::ranges::find_if(relays_, is_there);
    return found != relays_.end() ? **found : *relays_.emplace_back(producer.create_stream({}));
  }();
  // The relay takes its fence now. A later fence could cover work that waits for this stream.
  (void)detail::Track::of(relay).order_after(point);
  wait_across(relay, point);
  return true;
}

void Stream::order_export(const Tensor& tensor, bool begins) {
  if (begins && detail::checking) detail::LockedChecker()->follow_uses(*this, *tensor.owner());
  const detail::Mode mode = tensor.is_read_only() ? detail::Mode::reads : detail::Mode::writes;
  Access access{tensor.owner(), detail::extent_of(tensor, mode)};
  access.extent.unchecked = true;  // The other library's accesses are unknown.
  // An export's deleter can run at any time, and the use that it ends is no part of a capture. So
  // only the beginning of an export makes the stream join a capture.
  const Command position{Nothing{.joins_captures = begins}, {&access, 1}};
  if (is_ordered()) return submit(position);
  if (!begins) return;
  // This stream is not ordered, so its own work is not logged. But the export must still see all
  // that ordered streams did to the bytes.
  const detail::Footprint footprint(position, false);
  for (const Conflict& conflict : detail::conflicts_with_host(footprint.spans())) {
    (void)queue_wait(conflict);
  }
}

void Stream::note_product(Owner& product) {
  if (!detail::checking) return;
  if (const Ref<Capture> ours = capture()) return ours->note_product(*this, product);
  const detail::LockedChecker checker;
  if (detail::checking) checker->produce(*this, product);
}

// The stream's life, and its memory.

Event::Event(Kind kind, Device& device) : Owner(kind, Handle::share(device)), device_(device) {}

Stream::Stream(Kind kind, Device& device, StreamTraits traits)
    : OrderedTimeline(kind, Handle::share(device), {.exposed = traits.exposed, .domain = &device},
                      traits.ordered, traits.borrowed_id),
      Sink(device),
      traits_(std::move(traits)) {}

Stream::~Stream() {
  assert(capture_ == nullptr && "a capture keeps its streams alive");
  if (memory_cache_) memory_cache_->close();
}

void Stream::for_each_owner(const Visitor& visit) const {
  if (traits_.partition) visit(*traits_.partition.owner());
  if (BatchRecorder* recorder = batcher_.recorder_) visit(*recorder);
}

MemoryCache& Stream::memory_cache(std::shared_ptr<MemoryCache> (*create)(Timeline&)) {
  if (has_memory_cache_) return *memory_cache_;
  const std::scoped_lock lock(memory_mutex_);
  if (!memory_cache_) memory_cache_ = create(*this);
  has_memory_cache_ = true;
  return *memory_cache_;
}

void Stream::make_room_to_stage(std::size_t bytes, std::size_t limit) {
  assert(bytes <= limit);
  const std::shared_ptr<detail::Progress>& timeline = progress_of(*this);
  for (std::unique_lock lock(memory_mutex_);; lock.lock()) {
    for (; !staged_.empty() && timeline->passed(staged_.front().tick); staged_.pop_front()) {
      staged_bytes_ -= staged_.front().bytes;
    }
    if (staged_bytes_ + bytes <= limit) return;
    const detail::Tick oldest = staged_.front().tick;
    lock.unlock();
    detail::Track::of(*timeline).await(oldest);
    tenure::collect();
  }
}

void Stream::count_staged(std::size_t bytes) {
  const std::scoped_lock lock(memory_mutex_);
  staged_.push_back({progress_of(*this)->submitted(), bytes});
  staged_bytes_ += bytes;
}

}  // namespace tenure::backend
