/// Executables. A replay stamps only the executable, and not each owner that its nodes use. A
/// change passes the executable's stamps to the owners that it replaces, and a drop passes them to
/// all the owners. That is also how the pending budget counts their memory.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {

/// The `CUgraphExec` of an `Executable`. Destroying it can wait for the whole device, and stall
/// every thread's launches. So the instance outlives the `Executable`, whose arguments can then be
/// released without that wait.
class Instance {
 public:
  /// What the executable knows when it is released.
  struct AtRelease {
    std::size_t nodes = 0;
    /// If true, the native executable keeps arguments alive, so its destruction must not be put
    /// off.
    bool has_user_objects = false;
    /// All the owners that raw launches may still be using. Empty unless the native handle was
    /// given out.
    std::vector<Handle> used_by_raw_launches{};
  };

  /// Instantiates the table's graph. The caller must have locked the table's `copies`. Whoever
  /// holds the instance must keep the device and this plugin alive.
  Instance(const NodeTable& table, unsigned long long flags, std::span<const FillNode> fills)
      : gpu_(*table.gpu.device),
        source_(table.copies),
        native_(std::make_shared<NativeExecutable>(gpu_, table.scopes[0].graph, flags, fills)) {}
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { destroy(); }

  /// Valid until `retire`.
  [[nodiscard]] CUgraphExec get() const noexcept { return native_->get(); }
  [[nodiscard]] bool fills_can_grow() const noexcept { return native_->fills_can_grow(); }
  [[nodiscard]] bool retired() const noexcept { return retired_; }

  /// Arranges for the instance to be destroyed, with no call to the driver.
  static void retire(const GraphDevice& gpu, const std::shared_ptr<Instance>& instance,
                     AtRelease last) {
    const bool has_raw_launches = !last.used_by_raw_launches.empty();
    const bool awaits_idle = !last.has_user_objects && weight_waiting < most_weight_waiting;
    if (awaits_idle) weight_waiting += instance->weight_ = least_weight + last.nodes;
    instance->used_by_raw_launches_ = std::move(last.used_by_raw_launches);
    instance->retired_ = true;

    const Handle end = run_at_release(
        awaits_idle ? gpu.kinds.retired : gpu.kinds.cleanup, gpu.origin,
        [instance] { instance->destroy(); }, gpu.device);
    if (has_raw_launches) {
      (void)run_at_release(
          gpu.kinds.cleanup, end, [instance] { instance->outlast_raw_launches(); }, gpu.device);
    }
  }

  /// Destroys a retired instance, unless that has been done. This can wait for the device.
  void destroy() noexcept {
    outlast_raw_launches();
    const std::scoped_lock lock(mutex_);
    weight_waiting -= std::exchange(weight_, 0);
    if (native_) release_quietly([this] { source_->destroy_when_safe(std::move(native_)); });
  }

 private:
  /// Keeps `used_by_raw_launches_` alive until the raw launches have finished. A user object cannot
  /// be attached to an executable. But the driver orders an upload behind every earlier launch, on
  /// any stream, so this queues an upload that retains the owners.
  void outlast_raw_launches() noexcept {
    const DeferralScope deferral;
    const std::scoped_lock lock(mutex_);
    if (used_by_raw_launches_.empty()) return;
    release_quietly([this] {
      // If the upload cannot be queued, the owners are leaked, which is safe.
      auto all = std::make_unique<std::vector<Handle>>(std::exchange(used_by_raw_launches_, {}));
      Undo leak([&] { [[maybe_unused]] const auto* leaked = all.release(); });
      const Stream stream = backend::Handles::wrap(gpu_).create_stream();
      stream.enqueue({Group(*all)}, [this](void* queue) {
        check(RelaxedScope(static_cast<CUcontext>(gpu_.native()))
                  ->cuGraphUpload(get(), static_cast<CUstream>(queue)),
              "wait for an executable's raw launches");
      });
      leak.dismiss();
    });
  }

  // A device may never be idle, so at most 256 small executables, or fewer large ones, wait for
  // that. An executable's weight is its number of nodes plus `least_weight`.
  static constexpr std::size_t least_weight = 1024;
  static constexpr std::size_t most_weight_waiting = 256 * least_weight;
  static inline std::atomic<std::size_t> weight_waiting{0};

  backend::Gpu& gpu_;
  const std::shared_ptr<GraphCopies> source_;
  std::atomic<bool> retired_{false};
  detail::Mutex<detail::Lock::retired_executable> mutex_;
  /// Empty after `destroy`.
  std::shared_ptr<NativeExecutable> native_;
  std::vector<Handle> used_by_raw_launches_;
  /// This instance's share of what waits for an idle device.
  std::size_t weight_ = 0;
};

namespace {

const char* reason(CUgraphExecUpdateResult result) {
  switch (result) {
    case CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED:
      return "the topology changed";
    case CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED:
      return "a node's type changed";
    case CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED:
    case CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE:
      return "a kernel changed in a way that is not supported";
    case CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED:
      return "a node's parameters changed in a way that is not supported";
    case CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED:
      return "a node's attributes changed, such as its cooperative or priority option";
    case CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED:
      return "a node cannot be updated";
    default:
      return "it gave no reason";
  }
}

void require_complete(const NodeTable& table, const char* operation) {
  const auto open = [](const auto& entry) { return !entry.second; };
  if (std::ranges::any_of(table.allocations, open)) {
    throw UsageError(text("{}: an allocation node has no free node; add one", operation));
  }
  if (std::ranges::any_of(table.conditions, open)) {
    throw UsageError(text("{}: a condition decides no node; add its conditional node", operation));
  }
}

/// Whether the driver lets the graph have only one executable. Needs the graph's lock.
bool is_exclusive(NodeTable& table) {
  return (table.types() & (memory_nodes | bit(NodeType::conditional))) != 0;
}

class Executable final : public backend::Executable {
 public:
  explicit Executable(NodeTable& table)
      : backend::Executable(table.gpu.kinds.executable, Handle(table.gpu.origin)),
        gpu_(table.gpu),
        source_(table.identity) {
    allow_edge_changes();
    require_outside_callback("instantiate a graph");
    destroy_dropped_executables(table);
    const DeferralScope deferral;
    const std::scoped_lock lock(table.mutex);
    require_complete(table, "instantiate a graph");
    if (is_exclusive(table) && !table.instance.expired()) {
      throw UsageError(
          "instantiate a graph: a graph with memory or conditional nodes can have only one "
          "executable at a time; drop the other executable first");
    }
    has_user_objects_ = table.has_user_objects;
    history_ = table.history;
    source_was_exposed_ = table.exposed;
    slots_.resize(table.records.size());
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const NodeTable::Record& record = table.records[i];
      slots_[i].serial = record.serial;
      slots_[i].content = record.content;
      heeds_priorities_ |= record.has_priority;
    }
    extras_ = table.extras;
    visit_held([this](Owner& owner) { inherit_readiness(owner); });
    const std::vector<FillNode> fills = table.fills();
    limits_ = PatchLimits(*gpu_.device, table.graphs());
    const std::scoped_lock copies(table.copies->mutex);
    table.without_user_objects([&] {
      instance_ = std::make_shared<Instance>(
          table, heeds_priorities_ ? CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY : 0, fills);
    });
    executable_ = instance_->get();
    if (instance_->fills_can_grow()) limits_.let_grow(fills);
    table.instance = instance_;
  }

  ~Executable() override {
    release_quietly([this] {
      Instance::AtRelease last{.nodes = slots_.size(), .has_user_objects = has_user_objects_};
      if (exposed_) {
        std::vector<Handle>& used = last.used_by_raw_launches = std::move(superseded_);
        visit_held([&](Owner& owner) { used.push_back(Handle::share(owner)); });
      }
      Instance::retire(gpu_, instance_, std::move(last));
    });
  }

  void* native() override {
    exposed_ = true;
    wait_until_ready(Handle::share(*this));
    return executable_;
  }

  void launch_on(const Stream& stream) override {
    if (detail::any_interruption) detail::refuse_interrupted(*this);
    std::optional<detail::Traced> range;
    if (detail::tracer != nullptr) {
      const std::string label = detail::label_of(*this);
      range.emplace(label.empty() ? "replay" : "replay " + label);
    }
    replay(queue_of(stream, "replay a graph"));
    // A communicator that failed during the launch may not have seen this replay, so check again.
    if (detail::any_interruption) detail::refuse_interrupted(*this);
  }

  [[nodiscard]] backend::GraphAccesses accesses() const override {
    backend::GraphAccesses all;
    const auto add = [&all](const Handle& owner, const detail::Extent& extent) {
      all.accesses.push_back({all.owners.emplace_back(owner).owner(), extent});
    };
    const std::scoped_lock lock(mutex_);
    for (const Slot& slot : slots_) {
      const std::span<const Handle> owners = slot.content.owners();
      all.nodes.push_back({slot.content.kernel(), owners.size()});
      for (std::size_t i = 0; i < owners.size(); ++i) add(owners[i], slot.content.extents()[i]);
    }
    all.nodes.push_back({nullptr, extras_.size()});
    for (const Handle& extra : extras_) add(extra, {.unchecked = true});
    return all;
  }

  /// An upload runs no node, so it needs no ordering and is not submitted as a command.
  void upload(const Stream& stream) override {
    constexpr const char* operation = "upload a graph";
    backend::Stream& queue = queue_of(stream, operation);
    const std::array<Owner*, 1> uses{this};
    Work work(queue, uses);
    if (work.capturing())
      refuse(operation, "the stream is being captured; use graph.embed instead");
    const std::scoped_lock lock(mutex_);
    const ContextScope api(context_for(queue.queue(), gpu_.context));
    check(api->cuGraphUpload(executable_, static_cast<CUstream>(queue.queue())), operation);
    work.commit();
  }

  void update(backend::Graph& graph) override {
    require_outside_callback("update an executable");
    NodeTable& table = whole_table_of(graph, "update an executable");
    const std::vector<Handle> incoming = [&table] {
      const std::scoped_lock lock(table.mutex);
      return table.held();
    }();
    for (const Handle& owner : incoming) refuse_cycle(*owner.owner());
    {
      const Locks locks(table, *this);
      require_complete(table, "update an executable");
      take_all_from(table);
    }
    if (exposed_) wait_until_ready(Handle::share(*this));
  }

  void set_enabled(backend::Graph& source, NodeId id, bool enabled) override {
    require_outside_callback("enable a node");
    const Locks locks(table_of(source), *this);
    const NodeTable::Record& record = find(table_of(source), id, "enable a node");
    if (record.type > NodeType::fill) {
      throw UsageError(
          text("enable a node: it is a {} node; only kernel, copy and fill nodes can "
               "be disabled",
               to_string(record.type)));
    }
    const ContextScope api(table_of(source).context_of(record));
    check(api->cuGraphNodeSetEnabled(executable_, record.node, enabled), "enable a node");
  }

  void change(backend::Graph& source, NodeId id, const backend::Command& command) override {
    require_outside_callback("change a node");
    for (const backend::Access& access : command.accesses) admit(*access.owner);
    {
      const Locks locks(table_of(source), *this);
      const NodeTable::Record& record = find(table_of(source), id, "change a node");
      CUcontext context = table_of(source).context_of(record);
      const ContextScope current(context);
      replace(record, context, slots_[id.index].content, command);
    }
    if (exposed_) [[unlikely]]
      wait_until_ready(Handle::share(*this));
  }

  void change_argument(backend::Graph& source, NodeId id, std::size_t index,
                       backend::Argument&& argument) override {
    require_outside_callback("change an argument");
    for_each_owner_of(argument, [this](Owner& owner) { admit(owner); });
    {
      const Locks locks(table_of(source), *this);
      const NodeTable::Record& record = find(table_of(source), id, "change an argument");
      const ContextScope current(table_of(source).context_of(record));
      replace_argument(record.node, slots_[id.index].content, index, argument);
    }
    if (exposed_) [[unlikely]]
      wait_until_ready(Handle::share(*this));
  }

 private:
  /// What one node does in this executable. The slot's index is the node's index in the source
  /// graph.
  struct Slot {
    std::uint32_t serial = 0;
    Content content;
  };

  struct Locks {
    Locks(NodeTable& table, Executable& executable)
        : version(executable.version_), first(table.mutex), second(executable.mutex_) {}
    // The version rises last, so that a replay which reads the new version also sees the new
    // readiness.
    ~Locks() { detail::publish(version, version + 1); }

    std::atomic<std::uint64_t>& version;
    DeferralScope deferral;
    std::scoped_lock<decltype(NodeTable::mutex)> first;
    std::scoped_lock<detail::Mutex<detail::Lock::executable>> second;
  };

  template <class Visit>
  void visit_held(const Visit& visit) const {
    for (const Slot& slot : slots_) {
      for (const Handle& owner : slot.content.owners()) visit(*owner.owner());
    }
    for (const Handle& extra : extras_) visit(*extra.owner());
  }

  void for_each_owner(const Visitor& visit) const override {
    visit(*gpu_.origin.owner());
    const std::scoped_lock lock(mutex_);
    visit_held(visit);
    for (const Handle& kept : superseded_) visit(*kept.owner());
  }

  backend::Stream& queue_of(const Stream& stream, const char* operation) const {
    backend::Stream& queue = backend::Handles::get(stream, operation);
    if (queue.device().place() != gpu_.device->place()) {
      throw UsageError(
          text("{}: the executable is on {}, but the stream is on {}; use a stream of the "
               "executable's device",
               operation, to_string(gpu_.device->place()), to_string(queue.device().place())));
    }
    return queue;
  }

  void replay(backend::Stream& stream) {
    const backend::Access access{this};
    for (bool launched = false; !launched;) {
      const auto launch = [&, version = version_.load()](void* queue) {
        // A change since the version was read may have added memory that the stream has not waited
        // for. The loop then submits the replay again.
        if (version != version_) return;
        check(api_.cuGraphLaunch(executable_, static_cast<CUstream>(queue)), "replay a graph");
        launched = true;
      };
      stream.submit({backend::Replay{this, &mutex_, backend::Foreign::of(launch)}, {&access, 1}});
    }
  }

  const NodeTable::Record& find(NodeTable& table, NodeId id, const char* operation) const {
    const NodeTable::Record& record = table.at(id, operation);
    if (table.identity != source_ || id.index >= slots_.size() ||
        slots_[id.index].serial != id.serial) {
      refuse(operation,
             "the node was not in the graph when this executable was made; pass a node of the "
             "instantiated graph, or instantiate again");
    }
    return record;
  }

  void admit(Owner& owner) {
    require_own_memory(gpu_, source_, owner);
    refuse_cycle(owner);
  }

  // `let_go` and `hand_over` can throw, so they are called before the driver. They do no harm if
  // the driver's call then fails.

  void let_go(Owner& owner) {
    pass_stamps_to(owner);
    if (exposed_) [[unlikely]]
      superseded_.push_back(Handle::share(owner));
  }

  void hand_over(std::span<const Handle> before, std::span<const Handle> after) {
    for (const Handle& owner : before) let_go(*owner.owner());
    for (const Handle& owner : after) inherit_readiness(*owner.owner());
  }

  void hand_over(const Handle& before, Owner& after) {
    if (before.owner() != &after) let_go(*before.owner());
    inherit_readiness(after);
  }

  void replace(const NodeTable::Record& record, CUcontext context, Content& content,
               const backend::Command& command) {
    CUgraphNode node = record.node;
    content.check_change(record.type, command);
    if (const auto* fill = command.as<backend::Fill>()) limits_.check_change(node, *fill);
    if (content.has_room_for(command)) [[likely]] {
      for (const Handle* held = content.owners().data();
           const backend::Access& access : command.accesses) {
        hand_over(*held++, *access.owner);
      }
      return content.change(executable_, node, command, context);
    }
    const auto* launch = command.as<backend::Launch>();
    if (launch != nullptr && content.kernel() == nullptr) {
      require_options(node, limits_.cluster_of(node), *launch);
    }
    const Cluster cluster = launch != nullptr ? limits_.check_change(node, *launch) : Cluster{};
    Content fresh(command);
    hand_over(content.owners(), fresh.owners());
    patch_node(executable_, node, fresh.step(), context);
    if (launch != nullptr) limits_.set_cluster(node, cluster);
    content = std::move(fresh);
  }

  void replace_argument(CUgraphNode node, Content& content, std::size_t index,
                        backend::Argument& argument) {
    detail::Number room;
    content.check_change(index, argument, room);
    const std::span<const Handle> replaced = content.owners(index);
    if (Content::has_room_for(replaced, argument)) [[likely]] {
      if (argument.owner != nullptr) hand_over(replaced.front(), *argument.owner);
      return content.change(executable_, node, index, replaced, argument);
    }
    Content fresh(content, index, argument);
    hand_over(replaced, fresh.owners(index));
    patch_node(executable_, node, fresh.step(), nullptr);
    content = std::move(fresh);
  }

  void take_all_from(NodeTable& table) {
    (void)table.types();  // Catches up with raw changes.
    if (!heeds_priorities_ &&
        std::ranges::any_of(table.records, &NodeTable::Record::has_priority)) {
      refuse("update an executable",
             "a node has a priority, which an executable that had none would ignore; instantiate "
             "the graph instead");
    }
    PatchLimits::Update update = limits_.check_update(table.graphs());
    // The driver does not report how it pairs the nodes. The pairs are known only if both graphs
    // were built by the same calls.
    const bool alike = table.history == history_ && table.records.size() == slots_.size() &&
                       (!(table.exposed || source_was_exposed_) ||
                        (table.identity == source_ && update.pairs_same_nodes));
    std::vector<Handle> extras = alike ? table.extras : table.held();
    hand_over(extras_, extras);
    std::vector<std::pair<Content*, Content>> changes;
    const Content unknown;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const Content& next = alike ? table.records[i].content : unknown;
      if (slots_[i].content.same_as(next)) {
        hand_over({}, next.owners());  // The owners may have a new producer to wait for.
        continue;
      }
      hand_over(slots_[i].content.owners(), next.owners());
      changes.emplace_back(&slots_[i].content, next);
    }

    table.without_user_objects([&] {
      CUgraphExecUpdateResultInfo info{};
      const CUresult result = api_.cuGraphExecUpdate(executable_, table.scopes[0].graph, &info);
      if (result == CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) refuse_update(table, info);
      check(result, "update an executable");
    });
    for (auto& [content, next] : changes) *content = std::move(next);
    extras_ = std::move(extras);
    limits_.set_clusters(std::move(update));
    has_user_objects_ |= table.has_user_objects;
  }

  [[noreturn]] static void refuse_update(const NodeTable& table,
                                         const CUgraphExecUpdateResultInfo& info) {
    std::string where;
    const auto node = std::ranges::find(table.records, info.errorNode, &NodeTable::Record::node);
    if (info.errorNode != nullptr && node != table.records.end()) {
      where = text(", at {} node {}", to_string(node->type), node - table.records.begin());
      const auto label = table.labels.find(table.id_of(*node).index);
      if (label != table.labels.end()) where += text(" ('{}')", label->second);
    }
    const bool is_copy = node != table.records.end() && node->type == NodeType::copy;
    if (is_copy && info.result == CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED) {
      where += text(" ({})", copy_node_rule);
    }
    throw UsageError(
        text("update an executable: the driver refused: {}{}; instantiate the graph instead",
             reason(info.result), where));
  }

  const Driver& api_ = cu();
  const GraphDevice gpu_;
  const std::uint64_t source_;
  std::shared_ptr<Instance> instance_;
  std::uint64_t history_ = 0;
  bool source_was_exposed_ = false;
  bool has_user_objects_ = false;
  bool heeds_priorities_ = false;
  CUgraphExec executable_ = nullptr;
  std::atomic<bool> exposed_{false};

  mutable detail::Mutex<detail::Lock::executable> mutex_;
  std::atomic<std::uint64_t> version_{0};
  std::vector<Slot> slots_;
  PatchLimits limits_;
  std::vector<Handle> extras_;
  std::vector<Handle> superseded_;
};

}  // namespace

void destroy_dropped_executables(NodeTable& table) {
  require_outside_callback("use a graph");
  const DeferralScope deferral;
  std::shared_ptr<Instance> last;  // Outlives the lock, since it may be the last reference.
  std::unique_lock lock(table.mutex);
  last = table.instance.lock();
  if (last && last->retired() && is_exclusive(table)) {
    lock.unlock();
    last->destroy();
    lock.lock();
    if (table.instance.lock() == last) table.instance.reset();
  }
  lock.unlock();
  const std::scoped_lock copies(table.copies->mutex);
  table.copies->put_off.clear();
}

Ref<backend::Executable> make_executable(NodeTable& table) { return make_owner<Executable>(table); }

}  // namespace tenure::cuda
