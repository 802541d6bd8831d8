/// Which commands can be part of a run, and the two ways by which a run reaches the driver.
module;
#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/paths.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

/// Empty for ordinary host memory, whose copies are over when they return. So too for managed
/// memory and other devices', where a node has rules of its own.
std::optional<Run::Operand> operand_at(const void* data, const Context& context) {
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
      ContextScope(context.get())
          ->cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address(data));
  if (result != CUDA_SUCCESS || managed != 0) return std::nullopt;
  const bool on_host = type == CU_MEMORYTYPE_HOST;
  if (!on_host && (type != CU_MEMORYTYPE_DEVICE || ordinal != context.ordinal)) return std::nullopt;
  return Run::Operand{.on_host = on_host, .mapped = home == nullptr, .allocation = allocation};
}

}  // namespace

Batcher::Batcher(backend::Stream& stream, Device& device) noexcept
    : detail::Batcher(stream),
      device_(device),
      queue_(static_cast<CUstream>(stream.queue())),
      barrier_needed_(state_of(stream).freed_since_barrier) {
  // Any thread may have to flush, and to any other this handle names another queue.
  if (queue_ == CU_STREAM_PER_THREAD) return;
  // The variable is for finding the kernel at fault, which a replay would hide.
  if (support::environment("CUDA_LAUNCH_BLOCKING") != "1") state_of(stream).batcher = this;
}

Batcher::~Batcher() {
  if (!replays_) return;
  device_.clean_up_later([replays = replays_](const ContextScope&) { replays->clear(); });
}

bool Batcher::add(const backend::Command& command) {
  if (const auto* launch = std::get_if<backend::Launch>(&command.operation)) {
    // A graph heeds one node's priority only by ignoring the stream's for all the others. A
    // cooperative grid must fit the device, which only its own launch is sure to check.
    const LaunchOptions& options = *launch->options;
    if (options.priority || options.cooperative || launch->kernel->description().code == 0)
      return false;
    Barrier barrier(barrier_needed_);
    run_.add(*launch, options.programmatic && !barrier.needed());
    barrier.placed();
    return true;
  }
  if (const auto* fill = std::get_if<backend::Fill>(&command.operation)) {
    const std::optional<Run::Operand> to = operand_at(fill->to, device_.context);
    if (!to || to->on_host) return false;
    run_.add(*fill, *to);
    return true;
  }
  const auto copy = std::get<backend::Copy>(command.operation);
  const std::optional<Run::Operand> to = operand_at(copy.to, device_.context);
  const std::optional<Run::Operand> from = operand_at(copy.from, device_.context);
  // A copy within the host is also over when it returns.
  if (!to || !from || (to->on_host && from->on_host)) return false;
  run_.add(copy, *to, *from);
  return true;
}

BatchStatistics Batcher::issue_run() noexcept {
  BatchStatistics statistics;
  if (run_.size() < Replays::shortest_run || !has_replays() ||
      !replays_->launch(run_, turn(), queue_, statistics)) {
    issue_directly();
    statistics.direct = run_.size();
  }
  run_.clear();
  return statistics;
}

bool Batcher::has_replays() noexcept try {
  if (replays_) return true;
  auto made = std::make_shared<Replays>(device_.context.get(), device_.context.scratch());
  const std::scoped_lock lock(device_.directory.mutex);
  auto& all = device_.directory.replays;
  if (all.size() == all.capacity()) {
    std::erase_if(all, [](const auto& each) { return each.expired(); });
    all.reserve(2 * all.size());
  }
  all.push_back(made);
  replays_ = std::move(made);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void Batcher::issue_directly() noexcept {
  bool failed = false;
  for (std::size_t index = 0; index < run_.size();) {
    try {
      const ContextScope api(device_.context.get());
      for (; index < run_.size(); ++index) {
        const backend::Command command = run_.command(index, scratch_);
        if (const auto* launch = std::get_if<backend::Launch>(&command.operation)) {
          enqueue(api, queue_, *launch, failed);
        } else if (const auto* copy = std::get_if<backend::Copy>(&command.operation)) {
          enqueue(api, queue_, *copy);
        } else {
          enqueue(api, queue_, std::get<backend::Fill>(command.operation));
        }
      }
    } catch (...) {
      note_failure();
      // The one that failed may have been the barrier.
      barrier_needed_ = failed = true;
      ++index;
    }
  }
}

void Device::forget_replays(std::uint64_t code) {
  std::unique_lock lock(directory.mutex);
  const std::vector<std::weak_ptr<Replays>> all = directory.replays;
  lock.unlock();
  for (const std::weak_ptr<Replays>& each : all) {
    if (const std::shared_ptr<Replays> replays = each.lock()) replays->forget(code);
  }
}

}  // namespace tenure::cuda
