module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>
export module tenure.device:backend.batcher;

import tenure.tensor;
import :command;
import :order;

export namespace tenure {

/// What became of the launches, copies and fills that a stream was given in batches.
struct BatchStatistics {
  /// Ran from a cached executable, as it was.
  std::size_t replayed = 0;
  /// Ran from a cached executable, once their nodes had been changed.
  std::size_t patched = 0;
  /// Went to the driver one by one.
  std::size_t direct = 0;
  /// How many executables have been built.
  std::size_t built = 0;
};

namespace detail {

/// One stream's batches: whose commands are withheld, and for how long. The back end derives from
/// it, to keep a run of commands and to put that on the queue.
class Batcher : public Withheld {
 public:
  /// Long enough to spread a replay's cost, and short enough to keep the device fed.
  static constexpr std::size_t longest_run = 32;

  /// False if another thread has a batch open.
  [[nodiscard]] bool open(bool exclusive);
  void close(bool exclusive);
  [[nodiscard]] inline bool is_open() const noexcept { return thread_ != std::thread::id(); }

  /// False if the command must be enqueued in the usual way. `admission` may be null.
  [[nodiscard]] bool submit(const backend::Command& command, const Admission* admission);
  /// Keeps `handle` until soon after what has been given so far is on the queue. Others cannot
  /// reuse its `bytes` meanwhile, so many of those end the run early.
  void hold(Handle handle, std::size_t bytes);
  /// On the batch's own thread, throws the error of a command that the driver has refused.
  void throw_failure();
  [[nodiscard]] BatchStatistics statistics() const;

 protected:
  inline explicit Batcher(Timeline& timeline) noexcept : timeline_(timeline) {}
  ~Batcher() = default;

  /// Goes up with each outermost batch.
  [[nodiscard]] inline std::uint64_t turn() const noexcept { return turn_; }

  // These are called with the timeline locked.

  /// Copies a launch, copy or fill to the end of the run. False if it cannot be part of one.
  virtual bool add(const backend::Command& command) = 0;
  /// Puts the run on the queue, empties it, and says how it went there.
  virtual BatchStatistics issue_run() noexcept = 0;
  /// `issue_run` calls it as it handles a command's exception.
  void note_failure() noexcept;

 private:
  friend class Loan;

  void flush() noexcept final;
  [[nodiscard]] bool takes_commands() const noexcept;
  void throw_any_failure();
  void count(const BatchStatistics& more) noexcept;

  Timeline& timeline_;
  /// Guarded by the timeline's lock.
  std::size_t run_length_ = 0;

  /// Guards the rest, but for reading the atomics. No other lock is taken under it.
  mutable std::mutex mutex_;
  std::atomic<std::thread::id> thread_;
  std::atomic<std::uint64_t> turn_{0};
  int depth_ = 0;
  std::atomic<int> exclusive_depth_{0};
  std::atomic<int> lent_{0};
  /// The first that has not been thrown. Without a batch it would have ended the program's code.
  std::exception_ptr failure_;
  /// The first `flushed_` of them are no longer needed.
  std::vector<Handle> held_;
  std::size_t flushed_ = 0;
  std::size_t held_bytes_ = 0;
  BatchStatistics statistics_;
};

/// While it lasts, the user may mix raw work with Tenure's commands, so batches withhold nothing.
class Loan {
 public:
  /// `batcher` is null for a stream that has no batches.
  inline explicit Loan(Batcher* batcher) noexcept : batcher_(batcher) {
    if (batcher_ != nullptr) ++batcher_->lent_;
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  inline ~Loan() {
    if (batcher_ != nullptr) --batcher_->lent_;
  }

 private:
  Batcher* batcher_;
};

}  // namespace detail
}  // namespace tenure
