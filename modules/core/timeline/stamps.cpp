module;
#include <algorithm>
#include <array>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>
module tenure.core;

namespace tenure::detail {

void Progress::require_success(Tick tick) const {
  if (failed(tick) && failure_) throw DeviceError(*failure_);
}

Tick Progress::submit() noexcept {
  assert(!closed());
  const Tick tick = submitted_ + 1;
  publish(submitted_, tick);
  return tick;
}

void Progress::complete(Tick tick) noexcept {
  assert(tick <= submitted());
  if (!passed(tick)) completed_ = tick;
}

bool Progress::fail(const DeviceError& error) noexcept {
  if (failing_.exchange(true)) {
    // Wait until the first failure is published. The caller goes on to complete the failed ticks,
    // and the first failure's `last_success_` must not include them.
    while (!failed_) std::this_thread::yield();
    return false;
  }
  failure_ = error;
  last_success_ = completed_;
  failed_ = true;
  return true;
}

void Progress::close() noexcept {
  assert(idle());
  closed_ = true;
}

/// The slots after the first. An enqueue finds the first slot or a `near` slot with no lock. That
/// is sound because such a slot is reassigned only when its timeline has closed, and a timeline
/// that is enqueuing has not closed. The `far` slots, for an owner that many timelines use, need
/// the lock.
struct Stamps::More {
  void forget_closed() {
    std::erase_if(far, [](const auto& entry) { return entry.second.is_free(); });
    forget_at = 2 * far.size() + 8;
  }

  std::array<Slot, 3> near;
  std::unordered_map<const Progress*, Slot> far;
  std::size_t forget_at = 8;
};

void Stamps::free_more() noexcept { delete more_; }

Stamps::Slot* Stamps::find_near(const Progress& timeline) noexcept {
  if (first_.key == &timeline) return &first_;
  if (More* more = more_) {
    for (Slot& slot : more->near) {
      if (slot.key == &timeline) return &slot;
    }
  }
  return nullptr;
}

Stamps::Slot* Stamps::find_far(const Progress& timeline) noexcept {
  More* more = more_;
  if (more == nullptr) return nullptr;
  const auto found = more->far.find(&timeline);
  return found != more->far.end() ? &found->second : nullptr;
}

Stamps::Slot* Stamps::find_more(const Progress& timeline) noexcept {
  if (Slot* slot = find_near(timeline); slot != nullptr || more_ == nullptr) return slot;
  const std::scoped_lock lock(mutex_);
  return find_far(timeline);
}

Stamps::Slot& Stamps::claim(const std::shared_ptr<Progress>& timeline) {
  assert(holds(Lock::owner));
  if (Slot* slot = find_near(*timeline)) return *slot;
  if (Slot* slot = find_far(*timeline)) return *slot;

  const auto take = [&](Slot& slot) -> Slot& {
    if (slot.timeline) {
      slot.used = 0;
      slot.finished = 0;
      slot.produced = 0;
      slot.prepared = 0;
    }
    // Set the key first: the old key's address may be reused as soon as `slot.timeline` is
    // reassigned.
    publish(slot.key, timeline.get());
    slot.timeline = timeline;
    return slot;
  };
  if (first_.is_free()) return take(first_);
  if (more_ == nullptr) more_ = new More;
  More& more = *more_;
  for (Slot& slot : more.near) {
    if (slot.is_free()) return take(slot);
  }
  if (more.far.size() >= more.forget_at) more.forget_closed();
  return take(more.far[timeline.get()]);
}

template <class Visit>
void Stamps::for_each_slot(const Visit& visit) {
  assert(holds(Lock::owner));
  if (first_.timeline) visit(first_);
  More* more = more_;
  if (more == nullptr) return;
  for (Slot& slot : more->near) {
    if (slot.timeline) visit(slot);
  }
  for (auto& [key, slot] : more->far) visit(slot);
  more->forget_closed();  // So that the next walk does not pay for timelines that have gone.
}

Points Stamps::list_producers() {
  Points points;
  if (known_ready()) return points;
  for_each_slot([&](const Slot& slot) {
    if (!slot.timeline->passed(slot.produced) || slot.timeline->failed(slot.produced)) {
      points.push_back({slot.timeline, slot.produced});
    }
  });
  if (points.empty()) ready_at_ = epoch_.load();
  return points;
}

Stamps::Producers Stamps::reserve(const std::shared_ptr<Progress>& timeline) {
  const std::scoped_lock lock(mutex_);
  claim(timeline);
  return {list_producers(), epoch_};
}

void Stamps::mark_prepared(const Progress& timeline, Epoch epoch) noexcept {
  Slot* slot = find(timeline);
  assert(slot != nullptr && "reserve comes first");
  publish(slot->prepared, epoch);
}

void Stamps::mark_produced(const Progress& timeline, Tick tick) noexcept {
  Slot* slot = find(timeline);
  assert(slot != nullptr && "reserve comes first");
  const std::scoped_lock lock(mutex_);
  slot->produced = tick;
  // The producer need not wait for itself.
  const bool was_prepared = slot->prepared == epoch_;
  publish(epoch_, epoch_ + 1);
  if (was_prepared) publish(slot->prepared, epoch_.load());
}

void Stamps::begin_at(const std::shared_ptr<Progress>& timeline, Tick tick) {
  const std::scoped_lock lock(mutex_);
  const bool was_ready = known_ready();
  Slot& slot = claim(timeline);
  assert(slot.used == 0);
  publish(slot.used, tick);
  slot.produced = std::max(slot.produced, tick);
  publish(epoch_, epoch_ + 1);
  if (was_ready) publish(slot.prepared, epoch_.load());
}

Stamps::Reading Stamps::read(const Slot& slot) noexcept {
  // `completed` is read first. A timeline with no handle left can still gain a tick, from a release
  // in order, but only before its earlier ones have completed. Read the other way round, an old
  // stamp could be found to have passed just after a new one was made.
  const Tick completed = slot.timeline->completed();
  const Tick used = slot.used;
  return {slot.timeline, used, slot.produced, completed >= used};
}

void Stamps::for_each(const std::function<void(const Reading&)>& visit) {
  const std::scoped_lock lock(mutex_);
  for_each_slot([&](const Slot& slot) { visit(read(slot)); });
}

Points Stamps::unfinished_uses() {
  Points points;
  const std::scoped_lock lock(mutex_);
  for_each_slot([&](Slot& slot) {
    const Reading stamp = read(slot);
    if (stamp.finished) return publish(slot.finished, stamp.used);
    points.push_back({stamp.timeline, stamp.used});
  });
  return points;
}

Points Stamps::unfinished_producers() {
  const std::scoped_lock lock(mutex_);
  return list_producers();
}

void Stamps::add_uses(const Points& uses) {
  if (uses.empty()) return;
  const std::scoped_lock lock(mutex_);
  for (const Point& use : uses) {
    // An enqueue may store a later tick meanwhile, which must not be overwritten.
    std::atomic<Tick>& used = claim(use.timeline).used;
    for (Tick seen = used; seen < use.tick && !used.compare_exchange_weak(seen, use.tick);) {
    }
  }
}

void Stamps::add_producers(const Points& producers) {
  if (producers.empty()) return;
  const std::scoped_lock lock(mutex_);
  for (const Point& producer : producers) {
    Slot& slot = claim(producer.timeline);
    if (slot.produced >= producer.tick) continue;
    slot.produced = producer.tick;
    ++epoch_;
  }
}

}  // namespace tenure::detail
