/// Tenure's labels and ranges, for Nsight Systems and other NVTX tools. Their domain is "Tenure".
#include <cstdlib>  // First: NVIDIA's headers would include it inside extern "C".

#include <cuda.h>
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCuda.h>

#include <string>
#include <string_view>

#include "modules/support/text.hpp"

import tenure.device;

namespace tenure::nvtx {
namespace {

nvtxEventAttributes_t event_with(const std::string& message) noexcept {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = message.c_str();
  return event;
}

class Tracer final : public detail::Tracer {
 public:
  explicit Tracer(backend::Registrar& registrar) : detail::Tracer(registrar) {}

  void begin(std::string_view range) noexcept override {
    const std::string message(range);
    const nvtxEventAttributes_t event = event_with(message);
    nvtxDomainRangePushEx(ours(), &event);
  }

  void end() noexcept override { nvtxDomainRangePop(ours()); }

  void labelled(Owner& owner, std::string_view label) noexcept override {
    const auto* stream = dynamic_cast<const backend::Stream*>(&owner);
    if (stream != nullptr && stream->queue() != nullptr) {
      return nvtxNameCuStreamA(static_cast<CUstream>(stream->queue()), std::string(label).c_str());
    }
    // A profiler's timeline has no row for other owners, so their labels become marks. A mark
    // includes the owner's address, if it has one.
    std::string message = text("{} '{}'", owner.kind().name(), label);
    if (const MemoryRange memory = owner.memory_range(); memory.address != nullptr) {
      message += text(": {} bytes at {}", memory.bytes, memory.address);
    }
    const nvtxEventAttributes_t event = event_with(message);
    nvtxDomainMarkEx(ours(), &event);
  }

 private:
  /// Tenure's NVTX domain. It is created at first need, since creating it loads the profiling tool.
  static nvtxDomainHandle_t ours() noexcept {
    static auto* const made = nvtxDomainCreateA("Tenure");
    return made;
  }
};

}  // namespace
}  // namespace tenure::nvtx

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "nvtx", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::nvtx::Tracer>("tracer");
      }};
  return &manifest;
}
