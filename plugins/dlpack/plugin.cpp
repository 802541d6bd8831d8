/// Translates between DLPack's structs and tensors, and owns what is imported and exported.
#include <cxxabi.h>
#include <dlpack/dlpack.h>
#include <unistd.h>

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <utility>

#include "modules/support/text.hpp"

import tenure.dlpack;

namespace tenure::dlpack {
namespace {

static_assert(static_cast<int>(DType::Code::float4_e2m1fn) == kDLFloat4_e2m1fn);

template <class Managed>
constexpr bool versioned = std::same_as<Managed, DLManagedTensorVersioned>;

/// The producer's tensor. Its release is the producer's deleter.
template <class Managed>
class Import final : public Owner {
 public:
  Import(Kind kind, Handle& origin, Managed& managed, MemoryRange range)
      : Owner(kind, std::move(origin)), managed_(managed), memory_(range) {}
  ~Import() override {
    try {
      if (managed_.deleter != nullptr) managed_.deleter(&managed_);
    } catch (const abi::__forced_unwind&) {
      // An exiting Python ends a thread that asks for the GIL. Unwinding a release would abort.
      for (;;) pause();
    } catch (...) {
      report_current_exception();
    }
  }

  void* native() override { return &managed_; }
  [[nodiscard]] MemoryRange memory_range() const noexcept override { return memory_; }

 private:
  Managed& managed_;
  MemoryRange memory_;
};

DLDevice device_of(Place place) {
  switch (place.space) {
    case Space::pinned:
      return {kDLCUDAHost, 0};
    case Space::cuda:
      return {kDLCUDA, place.ordinal};
    case Space::managed:
      return {kDLCUDAManaged, 0};
    case Space::host:
      break;
  }
  return {kDLCPU, 0};
}

/// A consumer's hold on a tensor.
template <class Managed>
class Export final : public Owner {
 public:
  Export(Kind kind, Handle& origin, const Tensor& tensor, Stream consumer, std::uint64_t flags)
      : Owner(kind, std::move(origin)),
        context_{.self = {}, .tensor = tensor, .consumer = std::move(consumer)},
        shape_(tensor.shape()),
        strides_(tensor.strides()) {
    detail::stay_out_of_routes(*this);
    const DType dtype = tensor.dtype();
    if (context_.consumer) {
      context_.capture = backend::Handles::get(context_.consumer, "export a tensor").capture_id();
    }
    managed_.manager_ctx = &context_;
    // The offset stays folded into `data`, since some consumers ignore the field.
    managed_.dl_tensor = {.data = tensor.size() == 0 ? nullptr : tensor.data(),
                          .device = device_of(tensor.place()),
                          .ndim = static_cast<std::int32_t>(tensor.rank()),
                          .dtype = {static_cast<std::uint8_t>(dtype.code), dtype.bits, dtype.lanes},
                          .shape = shape_.data(),
                          .strides = strides_.data(),
                          .byte_offset = 0};
    if constexpr (versioned<Managed>) {
      managed_.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
      managed_.flags = flags;
    }
  }

  /// Fences only the consumer's stream. `cuCtxRecordEvent` would cover every stream, but it
  /// invalidates any open capture of the context, and the driver cannot be asked whether there is
  /// one.
  ~Export() override {
    try {
      if (context_.consumer && !context_.fenced) detail::fence_export(context_);
    } catch (...) {
      report_current_exception();
      outlast_all_work();
    }
  }

  Managed& hand_out(Handle self) noexcept {
    context_.self = std::move(self);
    return managed_;
  }

 private:
  /// Leaks the tensor, since the consumer's work could not be fenced and may still be running. If
  /// the device has failed, no work can be running, so nothing is leaked.
  void outlast_all_work() noexcept {
    try {
      (void)context_.consumer.device().create_event().done();
    } catch (const DeviceError&) {
      return;
    } catch (...) {
      report_current_exception();
    }
    (void)new (std::nothrow) Handle(context_.tensor);
  }

  void for_each_owner(const Visitor& visit) const override {
    visit(*context_.tensor.owner());
    if (context_.consumer) visit(*context_.consumer.owner());
  }

  Managed managed_{};
  backend::Exported context_;
  Dims shape_;  // Copies, which the consumer may change.
  Dims strides_;
};

/// Orders the consumer after the tensor's uses, and gives the stream to fence at the deleter.
Stream hand_over(const Tensor& tensor, const Stream& consumer) {
  detail::flush_uses(*tensor.owner());
  if (!consumer) return {};
  backend::Stream& queue = backend::Handles::get(consumer, "export a tensor");
  queue.follow(*tensor.owner());
  queue.order_export(tensor, true);
  consumer.retain(tensor);
  // The deleter may run on another thread. The legacy stream waits for every per-thread one.
  const bool per_thread =
      static_cast<backend::Stream*>(consumer.owner())->traits().varies_by_thread;
  return per_thread ? Stream::borrow(consumer.device(), nullptr) : consumer;
}

template <class... T>
[[noreturn]] void refuse(fmt::format_string<T...> cause, T... values) {
  throw UsageError("import a DLPack tensor: " +
                   support::vtext(cause.str, fmt::make_format_args(values...)));
}

[[gnu::always_inline]] inline Layout layout_of(const DLTensor& tensor, std::uint64_t flags) {
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  if (rank > max_rank) refuse("ndim is {}, but must be from 0 to {}", tensor.ndim, max_rank);
  if (rank != 0 && tensor.shape == nullptr) refuse("shape is null, but ndim is {}", rank);
  const DType dtype{.code = static_cast<DType::Code>(tensor.dtype.code),
                    .bits = tensor.dtype.bits,
                    .lanes = tensor.dtype.lanes,
                    .padded = (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0};
  try {
    if (tensor.strides == nullptr) return {std::span(tensor.shape, rank), dtype};
    return {std::span(tensor.shape, rank), std::span(tensor.strides, rank), dtype};
  } catch (const UsageError& error) {
    refuse("{}", error.what());
  }
}

/// Returns the first element's address, after checking that no element's address overflows.
[[gnu::always_inline]] inline std::byte* data_of(const DLTensor& tensor, const Layout& layout) {
  if (tensor.data == nullptr) {
    if (layout.size() == 0) return nullptr;
    refuse("data is null, but shape {} has elements", to_string(layout.shape()));
  }
  std::uintptr_t at = 0;
  if (__builtin_add_overflow(reinterpret_cast<std::uintptr_t>(tensor.data), tensor.byte_offset,
                             &at) ||
      __builtin_sub_overflow(at, static_cast<std::uintptr_t>(-layout.lowest_byte()), &at) ||
      __builtin_add_overflow(at, layout.span_bytes(), &at)) {
    refuse("byte_offset {} and strides {} lead outside the address space", tensor.byte_offset,
           to_string(layout.strides()));
  }
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

class Service final : public backend::DLPack {
 public:
  explicit Service(backend::Registrar& registrar)
      : DLPack(registrar),
        import_kind_(registrar.kind("dlpack.import")),
        export_kind_(registrar.kind("dlpack.export")) {}

  Tensor import_tensor(DLManagedTensorVersioned& managed, const Handle* owner,
                       Handle& origin) override {
    if (managed.version.major != DLPACK_MAJOR_VERSION) {
      refuse("version is {}.{}, but only major version {} is known", managed.version.major,
             managed.version.minor, DLPACK_MAJOR_VERSION);
    }
    return import(managed, managed.flags, owner, origin);
  }

  Tensor import_tensor(DLManagedTensor& managed, const Handle* owner, Handle& origin) override {
    return import(managed, 0, owner, origin);
  }

  DLManagedTensorVersioned& export_tensor(const Tensor& tensor, const ExportOptions& options,
                                          Handle& origin) override {
    return make_export<DLManagedTensorVersioned>(tensor, options, origin);
  }

  DLManagedTensor& export_legacy_tensor(const Tensor& tensor, const ExportOptions& options,
                                        Handle& origin) override {
    return make_export<DLManagedTensor>(tensor, options, origin);
  }

 private:
  [[gnu::always_inline]] inline Place place_of(DLDevice device) {
    // Read as an integer: a producer's value need not be one of the enumerators.
    const auto type = static_cast<std::int32_t>(device.device_type);
    const int id = device.device_id;
    if (id < 0) refuse("device_id is {}, which is negative", id);
    if (type == kDLCPU) return {};
    if (type == kDLCUDAHost) return {.space = Space::pinned};
    if (type != kDLCUDA && type != kDLCUDAManaged) {
      refuse("device_type is {}; only CPU, CUDA, pinned and managed memory are known", type);
    }
    if (id >= gpus_.load()) {
      const int gpus = Device::cuda_count();
      if (id >= gpus) refuse("device_id is {}, but there are {} CUDA devices", id, gpus);
      gpus_.store(gpus);
    }
    return {.space = type == kDLCUDA ? Space::cuda : Space::managed, .ordinal = id};
  }

  template <class Managed>
  Tensor import(Managed& managed, std::uint64_t flags, const Handle* owner, Handle& origin) {
    const MemoryOptions memory{.place = place_of(managed.dl_tensor.device),
                               .read_only = (flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0};
    Layout layout = layout_of(managed.dl_tensor, flags);
    std::byte* data = data_of(managed.dl_tensor, layout);
    if (owner != nullptr) return {*owner, data, std::move(layout), memory};
    const MemoryRange range = detail::range_of(data, layout);
    return {make_owner<Import<Managed>>(import_kind_, origin, managed, range), data,
            std::move(layout), memory};
  }

  template <class Managed>
  Managed& make_export(const Tensor& tensor, const ExportOptions& options, Handle& origin) {
    if (!tensor) throw UsageError(support::empty_handle("export a DLPack tensor"));
    const DType dtype = tensor.dtype();
    const bool padded = dtype.storage_bits() != dtype.bits * dtype.lanes;
    if (!versioned<Managed> && (tensor.is_read_only() || padded)) {
      throw UsageError(
          text("export a legacy DLPack tensor: the tensor is {}, and the legacy form has no flag "
               "for that; use DLPack 1.0 or later",
               padded ? "padded" : "read-only"));
    }
    const std::uint64_t flags = (tensor.is_read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                                (options.copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0) |
                                (padded ? DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED : 0);
    Stream consumer = hand_over(tensor, options.consumer);
    auto owner =
        make_owner<Export<Managed>>(export_kind_, origin, tensor, std::move(consumer), flags);
    Export<Managed>& exported = *owner;
    return exported.hand_out(std::move(owner));
  }

  Kind import_kind_;
  Kind export_kind_;
  std::atomic<int> gpus_{0};
};

}  // namespace
}  // namespace tenure::dlpack

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "dlpack", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::dlpack::Service>("dlpack");
      }};
  return &manifest;
}
