module;
#include <atomic>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "modules/support/paths.hpp"
module tenure.inspection;

namespace tenure::detail {
namespace {

class TracingObserver final : public Observer {
  void labelled(Owner& owner, std::string_view label) noexcept override {
    tracer.load()->labelled(owner, label);
  }

  bool waiting(Wait what, Owner* /*subject*/, const std::function<bool()>& wait) override {
    if (what != Wait::budget) return wait();
    const Traced range("wait for the pending budget");
    return wait();
  }
};

constinit TracingObserver tracing_observer;

}  // namespace

constinit std::atomic<Tracer*> tracer{nullptr};

void start_tracing() noexcept {
  [[maybe_unused]] static const Handle* const kept_for_good = []() -> const Handle* {
    try {
      // This is how every NVTX tool attaches itself.
      if (support::environment("NVTX_INJECTION64_PATH").empty()) return nullptr;
      backend::Lease<Tracer> found = backend::ServiceLookup("tracer").get<Tracer>();
      const auto* pin = new Handle(std::move(found.pin));
      tracer = found.service;
      tracing_observer.install();
      return pin;
    } catch (...) {
      return nullptr;  // The plugin is optional.
    }
  }();
}

}  // namespace tenure::detail
