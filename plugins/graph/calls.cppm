/// The work of an invoked function as a small graph of its own, and the cache that saves a batch
/// from calling the function again.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>
export module tenure_cuda.graphs:calls;

import tenure.graph;
import tenure_cuda.driver;

export namespace tenure::cuda {

/// Adds a word to a hash.
[[nodiscard]] constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) noexcept {
  constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
  return (hash ^ (hash >> 29U) ^ word) * odd + 1;
}

/// What the driver knows of the memory at an address.
struct Operand {
  /// Looks the address up. The result is empty for ordinary host memory, whose copies finish before
  /// the driver's call returns. It is also empty for managed memory and other devices' memory, for
  /// which nodes have other rules.
  [[nodiscard]] static std::optional<Operand> at(const void* data, backend::Gpu& gpu);

  bool on_host;
  /// True for pool, virtual or shareable memory. The driver cannot patch a side of a copy between
  /// such memory and any other.
  bool mapped;
  std::uint64_t allocation;
};

/// A private stream that is only ever captured, and so runs nothing.
class CaptureStream {
 public:
  explicit CaptureStream(CUcontext context);
  CaptureStream(const CaptureStream&) = delete;
  CaptureStream& operator=(const CaptureStream&) = delete;
  ~CaptureStream();

  [[nodiscard]] inline CUstream get() const noexcept { return stream_; }

 private:
  CUcontext context_;
  CUstream stream_ = nullptr;
};

/// A 128-bit hash of a function and its arguments.
using CallKey = std::array<std::uint64_t, 2>;

/// Instantiates `graph`, launches it once, and destroys the executable.
void launch_once(backend::Gpu& gpu, CUgraph graph, CUstream queue);

/// The captured work of one call of an invoked function. It goes into a run as a child graph, which
/// the driver patches in about 1.5 us, with all its kernels' attributes.
class CapturedCall {
 public:
  /// Calls the function on `stream`, and captures its work. Throws what the function throws, and
  /// `UsageError` if its work cannot be captured, or could go wrong in a replay.
  CapturedCall(backend::Gpu& gpu, const CaptureStream& stream, backend::Foreign call);
  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;
  ~CapturedCall();

  [[nodiscard]] inline bool is_empty() const noexcept { return is_empty_; }
  /// Whether the work has allocation nodes. The driver can neither copy nor patch such a graph, and
  /// capturing it directly into the run's graph would mean calling the function at the flush. So
  /// `add_to` moves the graph, and it or `launch` uses the call up. The call is captured twice, so
  /// that `launch` still works after a failed build.
  [[nodiscard]] inline bool allocates() const noexcept { return !own_memory_.empty(); }
  [[nodiscard]] std::size_t allocated_bytes() const noexcept;
  [[nodiscard]] inline bool copies_host_memory() const noexcept { return copies_host_memory_; }
  /// False once the call is used up, or the memory of a copy or fill has been freed.
  [[nodiscard]] bool is_usable() const;

  /// Computes `identity` and completes `shape`, from the call's key and arguments.
  void identify(CallKey key, const backend::Invocation& invocation) noexcept;
  /// Equal for two captures that do equal work.
  [[nodiscard]] inline CallKey identity() const noexcept { return identity_; }
  /// Equal for two captures of which one can be patched into the other.
  [[nodiscard]] inline std::uint64_t shape() const noexcept { return shape_; }

  // The device's context must be current for `add_to`, `patch` and `launch`.

  /// Adds the work as a child graph.
  [[nodiscard]] CUgraphNode add_to(CUgraph graph, std::span<const CUgraphNode> after);
  void patch(CUgraphExec executable, CUgraphNode node) const;
  /// Runs the work by itself.
  void launch(CUstream queue);

 private:
  /// A copy or fill node is bound to its allocation, and not just to an address.
  struct Binding {
    const void* address;
    std::uint64_t allocation;
  };

  void inspect();
  void inspect(CUgraphNode node);
  void bind(const void* address);
  void add_to_shape(std::uint64_t word) noexcept;

  backend::Gpu& gpu_;
  CUgraph graph_ = nullptr;
  /// Null unless the call allocates.
  CUgraph spare_ = nullptr;
  std::vector<Binding> bindings_;
  CallKey identity_{};
  std::uint64_t shape_ = 0;
  /// The memory of the allocation nodes, and the number of free nodes.
  std::vector<MemoryRange> own_memory_;
  std::size_t frees_ = 0;
  bool is_empty_ = true;
  bool copies_host_memory_ = false;
};

/// One stream's captured calls, by function and arguments. It holds no owner, and has no lock.
class CallCache {
 public:
  using Call = std::shared_ptr<CapturedCall>;

  /// What to do about a call.
  struct Advice {
    /// The call's work, if that is cached.
    Call cached{};
    /// Whether to try to capture the work, if it is not cached.
    bool capture = false;
    /// Whether to flush the run before the capture. A function may ignore the stream that it is
    /// given, and its work would then overtake the run. So this is true unless the function's
    /// latest capture had work in it.
    bool flush_first = false;
    /// The function's latest capture was empty.
    bool expects_no_work = false;
  };

  /// Returns the call's cache key. It is empty if the work may depend on host memory, and so must
  /// never be cached.
  [[nodiscard]] static std::optional<CallKey> key_of(const backend::Invocation& invocation,
                                                     backend::Gpu& gpu);

  [[nodiscard]] Advice look_up(std::uintptr_t function, const std::optional<CallKey>& key);
  /// Records the outcome of a capture. `call` is null if the capture failed. Returns false if the
  /// capture is unusable.
  bool note(const backend::Invocation& invocation, const std::optional<CallKey>& key,
            const Call& call);
  void clear() noexcept;

 private:
  struct Function {
    /// How many captures in a row have been unusable, and how many more calls skip the capture as a
    /// result.
    unsigned failures = 0;
    unsigned skips = 0;
    /// Whether the function's latest capture had work in it. Empty before the first.
    std::optional<bool> had_work;
    bool has_allocated = false;
  };

  struct KeyHash {
    inline std::size_t operator()(const CallKey& key) const noexcept { return key[0]; }
  };
  /// A key has a list, because a call that allocates needs a separate capture for each time that it
  /// occurs in a run.
  using Calls = std::unordered_map<CallKey, std::vector<Call>, KeyHash>;

  /// Returns the key's captures, or null if the key is unknown.
  [[nodiscard]] std::vector<Call>* find(const CallKey& key);
  void make_room();

  std::unordered_map<std::uintptr_t, Function> functions_;
  /// When `young_` is full it replaces `old_`. An old call that is used becomes young again.
  Calls young_;
  Calls old_;
  std::size_t young_calls_ = 0;
  /// Numbers the calls that have no key.
  std::uint64_t unkeyed_ = 0;
};

}  // namespace tenure::cuda
