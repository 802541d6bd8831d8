/// Shows Tenure's main use: import a tensor, take a view of it, compile a kernel, launch the kernel
/// directly and through a graph, and drop every handle while the work is still in flight.
#include <dlpack/dlpack.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "modules/support/text.hpp"

import tenure;

namespace {

using namespace std::chrono_literals;

constexpr int total = 1 << 20;
constexpr int n = total / 2;
constexpr auto delay = 200ms;

constexpr const char* source = R"(
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
})";

void say(const std::string& line) {
  static const auto start = std::chrono::steady_clock::now();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  std::puts(text("{:7.1f} ms  {}", time.count(), line).c_str());
}

/// Labels `handle`, and arranges to print a line when its resource is released.
template <class Handle>
Handle watched(const std::string& name, Handle handle) {
  handle.set_label(name);
  handle.keep_alive(tenure::own(name, [](const std::string& gone) { say("released: " + gone); }));
  return handle;
}

/// Makes a DLPack tensor as a framework would. It holds 0, 1, 2 and so on. Its deleter overwrites
/// the values, so releasing the tensor too early would give wrong results.
DLManagedTensorVersioned* framework_tensor(const tenure::Device& device) {
  struct Tensor {
    tenure::Buffer storage;
    std::int64_t size = total;
    DLManagedTensorVersioned managed{};
  };
  auto* tensor = new Tensor{.storage = device.pinned_memory().allocate(total * sizeof(float))};
  const std::span<float> values = tensor->storage.values<float>();
  std::iota(values.begin(), values.end(), 0.0F);
  const bool pinned = tensor->storage.place().space == tenure::Space::pinned;
  tensor->managed = {.version = {DLPACK_MAJOR_VERSION, 1},
                     .manager_ctx = tensor,
                     .deleter =
                         [](DLManagedTensorVersioned* managed) {
                           auto* mine = static_cast<Tensor*>(managed->manager_ctx);
                           std::ranges::fill(mine->storage.values<float>(), -1.0F);
                           delete mine;
                         },
                     .flags = 0,
                     .dl_tensor = {values.data(),
                                   {pinned ? kDLCUDAHost : kDLCPU, 0},
                                   1,
                                   {kDLFloat, 32, 1},
                                   &tensor->size,
                                   nullptr,
                                   0}};
  return &tensor->managed;
}

/// Queues work that writes 4 * x to `result`. The function returns, and so drops all its handles,
/// before that work runs.
void queue_on_gpu(const tenure::Device& device, const tenure::Buffer& result) {
  const auto code = tenure::compile(tenure::Source::cuda(source), {.target = device});
  const auto saxpy = watched("the kernel", code.kernel("saxpy"));
  say(text("compiled saxpy: {} bytes for {}", code.bytes().size(), device.properties().name));

  const auto stream = watched("the stream", device.create_stream());
  const auto x = watched("the DLPack tensor", tenure::from_dlpack(framework_tensor(device)))
                     .slice(0, n, total);
  const auto y = watched("the buffer", device.memory().allocate(result.size()));
  const tenure::LaunchOptions shape{.grid = n / 256, .block = 256};

  const tenure::Graph graph(device);
  graph.launch(saxpy, shape, 2.0F, x, y, n);
  const auto replay = graph.instantiate();

  stream.call([] { std::this_thread::sleep_for(delay); });
  stream.fill(y, 0.0F);
  stream.launch(saxpy, shape, 2.0F, x, y, n);
  stream.launch(replay);
  stream.copy(result, y);
  say("queued a launch and a graph replay on a view of the tensor, behind 200 ms of other work");
}

/// The version of `queue_on_gpu` for a machine with no GPU. A copy and a host call replace the
/// kernel.
void queue_on_host(const tenure::Device& device, const tenure::Buffer& result) {
  const auto code = tenure::compile(tenure::Source::cuda(source), {.target = "sm_90"});
  say(text("compiled saxpy: {} bytes for sm_90", code.bytes().size()));
  say("loading it, launching it and replaying a graph need a GPU; a host stream stands in");

  const auto stream = watched("the stream", device.create_stream());
  const auto x = watched("the DLPack tensor", tenure::from_dlpack(framework_tensor(device)))
                     .slice(0, n, total);
  const auto y = watched("the buffer", stream.allocate(result.size()));

  stream.call([] { std::this_thread::sleep_for(delay); });
  stream.copy(y, x);
  stream.call(
      [values = std::span(static_cast<float*>(y.data()), n)] {
        for (float& value : values) value *= 4;
      },
      {.retain = y});
  stream.copy(result, y);
  say("queued two copies and a host call on a view of the tensor, behind 200 ms of other work");
}

tenure::Device pick_device() {
  try {
    return tenure::Device::cuda(0);
  } catch (const tenure::Unavailable& error) {
    say(text("no GPU: {}", error.what()));
    return tenure::Device::host();
  }
}

}  // namespace

int main() try {
  tenure::track_owners(true);
  const tenure::Device device = pick_device();
  const tenure::Buffer result = device.pinned_memory().allocate(n * sizeof(float));
  (device == tenure::Device::host() ? queue_on_host : queue_on_gpu)(device, result);

  say("dropped every handle, without waiting");
  for (const tenure::LiveOwner& owner : tenure::snapshot()) {
    if (owner.label.empty() || owner.hold != tenure::Hold::work) continue;
    say(text("held for work in flight: {} ({}, {} bytes)", owner.label, owner.kind, owner.bytes));
  }
  tenure::synchronize();

  int wrong = 0;
  for (int i = n; const float value : result.values<const float>()) {
    wrong += value != 4.0F * static_cast<float>(i++) ? 1 : 0;
  }
  say(text("{} of {} values are right", n - wrong, n));
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "demo: %s\n", error.what());
  return 1;
}
