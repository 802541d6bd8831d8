/// Errors, handles, devices, streams and events.
module;
#include <pthread.h>
#include <tenure/tenure.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <span>
#include <string_view>
#include <tenure/cu/library_support.hpp>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/text.hpp"
module tenure.c;

import :object;
import :pointer_table;

namespace tenure {
namespace c {
namespace {

/// A thread's latest failure. It holds the exception, because copying the message could fail.
struct Failure {
  std::exception_ptr exception;
  const char* message = "";
  int code = 0;
};

/// The key clears a thread's failure when the thread ends. A `thread_local` destructor would also
/// run at `exit`, before the `atexit` handlers, which may still ask for the message.
pthread_key_t failure_key() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    pthread_key_create(&made, [](void* failure) { *static_cast<Failure*>(failure) = {}; });
    return made;
  }();
  return key;
}

Failure& latest_failure() noexcept {
  thread_local union Room {
    Room() : failure() {}
    ~Room() {}
    Failure failure;
  } room;
  pthread_setspecific(failure_key(), &room.failure);
  return room.failure;
}

/// Runs `action` on a stream or an event.
template <class Action>
void with_subject(const tenure_object* subject, const Action& action) {
  if (const auto* stream = get_if<Stream>(subject)) return action(*stream);
  if (const auto* event = get_if<Event>(subject)) return action(*event);
  refuse_kind(subject, "subject", "a stream or an event");
}

int code_of(const std::exception& error) noexcept {
  const auto* device = dynamic_cast<const DeviceError*>(&error);
  return device != nullptr ? device->code() : 0;
}

tenure_status status_of(const std::exception& error) noexcept {
  if (dynamic_cast<const DeviceError*>(&error) != nullptr) return TENURE_DEVICE_ERROR;
  if (dynamic_cast<const UsageError*>(&error) != nullptr) return TENURE_USAGE_ERROR;
  if (dynamic_cast<const Unavailable*>(&error) != nullptr) return TENURE_UNAVAILABLE;
  if (dynamic_cast<const CompileError*>(&error) != nullptr) return TENURE_COMPILE_ERROR;
  const bool is_memory = dynamic_cast<const OutOfMemory*>(&error) != nullptr ||
                         dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return is_memory ? TENURE_OUT_OF_MEMORY : TENURE_ERROR;
}

constinit thread_local std::size_t shares = 0;

}  // namespace

tenure_status fail() noexcept {
  Failure& latest = latest_failure();
  latest = {.exception = std::current_exception(), .message = "an unknown exception"};
  try {
    throw;
  } catch (const std::exception& error) {
    latest.message = error.what();
    latest.code = code_of(error);
    return status_of(error);
  } catch (...) {
    return TENURE_ERROR;
  }
}

const char* kind_name(std::size_t index) noexcept {
  static constexpr std::array<const char*, std::variant_size_v<tenure_object::Value>> names{
      "a plain owner", "a device",  "a stream",      "an event", "a buffer",
      "a tensor",      "code",      "a kernel",      "a graph",  "an executable",
      "a batch",       "a capture", "an owned value"};
  return names[index];
}

void refuse_null(const char* parameter) {
  throw UsageError(text("call Tenure from C: {} is null", parameter));
}

void refuse_kind(const tenure_object* handle, const char* parameter, const char* wanted) {
  throw UsageError(text("call Tenure from C: '{}' is {}, but must be {}", parameter,
                        handle != nullptr ? kind_name(handle->value.index()) : "null", wanted));
}

void require_size(const void* options, std::size_t size, std::size_t known) {
  constexpr std::size_t largest = 4096;
  if (size < known || size > largest) {
    throw UsageError(
        text("call Tenure from C: the struct's size is {}; set it to its sizeof, {}", size, known));
  }
  const std::span newer(static_cast<const char*>(options) + known, size - known);
  if (std::ranges::any_of(newer, [](char byte) { return byte != 0; })) {
    throw Unavailable(
        "call Tenure from C: an option is set that this version of the library lacks; leave it "
        "zero, or update Tenure");
  }
}

const Handle& any(const tenure_object* handle, const char* parameter) {
  const auto as_handle = []<class T>(const T& value) -> const Handle* {
    if constexpr (std::derived_from<T, Handle>) return &value;
    return nullptr;
  };
  const Handle* found = handle != nullptr ? std::visit(as_handle, handle->value) : nullptr;
  if (found == nullptr) refuse_kind(handle, parameter, "something that can be kept alive");
  return *found;
}

Handle any_or_none(const tenure_object* handle, const char* parameter) {
  return handle != nullptr ? any(handle, parameter) : Handle();
}

}  // namespace c

template <Crosses T>
tenure_object* to_c(T handle) {
  if (!handle) throw UsageError(support::empty_handle("make a C handle"));
  return c::wrap(std::move(handle));
}

template <Crosses T>
T from_c(const tenure_object* handle) {
  if constexpr (std::same_as<T, Handle>) {
    return c::any(handle, "handle");
  } else {
    return c::get<T>(handle, "handle");
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TENURE_CROSSES(T)          \
  template tenure_object* to_c(T); \
  template T from_c<T>(const tenure_object*)
// NOLINTEND(bugprone-macro-parentheses)
TENURE_CROSSES(Handle);
TENURE_CROSSES(Device);
TENURE_CROSSES(Stream);
TENURE_CROSSES(Event);
TENURE_CROSSES(Buffer);
TENURE_CROSSES(Tensor);
TENURE_CROSSES(Code);
TENURE_CROSSES(Kernel);
TENURE_CROSSES(Graph);
TENURE_CROSSES(Executable);

}  // namespace tenure

std::string_view tenure::version() noexcept { return TENURE_PROJECT_VERSION; }

using namespace tenure;
using namespace tenure::c;

extern "C" {

const char* tenure_version() { return TENURE_PROJECT_VERSION; }

const char* tenure_error_message() { return c::latest_failure().message; }
int tenure_error_code() { return c::latest_failure().code; }

tenure_status tenure_set_error_handler(tenure_error_handler handler, void* context,
                                       void (*release)(void*)) {
  return guarded([&] {
    const std::shared_ptr<void> held(context, [release](void* owned) {
      if (release != nullptr) release(owned);
    });
    if (handler == nullptr) return (void)set_error_handler({});
    set_error_handler([handler, held](const std::exception& error) {
      handler(held.get(), status_of(error), error.what(), code_of(error));
    });
  });
}

tenure_handle tenure_share(tenure_handle handle) {
  ++c::shares;
  if (handle != nullptr && !handle->is_permanent) ++handle->count;
  return handle;
}

size_t tenure_count_shares() { return c::shares; }

void tenure_drop(tenure_handle handle) {
  if (handle != nullptr && !handle->is_permanent && --handle->count == 0) delete handle;
}

tenure_status tenure_own(void* value, void (*release)(void*), tenure_handle when_idle,
                         tenure_handle* owner) {
  if (owner != nullptr) *owner = nullptr;
  return guarded([&] {
    // The value is taken over first, so that a failure releases it before the error is recorded.
    std::shared_ptr<void> held(value, [release](void* owned) {
      if (release != nullptr) release(owned);
    });
    OwnOptions options;
    if (when_idle != nullptr) {
      static const Kind stalls("stalling", {.release = Release::when_idle});
      options = {.kind = stalls, .keeps_alive = get<Device>(when_idle, "when_idle")};
    }
    const OwnedValue made = own(std::move(held), std::move(options));
    given(owner, "the result");
    *owner = wrap(made);
  });
}

tenure_status tenure_owned_value(tenure_handle owner, void** value) {
  return guarded([&] { *given(value, "the result") = get<OwnedValue>(owner, "owner")->get(); });
}

tenure_status tenure_keep_alive(tenure_handle handle, tenure_handle other) {
  return guarded([&] { any(handle, "handle").keep_alive(any(other, "other")); });
}

tenure_status tenure_group(const tenure_handle* members, size_t count, tenure_handle* group) {
  return produce(group, [&] {
    std::vector<Handle> all;
    for (std::size_t i = 0; i < count; ++i)
      all.push_back(any(given(members, "members")[i], "members"));
    return Handle(Group(std::move(all)));
  });
}

tenure_status tenure_set_label(tenure_handle handle, const char* label) {
  return guarded([&] { any(handle, "handle").set_label(given(label, "label")); });
}

tenure_status tenure_native(tenure_handle handle, void** native) {
  return guarded([&] {
    given(native, "native");
    const auto* buffer = get_if<Buffer>(handle);
    const auto* tensor = get_if<Tensor>(handle);
    *native = buffer != nullptr   ? buffer->data()
              : tensor != nullptr ? tensor->data()
                                  : any(handle, "handle").native();
  });
}

tenure_status tenure_device_cuda(int ordinal, tenure_handle* device) {
  return produce(device, [&] { return Device::cuda(ordinal); });
}

tenure_status tenure_device_host(tenure_handle* device) {
  return produce(device, [] { return Device::host(); });
}

tenure_status tenure_cuda_count(int* count) {
  return guarded([&] { *given(count, "count") = Device::cuda_count(); });
}

tenure_status tenure_place_of(tenure_handle handle, tenure_place* place) {
  const auto find = [handle] {
    if (const auto* device = get_if<Device>(handle)) return device->place();
    if (const auto* stream = get_if<Stream>(handle)) return stream->device().place();
    return region(handle, "handle").span("get a place").place();
  };
  return guarded([&] {
    const Place found = find();
    *given(place, "place") = {static_cast<std::int32_t>(found.space), found.ordinal};
  });
}

tenure_status tenure_stream_create(tenure_handle device, const tenure_stream_options* options,
                                   tenure_handle* stream) {
  return produce(stream, [&] {
    const tenure_stream_options chosen = read(options);
    return get<Device>(device, "device")
        .create_stream({.priority = chosen.priority, .ordered = chosen.ordered != 0});
  });
}

tenure_status tenure_stream_borrow(tenure_handle device, void* native, tenure_handle* stream) {
  return produce(stream, [&] { return Stream::borrow(get<Device>(device, "device"), native); });
}

tenure_status tenure_record(tenure_handle stream, const tenure_event_options* options,
                            tenure_handle* event) {
  return produce(event, [&] {
    return get<Stream>(stream, "stream").record({.timed = read(options).timed != 0});
  });
}

tenure_status tenure_event_since(tenure_handle event, tenure_handle start, double* seconds) {
  return guarded([&] {
    *given(seconds, "seconds") =
        get<Event>(event, "event").since(get<Event>(start, "start")).count();
  });
}

tenure_status tenure_wait(tenure_handle stream, tenure_handle subject) {
  return guarded([&] {
    with_subject(subject, [&](const auto& other) { get<Stream>(stream, "stream").wait(other); });
  });
}

tenure_status tenure_done(tenure_handle subject, bool* done) {
  return guarded([&] {
    with_subject(subject, [&](const auto& which) { *given(done, "done") = which.done(); });
  });
}

tenure_status tenure_synchronize(tenure_handle subject) {
  return guarded([&] { with_subject(subject, [](const auto& which) { which.synchronize(); }); });
}

tenure_status tenure_synchronize_all() {
  return guarded([] { synchronize(); });
}

bool tenure_check_races(bool on) {
  const bool was_on = check_races(on);
  if (!on) PointerTable::end_quarantine();
  return was_on;
}
}
