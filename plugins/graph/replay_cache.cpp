/// Which runs get an executable, and which executable a run is replayed with.
module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <unordered_map>
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

/// A run's own executable only saves patches, so some room is kept for the shared ones.
constexpr std::size_t capacity_for_own = ReplayCache::capacity - 32;
/// How many runs without an executable are remembered. A longer loop is never cached.
constexpr std::size_t most_remembered = 4096;
/// How many runs of one form in one batch can have their own executables. Any further runs share
/// the last of those.
constexpr std::uint64_t most_repeats = 16;

// A build costs several times as much as launching its run directly. So builds are rationed: once
// the debt is that of a whole cache of builds, each further build must be earned by 64 runs, or by
// 8 replays.
constexpr std::size_t build_price = 64;
constexpr std::size_t replay_credit = 7;
constexpr std::size_t most_debt = ReplayCache::capacity * build_price;

}  // namespace

bool ReplayCache::replay(Run& run, backend::Gpu& gpu, CUstream queue, std::uint64_t batch,
                         BatchStatistics& statistics) noexcept {
  ++now_;
  earn(1);
  std::uint64_t key = 0;
  try {
    const std::uint64_t own = own_key(run, batch);
    key = choose(own, run.shape_hash());
    if (key == 0) return false;
    const auto [place, is_new] = entries_.try_emplace(key, run, gpu);
    statistics.built = is_new ? 1 : 0;
    Entry& entry = place->second;
    statistics.patched = entry.executable.replay(run, queue);
    statistics.replayed = run.steps.size() - statistics.patched;
    entry.used_at = now_;
    entry.used_by = own;
    if (!is_new) earn(replay_credit);
    return true;
  } catch (const std::exception&) {
    // If a command caused the failure, launching it directly will report the error.
    entries_.erase(key);
    return false;
  }
}

/// Returns a key that distinguishes the run from the earlier runs of the same form in its batch.
std::uint64_t ReplayCache::own_key(const Run& run, std::uint64_t batch) {
  if (repeats_.size() > most_remembered) repeats_.clear();
  Repeats& repeats = repeats_[run.form_hash()];
  repeats = {batch, repeats.batch == batch ? std::min(repeats.count + 1, most_repeats) : 1};
  return mix(run.form_hash(), repeats.count);
}

std::uint64_t ReplayCache::choose(std::uint64_t own, std::uint64_t shared) {
  if (entries_.contains(own)) return own;
  const Sighting run = sight(own);
  if (const auto entry = entries_.find(shared); entry != entries_.end()) {
    entry->second.used_at = now_;
    const bool saves_patches = run.is_regular && entry->second.used_by != own;
    if (!saves_patches || !make_room(capacity_for_own, run.interval)) return shared;
    sightings_.erase(own);
    return own;
  }
  const Sighting shape = sight(shared);
  if (shape.interval == 0 || !make_room(capacity, shape.interval)) return 0;
  sightings_.erase(shared);
  return shared;
}

ReplayCache::Sighting ReplayCache::sight(std::uint64_t key) {
  if (sightings_.size() > most_remembered) sightings_.clear();
  Sighting& last = sightings_[key];
  const std::uint64_t interval = last.at != 0 ? now_ - last.at : 0;
  return last = {now_, interval, interval != 0 && interval == last.interval};
}

/// Decides whether to build an executable for a run that recurs at this interval. If so, evicts an
/// entry when the cache is full.
bool ReplayCache::make_room(std::size_t limit, std::uint64_t interval) {
  if (debt_ + build_price > most_debt) return false;
  if (entries_.size() >= limit) {
    const auto oldest = std::ranges::min_element(
        entries_, {}, [](const auto& each) { return each.second.used_at; });
    // In a loop that is too long for the cache, the oldest entry is the next to be needed, so
    // always evicting it would miss every time. It is evicted only if it has been unused for twice
    // as long as the new run took to recur.
    if (now_ - oldest->second.used_at <= 2 * interval) return false;
    entries_.erase(oldest);
  }
  debt_ += build_price;
  return true;
}

void ReplayCache::earn(std::size_t credit) noexcept { debt_ -= std::min(debt_, credit); }

void ReplayCache::forget(std::uint64_t code) noexcept {
  std::erase_if(entries_,
                [code](const auto& each) { return each.second.executable.has_used(code); });
}

void ReplayCache::clear() noexcept { entries_.clear(); }

}  // namespace tenure::cuda
