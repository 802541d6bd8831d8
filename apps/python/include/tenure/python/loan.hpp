/// Other libraries' tensors, for the length of one enqueue. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/import.hpp"
#include "tenure/python/torch_allocator.hpp"

namespace tenure::python {

/// Imports tensors for the work that is queued on one stream while the loan lasts.
///
/// This is how the package takes a tensor that is passed directly to a command. Unlike `to_tensor`,
/// a loan does not hold PyTorch's memory on PyTorch's streams. It tells PyTorch's allocator of the
/// use, so the memory is reused as early as with bare pointers. Make and destroy a loan with the
/// GIL held.
///
/// ```c++
/// namespace py = tenure::python;
/// const tenure::Stream stream = py::current_stream(x_object);
/// py::Loan loan(stream);
/// const tenure::Tensor x = loan.take(x_object);
/// py::without_gil([&] { stream.launch(kernel, tenure::cover(x.size(), 256), x, x.size()); });
/// ```
class Loan {
 public:
  /// Begins a loan for `stream`, which must outlive the loan. With an empty stream, `take` does
  /// what `to_tensor` does. Throws nothing.
  explicit Loan(const Stream& stream) : Loan(stream, detail::Framework::other) {}
  explicit Loan(Stream&&) = delete;
  Loan(Loan&&) noexcept = default;
  ~Loan() {
    if (!holds_.empty()) hold_until_submitted();
    end_all(holds_);
  }

  /// Imports any object that `to_tensor` takes. The result is only for work on the loan's stream,
  /// and only until the loan ends.
  ///
  /// @throws PythonError if the object is no tensor, or its library cannot export it.
  /// @throws UsageError if the tensor's description is not valid.
  /// @throws Unavailable if the tensor is of PyTorch before 2.4.
  [[nodiscard]] Tensor take(PyObject* object) {
    Tensor tensor = take(object, true);
    if (allocator_ && allocator_->has_unrecorded()) without_gil([this] { record_uses(); });
    return tensor;
  }

 private:
  /// The package's own commands, for which the next members save some calls.
  friend class Operands;

  using Holds = std::vector<detail::torch::Hold>;
  /// Most kernels take no more tensors than this.
  static constexpr std::size_t usual_tensors = 8;

  static void end_all(Holds& holds) noexcept {
    for (detail::torch::Hold& hold : holds) hold.end();
  }

  /// Begins a loan for a stream that is known to be the current one of `framework`.
  Loan(const Stream& stream, detail::Framework framework) : stream_(stream) {
    if (!stream) return;
    backend::Stream& queue = backend::Handles::get(stream, "enqueue");
    batcher_ = &queue.batcher();
    name_ = {reinterpret_cast<std::uintptr_t>(queue.queue()), queue.device().place().ordinal};
    from_ = {name_, framework};
  }

  /// `take` for a kernel's pointer. The result may have a shape that the object no longer has. The
  /// caller holds `object`, and calls `record_uses` before it queues the kernel.
  [[nodiscard]] Tensor take_pointer(PyObject* object) { return take(object, false); }
  /// Tells PyTorch's allocator of the tensors that were taken. Call it with the GIL released.
  void record_uses() {
    if (allocator_) allocator_->record();
  }

  Tensor take(PyObject* object, bool needs_shape) {
    using detail::Framework;
    const detail::Producer producer = detail::producer_of(object);
    Tensor tensor = producer.framework == Framework::torch ? take_from_torch(object, producer)
                    : producer.framework == Framework::cupy
                        ? take_from_cupy(object, producer, needs_shape)
                        : take_and_hold(object);
    const detail::Writer writer = from_.writer;
    if (writer.stream == 0 || writer == name_) return tensor;
    // One wait serves all the tensors of one stream. But any other producer's `__dlpack__` has just
    // given the stream a wait of its own, for this tensor.
    const bool has_queued_wait = producer.framework == Framework::other && producer.has_method;
    if (writer == awaited_ && !has_queued_wait) return tensor;
    if (!leave_wait_to_batch(tensor, writer)) detail::mark_ready(tensor, writer, stream_);
    if (stream_) awaited_ = writer;
    return tensor;
  }

  Tensor take_and_hold(PyObject* object) { return detail::import_tensor(object, stream_, from_); }

  Tensor take_from_cupy(PyObject* array, const detail::Producer& producer, bool needs_shape) {
    // The race check would remember a kept import's uses past the waits of CuPy's that it misses.
    if (!stream_ || tenure::detail::checking) return take_and_hold(array);
    Tensor tensor = detail::cupy::Import::find(array, needs_shape);
    if (!tensor) return detail::cupy::Import::remember(array, take_and_hold(array));
    from_.ask(producer, tensor.place().ordinal);
    return tensor;
  }

  /// Leaves the memory to PyTorch's allocator if that will keep it. Anything else, and anything
  /// that must be refused, goes the way of `to_tensor`.
  Tensor take_from_torch(PyObject* object, const detail::Producer& producer) {
    namespace torch = detail::torch;
    if (name_.stream == 0) return take_and_hold(object);
    std::optional<torch::Plain> plain = torch::describe_plain(object, name_.ordinal);
    if (!plain) return take_and_hold(object);
    from_.ask(producer, name_.ordinal);
    if (!allocator_) allocator_.emplace(*torch::internals_of(object), stream_, name_, from_.writer);
    if (!allocator_->keep(object, *plain)) return take_and_hold(object);

    Handle owner = stand_in_for(*plain, allocator_->is_capturing());
    if (holds_.empty()) holds_.reserve(usual_tensors);
    holds_.emplace_back(std::move(plain->storage));
    bytes_ += plain->layout.span_bytes();
    return {tenure::detail::KeptElsewhere(), std::move(owner), plain->data,
            std::move(plain->layout), Place{Space::cuda, name_.ordinal}};
  }

  /// An owner for memory that PyTorch keeps.
  [[nodiscard]] Handle stand_in_for(const detail::torch::Plain& plain, bool is_captured) const {
    // The race check must know whose memory it is. It does not look into PyTorch's captures.
    if (tenure::detail::checking && !is_captured) return make_owner<detail::torch::Checked>(plain);
    // Another stream's work needs an owner to be marked as the producer of.
    return from_.writer == name_ ? Handle(stream_) : Handle(own(0));
  }

  /// In a batch, a wait for another stream would cost more than all the rest of a launch. The
  /// legacy stream cannot be destroyed or captured, so the batch can wait for it later, once for
  /// each run.
  [[nodiscard]] bool leave_wait_to_batch(const Tensor& tensor, detail::Writer writer) const {
    if (batcher_ == nullptr || !batcher_->is_open() || !detail::has_streams(tensor.place()) ||
        writer != detail::Writer{detail::legacy_stream, name_.ordinal}) {
      return false;
    }
    const Stream legacy = detail::lasting_stream(writer);
    const auto& track = tenure::detail::Track::of(backend::Handles::get(legacy, "enqueue"));
    return !track.has_pending_batch() && batcher_->follow_legacy_stream();
  }

  /// PyTorch marks a stream when it frees, and that mark would come before a batch's commands.
  void hold_until_submitted() noexcept {
    if (batcher_ == nullptr || !batcher_->is_open()) return;
    Owned<Holds> held;
    try {
      // Taking the GIL once is cheaper than taking it for each hold.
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
  /// The storages that PyTorch keeps. Another thread could free one before the work is queued.
  Holds holds_;
  std::size_t bytes_ = 0;
};

}  // namespace tenure::python
