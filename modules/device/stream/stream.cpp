module;
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <variant>

#include "modules/support/empty.hpp"
module tenure.device;

namespace tenure {

using backend::Access;
using Wait = detail::Watcher::Wait;

namespace {

/// The queue itself knows nothing of a failure in host work that the stream has waited for.
void require_success(backend::Stream& stream) {
  const detail::Progress& progress = *detail::progress_of(stream);
  progress.require_success(progress.submitted());
}

}  // namespace

Stream Stream::borrow(const Device& device, void* native) {
  return Stream(
      Access::get(device, "borrow a stream").wrap_stream(native, backend::Ownership::borrowed));
}

Stream Stream::adopt(const Device& device, void* native) {
  return Stream(
      Access::get(device, "adopt a stream").wrap_stream(native, backend::Ownership::adopted));
}

backend::Sink& Stream::sink() const { return Access::get(*this, "enqueue"); }

Device Stream::device() const {
  return Access::handle(static_cast<backend::Stream&>(checked("get a stream's device")).device());
}

Buffer Stream::allocate(std::size_t bytes) const {
  backend::Stream& stream = Access::get(*this, "allocate");
  return stream.device().memory().allocate_on(&stream, bytes);
}

Buffer Stream::allocate(std::size_t bytes, const MemoryResource& from) const {
  return from.allocate_on(&Access::get(*this, "allocate"), bytes);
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
  boost::container::small_vector<Owner*, 16> owners;
  for (const Handle& handle : uses) {
    handle ? owners.push_back(handle.owner()) : detail::report_empty_handle("enqueue");
  }
  sink().submit({.operation = work, .uses = {owners.data(), owners.size()}});
}

void Stream::mark_ready(const Handle& handle) const {
  if (!handle) throw UsageError(support::empty_handle("mark as ready"));
  backend::Stream& stream = Access::get(*this, "mark as ready");
  {
    Work work(stream, *handle.owner());
    if (work.diverted()) return;
    work.commit();
  }
  detail::note_product(stream, *handle.owner());
}

bool Stream::is_capturing() const {
  require_outside_callback("query a stream");
  return Access::get(*this, "query a stream").is_capturing();
}

bool Stream::done() const {
  backend::Stream& stream = Access::get(*this, "query a stream");
  detail::flush(stream);
  const bool ended = detail::wait_for_user(Wait::timeline, &stream, [&] {
    const bool is_done = stream.done();
    require_success(stream);
    return is_done;
  });
  detail::throw_batch_failure(stream);
  return ended;
}

void Stream::synchronize() const {
  backend::Stream& stream = Access::get(*this, "synchronize");
  detail::wait_for_user(Wait::timeline, &stream, [&] {
    stream.synchronize();
    require_success(stream);
    return true;
  });
  detail::throw_batch_failure(stream);
}

}  // namespace tenure
