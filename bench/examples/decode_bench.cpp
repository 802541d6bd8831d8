/// One step of the decode example, and the wait after it.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "bench/paired.hpp"
// Last, since it imports.
#include "bench/examples/raw_decoder.hpp"

namespace bench {
namespace {

/// Each side cycles through these positions, so a batch has arguments to patch at each step.
constexpr int first_position = 100;
constexpr int positions = 4;

constexpr decode::Shape narrow{};
constexpr decode::Shape wide{.layers = 8, .heads = 32, .width = 4096, .hidden = 11008};

enum class Products : std::uint8_t { own_kernels, cublas, cublas_without_workspace };

tenure::Owned<decode::Blas> blas_for(Products products) {
  if (products == Products::own_kernels) return {};
  const std::size_t workspace = products == Products::cublas ? std::size_t{32} << 20U : 0;
  return decode::create_blas(Cublas(), tenure::Device::cuda(0), workspace);
}

/// The frozen graphs are plain captures of the step, whose kernels have no early start.
struct Subject {
  Subject(const decode::Shape& shape, Products products, bool early_start)
      : model(random_model(stream, shape)),
        blas(blas_for(products)),
        plain(stream, model, {.blas = blas}),
        decoder(stream, model, {.early_start = early_start, .blas = blas}) {
    for (int position = 0; position < first_position + positions; ++position) {
      plain.step(position);
      decoder.step(position);
      if (position >= first_position) logits.push_back(plain.logits());
    }
    for (int turn = 0; turn < positions; ++turn) {
      graphs.push_back(capture(stream, [&] { plain.step(first_position + turn); }).instantiate());
    }
  }

  tenure::Stream stream = tenure::Device::cuda(0).create_stream();
  decode::Model model;
  tenure::Owned<decode::Blas> blas;
  decode::Decoder plain;
  decode::Decoder decoder;
  /// The logits that plain launches give at each position.
  std::vector<std::vector<float>> logits;
  std::vector<tenure::Executable> graphs;
};

using Step = std::function<void(Subject&, int turn)>;

void plainly(Subject& subject, int turn) { subject.decoder.step(first_position + turn); }
void frozen(Subject& subject, int turn) { subject.stream.launch(subject.graphs[turn]); }
void batched(Subject& subject, int turn) {
  batch(subject.stream, [&] { plainly(subject, turn); });
}
void parallel(Subject& subject, int turn) {
  batch(subject.stream, [&] { plainly(subject, turn); }, {.parallel = true});
}

/// Reading the handle gives it a new version, so no call has the arguments that it had before.
void batched_with_new_arguments(Subject& subject, int turn) {
  (void)*subject.blas;
  batched(subject, turn);
}

Sample steps(const std::shared_ptr<Subject>& subject, Step step) {
  return timed(positions, [subject, step = std::move(step), turn = 0]() mutable {
    step(*subject, turn++ % positions);
    subject->stream.synchronize();
  });
}

struct Setting {
  decode::Shape shape = narrow;
  Products products = Products::own_kernels;
  bool early_start = false;
  double target = 0;
};

Row row(const std::string& how, const Step& step, Setting setting) {
  const auto set_up = [step, setting] {
    const auto subject =
        std::make_shared<Subject>(setting.shape, setting.products, setting.early_start);
    for (int turn = 0; turn < 4 * positions; ++turn) {
      step(*subject, turn % positions);
      if (subject->decoder.logits() != subject->logits[turn % positions])
        throw std::runtime_error("the step does not give the bits of plain launches");
    }
    return Sides{steps(subject, step), steps(subject, frozen)};
  };
  return {.name = "decode " + std::to_string(setting.shape.width) + ", " + how,
          .baseline = "a frozen graph",
          .target = setting.target,
          .pairs = 61,
          .set_up = set_up};
}

/// The alternative to a batch: raw calls that are captured at each step, with `cuGraphExecUpdate`.
Sides capturing_at_each_step() {
  const auto subject = std::make_shared<Subject>(narrow, Products::cublas, false);
  const auto raw = std::make_shared<RawDecoder>(subject->stream, subject->model, *subject->blas);
  for (int position = 0; position < first_position + positions; ++position)
    raw->capture_and_update(position);
  if (raw->logits() != subject->logits.back())
    throw std::runtime_error("the raw step does not give the bits of the example's");
  const Step step = [raw](Subject& /*subject*/, int turn) {
    raw->capture_and_update(first_position + turn);
  };
  return {steps(subject, step), steps(subject, frozen)};
}

}  // namespace

std::vector<Row> rows() {
  constexpr Products cublas = Products::cublas;
  constexpr Products no_workspace = Products::cublas_without_workspace;
  return {row("plain launches", plainly, {}),
          row("batch", batched, {.target = 1.08}),
          row("batch, early_start", batched, {.early_start = true}),
          row("parallel batch", parallel, {.target = 0.93}),
          row("parallel batch, early_start", parallel, {.early_start = true, .target = 0.80}),
          row("parallel batch", parallel, {.shape = wide, .target = 1.00}),
          row("parallel batch, early_start", parallel, {.shape = wide, .early_start = true}),
          row("cuBLAS, plain calls", plainly, {.products = cublas}),
          row("cuBLAS, batch", batched, {.products = cublas, .target = 1.10}),
          row("cuBLAS, parallel batch", parallel, {.products = cublas}),
          row("cuBLAS, batch, no workspace", batched, {.products = no_workspace}),
          row("cuBLAS, batch, no workspace", batched, {.shape = wide, .products = no_workspace}),
          row("cuBLAS, batch, all arguments new", batched_with_new_arguments, {.products = cublas}),
          {.name = "decode 768, cuBLAS, raw capture and update",
           .baseline = "a frozen graph",
           .pairs = 61,
           .set_up = capturing_at_each_step}};
}

}  // namespace bench
