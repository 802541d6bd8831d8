/// How the race check finds raw calls on a stream that has a pending run. Raw work overtakes the
/// run's commands, and a raw wait misses them. No driver call tells whether other code has used a
/// stream. So, with the check on, the queue is kept in a relaxed capture while a run is pending.
/// That capture is called the watch. Tenure's own fences, waits and allocations interrupt it.
module;
#include <atomic>
#include <mutex>
#include <string>

#include "modules/support/text.hpp"
module tenure.device;

import :ordering;

namespace tenure::backend {
namespace {

constinit std::atomic<bool> watches_exposed_streams{true};

}  // namespace

void Batcher::watch_only_private_streams() noexcept { watches_exposed_streams = false; }

void Batcher::start_watching() noexcept {
  if (!watches_exposed_streams && detail::Track::of(stream_).exposed()) return;
  const Stream::CaptureLock lock = stream_.lock_capture();
  if (!recorder_.load()->begin_watch(stream_.queue())) return;
  watching_ = true;
  try {
    (void)stream_.capture_info();  // Lets a borrower of the queue find this stream.
  } catch (...) {
    stop_watching();
  }
}

void Batcher::stop_watching() noexcept {
  if (!watching_) return;
  const Intrusion seen = recorder_.load()->end_watch(stream_.queue());
  watching_ = false;
  if (seen != Intrusion::none) intrusion_ = seen;
}

void Batcher::Unwatched::interrupt() noexcept {
  const Stream::CaptureLock lock = batcher_.stream_.lock_capture();
  batcher_.stop_watching();
  interrupted_ = true;
}

void Batcher::report_intrusion() {
  const Intrusion seen = intrusion_.exchange(Intrusion::none);
  if (seen == Intrusion::none) return;
  const std::string label = detail::label_of(stream_);
  const std::string message = text(
      "while a batch held commands back on stream {}, {}",
      label.empty() ? std::to_string(stream_.number()) : "'" + label + "'",
      seen == Intrusion::work
          ? "other code put work on the stream, which overtook them; give that work to invoke or "
            "enqueue"
          : "other code waited for the stream or the device, as cudaDeviceSynchronize does. Such a "
            "wait misses those commands, and the check makes it fail; wait through Tenure");
  detail::deliver({{.places = message, .message = message}});
}

}  // namespace tenure::backend
