/// Packing a batch's commands into a run, and building and patching the run's graph.
module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "modules/support/room.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

using backend::CommandSet;
using backend::Start;

/// Whether the step is a launch whose kernel can be patched. A patch leaves a node's cluster in
/// place, so a kernel with `__cluster_dims__` is part of the shape.
bool has_exchangeable_kernel(const Step& step) noexcept {
  return step.type() == NodeType::kernel && step.form.operands == 0;
}

bool have_one_shape(const Step& a, const Step& b) noexcept {
  return has_exchangeable_kernel(a)
             ? a.form.attributes == b.form.attributes && has_exchangeable_kernel(b)
             : a.form == b.form;
}

}  // namespace

Step& StepList::add(const backend::Command& command) {
  const std::size_t end = used_ + Step::size_for(command);
  if (end > bytes_.size()) bytes_.resize(end);
  ++size_;
  return Step::pack(command, &bytes_[std::exchange(used_, end)]);
}

void StepList::clear() noexcept {
  std::fill_n(bytes_.begin(), used_, std::byte());
  used_ = size_ = 0;
}

bool Run::add(const backend::Command& command, CommandSet after, bool barrier, backend::Gpu& gpu) {
  Step* step = add_step(command, gpu);
  if (step == nullptr) return false;
  Start& start = step->form.attributes.start;
  if (barrier && start == Start::programmatic) start = Start::ordinary;
  edges[steps.size() - 1] = after;

  const auto [function, code, first, second, third] =
      std::bit_cast<std::array<std::uint64_t, 5>>(step->form);
  shape_hash_ = mix(mix(mix(mix(shape_hash_, after), first), second), third);
  std::uint64_t& hash = has_exchangeable_kernel(*step) ? kernels_hash_ : shape_hash_;
  hash = mix(mix(hash, function), code);
  return true;
}

Step* Run::add_step(const backend::Command& command, backend::Gpu& gpu) {
  if (const auto* launch = command.as<backend::Launch>()) {
    // A graph applies one node's priority only by ignoring the stream's priority for all the other
    // nodes. A cooperative grid must fit the device, and only a direct launch is sure to check
    // that.
    if (launch->options->priority || launch->options->cooperative) return nullptr;
    Step& step = steps.add(command);
    step.form.operands = launch->kernel->description().has_own_cluster ? 1 : 0;
    return &step;
  }
  if (const auto* work = command.as<backend::Foreign>()) {
    support::make_room(calls);
    Step& step = steps.add(command);
    const CapturedCall& call =
        *calls.emplace_back(std::static_pointer_cast<CapturedCall>(work->invocation->captured));
    step.form.attributes.type = NodeType::child;
    step.form.code = call.shape();
    step.operands.allocations = call.identity();
    return &step;
  }
  if (const auto* fill = command.as<backend::Fill>()) {
    const std::optional<Operand> to = Operand::at(fill->to, gpu);
    if (!to || to->on_host) return nullptr;
    Step& step = steps.add(command);
    step.operands.allocations[0] = to->allocation;
    return &step;
  }
  const backend::Copy& copy = *command.as<backend::Copy>();
  const std::optional<Operand> to = Operand::at(copy.to, gpu);
  const std::optional<Operand> from = Operand::at(copy.from, gpu);
  // A copy from host to host memory finishes before the driver's call returns, so it cannot be
  // deferred.
  if (!to || !from || (to->on_host && from->on_host)) return nullptr;
  Step& step = steps.add(command);
  step.form.operands = (to->mapped ? 1 : 0) + (from->mapped ? 2 : 0);
  step.operands.allocations = {to->allocation, from->allocation};
  return &step;
}

void Run::clear() noexcept {
  steps.clear();
  calls.clear();
  shape_hash_ = kernels_hash_ = 0;
}

RunExecutable::RunExecutable(Run& run, backend::Gpu& gpu)
    : context_(static_cast<CUcontext>(gpu.native())), last_(run.steps), edges_(run.edges) {
  const RelaxedScope api(context_);
  check(api->cuGraphCreate(&graph_, 0), "build a batch's graph");
  Undo undo([this] { destroy_graph(graph_, context_); });
  std::vector<FillNode> fills;
  add_nodes(run, fills);
  executable_ = std::make_unique<NativeExecutable>(gpu, graph_, 0, fills);
  undo.dismiss();
}

RunExecutable::~RunExecutable() {
  executable_.reset();
  destroy_graph(graph_, context_);
}

void RunExecutable::add_nodes(Run& run, std::vector<FillNode>& fills) {
  std::vector<Start> starts;
  std::vector<CUgraphNode> earlier;
  std::vector<Start> earlier_starts;
  auto call = run.calls.begin();
  run.steps.for_each([&](Step& step) {
    const Start start = step.form.attributes.start;
    earlier.clear();
    earlier_starts.clear();
    // Add an edge from the latest remaining dependency. That edge implies all of the dependency's
    // own dependencies, which then need no edge.
    for (CommandSet left = edges_[nodes_.size()]; left != 0;) {
      const std::size_t from = std::bit_width(left) - 1;
      earlier.push_back(nodes_[from]);
      earlier_starts.push_back(starts[from]);
      left &= ~std::bit_floor(left);
      // But a programmatic launch may end before the kernels that it overlaps. On a stream the next
      // ordinary command waits for them all, so here that command gets an edge from each.
      if (starts[from] != Start::programmatic || start == Start::programmatic)
        left &= ~edges_[from];
    }
    starts.push_back(start);
    if (step.type() == NodeType::child) return nodes_.push_back((*call++)->add_to(graph_, earlier));
    nodes_.push_back(add_node(graph_, step, earlier, earlier_starts, context_));
    set_attributes(nodes_.back(), step);
    note_code(step);
    if (step.type() == NodeType::fill) fills.push_back({nodes_.back(), context_});
  });
}

std::size_t RunExecutable::replay(Run& run, CUstream queue) {
  const std::size_t count = run.steps.size();
  if (count != last_.size() ||
      !std::equal(edges_.begin(), edges_.begin() + count, run.edges.begin()))
    throw Error("replay a batch's graph: two hashes collide");
  const ContextScope api(context_);
  std::size_t patched = 0;
  std::size_t index = 0;
  std::size_t offset = 0;
  auto next_call = run.calls.begin();
  bool same_sizes = true;
  run.steps.for_each([&](Step& step) {
    Step& before = last_.at(offset);
    const CapturedCall* call = step.type() == NodeType::child ? (next_call++)->get() : nullptr;
    offset += before.size;
    ++index;
    const bool same_size = before.size == step.size;
    if (same_size && std::memcmp(&before, &step, step.size) == 0) return;
    if (before.form != step.form || !step.has_values_of(before)) {
      patch(index - 1, before, step, call);
      ++patched;
    }
    if (same_size) std::memcpy(&before, &step, step.size);
    same_sizes &= same_size;
  });
  if (!same_sizes) last_ = run.steps;
  check(api->cuGraphLaunch(executable_->get(), queue), "replay a batch's graph");
  return patched;
}

void RunExecutable::patch(std::size_t index, const Step& before, Step& step,
                          const CapturedCall* call) {
  if (before.form != step.form) {
    if (!have_one_shape(before, step)) throw Error("replay a batch's graph: two hashes collide");
    note_code(step);
  }
  if (call != nullptr) return call->patch(executable_->get(), nodes_[index]);
  if (step.type() == NodeType::fill && step.form.operands == 2 && !executable_->fills_can_grow())
    throw Unavailable("replay a batch's graph: the driver cannot safely patch a 16-bit fill");
  patch_node(executable_->get(), nodes_[index], step, context_);
}

void RunExecutable::note_code(const Step& step) {
  if (step.type() == NodeType::kernel && !has_used(step.form.code))
    codes_.push_back(step.form.code);
}

bool RunExecutable::has_used(std::uint64_t code) const noexcept {
  return std::ranges::find(codes_, code) != codes_.end();
}

}  // namespace tenure::cuda
