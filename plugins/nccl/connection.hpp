/// Include it last: it imports.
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

/// One `ncclComm_t`, and the thread that ends it. Ending one can wait for other ranks and for every
/// graph that has captured it, so nobody else may. Until then that thread watches for a dead rank.
///
/// Communicators are of NCCL's blocking sort: the other starts a thread for every call.
class Connection final : public Owner {
 public:
  using Seconds = std::chrono::duration<double>;
  /// The code of a failure that the user has asked for.
  static constexpr CUresult aborted = CUDA_ERROR_ILLEGAL_STATE;

  /// A communicator and its splits, if NCCL has them share resources. They then share an abort.
  struct Family;

  /// Takes `made` over, also if this throws. `holds` must lead to the plugin and the device.
  /// `parent` is the connection that `made` was split from, if any.
  static Ref<Connection> own(Kind kind, Handle holds, CUcontext context, ncclComm* made,
                             Seconds timeout, bool is_blocking, const Connection* parent = nullptr);
  /// Another library's communicator, which is neither watched nor ended.
  static Ref<Connection> borrow(Kind kind, Handle holds, CUcontext context, ncclComm* native);
  /// For `own` and `borrow`.
  Connection(Kind kind, Handle holds, CUcontext its_context, ncclComm* native,
             std::optional<Seconds> limit, bool is_blocking, std::shared_ptr<Family> family);

  /// Destroys the closed connections, and waits up to 5 seconds for that. NCCL frees memory on
  /// threads of its own, which spoils any global-mode capture. So a destroy runs only while the
  /// user waits for it: in `tenure::synchronize`, in a start, and at exit.
  static void destroy_closed();

  /// A group holds the mutexes of several connections, which only recursive ones may be.
  using CallMutex = detail::Mutex<detail::Lock::collective, std::recursive_mutex>;

  /// Marks a call into NCCL, which takes one at a time. Throws if the connection has failed.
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

  /// Within a `Call`: waits for what NCCL has left in progress, and throws if that has gone wrong.
  void finish(ncclResult_t result, const char* operation);

  /// A non-blocking communicator answers no query until it has started.
  void await_start();

  /// Says that a graph has captured the communicator. Tenure would not see that graph's raw
  /// replays.
  void note_capture() noexcept { captured_ = true; }

  void require_working() const;
  /// Has the thread abort the communicator, and fails its family. Only the first cause counts.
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
  /// Has the thread destroy the communicator. False, with nothing done, unless that is closed.
  bool request_destroy() noexcept;

  void run() noexcept;
  /// Returns once the connection has failed or is closed.
  void watch(Seconds limit);
  /// Also returns success if NCCL cannot be asked just now.
  ncclResult_t ask_for_error();
  void end();
  /// Ends the communicator's work and calls, and frees it once no call is inside NCCL.
  void abort();
  /// Only at exit can a connection that is closed still have work.
  [[nodiscard]] bool finishes_soon();
  /// Has the user's waits throw, if the abort will cut work short. Only the first call counts.
  void announce_failure();

  /// Null unless resources are shared.
  const std::shared_ptr<Family> family_;

  CallMutex call_mutex_;
  /// Rises as a call begins and as it ends, so it is odd during one.
  std::atomic<std::uint64_t> calls_{0};

  std::atomic<bool> captured_{false};
  /// Guards `interruption_`, which the thread of any relative may set.
  detail::Mutex<detail::Lock::interruption> interruption_mutex_;
  std::optional<detail::Interruption> interruption_;

  /// Guards the rest.
  mutable detail::Mutex<detail::Lock::leaf> mutex_;
  std::condition_variable_any changed_;
  std::atomic<bool> failed_{false};
  std::optional<DeviceError> failure_;
  bool closed_ = false;
  bool destroy_requested_ = false;
};

}  // namespace tenure::nccl
