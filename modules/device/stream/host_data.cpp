module;
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <list>
#include <mutex>
#include <string>

#include "modules/support/empty.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::detail {
namespace {

/// The host fills one while the copy engine empties another.
constexpr std::size_t chunk_bytes = std::size_t{2} << 20U;
/// For each stream.
constexpr std::size_t most_staged_bytes = std::size_t{32} << 20U;
/// With more than this behind a stream's work, the driver may wait for room.
constexpr std::size_t most_staged_by_driver = std::size_t{1} << 20U;
/// Up to this size, a download through pinned memory is as fast as the driver's own.
constexpr std::size_t largest_staged_download = std::size_t{64} << 10U;

std::size_t bytes_for(DType element, backend::Region memory, const char* operation) {
  if (memory.buffer != nullptr ? !*memory.buffer : !*memory.tensor)
    throw UsageError(support::empty_handle(operation));
  if (memory.buffer != nullptr) return memory.buffer->size();
  const Tensor& tensor = *memory.tensor;
  const bool is_raw = element == element_dtype<std::byte>();
  if (!is_raw && !can_stand_for(element, tensor.dtype())) {
    throw UsageError(text("{}: the host's elements are {}, but the tensor is {}", operation,
                          to_string(element), to_string(tensor)));
  }
  return Layout(tensor.shape(), tensor.dtype()).span_bytes();
}

template <class Byte>
void require_alike(HostBytes<Byte> host, backend::Region memory, const char* operation) {
  const std::size_t bytes = bytes_for(host.element, memory, operation);
  if (std::size_t bits = 0;
      __builtin_mul_overflow(host.count, host.element.storage_bits(), &bits)) {
    throw UsageError(text("{}: {} elements are too many for any memory", operation, host.count));
  }
  if (bytes != host.bytes()) {
    throw UsageError(text("{}: the host has {} bytes, but the {} has {}", operation, host.bytes(),
                          memory.buffer != nullptr ? "buffer" : "tensor", bytes));
  }
  if (host.data == nullptr && bytes != 0)
    throw UsageError(text("{}: the host's address is null", operation));
}

/// Waits, if need be, until so many more bytes fit under `limit`, with those that the stream has
/// staged.
void make_room(backend::Stream& stream, std::size_t bytes, std::size_t limit) {
  Staging& staging = state_of(stream).staging;
  const auto& timeline = progress_of(stream);
  for (;;) {
    std::unique_lock lock(staging.mutex);
    for (; !staging.chunks.empty() && timeline->passed(staging.chunks.front().tick);
         staging.chunks.pop_front()) {
      staging.bytes -= staging.chunks.front().bytes;
    }
    if (staging.bytes + bytes <= limit) return;
    const Tick oldest = staging.chunks.front().tick;
    lock.unlock();
    await({timeline, oldest});
    collect();
  }
}

/// They count until the stream's work so far has finished.
void count_staged(backend::Stream& stream, std::size_t bytes) {
  Staging& staging = state_of(stream).staging;
  const std::scoped_lock lock(staging.mutex);
  staging.chunks.push_back({progress_of(stream)->submitted(), bytes});
  staging.bytes += bytes;
}

void upload_chunks(const Stream& stream, const Buffer& to, const std::byte* from) {
  backend::Stream& queue = backend::Access::get(stream, "upload");
  // A graph keeps what was staged, and uploads it at each replay.
  const bool captured = queue.is_capturing();
  for (std::size_t done = 0; done < to.size(); done += chunk_bytes) {
    const std::size_t bytes = std::min(chunk_bytes, to.size() - done);
    if (!captured) make_room(queue, bytes, most_staged_bytes);
    const Buffer stage = queue.device().pinned_memory().allocate(bytes);
    std::memcpy(stage.data(), from + done, bytes);
    stream.copy(to.subbuffer(done, bytes), stage);
    if (!captured) count_staged(queue, bytes);
  }
}

/// The driver's own download would need a wait before it, which makes a small one a third slower.
void download_staged(const Stream& stream, HostBytes<void> to, backend::Region from) {
  backend::Stream& queue = backend::Access::get(stream, "download");
  const Buffer stage = queue.device().pinned_memory().allocate(to.bytes());
  flush(queue);  // So that the copy is no part of a batch's replay.
  stream.copy(stage, from);
  {
    const DeferralScope only_waits;
    queue.synchronize();
  }
  wait_until_unused(stage);  // It tells the race check, and throws for an interrupted collective.
  throw_batch_failure(queue);
  std::memcpy(to.data, stage.data(), to.bytes());
}

}  // namespace

bool waits_in_driver(const backend::Copy& copy) noexcept {
  return copy.blocks || (copy.reads_at_once && copy.bytes > most_staged_by_driver);
}

void make_room_in_driver(backend::Sink& sink, std::size_t bytes) {
  auto* stream = dynamic_cast<backend::Stream*>(&sink);
  if (stream == nullptr || (may_be_diverted(*stream) && stream->is_capturing())) return;
  make_room(*stream, bytes, most_staged_by_driver);
  // The copy ends soon after the work before it, which must have a fence of its own.
  count_staged(*stream, bytes);
  expect_waiters(*stream);
}

void upload(const Stream& stream, backend::Region to, HostBytes<const void> from) {
  require_outside_callback("upload");
  require_alike(from, to, "upload");
  const auto* source = static_cast<const std::byte*>(from.data);
  if (to.buffer != nullptr) return upload_chunks(stream, *to.buffer, source);
  const Tensor& tensor = *to.tensor;
  if (tensor.is_contiguous() && tensor.dtype().storage_bits() % 8 == 0) {
    const MemoryOptions memory{.place = tensor.place(), .read_only = tensor.is_read_only()};
    return upload_chunks(stream, {tensor, tensor.data(), from.bytes(), memory}, source);
  }
  const Buffer packed = stream.allocate(from.bytes());
  upload_chunks(stream, packed, source);
  stream.copy(tensor, packed);
}

void download(const Stream& stream, HostBytes<void> to, backend::Region from) {
  require_alike(to, from, "download");
  if (stream.is_capturing()) {
    throw UsageError(
        "download: the stream is being captured, so nothing runs; copy to pinned memory instead");
  }
  const Place source = from.buffer != nullptr ? from.buffer->place() : from.tensor->place();
  if (to.bytes() != 0 && to.bytes() <= largest_staged_download && source.space == Space::cuda &&
      source == stream.device().place()) {
    return download_staged(stream, to, from);
  }
  // The driver stages this itself. No memory is stated, since none waits to be released.
  const Buffer target(own(0), to.data, to.bytes(), {});
  stream.copy(target, from);
  wait_until_unused(target);
  throw_batch_failure(backend::Access::get(stream, "download"));
}

std::size_t count_as(DType element, backend::Region memory) {
  const std::size_t bytes = bytes_for(element, memory, "download");
  const auto size = static_cast<std::size_t>(element.storage_bits() / 8);
  if (bytes % size == 0) return bytes / size;
  throw UsageError(
      text("download: {} bytes are not a whole number of {}-byte values", bytes, size));
}

}  // namespace tenure::detail
