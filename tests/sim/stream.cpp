/// Streams and events.
#include <algorithm>
#include <atomic>
#include <chrono>

#include "tests/sim/pools.hpp"
#include "tests/sim/state.hpp"

namespace sim {
namespace {

std::shared_ptr<Stream> make_stream(int device, bool blocking) {
  static unsigned long long last_id = 0;
  auto stream = std::make_shared<Stream>();
  stream->id = ++last_id;
  stream->device = device;
  stream->blocking = blocking;
  return stream;
}

void refuse_in_capture(const std::shared_ptr<Capture>& capture) {
  if (!capture || capture->ended) return;
  capture->spoilt = true;
  forbid("a query or wait inside a capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

bool reached(const std::shared_ptr<double>& mark) { return !mark || *mark >= 0; }

void answer_query(const std::function<bool()>& done) {
  pump();
  if (state().dead != CUDA_SUCCESS) throw Failure{state().dead};
  if (!done()) throw Failure{CUDA_ERROR_NOT_READY};
}

}  // namespace

std::shared_ptr<double> mark_end(std::deque<Op>& ops) {
  auto mark = std::make_shared<double>(-1);
  ops.push_back({.run = [mark](Stream&) {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    *mark = std::chrono::duration<double, std::milli>(now).count();
  }});
  return mark;
}

Op await(std::shared_ptr<double> mark) {
  return {.ready = [mark = std::move(mark)] { return reached(mark); }};
}

CUstream create_stream(int device, unsigned flags, int priority) {
  // The lowest free handle, as reuse is what a real driver does.
  auto& streams = state().streams;
  streams.last = 0x1000;
  for (const auto& [handle, stream] : streams.objects) {
    if (reinterpret_cast<std::uintptr_t>(handle) != streams.last + 1) break;
    ++streams.last;
  }
  CUstream created = streams.add(make_stream(device, (flags & CU_STREAM_NON_BLOCKING) == 0));
  streams[created]->priority = std::clamp(priority, -5, 0);
  return created;
}

std::shared_ptr<Stream> stream_of(CUstream handle) {
  // By thread serial rather than id, since a new thread can have a dead one's id.
  static auto* const defaults = new std::map<std::pair<int, int>, std::shared_ptr<Stream>>;
  static int threads = 0;
  thread_local const int serial = ++threads;
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return state().streams[handle];
  }
  auto& stream = (*defaults)[{current_device(), handle == CU_STREAM_PER_THREAD ? serial : 0}];
  if (!stream) stream = make_stream(current_device(), true);
  return stream;
}

void enqueue(CUstream handle, CUgraphNodeType type, const Emit& work, const Facts& facts) {
  const std::shared_ptr<Stream> stream = stream_of(handle);
  if (stream->capture) {
    stream->capture_tail = {add_captured_node(*stream, type, work, facts)};
    return;
  }
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    for (const auto& other : state().busy) {
      if (other->blocking && other != stream) stream->ops.push_back(await(mark_end(other->ops)));
    }
  }
  if (type == CU_GRAPH_NODE_TYPE_MEMSET || type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    stream->last_free = nullptr;
  }
  work(stream->ops);
  state().busy.insert(stream);
}

Emit record_event(CUevent event) {
  return [recorded = state().events[event]](std::deque<Op>& ops) {
    if (!recorded->alive) violation("a graph records a destroyed event");
    recorded->capture = nullptr;
    recorded->reached_at = mark_end(ops);
  };
}

Emit await_event(CUevent event) {
  return [awaited = state().events[event]](std::deque<Op>& ops) {
    if (!awaited->alive) violation("a graph waits for a destroyed event");
    ops.push_back(await(awaited->reached_at));
  };
}

Emit host_call(CUhostFn function, void* data) {
  return emit({.callback = [=] { function(data); }});
}

}  // namespace sim

using namespace sim;

CUresult cuStreamCreateWithPriority(CUstream* created, unsigned flags, int priority) {
  SIM_CALL(context, { *created = create_stream(current_device(), flags, priority); });
}

CUresult cuStreamDestroy(CUstream stream) {
  SIM_CALL(destroys, {
    if (state().streams.remove(stream)->capture) violation("a stream destroyed in a capture");
  });
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  SIM_CALL(context, { *priority = stream_of(stream)->priority; });
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  SIM_CALL(context, { *flags = stream_of(stream)->blocking ? 0 : CU_STREAM_NON_BLOCKING; });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  SIM_CALL(context, {
    refuse_in_capture(stream_of(stream)->capture);
    *id = stream_of(stream)->id;
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* home) {
  SIM_CALL(context, {
    const auto stream = stream_of(handle);
    if (stream->green != nullptr && driver_version() < 13000) {
      throw Failure{CUDA_ERROR_NOT_SUPPORTED};
    }
    *home = context_of(*stream);
  });
}

CUresult cuStreamQuery(CUstream handle) {
  SIM_CALL(context | unsafe, {
    const auto stream = stream_of(handle);
    refuse_in_capture(stream->capture);
    answer_query([&] { return stream->idle(); });
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  SIM_CALL(context | unsafe, {
    refuse_in_capture(stream_of(handle)->capture);
    std::shared_ptr<double> end;
    enqueue(handle, CU_GRAPH_NODE_TYPE_EMPTY, [&](std::deque<Op>& ops) { end = mark_end(ops); });
    note_mark(*stream_of(handle), end);
    wait_until([&] { return reached(end); });
    note_host_wait(end);
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned /*flags*/) {
  SIM_CALL(context, {
    auto* word = reinterpret_cast<std::uint32_t*>(address);  // NOLINT(performance-no-int-to-ptr)
    enqueue(stream, CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            emit({.ready = [word, value] { return std::atomic_ref(*word) >= value; }}));
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  SIM_CALL(context, { enqueue(stream, CU_GRAPH_NODE_TYPE_HOST, host_call(function, data)); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  SIM_CALL(context, {
    *event = state().events.add(std::make_shared<Event>());
    state().events[*event]->lets_sleep = (flags & CU_EVENT_BLOCKING_SYNC) != 0;
  });
}

CUresult cuEventDestroy(CUevent event) {
  SIM_CALL(destroys, {
    const auto removed = state().events.remove(event);
    removed->alive = false;
    if (removed->capture && !removed->capture->ended &&
        removed->capture->thread != std::this_thread::get_id()) {
      violation("an event destroyed beside the thread that is capturing it");
    }
  });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  SIM_CALL(on_stream, {
    if (state().loading) wait_until([] { return !state().loading; });
    const auto stream = stream_of(handle);
    if (stream->capture) {
      state().events[event]->capture = stream->capture;
      state().events[event]->capture_tail = stream->capture_tail;
    } else {
      enqueue(handle, CU_GRAPH_NODE_TYPE_EVENT_RECORD, record_event(event));
      note_mark(*stream, state().events[event]->reached_at);
    }
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  SIM_CALL(context, {
    const auto stream = stream_of(handle);
    const Event& awaited = *state().events[event];
    if (!awaited.capture && !stream->capture) {
      enqueue(handle, CU_GRAPH_NODE_TYPE_WAIT_EVENT, await_event(event));
      return;
    }
    if (!awaited.capture && !awaited.reached_at) return;
    if (!awaited.capture || awaited.capture->ended ||
        (stream->capture && stream->capture != awaited.capture)) {
      if (stream->capture) stream->capture->spoilt = true;
      forbid("a wait across the edge of a capture", CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    stream->capture = awaited.capture;
    for (CUgraphNode node : awaited.capture_tail) {
      if (std::ranges::count(stream->capture_tail, node) == 0) stream->capture_tail.push_back(node);
    }
  });
}

CUresult cuEventQuery(CUevent event) {
  SIM_CALL(context | unsafe, {
    refuse_in_capture(state().events[event]->capture);
    answer_query([&] { return reached(state().events[event]->reached_at); });
  });
}

CUresult cuEventSynchronize(CUevent event) {
  SIM_CALL(context | unsafe, {
    refuse_in_capture(state().events[event]->capture);
    if ((state().context_flags & CU_CTX_SCHED_BLOCKING_SYNC) != 0 &&
        !state().events[event]->lets_sleep && !reached(state().events[event]->reached_at)) {
      violation("a wait spins, though the program has asked that waits sleep");
    }
    const std::shared_ptr<double> mark = state().events[event]->reached_at;
    wait_until([&] { return reached(mark); });
    note_host_wait(mark);
  });
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  SIM_CALL(context, {
    const auto& from = state().events[start]->reached_at;
    const auto& to = state().events[end]->reached_at;
    if (!from || !to) throw Failure{CUDA_ERROR_INVALID_HANDLE};
    *milliseconds = static_cast<float>(*to - *from);
  });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return driver_version() < 12080 ? CUDA_ERROR_NOT_FOUND
                                  : cuEventElapsedTime(milliseconds, start, end);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** tail,
                                const CUgraphEdgeData** edges, std::size_t* count) {
  SIM_CALL(on_stream, {
    const auto stream = stream_of(handle);
    *status = !stream->capture          ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (!stream->capture) return;
    if (id != nullptr) *id = stream->capture->id;
    if (graph != nullptr) *graph = stream->capture->graph;
    if (tail != nullptr) *tail = stream->capture_tail.data();
    if (edges != nullptr) *edges = nullptr;
    if (count != nullptr) *count = stream->capture_tail.size();
  });
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode* nodes,
                                           const CUgraphEdgeData* /*edges*/, std::size_t count,
                                           unsigned /*flags*/) {
  SIM_CALL(context, {
    auto& tail = stream_of(stream)->capture_tail;
    tail.insert(tail.end(), nodes, nodes + count);
  });
}
