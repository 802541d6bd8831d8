/// Joins the waiting room, the budget and the background threads, under one lock.
///
/// One background thread polls at intervals of 0.5 to 8 ms, and sleeps when nothing is parked. It
/// releases nothing, so a release that blocks cannot stop the polling. Other threads release: when
/// all of them have been stuck for 10 ms or more, another is started, up to 64.
module;
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/core/collector/budget.hpp"
#include "modules/core/collector/releases.hpp"
#include "modules/core/collector/waiting_room.hpp"
#include "modules/support/background.hpp"
#include "modules/support/backoff.hpp"
#include "modules/support/per_process.hpp"
module tenure.core;

import :collector;
import :release;

namespace tenure::detail::collector {
namespace {

using support::Background;
using Guard = std::unique_lock<Mutex<Lock::collector>>;

enum class Reason : std::uint8_t { work, idleness, callback, slowness };

struct Parked {
  Owner* owner;
  Reason reason;
  Budget::Charge charge{};
  /// The one timeline that has used the owner, if that is known. Only to be compared.
  const Track* only_timeline = nullptr;
};

Background::Backlog poll_in_background() noexcept;
bool release_next() noexcept;

struct State {
  /// Never held across a call to a timeline, nor a release, so even a callback may take it.
  Mutex<Lock::collector> mutex;
  /// A track is removed from the set and from the room before its timeline is destroyed.
  std::unordered_set<Track*> tracks;
  WaitingRoom<Track*, Parked> room;
  Budget budget;
  Releases releases;
  std::optional<DeviceError> failure;
  /// Whether the background thread has been woken since it last found the room empty.
  bool polling = false;
  bool stopped = false;

  // The exit handler is registered after the driver's own, and so runs before it.
  Background background{poll_in_background, release_next,
                        [] { (void)std::atexit(stop_background_collection); }};
};

State& state() { return support::per_process<State>(); }

Budget::Claim claim_of(const Owner& owner, const void* domain) noexcept {
  const auto [memory, scarce] = holdings_of(owner);
  return {domain, {reinterpret_cast<std::uintptr_t>(memory.address), memory.bytes}, scarce};
}

/// Needs the collector's lock.
bool is_idle(const void* domain) noexcept {
  return std::ranges::all_of(
      state().tracks, [&](const Track* track) { return !track->is_in(domain) || track->idle(); });
}

/// Charges the owner's memory, lets `put` place it in the room, and unlocks.
template <class Put>
void admit(Guard& lock, Parked parked, Budget::Claim memory, const Put& put) noexcept {
  parked.charge = state().budget.add(memory);
  try {
    put(parked);
  } catch (const std::bad_alloc&) {
    state().budget.remove(parked.charge);
    lock.unlock();
    return report_current_exception();
  }
  if (std::exchange(state().polling, true)) return lock.unlock();
  lock.unlock();
  if (state().background.rouse()) return;
  lock.lock();
  state().polling = false;
  lock.unlock();
}

/// Settles an owner that has been taken from the room, and unlocks meanwhile. Owners are taken one
/// at a time, so a release that blocks does not keep other owners from other threads.
void settle(Guard& lock, const Parked& parked, bool may_wait) noexcept {
  state().budget.remove(parked.charge);
  Releases::Entry entry;
  if (parked.only_timeline != nullptr) {
    entry.timelines.push_back(parked.only_timeline);
  } else if (parked.reason == Reason::work) {
    try {
      stamps_of(*parked.owner).for_each([&entry](const Stamps::Reading& stamp) {
        entry.timelines.push_back(&Track::of(*stamp.timeline));
      });
    } catch (const std::bad_alloc&) {
      entry.timelines.clear();
    }
  }
  state().releases.add(entry);
  lock.unlock();
  this_thread().collecting = may_wait;
  Disposal(*parked.owner).resume();
  this_thread().collecting = false;
  lock.lock();
  state().releases.remove(entry);
}

bool release_next() noexcept {
  Guard lock(state().mutex);
  const std::optional<Parked> next = state().room.take_due([](const Parked&) { return true; });
  if (next) settle(lock, *next, true);
  return next.has_value();
}

enum class Poll : std::uint8_t {
  all,
  /// Skips the timelines whose own enqueues are polling, since a second thread would only slow
  /// them.
  quiet,
};

/// Polls the timelines that parked owners wait for, and makes due the owners whose wait has ended.
void poll(Poll which) {
  Guard lock(state().mutex);
  std::vector<std::shared_ptr<Track>> watched;
  for (Track* track : state().room.awaited_queues()) watched.push_back(track->shared_from_this());
  if (which == Poll::quiet) std::erase_if(watched, [](const auto& one) { return one->was_busy(); });
  const std::vector<const void*> domains = state().room.awaited_domains();
  for (const void* domain : domains) {
    for (Track* track : state().tracks) {
      if (track->is_in(domain) && !track->idle()) watched.push_back(track->shared_from_this());
    }
  }
  lock.unlock();
  for (const auto& track : watched) track->try_poll();
  lock.lock();
  for (const auto& track : watched) state().room.pass(track.get(), track->completed());
  for (const void* domain : domains) {
    if (is_idle(domain)) state().room.pass_idle(domain);
  }
}

Background::Backlog poll_in_background() noexcept {
  try {
    poll(Poll::quiet);
  } catch (const std::bad_alloc&) {
    return Background::Backlog::waiting;
  }
  const Guard lock(state().mutex);
  if (state().room.has_due()) return Background::Backlog::due;
  state().polling = !state().room.empty();
  return state().polling ? Background::Backlog::waiting : Background::Backlog::none;
}

/// How many owners this thread has parked.
thread_local std::size_t parks = 0;

/// Returns whether any owner was settled.
bool sweep() {
  bool any = false;
  // Settling can park again: the owner on its next timeline, or what the owner depended on.
  for (std::size_t before = parks - 1; before != parks;) {
    before = parks;
    poll(Poll::all);
    while (release_next()) any = true;
  }
  return any;
}

/// Work that brings no new memory is never held up, so it can keep a device busy for ever. So if
/// more than `limit` bytes wait for the device to be idle, they are made to wait only for the work
/// queued so far.
void hurry_if_over(const void* domain, std::size_t limit) {
  Guard lock(state().mutex);
  std::size_t bytes = 0;
  std::size_t count = 0;
  state().room.for_each_idle(domain, [&](const Parked& parked) {
    bytes += parked.charge.range.bytes;
    ++count;
  });
  if (bytes <= limit) return;
  while (count-- > 0) {
    const std::optional<Parked> next = state().room.take_idle(domain);
    if (!next) return;
    lock.unlock();
    Disposal(*next->owner).hurry();
    lock.lock();
    settle(lock, *next, true);
  }
}

/// Waits for the releases that other threads have begun. Returns true if there were any.
bool await_other_releases(const Track* only_for) {
  const auto asked = Releases::Clock::now();
  const auto outstanding = [&] {
    const Guard lock(state().mutex);
    return state().releases.worth_waiting(only_for, asked, Releases::Clock::now());
  };
  if (!outstanding()) return false;
  support::wait_until([&] { return !outstanding(); });
  return true;
}

bool may_collect() noexcept { return this_thread().deferrals == 0 && this_thread().callbacks == 0; }

/// Collects until `held_up`, which is called with the lock held, returns false.
void collect_while(const void* domain, const std::function<bool()>& held_up) {
  Guard lock(state().mutex);
  if (!held_up()) return;
  lock.unlock();
  observe_wait(Observer::Wait::budget, nullptr, [&] {
    support::Backoff backoff;
    for (lock.lock(); held_up(); lock.lock()) {
      const std::size_t limit = state().budget.limit();
      lock.unlock();
      // The dropped owners may be waiting for a pending batch.
      for (const Point& work : unfinished_work(domain)) Track::of(*work.timeline).lock_and_flush();
      hurry_if_over(domain, limit);
      if (domain != nullptr) hurry_if_over(nullptr, limit);
      if (!sweep()) backoff.pause();
    }
    lock.unlock();
    return true;
  });
}

}  // namespace

void enlist(Track& track) {
  const Guard lock(state().mutex);
  state().tracks.insert(&track);
}

void delist(Track& track) noexcept {
  const Guard lock(state().mutex);
  state().room.close(&track);
  state().tracks.erase(&track);
}

void note_failure(const DeviceError& error) noexcept {
  const Guard lock(state().mutex);
  state().failure = error;
}

std::optional<DeviceError> take_failure() {
  const Guard lock(state().mutex);
  return std::exchange(state().failure, std::nullopt);
}

bool park(Owner& owner, Track& track, Tick tick, Parking how) noexcept {
  Budget::Claim memory = claim_of(owner, track.domain);
  // What can be freed in order is an allocation of its own, so no overlap need be looked for.
  if (how.in_order) memory.range.address = 0;
  Guard lock(state().mutex);
  if (track.passed(tick)) return false;
  admit(lock,
        {.owner = &owner, .reason = Reason::work, .only_timeline = how.only ? &track : nullptr},
        memory, [&](Parked parked) { state().room.park(&track, tick, parked, how.in_order); });
  track.request(Track::fence_first);
  if (how.in_order) track.request(Track::release_in_order);
  ++parks;
  return true;
}

bool park_until_idle(Owner& owner, const void* domain) noexcept {
  // This memory is charged too, or a host that stays ahead would never let the device become idle.
  const Budget::Claim memory = claim_of(owner, domain);
  Guard lock(state().mutex);
  if (is_idle(domain)) return false;
  admit(lock, {&owner, Reason::idleness}, memory,
        [&](Parked parked) { state().room.park_until_idle(domain, parked); });
  ++parks;
  return true;
}

void hand_over(Owner& owner) noexcept {
  Guard lock(state().mutex);
  admit(lock, {&owner, Reason::callback}, {}, [](Parked parked) { state().room.add_due(parked); });
}

bool hand_over_slow(Owner& owner, const void* domain) noexcept {
  const Budget::Claim memory = claim_of(owner, domain);
  Guard lock(state().mutex);
  if (state().stopped) return false;
  admit(lock, {&owner, Reason::slowness}, memory,
        [](Parked parked) { state().room.add_due(parked); });
  return true;
}

Owner* take_in_order(Track& track) noexcept {
  const Guard lock(state().mutex);
  const std::optional<Parked> next = state().room.take_in_order(&track);
  if (!next) return nullptr;
  state().budget.remove(next->charge);
  return next->owner;
}

void collect_passed(Track& track) noexcept {
  if (!may_collect()) return;
  Guard lock(state().mutex);
  while (const std::optional<Parked> next = state().room.take_passed(&track, track.completed())) {
    settle(lock, *next, false);
  }
  const bool alone = state().stopped;
  lock.unlock();
  while (alone && release_next()) {
  }
}

void collect(const Track* only_for) {
  if (!may_collect()) return;
  sweep();
  // What another thread was releasing may have parked more. The bound is for a program whose other
  // threads never stop dropping.
  for (int round = 0; round < 4 && await_other_releases(only_for); ++round) sweep();
}

}  // namespace tenure::detail::collector

namespace tenure {

using namespace detail::collector;

detail::Points detail::unfinished_work(const void* domain) {
  Points points;
  const Guard lock(state().mutex);
  for (Track* track : state().tracks) {
    if (!track->is_in(domain) || track->idle()) continue;
    points.push_back({track->shared_from_this(), track->submitted()});
  }
  return points;
}

detail::Points detail::awaited_work() {
  Points points;
  const Guard lock(state().mutex);
  const std::vector<const void*> domains = state().room.awaited_domains();
  for (Track* track : state().tracks) {
    const auto holds_track = [track](const void* domain) { return track->is_in(domain); };
    const Tick last = std::ranges::any_of(domains, holds_track) ? track->submitted()
                                                                : state().room.last_awaited(track);
    if (!track->passed(last)) points.push_back({track->shared_from_this(), last});
  }
  return points;
}

void detail::wait_for_budget(const void* domain, OwnerList uses) {
  if (!may_collect()) return;
  std::vector<Budget::Range> ranges;
  for (const Owner* owner : uses) ranges.push_back(claim_of(*owner, domain).range);
  collect_while(domain, [&] { return state().budget.holds_up(domain, ranges); });
}

void detail::hurry_memory() {
  if (!may_collect()) return;
  Guard lock(state().mutex);
  const std::vector<const void*> domains = state().room.awaited_domains();
  lock.unlock();
  for (const void* domain : domains) hurry_if_over(domain, 0);
}

bool detail::over_budget() noexcept { return state().budget.exceeded(); }

void detail::wait_for_scarce() {
  if (may_collect()) collect_while(nullptr, [] { return state().budget.holds_up_scarce(); });
}

std::size_t pending_bytes() {
  const Guard lock(state().mutex);
  return state().budget.pending_bytes();
}

std::size_t set_pending_budget(std::size_t bytes) noexcept {
  const Guard lock(state().mutex);
  return state().budget.set_limit(bytes);
}

bool detail::call_later(int seconds, void (*function)()) {
  return state().background.set_alarm(std::chrono::seconds(seconds), function);
}

bool detail::background_has_stopped() noexcept {
  const Guard lock(state().mutex);
  return state().stopped;
}

void stop_background_collection() noexcept {
  if (const Guard lock(state().mutex); std::exchange(state().stopped, true)) return;
  state().background.stop();
  if (!may_collect()) return;
  // Slow releases run now, because a process that is ending may have files to remove.
  Guard lock(state().mutex);
  const auto is_slow = [](const Parked& parked) { return parked.reason == Reason::slowness; };
  while (const std::optional<Parked> next = state().room.take_due(is_slow)) {
    settle(lock, *next, true);
  }
}

}  // namespace tenure
