/// Uploads and downloads of a vector, timed to completion, against the driver's own blocking
/// copies.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

Sides upload(std::size_t bytes) {
  const Stream stream = gpu().create_stream();
  const auto values = std::make_shared<std::vector<float>>(bytes / sizeof(float), 1.0F);
  const Buffer target = gpu().memory().allocate(bytes);
  const auto ours = [=] {
    (void)stream.upload(*values);
    stream.synchronize();
  };
  const auto theirs = [=] {
    RAW(cuMemcpyHtoD, target.native<CUdeviceptr>(), values->data(), bytes);
    RAW(cuStreamSynchronize, nullptr);
  };
  return {timed(1, ours, [] {}), timed(1, theirs, [] {})};
}

Sides download(std::size_t bytes) {
  const Stream stream = gpu().create_stream();
  const Buffer source = gpu().memory().allocate(bytes);
  const auto theirs = [=] {
    std::vector<float> values(bytes / sizeof(float));
    RAW(cuMemcpyDtoH, values.data(), source.native<CUdeviceptr>(), bytes);
  };
  return {timed(1, [=] { (void)stream.download<float>(source); }, [] {}), timed(1, theirs, [] {})};
}

/// A download behind a short kernel.
Sides download_behind_kernel(std::size_t bytes) {
  const Stream stream = gpu().create_stream();
  const Buffer source = gpu().memory().allocate(bytes);
  const Kernel kernel = empty_kernel("");
  const auto ours = [=] {
    stream.launch(kernel, {});
    (void)stream.download<float>(source);
  };
  const auto theirs = [=, queue = queue_of(stream), function = kernel.native<CUfunction>()] {
    std::vector<float> values(bytes / sizeof(float));
    RAW(cuLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, queue, nullptr, nullptr);
    RAW(cuMemcpyDtoHAsync, values.data(), source.native<CUdeviceptr>(), bytes, queue);
  };
  return {timed(1, ours, [] {}), timed(1, theirs, [] {})};
}

/// Times a batch, its wait and a new stream, while another thread calls `wait` for a stream that
/// stays busy for 20 ms.
Sample beside(void (*wait)(const Stream&, const Buffer&)) {
  using namespace std::chrono_literals;
  const Device device = gpu();
  const Stream busy = device.create_stream();
  const Stream mine = device.create_stream();
  const Buffer source = device.memory().allocate(4096);
  const Buffer word = device.pinned_memory().allocate(sizeof(std::uint32_t));
  const Kernel kernel = empty_kernel("");
  const Sample work = timed(1, [=] {
    batch(mine, [&] {
      for (int i = 0; i < 8; ++i) mine.launch(kernel, {});
    });
    mine.synchronize();
    (void)device.create_stream();
  });
  return [=] {
    const std::atomic_ref open(*static_cast<std::uint32_t*>(word.data()));
    open = 0;
    busy.enqueue({word}, [&](void* queue) {
      RAW(cuStreamWaitValue32, static_cast<CUstream>(queue), word.native<CUdeviceptr>(), 1,
          CU_STREAM_WAIT_VALUE_GEQ);
    });
    const std::jthread opener([open] {
      std::this_thread::sleep_for(20ms);
      open = 1;
    });
    const std::jthread waiter(wait, busy, source);
    std::this_thread::sleep_for(2ms);
    return work();
  };
}

Sides beside_download() {
  return {beside([](const Stream& busy, const Buffer& x) { (void)busy.download<float>(x); }),
          beside([](const Stream& busy, const Buffer& /*x*/) { busy.synchronize(); })};
}

}  // namespace

std::vector<Row> rows() {
  constexpr std::size_t small = 4096;
  constexpr std::size_t large = std::size_t{256} << 20U;
  return {{.name = "upload a vector, 4 KiB",
           .baseline = "cuMemcpyHtoD",
           .set_up = [] { return upload(small); }},
          {.name = "upload a vector, 256 MiB",
           .baseline = "cuMemcpyHtoD",
           .target = 1.10,
           .pairs = 21,
           .set_up = [] { return upload(large); }},
          {.name = "download a vector, 4 KiB",
           .baseline = "cuMemcpyDtoH",
           .set_up = [] { return download(small); }},
          {.name = "download a vector, 256 MiB",
           .baseline = "cuMemcpyDtoH",
           .target = 1.10,
           .pairs = 21,
           .set_up = [] { return download(large); }},
          {.name = "download a vector, 4 KiB, behind a kernel",
           .baseline = "cuLaunchKernel + cuMemcpyDtoHAsync",
           .set_up = [] { return download_behind_kernel(small); }},
          {.name = "batch, wait and new stream beside a download",
           .baseline = "the same beside a synchronize",
           .target = 2,
           .pairs = 21,
           .set_up = beside_download}};
}

}  // namespace bench
