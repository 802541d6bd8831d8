/// Tensors from and to other libraries, by DLPack 1.3. Include <dlpack/dlpack.h> for its types.
module;
#include <cstdint>
export module tenure.dlpack;

export import tenure.device;

extern "C" {
struct DLManagedTensor;
struct DLManagedTensorVersioned;
}

export namespace tenure {

struct ImportOptions {
  /// Where the producer's work on the tensor is queued. Any other stream's first use waits for it.
  /// Without it, the data is taken to be ready. See `Stream::mark_ready`.
  Stream ready_on{};
};

/// Takes ownership of `managed`, also when it throws: its deleter runs exactly once, after the last
/// view and the last use. Throws `UsageError`, naming the field, if it is not valid.
///
/// A tensor that Tenure exported comes back with its original owner.
[[nodiscard]] Tensor from_dlpack(DLManagedTensorVersioned* managed,
                                 const ImportOptions& options = {});
[[nodiscard]] Tensor from_dlpack(DLManagedTensor* managed, const ImportOptions& options = {});

struct ExportOptions {
  /// The stream that the consumer works on. It waits for the work so far that uses the tensor, also
  /// through a group or graph, and the memory outlives what is queued there when the deleter is
  /// called. The stream must still exist then. Without it, ordering is left to the caller.
  Stream consumer{};
  /// Tells the consumer that this is a copy, which nobody else uses.
  bool copied = false;
};

/// The caller owns the result, and calls its deleter once, on any thread.
[[nodiscard]] DLManagedTensorVersioned* to_dlpack(const Tensor& tensor,
                                                  const ExportOptions& options = {});
/// The form before DLPack 1.0. It has no flags, so a read-only or padded tensor is refused.
[[nodiscard]] DLManagedTensor* to_legacy_dlpack(const Tensor& tensor,
                                                const ExportOptions& options = {});

namespace backend {

/// The `manager_ctx` of a tensor that Tenure exported.
struct Exported {
  /// Holds this struct, and the managed tensor, until the deleter drops it.
  Handle self;
  Tensor tensor;
  tenure::Stream consumer;
  /// The tensor has been retained for the work queued on `consumer`.
  bool fenced = false;
  /// The capture that `consumer` was in at the export, or zero.
  std::uint64_t capture = 0;
  /// If set, the deleter fences through this. The fence can wait for another thread's enqueue, so
  /// an interpreter must let go of its lock meanwhile.
  void (*around_fence)(void (*fence)(Exported&), Exported& exported) = nullptr;
};

/// The service "dlpack". `origin` is the lease on it, to be moved into the owner that is made.
class DLPack : public Service {
 public:
  /// If `owner` is not null the tensor shares it. Otherwise, on return, it owns `managed`.
  virtual Tensor import_tensor(DLManagedTensorVersioned& managed, const Handle* owner,
                               Handle& origin) = 0;
  virtual Tensor import_tensor(DLManagedTensor& managed, const Handle* owner, Handle& origin) = 0;

  /// Fills in all but the deleter, which is not the plugin's: it may be what unloads the plugin.
  virtual DLManagedTensorVersioned& export_tensor(const Tensor& tensor,
                                                  const ExportOptions& options, Handle& origin) = 0;
  virtual DLManagedTensor& export_legacy_tensor(const Tensor& tensor, const ExportOptions& options,
                                                Handle& origin) = 0;

 protected:
  using Service::Service;
};

}  // namespace backend

namespace detail {

/// Keeps the tensor for all that the consumer has queued, and sets `fenced`.
void fence_export(backend::Exported& exported);

}  // namespace detail
}  // namespace tenure
