module;
#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

// A device may never be idle, so only so much waits for that: 256 small executables, or fewer
// large ones. A weight is in nodes.
constexpr std::size_t least_weight = 1024;
constexpr std::size_t most_weight_waiting = 256 * least_weight;
std::atomic<std::size_t> weight_waiting{0};

}  // namespace

/// Its release is one step of an instance's end, which its kind keeps out of any drop.
class Instance::Step final : public Owner {
 public:
  Step(Kind kind, Handle origin, std::shared_ptr<Instance> instance, void (Instance::*step)())
      : Owner(kind, std::move(origin)), instance_(std::move(instance)), step_(step) {}
  ~Step() override { (*instance_.*step_)(); }

 private:
  [[nodiscard]] const void* domain() const noexcept override { return instance_->site_.device; }
  void for_each_owner(const Visitor& visit) const override {
    visit(*instance_->site_.origin.owner());
  }

  std::shared_ptr<Instance> instance_;
  void (Instance::*step_)();
};

Instance::Instance(Site site, CUgraph graph, unsigned long long flags,
                   std::span<const FillNode> fills)
    : site_(std::move(site)) {
  const RelaxedScope current(site_.context);
  const Instantiated made = instantiate(graph, flags, fills, address(site_.device->scratch()));
  executable_ = made.executable;
  fills_can_grow_ = made.fills_can_grow;
}

Instance::~Instance() { destroy(); }

void Instance::retire(const std::shared_ptr<Instance>& instance, Remains remains) {
  const Site& site = instance->site_;
  const bool has_raw_launches = !remains.used_by_raw_launches.empty();
  const bool awaits_idle = !remains.has_user_objects && weight_waiting < most_weight_waiting;
  if (awaits_idle) weight_waiting += instance->weight_ = least_weight + remains.nodes;
  instance->used_by_raw_launches_ = std::move(remains.used_by_raw_launches);
  instance->retired_ = true;

  const Handle end = make_owner<Step>(awaits_idle ? site.kinds.retired : site.kinds.cleanup,
                                      site.origin, instance, &Instance::destroy);
  if (has_raw_launches) {
    (void)make_owner<Step>(site.kinds.cleanup, end, instance, &Instance::outlast_raw_launches);
  }
}

void Instance::destroy() noexcept {
  outlast_raw_launches();
  const std::scoped_lock lock(mutex_);
  if (executable_ == nullptr) return;
  weight_waiting -= weight_;
  release_quietly([this] {
    check(RelaxedScope(site_.context)->cuGraphExecDestroy(std::exchange(executable_, nullptr)),
          "destroy an executable");
  });
}

/// The driver orders an upload behind every earlier launch, wherever that was queued.
void Instance::outlast_raw_launches() noexcept {
  const DeferralScope deferral;
  const std::scoped_lock lock(mutex_);
  if (used_by_raw_launches_.empty()) return;
  release_quietly([this] {
    // If that cannot be arranged, leaking is the safe way out.
    auto all = std::make_unique<std::vector<Handle>>(std::exchange(used_by_raw_launches_, {}));
    Undo leak([&] { [[maybe_unused]] const auto* leaked = all.release(); });
    const Stream stream = backend::Access::handle(*site_.device).create_stream();
    stream.enqueue({Group(*all)}, [this](void* queue) {
      check(RelaxedScope(site_.context)->cuGraphUpload(executable_, static_cast<CUstream>(queue)),
            "wait for an executable's raw launches");
    });
    leak.dismiss();
  });
}

}  // namespace tenure::cuda
