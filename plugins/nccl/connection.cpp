#include <algorithm>
#include <cstdlib>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "modules/support/backoff.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
// Last, because it imports.
#include "plugins/nccl/connection.hpp"

namespace tenure::nccl {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

namespace {

/// The connections whose threads are running. At exit those are given a moment to end: NCCL may
/// still be sending what a finished collective left it, and its runtime is about to be torn down.
class Watchdogs {
 public:
  static void add(Connection& connection) {
    // After NCCL has registered its own handlers, so this one runs first.
    [[maybe_unused]] static const int registered = std::atexit(end_all);
    const std::scoped_lock lock(all().mutex_);
    all().running_.insert(&connection);
  }

  static void remove(Connection& connection) noexcept {
    const std::scoped_lock lock(all().mutex_);
    all().running_.erase(&connection);
    all().changed_.notify_all();
  }

 private:
  static Watchdogs& all() { return support::per_process<Watchdogs>(); }

  static void end_all() {
    std::unique_lock lock(all().mutex_);
    for (Connection* connection : all().running_) connection->close();
    all().changed_.wait_for(lock, 5s, [] { return all().running_.empty(); });
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<Connection*> running_;
};

}  // namespace

Connection::Connection(Kind kind, Handle holds, CUcontext its_context, ncclComm* native,
                       std::optional<Seconds> limit, bool is_blocking)
    : Owner(kind, std::move(holds)),
      context(its_context),
      comm(native),
      timeout(limit),
      blocks(is_blocking) {
  if (timeout) allow_edge_changes();  // For `witness_of`.
}

Ref<Connection> Connection::own(Kind kind, Handle holds, CUcontext context, ncclComm* made,
                                Seconds timeout, bool is_blocking) {
  cuda::Undo abort([&] { library().ncclCommAbort(made); });
  Ref<Connection> connection =
      make_owner<Connection>(kind, std::move(holds), context, made, timeout, is_blocking);
  Watchdogs::add(*connection);
  cuda::Undo remove([&] { Watchdogs::remove(*connection); });
  std::thread([connection] { connection->run(); }).detach();
  remove.dismiss();
  abort.dismiss();
  return connection;
}

Connection::Call::Call(Connection& connection)
    : connection_(connection), lock_(connection.call_mutex_) {
  // In this order: either the thread sees the call, or the call sees the failure.
  ++connection.calls_;
  if (!connection.failed_) return;
  ++connection.calls_;
  connection.require_working();
}

void Connection::finish(ncclResult_t result, const char* operation) {
  // Another library's may be non-blocking, and then its work is not on the stream yet.
  for (support::Backoff backoff; result == ncclInProgress && !failed_; backoff.pause()) {
    library().check(library().ncclCommGetAsyncError(comm, &result), operation);
  }
  // NCCL has refused these before it has done anything. After any other error it is of no more use.
  if (timeout && result != ncclSuccess && result != ncclInvalidArgument) {
    fail(library().describe(result), CUDA_ERROR_UNKNOWN);
  }
  require_working();
  library().check(result, operation);
}

void Connection::await_start() {
  const Call calling(*this);
  finish(ncclInProgress, "start a communicator");
}

void Connection::require_working() const {
  if (!failed_) return;
  const std::scoped_lock lock(mutex_);
  if (failure_) throw DeviceError(*failure_);
}

void Connection::fail(const std::string& cause, CUresult code) {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  failure_.emplace(text("a communicator has failed: {}. What its unfinished collectives wrote is "
                        "undefined; start a new one to go on",
                        cause),
                   code);
  failed_ = true;
  changed_.notify_all();
}

void Connection::close() noexcept {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

void Connection::run() noexcept {
  cuda::release_quietly([this] {
    if (timeout) watch(*timeout);
  });
  cuda::release_quietly([this] { end(); });
  Watchdogs::remove(*this);
}

void Connection::watch(Seconds limit) {
  // The oldest work that has not been seen to finish, and the call that was last seen.
  detail::Points awaited;
  Clock::time_point awaited_since;
  std::uint64_t call = 0;
  Clock::time_point call_since;
  const auto is_over = [this] { return closed_ || failed_; };
  const auto period =
      std::chrono::ceil<Clock::duration>(std::clamp<Seconds>(limit / 8, 1ms, 100ms));
  // A clock that stands still while the process is suspended, and so sees no work finish.
  Clock::time_point now;
  for (Clock::time_point woken = Clock::now();;) {
    if (std::unique_lock lock(mutex_); changed_.wait_for(lock, period, is_over)) return;
    const Clock::time_point before = std::exchange(woken, Clock::now());
    now += std::min(woken - before, 2 * period);
    detail::remove_finished(awaited);
    if (awaited.empty()) {
      awaited = detail::unfinished_work_on(*this);
      awaited_since = now;
    }
    if (const std::uint64_t latest = calls_; latest != call || call % 2 == 0) {
      call = latest;
      call_since = now;
    }
    // Over a network NCCL notices a dead rank. Within a machine it only goes on waiting.
    if (const ncclResult_t state = ask_for_error(); state != ncclSuccess) {
      fail(library().describe(state), CUDA_ERROR_UNKNOWN);
    } else if (now - std::min(awaited_since, call_since) > limit) {
      fail(text("its work has not finished within the timeout of {} seconds, so a rank has died, "
                "or has not made the same calls",
                limit.count()),
           CUDA_ERROR_TIMEOUT);
    }
  }
}

ncclResult_t Connection::ask_for_error() {
  // Of a non-blocking one, the question also frees a finished call's record, with no lock.
  std::unique_lock lock(call_mutex_, std::defer_lock);
  if (!blocks && !lock.try_lock()) return ncclSuccess;
  ncclResult_t state = ncclSuccess;
  const bool answered = library().ncclCommGetAsyncError(comm, &state) == ncclSuccess;
  return answered && state != ncclInProgress ? state : ncclSuccess;
}

void Connection::end() {
  const bool had_failed = failed_;
  fail("the process is exiting", CUDA_ERROR_DEINITIALIZED);  // Otherwise nobody is left to see it.
  // A call that has begun is let out first, unless it is itself what waits for the dead rank.
  for (const auto until = Clock::now() + 1s; calls_ % 2 != 0 && Clock::now() < until;) {
    std::this_thread::sleep_for(1ms);
  }
  const cuda::RelaxedScope scope(context);
  if (had_failed) {
    announce_failure();  // Before the abort, which lets the work end.
  } else if (calls_ % 2 == 0 && finishes_soon()) {
    return library().check(library().ncclCommDestroy(comm), "end a communicator");
  }
  library().check(library().ncclCommAbort(comm), "abort a communicator");
}

bool Connection::finishes_soon() {
  detail::Points work = detail::unfinished_work_on(*this);
  for (const auto until = Clock::now() + 2s; !work.empty() && Clock::now() < until;) {
    std::this_thread::sleep_for(1ms);
    detail::remove_finished(work);
  }
  return work.empty();
}

void Connection::announce_failure() try { require_working(); } catch (const DeviceError& error) {
  const bool is_news = error.code() != aborted;
  // The handler is for whoever waits by other means.
  if (interruption_.emplace(*this, error, is_news && captured_).cut_work_short() && is_news) {
    report_current_exception();
  }
}

}  // namespace tenure::nccl
