/// The cache of `compile` and `link`. It holds bytes, never handles. A failure to read or write the
/// cache never fails a compile.
module;
#include <cstddef>
#include <cstdint>
#include <string>
export module tenure.compile:cache;

export namespace tenure {

/// The settings of the compile cache, which keeps the results of `compile` and `link` in memory and
/// on disk.
///
/// ```cpp
/// tenure::set_cache_options({.folder = "/var/cache/my-service", .disk_bytes = 256 << 20});
/// ```
///
/// A cached result is used only if all of these are unchanged:
///
/// - The source, its name and the options.
/// - The compiler's library.
/// - Every header that the source could include, at any depth, including the toolkit's. The search
///   for headers ignores `#if`, so an edit to an unused header can cause a miss.
/// - The absence of a header from each searched place that did not have it.
///
/// When Tenure cannot tell what a result depends on, it compiles every time, and counts that in
/// `CacheStatistics::uncacheable`. This happens in these cases:
///
/// - Code outside the toolkit names a header by a macro, as in `#include NAME`.
/// - The source uses `__DATE__`, `__TIME__` or `__TIMESTAMP__`.
/// - A flag reads or writes a file, or `NVRTC_APPEND_FLAGS` is set.
///
/// Tenure turns off NVRTC's and nvJitLink's own caches.
struct CacheOptions {
  /// Whether the cache is used. Setting `TENURE_CACHE` to `0` or `off` in the environment turns the
  /// cache off regardless.
  bool enabled = true;
  /// The folder of the disk cache. If empty, it is `TENURE_CACHE_DIR`, or else
  /// `$XDG_CACHE_HOME/tenure`, or else `~/.cache/tenure`.
  ///
  /// Any number of processes can share the folder, and you can delete it at any time. Entries are
  /// written atomically and have a checksum, so a damaged entry is just a miss.
  ///
  /// Compiles still succeed if the folder is full or read-only. The entries are in the subfolder
  /// `code`, which is not used if other users can write to it. `CacheStatistics::problem` and
  /// `tenure cache info` say why a folder cannot be used.
  std::string folder{};
  /// The size limit on disk, 1 GiB by default. Past the limit, the least recently used entries are
  /// removed. Zero turns the disk cache off.
  std::size_t disk_bytes = std::size_t{1} << 30U;
  /// The size limit in memory, 64 MiB by default. Past the limit, the least recently used entries
  /// are removed. Zero turns the memory cache off.
  std::size_t memory_bytes = std::size_t{64} << 20U;
};

/// Returns the compile cache's current settings, with the default folder filled in and
/// `TENURE_CACHE` applied. Throws nothing.
[[nodiscard]] CacheOptions cache_options();
/// Replaces all the compile cache's settings for this process, and empties the memory cache.
///
/// @throws UsageError if the folder's name contains a NUL.
void set_cache_options(CacheOptions options);

/// The compile cache's hits and misses in this process, and its size on disk.
///
/// ```cpp
/// tenure::CacheStatistics statistics = tenure::cache_statistics();
/// std::printf("%zu entries, %zu bytes\n", statistics.entries, statistics.bytes);
/// ```
///
/// Each run of a compiler counts as one hit or miss. So compiling NVVM IR to a cubin, which takes
/// NVVM and then nvJitLink, counts twice.
struct CacheStatistics {
  /// The number of results that this process found in memory.
  std::uint64_t memory_hits = 0;
  /// The number of results that this process found on disk.
  std::uint64_t disk_hits = 0;
  /// The number of results that this process looked for, did not find, and so had to compile.
  std::uint64_t misses = 0;
  /// The number of misses whose results were not stored, because Tenure could not tell what they
  /// depend on.
  std::uint64_t uncacheable = 0;

  /// The number of entries on disk, from all processes.
  std::size_t entries = 0;
  /// The total size of the entries on disk.
  std::size_t bytes = 0;
  /// Why the cache's folder cannot be used, and the fix. Empty if the folder is usable.
  std::string problem{};
};

/// Returns the compile cache's counters, and measures its folder. Throws nothing.
[[nodiscard]] CacheStatistics cache_statistics();

/// Removes every entry of the compile cache, in memory and on disk. Other files in the folder are
/// left alone.
///
/// @throws Error if the folder cannot be used, or an entry cannot be removed.
void clear_cache();

}  // namespace tenure
