module;
#include <cuda.h>

#include <atomic>
#include <functional>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {

namespace {

class Event final : public backend::Event {
 public:
  /// Creates the event if `event` is null.
  Event(Device& device, CUevent event, bool owned, bool timed)
      : backend::Event(device.kinds.event, device),
        context_(device.context),
        event_(event),
        owned_(owned),
        timed_(timed),
        exposed_(event != nullptr) {
    if (event_ != nullptr) return;
    check(RelaxedScope(context_.get())
              ->cuEventCreate(&event_, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
          "create an event");
  }

  ~Event() override {
    if (!owned_) return;
    // Raw calls may have put the event in a capture that is still going on, and then the driver
    // crashes if another thread destroys the event.
    if (exposed_ && context_.retire_event(event_)) return;
    static_cast<Device&>(device()).clean_up_later([event = event_](const ContextScope& api) {
      check(api->cuEventDestroy(event), "destroy an event");
    });
  }

  [[nodiscard]] void* handle() const noexcept override { return event_; }
  [[nodiscard]] bool is_exposed() const noexcept override { return exposed_; }

  void* native() override {
    exposed_ = true;
    return event_;
  }

  bool done() override {
    require_uncaptured("query an event");
    const CUresult result = RelaxedScope(context_.get())->cuEventQuery(event_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "query an event");
    return result == CUDA_SUCCESS;
  }

  void synchronize() override {
    require_uncaptured("wait for an event");
    check(RelaxedScope(context_.get())->cuEventSynchronize(event_), "wait for an event");
  }

  double seconds_since(backend::Event& start) override {
    auto& first = static_cast<Event&>(start);
    float milliseconds = 0;
    const CUresult result =
        timed_ && first.timed_ && done() && first.done()
            ? RelaxedScope(context_.get())->cuEventElapsedTime(&milliseconds, first.event_, event_)
            : CUDA_ERROR_INVALID_HANDLE;
    if (result == CUDA_ERROR_INVALID_HANDLE) {
      throw UsageError(
          "time two events: both must be timed, recorded and done; create them with the "
          "option timed, record them, and synchronize first");
    }
    check(result, "time two events");
    return static_cast<double>(milliseconds) / 1000;
  }

 private:
  /// Throws if the latest record was in a capture, which `operation` would invalidate.
  void require_uncaptured(const char* operation) const {
    require_outside_callback(operation);
    if (!is_captured()) return;
    throw UsageError(
        text("{}: the event was last recorded in a capture, where it only orders the capture's own "
             "streams; record it again outside the capture",
             operation));
  }

  Context& context_;
  CUevent event_;
  bool owned_;
  bool timed_;
  std::atomic<bool> exposed_;
};

}  // namespace

Ref<backend::Event> Device::create_event(const EventOptions& options) {
  require_outside_callback("create an event");
  context.destroy_retired_events();
  return make_owner<Event>(*this, nullptr, true, options.timed);
}

Ref<backend::Event> Device::wrap_event(void* native, backend::Ownership ownership) {
  auto* event = static_cast<CUevent>(native);
  const bool owned = ownership == backend::Ownership::adopted;
  Undo destroy([&] {
    if (owned) RelaxedScope(context.get())->cuEventDestroy(event);
  });
  if (owned) context.destroy_retired_events();
  Ref<Event> wrapped = make_owner<Event>(*this, event, owned, true);
  destroy.dismiss();
  return wrapped;
}

}  // namespace tenure::cuda
