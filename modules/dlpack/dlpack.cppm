/// Exchanges tensors with other libraries by DLPack 1.3. Include `<dlpack/dlpack.h>` for its types.
module;
#include <cstdint>
export module tenure.dlpack;

export import tenure.device;

extern "C" {
struct DLManagedTensor;
struct DLManagedTensorVersioned;
}

export namespace tenure {

/// Options for `from_dlpack`.
struct ImportOptions {
  /// The stream on which the producer has queued its work on the tensor. The tensor's first use on
  /// any other stream waits for that work. If this is empty, the data must be ready already.
  ///
  /// While that stream is being captured the option adds no dependency, so order the streams with
  /// `wait`. See `Stream::mark_ready`.
  Stream ready_on{};
};

/// Imports another library's tensor without copying it, and takes ownership of `managed`.
///
/// ```cpp
/// tenure::Tensor theirs = tenure::from_dlpack(managed, {.ready_on = side});
/// stream.launch(kernel, {.grid = 64, .block = 256}, theirs, n);
/// ```
///
/// The tensor may be in CPU, CUDA, pinned or managed memory. Its deleter runs exactly once: after
/// the last view has gone and the last use has finished, or at once if the import is refused.
///
/// - The deleter never runs under one of Tenure's locks or on a driver's thread.
/// - A tensor that Tenure exported comes back with its original owner.
/// - A dropped import that still waits for work counts against the pending budget.
/// - If the deleter ends its thread, as an exiting Python does to a daemon thread, the thread stops
///   there for good.
///
/// @throws UsageError if `managed` is null, or has a major version or a field that is not valid.
/// The message names the field.
/// @throws Unavailable if the `dlpack` plugin is missing.
/// @throws DeviceError if earlier work on `options.ready_on` has failed.
[[nodiscard]] Tensor from_dlpack(DLManagedTensorVersioned* managed,
                                 const ImportOptions& options = {});
/// Imports a tensor in the legacy form, from before DLPack 1.0. The rules are those of the overload
/// for `DLManagedTensorVersioned`.
///
/// @throws UsageError if `managed` is null, or has a field that is not valid.
/// @throws Unavailable if the `dlpack` plugin is missing.
/// @throws DeviceError if earlier work on `options.ready_on` has failed.
[[nodiscard]] Tensor from_dlpack(DLManagedTensor* managed, const ImportOptions& options = {});

/// Options for `to_dlpack` and `to_legacy_dlpack`.
struct ExportOptions {
  /// The stream that the consuming library works on. If this is empty, ordering is up to the
  /// caller, and Tenure does not see that library's work.
  ///
  /// The stream waits for the work so far that uses the tensor. That is the work that
  /// `wait_until_unused` covers, and also work on the same bytes on any ordered stream. When the
  /// deleter is called, it records a fence on the stream, so the memory outlives all that is queued
  /// there.
  ///
  /// - The consumer must work on this stream, and keep the stream until it has called the deleter.
  /// - To record the fence, the deleter waits for any enqueue that another thread is making on the
  ///   stream, and for a thread that is loading a kernel. In a host call, the fence is recorded a
  ///   moment later.
  /// - If no fence can be recorded, the tensor is leaked and the error handler is told. That
  ///   happens on the legacy default stream while another library captures a blocking stream.
  /// - If the stream is being captured at the export, the option adds no dependency, so order the
  ///   streams with `wait`.
  /// - If the stream is being captured when the deleter is called, the capture's graph holds the
  ///   tensor too. If another library began that capture after the export, the tensor is also held
  ///   until your next call on the stream, such as `synchronize`.
  Stream consumer{};
  /// Sets DLPack's `IS_COPIED` flag, which tells the consumer that nobody else uses the memory. The
  /// export itself copies nothing.
  bool copied = false;
};

/// Exports a tensor to another library without copying it. The caller owns the result, and must
/// call its deleter exactly once, on any thread.
///
/// ```cpp
/// DLManagedTensorVersioned* ours = tenure::to_dlpack(y, {.consumer = side});
/// ours->deleter(ours);  // Usually the other library does this.
/// ```
///
/// The result always has strides, and its `byte_offset` is zero. Any pending batch that uses the
/// tensor is submitted first.
///
/// @throws UsageError if the tensor is an empty handle, or if a consumer is given in a host call or
/// inside an enqueue.
/// @throws Unavailable if the `dlpack` plugin is missing.
/// @throws DeviceError if the work that the consumer must wait for has failed.
[[nodiscard]] DLManagedTensorVersioned* to_dlpack(const Tensor& tensor,
                                                  const ExportOptions& options = {});
/// Exports a tensor in the legacy form, from before DLPack 1.0. The rules are those of `to_dlpack`.
///
/// @throws UsageError if the tensor is read-only or has a padded dtype, since the legacy form has
/// no flags, or in the cases of `to_dlpack`.
/// @throws Unavailable if the `dlpack` plugin is missing.
/// @throws DeviceError if the work that the consumer must wait for has failed.
[[nodiscard]] DLManagedTensor* to_legacy_dlpack(const Tensor& tensor,
                                                const ExportOptions& options = {});

namespace backend {

/// The `manager_ctx` of a tensor that Tenure exported.
struct Exported {
  /// Holds this struct, and the managed tensor, until the deleter drops it.
  Handle self;
  Tensor tensor;
  tenure::Stream consumer;
  /// Whether the tensor has been retained for the work queued on `consumer`.
  bool fenced = false;
  /// The capture that `consumer` was in at the export, or zero.
  std::uint64_t capture = 0;
  /// If set, the deleter calls `fence` through this function. Fencing can wait for another thread's
  /// enqueue, so an interpreter uses this to release its lock meanwhile.
  void (*around_fence)(void (*fence)(Exported&), Exported& exported) = nullptr;
};

/// The service "dlpack". Each `origin` is the pin of the lease on the service, and is moved into
/// the owner that the call creates.
class DLPack : public Service {
 public:
  /// If `owner` is not null, the tensor shares that owner. Otherwise the returned tensor owns
  /// `managed`.
  virtual Tensor import_tensor(DLManagedTensorVersioned& managed, const Handle* owner,
                               Handle& origin) = 0;
  virtual Tensor import_tensor(DLManagedTensor& managed, const Handle* owner, Handle& origin) = 0;

  /// Fills in all but the deleter. The deleter is in the core library, because calling it may
  /// unload the plugin.
  virtual DLManagedTensorVersioned& export_tensor(const Tensor& tensor,
                                                  const ExportOptions& options, Handle& origin) = 0;
  virtual DLManagedTensor& export_legacy_tensor(const Tensor& tensor, const ExportOptions& options,
                                                Handle& origin) = 0;

 protected:
  using Service::Service;
};

}  // namespace backend

namespace detail {

/// Keeps the tensor alive for all the work that the consumer has queued, and sets `fenced`. A
/// stream cannot be fenced while it is being captured, so its timeline then holds the tensor, and
/// stamps it with the next tick that it takes.
void fence_export(backend::Exported& exported);

}  // namespace detail
}  // namespace tenure
