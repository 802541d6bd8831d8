module;
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <variant>
module tenure.device;

namespace tenure::backend {

namespace {

Kind host_call_kind() {
  static const Kind kind("host call");
  return kind;
}

}  // namespace

HostCall::HostCall(std::function<void()> function)
    : Owner(host_call_kind()), function_(std::move(function)) {}

void HostCall::run(void* call) noexcept {
  const CallbackScope callback;
  try {
    static_cast<HostCall*>(call)->function_();
  } catch (...) {
    report_current_exception();
  }
}

Event::Event(Kind kind, Device& device) : Owner(kind, Handle::share(device)), device_(device) {}
void* Event::native_for_graph() noexcept { return nullptr; }
bool Event::may_divert() const noexcept { return false; }

Stream::Stream(Kind kind, Device& device, void* queue, bool exposed, bool varies_by_thread)
    : Timeline(kind, Handle::share(device), {.exposed = exposed, .domain = &device}),
      Sink(device),
      queue_(queue),
      varies_by_thread_(varies_by_thread) {}

bool Stream::is_borrowed() const noexcept { return false; }
Stream& Stream::for_this_thread() { return *this; }

void Stream::issue_diverted(const Command& /*command*/) {
  throw UsageError("enqueue: this back end cannot record work");
}

void Stream::submit(const Command& command) {
  Work work(*this, command.uses);
  if (work.diverted() || std::holds_alternative<Wait>(command.operation) ||
      std::holds_alternative<Foreign>(command.operation)) [[unlikely]] {
    return submit_with_care(command, work);
  }
  issue(command);
  work.commit();
}

[[gnu::noinline]] void Stream::submit_with_care(const Command& command, Work& work) {
  if (work.diverted()) return issue_diverted(command);
  const auto* wait = std::get_if<Wait>(&command.operation);
  const bool may_divert = wait != nullptr && wait->event->may_divert();
  if (may_divert) work.divert();
  try {
    issue(command);
  } catch (...) {
    // Foreign code may have queued part of its work before it threw.
    if (wait == nullptr) work.commit();
    throw;
  }
  if (may_divert && diverted()) {
    issue_diverted({.operation = Nothing{}, .uses = {}});  // Tells the capture that it has a fork.
  } else {
    work.commit();
  }
}

}  // namespace tenure::backend
