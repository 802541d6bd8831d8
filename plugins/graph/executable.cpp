/// Executables. A replay is one stamp, and an update passes the stamps to what it supersedes.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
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

void require_complete(const Store& store, const char* operation) {
  const auto open = [](const auto& entry) { return !entry.second; };
  if (std::ranges::any_of(store.allocations, open)) {
    throw UsageError(text("{}: an allocation node has no free node; add one", operation));
  }
  if (std::ranges::any_of(store.conditions, open)) {
    throw UsageError(text("{}: a condition decides no node; add its conditional node", operation));
  }
}

/// Whether the driver lets the graph have only one executable. Needs the graph's lock.
bool is_exclusive(Store& store) {
  return (store.types() & (memory_nodes | bit(NodeType::conditional))) != 0;
}

/// Destroys the graph's last executable now, if it has been dropped and would be in the way.
void make_way(Store& store) {
  const DeferralScope deferral;
  std::unique_lock lock(store.mutex);
  const std::shared_ptr<Instance> last = store.instance.lock();
  if (!last || !last->retired() || !is_exclusive(store)) return;
  lock.unlock();
  last->destroy();
  lock.lock();
  if (store.instance.lock() == last) store.instance.reset();
}

class Executable final : public backend::Executable {
 public:
  explicit Executable(Store& store)
      : backend::Executable(store.site.kinds.executable, Handle(store.site.origin)),
        site_(store.site),
        source_(store.identity) {
    allow_edge_changes();
    require_outside_callback("instantiate a graph");
    make_way(store);
    const DeferralScope deferral;
    const std::scoped_lock lock(store.mutex);
    require_complete(store, "instantiate a graph");
    if (is_exclusive(store) && !store.instance.expired()) {
      throw UsageError(
          "instantiate a graph: with memory or conditional nodes it has one executable at a time; "
          "drop the other first");
    }
    has_user_objects_ = store.has_user_objects;
    history_ = store.history;
    source_was_exposed_ = store.exposed;
    slots_.resize(store.records.size());
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const Store::Record& record = store.records[i];
      slots_[i].serial = record.serial;
      slots_[i].content = record.content;
      heeds_priorities_ |= record.has_priority;
    }
    extras_ = store.extras;
    visit_held([this](Owner& owner) { inherit_readiness(owner); });
    const std::vector<FillNode> fills = store.fills();
    limits_ = PatchLimits(*site_.device, store.graphs());
    instance_ = std::make_shared<Instance>(
        site_, store.scopes[0].graph,
        heeds_priorities_ ? CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY : 0, fills);
    executable_ = instance_->get();
    if (instance_->fills_can_grow()) limits_.let_grow(fills);
    store.instance = instance_;
  }

  ~Executable() override {
    release_quietly([this] {
      Instance::Remains remains{.nodes = slots_.size(), .has_user_objects = has_user_objects_};
      if (exposed_) {
        std::vector<Handle>& used = remains.used_by_raw_launches = std::move(superseded_);
        visit_held([&](Owner& owner) { used.push_back(Handle::share(owner)); });
      }
      Instance::retire(instance_, std::move(remains));
    });
  }

  void* native() override {
    exposed_ = true;
    wait_until_ready(Handle::share(*this));
    return executable_;
  }

  void launch_on(const Stream& stream) override {
    if (detail::any_interruption) detail::refuse_interrupted(*this);
    replay(stream);
    // One that began meanwhile may have missed this replay.
    if (detail::any_interruption) detail::refuse_interrupted(*this);
  }

  void replay(const Stream& stream) {
    constexpr const char* operation = "replay a graph";
    backend::Stream& queue = queue_of(stream, operation);
    std::optional<detail::Traced> range;
    if (detail::tracer != nullptr) {
      const std::string label = detail::label_of(*this);
      range.emplace(label.empty() ? "replay" : "replay " + label);
    }
    if (!state_of(queue).order.ordered && !detail::checking) {
      return enqueue(queue, operation, api_.cuGraphLaunch);
    }
    for (bool replayed = false; !replayed;) {
      const std::uint64_t version = version_;
      detail::replay_in_order(queue, *this, node_uses(), [&](const detail::Admission& admission) {
        replayed = try_enqueue(queue, operation, api_.cuGraphLaunch, version, &admission);
      });
    }
  }

  void upload(const Stream& stream) override {
    enqueue(queue_of(stream, "upload a graph"), "upload a graph", api_.cuGraphUpload);
  }

  void update(backend::Graph& graph) override {
    require_outside_callback("update an executable");
    Store& store = whole_store_of(graph, "update an executable");
    const std::vector<Handle> incoming = [&store] {
      const std::scoped_lock lock(store.mutex);
      return store.held();
    }();
    for (const Handle& owner : incoming) refuse_cycle(*owner.owner());
    {
      const Locks locks(store, *this);
      require_complete(store, "update an executable");
      take_all_from(store);
    }
    if (exposed_) wait_until_ready(Handle::share(*this));
  }

  void set_enabled(backend::Graph& source, NodeId id, bool enabled) override {
    require_outside_callback("enable a node");
    const Locks locks(store_of(source), *this);
    const Store::Record& record = find(store_of(source), id, "enable a node");
    if (record.type > NodeType::fill) {
      throw UsageError(
          text("enable a node: it is a {} node; only kernel, copy and fill nodes can "
               "be disabled",
               to_string(record.type)));
    }
    const ContextScope api(store_of(source).context_of(record));
    check(api->cuGraphNodeSetEnabled(executable_, record.node, enabled), "enable a node");
  }

  void change(backend::Graph& source, NodeId id, const backend::Command& command) override {
    require_outside_callback("change a node");
    for (Owner* owner : command.uses) admit(*owner);
    {
      const Locks locks(store_of(source), *this);
      const Store::Record& record = find(store_of(source), id, "change a node");
      CUcontext context = store_of(source).context_of(record);
      const ContextScope current(context);
      replace(record, context, slots_[id.index].content, command);
    }
    if (exposed_) wait_until_ready(Handle::share(*this));
  }

  void change_argument(backend::Graph& source, NodeId id, std::size_t index,
                       const backend::Argument& argument) override {
    require_outside_callback("change an argument");
    for_each_use(argument, [this](Owner& owner) { admit(owner); });
    {
      const Locks locks(store_of(source), *this);
      const Store::Record& record = find(store_of(source), id, "change an argument");
      const ContextScope current(store_of(source).context_of(record));
      replace_argument(record.node, slots_[id.index].content, index, argument);
    }
    if (exposed_) wait_until_ready(Handle::share(*this));
  }

 private:
  /// What the node with the same index in the source graph does here.
  struct Slot {
    std::uint32_t serial = 0;
    Content content;
  };

  struct Locks {
    Locks(Store& store, Executable& executable)
        : version(executable.version_), first(store.mutex), second(executable.mutex_) {}
    // Last, so that a replay which reads the new version also sees the new readiness.
    ~Locks() { detail::publish(version, version + 1); }

    std::atomic<std::uint64_t>& version;
    DeferralScope deferral;
    std::scoped_lock<decltype(Store::mutex)> first;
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
    visit(*site_.origin.owner());
    const std::scoped_lock lock(mutex_);
    visit_held(visit);
    for (const Handle& kept : superseded_) visit(*kept.owner());
  }

  std::vector<detail::NodeUse> node_uses() const {
    require_outside_callback("replay a graph");
    std::vector<detail::NodeUse> uses;
    const std::scoped_lock lock(mutex_);
    for (const Slot& slot : slots_) {
      const std::span<const Handle> owners = slot.content.owners();
      const Handle kernel = slot.content.kernel() != nullptr ? owners.front() : Handle();
      for (std::size_t i = 0; i < owners.size(); ++i) {
        uses.push_back({owners[i], slot.content.extents()[i], kernel});
      }
    }
    for (const Handle& extra : extras_) uses.push_back({extra, {.sparse = true}});
    return uses;
  }

  backend::Stream& queue_of(const Stream& stream, const char* operation) const {
    backend::Stream& queue = backend::Access::get(stream, operation);
    if (queue.device().place() != site_.device->place()) {
      throw UsageError(text("{}: it is of {}, and the stream of {}", operation,
                            to_string(site_.device->place()), to_string(queue.device().place())));
    }
    return queue;
  }

  using Call = decltype(Driver::cuGraphLaunch);

  void enqueue(backend::Stream& queue, const char* operation, Call call) {
    while (!try_enqueue(queue, operation, call, version_, nullptr)) {
    }
  }

  bool try_enqueue(backend::Stream& queue, const char* operation, Call call, std::uint64_t version,
                   const detail::Admission* admission) {
    const std::array<Owner*, 1> uses{this};
    Work work(queue, uses);
    if (work.diverted()) refuse(operation, "the stream is being captured; use graph.embed instead");
    if (admission != nullptr && !(*admission)(false)) return false;
    // Others may wait for an admitted tick, so it is taken even if nothing is queued.
    Undo commit([&] {
      if (admission != nullptr) work.commit();
    });
    const std::scoped_lock lock(mutex_);
    // A change since may have brought memory that this stream has not waited for.
    if (version != version_) return false;
    const ContextScope current(context_for(queue.queue(), site_.context));
    check(call(executable_, static_cast<CUstream>(queue.queue())), operation);
    commit.dismiss();
    work.commit();
    return true;
  }

  const Store::Record& find(Store& store, NodeId id, const char* operation) const {
    const Store::Record& record = store.at(id, operation);
    if (store.identity != source_ || id.index >= slots_.size() ||
        slots_[id.index].serial != id.serial) {
      refuse(operation, "it was not in the graph when this executable was made from it");
    }
    return record;
  }

  void admit(Owner& owner) {
    require_own_memory(site_, source_, owner);
    refuse_cycle(owner);
  }

  // These come before the driver's call, as they can fail, and do no harm if it does.

  void let_go(Owner& owner) {
    pass_stamps_to(owner);
    if (exposed_) superseded_.push_back(Handle::share(owner));
  }

  void hand_over(std::span<const Handle> before, std::span<const Handle> after) {
    for (const Handle& owner : before) let_go(*owner.owner());
    for (const Handle& owner : after) inherit_readiness(*owner.owner());
  }

  void hand_over(const Handle& before, Owner& after) {
    if (before.owner() != &after) let_go(*before.owner());
    inherit_readiness(after);
  }

  void replace(const Store::Record& record, CUcontext context, Content& content,
               const backend::Command& command) {
    content.check_change(record.type, command);
    if (const auto* fill = std::get_if<backend::Fill>(&command.operation)) {
      limits_.check_change(record.node, *fill);
    }
    if (content.has_room_for(command)) {
      for (const Handle* held = content.owners().data(); Owner* owner : command.uses) {
        hand_over(*held++, *owner);
      }
      set_node(executable_, record.node, command, context);
      content.assign(command);
      return;
    }
    rebuild(record.node, context, content, command);
  }

  void rebuild(CUgraphNode node, CUcontext context, Content& content,
               const backend::Command& command) {
    const auto* launch = std::get_if<backend::Launch>(&command.operation);
    if (launch != nullptr && content.kernel() == nullptr) {
      require_options(node, limits_.cluster_of(node), *launch->options);
    }
    const Cluster cluster = launch != nullptr ? limits_.check_change(node, *launch) : Cluster{};
    Content fresh(command);
    hand_over(content.owners(), fresh.owners());
    set_node(executable_, node, command, context);
    if (launch != nullptr) limits_.set_cluster(node, cluster);
    content = std::move(fresh);
  }

  void replace_argument(CUgraphNode node, Content& content, std::size_t index,
                        const backend::Argument& given) {
    detail::Number room;
    const backend::Argument argument = content.converted(index, given, room);
    content.check_change(index, argument);
    if (content.has_room_for(index, argument)) {
      if (argument.owner != nullptr) hand_over(content.owners(index).front(), *argument.owner);
      return content.change(executable_, node, index, argument);
    }
    rebuild(node, content, index, argument);
  }

  void rebuild(CUgraphNode node, Content& content, std::size_t index,
               const backend::Argument& argument) {
    Content fresh(content, index, argument);
    hand_over(content.owners(index), fresh.owners(index));
    fresh.apply(executable_, node);
    content = std::move(fresh);
  }

  void take_all_from(Store& store) {
    (void)store.types();  // Catches up with raw changes.
    if (!heeds_priorities_ && std::ranges::any_of(store.records, &Store::Record::has_priority)) {
      refuse("update an executable",
             "a node has a priority, which an executable that had none would ignore; instantiate "
             "the graph instead");
    }
    std::vector<Cluster> clusters = limits_.check_update(store.graphs());
    // The driver does not say which node it pairs with which, unless both were built alike.
    const bool alike = store.history == history_ && store.records.size() == slots_.size() &&
                       (store.identity == source_ || !(store.exposed || source_was_exposed_));
    std::vector<Handle> extras = alike ? store.extras : store.held();
    hand_over(extras_, extras);
    std::vector<std::pair<Content*, Content>> changes;
    const Content unknown;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const Content& next = alike ? store.records[i].content : unknown;
      if (slots_[i].content.same_as(next)) {
        hand_over({}, next.owners());  // They may have been marked ready anew.
        continue;
      }
      hand_over(slots_[i].content.owners(), next.owners());
      changes.emplace_back(&slots_[i].content, next);
    }

    CUgraphExecUpdateResultInfo info{};
    const CUresult result =
        RelaxedScope(site_.context)->cuGraphExecUpdate(executable_, store.scopes[0].graph, &info);
    if (result == CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) refuse_update(store, info);
    check(result, "update an executable");
    for (auto& [content, next] : changes) *content = std::move(next);
    extras_ = std::move(extras);
    limits_.set_clusters(std::move(clusters));
    has_user_objects_ |= store.has_user_objects;
  }

  [[noreturn]] static void refuse_update(const Store& store,
                                         const CUgraphExecUpdateResultInfo& info) {
    std::string where;
    const auto node = std::ranges::find(store.records, info.errorNode, &Store::Record::node);
    if (info.errorNode != nullptr && node != store.records.end()) {
      where = text(", at {} node {}", to_string(node->type), node - store.records.begin());
      const auto label = store.labels.find(store.id_of(*node).index);
      if (label != store.labels.end()) where += text(" ('{}')", label->second);
    }
    const bool is_copy = node != store.records.end() && node->type == NodeType::copy;
    if (is_copy && info.result == CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED) {
      where += text(" ({})", copy_node_rule);
    }
    throw UsageError(text("update an executable: the driver refused: {}{}; instantiate it instead",
                          reason(info.result), where));
  }

  const Driver& api_ = cu();
  const Site site_;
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

Ref<backend::Executable> make_executable(Store& store) { return make_owner<Executable>(store); }

}  // namespace tenure::cuda
