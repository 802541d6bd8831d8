module;
#include <atomic>
#include <functional>
#include <mutex>
module tenure.core;

namespace tenure::detail {
namespace {

bool wait_inside(Observer* observer, Observer::Wait what, Owner* subject,
                 const std::function<bool()>& wait) {
  if (observer == nullptr) return wait();
  return observer->waiting(what, subject,
                           [&] { return wait_inside(observer->next(), what, subject, wait); });
}

}  // namespace

constinit std::atomic<Observer*> observers{nullptr};

void Observer::install() noexcept {
  std::call_once(installed_, [this] {
    next_ = observers;
    while (!observers.compare_exchange_weak(next_, this)) continue;
  });
}

bool observe_wait(Observer::Wait what, Owner* subject, const std::function<bool()>& wait) {
  const bool ended = wait_inside(observers, what, subject, wait);
  if (what == Observer::Wait::budget) return ended;
  tell_observers([subject](Observer& each) { each.waited(subject); });
  return ended;
}

}  // namespace tenure::detail
