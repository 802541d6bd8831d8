module;
#include <dlpack/dlpack.h>

#include <cstddef>
#include <memory>
#include <utility>
module tenure.dlpack;

namespace tenure {
namespace {

constinit backend::ServiceLookup dlpack_service("dlpack");

template <class Managed>
void release_export(Managed* managed) noexcept {
  auto& exported = *static_cast<backend::Exported*>(managed->manager_ctx);
  const Handle self = std::move(exported.self);
  if (!exported.consumer) return;
  // Fence now, because the release may be postponed, and the consumer may destroy its stream as
  // soon as the deleter returns.
  const DeferralScope never_waits;
  try {
    exported.around_fence != nullptr ? exported.around_fence(detail::fence_export, exported)
                                     : detail::fence_export(exported);
  } catch (const UsageError&) {
    exported.fenced = false;  // This happens in a host call. The release tries again.
  } catch (...) {
    report_current_exception();
  }
}

template <class Managed>
Tensor import_tensor(Managed* managed, const ImportOptions& options) {
  if (managed == nullptr) throw UsageError("import a DLPack tensor: the pointer is null");
  const auto call_deleter = [](Managed* given) noexcept {
    if (given->deleter != nullptr) given->deleter(given);
  };
  std::unique_ptr<Managed, decltype(call_deleter)> guard(managed, call_deleter);
  const Handle* owner = managed->deleter == &release_export<Managed>
                            ? &static_cast<backend::Exported*>(managed->manager_ctx)->tensor
                            : nullptr;
  auto service = dlpack_service.get<backend::DLPack>();
  Tensor tensor = service->import_tensor(*managed, owner, service.pin);
  if (owner == nullptr) (void)guard.release();
  if (options.ready_on) options.ready_on.mark_ready(tensor);
  return tensor;
}

/// Records the exported memory, so that a wait for the tensor also covers work on the consumer's
/// views once those are imported.
void lend(const Tensor& tensor) {
  if (!tensor || tensor.size() == 0) return;
  detail::note_lent_memory(*tensor.owner(), detail::range_of(tensor.data(), tensor.layout()));
}

template <class Managed>
Managed* with_deleter(Managed& managed) noexcept {
  managed.deleter = &release_export<Managed>;
  return &managed;
}

}  // namespace

void detail::fence_export(backend::Exported& exported) {
  require_outside_callback("delete an exported tensor");
  backend::Stream& consumer = backend::Handles::get(exported.consumer, "delete an exported tensor");
  // In a capture, `retain` keeps the tensor only for the graph. The consumer may also have queued
  // work before the capture began, unless the export itself was made in this capture.
  if (exported.capture == 0 || exported.capture != consumer.capture_id()) {
    Track::of(consumer).hold_for_earlier_work(exported.tensor);
  }
  consumer.order_export(exported.tensor, false);
  exported.consumer.retain(exported.tensor);
  exported.fenced = true;
}

Tensor from_dlpack(DLManagedTensorVersioned* managed, const ImportOptions& options) {
  return import_tensor(managed, options);
}

Tensor from_dlpack(DLManagedTensor* managed, const ImportOptions& options) {
  return import_tensor(managed, options);
}

DLManagedTensorVersioned* to_dlpack(const Tensor& tensor, const ExportOptions& options) {
  auto service = dlpack_service.get<backend::DLPack>();
  lend(tensor);
  return with_deleter(service->export_tensor(tensor, options, service.pin));
}

DLManagedTensor* to_legacy_dlpack(const Tensor& tensor, const ExportOptions& options) {
  auto service = dlpack_service.get<backend::DLPack>();
  lend(tensor);
  return with_deleter(service->export_legacy_tensor(tensor, options, service.pin));
}

}  // namespace tenure
