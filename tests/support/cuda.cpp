#include <dlfcn.h>

#include <condition_variable>

#include "tests/support/cuda.hpp"

import tenure.core;

namespace tenure::test {
namespace {

constexpr const char* kernel_source =
#include "kernels.inc"
    ;

void* driver() {
  const std::string chosen = support::environment("TENURE_CUDA_DRIVER");
  static void* const library = dlopen(chosen.empty() ? "libcuda.so.1" : chosen.c_str(), RTLD_NOW);
  return library;
}

}  // namespace

void* driver_symbol(const char* name) {
  return driver() != nullptr ? dlsym(driver(), name) : nullptr;
}

const sim::Control* simulator() {
  return static_cast<const sim::Control*>(driver_symbol("simulator_control"));
}

long driver_calls(const char* name) {
  return simulator() != nullptr ? simulator()->calls(name) : 0;
}

Gate::Gate(const Device& device) : word_(device.pinned_memory().allocate(sizeof(std::uint32_t))) {
  opened() = 0;
  watchdog_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, std::chrono::seconds(10),
                                           [] { return false; });
    if (stop.stop_requested()) return;
    ADD_FAILURE() << "the test waited for work that it was holding up";
    opened() = INT32_MAX;
  });
}

Gate::Gate(const Stream& stream) : Gate(stream.device()) { add_stop(stream); }

Gate::~Gate() { open(); }

std::atomic_ref<std::uint32_t> Gate::opened() const {
  return std::atomic_ref(*static_cast<std::uint32_t*>(word_.data()));
}

void Gate::add_stop(const Stream& stream) {
  const std::uint32_t stop = ++stops_;
  if (stream.device().place().space == Space::host) {
    stream.call(
        [word = opened(), stop] {
          while (word < stop) std::this_thread::yield();
        },
        {.retain = word_});
    return;
  }
  stream.enqueue({word_}, [&](void* queue) {
    RAW(cuStreamWaitValue32, static_cast<CUstream>(queue),
        reinterpret_cast<CUdeviceptr>(word_.data()), stop, CU_STREAM_WAIT_VALUE_GEQ);
  });
}

void Gate::open_next() {
  if (opened() < stops_) ++opened();
}

void Gate::open() {
  watchdog_ = {};
  opened() = INT32_MAX;
}

Current::Current(const Device& device) { RAW(cuCtxPushCurrent, device.native<CUcontext>()); }

Current::~Current() {
  CUcontext popped = nullptr;
  RAW(cuCtxPopCurrent, &popped);
}

void CudaTest::SetUp() {
  Test::SetUp();
  try {
    device = Device::cuda(0);
  } catch (const Unavailable& error) {
    if (!support::environment("TENURE_REQUIRE_GPU").empty()) FAIL() << error.what();
    GTEST_SKIP() << "needs a GPU: " << error.what();
  }
  if (simulator() != nullptr) simulator()->watch_drops(detail::inside_drop);
  stream = device.create_stream();
  library_ = load_kernels();
  // Loading a kernel can wait for the device, so none is left to be loaded behind a gate.
  for (const char* name : {"saxpy", "assign", "add", "nothing", "scale", "gather", "crash",
                           "set_condition", "count_down", "read_late", "mix"}) {
    kernels_.emplace_back(name, library_.kernel(name));
  }
}

void CudaTest::TearDown() {
  kernels_.clear();
  library_ = {};
  stream = {};
  device = {};
  Test::TearDown();
  if (simulator() != nullptr) {
    EXPECT_EQ(simulator()->take_violations(), 0);
  }
}

void CheckedTest::SetUp() {
  CudaTest::SetUp();
  was_on_ = check_races(false);  // So that earlier tests' reports are made again.
  check_races(true);
}

void CheckedTest::TearDown() {
  check_races(was_on_);
  CudaTest::TearDown();
}

testing::AssertionResult CheckedTest::reported(std::initializer_list<std::string_view> words) {
  const std::vector<std::string> reports = take_errors();
  if (reports.size() == 1) return mentions(reports.front(), words);
  return testing::AssertionFailure() << "the reports are " << testing::PrintToString(reports);
}

Code CudaTest::compile_kernels() const {
  return compile(Source::cuda(kernel_source), {.target = device});
}

Library CudaTest::load_kernels() const {
  static const std::vector<std::byte> image = [&] {
    const std::string architecture = text("sm_{}", device.properties().architecture);
    const Code code = compile(Source::cuda(kernel_source), {.target = architecture.c_str()});
    return std::vector(code.bytes().begin(), code.bytes().end());
  }();
  return device.load(image);
}

Library CudaTest::load_early_kernels() const {
  static const std::vector<std::byte> image = [&] {
    const std::string architecture = text("sm_{}", device.properties().architecture);
    const Code code =
        compile(Source::cuda(kernel_source), {.target = architecture.c_str(), .early_start = true});
    return std::vector(code.bytes().begin(), code.bytes().end());
  }();
  return device.load(image);
}

Kernel CudaTest::kernel(const std::string& name) const {
  const auto found = std::ranges::find(kernels_, name, &std::pair<std::string, Kernel>::first);
  return found != kernels_.end() ? found->second : library_.kernel(name);
}

Buffer CudaTest::ints(const std::vector<int>& values) const {
  const Buffer staging = device.pinned_memory().allocate(values.size() * sizeof(int));
  std::ranges::copy(values, staging.values<int>().begin());
  Buffer buffer = device.memory().allocate(staging.size());
  Stream upload = device.create_stream();
  upload.copy(buffer, staging);
  upload.synchronize();
  upload = {};
  collect();  // Destroys the stream now, so that which hardware queue the next one gets is certain.
  return buffer;
}

std::vector<int> CudaTest::read(const Buffer& buffer) const {
  const Buffer staging = device.pinned_memory().allocate(buffer.size());
  stream.copy(staging, buffer);
  stream.synchronize();
  const std::span<const int> values = staging.values<const int>();
  return {values.begin(), values.end()};
}

CUstream CudaTest::raw_stream() const {
  const Current current(device);
  CUstream created = nullptr;
  RAW(cuStreamCreateWithPriority, &created, CU_STREAM_NON_BLOCKING, 0);
  return created;
}

}  // namespace tenure::test
