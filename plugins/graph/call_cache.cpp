/// Decides which invoked calls a batch takes from its cache, which it captures, and which it runs
/// directly on the stream.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

/// The cache keeps at least this many of the latest calls, and at most twice as many.
constexpr std::size_t generation_size = 2048;
/// A function whose captures keep failing is tried again after 1, 3, 7 and at most 1023 calls.
constexpr unsigned most_doublings = 10;
/// The most that a captured call may allocate. The calls of one run cannot share their allocations,
/// and a call that needs more runs for too long to gain from a replay.
constexpr std::size_t most_allocated_bytes = std::size_t{16} << 20U;

}  // namespace

std::optional<CallKey> CallCache::key_of(const backend::Invocation& invocation, backend::Gpu& gpu) {
  boost::container::small_vector<std::uint64_t, 64> words{invocation.function};
  const auto add_place = [&](Place place) {
    words.push_back(place.ordinal);
    return place.space == Space::cuda;
  };
  for (const backend::Argument& argument : invocation.arguments) {
    words.push_back(argument.size);
    const std::size_t end = words.size();
    words.resize(end + (argument.size + 7) / 8);
    copy_argument(reinterpret_cast<std::byte*>(words.data() + end), argument.bytes(),
                  argument.size);
    if (argument.is_handle()) {
      words.push_back(detail::version_of(*argument.owner));
    } else if (argument.owner != nullptr) {
      words.push_back(argument.span_bytes);
      if (!add_place(argument.memory.place)) return std::nullopt;
    } else if (argument.address != nullptr) {
      const std::optional<Operand> unmanaged = Operand::at(argument.address, gpu);
      if (!unmanaged || unmanaged->on_host) return std::nullopt;
    }
    for (const backend::Retained& inner : argument.retained) {
      words.push_back(inner.place ? inner.extent.bytes : detail::version_of(*inner.handle.owner()));
      if (inner.place && !add_place(*inner.place)) return std::nullopt;
    }
  }
  const XXH128_hash_t hash = XXH3_128bits(words.data(), words.size() * sizeof words[0]);
  return CallKey{hash.low64, hash.high64};
}

CallCache::Advice CallCache::look_up(std::uintptr_t function, const std::optional<CallKey>& key) {
  std::vector<Call>* calls = key ? find(*key) : nullptr;
  if (calls != nullptr) {
    std::erase_if(*calls, [](const Call& call) { return !call->is_usable(); });
    // Only the pending run can hold another reference, so a count of 1 means that the run is not
    // using the call.
    const auto free = std::ranges::find_if(
        *calls, [](const Call& call) { return !call->allocates() || call.use_count() == 1; });
    if (free != calls->end()) return {.cached = *free};
  }
  if (functions_.size() > generation_size) functions_.clear();
  Function& known = functions_[function];
  if (known.skips != 0) {
    --known.skips;
    return {.expects_no_work = known.had_work == false};
  }
  // Work that allocates cannot be patched, so it is worth capturing only if its arguments recur.
  if (known.has_allocated && calls == nullptr) {
    if (key) {
      make_room();
      young_.try_emplace(*key);
    }
    return {};
  }
  return {.capture = true, .flush_first = known.had_work != true};
}

bool CallCache::note(const backend::Invocation& invocation, const std::optional<CallKey>& key,
                     const Call& call) {
  Function& known = functions_[invocation.function];
  if (call) known.had_work = !call->is_empty();
  if (!call || call->is_empty() || call->allocated_bytes() > most_allocated_bytes) {
    known.skips = (1U << std::min(known.failures++, most_doublings)) - 1;
    return false;
  }
  known.failures = 0;
  known.has_allocated |= call->allocates();
  // A call that copies host memory is not cached, since the library may put other data in that
  // memory for its next call.
  const bool is_cached = key && !call->copies_host_memory();
  call->identify(is_cached ? *key : CallKey{0, ++unkeyed_}, invocation);
  if (is_cached) {
    make_room();
    young_[*key].push_back(call);
  }
  return true;
}

std::vector<CallCache::Call>* CallCache::find(const CallKey& key) {
  if (const auto young = young_.find(key); young != young_.end()) return &young->second;
  auto old = old_.extract(key);
  if (!old) return nullptr;
  make_room();
  young_calls_ += std::max<std::size_t>(old.mapped().size(), 1) - 1;
  return &young_.insert(std::move(old)).position->second;
}

/// Makes room for one more call.
void CallCache::make_room() {
  if (young_calls_++ < generation_size) return;
  old_ = std::exchange(young_, {});
  young_calls_ = 1;
}

void CallCache::clear() noexcept {
  young_.clear();
  old_.clear();
}

}  // namespace tenure::cuda
