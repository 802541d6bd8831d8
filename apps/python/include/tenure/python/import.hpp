/// Other libraries' tensors and streams as Tenure's. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/cupy.hpp"
#include "tenure/python/producers.hpp"
#include "tenure/python/torch_allocator.hpp"

namespace tenure::python {
namespace detail {

/// DLPack cannot tell pinned memory from other host memory, if its library calls both "CPU".
inline void recognise_pinned(Tensor& tensor, PyObject* object, const Producer& library,
                             Provenance& from) {
  std::optional<Writer> writer;
  if (library.is_numpy) {
    writer = cupy::writer_if_pinned(object);
  } else if (const auto& torch = the<torch::Library>();
             // Not in a forked child, such as a data loader's, where CUDA may not be asked.
             is_true(invoke_method(torch.cuda.get(), "is_initialized")) &&
             is_true(invoke(torch.is_pinned.get(), object))) {
    const Object stream = invoke_method(torch.cuda.get(), "current_stream");
    writer = {std::max<std::uintptr_t>(to_number(get(stream.get(), "cuda_stream")), legacy_stream),
              static_cast<int>(to_number(get(stream.get(), "device_index")))};
  }
  if (!writer) return;
  tensor = with_owner(tensor, tensor, {.space = Space::pinned});
  from = {.writer = *writer};
}

/// Imports with no fence. `kept` is asked about a PyTorch tensor, with its storage. Unless it gives
/// an owner for the result, the result holds that storage.
template <class Kept>
Tensor import_tensor(PyObject* object, const Stream& consumer, Provenance& from, const Kept& kept) {
  const Producer library = producer_of(object);
  Tensor tensor = ask_for_tensor(object, library, consumer, from);
  if (!(library.is_torch || library.is_numpy) || tensor.size() == 0) return tensor;
  std::optional<torch::Directly> directly;
  if (library.is_torch) directly.emplace(object);
  if (tensor.place().space == Space::host) recognise_pinned(tensor, object, library, from);
  if (library.is_numpy) return tensor;
  Object storage = torch::checked_storage(object, tensor);
  Handle owner = kept(tensor, storage);
  if (!owner) owner = make_owner<torch::Storage>(tensor, object, storage);
  static_cast<Handle&>(tensor) = std::move(owner);
  return tensor;
}

inline Tensor import_tensor(PyObject* object, const Stream& consumer, Provenance& from) {
  return import_tensor(object, consumer, from, [](const Tensor&, Object&) { return Handle(); });
}

}  // namespace detail

/// Takes any DLPack producer or capsule, through the C exchange table if its type has one. Every
/// stream's first use waits for the producer's work so far. Give `consumer` if the tensor is for a
/// stream that is being captured, or if the producer's stream is.
inline Tensor to_tensor(PyObject* object, const Stream& consumer = {}) {
  detail::Provenance from;
  Tensor tensor = detail::import_tensor(object, consumer, from);
  if (from.writer.stream != 0) detail::mark_ready(tensor, from.writer, consumer);
  return tensor;
}

/// Takes tensors for work on one stream, which is queued while this lives. Unlike `to_tensor` it
/// need not hold PyTorch's memory on PyTorch's streams, so that can be reused as early as with bare
/// pointers. Make and destroy it with the GIL held.
///
///     Loan loan(stream);
///     const Tensor x = loan.take(x_object);
///     without_gil([&] { stream.launch(kernel, shape, x); });
class Loan {
 public:
  /// With an empty stream, it gives what `to_tensor` does. The caller keeps `stream`.
  explicit Loan(const Stream& stream) : stream_(stream) {
    if (!stream) return;
    backend::Stream& queue = backend::Handles::get(stream, "enqueue");
    batcher_ = &queue.batcher();
    name_ = {reinterpret_cast<std::uintptr_t>(queue.queue()), queue.device().place().ordinal};
  }
  explicit Loan(Stream&&) = delete;
  Loan(Loan&&) noexcept = default;
  ~Loan() {
    if (!holds_.empty()) hold_until_submitted();
    end_all(holds_);
  }

  /// The result is only for work on the loan's stream, and only until the loan ends.
  [[nodiscard]] Tensor take(PyObject* object) {
    Tensor tensor = detail::import_tensor(object, stream_, from_,
                                          [&](const Tensor& imported, detail::Object& storage) {
                                            return leave_to_torch(object, imported, storage);
                                          });
    // The stream's own work is in order, and one wait serves all of another's tensors.
    const detail::Writer writer = from_.writer;
    if (writer.stream == 0 || writer == name_ || writer == awaited_) return tensor;
    detail::mark_ready(tensor, writer, stream_);
    if (stream_) awaited_ = writer;
    return tensor;
  }

 private:
  using Holds = std::vector<detail::torch::Hold>;
  /// Most kernels take no more.
  static constexpr std::size_t usual_tensors = 8;

  static void end_all(Holds& holds) noexcept {
    for (detail::torch::Hold& hold : holds) hold.end();
  }

  /// If PyTorch will keep the memory itself, gives an owner that does not.
  Handle leave_to_torch(PyObject* object, const Tensor& tensor, detail::Object& storage) {
    if (name_.stream == 0 || tensor.place() != Place{Space::cuda, name_.ordinal}) return {};
    if (!allocator_) allocator_.emplace(stream_, name_, from_.writer);
    if (!allocator_->keep(object, storage.get(), tensor)) return {};
    // The race check must know whose memory it is. It does not look into PyTorch's captures.
    if (tenure::detail::checking && !allocator_->is_capturing()) return {};
    if (holds_.empty()) holds_.reserve(usual_tensors);
    holds_.emplace_back(std::move(storage));
    bytes_ += tensor.layout().span_bytes();
    // Another stream's work needs an owner to be marked as the producer of.
    return from_.writer == name_ ? Handle(stream_) : Handle(own(0));
  }

  /// PyTorch marks a stream when it frees, and that mark would come before a batch's commands.
  void hold_until_submitted() noexcept {
    if (batcher_ == nullptr || !batcher_->is_open()) return;
    Owned<Holds> held;
    try {
      // Taking the GIL once is cheaper than once for each.
      held = own(Holds(), [](Holds& all) { detail::with_gil([&] { end_all(all); }); });
      held->swap(holds_);
      if (batcher_->hold(held, bytes_)) without_gil([&] { batcher_->release_held(); });
    } catch (...) {
      report_current_exception();
      (void)new (std::nothrow) std::pair(std::move(held), std::move(holds_));  // Leaking is safe.
    }
  }

  const Stream& stream_;
  backend::Batcher* batcher_ = nullptr;
  detail::Writer name_;
  detail::Writer awaited_;
  detail::Provenance from_;
  std::optional<detail::torch::Allocator> allocator_;
  /// Or another thread could free them before the work is queued.
  Holds holds_;
  std::size_t bytes_ = 0;
};

/// Borrows a stream given as a number, or as an object with `__cuda_stream__`, `cuda_stream` or
/// `ptr`.
inline Stream to_stream(const Device& device, PyObject* object) {
  detail::Object number;
  if (const detail::Object protocol = detail::attribute(object, "__cuda_stream__")) {
    const detail::Object pair = detail::checked(
        PyCallable_Check(protocol.get()) != 0 ? detail::call(PyObject_CallNoArgs, protocol.get())
                                              : Py_NewRef(protocol.get()));
    number = detail::checked(PySequence_GetItem(pair.get(), 1));
  }
  if (!number) number = detail::attribute(object, "cuda_stream");
  if (!number) number = detail::attribute(object, "ptr");
  if (!number) number.reset(Py_NewRef(object));
  if (!PyLong_Check(number.get()) || PyBool_Check(number.get())) {
    detail::refuse_type("borrow a stream: %R is neither a CUDA stream nor its handle", object);
  }
  Stream stream = detail::borrow(device, detail::to_number(number));
  if (number.get() != object && detail::loaded_module("torch.cuda") != nullptr) {
    detail::the<detail::torch::LastingStreams>().consider(object, stream);
  }
  return stream;
}

/// The stream on which the library of `tensor` now queues work for it. It must be PyTorch's, or its
/// type must have the C exchange table.
inline Stream current_stream(PyObject* tensor) {
  const DLPackExchangeAPI& table =
      detail::table_of(tensor,
                       "current_stream: %R has no DLPack exchange table to ask; borrow its "
                       "library's current stream instead");
  detail::Provenance from;
  const Place place = detail::ask_for_tensor(tensor, detail::producer_of(tensor), {}, from).place();
  if (from.writer.stream == 0) throw UsageError("current_stream: a tensor in host memory has none");
  return detail::borrow(Device::of(place), detail::work_stream(table, place.ordinal));
}

}  // namespace tenure::python
