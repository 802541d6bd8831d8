/// The cache behind `compile` and `link`. It holds bytes, never handles, and its failures are never
/// theirs: what it cannot read or write is compiled.
module;
#include <cstddef>
#include <cstdint>
#include <string>
export module tenure.compile:cache;

export namespace tenure {

struct CacheOptions {
  /// Whatever this says, the cache is off if TENURE_CACHE is 0 or off.
  bool enabled = true;
  /// If empty, TENURE_CACHE_DIR, or `tenure` in XDG_CACHE_HOME or ~/.cache.
  std::string folder{};
  /// Past these sizes, what was used longest ago goes. Zero turns that level off.
  std::size_t disk_bytes = std::size_t{1} << 30U;
  std::size_t memory_bytes = std::size_t{64} << 20U;
};

/// The options in force, with the folder filled in.
[[nodiscard]] CacheOptions cache_options();
/// Also empties the level in memory.
void set_cache_options(CacheOptions options);

struct CacheStatistics {
  // In this process. NVVM IR to a cubin is two steps, and counts twice.
  std::uint64_t memory_hits = 0;
  std::uint64_t disk_hits = 0;
  std::uint64_t misses = 0;
  /// The misses that were not stored, because the cache could not tell when they would be stale.
  std::uint64_t uncacheable = 0;

  // On disk.
  std::size_t entries = 0;
  std::size_t bytes = 0;
  /// Why the folder cannot be used, and the fix; empty if it can.
  std::string problem{};
};

[[nodiscard]] CacheStatistics cache_statistics();

/// Removes every entry, in memory and on disk, and no other file. Throws `Error` if one stays.
void clear_cache();

}  // namespace tenure
