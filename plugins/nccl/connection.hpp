/// The lifetime of an NCCL communicator. Include this header last, because it imports a module.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "plugins/nccl/library.hpp"

import tenure_cuda.driver;

namespace tenure::nccl {

/// One `ncclComm_t`, and the thread that destroys or aborts it. Either call can wait for other
/// ranks, and for every graph that has captured the communicator, so no other thread makes them.
/// Until then, the thread watches for a dead rank.
///
/// Tenure creates blocking communicators, because a non-blocking one starts a thread for every
/// call.
class Connection final : public Owner {
 public:
  using Seconds = std::chrono::duration<double>;
  /// The error code of a failure that `Communicator::abort` has caused.
  static constexpr CUresult aborted = CUDA_ERROR_ILLEGAL_STATE;

  /// A communicator and its splits, if NCCL has them share resources. They then share an abort.
  struct Family;

  /// Takes ownership of `made`, even if this throws. `holds` must keep the plugin and the device
  /// alive. `parent` is the connection that `made` was split from, if any.
  static Ref<Connection> own(Kind kind, Handle holds, CUcontext context, ncclComm* made,
                             Seconds timeout, bool is_blocking, const Connection* parent = nullptr);
  /// Wraps another library's communicator, which is never watched, aborted or destroyed.
  static Ref<Connection> borrow(Kind kind, Handle holds, CUcontext context, ncclComm* native);
  /// Only `own` and `borrow` call this, through `make_owner`.
  Connection(Kind kind, Handle holds, CUcontext its_context, ncclComm* native,
             std::optional<Seconds> limit, bool is_blocking, std::shared_ptr<Family> family);

  /// Destroys the closed connections, and waits up to 5 seconds for that. NCCL frees memory on
  /// threads of its own, which spoils any global-mode capture. So a destroy runs only while the
  /// user waits for it: in `tenure::synchronize`, in a start, and at exit.
  static void destroy_closed();

  /// A group holds the mutexes of several connections at once. The lock levels allow that only for
  /// recursive mutexes.
  using CallMutex = detail::Mutex<detail::Lock::collective, std::recursive_mutex>;

  /// Marks a call into NCCL, which allows one call at a time on a communicator. The constructor
  /// throws if the connection has failed.
  class Call {
   public:
    explicit Call(Connection& connection);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { ++connection_.calls_; }

   private:
    Connection& connection_;
    std::scoped_lock<CallMutex> lock_;
  };

  /// Waits for what NCCL has left in progress, and throws if the call has failed. Use it within a
  /// `Call`.
  void finish(ncclResult_t result, const char* operation);

  /// Waits until the communicator has started. A non-blocking one answers no query before that.
  void await_start();

  /// Records that a graph has captured the communicator. Tenure cannot see that graph's raw
  /// replays, so a failure must be reported even if no work is known to be unfinished.
  void note_capture() noexcept { captured_ = true; }

  void require_working() const;
  /// Marks the connection and its family as failed, which makes their threads abort them. Only the
  /// first cause is kept.
  void fail(const std::string& cause, CUresult code);
  /// Says that no work uses the communicator any more, so `destroy_closed` may destroy it.
  void close() noexcept;

  [[nodiscard]] Handle held() const noexcept { return Handle::share(*origin()); }

  CUcontext const context;
  ncclComm* const comm;
  const std::optional<Seconds> timeout;
  /// Whether the communicator is known to be a blocking one.
  const bool blocks;
  /// Where a split puts its result, which NCCL may do on a thread of its own.
  ncclComm* child = nullptr;

 private:
  class Threads;

  void join_family();
  [[nodiscard]] std::vector<Ref<Connection>> relatives() const;
  void fail_alone(const std::string& cause, CUresult code);
  /// Asks the thread to destroy the communicator. Does nothing, and returns false, unless the
  /// connection is closed.
  bool request_destroy() noexcept;

  void run() noexcept;
  /// Returns once the connection has failed or is closed.
  void watch(Seconds limit);
  /// Returns NCCL's asynchronous error, or success if there is none or NCCL cannot be asked just
  /// now.
  ncclResult_t ask_for_error();
  void end();
  /// Ends the communicator's work and calls, and frees it once no call is inside NCCL.
  void abort();
  /// Waits up to 2 seconds for the connection's work, and returns whether it finished. A closed
  /// connection can have work only at exit.
  [[nodiscard]] bool finishes_soon();
  /// Makes the user's next waits throw, if the abort will cut work short. This is needed because an
  /// aborted kernel ends as if it had succeeded. Only the first call has an effect.
  void announce_failure();

  /// Null unless resources are shared.
  const std::shared_ptr<Family> family_;

  CallMutex call_mutex_;
  /// Rises as a call begins and as it ends, so it is odd during one.
  std::atomic<std::uint64_t> calls_{0};

  std::atomic<bool> captured_{false};
  /// Guards `interruption_`, which the thread of any connection in the family may set.
  detail::Mutex<detail::Lock::interruption> interruption_mutex_;
  std::optional<detail::Interruption> interruption_;

  /// Guards the members below.
  mutable detail::Mutex<detail::Lock::leaf> mutex_;
  std::condition_variable_any changed_;
  std::atomic<bool> failed_{false};
  std::optional<DeviceError> failure_;
  bool closed_ = false;
  bool destroy_requested_ = false;
};

}  // namespace tenure::nccl
