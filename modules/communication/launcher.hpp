/// What torchrun, mpirun and srun tell the processes that they start, and how those processes meet.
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
  /// Where rank 0 is. Empty if all the ranks are on this machine.
  std::string host{};
  /// The launcher may be using this port itself, so the ranks meet on one near it.
  int port = 0;
  /// Tells this job from others that meet at the same place. It is no secret.
  std::uint64_t token = 0;
};

// These throw `UsageError`, naming the variable, if one is missing or wrong.

Job this_job();
int local_rank();

/// Rank 0 hands `id` to every other rank, whose `id` is filled. Throws `Unavailable`, saying who or
/// what is missing, if that is not over by the deadline, or when `stop` asks.
void share_id(const Job& job, std::span<std::byte> id,
              std::chrono::steady_clock::time_point deadline, const std::stop_token& stop);

}  // namespace tenure::launch
