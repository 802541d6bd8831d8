module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

/// How many runs without a replay are remembered. A loop of more than that is never cached.
constexpr std::size_t most_remembered = 4096;
/// How many like runs of one batch get a replay each. The rest share the last.
constexpr std::uint64_t most_repeats = 16;

}  // namespace

Replay::Replay(Run& run, CUcontext context, CUdeviceptr scratch_memory)
    : context_(context), last_(run) {
  const RelaxedScope api(context_);
  Undo undo([this] { destroy(); });
  check(api->cuGraphCreate(&graph_, 0), "build a batch's graph");
  nodes_.reserve(run.size());
  Run::Scratch scratch;
  std::vector<FillNode> fills;
  // A programmatic launch may end before the kernels that it overlaps. On a stream the next
  // ordinary command waits for them all, so here it gets an edge from each.
  std::size_t last_ordinary = 0;
  for (std::size_t index = 0; index < run.size(); ++index) {
    const backend::Command command = run.command(index, scratch);
    CUgraphNodeParams params = params_of(command, context_);
    const bool early = index != 0 && run.form(index).programmatic &&
                       run.form(index - 1).type == Run::Form::Type::launch;
    const std::size_t from = early ? index - 1 : std::exchange(last_ordinary, index);
    const CUgraphEdgeData edge = programmatic_edge();
    CUgraphNode node = nullptr;
    check(api->cuGraphAddNode(&node, graph_, index != 0 ? &nodes_[from] : nullptr,
                              early ? &edge : nullptr, index - from, &params),
          "build a batch's graph");
    nodes_.push_back(node);
    if (std::holds_alternative<backend::Launch>(command.operation)) {
      set_attributes(node, scratch.options);
    } else if (std::holds_alternative<backend::Fill>(command.operation)) {
      fills.push_back({node, context_});
    }
  }
  const Instantiated made = instantiate(graph_, 0, fills, scratch_memory);
  executable_ = made.executable;
  const auto has_16_bits = [](FillNode fill) { return fill_params(fill.node).elementSize == 2; };
  if (!made.fills_can_grow && std::ranges::any_of(fills, has_16_bits)) {
    throw Unavailable("build a batch's graph: the driver cannot safely patch a 16-bit fill");
  }
  undo.dismiss();
}

Replay::~Replay() { destroy(); }

// The driver lets a running executable be destroyed, and for a chain does not wait for it.
void Replay::destroy() noexcept {
  release_quietly([this] {
    if (executable_ == nullptr) return;
    check(RelaxedScope(context_)->cuGraphExecDestroy(executable_), "destroy a batch's graph");
  });
  release_quietly([this] {
    if (graph_ != nullptr) check(cu().cuGraphDestroy(graph_), "destroy a batch's graph");
  });
}

std::size_t Replay::launch(Run& run, CUstream stream, Run::Scratch& scratch) {
  const ContextScope api(context_);
  std::size_t patched = 0;
  for (std::size_t index = 0; index < run.size(); ++index) {
    if (!run.differs_at(index, last_)) continue;
    check(run.patch(index, executable_, nodes_[index], context_, scratch), "patch a batch's graph");
    ++patched;
  }
  if (patched != 0) last_.take_values_of(run);
  check(api->cuGraphLaunch(executable_, stream), "replay a batch's graph");
  return patched;
}

/// Like layers make like runs, with other weights. With a replay each, none needs those patched.
std::uint64_t Replays::key_of(const Run& run, std::uint64_t turn) {
  if (repeats_.size() > most_remembered) repeats_.clear();
  Repeats& repeats = repeats_[run.hash()];
  repeats = {turn, repeats.turn == turn ? std::min(repeats.count + 1, most_repeats) : 1};
  return run.hash() + repeats.count;
}

/// Whether to build a replay for a run that has none. If so, there is room for it.
bool Replays::admits(std::uint64_t key) {
  if (seen_.size() > most_remembered) seen_.clear();
  const Time before = std::exchange(seen_[key], now_);
  if (before == 0 || credit_ < price) return false;
  if (entries_.size() >= capacity) {
    const auto oldest = std::ranges::min_element(
        entries_, {}, [](const auto& each) { return each.second.used_at; });
    // In a loop that is too long for the cache, the oldest is the next to be needed. So it gives
    // way only if it has clearly fallen out of use.
    if (now_ - oldest->second.used_at <= 2 * (now_ - before)) return false;
    entries_.erase(oldest);
  }
  credit_ -= price;
  seen_.erase(key);
  return true;
}

bool Replays::launch(Run& run, std::uint64_t turn, CUstream stream,
                     BatchStatistics& statistics) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto earn = [this](std::size_t more) {
    credit_ = std::min(credit_ + more, capacity * price);
  };
  ++now_;
  earn(1);
  std::uint64_t key = 0;
  try {
    key = key_of(run, turn);
    auto entry = entries_.find(key);
    const bool cached = entry != entries_.end();
    if (cached && !entry->second.replay->last_run().has_forms_of(run)) return false;
    if (!cached) {
      if (!admits(key)) return false;
      entry =
          entries_
              .emplace(key, Entry{std::make_unique<Replay>(run, context_, scratch_memory_), now_})
              .first;
      statistics.built = 1;
    }
    statistics.patched = entry->second.replay->launch(run, stream, scratch_);
    statistics.replayed = run.size() - statistics.patched;
    entry->second.used_at = now_;
    if (cached) earn(price);
    return true;
  } catch (const std::exception&) {
    // If the fault is a command's own, launching it directly will name it.
    entries_.erase(key);
    return false;
  }
}

void Replays::forget(std::uint64_t code) noexcept {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_,
                [code](const auto& each) { return each.second.replay->last_run().uses(code); });
}

void Replays::clear() noexcept {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace tenure::cuda
