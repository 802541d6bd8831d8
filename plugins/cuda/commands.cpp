/// Commands, as calls to the driver.
module;
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "modules/support/names.hpp"
#include "modules/support/overloaded.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

[[noreturn]] void refuse(CUresult result, const backend::Kernel& kernel) {
  fail(result, ("launch '" + support::source_name(kernel.description().name) + "'").c_str());
}

void enqueue(const ContextScope& api, CUstream stream, const backend::Launch& launch,
             backend::IssueOptions options) {
  LaunchConfig config(*launch.options, stream);
  if (options.barrier) config.forbid_early_start();
  if (options.early) config.allow_early_start();
  auto* function = static_cast<CUfunction>(launch.kernel->description().function);
  const CUresult result = api->cuLaunchKernelEx(&config, function, launch.values, nullptr);
  if (result != CUDA_SUCCESS) refuse(result, *launch.kernel);
}

void enqueue(const ContextScope& api, CUstream stream, backend::Copy copy) {
  // Between two GPUs, a copy by address finds pool and mapped memory only with peer access. So the
  // copy names both contexts, except in a capture, which takes only a copy by address.
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  if (copy.to_device != nullptr) check(api->cuStreamIsCapturing(stream, &capture), "copy");
  if (copy.to_device != nullptr && capture == CU_STREAM_CAPTURE_STATUS_NONE) {
    return check(api->cuMemcpyPeerAsync(
                     address(copy.to), static_cast<CUcontext>(copy.to_device), address(copy.from),
                     static_cast<CUcontext>(copy.from_device), copy.bytes, stream),
                 "copy");
  }
  // While the driver copies pageable host memory, no other thread can create an event or a stream.
  // So a large copy is made in pieces.
  constexpr std::size_t piece = std::size_t{16} << 20U;
  if ((copy.blocks || copy.reads_at_once) && copy.bytes > piece) {
    check(api->cuStreamIsCapturing(stream, &capture), "copy");
    for (; capture == CU_STREAM_CAPTURE_STATUS_NONE && copy.bytes > piece; copy.bytes -= piece) {
      check(api->cuMemcpyAsync(address(copy.to), address(copy.from), piece, stream), "copy");
      copy.to = static_cast<std::byte*>(copy.to) + piece;
      copy.from = static_cast<const std::byte*>(copy.from) + piece;
    }
  }
  check(api->cuMemcpyAsync(address(copy.to), address(copy.from), copy.bytes, stream), "copy");
}

void enqueue(const ContextScope& api, CUstream stream, backend::Fill fill) {
  const CUdeviceptr to = address(fill.to);
  const auto half = static_cast<std::uint16_t>(fill.pattern);
  const auto byte = static_cast<std::uint8_t>(fill.pattern);
  check(fill.width == 4   ? api->cuMemsetD32Async(to, fill.pattern, fill.count, stream)
        : fill.width == 2 ? api->cuMemsetD16Async(to, half, fill.count, stream)
                          : api->cuMemsetD8Async(to, byte, fill.count, stream),
        "fill");
}

void issue_other(Device& gpu, CUstream stream, const backend::Command& command, bool barrier) {
  const ContextScope api(gpu.context.get());
  const auto event = [](backend::Event* which) { return static_cast<CUevent>(which->handle()); };
  const support::Overloaded visitor{
      [&](backend::Copy copy) { enqueue(api, stream, copy); },
      [&](backend::Fill fill) { enqueue(api, stream, fill); },
      [&](backend::Call call) {
        check(api->cuLaunchHostFunc(stream, backend::HostCall::run, call.call), "host call");
      },
      [&](backend::Record mark) {
        check(api->cuEventRecord(event(mark.event), stream), "record an event");
      },
      [&](backend::Wait wait) {
        check(api->cuStreamWaitEvent(stream, event(wait.event), 0), "wait for an event");
      },
      [&](backend::Foreign work) {
        constexpr int first_with_early_start = 90;
        // Another library's launches cannot be changed, but no kernel starts early across a fill.
        // So a fill of one byte is their barrier.
        if (barrier && gpu.properties().architecture >= first_with_early_start) {
          check(api->cuMemsetD8Async(gpu.context.scratch(), 0, 1, stream), "enqueue");
        }
        work.enqueue(work.context, stream);
      },
      [](const auto& /*nothing*/) {}};
  std::visit(visitor, command.operation);
}

}  // namespace

void issue_on(Device& gpu, CUstream stream, const backend::Command& command,
              backend::IssueOptions options) {
  const auto* launch = command.as<backend::Launch>();
  const auto* replay = command.as<backend::Replay>();
  if (launch == nullptr && replay == nullptr)
    return issue_other(gpu, stream, command, options.barrier);
  // A captured node may take the current context, so the device's is made current. Work that runs
  // takes its stream's context.
  const ContextScope api(options.captured ? gpu.context.get()
                                          : context_for(stream, gpu.context.get()));
  if (launch != nullptr) return enqueue(api, stream, *launch, options);
  replay->launch.enqueue(replay->launch.context, stream);
}

}  // namespace tenure::cuda
