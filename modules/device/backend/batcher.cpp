module;
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/device/backend/run_cutter.hpp"
#include "modules/device/order/run_dependencies.hpp"
#include "modules/support/per_process.hpp"
module tenure.device;

import :ordering;

namespace tenure::backend {
namespace {

constinit ServiceLookup cuda_batches("batch.cuda");

/// The recorders of all streams. A recorder's destructor takes the mutex, so a listed recorder
/// stays valid while the mutex is held.
struct Recorders {
  detail::Mutex<detail::Lock::batch_recorders> mutex;
  std::unordered_set<BatchRecorder*> all;
};

Recorders& recorders() { return support::per_process<Recorders>(); }

/// Returns an empty handle without the graph plugin. A batch's commands then go straight to the
/// driver.
Ref<BatchRecorder> create_recorder(Device& device) try {
  return cuda_batches.get<Batches>()->create_recorder(device.gpu("begin a batch"));
} catch (const Unavailable&) {
  return {};
}

/// A number that identifies the command's kernel, function or type, for the `RunCutter`. Zero if
/// the command cannot join a run.
std::uintptr_t name_of(const Command& command) noexcept {
  if (const auto* launch = command.as<Launch>())
    return reinterpret_cast<std::uintptr_t>(launch->kernel->description().function);
  if (const auto* work = command.as<Foreign>())
    return work->invocation != nullptr && work->invocation->captured ? work->invocation->function
                                                                     : 0;
  // No node can copy between two GPUs that cannot reach each other.
  if (const auto* copy = command.as<Copy>()) return copy->to_device == nullptr ? 1 : 0;
  return command.as<Fill>() != nullptr ? 2 : 0;
}

void add_to(BatchStatistics& sum, const BatchStatistics& more) noexcept {
  sum.replayed += more.replayed;
  sum.patched += more.patched;
  sum.direct += more.direct;
  sum.built += more.built;
  sum.captured += more.captured;
  sum.why_direct.short_run += more.why_direct.short_run;
  sum.why_direct.new_run += more.why_direct.new_run;
  sum.why_direct.not_captured += more.why_direct.not_captured;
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

struct Batcher::Plan {
  static_assert(detail::RunCutter::longest == longest_run);

  detail::RunCutter cutter;
  order::RunDependencies dependencies;
  /// The number of the outermost batch that the cutter last saw.
  std::uint64_t batch = 0;
};

Batcher::Batcher(Stream& stream) noexcept : stream_(stream) {}
Batcher::~Batcher() = default;

bool Batcher::open(BatchOptions options) {
  const bool needs_recorder = recorder_ == nullptr && stream_.traits().can_batch;
  Ref<BatchRecorder> created =
      needs_recorder ? create_recorder(stream_.device()) : Ref<BatchRecorder>();
  if (created) stream_.inherit_readiness(*created);
  const std::scoped_lock lock(mutex_);
  if (created && !recorder_handle_) {
    recorder_ = created.get();
    recorder_handle_ = std::move(created);
  }
  if (depth_ != 0 && thread_ != std::this_thread::get_id()) return false;
  thread_ = std::this_thread::get_id();
  if (depth_++ == 0) ++batches_;
  if (options.exclusive) ++exclusive_depth_;
  if (options.parallel) ++parallel_depth_;
  return true;
}

void Batcher::close(BatchOptions options) {
  {
    const std::scoped_lock lock(mutex_);
    if (options.parallel) --parallel_depth_;
    const bool shared_again = options.exclusive && --exclusive_depth_ == 0;
    if (--depth_ != 0 && !shared_again) return;
    if (depth_ == 0) thread_ = std::thread::id();
  }
  if (recorder_ == nullptr) return;
  // Constructing a `Work` flushes the run, and queues the frees that were waiting for the flush.
  if (const Work work(stream_, std::span<Owner* const>()); !work.capturing()) {
    try {
      queue_legacy_wait();
    } catch (...) {
      note_failure();
    }
  }
  hold({}, 0);
  throw_any_failure();
}

bool Batcher::keeps_commands() const noexcept {
  return thread_ == std::this_thread::get_id() && recorder_ != nullptr && pauses_ == 0 &&
         (exclusive_depth_ != 0 || !detail::Track::of(stream_).exposed());
}

bool Batcher::follow_legacy_stream() {
  // The wait cannot be put off if the race check must see it, or if a graph must repeat it at each
  // replay.
  if (detail::checking || !keeps_commands() || detail::Track::of(stream_).may_be_capturing())
    return false;
  owes_legacy_wait_ = true;
  return true;
}

void Batcher::queue_legacy_wait() {
  assert(holds(detail::Lock::timeline));
  if (!owes_legacy_wait_.exchange(false)) return;
  try {
    stream_.wait_for_legacy_stream();
  } catch (...) {
    owes_legacy_wait_ = true;
    throw;
  }
}

CallOutcome Batcher::capture(Invocation& invocation, const Command& command) {
  const auto mark = [&] { stream_.submit({Foreign::mark(), command.accesses}); };
  const CallOutcome outcome = recorder_.load()->capture(invocation, *command.as<Foreign>(), mark);
  if (outcome == CallOutcome::captured) count({.captured = 1});
  if (outcome == CallOutcome::no_work) {
    count({.direct = 1, .why_direct = {.not_captured = 1}});
    mark();  // The work may have gone straight to the stream.
  }
  return outcome;
}

std::uintptr_t Batcher::name_in_run(const Command& command) const noexcept {
  // A command that only retains owners queues nothing, so it may join the run from any thread.
  if (command.as<Nothing>() != nullptr) return 1;
  return thread_ == std::this_thread::get_id() ? name_of(command) : 0;
}

bool Batcher::ends_run(std::uintptr_t name) noexcept {
  return plan_ && plan_->cutter.cuts_before(name);
}

bool Batcher::add(Work& work, const Command& command, std::uintptr_t name) {
  assert(holds(detail::Lock::timeline));
  if (command.as<Nothing>() != nullptr) {
    if (!detail::Track::of(stream_).has_pending_batch()) queue_legacy_wait();
    return true;
  }
  // `keeps_commands` is asked under the timeline's lock, since another thread may close the batch
  // or expose the stream.
  if (name != 0 && keeps_commands() && record(command, name)) {
    detail::WorkSteps::add_to(work, *this);
    if (detail::checking && !watching_) start_watching();
    return true;
  }
  count_direct(command);
  detail::WorkSteps::flush(work);
  queue_legacy_wait();
  return false;
}

/// Gives the command to the recorder, with the earlier commands that it must follow. Returns false
/// if the command cannot be a graph node.
bool Batcher::record(const Command& command, std::uintptr_t name) {
  if (!plan_) plan_ = std::make_unique<Plan>();
  if (const std::uint64_t batch = batches_; std::exchange(plan_->batch, batch) != batch)
    plan_->cutter.begin_batch();
  const std::size_t position = plan_->cutter.length();
  const bool parallel = parallel_depth_ != 0;
  const CommandSet after =
      parallel && !has_hidden_accesses(command)
          ? plan_->dependencies.add(position, detail::Footprint(command, false).spans())
          : plan_->dependencies.add_serial(position);
  // In a parallel run a programmatic launch could overlap other kernels than the previous one, so
  // each launch there gets a barrier.
  Barrier barrier(stream_.needs_barrier_, command);
  if (!recorder_.load()->add(command, after, barrier.needed() || parallel)) {
    plan_->dependencies.clear();
    return false;
  }
  // A captured call is launched as a graph even if its run is not replayed, so it also serves as a
  // barrier.
  barrier.placed();
  plan_->cutter.add(name);
  if (parallel && reusable_through_ == detail::any_tick)
    reusable_through_ = detail::progress_of(stream_)->submitted();
  return true;
}

/// A flush happens inside other calls, so it never throws. The first error is kept for the next
/// wait or the end of the batch.
void Batcher::flush() noexcept {
  plan_->cutter.end_run();
  plan_->dependencies.clear();
  detail::publish(reusable_through_, detail::any_tick);
  if (watching_) {
    const Stream::CaptureLock lock = stream_.lock_capture();
    stop_watching();
  }
  bool failed = false;
  const auto attempt = [&](const auto& issue) {
    try {
      issue();
    } catch (...) {
      note_failure();
      // The command that failed may have been the barrier.
      stream_.needs_barrier_ = failed = true;
    }
  };
  const auto issue = [&](const Command& command) {
    attempt([&] { stream_.issue_behind_last(command, failed, false); });
  };
  attempt([&] { queue_legacy_wait(); });
  const BatchStatistics run = recorder_.load()->flush(stream_.queue(), batches_, std::cref(issue));
  attempt([&] { stream_.end_overlap(false); });

  const std::scoped_lock lock(mutex_);
  add_to(statistics_, run);
  flushed_ = held_.size();
  held_bytes_ = 0;
}

void Batcher::count(const BatchStatistics& more) noexcept {
  const std::scoped_lock lock(mutex_);
  add_to(statistics_, more);
}

/// Counts a command that does not join the run.
void Batcher::count_direct(const Command& command) noexcept {
  const auto* work = command.as<Foreign>();
  const bool is_counted = work != nullptr
                              ? !work->is_mark() && (pauses_ == 0 || work->invocation != nullptr)
                              : command.as<Copy>() != nullptr || name_of(command) != 0;
  if (!is_counted || thread_ != std::this_thread::get_id()) return;
  const std::scoped_lock lock(mutex_);
  DirectCauses& why = statistics_.why_direct;
  ++statistics_.direct;
  ++(recorder_ == nullptr                             ? why.batching_off
     : work != nullptr && work->invocation == nullptr ? why.enqueued
     : !keeps_commands()                              ? why.exposed_stream
     : work != nullptr                                ? why.not_captured
                                                      : why.unsuitable);
}

void Batcher::note_failure() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = std::current_exception();
}

void Batcher::throw_failure() {
  if (thread_ == std::this_thread::get_id()) throw_any_failure();
}

void Batcher::throw_any_failure() {
  if (intrusion_ != Intrusion::none) report_intrusion();
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool Batcher::hold(Handle handle, std::size_t bytes) {
  // Past this size an early flush is cheap: the device takes longer to touch so much memory than
  // the host takes to launch a run command by command.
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
