/// A batch's commands between being given and reaching the driver, and the cached executables that
/// replay them. docs/design-notes.md has the reasons.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <iterator>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

/// Shorter runs are faster launched one by one.
constexpr std::size_t shortest_run = 4;
/// How many executables each stream may cache.
constexpr std::size_t capacity = 128;
/// How many runs without an executable are remembered. A longer loop is never cached.
constexpr std::size_t most_remembered = 4096;
/// How many equal runs of one batch get an executable each. The rest share the last one.
constexpr std::uint64_t most_repeats = 16;
/// A build costs about as much as launching its run twice. This many runs must have been launched
/// directly, or one replayed, to pay for another build.
constexpr std::size_t price = 32;

/// Launches, copies and fills, in order, as steps that lie one behind the other.
class Run {
 public:
  /// Lets `adjust` change the new step. If this throws, nothing has changed.
  template <class Adjust>
  void add(const backend::Command& command, const Adjust& adjust) {
    const std::size_t end = used_ + Step::size_for(command);
    if (end > bytes_.size()) bytes_.resize(end);
    Step& step = Step::pack(command, &bytes_[std::exchange(used_, end)]);
    adjust(step);
    ++size_;
    constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
    for (const std::uint64_t word : std::bit_cast<std::array<std::uint64_t, 5>>(step.form)) {
      hash_ = (hash_ ^ (hash_ >> 29U) ^ word) * odd + 1;
    }
  }

  void clear() noexcept {
    std::fill_n(bytes_.begin(), used_, std::byte());
    used_ = size_ = hash_ = 0;
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  /// A hash of the steps' forms alone.
  [[nodiscard]] std::uint64_t hash() const noexcept { return hash_; }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (std::size_t offset = 0; offset < used_; offset += at(offset).size) visit(at(offset));
  }

  /// Takes over each step of `next` whose values differ, and calls `visit` with its index and the
  /// step. Returns false, perhaps after some calls, if the two runs differ in form.
  template <class Visit>
  bool update(Run& next, const Visit& visit) {
    if (used_ != next.used_) return false;
    for (std::size_t offset = 0, index = 0; offset < used_; offset += at(offset).size, ++index) {
      Step& step = next.at(offset);
      if (std::memcmp(&bytes_[offset], &next.bytes_[offset], step.size) == 0) continue;
      if (step.form != at(offset).form) return false;
      if (!step.has_values_of(at(offset))) visit(index, step);
      std::memcpy(&bytes_[offset], &next.bytes_[offset], step.size);
    }
    return true;
  }

 private:
  Step& at(std::size_t offset) noexcept { return *reinterpret_cast<Step*>(&bytes_[offset]); }

  /// All zero from `used_` on.
  std::vector<std::byte> bytes_;
  std::size_t used_ = 0;
  std::size_t size_ = 0;
  std::uint64_t hash_ = 0;
};

/// A native graph that does what a run does, as a chain of nodes.
class Chain {
 public:
  Chain(Run& run, CUcontext context) : context_(context) {
    const RelaxedScope api(context);
    check(api->cuGraphCreate(&graph, 0), "build a batch's graph");
    Undo undo([this] { destroy_graph(graph, context_); });
    std::vector<NodeType> types;
    // A programmatic launch may end before the kernels that it overlaps. On a stream the next
    // ordinary command waits for them all, so here that command gets an edge from each.
    std::size_t last_ordinary = 0;
    run.for_each([&](Step& step) {
      const bool early =
          step.form.attributes.programmatic && !types.empty() && types.back() == NodeType::kernel;
      const std::size_t from =
          early ? nodes.size() - 1 : std::exchange(last_ordinary, nodes.size());
      nodes.push_back(add_node(graph, step, std::span(nodes).subspan(from),
                               std::span(types).subspan(from), context));
      types.push_back(step.type());
      set_attributes(nodes.back(), step);
      if (step.type() == NodeType::fill) fills.push_back({nodes.back(), context});
    });
    undo.dismiss();
  }
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  ~Chain() { destroy_graph(graph, context_); }

  CUgraph graph = nullptr;
  std::vector<CUgraphNode> nodes;
  std::vector<FillNode> fills;

 private:
  CUcontext context_;
};

/// An executable that does what some run did. Destroying the executable of a chain waits for no
/// work, so that need not be put off.
struct CachedRun {
  CachedRun(Run& run, const GraphDevice& gpu)
      : last(run), chain(run, gpu.context), executable(*gpu.device, chain.graph, 0, chain.fills) {
    const auto has_16_bits = [](FillNode fill) { return fill_params(fill.node).elementSize == 2; };
    if (!executable.fills_can_grow() && std::ranges::any_of(chain.fills, has_16_bits)) {
      throw Unavailable("build a batch's graph: the driver cannot safely patch a 16-bit fill");
    }
  }

  /// The run that was last replayed. Its kernels may have been released.
  Run last;
  Chain chain;
  NativeExecutable executable;
  /// Time is counted in runs.
  std::uint64_t used_at = 0;
};

/// One side of a copy or fill.
struct Operand {
  bool on_host;
  /// Pool, virtual or shareable memory. The driver patches no side of a copy between such memory
  /// and any other.
  bool mapped;
  std::uint64_t allocation;
};

/// Empty for ordinary host memory, whose copies are over when they return. Also empty for managed
/// memory and other devices' memory, where a node has rules of its own.
std::optional<Operand> operand_at(const void* data, const GraphDevice& gpu) {
  std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                   CU_POINTER_ATTRIBUTE_CONTEXT};
  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  unsigned long long allocation = 0;
  CUcontext home = nullptr;
  std::array<void*, asked.size()> answers{&type, &managed, &ordinal, &allocation,
                                          static_cast<void*>(&home)};
  const CUresult result =
      ContextScope(gpu.context)
          ->cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address(data));
  if (result != CUDA_SUCCESS || managed != 0) return std::nullopt;
  const bool on_host = type == CU_MEMORYTYPE_HOST;
  if (!on_host && (type != CU_MEMORYTYPE_DEVICE || ordinal != gpu.device->place().ordinal))
    return std::nullopt;
  return Operand{.on_host = on_host, .mapped = home == nullptr, .allocation = allocation};
}

/// One stream's run, its cached executables, and the choice of which runs deserve one.
class Recorder final : public backend::BatchRecorder {
 public:
  explicit Recorder(const GraphDevice& gpu)
      : BatchRecorder(gpu.kinds.batch, Handle(gpu.origin)), gpu_(gpu) {
    list();
  }
  ~Recorder() override {
    // Listed until the executables have gone, so that no library is unloaded before them.
    std::unique_lock lock(mutex_);
    cached_.clear();
    lock.unlock();
    unlist();
  }

  bool add(const backend::Command& command, bool barrier) override {
    if (const auto* launch = command.as<backend::Launch>()) {
      // A graph heeds one node's priority only by ignoring the stream's for all the others. A
      // cooperative grid must fit the device, which only its own launch is sure to check.
      if (launch->options->priority || launch->options->cooperative) return false;
      // `flush` cannot fail, so the room that it may need is made now.
      unpacked_.values.reserve(launch->kernel->description().parameter_sizes.size());
      run_.add(command, [barrier](Step& step) { step.form.attributes.programmatic &= !barrier; });
      return true;
    }
    if (const auto* fill = command.as<backend::Fill>()) {
      const std::optional<Operand> to = operand_at(fill->to, gpu_);
      if (!to || to->on_host) return false;
      run_.add(command, [to = *to](Step& step) { step.operands.allocations[0] = to.allocation; });
      return true;
    }
    const backend::Copy& copy = *command.as<backend::Copy>();
    const std::optional<Operand> to = operand_at(copy.to, gpu_);
    const std::optional<Operand> from = operand_at(copy.from, gpu_);
    // A copy within the host is also over when it returns.
    if (!to || !from || (to->on_host && from->on_host)) return false;
    run_.add(command, [to = *to, from = *from](Step& step) {
      step.form.operands = (to.mapped ? 1 : 0) + (from.mapped ? 2 : 0);
      step.operands.allocations = {to.allocation, from.allocation};
    });
    return true;
  }

  BatchStatistics flush(
      void* queue, std::uint64_t batch,
      const std::function<void(const backend::Command&)>& issue) noexcept override {
    BatchStatistics statistics;
    if (run_.size() < shortest_run || !replay(static_cast<CUstream>(queue), batch, statistics)) {
      run_.for_each([&](Step& step) { issue(step.unpack(unpacked_)); });
      statistics = {.direct = run_.size(), .built = statistics.built};
    }
    run_.clear();
    return statistics;
  }

 private:
  struct Repeats {
    std::uint64_t batch = 0;
    std::uint64_t count = 0;
  };

  void for_each_owner(const Visitor& visit) const override { visit(*gpu_.origin.owner()); }

  void forget(std::uint64_t code) noexcept override {
    const std::scoped_lock lock(mutex_);
    for (auto each = cached_.begin(); each != cached_.end();) {
      bool uses_code = false;
      each->second.last.for_each([&](const Step& step) { uses_code |= step.form.code == code; });
      each = uses_code ? cached_.erase(each) : std::next(each);
    }
  }

  /// False if the run must be launched directly instead.
  bool replay(CUstream queue, std::uint64_t batch, BatchStatistics& statistics) noexcept {
    const std::scoped_lock lock(mutex_);
    const auto earn = [this](std::size_t more) {
      credit_ = std::min(credit_ + more, capacity * price);
    };
    ++now_;
    earn(1);
    std::uint64_t key = 0;
    try {
      key = key_of(batch);
      auto entry = cached_.find(key);
      const bool was_cached = entry != cached_.end();
      if (!was_cached) {
        if (!admits(key)) return false;
        entry = cached_.try_emplace(key, run_, gpu_).first;
        statistics.built = 1;
      }
      CachedRun& cached = entry->second;
      const ContextScope api(gpu_.context);
      const auto patch = [&](std::size_t index, Step& step) {
        patch_node(cached.executable.get(), cached.chain.nodes[index], step, gpu_.context);
        ++statistics.patched;
      };
      if (!cached.last.update(run_, patch)) return false;  // Two hashes collide.
      check(api->cuGraphLaunch(cached.executable.get(), queue), "replay a batch's graph");
      statistics.replayed = run_.size() - statistics.patched;
      cached.used_at = now_;
      if (was_cached) earn(price);
      return true;
    } catch (const std::exception&) {
      // If the fault is a command's own, launching the command directly will name it.
      cached_.erase(key);
      return false;
    }
  }

  /// A model's layers launch the same kernels with different weights. With an executable for each
  /// layer, the weights need no patch.
  std::uint64_t key_of(std::uint64_t batch) {
    if (repeats_.size() > most_remembered) repeats_.clear();
    Repeats& repeats = repeats_[run_.hash()];
    repeats = {batch, repeats.batch == batch ? std::min(repeats.count + 1, most_repeats) : 1};
    return run_.hash() + repeats.count;
  }

  /// Whether to build an executable for a run that has none. If so, the cache has room for it.
  bool admits(std::uint64_t key) {
    if (seen_.size() > most_remembered) seen_.clear();
    const std::uint64_t before = std::exchange(seen_[key], now_);
    if (before == 0 || credit_ < price) return false;
    if (cached_.size() >= capacity) {
      const auto oldest = std::ranges::min_element(
          cached_, {}, [](const auto& each) { return each.second.used_at; });
      // In a loop that is too long for the cache, the oldest entry is the next to be needed. So it
      // gives way only if it has clearly fallen out of use.
      if (now_ - oldest->second.used_at <= 2 * (now_ - before)) return false;
      cached_.erase(oldest);
    }
    credit_ -= price;
    seen_.erase(key);
    return true;
  }

  const GraphDevice gpu_;
  // Guarded by the timeline's lock.
  Run run_;
  Step::Unpacked unpacked_;

  /// Guards the rest.
  detail::Mutex<detail::Lock::batch_replays> mutex_;
  std::unordered_map<std::uint64_t, CachedRun> cached_;
  /// When each key that has no executable was last seen.
  std::unordered_map<std::uint64_t, std::uint64_t> seen_;
  /// By a run's hash.
  std::unordered_map<std::uint64_t, Repeats> repeats_;
  std::uint64_t now_ = 0;
  std::size_t credit_ = capacity * price;
};

}  // namespace

Ref<backend::BatchRecorder> make_batch_recorder(const GraphDevice& gpu) {
  return make_owner<Recorder>(gpu);
}

void reserve_executables(backend::Gpu& gpu) {
  constexpr std::size_t other_executables = 32;
  Run run;
  run.add({backend::Fill{gpu.scratch(), 0, 1, 1}}, [](Step&) {});
  const Chain chain(run, static_cast<CUcontext>(gpu.native()));
  std::list<NativeExecutable> all;
  while (all.size() < capacity + other_executables) {
    all.emplace_back(gpu, chain.graph, 0, std::span<const FillNode>());
  }
}

}  // namespace tenure::cuda
