#include <cstddef>
#include <utility>
#include <vector>

#include "apps/examples/decode/decoder.hpp"

namespace decode {
namespace {

using tenure::Buffer;

int count_halves(const Buffer& buffer) {
  return static_cast<int>(buffer.size() / sizeof(_Float16));
}

/// Multiplies a matrix by a vector with cuBLAS, when called through `Stream::invoke`. `matrix` and
/// `x` point to const, which tells Tenure that the call only reads them.
void gemv(void* stream, const Blas& blas, void* out, const void* matrix, const void* x, int rows,
          int columns) {
  blas.library.use(blas.handle, stream, blas.workspace.data(), blas.workspace.size());
  blas.library.half_gemv(blas.handle, rows, columns, matrix, x, out);
}

}  // namespace

void Decoder::step(int position) const {
  const int width = model_.shape.width;
  const Buffer x = halves(width);
  const auto add_to_x = [&](const Buffer& more) {
    stream_.launch(accumulate_, threads(width), x, more, width);
  };
  stream_.launch(embed_, threads(width), x, model_.words, tokens_, position, width);
  for (std::size_t index = 0; index < model_.layers.size(); ++index) {
    const Model::Layer& layer = model_.layers[index];
    add_to_x(attend(index, normalise(layer.first_gain, x), position));
    add_to_x(feed_forward(layer, normalise(layer.second_gain, x)));
  }
  project(logits_, model_.words, normalise(model_.last_gain, x));
  pick_token(position + 1);
}

Buffer Decoder::attend(std::size_t layer, const Buffer& x, int position) const {
  const Model::Layer& weights = model_.layers[layer];
  const int width = model_.shape.width;
  const int head_size = width / model_.shape.heads;
  const Buffer query = project(weights.query, x);
  const Buffer key = project(weights.key, x);
  const Buffer value = project(weights.value, x);
  stream_.launch(rotate_, threads(width / 2), query, keys_[layer], values_[layer], key, value,
                 position, width, head_size);
  const Buffer mean = halves(width);
  stream_.launch(attend_, warps(width / 8), mean, query, keys_[layer], values_[layer], position + 1,
                 width, head_size);
  return project(weights.output, mean);
}

Buffer Decoder::feed_forward(const Model::Layer& layer, const Buffer& x) const {
  const Buffer gate = project(layer.gate, x);
  const Buffer up = project(layer.up, x);
  stream_.launch(swiglu_, threads(count_halves(gate)), gate, up, count_halves(gate));
  return project(layer.down, gate);
}

Buffer Decoder::halves(std::size_t count) const {
  return stream_.allocate(count * sizeof(_Float16));
}

Buffer Decoder::normalise(const Buffer& gain, const Buffer& x) const {
  Buffer out = halves(count_halves(x));
  stream_.launch(normalise_, threads(count_halves(x)), out, x, gain, count_halves(x));
  return out;
}

Buffer Decoder::project(const Buffer& matrix, const Buffer& x) const {
  Buffer out = halves(count_halves(matrix) / count_halves(x));
  project(out, matrix, x);
  return out;
}

void Decoder::project(const Buffer& out, const Buffer& matrix, const Buffer& x) const {
  const int rows = count_halves(out);
  if (blas_) return stream_.invoke(gemv, blas_, out, matrix, x, rows, count_halves(x));
  stream_.launch(project_, warps(rows), out, matrix, x, rows, count_halves(x));
}

void Decoder::pick_token(int position) const {
  constexpr int share = 256;
  const int words = model_.shape.vocabulary;
  const int finalists = (words + share - 1) / share;
  const Buffer best = halves(finalists);
  const Buffer names = stream_.allocate(finalists * sizeof(int));
  stream_.launch(pick_, warps(finalists), best, names, logits_, nullptr, words, share, 0);
  stream_.launch(pick_, warps(1), nullptr, tokens_, best, names, finalists, finalists, position);
}

Decoder::Decoder(const tenure::Stream& stream, Model model, const DecoderOptions& options)
    : stream_(stream), model_(std::move(model)), blas_(options.blas) {
  const tenure::Code code = compile_kernels(stream.device(), options.early_start);
  embed_ = code.kernel("embed");
  normalise_ = code.kernel("normalise");
  project_ = code.kernel("project");
  rotate_ = code.kernel("rotate");
  attend_ = code.kernel("attend");
  accumulate_ = code.kernel("accumulate");
  swiglu_ = code.kernel("swiglu");
  pick_ = code.kernel("pick");

  const Shape& shape = model_.shape;
  for (int layer = 0; layer < shape.layers; ++layer) {
    keys_.push_back(halves(static_cast<std::size_t>(shape.context) * shape.width));
    values_.push_back(halves(static_cast<std::size_t>(shape.context) * shape.width));
  }
  tokens_ = stream.allocate((shape.context + 1) * sizeof(int));
  logits_ = halves(shape.vocabulary);
  reset();
}

void Decoder::reset() const {
  stream_.zero(tokens_);
  stream_.zero(logits_);
  for (const Buffer& keys : keys_) stream_.zero(keys);
  for (const Buffer& values : values_) stream_.zero(values);
  stream_.synchronize();
}

std::vector<int> Decoder::tokens(std::size_t count) const {
  return stream_.download<int>(tokens_.subbuffer(0, count * sizeof(int)));
}

std::vector<float> Decoder::logits() const { return download_halves(stream_, logits_); }

tenure::Owned<Blas> create_blas(const Cublas& library, const tenure::Device& device,
                                std::size_t workspace_bytes) {
  // cublasDestroy waits for the whole device, so release the handle only when the device is idle.
  static const tenure::Kind kind("cublas", {.release = tenure::Release::when_idle});
  Buffer workspace = workspace_bytes != 0 ? device.memory().allocate(workspace_bytes) : Buffer();
  return tenure::own(Blas{library, library.create(), std::move(workspace)},
                     [](const Blas& blas) { blas.library.destroy(blas.handle); },
                     {.kind = kind, .keeps_alive = device});
}

}  // namespace decode
