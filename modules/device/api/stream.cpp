/// Streams, batches, and copies of the host's own data.
module;
#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <utility>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

using backend::Handles;
using Wait = detail::Observer::Wait;

namespace {

/// Throws if host work that the stream has waited for has failed, which the native stream cannot
/// know.
void require_success(backend::Stream& stream) {
  const detail::Progress& progress = *detail::progress_of(stream);
  progress.require_success(progress.submitted());
}

}  // namespace

backend::Stream& Handles::get(const tenure::Stream& stream, const char* operation) {
  auto& named = static_cast<Stream&>(stream.checked(operation));
  return named.traits().varies_by_thread ? named.for_this_thread() : named;
}

Stream Handles::wrap(Ref<Stream> stream) noexcept { return tenure::Stream(std::move(stream)); }

void backend::call(Sink& sink, std::function<void()> function, const Handle& retain) {
  if (!function) throw UsageError("host call: the function is empty; pass one that can be called");
  const Ref<HostCall> call = HostCall::create(sink, std::move(function));
  const std::array accesses{untouched(*call), Access{retain.owner()}};
  forget_versions(std::span(accesses).subspan(1, retain ? 1 : 0));
  sink.submit({Call{call.get()}, std::span(accesses).first(retain ? 2 : 1)});
}

void backend::retain(Sink& sink, const Handle& handle) {
  if (!handle) detail::report_empty_handle("retain");
  const Access access{handle.owner(), {.mode = detail::Mode::none}};
  sink.submit({Nothing{}, {&access, handle ? 1U : 0U}});
}

Stream Stream::borrow(const Device& device, void* native) {
  return Stream(
      Handles::gpu(device, "borrow a stream").wrap_stream(native, backend::Ownership::borrowed));
}

Stream Stream::adopt(const Device& device, void* native) {
  return Stream(
      Handles::gpu(device, "adopt a stream").wrap_stream(native, backend::Ownership::adopted));
}

backend::Sink& Stream::sink() const { return Handles::get(*this, "enqueue"); }

Device Stream::device() const {
  return Handles::wrap(static_cast<backend::Stream&>(checked("get a stream's device")).device());
}

Buffer Stream::allocate(std::size_t bytes) const {
  backend::Stream& stream = Handles::get(*this, "allocate");
  return detail::allocate(stream.device().memory(), &stream, bytes);
}

Buffer Stream::allocate(std::size_t bytes, const MemoryResource& from) const {
  backend::Stream& stream = Handles::get(*this, "allocate");
  return detail::allocate(from.allocator("allocate"), &stream, bytes);
}

Tensor Stream::empty(Dims shape, DType dtype) const {
  Layout layout(std::move(shape), dtype);
  const std::size_t bytes = layout.span_bytes();
  return allocate(bytes).view(std::move(layout));
}

Tensor Stream::contiguous(const Tensor& tensor) const {
  if (!tensor) throw UsageError(support::empty_handle("make a tensor contiguous"));
  if (tensor.is_contiguous()) return tensor;
  Tensor packed = empty(tensor.shape(), tensor.dtype());
  copy(packed, tensor);
  return packed;
}

Event Stream::record(EventOptions options) const {
  Event event = device().create_event(options);
  record(event);
  return event;
}

void Stream::wait(const Stream& other) const { wait(other.record()); }

void Stream::enqueue_foreign(std::span<const Handle> uses, backend::Foreign work) const {
  boost::container::small_vector<backend::Access, 16> accesses;
  for (const Handle& handle : uses) {
    handle ? accesses.push_back({handle.owner()}) : detail::report_empty_handle("enqueue");
  }
  backend::forget_versions({accesses.data(), accesses.size()});
  sink().submit({work, {accesses.data(), accesses.size()}});
}

void Stream::mark_ready(const Handle& handle) const {
  if (!handle) throw UsageError(support::empty_handle("mark as ready"));
  backend::Stream& stream = Handles::get(*this, "mark as ready");
  {
    Work work(stream, *handle.owner());
    if (work.capturing()) return;
    work.commit();
  }
  stream.note_product(*handle.owner());
}

bool Stream::is_capturing() const {
  require_outside_callback("query a stream");
  return Handles::get(*this, "query a stream").is_capturing();
}

bool Stream::done() const {
  backend::Stream& stream = Handles::get(*this, "query a stream");
  detail::Track::of(stream).lock_and_flush();
  const bool ended = detail::wait_for_user(Wait::timeline, &stream, [&] {
    const bool is_done = stream.done();
    require_success(stream);
    return is_done;
  });
  stream.batcher().throw_failure();
  return ended;
}

void Stream::synchronize() const {
  backend::Stream& stream = Handles::get(*this, "synchronize");
  detail::wait_for_user(Wait::timeline, &stream, [&] {
    stream.synchronize();
    require_success(stream);
    return true;
  });
  stream.batcher().throw_failure();
}

Batch::Batch(const Stream& stream, BatchOptions options)
    : stream_(Ref<backend::Stream>::share(backend::Handles::get(stream, "begin a batch"))),
      options_(options) {
  require_outside_callback("begin a batch");
  joined_ = stream_->batcher().open(options);
}

Batch::~Batch() {
  try {
    if (stream_) end();
  } catch (...) {
    report_current_exception();
  }
}

void Batch::end() {
  if (!stream_) throw UsageError("end a batch: the batch has already ended; call end only once");
  const Ref<backend::Stream> stream = std::exchange(stream_, {});
  const detail::Traced range = std::move(range_);
  if (joined_) stream->batcher().close(options_);
}

BatchStatistics Stream::batch_statistics() const {
  return Handles::get(*this, "get batch statistics").batcher().statistics();
}

}  // namespace tenure

namespace tenure::detail {
namespace {

/// The host fills one chunk while the copy engine empties another.
constexpr std::size_t chunk_bytes = std::size_t{2} << 20U;
/// The most pinned memory that one stream's unfinished uploads may hold.
constexpr std::size_t most_staged_bytes = std::size_t{32} << 20U;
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

void upload_chunks(const Stream& stream, const Buffer& to, const std::byte* from) {
  backend::Stream& queue = backend::Handles::get(stream, "upload");
  // A graph keeps what was staged, and uploads it at each replay.
  const bool captured = queue.is_capturing();
  for (std::size_t done = 0; done < to.size(); done += chunk_bytes) {
    const std::size_t bytes = std::min(chunk_bytes, to.size() - done);
    if (!captured) queue.make_room_to_stage(bytes, most_staged_bytes);
    const Buffer stage = allocate(queue.device().pinned_memory(), nullptr, bytes);
    std::memcpy(stage.data(), from + done, bytes);
    stream.copy(to.subbuffer(done, bytes), stage);
    if (!captured) queue.count_staged(bytes);
  }
}

/// Downloads a small amount through pinned memory. A copy straight to ordinary host memory must
/// first wait for the stream, and that extra wait is a large part of a small download.
void download_staged(const Stream& stream, HostBytes<void> to, backend::Region from) {
  backend::Stream& queue = backend::Handles::get(stream, "download");
  const Buffer stage = allocate(queue.device().pinned_memory(), nullptr, to.bytes());
  Track::of(queue).lock_and_flush();  // Keeps the copy out of a batch's replay.
  stream.copy(stage, from);
  {
    const DeferralScope only_waits;
    queue.synchronize();
  }
  wait_until_unused(stage);  // Tells the race check, and throws for an interrupted collective.
  queue.batcher().throw_failure();
  std::memcpy(to.data, stage.data(), to.bytes());
}

}  // namespace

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
  // The driver stages this copy itself. The owner is a placeholder, since the caller owns the
  // memory.
  const Buffer target(own(0), to.data, to.bytes(), {});
  stream.copy(target, from);
  wait_until_unused(target);
  backend::Handles::get(stream, "download").batcher().throw_failure();
}

std::size_t count_as(DType element, backend::Region memory) {
  const std::size_t bytes = bytes_for(element, memory, "download");
  const auto size = static_cast<std::size_t>(element.storage_bits() / 8);
  if (bytes % size == 0) return bytes / size;
  throw UsageError(
      text("download: {} bytes are not a whole number of {}-byte values", bytes, size));
}

}  // namespace tenure::detail
