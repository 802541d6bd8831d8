module;
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

constinit ServiceLookup cuda_batches("batch.cuda");

/// The recorders of all streams. The mutex keeps a listed recorder's destructor from going on.
struct Recorders {
  detail::Mutex<detail::Lock::batch_recorders> mutex;
  std::unordered_set<BatchRecorder*> all;
};

Recorders& recorders() { return support::per_process<Recorders>(); }

/// Empty without the graph plugin, and then a batch's commands go to the driver directly.
Ref<BatchRecorder> create_recorder(Device& device) try {
  return cuda_batches.get<Batches>()->create_recorder(device.gpu("begin a batch"));
} catch (const Unavailable&) {
  return {};
}

}  // namespace

void BatchRecorder::list() {
  const std::scoped_lock lock(recorders().mutex);
  recorders().all.insert(this);
}

void BatchRecorder::unlist() noexcept {
  const std::scoped_lock lock(recorders().mutex);
  recorders().all.erase(this);
}

void BatchRecorder::forget_everywhere(std::uint64_t code) noexcept {
  const std::scoped_lock lock(recorders().mutex);
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): any order will do.
  for (BatchRecorder* recorder : recorders().all) recorder->forget(code);
}

bool Batcher::open(bool exclusive) {
  if (!stream_.traits().can_batch) return false;
  const bool is_first = recorder_ == nullptr;
  Ref<BatchRecorder> created = is_first ? create_recorder(stream_.device()) : Ref<BatchRecorder>();
  if (is_first && !created) return false;
  if (created) stream_.inherit_readiness(*created);
  const std::scoped_lock lock(mutex_);
  if (!recorder_handle_) {
    recorder_ = created.get();
    recorder_handle_ = std::move(created);
  }
  if (depth_ != 0 && thread_ != std::this_thread::get_id()) return false;
  thread_ = std::this_thread::get_id();
  if (depth_++ == 0) ++batches_;
  if (exclusive) ++exclusive_depth_;
  return true;
}

void Batcher::close(bool exclusive) {
  {
    const std::scoped_lock lock(mutex_);
    const bool shared_again = exclusive && --exclusive_depth_ == 0;
    if (--depth_ != 0 && !shared_again) return;
    if (depth_ == 0) thread_ = std::thread::id();
  }
  // Any enqueue flushes, and queues the frees that were waiting for that.
  (void)Work(stream_, std::span<Owner* const>());
  hold({}, 0);
  throw_any_failure();
}

bool Batcher::may_take(const Command& command) const noexcept {
  // What only retains needs no place on the queue, so it joins the run from any thread.
  if (command.as<Nothing>() != nullptr) return true;
  if (thread_ != std::this_thread::get_id()) return false;
  // No node can copy between two GPUs that cannot reach each other.
  if (const auto* copy = command.as<Copy>()) return copy->to_device == nullptr;
  return command.as<Launch>() != nullptr || command.as<Fill>() != nullptr;
}

bool Batcher::add(Work& work, const Command& command) {
  assert(holds(detail::Lock::timeline));
  if (command.as<Nothing>() != nullptr) return true;
  // Asked under the lock, since another thread may close the batch or expose the stream.
  if (thread_ == std::this_thread::get_id() && pauses_ == 0 &&
      (exclusive_depth_ != 0 || !detail::Track::of(stream_).exposed())) {
    Barrier barrier(stream_.needs_barrier_, command);
    if (recorder_.load()->add(command, barrier.needed())) {
      barrier.placed();
      work.add_to(*this);
      ++run_length_;
      return true;
    }
  }
  count({.direct = 1});
  work.flush();
  return false;
}

void Batcher::flush() noexcept {
  run_length_ = 0;
  bool failed = false;
  count(recorder_.load()->flush(stream_.queue(), batches_, [&](const Command& command) {
    try {
      stream_.issue(command, {.barrier = failed});
    } catch (...) {
      note_failure();
      // The command that failed may have been the barrier.
      stream_.needs_barrier_ = failed = true;
    }
  }));
}

void Batcher::count(const BatchStatistics& more) noexcept {
  const std::scoped_lock lock(mutex_);
  statistics_.replayed += more.replayed;
  statistics_.patched += more.patched;
  statistics_.direct += more.direct;
  statistics_.built += more.built;
  if (run_length_ != 0) return;
  flushed_ = held_.size();
  held_bytes_ = 0;
}

void Batcher::note_failure() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = std::current_exception();
}

void Batcher::throw_failure() {
  if (thread_ == std::this_thread::get_id()) throw_any_failure();
}

void Batcher::throw_any_failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool Batcher::hold(Handle handle, std::size_t bytes) {
  // A device takes longer to touch this much than a host to launch a run directly.
  constexpr std::size_t most_bytes = std::size_t{64} << 20U;
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  const bool pending = detail::Track::of(stream_).has_pending_batch();
  held_.erase(held_.begin(),
              pending ? held_.begin() + static_cast<std::ptrdiff_t>(flushed_) : held_.end());
  flushed_ = 0;
  held_bytes_ = pending ? held_bytes_ + bytes : 0;
  if (handle && pending) held_.push_back(std::move(handle));
  return held_bytes_ > most_bytes;
}

void Batcher::release_held() {
  try {
    detail::Track::of(stream_).lock_and_flush();
  } catch (...) {
    note_failure();
  }
  hold({}, 0);
}

BatchStatistics Batcher::statistics() const {
  const std::scoped_lock lock(mutex_);
  return statistics_;
}

}  // namespace tenure::backend
