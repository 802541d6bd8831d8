/// Captures that Tenure begins. Each goes into a new graph, which can then be embedded. Capturing
/// straight into a conditional's body would let a failed capture damage the outer graph.
module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

struct NativeCapture {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  /// The nodes that the stream's next node would depend on.
  std::vector<CUgraphNode> tail;
};

NativeCapture capture_of(const ContextScope& api, void* stream) {
  NativeCapture capture;
  const CUgraphNode* tail = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(api->cuStreamGetCaptureInfo(static_cast<CUstream>(stream), &capture.status, &capture.id,
                                    &capture.graph, &tail, &edges, &count),
        "inspect a capture");
  if (capture.status == CU_STREAM_CAPTURE_STATUS_ACTIVE) capture.tail.assign(tail, tail + count);
  return capture;
}

std::vector<CUgraphNode> loose_ends(const NativeCapture& capture) {
  std::vector<CUgraphNode> open = nodes_of(capture.graph);
  std::erase_if(open, [&](CUgraphNode node) {
    return !is_leaf(node) || std::ranges::count(capture.tail, node) != 0;
  });
  return open;
}

/// Whether some captured work has not joined the stream. Event nodes do not count: NCCL adds those
/// directly to the graph, outside any stream, to order the graph with its other graphs.
bool has_open_fork(const NativeCapture& capture) {
  if (loose_ends(capture).empty()) return false;
  std::unordered_set<CUgraphNode> followed;
  for (std::vector<CUgraphNode> open = capture.tail; !open.empty();) {
    CUgraphNode node = open.back();
    open.pop_back();
    if (!followed.insert(node).second) continue;
    std::ranges::copy(edges_of(node, false).nodes, std::back_inserter(open));
  }
  return std::ranges::any_of(nodes_of(capture.graph), [&](CUgraphNode node) {
    if (followed.contains(node)) return false;
    const NodeType type = type_of(node);
    return type != NodeType::record && type != NodeType::wait;
  });
}

class Capture final : public backend::GraphCapture {
 public:
  Capture(const GraphDevice& gpu, backend::Stream& stream, bool reuse_memory)
      : GraphCapture(gpu.kinds.capture, stream),
        queue_(static_cast<CUstream>(stream.queue())),
        table_(make_owner<NodeTable>(gpu)),
        temporaries_(reuse_memory ? make_temporaries(gpu) : Ref<CaptureMemory>()) {
    if (queue_ == CU_STREAM_LEGACY || queue_ == CU_STREAM_PER_THREAD) {
      throw UsageError(
          "begin a capture: the legacy and per-thread default streams cannot be captured; create a "
          "stream with device.create_stream");
    }
    table_->needs_its_order = reuse_memory;
  }

  Ref<backend::Graph> graph() override { return make_graph(table_); }

  Buffer allocate_temporary(backend::Stream& stream, Allocator& pool, std::size_t bytes) override {
    return temporaries_ ? temporaries_->allocate(stream, pool, bytes) : Buffer();
  }

 private:
  void for_each_owner(const Visitor& visit) const override {
    visit(*table_);
    if (temporaries_) visit(*temporaries_);
  }

  void begin_native() override {
    // The mode is relaxed, so that the capture restricts no other code, and can end on any thread.
    check(ContextScope(table_->gpu.context)
              ->cuStreamBeginCapture(queue_, CU_STREAM_CAPTURE_MODE_RELAXED),
          "begin a capture");
    is_open_ = true;
  }

  void record(backend::Stream& stream, const backend::Command& command) override {
    // A captured node stays in its stream's green context.
    if (const Handle& partition = stream.traits().partition) {
      if (!partitions_.contains(partition.owner())) {
        const backend::Access access = backend::untouched(*partition.owner());
        retain_and_issue(stream, {backend::Nothing{}, {&access, 1}});
        partitions_.insert(partition.owner());
      }
    }
    if (!temporaries_) return retain_and_issue(stream, command);
    temporaries_->capture(
        stream, command, [&] { return tail_of(stream); },
        [&] { retain_and_issue(stream, command); });
  }

  [[nodiscard]] std::vector<CUgraphNode> tail_of(backend::Stream& stream) const {
    return capture_of(ContextScope(table_->gpu.context), stream.queue()).tail;
  }

  void retain_and_issue(backend::Stream& stream, const backend::Command& command) {
    const NodeType type = type_of(command);
    if (type == NodeType::record || type == NodeType::wait)
      return issue(stream, command);  // In a capture, an event becomes an edge and no node.

    // The owners are held before the driver has the work, so no failure leaves a node without them.
    Content content = table_->bind(command);
    std::vector<Handle> held(content.owners().begin(), content.owners().end());
    for (std::size_t i = 0; type == NodeType::other && i < held.size(); ++i) {
      // Another library's work has no record in the table, so a mark carries the bytes that it
      // reads or writes.
      const backend::Access& access = command.accesses[i];
      if (access.extent.mode == detail::Mode::unknown) continue;
      held[i] = detail::mark(held[i], access.extent, access.layout);
      table_->admit(*held[i].owner());
    }
    std::unique_lock lock(table_->mutex);
    std::vector<Handle>& extras = table_->extras;
    extras.insert(extras.end(), held.begin(), held.end());
    lock.unlock();
    if (type == NodeType::empty || type == NodeType::other) return issue(stream, command);

    const std::vector<CUgraphNode> before = tail_of(stream);
    issue(stream, command);
    const std::vector<CUgraphNode> after = tail_of(stream);
    if (after.size() != 1 || std::ranges::count(before, after[0]) != 0) return;
    lock.lock();
    for (CUgraphNode earlier : before) table_->note(positions_[earlier] << 32U);
    NodeTable::Record& node = table_->enter(after[0], 0, type);
    node.has_priority = content.has_priority();
    node.content = std::move(content);
    node.context = static_cast<CUcontext>(stream.traits().context);
    extras.resize(extras.size() - held.size());
    positions_[after[0]] = table_->id_of(node).index;
  }

  void end_native() override {
    const ContextScope api(table_->gpu.context);
    const NativeCapture capture = capture_of(api, queue_);
    if (capture.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      throw UsageError(
          "end a capture: a call that is illegal in a capture, such as a raw synchronize, has "
          "invalidated it; move that call outside the capture");
    }
    if (has_open_fork(capture)) {
      throw UsageError(
          "end a capture: a stream that was forked from it has not joined; make the captured "
          "stream wait for it");
    }
    is_open_ = false;
    CUgraph made = nullptr;
    check(api->cuStreamEndCapture(queue_, &made), "end a capture");
    const std::scoped_lock lock(table_->mutex);
    table_->scopes[0] = {.graph = made, .stale = true};
  }

  void discard_native() noexcept override {
    if (!std::exchange(is_open_, false)) return;
    release_quietly([this] {
      const RelaxedScope api(table_->gpu.context);
      Undo end_anyway([&] {
        CUgraph made = nullptr;
        if (api->cuStreamEndCapture(queue_, &made) == CUDA_SUCCESS) api->cuGraphDestroy(made);
      });
      // Joining the open forks lets the driver end the capture without an error.
      const NativeCapture capture = capture_of(api, queue_);
      if (capture.status == CU_STREAM_CAPTURE_STATUS_NONE) end_anyway.dismiss();
      if (capture.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
      if (std::vector<CUgraphNode> open = loose_ends(capture); !open.empty()) {
        api->cuStreamUpdateCaptureDependencies(queue_, open.data(), nullptr, open.size(),
                                               CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
      }
    });
  }

  CUstream queue_;
  const Ref<NodeTable> table_;
  /// Empty unless the capture reuses memory.
  const Ref<CaptureMemory> temporaries_;

  // Guarded by the capture's lock.
  bool is_open_ = false;
  std::unordered_set<const Owner*> partitions_;
  /// Each node's index in the table.
  std::unordered_map<CUgraphNode, std::uint64_t> positions_;
};

}  // namespace

Ref<backend::GraphCapture> make_capture(const GraphDevice& gpu, backend::Stream& stream,
                                        bool reuse_memory) {
  return make_owner<Capture>(gpu, stream, reuse_memory);
}

}  // namespace tenure::cuda
