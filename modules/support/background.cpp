#include "modules/support/background.hpp"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <utility>

namespace tenure::support {
namespace {

using namespace std::chrono_literals;

constexpr auto shortest_nap = 500us;
constexpr auto longest_nap = 8000us;
/// Another releasing thread is started once releases have been stuck for this long, times the
/// number of releasing threads. The delay grows so that many releases that all wait for one lock do
/// not get a thread each.
constexpr auto patience = 10ms;

}  // namespace

Background::Background(std::function<Backlog()> poll, std::function<bool()> release_one,
                       void (*on_start)())
    : poll_(std::move(poll)), release_one_(std::move(release_one)), on_start_(on_start) {}

bool Background::rouse() noexcept {
  const std::scoped_lock lock(mutex_);
  if (stopped_) return false;
  roused_ = true;
  if (threads_.empty() && start(&Background::keep_polling, "tenure-poll")) on_start_();
  if (poller_sleeps_) poller_wakes_.notify_one();
  return !threads_.empty();
}

bool Background::set_alarm(std::chrono::milliseconds delay, void (*function)()) {
  std::unique_lock lock(mutex_);
  if (stopped_) return false;
  alarms_.emplace(Clock::now() + delay, function);
  lock.unlock();
  return rouse();
}

bool Background::alarm_is_due() const noexcept {
  return !alarms_.empty() && alarms_.begin()->first <= Clock::now();
}

void Background::stop() noexcept {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  poller_wakes_.notify_one();
  releaser_wakes_.notify_all();
  const bool from_inside =
      std::ranges::count(threads, std::this_thread::get_id(), &std::thread::get_id) != 0;
  for (std::thread& thread : threads) from_inside ? thread.detach() : thread.join();
}

bool Background::start(void (Background::*job)(), const char* name) noexcept {
  // A new thread inherits the signal mask, and must not receive the application's signals.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  // A fault whose signal is blocked ends the process without running its crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  bool started = true;
  try {
    pthread_setname_np(threads_.emplace_back(job, this).native_handle(), name);
  } catch (...) {
    started = false;  // The program's own calls still collect, and a later call tries again.
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return started;
}

void Background::find_releaser() noexcept {
  release_wanted_ = true;
  const std::size_t releasers = threads_.size() - 1;
  if (busy_releasers_ < releasers) return releaser_wakes_.notify_one();
  const bool stuck = Clock::now() - last_release_began_ >= static_cast<int>(releasers) * patience;
  if (stuck && releasers < most_releasers) start(&Background::keep_releasing, "tenure-release");
}

void Background::keep_polling() {
  std::unique_lock lock(mutex_);
  for (auto nap = shortest_nap; !poller_wakes_.wait_for(lock, nap, [this] { return stopped_; });) {
    roused_ = false;
    lock.unlock();
    const Backlog backlog = poll_();
    lock.lock();
    if (stopped_) return;
    nap = backlog == Backlog::waiting ? std::min(2 * nap, longest_nap) : shortest_nap;
    if (backlog == Backlog::due || alarm_is_due()) find_releaser();
    if (backlog != Backlog::none) continue;
    poller_sleeps_ = true;
    const auto wanted = [this] { return roused_ || stopped_; };
    if (alarms_.empty()) {
      poller_wakes_.wait(lock, wanted);
    } else {
      const Clock::time_point next_alarm = alarms_.begin()->first;
      poller_wakes_.wait_until(lock, next_alarm, wanted);
    }
    poller_sleeps_ = false;
  }
}

void Background::keep_releasing() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    releaser_wakes_.wait(lock, [this] { return release_wanted_ || stopped_; });
    release_wanted_ = false;
    ++busy_releasers_;
    for (bool more = true; more && !stopped_;) {
      last_release_began_ = Clock::now();
      void (*const alarm)() = alarm_is_due() ? alarms_.extract(alarms_.begin()).mapped() : nullptr;
      lock.unlock();
      if (alarm != nullptr) alarm();
      more = release_one_();
      lock.lock();
    }
    --busy_releasers_;
  }
}

}  // namespace tenure::support
