/// Commands other than launches, and batches and captures.
module;
#include <tenure/tenure.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "modules/support/text.hpp"
module tenure.c;

import :object;

using namespace tenure;
using namespace tenure::c;

namespace {

/// Calls `work` without holding the stream's lock, so that `work` can use Tenure.
void lend(tenure_handle stream, void (*work)(void*, void*), void* context, tenure_handle retain,
          bool exposes) {
  const auto& queue = get<Stream>(stream, "stream");
  const auto call = given(work, "work");
  const Group uses{any_or_none(retain, "retain")};
  if (exposes) (void)queue.native();
  void* native = nullptr;
  // This enqueue makes the stream wait until `uses` are ready. The second one retains them.
  queue.enqueue({uses}, [&](void* lent) { native = lent; });
  const backend::Batcher::Pause pause(backend::Handles::get(queue, "lend a stream").batcher());
  call(context, native);
  queue.enqueue({uses}, [](void*) {});
}

DType element_of(tenure_dtype element) {
  return element.bits != 0 ? c::from_c(element) : detail::element_dtype<std::byte>();
}

template <class Scope>
Scope& scope_of(tenure_handle handle, const char* parameter) {
  return const_cast<Scope&>(get<Scope>(handle, parameter));
}

}  // namespace

extern "C" {

tenure_status tenure_copy(tenure_handle stream, tenure_handle to, tenure_handle from) {
  return guarded(
      [&] { get<Stream>(stream, "stream").copy(region(to, "to"), region(from, "from")); });
}

tenure_status tenure_fill(tenure_handle stream, tenure_handle to, const void* value, size_t bytes,
                          tenure_dtype dtype) {
  return guarded([&] {
    const auto& queue = get<Stream>(stream, "stream");
    if (value == nullptr) return queue.zero(region(to, "to"));
    const DType type = c::from_c(dtype);
    if (type.bits != 0 && bytes != (type.storage_bits() + 7U) / 8) {
      throw UsageError(text("fill: the value has {} bytes, which is not the size of one {}", bytes,
                            to_string(type)));
    }
    queue.fill_bytes(region(to, "to"), {static_cast<const std::byte*>(value), bytes}, type);
  });
}

tenure_status tenure_copy_from_host(tenure_handle stream, tenure_handle to, const void* from,
                                    size_t count, tenure_dtype element) {
  return guarded([&] {
    detail::upload(get<Stream>(stream, "stream"), region(to, "to"),
                   {from, count, element_of(element)});
  });
}

tenure_status tenure_copy_to_host(tenure_handle stream, void* to, size_t count,
                                  tenure_dtype element, tenure_handle from) {
  return guarded([&] {
    detail::download(get<Stream>(stream, "stream"), {to, count, element_of(element)},
                     region(from, "from"));
  });
}

tenure_status tenure_call(tenure_handle stream, void (*function)(void*), void* context,
                          tenure_handle retain) {
  return guarded([&] {
    get<Stream>(stream, "stream")
        .call([call = given(function, "function"), context] { call(context); },
              {.retain = any_or_none(retain, "retain")});
  });
}

tenure_status tenure_enqueue(tenure_handle stream, void (*work)(void*, void*), void* context,
                             tenure_handle retain) {
  return guarded([&] {
    const auto& queue = get<Stream>(stream, "stream");
    const auto run = [call = given(work, "work"), context](void* native) { call(context, native); };
    retain != nullptr ? queue.enqueue({any(retain, "retain")}, run) : queue.enqueue({}, run);
  });
}

tenure_status tenure_lend(tenure_handle stream, void (*work)(void*, void*), void* context,
                          tenure_handle retain) {
  return guarded([&] { lend(stream, work, context, retain, true); });
}

tenure_status tenure_lend_briefly(tenure_handle stream, void (*work)(void*, void*), void* context,
                                  tenure_handle retain) {
  return guarded([&] { lend(stream, work, context, retain, false); });
}

tenure_status tenure_retain(tenure_handle stream, tenure_handle handle) {
  return guarded([&] { get<Stream>(stream, "stream").retain(any(handle, "handle")); });
}

tenure_status tenure_batch_begin(tenure_handle stream, const tenure_batch_options* options,
                                 tenure_handle* batch) {
  return produce(batch, [&] {
    const tenure_batch_options chosen = read(options, offsetof(tenure_batch_options, parallel));
    return Batch(get<Stream>(stream, "stream"),
                 {.exclusive = chosen.exclusive != 0, .parallel = chosen.parallel != 0});
  });
}

tenure_status tenure_batch_end(tenure_handle batch) {
  return guarded([&] { scope_of<Batch>(batch, "batch").end(); });
}

tenure_status tenure_stream_batch_statistics(tenure_handle stream,
                                             tenure_batch_statistics* statistics) {
  return guarded([&] {
    const std::size_t size = given(statistics, "statistics")->struct_size;
    if (size < sizeof *statistics) require_size(statistics, size, sizeof *statistics);
    const BatchStatistics all = get<Stream>(stream, "stream").batch_statistics();
    const DirectCauses& why = all.why_direct;
    *statistics = {size,
                   all.replayed,
                   all.patched,
                   all.direct,
                   all.built,
                   all.captured,
                   {why.exposed_stream, why.short_run, why.new_run, why.enqueued, why.not_captured,
                    why.unsuitable, why.batching_off}};
  });
}

tenure_status tenure_capture_begin(tenure_handle stream, const tenure_capture_options* options,
                                   tenure_handle* capture) {
  return produce(capture, [&] {
    return Capture(get<Stream>(stream, "stream"),
                   {.reuse_memory = read(options).reuse_memory != 0});
  });
}

tenure_status tenure_capture_end(tenure_handle capture, tenure_handle* graph) {
  return produce(graph, [&] { return scope_of<Capture>(capture, "capture").end(); });
}

tenure_status tenure_instantiate(tenure_handle graph, tenure_handle* executable) {
  return produce(executable, [&] { return get<Graph>(graph, "graph").instantiate(); });
}

tenure_status tenure_launch_executable(tenure_handle stream, tenure_handle executable) {
  return guarded(
      [&] { get<Stream>(stream, "stream").launch(get<Executable>(executable, "executable")); });
}
}
