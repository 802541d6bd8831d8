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
  if (work.diverted()) [[unlikely]] {
    issue_diverted(command);
    return;
  }
  if (const auto* wait = std::get_if<Wait>(&command.operation);
      wait != nullptr && wait->event->may_divert()) [[unlikely]] {
    work.divert();
    issue(command);
    if (!diverted()) work.commit();
    return;
  }
  try {
    issue(command);
  } catch (...) {
    // Foreign code may have queued part of its work before it threw.
    if (std::holds_alternative<Foreign>(command.operation)) work.commit();
    throw;
  }
  work.commit();
}

}  // namespace tenure::backend
