#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tenure::detail {

/// Chooses where a batch's runs end. Runs end where the sequence of commands repeats, so a command
/// that comes only now and then changes its own run, and no other.
///
/// A run has at least 8 commands, and ends where the batch's first recurring kernel comes again:
/// usually at the next layer of a model. While the sequence is periodic, runs are whole periods,
/// and triple in length up to 64 commands. So the device starts early, and later needs few replays.
///
/// Whether a run ends before a command depends only on that command and the earlier ones of the
/// same batch. So equal batches get equal runs, and the choice never waits for a later command.
///
/// A command's `name` is a number that identifies its kernel, its function or its type.
class RunCutter {
 public:
  static constexpr std::size_t shortest = 8;
  static constexpr std::size_t longest = 64;

  RunCutter();

  /// Forgets all earlier commands, so that equal batches get equal runs.
  void begin_batch() noexcept;
  /// Whether the run should end before this command. If so, call `end_run` next.
  [[nodiscard]] bool cuts_before(std::uintptr_t name) noexcept;
  void add(std::uintptr_t name) noexcept;
  void end_run() noexcept { length_ = 0; }

  [[nodiscard]] std::size_t length() const noexcept { return length_; }

 private:
  /// A set of distances back in the sequence. Bit `n` means `n + 1` commands ago.
  using Distances = std::uint64_t;

  struct Recent {
    std::uintptr_t name;
    Distances distances;
  };

  [[nodiscard]] bool is_boundary(std::uintptr_t name) const noexcept;
  [[nodiscard]] Distances distances_of(std::uintptr_t name) const noexcept;

  /// The names of the last 64 commands, in the order in which the batch first had them.
  std::vector<Recent> recent_;
  /// The candidate periods. Each of the last `streak_` commands equals the earlier commands at all
  /// these distances.
  Distances periods_ = 0;
  std::size_t streak_ = 0;
  /// How long a periodic run may get. Zero until the batch's first cut.
  std::size_t wanted_length_ = 0;

  std::size_t length_ = 0;
};

}  // namespace tenure::detail
