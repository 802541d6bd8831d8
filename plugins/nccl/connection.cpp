#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "modules/support/backoff.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
// This header comes last, because it imports a module.
#include "plugins/nccl/connection.hpp"

namespace tenure::nccl {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// The connections whose threads are running.
class Connection::Threads {
 public:
  static void add(Connection& connection) {
    // NCCL has registered its own exit handlers by now, so this handler runs before them.
    [[maybe_unused]] static const int registered = std::atexit(end_all);
    static constinit DestroyAtSynchronize observer;
    observer.install();
    const std::scoped_lock lock(all().mutex_);
    all().running_.try_emplace(&connection);
  }

  static void remove(Connection& connection) noexcept {
    const std::scoped_lock lock(all().mutex_);
    all().running_.erase(&connection);
    all().changed_.notify_all();
  }

  static void destroy_closed() {
    std::unique_lock lock(all().mutex_);
    for (auto& [connection, deadline] : all().running_) {
      if (!deadline && connection->request_destroy()) deadline = Clock::now() + patience;
    }
    // A connection that has ended is no longer listed, so its deadline no longer counts.
    const auto latest = [] {
      Clock::time_point found;
      for (const auto& entry : all().running_) {
        found = std::max(found, entry.second.value_or(found));
      }
      return found;
    };
    while (Clock::now() < latest()) all().changed_.wait_until(lock, latest());
  }

 private:
  /// Destroys the closed connections in `tenure::synchronize`, since that is safe only while the
  /// user waits for all work. An observer can never be removed, so the plugin is never unmapped.
  class DestroyAtSynchronize final : public detail::Observer {
    bool waiting(Wait what, Owner* /*subject*/, const std::function<bool()>& wait) override {
      const bool ended = wait();
      if (what == Wait::everything) destroy_closed();
      return ended;
    }
  };

  /// How long a caller waits for a destroy. A destroy can wait for ranks that still hold the
  /// communicator, and those may be waiting for this rank.
  static constexpr auto patience = 5s;

  static Threads& all() { return support::per_process<Threads>(); }

  /// Destroys all the connections at exit. NCCL may still be sending the data of a collective that
  /// has finished here, and its runtime is about to be torn down.
  static void end_all() {
    {
      const std::scoped_lock lock(all().mutex_);
      for (const auto& entry : all().running_) entry.first->close();
    }
    destroy_closed();
  }

  detail::Mutex<detail::Lock::communicators> mutex_;
  std::condition_variable_any changed_;
  /// Each connection, with the deadline for its destroy once that has been requested.
  std::map<Connection*, std::optional<Clock::time_point>> running_;
};

struct Connection::Family {
  /// Returns a family for a new communicator, or null if NCCL will not share its resources with its
  /// splits.
  static std::shared_ptr<Family> start() {
    // NCCL reads the variable once, and by now has also set it from its configuration files.
    static std::atomic<bool> shares{false};
    const std::string value = support::environment("NCCL_COMM_SPLIT_SHARE_RESOURCES");
    if (std::strtol(value.c_str(), nullptr, 0) != 0) shares = true;
    return shares ? std::make_shared<Family>() : nullptr;
  }

  detail::Mutex<detail::Lock::communicator_family> mutex;
  /// The connections that are not closed.
  std::vector<Ref<Connection>> members;
  /// The cause that the other members fail with, once one has failed.
  std::optional<std::string> cause;
};

Connection::Connection(Kind kind, Handle holds, CUcontext its_context, ncclComm* native,
                       std::optional<Seconds> limit, bool is_blocking,
                       std::shared_ptr<Family> family)
    : Owner(kind, std::move(holds)),
      context(its_context),
      comm(native),
      timeout(limit),
      blocks(is_blocking),
      family_(std::move(family)) {
  if (timeout || family_) allow_edge_changes();  // For `witness_of`.
}

Ref<Connection> Connection::own(Kind kind, Handle holds, CUcontext context, ncclComm* made,
                                Seconds timeout, bool is_blocking, const Connection* parent) {
  cuda::Undo abort([&] { library().ncclCommAbort(made); });
  Ref<Connection> connection =
      make_owner<Connection>(kind, std::move(holds), context, made, timeout, is_blocking,
                             parent != nullptr ? parent->family_ : Family::start());
  cuda::Undo remove([&] {
    connection->close();
    Threads::remove(*connection);
  });
  connection->join_family();
  Threads::add(*connection);
  std::thread([connection] { connection->run(); }).detach();
  remove.dismiss();
  abort.dismiss();
  return connection;
}

Ref<Connection> Connection::borrow(Kind kind, Handle holds, CUcontext context, ncclComm* native) {
  Ref<Connection> connection = make_owner<Connection>(kind, std::move(holds), context, native,
                                                      std::nullopt, false, Family::start());
  connection->join_family();
  return connection;
}

void Connection::destroy_closed() { Threads::destroy_closed(); }

void Connection::join_family() {
  if (!family_) return;
  const std::scoped_lock lock(family_->mutex);
  family_->members.push_back(Ref<Connection>::share(*this));
  if (family_->cause) fail_alone(*family_->cause, CUDA_ERROR_UNKNOWN);
}

Connection::Call::Call(Connection& connection)
    : connection_(connection), lock_(connection.call_mutex_) {
  // The count rises before the check, so either the watching thread sees the call, or the call sees
  // the failure.
  ++connection.calls_;
  if (!connection.failed_) return;
  ++connection.calls_;
  connection.require_working();
}

void Connection::finish(ncclResult_t result, const char* operation) {
  // A borrowed communicator may be non-blocking, and then its work is not on the stream yet.
  for (support::Backoff backoff; result == ncclInProgress && !failed_; backoff.pause()) {
    library().check(library().ncclCommGetAsyncError(comm, &result), operation);
  }
  // NCCL rejects an invalid argument before it does anything. After any other error the
  // communicator is unusable.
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
  if (!family_) return fail_alone(cause, code);
  const std::scoped_lock lock(family_->mutex);
  fail_alone(cause, code);
  if (family_->cause) return;
  family_->cause = text(
      "NCCL_COMM_SPLIT_SHARE_RESOURCES is set, so it shares resources with one that has failed "
      "({})",
      cause);
  for (const Ref<Connection>& member : family_->members) {
    member->fail_alone(*family_->cause, CUDA_ERROR_UNKNOWN);
  }
}

void Connection::fail_alone(const std::string& cause, CUresult code) {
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
  if (family_) {
    const std::scoped_lock lock(family_->mutex);
    std::erase_if(family_->members, [this](const auto& member) { return member.get() == this; });
  }
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool Connection::request_destroy() noexcept {
  const std::scoped_lock lock(mutex_);
  destroy_requested_ = closed_;
  changed_.notify_all();
  return closed_;
}

void Connection::run() noexcept {
  cuda::release_quietly([this] {
    if (timeout) watch(*timeout);
  });
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return destroy_requested_ || failed_; });
  }
  cuda::release_quietly([this] { end(); });
  Threads::remove(*this);
}

/// Times the unfinished work that reaches the connection, which the stamps of its dependents show.
/// So a call pays nothing for the watch, and replays are covered too. This thread records no fence
/// itself, since a kernel's load could hold that up behind the very collective that is stuck.
void Connection::watch(Seconds limit) {
  // The oldest work that has not been seen to finish, and the call that was last seen.
  detail::Points awaited;
  Clock::time_point awaited_since;
  std::uint64_t call = 0;
  Clock::time_point call_since;
  const auto is_over = [this] { return closed_ || failed_; };
  const auto period =
      std::chrono::ceil<Clock::duration>(std::clamp<Seconds>(limit / 8, 1ms, 100ms));
  // `now` stands still while the process is suspended, since no work can be seen to finish then.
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
  // For a non-blocking communicator the query also frees a finished call's record, with no lock.
  std::unique_lock lock(call_mutex_, std::defer_lock);
  if (!blocks && !lock.try_lock()) return ncclSuccess;
  ncclResult_t state = ncclSuccess;
  const bool answered = library().ncclCommGetAsyncError(comm, &state) == ncclSuccess;
  return answered && state != ncclInProgress ? state : ncclSuccess;
}

void Connection::end() {
  const bool had_failed = failed_;
  // Users see this message only at exit. Before then, a closed connection has no handle left.
  fail_alone("the process is exiting", CUDA_ERROR_DEINITIALIZED);
  // A call that is inside NCCL gets a second to return. If it does not, it may itself be waiting
  // for the dead rank.
  support::wait_within(1s, [this] { return calls_ % 2 == 0; });
  const cuda::RelaxedScope scope(context);
  if (had_failed) {
    // The abort lets the work of the whole family end, since the members share NCCL's abort flag.
    // So every member's failure is announced first.
    announce_failure();
    for (const Ref<Connection>& relative : relatives()) relative->announce_failure();
  } else if (calls_ % 2 == 0 && finishes_soon()) {
    return library().check(library().ncclCommDestroy(comm), "end a communicator");
  }
  abort();
}

void Connection::abort() {
  constexpr const char* operation = "abort a communicator";
  const Library& api = library();
  // No later call reaches NCCL, since the connection has failed.
  const auto await_call = [this] { const std::scoped_lock lock(call_mutex_); };
  if (calls_ % 2 == 0) return api.check(api.ncclCommAbort(comm), operation);
  // Inside a group, the abort ends the stuck call but frees nothing until the group ends. So the
  // group ends only once the call has returned.
  if (api.has_group_abort()) {
    api.check(api.ncclGroupStart(), operation);
    const ncclResult_t result = api.ncclCommAbort(comm);
    await_call();
    api.check(api.ncclGroupEnd(), operation);
    return api.check(result, operation);
  }
  cuda::release_quietly([this] {
    const std::scoped_lock lock(mutex_);
    if (!failure_) return;
    throw DeviceError(text("{}. A call is still inside NCCL, and stays until NCCL gives up; only "
                           "NCCL 2.22 or later can end such a call safely",
                           failure_->what()),
                      failure_->code());
  });
  await_call();
  api.check(api.ncclCommAbort(comm), operation);
}

std::vector<Ref<Connection>> Connection::relatives() const {
  if (!family_) return {};
  const std::scoped_lock lock(family_->mutex);
  return family_->members;
}

bool Connection::finishes_soon() {
  detail::Points work = detail::unfinished_work_on(*this);
  return support::wait_within(2s, [&] {
    detail::remove_finished(work);
    return work.empty();
  });
}

void Connection::announce_failure() try { require_working(); } catch (const DeviceError& error) {
  const bool is_news = error.code() != aborted;
  std::unique_lock lock(interruption_mutex_);
  if (interruption_) return;
  const bool cut_short = interruption_.emplace(*this, error, is_news && captured_).cut_work_short();
  lock.unlock();
  // The error handler is told too, for programs that wait through another library.
  if (cut_short && is_news) report_current_exception();
}

}  // namespace tenure::nccl
