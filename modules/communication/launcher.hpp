/// Reads the environment that torchrun, mpirun and srun set, and shares NCCL's id among the
/// processes that they start.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stop_token>
#include <string>

namespace tenure::launch {

inline constexpr int most_ranks = 1 << 20;

struct Job {
  int rank = 0;
  int size = 1;
  /// The name or address of rank 0's machine. Empty if all the ranks are on this machine.
  std::string host{};
  /// The base port. The launcher may be using it, so the ranks meet on a port near it.
  int port = 0;
  /// Distinguishes this job from others that use the same host and ports. It is not a secret.
  std::uint64_t token = 0;
};

// `this_job` and `local_rank` throw `UsageError`, naming the variable, if one is missing or
// invalid.

Job this_job();
int local_rank();

/// On rank 0, sends `id` to every other rank. On the others, receives it into `id`. Throws
/// `Unavailable`, saying what is missing, if the deadline passes or a stop is requested first.
void share_id(const Job& job, std::span<std::byte> id,
              std::chrono::steady_clock::time_point deadline, const std::stop_token& stop);

}  // namespace tenure::launch
