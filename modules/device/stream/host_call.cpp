/// Host calls, and the order that they need of copies from ordinary host memory.
module;
#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <typeinfo>
#include <utility>
#include <vector>
module tenure.device;

namespace tenure {
namespace {

Kind host_call_kind() {
  static const Kind kind("host call");
  return kind;
}

/// The host calls that a GPU's streams or graphs hold.
std::atomic<std::size_t> calls_on_devices{0};

/// Null unless it is a stream that is not being captured. A graph's work runs only in a replay.
backend::Stream* running_stream(backend::Sink& sink) {
  auto* stream = dynamic_cast<backend::Stream*>(&sink);
  if (stream == nullptr) return nullptr;
  return detail::may_be_diverted(*stream) && stream->is_capturing() ? nullptr : stream;
}

void await_end_of(backend::Sink& sink) {
  const Handle position = own(0);
  backend::retain(sink, position);
  wait_until_unused(position);
}

}  // namespace

backend::HostCall::HostCall(std::function<void()> function)
    : Owner(host_call_kind()), function_(std::move(function)) {}

backend::HostCall::~HostCall() {
  detail::host_calls::remove(*this);
  if (on_device_) --calls_on_devices;
}

void backend::HostCall::run(void* call) noexcept {
  const CallbackScope callback;
  HostCall& self = *static_cast<HostCall*>(call);
  if (detail::host_calls::is_given_up(self)) return;
  try {
    self.function_();
  } catch (...) {
    report_current_exception();
  }
  detail::host_calls::note_finished(self);
}

void backend::call(Sink& sink, std::function<void()> function, const Handle& retain) {
  if (!function) throw UsageError("host call: the function is empty");
  const Ref<HostCall> call = make_owner<HostCall>(std::move(function));
  call->on_device_ = sink.device().place().space != Space::host;
  if (call->on_device_) ++calls_on_devices;
  detail::host_calls::add(*call, call->function_.target_type(), running_stream(sink));
  detail::finish_host_work_at_exit(sink.device());
  const std::array<Owner*, 2> uses{call.get(), retain.owner()};
  sink.submit({.operation = Call{call.get()}, .uses = std::span(uses).first(retain ? 2 : 1)});
}

void detail::await_host_writes(backend::Sink& sink, const Handle& memory) {
  const bool may_be_written = calls_on_devices != 0 || !stamps_of(*memory.owner()).known_ready();
  if (!may_be_written || running_stream(sink) == nullptr) return;
  wait_until_ready(memory);
  // Any of those calls may come before the copy, by way of events, and need not name the memory.
  if (calls_on_devices != 0) await_end_of(sink);
}

void detail::await_earlier_work(backend::Sink& sink, std::span<Owner* const> uses) {
  backend::Stream* stream = running_stream(sink);
  if (stream == nullptr) return;
  const std::shared_ptr<Progress>& timeline = progress_of(*stream);
  if (is_exposed(*stream) || !timeline->idle()) {
    const DeferralScope only_waits;
    flush(*stream);
    if (!stream->done()) stream->synchronize();
  }
  for (Owner* use : uses) {
    if (use == nullptr || stamps_of(*use).known_ready()) continue;
    for (const Point& producer : stamps_of(*use).unfinished_producers()) {
      if (producer.timeline != timeline) await(producer);
    }
  }
  // The driver sees nothing wrong with what these have spoilt.
  timeline->require_success(timeline->submitted());
  if (any_interruption) throw_interruption(stream);
}

}  // namespace tenure
