module;
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>
export module tenure.core:inspection;

export namespace tenure {

/// One owner in a snapshot.
struct LiveOwner {
  /// Unique in the process, in order of creation.
  std::uint64_t id = 0;
  std::string kind{};
  std::string label{};
  std::size_t bytes = 0;
  /// Handles other than the edges of tracked dependents: those that the program holds.
  std::size_t handles = 0;
  /// The ids of what it depends on.
  std::vector<std::uint64_t> owners{};
  /// The ids of the timelines on which work that uses it is not known to have finished.
  std::vector<std::uint64_t> in_use_on{};
};

/// Records the owners that are created from now on, or stops doing so. It is off at the start.
void track_owners(bool on) noexcept;

/// The tracked owners that have not been released, oldest first.
[[nodiscard]] std::vector<LiveOwner> snapshot();

}  // namespace tenure
