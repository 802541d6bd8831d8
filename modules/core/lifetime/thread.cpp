/// What each thread is in the middle of.
module;
#include <pthread.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure.core;

import :release;

namespace tenure {
namespace {

constinit thread_local detail::ThreadState thread_state;

std::uint8_t generation = 0;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++generation; });

[[noreturn]] void refuse(const char* operation, const char* where) {
  throw UsageError(text("{}: not allowed inside {}", operation, where));
}

}  // namespace

detail::ThreadState& detail::this_thread() noexcept { return thread_state; }

std::uint8_t detail::process_generation() noexcept { return generation; }

bool detail::inside_drop() noexcept { return thread_state.settling && !thread_state.collecting; }

bool detail::is_called_back() noexcept {
  return thread_state.settling || thread_state.callbacks != 0;
}

bool detail::defers_releases() noexcept { return thread_state.deferrals > 0; }

bool detail::inside_enqueue() noexcept { return thread_state.enqueuing; }

void detail::settle_dropped(ThreadState& thread) noexcept {
  thread.settling = true;
  Disposal::settle_deferred(thread);
  thread.settling = false;
}

void require_outside_callback(const char* operation) {
  if (thread_state.callbacks == 0) return;
  refuse(operation, "a host call, where no driver may be used; do it on another thread");
}

void detail::require_free_thread(const char* operation) {
  require_outside_callback(operation);
  if (thread_state.enqueuing) refuse(operation, "another enqueue; do it before or after");
}

detail::EnqueueScope::EnqueueScope() {
  require_free_thread("enqueue");
  thread_state.enqueuing = true;
}

detail::EnqueueScope::~EnqueueScope() { thread_state.enqueuing = false; }

CallbackScope::CallbackScope() noexcept { ++thread_state.callbacks; }
CallbackScope::~CallbackScope() { --thread_state.callbacks; }

void* into_callback_data(std::vector<Handle> handles) {
  return new std::vector<Handle>(std::move(handles));
}

void drop_in_callback(void* data) noexcept {
  const CallbackScope callback;
  delete static_cast<std::vector<Handle>*>(data);
}

}  // namespace tenure
