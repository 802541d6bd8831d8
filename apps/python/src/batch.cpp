/// `Stream.batch`, and its statistics.
#include "docstrings/batch.hpp"
#include "api.hpp"

namespace tenure::python {
namespace {

nb::handle statistics_type;
nb::handle causes_type;

/// For the race check: a PyTorch mode that reports the operators that overtake the stream's run.
/// None if PyTorch is not in use.
nb::object watch_pytorch(const Stream& stream) {
  if (!nb::module_::import_("sys").attr("modules").attr("__contains__")("torch").is(Py_True))
    return nb::none();
  backend::Stream& queue = backend::Handles::get(stream, "begin a batch");
  const auto has_run = [stream, &queue] {
    return tenure::detail::Track::of(queue).has_pending_batch();
  };
  const auto report = [](const char* name) {
    try {
      throw Error(
          text("check: PyTorch's operator {} ran on a stream while an exclusive batch kept "
               "commands back, and overtook them; run it inside `with stream.enqueue(...)`",
               name));
    } catch (const Error&) {
      without_gil(report_current_exception);
    }
  };
  return nb::module_::import_("tenure._watch")
      .attr("OperatorWatch")(reinterpret_cast<std::uintptr_t>(queue.queue()),
                             queue.device().place().ordinal, nb::cpp_function(has_run),
                             nb::cpp_function(report));
}

/// What `with stream.batch()` gives.
class BatchBlock {
 public:
  BatchBlock(Stream stream, BatchOptions options) noexcept
      : stream_(std::move(stream)), options_(options) {}
  BatchBlock(const BatchBlock&) = delete;
  BatchBlock& operator=(const BatchBlock&) = delete;
  ~BatchBlock() {
    if (batch_) without_gil([this] { batch_.reset(); });
  }

  void enter() {
    if (batch_) throw UsageError("begin a batch: this one has already begun");
    batch_.emplace(without_gil([&] { return Batch(stream_, options_); }));
    if (!options_.exclusive || !tenure::detail::checking) return;
    watch_ = watch_pytorch(stream_);
    if (!watch_.is_none()) watch_.attr("__enter__")();
  }

  /// If the block has `failed`, its own exception is the one to raise.
  void exit(bool failed) {
    std::optional<Batch> batch = std::exchange(batch_, std::nullopt);
    if (!batch) throw UsageError("end a batch: it has not begun");
    if (const nb::object watch = std::exchange(watch_, nb::none()); !watch.is_none())
      watch.attr("__exit__")(nb::none(), nb::none(), nb::none());
    without_gil([&] {
      Batch ending = std::move(*batch);
      if (!failed) ending.end();
    });
  }

 private:
  Stream stream_;
  BatchOptions options_;
  std::optional<Batch> batch_;
  nb::object watch_ = nb::none();
};

}  // namespace

void bind_batch(nb::module_& module) {
  statistics_type = add_record(module, "BatchStatistics", doc::statistics_type);
  causes_type = add_record(module, "DirectCauses",
                           "How many batched commands were launched directly, for each cause.");
  backend::Batcher::watch_only_private_streams();
  nb::class_<BatchBlock>(
      module, "Batch",
      "The context manager of `Stream.batch`. An exception in its block still submits the work.")
      .def("__enter__", &BatchBlock::enter)
      .def(
          "__exit__",
          [](BatchBlock& self, nb::handle type, nb::handle /*value*/, nb::handle /*trace*/) {
            self.exit(!type.is_none());
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none());

  bound_class<Stream>()
      .def(
          "batch",
          [](const Stream& self, bool exclusive, bool parallel) {
            return new BatchBlock(self, {.exclusive = exclusive, .parallel = parallel});
          },
          nb::kw_only(), "exclusive"_a = false, "parallel"_a = false, nb::rv_policy::take_ownership,
          nb::keep_alive<0, 1>(), doc::batch)
      .def(
          "batch_statistics",
          [](const Stream& self) {
            const BatchStatistics all = without_gil([&] { return self.batch_statistics(); });
            const DirectCauses& why = all.why_direct;
            const nb::object causes =
                causes_type("exposed_stream"_a = why.exposed_stream, "short_run"_a = why.short_run,
                            "new_run"_a = why.new_run, "enqueued"_a = why.enqueued,
                            "not_captured"_a = why.not_captured, "unsuitable"_a = why.unsuitable,
                            "batching_off"_a = why.batching_off);
            return statistics_type("replayed"_a = all.replayed, "patched"_a = all.patched,
                                   "direct"_a = all.direct, "built"_a = all.built,
                                   "captured"_a = all.captured, "why_direct"_a = causes);
          },
          doc::statistics);
}

}  // namespace tenure::python
