/// Host calls, and the host work that is still queued when the process exits.
module;
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <boost/core/demangle.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <typeinfo>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/support/backoff.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::detail {
namespace {

using Seconds = std::chrono::duration<double>;

struct ListedCall {
  const std::type_info* function;
  /// The number of the call's stream, or zero for a call in a graph.
  std::uint64_t stream_number = 0;
  std::string stream_label{};
  bool given_up = false;
};

/// How many calls there are of each description.
using CallCounts = std::map<std::string, std::size_t>;

struct HostWork {
  Mutex<Lock::host_calls> mutex;
  std::unordered_map<Owner*, ListedCall> calls;
  /// Calls that were released without having run.
  CallCounts behind_failure;
  /// The host device, which is the domain of host streams. Null until a host stream exists.
  std::atomic<const void*> host{nullptr};
  /// `finish_host_work` runs several times during an exit, but waits out the time limit only once.
  std::atomic<bool> timed_out{false};
};

HostWork& host_work() { return support::per_process<HostWork>(); }

/// How many host calls the GPUs' streams and graphs hold.
constinit std::atomic<std::size_t> calls_on_gpus{0};

Kind host_call_kind() {
  static const Kind kind("host call");
  return kind;
}

std::string describe(const ListedCall& call) {
  const std::string type = boost::core::demangle(call.function->name());
  if (call.stream_number == 0) return text("{} in an unfinished replay", type);
  return call.stream_label.empty() ? text("{} on stream {}", type, call.stream_number)
                                   : text("{} on stream '{}'", type, call.stream_label);
}

bool is_unfinished(const Point& point) noexcept { return !point.timeline->passed(point.tick); }
bool has_failed(const Point& point) noexcept { return point.timeline->failed(point.tick); }

void report(const std::string& cause, const CallCounts& calls) {
  std::string message = "exit: " + cause;
  for (const auto& [description, count] : calls) {
    message += text("\n  {} host call{} of {}", count, count == 1 ? "" : "s", description);
  }
  try {
    throw Error(message);
  } catch (const Error&) {
    report_current_exception();
  }
}

Seconds exit_limit() {
  constexpr Seconds usual{10};
  const std::string asked = support::environment("TENURE_EXIT_SECONDS");
  if (asked.empty()) return usual;
  char* end = nullptr;
  const double seconds = std::strtod(asked.c_str(), &end);
  if (*end == '\0' && seconds >= 0) return Seconds(seconds);
  report(text("TENURE_EXIT_SECONDS is '{}', which is not a number of seconds; using {}", asked,
              usual.count()),
         {});
  return usual;
}

Points work_of_host_streams() {
  const void* host = host_work().host;
  return host != nullptr ? unfinished_work(host) : Points();
}

/// For each timeline, the latest point among the queued host calls and `host_streams`.
Points last_host_work(const Points& host_streams) {
  std::map<std::shared_ptr<Progress>, Tick> latest;
  const auto take = [&latest](const Point& point) {
    latest[point.timeline] = std::max(latest[point.timeline], point.tick);
  };
  std::ranges::for_each(host_streams, take);
  const std::scoped_lock lock(host_work().mutex);
  for (const auto& [owner, call] : host_work().calls) {
    if (!call.given_up) std::ranges::for_each(work_reaching(*owner), take);
  }
  Points points;
  for (const auto& [timeline, tick] : latest) points.push_back({timeline, tick});
  return points;
}

/// Waits for the points. Returns false if some have not passed within `limit`.
bool passes_within(Seconds limit, Points points) {
  return support::wait_within(limit, [&] {
    std::erase_if(points, poll);
    return points.empty();
  });
}

/// Abandons each call whose work has a point for which `test` is true, and adds the call to
/// `counts`.
void give_up(bool (*test)(const Point&) noexcept, CallCounts& counts) {
  for (auto& [owner, call] : host_work().calls) {
    if (call.given_up || std::ranges::none_of(work_reaching(*owner), test)) continue;
    call.given_up = true;
    ++counts[describe(call)];
  }
}

/// Waits for host work from the destructor of a thread-local of the main thread. An exit destroys
/// its thread's thread-locals before any static and before any `atexit` handler runs, the driver's
/// included. So all that a host call may use still exists. An exit on another thread has only
/// `atexit`.
[[maybe_unused]] const bool watches_main_thread = [] {
  struct AtExit {
    ~AtExit() { finish_host_work(); }
  };
  if (syscall(SYS_gettid) != getpid()) return false;
  static thread_local const AtExit at_exit;
  return true;
}();

}  // namespace

void finish_host_work() noexcept try {
  HostWork& work = host_work();
  const Points host_streams = work.timed_out ? Points() : work_of_host_streams();
  const Points awaited = last_host_work(host_streams);
  const bool may_wait = !is_called_back() && !inside_enqueue();
  const Seconds limit = may_wait && !work.timed_out && !awaited.empty() ? exit_limit() : Seconds(0);
  const bool finished = may_wait ? passes_within(limit, awaited) : awaited.empty();

  std::unique_lock lock(work.mutex);
  CallCounts behind_failure = std::exchange(work.behind_failure, {});
  give_up(has_failed, behind_failure);
  CallCounts late;
  if (!finished) give_up(is_unfinished, late);
  lock.unlock();

  if (!behind_failure.empty()) {
    report("earlier work failed, so these host calls were skipped:", behind_failure);
  }
  if (finished) return;
  work.timed_out = true;
  if (late.empty() && std::ranges::none_of(host_streams, is_unfinished)) return;
  report(text("{} had not finished within {} seconds; synchronize first, or raise "
              "TENURE_EXIT_SECONDS{}",
              late.empty() ? "a host stream" : "host work", limit.count(),
              late.empty() ? "" : ". These host calls will not run:"),
         late);
} catch (...) {
  report_current_exception();
}

void finish_host_work_at_exit(const backend::Device& device) {
  if (device.is_host()) {
    host_work().host = &device;
    [[maybe_unused]] static const int registered = std::atexit(finish_host_work);
  } else {
    // Registered a second time, after the driver's own handler, so that it runs before the driver
    // shuts down.
    [[maybe_unused]] static const int registered = std::atexit(finish_host_work);
  }
}

}  // namespace tenure::detail

namespace tenure::backend {

using detail::host_work;

Ref<HostCall> HostCall::create(Sink& sink, std::function<void()> function) {
  detail::ListedCall listed{.function = &function.target_type()};
  Ref<HostCall> call = make_owner<HostCall>(std::move(function), !sink.device().is_host());
  if (Stream* stream = running_stream(sink)) {
    listed.stream_number = stream->number();
    listed.stream_label = detail::label_of(*stream);
  }
  detail::finish_host_work_at_exit(sink.device());
  const std::scoped_lock lock(host_work().mutex);
  host_work().calls.emplace(call.get(), std::move(listed));
  return call;
}

HostCall::HostCall(std::function<void()> function, bool on_gpu)
    : Owner(detail::host_call_kind()), function_(std::move(function)), on_gpu_(on_gpu) {
  if (on_gpu_) ++detail::calls_on_gpus;
}

HostCall::~HostCall() {
  if (on_gpu_) --detail::calls_on_gpus;
  try {
    const std::scoped_lock lock(host_work().mutex);
    const auto listed = host_work().calls.extract(this);
    if (!listed || listed.mapped().given_up) return;
    if (std::ranges::none_of(detail::work_reaching(*this), detail::has_failed)) return;
    ++host_work().behind_failure[describe(listed.mapped())];
  } catch (...) {
    report_current_exception();
  }
}

void HostCall::run(void* call) noexcept {
  const CallbackScope callback;
  HostCall& self = *static_cast<HostCall*>(call);
  auto& calls = host_work().calls;
  std::unique_lock lock(host_work().mutex);
  if (const auto listed = calls.find(&self); listed != calls.end() && listed->second.given_up)
    return;
  lock.unlock();
  try {
    self.function_();
  } catch (...) {
    report_current_exception();
  }
  lock.lock();
  // A graph's call stays listed, since it may run again.
  const auto listed = calls.find(&self);
  if (listed != calls.end() && listed->second.stream_number != 0) calls.erase(listed);
}

bool HostCall::any_on_gpu() noexcept { return detail::calls_on_gpus != 0; }

}  // namespace tenure::backend
