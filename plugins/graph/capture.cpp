/// Captures that Tenure begins. Each goes into a new graph, so one that fails harms no other.
module;
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>
module tenure_cuda.graphs;

import :temporaries;

namespace tenure::cuda {
namespace {

struct Progress {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  /// What the stream's next node would follow.
  std::vector<CUgraphNode> tail;
};

Progress progress_of(const ContextScope& api, void* stream) {
  Progress progress;
  const CUgraphNode* tail = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(api->cuStreamGetCaptureInfo(static_cast<CUstream>(stream), &progress.status, &progress.id,
                                    &progress.graph, &tail, &edges, &count),
        "inspect a capture");
  if (progress.status == CU_STREAM_CAPTURE_STATUS_ACTIVE) progress.tail.assign(tail, tail + count);
  return progress;
}

/// The green context of a partition's stream, and otherwise `primary`.
CUcontext context_of(const ContextScope& api, void* stream, CUcontext primary) {
  CUgreenCtx green = nullptr;
  check(api->cuStreamGetGreenCtx(static_cast<CUstream>(stream), &green), "get a stream's context");
  CUcontext context = primary;
  if (green != nullptr) check(api->cuCtxFromGreenCtx(&context, green), "get a stream's context");
  return context;
}

std::vector<CUgraphNode> loose_ends(const Progress& progress) {
  std::vector<CUgraphNode> open = nodes_of(progress.graph);
  std::erase_if(open, [&](CUgraphNode node) {
    return !is_leaf(node) || std::ranges::count(progress.tail, node) != 0;
  });
  return open;
}

/// Whether the stream does not follow some captured work. Events' nodes do not count: NCCL adds
/// those to the graph itself, beside the stream, to order it with its other graphs.
bool has_open_fork(const Progress& progress) {
  if (loose_ends(progress).empty()) return false;
  std::unordered_set<CUgraphNode> followed;
  for (std::vector<CUgraphNode> open = progress.tail; !open.empty();) {
    CUgraphNode node = open.back();
    open.pop_back();
    if (!followed.insert(node).second) continue;
    std::ranges::copy(edges_of(node, false).nodes, std::back_inserter(open));
  }
  return std::ranges::any_of(nodes_of(progress.graph), [&](CUgraphNode node) {
    if (followed.contains(node)) return false;
    const NodeType type = type_of(node);
    return type != NodeType::record && type != NodeType::wait;
  });
}

class Capture final : public backend::Capture {
 public:
  Capture(const Site& site, backend::Stream& stream)
      : backend::Capture(site.kinds.capture, Handle::share(stream)),
        stream_(stream),
        queue_(static_cast<CUstream>(stream.queue())),
        store_(make_owner<Store>(site)) {}

  void begin() {
    if (queue_ == CU_STREAM_LEGACY || queue_ == CU_STREAM_PER_THREAD) {
      throw UsageError(
          "begin a capture: the legacy and per-thread default streams cannot be captured; create "
          "one");
    }
    const ContextScope api(store_->site.context);
    Work work(stream_, std::span<Owner* const>());
    if (work.diverted()) throw UsageError("begin a capture: the stream is already being captured");
    work.divert();
    const std::scoped_lock lock(state_of(stream_).capture_mutex);
    state_of(stream_).reused_in_capture = false;  // Another library's capture may have left it set.
    // Relaxed, so that it hinders no other code, and can end on any thread.
    check(api->cuStreamBeginCapture(queue_, CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture");
    Undo end([this] { discard(); });
    id_ = stream_.capture_id();
    stream_.device().set_recorder(id_, Ref<backend::Recorder>::share(*this));
    detail::set_capture_order(stream_, order_);
    end.dismiss();
  }

  void reuse_memory() override {
    const Ref<Temporaries> made = make_owner<Temporaries>(store_->site);
    const std::scoped_lock lock(state_of(stream_).capture_mutex);
    with_store([&] {
      store_->needs_its_order = true;
      temporaries_ = made;
    });
    state_of(stream_).capture_memory = made.get();
  }

  void capture(backend::Stream& stream, const backend::Command& command,
               const std::function<void()>& issue) override {
    hold_fork(stream);
    detail::set_capture_order(stream, order_);
    Temporaries* temporaries = nullptr;
    with_store([&] { temporaries = temporaries_.get(); });
    if (temporaries == nullptr) return retain_and_issue(stream, command, issue);
    state_of(stream).capture_memory = temporaries;
    temporaries->capture(
        stream, command,
        [&] { return progress_of(ContextScope(store_->site.context), stream.queue()).tail; },
        [&] { retain_and_issue(stream, command, issue); });
  }

  Ref<backend::Graph> end() override {
    try {
      detail::end_capture_order(*order_, &stream_);
    } catch (...) {
      abandon();
      throw;
    }
    excluding_enqueues([this] { finish(); });
    return make_graph(store_);
  }

  void abandon() noexcept override {
    release_quietly([this] { detail::end_capture_order(*order_, nullptr); });
    release_quietly([this] { excluding_enqueues([this] { discard(); }); });
  }

 private:
  void retain_and_issue(backend::Stream& stream, const backend::Command& command,
                        const std::function<void()>& issue) {
    void* queue = stream.queue();
    const NodeType type = type_of(command);
    if (type == NodeType::record || type == NodeType::wait) {
      // These become edges. But the driver lists the event with the capture, and crashes if another
      // thread destroys it while the capture goes on or ends.
      with_store([&] { events_.push_back(Handle::share(*command.uses.front())); });
      return issue();
    }

    // Held from before the driver has the work, so that no failure can leave a node without it.
    Content content = store_->bind(command);
    const std::span<const Handle> owners = content.owners();
    std::vector<Handle>& extras = store_->extras;
    const std::scoped_lock serial(issuing_);
    with_store([&] { extras.insert(extras.end(), owners.begin(), owners.end()); });
    if (type == NodeType::empty || type == NodeType::other) return issue();

    const ContextScope api(store_->site.context);
    CUcontext context = context_of(api, queue, store_->site.context);
    const std::vector<CUgraphNode> before = progress_of(api, queue).tail;
    issue();
    const std::vector<CUgraphNode> after = progress_of(api, queue).tail;
    if (after.size() != 1 || std::ranges::count(before, after[0]) != 0) return;
    with_store([&] {
      for (CUgraphNode earlier : before) store_->note(positions_[earlier] << 32U);
      Store::Record& record = store_->enter(after[0], 0, type);
      record.has_priority = content.has_priority();
      record.content = std::move(content);
      record.context = context;
      extras.resize(extras.size() - owners.size());
      positions_[after[0]] = store_->id_of(record).index;
    });
  }

  /// Runs `end` while no thread is giving any of the capture's streams a command. So each command
  /// is either wholly in the graph, or finds the capture over and runs.
  template <class End>
  void excluding_enqueues(const End& end) {
    std::vector<backend::Stream*> streams{&stream_};
    // What was kept for work from before the capture can be fenced again afterwards.
    const Undo stamp_held([&] {
      try {
        for (backend::Stream* stream : streams) detail::stamp_held(*stream);
      } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): the next enqueue does it.
      }
    });
    const DeferralScope deferral;
    const std::scoped_lock membership(detail::capture_membership_mutex());
    with_store([&] {
      for (const Ref<backend::Stream>& fork : forks_) streams.push_back(fork.get());
    });
    std::vector<std::unique_lock<std::recursive_mutex>> locks;
    locks.reserve(streams.size());
    for (backend::Stream* stream : streams) locks.emplace_back(state_of(*stream).capture_mutex);
    std::vector<std::unique_lock<std::mutex>> ending;
    ending.reserve(streams.size());
    for (backend::Stream* stream : streams) ending.emplace_back(state_of(*stream).ending_mutex);
    for (backend::Stream* stream : streams) {
      detail::set_capture_order(*stream, nullptr);
      state_of(*stream).capture_memory = nullptr;
      state_of(*stream).reused_in_capture = false;
    }
    end();
  }

  void finish() {
    const ContextScope api(store_->site.context);
    Undo stop([this] { discard(); });
    const Progress progress = progress_of(api, queue_);
    if (progress.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      throw UsageError(
          "end a capture: a call that is illegal in a capture, such as a raw synchronize, spoilt "
          "it");
    }
    if (has_open_fork(progress)) {
      throw UsageError(
          "end a capture: a stream that was forked from it has not joined; make the captured "
          "stream wait for it");
    }
    stop.dismiss();
    stream_.device().set_recorder(id_, {});
    CUgraph graph = nullptr;
    check(api->cuStreamEndCapture(queue_, &graph), "end a capture");
    with_store([&] { store_->scopes[0] = {.graph = graph, .stale = true}; });
  }

  void discard() noexcept {
    release_quietly([this] {
      stream_.device().set_recorder(id_, {});
      const RelaxedScope api(store_->site.context);
      const Undo end([&] {
        CUgraph graph = nullptr;
        if (api->cuStreamEndCapture(queue_, &graph) == CUDA_SUCCESS) api->cuGraphDestroy(graph);
      });
      // Joining what is open lets the driver end it without an error.
      const Progress progress = progress_of(api, queue_);
      if (progress.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
      if (std::vector<CUgraphNode> open = loose_ends(progress); !open.empty()) {
        api->cuStreamUpdateCaptureDependencies(queue_, open.data(), nullptr, open.size(),
                                               CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
      }
    });
  }

  void for_each_owner(const Visitor& visit) const override {
    visit(*store_);
    const std::scoped_lock lock(store_->mutex);
    for (const Handle& fork : forks_) visit(*fork.owner());
    for (const Handle& event : events_) visit(*event.owner());
    if (temporaries_) visit(*temporaries_);
  }

  /// Destroying a stream while it is in a capture would spoil that.
  void hold_fork(backend::Stream& stream) {
    if (&stream == &stream_) return;
    with_store([&] {
      if (std::ranges::count(forks_, &stream, &Handle::owner) == 0) {
        forks_.push_back(Ref<backend::Stream>::share(stream));
      }
    });
  }

  template <class Action>
  void with_store(const Action& action) {
    const DeferralScope deferral;
    const std::scoped_lock lock(store_->mutex);
    action();
  }

  backend::Stream& stream_;
  CUstream queue_;
  Ref<Store> store_;
  const std::shared_ptr<detail::CaptureOrder> order_ = detail::begin_capture_order();
  // Guarded by the store's mutex.
  std::vector<Ref<backend::Stream>> forks_;
  std::vector<Handle> events_;
  Ref<Temporaries> temporaries_;

  std::uint64_t id_ = 0;
  /// Keeps each command with its node when threads share the capture.
  std::recursive_mutex issuing_;
  std::unordered_map<CUgraphNode, std::uint64_t> positions_;
};

}  // namespace

Ref<backend::Capture> begin_capture(const Site& site, backend::Stream& stream) {
  Ref<Capture> capture = make_owner<Capture>(site, stream);
  capture->begin();
  return capture;
}

}  // namespace tenure::cuda
