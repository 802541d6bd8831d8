/// How other modules learn of events that only the core sees.
module;
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>
export module tenure.core:observer;

import :owner;

export namespace tenure::detail {

/// Snapshots, tracing, ordered streams and NCCL each derive an observer, and install it when they
/// are first used. An installed observer must never be destroyed.
class Observer {
 public:
  /// What the host waits for.
  enum class Wait : std::uint8_t {
    /// All the work of the subject, which is a timeline.
    timeline,
    /// The work that uses the subject.
    uses,
    /// The work that produces the subject.
    producers,
    everything,
    /// Room in the pending budget. The user did not ask for this wait.
    budget,
  };

  inline virtual void created(Owner& /*owner*/) noexcept {}
  inline virtual void labelled(Owner& /*owner*/, std::string_view /*label*/) noexcept {}

  // `recycling` and `released` are called only for owners that were given to `observe`, and may be
  // called in a drop.

  /// The owner's resource may be reused from now on, although its destructor has not run.
  inline virtual void recycling(Owner& /*owner*/) noexcept {}
  /// The owner's destructor is about to run.
  inline virtual void released(Owner& /*owner*/) noexcept {}

  /// Must call `wait` and return its result, which is whether the work has ended.
  inline virtual bool waiting(Wait /*what*/, Owner* /*subject*/,
                              const std::function<bool()>& wait) {
    return wait();
  }
  /// Called after every observer's `waiting` has returned. The user's wait throws what this throws.
  inline virtual void waited(Owner* /*subject*/) {}

  /// Adds this observer to `observers`. Only the first call does anything.
  void install() noexcept;
  [[nodiscard]] inline Observer* next() const noexcept { return next_; }

 protected:
  ~Observer() = default;

 private:
  std::once_flag installed_;
  Observer* next_ = nullptr;
};

/// The first of the installed observers. Null in a program that uses none of them.
extern std::atomic<Observer*> observers;

template <class Event>
void tell_observers(const Event& event) {
  for (Observer* each = observers; each != nullptr; each = each->next()) event(*each);
}

/// Runs `wait` inside each observer's `waiting`, and then calls each observer's `waited`.
bool observe_wait(Observer::Wait what, Owner* subject, const std::function<bool()>& wait);

/// Runs a wait that the user asked for. `wait` returns whether the work has ended.
template <class Wait>
bool wait_for_user(Observer::Wait what, Owner* subject, const Wait& wait) {
  if (observers != nullptr) return observe_wait(what, subject, wait);
  const bool ended = wait();
  // An observer may have been installed during the wait.
  tell_observers([subject](Observer& each) { each.waited(subject); });
  return ended;
}

}  // namespace tenure::detail
