/// Waits that Ctrl-C can end, and collection.
///
/// The driver's waits cannot be interrupted. So the main thread, which alone handles signals, first
/// watches the work in a way that it can leave. The real wait follows, and reports any error.
#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "api.hpp"
#include "docstrings/wait.hpp"

namespace tenure::python {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto signal_period = 20ms;

bool handles_signals() { return syscall(SYS_gettid) == getpid() && !is_called_back(); }

/// Calls `finishes` until it returns true, and checks for signals in between. Each call waits for
/// up to `signal_period`.
void watch(const std::function<bool()>& finishes) {
  while (!without_gil(finishes)) {
    if (PyErr_CheckSignals() != 0) throw PythonError();
  }
}

/// Polls the event that `unfinished` gives, if any.
void watch_event(const std::function<Event()>& unfinished) {
  if (!handles_signals()) return;
  const Clock::time_point start = Clock::now();
  Event event;
  watch([&] {
    // Some errors are thrown only once. The deferral leaves those for the real wait.
    const DeferralScope deferral;
    try {
      if (!event) event = unfinished();
      const Clock::time_point pause = Clock::now() + signal_period;
      while (event && !event.done()) {
        const Clock::time_point now = Clock::now();
        if (now > pause) return false;
        // The sleeps grow with the wait, so that they lengthen it by about 1%.
        const Clock::duration nap = std::min<Clock::duration>((now - start) / 128, 1ms);
        now - start < 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(nap);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the real wait meets it too.
    }
    return true;
  });
}

template <void (*wait)(const Handle&)>
void wait_for(nb::handle object) {
  Handle handle;
  if (TensorObject* own = TensorObject::of(object)) {
    handle = own->for_use_on(any_stream);
  } else if (!nb::try_cast(object, handle)) {
    detail::refuse_type(
        "wait: Tenure knows the uses of a tenure.Tensor or a Handle, not of %R; synchronize the "
        "stream instead",
        object.ptr());
  }
  watch_thread([handle] { wait(handle); });
  without_gil([&] { wait(handle); });
}

}  // namespace

bool watch_thread(std::function<void()> wait) {
  if (!handles_signals()) return false;
  std::packaged_task<void()> task([wait = std::move(wait)] {
    const DeferralScope deferral;  // It only waits. The caller releases.
    wait();
  });
  const std::future<void> ended = task.get_future();
  std::thread thread(std::move(task));
  try {
    watch([&] {
      if (ended.wait_for(signal_period) != std::future_status::ready) return false;
      thread.join();
      return true;
    });
  } catch (...) {
    thread.detach();
    throw;
  }
  return true;
}

void watch_stream(const Stream& stream) {
  watch_event([&] { return stream.done() ? Event() : stream.record(); });
}

void bind_wait(nb::module_& module) {
  bound_class<Stream>().def(
      "synchronize",
      [](const Stream& self) {
        watch_stream(self);
        without_gil([&] { self.synchronize(); });
      },
      doc::stream_synchronize);
  bound_class<Event>().def(
      "synchronize",
      [](const Event& self) {
        watch_event([&] { return self; });
        without_gil([&] { self.synchronize(); });
        share_finished(self);
      },
      doc::event_synchronize);
  module.def(
      "synchronize",
      [] {
        watch_thread(tenure::detail::reclaim);
        without_gil(synchronize);
      },
      doc::synchronize);
  module.def("wait_until_unused", wait_for<wait_until_unused>, "handle"_a, doc::wait_until_unused);
  module.def("wait_until_ready", wait_for<wait_until_ready>, "handle"_a, doc::wait_until_ready);

  module.def("collect", collect, NoGil(), doc::collect);
  module.def("pending_bytes", pending_bytes, doc::pending_bytes);
  module.def(
      "set_pending_budget",
      [](std::optional<std::size_t> bytes) {
        const std::size_t previous = set_pending_budget(bytes.value_or(unlimited));
        return previous == unlimited ? std::nullopt : std::optional(previous);
      },
      "budget"_a.none(), doc::set_pending_budget);
}

}  // namespace tenure::python
