/// The race check's switch, and what _foreign_waits.py tells it of other libraries' waits.
#include "docstrings/race_check.hpp"
#include "api.hpp"

namespace tenure::python {
namespace {

using tenure::detail::checking;

/// For each of another library's events, by its native handle, the owner that the race check knows
/// the event by.
struct ForeignEvents {
  std::unordered_map<std::uintptr_t, Handle> tokens;
};

auto& tokens() { return detail::the<ForeignEvents>().tokens; }

Handle token_of(std::uintptr_t event) {
  const auto known = tokens().find(event);
  return known != tokens().end() ? known->second : Handle();
}

/// Runs `tell` on the stream, unless the stream is in a capture that the check does not look into.
template <class Tell>
void with_stream(int ordinal, std::uintptr_t number, const Tell& tell) try {
  if (!checking) return;
  const Device device = without_gil([&] { return Device::cuda(ordinal); });
  const Stream stream = detail::borrow(device, std::max(number, detail::legacy_stream));
  without_gil([&] {
    backend::Stream& queue = backend::Handles::get(stream, "follow a wait");
    if (!queue.is_capturing() || queue.capture()) tell(queue);
  });
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  // Tenure may not use the stream here, as in a host call. The other library's call must go on.
}

/// Each record gets a token of its own, so a record that the check misses leaves no older token in
/// force.
Handle renew_token(std::uintptr_t event) {
  Handle token = own(0);
  (void)std::exchange(tokens()[event], token);
  return token;
}

void record_token(backend::Stream& queue, const Handle& token) {
  const backend::Access record{token.owner(), {.mode = tenure::detail::Mode::records_event}};
  queue.submit({backend::Nothing{}, {&record, 1}});
}

void note_record(int ordinal, std::uintptr_t stream, std::uintptr_t event) {
  if (!checking) return;
  const Handle token = renew_token(event);
  with_stream(ordinal, stream, [&](backend::Stream& queue) { record_token(queue, token); });
}

/// To the race check, retaining an event is the same as waiting for it.
void note_wait(int ordinal, std::uintptr_t stream, std::uintptr_t event) {
  if (const Handle token = token_of(event))
    with_stream(ordinal, stream, [&](backend::Stream& queue) { backend::retain(queue, token); });
}

void note_finished(const Handle& subject) {
  if (subject) without_gil([&] { tenure::detail::note_foreign_wait(*subject.owner()); });
}

void note_stream_finished(int ordinal, std::uintptr_t stream) {
  with_stream(ordinal, stream,
              [](backend::Stream& queue) { tenure::detail::note_foreign_wait(queue); });
}

/// Zero unless the check is on and another library can see the event.
std::uintptr_t foreign_handle(const Event& event) {
  const auto& given = static_cast<const backend::Event&>(*event.owner());
  return checking && given.is_exposed() ? reinterpret_cast<std::uintptr_t>(given.handle()) : 0;
}

}  // namespace

void share_record(const Stream& stream, const Event& event) {
  const std::uintptr_t handle = foreign_handle(event);
  if (handle == 0) return;
  const Handle token = renew_token(handle);
  without_gil([&] { record_token(backend::Handles::get(stream, "record an event"), token); });
}

void share_wait(const Stream& stream, const Event& event) {
  if (const Handle token = token_of(foreign_handle(event)))
    without_gil([&] { stream.retain(token); });
}

void share_finished(const Event& event) { note_finished(token_of(foreign_handle(event))); }

void bind_race_check(nb::module_& module) {
  module.def(
      "check_races",
      [](bool on) {
        if (!on) (void)std::exchange(tokens(), {});
        return check_races(on);
      },
      "on"_a = true, doc::check_races);
  module.def("_note_record", note_record, "ordinal"_a, "stream"_a, "event"_a);
  module.def("_note_wait", note_wait, "ordinal"_a, "stream"_a, "event"_a);
  module.def("_note_stream_finished", note_stream_finished, "ordinal"_a, "stream"_a);
  module.def(
      "_note_event_finished", [](std::uintptr_t event) { note_finished(token_of(event)); },
      "event"_a);
  module.def(
      "_note_device_finished",
      [](int ordinal) {
        if (checking) note_finished(without_gil([&] { return Device::cuda(ordinal); }));
      },
      "ordinal"_a);
  module.def(
      "_forget_event", [](std::uintptr_t event) { (void)tokens().extract(event); }, "event"_a);
}

}  // namespace tenure::python
