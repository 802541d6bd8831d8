/// The rules that every call obeys, and the running of queued work.
#include "tests/sim/state.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <string_view>
#include <utility>

#include "tests/sim/control.hpp"

namespace sim {
namespace {

struct Bookkeeping {
  int violations = 0;
  int calls_until_failure = 0;
  const char* failed = nullptr;
  const char* always_fails = nullptr;
  std::map<std::string, long, std::less<>> calls;
  std::deque<std::function<void()>> callbacks;
  bool callback_thread_started = false;
  bool (*inside_drop)() noexcept = nullptr;
};

Bookkeeping& books() {
  static auto* const instance = new Bookkeeping;
  return *instance;
}

thread_local const char* current_call = nullptr;
thread_local bool in_callback = false;

void run_callbacks() {
  std::unique_lock lock(state().mutex);
  for (;;) {
    state().changed.wait(lock, [] { return !books().callbacks.empty(); });
    std::function<void()> callback = std::move(books().callbacks.front());
    books().callbacks.pop_front();
    lock.unlock();
    in_callback = true;
    callback();
    in_callback = false;
    lock.lock();
    callback = nullptr;
    pump();
  }
}

/// On a GPU, beside a long kernel or a thread that loads one: see the table in
/// docs/design.md.
bool can_wait(std::string_view name) {
  constexpr std::array<std::string_view, 21> calls{
      "cuEventCreate",        "cuEventDestroy",
      "cuEventRecord",        "cuEventSynchronize",
      "cuGraphExecDestroy",   "cuGraphInstantiateWithFlags",
      "cuGraphLaunch",        "cuGraphUpload",
      "cuKernelGetFunction",  "cuLaunchKernelEx",
      "cuLibraryUnload",      "cuMemAlloc",
      "cuMemAllocManaged",    "cuMemFree",
      "cuMemFreeHost",        "cuMemHostAlloc",
      "cuStreamBeginCapture", "cuStreamCreateWithPriority",
      "cuStreamDestroy",      "cuStreamEndCapture",
      "cuStreamSynchronize"};
  return std::ranges::count(calls, name.substr(0, name.find('_'))) != 0;
}

void break_captures() {
  if (capture_mode() == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& capture : state().captures) {
    const bool mine = capture->thread == std::this_thread::get_id();
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        (mine && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED)) {
      capture->spoilt = true;
      forbid("an unsafe call during a capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
}

/// True if it ran anything.
bool advance(const std::shared_ptr<Stream>& stream) {
  bool ran = false;
  while (state().dead == CUDA_SUCCESS && !stream->in_callback && !stream->ops.empty() &&
         (!stream->ops.front().ready || stream->ops.front().ready())) {
    const Op op = std::move(stream->ops.front());
    stream->ops.pop_front();
    ran = true;
    if (op.run) op.run(*stream);
    if (!op.callback) continue;
    stream->in_callback = true;
    on_callback_thread([stream, callback = op.callback] {
      callback();
      const std::scoped_lock lock(state().mutex);
      stream->in_callback = false;
    });
  }
  return ran;
}

template <class Action>
auto locked(const Action& action) {
  const std::scoped_lock lock(state().mutex);
  return action();
}

}  // namespace

State& state() {
  static auto* const instance = [] {
    // A forked child asks for the counts, so no other thread may have had the lock.
    const auto unlock = [] { state().mutex.unlock(); };
    pthread_atfork([] { state().mutex.lock(); }, unlock, unlock);
    return new State;
  }();
  return *instance;
}

std::vector<CUcontext>& context_stack() {
  // Not a thread_local vector, which would be gone by the time static handles are dropped.
  static auto* const stacks = new std::map<std::thread::id, std::vector<CUcontext>>;
  return (*stacks)[std::this_thread::get_id()];
}

CUstreamCaptureMode& capture_mode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

int current_device() {
  if (context_stack().empty()) forbid("no current context", CUDA_ERROR_INVALID_CONTEXT);
  // The higher bytes tell green contexts apart.
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(context_stack().back()) % 256) - 1;
}

CUgreenCtx current_green() {
  const auto number = reinterpret_cast<std::uintptr_t>(context_stack().back()) / 256;
  return reinterpret_cast<CUgreenCtx>(number);  // NOLINT(performance-no-int-to-ptr)
}

CUcontext context_of(const Stream& stream) {
  const std::uintptr_t green = reinterpret_cast<std::uintptr_t>(stream.green) * 256;
  return reinterpret_cast<CUcontext>(green + stream.device + 1);  // NOLINT(*-no-int-to-ptr)
}

void violation(const std::string& what) {
  ++books().violations;
  std::fprintf(stderr, "simulated driver: %s, in %s\n", what.c_str(),
               current_call != nullptr ? current_call : "queued work");
}

void forbid(const std::string& what, CUresult result) {
  violation(what);
  throw Failure{result};
}

CUresult call(const char* name, unsigned rules, const std::function<void()>& body) {
  const std::scoped_lock lock(state().mutex);
  current_call = name;
  CUresult result = CUDA_SUCCESS;
  try {
    ++books().calls[name];
    if (in_callback) forbid("a CUDA call in a callback", CUDA_ERROR_NOT_PERMITTED);
    if (books().inside_drop != nullptr && books().inside_drop() && can_wait(name)) {
      violation("a drop makes a call that can wait");
    }
    const bool counts = (rules & reliable) == 0 && books().calls_until_failure > 0;
    if (counts) --books().calls_until_failure;
    if (counts && books().calls_until_failure == 0) {
      books().failed = name;
      if ((rules & destroys) != 0) body();
      throw Failure{CUDA_ERROR_UNKNOWN};
    }
    if (books().always_fails != nullptr && std::string_view(books().always_fails) == name) {
      throw Failure{CUDA_ERROR_UNKNOWN};
    }
    if ((rules & context) != 0) current_device();
    if ((rules & (context | on_stream)) != 0 && state().dead != CUDA_SUCCESS) {
      throw Failure{state().dead};
    }
    if ((rules & unsafe) != 0) break_captures();
    body();
  } catch (const Failure& failure) {
    result = failure.result;
  }
  current_call = nullptr;
  return result;
}

void count(const char* name) { ++books().calls[name]; }

Emit emit(Op op) {
  return [op = std::move(op)](std::deque<Op>& ops) { ops.push_back(op); };
}

void pump() {
  for (bool ran = true; ran;) {
    ran = false;
    for (const auto& stream : state().busy) ran |= advance(stream);
    if (state().dead != CUDA_SUCCESS) {
      for (const auto& stream : state().busy) stream->ops.clear();
    }
    std::erase_if(state().busy, [](const auto& stream) { return stream->idle(); });
  }
  state().changed.notify_all();
}

void wait_until(const std::function<bool()>& done) {
  for (pump(); !done() && state().dead == CUDA_SUCCESS; pump()) {
    // A gate is plain memory, which nobody signals.
    state().mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(20));
    state().mutex.lock();
  }
  if (state().dead != CUDA_SUCCESS) throw Failure{state().dead};
}

void on_callback_thread(std::function<void()> function) {
  if (!std::exchange(books().callback_thread_started, true)) std::thread(run_callbacks).detach();
  books().callbacks.push_back(std::move(function));
  state().changed.notify_all();
}

extern "C" const Control simulator_control{
    .take_violations = [] { return locked([] { return std::exchange(books().violations, 0); }); },
    .live_objects =
        [] {
          return locked([] {
            pump();
            return state().streams.objects.size() + state().pools.objects.size() +
                   state().libraries.objects.size() + state().greens.objects.size() +
                   std::ranges::count_if(
                       state().allocations,
                       [](const auto& entry) { return !entry.second->of_graph; }) +
                   live_graph_objects();
          });
        },
    .fail_call =
        [](int nth) {
          return locked([&] {
            books().calls_until_failure = nth;
            return std::exchange(books().failed, nullptr);
          });
        },
    .set_memory_limit = [](std::size_t bytes) { locked([&] { state().memory_limit = bytes; }); },
    .calls = [](const char* name) { return locked([&] { return books().calls[name]; }); },
    .inside = [] { return current_call != nullptr; },
    .watch_drops =
        [](bool (*inside_drop)() noexcept) { locked([&] { books().inside_drop = inside_drop; }); },
    .fail_every = [](const char* name) { locked([&] { books().always_fails = name; }); },
    .slow_graph_copies = [](int time) { locked([&] { state().graph_copy_milliseconds = time; }); }};

}  // namespace sim
