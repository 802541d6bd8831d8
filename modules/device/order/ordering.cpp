/// The access log of the ordered streams that are not being captured, and how a command enters it.
module;
#include <atomic>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/device/order/tracker.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

import :ordering;

namespace tenure::detail {
namespace {

/// A stream with this many entries looks for finished ones at every `commands_between_looks`th
/// command. A look costs about as much as one launch.
constexpr std::size_t many_entries = 256;
constexpr std::size_t commands_between_looks = 256;

struct OrderedStream {
  std::shared_ptr<Progress> timeline;
  /// Empty once the stream has been released.
  Handle device;
  /// The entries up to this tick have been forgotten.
  Tick forgotten = 0;
  std::size_t commands = 0;
};

/// The running ordered streams. A position in the tracker is a tick.
struct Ordering {
  Mutex<Lock::order> mutex;
  order::Tracker tracker = order::Tracker::for_waiting_queues();
  std::unordered_map<order::QueueId, OrderedStream> streams;
};

Ordering& ordering() { return support::per_process<Ordering>(); }

/// Forgets the accesses of the stream's finished work. Failed work is not forgotten, so that later
/// work that conflicts with it fails too.
void forget_finished(order::QueueId queue, OrderedStream& stream) noexcept {
  assert(holds(Lock::order));
  const Tick ended = stream.timeline->completed();
  if (ended == stream.forgotten || stream.timeline->failed(ended)) return;
  ordering().tracker.settle({.queue = queue, .position = ended});
  stream.forgotten = ended;
}

void record(OrderedTimeline& timeline, Tick tick, std::span<const order::ByteAccess> accesses) {
  assert(holds(Lock::timeline) && holds(Lock::order));
  OrderedStream& stream = ordering().streams[timeline.number()];
  if (!stream.timeline) stream = {progress_of(timeline), Handle::share(timeline.device_owner())};
  for (const order::ByteAccess& access : accesses) observe(*static_cast<Owner*>(access.allocation));
  ordering().tracker.record(timeline.number(), tick, accesses);
  // A program may wait only through events or raw calls, which do not tell Tenure that ticks have
  // passed. Its log would grow without an occasional poll.
  if (++stream.commands % commands_between_looks != 0) return;
  if (ordering().tracker.size(timeline.number()) < many_entries) return;
  forget_finished(timeline.number(), stream);
  detail::Track::of(timeline).request(detail::Track::poll_now);
}

void find_conflicts(order::QueueId queue, std::span<const order::ByteAccess> accesses,
                    std::vector<Conflict>& found) {
  assert(holds(Lock::order));
  for (const order::Moment& moment : ordering().tracker.waits(queue, accesses)) {
    const OrderedStream& other = ordering().streams.at(moment.queue);
    found.push_back({moment, {other.timeline, moment.position}, other.device});
  }
}

/// Keeps the logs of ordering and of the race check from growing. Accesses are forgotten when their
/// memory is released, and when the user has waited for them. The race check never forgets an
/// access merely because a poll saw it finish, or its reports would depend on timing.
class OrderObserver final : public Observer {
  void recycling(Owner& owner) noexcept override { released(owner); }

  void released(Owner& owner) noexcept override {
    {
      const std::scoped_lock lock(ordering().mutex);
      ordering().tracker.forget(&owner);
    }
    if (!checking) return;
    std::vector<Owner*> heirs;
    if (owner.kind().options().release == Release::at_drop) {
      for_each_edge(owner, [&](Owner& held) { heirs.push_back(&held); });
    }
    LockedChecker()->released(owner, heirs);
  }

  bool waiting(Wait what, Owner* subject, const std::function<bool()>& wait) override {
    if (what == Wait::budget) return wait();
    std::vector<order::Moment> awaited;
    if (checking) awaited = LockedChecker()->awaited(what, subject);
    if (!wait()) return false;
    if (!awaited.empty()) LockedChecker()->settle(awaited);
    forget_finished_work(what == Wait::timeline ? static_cast<OrderedTimeline*>(subject) : nullptr);
    return true;
  }

  /// Forgets the finished work of one stream, and the work that it has waited for. Given null, does
  /// so for all streams.
  static void forget_finished_work(const OrderedTimeline* only) noexcept {
    if (only != nullptr && !only->is_ordered()) return;
    const std::scoped_lock lock(ordering().mutex);
    auto& streams = ordering().streams;
    if (only == nullptr) {
      for (auto& [queue, stream] : streams) forget_finished(queue, stream);
    } else if (const auto stream = streams.find(only->number()); stream != streams.end()) {
      forget_finished(stream->first, stream->second);
    }
  }
};

constinit OrderObserver order_observer;
constinit std::atomic<std::uint64_t> last_stream_number{0};

}  // namespace

void start_observing() noexcept { order_observer.install(); }

OrderedTimeline::OrderedTimeline(Kind kind, Handle&& device, TimelineOptions options, bool ordered,
                                 std::uint64_t borrowed_id)
    : Timeline(kind, std::move(device), options),
      number_(++last_stream_number),
      borrowed_id_(borrowed_id),
      ordered_(ordered) {
  if (ordered) start_observing();
}

OrderedTimeline::~OrderedTimeline() {
  if (checking) LockedChecker()->closed(*this);
  if (!ordered_) return;
  const std::scoped_lock lock(ordering().mutex);
  const Tick last = ordering().tracker.now(number_).position;
  if (progress_of(*this)->failed(last)) {
    // The entries stay, to pass the failure on.
    ordering().streams.find(number_)->second.device = {};
  } else {
    ordering().tracker.settle({.queue = number_, .position = last});
    ordering().streams.erase(number_);
  }
  ordering().tracker.close(number_);
}

std::vector<Conflict> conflicts_with_host(std::span<const order::ByteAccess> accesses) {
  std::vector<Conflict> found;
  const std::scoped_lock lock(ordering().mutex);
  find_conflicts(0, accesses, found);
  return found;
}

OrderedCommand::OrderedCommand(OrderedTimeline& stream, const backend::Command& command)
    : footprint(command, checking), stream_(stream) {}

bool OrderedCommand::admit() {
  assert(holds(Lock::timeline) && conflicts.empty());
  // The timeline is locked, so the next tick is this command's, and can serve as its position in
  // the tracker. The search and the logging share one hold of the `order` lock, so of two
  // conflicting commands one always finds the other.
  const Tick tick = progress_of(stream_)->submitted() + 1;
  if (stream_.is_ordered() && !footprint.spans().empty()) {
    const std::scoped_lock lock(ordering().mutex);
    find_conflicts(stream_.number(), footprint.spans(), conflicts);
    if (!conflicts.empty()) return false;
    record(stream_, tick, footprint.spans());
  }
  // A stream that has had to wait records a fence before its next command. Data that came from
  // another stream usually goes back to one, and a late fence would cover later commands too.
  if (has_waited_) detail::Track::of(stream_).request(detail::Track::fence_first);
  if (footprint.is_exact) {
    const LockedChecker checker;
    if (checking) checked_at_ = checker->command(stream_, tick, footprint, reports);
  }
  return true;
}

void OrderedCommand::note_wait(const Conflict& conflict) {
  const std::scoped_lock lock(ordering().mutex);
  ordering().tracker.follow(stream_.number(), conflict.moment);
  has_waited_ = true;
}

void OrderedCommand::finish() {
  if (!footprint.is_exact) return;
  // A copy that blocks has ended by now, and so has all that came before it.
  const auto* copy = footprint.command.as<backend::Copy>();
  if (copy != nullptr && copy->blocks) LockedChecker()->settle({checked_at_});
  deliver(reports);
}

}  // namespace tenure::detail
