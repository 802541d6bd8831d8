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
  /// Empty for ordinary host memory, whose copies are over when they return. Also empty for managed
  /// memory and other devices' memory, where a node has rules of its own.
  [[nodiscard]] static std::optional<Operand> at(const void* data, backend::Gpu& gpu);

  bool on_host;
  /// Pool, virtual or shareable memory. The driver patches no side of a copy between such memory
  /// and any other.
  bool mapped;
  std::uint64_t allocation;
};

/// A stream that runs nothing, and is there to be captured.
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

class CapturedCall {
 public:
  /// Calls the function. Throws what the function throws, and `UsageError` if its work cannot be
  /// captured, or could go wrong in a replay.
  CapturedCall(backend::Gpu& gpu, const CaptureStream& stream, backend::Foreign call);
  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;
  ~CapturedCall();

  [[nodiscard]] inline bool is_empty() const noexcept { return is_empty_; }
  /// The driver can neither copy nor patch a graph with allocation nodes. So such a call is used up
  /// by `add_to` or `launch`. It has a second graph, so that `launch` works after a failed build.
  [[nodiscard]] inline bool allocates() const noexcept { return !own_memory_.empty(); }
  [[nodiscard]] std::size_t allocated_bytes() const noexcept;
  [[nodiscard]] inline bool copies_host_memory() const noexcept { return copies_host_memory_; }
  /// False once the call is used up, or the memory of a copy or fill has been freed.
  [[nodiscard]] bool is_usable() const;

  /// Says which call this is the work of.
  void identify(CallKey key, const backend::Invocation& invocation) noexcept;
  /// Equal for two captures that do equal work.
  [[nodiscard]] inline CallKey identity() const noexcept { return identity_; }
  /// Equal for two captures of which one can be patched into the other.
  [[nodiscard]] inline std::uint64_t shape() const noexcept { return shape_; }

  // The device's context must be current for the next three.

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
  /// What the allocation nodes give, and how many free nodes there are.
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
    /// Otherwise, whether to try to capture the work.
    bool capture = false;
    /// The function may ignore the stream that it is given.
    bool flush_first = false;
    /// The function's latest capture was empty.
    bool expects_no_work = false;
  };

  /// Empty if the work may depend on host memory, and so must never be cached.
  [[nodiscard]] static std::optional<CallKey> key_of(const backend::Invocation& invocation,
                                                     backend::Gpu& gpu);

  [[nodiscard]] Advice look_up(std::uintptr_t function, const std::optional<CallKey>& key);
  /// Notes a capture, which is null if it failed. False if the capture is of no use.
  bool note(const backend::Invocation& invocation, const std::optional<CallKey>& key,
            const Call& call);
  void clear() noexcept;

 private:
  struct Function {
    /// How many captures in a row have been of no use, and how many tries are left out for that.
    unsigned failures = 0;
    unsigned skips = 0;
    /// Whether the function's latest capture had work in it. Empty before the first.
    std::optional<bool> had_work;
    bool has_allocated = false;
  };

  struct KeyHash {
    inline std::size_t operator()(const CallKey& key) const noexcept { return key[0]; }
  };
  /// A call that allocates needs a capture for each of its places in a run.
  using Calls = std::unordered_map<CallKey, std::vector<Call>, KeyHash>;

  /// Null if the key is unknown.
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
