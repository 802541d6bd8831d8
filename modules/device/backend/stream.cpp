module;
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <variant>

#include "modules/support/per_process.hpp"
module tenure.device;

std::recursive_mutex& tenure::detail::capture_membership_mutex() {
  return support::per_process<std::recursive_mutex>();
}

namespace tenure::backend {

Event::Event(Kind kind, Device& device) : Owner(kind, Handle::share(device)), device_(device) {}
void* Event::native_for_graph() noexcept { return nullptr; }
bool Event::may_divert() const noexcept { return false; }

Stream::Stream(Kind kind, Device& device, void* queue, bool exposed, bool varies_by_thread)
    : Timeline(kind, Handle::share(device), {.exposed = exposed, .domain = &device}),
      Sink(device),
      queue_(queue),
      varies_by_thread_(varies_by_thread) {
  static std::atomic<std::uint64_t> last_lane{0};
  state_.order.lane = ++last_lane;
  state_.shelves = detail::make_shelves(*this);
}

Stream::~Stream() {
  detail::end_order(*this);
  if (state_.shelves) detail::close(*state_.shelves);
}

bool Stream::is_borrowed() const noexcept { return false; }
std::uint64_t Stream::capture_id() { return 0; }
Stream& Stream::for_this_thread() { return *this; }

void Stream::issue_diverted(const Command& /*command*/) {
  throw UsageError("enqueue: this back end cannot record work");
}

void Stream::submit(const Command& command) {
  if (!state_.order.ordered && !detail::checking)
    return detail::try_submit(*this, command, nullptr);
  detail::submit_in_order(*this, command, [&](const detail::Admission& admission) {
    detail::try_submit(*this, command, &admission);
  });
}

}  // namespace tenure::backend

void tenure::detail::try_submit(backend::Stream& stream, const backend::Command& command,
                                const Admission* admission) {
  StreamState& state = stream.state_;
  if (state.batcher != nullptr && state.batcher->is_open() &&
      state.batcher->submit(command, admission)) {
    return;
  }
  Work work(stream, command.uses);
  if (admission != nullptr && !(*admission)(work.diverted())) return;
  if (work.diverted()) return stream.issue_diverted(command);
  const auto* wait = std::get_if<backend::Wait>(&command.operation);
  const bool may_divert = wait != nullptr && wait->event->may_divert();
  try {
    if (may_divert) work.divert();
    stream.issue(command);
  } catch (...) {
    // Foreign code may have queued part of its work, and others may wait for an admitted tick.
    if (admission != nullptr || std::holds_alternative<backend::Foreign>(command.operation))
      work.commit();
    throw;
  }
  if (may_divert) {
    const std::scoped_lock lock(state.capture_mutex);
    // Tells the capture that it has a fork, and which event must last as long as it does.
    if (stream.is_capturing())
      return stream.issue_diverted({.operation = backend::Nothing{}, .uses = command.uses});
  }
  work.commit();
}

void tenure::detail::throw_batch_failure(backend::Stream& stream) {
  if (Batcher* batcher = state_of(stream).batcher) batcher->throw_failure();
}
